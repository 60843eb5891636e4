//! The bytes of RoCE v2: transport headers, connection manager messages and the invariant CRC.

pub mod crc;
pub mod management;
pub mod packet;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use packet::Header;

/// Every RoCE v2 packet goes to this UDP port.
pub const UDP_PORT: u16 = 4791;

/// Queue pair and sequence numbers have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;

/// The default partition, the only one on Ethernet.
const PARTITION: u16 = 0xffff;

/// Where packets go. The wire appends the CRC, which depends on how it sends them.
pub trait Wire {
    /// Queues a packet of `length` bytes, and lends them to be filled.
    fn room(&mut self, route: &Route, length: usize) -> &mut [u8];

    /// Queues a packet, and lends its `length` bytes of payload to be filled.
    #[inline]
    fn packet(&mut self, route: &Route, header: &Header, length: usize) -> &mut [u8] {
        let size = header.size() + length.next_multiple_of(4);
        header.write(self.room(route, size), length)
    }
}

/// An IP address, with its interface if it is link-local.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    pub ip: IpAddr,
    pub scope: u32,
}

impl Host {
    pub const LOOPBACK: Self = Self::new(IpAddr::V4(Ipv4Addr::LOCALHOST));
    pub const V6_LOOPBACK: Self = Self::new(IpAddr::V6(Ipv6Addr::LOCALHOST));

    pub const fn new(ip: IpAddr) -> Self {
        Self { ip, scope: 0 }
    }

    pub fn with_port(self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope).into(),
        }
    }
}

impl From<SocketAddr> for Host {
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V6(address) if address.ip().is_unicast_link_local() => Self {
                ip: (*address.ip()).into(),
                scope: address.scope_id(),
            },
            _ => Self::new(address.ip()),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scope {
            0 => self.ip.fmt(formatter),
            scope => write!(formatter, "{}%{scope}", self.ip),
        }
    }
}

/// The two addresses that packets travel between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path {
    pub local: Host,
    pub peer: Host,
}

impl Path {
    /// Whether it is certain to stay within this machine.
    pub fn is_within_machine(&self) -> bool {
        self.is_loopback() || self.local == self.peer
    }

    /// Whether either end is a loopback address.
    pub fn is_loopback(&self) -> bool {
        self.peer.ip.is_loopback() || self.local.ip.is_loopback()
    }
}

/// A path, and the IP type of service to send with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub path: Path,
    pub class: u8,
}

impl Route {
    /// The low two bits of `class` are left out. They would claim that this end heeds ECN.
    pub fn new(path: Path, class: u8) -> Self {
        let class = class & !0b11;
        Self { path, class }
    }
}

impl From<Path> for Route {
    fn from(path: Path) -> Self {
        Self { path, class: 0 }
    }
}

/// A queue pair number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueuePair(pub u32);

impl QueuePair {
    /// Where connection manager messages come from and go to.
    pub const MANAGEMENT: Self = Self(1);
}

/// A packet sequence number as the wire has it. Each end counts in 64 bits, which never wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence(u32);

impl Sequence {
    pub fn of(count: u64) -> Self {
        Self(count as u32 & MASK_24)
    }

    /// A first count, high enough that earlier ones exist.
    pub fn first_count(self) -> u64 {
        1 << 24 | u64::from(self.0)
    }

    /// The count with these low bits that is nearest to `near`.
    pub fn count_near(self, near: u64) -> u64 {
        let ahead = (self.0.wrapping_sub(near as u32) << 8).cast_signed() >> 8;
        near.wrapping_add_signed(ahead.into())
    }
}

/// The most payload in one packet: 256, 512, 1,024, 2,048 or 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    pub const SMALLEST: Self = Self(1);
    pub const LARGEST: Self = Self(5);

    pub fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code))
    }

    /// The largest that fits, with every header, in an IP packet of this size; or the smallest.
    pub fn within(ip_packet: usize, ip: IpAddr) -> Self {
        let ip_header = if ip.is_ipv4() { 20 } else { 40 };
        let overhead = ip_header + 8 + packet::LONGEST_DATA_HEADER + crc::SIZE;
        std::iter::successors(Some(Self::LARGEST), |mtu| mtu.smaller())
            .find(|mtu| mtu.bytes() + overhead <= ip_packet)
            .unwrap_or(Self::SMALLEST)
    }

    pub fn smaller(self) -> Option<Self> {
        Self::from_code(self.0 - 1)
    }

    pub const fn bytes(self) -> usize {
        128 << self.0
    }

    /// How many packets carry `length` bytes. An empty message takes one.
    pub fn packets(self, length: usize) -> u64 {
        length.div_ceil(self.bytes()).max(1) as u64
    }
}

/// A time of 4.096 µs times a power of two, where a power of 0 means for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(u8);

impl Timeout {
    pub const fn from_power(power: u8) -> Self {
        Self(power & 31)
    }

    pub fn power(self) -> u8 {
        self.0
    }

    /// The shortest that is at least `duration`.
    pub fn at_least(duration: Duration) -> Self {
        (1..31)
            .map(Self)
            .find(|timeout| timeout.duration() >= Some(duration))
            .unwrap_or(Self(31))
    }

    pub fn duration(self) -> Option<Duration> {
        (self.0 != 0).then(|| Duration::from_nanos(4096 << self.0))
    }
}
