//! Connection manager messages from peers, and what they mean for the links.

use std::sync::Arc;

use anyrdma_core::{Ece, Error, ErrorKind, RawStatus, RejectReason, Side, Step};
use anyrdma_engine::provider::{LinkId, ListenerKey, Notice, PeerHandshake, ReadDepths};

use super::{Environment, Node, Place, Turn};
use crate::user::DropReason;
use crate::user::datagram::Remote;
use crate::user::directory::Addressee;
use crate::user::exchange::{Exchange, Outcome, is_blank};
use crate::user::wire::management::{
    Addressing, Kind, Message, PathTerms, Subject, Terms, reason, status,
};
use crate::user::wire::{Path, Route, Timeout, Wire};

/// How many of a worker's requests may be unanswered or unconfirmed. Further ones are dropped, and
/// their senders try again.
pub const HALF_OPEN: usize = 4096;
/// How many questions may be on their first trip to one peer.
const ASKING: usize = 128;

impl Node {
    pub(super) fn take_message(
        &mut self,
        path: &Path,
        packet: &[u8],
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<(), DropReason> {
        let message = Message::parse(packet).ok_or(DropReason::Malformed)?;
        let place = match self.directory.addressee(path, &message) {
            Addressee::QueuePair(queue_pair) => self.place_on(queue_pair, path),
            Addressee::Listener(listener) if Arc::ptr_eq(&listener.inbox, &self.inbox) => {
                return self.take_request(listener.key, path, &message, turn);
            }
            // It began to listen after the packet was sorted, and will get the repeat.
            Addressee::Listener(_) => return Err(DropReason::Stray),
            Addressee::Nobody => Err(DropReason::Stray),
        };
        match place {
            Ok(Place::Link(id)) if self.links[id.index()].awaits_mtu => {
                self.take_probe_answer(self.links[id.index()].peer, turn);
                Ok(())
            }
            Ok(Place::Link(id)) => {
                let link = &self.links[id.index()];
                let was_accepting = link.exchange.is_accepting() && !link.has_ended;
                if let Kind::Disconnect(_) = message.kind {
                    // Its end has been reported, so an answer would confirm data that nobody sees.
                    if link.has_ended && link.exchange.is_open() && !is_blank(message.data) {
                        return Err(DropReason::Stray);
                    }
                    self.acknowledge(id, turn.environment);
                }
                let exchange = &mut self.links[id.index()].exchange;
                let outcome = exchange.receive(&message, turn.now, turn.environment);
                if was_accepting && matches!(outcome, Ok(Outcome::Disconnected(_))) {
                    turn.notices.push(Notice::Established(id, None));
                }
                self.act(id, outcome.unwrap_or(Outcome::Nothing), turn);
                outcome.map(drop)
            }
            Ok(Place::Lingering(index)) => {
                let exchange = &mut self.lingering.exchanges[index];
                let outcome = exchange.receive(&message, turn.now, turn.environment);
                self.lingering.schedule(index);
                outcome.map(drop)
            }
            Err(reason) => {
                if reason == DropReason::Stray {
                    answer_stranger(path, &message, turn.environment);
                }
                Err(reason)
            }
        }
    }

    fn take_request(
        &mut self,
        listener: ListenerKey,
        path: &Path,
        message: &Message<'_>,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<(), DropReason> {
        let (Kind::Request(addressing, Terms { ece, .. }, _) | Kind::Lookup(addressing, ece)) =
            message.kind
        else {
            return Err(DropReason::Stray);
        };
        let is_believed = self.believes_neighbours && path.peer.ip.is_loopback();
        if !is_believed && !describes(&addressing, path) {
            return Err(DropReason::WrongSource);
        }
        if self.half_open >= HALF_OPEN {
            return Err(DropReason::Overflow);
        }
        let mtu = turn.environment.mtu(path);
        let (theirs, path_terms) = match message.kind {
            Kind::Request(_, terms, path_terms) => (Some(terms), path_terms),
            _ => (
                None,
                PathTerms {
                    reliable: true,
                    mtu,
                    retries: 0,
                    timeout: Timeout::from_power(0),
                    class: 0,
                },
            ),
        };
        let objection = if !path_terms.reliable {
            Some(reason::TRANSPORT_TYPE)
        } else if path_terms.mtu > mtu {
            Some(reason::MTU)
        } else {
            let stale = theirs.is_some_and(|terms| self.end_stale(path, &terms, turn));
            stale.then_some(reason::STALE)
        };
        if let Some(reason) = objection {
            let refusal = message.answer(Kind::refusal(Subject::Request, reason));
            refusal.send(&Route::from(*path), turn.environment);
            return Ok(());
        }

        let id = self.new_id().ok_or(DropReason::Overflow)?;
        let route = Route::new(*path, path_terms.class);
        let exchange = Exchange::passive(id, route, message, turn.now);
        self.directory.note_request(&exchange);
        let id = self.insert(
            exchange,
            addressing,
            theirs.is_none(),
            path_terms,
            turn.environment,
        );
        if let Some(terms) = theirs {
            self.links[id.index()].theirs = terms;
            self.greet(id, turn);
        }
        self.update_exchange(id, turn);
        let ends = self.links[id.index()].ends(turn.environment);
        let request = Box::new((ends, peer_handshake(theirs, ece, message.data)));
        turn.notices
            .push(Notice::Request(id, Some(listener), request));
        Ok(())
    }

    /// A queue pair has one connection. If the peer offers one that is joined to a link here, that
    /// link is stale: the peer has lost it.
    fn end_stale(
        &mut self,
        path: &Path,
        terms: &Terms,
        turn: &mut Turn<'_, impl Environment>,
    ) -> bool {
        let Some(&old) = self
            .joined
            .get(&(path.peer, terms.adapter, terms.queue_pair))
        else {
            return false;
        };
        let message = "the peer has begun another connection on this one's queue pair";
        let error = Error::new(ErrorKind::ConnectionLost, Step::Transfer, message);
        self.end(
            old,
            error.with_raw_status(manager_status(reason::STALE)),
            turn,
        );
        true
    }

    fn act(&mut self, id: LinkId, outcome: Outcome<'_>, turn: &mut Turn<'_, impl Environment>) {
        let link = &mut self.links[id.index()];
        let path = link.exchange.route.path;
        let step = match link.exchange.side {
            Side::Active => Step::Connect,
            Side::Passive => Step::Accept,
        };
        let cause = match outcome {
            _ if link.has_ended => None,
            Outcome::Nothing => None,
            Outcome::Replied(terms, data) => self.take_reply(id, terms, data, turn),
            Outcome::Established => {
                turn.notices.push(Notice::Established(id, None));
                None
            }
            Outcome::Found(queue_pair, key, ece, data) => {
                link.open_endpoint(Some(Remote {
                    path,
                    queue_pair,
                    key,
                }));
                let reply = Box::new(peer_handshake(None, ece, data));
                turn.notices.push(Notice::Established(id, Some(reply)));
                None
            }
            Outcome::NotFound(status, reason, data) => Some(lookup_failure(status, reason, data)),
            Outcome::Rejected(code, data) => match link.path_terms.mtu.smaller() {
                Some(mtu) if code == reason::MTU && link.greeted.is_none() && !link.is_lookup => {
                    link.path_terms.mtu = mtu;
                    link.exchange.request_again(link.request());
                    self.ask(id, turn);
                    None
                }
                _ if link.exchange.was_established() => {
                    let message = "the peer gave the connection up as it was being made";
                    let error = Error::new(ErrorKind::ConnectionLost, Step::Transfer, message);
                    Some(error.with_raw_status(manager_status(code)))
                }
                _ => Some(rejection(step, code, data)),
            },
            Outcome::Disconnected(data) => {
                let message = "the peer disconnected";
                let error = Error::new(ErrorKind::PeerDisconnected, Step::Transfer, message);
                Some(error.with_data(data.to_vec()))
            }
            Outcome::TimedOut => {
                let (kind, step) = match link.exchange.was_established() {
                    true => (ErrorKind::ConnectionLost, Step::Disconnect),
                    false => (ErrorKind::TimedOut, step),
                };
                Some(Error::new(kind, step, "the peer does not answer"))
            }
        };
        match cause {
            Some(cause) => self.end(id, cause, turn),
            None => self.update_exchange(id, turn),
        }
    }

    fn take_reply(
        &mut self,
        id: LinkId,
        terms: Terms,
        data: &[u8],
        turn: &mut Turn<'_, impl Environment>,
    ) -> Option<Error> {
        let path = self.links[id.index()].exchange.route.path;
        let stale = self.end_stale(&path, &terms, turn);
        let link = &mut self.links[id.index()];
        if stale {
            link.exchange
                .reject(reason::STALE, 0, &[], turn.environment);
            let message = "the peer replied with the queue pair of a connection it has lost";
            let error = Error::new(ErrorKind::ConnectionLost, Step::Connect, message);
            return Some(error.with_raw_status(manager_status(reason::STALE)));
        }
        link.theirs = terms;
        self.greet(id, turn);
        let reply = Box::new(peer_handshake(Some(terms), terms.ece, data));
        turn.notices.push(Notice::Reply(id, reply));
        None
    }

    pub(super) fn expire_exchange(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) {
        self.excuse_exchange(id, turn);
        let exchange = &mut self.links[id.index()].exchange;
        if exchange.due().is_some_and(|due| due <= turn.now) {
            let outcome = exchange.expire(turn.now, turn.environment);
            self.act(id, outcome, turn);
        }
    }

    /// Sends the question that a link has prepared, as soon as the peer's socket has room for it.
    pub(super) fn ask(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) {
        self.peers[self.links[id.index()].peer].askers.push_back(id);
        self.update_exchange(id, turn);
    }

    /// Brings the counts and the timer up to date after anything that touched a link's exchange.
    pub(super) fn update_exchange(&mut self, id: LinkId, turn: &mut Turn<'_, impl Environment>) {
        let peer = self.links[id.index()].peer;
        self.recount(id);
        while self.peers[peer].asking < ASKING
            && let Some(next) = self.peers[peer].askers.pop_front()
        {
            // The id may have passed to another link since, which then has nothing to ask here.
            if let Some(link) = self.links.get_mut(next.index())
                && link.peer == peer
                && !link.has_ended
            {
                link.exchange.ask(turn.now, turn.environment);
                self.recount(next);
            }
        }
    }

    fn recount(&mut self, id: LinkId) {
        let recount = |count: &mut usize, counted: &mut bool, counts: bool| {
            *count = *count + usize::from(counts) - usize::from(std::mem::replace(counted, counts));
        };
        let link = &mut self.links[id.index()];
        let asking = !link.has_ended && link.exchange.is_fresh();
        let half_open = !link.has_ended && link.exchange.is_half_open();
        recount(
            &mut self.peers[link.peer].asking,
            &mut link.is_asking,
            asking,
        );
        recount(&mut self.half_open, &mut link.is_half_open, half_open);
        self.schedule(id);
    }
}

fn describes(addressing: &Addressing, path: &Path) -> bool {
    addressing.source.ip() == path.peer.ip && addressing.destination == path.local.ip
}

/// Saves a peer its retries, without keeping any state for it.
fn answer_stranger(path: &Path, message: &Message<'_>, wire: &mut impl Wire) {
    let answer = match message.kind {
        Kind::Request(..) => Kind::refusal(Subject::Request, reason::UNKNOWN_SERVICE),
        Kind::Lookup(lookup, _) => Kind::lookup_refusal(status::UNKNOWN_SERVICE, lookup.service),
        Kind::Reply(_) => Kind::refusal(Subject::Reply, reason::UNKNOWN_ID),
        // With data, an answer would confirm what no application has seen.
        Kind::Disconnect(_) if is_blank(message.data) => Kind::Disconnected,
        _ => return,
    };
    message.answer(answer).send(&Route::from(*path), wire);
}

fn peer_handshake(terms: Option<Terms>, ece: Option<Ece>, data: &[u8]) -> PeerHandshake {
    PeerHandshake {
        data: data.to_vec(),
        ece,
        reads: terms.map(|terms| ReadDepths {
            outbound: terms.inbound_reads.into(),
            inbound: terms.outbound_reads.into(),
        }),
        local: None,
    }
}

fn rejection(step: Step, code: u16, data: &[u8]) -> Error {
    let error = match code {
        reason::UNKNOWN_SERVICE => nobody_listening(),
        reason::TIMEOUT | reason::UNKNOWN_ID => {
            Error::new(ErrorKind::ConnectionLost, step, "the peer gave up waiting")
        }
        _ => Error::rejected(step, RejectReason::from_code(code), data.to_vec()),
    };
    error.with_raw_status(manager_status(code))
}

fn lookup_failure(status: u8, reason: RejectReason, data: &[u8]) -> Error {
    let error = match status {
        status::UNKNOWN_SERVICE => nobody_listening(),
        status::REJECTED => Error::rejected(Step::Connect, reason, data.to_vec()),
        _ => {
            let message = "the peer has no endpoint to offer";
            Error::new(ErrorKind::Unreachable, Step::Connect, message)
        }
    };
    error.with_raw_status(manager_status(status.into()))
}

fn nobody_listening() -> Error {
    let message = "nobody is listening on the port";
    Error::new(ErrorKind::NobodyListening, Step::Connect, message)
}

fn manager_status(code: u16) -> RawStatus {
    RawStatus::ConnectionManager(code.into())
}
