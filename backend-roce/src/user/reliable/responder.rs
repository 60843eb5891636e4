//! The half that carries out the peer's requests, each once and in order.

use std::collections::VecDeque;

use anyrdma_core::{Error, ErrorKind, RawStatus, RemoteMemory, Rights, Step};
use anyrdma_engine::provider::{Detail, LinkId, Notice, Notices};
use anyrdma_userspace::{Area, Fault, Keys, Receive, ReceiveQueue};

use super::{Channel, Halt, LARGEST_TRANSFER};
use crate::user::DropReason;
use crate::user::wire::packet::{Body, Ending, Header, Syndrome};
use crate::user::wire::{Sequence, Wire};

/// The most response packets in one turn, so that a long READ does not starve the rest.
const BURST: u64 = 64;
/// The pause asked of a sender that finds no receive doubles from 0.64 ms to 41 ms.
const SHORTEST_PAUSE: u8 = 12;
const LONGEST_PAUSE: u8 = 24;

#[derive(Debug)]
pub struct Responder {
    keys: Keys,
    /// What the peer may do through this queue pair, whatever the memory allows.
    pub rights: Rights,
    /// The link, if its receives come from a shared queue.
    shared_by: Option<LinkId>,
    expected: u64,
    messages: u32,
    /// The message that has begun, and how much of it has come.
    incoming: Option<(Incoming, usize)>,
    /// The latest READs and atomics, oldest first, so that a repeat gets the same answer.
    responses: VecDeque<Response>,
    read_depth: usize,
    /// Some response has packets to send.
    responding: bool,
    /// The acknowledgement to send once the responses are out.
    owed: Option<Syndrome>,
    /// The peer has been told to go back to `expected`.
    complained: bool,
    /// The code of the pause to ask for next, and of the shortest and the longest.
    pause: u8,
    pauses: (u8, u8),
}

#[derive(Debug)]
enum Incoming {
    Send(Receive),
    Write(Area),
}

#[derive(Debug)]
struct Response {
    content: Content,
    messages: u32,
    first: u64,
    end: u64,
    /// The packet that the current pass began with, the next it sends, and the next never sent.
    start: u64,
    next: u64,
    unsent: u64,
}

#[derive(Debug)]
enum Content {
    Read(Area),
    Atomic(u64),
    /// Of an atomic on a grant that was dropped.
    Refused,
}

/// Why a request that is next in sequence cannot be carried out.
enum Refusal {
    NoReceive,
    Fatal(Syndrome, Error),
}

impl Responder {
    pub fn new(first: Sequence, read_depth: usize, keys: Keys, shared_by: Option<LinkId>) -> Self {
        Self {
            keys,
            rights: Rights::REMOTE,
            shared_by,
            expected: first.first_count(),
            messages: 0,
            incoming: None,
            responses: VecDeque::new(),
            read_depth,
            responding: false,
            owed: None,
            complained: false,
            pause: SHORTEST_PAUSE,
            pauses: (SHORTEST_PAUSE, LONGEST_PAUSE),
        }
    }

    /// Has it always ask for the same pause, as a device does.
    pub fn fix_pause(&mut self, code: u8) {
        (self.pause, self.pauses) = (code, (code, code));
    }

    /// Whether [`answer`](Self::answer) has something to send.
    #[inline]
    pub fn owes(&self) -> bool {
        self.responding || self.owed.is_some()
    }

    /// Whether all it has to send is a plain acknowledgement, which can wait a moment.
    #[inline]
    pub fn can_wait(&self) -> bool {
        !self.responding && self.owed.is_none_or(Syndrome::is_success)
    }

    pub fn expects(&self, sequence: Sequence) -> bool {
        sequence == Sequence::of(self.expected)
    }

    /// Gives up the receive of a message that was never finished.
    pub fn take_unfinished(&mut self) -> Option<Receive> {
        match self.incoming.take()? {
            (Incoming::Send(receive), _) => Some(receive),
            (Incoming::Write(_), _) => None,
        }
    }

    /// Takes a request.
    #[inline]
    pub fn receive(
        &mut self,
        (header, payload): (&Header, &[u8]),
        channel: &Channel,
        receives: &mut ReceiveQueue,
        wire: &mut impl Wire,
        notices: &mut Notices,
    ) -> Result<(), Halt> {
        let count = header.sequence.count_near(self.expected);
        if count < self.expected {
            self.repeat(count, header);
            return Err(DropReason::Duplicate.into());
        }
        if count > self.expected {
            if !std::mem::replace(&mut self.complained, true) {
                self.owed = Some(Syndrome::OUT_OF_SEQUENCE);
            }
            return Err(DropReason::OutOfOrder.into());
        }
        match self.carry_out(header, payload, channel, receives, notices) {
            Ok(()) => {}
            Err(Refusal::NoReceive) => {
                self.complained = true;
                self.owed = Some(Syndrome::not_ready(self.pause));
                self.pause = self.pauses.1.min(self.pause + 2);
                return Err(DropReason::NoReceive.into());
            }
            Err(Refusal::Fatal(syndrome, error)) => {
                return Err(Halt::Failed(
                    self.fail(count, syndrome, error, channel, wire),
                ));
            }
        }
        self.complained = false;
        if matches!(header.body, Body::Read(_) | Body::Atomic(..)) {
            // The response is the acknowledgement. It goes now, before a later request can change
            // the memory.
            self.owed = None;
            self.answer(channel, wire).map_err(Halt::Failed)?;
        } else if header.wants_acknowledgement || self.owed.is_some() {
            self.owed = Some(Syndrome::ACKNOWLEDGED);
        }
        Ok(())
    }

    /// Sends a burst of responses, and after the last of them the acknowledgement.
    #[inline]
    pub fn answer(&mut self, channel: &Channel, wire: &mut impl Wire) -> Result<(), Error> {
        if self.responding
            && let Err((count, fault)) = self.respond(channel, wire)
        {
            let error = denied("READ", fault);
            return Err(self.fail(count, Syndrome::ACCESS_DENIED, error, channel, wire));
        }
        self.flush_acknowledgement(channel, wire);
        Ok(())
    }

    /// Sends the acknowledgement, unless responses have to go before it.
    #[inline]
    pub fn flush_acknowledgement(&mut self, channel: &Channel, wire: &mut impl Wire) {
        if let Some(syndrome) = self.owed.take_if(|_| !self.responding) {
            let count = self.expected - u64::from(syndrome.is_success());
            self.acknowledge(count, syndrome, channel, wire);
        }
    }

    #[inline]
    fn carry_out(
        &mut self,
        &Header {
            body, solicited, ..
        }: &Header,
        payload: &[u8],
        channel: &Channel,
        receives: &mut ReceiveQueue,
        notices: &mut Notices,
    ) -> Result<(), Refusal> {
        let (first, ending) = match body {
            Body::Send { first, ending } => (first, ending),
            Body::Write { target, ending } => (target.is_some(), ending),
            _ => (true, Some(Ending::Plain)),
        };
        let writes = matches!(body, Body::Write { .. });
        let in_order = match self.incoming {
            None => first,
            Some((Incoming::Send(_), _)) => !first && !writes,
            Some((Incoming::Write(_), _)) => !first && writes,
        };
        if !in_order {
            return Err(invalid("a packet does not continue the message before it"));
        }
        let mtu = channel.mtu.bytes();
        if payload.len() > mtu || payload.len() < mtu && ending.is_none() {
            return Err(invalid("a packet's size does not match the path MTU"));
        }
        if writes && matches!(ending, Some(Ending::Immediate(_))) && receives.is_empty() {
            return Err(Refusal::NoReceive);
        }
        match body {
            Body::Send { first: true, .. } => {
                let receive = receives.take().ok_or(Refusal::NoReceive)?;
                self.incoming = Some((Incoming::Send(receive), 0));
            }
            Body::Write {
                target: Some(target),
                ..
            } => {
                let area = self.open(target, Rights::REMOTE_WRITE, "WRITE")?;
                self.incoming = Some((Incoming::Write(area), 0));
            }
            Body::Send { .. } | Body::Write { .. } => {}
            Body::Read(source) => {
                self.make_room()?;
                let area = self.open(source, Rights::REMOTE_READ, "READ")?;
                self.remember(Content::Read(area), channel.mtu.packets(source.len()));
                return Ok(());
            }
            Body::Atomic(target, atomic) => {
                self.make_room()?;
                let mut area = self.open(target, Rights::REMOTE_ATOMIC, "atomic")?;
                let content = match area.atomic(atomic) {
                    Ok(found) => Content::Atomic(found),
                    Err(Fault::Dropped) => Content::Refused,
                    Err(fault) => return Err(access("atomic", fault)),
                };
                self.remember(content, 1);
                return Ok(());
            }
            _ => return Err(invalid("a packet is no request")),
        }
        self.store(payload, ending.is_some())?;
        if let Some(ending) = ending {
            self.finish(ending, solicited, receives, notices)?;
        }
        self.expected += 1;
        Ok(())
    }

    #[inline]
    fn store(&mut self, payload: &[u8], last: bool) -> Result<(), Refusal> {
        let Some((incoming, offset)) = &mut self.incoming else {
            return Ok(());
        };
        let end = *offset + payload.len();
        match incoming {
            Incoming::Send(Receive { area, .. }) => {
                area.copy_in(*offset, payload).map_err(|_| {
                    let size = format_args!("{}{end}", if last { "" } else { "more than " });
                    let error =
                        Error::too_large(Step::Transfer, "the peer's message", size, area.len());
                    let error = error.with_fix("post larger receives");
                    match area.is_forbidden() {
                        true => Refusal::Fatal(Syndrome::OPERATION_FAILED, error),
                        false => Refusal::Fatal(Syndrome::INVALID_REQUEST, error),
                    }
                })?;
            }
            Incoming::Write(area) => {
                if end > area.len() || last && end < area.len() {
                    return Err(invalid("a WRITE's packets do not add up to its length"));
                }
                area.copy_in(*offset, payload)
                    .map_err(|fault| access("WRITE", fault))?;
            }
        }
        *offset = end;
        Ok(())
    }

    #[inline]
    fn finish(
        &mut self,
        ending: Ending,
        is_solicited: bool,
        receives: &mut ReceiveQueue,
        notices: &mut Notices,
    ) -> Result<(), Refusal> {
        let mut detail = match ending {
            Ending::Plain => Detail::None,
            Ending::Immediate(immediate) => Detail::Immediate(immediate),
            Ending::Invalidate(key) => {
                (self.keys.invalidate(key)).map_err(|fault| access("invalidation", fault))?;
                Detail::Invalidated(key)
            }
        };
        self.messages = self.messages.wrapping_add(1);
        let (receive, length) = match (self.incoming.take(), detail) {
            (Some((Incoming::Send(receive), length)), _) => (Some(receive), length),
            (Some((Incoming::Write(_), length)), Detail::Immediate(immediate)) => {
                detail = Detail::WriteImmediate(immediate);
                (receives.take(), length)
            }
            _ => (None, 0),
        };
        if let Some(Receive { id, .. }) = receive {
            self.pause = self.pauses.0;
            notices
                .push(Notice::received(id, self.shared_by, length, detail).solicited(is_solicited));
        }
        Ok(())
    }

    fn open(&self, memory: RemoteMemory, right: Rights, what: &str) -> Result<Area, Refusal> {
        if memory.len() > LARGEST_TRANSFER {
            return Err(invalid("a READ or a WRITE is longer than 1 GiB"));
        }
        if !self.rights.contains(right) {
            let message =
                format!("the peer's {what} was refused: the queue pair's access flags lack it");
            let error = Error::new(ErrorKind::AccessDenied, Step::Transfer, message);
            return Err(Refusal::Fatal(Syndrome::ACCESS_DENIED, error));
        }
        self.keys
            .check(memory.key(), memory.address(), memory.len(), right)
            .map_err(|fault| access(what, fault))
    }

    /// Forgets the oldest response if need be. A peer that keeps to its depth has all of that one.
    fn make_room(&mut self) -> Result<(), Refusal> {
        if self.responses.len() >= self.read_depth {
            self.responses
                .pop_front_if(|oldest| oldest.unsent == oldest.end)
                .ok_or_else(|| invalid("more READs and atomics are in flight than was agreed"))?;
        }
        Ok(())
    }

    fn remember(&mut self, content: Content, packets: u64) {
        let first = self.expected;
        self.expected += packets;
        self.messages = self.messages.wrapping_add(1);
        self.responding = true;
        self.responses.push_back(Response {
            content,
            messages: self.messages,
            first,
            end: self.expected,
            start: first,
            next: first,
            unsent: first,
        });
    }

    /// Arranges to answer again a request that has been carried out.
    #[cold]
    fn repeat(&mut self, count: u64, header: &Header) {
        if !matches!(header.body, Body::Read(_) | Body::Atomic(..)) {
            // Even unasked. rxe asks once in 65 packets, and if the socket holds fewer it can lose
            // the same ones on every try.
            self.owed.get_or_insert(Syndrome::ACKNOWLEDGED);
            return;
        }
        let mut responses = self.responses.iter_mut();
        if let Some(response) = responses.find(|old| (old.first..old.next).contains(&count)) {
            response.start = count;
            response.next = count;
            self.responding = true;
        }
    }

    fn respond(&mut self, channel: &Channel, wire: &mut impl Wire) -> Result<(), (u64, Fault)> {
        let mut budget = BURST;
        for response in &mut self.responses {
            while response.next < response.end {
                if budget == 0 {
                    return Ok(());
                }
                budget -= 1;
                match response.send_next(channel, wire) {
                    Ok(()) => {}
                    Err(Fault::Dropped) => response.refuse(channel, wire),
                    // The grant may rightly have been revoked since: a replay must end nothing.
                    Err(_) if response.unsent == response.end => response.next = response.end,
                    Err(fault) => return Err((response.next, fault)),
                }
            }
        }
        self.responding = false;
        Ok(())
    }

    #[cold]
    fn fail(
        &mut self,
        count: u64,
        syndrome: Syndrome,
        error: Error,
        channel: &Channel,
        wire: &mut impl Wire,
    ) -> Error {
        self.responding = false;
        self.owed = None;
        self.acknowledge(count, syndrome, channel, wire);
        error
            .into_refusal()
            .with_raw_status(RawStatus::Syndrome(syndrome.0))
    }

    #[inline]
    fn acknowledge(&self, count: u64, syndrome: Syndrome, channel: &Channel, wire: &mut impl Wire) {
        let messages = self.messages;
        let body = Body::Acknowledge { syndrome, messages };
        channel.respond(wire, count, body, 0);
    }
}

impl Response {
    /// Answers with a refusal instead of the rest. The solicited bit, which means nothing there, says
    /// that the connection can go on. Any other implementation ends it, as for any such refusal.
    #[cold]
    fn refuse(&mut self, channel: &Channel, wire: &mut impl Wire) {
        let body = Body::Acknowledge {
            syndrome: Syndrome::ACCESS_DENIED,
            messages: self.messages,
        };
        let mut header = channel.header(self.next, body);
        header.solicited = true;
        wire.packet(&channel.route, &header, 0);
        (self.next, self.unsent) = (self.end, self.end);
    }

    fn send_next(&mut self, channel: &Channel, wire: &mut impl Wire) -> Result<(), Fault> {
        let messages = self.messages;
        match &self.content {
            Content::Refused => return Err(Fault::Dropped),
            &Content::Atomic(found) => {
                let body = Body::AtomicResponse { found, messages };
                channel.respond(wire, self.next, body, 0);
            }
            Content::Read(area) => {
                let part = channel.part(self.next - self.first, area.len());
                let body = Body::ReadResponse {
                    first: self.next == self.start,
                    last: self.next + 1 == self.end,
                    messages,
                };
                let reading = area.read(part.clone())?;
                let payload = channel.respond(wire, self.next, body, part.len());
                // Granted memory is in one piece.
                if let Some(piece) = reading.pieces().next() {
                    payload.copy_from_slice(piece);
                }
            }
        }
        self.next += 1;
        self.unsent = self.unsent.max(self.next);
        Ok(())
    }
}

#[cold]
fn invalid(message: &'static str) -> Refusal {
    let error = Error::new(ErrorKind::PeerMisbehaved, Step::Transfer, message);
    Refusal::Fatal(Syndrome::INVALID_REQUEST, error)
}

#[cold]
fn access(what: &str, fault: Fault) -> Refusal {
    let syndrome = match fault {
        Fault::Misaligned => Syndrome::INVALID_REQUEST,
        _ => Syndrome::ACCESS_DENIED,
    };
    Refusal::Fatal(syndrome, denied(what, fault))
}

fn denied(what: &str, fault: Fault) -> Error {
    let why = match fault {
        Fault::UnknownKey | Fault::Dropped => "its key is unknown or revoked",
        Fault::OtherDomain => "its key belongs to another domain",
        Fault::Bounds | Fault::Wrap => "its range is outside the grant",
        Fault::Rights => "the memory is not open for that",
        Fault::Misaligned => "its target is not eight aligned bytes",
        Fault::Unreadable => Fault::UNREADABLE,
    };
    let message = format!("the peer's {what} was refused: {why}");
    Error::new(ErrorKind::AccessDenied, Step::Transfer, message)
}

#[cfg(test)]
mod tests {
    use anyrdma_core::{Capabilities, Device, LinkLayer, Transport};

    use super::*;
    use crate::user::wire::QueuePair;

    #[test]
    fn a_repeated_packet_is_acknowledged_though_it_does_not_ask() {
        let device = Device::new(
            Transport::UserRoce,
            "test",
            LinkLayer::Socket,
            Capabilities::default(),
        );
        let keys = Keys::of(&Keys::open_domain(device.into())).unwrap();
        let mut responder = Responder::new(Sequence::of(8), 1, keys, None);
        let header = Header {
            destination: QueuePair(2),
            sequence: Sequence::of(7),
            wants_acknowledgement: false,
            solicited: false,
            body: Body::Send {
                first: false,
                ending: None,
            },
        };
        responder.repeat(responder.expected - 1, &header);
        assert_eq!(responder.owed, Some(Syndrome::ACKNOWLEDGED));
    }
}
