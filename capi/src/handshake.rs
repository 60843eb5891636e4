//! Listening, and making and ending a worker's connections.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use anyrdma::provider::Slot;
use anyrdma::{ConnectionId, ListenerId, RejectReason, SharedReceivesId};

use crate::arguments::{deadline, items, output, text};
use crate::error::{Failure, anyrdma_result};
use crate::info::anyrdma_info;
use crate::options::{self, anyrdma_farewell, anyrdma_offer, anyrdma_options};
use crate::post::anyrdma_shared_receives;
use crate::worker::anyrdma_worker;

/// Reject: the application said no. Every transport can carry this.
#[allow(dead_code, reason = "only C names it")]
pub const ANYRDMA_REJECT_CONSUMER: u16 = 28;
/// Reject: the ECE options are not acceptable.
#[allow(dead_code, reason = "only C names it")]
pub const ANYRDMA_REJECT_VENDOR_OPTION: u16 = 35;

/// One of a worker's listeners.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct anyrdma_listener {
    /// Opaque.
    pub(crate) id: u64,
}

/// One of a worker's connections. It lasts until its ANYRDMA_EVENT_ENDED, and is never freed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_connection {
    /// Opaque. Compare it, or use it as a key.
    pub(crate) id: u64,
}

/// These handles are Rust's own, which a worker checks.
macro_rules! same_bits {
    ($($c:ident = $rust:ident),*) => {$(
        impl From<$rust> for $c {
            #[inline(always)]
            fn from(id: $rust) -> Self {
                Self { id: Slot::from(id).to_bits() }
            }
        }

        impl From<$c> for $rust {
            #[inline(always)]
            fn from(handle: $c) -> Self {
                Slot::from_bits(handle.id).into()
            }
        }
    )*};
}

same_bits!(
    anyrdma_listener = ListenerId,
    anyrdma_connection = ConnectionId,
    anyrdma_shared_receives = SharedReceivesId
);

/// Listens on every transport that serves `address`, such as "0.0.0.0:7471". Each peer then brings an
/// ANYRDMA_EVENT_REQUEST. `bound` gets the address with the port that was chosen. It and `options` may be NULL.
///
/// Ownership: the listener is yours until anyrdma_close_listener, or its ANYRDMA_EVENT_LISTENER_FAILED.
/// `bound` is a loan of the worker's. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_listen(
    worker: anyrdma_worker,
    address: *const c_char,
    options: *const anyrdma_options,
    listener: Option<&mut MaybeUninit<anyrdma_listener>>,
    bound: Option<&mut MaybeUninit<*const c_char>>,
) -> anyrdma_result {
    worker.call(|state| {
        let listener = output("listener", listener)?;
        // SAFETY: the header's rules.
        let (address, options) = unsafe { (text("address", address)?, options::options(options)?) };
        let listening = state.worker.listen(address, &options)?;
        state.ledger.listeners.insert(listening.id);
        listener.write(listening.id.into());
        if let Some(bound) = bound {
            bound.write(state.ledger.loans.text(listening.address));
        }
        Ok(())
    })
}

/// Stops listening. Requests that were already reported stay valid.
///
/// Ownership: ends the handle. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_close_listener(
    worker: anyrdma_worker,
    listener: anyrdma_listener,
) -> anyrdma_result {
    worker.call(|state| {
        let id = state.ledger.listeners.take(&listener.into());
        let id = id.ok_or_else(|| Failure::bad_handle("listener", listener.id))?;
        state.worker.close_listener(id);
        Ok(())
    })
}

/// Chooses a transport and starts a connection, as far as ANYRDMA_EVENT_PREPARED. `destination` is
/// numeric, since looking a name up would block. `options` may be NULL.
///
/// Ownership: the connection is the worker's. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_resolve(
    worker: anyrdma_worker,
    destination: *const c_char,
    options: *const anyrdma_options,
    timeout_ms: c_int,
    connection: Option<&mut MaybeUninit<anyrdma_connection>>,
) -> anyrdma_result {
    worker.call(|state| {
        let connection = output("connection", connection)?;
        // SAFETY: the header's rules.
        let (destination, options) = unsafe {
            (
                text("destination", destination)?,
                options::options(options)?,
            )
        };
        let id = (state.worker).resolve(&destination.parse()?, &options, deadline(timeout_ms))?;
        state.ledger.connections.entry(id).or_default();
        connection.write(id.into());
        Ok(())
    })
}

/// Sends the request of a prepared connection. ANYRDMA_EVENT_CONNECTED follows, or
/// ANYRDMA_EVENT_ENDED with the cause. `offer` may be NULL.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_connect(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
    offer: *const anyrdma_offer,
    timeout_ms: c_int,
) -> anyrdma_result {
    worker.call_on(connection, |state, id| {
        // SAFETY: the header's rules.
        let offer = unsafe { options::offer(offer) }?;
        Ok(state.worker.connect(id, &offer, deadline(timeout_ms))?)
    })
}

/// Agrees to an ANYRDMA_EVENT_REPLY.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_confirm(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
) -> anyrdma_result {
    worker.call_on(connection, |state, id| Ok(state.worker.confirm(id)?))
}

/// Gives a request its queues and its domain, so that you can register memory and post receives
/// before you accept. `options` take the place of the listener's. They and `info` may be NULL.
///
/// Ownership: `info` is a loan of the worker's. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_prepare(
    worker: anyrdma_worker,
    request: anyrdma_connection,
    options: *const anyrdma_options,
    info: Option<&mut MaybeUninit<*const anyrdma_info>>,
) -> anyrdma_result {
    worker.call_on(request, |state, id| {
        // SAFETY: the header's rules.
        let options = unsafe { options::options(options) }?;
        let prepared = state.worker.prepare(id, &options)?;
        if let Some(info) = info {
            info.write(state.ledger.lend_info(&prepared)?);
        }
        Ok(())
    })
}

/// Accepts a request, first preparing it with the listener's options if you have not.
/// ANYRDMA_EVENT_CONNECTED follows, or ANYRDMA_EVENT_ENDED with the cause. `offer` may be NULL.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_accept(
    worker: anyrdma_worker,
    request: anyrdma_connection,
    offer: *const anyrdma_offer,
    timeout_ms: c_int,
) -> anyrdma_result {
    worker.call_on(request, |state, id| {
        // SAFETY: the header's rules.
        let offer = unsafe { options::offer(offer) }?;
        Ok(state.worker.accept(id, &offer, deadline(timeout_ms))?)
    })
}

/// Rejects a request or a reply, with one of ANYRDMA_REJECT_* and any private data.
/// ANYRDMA_EVENT_ENDED follows.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_reject(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
    reason: u16,
    data: *const c_void,
    data_length: usize,
) -> anyrdma_result {
    worker.call_on(connection, |state, id| {
        // SAFETY: the header's rules.
        let data = unsafe { items("data", data.cast(), data_length) }?;
        Ok((state.worker).reject(id, RejectReason::from_code(reason), data)?)
    })
}

/// Finishes what was posted, delivers `farewell` and ends the connection. ANYRDMA_EVENT_ENDED follows
/// within the timeout. If the data is refused, the connection stays open. `farewell` may be NULL.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_disconnect(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
    farewell: *const anyrdma_farewell,
    timeout_ms: c_int,
) -> anyrdma_result {
    worker.call_on(connection, |state, id| {
        // SAFETY: the header's rules.
        let farewell = unsafe { options::farewell(farewell) }?;
        Ok((state.worker).disconnect(id, &farewell, deadline(timeout_ms))?)
    })
}

/// Ends a connection at once, at any step. Its operations fail, and ANYRDMA_EVENT_ENDED follows.
///
/// Ownership: posted memory stays in use until its completions. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_abort(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
) -> anyrdma_result {
    worker.call_on(connection, |state, id| {
        state.worker.abort(id);
        Ok(())
    })
}
