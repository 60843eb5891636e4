//! The cases, a file for each area.
//!
//! To add one, put it in its area's table. A name never changes once released.
//!
//! - Give every wait that should succeed the deadline `tester.due()`. Order the testers with
//!   `tester.meet()`, never with a sleep.
//! - If it needs a feature, say `.needs(..)`. The refusal is then checked where an end lacks it.
//! - What the other tester may still be using must be passed to `tester.keep`. Connections from
//!   `tester.join` are kept already.

mod access;
mod address;
mod atomic;
mod batch;
mod counters;
mod datagram;
mod disconnect;
mod disconnect_data;
mod ece;
mod external;
mod flow;
mod grant;
mod hand_over;
mod handshake;
mod kit;
mod memory;
mod message;
mod negotiation;
mod options;
mod out_of_band;
mod private_data;
mod race;
mod raw_queues;
mod read;
mod reject;
mod sharing;
mod teardown;
mod worker;
mod write;

use crate::Case;

/// Every case, in the order of a connection's life.
pub fn cases() -> impl Iterator<Item = &'static Case> + Clone {
    const AREAS: &[&[Case]] = &[
        address::CASES,
        options::CASES,
        handshake::CASES,
        private_data::CASES,
        negotiation::CASES,
        reject::CASES,
        ece::CASES,
        memory::CASES,
        message::CASES,
        write::CASES,
        read::CASES,
        atomic::CASES,
        batch::CASES,
        flow::CASES,
        grant::CASES,
        access::CASES,
        external::CASES,
        sharing::CASES,
        worker::CASES,
        counters::CASES,
        datagram::CASES,
        raw_queues::CASES,
        hand_over::CASES,
        out_of_band::CASES,
        disconnect::CASES,
        disconnect_data::CASES,
        teardown::CASES,
        race::CASES,
    ];
    AREAS.iter().copied().flatten()
}
