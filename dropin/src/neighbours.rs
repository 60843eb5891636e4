//! How the programs on one host share one device, with no daemon between them.
//!
//! RoCE has one UDP port for each address, and a port belongs to one process. So packets between
//! neighbours do not travel on the addresses that they name, but on loopback addresses that each can work
//! out:
//!
//! - A process takes queue pair numbers in blocks. Each block has an address, and whoever has that
//!   address's port has the block.
//! - A connection manager port is claimed by an abstract socket name, and its listener has an address too.
//!
//! The kernel frees all of these when a process ends, and keeps them apart by network namespace.

use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use anyrdma_engine::provider::EXTERNAL_NUMBERS;
use anyrdma_profiles::Protocol;
use anyrdma_userspace::fork::Uninherited;
use anyrdma_userspace::launch;
use rustc_hash::FxBuildHasher;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::abi::RDMA_PS_UDP;
use crate::failure::{Errno, Outcome};

const BLOCK: u32 = 4096;
/// How many addresses a listener tries for its rendezvous.
pub const CHOICES: u8 = 16;
const WILDCARDS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    IpAddr::V6(Ipv6Addr::UNSPECIFIED),
];

/// Every block of numbers, from a random one on, so that a late packet seldom finds a new owner.
pub fn blocks() -> impl Iterator<Item = Range<u32>> {
    let count = EXTERNAL_NUMBERS.len() as u32 / BLOCK;
    let first = anyrdma_runtime::random() as u32 % count;
    let start = |block| EXTERNAL_NUMBERS.start + block * BLOCK;
    ((first..count).chain(0..first)).map(move |block| start(block)..start(block + 1))
}

/// Where the queue pair with this number is, if it is a neighbour's or this process's.
pub fn home(number: u32) -> Option<SocketAddr> {
    let [.., high, low] = (number / BLOCK).to_be_bytes();
    (EXTERNAL_NUMBERS.contains(&number)).then(|| ([127, 255, high, low], 0).into())
}

/// The ports of one kind of service on one transport.
#[derive(Clone, Copy)]
pub struct PortSpace(pub Protocol, pub u32);

/// A port that is this process's until this is dropped.
pub struct Claim(#[expect(dead_code, reason = "it holds the name")] Uninherited);

impl PortSpace {
    /// Claims `address`, and fills in its port if that is 0.
    pub fn claim(self, address: &mut SocketAddr) -> Outcome<Claim> {
        const TRIES: usize = 64;
        if address.port() != 0 {
            return self.claim_exactly(*address);
        }
        let mut try_one = || {
            // On iWARP it must be free for TCP too.
            let port = anyrdma_verbs::free_tcp_port(*address)?;
            let claim = self.claim_exactly(SocketAddr::new(address.ip(), port))?;
            address.set_port(port);
            Ok(claim)
        };
        (1..TRIES).fold(try_one(), |claimed, _| claimed.or_else(|_| try_one()))
    }

    fn claim_exactly(self, address: SocketAddr) -> Outcome<Claim> {
        let claim = self.signpost(address, 0)?;
        let own = address.ip();
        let mut rivals = Vec::from(WILDCARDS);
        if own.is_unspecified() {
            rivals.extend(launch::gid_table().iter().map(|entry| entry.address.ip()));
        }
        rivals.retain(|&ip| ip != own && ip.is_ipv4() == own.is_ipv4());
        match self.first_claimed(rivals, address.port()) {
            Some(_) => Err(Errno::ADDRINUSE.into()),
            None => Ok(claim),
        }
    }

    /// Where a neighbour listens for `destination`, if one does.
    pub fn find(self, destination: SocketAddr) -> Option<SocketAddr> {
        let wildcards = WILDCARDS.into_iter();
        let wildcards = wildcards.filter(|ip| ip.is_ipv6() || destination.is_ipv4());
        let candidates = [destination.ip()].into_iter().chain(wildcards);
        let (address, socket) = (
            self.first_claimed(candidates, destination.port())?,
            unix_socket().ok()?,
        );
        let is_signposted = |&choice: &u8| {
            self.name(address, choice)
                .and_then(|it| socket.connect(&it))
                .is_ok()
        };
        Some(self.rendezvous(address, (1..CHOICES).find(is_signposted).unwrap_or(0)))
    }

    /// Where a listener on `address` takes its neighbours' requests. Two addresses may have the same first
    /// choice, and then the later listener takes another and leaves a [`signpost`](Self::signpost).
    pub fn rendezvous(self, address: SocketAddr, choice: u8) -> SocketAddr {
        let series = match address.ip() {
            ip if ip.is_unspecified() => u8::from(ip.is_ipv6()),
            ip => 2 + ((FxBuildHasher.hash_one(ip) % 61) as u8 + choice) % 61,
        };
        let [high, low] = address.port().to_be_bytes();
        let second = 128 + 2 * series + u8::from(self.1 == RDMA_PS_UDP);
        ([127, second, high, low], address.port()).into()
    }

    pub fn signpost(self, address: SocketAddr, choice: u8) -> Outcome<Claim> {
        let socket = Uninherited::open(unix_socket)?;
        let bound = socket.bind(&self.name(address, choice)?);
        bound.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        Ok(Claim(socket))
    }

    fn first_claimed(self, ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Option<SocketAddr> {
        let socket = unix_socket().ok()?;
        let mut addresses = ips.into_iter().map(|ip| SocketAddr::new(ip, port));
        addresses
            .find(|&address| (self.name(address, 0).and_then(|it| socket.connect(&it))).is_ok())
    }

    fn name(self, address: SocketAddr, choice: u8) -> io::Result<SockAddr> {
        let wire = if self.0 == Protocol::Iwarp {
            "iwarp"
        } else {
            "roce"
        };
        let (space, ip, port) = (self.1, address.ip(), address.port());
        SockAddr::unix(format!("\0anyrdma/{wire}/{space:x}/{ip}/{port}/{choice}"))
    }
}

fn unix_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::DGRAM, None)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::abi::RDMA_PS_TCP;

    #[test]
    fn each_block_has_an_address_of_its_own() {
        let homes: HashSet<_> = blocks().map(|block| home(block.start).unwrap()).collect();
        assert_eq!(homes.len(), EXTERNAL_NUMBERS.len() / BLOCK as usize);
        assert!(blocks().all(|block| home(block.start) == home(block.end - 1)));
        assert_eq!(home(17), None);
    }

    #[test]
    fn a_wildcard_and_an_address_cannot_share_a_port() {
        let space = PortSpace(Protocol::Roce, RDMA_PS_TCP);
        let mut wildcard = SocketAddr::new(WILDCARDS[0], 0);
        let claim = space.claim(&mut wildcard).unwrap();
        let mut loopback = SocketAddr::from(([127, 0, 0, 1], wildcard.port()));
        assert_eq!(space.find(loopback), Some(space.rendezvous(wildcard, 0)));
        let refusal = space.claim(&mut loopback).err().unwrap();
        assert_eq!(refusal.errno, Errno::ADDRINUSE);
        drop(claim);
        assert_eq!(space.find(loopback), None);
        let _claim = space.claim(&mut loopback).unwrap();
        assert!(space.claim(&mut wildcard).is_err());
    }
}
