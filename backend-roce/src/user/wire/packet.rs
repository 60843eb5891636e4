//! The transport headers of reliable connections and datagrams.

use std::time::Duration;

use anyrdma_core::provider::Atomic;
use anyrdma_core::{RemoteKey, RemoteMemory};

use super::{MASK_24, Mtu, PARTITION, QueuePair, Sequence};

/// The header that every packet starts with.
pub const BASE_HEADER: usize = 12;
/// The most header in front of a payload: a WRITE with immediate data.
pub const LONGEST_DATA_HEADER: usize = BASE_HEADER + 16 + 4;
/// The longest packet, without its CRC.
pub const LONGEST: usize = LONGEST_DATA_HEADER + Mtu::LARGEST.bytes();

/// Everything in a packet but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub destination: QueuePair,
    pub sequence: Sequence,
    pub wants_acknowledgement: bool,
    /// Only on the last packet of a message that takes a receive.
    pub solicited: bool,
    pub body: Body,
}

/// What a packet asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Send {
        first: bool,
        ending: Option<Ending>,
    },
    /// The first packet has the target. No WRITE ends in an invalidation.
    Write {
        target: Option<RemoteMemory>,
        ending: Option<Ending>,
    },
    Read(RemoteMemory),
    Atomic(RemoteMemory, Atomic),
    /// `messages` is on the wire only in the first and the last.
    ReadResponse {
        first: bool,
        last: bool,
        messages: u32,
    },
    AtomicResponse {
        found: u64,
        messages: u32,
    },
    Acknowledge {
        syndrome: Syndrome,
        messages: u32,
    },
    Datagram {
        key: u32,
        source: QueuePair,
        immediate: Option<u32>,
    },
}

/// What the last packet of a message adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Plain,
    Immediate(u32),
    Invalidate(RemoteKey),
}

/// The verdict in an acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// Success, with no count of credits.
    pub const ACKNOWLEDGED: Self = Self(0x1f);
    pub const OUT_OF_SEQUENCE: Self = Self(0x60);
    pub const INVALID_REQUEST: Self = Self(0x61);
    pub const ACCESS_DENIED: Self = Self(0x62);
    pub const OPERATION_FAILED: Self = Self(0x63);

    /// No receive is posted; `pause` is a five-bit code.
    pub fn not_ready(pause: u8) -> Self {
        Self(0x20 | pause & 31)
    }

    pub fn is_success(self) -> bool {
        self.0 < 0x20
    }

    /// How long to wait, if this says that no receive is posted.
    pub fn pause(self) -> Option<Duration> {
        // The scale doubles every two codes from 10 µs, and 0 stands for 32.
        let tens_of_microseconds = match self.0.checked_sub(0x20)? {
            0 => 1 << 16,
            1 => 1,
            code @ 2..32 => (2 + u64::from(code % 2)) << (code / 2 - 1),
            _ => return None,
        };
        Some(Duration::from_micros(10 * tens_of_microseconds))
    }
}

mod opcode {
    pub const SEND_FIRST: u8 = 0;
    pub const WRITE_FIRST: u8 = 6;
    // From either of those.
    pub const MIDDLE: u8 = 1;
    pub const LAST: u8 = 2;
    pub const LAST_IMMEDIATE: u8 = 3;
    pub const ONLY: u8 = 4;
    pub const ONLY_IMMEDIATE: u8 = 5;

    pub const READ: u8 = 12;
    pub const RESPONSE_FIRST: u8 = 13;
    pub const RESPONSE_MIDDLE: u8 = 14;
    pub const RESPONSE_LAST: u8 = 15;
    pub const RESPONSE_ONLY: u8 = 16;
    pub const ACKNOWLEDGE: u8 = 17;
    pub const ATOMIC_RESPONSE: u8 = 18;
    pub const COMPARE_SWAP: u8 = 19;
    pub const FETCH_ADD: u8 = 20;
    pub const SEND_LAST_INVALIDATE: u8 = 22;
    pub const SEND_ONLY_INVALIDATE: u8 = 23;
    pub const DATAGRAM: u8 = 0x64;
    pub const DATAGRAM_IMMEDIATE: u8 = 0x65;
}

/// The queue pair that a packet is for, without a look at the rest.
pub fn destination(packet: &[u8]) -> Option<QueuePair> {
    let word = packet.get(4..)?.first_chunk()?;
    Some(QueuePair(u32::from_be_bytes(*word) & MASK_24))
}

impl Header {
    /// Splits a packet, without its CRC, into header and payload.
    #[inline]
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(packet);
        let [opcode, flags, partition @ ..] = reader.word()?.to_be_bytes();
        let version = flags & 0x0f;
        // The top bit of a partition key is only the kind of membership.
        let partition = u16::from_be_bytes(partition) | 0x8000;
        if version != 0 || partition != PARTITION || !packet.len().is_multiple_of(4) {
            return None;
        }
        let destination = QueuePair(reader.word()? & MASK_24);
        let word = reader.word()?;
        let body = reader.body(opcode)?;
        let padding = usize::from(flags >> 4 & 3);
        let payload = &reader.0[..reader.0.len().checked_sub(padding)?];
        let header = Self {
            destination,
            sequence: Sequence::of(word.into()),
            wants_acknowledgement: word >> 31 == 1,
            solicited: flags >> 7 == 1,
            body,
        };
        (payload.is_empty() || body.has_payload()).then_some((header, payload))
    }

    #[inline]
    pub fn size(&self) -> usize {
        let of_ending = |ending| match ending {
            None | Some(Ending::Plain) => 0,
            Some(_) => 4,
        };
        BASE_HEADER
            + match self.body {
                Body::Send { ending, .. } => of_ending(ending),
                Body::Write { target, ending } => target.map_or(0, |_| 16) + of_ending(ending),
                Body::Read(_) => 16,
                Body::Atomic(..) => 28,
                Body::ReadResponse { first, last, .. } => 4 * usize::from(first || last),
                Body::AtomicResponse { .. } => 12,
                Body::Acknowledge { .. } => 4,
                Body::Datagram { immediate, .. } => 8 + immediate.map_or(0, |_| 4),
            }
    }

    /// Writes the header and the padding into a packet of just the right size, and returns the
    /// place for the `length` bytes between them.
    #[inline]
    pub fn write<'a>(&self, packet: &'a mut [u8], length: usize) -> &'a mut [u8] {
        // The state of a queue pair that has no alternate path.
        const MIGRATED: u32 = 0x40;
        let padding = (length.next_multiple_of(4) - length) as u32;
        let mut writer = Writer(packet);
        let opcode = u32::from(self.body.opcode());
        let flags = u32::from(self.solicited) << 7 | MIGRATED | padding << 4;
        writer.word(opcode << 24 | flags << 16 | u32::from(PARTITION));
        writer.word(self.destination.0);
        writer.word(u32::from(self.wants_acknowledgement) << 31 | self.sequence.0);
        writer.body(self.body);
        let (payload, padding) = writer.0.split_at_mut(length);
        padding.fill(0);
        payload
    }
}

impl Body {
    fn has_payload(self) -> bool {
        matches!(
            self,
            Self::Send { .. }
                | Self::Write { .. }
                | Self::ReadResponse { .. }
                | Self::Datagram { .. }
        )
    }

    /// Whether it answers a request of the end that receives it.
    pub fn is_response(self) -> bool {
        matches!(
            self,
            Self::ReadResponse { .. } | Self::AtomicResponse { .. } | Self::Acknowledge { .. }
        )
    }

    #[inline]
    fn opcode(self) -> u8 {
        use opcode::*;
        let position = |first, ending| match (first, ending) {
            (true, None) => 0,
            (false, None) => MIDDLE,
            (false, Some(Ending::Plain)) => LAST,
            (false, Some(Ending::Immediate(_))) => LAST_IMMEDIATE,
            (false, Some(Ending::Invalidate(_))) => SEND_LAST_INVALIDATE,
            (true, Some(Ending::Plain)) => ONLY,
            (true, Some(Ending::Immediate(_))) => ONLY_IMMEDIATE,
            (true, Some(Ending::Invalidate(_))) => SEND_ONLY_INVALIDATE,
        };
        match self {
            Self::Send { first, ending } => SEND_FIRST + position(first, ending),
            Self::Write { target, ending } => WRITE_FIRST + position(target.is_some(), ending),
            Self::Read(_) => READ,
            Self::Atomic(_, atomic) => atomic.operands().1.map_or(FETCH_ADD, |_| COMPARE_SWAP),
            Self::ReadResponse { first, last, .. } => match (first, last) {
                (true, false) => RESPONSE_FIRST,
                (false, false) => RESPONSE_MIDDLE,
                (false, true) => RESPONSE_LAST,
                (true, true) => RESPONSE_ONLY,
            },
            Self::AtomicResponse { .. } => ATOMIC_RESPONSE,
            Self::Acknowledge { .. } => ACKNOWLEDGE,
            Self::Datagram { immediate, .. } => immediate.map_or(DATAGRAM, |_| DATAGRAM_IMMEDIATE),
        }
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn body(&mut self, code: u8) -> Option<Body> {
        use opcode::*;
        Some(match code {
            SEND_FIRST..WRITE_FIRST => Body::Send {
                first: matches!(code, SEND_FIRST | ONLY | ONLY_IMMEDIATE),
                ending: self.ending(code)?,
            },
            SEND_LAST_INVALIDATE | SEND_ONLY_INVALIDATE => Body::Send {
                first: code == SEND_ONLY_INVALIDATE,
                ending: Some(Ending::Invalidate(RemoteKey(self.word()?))),
            },
            WRITE_FIRST..READ => Body::Write {
                target: match code - WRITE_FIRST {
                    0 | ONLY | ONLY_IMMEDIATE => Some(self.memory()?),
                    _ => None,
                },
                ending: self.ending(code - WRITE_FIRST)?,
            },
            READ => Body::Read(self.memory()?),
            RESPONSE_FIRST..=RESPONSE_ONLY => Body::ReadResponse {
                first: matches!(code, RESPONSE_FIRST | RESPONSE_ONLY),
                last: matches!(code, RESPONSE_LAST | RESPONSE_ONLY),
                messages: match code {
                    RESPONSE_MIDDLE => 0,
                    _ => self.word()? & MASK_24,
                },
            },
            ACKNOWLEDGE => {
                let word = self.word()?;
                Body::Acknowledge {
                    syndrome: Syndrome((word >> 24) as u8),
                    messages: word & MASK_24,
                }
            }
            ATOMIC_RESPONSE => Body::AtomicResponse {
                messages: self.word()? & MASK_24,
                found: self.long()?,
            },
            COMPARE_SWAP | FETCH_ADD => {
                let target = RemoteMemory::new(self.long()?, 8, RemoteKey(self.word()?));
                let (operand, expected) = (self.long()?, self.long()?);
                let atomic = match code {
                    FETCH_ADD => Atomic::FetchAdd(operand),
                    _ => Atomic::CompareSwap(expected, operand),
                };
                Body::Atomic(target, atomic)
            }
            DATAGRAM | DATAGRAM_IMMEDIATE => Body::Datagram {
                key: self.word()?,
                source: QueuePair(self.word()? & MASK_24),
                immediate: match code {
                    DATAGRAM => None,
                    _ => Some(self.word()?),
                },
            },
            _ => return None,
        })
    }

    /// The outer `None` is a packet that is too short.
    fn ending(&mut self, position: u8) -> Option<Option<Ending>> {
        use opcode::*;
        Some(match position {
            LAST | ONLY => Some(Ending::Plain),
            LAST_IMMEDIATE | ONLY_IMMEDIATE => Some(Ending::Immediate(self.word()?)),
            _ => None,
        })
    }

    fn memory(&mut self) -> Option<RemoteMemory> {
        let (address, key, length) = (self.long()?, self.word()?, self.word()?);
        Some(RemoteMemory::new(address, length as usize, RemoteKey(key)))
    }

    fn long(&mut self) -> Option<u64> {
        Some(u64::from(self.word()?) << 32 | u64::from(self.word()?))
    }

    fn word(&mut self) -> Option<u32> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u32::from_be_bytes(*word))
    }
}

struct Writer<'a>(&'a mut [u8]);

impl Writer<'_> {
    #[inline]
    fn body(&mut self, body: Body) {
        match body {
            Body::Send { ending, .. } => self.ending(ending),
            Body::Write { target, ending } => {
                if let Some(target) = target {
                    self.memory(target);
                }
                self.ending(ending);
            }
            Body::Read(source) => self.memory(source),
            Body::Atomic(target, atomic) => {
                let (operand, expected) = atomic.operands();
                self.long(target.address());
                self.word(target.key().0);
                self.long(operand);
                self.long(expected.unwrap_or(0));
            }
            Body::ReadResponse {
                first,
                last,
                messages,
            } => {
                if first || last {
                    self.verdict(Syndrome::ACKNOWLEDGED, messages);
                }
            }
            Body::AtomicResponse { found, messages } => {
                self.verdict(Syndrome::ACKNOWLEDGED, messages);
                self.long(found);
            }
            Body::Acknowledge { syndrome, messages } => self.verdict(syndrome, messages),
            Body::Datagram {
                key,
                source,
                immediate,
            } => {
                self.word(key);
                self.word(source.0);
                self.ending(immediate.map(Ending::Immediate));
            }
        }
    }

    fn ending(&mut self, ending: Option<Ending>) {
        if let Some(Ending::Immediate(word) | Ending::Invalidate(RemoteKey(word))) = ending {
            self.word(word);
        }
    }

    fn verdict(&mut self, syndrome: Syndrome, messages: u32) {
        self.word(u32::from(syndrome.0) << 24 | messages & MASK_24);
    }

    fn memory(&mut self, memory: RemoteMemory) {
        self.long(memory.address());
        self.word(memory.key().0);
        self.word(memory.len() as u32);
    }

    fn long(&mut self, long: u64) {
        self.word((long >> 32) as u32);
        self.word(long as u32);
    }

    fn word(&mut self, word: u32) {
        let (place, rest) = std::mem::take(&mut self.0).split_at_mut(4);
        place.copy_from_slice(&word.to_be_bytes());
        self.0 = rest;
    }
}
