//! The result code, the error behind it, and the boundary that no panic crosses.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null;

use anyrdma::{Error, ErrorKind, Refused, RejectReason, Step};

use self::anyrdma_result::*;
use crate::loans::Loans;

pub(crate) type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// How a call went, in the same terms on every transport. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum anyrdma_result {
    /// Success.
    ANYRDMA_OK = 0,
    /// A handle is zero, was never given out, or has been freed or has ended.
    ANYRDMA_BAD_HANDLE = 1,
    /// A bug in the library. Free the object that the call was on.
    ANYRDMA_PANIC = 2,
    /// The transport, the device or the peer cannot do this. Nothing was sent.
    ANYRDMA_UNSUPPORTED = 3,
    /// An argument makes no sense: a null pointer or a wrong struct size, say.
    ANYRDMA_INVALID_INPUT = 4,
    /// A size or a depth is over its limit.
    ANYRDMA_TOO_LARGE = 5,
    /// The connection is not at the step this call belongs to.
    ANYRDMA_INVALID_STATE = 6,
    /// A queue is full for now.
    ANYRDMA_WOULD_BLOCK = 7,
    /// No device of this transport serves the address.
    ANYRDMA_NO_DEVICE = 8,
    /// A device is there, but something stands in the way of using it.
    ANYRDMA_DEVICE_UNUSABLE = 9,
    /// The device went away.
    ANYRDMA_DEVICE_REMOVED = 10,
    /// The local address went away or moved to another device.
    ANYRDMA_ADDRESS_CHANGED = 11,
    /// Something else holds the address and port.
    ANYRDMA_ADDRESS_IN_USE = 12,
    /// The system does not allow this.
    ANYRDMA_PERMISSION_DENIED = 13,
    /// The process may not lock that much memory.
    ANYRDMA_LOCKED_MEMORY_LIMIT = 14,
    /// Memory, descriptors or device resources ran out.
    ANYRDMA_EXHAUSTED = 15,
    /// The peer refused the connection. The error has its reason and its data.
    ANYRDMA_REJECTED = 16,
    /// The host answered, but nothing listens on the port.
    ANYRDMA_NOBODY_LISTENING = 17,
    /// There is no way to the host.
    ANYRDMA_UNREACHABLE = 18,
    /// The deadline passed.
    ANYRDMA_TIMED_OUT = 19,
    /// The peer does not negotiate, or does not agree to something, and this end requires it.
    ANYRDMA_PEER_INCOMPATIBLE = 20,
    /// The peer broke the protocol.
    ANYRDMA_PEER_MISBEHAVED = 21,
    /// This end disconnected, aborted or rejected.
    ANYRDMA_CLOSED = 22,
    /// The peer disconnected. The error has its data.
    ANYRDMA_PEER_DISCONNECTED = 23,
    /// The peer aborted, died or stopped answering.
    ANYRDMA_CONNECTION_LOST = 24,
    /// A message found no receive posted.
    ANYRDMA_RECEIVER_NOT_READY = 25,
    /// A key, a range or the rights of a one-sided operation were wrong.
    ANYRDMA_ACCESS_DENIED = 26,
    /// None of the others.
    ANYRDMA_OTHER = 27,
}

/// A failure, or the reason that a connection ended. The library lends it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_error {
    /// What went wrong.
    result: anyrdma_result,
    /// With ANYRDMA_REJECTED, why: ANYRDMA_REJECT_CONSUMER or another InfiniBand reject code.
    reject_reason: u16,
    /// Whether the same call, or a new connection, may succeed later with nothing changed here.
    is_retryable: bool,
    /// One line for a person: the step, the transport, the cause and any fix.
    message: *const c_char,
    /// The fix by itself, or NULL if none is known.
    fix: *const c_char,
    /// The private data of the peer's reject or disconnect.
    data: *const u8,
    /// Its length.
    data_length: usize,
}

/// Why this thread's last failed call failed. Never NULL.
///
/// Ownership: lent until another call fails on this thread, or the thread ends.
/// Threads: any. Each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_last_error() -> *const anyrdma_error {
    #[expect(
        clippy::manual_c_str_literals,
        reason = "Debian's cbindgen cannot read one"
    )]
    const NONE: &anyrdma_error = &anyrdma_error {
        result: ANYRDMA_OK,
        reject_reason: 0,
        is_retryable: false,
        message: "no failure is on record\0".as_ptr().cast(),
        fix: null(),
        data: null(),
        data_length: 0,
    };
    let lent = LAST.try_with(|last| {
        let last = &mut *last.borrow_mut();
        if let Some(failure) = last.failure.take() {
            last.loans.end();
            last.lent = Some(failure.lend(&mut last.loans));
        }
        last.lent
    });
    lent.ok().flatten().unwrap_or(NONE)
}

/// It is put into words only when asked for, since a full queue is routine.
#[derive(Default)]
struct Last {
    failure: Option<Failure>,
    lent: Option<*const anyrdma_error>,
    loans: Loans,
}

thread_local! {
    static LAST: RefCell<Last> = RefCell::default();
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn boundary(call: impl FnOnce() -> Result) -> anyrdma_result {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => ANYRDMA_OK,
        Ok(Err(failure)) => failure.record(),
        Err(panic) => Failure::panic(&*panic).record(),
    }
}

/// The Rust library's error, with a code that can also be one of those that only C needs.
#[derive(Debug)]
pub(crate) struct Failure {
    result: anyrdma_result,
    error: Error,
}

impl Failure {
    #[cold]
    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ANYRDMA_INVALID_INPUT, message)
    }

    #[cold]
    pub(crate) fn bad_handle(what: &str, handle: u64) -> Self {
        let message = match handle {
            0 => format!("the {what} handle is zero"),
            _ => format!("the {what} handle {handle:#x} is stale, or was never one"),
        };
        Self::new(ANYRDMA_BAD_HANDLE, message)
    }

    #[cold]
    pub(crate) fn poisoned() -> Self {
        Self::new(ANYRDMA_PANIC, "an earlier call on this object panicked").with_fix("free it")
    }

    pub(crate) fn with_fix(self, fix: &'static str) -> Self {
        let error = self.error.with_fix(fix);
        Self { error, ..self }
    }

    pub(crate) fn lend(&self, loans: &mut Loans) -> *const anyrdma_error {
        let error = &self.error;
        let lent = anyrdma_error {
            result: self.result,
            reject_reason: error.reject_reason().map_or(0, RejectReason::code),
            is_retryable: error.is_retryable(),
            message: loans.text(error),
            fix: error.fix().map_or(null(), |fix| loans.text(fix)),
            data: loans.bytes(error.data()),
            data_length: error.data().len(),
        };
        loans.value(lent)
    }

    #[cold]
    fn panic(payload: &(dyn Any + Send)) -> Self {
        let words = (payload.downcast_ref::<String>().map(String::as_str))
            .or(payload.downcast_ref::<&str>().copied());
        let words = words.unwrap_or("no message");
        Self::new(ANYRDMA_PANIC, format!("the library panicked: {words}"))
    }

    fn new(result: anyrdma_result, message: impl Into<Cow<'static, str>>) -> Self {
        let error = Error::new(ErrorKind::InvalidInput, Step::Parse, message);
        Self { result, error }
    }

    #[cold]
    fn record(self) -> anyrdma_result {
        let result = self.result;
        // A thread that is ending has nowhere to keep it.
        let _ = LAST.try_with(|last| last.borrow_mut().failure = Some(self));
        result
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let result = match error.kind() {
            ErrorKind::Unsupported => ANYRDMA_UNSUPPORTED,
            ErrorKind::InvalidInput => ANYRDMA_INVALID_INPUT,
            ErrorKind::TooLarge => ANYRDMA_TOO_LARGE,
            ErrorKind::InvalidState => ANYRDMA_INVALID_STATE,
            ErrorKind::WouldBlock => ANYRDMA_WOULD_BLOCK,
            ErrorKind::NoDevice => ANYRDMA_NO_DEVICE,
            ErrorKind::DeviceUnusable => ANYRDMA_DEVICE_UNUSABLE,
            ErrorKind::DeviceRemoved => ANYRDMA_DEVICE_REMOVED,
            ErrorKind::AddressChanged => ANYRDMA_ADDRESS_CHANGED,
            ErrorKind::AddressInUse => ANYRDMA_ADDRESS_IN_USE,
            ErrorKind::PermissionDenied => ANYRDMA_PERMISSION_DENIED,
            ErrorKind::LockedMemoryLimit => ANYRDMA_LOCKED_MEMORY_LIMIT,
            ErrorKind::Exhausted => ANYRDMA_EXHAUSTED,
            ErrorKind::Rejected => ANYRDMA_REJECTED,
            ErrorKind::NobodyListening => ANYRDMA_NOBODY_LISTENING,
            ErrorKind::Unreachable => ANYRDMA_UNREACHABLE,
            ErrorKind::TimedOut => ANYRDMA_TIMED_OUT,
            ErrorKind::PeerIncompatible => ANYRDMA_PEER_INCOMPATIBLE,
            ErrorKind::PeerMisbehaved => ANYRDMA_PEER_MISBEHAVED,
            ErrorKind::Closed => ANYRDMA_CLOSED,
            ErrorKind::PeerDisconnected => ANYRDMA_PEER_DISCONNECTED,
            ErrorKind::ConnectionLost => ANYRDMA_CONNECTION_LOST,
            ErrorKind::ReceiverNotReady => ANYRDMA_RECEIVER_NOT_READY,
            ErrorKind::AccessDenied => ANYRDMA_ACCESS_DENIED,
            _ => ANYRDMA_OTHER,
        };
        Self { result, error }
    }
}

impl<T> From<Refused<T>> for Failure {
    #[inline(always)]
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_error_has_the_code_of_its_name() {
        for &kind in ErrorKind::ALL {
            let code = Failure::from(Error::new(kind, Step::Open, "")).result;
            assert_eq!(
                format!("{code:?}")["ANYRDMA_".len()..].parse().ok(),
                Some(kind)
            );
        }
    }
}
