//! The calls that set a link up and take it down.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_core::{Error, ErrorKind, Options, RejectReason, Result, Side, Step};
use anyrdma_engine::provider::{Ends, Handshake, LinkId, Notice, QueueRequest};
use anyrdma_userspace::Keys;

use super::{Environment, Link, Node, Queues, Request, Service, Turn};
use crate::user::datagram::{self, Endpoint};
use crate::user::directory::Inbox;
use crate::user::exchange::Exchange;
use crate::user::reliable::{Channel, Reliable, Requester, Responder, Retry};
use crate::user::wire::management::{
    Addressing, CommunicationId, Kind, PathTerms, ServiceId, status,
};
use crate::user::wire::{Host, Path, Route, Timeout};

/// What Linux uses on RoCE. A device goes by it too, and with a longer one would be slow after a loss.
const DEFAULT_TIMEOUT: Duration = Duration::from_millis(500);
/// The most that the wire can say, and the default.
const MOST_RETRIES: u8 = 7;

impl Node {
    /// Starts an active link. `ports` are the local and the remote one.
    pub fn resolve(
        &mut self,
        path: Path,
        ports: (u16, u16),
        options: &Options,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<LinkId> {
        let id = self.add_active(path, ports, options, turn.environment)?;
        self.discover_mtu(id, turn);
        Ok(id)
    }

    pub(super) fn add_active(
        &mut self,
        path: Path,
        ports: (u16, u16),
        options: &Options,
        environment: &mut impl Environment,
    ) -> Result<LinkId> {
        let id = self.new_id().ok_or_else(|| {
            let message = "every queue pair number is in use";
            Error::new(ErrorKind::Exhausted, Step::Resolve, message)
        })?;
        Ok(self.add_named(id, path, ports, options, environment))
    }

    pub(super) fn add_named(
        &mut self,
        id: CommunicationId,
        path: Path,
        ports: (u16, u16),
        options: &Options,
        environment: &mut impl Environment,
    ) -> LinkId {
        let addressing = Addressing {
            service: ServiceId::new(options.service, ports.1),
            source: SocketAddr::new(path.local.ip, ports.0),
            destination: path.peer.ip,
        };
        let route = Route::new(path, options.type_of_service.unwrap_or(0));
        let path_terms = PathTerms {
            reliable: true,
            mtu: environment.mtu(&path),
            retries: options.retry_count,
            timeout: Timeout::at_least(options.ack_timeout.unwrap_or(DEFAULT_TIMEOUT)),
            class: route.class,
        };
        let exchange = Exchange::active(id, route);
        let is_lookup = options.service == anyrdma_core::Service::Datagram;
        self.insert(exchange, addressing, is_lookup, path_terms, environment)
    }

    pub fn create_queues(&mut self, id: LinkId, request: &QueueRequest<'_>) -> Result<()> {
        let receives = self.shared.own_queue(request)?;
        let link = self.link(id, Step::Prepare)?;
        if !matches!(link.service, Service::None) {
            let message = "the connection's queues are in use";
            return Err(Error::new(ErrorKind::InvalidState, Step::Prepare, message));
        }
        link.queues = Some(Queues {
            keys: Keys::of(request.domain)?,
            shared: request.shared,
            timeout: request.options.ack_timeout.map(Timeout::at_least),
        });
        link.receives = receives;
        link.ours.receive_retries = request.options.receive_retry_count;
        link.ours.shared_receives = request.shared.is_some();
        if let Some(class) = request.options.type_of_service {
            link.exchange.route = Route::new(link.exchange.route.path, class);
        }
        Ok(())
    }

    pub fn connect(
        &mut self,
        id: LinkId,
        handshake: &Handshake<'_>,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<()> {
        let Some(link) = self.running(id, Step::Connect)? else {
            return Ok(());
        };
        link.offer(handshake);
        link.exchange.request(link.request(), handshake.data);
        self.ask(id, turn);
        Ok(())
    }

    pub fn confirm(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) -> Result<()> {
        let Some(link) = self.running(id, Step::Connect)? else {
            return Ok(());
        };
        link.exchange.confirm(turn.environment);
        self.open_reliable(id)?;
        turn.notices.push(Notice::Established(id, None));
        Ok(())
    }

    pub fn accept(
        &mut self,
        id: LinkId,
        handshake: &Handshake<'_>,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<()> {
        let answering = handshake.endpoint.unwrap_or(id);
        let queue_pair = self.link(answering, Step::Accept)?.ours.queue_pair;
        let Some(link) = self.running(id, Step::Accept)? else {
            return Ok(());
        };
        if !link.is_lookup {
            link.offer(handshake);
            link.exchange.accept(link.ours, handshake.data);
            self.open_reliable(id)?;
            self.ask(id, turn);
            return Ok(());
        }
        let answer = Kind::LookupReply {
            status: status::FOUND,
            service: link.addressing.service,
            queue_pair,
            key: datagram::KEY,
            ece: handshake.ece,
            for_vendor_option: false,
        };
        link.exchange
            .answer_lookup(answer, handshake.data, turn.environment);
        if handshake.endpoint.is_none() {
            link.open_endpoint(None);
            turn.notices.push(Notice::Established(id, None));
        }
        self.update_exchange(id, turn);
        Ok(())
    }

    pub fn reject(
        &mut self,
        id: LinkId,
        reason: RejectReason,
        data: &[u8],
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<()> {
        let Some(link) = self.running(id, Step::Reject)? else {
            return Ok(());
        };
        if link.is_lookup {
            let refusal = Kind::lookup_reject(reason, link.addressing.service);
            link.exchange.answer_lookup(refusal, data, turn.environment);
        } else {
            link.exchange
                .reject(reason.code(), 0, data, turn.environment);
        }
        self.update_exchange(id, turn);
        Ok(())
    }

    pub fn disconnect(
        &mut self,
        id: LinkId,
        data: &[u8],
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<()> {
        if let Some(link) = self.running(id, Step::Disconnect)? {
            link.exchange.disconnect(data);
            // The peer gives up whatever is unacknowledged when the disconnect arrives.
            self.acknowledge(id, turn.environment);
            self.ask(id, turn);
        }
        Ok(())
    }

    pub fn release(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) {
        if !self.links.contains(id.index()) {
            return;
        }
        let mut link = self.remove(id, turn);
        if link.exchange.is_unknown_to_peer() {
            return self.forget(&link.exchange);
        }
        let lookup = link.is_lookup.then_some(link.addressing.service);
        link.exchange
            .abandon(lookup, self.adapter, turn.now, turn.environment);
        self.lingering.insert(link.exchange, turn.now);
        while let Some(exchange) = self.lingering.pop_expired(turn.now) {
            self.forget(&exchange);
        }
    }

    pub fn local_host(&mut self, id: LinkId) -> Result<Host> {
        Ok(self.link(id, Step::Accept)?.exchange.route.path.local)
    }

    /// Gives up a request without a word to the peer, whose packets go to `inbox` from now on.
    pub fn detach(
        &mut self,
        id: LinkId,
        inbox: &Arc<Inbox>,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Request {
        let Link {
            exchange,
            addressing,
            path_terms,
            theirs,
            ..
        } = *self.remove(id, turn);
        self.directory.reassign(exchange.queue_pair(), inbox);
        self.leave_host(exchange.route.path.local);
        Request {
            exchange,
            addressing,
            path_terms,
            theirs,
        }
    }

    pub fn attach(&mut self, request: Request, turn: &mut Turn<'_, impl Environment>) -> LinkId {
        let Request {
            exchange,
            addressing,
            path_terms,
            theirs,
        } = request;
        self.directory.reassign(exchange.queue_pair(), &self.inbox);
        let id = self.insert(exchange, addressing, false, path_terms, turn.environment);
        self.links[id.index()].theirs = theirs;
        self.greet(id, turn);
        self.update_exchange(id, turn);
        id
    }

    fn remove(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) -> Box<Link> {
        self.stop(id, turn);
        let link = self.links.remove(id.index());
        self.places.remove(&link.exchange.queue_pair());
        self.link_timers.clear(id.index());
        self.leave_peer(link.peer);
        link
    }

    /// The link, unless it has ended. Then a notice that says why is on its way.
    pub(super) fn running(&mut self, id: LinkId, step: Step) -> Result<Option<&mut Link>> {
        Ok(Some(self.link(id, step)?).filter(|link| !link.has_ended))
    }

    pub(super) fn open_reliable(&mut self, id: LinkId) -> Result<()> {
        let link = &mut self.links[id.index()];
        if link.exchange.external.is_some() {
            return Ok(());
        }
        let queues = link.queues.clone().ok_or_else(|| {
            let message = "the connection has no queues";
            Error::new(ErrorKind::InvalidState, Step::Prepare, message)
        })?;
        let (ours, theirs, path) = (link.ours, link.theirs, link.path_terms);
        let timeout = queues.timeout.unwrap_or(path.timeout);
        let is_default = queues.timeout.is_none() && path.retries == MOST_RETRIES;
        let requester = Requester::new(
            theirs.expects,
            ours.outbound_reads.min(theirs.inbound_reads).into(),
            (self.peers[link.peer].window.largest / 2).min(64),
            Retry::new(timeout, path.retries, is_default, theirs.receive_retries),
        );
        // Devices round the depth they were granted up to a power of two.
        let inbound_reads = match usize::from(ours.inbound_reads) {
            0 => 0,
            depth => depth.next_power_of_two(),
        };
        let shared_by = queues.shared.map(|_| id);
        link.service = Service::Reliable(Box::new(Reliable {
            channel: Channel {
                route: link.exchange.route,
                peer: theirs.queue_pair,
                mtu: path.mtu,
            },
            requester,
            responder: Responder::new(ours.expects, inbound_reads, queues.keys, shared_by),
        }));
        Ok(())
    }
}

impl Link {
    pub(super) fn ends(&self, environment: &mut impl Environment) -> Ends {
        let Path {
            mut local,
            mut peer,
        } = self.exchange.route.path;
        let Addressing {
            service,
            source,
            destination,
        } = self.addressing;
        let (active, passive) = ((source.ip(), source.port()), (destination, service.port()));
        let (local_port, peer_port);
        ((local.ip, local_port), (peer.ip, peer_port)) = match self.exchange.side {
            Side::Active => (active, passive),
            Side::Passive => (passive, active),
        };
        Ends {
            device: environment.device(self.path_terms.mtu),
            local: local.with_port(local_port).into(),
            peer: peer.with_port(peer_port).into(),
        }
    }

    pub(super) fn request(&self) -> Kind {
        match self.is_lookup {
            true => Kind::Lookup(self.addressing, self.ours.ece),
            false => Kind::Request(self.addressing, self.ours, self.path_terms),
        }
    }

    pub(super) fn open_endpoint(&mut self, service: Option<datagram::Remote>) {
        let (queue_pair, class) = (self.exchange.queue_pair(), self.exchange.route.class);
        let endpoint = Endpoint::new(queue_pair, self.path_terms.mtu, class, service);
        self.service = Service::Datagram(Box::new(endpoint));
    }

    fn offer(&mut self, handshake: &Handshake<'_>) {
        self.ours.ece = handshake.ece;
        (self.ours.outbound_reads, self.ours.inbound_reads) = handshake.reads.as_bytes();
    }
}
