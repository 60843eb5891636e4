//! RoCE's UDP port on one local address, and the workers that use it.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyrdma_runtime::simulation::{self, UdpSocket};
use anyrdma_runtime::{Source, Watchable};
use anyrdma_userspace::tap::{self, Passage};
use nix::libc;

use super::system::SystemSocket;
use crate::user::directory::{Bounce, Inbox};
use crate::user::lock;
use crate::user::wire::management::{Kind, Message};
use crate::user::wire::{Host, Path, UDP_PORT, crc};

const LARGEST_WINDOW: usize = 256;

pub struct Port {
    pub host: Host,
    socket: Socket,
    /// Half of what the socket holds, on the guess that a peer's holds as much.
    pub window: usize,
    /// Held from a read until the packets are sorted, so that each worker gets its own in order.
    pub reading: Mutex<()>,
    /// The workers that use it.
    members: Mutex<Vec<Arc<Inbox>>>,
    is_shared: AtomicBool,
    /// Whether one send may carry several packets. Only on loopback is it certain how the kernel
    /// numbers them, which the CRC depends on.
    segments: AtomicBool,
}

/// One read: datagrams of `stride` bytes, the last perhaps shorter.
pub struct Arrival {
    pub source: SocketAddr,
    pub length: usize,
    pub stride: usize,
}

enum Socket {
    System(SystemSocket),
    Simulated(Box<dyn UdpSocket>),
}

impl Port {
    pub fn bind(host: Host) -> io::Result<Self> {
        let socket = match simulation::host() {
            Some(machine) => Socket::Simulated(machine.udp_socket(host.with_port(UDP_PORT))?),
            None => Socket::System(SystemSocket::bind(host)?),
        };
        let (capacity, offloads) = match &socket {
            Socket::System(socket) => (socket.capacity, socket.offloads),
            Socket::Simulated(_) => (usize::MAX, false),
        };
        Ok(Self {
            host,
            socket,
            window: LARGEST_WINDOW.min(capacity / 2),
            reading: Mutex::new(()),
            members: Mutex::default(),
            is_shared: AtomicBool::new(false),
            segments: AtomicBool::new(offloads && host.ip.is_loopback()),
        })
    }

    /// The largest IP packet on the way to `peer`.
    pub fn route_mtu(&self, peer: Host) -> Option<usize> {
        match &self.socket {
            Socket::System(socket) => socket.route_mtu(peer),
            Socket::Simulated(socket) => Some(socket.mtu()),
        }
    }

    /// Changes who uses it, and returns how many do.
    pub fn change_members(&self, change: impl FnOnce(&mut Vec<Arc<Inbox>>)) -> usize {
        let mut members = lock(&self.members);
        change(&mut members);
        self.is_shared.store(members.len() > 1, Ordering::SeqCst);
        members.len()
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::SeqCst)
    }

    #[inline]
    pub fn segments(&self) -> bool {
        self.segments.load(Ordering::Relaxed)
    }

    /// Has the next read look at the error queue.
    pub fn note_trouble(&self) {
        if let Socket::System(socket) = &self.socket {
            socket.note_trouble();
        }
    }

    pub fn stop_segmenting(&self) {
        self.segments.store(false, Ordering::Relaxed);
    }

    /// Reads once. `None` means that there is nothing, or that bounces have gone to the inboxes.
    #[inline]
    pub fn receive(&self, buffer: &mut [u8]) -> Option<Arrival> {
        let datagram = match &self.socket {
            Socket::System(socket) => {
                let arrival =
                    socket.receive(buffer, |to, errno, it| self.bounced(to, errno, it))?;
                self.record(arrival.source, false, &buffer[..arrival.length]);
                return Some(arrival);
            }
            Socket::Simulated(socket) => socket.receive()?,
        };
        let (source, length) = (datagram.peer, datagram.bytes.len());
        if datagram.has_bounced {
            self.bounced(source, libc::ECONNREFUSED, &datagram.bytes);
            return None;
        }
        buffer.get_mut(..length)?.copy_from_slice(&datagram.bytes);
        Some(Arrival {
            source,
            length,
            stride: length.max(1),
        })
    }

    #[inline]
    fn record(&self, peer: SocketAddr, is_sent: bool, bytes: &[u8]) {
        if let Some(tap) = tap::installed() {
            let passage = Passage {
                local: self.host.with_port(UDP_PORT),
                peer,
                is_sent,
                stream: None,
            };
            tap.record(passage, bytes);
        }
    }

    /// Tells every member that a packet, which began with `quoted`, did not reach `peer`.
    #[cold]
    fn bounced(&self, peer: SocketAddr, errno: i32, quoted: &[u8]) {
        let quoted = Message::parse(&quoted[..quoted.len().saturating_sub(crc::SIZE)]);
        let request = quoted
            .filter(|message| matches!(message.kind, Kind::Request(..) | Kind::Lookup(..)))
            .map(|message| message.sender);
        let path = Path {
            local: self.host,
            peer: peer.into(),
        };
        for member in &*lock(&self.members) {
            member.push(&path, Err(Bounce { errno, request }));
        }
    }

    /// Sends one datagram, or with a `stride`, one for each so many bytes.
    #[inline]
    pub fn send(&self, peer: Host, class: u8, bytes: &[u8], stride: Option<u16>) -> io::Result<()> {
        self.record(peer.with_port(UDP_PORT), true, bytes);
        match &self.socket {
            Socket::System(socket) => socket.send(peer, class, bytes, stride),
            Socket::Simulated(socket) => socket.send(peer.with_port(UDP_PORT), class, bytes),
        }
    }

    /// Sends some of the first `datagrams` in one system call, and returns how many.
    pub fn send_many(&self, peer: Host, datagrams: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.socket {
            Socket::System(socket) if tap::installed().is_none() => {
                socket.send_many(peer, datagrams)
            }
            _ => {
                let sent = datagrams.iter().map(|it| self.send(peer, 0, it, None));
                Ok(sent.take_while(Result::is_ok).count())
            }
        }
    }
}

impl Watchable for Port {
    fn source(&self) -> Source<'_> {
        match &self.socket {
            Socket::System(socket) => socket.source(),
            Socket::Simulated(socket) => Source::Simulated(socket.id()),
        }
    }
}
