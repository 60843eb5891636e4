//! The rules of DDP and RDMAP for a segment that arrives: whether it may, and where it goes.

use std::mem;

use anyrdma_core::{RemoteKey, Rights, Side};
use anyrdma_engine::provider::{Detail, LinkId, Notice, Notices};
use anyrdma_userspace::{Area, Fault, Keys, Receive, ReceiveQueue};
use zerocopy::FromBytes;

use super::Terminate;
use super::atomic::{AtomicRequest, AtomicResponse};
use super::header::{Header, ImmediateData, Opcode, ReadRequest};
use super::mpa::{Ready, Terms};
use super::outbound::{Body, Message, Outbound};

/// Where a connection takes receives from and reports to.
#[derive(Debug)]
pub(crate) struct Delivery<'a> {
    pub(crate) receives: &'a mut ReceiveQueue,
    /// The link, if the receives are shared.
    pub(crate) shared_by: Option<LinkId>,
    pub(crate) notices: &'a mut Notices,
}

/// What has arrived so far.
#[derive(Debug)]
pub(super) struct Placement {
    pub(super) keys: Keys,
    read_depth: usize,
    /// What the first frame must be.
    ready: Option<Ready>,
    next_send: u32,
    next_read: u32,
    next_atomic_response: u32,
    /// The receive of the Send in progress, with the Send's opcode.
    pub(super) receive: Option<(Receive, Opcode)>,
    received: usize,
    /// How much of the oldest READ has been answered.
    answered: usize,
    /// The target of the latest segment of the WRITE in progress, and its key.
    target: Area,
    target_key: RemoteKey,
    /// How much of that WRITE has come.
    writing: u32,
    /// The length of the last WRITE, until a receive is used. Immediate data reports it.
    written: u32,
    /// Whether the last segment left its message unfinished.
    pub(super) midway: bool,
}

impl Placement {
    pub(super) fn new(terms: &Terms, keys: Keys) -> Self {
        Self {
            keys,
            // siw rounds the depth it was granted up to a power of two.
            read_depth: match terms.reads.inbound {
                0 => 0,
                depth => depth.next_power_of_two(),
            },
            ready: terms.ready.filter(|_| terms.side == Side::Passive),
            next_send: 1,
            next_read: 1,
            next_atomic_response: 1,
            receive: None,
            received: 0,
            answered: 0,
            target: Area::default(),
            target_key: RemoteKey(0),
            writing: 0,
            written: 0,
            midway: false,
        }
    }

    /// Checks a segment with `length` bytes of data, and finds its [`memory`](Self::memory).
    #[inline]
    pub(super) fn begin(
        &mut self,
        header: &Header,
        length: usize,
        outbound: &Outbound,
        delivery: &mut Delivery<'_>,
    ) -> Result<(), Terminate> {
        if let Some(ready) = self.ready {
            let opcode = match ready {
                Ready::Write => Some(Opcode::Write),
                Ready::Send => Some(Opcode::Send),
                Ready::Read => None,
            };
            let is_ready = opcode == Some(header.opcode) && header.last && length == 0;
            return is_ready.then_some(()).ok_or(Terminate::NoMatchingReady);
        }
        match header.opcode {
            // Looking the key up for every segment would cost as much as placing a small one.
            Opcode::Write
                if header.key == self.target_key && self.target.advance(header.offset, length) =>
            {
                Ok(())
            }
            Opcode::Write => {
                self.target_key = header.key;
                self.target = self
                    .keys
                    .check(header.key, header.offset, length, Rights::REMOTE_WRITE)
                    .map_err(Terminate::for_write)?;
                Ok(())
            }
            Opcode::ReadResponse => self.begin_response(header, length, outbound),
            // They are small, so they come whole, and not this way.
            Opcode::ReadRequest
            | Opcode::Terminate
            | Opcode::Immediate
            | Opcode::ImmediateSolicited
            | Opcode::AtomicRequest
            | Opcode::AtomicResponse => Err(Terminate::Operation),
            _ => self.begin_send(header, length, delivery),
        }
    }

    /// A response is matched with the READ it answers, never looked up by its key. So a sink is
    /// open to the peer for that READ alone.
    fn begin_response(
        &self,
        header: &Header,
        length: usize,
        outbound: &Outbound,
    ) -> Result<(), Terminate> {
        let read = (outbound.reads.front())
            .filter(|oldest| oldest.header.opcode == Opcode::ReadRequest)
            .ok_or(Terminate::UnexpectedOpcode)?;
        let left = read.area.len() - self.answered;
        if length > left || header.last && length < left {
            return Err(Terminate::TaggedBounds);
        }
        if length > 0 {
            if header.key != read.header.key {
                return Err(Terminate::TaggedInvalidKey);
            }
            if header.offset != read.header.offset + self.answered as u64 {
                return Err(Terminate::TaggedBounds);
            }
            if self.answered == 0 {
                self.keys
                    .check_tagged_sink(read.header.key)
                    .map_err(Terminate::for_write)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn begin_send(
        &mut self,
        header: &Header,
        length: usize,
        delivery: &mut Delivery<'_>,
    ) -> Result<(), Terminate> {
        if header.sequence != self.next_send {
            return Err(Terminate::InvalidSequence);
        }
        if header.offset != self.received as u64 {
            return Err(Terminate::InvalidOffset);
        }
        let (receive, opcode) = match &mut self.receive {
            Some(begun) => begun,
            none => {
                let receive = delivery.receives.take().ok_or(Terminate::NoReceive)?;
                none.insert((receive, header.opcode))
            }
        };
        if *opcode != header.opcode {
            return Err(Terminate::UnexpectedOpcode);
        }
        if length > receive.area.len() - self.received {
            return Err(Terminate::MessageTooLong);
        }
        Ok(())
    }

    /// The memory for the segment that has begun, and the offset in it.
    #[inline]
    pub(super) fn memory<'a>(
        &'a mut self,
        header: &Header,
        outbound: &'a mut Outbound,
    ) -> (&'a mut Area, usize) {
        match (header.opcode, &mut self.receive, outbound.reads.front_mut()) {
            (Opcode::ReadResponse, _, Some(read)) => (&mut read.area, self.answered),
            (Opcode::Write, ..) | (_, None, _) => (&mut self.target, 0),
            (_, Some((receive, _)), _) => (&mut receive.area, self.received),
        }
    }

    /// Accounts for a segment whose `length` bytes are in place and whose CRC is good.
    #[inline]
    pub(super) fn finish(
        &mut self,
        header: &Header,
        length: usize,
        outbound: &mut Outbound,
        delivery: &mut Delivery<'_>,
    ) -> Result<(), Terminate> {
        outbound.heard = true;
        self.ready = None;
        self.midway = !header.last;
        match header.opcode {
            Opcode::Write if header.last => {
                self.target = Area::default();
                self.written = mem::take(&mut self.writing).saturating_add(length as u32);
            }
            Opcode::Write => self.writing = self.writing.saturating_add(length as u32),
            Opcode::ReadResponse if header.last => {
                self.answered = 0;
                outbound.finish_read(delivery.notices);
            }
            Opcode::ReadResponse => self.answered += length,
            _ if header.last => return self.finish_send(header, length, delivery),
            _ => self.received += length,
        }
        Ok(())
    }

    #[inline]
    fn finish_send(
        &mut self,
        header: &Header,
        length: usize,
        delivery: &mut Delivery<'_>,
    ) -> Result<(), Terminate> {
        let length = self.received + length;
        let detail = match header.opcode {
            Opcode::SendInvalidate | Opcode::SendSolicitedInvalidate => {
                let invalidated = self.keys.invalidate(header.key);
                invalidated.map_err(|fault| match fault {
                    Fault::OtherDomain => Terminate::OtherDomain,
                    _ => Terminate::CannotInvalidate,
                })?;
                Detail::Invalidated(header.key)
            }
            Opcode::SendImmediate | Opcode::SendSolicitedImmediate => {
                Detail::Immediate(header.key.0)
            }
            _ => Detail::None,
        };
        self.next_send = self.next_send.wrapping_add(1);
        (self.received, self.written) = (0, 0);
        // A ready-to-receive Send has a number, but takes no receive.
        if let Some((receive, _)) = self.receive.take() {
            let notice = Notice::received(receive.id, delivery.shared_by, length, detail);
            (delivery.notices).push(notice.solicited(header.opcode.is_solicited()));
        }
        Ok(())
    }

    /// Reports an Immediate Data message in the next receive, whose memory it leaves alone.
    pub(super) fn take_immediate(
        &mut self,
        header: &Header,
        payload: &[u8],
        outbound: &mut Outbound,
        delivery: &mut Delivery<'_>,
    ) -> Result<(), Terminate> {
        let data: ImmediateData = whole(header, self.next_send, payload)?;
        if self.ready.is_some() {
            return Err(Terminate::NoMatchingReady);
        }
        if self.receive.is_some() {
            return Err(Terminate::UnexpectedOpcode);
        }
        let receive = delivery.receives.take().ok_or(Terminate::NoReceive)?;
        let length = mem::take(&mut self.written) as usize;
        let detail = Detail::WriteImmediate(data.value());
        let notice = Notice::received(receive.id, delivery.shared_by, length, detail);
        (delivery.notices).push(notice.solicited(header.opcode.is_solicited()));
        outbound.heard = true;
        self.next_send = self.next_send.wrapping_add(1);
        Ok(())
    }

    /// Fails the oldest READ or atomic, of which some may have come.
    pub(super) fn refuse_read(&mut self, outbound: &mut Outbound, delivery: &mut Delivery<'_>) {
        (self.answered, self.midway) = (0, false);
        let refused = outbound.take_read().and_then(|read| read.id);
        delivery.notices.extend(refused.map(Notice::Refused));
    }

    /// Checks a Read Request, and queues its response.
    pub(super) fn serve_read(
        &mut self,
        header: &Header,
        payload: &[u8],
        outbound: &mut Outbound,
    ) -> Result<(), Terminate> {
        let request: ReadRequest = whole(header, self.next_read, payload)?;
        let length = request.length.get() as usize;
        match self.ready.take() {
            Some(Ready::Read) if length == 0 => {}
            Some(_) => return Err(Terminate::NoMatchingReady),
            None if outbound.responses >= self.read_depth => return Err(Terminate::StreamFailure),
            None => {}
        }
        let key = RemoteKey(request.source_key.get());
        let address = request.source_address.get();
        let source = self.keys.check(key, address, length, Rights::REMOTE_READ);
        outbound.respond(Message::new(
            Opcode::ReadResponse,
            RemoteKey(request.sink_key.get()),
            request.sink_address.get(),
            source.map_err(Terminate::for_read)?,
        ));
        outbound.heard = true;
        self.next_read = self.next_read.wrapping_add(1);
        Ok(())
    }

    /// Checks an Atomic Request, carries it out, and queues its response behind those of READs.
    pub(super) fn serve_atomic(
        &mut self,
        header: &Header,
        payload: &[u8],
        outbound: &mut Outbound,
    ) -> Result<(), Terminate> {
        let request: AtomicRequest = whole(header, self.next_read, payload)?;
        if self.ready.is_some() {
            return Err(Terminate::NoMatchingReady);
        }
        if !request.is_known() {
            return Err(Terminate::UnexpectedOpcode);
        }
        if outbound.responses >= self.read_depth {
            return Err(Terminate::StreamFailure);
        }
        let (key, address) = (RemoteKey(request.key.get()), request.address.get());
        let word = (self.keys).check(key, address, size_of::<u64>(), Rights::REMOTE_ATOMIC);
        match word.and_then(|mut word| request.apply(&mut word)) {
            Ok(found) => outbound.respond_to_atomic(AtomicResponse {
                identifier: request.identifier,
                found: found.into(),
            }),
            Err(Fault::Dropped) => {
                outbound.respond(Message::bare(Opcode::AtomicResponse, Body::Refusal));
            }
            Err(fault) => return Err(Terminate::for_read(fault)),
        }
        outbound.heard = true;
        self.next_read = self.next_read.wrapping_add(1);
        Ok(())
    }

    /// Takes an Atomic Response, which must answer the oldest request.
    pub(super) fn finish_atomic(
        &mut self,
        header: &Header,
        payload: &[u8],
        outbound: &mut Outbound,
        delivery: &mut Delivery<'_>,
    ) -> Result<(), Terminate> {
        let response: AtomicResponse = whole(header, self.next_atomic_response, payload)?;
        let request = (outbound.reads.front_mut())
            .filter(|oldest| oldest.header.opcode == Opcode::AtomicRequest)
            .ok_or(Terminate::UnexpectedOpcode)?;
        if response.identifier.get() != request.header.sequence {
            return Err(Terminate::Operation);
        }
        let stored = request.area.copy_in(0, &response.found.get().to_ne_bytes());
        stored.or(Err(Terminate::RdmapFailure))?;
        outbound.finish_read(delivery.notices);
        outbound.heard = true;
        self.next_atomic_response = self.next_atomic_response.wrapping_add(1);
        Ok(())
    }
}

/// The payload of a message that must be number `sequence` on its queue, and be one segment.
#[inline]
fn whole<T: FromBytes>(header: &Header, sequence: u32, payload: &[u8]) -> Result<T, Terminate> {
    if header.sequence != sequence {
        return Err(Terminate::InvalidSequence);
    }
    if header.offset != 0 {
        return Err(Terminate::InvalidOffset);
    }
    let message = T::read_from_bytes(payload).ok();
    message.filter(|_| header.last).ok_or(Terminate::Operation)
}
