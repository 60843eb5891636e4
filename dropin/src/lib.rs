//! Internal to anyrdma, with no Rust API: the `libibverbs.so.1` and `librdmacm.so.1` that `anyrdma run`
//! puts in front of a program. One file serves under both names.
//!
//! - `c` has the exported functions. They read and write the program's pointers, and nothing else does.
//! - `adapter` has the objects of verbs and their rules, on top of a userspace transport's provider. No
//!   protocol is here.
//! - `process` has the one lock, and the thread that works while the program does not.
//!
//! A handle from the program is only ever looked up by its address, so a stale one is an error.

#![deny(unsafe_code)]

#[macro_use]
mod failure;

#[allow(unsafe_code, non_camel_case_types)]
mod abi;
mod adapter;
#[allow(unsafe_code)]
mod c;
mod channel;
mod neighbours;
mod process;
mod section;
mod settings;
#[allow(unsafe_code)]
mod table;
mod tap;
