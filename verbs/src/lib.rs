//! Internal to anyrdma, with no stable API: librdmacm and libibverbs made safe, and the provider that
//! all kernel devices share.
//!
//! From the bottom up: `sys` declares rdma-core, `objects` owns its objects, `discovery` and
//! `monitor` know the machine's devices, and [`KernelProvider`] drives them by a backend's [`Rules`].
//!
//! # Choices, and why
//!
//! **The library moves every queue pair.** rdma_cm hides the reply and ECE when it does that itself.
//!
//! **Two bindings behind one seam.** rdma-sys needs headers and an old libclang to build, so by default
//! the few calls are loaded at run time. With the `rdma-sys` feature they link through that crate, and
//! every layout and constant that both declare is checked while compiling.
//!
//! **A device is tried when it is first opened,** since drivers claim what they lack and hide what they
//! have. No query shows relaxed ordering, so that alone goes by the driver's name.
//!
//! # Limits
//!
//! - Send, receive and shared queues are each limited to the device's depth or half its largest
//!   completion queue, whichever is less: 16,383 on rxe and 32,768 on siw.
//! - A message or transfer is limited by the port, and is below 2 GiB.
//! - On InfiniBand and RoCE, a message that finds no receive is retried every 0.64 ms.
//! - There the device keeps as many READs in flight as the power of two at or below `outbound_reads`,
//!   because mlx4, mlx5 and hns would round it up.
//! - A datagram is at most the port's MTU. Its receive has one segment fewer than the device allows,
//!   and cannot be shared.
//! - On a device that applies ECE, explicit options of its vendor must be among its own. Others are
//!   refused as `Unsupported`.
//! - A connection on shared receives ends once the device says that it has taken its last one, or after
//!   a second where it never does.
//!
//! # Threads and signals
//!
//! All start at first need and are shared by the process, which can so use kernel devices in only one
//! network namespace at a time: that of the thread that first does.
//!
//! | Thread | At most | Work |
//! |---|---|---|
//! | `anyrdma-devices` | 1 | Watches devices and addresses, and takes asynchronous events |
//! | `anyrdma-list` | 1 | Lists devices |
//! | `anyrdma-route` | 1 | Resolves InfiniBand and RoCE routes, for which librdmacm waits for `ibacm` |
//! | `anyrdma-settle` | 1 | Listens and closes once a RoCE port's GIDs have caught up with an address |
//! | `anyrdma-connect` | 8 | iWARP's connect, which on siw waits for TCP |
//! | `anyrdma-cancel` | 1 | Stops the iWARP connects that were given up |
//! | `anyrdma-dispose` | 1 | Destroys the pending iWARP handshakes of a worker that was dropped |
//!
//! The last five end after a second without work. The first two end a second or two after the last worker,
//! domain and registration has gone, so that they keep no namespace alive. In the machine's initial
//! namespace they stay, for two reasons:
//!
//! - librdmacm keeps a device open until it is told of its removal, and `rdma link delete` waits for that.
//! - librdmacm 44 can lose track of devices, or deadlock, if different threads were the first to list them.
//!   So a program that also calls rdma-core itself should not be the first to see a device added later.
//!
//! More than eight iWARP connects wait their turn, within their deadlines. To stop one that is given up
//! and has gone unanswered for half a second, the library sends its thread `SIGURG`, first installing a
//! handler that does nothing. If the program has set that signal's action itself, nothing is sent or
//! changed. Then, and where the signal is blocked, a connect to a silent host keeps its thread until
//! TCP gives up.
//!
//! `fork` waits, for a second at most, for other threads' calls to rdma-core, whose locks the child would
//! otherwise find taken. Until it calls `exec` or ends, the child holds its parent's devices open.
//!
//! # Addresses and devices that come and go
//!
//! A wildcard listener binds each address of its own devices, and follows addresses and devices as they
//! come and go. So the three transports can share a port, and `::` covers IPv4 on all of them. It leaves
//! out a device that cannot be opened, with a warning in the log, and fails only if none can.
//!
//! A listener on a single address serves again when that is back, on any interface or device of its
//! transport. It keeps its port while the address is away, but not while the device is. If the port is
//! taken by then, it logs a warning and tries every 5 s. Listening on an address that the machine lacks is
//! an error.
//!
//! For a moment after a RoCE address comes or goes, the port's GIDs lag behind it: usually for a
//! millisecond. No call waits for them. A listener on the new address starts, and a connect goes on, when
//! they have caught up. If the address has no GID after a second, as when the table is full, both fail.
//! What was on a deleted address is closed when its GID has gone, since closing sooner can stop rxe.
//!
//! When the hardware address of a RoCE peer or of its router changes, the connections made to it end with
//! `ConnectionLost`.

mod discovery;
mod fork;
pub mod infiniband;
mod interrupt;
mod monitor;
#[cfg(feature = "nic-rig")]
pub mod nic_rig;
mod objects;
mod pool;
mod provider;
mod rules;
#[cfg(feature = "stand-in")]
pub mod stand_in;
mod sys;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use discovery::diagnosis::{LOCKED_MEMORY_FIX, locked_memory_limit};
pub use discovery::network::interface_mtu;
pub use discovery::sysfs::{Node, Port, PortLinkLayer};
pub use discovery::tcp::free_tcp_port;
pub use objects::context::Attributes;
pub use provider::KernelProvider;
pub use rules::{Protocol, Refusal, RefusalKind, ReportedDepths, Rules};

/// rdma-core's structures and constants, for the drop-in that stands in for it.
pub mod abi {
    pub use crate::objects::address::RawAddress;
    pub use crate::sys::constants::*;
    pub use crate::sys::structs::*;
}

/// Every change under these locks is complete or not begun, so a panic elsewhere spoils nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> sys::Outcome {
    match std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(body)
    {
        Ok(_) => Ok(()),
        Err(error) => Err(sys::Failure {
            call: "starting a thread",
            errno: error.raw_os_error().unwrap_or(libc::EAGAIN),
        }),
    }
}
