//! Taking a worker's events, and sleeping until there are some.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use anyrdma::{ConnectionId, Operation, Queue, Token, Transfer};

use crate::arguments::{Outputs, deadline, output};
use crate::error::{Failure, Result, anyrdma_result};
use crate::event::{ANYRDMA_EVENT_COMPLETED, anyrdma_event};
use crate::worker::{Ledger, State, anyrdma_worker};

/// Makes progress without waiting, and fills in up to `capacity` events. `count` always gets their
/// number, even with an error. The events of one connection come in the order of its life.
///
/// Ownership: ends the worker's loans, and makes new ones. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_poll(
    worker: anyrdma_worker,
    events: *mut anyrdma_event,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> anyrdma_result {
    // SAFETY: the header's rules.
    unsafe { fill(worker, events, capacity, count, State::poll) }
}

/// As anyrdma_poll, but sleeps until there is an event. If the timeout passes first, it succeeds with
/// none. A signal does not end it.
///
/// Ownership: as for anyrdma_poll. Threads: the worker's turn, which it keeps while it sleeps. To let
/// other threads post meanwhile, sleep on the descriptor instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_wait(
    worker: anyrdma_worker,
    events: *mut anyrdma_event,
    capacity: usize,
    timeout_ms: c_int,
    count: Option<&mut MaybeUninit<usize>>,
) -> anyrdma_result {
    let deadline = deadline(timeout_ms);
    let wait = |state: &mut State, events: &mut Outputs<_>| loop {
        if state.pending.is_empty() {
            let waited = state.worker.wait(&mut state.pending, deadline);
            state.pending.reverse();
            waited?;
        }
        state.report(events)?;
        if events.remaining() < capacity || deadline.has_passed() {
            return Ok(());
        }
    };
    // SAFETY: the header's rules.
    unsafe { fill(worker, events, capacity, count, wait) }
}

/// Call this before your event loop sleeps. If `armed` becomes true, the worker's descriptor will
/// become readable when there is something to poll for. If false, poll again first. Each poll undoes
/// the arming. The descriptor can be watched for its level or for edges.
///
/// Ownership: ends the worker's loans. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_arm(
    worker: anyrdma_worker,
    armed: Option<&mut MaybeUninit<bool>>,
) -> anyrdma_result {
    worker.call(|state| {
        let armed = output("armed", armed)?;
        state.end_loans();
        armed.write(state.pending.is_empty() && state.worker.arm()?);
        Ok(())
    })
}

/// # Safety
///
/// `events` keeps the header's rules.
#[inline(always)]
unsafe fn fill(
    worker: anyrdma_worker,
    events: *mut anyrdma_event,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
    take: impl FnOnce(&mut State, &mut Outputs<anyrdma_event>) -> Result,
) -> anyrdma_result {
    let count = output("count", count).map(|count| count.write(0));
    worker.call(|state| {
        let count = count?;
        if capacity == 0 {
            return Err(Failure::invalid("there is no room for an event"));
        }
        // SAFETY: the caller's promise.
        let mut events = unsafe { Outputs::new(events, capacity) }?;
        state.end_loans();
        let taken = take(state, &mut events);
        *count = capacity - events.remaining();
        taken
    })
}

impl State {
    /// Completions that find no room become pending events, so nothing overtakes them.
    #[inline(always)]
    fn poll(&mut self, events: &mut Outputs<anyrdma_event>) -> Result {
        if self.pending.is_empty() {
            let polled = (self.worker).poll_queues(
                &mut self.pending,
                #[inline(always)]
                |queue| self.ledger.serve(queue, events),
            );
            if self.pending.is_empty() {
                return Ok(polled?);
            }
            self.pending.reverse();
            polled?;
        }
        self.report(events)
    }

    fn report(&mut self, events: &mut Outputs<anyrdma_event>) -> Result {
        while let Some(event) = self.pending.pop_if(|_| events.remaining() > 0) {
            if let Some(event) = self.ledger.report(event)? {
                events.push(event);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn end_loans(&mut self) {
        self.ledger.loans.end();
        if !self.ledger.messages.is_empty() {
            self.receive_again();
        }
    }

    #[inline(never)]
    fn receive_again(&mut self) {
        let mut messages = self.ledger.messages.drain(..).peekable();
        while let Some(&(id, _)) = messages.peek() {
            let mut run = std::iter::from_fn(|| messages.next_if(|(next, _)| *next == id));
            // A refusal means that the connection is ending, or that the caller has filled its queue.
            let _ = self.worker.queue(id, |queue| {
                (run.by_ref())
                    .for_each(|(_, it)| drop(queue.post(Token::RECEIVE, Operation::receive(it))))
            });
            run.for_each(drop);
        }
    }
}

impl Ledger {
    #[inline(always)]
    fn serve(&mut self, queue: &mut Queue<'_>, events: &mut Outputs<anyrdma_event>) {
        let (id, context) = (queue.info().id, self.context(queue.info().id));
        loop {
            take_plain(queue, events, id, context);
            if events.remaining() == 0 {
                return;
            }
            let Some(done) = queue.completion() else {
                return;
            };
            let blank = anyrdma_event::new(ANYRDMA_EVENT_COMPLETED, id).with_context(context);
            if let Some(event) =
                self.complete(&blank, done.token, done.kind, done.result(), done.memory)
            {
                events.push(event);
            }
        }
    }
}

/// The commonest completions. In a function of its own, their loop has the registers to itself.
#[inline(never)]
fn take_plain(
    queue: &mut Queue<'_>,
    events: &mut Outputs<anyrdma_event>,
    id: ConnectionId,
    context: *mut c_void,
) {
    let blank = || anyrdma_event::new(ANYRDMA_EVENT_COMPLETED, id).with_context(context);
    events.in_registers(|events| {
        queue.take_plain(events.remaining(), |token, kind, length| {
            events.push(blank().of(token, kind, &Transfer::of(length)));
        });
    });
}
