//! The work that can be posted.

use std::num::NonZeroU64;

use anyrdma::{Memory, Operation, OperationKind, RemoteMemory, Token};

use crate::arguments::{Growable, items, known_flags};
use crate::error::{Failure, Result};
use crate::grant::anyrdma_remote;
use crate::memory::{self, Regions, anyrdma_segment};

/// Operation: sends `local` as one message, which may be empty.
pub const ANYRDMA_OPERATION_SEND: u32 = 1;
/// Operation: takes one message into `local`, which has at least the connection's receive_size.
pub const ANYRDMA_OPERATION_RECEIVE: u32 = 2;
/// Operation: writes all of `local` to the start of `remote`.
pub const ANYRDMA_OPERATION_WRITE: u32 = 3;
/// Operation: reads all of `remote` into the start of `local`.
pub const ANYRDMA_OPERATION_READ: u32 = 4;
/// Operation: adds `operand` to the first eight bytes of `remote`. With ANYRDMA_POST_COMPARE_SWAP it
/// stores `operand` there instead, if they hold `expected`.
pub const ANYRDMA_OPERATION_ATOMIC: u32 = 5;
/// Operation: opens `local` to the peer for one I/O, in `roles` that it is registered for. This binds a
/// memory window where the device has them. The completion has the grant.
pub const ANYRDMA_OPERATION_GRANT: u32 = 6;

/// Post: a send or a WRITE carries `immediate`. A WRITE then uses up one of the peer's receives.
pub const ANYRDMA_POST_IMMEDIATE: u32 = 1 << 0;
/// Post: a send closes the peer's grant that has the key of `remote`.
pub const ANYRDMA_POST_INVALIDATE: u32 = 1 << 1;
/// Post: hold it until the READs and atomics that were posted before it have finished.
pub const ANYRDMA_POST_FENCE: u32 = 1 << 2;
/// Post: wake a peer that sleeps for solicited events only.
pub const ANYRDMA_POST_SOLICITED: u32 = 1 << 3;
/// Post: refuse it with ANYRDMA_WOULD_BLOCK, rather than queue it, while the peer has no receive.
pub const ANYRDMA_POST_WITHOUT_WAITING: u32 = 1 << 4;
/// Post: an atomic is a compare-swap.
pub const ANYRDMA_POST_COMPARE_SWAP: u32 = 1 << 5;
/// Post: a datagram goes to `peer`, rather than to the service that was looked up.
pub const ANYRDMA_POST_TO_PEER: u32 = 1 << 6;
/// Post: use the list `segments` in place of `local`.
pub const ANYRDMA_POST_SEGMENTS: u32 = 1 << 7;

/// The token of the receives that the library posts. The 256 highest tokens are the library's.
pub const ANYRDMA_TOKEN_RECEIVE: u64 = 0xffff_ffff_ffff_ffff;

const _: () = assert!(ANYRDMA_TOKEN_RECEIVE == Token::RECEIVE.0);

/// One piece of work. A field counts only where the kind or a flag names it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_operation {
    /// Set by ANYRDMA_INIT.
    size: u32,
    /// One of ANYRDMA_OPERATION_*.
    pub(crate) kind: u32,
    /// Any of ANYRDMA_POST_*.
    pub(crate) flags: u32,
    /// Immediate data.
    immediate: u32,
    /// Your name for it, which its completion has.
    pub(crate) token: u64,
    /// This end's memory. All zeros are none.
    pub(crate) local: anyrdma_segment,
    /// The peer's memory.
    pub(crate) remote: anyrdma_remote,
    /// A scatter list.
    segments: *const anyrdma_segment,
    /// Its length.
    segment_count: u32,
    /// What a grant opens.
    roles: u32,
    /// What an atomic adds or stores.
    operand: u64,
    /// What a compare-swap must find.
    expected: u64,
    /// The `sender` of an earlier datagram.
    peer: u64,
}

// SAFETY: it starts with its size, and has only numbers and raw pointers.
unsafe impl Growable for anyrdma_operation {
    const NAME: &'static str = "anyrdma_operation";
}

impl anyrdma_operation {
    /// # Safety
    ///
    /// `segments` keeps the header's rules.
    pub(crate) unsafe fn get(&self, regions: &mut Regions) -> Result<Operation> {
        known_flags(Self::NAME, self.flags, 2 * ANYRDMA_POST_SEGMENTS - 1)?;
        let (has, remote) = (
            |flag| self.flags & flag != 0,
            RemoteMemory::from(self.remote),
        );
        // SAFETY: the caller's promise.
        let mut local = || unsafe { self.memory(regions) };
        let mut operation = match (self.kind, has(ANYRDMA_POST_COMPARE_SWAP)) {
            (ANYRDMA_OPERATION_ATOMIC, true) => {
                Operation::compare_swap(remote, self.expected, self.operand)
            }
            (_, true) => return Err(Failure::invalid("only an atomic can be a compare-swap")),
            (ANYRDMA_OPERATION_ATOMIC, _) => Operation::fetch_add(remote, self.operand),
            (ANYRDMA_OPERATION_SEND, _) => Operation::send(local()?),
            // Its completion would be taken for that of one of the library's.
            (ANYRDMA_OPERATION_RECEIVE, _) if self.token == ANYRDMA_TOKEN_RECEIVE => {
                return Err(Failure::invalid(
                    "ANYRDMA_TOKEN_RECEIVE is for the library's receives",
                ));
            }
            (ANYRDMA_OPERATION_RECEIVE, _) => Operation::receive(local()?),
            (ANYRDMA_OPERATION_WRITE, _) => Operation::write(local()?, remote),
            (ANYRDMA_OPERATION_READ, _) => Operation::read(local()?, remote),
            (ANYRDMA_OPERATION_GRANT, _) => {
                Operation::grant(local()?.into_buffer()?, memory::roles(self.roles)?)
            }
            (kind, _) => {
                return Err(Failure::invalid(format!(
                    "there is no kind of operation {kind}"
                )));
            }
        };
        if has(ANYRDMA_POST_IMMEDIATE) {
            operation = operation.with_immediate(self.immediate);
        }
        if has(ANYRDMA_POST_INVALIDATE) {
            operation = operation.invalidating(remote.key());
        }
        if has(ANYRDMA_POST_FENCE) {
            operation = operation.fenced();
        }
        if has(ANYRDMA_POST_SOLICITED) {
            operation = operation.solicited();
        }
        if has(ANYRDMA_POST_WITHOUT_WAITING) {
            operation = operation.without_waiting();
        }
        if has(ANYRDMA_POST_TO_PEER) {
            let peer =
                NonZeroU64::new(self.peer).ok_or_else(|| Failure::invalid("peer is zero"))?;
            operation = operation.to(peer.into());
        }
        Ok(operation)
    }

    /// # Safety
    ///
    /// As for [`get`](Self::get).
    unsafe fn memory(&self, regions: &mut Regions) -> Result<Memory> {
        let is_read = self.kind == ANYRDMA_OPERATION_READ;
        let mut view = |part: &anyrdma_segment| regions.get(part.memory)?.view(part, is_read);
        if self.flags & ANYRDMA_POST_SEGMENTS != 0 {
            // SAFETY: the caller's promise.
            let parts = unsafe { items("segments", self.segments, self.segment_count as usize) }?;
            return parts
                .iter()
                .map(view)
                .collect::<Result<_>>()
                .map(Memory::List);
        }
        match (self.local.memory.id, self.local.length) {
            (0, 0) => Ok(Memory::None),
            _ => view(&self.local),
        }
    }
}

#[inline(always)]
pub(crate) fn number(kind: OperationKind) -> u32 {
    match kind {
        OperationKind::Send => ANYRDMA_OPERATION_SEND,
        OperationKind::Receive => ANYRDMA_OPERATION_RECEIVE,
        OperationKind::Write => ANYRDMA_OPERATION_WRITE,
        OperationKind::Read => ANYRDMA_OPERATION_READ,
        OperationKind::Atomic => ANYRDMA_OPERATION_ATOMIC,
        OperationKind::Grant => ANYRDMA_OPERATION_GRANT,
        _ => 0,
    }
}
