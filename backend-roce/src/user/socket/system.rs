//! The system's UDP socket of one local address.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyrdma_userspace::fork::Uninherited;
use anyrdma_userspace::tap;
use nix::libc;
use nix::sys::socket::{self as raw, ControlMessageOwned, MsgFlags, SockaddrStorage, sockopt};
use rustix::net::addr::SocketAddrArg;
use rustix::net::sockopt::{Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags};
use socket2::{Domain, MsgHdr, SockAddr, Socket, Type};

use super::outbox::MOST_PACKETS;
use super::port::Arrival;
use crate::user::lock;
use crate::user::wire::{Host, UDP_PORT};

/// What is asked for. The system grants twice as much, up to twice `net.core.rmem_max`.
const BUFFER: usize = 4 << 20;
/// What a full packet costs in a socket's buffer, with the kernel's overhead.
const PACKET_COST: usize = 8704;

pub struct SystemSocket {
    socket: Uninherited,
    /// Asks the system about routes. Loopback needs none.
    scout: Option<Mutex<UdpSocket>>,
    /// How many full packets it holds.
    pub capacity: usize,
    /// Whether the system can cut one send into several packets.
    pub offloads: bool,
    /// Whether the error queue may hold bounces.
    troubled: AtomicBool,
}

#[repr(align(8))]
struct Control([u8; 128]);

impl SystemSocket {
    pub fn bind(host: Host) -> io::Result<Self> {
        let address = host.with_port(UDP_PORT);
        let (domain, kind) = (Domain::for_address(address), Type::DGRAM.nonblocking());
        let socket = Uninherited::open(|| Socket::new(domain, kind, None))?;
        // The CRC covers the don't-fragment flag, and with it set the identification is 0.
        if address.is_ipv4() {
            rustix::net::sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
            raw::setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
        } else {
            rustix::net::sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?;
            raw::setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
            anyrdma_userspace::udp::accept_missing_checksums(&socket)?;
        }
        socket.set_recv_buffer_size(BUFFER)?;
        socket.set_send_buffer_size(BUFFER)?;
        let offloads = match tap::installed() {
            Some(tap) => tap.prepare(&socket).map(|()| false)?,
            None => raw::setsockopt(&socket, sockopt::UdpGroSegment, &true).is_ok(),
        };
        socket.bind(&address.into())?;
        let scout = (!host.ip.is_loopback()).then(|| UdpSocket::bind(host.with_port(0)));
        Ok(Self {
            scout: scout.transpose()?.map(Mutex::new),
            capacity: socket.recv_buffer_size()? / PACKET_COST,
            socket,
            offloads,
            troubled: AtomicBool::new(false),
        })
    }

    /// The largest IP packet on the way to `peer`.
    pub fn route_mtu(&self, peer: Host) -> Option<usize> {
        let scout = lock(self.scout.as_ref()?);
        // Connecting a UDP socket looks up the route, and sends nothing.
        scout.connect(peer.with_port(UDP_PORT)).ok()?;
        let size = match peer.ip.is_ipv4() {
            true => rustix::net::sockopt::ip_mtu(&*scout),
            false => rustix::net::sockopt::ipv6_mtu(&*scout),
        };
        Some(size.ok()? as usize)
    }

    /// Has the next read look at the error queue.
    pub fn note_trouble(&self) {
        self.troubled.store(true, Ordering::Relaxed);
    }

    /// Reads once. `None` means that there is nothing, or that `bounced` has been given the error queue.
    #[inline]
    pub fn receive(
        &self,
        buffer: &mut [u8],
        bounced: impl Fn(SocketAddr, i32, &[u8]),
    ) -> Option<Arrival> {
        if self.troubled.load(Ordering::Relaxed) {
            self.collect_bounces(buffer, bounced);
            return None;
        }
        let mut control = Control([0; 128]);
        let mut pieces = [IoSliceMut::new(buffer)];
        let descriptor = self.socket.as_raw_fd();
        match raw::recvmsg(
            descriptor,
            &mut pieces,
            Some(&mut control.0),
            MsgFlags::empty(),
        ) {
            Ok(message) => {
                let stride = message.cmsgs().ok()?.find_map(|control| match control {
                    ControlMessageOwned::UdpGroSegments(size) => usize::try_from(size).ok(),
                    _ => None,
                });
                Some(Arrival {
                    source: socket_address(&message.address?)?,
                    length: message.bytes,
                    stride: stride.unwrap_or(message.bytes).max(1),
                })
            }
            Err(nix::Error::EAGAIN) => None,
            Err(_) => {
                self.collect_bounces(buffer, bounced);
                None
            }
        }
    }

    #[cold]
    fn collect_bounces(&self, buffer: &mut [u8], bounced: impl Fn(SocketAddr, i32, &[u8])) {
        self.troubled.store(false, Ordering::Relaxed);
        while let Some(bounce) = self.next_bounce(buffer) {
            if let Some((peer, errno, length)) = bounce {
                bounced(peer, errno, &buffer[..length]);
            }
        }
    }

    /// Where an undelivered packet was going, why it failed, and how much of it `buffer` now holds.
    fn next_bounce(&self, buffer: &mut [u8]) -> Option<Option<(SocketAddr, i32, usize)>> {
        let mut control = Control([0; 128]);
        let mut pieces = [IoSliceMut::new(buffer)];
        let (descriptor, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_ERRQUEUE);
        let message = raw::recvmsg(descriptor, &mut pieces, Some(&mut control.0), flags).ok()?;
        let mut controls = message.cmsgs().into_iter().flatten();
        let errno = controls.find_map(|control| match control {
            ControlMessageOwned::Ipv4RecvErr(error, _)
            | ControlMessageOwned::Ipv6RecvErr(error, _) => Some(error.ee_errno.cast_signed()),
            _ => None,
        });
        let peer = message.address.as_ref().and_then(socket_address);
        Some(
            peer.zip(errno)
                .map(|(peer, errno)| (peer, errno, message.bytes)),
        )
    }

    /// Sends one datagram, or with a `stride`, one for each so many bytes.
    #[inline]
    pub fn send(&self, peer: Host, class: u8, bytes: &[u8], stride: Option<u16>) -> io::Result<()> {
        let address = SockAddr::from(peer.with_port(UDP_PORT));
        let mut control = Control([0; 128]);
        let mut length = 0;
        if let Some(stride) = stride {
            let kind = (libc::SOL_UDP, libc::UDP_SEGMENT);
            length += write_control(&mut control.0, kind, &stride.to_ne_bytes());
        }
        if class != 0 {
            let kind = match peer.ip.is_ipv4() {
                true => (libc::IPPROTO_IP, libc::IP_TOS),
                false => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
            };
            length += write_control(
                &mut control.0[length..],
                kind,
                &i32::from(class).to_ne_bytes(),
            );
        }
        let pieces = [IoSlice::new(bytes)];
        let message = MsgHdr::new()
            .with_addr(&address)
            .with_buffers(&pieces)
            .with_control(&control.0[..length]);
        self.despite_bounces(|| match length {
            0 => self.socket.send_to(bytes, &address),
            _ => self.socket.sendmsg(&message, 0),
        })
        .map(drop)
    }

    /// Sends some of the first `datagrams` in one system call, and returns how many.
    pub fn send_many(&self, peer: Host, datagrams: &[IoSlice<'_>]) -> io::Result<usize> {
        let address = peer.with_port(UDP_PORT).as_any();
        let mut controls: [_; MOST_PACKETS] =
            std::array::from_fn(|_| SendAncillaryBuffer::default());
        let mut pieces = datagrams.chunks(1);
        let mut messages = controls.each_mut().map(|control| {
            MMsgHdr::new_with_addr(&address, pieces.next().unwrap_or_default(), control)
        });
        let messages = &mut messages[..datagrams.len().min(MOST_PACKETS)];
        self.despite_bounces(|| {
            Ok(rustix::net::sendmmsg(
                &self.socket,
                messages,
                SendFlags::empty(),
            )?)
        })
    }

    /// The bounce of an earlier packet, to whatever peer, fails the next call in its place.
    #[inline]
    fn despite_bounces(&self, mut send: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        let mut tries = 0;
        loop {
            match send() {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock && tries < 3 => {
                    self.note_trouble();
                    tries += 1;
                }
                result => return result,
            }
        }
    }
}

impl AsFd for SystemSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Lays out a `cmsghdr` and its data in zeroed bytes, and returns the room it takes. The crates that
/// would do this allocate on every call.
fn write_control(bytes: &mut [u8], (level, kind): (i32, i32), data: &[u8]) -> usize {
    const WORD: usize = size_of::<usize>();
    let length = WORD + 8 + data.len();
    bytes[..WORD].copy_from_slice(&length.to_ne_bytes());
    bytes[WORD..WORD + 4].copy_from_slice(&level.to_ne_bytes());
    bytes[WORD + 4..WORD + 8].copy_from_slice(&kind.to_ne_bytes());
    bytes[WORD + 8..length].copy_from_slice(data);
    length.next_multiple_of(WORD)
}

fn socket_address(storage: &SockaddrStorage) -> Option<SocketAddr> {
    match storage.as_sockaddr_in() {
        Some(&address) => Some(address.into()),
        None => Some((*storage.as_sockaddr_in6()?).into()),
    }
}
