//! Workers that wait for what a case expects.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyrdma_backend_ib::Ib;
use anyrdma_backend_iwarp::Iwarp;
use anyrdma_backend_roce::Roce;
use anyrdma_core::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Far longer than anything takes, so that only a hang meets it.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A backend and its device in the lab.
#[derive(Clone, Copy)]
pub struct Subject {
    pub transport: Transport,
    pub open: fn() -> Box<dyn Backend>,
    pub device: &'static str,
    pub interface: &'static str,
    /// The second byte of its IPv4 network, and the last digits of its IPv6 one.
    pub network: u8,
}

pub const ROCE: Subject = Subject {
    transport: Transport::Roce,
    open: || Box::new(Roce::new().unwrap()),
    device: "rxe0",
    interface: "drxe",
    network: 71,
};
pub const IB: Subject = Subject {
    transport: Transport::Ib,
    open: || Box::new(Ib::on_roce_ports().unwrap()),
    ..ROCE
};
pub const IWARP: Subject = Subject {
    transport: Transport::Iwarp,
    open: || Box::new(Iwarp::new().unwrap()),
    device: "siw0",
    interface: "dsiw",
    network: 72,
};

impl Subject {
    pub fn worker(self) -> Worker {
        Worker {
            backend: (self.open)(),
            waiting: VecDeque::new(),
        }
    }

    /// A new interface for a device of the same kind, for cases that would spoil the lab's own.
    pub fn spare(self) -> (Self, Undo) {
        shell("ip link add dspare up type dummy; ip address add 10.74.0.1/24 dev dspare");
        let undo = "ip link delete dspare; while ls /sys/class/infiniband | grep -q spare; do sleep 0.1; done";
        (
            Self {
                device: "spare0",
                interface: "dspare",
                network: 74,
                ..self
            },
            Undo(undo.into()),
        )
    }

    /// As [`Self::spare`], with its device added and ready.
    pub fn usable_spare(self) -> (Self, Undo) {
        let (spare, undo) = self.spare();
        spare.add_device();
        spare.await_usable();
        (spare, undo)
    }

    pub fn await_usable(self) {
        let mut worker = self.worker();
        eventually("the device is usable", || {
            worker.route(&self.v4(1), &Options::new()).is_ok()
        });
    }

    pub fn add_device(self) {
        let kind = if self.transport == Transport::Iwarp {
            "siw"
        } else {
            "rxe"
        };
        shell(&format!(
            "rdma link add {} type {kind} netdev {}",
            self.device, self.interface
        ));
    }

    /// What the kernel holds once the process has opened the device, which it then keeps open.
    pub fn objects_at_rest(self) -> String {
        self.listening(self.v4(1), &Options::new());
        kernel_objects()
    }

    pub fn v4(self, host: u8) -> Address {
        address(&format!("10.{}.0.{host}:0", self.network))
    }

    pub fn v6(self, host: u8) -> Address {
        address(&format!("[fd{}::{host}]:0", self.network))
    }

    pub fn listening(self, at: Address, options: &Options) -> (Worker, Address) {
        let mut server = self.worker();
        let (_, address) = server.listen(&at, options).unwrap();
        (server, address)
    }

    /// A plain listener whose connections draw on `count` shared receives.
    pub fn sharing(self, count: usize) -> (Worker, Address, SharedReceivesId) {
        let mut server = self.worker();
        let device = server.route(&self.v4(1), &plain()).unwrap();
        let domain = server.open_domain(&device).unwrap();
        let queue = server.create_shared_receives(&domain, count, 64).unwrap();
        for _ in 0..count {
            let receive = Operation::receive(domain.allocate(64, Roles::RECEIVE).unwrap());
            server.post_shared(queue, Token(0), receive).unwrap();
        }
        let options = plain().shared_receives(queue);
        let (_, address) = server.listen(&self.v4(1), &options).unwrap();
        (server, address, queue)
    }

    /// A client and a server with a connection between them.
    pub fn pair(self, options: &Options) -> (Peer, Peer) {
        self.pair_with(options, options)
    }

    pub fn pair_with(self, active: &Options, passive: &Options) -> (Peer, Peer) {
        let (mut server, address) = self.listening(self.v4(1), passive);
        let mut client = self.worker();
        let (ours, theirs) = client.join(&mut server, address, active);
        (
            Peer {
                worker: client,
                info: ours,
            },
            Peer {
                worker: server,
                info: theirs,
            },
        )
    }
}

pub fn address(text: &str) -> Address {
    text.parse().unwrap()
}

pub fn plain() -> Options {
    Options::new().negotiation(Negotiation::Off)
}

pub type Info = Arc<ConnectionInfo>;

pub struct Worker {
    backend: Box<dyn Backend>,
    waiting: VecDeque<Event>,
}

macro_rules! awaited {
    ($($name:ident: $variant:ident -> $type:ty;)*) => {$(
        #[track_caller]
        pub fn $name(&mut self) -> $type {
            match self.next(|event| matches!(event, Event::$variant(..))) {
                Event::$variant(value) => value,
                _ => unreachable!(),
            }
        }
    )*};
}

impl Worker {
    /// The first event that is `wanted`, sleeping until there is one. Others are kept.
    #[track_caller]
    pub fn next(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        self.try_next(wanted).unwrap()
    }

    /// As [`Self::next`], for a backend that may fail to poll.
    #[track_caller]
    pub fn try_next(&mut self, wanted: impl Fn(&Event) -> bool) -> Result<Event> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(place) = self.waiting.iter().position(&wanted) {
                return Ok(self.waiting.remove(place).unwrap());
            }
            let mut events = Vec::new();
            self.backend.poll(&mut events)?;
            if events.is_empty() && self.backend.arm()? {
                let left = deadline.saturating_duration_since(Instant::now());
                is_readable(self.backend.descriptor(), left);
            }
            self.waiting.extend(events);
            assert!(
                Instant::now() < deadline,
                "the event never came; these did: {:?}",
                self.summary()
            );
        }
    }

    pub fn forget_events(&mut self) {
        self.waiting.clear();
    }

    fn summary(&self) -> Vec<String> {
        self.waiting
            .iter()
            .rev()
            .take(4)
            .map(|event| format!("{event:?}").chars().take(300).collect())
            .collect()
    }

    awaited! {
        request: Request -> Info;
        prepared: Prepared -> Info;
        reply: Reply -> Info;
        connected: Connected -> Info;
        ended: Ended -> End;
    }

    #[track_caller]
    pub fn listener_failure(&mut self) -> Error {
        match self.next(|event| matches!(event, Event::ListenerFailed(..))) {
            Event::ListenerFailed(_, cause) => cause,
            _ => unreachable!(),
        }
    }

    #[track_caller]
    pub fn completed(&mut self, kind: OperationKind) -> Completion {
        match self
            .next(|event| matches!(event, Event::Completed(completion) if completion.kind == kind))
        {
            Event::Completed(completion) => completion,
            _ => unreachable!(),
        }
    }

    /// Resolves and sends a request.
    #[track_caller]
    pub fn call(&mut self, address: Address, options: &Options, offer: &Offer) -> ConnectionId {
        let id = self.resolve(&address, options, PATIENCE).unwrap();
        self.prepared();
        self.connect(id, offer, PATIENCE).unwrap();
        id
    }

    /// Connects to `server`, which accepts. Returns this end, then the server's.
    #[track_caller]
    pub fn join(
        &mut self,
        server: &mut Worker,
        address: Address,
        options: &Options,
    ) -> (Info, Info) {
        self.call(address, options, &Offer::new());
        let request = server.request();
        server.accept(request.id, &Offer::new(), PATIENCE).unwrap();
        (self.connected(), server.connected())
    }

    /// Posts an operation and waits for its end.
    #[track_caller]
    pub fn run(&mut self, on: &Info, operation: Operation) -> Completion {
        let kind = operation.kind();
        self.post(on.id, Token(0), operation).unwrap();
        self.completed(kind)
    }

    #[track_caller]
    pub fn send(&mut self, on: &Info, bytes: &[u8]) {
        self.run(on, Operation::send(filled(on, bytes, Roles::SEND_SOURCE)))
            .result
            .unwrap();
    }

    /// The next message. Its receive is not posted again.
    #[track_caller]
    pub fn receive(&mut self) -> (Vec<u8>, Transfer) {
        let completion = self.completed(OperationKind::Receive);
        let transfer = completion.result.unwrap();
        (completion.memory.into_buffer().unwrap().to_vec(), transfer)
    }
}

impl Deref for Worker {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.backend
    }
}

impl DerefMut for Worker {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.backend
    }
}

/// A worker with one connection.
pub struct Peer {
    pub worker: Worker,
    pub info: Info,
}

impl Peer {
    pub fn domain(&self) -> &Domain {
        self.info.domain().unwrap()
    }

    pub fn supports(&self, feature: Feature) -> bool {
        self.info.capabilities.supports(feature)
    }

    #[track_caller]
    pub fn run(&mut self, operation: Operation) -> Completion {
        self.worker.run(&self.info, operation)
    }

    /// Sends `bytes` and checks that `peer` gets them.
    #[track_caller]
    pub fn tell(&mut self, peer: &mut Peer, bytes: &[u8]) {
        self.worker.send(&self.info, bytes);
        assert_eq!(peer.worker.receive().0, bytes);
    }

    pub fn grant(&self, bytes: &[u8], roles: Roles) -> Grant {
        self.domain().grant(bytes.to_vec().into(), roles).unwrap()
    }
}

pub fn is_readable(descriptor: BorrowedFd<'_>, within: Duration) -> bool {
    let mut descriptors = [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)];
    poll(&mut descriptors, Some(&Timespec::try_from(within).unwrap())).unwrap() > 0
}

pub fn filled(on: &Info, bytes: &[u8], roles: Roles) -> Buffer {
    let mut buffer = on.domain().unwrap().allocate(bytes.len(), roles).unwrap();
    buffer.copy_from(bytes).unwrap();
    buffer
}

pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

/// Runs a shell command that must succeed, and returns its output.
#[track_caller]
pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(
        output.status.success(),
        "{command}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a shell command when dropped.
pub struct Undo(pub String);

impl Drop for Undo {
    fn drop(&mut self) {
        shell(&self.0);
    }
}

/// Waits for what the kernel does a little after it is asked.
#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    within(PATIENCE, what, holds);
}

#[track_caller]
fn within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !holds() {
        assert!(Instant::now() < deadline, "never true: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until every dropped worker has ended its connections, after which their thread retires.
pub fn await_dropped_workers() {
    // A worker that never ends fails one case, and not all that follow.
    static IS_STUCK: AtomicBool = AtomicBool::new(false);
    if IS_STUCK.swap(true, Relaxed) {
        return;
    }
    let is_poller = |thread: io::Result<fs::DirEntry>| {
        fs::read(thread.unwrap().path().join("comm")).is_ok_and(|it| it == b"anyrdma-poller\n")
    };
    // One whose peer has vanished keeps trying for half a minute.
    within(2 * PATIENCE, "the dropped workers have ended", || {
        !fs::read_dir("/proc/self/task").unwrap().any(is_poller)
    });
    IS_STUCK.store(false, Relaxed);
}

/// How many objects of each kind the kernel holds on the lab's devices.
pub fn kernel_objects() -> String {
    shell("rdma resource show")
}

pub fn is_listening(address: Address) -> bool {
    shell("rdma resource show cm_id")
        .lines()
        .any(|line| line.contains("LISTEN") && line.contains(&format!("src-addr {address}")))
}
