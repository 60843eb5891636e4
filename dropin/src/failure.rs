//! How calls fail, and the line that says which rule was broken.

use std::collections::HashSet;
use std::fmt::Display;
use std::io;
use std::sync::{Mutex, PoisonError};

use anyrdma_core::process::PerProcess;
use anyrdma_core::{Error, ErrorKind, RawStatus};
pub use rustix::io::Errno;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub errno: Errno,
    /// Without one, the failure is an ordinary answer, such as that nothing is waiting.
    pub rule: Option<String>,
}

impl Failure {
    #[cold]
    pub fn new(errno: Errno, rule: impl Display) -> Self {
        let rule = Some(rule.to_string());
        Self { errno, rule }
    }
}

/// Returns from the function unless the condition holds: with `EINVAL`, or the `Errno` that comes first.
macro_rules! require {
    ($errno:ident unless $condition:expr, $($rule:tt)+) => {
        if !$condition {
            let errno = $crate::failure::Errno::$errno;
            return Err($crate::failure::Failure::new(errno, format_args!($($rule)+)));
        }
    };
    ($condition:expr, $($rule:tt)+) => { require!(INVAL unless $condition, $($rule)+) };
}

/// Fails unless `value` is at most `limit`, which has the name that verbs give it.
pub fn within<T: Display + Ord>(what: &str, value: T, name: &str, limit: T) -> Outcome {
    require!(value <= limit, "{what} is {value}, and {name} is {limit}");
    Ok(())
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self { errno, rule: None }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(Errno::from_io_error(&error).unwrap_or(Errno::IO), error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(errno_of(&error), error.message())
    }
}

pub fn errno_of(error: &Error) -> Errno {
    match (error.raw_status(), error.kind()) {
        (Some(RawStatus::Errno(errno @ 1..4096)), _) => Errno::from_raw_os_error(errno),
        (_, ErrorKind::AddressInUse) => Errno::ADDRINUSE,
        (_, ErrorKind::NoDevice | ErrorKind::AddressChanged) => Errno::ADDRNOTAVAIL,
        (_, ErrorKind::Unsupported) => Errno::OPNOTSUPP,
        (_, ErrorKind::Exhausted) => Errno::NOMEM,
        (_, ErrorKind::TimedOut) => Errno::TIMEDOUT,
        (_, ErrorKind::Unreachable) => Errno::HOSTUNREACH,
        (_, ErrorKind::ConnectionLost | ErrorKind::PeerDisconnected) => Errno::CONNRESET,
        (_, ErrorKind::PeerMisbehaved) => Errno::PROTO,
        _ => Errno::INVAL,
    }
}

/// Says on standard error what `subject` did wrong. A program that breaks a rule in a loop, or searches for a
/// limit, is told once.
#[cold]
pub fn report(subject: impl Display, rule: impl Display) {
    static SAID: PerProcess<Mutex<HashSet<String>>> = PerProcess::new(Mutex::default);
    let line = format!("anyrdma: {subject}: {rule}\n");
    let words = line
        .split(' ')
        .filter(|word| !word.starts_with(char::is_numeric));
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.insert(words.collect()) {
        // Rust's own handle has a lock, which a fork could leave taken.
        let _ = rustix::io::write(io::stderr(), line.as_bytes());
    }
}
