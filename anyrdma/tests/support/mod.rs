//! Running the examples, and tests that need something this machine may lack.

#![allow(dead_code, reason = "each test program uses its own part")]

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyrdma::{Connection, ConnectionInfo, Endpoint, Event, Offer, Options, Transport, Worker};
use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Signal, kill_process};

/// Only a failing test waits this long.
pub const WAIT: Duration = Duration::from_secs(120);
pub const SUBSYSTEM: &str = "nqn.2026-01.org.example:ram";

/// Where a transport listens in the lab, or on any machine, with port 0.
pub fn home(transport: Transport) -> &'static str {
    match transport {
        Transport::Roce => "10.71.0.1:0",
        Transport::Iwarp => "10.72.0.1:0",
        Transport::UserRoce => "0.0.0.0:0",
        _ => "127.0.0.1:0",
    }
}

/// The active and the passive end of a connection, each on an endpoint of its own.
pub fn pair(transport: Transport, options: &Options) -> (Connection, Connection) {
    let listener = Endpoint::new(transport)
        .unwrap()
        .listen(home(transport), options)
        .unwrap();
    std::thread::scope(|scope| {
        let passive = scope.spawn(|| {
            listener
                .request(WAIT)
                .unwrap()
                .accept(&Offer::new(), WAIT)
                .unwrap()
        });
        let active = Endpoint::new(transport).unwrap().connect(
            listener.address(),
            options,
            &Offer::new(),
            WAIT,
        );
        (active.unwrap(), passive.join().unwrap())
    })
}

/// Both ends of a connection on one worker.
pub fn loopback(worker: &mut Worker, transport: Transport) -> [Arc<ConnectionInfo>; 2] {
    let address = worker
        .listen(home(transport), &Options::new())
        .unwrap()
        .address;
    worker.resolve(&address, &Options::new(), WAIT).unwrap();
    let (mut events, mut ends) = (Vec::new(), Vec::new());
    while ends.len() < 2 {
        worker.wait(&mut events, WAIT).unwrap();
        assert!(!events.is_empty(), "the handshake stalled");
        for event in events.drain(..) {
            match event {
                Event::Prepared(info) => worker.connect(info.id, &Offer::new(), WAIT).unwrap(),
                Event::Request(info) => worker.accept(info.id, &Offer::new(), WAIT).unwrap(),
                Event::Connected(info) => ends.push(info),
                other => panic!("{other:?}"),
            }
        }
    }
    ends.try_into().unwrap()
}

pub fn example(name: &str, transport: Transport, arguments: &[&str]) -> Command {
    let test = std::env::current_exe().unwrap();
    let program = test
        .parent()
        .and_then(Path::parent)
        .unwrap()
        .join("examples")
        .join(name);
    assert!(
        program.exists(),
        "build the examples first: cargo build -p anyrdma --examples"
    );
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env("ANYRDMA_TRANSPORT", transport.name());
    command
}

/// The output of a program that must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The complaint of a program that must fail.
pub fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

pub fn shell(script: &str) -> String {
    output(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

/// Runs `test` on a thread that has a network namespace of its own. Needs root.
pub fn in_a_new_network<T: Send>(test: impl FnOnce() -> T + Send) -> T {
    let inside = || {
        // SAFETY: the thread goes on sharing its descriptors.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
        shell("ip link set lo up");
        test()
    };
    std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
}

/// An example that listens, and is killed when this is dropped.
pub struct Server {
    child: Child,
    output: BufReader<ChildStdout>,
    pub address: String,
}

impl Server {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut server = Self {
            child,
            output,
            address: String::new(),
        };
        server.address = server
            .line()
            .strip_prefix("listening on ")
            .expect("the server did not start")
            .to_owned();
        server
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it `SIGTERM`, and returns how it ended.
    pub fn terminate(mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.child.wait().unwrap()
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A test that is ignored, with the reason, if something it needs is `missing`.
pub fn trial(name: String, missing: Option<&str>, test: impl FnOnce() + Send + 'static) -> Trial {
    let run = move || {
        test();
        Ok(())
    };
    Trial::test(name, run)
        .with_kind(missing.unwrap_or_default())
        .with_ignored_flag(missing.is_some())
}

/// Why `transport` cannot be tested here. The kernel's can only in the lab, and the others are
/// left to this machine, which is faster.
pub fn missing(transport: Transport) -> Option<&'static str> {
    let in_lab = std::env::var_os("ANYRDMA_LAB").is_some();
    match (
        matches!(transport, Transport::Roce | Transport::Iwarp),
        in_lab,
    ) {
        (true, false) => Some("needs rxe and siw: run scripts/test"),
        (false, true) => Some("runs outside the lab"),
        _ => None,
    }
}

/// One trial of `test` for each transport that has a real implementation to run on.
pub fn on_each_transport(name: &str, test: fn(Transport)) -> [Trial; 4] {
    [
        Transport::Roce,
        Transport::Iwarp,
        Transport::UserRoce,
        Transport::UserIwarp,
    ]
    .map(|transport| {
        trial(
            format!("{transport}::{name}"),
            missing(transport),
            move || test(transport),
        )
    })
}

/// [`on_each_transport`] for each of several tests, named as their functions are.
#[macro_export]
macro_rules! each {
    ($($test:ident),* $(,)?) => {
        [$($crate::support::on_each_transport(stringify!($test), $test)),*]
    };
}

pub fn run(trials: impl IntoIterator<Item = Trial>) -> ! {
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials.into_iter().collect()).exit()
}
