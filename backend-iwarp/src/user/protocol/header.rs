//! The DDP and RDMAP headers.

use anyrdma_core::RemoteKey;
use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Terminate;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const DDP_VERSION: u8 = 0x01;
const RDMAP_VERSION: u8 = 0x40;
/// A reserved bit beside the opcode. No standard gives a Send immediate data, so between two
/// user-iwarp ends this says that it is in the field of the key to invalidate.
const WITH_IMMEDIATE: u8 = 0x20;

/// What an RDMAP message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Opcode {
    Write = 0,
    ReadRequest = 1,
    ReadResponse = 2,
    Send = 3,
    SendInvalidate = 4,
    SendSolicited = 5,
    SendSolicitedInvalidate = 6,
    Terminate = 7,
    Immediate = 8,
    ImmediateSolicited = 9,
    AtomicRequest = 10,
    AtomicResponse = 11,
    SendImmediate = 3 | WITH_IMMEDIATE,
    SendSolicitedImmediate = 5 | WITH_IMMEDIATE,
}

impl Opcode {
    #[inline]
    pub(super) fn is_solicited(self) -> bool {
        use Opcode::*;
        matches!(
            self,
            SendSolicited | SendSolicitedInvalidate | SendSolicitedImmediate | ImmediateSolicited
        )
    }

    const STANDARD: [Self; 12] = [
        Self::Write,
        Self::ReadRequest,
        Self::ReadResponse,
        Self::Send,
        Self::SendInvalidate,
        Self::SendSolicited,
        Self::SendSolicitedInvalidate,
        Self::Terminate,
        Self::Immediate,
        Self::ImmediateSolicited,
        Self::AtomicRequest,
        Self::AtomicResponse,
    ];

    /// The one in RDMAP's control byte.
    #[inline]
    fn of(control: u8) -> Option<Self> {
        Some(match *Self::STANDARD.get(usize::from(control & 0x0f))? {
            standard if control & WITH_IMMEDIATE == 0 => standard,
            Self::Send => Self::SendImmediate,
            Self::SendSolicited => Self::SendSolicitedImmediate,
            standard => standard,
        })
    }

    /// The untagged queue it travels on, or `None` if it is tagged.
    pub(super) fn queue(self) -> Option<u32> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::ReadRequest | Self::AtomicRequest => Some(1),
            Self::Terminate => Some(2),
            Self::AtomicResponse => Some(3),
            _ => Some(0),
        }
    }
}

/// The header of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) opcode: Opcode,
    /// Whether the segment ends its message.
    pub(super) last: bool,
    /// Tagged: the memory to place it in. Untagged: the key to invalidate, a Send's immediate data, or 0.
    pub(super) key: RemoteKey,
    /// Untagged: the number of the message on its queue, from 1.
    pub(super) sequence: u32,
    /// Tagged: the address. Untagged: the place in the message.
    pub(super) offset: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Tagged {
    control: [u8; 2],
    key: U32,
    offset: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Untagged {
    control: [u8; 2],
    key: U32,
    queue: U32,
    sequence: U32,
    offset: U32,
}

impl Header {
    pub(super) const LARGEST: usize = size_of::<Untagged>();

    /// The header of a whole message with no number yet.
    pub(super) fn new(opcode: Opcode, key: RemoteKey, offset: u64) -> Self {
        Self {
            opcode,
            last: true,
            key,
            sequence: 0,
            offset,
        }
    }

    /// The size of the header that starts with this byte.
    pub(super) fn size_from(first: u8) -> usize {
        match first & TAGGED {
            0 => size_of::<Untagged>(),
            _ => size_of::<Tagged>(),
        }
    }

    pub(super) fn size(&self) -> usize {
        match self.opcode.queue() {
            Some(_) => size_of::<Untagged>(),
            None => size_of::<Tagged>(),
        }
    }

    /// Reads the header at the start of `segment`.
    #[inline]
    pub(super) fn parse(segment: &[u8]) -> Result<Self, Terminate> {
        let (header, _) = Tagged::read_from_prefix(segment).or(Err(Terminate::FrameLength))?;
        let [ddp, rdmap] = header.control;
        let tagged = ddp & TAGGED != 0;
        if ddp & 0x03 != DDP_VERSION {
            return Err(match tagged {
                true => Terminate::TaggedVersion,
                false => Terminate::UntaggedVersion,
            });
        }
        if rdmap & 0xc0 != RDMAP_VERSION {
            return Err(Terminate::RdmapVersion);
        }
        let opcode = Opcode::of(rdmap)
            .filter(|opcode| opcode.queue().is_none() == tagged)
            .ok_or(Terminate::UnexpectedOpcode)?;
        let (sequence, offset) = match opcode.queue() {
            None => (0, header.offset.get()),
            Some(queue) => {
                let (header, _) =
                    Untagged::read_from_prefix(segment).or(Err(Terminate::FrameLength))?;
                if header.queue.get() != queue {
                    return Err(Terminate::InvalidQueue);
                }
                (header.sequence.get(), header.offset.get().into())
            }
        };
        Ok(Self {
            opcode,
            last: ddp & LAST != 0,
            key: RemoteKey(header.key.get()),
            sequence,
            offset,
        })
    }

    /// Appends the start of a frame with `payload` bytes: the length, then this header.
    #[inline]
    pub(super) fn begin_frame(&self, payload: usize, bytes: &mut Vec<u8>) {
        bytes.extend_from_slice(&((self.size() + payload) as u16).to_be_bytes());
        let ddp = DDP_VERSION | if self.last { LAST } else { 0 };
        let rdmap = RDMAP_VERSION | self.opcode as u8;
        let key = self.key.0.into();
        match self.opcode.queue() {
            None => {
                let header = Tagged {
                    control: [ddp | TAGGED, rdmap],
                    key,
                    offset: self.offset.into(),
                };
                bytes.extend_from_slice(header.as_bytes());
            }
            Some(queue) => {
                let header = Untagged {
                    control: [ddp, rdmap],
                    key,
                    queue: queue.into(),
                    sequence: self.sequence.into(),
                    offset: (self.offset as u32).into(),
                };
                bytes.extend_from_slice(header.as_bytes());
            }
        }
    }
}

/// The payload of a Read Request.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ReadRequest {
    pub(super) sink_key: U32,
    pub(super) sink_address: U64,
    pub(super) length: U32,
    pub(super) source_key: U32,
    pub(super) source_address: U64,
}

/// The payload of an Immediate Data message. Verbs has half as many bytes, and no standard says
/// where they go: cxgb4 has them first, and irdma in the low half of a 64-bit number.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ImmediateData([U32; 2]);

impl ImmediateData {
    pub(super) fn new(value: u32) -> Self {
        Self([value.into(); 2])
    }

    pub(super) fn value(self) -> u32 {
        match self.0.map(U32::get) {
            [0, value] | [value, _] => value,
        }
    }
}
