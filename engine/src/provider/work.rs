//! Work requests, in the layout that libibverbs gives them.

use anyrdma_core::provider::{Atomic, LocalKey, Segment};
use anyrdma_core::{DatagramPeer, RemoteKey, RemoteMemory};

use super::WorkId;

/// Local memory as a device knows it: an `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ScatterEntry {
    /// The first byte, within the registration of `key`.
    pub address: u64,
    /// The size in bytes, which is never 0.
    pub length: u32,
    /// The registration.
    pub key: LocalKey,
}

/// No message is longer than the field can say, so a receive loses nothing by being cut to it.
impl From<Segment> for ScatterEntry {
    #[inline]
    fn from(Segment { span, key, .. }: Segment) -> Self {
        let (address, length) = (span.address(), span.len().try_into().unwrap_or(u32::MAX));
        Self {
            address,
            length,
            key,
        }
    }
}

bitflags::bitflags! {
    /// How a work request is carried out. The values are those of `ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Flags: u32 {
        /// It waits for earlier READs and atomics. Only with a native `Feature::Fence`.
        const FENCED = 1;
        /// Its success is reported. Only a send or a WRITE lacks this, and only when another follows
        /// in the same batch; it has succeeded when that one has.
        const SIGNALLED = 1 << 1;
        /// It asks for a solicited event. Only if it uses up one of the peer's receives.
        const SOLICITED = 1 << 2;
        /// It is a send or a WRITE that is small enough to go inline.
        const INLINE = 1 << 3;
    }
}

/// What a work request does. Of remote memory only the address and the key count. Immediate data is
/// in host order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are described with their variants")]
pub enum Action {
    /// A message, with immediate data or a key of the peer's to invalidate, but not both. A datagram
    /// goes to `peer`, or else to the service that the link looked up.
    Send {
        immediate: Option<u32>,
        invalidate: Option<RemoteKey>,
        peer: Option<DatagramPeer>,
    },
    /// An RDMA WRITE.
    Write {
        target: RemoteMemory,
        immediate: Option<u32>,
    },
    /// An RDMA READ, into at most `Limits::read_segments`.
    Read(RemoteMemory),
    /// An atomic, with eight bytes for the value found, in host order.
    Atomic(RemoteMemory, Atomic),
}

/// The values of `ibv_wr_opcode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs, reason = "they are named as in libibverbs")]
pub enum Opcode {
    #[default]
    Write = 0,
    WriteWithImmediate = 1,
    Send = 2,
    SendWithImmediate = 3,
    Read = 4,
    CompareAndSwap = 5,
    FetchAndAdd = 6,
    SendWithInvalidate = 9,
}

/// An `ibv_send_wr`, whose start is an `ibv_recv_wr`, so that a device can take it as it lies. Fields
/// that its opcode does not use hold what an earlier request left.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs, reason = "a provider in software reads `Work` instead")]
pub struct WorkRequest {
    pub id: WorkId,
    /// For the provider: room for the pointers to the next request and to the scatter list.
    pub pointers: [usize; 2],
    pub entries: u32,
    pub opcode: Opcode,
    pub flags: Flags,
    /// Immediate data in network order, or the key to invalidate.
    pub immediate: u32,
    pub address: u64,
    /// The remote key; for an atomic, what is added or compared.
    pub operand: [[u8; 4]; 2],
    pub swap: u64,
    pub atomic_key: u32,
    pub unused: [u32; 3],
    /// It lies where only a bind has fields, and binds are not posted this way.
    pub peer: Option<DatagramPeer>,
    pub rest: [u64; 5],
}

/// One entry of a send queue, as a provider in software reads it.
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    /// Its name.
    pub id: WorkId,
    /// What to do.
    pub action: Action,
    /// How.
    pub flags: Flags,
    /// Its local memory. Zero bytes have no entries.
    pub entries: &'a [ScatterEntry],
}

/// The work requests of one call, all for one queue. It keeps its room from call to call.
#[derive(Debug, Default)]
pub struct Batch {
    /// The first `length` count. The others are overwritten in place, which is cheaper than a push.
    requests: Vec<WorkRequest>,
    length: usize,
    /// The requests' scatter lists, one after another, and then that of the request to come.
    pub(crate) entries: Vec<ScatterEntry>,
}

impl Batch {
    /// How many requests it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The requests, and their scatter lists one after another.
    #[inline]
    pub fn parts(&mut self) -> (&mut [WorkRequest], &mut [ScatterEntry]) {
        (&mut self.requests[..self.length], &mut self.entries)
    }

    /// Its requests in order. Of a receive, only the name and the memory mean anything.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Work<'_>> {
        let mut rest = &self.entries[..];
        self.requests[..self.length]
            .iter()
            .map(move |request| Work {
                id: request.id,
                action: request.action(),
                flags: request.flags,
                entries: rest
                    .split_off(..request.entries as usize)
                    .unwrap_or_default(),
            })
    }

    /// Adds a request with its scatter list. Without an action it is a receive.
    #[inline]
    pub fn add(&mut self, id: WorkId, action: Option<(Action, Flags)>, entries: &[ScatterEntry]) {
        self.entries.extend_from_slice(entries);
        match action {
            Some((action, flags)) => self.push(id, action, flags, entries.len()),
            None => _ = self.push_receive(id, entries.len()),
        }
    }

    /// Adds a receive, whose scatter list is the next `entries`.
    #[inline(always)]
    pub(crate) fn push_receive(&mut self, id: WorkId, entries: usize) -> &mut WorkRequest {
        while self.length >= self.requests.len() {
            std::hint::cold_path();
            self.requests.push(WorkRequest::default());
        }
        let request = &mut self.requests[self.length];
        self.length += 1;
        (request.id, request.entries) = (id, entries as u32);
        request
    }

    /// Adds other work. Whatever is signalled ends the run of unsignalled requests before it.
    #[inline(always)]
    pub(crate) fn push(&mut self, id: WorkId, action: Action, flags: Flags, entries: usize) {
        if flags.contains(Flags::SIGNALLED) {
            self.signal_last();
        }
        let request = self.push_receive(id, entries);
        request.flags = flags;
        request.set_action(action);
    }

    #[inline]
    pub(crate) fn signal_last(&mut self) {
        if let Some(last) = self.requests.get_mut(self.length.wrapping_sub(1)) {
            last.flags |= Flags::SIGNALLED;
        }
    }

    /// Empties it.
    #[inline]
    pub fn clear(&mut self) {
        self.length = 0;
        self.entries.clear();
    }
}

impl WorkRequest {
    #[inline(always)]
    fn set_action(&mut self, action: Action) {
        let mut aim = |remote: RemoteMemory| {
            (self.address, self.operand[0]) = (remote.address(), remote.key().0.to_ne_bytes());
        };
        let (opcode, immediate) = match action {
            Action::Send {
                immediate,
                invalidate,
                peer,
            } => {
                self.peer = peer;
                match (immediate, invalidate) {
                    (Some(data), _) => (Opcode::SendWithImmediate, Some(data.to_be())),
                    (None, Some(key)) => (Opcode::SendWithInvalidate, Some(key.0)),
                    (None, None) => (Opcode::Send, None),
                }
            }
            Action::Write { target, immediate } => {
                aim(target);
                match immediate {
                    Some(data) => (Opcode::WriteWithImmediate, Some(data.to_be())),
                    None => (Opcode::Write, None),
                }
            }
            Action::Read(source) => {
                aim(source);
                (Opcode::Read, None)
            }
            Action::Atomic(target, atomic) => {
                let (opcode, operand, swap) = match atomic.operands() {
                    (addend, None) => (Opcode::FetchAndAdd, addend, 0),
                    (new, Some(expected)) => (Opcode::CompareAndSwap, expected, new),
                };
                self.operand
                    .as_flattened_mut()
                    .copy_from_slice(&operand.to_ne_bytes());
                (self.address, self.atomic_key, self.swap) =
                    (target.address(), target.key().0, swap);
                (opcode, None)
            }
        };
        (self.opcode, self.immediate) = (opcode, immediate.unwrap_or(self.immediate));
    }

    #[inline]
    fn action(&self) -> Action {
        let at = |key| RemoteMemory::new(self.address, 0, RemoteKey(key));
        let target = at(u32::from_ne_bytes(self.operand[0]));
        let [[a, b, c, d], [e, f, g, h]] = self.operand;
        let operand = u64::from_ne_bytes([a, b, c, d, e, f, g, h]);
        let has = |opcode| self.opcode == opcode;
        let immediate = (has(Opcode::SendWithImmediate) || has(Opcode::WriteWithImmediate))
            .then_some(u32::from_be(self.immediate));
        match self.opcode {
            Opcode::Write | Opcode::WriteWithImmediate => Action::Write { target, immediate },
            Opcode::Read => Action::Read(target),
            Opcode::FetchAndAdd => Action::Atomic(at(self.atomic_key), Atomic::FetchAdd(operand)),
            Opcode::CompareAndSwap => {
                Action::Atomic(at(self.atomic_key), Atomic::CompareSwap(operand, self.swap))
            }
            _ => Action::Send {
                immediate,
                invalidate: has(Opcode::SendWithInvalidate).then_some(RemoteKey(self.immediate)),
                peer: self.peer,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use super::*;

    #[test]
    fn every_action_reads_back_whatever_its_place_held_before() {
        let (target, peer) = (
            RemoteMemory::new(7 << 40, 0, RemoteKey(9)),
            NonZeroU64::MAX.into(),
        );
        let send = |immediate, invalidate, peer| Action::Send {
            immediate,
            invalidate,
            peer,
        };
        let actions = [
            send(None, None, None),
            send(Some(0x0102_0304), None, Some(peer)),
            send(None, Some(RemoteKey(5)), None),
            Action::Write {
                target,
                immediate: None,
            },
            Action::Write {
                target,
                immediate: Some(6),
            },
            Action::Read(target),
            Action::Atomic(target, Atomic::FetchAdd(1 << 50 | 3)),
            Action::Atomic(target, Atomic::CompareSwap(1 << 33 | 1, 2)),
        ];
        let mut batch = Batch::default();
        for (before, action) in actions
            .iter()
            .flat_map(|&one| actions.map(|other| (one, other)))
        {
            for action in [before, action] {
                batch.clear();
                batch.push(WorkId(1), action, Flags::empty(), 0);
            }
            assert_eq!(
                batch.iter().map(|work| work.action).collect::<Vec<_>>(),
                [action]
            );
        }
    }
}
