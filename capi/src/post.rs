//! Posting, on a connection or on a shared queue of receives.

use std::mem::MaybeUninit;

use anyrdma::{Operation, Queue, SharedReceivesId, Token};

use crate::arguments::{Inputs, output};
use crate::domain::anyrdma_domain;
use crate::error::{Failure, Result, anyrdma_result};
use crate::handshake::anyrdma_connection;
use crate::memory::{Region, Regions};
use crate::operation::{
    ANYRDMA_OPERATION_READ, ANYRDMA_OPERATION_RECEIVE, ANYRDMA_OPERATION_SEND,
    ANYRDMA_OPERATION_WRITE, anyrdma_operation,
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
        let mut operations = unsafe { Inputs::new(operations, count) }?;
        // SAFETY: the header's rules.
        let outcome = (state.worker).queue(connection.into(), |queue| unsafe {
            post(queue, &mut operations)
        });
        *posted = count - operations.remaining();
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
        let (mut receives, mut regions) =
            (unsafe { Inputs::new(receives, count) }?, Regions::default());
        while let Some(given) = receives.peek() {
            // SAFETY: the header's rules.
            let receive = unsafe { given.get(&mut regions) }?;
            state.worker.post_shared(id, Token(given.token), receive)?;
            receives.skip();
            *posted += 1;
        }
        Ok(())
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

type Operations<'a> = Inputs<'a, anyrdma_operation>;

/// Posts until one is refused.
///
/// # Safety
///
/// The operations keep the header's rules.
#[inline(always)]
unsafe fn post(queue: &mut Queue<'_>, operations: &mut Operations<'_>) -> Result {
    let mut regions = Regions::default();
    while let Some(first) = operations.peek() {
        let before = operations.remaining();
        if first.flags == 0
            && first.local.memory.id != 0
            && let Ok(region) = regions.get(first.local.memory)
        {
            match first.kind {
                ANYRDMA_OPERATION_SEND => {
                    post_run::<ANYRDMA_OPERATION_SEND>(queue, operations, first, region)
                }
                ANYRDMA_OPERATION_RECEIVE => {
                    post_run::<ANYRDMA_OPERATION_RECEIVE>(queue, operations, first, region)
                }
                ANYRDMA_OPERATION_WRITE => {
                    post_run::<ANYRDMA_OPERATION_WRITE>(queue, operations, first, region)
                }
                ANYRDMA_OPERATION_READ => {
                    post_run::<ANYRDMA_OPERATION_READ>(queue, operations, first, region)
                }
                _ => Ok(()),
            }?;
        }
        if operations.remaining() == before {
            // SAFETY: the caller's promise.
            unsafe { post_one(queue, first, &mut regions) }?;
            operations.skip();
        }
    }
    Ok(())
}

/// Posts for as long as the operations are of this kind, have no flags, and lie within the host memory
/// of the first. Knowing all that, the queue keeps only the checks that can concern them.
#[inline(never)]
fn post_run<const KIND: u32>(
    queue: &mut Queue<'_>,
    operations: &mut Operations<'_>,
    first: &anyrdma_operation,
    region: &Region,
) -> Result {
    let (Region::Host(host), memory) = (region, first.local.memory.id) else {
        return Ok(());
    };
    let mut refusal = None;
    operations.take_while(
        #[inline(always)]
        |given| {
            if [given.kind, given.flags] != [KIND, 0] || given.local.memory.id != memory {
                return false;
            }
            let (token, local, remote) = (Token(given.token), &given.local, given.remote.into());
            let operation = match KIND {
                ANYRDMA_OPERATION_SEND => host.buffer(local).map(Operation::send),
                ANYRDMA_OPERATION_RECEIVE if token != Token::RECEIVE => {
                    host.buffer(local).map(Operation::receive)
                }
                ANYRDMA_OPERATION_WRITE => {
                    host.buffer(local).map(|it| Operation::write(it, remote))
                }
                ANYRDMA_OPERATION_READ => host.sink(local).map(|it| Operation::read(it, remote)),
                _ => None,
            };
            let Some(operation) = operation else {
                return false;
            };
            let Err(refused) = queue.post(token, operation) else {
                return true;
            };
            refusal = Some(refused.error);
            false
        },
    );
    refusal.map_or(Ok(()), |error| Err(error.into()))
}

/// # Safety
///
/// As for [`post`].
#[inline(never)]
unsafe fn post_one(
    queue: &mut Queue<'_>,
    given: &anyrdma_operation,
    regions: &mut Regions,
) -> Result {
    // SAFETY: the caller's promise.
    Ok(queue.post_any(Token(given.token), &mut unsafe { given.get(regions) }?)?)
}
