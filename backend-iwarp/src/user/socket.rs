//! TCP sockets: the system's, or a simulated host's.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::time::Duration;

use anyrdma_core::{Address, Error, ErrorKind, Options, Result, Step};
use anyrdma_runtime::simulation::{self, TcpSocket};
use anyrdma_runtime::{Source, Watchable};
use anyrdma_userspace::fork::Uninherited;
use anyrdma_userspace::{host, tap, tcp};
use rustix::net::{RecvFlags, SendFlags, SocketFlags};
use socket2::{Domain, SockAddr, Type};

use self::Socket::{Simulated, System};
use super::liveness;

/// The engine keeps to the caller's backlog. A short one here would only make clients wait for TCP
/// to try again.
const BACKLOG: i32 = 4096;

/// It never blocks, and never raises SIGPIPE.
#[derive(Debug)]
pub(super) enum Socket {
    System(Uninherited),
    Simulated(Box<dyn TcpSocket>),
}

impl Socket {
    /// A socket of the family of `address`. Those it accepts inherit its settings.
    pub(super) fn open(address: SocketAddr, type_of_service: Option<u8>) -> io::Result<Self> {
        let (domain, kind) = (Domain::for_address(address), Type::STREAM.nonblocking());
        let socket = match simulation::host() {
            Some(host) => Simulated(host.tcp_socket()),
            None => System(Uninherited::open(|| {
                socket2::Socket::new(domain, kind, None)
            })?),
        };
        match &socket {
            System(it) => {
                configure(it)?;
                tap::installed().map_or(Ok(()), |tap| tap.prepare(it))?;
            }
            Simulated(it) => it.keep_alive(liveness::PATIENCE),
        }
        socket.set_type_of_service(type_of_service)?;
        Ok(socket)
    }

    /// Sets options that mean nothing to a simulated socket.
    pub(super) fn tune(
        &self,
        set: impl FnOnce(&socket2::Socket) -> io::Result<()>,
    ) -> io::Result<()> {
        match self {
            System(it) => set(it),
            Simulated(_) => Ok(()),
        }
    }

    pub(super) fn set_type_of_service(&self, value: Option<u8>) -> io::Result<()> {
        let Some(value) = value else { return Ok(()) };
        self.tune(|socket| {
            // An IPv6 socket may carry IPv4 as well.
            socket.set_tos_v4(value.into())?;
            match socket.domain()? {
                Domain::IPV6 => socket.set_tclass_v6(value.into()),
                _ => Ok(()),
            }
        })
    }

    pub(super) fn keep_alive(&self, patience: Duration) -> io::Result<()> {
        match self {
            System(it) => return liveness::keep_alive(it, patience),
            Simulated(it) => it.keep_alive(patience),
        }
        Ok(())
    }

    pub(super) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        match self {
            System(it) => it.bind(&address.into()),
            Simulated(it) => it.bind(address),
        }
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        match self {
            System(it) => it.listen(BACKLOG),
            Simulated(it) => it.listen(),
        }
    }

    /// The next client, with its address.
    pub(super) fn accept(&self) -> io::Result<(Self, SocketAddr)> {
        let listener = match self {
            System(it) => it,
            Simulated(it) => return it.accept().map(|(it, peer)| (Simulated(it), peer)),
        };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let mut peer = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let socket = Uninherited::open(|| {
            let (socket, address) = listener.accept4(flags.bits().cast_signed())?;
            peer = ip(&address)?;
            io::Result::Ok(socket)
        })?;
        Ok((System(socket), peer))
    }

    pub(super) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        match self {
            System(it) => it.connect(&peer.into()),
            Simulated(it) => it.connect(peer),
        }
    }

    pub(super) fn local_address(&self) -> io::Result<SocketAddr> {
        match self {
            System(it) => ip(&it.local_addr()?),
            Simulated(it) => it.local_address(),
        }
    }

    pub(super) fn peer_address(&self) -> io::Result<SocketAddr> {
        match self {
            System(it) => ip(&it.peer_addr()?),
            Simulated(it) => it.peer_address(),
        }
    }

    #[inline]
    pub(super) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            System(it) => Ok(rustix::net::recv(it, buffer, RecvFlags::empty())?.0),
            Simulated(it) => it.read(&mut [IoSliceMut::new(buffer)]),
        }
    }

    #[inline]
    pub(super) fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self {
            System(it) => (&**it).read_vectored(buffers),
            Simulated(it) => it.read(buffers),
        }
    }

    #[inline]
    pub(super) fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            System(it) => Ok(rustix::net::send(it, bytes, SendFlags::NOSIGNAL)?),
            Simulated(it) => it.write(&[IoSlice::new(bytes)]),
        }
    }

    #[inline]
    pub(super) fn write_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::NOSIGNAL.bits().cast_signed();
        match self {
            System(it) => it.send_vectored_with_flags(slices, flags),
            Simulated(it) => it.write(slices),
        }
    }

    pub(super) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match self {
            System(it) => it.shutdown(how),
            Simulated(it) => it.shutdown(how),
        }
    }

    pub(super) fn segment_size(&self) -> io::Result<usize> {
        match self {
            System(it) => Ok(it.tcp_mss()? as usize),
            Simulated(it) => Ok(it.segment_size()),
        }
    }

    /// As [`tcp::unacknowledged`].
    pub(super) fn unacknowledged(&self) -> Option<usize> {
        match self {
            System(it) => tcp::unacknowledged(it),
            Simulated(it) => Some(it.unacknowledged()),
        }
    }

    /// As [`tcp::unanswered_for`].
    pub(super) fn unanswered_for(&self) -> Option<Duration> {
        match self {
            System(it) => tcp::unanswered_for(it),
            Simulated(it) => Some(it.unanswered_for()),
        }
    }
}

impl Watchable for Socket {
    fn source(&self) -> Source<'_> {
        match self {
            System(it) => it.source(),
            Simulated(it) => Source::Simulated(it.id()),
        }
    }
}

/// Sets what every socket needs, whoever opened it.
pub(super) fn configure(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    liveness::keep_alive(socket, liveness::PATIENCE)
}

/// A socket that is ready to connect to `destination`, and the address it will come from.
pub(super) fn open_toward(destination: SocketAddr, options: &Options) -> Result<(Socket, Address)> {
    let socket = Socket::open(destination, options.type_of_service)
        .map_err(|error| host::cannot_reach(Step::Resolve, "cannot open a TCP socket", error))?;
    // The request then acknowledges the SYN, and the first frame the reply. It is only a saving.
    let _ = socket.tune(|it| it.set_tcp_quickack(false));
    let mut local = host::wildcard_like(destination);
    if let Some(source) = &options.source {
        local = bind_source(&socket, source, destination)?;
    }
    if local.ip().is_unspecified() {
        let port = local.port();
        local = match destination {
            // The commonest route needs no asking.
            SocketAddr::V4(ip) if ip.ip().is_loopback() => ([127, 0, 0, 1], 0).into(),
            _ => host::route_source(destination)?,
        };
        local.set_port(port);
    }
    Ok((socket, local.into()))
}

fn bind_source(socket: &Socket, source: &Address, destination: SocketAddr) -> Result<SocketAddr> {
    let local = host::socket_address(source, Step::Resolve)?;
    if local.is_ipv4() != destination.is_ipv4() {
        let message = format!("the source {source} is of another family than {destination}");
        return Err(Error::new(ErrorKind::InvalidInput, Step::Resolve, message));
    }
    // An earlier connection from a chosen port may still be in TIME-WAIT.
    let bound = socket
        .tune(|it| it.set_reuse_address(local.port() != 0))
        .and_then(|()| socket.bind(local))
        .and_then(|()| socket.local_address());
    bound
        .map_err(|error| Error::from_io(Step::Resolve, format!("cannot send from {source}"), error))
}

/// The two ends of a connected socket, this one first.
pub(super) fn ends(socket: &socket2::Socket) -> io::Result<(Address, Address)> {
    let (local, peer) = (ip(&socket.local_addr()?)?, ip(&socket.peer_addr()?)?);
    Ok((local.into(), peer.into()))
}

pub(super) fn ip(address: &SockAddr) -> io::Result<SocketAddr> {
    let other = || io::Error::new(io::ErrorKind::InvalidInput, "it is not an IP socket");
    address.as_socket().ok_or_else(other)
}

/// Whether a call on a non-blocking socket is merely to be made again later.
pub(super) fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    matches!(error.kind(), WouldBlock | Interrupted)
}
