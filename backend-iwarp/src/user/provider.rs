//! user-iwarp as the engine sees it.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::io;
use std::net::TcpStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyrdma_core::{
    Address, Device, Domain, Error, ErrorKind, Options, Refused, RejectReason, Result, Side, Step,
    Transport,
};
use anyrdma_engine::Timers;
use anyrdma_engine::provider::Readiness;
use anyrdma_engine::provider::{
    Batch as WorkBatch, Detached, Ends, Handshake, LinkId, ListenerKey, Notice, Notices, Progress,
    Provider, QueueRequest, ReceiveQueueId, Release, SharedKey, Urgency, WorkId,
};
use anyrdma_runtime::Reactor;
use anyrdma_userspace::fork::Uninherited;
use anyrdma_userspace::{AddressWatch, Area, Keys, ReceiveQueue, SharedQueues, host};
use slab::Slab;
use socket2::SockRef;

use super::busy_poll::BusyPoll;
use super::closing::Closer;
use super::link::{Arrival, Common, Link, State, out_of_step};
use super::listener::{self, Listeners};
use super::migration::Migrating;
use super::protocol::{Batch, READ_BUFFER, Sent};
use super::socket::{self, Socket};
use super::watched::{Key, Watched};
use super::{Settings, TRANSPORT, liveness, port_mapper};

/// The clients taken in one turn, after which other sockets get theirs.
const ACCEPTS: usize = 64;
/// How long a client is silent before its descriptor may go to another.
const STALLED: Duration = Duration::from_secs(1);
/// How often a request or a reply that is overdue is looked at.
const RECHECK: Duration = Duration::from_secs(1);

/// A worker that has had only listeners, and no client, for this long looks for one only so often.
/// It may be polling a kernel device too, whose data path is to make no system call.
const DESERTED: (Duration, Duration) = (Duration::from_millis(100), Duration::from_millis(1));

/// The sockets of one worker.
#[derive(Debug)]
pub(super) struct SocketProvider {
    reactor: Reactor,
    /// `None` from a link's end until the engine releases it.
    links: Slab<Option<Link>>,
    /// The links that have an [`Arrival`], by deadline.
    arrivals: BTreeSet<(Instant, LinkId)>,
    nudges: Timers,
    /// When to check that a request or a reply has arrived.
    handshakes: Timers,
    busy_poll: BusyPoll,
    /// The links that may have work to write at the next poll.
    deferred: Vec<LinkId>,
    listeners: Listeners,
    /// The last poll that found a client at a listener, and whether the one before it had too.
    accepted_in: Option<(u64, bool)>,
    /// When the reactor was last asked, and when it last had news.
    last_look: (Instant, Instant),
    /// Opened with the first connection that is not on loopback, or listener that shares its port.
    address_watch: Option<AddressWatch>,
    common: Common,
}

impl SocketProvider {
    pub(super) fn new(reactor: &Reactor, settings: Settings) -> Self {
        Self {
            reactor: reactor.clone(),
            links: Slab::new(),
            arrivals: BTreeSet::new(),
            nudges: Timers::default(),
            handshakes: Timers::default(),
            busy_poll: BusyPoll::default(),
            deferred: Vec::new(),
            listeners: Listeners::new(reactor),
            accepted_in: None,
            last_look: (anyrdma_runtime::now(), anyrdma_runtime::now()),
            address_watch: None,
            common: Common {
                settings,
                device: OnceLock::new(),
                shared: SharedQueues::default(),
                closer: Closer::default(),
                buffer: vec![0; READ_BUFFER],
                batch: Batch::default(),
                polls: 0,
                has_deferred: false,
                connected: Vec::new(),
            },
        }
    }

    fn add(&mut self, socket: Socket, peer: Address, state: State) -> &mut Link {
        self.watch_addresses_for(peer);
        let place = self.links.vacant_entry();
        let id = LinkId(place.key() as u32);
        let socket = Watched::new(socket, &self.reactor);
        place
            .insert(None)
            .insert(Link::new(id, socket, peer, state))
    }

    fn resolved(&self, id: LinkId, local: Address, peer: Address) -> Notice {
        let device = self.common.device();
        Notice::Resolved(
            id,
            Box::new(Ends {
                device,
                local,
                peer,
            }),
        )
    }

    #[inline]
    fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id.index())?.as_mut()
    }

    /// `None` if it is that of a link which has ended.
    #[inline]
    fn receives(&mut self, queue: ReceiveQueueId) -> Result<Option<&mut ReceiveQueue>> {
        Ok(match queue {
            ReceiveQueueId::Own(link) => self.link(link).map(|link| &mut link.receives),
            ReceiveQueueId::Shared(key) => Some(self.common.shared.get(key, Step::Post)?),
        })
    }

    /// Runs `step` on a link, unless it has ended, and ends it if that fails.
    #[inline]
    fn drive(
        &mut self,
        id: LinkId,
        notices: &mut Notices,
        step: impl FnOnce(&mut Link, &mut Common, &mut Notices) -> Result<()>,
    ) {
        let Some(Some(link)) = self.links.get_mut(id.index()) else {
            return;
        };
        let arrival = link.arrival;
        let result = step(link, &mut self.common, notices);
        if let (Some(arrival), None) = (arrival, link.arrival) {
            self.arrivals.remove(&(arrival.deadline, id));
        }
        if let Err(cause) = result {
            self.end(id, cause, notices);
        }
    }

    #[cold]
    fn end(&mut self, id: LinkId, cause: Error, notices: &mut Notices) {
        if let Some(link) = &mut self.links[id.index()]
            && link.ask_port_mapper(&cause, &self.reactor)
        {
            let due = anyrdma_runtime::now() + port_mapper::PATIENCE;
            return self.handshakes.set(id.index(), due);
        }
        let Some(link) = self.links[id.index()].take() else {
            return;
        };
        if let Some(arrival) = link.arrival {
            tracing::warn!(peer = %link.peer, %cause, "dropped a client before its request");
            self.arrivals.remove(&(arrival.deadline, id));
            self.links.remove(id.index());
        } else {
            notices.push(Notice::Ended(id, cause));
        }
        link.close(&mut self.common);
    }

    /// Gives a link its turn at its socket, which may be readable, writable or both.
    #[inline]
    fn serve(&mut self, id: LinkId, ready: (bool, bool), now: Instant, notices: &mut Notices) {
        let (mut first_nudge, mut heard, mut is_full) = (None, false, false);
        self.drive(id, notices, |link, common, notices| {
            let before = (link.unheard, link.socket.received);
            link.ready(ready, common, notices)?;
            first_nudge = link.unheard.filter(|_| before.0.is_none());
            heard = link.socket.received > before.1;
            is_full = link.socket.awaits_room();
            Ok(())
        });
        if is_full {
            self.busy_poll.forget();
        } else if heard {
            self.busy_poll.heard(id, now);
        }
        if let Some((wait, _)) = first_nudge {
            self.nudges.set(id.index(), now + wait);
        }
    }

    fn check_handshake_later(&mut self, id: LinkId) {
        if self.link(id).is_some() {
            let due = anyrdma_runtime::now() + liveness::PATIENCE;
            self.handshakes.set(id.index(), due);
        }
    }

    /// Reads a request that is there already, and waits for the rest.
    fn await_request(&mut self, id: LinkId, notices: &mut Notices) {
        self.drive(id, notices, |link, common, notices| {
            link.watch(Sent::All)?;
            link.continue_handshake(common, notices)
        });
    }

    fn accept_clients(&mut self, socket_index: u32, now: Instant, notices: &mut Notices) {
        // A client mostly comes alone, and an accept that finds none costs as much as one that does.
        let polls = self.common.polls;
        let is_rush = self.accepted_in.is_some_and(|(poll, was_rush)| {
            poll == polls.wrapping_sub(1) || (poll == polls && was_rush)
        });
        self.accepted_in = Some((polls, is_rush));
        for _ in 0..if is_rush { ACCEPTS } else { 1 } {
            match self.listeners.accept(socket_index) {
                Ok((socket, peer, listener)) => self.arrive(socket, peer, listener, notices),
                Err(error) if socket::is_transient(&error) => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Most likely there are no descriptors left, and silent clients may hold them.
                Err(_) if self.has_stalled_client(now) => {
                    self.give_up_oldest("descriptors ran out", notices);
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept clients for now");
                    return self.listeners.pause(socket_index, now);
                }
            }
        }
    }

    fn arrive(
        &mut self,
        socket: Socket,
        peer: Address,
        listener: ListenerKey,
        notices: &mut Notices,
    ) {
        let deadline = anyrdma_runtime::now() + self.common.settings.handshake_deadline;
        let link = self.add(socket, peer, State::AwaitingRequest(Vec::new()));
        link.arrival = Some(Arrival { listener, deadline });
        let id = link.id;
        self.arrivals.insert((deadline, id));
        self.await_request(id, notices);
        if self.arrivals.len() > self.common.settings.pending_handshakes {
            self.give_up_oldest("too many clients were waiting", notices);
        }
    }

    fn watch_addresses_for(&mut self, peer: Address) {
        // Loopback has no address to lose.
        if (peer.as_ip()).is_some_and(|peer| !peer.ip().to_canonical().is_loopback()) {
            self.watch_addresses();
        }
    }

    fn watch_addresses(&mut self) {
        if self.address_watch.is_none() {
            self.address_watch = AddressWatch::open(&self.reactor)
                .inspect_err(|error| tracing::warn!(%error, "address changes will go unnoticed"))
                .ok();
        }
    }

    /// Ends the connections on addresses that have gone, which TCP would leave silent. A listening
    /// socket stays, and serves again when its address is back.
    #[cold]
    fn follow_addresses(&mut self, now: Instant, notices: &mut Notices) {
        let Some(watch) = &mut self.address_watch else {
            return;
        };
        let is_lost = watch.losses();
        self.listeners.follow(watch.addresses(), now);
        let mut verdicts = HashMap::new();
        let mut loss = |socket: &Socket| {
            let mut local = socket.local_address().ok()?;
            local.set_port(0);
            let is_lost = *verdicts.entry(local).or_insert_with(|| is_lost(local));
            is_lost.then(|| host::address_lost(local.ip().to_canonical()))
        };
        let lost: Vec<_> = (self.links.iter())
            .filter_map(|(_, link)| link.as_ref())
            .filter_map(|link| Some((link.id, loss(&link.socket.socket)?)))
            .collect();
        for (id, cause) in lost {
            self.end(id, cause, notices);
        }
    }

    fn can_skip_look(&self, now: Instant) -> bool {
        let ((looked, heard), (silence, pause)) = (self.last_look, DESERTED);
        self.links.is_empty() && now > heard + silence && now < looked + pause
    }

    fn has_stalled_client(&self, now: Instant) -> bool {
        let latest = now + self.common.settings.handshake_deadline;
        let oldest = self.arrivals.first();
        oldest.is_some_and(|&(deadline, _)| deadline + STALLED <= latest)
    }

    /// Drops the client that has been silent longest, unless its request has come after all.
    fn give_up_oldest(&mut self, because: &str, notices: &mut Notices) {
        let Some(&(_, id)) = self.arrivals.first() else {
            return;
        };
        self.drive(id, notices, |link, common, notices| {
            link.continue_handshake(common, notices)?;
            link.arrival.map_or(Ok(()), |_| {
                let message = format!("no MPA request had come when {because}");
                Err(Error::new(ErrorKind::TimedOut, Step::Accept, message))
            })
        });
    }
}

// SAFETY: posted memory is reached only through the `Area` that is made of it here, which writes only
// where that is allowed. A link's queues hold the area. They are served in order, and give the area
// up as they push its completion, or before that of later work. `release` drops them, except for a
// shared receive, which goes back to its queue; and a shared queue is not freed while a link uses it.
#[allow(unsafe_code)]
unsafe impl Provider for SocketProvider {
    fn progress(&self) -> Progress {
        Progress::Readiness
    }

    fn transport(&self) -> Transport {
        TRANSPORT
    }

    fn devices(&mut self) -> Result<Vec<Arc<Device>>> {
        // The addresses may have changed.
        self.common.device.take();
        Ok(vec![self.common.device()])
    }

    fn route(&mut self, destination: &Address, options: &Options) -> Result<Arc<Device>> {
        host::check_device(TRANSPORT, options, Step::Resolve)?;
        host::socket_address(destination, Step::Resolve)?;
        Ok(self.common.device())
    }

    fn open_domain(&mut self, _: &Device) -> Result<Domain> {
        Ok(Keys::open_domain(self.common.device()))
    }

    fn listen(
        &mut self,
        key: ListenerKey,
        address: &Address,
        options: &Options,
    ) -> Result<Address> {
        host::check_device(TRANSPORT, options, Step::Listen)?;
        if listener::shares_port(address, options) {
            self.watch_addresses();
        }
        self.listeners.listen(key, address, options)
    }

    fn close_listener(&mut self, listener: ListenerKey) {
        self.listeners.close(listener);
        self.arrivals.retain(|(_, id)| {
            let arrival = self.links[id.index()]
                .as_ref()
                .and_then(|link| link.arrival);
            let stays = arrival.is_none_or(|arrival| arrival.listener != listener);
            if !stays {
                self.links.remove(id.index());
            }
            stays
        });
    }

    fn resolve(
        &mut self,
        destination: &Address,
        options: &Options,
        _: Instant,
        notices: &mut Notices,
    ) -> Result<LinkId> {
        let address = host::socket_address(destination, Step::Resolve)?;
        // TCP connects only with the request, since listeners do not wait long for that.
        let (socket, local) = socket::open_toward(address, options)?;
        let id = self
            .add(socket, *destination, State::Resolved(Some(address)))
            .id;
        notices.push(self.resolved(id, local, *destination));
        Ok(id)
    }

    fn create_queues(&mut self, link: LinkId, request: &QueueRequest<'_>) -> Result<usize> {
        let keys = Keys::of(request.domain)?;
        // Small payloads are always copied, so any size that devices offer is granted.
        const MOST_INLINE: usize = 1024;
        let inline = request.inline_data.unwrap_or(64);
        if inline > MOST_INLINE {
            return Err(Error::too_large(
                Step::Prepare,
                "inline_data",
                inline,
                MOST_INLINE,
            ));
        }
        let receives = self.common.shared.own_queue(request)?;
        if let Some(link) = self.link(link) {
            if matches!(link.state, State::Live(_)) {
                return Err(out_of_step());
            }
            link.socket
                .socket
                .set_type_of_service(request.options.type_of_service)
                .map_err(|error| {
                    Error::from_io(Step::Prepare, "cannot set the type of service", error)
                })?;
            if let Some(patience) = request.options.keepalive.filter(|&it| it > link.patience) {
                link.socket.socket.keep_alive(patience).map_err(|error| {
                    Error::from_io(Step::Prepare, "cannot set TCP's keepalive", error)
                })?;
                link.patience = patience;
            }
            link.keys = Some(keys);
            link.shared = request.shared;
            link.receives = receives;
        }
        Ok(inline)
    }

    fn deepen_receive_queue(&mut self, _: LinkId, _: usize) -> Result<()> {
        Ok(())
    }

    fn connect(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()> {
        self.check_handshake_later(link);
        self.drive(link, notices, |link, common, _| {
            link.connect(handshake, &common.settings)
        });
        Ok(())
    }

    fn accept(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()> {
        self.drive(link, notices, |link, common, notices| {
            link.accept(handshake, common, notices)
        });
        self.check_handshake_later(link);
        Ok(())
    }

    fn detach(&mut self, id: LinkId) -> Result<Detached> {
        let link = self.links.try_remove(id.index()).flatten();
        Ok(Box::new(Migrating::new(
            link.ok_or_else(out_of_step)?,
            &self.common.settings,
        )))
    }

    fn attach(&mut self, request: Detached, _: &mut Notices) -> Result<LinkId> {
        let request = request
            .downcast::<Migrating>()
            .ok()
            .and_then(|it| it.arrive());
        let mut link = request.ok_or_else(out_of_step)?;
        self.watch_addresses_for(link.peer);
        link.id = LinkId(self.links.vacant_key() as u32);
        link.socket.move_to(&self.reactor);
        if let Err(error) = link.watch(Sent::All) {
            link.close(&mut self.common);
            return Err(error);
        }
        Ok(LinkId(self.links.insert(Some(link)) as u32))
    }

    fn reject(&mut self, link: LinkId, _: RejectReason, data: &[u8]) -> Result<()> {
        if let Some(Some(link)) = self.links.get_mut(link.index()) {
            link.reject(data, &self.common.settings);
        }
        Ok(())
    }

    fn disconnect(&mut self, link: LinkId, _: &[u8], notices: &mut Notices) -> Result<()> {
        self.drive(link, notices, Link::disconnect);
        Ok(())
    }

    fn release(&mut self, link: LinkId, _: &mut Notices) -> Release {
        self.nudges.clear(link.index());
        self.handshakes.clear(link.index());
        self.busy_poll.forget();
        if let Some(Some(mut link)) = self.links.try_remove(link.index()) {
            // Without its ready-to-receive frame, a connect that succeeded would fail the peer's accept.
            let _ = link.catch_up(&mut self.common, &mut Notices::new());
            link.close(&mut self.common);
        }
        Release::Freed
    }

    fn unanswered_for(&mut self, link: LinkId) -> Option<Duration> {
        self.link(link)?.socket.socket.unanswered_for()
    }

    fn has_delivered(&mut self, link: LinkId) -> Option<bool> {
        Some(self.link(link)?.socket.unacknowledged()? == 0)
    }

    fn is_delivering(&self) -> bool {
        self.common.closer.is_delivering()
    }

    unsafe fn post_receive(&mut self, queue: ReceiveQueueId, batch: &mut WorkBatch) -> Result<()> {
        if let Some(queue) = self.receives(queue)? {
            // SAFETY: by our contract.
            (batch.iter()).for_each(|work| unsafe { queue.post(work.id, work.entries) });
        }
        Ok(())
    }

    unsafe fn post_send(
        &mut self,
        id: LinkId,
        batch: &mut WorkBatch,
        urgency: Urgency,
        notices: &mut Notices,
    ) -> Result<()> {
        let Some(Some(link)) = self.links.get_mut(id.index()) else {
            return Ok(());
        };
        for work in batch.iter() {
            // SAFETY: by our contract.
            link.post(&work, unsafe { Area::of(&work) }, &mut self.common)?;
        }
        match urgency {
            Urgency::Now => self.drive(id, notices, Link::flush),
            Urgency::NextPoll => {
                link.has_deferred = true;
                self.deferred.push(id);
            }
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self, notices: &mut Notices) -> Result<()> {
        // Completions are pushed as they happen.
        self.common.polls += 1;
        while let Some(id) = self.deferred.pop() {
            self.drive(id, notices, Link::catch_up);
        }
        self.deferred.append(&mut self.common.connected);
        if let Some((id, now)) = self.busy_poll.take_turn() {
            self.serve(id, (true, false), now, notices);
        }
        Ok(())
    }

    #[inline]
    fn is_busy_polling(&mut self, now: Instant) -> bool {
        !std::mem::take(&mut self.common.has_deferred)
            && (self.busy_poll.claim_turn(now) || self.can_skip_look(now))
    }

    fn ready(&mut self, readiness: Readiness, now: Instant, notices: &mut Notices) {
        self.last_look.1 = now;
        if readiness.key == AddressWatch::KEY {
            return self.follow_addresses(now, notices);
        }
        match readiness.key.into() {
            Key::Link(index) => {
                let ready = (readiness.readable, readiness.writable);
                self.serve(LinkId(index), ready, now, notices);
            }
            Key::Listener(socket_index) => {
                self.busy_poll.forget();
                self.accept_clients(socket_index, now, notices);
            }
            Key::Closing(index) => self.common.closer.ready(index, now),
        }
    }

    fn advance(&mut self, now: Instant, notices: &mut Notices) {
        self.last_look.0 = now;
        self.busy_poll.looked(now);
        while self.arrivals.first().is_some_and(|&(due, _)| due <= now) {
            self.give_up_oldest("the handshake deadline passed", notices);
        }
        while let Some(index) = self.nudges.pop_due(now) {
            let mut again = None;
            self.drive(LinkId(index as u32), notices, |link, common, notices| {
                link.nudge(common, notices).map(|wait| again = wait)
            });
            if let Some(wait) = again {
                self.nudges.set(index, now + wait);
            }
        }
        while let Some(index) = self.handshakes.pop_due(now) {
            let mut again = false;
            self.drive(LinkId(index as u32), notices, |link, _, _| {
                link.check_delivery().map(|waits| again = waits)
            });
            if again {
                self.handshakes.set(index, now + RECHECK);
            }
        }
        self.listeners.advance(now);
        self.common.closer.advance(now);
    }

    fn next_timer(&self) -> Option<Instant> {
        let timers = [
            self.arrivals.first().map(|&(due, _)| due),
            self.nudges.next(),
            self.handshakes.next(),
            self.listeners.next_timer(),
            self.common.closer.next_timer(),
        ];
        timers.into_iter().flatten().min()
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.deferred.is_empty() && self.common.connected.is_empty())
    }

    fn create_shared(&mut self, queue: SharedKey, _: &Domain, _: usize) -> Result<()> {
        self.common.shared.create(queue);
        Ok(())
    }

    fn close_shared(&mut self, queue: SharedKey) -> Release {
        let mut links = self.links.iter().filter_map(|(_, link)| link.as_ref());
        let is_in_use = links.any(|link| link.shared == Some(queue));
        self.common.shared.close(queue, is_in_use)
    }

    fn recall_receives(&mut self, queue: ReceiveQueueId) -> Vec<WorkId> {
        let queue = self.receives(queue).ok().flatten();
        queue.map_or_else(Vec::new, ReceiveQueue::recall)
    }

    fn adopt(
        &mut self,
        stream: TcpStream,
        side: Side,
        options: &Options,
        notices: &mut Notices,
    ) -> Result<LinkId, Refused<TcpStream>> {
        let take_over = |socket: SockRef<'_>| {
            let ends = socket::ends(&socket)?;
            socket::configure(&socket)?;
            socket.set_nonblocking(true).map(|()| ends)
        };
        let taken = host::check_device(TRANSPORT, options, Step::Prepare).and_then(|()| {
            take_over(SockRef::from(&stream)).map_err(|error| {
                Error::from_io(Step::Prepare, "cannot take over the socket", error)
            })
        });
        let (local, peer) = match taken {
            Ok(ends) => ends,
            Err(error) => return Err(Refused::new(error, stream)),
        };
        let state = match side {
            Side::Active => State::Resolved(None),
            Side::Passive => State::AwaitingRequest(Vec::new()),
        };
        let Ok(socket) = Uninherited::open(|| Ok::<_, Infallible>(stream.into()));
        let id = self.add(Socket::System(socket), peer, state).id;
        match side {
            Side::Active => notices.push(self.resolved(id, local, peer)),
            Side::Passive => self.await_request(id, notices),
        }
        Ok(id)
    }
}

impl Drop for SocketProvider {
    fn drop(&mut self) {
        for link in self.links.drain().flatten() {
            link.close(&mut self.common);
        }
    }
}
