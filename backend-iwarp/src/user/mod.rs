//! iWARP in this process, on a TCP socket.
//!
//! # Saving system calls
//!
//! **Bursts.** Between two polls, the first four posts on a connection are written at once. Later ones
//! share one system call at the next poll. `post_batch` counts as one post. While the peer still has
//! credits, new ones go with the next write, or at the next poll. So does a client's empty first frame.
//!
//! **One busy connection.** While one connection has all the input, a poll reads its socket directly,
//! and asks about the others every 20 µs. Input on any other ends that, as does 1 ms of silence.
//!
//! **No connection.** A worker that has only listeners here, and has had no client for 100 ms, looks for
//! one once a millisecond while it is polled. So `auto` adds few system calls to a kernel device's polls.
//!
//! # Copies
//!
//! Payloads of 4 KiB and more are sent from where they lie, but for the rest of a frame that a full socket
//! cuts short. Frames of 16 KiB and more are received straight into place, after at most the first 32 KiB
//! of a run of them, or 128 KiB if their message began in smaller frames.
//!
//! Smaller frames, such as the default ones on Ethernet, are copied once at each end, about 120 KiB to a
//! system call. Sending them in place takes two I/O vectors for every 1.4 KB, which measured about a
//! tenth slower than the copy (1 MiB WRITEs and READs on a loopback with an MTU of 1,500). Receiving them
//! in place would take a system call for each frame, since only its header says where it goes.
//!
//! # Footprint
//!
//! An operation on up to four pieces of memory allocates nothing. After one end has had a full send queue,
//! an idle end holds about 9 KiB on average, besides its receives and the kernel's socket
//! (`cargo test -p anyrdma-backend-iwarp --test user_footprint -- --nocapture`).
//!
//! # Tests
//!
//! | Target | Checks |
//! |---|---|
//! | the library's own | The state machines, with the stream cut at every point and on seeded scripts |
//! | `user_loopback`, `user_raw_peer`, `user_footprint` | The backend against itself, and against peers that stall, trickle or break each rule |
//! | `tools_tshark` | tshark decodes every kind of message, with good CRCs |
//! | `lab_user_siw` | siw in both roles, in the lab, with 100 handshakes each way, or 500 in a soak |
//! | `sockets`, of `anyrdma` | Both userspace transports with cut links, network restarts, forks and systems without IPv6 |

mod busy_poll;
mod capabilities;
mod closing;
mod handshake;
mod link;
mod listener;
mod liveness;
mod migration;
mod port_mapper;
mod protocol;
mod provider;
mod settings;
mod socket;
mod watched;

use anyrdma_core::{Result, Transport};
use anyrdma_engine::provider::Provider;
use anyrdma_runtime::{Reactor, Runtime};

pub use protocol::Terminate;
#[cfg(feature = "fuzzing")]
pub use protocol::exercise;
pub use settings::{MpaRevision, Settings};

const TRANSPORT: Transport = Transport::UserIwarp;

/// Standard iWARP on ordinary TCP sockets. It needs no device, no privilege and no system package,
/// and its peer can be another process, siw or an iWARP adapter.
///
/// ```
/// use anyrdma_backend_iwarp::UserIwarp;
/// use anyrdma_core::{Backend, Options};
///
/// let mut backend = UserIwarp::new()?;
/// let (_listener, address) = backend.listen(&"127.0.0.1:0".parse()?, &Options::new())?;
/// assert_ne!(address.port(), 0);
/// # Ok::<(), anyrdma_core::Error>(())
/// ```
pub struct UserIwarp(Runtime);

impl UserIwarp {
    /// A worker with the default [`Settings`].
    pub fn new() -> Result<Self> {
        Self::with_settings(Settings::new())
    }

    /// A worker whose connections all use `settings`.
    pub fn with_settings(settings: Settings) -> Result<Self> {
        settings.check().map_err(|error| error.on(TRANSPORT))?;
        Runtime::new(|reactor| provider::SocketProvider::new(reactor, settings)).map(Self)
    }

    /// A worker on what `wrap` makes of its provider.
    #[doc(hidden)]
    pub fn wrapped(wrap: impl FnOnce(Box<dyn Provider>) -> Box<dyn Provider>) -> Result<Self> {
        Runtime::with_boxed(|reactor| wrap(Self::provider(reactor))).map(Self)
    }

    /// The transport with no engine above it.
    #[doc(hidden)]
    pub fn provider(reactor: &Reactor) -> Box<dyn Provider> {
        Box::new(provider::SocketProvider::new(reactor, Settings::new()))
    }
}

anyrdma_runtime::backend!(newtype UserIwarp);
