//! What a device, or a connection, can do.

use std::ffi::c_char;
use std::ptr::null;

use anyrdma::{Capabilities, Feature, Requirements, Support};

use crate::error::{Failure, Result};
use crate::loans::Loans;

/// Something that not every transport, device or peer can do.
#[repr(C)]
#[derive(Debug)]
#[allow(dead_code, reason = "only C names them: here a feature is its number")]
pub enum anyrdma_feature {
    /// Private data on disconnect.
    ANYRDMA_FEATURE_DISCONNECT_DATA = 0,
    /// Enhanced connection establishment: the handshake carries vendor options.
    ANYRDMA_FEATURE_ECE = 1,
    /// The device acts on the ECE options agreed.
    ANYRDMA_FEATURE_ECE_APPLIED = 2,
    /// A reject says why.
    ANYRDMA_FEATURE_REJECT_REASON = 3,
    /// The active side can reject the passive side's reply.
    ANYRDMA_FEATURE_REJECT_REPLY = 4,
    /// Private data arrives with the length it was sent with, and nothing added.
    ANYRDMA_FEATURE_EXACT_LENGTHS = 5,
    /// A send waits until the peer has a receive for it.
    ANYRDMA_FEATURE_CREDITS = 6,
    /// The transport retries a message that finds no receive, rather than ending the connection.
    ANYRDMA_FEATURE_RECEIVE_RETRY = 7,
    /// The passive side can send before it has received. Without this, its operations wait.
    ANYRDMA_FEATURE_PASSIVE_SENDS_FIRST = 8,
    /// A silent peer is noticed within a set time.
    ANYRDMA_FEATURE_KEEPALIVE = 9,
    /// An operation can wait for the READs posted before it.
    ANYRDMA_FEATURE_FENCE = 10,
    /// Four bytes of immediate data on a send or a WRITE.
    ANYRDMA_FEATURE_IMMEDIATE = 11,
    /// Fetch-add and compare-swap.
    ANYRDMA_FEATURE_ATOMICS = 12,
    /// A grant for one I/O is a memory window rather than a registration.
    ANYRDMA_FEATURE_MEMORY_WINDOWS = 13,
    /// A send can close a grant of the peer's.
    ANYRDMA_FEATURE_REMOTE_INVALIDATION = 14,
    /// Connections can draw on one queue of receives.
    ANYRDMA_FEATURE_SHARED_RECEIVES = 15,
    /// Datagram service lookup, and datagrams.
    ANYRDMA_FEATURE_DATAGRAMS = 16,
    /// A datagram lookup carries ECE options.
    ANYRDMA_FEATURE_LOOKUP_ECE = 17,
    /// An established TCP socket can become an RDMA connection.
    ANYRDMA_FEATURE_SOCKET_HAND_OVER = 18,
    /// The verbs objects of a plain connection can be used directly.
    ANYRDMA_FEATURE_RAW_QUEUES = 19,
    /// Four bytes of immediate data on a WRITE. Some iWARP devices have this without
    /// ANYRDMA_FEATURE_IMMEDIATE, which includes it.
    ANYRDMA_FEATURE_WRITE_IMMEDIATE = 20,
    /// A connection can be made from two descriptions that the application carries.
    ANYRDMA_FEATURE_OUT_OF_BAND = 21,
    /// A dma-buf, such as a GPU's memory, can be registered.
    ANYRDMA_FEATURE_DMA_BUF = 22,
    /// A registration can let the device reorder its accesses over PCIe.
    ANYRDMA_FEATURE_RELAXED_ORDERING = 23,
}

/// Features, limits and behaviour. The library lends it. Sizes are in bytes, and depths in operations.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_capabilities {
    /// For each anyrdma_feature, NULL if it can be used, and otherwise the reason why not.
    unsupported: [*const c_char; 64],
    /// The ANYRDMA_BIT of each feature that the library supplies, rather than the transport.
    emulated: u64,
    /// Private data on connect.
    connect_data: usize,
    /// Private data on accept.
    accept_data: usize,
    /// Private data on reject.
    reject_data: usize,
    /// Private data on disconnect.
    disconnect_data: usize,
    /// Private data in a datagram lookup.
    lookup_data: usize,
    /// Private data in the accept or reject of a datagram lookup.
    lookup_reply_data: usize,
    /// A message. On a negotiated connection, the size of the peer's receives.
    message_size: usize,
    /// A READ or a WRITE.
    transfer_size: usize,
    /// A datagram.
    datagram_size: usize,
    /// The option of this name.
    send_depth: usize,
    /// The option of this name.
    receive_depth: usize,
    /// Pieces of memory in a send, a receive or a WRITE.
    segments: usize,
    /// Pieces of memory the device takes in one READ. The library splits a longer list.
    read_segments: usize,
    /// READs and atomics under way toward the peer. More wait their turn.
    outbound_reads: usize,
    /// READs and atomics of the peer's being served.
    inbound_reads: usize,
    /// The protocol has a disconnect message with room for data, whether or not the system lets a
    /// program fill it. Where it has none, disconnect data is emulated only if both ends opt in.
    has_disconnect_message: bool,
    /// A completed send or WRITE has reached the peer's device. Otherwise it has only left this one.
    completion_means_delivery: bool,
    /// A READ sink is registered with remote-write rights.
    read_sink_needs_remote_write: bool,
    /// The peer can still write to a READ sink after the READ.
    read_sink_stays_open: bool,
    /// If both ends have this, using a grant that was dropped leaves the connection open: a READ or
    /// an atomic fails by itself, and a WRITE is discarded.
    survives_dropped_grants: bool,
    /// The driver may add four arbitrary bytes to the private data that it receives. Negotiation
    /// removes them.
    adds_stray_bytes: bool,
    /// The driver does not always tell how many READs the peer serves, so outbound_reads must be
    /// chosen no higher than the peer's inbound_reads.
    hides_read_depths: bool,
    /// The device takes immediate data and serves atomics, but sends either only to a peer that
    /// negotiates and has it too. So a plain connection lacks those features.
    negotiates_extensions: bool,
}

pub(crate) fn lend(capabilities: &Capabilities, loans: &mut Loans) -> *const anyrdma_capabilities {
    let mut unsupported = [loans.text("this release of the library does not know it"); _];
    let mut emulated = 0;
    for (number, &feature) in Feature::ALL.iter().enumerate() {
        let support = capabilities.support(feature);
        unsupported[number] = support.reason().map_or(null(), |why| loans.text(why));
        emulated |= u64::from(*support == Support::Emulated) << number;
    }
    let (limits, behaviour) = (&capabilities.limits, &capabilities.behaviour);
    loans.value(anyrdma_capabilities {
        unsupported,
        emulated,
        connect_data: limits.connect_data,
        accept_data: limits.accept_data,
        reject_data: limits.reject_data,
        disconnect_data: limits.disconnect_data,
        lookup_data: limits.lookup_data,
        lookup_reply_data: limits.lookup_reply_data,
        message_size: limits.message_size,
        transfer_size: limits.transfer_size,
        datagram_size: limits.datagram_size,
        send_depth: limits.send_depth,
        receive_depth: limits.receive_depth,
        segments: limits.segments,
        read_segments: limits.read_segments,
        outbound_reads: limits.outbound_reads,
        inbound_reads: limits.inbound_reads,
        has_disconnect_message: behaviour.has_disconnect_message,
        completion_means_delivery: behaviour.completion_means_delivery,
        read_sink_needs_remote_write: behaviour.read_sink_needs_remote_write,
        read_sink_stays_open: behaviour.read_sink_stays_open,
        survives_dropped_grants: behaviour.survives_dropped_grants,
        adds_stray_bytes: behaviour.adds_stray_bytes,
        hides_read_depths: behaviour.hides_read_depths,
        negotiates_extensions: behaviour.negotiates_extensions,
    })
}

/// The features whose bits are set.
pub(crate) fn required(bits: u64) -> Result<Requirements> {
    let mut numbers = (0..u64::BITS as usize).filter(|number| bits >> number & 1 == 1);
    numbers.try_fold(Requirements::new(), |requirements, number| {
        let feature = Feature::ALL.get(number);
        let feature =
            feature.ok_or_else(|| Failure::invalid(format!("there is no feature {number}")))?;
        Ok(requirements.feature(*feature))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_feature_has_its_place_as_its_number() {
        let header = include_str!("../include/anyrdma.h");
        for (number, feature) in Feature::ALL.iter().enumerate() {
            let name = feature.name().to_uppercase().replace('-', "_");
            let line = format!("ANYRDMA_FEATURE_{name} = {number},");
            assert!(header.contains(&line), "the header lacks {line}");
        }
    }
}
