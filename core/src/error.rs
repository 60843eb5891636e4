//! The one error type.

use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, io};

use crate::spelling::named_enum;
use crate::{RejectReason, Transport};

/// A result whose error is, unless said otherwise, an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

named_enum! {
    /// What went wrong, in the same terms on every transport.
    pub enum ErrorKind as "error kind" {
        /// The transport, the device or the peer cannot do this. Nothing was sent.
        Unsupported = "unsupported",
        /// An argument makes no sense.
        InvalidInput = "invalid-input",
        /// A size or a depth is over its limit.
        TooLarge = "too-large",
        /// The connection is not at the step this call belongs to.
        InvalidState = "invalid-state",
        /// A queue is full for now.
        WouldBlock = "would-block",
        /// No device of this transport serves the address.
        NoDevice = "no-device",
        /// A device is there, but something stands in the way of using it.
        DeviceUnusable = "device-unusable",
        /// The device went away.
        DeviceRemoved = "device-removed",
        /// The local address went away or moved to another device.
        AddressChanged = "address-changed",
        /// Something else holds the address and port.
        AddressInUse = "address-in-use",
        /// The system does not allow this.
        PermissionDenied = "permission-denied",
        /// The process may not lock that much memory.
        LockedMemoryLimit = "locked-memory-limit",
        /// Memory, descriptors or device resources ran out.
        Exhausted = "exhausted",
        /// The peer refused the connection: see [`Error::reject_reason`] and [`Error::data`].
        Rejected = "rejected",
        /// The host answered, but nothing listens on the port.
        NobodyListening = "nobody-listening",
        /// There is no way to the host.
        Unreachable = "unreachable",
        /// The deadline passed.
        TimedOut = "timed-out",
        /// The peer does not negotiate, or does not agree to something, and this end requires it.
        PeerIncompatible = "peer-incompatible",
        /// The peer broke the protocol.
        PeerMisbehaved = "peer-misbehaved",
        /// This end disconnected, aborted or rejected.
        Closed = "closed",
        /// The peer disconnected: see [`Error::data`].
        PeerDisconnected = "peer-disconnected",
        /// The peer aborted, died or stopped answering.
        ConnectionLost = "connection-lost",
        /// A message found no receive posted.
        ReceiverNotReady = "receiver-not-ready",
        /// A key, a range or the rights of a one-sided operation were wrong.
        AccessDenied = "access-denied",
        /// None of the above: see [`Error::raw_status`].
        Other = "other",
    }
}

named_enum! {
    /// What was being done when an error arose.
    pub enum Step as "step" {
        /// Reading a name, a number or a byte form.
        Parse = "parse",
        /// Finding or opening a device, a domain or a backend.
        Open = "open",
        /// Listening.
        Listen = "listen",
        /// Finding the way to an address.
        Resolve = "resolve",
        /// Creating the queues of a connection.
        Prepare = "prepare",
        /// Connecting.
        Connect = "connect",
        /// Accepting a request.
        Accept = "accept",
        /// Rejecting a request or a reply.
        Reject = "reject",
        /// Disconnecting.
        Disconnect = "disconnect",
        /// Allocating, registering, cutting or granting memory.
        Register = "register",
        /// Posting an operation.
        Post = "post",
        /// Moving data on a live connection.
        Transfer = "transfer",
        /// Polling or waiting.
        Wait = "wait",
    }
}

/// What the system or the wire said, for those who know the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RawStatus {
    /// The `errno` of a call.
    #[error("errno {0}")]
    Errno(i32),
    /// The status of a connection manager event: a reject code, or a negative `errno`.
    #[error("connection manager status {0}")]
    ConnectionManager(i32),
    /// An `ibv_wc_status`.
    #[error("completion status {0}")]
    Completion(u32),
    /// The layer, type and code of an iWARP Terminate message.
    #[error("terminate {0}/{1}/{2}")]
    Terminate(u8, u8, u8),
    /// The syndrome of an InfiniBand negative acknowledgement.
    #[error("acknowledgement syndrome {0:#04x}")]
    Syndrome(u8),
}

/// A failure, or the reason a connection ended. Cheap to clone.
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    step: Step,
    transport: Option<Transport>,
    message: Cow<'static, str>,
    fix: Option<Cow<'static, str>>,
    raw_status: Option<RawStatus>,
    reject_reason: Option<RejectReason>,
    data: Vec<u8>,
    is_refusal: bool,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What was being done.
    pub fn step(&self) -> Step {
        self.0.step
    }

    /// The transport, where one was involved.
    pub fn transport(&self) -> Option<Transport> {
        self.0.transport
    }

    /// The cause in words, without the step, the transport or the fix. Never a peer's bytes.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to change or to type, where that is known.
    pub fn fix(&self) -> Option<&str> {
        self.0.fix.as_deref()
    }

    /// What the system or the wire said.
    pub fn raw_status(&self) -> Option<RawStatus> {
        self.0.raw_status
    }

    /// Why the peer rejected.
    pub fn reject_reason(&self) -> Option<RejectReason> {
        self.0.reject_reason
    }

    /// The private data of the peer's reject or disconnect. A plain InfiniBand or RoCE peer's is
    /// padded with zeros.
    pub fn data(&self) -> &[u8] {
        &self.0.data
    }

    /// Whether this is the end of a connection that either side chose, rather than a failure.
    pub fn is_orderly(&self) -> bool {
        matches!(self.kind(), ErrorKind::Closed | ErrorKind::PeerDisconnected)
    }

    /// Whether the same call, or a new connection, may succeed later with nothing changed here.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind(),
            WouldBlock
                | TimedOut
                | Exhausted
                | NobodyListening
                | Unreachable
                | AddressInUse
                | AddressChanged
                | ConnectionLost
                | ReceiverNotReady
        )
    }
}

/// For backends, and for protocols that report their own failures in the same terms.
impl Error {
    /// An error with a cause in words.
    #[cold]
    pub fn new(kind: ErrorKind, step: Step, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Details {
            kind,
            step,
            transport: None,
            message: message.into(),
            fix: None,
            raw_status: None,
            reject_reason: None,
            data: Vec::new(),
            is_refusal: false,
        }))
    }

    /// A failed system call, where `doing` says what it was for.
    #[cold]
    pub fn from_io(step: Step, doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Io;
        let error = error.into();
        let errno = error.raw_os_error();
        let kind = match error.kind() {
            Io::PermissionDenied => ErrorKind::PermissionDenied,
            Io::ConnectionRefused => ErrorKind::NobodyListening,
            Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe => {
                ErrorKind::ConnectionLost
            }
            Io::HostUnreachable | Io::NetworkUnreachable | Io::NetworkDown => {
                ErrorKind::Unreachable
            }
            Io::AddrInUse => ErrorKind::AddressInUse,
            Io::AddrNotAvailable | Io::InvalidInput => ErrorKind::InvalidInput,
            Io::TimedOut => ErrorKind::TimedOut,
            Io::OutOfMemory | Io::StorageFull => ErrorKind::Exhausted,
            _ if matches!(errno, Some(libc::ENFILE | libc::EMFILE)) => ErrorKind::Exhausted,
            _ => ErrorKind::Other,
        };
        let text = error.to_string();
        // The number is printed once, as the raw status.
        let words = text.split(" (os error").next().unwrap_or_default();
        Self::new(kind, step, format!("{doing}: {words}"))
            .amend(|details| details.raw_status = errno.map(RawStatus::Errno))
    }

    /// A value over its limit, naming both.
    #[cold]
    pub fn too_large(
        step: Step,
        what: &str,
        value: impl fmt::Display,
        limit: impl fmt::Display,
    ) -> Self {
        let message = format!("{what} is {value}, over the limit of {limit}");
        Self::new(ErrorKind::TooLarge, step, message)
    }

    /// The peer's refusal of a request or a reply.
    pub fn rejected(step: Step, reason: RejectReason, data: Vec<u8>) -> Self {
        let message = format!("rejected by the peer: {reason}");
        Self::new(ErrorKind::Rejected, step, message)
            .amend(|details| details.reject_reason = Some(reason))
            .with_data(data)
    }

    /// Names the transport, unless one is named already.
    #[must_use]
    pub fn on(self, transport: Transport) -> Self {
        match self.transport() {
            Some(_) => self,
            None => self.amend(|details| details.transport = Some(transport)),
        }
    }

    /// Puts `context`, such as the address concerned, in front of the message.
    #[must_use]
    pub fn about(self, context: impl fmt::Display) -> Self {
        self.amend(|details| details.message = format!("{context}: {}", details.message).into())
    }

    /// Says what to change or to type.
    #[must_use]
    pub fn with_fix(self, fix: impl Into<Cow<'static, str>>) -> Self {
        self.amend(|details| details.fix = Some(fix.into()))
    }

    /// Keeps what the system or the wire said.
    #[must_use]
    pub fn with_raw_status(self, status: RawStatus) -> Self {
        self.amend(|details| details.raw_status = Some(status))
    }

    /// Sets the peer's private data.
    #[must_use]
    pub fn with_data(self, data: Vec<u8>) -> Self {
        self.amend(|details| details.data = data)
    }

    /// Says that this end has refused what the peer sent, and not the other way round.
    #[doc(hidden)]
    #[must_use]
    pub fn into_refusal(self) -> Self {
        self.amend(|details| details.is_refusal = true)
    }

    #[doc(hidden)]
    pub fn is_refusal(&self) -> bool {
        self.0.is_refusal
    }

    fn amend(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Details {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.step, self.transport) {
            (Step::Parse, _) => {}
            (step, Some(transport)) => write!(formatter, "{step} on {transport}: ")?,
            (step, None) => write!(formatter, "{step}: ")?,
        }
        formatter.write_str(&self.message)?;
        if let Some(status) = self.raw_status {
            write!(formatter, " ({status})")?;
        }
        match &self.fix {
            Some(fix) => write!(formatter, "; fix: {fix}"),
            None => Ok(()),
        }
    }
}

/// Readable, because this is what `main` prints when it returns an error.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {self}", self.kind())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::InvalidInput | ErrorKind::TooLarge => Io::InvalidInput,
            ErrorKind::WouldBlock => Io::WouldBlock,
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::PermissionDenied | ErrorKind::AccessDenied => Io::PermissionDenied,
            ErrorKind::Rejected | ErrorKind::NobodyListening => Io::ConnectionRefused,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::PeerMisbehaved => Io::InvalidData,
            ErrorKind::Closed => Io::NotConnected,
            ErrorKind::PeerDisconnected => Io::BrokenPipe,
            ErrorKind::ConnectionLost => Io::ConnectionReset,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// An error, with what the call had taken from its caller.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// What it was given, as far as that can be handed back.
    pub value: T,
}

impl<T> Refused<T> {
    /// Pairs an error with what goes back to the caller.
    pub fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }

    /// Converts what goes back to the caller.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Refused<U> {
        Refused::new(self.error, convert(self.value))
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, formatter)
    }
}
