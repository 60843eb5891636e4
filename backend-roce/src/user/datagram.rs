//! An endpoint of the unreliable datagram service.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

use anyrdma_core::{DatagramPeer, Error, ErrorKind, Result, Step};
use anyrdma_engine::provider::{
    Action, Detail, Flags, LinkId, Notice, Notices, ROUTING_HEADER, Work, WorkId,
};
use anyrdma_userspace::{Area, Fault, Receive, ReceiveQueue};
use etherparse::ip_number::UDP;
use etherparse::{Ipv4Header, Ipv6Header};

use super::DropReason;

use super::wire::packet::{Body, Header};
use super::wire::{Mtu, Path, QueuePair, Route, Sequence, Wire};

/// The queue key of every endpoint that is found by IP address and port.
pub const KEY: u32 = 0x0123_4567;
const REMEMBERED: usize = 4096;

/// Another endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remote {
    pub path: Path,
    pub queue_pair: QueuePair,
    pub key: u32,
}

#[derive(Debug)]
pub struct Endpoint {
    queue_pair: QueuePair,
    pub mtu: Mtu,
    class: u8,
    /// The queue key that it takes.
    pub key: u32,
    /// Whether each datagram comes behind its routing header, as verbs have it.
    pub gives_headers: bool,
    /// The service that was looked up.
    pub service: Option<Remote>,
    senders: Senders,
    count: u64,
    /// Signalled sends, whose completions are reported at the next flush.
    sent: Vec<WorkId>,
}

impl Endpoint {
    pub fn new(queue_pair: QueuePair, mtu: Mtu, class: u8, service: Option<Remote>) -> Self {
        Self {
            queue_pair,
            mtu,
            class,
            key: KEY,
            gives_headers: false,
            service,
            senders: Senders::default(),
            count: 0,
            sent: Vec::new(),
        }
    }

    pub fn knows(&self, peer: DatagramPeer) -> bool {
        self.senders.remotes.contains_key(&peer.into())
    }

    pub fn name(&mut self, remote: Remote) -> DatagramPeer {
        self.senders.note(remote)
    }

    pub fn send(&mut self, work: &Work<'_>, area: &Area, wire: &mut impl Wire) -> Result<()> {
        let misuse = |message| Error::new(ErrorKind::InvalidInput, Step::Post, message);
        let Action::Send {
            immediate,
            invalidate: None,
            peer,
        } = work.action
        else {
            return Err(misuse("a datagram endpoint can only send and receive"));
        };
        let remote = match peer {
            Some(peer) => self.senders.remotes.get(&peer.into()).copied(),
            None => self.service,
        };
        let remote = remote.ok_or_else(|| misuse("the datagram has no known destination"))?;
        if area.len() > self.mtu.bytes() {
            let limit = self.mtu.bytes();
            return Err(Error::too_large(
                Step::Post,
                "the datagram",
                area.len(),
                limit,
            ));
        }
        self.count += 1;
        let header = Header {
            destination: remote.queue_pair,
            sequence: Sequence::of(self.count),
            wants_acknowledgement: false,
            solicited: work.flags.contains(Flags::SOLICITED),
            body: Body::Datagram {
                key: remote.key,
                source: self.queue_pair,
                immediate,
            },
        };
        let route = Route {
            path: remote.path,
            class: self.class,
        };
        let reading = (area.read(0..area.len())).map_err(|_| misuse(Fault::UNREADABLE))?;
        reading.copy_to(wire.packet(&route, &header, area.len()));
        if work.flags.contains(Flags::SIGNALLED) {
            self.sent.push(work.id);
        }
        Ok(())
    }

    pub fn flush(&mut self, notices: &mut Notices) {
        notices.extend(self.sent.drain(..).map(Notice::completed));
    }

    /// Anyone may send to an endpoint, so nothing that arrives is ever an error.
    pub fn receive(
        &mut self,
        path: &Path,
        (header, payload): (&Header, &[u8]),
        receives: &mut ReceiveQueue,
        shared_by: Option<LinkId>,
        notices: &mut Notices,
    ) -> Result<(), DropReason> {
        let Body::Datagram {
            key,
            source,
            immediate,
        } = header.body
        else {
            return Err(DropReason::Stray);
        };
        if key != self.key {
            return Err(DropReason::Stray);
        }
        let mut receive = receives.take().ok_or(DropReason::NoReceive)?;
        if self.gives_headers {
            let detail = Detail::Routed(source.0, immediate);
            let notice = place_with_header(receive, shared_by, path, payload, detail);
            notices.push(notice.solicited(header.solicited));
            return Ok(());
        }
        if receive.area.copy_in(0, payload).is_err() {
            receives.put_back(receive);
            return Err(DropReason::NoReceive);
        }
        let Receive { id, .. } = receive;
        let sender = self.senders.note(Remote {
            path: *path,
            queue_pair: source,
            key: KEY,
        });
        let detail = Detail::Datagram(sender, immediate);
        notices.push(Notice::received(id, shared_by, payload.len(), detail));
        Ok(())
    }
}

/// Fills a receive as a device does. One that is too small fails, which is left to its user to act on.
fn place_with_header(
    Receive { id, mut area }: Receive,
    shared_by: Option<LinkId>,
    path: &Path,
    payload: &[u8],
    detail: Detail,
) -> Notice {
    let length = ROUTING_HEADER + payload.len();
    let placed = (area.copy_in(ROUTING_HEADER, payload))
        .and_then(|()| area.copy_in(0, &routing_header(path, payload.len())));
    if placed.is_err() {
        let what = "a datagram with its routing header of 40 bytes";
        let error = Error::too_large(Step::Transfer, what, length, area.len());
        return Notice::Failed(id, shared_by, Some(error.into_refusal()));
    }
    Notice::received(id, shared_by, length, detail)
}

/// The IP header that a datagram came with, at the end of the room for it.
fn routing_header(path: &Path, payload: usize) -> [u8; ROUTING_HEADER] {
    const HOP_LIMIT: u8 = 64;
    // UDP, the base and datagram headers, and the CRC.
    let length = (8 + 12 + 8 + payload.next_multiple_of(4) + 4) as u16;
    let mut bytes = [0; ROUTING_HEADER];
    match (path.peer.ip, path.local.ip) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let header = Ipv4Header::new(length, HOP_LIMIT, UDP, from.octets(), to.octets());
            let mut header = header.unwrap_or_default();
            header.header_checksum = header.calc_header_checksum();
            bytes[Ipv4Header::MIN_LEN..].copy_from_slice(&header.to_bytes());
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let header = Ipv6Header {
                payload_length: length,
                next_header: UDP,
                hop_limit: HOP_LIMIT,
                source: from.octets(),
                destination: to.octets(),
                ..Ipv6Header::default()
            };
            bytes = header.to_bytes();
        }
        _ => {}
    }
    bytes
}

/// The endpoints most recently heard from, in trees, whose size stays level as they turn over.
#[derive(Debug, Default)]
struct Senders {
    remotes: BTreeMap<NonZeroU64, Remote>,
    /// With when each was last heard, as a key of `by_age`.
    names: BTreeMap<Remote, (DatagramPeer, u64)>,
    by_age: BTreeMap<u64, Remote>,
    clock: u64,
}

impl Senders {
    fn note(&mut self, remote: Remote) -> DatagramPeer {
        let name = match self.names.get(&remote) {
            Some(&(name, heard)) if heard == self.clock => return name,
            Some(&(name, heard)) => {
                self.by_age.remove(&heard);
                name
            }
            None => self.introduce(remote),
        };
        self.clock += 1;
        self.names.insert(remote, (name, self.clock));
        self.by_age.insert(self.clock, remote);
        name
    }

    fn introduce(&mut self, remote: Remote) -> DatagramPeer {
        // One series for the process, so that another endpoint's name means nothing here.
        static NAMED: AtomicU64 = AtomicU64::new(0);
        if self.names.len() == REMEMBERED
            && let Some((_, oldest)) = self.by_age.pop_first()
            && let Some((name, _)) = self.names.remove(&oldest)
        {
            self.remotes.remove(&name.into());
        }
        let name = NonZeroU64::MIN.saturating_add(NAMED.fetch_add(1, Ordering::Relaxed));
        self.remotes.insert(name, remote);
        name.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::user::wire::Host;

    #[test]
    fn the_sender_heard_longest_ago_is_the_one_forgotten() {
        let remote = |number: usize| Remote {
            path: Path {
                local: Host::LOOPBACK,
                peer: Host::LOOPBACK,
            },
            queue_pair: QueuePair(number as u32),
            key: KEY,
        };
        let mut senders = Senders::default();
        let names: Vec<_> = (0..REMEMBERED)
            .map(|number| senders.note(remote(number)))
            .collect();
        assert_eq!(senders.note(remote(0)), names[0]);
        senders.note(remote(REMEMBERED));
        let is_known = |number: usize| senders.remotes.contains_key(&names[number].into());
        assert_eq!([0, 1, 2].map(is_known), [true, false, true]);
        assert_eq!(senders.remotes.len(), REMEMBERED);
    }
}
