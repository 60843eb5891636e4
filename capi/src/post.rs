//! Posting, on a connection or on a shared queue of receives.

use std::mem::MaybeUninit;

use anyrdma::{Operation, Queue, SharedReceivesId, Token};

use crate::arguments::{Inputs, output};
use crate::domain::anyrdma_domain;
use crate::error::{Failure, Result, anyrdma_result};
use crate::handshake::anyrdma_connection;
use crate::memory::Regions;
use crate::operation::{
    ANYRDMA_OPERATION_READ, ANYRDMA_OPERATION_RECEIVE, ANYRDMA_OPERATION_SEND,
    ANYRDMA_OPERATION_WRITE, ANYRDMA_TOKEN_RECEIVE, anyrdma_operation,
};
use crate::worker::{Ledger, anyrdma_worker};

/// A queue of receives that several of a worker's connections draw on.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_shared_receives {
    /// Opaque.
    pub(crate) id: u64,
}

/// Starts `count` operations, which go to the device together. It stops at the first that is refused,
/// and those before it stay posted. `posted`, which may be NULL, always gets their number. Each of them
/// ends in exactly one ANYRDMA_EVENT_COMPLETED.
///
/// Receives can be posted once a connection is prepared, and the rest once it is connected. Receives
/// complete in the order posted, and so do the rest. After ANYRDMA_WOULD_BLOCK from a full send queue,
/// wait for ANYRDMA_EVENT_WRITABLE.
///
/// Ownership: the structs are yours again at once. The bytes that they name are the library's until
/// their completions: change none, and let nothing else use those that a receive or a READ fills.
/// Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_post(
    worker: anyrdma_worker,
    connection: anyrdma_connection,
    operations: *const anyrdma_operation,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
) -> anyrdma_result {
    let mut unwanted = MaybeUninit::uninit();
    let posted = posted.unwrap_or(&mut unwanted).write(0);
    worker.call(|state| {
        // SAFETY: the header's rules.
        let operations = unsafe { Inputs::new(operations, count) }?;
        let outcome = state.worker.queue(connection.into(), |queue| {
            each(
                operations,
                count,
                posted,
                #[inline(always)]
                |operation, regions| {
                    // SAFETY: the header's rules.
                    unsafe { post(queue, operation, regions) }
                },
            )
        });
        outcome.or_else(|error| state.ledger.find(connection).and(Err(error.into())))?
    })
}

/// Makes a queue for `depth` receives of at least `size` bytes, for connections of `domain` that name
/// it in their options. It needs ANYRDMA_FEATURE_SHARED_RECEIVES.
///
/// Ownership: yours, until anyrdma_shared_receives_free or the worker's end. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_shared_receives_new(
    worker: anyrdma_worker,
    domain: anyrdma_domain,
    depth: usize,
    size: usize,
    queue: Option<&mut MaybeUninit<anyrdma_shared_receives>>,
) -> anyrdma_result {
    worker.call(|state| {
        let queue = output("queue", queue)?;
        let id = (state.worker).create_shared_receives(&domain.get()?, depth, size)?;
        state.ledger.shared_receives.insert(id);
        queue.write(id.into());
        Ok(())
    })
}

/// Adds receives to a shared queue. Each completes on the connection whose message it takes.
///
/// Ownership and threads: as for anyrdma_post.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_shared_receives_post(
    worker: anyrdma_worker,
    queue: anyrdma_shared_receives,
    receives: *const anyrdma_operation,
    count: usize,
    posted: Option<&mut MaybeUninit<usize>>,
) -> anyrdma_result {
    let mut unwanted = MaybeUninit::uninit();
    let posted = posted.unwrap_or(&mut unwanted).write(0);
    worker.call(|state| {
        let id = queue.find(&state.ledger)?;
        // SAFETY: the header's rules.
        let receives = unsafe { Inputs::new(receives, count) }?;
        each(receives, count, posted, |receive, regions| {
            // SAFETY: the header's rules.
            let (token, receive) = (Token(receive.token), unsafe { receive.get(regions) }?);
            Ok(state.worker.post_shared(id, token, receive)?)
        })
    })
}

/// Frees a shared queue that no connection uses.
///
/// Ownership: ends the handle. The bytes of its unused receives are yours again, with no completion.
/// Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_shared_receives_free(
    worker: anyrdma_worker,
    queue: anyrdma_shared_receives,
) -> anyrdma_result {
    worker.call(|state| {
        let id = queue.find(&state.ledger)?;
        state.worker.close_shared_receives(id)?;
        state.ledger.shared_receives.remove(&id);
        Ok(())
    })
}

impl anyrdma_shared_receives {
    fn find(self, ledger: &Ledger) -> Result<SharedReceivesId> {
        let id = ledger.shared_receives.get(&self.into()).copied();
        id.ok_or_else(|| Failure::bad_handle("shared receives", self.id))
    }
}

/// Posts until one of the `count` is refused, and says how many were not.
#[inline(always)]
fn each(
    mut operations: Inputs<'_, anyrdma_operation>,
    count: usize,
    posted: &mut usize,
    mut post: impl FnMut(&anyrdma_operation, &mut Regions) -> Result,
) -> Result {
    let mut regions = Regions::default();
    while let Some(operation) = operations.next() {
        if let Err(failure) = post(operation, &mut regions) {
            *posted = count - operations.remaining() - 1;
            return Err(failure);
        }
    }
    *posted = count;
    Ok(())
}

/// The commonest operations get code of their own, in which the queue keeps only their checks.
///
/// # Safety
///
/// `given` keeps the header's rules.
#[inline(always)]
unsafe fn post(queue: &mut Queue<'_>, given: &anyrdma_operation, regions: &mut Regions) -> Result {
    let (token, local) = (Token(given.token), &given.local);
    if given.flags == 0
        && local.memory.id != 0
        && let Ok(region) = regions.get(local.memory)
    {
        macro_rules! post {
            ($view:ident, $operation:expr) => {
                if let Some($view) = region.$view(local) {
                    return Ok(queue.post(token, $operation)?);
                }
            };
        }
        match given.kind {
            ANYRDMA_OPERATION_SEND => post!(buffer, Operation::send(buffer)),
            ANYRDMA_OPERATION_RECEIVE if given.token != ANYRDMA_TOKEN_RECEIVE => {
                post!(buffer, Operation::receive(buffer))
            }
            ANYRDMA_OPERATION_WRITE => post!(buffer, Operation::write(buffer, given.remote.into())),
            ANYRDMA_OPERATION_READ => post!(sink, Operation::read(sink, given.remote.into())),
            _ => {}
        }
    }
    // SAFETY: the caller's promise.
    unsafe { post_any(queue, given, regions) }
}

/// # Safety
///
/// As for [`post`].
#[inline(never)]
unsafe fn post_any(
    queue: &mut Queue<'_>,
    given: &anyrdma_operation,
    regions: &mut Regions,
) -> Result {
    // SAFETY: the caller's promise.
    Ok(queue.post_any(Token(given.token), &mut unsafe { given.get(regions) }?)?)
}
