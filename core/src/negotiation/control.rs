//! The control channel's state machine: credits, the first message, keepalive and disconnect data.

use super::credits::Credits;
use super::records::{self, Status};
pub use super::records::{
    FAREWELL_OFFSET, FAREWELL_SIZE, HANG_UP_OFFSET, HELLO_SIZE, INBOX_SIZE, Parting, STATUS_SIZE,
};
use crate::{RemoteKey, RemoteMemory, Side};

/// What a WRITE or a READ of no bytes names. Its key is never checked, but some devices refuse a 0.
pub const NOWHERE: RemoteMemory = RemoteMemory::new(0, 0, RemoteKey(1));

/// The kinds of work the channel asks for. At most one of each is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlWork {
    /// The active side's first Send.
    Hello,
    /// A WRITE of the status record.
    Status,
    /// A WRITE of the farewell record.
    Farewell,
    /// A READ, which proves that what went before it has arrived.
    Fence,
    /// An empty WRITE.
    Nudge,
}

impl ControlWork {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; super::CONTROL_SENDS] = [
        Self::Hello,
        Self::Status,
        Self::Farewell,
        Self::Fence,
        Self::Nudge,
    ];

    const fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// Work to post, ahead of anything that waits for credits.
#[derive(Debug, PartialEq, Eq)]
pub enum Outgoing {
    /// Send this.
    Hello([u8; HELLO_SIZE]),
    /// Write this there.
    Status([u8; STATUS_SIZE], RemoteMemory),
    /// Write this there.
    Farewell(Vec<u8>, RemoteMemory),
    /// Read that.
    Fence(RemoteMemory),
    /// Write nothing there.
    Nudge(RemoteMemory),
}

/// How much of a disconnect is known to have reached the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reached {
    /// Nothing yet.
    Nothing,
    /// The farewell, and what was posted before it.
    Farewell,
    /// That, and the work that was still waiting then.
    Everything,
}

/// One end of a control channel.
#[derive(Debug)]
pub struct Channel {
    side: Side,
    ours: RemoteMemory,
    theirs: Option<RemoteMemory>,
    credits: Option<Credits>,
    /// The application's messages, with or without credits, modulo 2^32.
    sent: u32,
    received: u32,
    /// Sets of work.
    due: u8,
    under_way: u8,
    /// The data, until the farewell is posted.
    farewell: Option<Vec<u8>>,
    closing: bool,
    /// What the fence under way will prove.
    fencing: Reached,
    reached: Reached,
    done: bool,
    peer_done: bool,
}

impl Channel {
    /// A channel whose own block is `ours`. With credits, `first_credits` are those of the peer's
    /// trailer and those of this end's.
    pub fn new(side: Side, ours: RemoteMemory, first_credits: Option<(u8, u8)>) -> Self {
        Self {
            side,
            ours,
            theirs: None,
            credits: first_credits.map(|(theirs, ours)| Credits::new(theirs.into(), ours.into())),
            due: if side == Side::Active {
                ControlWork::Hello.bit()
            } else {
                0
            },
            sent: 0,
            received: 0,
            under_way: 0,
            farewell: None,
            closing: false,
            fencing: Reached::Nothing,
            reached: Reached::Nothing,
            done: false,
            peer_done: false,
        }
    }

    /// Whether the next message is the peer's hello.
    #[inline]
    pub fn awaits_hello(&self) -> bool {
        self.side == Side::Passive && self.theirs.is_none()
    }

    /// Whether the passive side's first status has yet to be seen.
    #[inline]
    pub fn awaits_welcome(&self) -> bool {
        self.side == Side::Active && self.theirs.is_none()
    }

    /// Whether the peer's block is known, without which there can be no fence.
    pub fn knows_peer(&self) -> bool {
        self.theirs.is_some()
    }

    /// That block.
    pub fn peer_block(&self) -> Option<RemoteMemory> {
        self.theirs
    }

    /// The part of it that a fence reads.
    pub fn fence_source(&self) -> Option<RemoteMemory> {
        self.theirs?.slice(..8).ok()
    }

    /// Takes the first message, and returns whether it was a hello.
    #[must_use]
    pub fn hello(&mut self, message: &[u8]) -> bool {
        self.theirs = records::read_hello(message);
        self.due |= ControlWork::Status.bit();
        self.theirs.is_some()
    }

    /// Takes the status record as it lies in this end's block.
    pub fn observe(&mut self, status: &[u8; STATUS_SIZE]) {
        let Some(status) = Status::read(status) else {
            return;
        };
        if self.awaits_welcome() {
            self.theirs = Some(status.block);
        }
        self.peer_done |= status.done;
        if let Some(credits) = &mut self.credits {
            credits.allow(status.credits);
        }
    }

    /// How many messages may be sent, as of the last status observed.
    #[inline]
    pub fn credits(&self) -> usize {
        self.credits.as_ref().map_or(usize::MAX, Credits::available)
    }

    /// Notes a message sent.
    #[inline]
    pub fn sent(&mut self) {
        self.sent = self.sent.wrapping_add(1);
        if let Some(credits) = &mut self.credits {
            credits.spend();
        }
    }

    /// Notes receives posted beyond the first credits.
    #[inline]
    pub fn posted(&mut self, receives: usize) {
        self.count(|credits| credits.post(receives));
    }

    /// Notes a message of the application's received.
    #[inline]
    pub fn received(&mut self) {
        self.received = self.received.wrapping_add(1);
        self.count(Credits::receive);
    }

    /// Asks the peer's device for a sign of life: a completed [`ControlWork::Fence`].
    pub fn probe(&mut self) {
        self.due |= ControlWork::Fence.bit() & !self.under_way;
    }

    /// Gives the transport something more to carry, as when it may have overlooked the hello.
    pub fn nudge(&mut self) {
        self.due |= ControlWork::Nudge.bit() & !self.under_way;
    }

    /// Begins an orderly disconnect, with so many messages still `waiting` to be sent.
    pub fn close(&mut self, data: &[u8], waiting: usize) {
        self.closing = true;
        let messages = self.sent.wrapping_add(waiting as u32);
        self.farewell = Some(
            Parting {
                messages,
                data: data.to_vec(),
            }
            .write(),
        );
    }

    /// How many of the messages that the peer posted before it parted have not arrived.
    pub fn missed(&self, parting: &Parting) -> u32 {
        parting.messages.wrapping_sub(self.received)
    }

    /// How much of the disconnect has reached the peer.
    pub fn reached(&self) -> Reached {
        self.reached
    }

    /// Whether the transport can be closed, given whether the peer's farewell is in the block.
    pub fn may_close(&mut self, peer_is_closing: bool) -> bool {
        if self.reached < Reached::Everything {
            return false;
        }
        let wait = peer_is_closing && !self.peer_done;
        if wait && !self.done {
            self.done = true;
            self.due |= ControlWork::Status.bit();
        }
        !wait
    }

    /// Whether a status now would only top up a peer that is sending and still has credits.
    pub fn status_can_wait(&self) -> bool {
        let has_credits = |credits: &Credits| credits.left_to_peer() > 0;
        !self.closing && self.received > 0 && self.credits.as_ref().is_some_and(has_credits)
    }

    /// Whether [`next`](Self::next) may have something. Cheap enough for the data path.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.due & !self.under_way != 0 || self.closing
    }

    /// The next thing to post, given whether all the application's work has been.
    pub fn next(&mut self, all_posted: bool) -> Option<Outgoing> {
        if self.start(ControlWork::Hello) {
            return Some(Outgoing::Hello(records::write_hello(self.ours)));
        }
        if self.start(ControlWork::Nudge) {
            return Some(Outgoing::Nudge(NOWHERE));
        }
        let theirs = self.theirs?;
        if self.start(ControlWork::Status) {
            let credits = self.credits.as_mut().map_or(0, Credits::announce);
            return Some(Outgoing::Status(
                Status {
                    credits,
                    done: self.done,
                    block: self.ours,
                }
                .write(),
                theirs,
            ));
        }
        if let Some(record) = self.farewell.take() {
            self.under_way |= ControlWork::Farewell.bit();
            return Some(Outgoing::Farewell(
                record,
                theirs.slice(FAREWELL_OFFSET..).ok()?,
            ));
        }
        let provable = match (self.closing, all_posted) {
            (false, _) => Reached::Nothing,
            (true, false) => Reached::Farewell,
            (true, true) => Reached::Everything,
        };
        if provable > self.reached {
            self.probe();
        }
        if self.start(ControlWork::Fence) {
            self.fencing = provable;
            return Some(Outgoing::Fence(self.fence_source()?));
        }
        None
    }

    /// Notes that work succeeded.
    pub fn finished(&mut self, work: ControlWork) {
        self.under_way &= !work.bit();
        if work == ControlWork::Fence {
            self.reached = self.reached.max(self.fencing);
        }
    }

    #[inline]
    fn count(&mut self, change: impl FnOnce(&mut Credits)) {
        if let Some(credits) = &mut self.credits {
            change(credits);
            if credits.worth_announcing() {
                self.due |= ControlWork::Status.bit();
            }
        }
    }

    fn start(&mut self, work: ControlWork) -> bool {
        let start = self.due & !self.under_way & work.bit() != 0;
        if start {
            self.due &= !work.bit();
            self.under_way |= work.bit();
        }
        start
    }
}
