//! The exported functions, and those that programs reach through a context's tables.
//!
//! # Safety
//!
//! Each has the contract of its manual page. That is: a pointer is null or points to what its type says,
//! a count says how many there are, and nothing else changes them during the call. Handles need not be valid.

#[macro_use]
mod boundary;

mod absent;
mod address_info;
mod completions;
mod device;
mod manager;
mod memory;
mod names;
mod queue_pairs;
pub mod tables;
mod work;
