//! The work that can be posted on a connection.

use crate::spelling::named_enum;
use crate::{
    Buffer, DatagramPeer, Destination, Memory, RemoteKey, RemoteMemory, Roles, Sink, Source,
};

named_enum! {
    /// What an [`Operation`] does.
    pub enum OperationKind as "operation" {
        /// Sends a message.
        Send = "send",
        /// Takes a message.
        Receive = "receive",
        /// RDMA WRITE.
        Write = "write",
        /// RDMA READ.
        Read = "read",
        /// Fetch-add or compare-swap.
        Atomic = "atomic",
        /// Opens memory to the peer.
        Grant = "grant",
    }
}

/// One piece of work, with the memory it uses.
///
/// Posting it gives the memory to the library, and its [`Completion`](crate::Completion) gives it
/// back, so safe code can never touch or free what a device is using.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is posted"]
#[doc(alias("ibv_send_wr", "ibv_recv_wr", "work request"))]
pub struct Operation {
    request: WorkRequest,
    memory: Memory,
}

/// Everything about an [`Operation`] but its memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WorkRequest {
    /// What it does.
    pub kind: OperationKind,
    /// The peer's memory, for a WRITE, a READ or an atomic.
    pub remote: RemoteMemory,
    /// Which atomic.
    pub atomic: Option<Atomic>,
    /// Immediate data.
    pub immediate: Option<u32>,
    /// A grant of the peer's to close.
    pub invalidate: Option<RemoteKey>,
    /// Where a datagram goes, if not to the service that was looked up.
    pub peer: Option<DatagramPeer>,
    /// What its memory must be registered for.
    pub roles: Roles,
    /// Whether it waits for earlier READs and atomics.
    pub fenced: bool,
    /// Whether it asks for a solicited event at the peer.
    pub solicited: bool,
    /// Whether it is refused rather than queued when it cannot start.
    pub without_waiting: bool,
}

impl WorkRequest {
    /// Its roles, given its own `kind`. Where that is a constant, so are these.
    #[doc(hidden)]
    #[inline(always)]
    pub fn roles_as(&self, kind: OperationKind) -> Roles {
        match kind {
            OperationKind::Send => Roles::SEND_SOURCE,
            OperationKind::Receive => Roles::RECEIVE,
            OperationKind::Write => Roles::WRITE_SOURCE,
            OperationKind::Read => Roles::READ_SINK,
            OperationKind::Atomic | OperationKind::Grant => self.roles,
        }
    }
}

/// An operation on eight aligned bytes of the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds this, wrapping.
    FetchAdd(u64),
    /// If the first value is found, stores the second.
    CompareSwap(u64, u64),
}

impl Atomic {
    /// What is added or stored, and for a swap, what must be found.
    #[doc(hidden)]
    pub fn operands(self) -> (u64, Option<u64>) {
        match self {
            Self::FetchAdd(addend) => (addend, None),
            Self::CompareSwap(expected, new) => (new, Some(expected)),
        }
    }
}

impl Operation {
    /// Sends `source` as one message, which may be empty.
    #[inline]
    pub fn send(source: impl Source) -> Self {
        Self::new(OperationKind::Send, source.into(), RemoteMemory::NOWHERE)
    }

    /// Takes one message into the whole capacity of `destination`.
    #[inline]
    pub fn receive(destination: impl Destination) -> Self {
        Self::new(
            OperationKind::Receive,
            destination.into(),
            RemoteMemory::NOWHERE,
        )
    }

    /// Writes `source` to the start of `target`.
    #[inline]
    pub fn write(source: impl Source, target: RemoteMemory) -> Self {
        Self::new(OperationKind::Write, source.into(), target)
    }

    /// Reads all of `source` into the start of `sink`, whose length becomes that of `source`.
    ///
    /// On a negotiated iWARP connection, a READ of no bytes starts only once the peer's library has
    /// answered the connect with its first status.
    #[inline]
    pub fn read(sink: impl Sink, source: RemoteMemory) -> Self {
        let mut sink: Memory = sink.into();
        sink.expect_read(source.len());
        Self::new(OperationKind::Read, sink, source)
    }

    /// Adds to the first eight bytes of `target`. What was there is in
    /// [`Transfer::previous`](crate::Transfer::previous).
    pub fn fetch_add(target: RemoteMemory, addend: u64) -> Self {
        Self::atomic(target, Atomic::FetchAdd(addend))
    }

    /// Stores `new` in the first eight bytes of `target` if they hold `expected`. What was there is
    /// in [`Transfer::previous`](crate::Transfer::previous).
    pub fn compare_swap(target: RemoteMemory, expected: u64, new: u64) -> Self {
        Self::atomic(target, Atomic::CompareSwap(expected, new))
    }

    /// Opens `buffer` to the peer for one I/O, and completes with a [`Grant`](crate::Grant) in its
    /// place. The buffer must be registered for `roles`.
    ///
    /// This binds a memory window where the device has them, and registers the buffer elsewhere.
    pub fn grant(buffer: Buffer, roles: Roles) -> Self {
        let mut grant = Self::new(OperationKind::Grant, buffer.into(), RemoteMemory::NOWHERE);
        grant.request.roles = roles;
        grant
    }

    /// Adds immediate data to a send or a WRITE. A WRITE then uses up one of the peer's receives.
    #[inline]
    pub fn with_immediate(mut self, immediate: u32) -> Self {
        self.request.immediate = Some(immediate);
        self
    }

    /// Makes a send close the peer's grant with this key as it arrives.
    ///
    /// On a kernel device this needs memory windows, and closes a grant made with [`Operation::grant`]. Aimed
    /// at any other key, it ends the connection. The userspace transports can close any grant.
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        self.request.invalidate = Some(key);
        self
    }

    /// Makes a send, or a WRITE with immediate data, wake a peer that sleeps for solicited events
    /// only. That matters to other libraries' peers: this one wakes for every message.
    pub fn solicited(mut self) -> Self {
        self.request.solicited = true;
        self
    }

    /// Addresses a datagram to the sender of an earlier one.
    pub fn to(mut self, peer: DatagramPeer) -> Self {
        self.request.peer = Some(peer);
        self
    }

    /// Holds this operation until the READs and atomics posted before it have finished.
    pub fn fenced(mut self) -> Self {
        self.request.fenced = true;
        self
    }

    /// Refuses this operation as [`WouldBlock`](crate::ErrorKind::WouldBlock), instead of queueing
    /// it, while it cannot start: for want of a credit, say. A batch with such an operation is
    /// refused while its first message cannot start, and otherwise queued whole.
    ///
    /// [`Event::Writable`](crate::Event::Writable) follows a refusal: when a credit comes, or after 250 ms
    /// without one.
    pub fn without_waiting(mut self) -> Self {
        self.request.without_waiting = true;
        self
    }

    /// What it does.
    #[inline]
    pub fn kind(&self) -> OperationKind {
        self.request.kind
    }

    /// Its details, for a backend.
    #[inline]
    pub fn request(&self) -> &WorkRequest {
        &self.request
    }

    /// Its memory.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Gives up the operation and keeps its memory.
    #[inline]
    pub fn into_memory(self) -> Memory {
        self.memory
    }

    /// Its details, and its memory for a backend to take.
    #[doc(hidden)]
    #[inline(always)]
    pub fn parts_mut(&mut self) -> (&WorkRequest, &mut Memory) {
        (&self.request, &mut self.memory)
    }

    /// Undoes [`without_waiting`](Self::without_waiting).
    #[doc(hidden)]
    #[inline]
    pub fn waiting(mut self) -> Self {
        self.request.without_waiting = false;
        self
    }

    fn atomic(target: RemoteMemory, atomic: Atomic) -> Self {
        let mut operation = Self::new(OperationKind::Atomic, Memory::None, target);
        operation.request.atomic = Some(atomic);
        operation
    }

    #[inline]
    fn new(kind: OperationKind, memory: Memory, remote: RemoteMemory) -> Self {
        let mut request = WorkRequest {
            kind,
            remote,
            atomic: None,
            immediate: None,
            invalidate: None,
            peer: None,
            roles: Roles::empty(),
            fenced: false,
            solicited: false,
            without_waiting: false,
        };
        request.roles = request.roles_as(kind);
        Self { request, memory }
    }
}
