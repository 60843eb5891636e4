//! What a provider tells the engine.

use std::sync::Arc;

use anyrdma_core::{Address, DatagramPeer, Device, Ece, Error, RemoteKey, Transfer};

use super::{LinkId, ListenerKey, ReadDepths, WorkId};

/// Where a provider leaves its news, in the order it happened.
pub type Notices = Vec<Notice>;

/// One piece of news.
#[derive(Debug)]
pub enum Notice {
    /// Work has succeeded. Receives do so in the order posted. READs and atomics may do so later than
    /// work posted after them.
    Completed(WorkCompletion),
    /// Work has failed, which ends its link: for a shared receive, the one named. Without a cause it
    /// was flushed, and an `Ended` notice or another failure says why.
    Failed(WorkId, Option<LinkId>, Option<Error>),
    /// A READ or an atomic named a grant that the peer has dropped. It has failed by itself, and the
    /// link goes on.
    Refused(WorkId),
    /// The way to the peer is known.
    Resolved(LinkId, Box<Ends>),
    /// A peer wants to connect, through this listener or an adopted socket.
    Request(LinkId, Option<ListenerKey>, Box<(Ends, PeerHandshake)>),
    /// The peer accepted, and waits for a confirm or a reject.
    Reply(LinkId, Box<PeerHandshake>),
    /// Work can be posted. The active side gets the peer's handshake, unless `Reply` brought it.
    Established(LinkId, Option<Box<PeerHandshake>>),
    /// The link has failed or closed, and waits to be released.
    ///
    /// - A close by the peer, or its answer to this end's: `PeerDisconnected`, with the disconnect
    ///   message's private data as it came, if there is such a thing.
    /// - A reject by the peer's application or system: `Error::rejected`, with the data as it came.
    /// - Otherwise the nearest kind: `NobodyListening`, `Unreachable`, `TimedOut`,
    ///   `ConnectionLost`, `DeviceRemoved` and so on, with the raw status.
    Ended(LinkId, Error),
    /// The device is done with a link whose `stop` returned `false`.
    Stopped(LinkId),
    /// A listener has stopped for good, and waits to be closed.
    ListenerFailed(ListenerKey, Error),
}

/// The success of a work request.
#[derive(Clone, Copy, Debug)]
pub struct WorkCompletion {
    /// Which one.
    pub id: WorkId,
    /// For a shared receive, the link whose message it took, if that is still known.
    pub shared_by: Option<LinkId>,
    /// What a receive got, without a datagram's routing header. It is ignored for other work.
    pub length: u32,
    /// What else a receive got.
    pub detail: Detail,
    /// Whether the sender asked for a solicited event. Only the userspace transports say.
    pub is_solicited: bool,
}

impl Notice {
    /// The success of work other than a receive.
    #[inline]
    pub fn completed(id: WorkId) -> Self {
        Self::received(id, None, 0, Detail::None)
    }

    /// The success of a receive.
    #[inline]
    pub fn received(id: WorkId, shared_by: Option<LinkId>, length: usize, detail: Detail) -> Self {
        let length = length as u32;
        Self::Completed(WorkCompletion {
            id,
            shared_by,
            length,
            detail,
            is_solicited: false,
        })
    }

    /// The same, of a message that may have asked for a solicited event.
    #[inline]
    #[must_use]
    pub fn solicited(mut self, is_solicited: bool) -> Self {
        if let Self::Completed(completion) = &mut self {
            completion.is_solicited = is_solicited;
        }
        self
    }
}

/// What an operation has to tell beyond its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Detail {
    /// Nothing.
    #[default]
    None,
    /// A message's immediate data.
    Immediate(u32),
    /// The immediate data of a WRITE, which used the receive up.
    WriteImmediate(u32),
    /// The key that a message closed.
    Invalidated(RemoteKey),
    /// A datagram's sender, and its immediate data.
    Datagram(DatagramPeer, Option<u32>),
    /// For an external queue pair, the number of a datagram's sender, and its immediate data. The
    /// length includes the routing header.
    Routed(u32, Option<u32>),
    /// The value that an atomic found. The engine reads this from the atomic's memory.
    Found(u64),
    /// The size of a grant, which may be more than any transfer's.
    Granted(usize),
}

impl Detail {
    /// As the caller sees it.
    #[inline(always)]
    pub fn transfer(self, length: u32) -> Transfer {
        let mut transfer = Transfer::of(length as usize);
        if !matches!(self, Self::None) {
            std::hint::cold_path();
        }
        match self {
            Self::None => {}
            Self::Immediate(data) => transfer.immediate = Some(data),
            Self::WriteImmediate(data) => {
                (transfer.immediate, transfer.by_write) = (Some(data), true)
            }
            Self::Invalidated(key) => transfer.invalidated = Some(key),
            Self::Datagram(peer, data) => {
                (transfer.sender, transfer.immediate) = (Some(peer), data)
            }
            Self::Routed(_, data) => transfer.immediate = data,
            Self::Found(value) => transfer.previous = Some(value),
            Self::Granted(length) => transfer.length = length,
        }
        transfer
    }
}

/// What became of the memory that was posted on a queue which is now gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Release {
    /// It is never touched again.
    Freed,
    /// The device could not be made to let go, so the memory must never be reused.
    Leaked,
}

/// Where a link runs.
#[derive(Debug)]
pub struct Ends {
    /// The local port.
    pub device: Arc<Device>,
    /// This end's address.
    pub local: Address,
    /// The other end's.
    pub peer: Address,
}

/// The peer's request or reply.
#[derive(Debug, Default)]
pub struct PeerHandshake {
    /// Private data as it came: the whole field where the transport pads it.
    pub data: Vec<u8>,
    /// Its ECE fields, if the vendor is not 0.
    pub ece: Option<Ece>,
    /// What it allows this end (`outbound`) and wants of it (`inbound`); `None` if it did not say.
    pub reads: Option<ReadDepths>,
    /// This end's address, if connecting has only now settled it.
    pub local: Option<Address>,
}
