//! The descriptors that threads sleep on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use anyrdma_core::{Error, Result, Step};
use anyrdma_engine::provider::Readiness;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::background::Relief;
use crate::simulation::{self, EventSet, Host, SocketId};

const BELL: u64 = u64::MAX;
const ALARM: u64 = u64::MAX - 1;

/// A descriptor that one thread makes readable for another.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent one.
    pub fn new() -> Result<Self, Errno> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self)
    }

    /// Makes it readable. That fails only for a counter so full that it is readable anyway.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Undoes that, if there is anything to undo.
    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// A descriptor that becomes readable at a set time.
#[derive(Debug)]
pub struct Alarm(Bell);

impl Alarm {
    /// One that is not set.
    pub fn new() -> Result<Self, Errno> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(Bell(time::timerfd_create(
            TimerfdClockId::Monotonic,
            flags,
        )?)))
    }

    /// Has it go off at `due`, instead of when this last said, or in a day if that is sooner.
    pub fn set(&self, due: Instant) -> Result<()> {
        // A time of zero would switch it off.
        let (least, most) = (Duration::from_nanos(1), Duration::from_secs(24 * 60 * 60));
        let delay = due
            .saturating_duration_since(Instant::now())
            .clamp(least, most);
        let (it_interval, it_value) = (Timespec::default(), delay.try_into().unwrap_or_default());
        let setting = Itimerspec {
            it_interval,
            it_value,
        };
        let set = time::timerfd_settime(self, TimerfdTimerFlags::empty(), &setting);
        (set.map(drop)).map_err(|errno| Error::from_io(Step::Wait, "cannot set a timer", errno))
    }
}

/// A level-triggered epoll set with a bell and an alarm in it, or a simulated host's likeness of one.
/// Clones are the same set.
#[derive(Clone, Debug)]
pub struct Reactor(Arc<(Set, Relief)>);

#[derive(Debug)]
enum Set {
    System(Descriptors),
    Simulated(Box<dyn EventSet>, Arc<dyn Host>),
}

#[derive(Debug)]
struct Descriptors {
    set: OwnedFd,
    bell: Bell,
    alarm: Alarm,
}

/// What a reactor can watch.
pub enum Source<'a> {
    /// A descriptor.
    System(BorrowedFd<'a>),
    /// A simulated host's socket.
    Simulated(SocketId),
}

/// Something that is a [`Source`].
pub trait Watchable {
    /// Which.
    fn source(&self) -> Source<'_>;
}

impl<T: AsFd> Watchable for T {
    fn source(&self) -> Source<'_> {
        Source::System(self.as_fd())
    }
}

/// What to be told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Interest {
    /// Errors and hang-ups alone.
    Failure = 0,
    /// Something to read.
    Read = EventFlags::IN.bits(),
    /// Something new to read, once.
    ReadEdge = EventFlags::IN.union(EventFlags::ET).bits(),
    /// Room to write.
    Write = EventFlags::OUT.bits(),
    /// Something to read, or room to write.
    ReadWrite = EventFlags::IN.union(EventFlags::OUT).bits(),
}

/// Always readable, so that an event loop which knows nothing of a simulation keeps polling.
static NO_DESCRIPTOR: OnceLock<Bell> = OnceLock::new();

impl Reactor {
    /// An empty set, of the host that the caller runs on.
    pub fn new() -> Result<Self> {
        let Some(host) = simulation::host() else {
            return Self::of_system();
        };
        if NO_DESCRIPTOR.get().is_none() {
            let bell = Bell::new().map_err(cannot_create)?;
            NO_DESCRIPTOR.get_or_init(|| bell).ring();
        }
        let set = Set::Simulated(host.event_set()?, host);
        Ok(Self(Arc::new((set, Relief::default()))))
    }

    pub(crate) fn of_system() -> Result<Self> {
        let open = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let (bell, alarm) = (Bell::new()?, Alarm::new()?);
            epoll::add(&set, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
            epoll::add(&set, &alarm, EventData::new_u64(ALARM), EventFlags::IN)?;
            Ok(Set::System(Descriptors { set, bell, alarm }))
        };
        let set = open().map_err(cannot_create)?;
        Ok(Self(Arc::new((set, Relief::default()))))
    }

    /// The simulated host that it belongs to.
    pub fn host(&self) -> Option<&Arc<dyn Host>> {
        match &self.0.0 {
            Set::System(_) => None,
            Set::Simulated(_, host) => Some(host),
        }
    }

    /// Adds a source under `key`, which is below `u64::MAX - 1`.
    pub fn watch(&self, source: &impl Watchable, key: u64, interest: Interest) -> Result<()> {
        self.change(source, Some((key, interest)), |set, it| {
            epoll::add(set, it, EventData::new_u64(key), interest.into())
        })
        .map_err(cannot_watch)
    }

    /// Changes the key or the interest of a source.
    pub fn rewatch(&self, source: &impl Watchable, key: u64, interest: Interest) -> Result<()> {
        self.change(source, Some((key, interest)), |set, it| {
            epoll::modify(set, it, EventData::new_u64(key), interest.into())
        })
        .map_err(cannot_watch)
    }

    /// Removes a source. Closing it does the same, unless it has been duplicated or inherited.
    pub fn unwatch(&self, source: &impl Watchable) {
        // The only failure is that it was not there.
        let _ = self.change(source, None, |set, it| epoll::delete(set, it));
    }

    fn change(
        &self,
        source: &impl Watchable,
        under: Option<(u64, Interest)>,
        call: impl FnOnce(&OwnedFd, BorrowedFd<'_>) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        match (&self.0.0, source.source()) {
            (Set::System(it), Source::System(source)) => call(&it.set, source),
            (Set::Simulated(set, _), Source::Simulated(socket)) => {
                set.watch(socket, under);
                Ok(())
            }
            _ => Err(Errno::BADF),
        }
    }

    /// Wakes the worker, from any thread. It then calls `Provider::advance`.
    pub fn ring(&self) {
        match &self.0.0 {
            Set::System(it) => it.bell.ring(),
            Set::Simulated(set, _) => set.ring(),
        }
    }

    /// If it is simulated, has `waker` woken at its next news.
    pub fn wake_on_news(&self, waker: &Waker) {
        if let Set::Simulated(set, _) = &self.0.0 {
            set.wake_on_news(waker);
        }
    }

    pub(crate) fn is_simulated_and_ready(&self) -> bool {
        matches!(&self.0.0, Set::Simulated(set, _) if set.is_ready())
    }

    pub(crate) fn set_alarm(&self, due: Instant) -> Result<()> {
        match &self.0.0 {
            Set::System(it) => return it.alarm.set(due),
            Set::Simulated(set, _) => set.set_alarm(due),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn relief(&self) -> &Relief {
        &self.0.1
    }

    /// Reports what is ready within `limit`, and returns whether the alarm had gone off. The bell is for
    /// the set's owner, so only the owner silences it.
    pub fn collect(
        &self,
        owner: bool,
        limit: Option<Duration>,
        mut report: impl FnMut(Readiness),
    ) -> Result<bool> {
        let Descriptors { set, bell, alarm } = match &self.0.0 {
            Set::System(descriptors) => descriptors,
            Set::Simulated(set, _) => {
                let (ready, alarmed) = set.collect(owner);
                ready.into_iter().for_each(report);
                return Ok(alarmed);
            }
        };
        let mut room = [MaybeUninit::uninit(); 256];
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let events = match epoll::wait(set, &mut room, limit.as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => return Ok(false),
            Err(errno) => return Err(Error::from_io(Step::Wait, "cannot poll descriptors", errno)),
        };
        let mut alarmed = false;
        for &mut epoll::Event { flags, data, .. } in events {
            let failed = EventFlags::ERR | EventFlags::HUP;
            match data.u64() {
                BELL if owner => bell.silence(),
                BELL => {}
                ALARM => {
                    alarm.0.silence();
                    alarmed = true;
                }
                key => report(Readiness {
                    key,
                    readable: flags.intersects(EventFlags::IN | failed),
                    writable: flags.intersects(EventFlags::OUT | failed),
                }),
            }
        }
        Ok(alarmed)
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0.0 {
            Set::System(it) => it.set.as_fd(),
            Set::Simulated(..) => NO_DESCRIPTOR.wait().as_fd(),
        }
    }
}

impl From<Interest> for EventFlags {
    fn from(interest: Interest) -> Self {
        Self::from_bits_retain(interest as u32)
    }
}

fn cannot_watch(errno: Errno) -> Error {
    Error::from_io(Step::Wait, "cannot watch a descriptor", errno)
}

fn cannot_create(errno: Errno) -> Error {
    Error::from_io(Step::Open, "cannot create the worker's descriptors", errno)
}
