//! What a worker reports.

use std::ffi::c_void;
use std::num::NonZeroU64;
use std::ptr::with_exposed_provenance_mut;

use anyrdma::{ConnectionId, End, Event, Memory, OperationKind, Token, Transfer};

use crate::arguments::Growable;
use crate::error::{Failure, Result, anyrdma_error};
use crate::grant::{Open, anyrdma_grant};
use crate::handshake::{anyrdma_connection, anyrdma_listener};
use crate::info::anyrdma_info;
use crate::loans::Loans;
use crate::operation;
use crate::worker::Ledger;

/// Event: a peer wants to connect. Accept or reject. It has `info`, as do the next three.
pub const ANYRDMA_EVENT_REQUEST: u32 = 1;
/// Event: the address is resolved and the queues exist. Connect.
pub const ANYRDMA_EVENT_PREPARED: u32 = 2;
/// Event: the peer accepted, and your offer asked to review that. Confirm or reject.
pub const ANYRDMA_EVENT_REPLY: u32 = 3;
/// Event: the connection is live.
pub const ANYRDMA_EVENT_CONNECTED: u32 = 4;
/// Event: an operation has ended, and its bytes are yours again. If it failed it has `error`, and may
/// or may not have taken effect.
pub const ANYRDMA_EVENT_COMPLETED: u32 = 5;
/// Event: a post that was refused with ANYRDMA_WOULD_BLOCK is worth trying again.
pub const ANYRDMA_EVENT_WRITABLE: u32 = 6;
/// Event: the last of every connection, after all its completions. `error` is the cause, which for an
/// orderly end is ANYRDMA_CLOSED or ANYRDMA_PEER_DISCONNECTED.
pub const ANYRDMA_EVENT_ENDED: u32 = 7;
/// Event: `listener` has stopped for good, because of `error`.
pub const ANYRDMA_EVENT_LISTENER_FAILED: u32 = 8;

/// Outcome: a receive has `immediate`.
pub const ANYRDMA_OUTCOME_IMMEDIATE: u32 = 1 << 0;
/// Outcome: a receive has `invalidated`.
pub const ANYRDMA_OUTCOME_INVALIDATED: u32 = 1 << 1;
/// Outcome: a WRITE with immediate data used the receive up, so `length` bytes went to granted memory.
pub const ANYRDMA_OUTCOME_BY_WRITE: u32 = 1 << 2;
/// Outcome: at the end, every operation but the receives had finished.
pub const ANYRDMA_OUTCOME_DRAINED: u32 = 1 << 3;
/// Outcome: this end disconnected, and the peer is known to have all that came before, and the farewell.
pub const ANYRDMA_OUTCOME_CONFIRMED: u32 = 1 << 4;

/// Something that happened. Fields that do not apply are zero, and its pointers are loans of the
/// worker's. Pass over a kind that you do not know.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_event {
    /// Set by ANYRDMA_INIT.
    size: u32,
    /// One of ANYRDMA_EVENT_*.
    kind: u32,
    /// The connection that it is about.
    connection: anyrdma_connection,
    /// What you gave anyrdma_set_context, by the time of the poll.
    context: *mut c_void,
    /// The token of the operation that completed.
    token: u64,
    /// The bytes that it moved.
    length: usize,
    /// Its kind: one of ANYRDMA_OPERATION_*.
    operation: u32,
    /// Any of ANYRDMA_OUTCOME_*.
    flags: u32,
    /// What went wrong, or NULL.
    error: *const anyrdma_error,
    /// The message, if one of the library's receives took it. The library posts that again when the
    /// loan ends.
    data: *const u8,
    /// What is known of the connection.
    info: *const anyrdma_info,
    /// The peer's immediate data.
    immediate: u32,
    /// The key of the grant that the message closed.
    invalidated: u32,
    /// The value that an atomic found.
    previous: u64,
    /// Who sent a datagram.
    sender: u64,
    /// What ANYRDMA_OPERATION_GRANT made. It is yours, until anyrdma_grant_revoke.
    grant: anyrdma_grant,
    /// The listener that failed.
    listener: anyrdma_listener,
}

// SAFETY: it starts with its size, and has only numbers and raw pointers.
unsafe impl Growable for anyrdma_event {
    const NAME: &'static str = "anyrdma_event";
}

impl anyrdma_event {
    #[inline(always)]
    pub(crate) fn new(kind: u32, connection: ConnectionId) -> Self {
        Self {
            kind,
            connection: connection.into(),
            ..Self::zeroed()
        }
    }

    #[inline(always)]
    pub(crate) fn with_context(self, context: *mut c_void) -> Self {
        Self { context, ..self }
    }

    /// Makes a completion that of an operation that has succeeded.
    #[inline(always)]
    pub(crate) fn of(self, token: Token, kind: OperationKind, transfer: &Transfer) -> Self {
        Self {
            token: token.0,
            operation: operation::number(kind),
            length: transfer.length,
            flags: flag(ANYRDMA_OUTCOME_IMMEDIATE, transfer.immediate.is_some())
                | flag(ANYRDMA_OUTCOME_INVALIDATED, transfer.invalidated.is_some())
                | flag(ANYRDMA_OUTCOME_BY_WRITE, transfer.by_write),
            immediate: transfer.immediate.unwrap_or(0),
            invalidated: transfer.invalidated.map_or(0, |key| key.0),
            previous: transfer.previous.unwrap_or(0),
            sender: transfer.sender.map_or(0, |it| NonZeroU64::from(it).get()),
            ..self
        }
    }

    /// Hands over the grant, if that is what `memory` is. The caller's own bytes need no handing back.
    pub(crate) fn with_memory(mut self, memory: Memory) -> Result<Self> {
        if let Memory::Grant(grant) = memory {
            self.grant = Open::Host(grant).insert()?;
        }
        Ok(self)
    }

    /// Makes an end say how it went.
    pub(crate) fn with_end(mut self, end: End, loans: &mut Loans) -> Self {
        self.flags = flag(ANYRDMA_OUTCOME_DRAINED, end.drained)
            | flag(ANYRDMA_OUTCOME_CONFIRMED, end.confirmed);
        self.with_error(end.cause.into(), loans)
    }

    fn with_error(mut self, failure: Failure, loans: &mut Loans) -> Self {
        self.error = failure.lend(loans);
        self
    }
}

impl Ledger {
    /// An event that says only which connection it is about.
    #[inline(always)]
    pub(crate) fn blank(&self, kind: u32, id: ConnectionId) -> anyrdma_event {
        anyrdma_event::new(kind, id).with_context(self.context(id))
    }

    #[inline(always)]
    pub(crate) fn context(&self, id: ConnectionId) -> *mut c_void {
        with_exposed_provenance_mut(self.connections.get(&id).map_or(0, |it| it.context))
    }

    /// Enters an event, and returns what the caller is to see of it.
    pub(crate) fn report(&mut self, event: Event) -> Result<Option<anyrdma_event>> {
        let (kind, info) = match event {
            Event::Request(info) => (ANYRDMA_EVENT_REQUEST, info),
            Event::Prepared(info) => (ANYRDMA_EVENT_PREPARED, info),
            Event::Reply(info) => (ANYRDMA_EVENT_REPLY, info),
            Event::Connected(info) => (ANYRDMA_EVENT_CONNECTED, info),
            Event::Completed(done) => {
                let blank = self.blank(ANYRDMA_EVENT_COMPLETED, done.connection);
                return Ok(self.complete(&blank, done.token, done.kind, done.result, done.memory));
            }
            Event::Writable(id) => return Ok(Some(self.blank(ANYRDMA_EVENT_WRITABLE, id))),
            Event::Ended(end) => {
                let blank = self.blank(ANYRDMA_EVENT_ENDED, end.connection);
                self.connections.remove(&end.connection);
                return Ok(Some(blank.with_end(end, &mut self.loans)));
            }
            Event::ListenerFailed(id, error) => {
                self.listeners.remove(&id);
                let event = anyrdma_event {
                    kind: ANYRDMA_EVENT_LISTENER_FAILED,
                    listener: id.into(),
                    ..anyrdma_event::zeroed()
                };
                return Ok(Some(event.with_error(error.into(), &mut self.loans)));
            }
            _ => return Ok(None),
        };
        Ok(Some(anyrdma_event {
            info: self.lend_info(&info)?,
            ..self.blank(kind, info.id)
        }))
    }

    /// The same for a completion. The caller hears of the library's receives only when they bring something.
    #[inline(never)]
    pub(crate) fn complete(
        &mut self,
        blank: &anyrdma_event,
        token: Token,
        kind: OperationKind,
        result: anyrdma::Result<Transfer>,
        memory: Memory,
    ) -> Option<anyrdma_event> {
        let mut event = blank.of(token, kind, result.as_ref().unwrap_or(&Transfer::default()));
        if (token, kind) == (Token::RECEIVE, OperationKind::Receive) {
            let buffer = result.ok().and(memory.into_buffer().ok())?;
            if event.flags & ANYRDMA_OUTCOME_BY_WRITE == 0 {
                event.data = buffer.as_ptr();
            }
            self.messages.push((event.connection.into(), buffer));
            return Some(event);
        }
        let outcome = (result.map_err(Failure::from)).and_then(|_| event.with_memory(memory));
        Some(outcome.unwrap_or_else(|failure| event.with_error(failure, &mut self.loans)))
    }
}

#[inline(always)]
fn flag(flag: u32, is_set: bool) -> u32 {
    if is_set { flag } else { 0 }
}
