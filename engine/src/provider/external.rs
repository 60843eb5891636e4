//! Queue pairs that their user numbers and moves, apart from any connection manager id.
//!
//! The engine has no use for them. A program that is written to libibverbs does: it makes a queue pair
//! first, and only later says whether a connection manager is to speak of it.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use anyrdma_core::{DatagramPeer, Domain, Result, Rights};

use super::{LinkId, Notices, SharedKey};

/// The numbers that are left to the user. No other link has one of them.
pub const EXTERNAL_NUMBERS: Range<u32> = 0x80_0000..0xff_f000;

/// The room in front of each datagram that such a queue pair receives, for its IP header.
pub const ROUTING_HEADER: usize = 40;

/// What a provider of the InfiniBand family adds to [`Provider`](super::Provider).
pub trait ExternalQueuePairs {
    /// Takes packets at `address` until as many calls of [`leave`](Self::leave). With `is_busy` every poll
    /// looks for them.
    fn hold(&mut self, address: SocketAddr, is_busy: bool) -> Result<()>;

    /// Undoes one [`hold`](Self::hold).
    fn leave(&mut self, address: SocketAddr);

    /// `ibv_modify_qp` to RTR: a link that receives, and tells no peer of its release.
    fn open_queue_pair(
        &mut self,
        pair: &QueuePairSetup<'_>,
        notices: &mut Notices,
    ) -> Result<LinkId>;

    /// The later uses of `ibv_modify_qp`.
    fn modify_queue_pair(&mut self, link: LinkId, change: QueuePairChange);

    /// An address handle, a queue pair and its key, as the destination of the next datagram from `link`.
    fn name_destination(
        &mut self,
        link: LinkId,
        to: &Destination,
        key: u32,
    ) -> Result<DatagramPeer>;

    /// Comes before a connect or an accept: the link is to speak of this queue pair, and has no queues.
    fn advertise(&mut self, link: LinkId, pair: &Advertised) -> Result<()>;

    /// `rdma_init_qp_attr`: what the peer's request, reply or answer to a lookup has settled.
    fn settled(&mut self, link: LinkId) -> Result<Settled>;
}

/// The way to another queue pair. The ports of the addresses are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// This end's address, which is held.
    pub local: SocketAddr,
    /// The other end's.
    pub peer: SocketAddr,
    /// Its number.
    pub number: u32,
}

/// A queue pair that is ready to receive.
#[derive(Debug)]
pub struct QueuePairSetup<'a> {
    /// One of [`EXTERNAL_NUMBERS`].
    pub number: u32,
    /// A domain from `open_domain`.
    pub domain: &'a Domain,
    /// The queue that takes its messages.
    pub shared: Option<SharedKey>,
    /// Its own address, which is held.
    pub local: SocketAddr,
    /// Without this it is for datagrams.
    pub connection: Option<ConnectionSetup>,
}

/// The receiving half of a reliable connection.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionSetup {
    /// The peer's address.
    pub peer: SocketAddr,
    /// The peer's queue pair.
    pub peer_number: u32,
    /// The first sequence number to come.
    pub sequence: u32,
    /// In bytes. Where the route carries less, that is used, as it then is at the other end.
    pub mtu: usize,
    /// The peer's READs and atomics that it serves at once.
    pub inbound_reads: u8,
    /// The IP type of service.
    pub class: u8,
}

/// One attribute of a queue pair, or those that are set together.
#[derive(Clone, Copy, Debug)]
pub enum QueuePairChange {
    /// What the peer may do through it. At first that is all that the memory allows.
    Rights(Rights),
    /// The pause to ask of a sender that finds no receive, in InfiniBand's code.
    NotReadyTimer(u8),
    /// The queue key that datagrams must have.
    Key(u32),
    /// The move to RTS.
    Sending {
        /// The first sequence number to send.
        sequence: u32,
        /// Its READs and atomics in flight.
        outbound_reads: u8,
        /// How long to wait for an acknowledgement, in InfiniBand's code.
        timeout: u8,
        /// How often to send a packet again.
        retries: u8,
        /// The same, for a message that finds no receive.
        receive_retries: u8,
    },
}

/// What a request or a reply says of this end's queue pair.
#[derive(Clone, Copy, Debug)]
pub struct Advertised {
    /// Its number.
    pub number: u32,
    /// How often the peer is to retry a message that finds no receive.
    pub receive_retries: u8,
    /// Whether it draws on a shared queue.
    pub has_shared_receives: bool,
    /// For a request between two loopback addresses: the source and the destination to name instead.
    /// A provider that has been asked to [`hold`](ExternalQueuePairs::hold) an address believes them.
    pub ends: Option<(SocketAddr, IpAddr)>,
}

/// What a handshake has told of the peer's queue pair.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settled {
    /// Its number.
    pub number: u32,
    /// Its queue key, if it is for datagrams.
    pub key: u32,
    /// The first sequence number to send to it.
    pub send_sequence: u32,
    /// The first to expect of it.
    pub receive_sequence: u32,
    /// In bytes.
    pub mtu: usize,
    /// How long both ends wait for an acknowledgement, in InfiniBand's code.
    pub timeout: u8,
    /// How often both send a packet again.
    pub retries: u8,
    /// How often to retry a message that finds no receive there.
    pub receive_retries: u8,
    /// Whether it draws on a shared queue.
    pub has_shared_receives: bool,
    /// The IP type of service.
    pub class: u8,
}
