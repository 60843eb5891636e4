//! One worker's connections, with no socket and no clock: calls, packets and the time in, packets
//! and notices out.

mod calls;
mod external;
mod handshake;
mod lingering;
mod liveness;
mod out_of_band;
mod path_mtu;
mod peer;
mod transfer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyrdma_core::{Device, Error, ErrorKind, Result, Step};
use anyrdma_engine::Timers;
use anyrdma_engine::provider::{LinkId, Notice, Notices, SharedKey};
use anyrdma_userspace::{Keys, ReceiveQueue, SharedQueues, SpareQueues};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::DropReason;
use super::datagram::Endpoint;
use super::directory::{Addressee, Directory, Inbox};
use super::dropped::Counters;
use super::exchange::Exchange;
use super::reliable::{Entry, Reliable};
use super::wire::management::{Addressing, CommunicationId, Message, PathTerms, Terms};
use super::wire::{Host, Mtu, Path, QueuePair, Route, Sequence, Timeout, Wire, packet};
#[cfg(test)]
pub use handshake::HALF_OPEN;
use lingering::Lingering;
use liveness::Signs;
use peer::Peer;

/// What a node needs to know of the machine, beyond a way to send.
pub trait Environment: Wire {
    /// The largest packets that the path takes.
    fn mtu(&mut self, path: &Path) -> Mtu;

    /// How many packets may be in flight on the path, over all its connections.
    fn window(&self, path: &Path) -> usize;

    /// Whether the peer is a process on this machine that has not read what it was sent.
    fn is_stalled(&self, path: &Path) -> bool;

    /// The device, as a path with this MTU sees it.
    fn device(&mut self, mtu: Mtu) -> Arc<Device>;
}

/// The time of a call, and where its results go.
pub struct Turn<'a, E> {
    pub now: Instant,
    pub environment: &'a mut E,
    pub notices: &'a mut Notices,
}

pub struct Node {
    directory: Arc<Directory>,
    inbox: Arc<Inbox>,
    counters: Arc<Counters>,
    random: fastrand::Rng,
    /// Stands for the GUID of a channel adapter.
    adapter: u64,
    links: Slab<Box<Link>>,
    link_timers: Timers,
    /// The keys are this process's own random numbers, so a quick hash is safe.
    places: FxHashMap<QueuePair, LinkId>,
    /// The link that each of the peers' queue pairs is joined to.
    joined: HashMap<(Host, u64, QueuePair), LinkId>,
    peers: Slab<Peer>,
    peer_timers: Timers,
    paths: HashMap<Path, usize>,
    lingering: Lingering,
    /// How many links and lingering exchanges use each local address.
    hosts: HashMap<Host, usize>,
    hosts_changed: bool,
    half_open: usize,
    /// Counts the first words heard from peers, to tell which came before a bounce.
    greetings: u64,
    /// The links whose responders have something to send.
    owing: Vec<LinkId>,
    spare_queues: SpareQueues<Entry>,
    pub shared: SharedQueues,
    /// Whether a request that comes over loopback may name other addresses than those it travelled between.
    pub believes_neighbours: bool,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Link(LinkId),
    Lingering(usize),
}

struct Link {
    exchange: Exchange,
    /// Its place among the peers.
    peer: usize,
    addressing: Addressing,
    is_lookup: bool,
    path_terms: PathTerms,
    ours: Terms,
    theirs: Terms,
    queues: Option<Queues>,
    receives: ReceiveQueue,
    service: Service,
    /// When, by `Node::greetings`, the peer was first heard from.
    greeted: Option<u64>,
    /// It is yet to be reported as resolved.
    awaits_mtu: bool,
    /// Its share of the peer's window.
    charged: usize,
    /// Whether it counts among the peer's questions, or the node's half-open links.
    is_asking: bool,
    is_half_open: bool,
    /// Whether it is in the peer's queue for the window, or in the node's `owing`.
    is_waiting: bool,
    is_owing: bool,
    /// The application has just been given a message, and may be about to answer it.
    may_reply: bool,
    /// Its acknowledgement has been held back once, and goes out next even if more messages come.
    has_waited: bool,
    has_ended: bool,
}

/// All that a node keeps of a request that is not prepared.
pub struct Request {
    pub exchange: Exchange,
    addressing: Addressing,
    path_terms: PathTerms,
    theirs: Terms,
}

#[derive(Clone)]
struct Queues {
    keys: Keys,
    shared: Option<SharedKey>,
    timeout: Option<Timeout>,
}

enum Service {
    None,
    Reliable(Box<Reliable>),
    Datagram(Box<Endpoint>),
}

impl Node {
    pub fn new(
        directory: Arc<Directory>,
        inbox: Arc<Inbox>,
        counters: Arc<Counters>,
        seed: u64,
    ) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            directory,
            inbox,
            counters,
            adapter: random.u64(1..),
            random,
            links: Slab::new(),
            link_timers: Timers::default(),
            places: FxHashMap::default(),
            joined: HashMap::new(),
            peers: Slab::new(),
            peer_timers: Timers::default(),
            paths: HashMap::new(),
            lingering: Lingering::default(),
            hosts: HashMap::new(),
            hosts_changed: false,
            half_open: 0,
            greetings: 0,
            owing: Vec::new(),
            spare_queues: SpareQueues::default(),
            shared: SharedQueues::default(),
            believes_neighbours: false,
        }
    }

    /// The other worker that a packet is for, if it is for one.
    pub fn other_owner(&self, path: &Path, packet: &[u8]) -> Option<Arc<Inbox>> {
        let queue_pair = match packet::destination(packet)? {
            QueuePair::MANAGEMENT => {
                match self.directory.addressee(path, &Message::parse(packet)?) {
                    Addressee::QueuePair(queue_pair) => queue_pair,
                    Addressee::Listener(listener) if !Arc::ptr_eq(&listener.inbox, &self.inbox) => {
                        return Some(listener.inbox);
                    }
                    _ => return None,
                }
            }
            queue_pair => queue_pair,
        };
        match self.place_of(queue_pair).is_some() {
            true => None,
            false => self.directory.owner(queue_pair),
        }
    }

    /// Takes a packet whose CRC was right. [`answer`](Self::answer) follows each batch of them.
    #[inline]
    pub fn receive(&mut self, path: &Path, packet: &[u8], turn: &mut Turn<'_, impl Environment>) {
        let taken = match packet::destination(packet) {
            Some(QueuePair::MANAGEMENT) => self.take_message(path, packet, turn),
            _ => self.take_packet(path, packet, turn),
        };
        if let Err(reason) = taken {
            self.counters.add(reason);
        }
    }

    /// Runs the timers that are due.
    pub fn advance(&mut self, turn: &mut Turn<'_, impl Environment>) {
        while let Some(index) = self.link_timers.pop_due(turn.now) {
            let id = LinkId(index as u32);
            self.expire_exchange(id, turn);
            self.expire_requests(id, turn);
        }
        while let Some(index) = self.peer_timers.pop_due(turn.now) {
            if !self.expire_probe(index, turn) {
                self.look_after_peer(index, turn);
            }
        }
        self.lingering.repeat(turn.now, turn.environment);
        while let Some(exchange) = self.lingering.pop_expired(turn.now) {
            self.forget(&exchange);
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let timers = [
            self.link_timers.next(),
            self.peer_timers.next(),
            self.lingering.next_timer(),
        ];
        timers.into_iter().flatten().min()
    }

    /// Whether the disconnect of a released link is still worth waiting for. No data is at stake: a
    /// peer that misses it only takes the connection for lost.
    pub fn is_leaving(&self) -> bool {
        (self.lingering.exchanges.iter()).any(|(_, exchange)| exchange.has_just_left())
    }

    /// Whether anything still sends from this address.
    pub fn uses(&self, host: Host) -> bool {
        self.hosts.contains_key(&host)
    }

    /// Whether [`uses`](Self::uses) has changed since this was last asked.
    #[inline]
    pub fn take_hosts_changed(&mut self) -> bool {
        std::mem::take(&mut self.hosts_changed)
    }

    /// Ends the links of an address that this machine no longer has.
    pub fn lose_host(&mut self, host: Host, error: &Error, turn: &mut Turn<'_, impl Environment>) {
        self.cut_off(|link| link.exchange.route.path.local == host, error, turn);
    }

    fn cut_off(
        &mut self,
        chosen: impl Fn(&Link) -> bool,
        error: &Error,
        turn: &mut Turn<'_, impl Environment>,
    ) {
        let links = self.links.iter().filter(|(_, link)| chosen(link));
        for index in links.map(|(index, _)| index).collect::<Vec<_>>() {
            self.links[index].exchange.forget();
            self.end(LinkId(index as u32), error.clone(), turn);
        }
    }

    fn link(&mut self, id: LinkId, step: Step) -> Result<&mut Link> {
        match self.links.get_mut(id.index()) {
            Some(link) => Ok(link),
            None => Err(has_ended(step)),
        }
    }

    fn new_id(&mut self) -> Option<CommunicationId> {
        let queue_pair = self.directory.claim(&self.inbox, &mut self.random)?;
        Some(CommunicationId(self.random.u32(..) << 24 | queue_pair.0))
    }

    fn insert(
        &mut self,
        exchange: Exchange,
        addressing: Addressing,
        is_lookup: bool,
        path_terms: PathTerms,
        environment: &impl Environment,
    ) -> LinkId {
        let Route { path, .. } = exchange.route;
        let peer = self.enter_peer(path, environment);
        let users = self.hosts.entry(path.local).or_default();
        self.hosts_changed |= *users == 0;
        *users += 1;
        let queue_pair = exchange.queue_pair();
        let index = self.links.insert(Box::new(Link {
            exchange,
            peer,
            addressing,
            is_lookup,
            path_terms,
            ours: Terms {
                adapter: self.adapter,
                queue_pair,
                expects: Sequence::of(self.random.u64(..)),
                ..Terms::default()
            },
            theirs: Terms::default(),
            queues: None,
            receives: ReceiveQueue::default(),
            service: Service::None,
            greeted: None,
            awaits_mtu: false,
            charged: 0,
            is_asking: false,
            is_half_open: false,
            is_waiting: false,
            is_owing: false,
            may_reply: false,
            has_waited: false,
            has_ended: false,
        }));
        let id = LinkId(index as u32);
        self.places.insert(queue_pair, id);
        id
    }

    /// Stops a link's work, and reports why.
    fn end(&mut self, id: LinkId, cause: Error, turn: &mut Turn<'_, impl Environment>) {
        if self.stop(id, turn) {
            turn.notices.push(Notice::Ended(id, cause));
        }
    }

    /// Lets go of a link's memory and of its share of the window. Returns whether it was running.
    fn stop(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) -> bool {
        self.acknowledge(id, turn.environment);
        let link = &mut self.links[id.index()];
        let was_running = !std::mem::replace(&mut link.has_ended, true);
        if let Service::Reliable(mut reliable) = std::mem::replace(&mut link.service, Service::None)
            && let Some(receive) = reliable.responder.take_unfinished()
        {
            let shared = link.queues.as_ref().and_then(|queues| queues.shared);
            self.shared
                .choose(shared, &mut link.receives)
                .put_back(receive);
        }
        link.receives = ReceiveQueue::default();
        if was_running && link.greeted.is_some() {
            self.joined.remove(&link.joint());
            self.peers[link.peer].connections -= 1;
        }
        self.update_exchange(id, turn);
        self.share_window(id, turn);
        was_running
    }

    /// Frees the number of an exchange that is over for good.
    fn forget(&mut self, exchange: &Exchange) {
        self.directory.free(exchange);
        self.leave_host(exchange.route.path.local);
    }

    fn leave_host(&mut self, host: Host) {
        if let Some(users) = self.hosts.get_mut(&host) {
            *users -= 1;
            if *users == 0 {
                self.hosts.remove(&host);
                self.hosts_changed = true;
            }
        }
    }

    #[inline]
    fn schedule(&mut self, id: LinkId) {
        let link = &self.links[id.index()];
        let requests = match &link.service {
            Service::Reliable(reliable) => reliable.requester.due(),
            _ => None,
        };
        match link.exchange.due().into_iter().chain(requests).min() {
            Some(due) => self.link_timers.set(id.index(), due),
            None => self.link_timers.clear(id.index()),
        }
    }

    fn place_of(&self, queue_pair: QueuePair) -> Option<Place> {
        match self.places.get(&queue_pair) {
            Some(&id) => Some(Place::Link(id)),
            None => self.lingering.place_of(queue_pair).map(Place::Lingering),
        }
    }

    /// The place of a queue pair, if `path` is the one it talks on.
    fn place_on(&self, queue_pair: QueuePair, path: &Path) -> Result<Place, DropReason> {
        let place = self.place_of(queue_pair).ok_or(DropReason::Stray)?;
        let exchange = match place {
            Place::Link(id) => &self.links[id.index()].exchange,
            Place::Lingering(index) => &self.lingering.exchanges[index],
        };
        (exchange.route.path == *path)
            .then_some(place)
            .ok_or(DropReason::WrongSource)
    }
}

#[cfg(any(test, feature = "fuzzing"))]
impl Node {
    /// Chooses the first sequence number that a link expects.
    pub fn expect_from(&mut self, id: LinkId, first: Sequence) {
        self.links[id.index()].ours.expects = first;
    }

    /// Whether it holds nothing of any connection.
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
            && self.lingering.exchanges.is_empty()
            && self.joined.is_empty()
            && self.peers.is_empty()
            && self.hosts.is_empty()
            && self.half_open == 0
    }
}

#[cold]
fn has_ended(step: Step) -> Error {
    Error::new(ErrorKind::InvalidState, step, "the connection has ended")
}

impl Link {
    /// The peer's queue pair, named so that no other's is the same.
    fn joint(&self) -> (Host, u64, QueuePair) {
        let host = self.exchange.route.path.peer;
        (host, self.theirs.adapter, self.theirs.queue_pair)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let live = self.links.iter().map(|(_, link)| &link.exchange);
        let lingering = self
            .lingering
            .exchanges
            .iter()
            .map(|(_, exchange)| exchange);
        live.chain(lingering)
            .for_each(|exchange| self.directory.free(exchange));
    }
}
