//! What stands for the hosts' kernels and the wires between them: plain data, and a queue of what is
//! due. Nothing here waits, and all chance comes from one seed.

mod capture;
mod events;
mod sockets;
mod tcp;
mod udp;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use anyrdma_runtime::simulation::SocketId;
use rustc_hash::FxHashMap;

pub(crate) use self::events::SimulatedEvents;
pub(crate) use self::sockets::Handle;
use self::sockets::{Port, Socket};
pub(crate) use self::wire::Conditions;
use self::wire::Packet;

/// The address before the first host's.
const NETWORK: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);

/// tokio's clock, which a simulation pauses.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// A host, by the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MachineId(pub(crate) usize);

impl MachineId {
    pub(crate) fn address(self) -> IpAddr {
        Ipv4Addr::from_bits(NETWORK.to_bits() + 1 + self.0 as u32).into()
    }
}

/// One host's kernel, until that crashes.
#[derive(Default)]
struct Machine {
    is_up: bool,
    has_address: bool,
    sockets: BTreeSet<SocketId>,
    /// Which socket takes which packets.
    ports: BTreeMap<Port, SocketId>,
    last_port: u16,
    event_sets: BTreeSet<u64>,
}

enum Due {
    Wake(Waker),
    Arrival(Packet),
    Alarm(u64),
    TcpTimer(SocketId),
}

pub(crate) struct World {
    pub(crate) random: fastrand::Rng,
    pub(crate) started: Instant,
    pub(crate) conditions: Conditions,
    /// Those that the test has set, which a random fault goes back to.
    pub(crate) usual: Conditions,
    capture: Option<Vec<u8>>,
    machines: Vec<Machine>,
    sockets: FxHashMap<SocketId, Socket>,
    event_sets: FxHashMap<u64, events::Set>,
    /// The last arrival on each path, which later packets do not overtake unless they are reordered.
    arrivals: FxHashMap<(MachineId, MachineId), Instant>,
    /// By time, and then in the order added.
    queue: BTreeMap<(Instant, u64), Due>,
    serial: u64,
    /// The task that runs the queue, and when it will next do so by itself.
    driver: Option<(Waker, Option<Instant>)>,
}

/// The world, as everything in it holds it.
#[derive(Clone)]
pub(crate) struct SharedWorld(Arc<Mutex<World>>);

impl SharedWorld {
    pub(crate) fn new(seed: u64, captures: bool) -> Self {
        Self(Arc::new(Mutex::new(World {
            random: fastrand::Rng::with_seed(seed),
            started: now(),
            conditions: Conditions::default(),
            usual: Conditions::default(),
            capture: captures.then(anyrdma_userspace::tap::pcap_header),
            machines: Vec::new(),
            sockets: FxHashMap::default(),
            event_sets: FxHashMap::default(),
            arrivals: FxHashMap::default(),
            queue: BTreeMap::new(),
            serial: 0,
            driver: None,
        })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, World> {
        crate::lock(&self.0)
    }

    /// Does what is due, for ever.
    pub(crate) async fn drive(self) {
        let mut sleep = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        std::future::poll_fn(|context| {
            let mut world = self.lock();
            let next = world.run_until(now());
            world.driver = Some((context.waker().clone(), next));
            if let Some(next) = next {
                sleep.as_mut().reset(next.into());
                if sleep.as_mut().poll(context).is_ready() {
                    context.waker().wake_by_ref();
                }
            }
            std::task::Poll::Pending
        })
        .await
    }
}

impl fmt::Debug for SharedWorld {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("World")
    }
}

impl World {
    /// Returns when the next thing is due.
    fn run_until(&mut self, now: Instant) -> Option<Instant> {
        self.driver = None;
        loop {
            let first = self.queue.first_entry()?;
            if first.key().0 > now {
                return Some(first.key().0);
            }
            match first.remove() {
                Due::Wake(waker) => waker.wake(),
                Due::Arrival(packet) => self.arrive(packet),
                Due::Alarm(set) => self.sound_alarm(set, now),
                Due::TcpTimer(socket) => self.run_tcp_timer(socket, now),
            }
        }
    }

    fn schedule(&mut self, at: Instant, due: Due) {
        let serial = self.next_serial();
        self.queue.insert((at, serial), due);
        let is_sooner = |(_, next): &mut (_, Option<Instant>)| next.is_none_or(|next| at < next);
        if let Some((driver, _)) = self.driver.take_if(is_sooner) {
            driver.wake();
        }
    }

    pub(crate) fn wake_at(&mut self, at: Instant, waker: &Waker) {
        self.schedule(at, Due::Wake(waker.clone()));
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// A host that is down.
    pub(crate) fn add_machine(&mut self) -> MachineId {
        self.machines.push(Machine::default());
        MachineId(self.machines.len() - 1)
    }

    pub(crate) fn start(&mut self, machine: MachineId) {
        self.machines[machine.0] = Machine {
            is_up: true,
            has_address: true,
            last_port: self.random.u16(..),
            ..Machine::default()
        };
    }

    /// Its sockets vanish, and no peer is told.
    pub(crate) fn crash(&mut self, machine: MachineId) {
        for socket in std::mem::take(&mut self.machines[machine.0]).sockets {
            self.sockets.remove(&socket);
        }
    }

    pub(crate) fn has_address(&self, machine: MachineId) -> bool {
        self.machines[machine.0].has_address
    }

    pub(crate) fn set_address(&mut self, machine: MachineId, is_present: bool) {
        let own = &mut self.machines[machine.0];
        own.has_address = is_present && own.is_up;
        for socket in own.sockets.clone() {
            self.announce_address_change(socket);
        }
    }

    pub(crate) fn take_capture(&mut self) -> Option<Vec<u8>> {
        self.capture.take()
    }

    /// Wakers keep their tasks' memory, and tasks keep the world.
    pub(crate) fn forget_wakers(&mut self) {
        self.queue.clear();
        self.event_sets.clear();
        self.driver = None;
    }
}
