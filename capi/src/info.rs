//! What is known of a connection.

use std::ffi::c_char;

use anyrdma::ConnectionInfo;

use crate::capabilities::{self, anyrdma_capabilities};
use crate::domain::anyrdma_domain;
use crate::handshake::{anyrdma_connection, anyrdma_listener};
use crate::loans::Loans;
use crate::options::anyrdma_ece;

/// What is known of a connection at one step of its life. The library lends it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_info {
    /// Its handle. A client's is of no use.
    connection: anyrdma_connection,
    /// The listener that took its request, or zero.
    listener: anyrdma_listener,
    /// Where its memory is registered, or zero until it is prepared. This handle is the connection's,
    /// and lasts as long as that does.
    domain: anyrdma_domain,
    /// The transport that it runs on.
    transport: *const c_char,
    /// The name of its device.
    device: *const c_char,
    /// This end's address.
    local: *const c_char,
    /// The other end's address.
    peer: *const c_char,
    /// What the two ends agreed. Until the peer is heard from, what this end hopes for.
    capabilities: *const anyrdma_capabilities,
    /// The private data of the peer's request or reply. Without ANYRDMA_FEATURE_EXACT_LENGTHS it is
    /// padded with zeros.
    data: *const u8,
    /// Its length.
    data_length: usize,
    /// The ECE options that the peer offered or granted.
    ece: anyrdma_ece,
    /// Once prepared, the value in force for the option of this name. So are the next six.
    send_depth: usize,
    receive_depth: usize,
    receive_size: usize,
    segments: usize,
    inline_data: usize,
    outbound_reads: usize,
    inbound_reads: usize,
    /// The port of its device.
    port: u8,
    /// Whether the peer has been heard from, and negotiates.
    is_negotiated: bool,
}

pub(crate) fn lend(
    info: &ConnectionInfo,
    domain: anyrdma_domain,
    loans: &mut Loans,
) -> *const anyrdma_info {
    let granted = &info.granted;
    let lent = anyrdma_info {
        connection: info.id.into(),
        listener: info.listener.map(Into::into).unwrap_or_default(),
        domain,
        transport: loans.text(info.transport()),
        device: loans.text(&info.device.name),
        local: loans.text(info.local),
        peer: loans.text(info.peer),
        capabilities: capabilities::lend(&info.capabilities, loans),
        data: loans.bytes(&info.private_data),
        data_length: info.private_data.len(),
        ece: info.ece.into(),
        send_depth: granted.send_depth,
        receive_depth: granted.receive_depth,
        receive_size: granted.receive_size,
        segments: granted.segments,
        inline_data: granted.inline_data,
        outbound_reads: granted.outbound_reads,
        inbound_reads: granted.inbound_reads,
        port: info.device.port,
        is_negotiated: info.negotiated,
    };
    loans.value(lent)
}
