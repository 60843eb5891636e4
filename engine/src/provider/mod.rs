//! The device layer: what a transport supplies, which is plain RDMA in the shape of verbs.
//!
//! The engine checks every argument against the device's `plain_capabilities`, keeps the order of
//! steps, negotiates, counts credits and queue depths, owns the memory of posted work and keeps the
//! caller's deadlines. A provider does none of that again.
//!
//! One thread at a time calls a provider, but not always the same one: while the owner is away, a
//! background thread does. No method may wait for the network.

mod external;
mod id;
mod notice;
mod setup;
mod work;

use std::any::Any;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyrdma_core::provider::Registration;
use anyrdma_core::{
    Address, Buffer, DatagramPeer, Device, Domain, Ece, Error, ErrorKind, GidType, Options,
    QueuePairAddress, RawQueues, Refused, RejectReason, Result, Rights, Side, Step, Transport,
};

pub use external::{
    Advertised, ConnectionSetup, Destination, EXTERNAL_NUMBERS, ExternalQueuePairs,
    QueuePairChange, QueuePairSetup, ROUTING_HEADER, Settled,
};
pub(crate) use id::Purpose;
pub use id::{LinkId, ListenerKey, SharedKey, WorkId};
pub use notice::{Detail, Ends, Notice, Notices, PeerHandshake, Release, WorkCompletion};
pub use setup::{Handshake, Joining, QueueRequest, ReadDepths};
pub use work::{Action, Batch, Flags, Opcode, ScatterEntry, Work, WorkRequest};

/// How a provider's news comes, which says how it is best polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A device serves the peer by itself. Descriptors carry only the connection manager's events and
    /// wake-ups, and the provider's timers may be a second late.
    Device,
    /// Each poll reads the busy sockets. The others are looked at every millisecond or sooner.
    Polling,
    /// Data comes only by [`Provider::ready`], so every poll must look at the descriptors first.
    Readiness,
}

/// How soon a batch must start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Within the call.
    Now,
    /// It is one signalled WRITE that may wait for the next poll, and that later work may overtake.
    /// Where a send costs a system call, that keeps it out of a reply's way.
    NextPoll,
}

/// Where receives are posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveQueueId {
    /// On a link's queue pair.
    Own(LinkId),
    /// On a shared queue. Their completions set [`WorkCompletion::shared_by`].
    Shared(SharedKey),
}

/// A descriptor that is ready. An error or a hang-up counts as both readable and writable.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    /// The key it was watched under. What that stood for may have gone since.
    pub key: u64,
    /// A read would not block.
    pub readable: bool,
    /// A write would not block.
    pub writable: bool,
}

/// A request between two providers. Dropping it rejects it.
pub type Detached = Box<dyn Any + Send>;

/// A transport, seen as links (a connection manager id with a queue pair) and work requests.
///
/// ```text
/// active:   resolve -> Resolved -> create_queues -> connect -> [Reply -> confirm | reject] -> Established
/// passive:  listen -> Request -> [create_queues] -> accept -> Established  | reject
/// or:       open_link -> create_queues -> queue_pair_address -> join
/// both:     post ... [disconnect] -> [Ended] -> release
/// ```
///
/// `Reply` comes exactly where the device has `Feature::RejectReply`, for connections; a datagram
/// lookup goes straight to `Established`, on the passive side too. A method that fails for a link
/// leaves it to be released, except `create_queues`, which leaves it as it was.
///
/// # Safety
///
/// Posted memory is lent from the post until the provider pushes a completion that covers it, or
/// reports it [`Freed`](Release::Freed). A provider and its device touch it only during that loan,
/// and write only to that of a receive, a READ or an atomic. The caller of a `post_` method keeps
/// it valid for as long, lets nobody else write to it, and lets nobody read what may be written.
/// Several READs of one link may have the same sink, so a provider fills them one at a time.
#[allow(
    unused_variables,
    reason = "the defaults name their arguments for the reader"
)]
pub unsafe trait Provider: Any + Send {
    /// How its news comes. It never changes.
    fn progress(&self) -> Progress;

    /// The transport this is.
    fn transport(&self) -> Transport;

    /// As `Backend::devices`: never an empty list. `plain_capabilities` are those of the bare
    /// transport, with the whole of each private data field, and `DisconnectData` only where
    /// [`disconnect`](Self::disconnect) itself carries it.
    fn devices(&mut self) -> Result<Vec<Arc<Device>>>;

    /// As `Backend::route`, honouring the options' `source` and `device`. It is called before each
    /// resolve, so it should be cheap. Only `NoDevice` lets `auto` move on.
    fn route(&mut self, destination: &Address, options: &Options) -> Result<Arc<Device>>;

    /// A new protection domain, usable with any provider of this type in the process.
    fn open_domain(&mut self, device: &Device) -> Result<Domain>;

    /// Listens, honouring `service`, `device`, `backlog` and `listening_beside`, and returns the
    /// address with its port. Fails with `NoDevice` if no device of this transport has the address,
    /// or for a wildcard, if there is no device at all.
    fn listen(
        &mut self,
        listener: ListenerKey,
        address: &Address,
        options: &Options,
    ) -> Result<Address>;

    /// Stops listening and refuses the requests not yet reported. No notice names the key afterwards.
    fn close_listener(&mut self, listener: ListenerKey);

    /// Starts finding the way, honouring `service`, `source`, `device`, `type_of_service` and
    /// `ack_timeout`. The engine releases the link at `deadline`.
    fn resolve(
        &mut self,
        destination: &Address,
        options: &Options,
        deadline: Instant,
        notices: &mut Notices,
    ) -> Result<LinkId>;

    /// Makes the queues, ready for receives, and returns how many bytes can be sent inline.
    fn create_queues(&mut self, link: LinkId, request: &QueueRequest<'_>) -> Result<usize>;

    /// Makes room for `depth` receives in a link's own queue, which a device cannot do.
    fn deepen_receive_queue(&mut self, link: LinkId, depth: usize) -> Result<()> {
        Err(unsupported(Step::Post))
    }

    /// Sends the request.
    fn connect(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()>;

    /// Agrees to a `Reply`. `Established` follows, with or without the peer's handshake again.
    fn confirm(&mut self, link: LinkId, notices: &mut Notices) -> Result<()> {
        Err(unsupported(Step::Connect))
    }

    /// Accepts a request.
    fn accept(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()>;

    /// With a native `Feature::OutOfBand`: a link with no connection manager, at `local` or as near to it
    /// as can be had. Its first sequence number is the low 24 bits of `sequence`.
    fn open_link(
        &mut self,
        local: &Address,
        options: &Options,
        sequence: u32,
    ) -> Result<(LinkId, Arc<Device>, Address)> {
        Err(unsupported(Step::Prepare))
    }

    /// Where the queues of such a link are, and the ECE options of their device.
    fn queue_pair_address(
        &mut self,
        link: LinkId,
    ) -> Result<(QueuePairAddress, GidType, Option<Ece>)> {
        Err(unsupported(Step::Prepare))
    }

    /// `ibv_modify_qp`: establishes such a link at once, and returns the peer's address. It is never
    /// disconnected, and its release tells the peer nothing.
    fn join(&mut self, link: LinkId, joining: &Joining, notices: &mut Notices) -> Result<Address> {
        Err(unsupported(Step::Connect))
    }

    /// `rdma_migrate_id`, first half: gives up a request that has no queues, and frees its id.
    fn detach(&mut self, link: LinkId) -> Result<Detached> {
        Err(unsupported(Step::Accept))
    }

    /// The second half: takes a request that another provider of this kind has given up.
    fn attach(&mut self, request: Detached, notices: &mut Notices) -> Result<LinkId> {
        Err(unsupported(Step::Accept))
    }

    /// Rejects a request or a `Reply`. The link is released next, and the reject must still arrive.
    fn reject(&mut self, link: LinkId, reason: RejectReason, data: &[u8]) -> Result<()>;

    /// Starts an orderly close of an established connection whose work has completed or been given
    /// up. Receives and the peer's one-sided operations go on as long as the transport allows.
    /// `Ended` with `PeerDisconnected` follows when the peer answers. `data` is empty unless the
    /// device has `DisconnectData`.
    fn disconnect(&mut self, link: LinkId, data: &[u8], notices: &mut Notices) -> Result<()>;

    /// Stops the queues of a link that is about to be released. `false` means that the device may
    /// still take shared receives for it, and that `Notice::Stopped` follows, within a second or two.
    /// Releasing sooner is safe, but can lose those receives. A second call returns `true`.
    fn stop(&mut self, link: LinkId) -> bool {
        true
    }

    /// Ends the link at once, at any step, and frees its id. The peer is told as far as that takes
    /// no waiting: a request is rejected, a disconnect answered, a live connection closed.
    ///
    /// Pushes every completion that had already happened (other links' may come along, but no other
    /// kind of notice). Work without one needs no flush. Once this returns, the link's windows are
    /// closed, and no later notice names it.
    fn release(&mut self, link: LinkId, notices: &mut Notices) -> Release;

    /// For how long the transport has been sending to the peer's device or kernel without any
    /// answer, even one that says to wait. `None` if it cannot tell.
    ///
    /// The default keepalive asks this of a link whose probes go unanswered, so that a peer which is
    /// only stopped or slow is not taken for dead. A transport that gives up by itself says zero.
    fn unanswered_for(&mut self, link: LinkId) -> Option<Duration> {
        None
    }

    /// Where a completion does not mean delivery: whether the peer's device or kernel has
    /// acknowledged all the work that has completed. `None` if the transport cannot tell.
    fn has_delivered(&mut self, link: LinkId) -> Option<bool> {
        None
    }

    /// Whether links that were released still have something to deliver. Until they do not, the
    /// provider is neither dropped nor left behind by an exit, so this must end by itself.
    fn is_delivering(&self) -> bool {
        false
    }

    /// `ibv_post_recv` and `ibv_post_srq_recv`. Receives are used in the order posted, and one with no
    /// memory takes an empty message. If this fails, all but the last may have been posted.
    ///
    /// # Safety
    ///
    /// The memory is lent as [the trait](Provider#safety) says.
    unsafe fn post_receive(&mut self, queue: ReceiveQueueId, batch: &mut Batch) -> Result<()>;

    /// `ibv_post_send`, on an established link. READs and atomics beyond the agreed depth wait their
    /// turn in the provider.
    ///
    /// # Safety
    ///
    /// The memory is lent as [the trait](Provider#safety) says, even if this fails.
    unsafe fn post_send(
        &mut self,
        link: LinkId,
        batch: &mut Batch,
        urgency: Urgency,
        notices: &mut Notices,
    ) -> Result<()>;

    /// `ibv_poll_cq`, on the queue that all its links share.
    fn poll(&mut self, notices: &mut Notices) -> Result<()>;

    /// With [`Progress::Readiness`]: whether the next [`poll`](Self::poll) reads by itself wherever data
    /// is expected, so that the look at the descriptors before it can be left out.
    fn is_busy_polling(&mut self, now: Instant) -> bool {
        false
    }

    /// Handles a descriptor that the provider added to the runtime's reactor.
    fn ready(&mut self, readiness: Readiness, now: Instant, notices: &mut Notices);

    /// Runs timers and picks up what other threads left. Follows each look at the descriptors.
    fn advance(&mut self, now: Instant, notices: &mut Notices) {}

    /// When [`advance`](Self::advance) next has something to do.
    fn next_timer(&self) -> Option<Instant> {
        None
    }

    /// Asks for the reactor to become readable at the next completion. Returns `false` if a poll
    /// must come first: when something is pending, or a notification has only now been requested.
    fn arm(&mut self) -> Result<bool>;

    /// A receive completed before `Established` was reported: `rdma_notify`'s occasion.
    fn data_came_early(&mut self, link: LinkId) {}

    /// With `Feature::MemoryWindows`: makes a window, and posts the signalled work `id`, which binds it
    /// to the buffer within that registration, with those rights. After a failure nothing is open.
    ///
    /// # Safety
    ///
    /// The buffer is held, and lent to nobody, until the window is closed.
    unsafe fn bind_window(
        &mut self,
        id: WorkId,
        to: (&Buffer, &dyn Registration, Rights),
    ) -> Result<Box<dyn Registration>> {
        Err(unsupported(Step::Post))
    }

    /// With `Feature::SharedReceives`: a queue of `depth` receives, each in one piece.
    fn create_shared(&mut self, queue: SharedKey, domain: &Domain, depth: usize) -> Result<()> {
        Err(unsupported(Step::Prepare))
    }

    /// Destroys a shared queue that no link uses.
    fn close_shared(&mut self, queue: SharedKey) -> Release {
        Release::Freed
    }

    /// Whether a datagram can be addressed to `peer` from `link`, having set up whatever that takes.
    /// A provider remembers the last 4,096 senders of each link.
    fn reaches_peer(&mut self, link: LinkId, peer: DatagramPeer) -> Result<bool> {
        Ok(false)
    }

    /// Fails if the device of a link with queues would not honour these explicit options.
    fn check_ece(&self, link: LinkId, ece: Ece, step: Step) -> Result<()> {
        Ok(())
    }

    /// With `Feature::SocketHandOver`: takes over a socket. `Resolved` (active) or `Request` with no
    /// listener (passive) follows, or `Ended`.
    fn adopt(
        &mut self,
        socket: TcpStream,
        side: Side,
        options: &Options,
        notices: &mut Notices,
    ) -> Result<LinkId, Refused<TcpStream>> {
        Err(Refused::new(cannot_adopt(), socket))
    }

    /// Takes back the receives in which no message has begun, or whose link has ended, in the order in which
    /// they would have been used. That ends their loan. A device cannot do this.
    fn recall_receives(&mut self, queue: ReceiveQueueId) -> Vec<WorkId> {
        Vec::new()
    }

    /// Its queue pairs as verbs have them, if they can be moved by hand.
    fn external(&mut self) -> Option<&mut dyn ExternalQueuePairs> {
        None
    }

    /// With `Feature::RawQueues`: the verbs objects of a link whose queues were asked for `raw`.
    fn raw_queues(&mut self, link: LinkId) -> Result<RawQueues> {
        Err(unsupported(Step::Prepare))
    }
}

fn unsupported(step: Step) -> Error {
    let message = "the transport does not offer this";
    Error::new(ErrorKind::Unsupported, step, message)
}

pub(crate) fn cannot_adopt() -> Error {
    let reason = "socket-hand-over is unsupported: only user-iwarp can take over a TCP socket";
    Error::new(ErrorKind::Unsupported, Step::Prepare, reason)
}
