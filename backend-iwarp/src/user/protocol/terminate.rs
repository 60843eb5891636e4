//! The Terminate message, with which either end says why it gives up.

use std::fmt;

use anyrdma_core::{Error, ErrorKind, RawStatus, Step};
use anyrdma_userspace::Fault;

use super::frame;
use super::header::{Header, Opcode, ReadRequest};

macro_rules! causes {
    ($($name:ident = ($layer:literal, $type:literal, $code:literal) $words:literal,)*) => {
        /// The cause in an iWARP Terminate message.
        ///
        /// ```
        /// use anyrdma_backend_iwarp::Terminate;
        /// use anyrdma_core::{Error, ErrorKind, RawStatus, Step};
        ///
        /// let error = Error::new(ErrorKind::AccessDenied, Step::Transfer, "…")
        ///     .with_raw_status(RawStatus::Terminate(1, 1, 1));
        /// assert_eq!(Terminate::of(&error), Some(Terminate::TaggedBounds));
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Terminate {
            $(#[doc = concat!($layer, "/", $type, "/", $code, ": ", $words, ".")] $name,)*
            /// Any other layer, type and code.
            Other(u8, u8, u8),
        }

        impl Terminate {
            /// The layer, the type and the code.
            pub fn numbers(self) -> (u8, u8, u8) {
                match self {
                    $(Self::$name => ($layer, $type, $code),)*
                    Self::Other(layer, kind, code) => (layer, kind, code),
                }
            }

            fn from_numbers(layer: u8, kind: u8, code: u8) -> Self {
                match (layer, kind, code) {
                    $(($layer, $type, $code) => Self::$name,)*
                    _ => Self::Other(layer, kind, code),
                }
            }
        }

        impl fmt::Display for Terminate {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    $(Self::$name => $words,)*
                    Self::Other(..) => "a cause that the standard does not name",
                })
            }
        }
    };
}

causes! {
    RdmapFailure = (0, 0, 0) "RDMAP failed locally",
    InvalidKey = (0, 1, 0) "a READ or an atomic named a key that is not valid",
    Bounds = (0, 1, 1) "a READ or an atomic went outside its region",
    AccessRights = (0, 1, 2) "the memory is not open for that operation",
    OtherDomain = (0, 1, 3) "a key of another protection domain was named",
    AddressWrap = (0, 1, 4) "a READ or an atomic ran past the end of the address space",
    CannotInvalidate = (0, 1, 9) "a key could not be invalidated",
    Protection = (0, 1, 255) "memory was refused",
    RdmapVersion = (0, 2, 5) "the RDMAP version was not 1",
    UnexpectedOpcode = (0, 2, 6) "an operation was unknown or out of place",
    StreamFailure = (0, 2, 7) "the stream failed, as it does with more READs than were agreed, or a misaligned atomic",
    DeviceFailure = (0, 2, 8) "the device failed",
    Operation = (0, 2, 255) "an operation was malformed",
    DdpFailure = (1, 0, 0) "DDP failed locally",
    TaggedInvalidKey = (1, 1, 0) "a WRITE or a READ response named a key that is not valid",
    TaggedBounds = (1, 1, 1) "a WRITE or a READ response went outside its region",
    TaggedOtherDomain = (1, 1, 2) "a WRITE named a key of another protection domain",
    TaggedAddressWrap = (1, 1, 3) "a WRITE ran past the end of the address space",
    TaggedVersion = (1, 1, 4) "the DDP version of a tagged segment was not 1",
    InvalidQueue = (1, 2, 1) "a message named the wrong queue",
    NoReceive = (1, 2, 2) "a message found no receive posted that could take it",
    InvalidSequence = (1, 2, 3) "a message was out of sequence",
    InvalidOffset = (1, 2, 4) "a segment did not continue its message",
    MessageTooLong = (1, 2, 5) "a message was longer than its receive",
    UntaggedVersion = (1, 2, 6) "the DDP version of an untagged segment was not 1",
    StreamLost = (2, 0, 1) "the TCP connection was lost",
    Crc = (2, 0, 2) "a frame had a bad CRC",
    FrameLength = (2, 0, 3) "a frame had an impossible length",
    InvalidHandshake = (2, 0, 4) "the MPA request or reply was not valid",
    MpaFailure = (2, 0, 5) "MPA failed locally",
    TooFewReads = (2, 0, 6) "the reply asked for more READs than the request offered to serve",
    NoMatchingReady = (2, 0, 7) "there was no ready-to-receive message that both ends use",
}

/// The flags for a segment length, a DDP header and a Read Request behind the cause.
const HAS_LENGTH: u8 = 0x80;
const HAS_HEADER: u8 = 0x40;
const HAS_READ_REQUEST: u8 = 0x20;

/// The payload that refuses the oldest READ or atomic alone, since its grant was dropped: an invalid key, with
/// a reserved bit set. Any other implementation ends the connection, as for any Terminate.
pub(super) const READ_REFUSED: [u8; 4] = [0x01, 0, 0, 1];

impl Terminate {
    /// The cause behind `error`, if a Terminate from either end is what ended its connection.
    pub fn of(error: &Error) -> Option<Self> {
        match error.raw_status()? {
            RawStatus::Terminate(layer, kind, code) => Some(Self::from_numbers(layer, kind, code)),
            _ => None,
        }
    }

    /// Reads the payload of a Terminate.
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let &[first, code, flags, _] = payload.first_chunk()?;
        // A little-endian siw swaps the layer and the type, and keeps its flags in the low bits.
        // Without flags, what gives it away is a cause that exists only the other way round.
        let straight = Self::from_numbers(first >> 4, first & 0x0f, code);
        let swapped = Self::from_numbers(first & 0x0f, first >> 4, code);
        let known = |cause| !matches!(cause, Self::Other(..));
        let from_siw = match flags {
            0 => !known(straight) && known(swapped),
            _ => flags & !0x07 == 0,
        };
        Some(if from_siw { swapped } else { straight })
    }

    /// The refusal of a WRITE.
    pub(super) fn for_write(fault: Fault) -> Self {
        match fault {
            Fault::UnknownKey | Fault::Dropped => Self::TaggedInvalidKey,
            Fault::OtherDomain => Self::TaggedOtherDomain,
            Fault::Bounds | Fault::Misaligned => Self::TaggedBounds,
            Fault::Wrap => Self::TaggedAddressWrap,
            Fault::Rights => Self::AccessRights,
            Fault::Unreadable => Self::RdmapFailure,
        }
    }

    /// The refusal of a READ or an atomic.
    pub(super) fn for_read(fault: Fault) -> Self {
        match fault {
            Fault::UnknownKey | Fault::Dropped => Self::InvalidKey,
            Fault::OtherDomain => Self::OtherDomain,
            Fault::Bounds => Self::Bounds,
            Fault::Misaligned => Self::StreamFailure,
            Fault::Wrap => Self::AddressWrap,
            Fault::Rights => Self::AccessRights,
            Fault::Unreadable => Self::RdmapFailure,
        }
    }

    /// The end of a connection that this end terminated.
    pub(crate) fn sent(self, step: Step) -> Error {
        self.error(ErrorKind::PeerMisbehaved, step, "this end")
            .into_refusal()
    }

    /// The end of a connection that the peer terminated.
    pub(crate) fn received(self) -> Error {
        self.error(ErrorKind::ConnectionLost, Step::Transfer, "the peer")
    }

    fn error(self, otherwise: ErrorKind, step: Step, who: &str) -> Error {
        let (layer, kind, code) = self.numbers();
        let portable = match self {
            Self::NoReceive => ErrorKind::ReceiverNotReady,
            Self::MessageTooLong => ErrorKind::TooLarge,
            Self::TaggedVersion => otherwise,
            _ if layer <= 1 && kind == 1 => ErrorKind::AccessDenied,
            _ => otherwise,
        };
        let message = format!("{who} terminated the connection: {self}");
        Error::new(portable, step, message).with_raw_status(RawStatus::Terminate(layer, kind, code))
    }
}

/// A broken rule, and the start of the frame that broke it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Violation {
    pub(crate) cause: Terminate,
    flags: u8,
    quote: Vec<u8>,
}

impl Violation {
    /// Quotes as much of `frame` as a Terminate does.
    #[cold]
    pub(super) fn in_frame(cause: Terminate, frame: &[u8]) -> Self {
        let length = frame::segment_length(frame).unwrap_or(0);
        let segment = frame.get(frame::LENGTH..).unwrap_or_default();
        let segment = &segment[..length.min(segment.len())];
        let header = Header::size_from(segment.first().copied().unwrap_or(0));
        let request = header + size_of::<ReadRequest>();
        let is_read = Header::parse(segment).is_ok_and(|it| it.opcode == Opcode::ReadRequest);
        let (flags, quoted) = if is_read && length == request && segment.len() == request {
            (HAS_LENGTH | HAS_HEADER | HAS_READ_REQUEST, request)
        } else if segment.len() >= header {
            (HAS_LENGTH | HAS_HEADER, header)
        } else {
            return cause.into();
        };
        Self {
            cause,
            flags,
            quote: frame[..frame::LENGTH + quoted].to_vec(),
        }
    }

    /// The payload of the Terminate that reports it.
    pub(super) fn payload(&self) -> Vec<u8> {
        let (layer, kind, code) = self.cause.numbers();
        [&[layer << 4 | kind, code, self.flags, 0], &self.quote[..]].concat()
    }
}

impl From<Terminate> for Violation {
    fn from(cause: Terminate) -> Self {
        Self {
            cause,
            flags: 0,
            quote: Vec::new(),
        }
    }
}
