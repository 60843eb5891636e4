//! Binding and resolving.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyrdma_core::{Options, Service};
use anyrdma_profiles::Verb;
use anyrdma_userspace::host;

use super::events::Event;
use super::{Adapter, Id, Step};
use crate::abi::*;
use crate::adapter::address::{HOP_LIMIT, gid};
use crate::failure::{Errno, Outcome, errno_of};
use crate::neighbours::PortSpace;
use crate::table::{Key, Shown};

impl Id {
    pub(super) fn options(&self) -> Options {
        let service = if self.is_datagram() {
            Service::Datagram
        } else {
            Service::Connection
        };
        Options::new().service(service).type_of_service(self.class)
    }
}

/// An IPv4 address is one, however it is written.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

impl Adapter {
    pub(super) fn port_space(&mut self, key: Key<rdma_cm_id>) -> Outcome<PortSpace> {
        Ok(PortSpace(
            self.model.protocol,
            self.manager.ids.get(key)?.shown.ps,
        ))
    }

    fn check_carried(&mut self, key: Key<rdma_cm_id>, address: SocketAddr) -> Outcome {
        let name = self.model.name();
        let lacks_datagrams =
            self.manager.ids.get(key)?.is_datagram() && !self.model.has(Verb::Datagrams);
        require!(OPNOTSUPP unless !lacks_datagrams, "{name} has no datagram service");
        require!(AFNOSUPPORT unless address.is_ipv4() || self.model.has(Verb::Ipv6), "{name} has no IPv6");
        Ok(())
    }

    /// Sets an id's addresses, and with one that is no wildcard, its device.
    pub(super) fn place(
        &mut self,
        key: Key<rdma_cm_id>,
        source: SocketAddr,
        destination: Option<SocketAddr>,
    ) -> Outcome {
        let is_wildcard = source.ip().is_unspecified();
        let opened = (!is_wildcard).then(|| self.manager_context()).transpose()?;
        let id = self.manager.ids.get(key)?;
        (id.source, id.destination) = (Some(canonical(source)), destination.map(canonical));
        let shown = &mut *id.shown;
        let raw = |address: SocketAddr| RawAddress::new(&address.into(), shown.ps).0;
        shown.route.addr.src_addr = raw(source);
        if let Some(destination) = destination {
            shown.route.addr.dst_addr = raw(destination);
            shown.route.addr.ibaddr.dgid = gid(destination.ip());
        }
        if let Some((context, pd)) = opened {
            (shown.verbs, shown.port_num) = (context.pointer(), 1);
            (shown.route.addr.ibaddr.sgid, shown.route.addr.ibaddr.pkey) =
                (gid(source.ip()), DEFAULT_PKEY);
            if shown.pd.is_null() {
                shown.pd = pd.pointer();
            }
            self.add_gid(canonical(source));
        }
        Ok(())
    }

    pub fn bind_id(&mut self, key: Key<rdma_cm_id>, mut address: SocketAddr) -> Outcome {
        self.manager.ids.get(key)?.expect(&[Step::Idle], "first")?;
        self.check_carried(key, address)?;
        let mut plain = canonical(address);
        if !host::is_local(plain) || plain.ip().is_multicast() {
            return Err(Errno::ADDRNOTAVAIL.into());
        }
        let asks_for_device = plain.ip().is_loopback() && plain.port() == 0;
        let claim = self.port_space(key)?.claim(&mut plain)?;
        address.set_port(plain.port());
        self.place(key, address, None)?;
        let id = self.manager.ids.get(key)?;
        (id.claim, id.step) = (Some(claim), Step::Bound);
        // On Linux loopback has no device. Here it has, except when libfabric asks in this way: told of
        // one, its servers would listen there alone.
        if asks_for_device && id.is_synchronous {
            id.shown.verbs = std::ptr::null_mut();
        }
        Ok(())
    }

    pub fn resolve_address(
        &mut self,
        key: Key<rdma_cm_id>,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> Outcome {
        let id = self
            .manager
            .ids
            .get(key)?
            .expect(&[Step::Idle, Step::Bound], "first or after rdma_bind_addr")?;
        let (is_idle, given) = (id.step == Step::Idle, id.source.or(source.map(canonical)));
        self.check_carried(key, destination)?;
        let is_of_family = |it: SocketAddr| {
            it.ip().is_unspecified() || it.is_ipv4() == canonical(destination).is_ipv4()
        };
        require!(
            given.is_none_or(is_of_family),
            "the source and the destination are of different families"
        );
        // A source that is left open needs no port of its own, which would cost a descriptor.
        match source.filter(|_| is_idle) {
            Some(source) if source.port() != 0 => self.bind_id(key, source)?,
            Some(source) if !host::is_local(canonical(source)) => {
                return Err(Errno::ADDRNOTAVAIL.into());
            }
            _ => {}
        }
        match destination.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => destination.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => destination.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let mut routed = canonical(destination);
        routed.set_port(routed.port().max(1));
        let mut source = match host::route_source(routed) {
            Ok(routed) => given
                .filter(|it| !it.ip().is_unspecified())
                .unwrap_or(routed),
            Err(error) => {
                self.announce(Event::new(
                    key,
                    RDMA_CM_EVENT_ADDR_ERROR,
                    -errno_of(&error).raw_os_error(),
                    &[],
                ));
                return Ok(());
            }
        };
        // TCP chooses one when it connects, and on RoCE it only labels the request.
        let drawn = if self.model.is_iwarp() {
            0
        } else {
            anyrdma_runtime::random() as u16 | 0x8000
        };
        source.set_port(
            given
                .map(|it| it.port())
                .filter(|&port| port != 0)
                .unwrap_or(drawn),
        );
        self.place(key, source, Some(destination))?;
        self.manager.ids.get(key)?.step = Step::AddressResolved;
        self.announce(Event::new(key, RDMA_CM_EVENT_ADDR_RESOLVED, 0, &[]));
        Ok(())
    }

    pub fn resolve_route(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let id = self.manager.ids.get(key)?;
        id.expect(&[Step::AddressResolved], "after rdma_resolve_addr")?
            .step = Step::RouteResolved;
        self.show_path(key)?;
        self.announce(Event::new(key, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, &[]));
        Ok(())
    }

    pub(super) fn show_path(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        const EXACTLY: u8 = 2;
        let id = self.manager.ids.get(key)?;
        if !self.model.is_iwarp() {
            let (rdma_ib_addr { sgid, dgid, pkey }, lid) =
                (id.shown.route.addr.ibaddr, self.model.lid().to_be());
            let path = id.path.insert(Shown::new(ibv_sa_path_rec {
                dgid,
                sgid,
                dlid: lid,
                slid: lid,
                hop_limit: HOP_LIMIT,
                traffic_class: id.class.unwrap_or(0),
                reversible: 1,
                pkey,
                mtu_selector: EXACTLY,
                mtu: IBV_MTU_4096 as u8,
                ..Default::default()
            }));
            (id.shown.route.path_rec, id.shown.route.num_paths) = (path.pointer().cast(), 1);
        }
        Ok(())
    }
}
