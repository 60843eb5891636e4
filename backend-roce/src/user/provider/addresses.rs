//! Which addresses a listener or a connection takes, given that each has one RoCE port.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::RangeInclusive;

use anyrdma_core::{Address, Error, ErrorKind, Options, Result, Step, Transport};
use anyrdma_engine::provider::{ListenerKey, Notices};
use anyrdma_userspace::{AddressWatch, host};

use super::SocketProvider;
use crate::user::directory::Listening;
use crate::user::wire::management::ServiceId;
use crate::user::wire::{Host, Path, UDP_PORT};

/// The ports that Linux hands out.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

pub struct Listener {
    service: ServiceId,
    host: Host,
    /// The addresses whose sockets it keeps open.
    hosts: Vec<Host>,
    /// It was asked for a certain port, so clients may look for it at 127.0.0.1 and `::1`.
    is_well_known: bool,
}

/// The ends of a connection that is yet to be made.
pub struct Plan {
    /// `None` stands for this worker's own loopback address.
    local: Option<Host>,
    local_port: u16,
    peer: Host,
}

impl SocketProvider {
    pub(super) fn plan(&self, destination: &Address, options: &Options) -> Result<Plan> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, Step::Resolve, message));
        host::check_device(Transport::UserRoce, options, Step::Resolve)?;
        let destination = host::socket_address(destination, Step::Resolve)?;
        let source = options.source.as_ref();
        let source = source
            .map(|source| host::socket_address(source, Step::Resolve))
            .transpose()?;
        let local = source
            .map(Host::from)
            .filter(|host| !host.ip.is_unspecified());
        let peer = match Host::from(destination) {
            peer if peer.ip.is_multicast() => {
                return invalid(format!("{peer} is a multicast address"));
            }
            peer if peer.ip.is_unspecified()
                || [Host::LOOPBACK, Host::V6_LOOPBACK].contains(&peer) =>
            {
                let service = ServiceId::new(options.service, destination.port());
                self.this_machine(service, peer, local)
            }
            peer => peer,
        };
        let local = match local {
            Some(local) if local.ip.is_ipv4() != peer.ip.is_ipv4() => {
                return invalid(format!(
                    "the source {local} and {peer} are of different IP versions"
                ));
            }
            Some(local) if local.ip.is_loopback() && !peer.ip.is_loopback() && !is_local(peer) => {
                return invalid(format!(
                    "{peer} cannot be reached from the loopback address {local}"
                ));
            }
            Some(local) => Some(local),
            None if peer == Host::V6_LOOPBACK => Some(peer),
            None if peer.ip.is_loopback() => None,
            None => {
                let local = Host::from(host::route_source(peer.with_port(UDP_PORT))?);
                // A listener on this machine may be another process, which then has that port.
                let is_elsewhere = local == peer && !self.sockets.network.has(peer);
                (!is_elsewhere || peer.ip.is_ipv6()).then_some(local)
            }
        };
        Ok(Plan {
            local,
            local_port: source.map_or(0, |source| source.port()),
            peer,
        })
    }

    /// The address at which to look for a service on "this machine", however that was written.
    fn this_machine(&self, service: ServiceId, asked: Host, local: Option<Host>) -> Host {
        let network = &self.sockets.network;
        // IPv6 has one loopback address, so two processes cannot both have its port.
        let is_in_process = || {
            network.has(Host::V6_LOOPBACK)
                && network
                    .directory
                    .listener(service, Host::V6_LOOPBACK)
                    .is_some()
        };
        if asked.ip.is_ipv6() && local.map_or_else(is_in_process, |local| local.ip.is_ipv6()) {
            return Host::V6_LOOPBACK;
        }
        let listener = network.directory.listener(service, Host::LOOPBACK);
        listener
            .and_then(|listener| listener.stand_in)
            .unwrap_or(Host::LOOPBACK)
    }

    /// Opens the socket that a new connection needs, and returns its path and its two ports.
    pub(super) fn open_path(
        &mut self,
        destination: &Address,
        options: &Options,
    ) -> Result<(Path, (u16, u16))> {
        let plan = self.plan(destination, options)?;
        let local = match plan.local {
            Some(local) => self.take_host(local, Step::Resolve)?,
            None => self.sockets.take_loopback(Step::Resolve)?,
        };
        let local_port = match plan.local_port {
            0 => self.sockets.random.u16(EPHEMERAL),
            port => port,
        };
        let peer = plan.peer;
        Ok((Path { local, peer }, (local_port, destination.port())))
    }

    /// Opens the socket of an end whose peer is not known yet. Its description carries the address, so
    /// any will do for 127.0.0.1. If another process has the default one, the peer may well be that.
    pub(super) fn take_host_near(&mut self, local: &Address, options: &Options) -> Result<Host> {
        let host = Host::from(host::socket_address(local, Step::Prepare)?);
        let is_chosen = options.source.is_some_and(|source| !source.is_wildcard());
        match (host != Host::LOOPBACK).then(|| self.take_host(host, Step::Prepare)) {
            Some(Err(error)) if error.kind() == ErrorKind::AddressInUse && !is_chosen => {}
            Some(joined) => return joined,
            None => {}
        }
        self.sockets.take_loopback(Step::Prepare)
    }

    pub(super) fn open_listener(
        &mut self,
        key: ListenerKey,
        address: &Address,
        options: &Options,
    ) -> Result<Address> {
        host::check_device(Transport::UserRoce, options, Step::Listen)?;
        let address = host::socket_address(address, Step::Listen)?;
        let mut listener = Listener {
            service: ServiceId::default(),
            host: address.into(),
            hosts: Vec::new(),
            is_well_known: address.port() != 0,
        };
        let reported = self.take_hosts(&mut listener)?;
        listener.service = self.claim_service(key, address, options)?;
        let reported = reported.with_port(listener.service.port());
        self.listeners.insert(key, listener);
        Ok(reported.into())
    }

    pub(super) fn remove_listener(&mut self, key: ListenerKey) {
        if let Some(Listener { service, host, .. }) = self.listeners.remove(&key) {
            self.sockets.network.directory.stop_listening(service, host);
        }
    }

    /// Opens a listener's sockets, and returns an address at which a client here finds it.
    fn take_hosts(&mut self, listener: &mut Listener) -> Result<Host> {
        let host = listener.host;
        if host.ip.is_multicast() {
            let message = format!("{host} is a multicast address");
            return Err(Error::new(ErrorKind::InvalidInput, Step::Listen, message));
        }
        if !host.ip.is_unspecified() {
            listener.hosts.push(self.take_host(host, Step::Listen)?);
            if host == Host::V6_LOOPBACK && listener.is_well_known {
                self.take_if_free(listener, Host::LOOPBACK);
            }
            return Ok(host);
        }
        self.watch_addresses();
        self.take_interfaces(listener);
        if listener.hosts.contains(&Host::LOOPBACK) {
            return Ok(host);
        }
        match self.sockets.take_loopback(Step::Listen) {
            Ok(own) => {
                listener.hosts.push(own);
                Ok(own)
            }
            Err(error) if listener.hosts.is_empty() => Err(error),
            Err(_) => Ok(host),
        }
    }

    /// One socket on the wildcard itself would keep every other process off RoCE.
    fn take_interfaces(&mut self, listener: &mut Listener) {
        let found = host::local_addresses().unwrap_or_default();
        let hosts = found.iter().map(|local| Host::from(local.address));
        // A sandbox may forbid the listing and still have loopback.
        for host in hosts.chain(found.is_empty().then_some(Host::LOOPBACK)) {
            let is_scarce = host == Host::LOOPBACK || host == Host::V6_LOOPBACK;
            let is_covered = listener.host.ip.is_ipv6() || host.ip.is_ipv4();
            if is_covered && (listener.is_well_known || !is_scarce) {
                self.take_if_free(listener, host);
            }
        }
    }

    fn take_if_free(&mut self, listener: &mut Listener, host: Host) {
        if !listener.hosts.contains(&host) {
            match self.sockets.join(host, Step::Listen) {
                Ok(()) => listener.hosts.push(host),
                Err(error) => tracing::warn!(%error, "the listener does not serve {host}"),
            }
        }
    }

    fn claim_service(
        &mut self,
        key: ListenerKey,
        address: SocketAddr,
        options: &Options,
    ) -> Result<ServiceId> {
        let listening = Listening {
            key,
            host: address.into(),
            stand_in: self
                .sockets
                .own_loopback
                .filter(|_| address.ip().is_unspecified() && address.port() == 0),
            inbox: self.sockets.inbox.clone(),
        };
        let start = self.sockets.random.u16(EPHEMERAL);
        let claim = |port| {
            let service = ServiceId::new(options.service, port);
            let directory = &self.sockets.network.directory;
            directory
                .listen(service, listening.clone())
                .then_some(service)
        };
        let claimed = match address.port() {
            0 => (start..=*EPHEMERAL.end())
                .chain(*EPHEMERAL.start()..start)
                .find_map(claim),
            port => claim(port),
        };
        claimed.ok_or_else(|| {
            let message = format!("this process already listens on {address}");
            Error::new(ErrorKind::AddressInUse, Step::Listen, message).with_fix("use another port")
        })
    }

    fn take_host(&mut self, host: Host, step: Step) -> Result<Host> {
        self.sockets.join(host, step)?;
        if !host.ip.is_loopback() {
            self.watch_addresses();
        }
        Ok(host)
    }

    fn watch_addresses(&mut self) {
        if self.address_watch.is_none() {
            self.address_watch = AddressWatch::open(&self.sockets.reactor)
                .inspect_err(|error| tracing::warn!(%error, "address changes will go unnoticed"))
                .ok();
        }
    }

    /// Ends the connections on addresses that have gone, and gives wildcard listeners the new ones.
    /// A listener on one address keeps its socket, which serves again when the address is back.
    pub(super) fn follow_addresses(&mut self, notices: &mut Notices) {
        self.sockets.devices.refresh();
        let Some(is_lost) = self.address_watch.as_mut().map(AddressWatch::losses) else {
            return;
        };
        let hosts = self
            .sockets
            .members
            .iter()
            .map(|(_, member)| member.port.host);
        let gone: Vec<_> = hosts.filter(|&host| is_lost(host.with_port(0))).collect();
        let mut listeners = std::mem::take(&mut self.listeners);
        for listener in listeners.values_mut() {
            if listener.host.ip.is_unspecified() {
                listener.hosts.retain(|host| !gone.contains(host));
                self.take_interfaces(listener);
            }
        }
        self.listeners = listeners;
        for host in gone {
            let error = host::address_lost(host);
            self.call(notices, |node, turn| node.lose_host(host, &error, turn));
        }
        self.review_sockets();
    }

    /// Closes the sockets that nothing needs, and notes which of the rest carry connections.
    pub(super) fn review_sockets(&mut self) {
        self.sockets.has_joined = false;
        let mut unused = Vec::new();
        for (place, member) in &mut self.sockets.members {
            let host = member.port.host;
            let (is_used, held) = (self.node.uses(host), self.held.get(&host));
            member.is_busy = is_used && held.is_none_or(|held| held.is_busy);
            let is_kept = held.is_some()
                || self.sockets.own_loopback == Some(host)
                || self
                    .listeners
                    .values()
                    .any(|listener| listener.hosts.contains(&host));
            if !is_used && !is_kept {
                unused.push(place);
            }
        }
        unused
            .into_iter()
            .for_each(|place| self.sockets.leave(place));
    }
}

/// The path to the peer that has `gid`, which is on this end's link if it is link-local.
pub(super) fn path_to(local: Host, gid: Ipv6Addr) -> Result<Path> {
    let address = Address::from(SocketAddr::from(SocketAddrV6::new(gid, 0, 0, local.scope)));
    let peer = Host::from(host::socket_address(&address, Step::Connect)?);
    let fault = if peer.ip.is_unspecified() || peer.ip.is_multicast() {
        format!("the peer's GID is {peer}, and RoCE needs the address of a host")
    } else if local.ip.is_loopback() && !peer.ip.is_loopback() && !is_local(peer) {
        format!("{peer} cannot be reached from {local}, which is all that this end could have")
    } else {
        return Ok(Path { local, peer });
    };
    Err(Error::new(ErrorKind::InvalidInput, Step::Connect, fault))
}

fn is_local(host: Host) -> bool {
    host::is_local(host.with_port(0))
}
