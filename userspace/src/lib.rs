//! Internal to anyrdma, with no stable API: what the userspace transports share.
//!
//! It stands in for the parts of a device that are the same on any wire: the table of memory
//! [`Keys`], access to memory through an [`Area`], [`ReceiveQueue`]s, and what the
//! [`host`] knows of its addresses.
//!
//! Posted memory comes in through two unsafe functions, [`Area::of`] and [`ReceiveQueue::post`]:
//!
//! ```compile_fail,E0133
//! fn keep(work: &anyrdma_engine::provider::Work<'_>) -> anyrdma_userspace::Area {
//!     anyrdma_userspace::Area::of(work)
//! }
//! ```
//!
//! ```compile_fail,E0133
//! fn keep(queue: &mut anyrdma_userspace::ReceiveQueue, work: anyrdma_engine::provider::Work) {
//!     queue.post(work.id, work.entries)
//! }
//! ```

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod area;
#[allow(unsafe_code)]
mod external;
#[allow(unsafe_code)]
pub mod fork;
pub mod host;
mod keys;
pub mod launch;
#[allow(unsafe_code)]
mod option;
mod receives;
mod region;
mod spares;
mod table;
pub mod tap;
#[allow(unsafe_code)]
pub mod tcp;
#[allow(unsafe_code)]
mod udmabuf;
pub mod udp;
mod watch;

pub use area::{Area, Reading, Writing};
pub use keys::{Fault, Keys, Naming, Observer};
pub use receives::{Receive, ReceiveQueue, SharedQueues};
pub use spares::SpareQueues;
pub use table::KeyTable;
pub use udmabuf::Udmabuf;
pub use watch::AddressWatch;
