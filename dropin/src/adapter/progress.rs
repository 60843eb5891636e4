//! Who polls the provider: the program while it polls a completion queue, and otherwise the background thread.

use std::time::{Duration, Instant};

use anyrdma_backend_roce::{DropReason, Dropped};
use anyrdma_engine::provider::Progress;
use anyrdma_runtime::Reactor;
use anyrdma_userspace::launch::DEVICE;

use super::Adapter;
use crate::failure::report;

/// How often a polling program looks at the descriptors that carry no data.
const LOOK_INTERVAL: Duration = Duration::from_micros(200);
/// How long the thread stays on watch after the program was found waiting on its memory, since it is likely
/// to do so again.
const VIGIL: Duration = Duration::from_millis(20);
/// How long an exit waits for peers to hear of it.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Pace {
    /// The completion queues that are armed.
    pub armed: usize,
    pub completions: u64,
    /// The program's polls that have found nothing since the last that did.
    empty_polls: u32,
    /// Whether the program has polled since the thread's last turn.
    has_polled: bool,
    next_look: Instant,
    vigil_ends: Option<Instant>,
    /// What the thread is doing, unless it has been woken.
    rest: Option<Rest>,
    /// As last seen.
    unreceived: u64,
}

/// What the thread does until its next turn.
#[derive(Clone, Copy)]
pub enum Rest {
    /// Waits for the program to stop polling.
    StandBy,
    /// Sleeps on the descriptors, at most until this.
    Watch(Option<Instant>),
}

impl Pace {
    pub fn new() -> Self {
        Self {
            armed: 0,
            completions: 0,
            empty_polls: 0,
            has_polled: false,
            next_look: Instant::now(),
            vigil_ends: None,
            rest: None,
            unreceived: unreceived(),
        }
    }

    #[inline]
    pub fn note_poll(&mut self, found: usize) {
        self.empty_polls = if found == 0 {
            self.empty_polls.wrapping_add(1).max(1)
        } else {
            0
        };
    }

    fn needs_watch(&self) -> bool {
        self.armed > 0 || self.vigil_ends.is_some() || !self.has_polled
    }
}

/// How many packets RoCE has turned away for want of a receive.
#[inline]
fn unreceived() -> u64 {
    Dropped::in_process().count(DropReason::NoReceive)
}

impl Adapter {
    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }

    /// Whether anything can happen without a call.
    pub fn needs_thread(&self) -> bool {
        !self.blocks.is_empty() || self.manager.is_used()
    }

    pub fn empty_polls(&self) -> u32 {
        self.pace.empty_polls
    }

    #[inline]
    pub(super) fn poll_for_program(&mut self) {
        self.pace.has_polled = true;
        let now = Instant::now();
        let looks = match self.provider.progress() {
            Progress::Readiness => !self.provider.is_busy_polling(now),
            _ => now >= self.pace.next_look,
        };
        if looks {
            self.look(false, now);
        }
        self.poll_provider();
    }

    #[inline]
    fn poll_provider(&mut self) {
        // The socket transports report each failure as the end of a link.
        let _ = self.provider.poll(&mut self.notices);
        self.digest();
        // The sender may retry for ever, and then no status tells of it.
        let unreceived = unreceived();
        if std::mem::replace(&mut self.pace.unreceived, unreceived) != unreceived {
            report(
                DEVICE,
                "a message found no receive posted: on RC its sender must retry, and on UD it is lost",
            );
        }
    }

    /// Returns whether any descriptor was ready.
    fn look(&mut self, is_thread: bool, now: Instant) -> bool {
        let mut is_busy = false;
        // The set is our own, and a failure to poll it is met again at the next look.
        let _ = self
            .reactor
            .collect(is_thread, Some(Duration::ZERO), |readiness| {
                is_busy = true;
                self.provider.ready(readiness, now, &mut self.notices);
            });
        self.provider.advance(now, &mut self.notices);
        self.run_manager_timers(now);
        self.pace.next_look = now + LOOK_INTERVAL;
        is_busy
    }

    /// The thread's turn. Returns `None` if it is to take another at once.
    pub fn serve(&mut self) -> Option<Rest> {
        let (now, completions) = (Instant::now(), self.pace.completions);
        let is_busy = self.look(true, now);
        self.poll_provider();
        // A program whose last poll found something has gone on to wait in another way.
        if is_busy
            && self.pace.completions == completions
            && self.pace.empty_polls == 0
            && self.pace.completions > 0
        {
            self.pace.vigil_ends = Some(now + VIGIL);
        }
        self.pace.vigil_ends.take_if(|end| *end <= now);
        self.pace.rest = match self.pace.needs_watch() {
            true => self.can_sleep().then(|| Rest::Watch(self.next_timer())),
            false => Some(Rest::StandBy),
        };
        self.pace.has_polled = false;
        self.pace.rest
    }

    fn can_sleep(&mut self) -> bool {
        self.provider.arm().unwrap_or(true)
    }

    fn next_timer(&self) -> Option<Instant> {
        let timers = [
            self.provider.next_timer(),
            self.manager.next_timer(),
            self.pace.vigil_ends,
        ];
        timers.into_iter().flatten().min()
    }

    /// Follows each of the program's calls, and returns the rest that the thread must now be woken from.
    #[inline]
    pub fn after_call(&mut self) -> Option<Rest> {
        self.digest();
        let wakes = match self.pace.rest? {
            Rest::StandBy => self.pace.armed > 0,
            Rest::Watch(until) => {
                let is_sooner = |due| until.is_none_or(|until| due < until);
                !self.pace.needs_watch()
                    || !self.can_sleep()
                    || self.next_timer().is_some_and(is_sooner)
            }
        };
        self.pace.rest.take_if(|_| wakes)
    }

    /// Tells the peers that the process is ending, as the kernel would. The program hears nothing of it.
    pub fn leave(&mut self) {
        let mut links = self.manager.take_links();
        // They are released last first, and a peer's data is acknowledged before it is disconnected.
        links.extend(self.pairs.values().map(|pair| pair.link.take()));
        links.into_iter().for_each(|link| self.abandon(link));
        self.digest();
        let deadline = Instant::now() + FAREWELL;
        while (!self.can_sleep() || self.provider.is_delivering()) && Instant::now() < deadline {
            std::thread::sleep(LOOK_INTERVAL);
            self.look(false, Instant::now());
            self.poll_provider();
        }
    }
}
