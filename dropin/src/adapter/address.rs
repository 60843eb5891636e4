//! GIDs and address handles, and the sockets' addresses that they come to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyrdma_engine::provider::{Destination, ROUTING_HEADER};
use anyrdma_profiles::Verb;
use anyrdma_userspace::{host, launch};
use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice};

use super::Adapter;
use crate::abi::*;
use crate::failure::{Errno, Failure, Outcome};
use crate::neighbours;
use crate::table::{Key, Shown};

pub const HOP_LIMIT: u8 = 64;

pub struct Handle {
    pub shown: Shown<ibv_ah>,
    pub way: Way,
}

/// An address vector that has been checked.
#[derive(Clone, Copy)]
pub struct Way {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Whether the destination is this host.
    pub is_local: bool,
}

pub fn gid(address: IpAddr) -> ibv_gid {
    ibv_gid(launch::gid(address).octets())
}

impl Way {
    pub fn new(mut source: SocketAddr, mut destination: SocketAddr) -> Self {
        source.set_port(0);
        destination.set_port(0);
        if let (SocketAddr::V6(source), SocketAddr::V6(destination)) = (source, &mut destination)
            && destination.ip().is_unicast_link_local()
        {
            destination.set_scope_id(source.scope_id());
        }
        let is_local = host::is_local(destination);
        Self {
            source,
            destination,
            is_local,
        }
    }
}

impl Adapter {
    pub(super) fn way(&self, vector: &ibv_ah_attr) -> Outcome<Way> {
        let (port, route) = (vector.port_num, vector.grh);
        require!(
            port == 1,
            "the address names port {port}, and the device has port 1"
        );
        if vector.is_global == 0 {
            require!(
                self.model.lid() != 0,
                "RoCE needs a global route: give the program a GID index such as 0, or run it with --as infiniband"
            );
            let loopback = (Ipv4Addr::LOCALHOST, 0).into();
            return Ok(Way::new(loopback, loopback));
        }
        let (index, peer) = (
            route.sgid_index,
            Ipv6Addr::from(route.dgid.0).to_canonical(),
        );
        let free = || {
            Failure::new(
                Errno::NODATA,
                format!("entry {index} of the GID table is free"),
            )
        };
        let source = self.gids.get(usize::from(index)).ok_or_else(free)?.address;
        require!(!peer.is_unspecified(), "the destination's GID is zero");
        require!(OPNOTSUPP unless !peer.is_multicast(), "there is no multicast");
        let way = Way::new(source, (peer, 0).into());
        require!(
            way.is_local || source.is_ipv4() == peer.is_ipv4() && !source.ip().is_loopback(),
            "{peer} cannot be reached from GID {index}, which is {}",
            source.ip()
        );
        Ok(way)
    }

    /// Where the packets between queue pair `own` and queue pair `number` travel.
    pub(super) fn destination(&self, own: u32, way: Way, number: u32) -> Destination {
        let (local, peer) = match neighbours::home(own).zip(neighbours::home(number)) {
            Some(homes) if way.is_local => homes,
            _ => (self.source_toward(own, way), way.destination),
        };
        Destination {
            local,
            peer,
            number,
        }
    }

    /// For a peer that is no neighbour's queue pair. A program here that uses the library itself has the
    /// port of its address, which may be the source too.
    pub(super) fn source_toward(&self, own: u32, way: Way) -> SocketAddr {
        let is_ours = way.source != way.destination && self.manager.listens_at(way.source.ip());
        let gives_way = way.is_local && way.destination.is_ipv4() && !is_ours;
        neighbours::home(own)
            .filter(|_| gives_way)
            .unwrap_or(way.source)
    }

    /// An address that came after the table was read is added to it, as is one of loopback's others.
    pub(super) fn add_gid(&mut self, mut address: SocketAddr) {
        address.set_port(0);
        if self.gid_index(address.ip()).is_none() && self.gids.len() <= u8::MAX.into() {
            let listed = launch::gid_table()
                .into_iter()
                .find(|it| it.address == address);
            let interface = listed.map_or("lo".into(), |it| it.interface);
            self.gids.push(host::LocalAddress { address, interface });
        }
    }

    fn gid_index(&self, address: IpAddr) -> Option<u8> {
        self.gids
            .iter()
            .position(|it| it.address.ip() == address)?
            .try_into()
            .ok()
    }

    /// Between neighbours, whose packets name other addresses, any source will do.
    pub(super) fn vector(&self, source: IpAddr, destination: IpAddr, class: u8) -> ibv_ah_attr {
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: gid(destination),
                flow_label: 0,
                sgid_index: self.gid_index(source).unwrap_or(0),
                hop_limit: HOP_LIMIT,
                traffic_class: class,
            },
            dlid: self.model.lid(),
            is_global: 1,
            port_num: 1,
            ..Default::default()
        }
    }

    /// The way back to the sender of a datagram.
    pub fn vector_from_header(&mut self, header: &[u8; ROUTING_HEADER]) -> Outcome<ibv_ah_attr> {
        let v4 = Ipv4HeaderSlice::from_slice(&header[ROUTING_HEADER / 2..]).ok();
        let v4 = v4.filter(|it| it.to_header().calc_header_checksum() == it.header_checksum());
        let (sender, own) = match (v4, Ipv6HeaderSlice::from_slice(header)) {
            (Some(it), _) => (it.source_addr().into(), it.destination_addr().into()),
            (_, Ok(it)) => (it.source_addr().into(), it.destination_addr().into()),
            _ => {
                return Err(Failure::new(
                    Errno::PROTONOSUPPORT,
                    "that is no routing header",
                ));
            }
        };
        Ok(self.vector(own, sender, 0))
    }

    pub fn create_address_handle(
        &mut self,
        pd: *mut ibv_pd,
        vector: &ibv_ah_attr,
    ) -> Outcome<Key<ibv_ah>> {
        self.model.offer(Verb::Datagrams, "address handles")?;
        let way = self.way(vector)?;
        let domain = self.domains.get(pd)?;
        domain.users += 1;
        let context = domain.shown.context;
        let shown = Shown::new(ibv_ah {
            context,
            pd,
            handle: 0,
        });
        Ok(self.address_handles.add(shown.key(), Handle { shown, way }))
    }

    pub fn destroy_address_handle(&mut self, key: Key<ibv_ah>) -> Outcome {
        let handle = self.address_handles.remove(key)?;
        self.leave_domain(handle.shown.pd);
        Ok(())
    }
}
