//! The connection manager of one connection or lookup: messages and the time in, messages and
//! outcomes out.
//!
//! Only a question (REQ, REP, DREQ, SIDR_REQ) has a timer. An answer that is lost is sent again
//! when its question is, which is why an exchange outlives its connection.

use std::time::{Duration, Instant};

use anyrdma_core::{Ece, RejectReason, Side};

use super::DropReason;
use super::reliable::PATIENCE;
use super::wire::management::{
    CommunicationId, Kind, Message, ServiceId, Subject, Terms, reason, status,
};
use super::wire::{QueuePair, Route, Wire};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// How long a request may go unanswered: about as long as in Linux.
const REQUEST_PATIENCE: Duration = Duration::from_secs(70);
/// A request that waits for the application is forgotten once its sender has been silent so long.
const SILENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    /// Waits for the answer to its request or lookup.
    Requesting,
    /// Waits for the application to confirm the reply.
    Replied,
    /// Waits for the application to answer the peer's request or lookup.
    Requested,
    /// Waits for the peer to confirm the reply.
    Accepting,
    Established,
    /// Waits for the answer to its disconnect.
    Disconnecting,
    /// The same, with no application left to tell.
    Leaving,
    /// Has taken the peer's disconnect.
    Disconnected,
    /// Only repeats its last answer, if it has one.
    Closed,
}

/// What a message or a timer means for the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<'a> {
    Nothing,
    Replied(Terms, &'a [u8]),
    Established,
    Found(QueuePair, u32, Option<Ece>, &'a [u8]),
    NotFound(u8, RejectReason, &'a [u8]),
    Rejected(u16, &'a [u8]),
    /// The peer disconnected, or answered this end's disconnect.
    Disconnected(&'a [u8]),
    TimedOut,
}

/// One end's part in setting up and ending a connection.
#[derive(Debug)]
pub struct Exchange {
    pub route: Route,
    pub side: Side,
    pub id: CommunicationId,
    pub peer_id: CommunicationId,
    /// The queue pair that it speaks of, if that is not its own.
    pub external: Option<QueuePair>,
    peer_queue_pair: QueuePair,
    transaction: u64,
    state: State,
    was_established: bool,
    /// What to say again, and its private data.
    last: Option<Kind>,
    data: Vec<u8>,
    retry: Option<Retry>,
}

#[derive(Clone, Copy, Debug)]
struct Retry {
    due: Instant,
    interval: Duration,
    /// Counted in intervals that ran out, so that time this process spent stopped is not held
    /// against the peer.
    waited: Duration,
}

impl Exchange {
    pub fn active(id: CommunicationId, route: Route) -> Self {
        Self {
            route,
            side: Side::Active,
            id,
            peer_id: CommunicationId(0),
            external: None,
            peer_queue_pair: QueuePair(0),
            transaction: id.0.into(),
            state: State::Idle,
            was_established: false,
            last: None,
            data: Vec::new(),
            retry: None,
        }
    }

    pub fn passive(id: CommunicationId, route: Route, request: &Message<'_>, now: Instant) -> Self {
        let mut exchange = Self {
            side: Side::Passive,
            peer_id: request.sender,
            transaction: request.transaction,
            state: State::Requested,
            ..Self::active(id, route)
        };
        if let Kind::Request(_, terms, _) = request.kind {
            exchange.peer_queue_pair = terms.queue_pair;
        }
        exchange.wait(SILENCE, now);
        exchange
    }

    /// The queue pair that has this id: its low 24 bits.
    pub fn queue_pair_of(id: CommunicationId) -> QueuePair {
        QueuePair(id.0 & super::wire::MASK_24)
    }

    pub fn queue_pair(&self) -> QueuePair {
        Self::queue_pair_of(self.id)
    }

    pub fn due(&self) -> Option<Instant> {
        self.retry.map(|retry| retry.due)
    }

    /// For how long its question has had no answer.
    pub fn unanswered_for(&self) -> Duration {
        self.retry.map_or(Duration::ZERO, |retry| retry.waited)
    }

    /// The peer is known to be alive, though it is silent.
    pub fn excuse(&mut self) {
        if let Some(retry) = &mut self.retry {
            retry.waited = Duration::ZERO;
        }
    }

    /// Whether it has been left to repeat a disconnect, and has done so only briefly.
    pub fn has_just_left(&self) -> bool {
        self.state == State::Leaving && self.retry.is_some_and(|it| it.interval < SLOWEST_RETRY / 2)
    }

    /// Whether the peer has never been told of it.
    pub fn is_unknown_to_peer(&self) -> bool {
        self.state == State::Idle || self.state == State::Requesting && self.retry.is_none()
    }

    /// Ends it without a word, because the peer cannot be reached.
    pub fn forget(&mut self) {
        self.rest_in(State::Closed);
    }

    /// Whether the peer has asked, or been answered, and has not yet confirmed.
    pub fn is_half_open(&self) -> bool {
        matches!(self.state, State::Requested | State::Accepting)
    }

    /// Whether the peer's disconnect would be news.
    pub fn is_open(&self) -> bool {
        use State::*;
        matches!(self.state, Accepting | Established | Disconnecting)
    }

    pub fn was_established(&self) -> bool {
        self.was_established
    }

    pub fn is_requesting(&self) -> bool {
        self.state == State::Requesting
    }

    pub fn is_accepting(&self) -> bool {
        self.state == State::Accepting
    }

    /// Whether its question is on its first trip, and so may still be in the peer's socket.
    pub fn is_fresh(&self) -> bool {
        self.is_asking()
            && self
                .retry
                .is_some_and(|retry| retry.interval == FIRST_RETRY)
    }

    fn is_asking(&self) -> bool {
        use State::*;
        matches!(self.state, Requesting | Accepting | Disconnecting | Leaving)
    }

    /// Prepares a request or a lookup, for [`ask`](Self::ask).
    pub fn request(&mut self, kind: Kind, data: &[u8]) {
        self.prepare(State::Requesting, kind, data);
    }

    /// Prepares the request that the peer has just rejected again, changed and under a new id.
    pub fn request_again(&mut self, kind: Kind) {
        self.id.0 = self.id.0.wrapping_add(1 << 24);
        self.transaction = self.id.0.into();
        let data = std::mem::take(&mut self.data);
        self.request(kind, &data);
    }

    /// Prepares a reply, for [`ask`](Self::ask).
    pub fn accept(&mut self, terms: Terms, data: &[u8]) {
        self.prepare(State::Accepting, Kind::Reply(terms), data);
    }

    /// Prepares a disconnect, for [`ask`](Self::ask).
    pub fn disconnect(&mut self, data: &[u8]) {
        self.transaction = 1 << 32 | u64::from(self.id.0);
        let kind = Kind::Disconnect(self.peer_queue_pair);
        self.prepare(State::Disconnecting, kind, data);
    }

    /// Sends the question that was prepared, unless it has been overtaken.
    pub fn ask(&mut self, now: Instant, wire: &mut impl Wire) {
        if self.is_asking() && self.retry.is_none() {
            self.repeat(wire);
            self.wait(FIRST_RETRY, now);
        }
    }

    pub fn confirm(&mut self, wire: &mut impl Wire) {
        self.prepare(State::Established, Kind::Ready, &[]);
        self.repeat(wire);
    }

    /// Data from the peer shows that it has the reply, as well as its confirmation would.
    pub fn establish(&mut self) {
        self.rest_in(State::Established);
    }

    pub fn answer_lookup(&mut self, kind: Kind, data: &[u8], wire: &mut impl Wire) {
        self.prepare(State::Closed, kind, data);
        self.repeat(wire);
    }

    pub fn reject(&mut self, reason: u16, adapter: u64, data: &[u8], wire: &mut impl Wire) {
        let kind = Kind::Reject {
            subject: match self.state {
                State::Requested => Subject::Request,
                State::Replied => Subject::Reply,
                _ => Subject::Other,
            },
            reason,
            adapter: if reason == reason::TIMEOUT {
                adapter
            } else {
                0
            },
        };
        self.prepare(State::Closed, kind, data);
        self.repeat(wire);
    }

    /// Tells the peer that this end has gone, in whatever way suits the step. `lookup` is the
    /// service, if this is a lookup.
    pub fn abandon(
        &mut self,
        lookup: Option<ServiceId>,
        adapter: u64,
        now: Instant,
        wire: &mut impl Wire,
    ) {
        match (self.state, lookup) {
            _ if self.is_unknown_to_peer() => self.rest_in(State::Closed),
            (State::Requesting, Some(_)) => self.rest_in(State::Closed),
            (State::Requested, Some(service)) => {
                self.answer_lookup(Kind::lookup_refusal(status::REJECTED, service), &[], wire);
            }
            (State::Requesting, _) => self.reject(reason::TIMEOUT, adapter, &[], wire),
            (State::Requested | State::Replied | State::Accepting, _) => {
                self.reject(reason::CONSUMER, adapter, &[], wire);
            }
            (State::Established | State::Disconnecting, _) => {
                if self.state == State::Established {
                    self.disconnect(&[]);
                }
                self.state = State::Leaving;
                self.ask(now, wire);
            }
            _ => {}
        }
    }

    /// Takes a message that came by this exchange's path.
    pub fn receive<'a>(
        &mut self,
        message: &Message<'a>,
        now: Instant,
        wire: &mut impl Wire,
    ) -> Result<Outcome<'a>, DropReason> {
        use State::*;
        let named = message.receiver == self.id;
        let from_peer = message.sender == self.peer_id && (named || message.receiver.0 == 0);
        let requesting = self.state == Requesting && self.retry.is_some();
        if !(if requesting { named } else { from_peer }) {
            // A reply to a request that was given up is the first word from that peer.
            let unanswered = self.side == Side::Active && self.peer_id.0 == 0;
            if named && unanswered && matches!(message.kind, Kind::Reply(_)) {
                self.peer_id = message.sender;
                self.repeat_answer(wire);
            }
            return Err(DropReason::Stray);
        }
        let looking_up = matches!(self.last, Some(Kind::Lookup(..)));
        match (self.state, message.kind) {
            (Requesting, Kind::Reply(terms)) if requesting && !looking_up => {
                self.peer_id = message.sender;
                self.peer_queue_pair = terms.queue_pair;
                self.rest_in(Replied);
                Ok(Outcome::Replied(terms, message.data))
            }
            (
                Requesting,
                Kind::LookupReply {
                    status,
                    queue_pair,
                    key,
                    ece,
                    for_vendor_option,
                    ..
                },
            ) if looking_up => {
                self.rest_in(Closed);
                Ok(match status {
                    status::FOUND => Outcome::Found(queue_pair, key, ece, message.data),
                    status::REJECTED if for_vendor_option => {
                        Outcome::NotFound(status, RejectReason::VendorOption, message.data)
                    }
                    _ => Outcome::NotFound(status, RejectReason::Consumer, message.data),
                })
            }
            (Requesting | Accepting, Kind::Receipt(_)) => {
                // The question is still repeated, slowly: a reject is sent only once.
                self.wait(SLOWEST_RETRY, now);
                Ok(Outcome::Nothing)
            }
            (Accepting, Kind::Ready) => {
                self.establish();
                Ok(Outcome::Established)
            }
            (
                Requesting | Replied | Requested | Accepting | Established | Disconnecting,
                Kind::Reject { reason, .. },
            ) => {
                self.rest_in(Closed);
                Ok(Outcome::Rejected(reason, message.data))
            }
            (_, Kind::Disconnect(named)) if named == self.external.unwrap_or(self.queue_pair()) => {
                self.take_disconnect(message, wire)
            }
            (Disconnecting | Leaving, Kind::Disconnected) => {
                self.rest_in(Closed);
                // Only the answer to a disconnect that crossed one of the peer's has data.
                let data = if is_blank(message.data) {
                    &[]
                } else {
                    message.data
                };
                Ok(Outcome::Disconnected(data))
            }
            (_, Kind::Request(..) | Kind::Lookup(..) | Kind::Reply(_) | Kind::Ready) => {
                self.take_duplicate(message, now, wire);
                Err(DropReason::Duplicate)
            }
            _ => Err(DropReason::Stray),
        }
    }

    fn take_disconnect<'a>(
        &mut self,
        message: &Message<'a>,
        wire: &mut impl Wire,
    ) -> Result<Outcome<'a>, DropReason> {
        use State::*;
        let outcome = match self.state {
            _ if self.is_open() => {
                // If the two disconnects crossed and this end's is lost, the answer has its data.
                if self.state != Disconnecting {
                    self.data.clear();
                }
                self.rest_in(Disconnected);
                Ok(Outcome::Disconnected(message.data))
            }
            Disconnected => Err(DropReason::Duplicate),
            // An answer would confirm data that no application has seen.
            Leaving | Closed if is_blank(message.data) => Err(DropReason::Stray),
            _ => {
                self.repeat_answer(wire);
                return Err(DropReason::Stray);
            }
        };
        let answer = Message {
            data: if self.state == Closed {
                &[]
            } else {
                &self.data
            },
            ..message.answer(Kind::Disconnected)
        };
        answer.send(&self.route, wire);
        outcome
    }

    fn take_duplicate(&mut self, message: &Message<'_>, now: Instant, wire: &mut impl Wire) {
        use State::*;
        match (self.state, message.kind) {
            (Requested, Kind::Request(..)) => {
                self.send(Kind::Receipt(Subject::Request), &[], wire);
                self.wait(SILENCE, now);
            }
            (Requested, Kind::Lookup(..)) => self.wait(SILENCE, now),
            (Replied, Kind::Reply(_)) => self.send(Kind::Receipt(Subject::Reply), &[], wire),
            (Accepting, Kind::Request(..)) => self.repeat(wire),
            (Established | Disconnecting, Kind::Reply(_)) => self.send(Kind::Ready, &[], wire),
            _ => self.repeat_answer(wire),
        }
    }

    /// Repeats the question, or gives up. Call it once [`due`](Self::due) has passed.
    pub fn expire(&mut self, now: Instant, wire: &mut impl Wire) -> Outcome<'static> {
        let Some(retry) = self.retry.take() else {
            return Outcome::Nothing;
        };
        let waited = retry.waited + retry.interval;
        let patience = match self.state {
            State::Requesting => REQUEST_PATIENCE,
            _ => PATIENCE,
        };
        if waited >= patience {
            self.rest_in(State::Closed);
            return Outcome::TimedOut;
        }
        self.repeat(wire);
        let interval = (2 * retry.interval).min(SLOWEST_RETRY);
        // Connections that lost their packets together do not all try again together.
        let spread = interval * (self.id.0 & 63) / 256;
        self.retry = Some(Retry {
            due: now + interval - spread,
            interval,
            waited,
        });
        Outcome::Nothing
    }

    fn prepare(&mut self, state: State, kind: Kind, data: &[u8]) {
        self.rest_in(state);
        self.last = Some(kind);
        self.data.clear();
        self.data.extend_from_slice(data);
    }

    fn rest_in(&mut self, state: State) {
        self.state = state;
        self.was_established |= state == State::Established;
        self.last = None;
        self.retry = None;
    }

    fn wait(&mut self, interval: Duration, now: Instant) {
        self.retry = Some(Retry {
            due: now + interval,
            interval,
            waited: Duration::ZERO,
        });
    }

    fn repeat_answer(&self, wire: &mut impl Wire) {
        if self.state == State::Closed {
            self.repeat(wire);
        }
    }

    fn repeat(&self, wire: &mut impl Wire) {
        if let Some(kind) = self.last {
            self.send(kind, &self.data, wire);
        }
    }

    fn send(&self, kind: Kind, data: &[u8], wire: &mut impl Wire) {
        let message = Message {
            transaction: self.transaction,
            sender: self.id,
            receiver: self.peer_id,
            kind,
            data,
        };
        message.send(&self.route, wire);
    }
}

/// Whether a private data field holds nothing but padding.
pub fn is_blank(data: &[u8]) -> bool {
    data.iter().all(|&byte| byte == 0)
}
