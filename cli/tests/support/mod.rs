//! Runs the real binary, and other programs, with deadlines.

// Each test program uses its own part of this.
#![allow(dead_code)]

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_anyrdma");
/// The lab's script that joins a network namespace to rxe.
pub const NAMESPACE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../conformance/lab/roce-namespace"
);
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);
pub const USERSPACE: [&str; 2] = ["user-iwarp", "user-roce"];

/// A command from words that spaces separate, with none of the caller's settings.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace().map(|word| match word {
        "anyrdma" => PROGRAM,
        other => other,
    });
    let mut command = Command::new(words.next().unwrap());
    for variable in [
        "ANYRDMA_TRANSPORT",
        "NO_COLOR",
        "CLICOLOR",
        "CLICOLOR_FORCE",
    ] {
        command.env_remove(variable);
    }
    command.args(words);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub fn anyrdma(arguments: &str) -> Command {
    command(&format!("anyrdma {arguments}"))
}

pub trait Launch {
    fn start(&mut self) -> Process;

    #[track_caller]
    fn run(&mut self) -> Outcome {
        self.start().finish()
    }
}

impl Launch for Command {
    fn start(&mut self) -> Process {
        let mut child = self
            .spawn()
            .unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let (sender, lines) = mpsc::channel();
        if let Some(stdout) = child.stdout.take() {
            thread::spawn(move || {
                let mut lines = BufReader::new(stdout).split(b'\n').map_while(Result::ok);
                lines.try_for_each(|line| sender.send(String::from_utf8(line).unwrap()))
            });
        }
        let mut stderr = child.stderr.take().unwrap();
        let errors = thread::spawn(move || {
            let mut text = String::new();
            stderr.read_to_string(&mut text).unwrap();
            text
        });
        Process {
            name: format!("{self:?}"),
            child,
            lines,
            seen: String::new(),
            errors: Some(errors),
        }
    }
}

/// Dropping it kills it.
pub struct Process {
    name: String,
    child: Child,
    lines: Receiver<String>,
    seen: String,
    errors: Option<JoinHandle<String>>,
}

impl Process {
    /// Waits for a line with `words` in it.
    #[track_caller]
    pub fn line(&mut self, words: &str) -> String {
        loop {
            let Ok(line) = self.lines.recv_timeout(PATIENCE) else {
                let _ = self.child.kill();
                let errors = self.errors.take().unwrap().join().unwrap();
                panic!("no {words:?} from {}:\n{}{errors}", self.name, self.seen);
            };
            self.seen += &format!("{line}\n");
            if line.contains(words) {
                return line;
            }
        }
    }

    /// Waits for a JSON event.
    #[track_caller]
    pub fn event(&mut self, name: &str) -> Value {
        serde_json::from_str(&self.line(&format!("\"event\":\"{name}\""))).unwrap()
    }

    /// Waits until it listens, and says where.
    #[track_caller]
    pub fn address(&mut self) -> String {
        let line = self.line("listening");
        match serde_json::from_str::<Value>(&line) {
            Ok(event) => event["address"].as_str().unwrap().into(),
            Err(_) => line.split(' ').nth(2).unwrap().into(),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Presses Ctrl-C, and waits for the end.
    #[track_caller]
    pub fn interrupt(self) -> Outcome {
        self.signal(Signal::INT);
        self.finish()
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let deadline = Instant::now() + PATIENCE;
        let status = loop {
            assert!(
                Instant::now() < deadline,
                "{} did not end:\n{:.4000}",
                self.name,
                self.seen
            );
            match self.lines.recv_timeout(Duration::from_secs(1)) {
                Ok(line) => self.seen += &format!("{line}\n"),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => match self.child.try_wait().unwrap() {
                    Some(status) => break status,
                    None => thread::sleep(Duration::from_millis(2)),
                },
            }
        };
        Outcome {
            name: self.name.clone(),
            code: status.code(),
            stdout: std::mem::take(&mut self.seen),
            stderr: self.errors.take().unwrap().join().unwrap(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Outcome {
    name: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            name,
            code,
            stdout,
            stderr,
        } = self;
        write!(
            formatter,
            "{name:.400} exited with {code:?}:\n{stdout:.30000}{stderr}"
        )
    }
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self}");
        self
    }

    /// Checks that each phrase is in the output or the errors, however its lines are broken.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        let words = self
            .stdout
            .split_whitespace()
            .chain(self.stderr.split_whitespace());
        let text = words.collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(text.contains(phrase), "no {phrase:?}: {self}");
        }
        self
    }

    #[track_caller]
    pub fn document(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// Checks the trials of `probe --peer` that were made, each as its transport, verdict, step and
    /// cause, and then the causes of the warnings.
    #[track_caller]
    pub fn finds(self, expected: &[&str]) -> Self {
        let diagnosis = &self.document()["diagnosis"];
        let list = |name: &str| diagnosis[name].as_array().unwrap().iter();
        let tried = list("trials").filter(|it| it["verdict"] != "untried");
        let trials = tried.map(|it| {
            let words = ["/transport", "/verdict", "/step", "/finding/cause"].iter();
            Vec::from_iter(words.filter_map(|field| it.pointer(field)?.as_str())).join(" ")
        });
        let warnings =
            list("warnings").map(|it| format!("warning {}", it["cause"].as_str().unwrap()));
        assert_eq!(Vec::from_iter(trials.chain(warnings)), expected, "{self}");
        self
    }

    /// Checks that the JSON lines are exactly so many, and that each has the fields given for it.
    /// A field given as null must be absent.
    #[track_caller]
    pub fn reports(self, expected: Value) -> Self {
        let (events, expected) = (self.events(), expected.as_array().unwrap());
        assert_eq!(events.len(), expected.len(), "{self}");
        for (event, fields) in events.iter().zip(expected) {
            for (name, value) in fields.as_object().unwrap() {
                assert_eq!(&event[name], value, "{name} of {}: {self}", event["event"]);
            }
        }
        self
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{self}"));
        self.stdout.lines().map(parse).collect()
    }

    #[track_caller]
    pub fn fits_a_terminal(self) -> Self {
        assert!(
            self.stdout.lines().all(|line| line.chars().count() <= 80),
            "{self}"
        );
        self
    }
}

/// A loopback address that no other test has, with port 0. RoCE has one UDP port per address.
pub fn loopback() -> String {
    use std::sync::atomic::{AtomicU32, Ordering};
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let own = (std::process::id() % 0x3ffe + 1) << 8 | NEXT.fetch_add(1, Ordering::Relaxed);
    format!("{}:0", std::net::Ipv4Addr::from_bits(127 << 24 | own))
}

/// Starts `serve` on loopback, and returns it with the arguments that lead a client to it.
#[track_caller]
pub fn serve(transport: &str, flags: &str) -> (Process, String) {
    let mut server = anyrdma(&format!(
        "serve {} --transport {transport} {flags}",
        loopback()
    ))
    .start();
    let target = format!("{} --transport {transport}", server.address());
    (server, target)
}

pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
