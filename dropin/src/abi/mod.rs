//! The parts of rdma-core's ABI that only a stand-in for it needs, beside those that the kernel backends use.

mod constants;
mod structs;

pub use anyrdma_verbs::abi::*;
pub use constants::*;
pub use structs::*;
