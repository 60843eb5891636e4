//! Exit statuses.

use std::process::ExitCode;

use anyrdma::{Error, ErrorKind, Step};

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    Failed = 1,
    BadUsage = 2,
    /// Also a requirement that is not met.
    Unsupported = 3,
    Rejected = 4,
    /// These two are for `run`, and are what a shell gives.
    CannotStart = 126,
    NoSuchProgram = 127,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        match (error.kind(), error.step()) {
            (ErrorKind::Unsupported, _) => Self::Unsupported,
            (ErrorKind::Rejected, _) => Self::Rejected,
            // On a live connection these are about what a peer sent, not about what was typed.
            (_, Step::Transfer) => Self::Failed,
            (ErrorKind::InvalidInput | ErrorKind::TooLarge, _) => Self::BadUsage,
            _ => Self::Failed,
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}
