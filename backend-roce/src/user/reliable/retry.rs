//! When to send again, and when to give up.

use std::time::{Duration, Instant};

use anyrdma_core::{Error, ErrorKind, RawStatus, Result, Step};

use crate::user::wire::Timeout;
use crate::user::wire::packet::Syndrome;

/// A peer is a process, which may be off its processor for a time slice or two.
const SHORTEST: Duration = Duration::from_millis(16);
/// The longest interval on a connection that never gives up.
const LONGEST: Duration = Duration::from_secs(1);
/// The count of receive retries that means "for ever".
const UNLIMITED: u8 = 7;
/// How long a peer may be silent by default. A device answers for a process that is stopped, and
/// here nothing does.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The retransmission timer.
///
/// A device repeats a packet once per timeout, and the usual timeout is half a second. This tries as
/// often as the round trip allows.
#[derive(Debug)]
pub struct Retry {
    shortest: Duration,
    longest: Duration,
    /// When a device would give up, if the options ask for the same.
    limit: Option<Duration>,
    /// Whether that limit leaves out the time in which a peer on this machine was stopped.
    excuses: bool,
    receive_retries: u8,
    interval: Duration,
    /// Counted in intervals that ran out, so that time this process spent stopped is not held
    /// against the peer.
    waited: Duration,
    refusals: u8,
    state: State,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Stopped,
    Since(Instant),
    PausedUntil(Instant),
}

impl Retry {
    pub fn new(timeout: Timeout, retries: u8, is_default: bool, receive_retries: u8) -> Self {
        let longest = timeout.duration().unwrap_or(LONGEST);
        let shortest = match retries {
            0 => longest,
            _ => SHORTEST.min(longest),
        };
        let tries = u32::from(retries) + 1;
        let limit = timeout.duration().map_or(Duration::MAX, |it| it * tries);
        Self {
            shortest,
            longest,
            limit: (!is_default).then_some(limit),
            excuses: false,
            receive_retries,
            interval: shortest,
            waited: Duration::ZERO,
            refusals: 0,
            state: State::Stopped,
        }
    }

    /// For a program that counts on the peer's device to answer while its process does not run.
    pub fn excusing(self) -> Self {
        let excuses = true;
        Self { excuses, ..self }
    }

    /// Whether it is time to find out if the peer is only stopped.
    pub fn wants_excuse(&self) -> bool {
        self.excuses && Some(2 * (self.waited + self.interval)) >= self.limit
    }

    #[inline]
    pub fn due(&self) -> Option<Instant> {
        match self.state {
            State::Stopped => None,
            State::Since(start) => Some(start + self.interval),
            State::PausedUntil(end) => Some(end),
        }
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        matches!(self.state, State::PausedUntil(_))
    }

    /// For how long nothing has been acknowledged. `None` if the options say when to give up.
    pub fn unanswered_for(&self, now: Instant) -> Option<Duration> {
        let running = match self.state {
            State::Since(start) => now.saturating_duration_since(start).min(self.interval),
            _ => Duration::ZERO,
        };
        self.limit.is_none().then_some(self.waited + running)
    }

    /// The peer is known to be alive, though it is silent.
    pub fn excuse(&mut self) {
        self.waited = Duration::ZERO;
    }

    /// A packet has been sent.
    #[inline]
    pub fn start(&mut self, now: Instant) {
        if let State::Stopped = self.state {
            self.state = State::Since(now);
        }
    }

    /// Nothing is in flight.
    #[inline]
    pub fn stop(&mut self) {
        self.state = State::Stopped;
    }

    /// Something new was acknowledged.
    #[inline]
    pub fn progress(&mut self, now: Instant) {
        // After a timeout this is the time since the latest copy, which an earlier copy may beat.
        // The interval then falls by half at most, so a slow path is learnt all the same.
        if let State::Since(start) = self.state {
            let took = now.saturating_duration_since(start);
            self.interval = (4 * took)
                .max(self.interval / 2)
                .clamp(self.shortest, self.longest);
        }
        self.waited = Duration::ZERO;
        self.refusals = 0;
        self.state = State::Since(now);
    }

    /// The peer has no receive, and asks for a pause.
    pub fn pause(&mut self, syndrome: Syndrome, until: Instant) -> Result<()> {
        if self.receive_retries != UNLIMITED {
            if self.refusals == self.receive_retries {
                let message = format!(
                    "the peer had no receive posted, after {} retries",
                    self.refusals
                );
                return Err(
                    Error::new(ErrorKind::ReceiverNotReady, Step::Transfer, message)
                        .with_raw_status(RawStatus::Syndrome(syndrome.0)),
                );
            }
            self.refusals += 1;
        }
        self.waited = Duration::ZERO;
        self.state = State::PausedUntil(until);
        Ok(())
    }

    /// [`due`](Self::due) has passed. Returns whether that means a loss.
    pub fn expire(&mut self) -> Result<bool> {
        let State::Since(_) = std::mem::replace(&mut self.state, State::Stopped) else {
            return Ok(false);
        };
        self.waited = self.waited.saturating_add(self.interval);
        if self.waited >= self.limit.unwrap_or(PATIENCE) {
            let message = format!("the peer acknowledged nothing for {:.1?}", self.waited);
            return Err(Error::new(
                ErrorKind::ConnectionLost,
                Step::Transfer,
                message,
            ));
        }
        // Growing by a quarter leaves twenty tries, so that a lossy link is not taken for a dead one.
        self.interval = (self.interval * 5 / 4).min(self.longest);
        Ok(true)
    }
}
