//! The half that sends requests and waits for their answers, going back to the first loss.

use std::collections::VecDeque;
use std::time::Instant;

use anyrdma_core::provider::Atomic;
use anyrdma_core::{Error, ErrorKind, RawStatus, RemoteMemory, Result, Step};
use anyrdma_engine::provider::{Action, Flags, Notice, Notices, Work, WorkId};
use anyrdma_userspace::{Area, Fault, SpareQueues};

use super::{Channel, Halt, Retry};
use crate::user::DropReason;
use crate::user::wire::packet::{Body, Ending, Header, Syndrome};
use crate::user::wire::{Mtu, Sequence, Wire};

/// A long message asks to be acknowledged this often, so that the window keeps moving.
const ACKNOWLEDGE_EVERY: u64 = 16;

/// A send queue. Every count is of packets: `acknowledged <= next <= highest <= tail`.
#[derive(Debug)]
pub struct Requester {
    queue: VecDeque<Entry>,
    /// The entry that `next` lies in.
    cursor: usize,
    acknowledged: u64,
    next: u64,
    highest: u64,
    tail: u64,
    /// Where each READ or atomic request in flight ends.
    reads: VecDeque<u64>,
    read_depth: usize,
    /// Nothing paces a response, so a long READ is asked for in pieces of so many packets.
    read_piece: u64,
    /// It has gone back to `acknowledged`; further signs of the same loss are old news.
    recovering: bool,
    /// The peer is silent or not ready, so one packet at a time goes out.
    probing: bool,
    pub retry: Retry,
}

#[derive(Debug)]
pub struct Entry {
    id: WorkId,
    task: Task,
    area: Area,
    first: u64,
    end: u64,
    signalled: bool,
    fenced: bool,
    solicited: bool,
    /// The peer had dropped the grant, for some or all of it.
    refused: bool,
}

#[derive(Clone, Copy, Debug)]
enum Task {
    Send(Ending),
    Write(RemoteMemory, Ending),
    Read(RemoteMemory),
    Atomic(RemoteMemory, Atomic),
}

impl Task {
    fn has_response(self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }
}

impl Entry {
    /// Where the request that packet `count` answers ends. Pieces end in the same places each time,
    /// so a repeat lies within its original.
    fn request_end(&self, count: u64, piece: u64) -> u64 {
        let packets = (count - self.first + 1).next_multiple_of(piece);
        self.end.min(self.first + packets)
    }
}

/// What an answer or a timer has shown of the path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub delivered: usize,
    pub lost: bool,
}

impl Requester {
    pub fn new(first: Sequence, read_depth: usize, read_piece: usize, retry: Retry) -> Self {
        let first = first.first_count();
        Self {
            queue: VecDeque::new(),
            cursor: 0,
            acknowledged: first,
            next: first,
            highest: first,
            tail: first,
            reads: VecDeque::new(),
            read_depth,
            read_piece: read_piece as u64,
            recovering: false,
            probing: false,
            retry,
        }
    }

    /// Sets what [`new`](Self::new) did again, before any work is posted.
    pub fn begin(&mut self, first: Sequence, read_depth: usize, retry: Retry) {
        *self = Self::new(first, read_depth, self.read_piece as usize, retry);
    }

    #[inline]
    pub fn post(
        &mut self,
        work: &Work<'_>,
        area: Area,
        mtu: Mtu,
        spares: &mut SpareQueues<Entry>,
    ) -> Result<()> {
        let ending = |immediate: Option<u32>| immediate.map_or(Ending::Plain, Ending::Immediate);
        let task = match work.action {
            Action::Send {
                invalidate: Some(key),
                ..
            } => Task::Send(Ending::Invalidate(key)),
            Action::Send { immediate, .. } => Task::Send(ending(immediate)),
            Action::Write { target, immediate } => Task::Write(
                RemoteMemory::new(target.address(), area.len(), target.key()),
                ending(immediate),
            ),
            Action::Read(source) => Task::Read(RemoteMemory::new(
                source.address(),
                area.len(),
                source.key(),
            )),
            Action::Atomic(target, atomic) => Task::Atomic(
                RemoteMemory::new(target.address(), area.len(), target.key()),
                atomic,
            ),
        };
        let first = self.tail;
        self.tail += mtu.packets(area.len());
        spares.lend(&mut self.queue);
        self.queue.push_back(Entry {
            id: work.id,
            task,
            area,
            first,
            end: self.tail,
            signalled: work.flags.contains(Flags::SIGNALLED),
            fenced: work.flags.contains(Flags::FENCED),
            solicited: work.flags.contains(Flags::SOLICITED),
            refused: false,
        });
        Ok(())
    }

    /// Gives the queue's room back, if there is no work.
    #[inline]
    pub fn rest(&mut self, spares: &mut SpareQueues<Entry>) {
        spares.reclaim(&mut self.queue);
    }

    /// Its share of the path's window. A probe takes none, so that a connection that is stuck does
    /// not hold up the others.
    #[inline]
    pub fn in_flight(&self) -> usize {
        if self.probing {
            0
        } else {
            (self.next - self.acknowledged) as usize
        }
    }

    #[inline]
    pub fn due(&self) -> Option<Instant> {
        self.retry.due()
    }

    #[inline]
    pub fn is_probing(&self) -> bool {
        self.probing
    }

    /// The payload of the packet that is awaited, or of its response.
    pub fn awaited_payload(&self, channel: &Channel) -> usize {
        self.queue.front().map_or(0, |entry| {
            let index = self.acknowledged - entry.first;
            channel.part(index, entry.area.len()).len()
        })
    }

    /// Whether only the window could keep it from sending.
    #[inline]
    pub fn is_ready(&self) -> bool {
        let Some(entry) = self.queue.get(self.cursor) else {
            return false;
        };
        let held = self.retry.is_paused()
            || self.probing && self.next != self.acknowledged
            || entry.fenced && self.next == entry.first && !self.reads.is_empty()
            || entry.task.has_response() && self.reads.len() >= self.read_depth.max(1);
        !held
    }

    /// Sends about `budget` packets, where a READ counts as the packets of its response.
    #[inline]
    pub fn transmit(
        &mut self,
        budget: usize,
        channel: &Channel,
        now: Instant,
        wire: &mut impl Wire,
    ) -> Result<(), Fault> {
        let limit = self.next + budget as u64;
        while self.next < limit && self.is_ready() {
            let entry = &self.queue[self.cursor];
            let index = self.next - entry.first;
            let last = self.next + 1 == entry.end;
            let mut end = self.next + 1;
            let body = match entry.task {
                Task::Send(ending) => Body::Send {
                    first: index == 0,
                    ending: last.then_some(ending),
                },
                Task::Write(target, ending) => Body::Write {
                    target: (index == 0).then_some(target),
                    ending: last.then_some(ending),
                },
                Task::Read(source) => {
                    end = entry.request_end(self.next, self.read_piece);
                    let start = channel.part(index, entry.area.len()).start;
                    let stop = channel.part(end - 1 - entry.first, entry.area.len()).end;
                    let address = source.address().wrapping_add(start as u64);
                    Body::Read(RemoteMemory::new(address, stop - start, source.key()))
                }
                Task::Atomic(target, atomic) => Body::Atomic(target, atomic),
            };
            let mut header = channel.header(self.next, body);
            if entry.task.has_response() {
                header.wants_acknowledgement = true;
                wire.packet(&channel.route, &header, 0);
                self.reads.push_back(end);
            } else {
                let part = channel.part(index, entry.area.len());
                header.wants_acknowledgement =
                    last || end == limit || end.is_multiple_of(ACKNOWLEDGE_EVERY);
                header.solicited = last && entry.solicited;
                let reading = entry.area.read(part.clone())?;
                reading.copy_to(wire.packet(&channel.route, &header, part.len()));
            }
            self.cursor += usize::from(end == entry.end);
            self.next = end;
            self.highest = self.highest.max(end);
            self.retry.start(now);
        }
        Ok(())
    }

    /// Takes an acknowledgement or a response.
    #[inline]
    pub fn receive(
        &mut self,
        (header, payload): (&Header, &[u8]),
        channel: &Channel,
        now: Instant,
        progress: &mut Progress,
        notices: &mut Notices,
    ) -> Result<(), Halt> {
        let count = header.sequence.count_near(self.acknowledged);
        if count < self.acknowledged {
            return Err(DropReason::Duplicate.into());
        }
        if count >= self.highest {
            return Err(DropReason::Stray.into());
        }
        let syndrome = match header.body {
            // This stands in for a response: see `Response::refuse`.
            Body::Acknowledge {
                syndrome: Syndrome::ACCESS_DENIED,
                ..
            } if header.solicited => None,
            Body::Acknowledge { syndrome, .. } => Some(syndrome),
            _ => None,
        };
        let succeeded = syndrome.is_some_and(Syndrome::is_success);
        let before = self.acknowledged;
        // Any answer acknowledges what came before it, but cannot stand in for a response.
        let reached = self.acknowledge(count + u64::from(succeeded), notices);
        let placed = match syndrome {
            None if reached => self.place(header.body, payload, channel, notices),
            None => Err(DropReason::OutOfOrder),
            Some(_) => Ok(()),
        };
        if self.acknowledged != before {
            progress.delivered += (self.acknowledged - before) as usize;
            self.note_progress(now);
        }
        match syndrome.filter(|_| !succeeded) {
            None if reached => {}
            None | Some(Syndrome::OUT_OF_SEQUENCE) => progress.lost |= self.recover(),
            Some(syndrome) => match syndrome.pause() {
                None => return Err(Halt::Failed(refusal(syndrome))),
                Some(_) if !reached => progress.lost |= self.recover(),
                Some(_) if self.retry.is_paused() => return Err(DropReason::Duplicate.into()),
                Some(pause) => {
                    self.go_back();
                    self.probing = true;
                    self.retry
                        .pause(syndrome, now + pause)
                        .map_err(Halt::Failed)?;
                }
            },
        }
        Ok(placed?)
    }

    /// Call it once [`due`](Self::due) has passed.
    pub fn expire(&mut self, progress: &mut Progress) -> Result<()> {
        // One that is already probing has had its effect on the window.
        progress.lost |= self.retry.expire()? && !self.probing;
        self.go_back();
        self.recovering = false;
        self.probing = true;
        Ok(())
    }

    /// Moves `acknowledged` up to `end`, unless a missing response is in the way.
    #[inline]
    fn acknowledge(&mut self, end: u64, notices: &mut Notices) -> bool {
        while self.acknowledged < end {
            match self.queue.front() {
                Some(entry) if !entry.task.has_response() => {
                    self.acknowledged = end.min(entry.end);
                    self.retire(notices);
                }
                _ => return false,
            }
        }
        true
    }

    /// Stores the response packet that is next in the sequence.
    fn place(
        &mut self,
        body: Body,
        payload: &[u8],
        channel: &Channel,
        notices: &mut Notices,
    ) -> Result<(), DropReason> {
        let entry = self.queue.front_mut().ok_or(DropReason::Stray)?;
        let part = channel.part(self.acknowledged - entry.first, entry.area.len());
        let mut end = self.acknowledged + 1;
        let stored = match (entry.task, body) {
            (Task::Read(_) | Task::Atomic(..), Body::Acknowledge { .. }) => {
                entry.refused = true;
                end = entry.request_end(self.acknowledged, self.read_piece);
                Ok(())
            }
            (Task::Read(_), Body::ReadResponse { .. }) if payload.len() == part.len() => {
                entry.area.copy_in(part.start, payload)
            }
            (Task::Atomic(..), Body::AtomicResponse { found, .. }) => {
                entry.area.copy_in(0, &found.to_ne_bytes())
            }
            _ => return Err(DropReason::Malformed),
        };
        stored.map_err(|_| DropReason::Malformed)?;
        self.acknowledged = end;
        if self.reads.front() == Some(&self.acknowledged) {
            self.reads.pop_front();
        }
        self.retire(notices);
        Ok(())
    }

    /// Completes the oldest entry, if all of it is acknowledged.
    #[inline]
    fn retire(&mut self, notices: &mut Notices) {
        let done = self.acknowledged;
        if let Some(entry) = self.queue.pop_front_if(|entry| entry.end == done) {
            self.cursor = self.cursor.saturating_sub(1);
            if entry.refused {
                notices.push(Notice::Refused(entry.id));
            } else if entry.signalled {
                notices.push(Notice::completed(entry.id));
            }
        }
    }

    #[inline]
    fn note_progress(&mut self, now: Instant) {
        self.recovering = false;
        self.probing = false;
        self.retry.progress(now);
        // An answer can come late, for packets that were about to be sent again.
        if self.next <= self.acknowledged {
            self.go_back();
        }
    }

    /// Goes back after a sign of loss, and returns whether that loss is news.
    fn recover(&mut self) -> bool {
        let news = !self.recovering && !self.probing;
        if news {
            self.recovering = true;
            self.go_back();
        }
        news
    }

    #[inline]
    fn go_back(&mut self) {
        self.next = self.acknowledged;
        self.cursor = 0;
        self.reads.clear();
        self.retry.stop();
    }
}

#[cold]
fn refusal(syndrome: Syndrome) -> Error {
    let (kind, message) = match syndrome {
        Syndrome::ACCESS_DENIED => (
            ErrorKind::AccessDenied,
            "the peer refused the key, the range or the rights",
        ),
        Syndrome::INVALID_REQUEST => (
            ErrorKind::InvalidInput,
            "the peer found a request invalid: a message longer than its receive, a misaligned \
             atomic or too many READs",
        ),
        _ => (
            ErrorKind::ConnectionLost,
            "the peer could not carry out a request",
        ),
    };
    Error::new(kind, Step::Transfer, message).with_raw_status(RawStatus::Syndrome(syndrome.0))
}
