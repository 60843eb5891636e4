//! What `anyrdma run` and the drop-in libraries must agree on.

use std::net::{IpAddr, Ipv6Addr};

use crate::host::{self, LocalAddress};

/// The one device's name.
pub const DEVICE: &str = "anyrdma0";
/// The variable that names the transport.
pub const TRANSPORT: &str = "ANYRDMA_RUN_TRANSPORT";
/// The variable that names a NIC's profile.
pub const PROFILE: &str = "ANYRDMA_RUN_AS";
/// The variable with the percentage of arriving packets to drop.
pub const LOSS: &str = "ANYRDMA_RUN_LOSS";
/// The variable with the path of a pcap file, which has its header, to append to.
pub const CAPTURE: &str = "ANYRDMA_RUN_PCAP";
/// The variable that names the device's stand-in for `/sys`. rdma-core has one of that name too.
pub const SYSFS: &str = "SYSFS_PATH";

/// The addresses of the GID table. Programs take the first by default, so that is the likeliest to reach
/// another host.
pub fn gid_table() -> Vec<LocalAddress> {
    let mut table = host::local_addresses().unwrap_or_default();
    table.sort_by_key(|entry| match entry.address.ip() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => (2, true),
        ip => (u8::from(ip.is_loopback()), ip.is_ipv6()),
    });
    table
}

/// The GID that RoCE gives an address.
pub fn gid(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}
