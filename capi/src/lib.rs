//! libanyrdma: [`anyrdma`] for C and C++. `include/anyrdma.h` is its reference, and is made from
//! this source by `generate-header`.
//!
//! It checks only what C can get wrong and Rust cannot: pointers, handles, sizes and numbers. Every
//! other rule is the Rust library's. Where a safety comment cites "the header's rules", it means
//! those at the top of that file, which the C caller has agreed to.

#![allow(non_camel_case_types, reason = "the names are those of the header")]

// The header has the functions in this order.
mod error;

mod worker;

mod device;

mod handshake;

mod out_of_band;

mod domain;

mod memory;

mod grant;

mod post;

mod poll;

mod client;

mod arguments;
mod capabilities;
mod event;
mod info;
mod loans;
mod operation;
mod options;
mod table;

#[doc(hidden)]
pub use worker::{anyrdma_worker, export_worker};
