//! `user-roce`: RoCE v2 in this process, on an ordinary UDP socket.
//!
//! | Layer | Job |
//! |---|---|
//! | `wire` | packets, connection manager messages and the invariant CRC, as bytes |
//! | `exchange`, `reliable`, `datagram` | one connection's state machines |
//! | `node` | one worker's connections: sorting packets, windows, timers, time-wait |
//! | `directory` | which worker of the process a packet is for |
//! | `socket`, `provider` | the system calls and the clock, which nothing above has |

mod datagram;
mod device;
mod directory;
mod dropped;
mod exchange;
#[cfg(any(test, feature = "fuzzing"))]
pub mod exercise;
mod node;
mod provider;
mod reliable;
mod socket;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyrdma_core::Result;
use anyrdma_engine::provider::Provider;
use anyrdma_runtime::{Reactor, Runtime};

pub use dropped::{DropReason, Dropped};
use provider::SocketProvider;

/// RoCE v2 on a UDP socket: no device, no privileges, and disconnect data and ECE in their real
/// fields.
///
/// RoCE has one UDP port on each address. The workers of a process share it; two processes need two
/// addresses. On loopback a client takes a free `127.x` address for itself, and so does a listener
/// on the wildcard, which then reports that address.
pub struct UserRoce(Runtime);

impl UserRoce {
    /// A worker. It opens no socket until it listens or connects.
    pub fn new() -> Result<Self> {
        Runtime::new(SocketProvider::new).map(Self)
    }

    /// A worker on what `wrap` makes of its provider.
    #[doc(hidden)]
    pub fn wrapped(wrap: impl FnOnce(Box<dyn Provider>) -> Box<dyn Provider>) -> Result<Self> {
        Runtime::with_boxed(|reactor| wrap(Self::provider(reactor))).map(Self)
    }

    /// The transport with no engine above it.
    #[doc(hidden)]
    pub fn provider(reactor: &Reactor) -> Box<dyn Provider> {
        Box::new(SocketProvider::new(reactor))
    }

    /// The datagrams that this worker has thrown away. On a shared socket, one that is for nobody
    /// counts against whichever worker read it; [`Dropped::in_process`] has the sum.
    pub fn dropped(&mut self) -> Dropped {
        (self.0.with_provider(SocketProvider::dropped)).unwrap_or_default()
    }
}

anyrdma_runtime::backend!(newtype UserRoce);

/// No critical section here leaves its data half changed, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
