//! A worker, and what is kept beside it for C.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};

use anyrdma::{
    Buffer, ConnectionId, ConnectionInfo, Event, ListenerId, SharedReceivesId, Transports, Worker,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::arguments::{optional_text, output};
use crate::domain::ConnectionDomain;
use crate::error::{Failure, Result, anyrdma_result, boundary};
use crate::handshake::anyrdma_connection;
use crate::info::{self, anyrdma_info};
use crate::loans::Loans;
use crate::table::Table;

/// The mutex is never locked: it makes a worker `Sync`, and the table gives it to one call at a time.
static WORKERS: Table<Mutex<Box<State>>> = Table::new("worker");

/// Any number of listeners and connections, on any of several transports, behind one poll and one
/// descriptor. Calls start things, and events report how they went. Make one for each busy thread.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_worker {
    /// Opaque.
    id: u64,
}

pub(crate) struct State {
    pub(crate) worker: Worker,
    /// What the last poll found and the caller has not had, the oldest last.
    pub(crate) pending: Vec<Event>,
    pub(crate) ledger: Ledger,
}

/// What the caller holds of a worker's.
#[derive(Default)]
pub(crate) struct Ledger {
    /// Until the caller has had its last event.
    pub(crate) connections: FxHashMap<ConnectionId, Connection>,
    pub(crate) listeners: FxHashSet<ListenerId>,
    pub(crate) shared_receives: FxHashSet<SharedReceivesId>,
    pub(crate) loans: Loans,
    /// The library's receives whose messages the caller may be reading.
    pub(crate) messages: Vec<(ConnectionId, Buffer)>,
}

#[derive(Default)]
pub(crate) struct Connection {
    /// The caller's pointer, which is only handed back.
    pub(crate) context: usize,
    domain: ConnectionDomain,
}

/// The library's release, such as "0.1.1".
///
/// Ownership: static. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Makes a worker. It succeeds even where its transports have no device.
///
/// `transports` is "auto", or a comma list of "ib", "roce", "iwarp", "user-roce" and "user-iwarp" in
/// order of preference. NULL takes ANYRDMA_TRANSPORT from the environment, or else "auto".
///
/// Ownership: yours, until anyrdma_worker_free. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_worker_new(
    transports: *const c_char,
    worker: Option<&mut MaybeUninit<anyrdma_worker>>,
) -> anyrdma_result {
    boundary(|| {
        let worker = output("worker", worker)?;
        // SAFETY: the header's rules.
        let transports = unsafe { self::transports(transports) }?;
        worker.write(State::insert(Worker::new(transports)?)?);
        Ok(())
    })
}

/// Frees a worker, with its listeners and connections. Live connections deliver what was posted in
/// the background, and hold its memory until then. To know when that is free, first end each
/// connection and wait for its ANYRDMA_EVENT_ENDED.
///
/// Ownership: ends the handle and the worker's loans. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_worker_free(worker: anyrdma_worker) -> anyrdma_result {
    boundary(|| WORKERS.remove(worker.id).map(drop))
}

/// Gives the descriptor that your event loop watches for reading. See anyrdma_arm.
///
/// Ownership: the worker's, so do not read or close it. It never changes. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_worker_descriptor(
    worker: anyrdma_worker,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> anyrdma_result {
    worker.call(|state| {
        output("descriptor", descriptor)?.write(state.worker.as_fd().as_raw_fd());
        Ok(())
    })
}

/// Sets the pointer that a connection's later events have as their `context`.
///
/// Ownership: the library never follows or frees it. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_set_context(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
    context: *mut c_void,
) -> anyrdma_result {
    worker.call_on(connection, |state, id| {
        let connection = state.ledger.connections.entry(id).or_default();
        connection.context = context.expose_provenance();
        Ok(())
    })
}

/// Gives C a worker that Rust has made, as the benchmarks do with their device.
pub fn export_worker(worker: Worker) -> Option<anyrdma_worker> {
    State::insert(worker).ok()
}

/// # Safety
///
/// `names` keeps the header's rules.
pub(crate) unsafe fn transports(names: *const c_char) -> Result<Transports> {
    // SAFETY: the caller's promise.
    let names = unsafe { optional_text("transports", names) }?;
    Ok(names.map_or_else(Transports::from_env, str::parse)?)
}

impl anyrdma_worker {
    /// Runs the body of an exported function, in this worker's turn.
    #[inline(always)]
    pub(crate) fn call(self, call: impl FnOnce(&mut State) -> Result) -> anyrdma_result {
        boundary(
            #[inline(always)]
            || {
                let mut state = WORKERS.write(self.id)?;
                call(state.get_mut().unwrap_or_else(PoisonError::into_inner))
            },
        )
    }

    /// The same, for one of its connections. Some of Rust's calls would pass over a stale one.
    pub(crate) fn call_on(
        self,
        connection: anyrdma_connection,
        call: impl FnOnce(&mut State, ConnectionId) -> Result,
    ) -> anyrdma_result {
        self.call(|state| call(state, state.ledger.find(connection)?))
    }
}

impl State {
    fn insert(worker: Worker) -> Result<anyrdma_worker> {
        let state = Box::new(Self {
            worker,
            pending: Vec::new(),
            ledger: Ledger::default(),
        });
        WORKERS
            .insert(Mutex::new(state))
            .map(|id| anyrdma_worker { id })
    }
}

impl Ledger {
    pub(crate) fn find(&self, connection: anyrdma_connection) -> Result<ConnectionId> {
        let id = Some(connection.into()).filter(|id| self.connections.contains_key(id));
        id.ok_or_else(|| Failure::bad_handle("connection", connection.id))
    }

    /// Enters a connection if it is new, and lends what is known of it.
    pub(crate) fn lend_info(&mut self, info: &ConnectionInfo) -> Result<*const anyrdma_info> {
        let connection = self.connections.entry(info.id).or_default();
        let domain = connection.domain.handle(info)?;
        Ok(info::lend(info, domain, &mut self.loans))
    }
}
