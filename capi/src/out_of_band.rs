//! Connections whose two ends are introduced by the application.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::null;

use anyrdma::{Description, QueuePairAddress, Side};

use crate::arguments::{Growable, deadline, output, required, text};
use crate::error::{Failure, anyrdma_result};
use crate::handshake::anyrdma_connection;
use crate::info::anyrdma_info;
use crate::options::{self, anyrdma_ece, anyrdma_offer, anyrdma_options};
use crate::worker::anyrdma_worker;

/// Side: the end that stands for the one that connects.
pub const ANYRDMA_SIDE_ACTIVE: u32 = 1;
/// Side: the end that stands for the one that accepts.
pub const ANYRDMA_SIDE_PASSIVE: u32 = 2;

/// What programs that are written to verbs exchange, and give to ibv_modify_qp.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_queue_pair {
    /// Set by ANYRDMA_INIT.
    size: u32,
    /// The queue pair's number.
    number: u32,
    /// The sequence number of the first packet that it sends.
    sequence: u32,
    /// Its port's LID, on InfiniBand.
    lid: u16,
    /// The path MTU, in bytes.
    mtu: u16,
    /// Its port's GID.
    gid: [u8; 16],
    /// Its ECE options.
    ece: anyrdma_ece,
}

// SAFETY: it starts with its size, and has only numbers.
unsafe impl Growable for anyrdma_queue_pair {
    const NAME: &'static str = "anyrdma_queue_pair";
}

/// One end of an out-of-band connection. The library lends it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_description {
    /// The end's handle and its domain, among the rest.
    info: *const anyrdma_info,
    /// One line for you to carry to the peer's anyrdma_join.
    text: *const c_char,
    /// For a peer that is written to verbs. NULL on iWARP.
    queue_pair: *const anyrdma_queue_pair,
}

/// Makes one end of a connection that needs no listener. `side` is one of ANYRDMA_SIDE_*, and the
/// peer takes the other. `options` and `offer` may be NULL.
///
/// Ownership: the connection is the worker's, and `description` a loan of the worker's.
/// Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_describe(
    worker: anyrdma_worker,
    side: u32,
    options: *const anyrdma_options,
    offer: *const anyrdma_offer,
    description: Option<&mut MaybeUninit<*const anyrdma_description>>,
) -> anyrdma_result {
    worker.call(|state| {
        let description = output("description", description)?;
        let side = match side {
            ANYRDMA_SIDE_ACTIVE => Side::Active,
            ANYRDMA_SIDE_PASSIVE => Side::Passive,
            _ => return Err(Failure::invalid(format!("there is no side {side}"))),
        };
        // SAFETY: the header's rules.
        let (options, offer) = unsafe { (options::options(options)?, options::offer(offer)?) };
        let (info, own) = state.worker.describe(side, &options, &offer)?;
        let (info, loans) = (state.ledger.lend_info(&info)?, &mut state.ledger.loans);
        let queue_pair = own.queue_pair().map(|it| anyrdma_queue_pair {
            size: size_of::<anyrdma_queue_pair>() as u32,
            number: it.number,
            sequence: it.sequence,
            lid: it.lid,
            mtu: it.mtu as u16,
            gid: it.gid.octets(),
            ece: own.ece().into(),
        });
        let lent = anyrdma_description {
            info,
            text: loans.text(&own),
            queue_pair: queue_pair.map_or(null(), |it| loans.value(it)),
        };
        description.write(loans.value(lent));
        Ok(())
    })
}

/// Connects a described end to the one whose text is `peer`. ANYRDMA_EVENT_CONNECTED follows once
/// that has joined too.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_join(
    worker: anyrdma_worker,
    end: anyrdma_connection,
    peer: *const c_char,
    timeout_ms: c_int,
) -> anyrdma_result {
    worker.call_on(end, |state, id| {
        // SAFETY: the header's rules.
        let peer = unsafe { text("peer", peer) }?.parse()?;
        Ok(state.worker.join(id, &peer, deadline(timeout_ms))?)
    })
}

/// Connects a described end to a queue pair of a program that is written to verbs.
/// ANYRDMA_EVENT_CONNECTED follows at once.
///
/// Ownership: keeps nothing. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_join_queue_pair(
    worker: anyrdma_worker,
    end: anyrdma_connection,
    peer: *const anyrdma_queue_pair,
    timeout_ms: c_int,
) -> anyrdma_result {
    worker.call_on(end, |state, id| {
        // SAFETY: the header's rules.
        let peer = unsafe { required(peer) }?;
        let (gid, mtu) = (peer.gid.into(), peer.mtu.into());
        let address = QueuePairAddress::new(peer.number, peer.sequence, gid, peer.lid, mtu);
        let peer = Description::foreign(address, peer.ece.get()?)?;
        Ok(state.worker.join(id, &peer, deadline(timeout_ms))?)
    })
}
