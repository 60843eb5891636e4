//! Running the control channel on a connection's queues.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyrdma_core::negotiation::ControlBlock;
use anyrdma_core::negotiation::control::{
    Channel, ControlWork, FAREWELL_OFFSET, FAREWELL_SIZE, HANG_UP_OFFSET, HELLO_SIZE, INBOX_SIZE,
    Outgoing, Parting, STATUS_SIZE,
};
use anyrdma_core::{Domain, Error, ErrorKind, Feature, RemoteMemory, Result, Side, Step};

use super::{Connection, State};
use crate::context::Context;
use crate::provider::{Action, Flags, Purpose, ReceiveQueueId, ScatterEntry};

// Each kind of work has bytes of its own in the outbox.
const HELLO: Range<usize> = 0..HELLO_SIZE;
const STATUS: Range<usize> = HELLO.end..HELLO.end + STATUS_SIZE;
const FAREWELL: Range<usize> = STATUS.end..STATUS.end + FAREWELL_SIZE;

const BEYOND_ANY_BLOCK: u64 = 1 << 20;

const FIRST_NUDGE: Duration = Duration::from_millis(10);

/// How long a refused caller's credit is watched for. It is then told to try again, so that one who
/// has lost interest leaves no timer running.
const LONGEST_REFUSAL: Duration = Duration::from_millis(250);

pub(super) struct Control {
    pub(super) channel: Channel,
    block: ControlBlock,
    /// Whether it is on the worker's watch list.
    watched: bool,
    /// When to nudge next, and the pause before that.
    nudge: Option<(Instant, Duration)>,
}

impl Control {
    /// The channel in it is a stand-by, until the handshake has settled the credits.
    pub(super) fn new(domain: &Domain, side: Side) -> Result<Box<Self>> {
        let block = ControlBlock::new(domain, INBOX_SIZE, FAREWELL.end)?;
        let channel = Channel::new(side, block.inbox.remote(), None);
        Ok(Box::new(Self {
            channel,
            block,
            watched: false,
            nudge: None,
        }))
    }

    /// Reads the peer's latest status.
    pub(super) fn observe(&mut self) {
        self.channel.observe(&self.read::<STATUS_SIZE>(0));
    }

    /// What the peer said, if it has begun an orderly disconnect.
    pub(super) fn peer_farewell(&self) -> Option<Parting> {
        Parting::read(&self.read::<FAREWELL_SIZE>(FAREWELL_OFFSET))
    }

    /// What a fence reads, and where to, once the peer's block is known.
    pub(super) fn fence(&self) -> Option<(RemoteMemory, ScatterEntry)> {
        Some((self.channel.fence_source()?, self.block.sink().into()))
    }

    pub(super) fn peer_has_hung_up(&self) -> bool {
        self.read(HANG_UP_OFFSET) != [0]
    }

    fn read<const SIZE: usize>(&self, offset: usize) -> [u8; SIZE] {
        let mut bytes = [0; SIZE];
        let read = self.block.inbox.read_at(offset, &mut bytes);
        debug_assert!(read.is_ok(), "every record lies inside the block");
        bytes
    }
}

impl Connection {
    /// On the passive side, posts the receive that the hello lands in, ahead of all others.
    pub(super) fn expect_hello(&mut self, context: &mut Context) -> Result<()> {
        let Some(control) = &self.control else {
            return Ok(());
        };
        let (queue, batch) = (ReceiveQueueId::Own(self.link), &mut context.receives);
        batch
            .entries
            .push(control.block.outbox().part(HELLO).into());
        batch.push_receive(Purpose::Hello.on(self.link), 1);
        // SAFETY: the block outlives the link, and these bytes are read only after the completion.
        let posted = unsafe { context.provider.post_receive(queue, batch) };
        batch.clear();
        posted
    }

    pub(super) fn open_channel(&mut self, context: &mut Context) -> Result<()> {
        let credits = self.info.capabilities.supports(Feature::Credits);
        if !credits {
            self.withdraw_promises(context);
        }
        let Some(trailer) = self.peer_trailer else {
            return Ok(());
        };
        let mut control = match self.control.take() {
            Some(control) => control,
            None => Control::new(self.info.domain()?, self.info.side)?,
        };
        let first_credits = credits.then_some((trailer.credits, self.first_credits));
        control.channel = Channel::new(self.info.side, control.block.inbox.remote(), first_credits);
        control.channel.posted(
            self.receives
                .unfinished()
                .saturating_sub(self.first_credits.into()),
        );
        if !self
            .info
            .device
            .plain_capabilities
            .supports(Feature::PassiveSendsFirst)
        {
            control.nudge = Some((context.after(FIRST_NUDGE), FIRST_NUDGE));
        }
        self.control = Some(control);
        Ok(())
    }

    pub(super) fn hello_arrived(&mut self, context: &mut Context, length: usize) {
        let Some(control) = &self.control else { return };
        let mut hello = [0; HELLO_SIZE];
        let read = control.block.read_outbox(HELLO.start, &mut hello);
        let hello = read.ok().and(hello.get(..length));
        self.take_hello(context, hello.unwrap_or_default());
    }

    pub(super) fn take_hello(&mut self, context: &mut Context, message: &[u8]) {
        self.muted = false;
        if self
            .control
            .as_mut()
            .is_some_and(|control| !control.channel.hello(message))
        {
            let message = "the peer negotiated, but its first message is not a hello";
            self.end(
                context,
                Error::new(ErrorKind::PeerMisbehaved, Step::Accept, message),
            );
        }
    }

    /// Adds what the channel has to say to the batch. Returns how much of that can wait for a poll.
    pub(super) fn stage_control_work(&mut self, context: &mut Context) -> Result<usize> {
        let Some(control) = self
            .control
            .as_mut()
            .filter(|control| control.channel.has_work())
        else {
            return Ok(0);
        };
        if control.channel.awaits_welcome() {
            control.observe();
        }
        let (mut patient, status_can_wait) = (0, control.channel.status_can_wait());
        while let Some(outgoing) = control.channel.next(self.sends.all_started()) {
            let write = |target| Action::Write {
                target,
                immediate: None,
            };
            let (work, action, place, bytes): (_, _, _, &[u8]) = match &outgoing {
                Outgoing::Hello(bytes) => (
                    ControlWork::Hello,
                    Action::Send {
                        immediate: None,
                        invalidate: None,
                        peer: None,
                    },
                    HELLO,
                    bytes,
                ),
                Outgoing::Status(bytes, target) => {
                    (ControlWork::Status, write(*target), STATUS, bytes)
                }
                Outgoing::Farewell(bytes, target) => (
                    ControlWork::Farewell,
                    write(*target),
                    FAREWELL.start..FAREWELL.start + bytes.len(),
                    bytes,
                ),
                Outgoing::Fence(source) => {
                    self.keepalive.probe_started(self.sends.next_to_start());
                    (ControlWork::Fence, Action::Read(*source), 0..0, &[])
                }
                Outgoing::Nudge(target) => (ControlWork::Nudge, write(*target), 0..0, &[]),
            };
            control.block.write_outbox(place.start, bytes)?;
            let segment = match work {
                ControlWork::Fence => control.block.sink(),
                _ => control.block.outbox().part(place),
            };
            let (batch, mut flags) = (&mut context.sends, Flags::SIGNALLED);
            flags.set(
                Flags::INLINE,
                (1..=self.info.granted.inline_data).contains(&bytes.len()),
            );
            let entry = (!segment.span.is_empty()).then(|| ScatterEntry::from(segment));
            batch.entries.extend(entry);
            batch.push(
                Purpose::Control(work).on(self.link),
                action,
                flags,
                entry.iter().len(),
            );
            patient += usize::from(work == ControlWork::Status && status_can_wait);
        }
        Ok(patient)
    }

    /// Adds a hang-up to the batch, if the peer's block is known: a WRITE of its mark, and one that
    /// lies beyond it. The hello is long done, so its byte serves for both.
    pub(super) fn stage_hang_up(&mut self, context: &mut Context) -> bool {
        let Some(control) = &mut self.control else {
            return false;
        };
        control.observe();
        let (Some(block), Ok(())) = (
            control.channel.peer_block(),
            control.block.write_outbox(HELLO.start, &[1]),
        ) else {
            return false;
        };
        for offset in [HANG_UP_OFFSET as u64, BEYOND_ANY_BLOCK] {
            let target = RemoteMemory::new(block.address().wrapping_add(offset), 1, block.key());
            let (batch, byte) = (&mut context.sends, HELLO.start..HELLO.start + 1);
            let (id, immediate) = (Purpose::Control(ControlWork::Nudge).on(self.link), None);
            batch.entries.push(control.block.outbox().part(byte).into());
            batch.push(id, Action::Write { target, immediate }, Flags::SIGNALLED, 1);
        }
        true
    }

    pub(super) fn control_work_finished(&mut self, work: ControlWork) {
        match &mut self.control {
            Some(control) => control.channel.finished(work),
            None => self.sends.extra_requests -= 1,
        }
        if work == ControlWork::Fence {
            self.keepalive.probe_answered();
        }
    }

    /// How many messages may start now. Looks at the block only if fewer than `wanted` are known.
    #[inline]
    pub(super) fn credits(&mut self, wanted: usize) -> usize {
        let Some(control) = &mut self.control else {
            return usize::MAX;
        };
        if control.channel.credits() < wanted {
            control.observe();
        }
        control.channel.credits()
    }

    /// Whether only a WRITE of the peer's can move this connection on.
    fn waits_for_block(&self) -> bool {
        let Some(control) = &self.control else {
            return false;
        };
        let starved = (self.refused || !self.sends.all_started()) && self.sends.lacks_credits;
        let awaits_welcome = control.channel.awaits_welcome() || self.sends.lacks_welcome;
        (State::Accepting..=State::Draining).contains(&self.state)
            && (starved || awaits_welcome || self.teardown.awaits_peer)
    }

    pub(super) fn watch_if_waiting(&mut self, context: &mut Context) {
        if self.waits_for_block()
            && let Some(control) = self.control.as_mut().filter(|control| !control.watched)
        {
            control.watched = true;
            context.watch.begin(self.id);
        }
    }

    /// Looks at the block for the watch list, and returns whether to stay on it.
    pub(crate) fn look(&mut self, context: &mut Context, now: Option<Instant>) -> bool {
        let Some(control) = &mut self.control else {
            return false;
        };
        let credits = control.channel.credits();
        control.observe();
        if control.channel.credits() > credits {
            context.watch.hurry();
        }
        if let Some((due, pause)) = control.nudge
            && control.channel.awaits_welcome()
            && now.is_some_and(|now| now >= due)
        {
            control.channel.nudge();
            control.nudge = Some((context.after(pause * 2), pause * 2));
        }
        self.confirm_join(context);
        self.proceed(context);
        if let Some(now) = now.filter(|_| self.refused && self.sends.all_started())
            && now - *self.refused_since.get_or_insert(now) >= LONGEST_REFUSAL
        {
            self.announce_writable(context);
        }
        let waits = self.waits_for_block();
        if let Some(control) = &mut self.control {
            control.watched = waits;
        }
        waits
    }
}
