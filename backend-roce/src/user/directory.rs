//! Which worker of this process a packet is for, and the way to hand it over.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyrdma_engine::provider::{EXTERNAL_NUMBERS, ListenerKey};

use super::exchange::Exchange;
use super::lock;
use super::wire::management::{CommunicationId, Kind, Message, ServiceId};
use super::wire::{Host, Path, QueuePair};

/// What one worker may have waiting, in bytes and in packets.
const INBOX_BYTES: usize = 4 << 20;
const INBOX_PACKETS: usize = 16 << 10;

/// The queue pairs and listeners of every worker that can share a socket.
#[derive(Default)]
pub struct Directory(Mutex<Tables>);

/// Trees, because time-wait keeps thousands of entries turning over. A hash table fills with the
/// marks of removed ones, and then doubles, long after its size has settled.
#[derive(Default)]
struct Tables {
    queue_pairs: BTreeMap<QueuePair, Arc<Inbox>>,
    /// The requests that have been taken, so that a repeat finds the first.
    requests: BTreeMap<(Path, CommunicationId), QueuePair>,
    services: BTreeMap<ServiceId, Vec<Listening>>,
}

/// A listener, and the addresses it answers for.
#[derive(Clone)]
pub struct Listening {
    pub key: ListenerKey,
    pub host: Host,
    /// Where its own process finds it when asked for 127.0.0.1, if it has left that to others.
    pub stand_in: Option<Host>,
    pub inbox: Arc<Inbox>,
}

impl Listening {
    /// `::` covers IPv4 too. `::1` covers 127.0.0.1, by which other processes reach it.
    fn covers(&self, host: Host) -> bool {
        match (self.host.ip.is_unspecified(), self.host.ip.is_ipv6()) {
            (true, both) => both || host.ip.is_ipv4(),
            (false, _) => {
                self.host == host || (self.host, host) == (Host::V6_LOOPBACK, Host::LOOPBACK)
            }
        }
    }
}

/// Whom a connection manager message is for.
pub enum Addressee {
    QueuePair(QueuePair),
    Listener(Listening),
    Nobody,
}

impl Directory {
    /// A number that nothing in the process has. It is random, so that a packet from an earlier
    /// life, or a guess, is unlikely to find it.
    pub fn claim(&self, inbox: &Arc<Inbox>, random: &mut fastrand::Rng) -> Option<QueuePair> {
        // Below these are the management queue pairs.
        const USABLE: std::ops::Range<u32> = 16..EXTERNAL_NUMBERS.start;
        let mut tables = lock(&self.0);
        (0..64).find_map(
            |_| match tables.queue_pairs.entry(QueuePair(random.u32(USABLE))) {
                Entry::Vacant(place) => Some(*place.insert_entry(inbox.clone()).key()),
                Entry::Occupied(_) => None,
            },
        )
    }

    /// Has what comes for a queue pair go to another inbox.
    pub fn reassign(&self, queue_pair: QueuePair, inbox: &Arc<Inbox>) {
        lock(&self.0).queue_pairs.insert(queue_pair, inbox.clone());
    }

    pub fn note_request(&self, exchange: &Exchange) {
        let key = (exchange.route.path, exchange.peer_id);
        lock(&self.0).requests.insert(key, exchange.queue_pair());
    }

    pub fn free(&self, exchange: &Exchange) {
        let mut tables = lock(&self.0);
        tables.queue_pairs.remove(&exchange.queue_pair());
        if let Entry::Occupied(request) = tables
            .requests
            .entry((exchange.route.path, exchange.peer_id))
            && *request.get() == exchange.queue_pair()
        {
            request.remove();
        }
    }

    /// Returns `false` if another listener has the service on one of these addresses.
    pub fn listen(&self, service: ServiceId, new: Listening) -> bool {
        let mut tables = lock(&self.0);
        let listeners = tables.services.entry(service).or_default();
        let clashes = |old: &Listening| {
            [old.host, new.host, Host::LOOPBACK]
                .into_iter()
                .any(|host| old.covers(host) && new.covers(host))
        };
        let free = !listeners.iter().any(clashes);
        if free {
            listeners.push(new);
        }
        free
    }

    pub fn stop_listening(&self, service: ServiceId, host: Host) {
        if let Entry::Occupied(mut listeners) = lock(&self.0).services.entry(service) {
            listeners.get_mut().retain(|listener| listener.host != host);
            if listeners.get().is_empty() {
                listeners.remove();
            }
        }
    }

    pub fn listener(&self, service: ServiceId, host: Host) -> Option<Listening> {
        let tables = lock(&self.0);
        let mut listeners = tables.services.get(&service)?.iter();
        listeners.find(|listener| listener.covers(host)).cloned()
    }

    pub fn addressee(&self, path: &Path, message: &Message<'_>) -> Addressee {
        if message.receiver.0 != 0 {
            return Addressee::QueuePair(Exchange::queue_pair_of(message.receiver));
        }
        if let Some(&known) = lock(&self.0).requests.get(&(*path, message.sender)) {
            return Addressee::QueuePair(known);
        }
        match message.kind {
            Kind::Request(addressing, ..) | Kind::Lookup(addressing, _) => self
                .listener(addressing.service, path.local)
                .map_or(Addressee::Nobody, Addressee::Listener),
            _ => Addressee::Nobody,
        }
    }

    pub fn owner(&self, queue_pair: QueuePair) -> Option<Arc<Inbox>> {
        lock(&self.0).queue_pairs.get(&queue_pair).cloned()
    }
}

/// Word from the network that a packet sent along a path could not be delivered.
#[derive(Clone, Copy, Debug)]
pub struct Bounce {
    pub errno: i32,
    /// The sender, if the packet was a request or a lookup.
    pub request: Option<CommunicationId>,
}

/// Packets that other workers have read from a shared socket, in the order they came.
pub struct Inbox {
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

/// The contents of an inbox.
#[derive(Default)]
pub struct Mail {
    bytes: Vec<u8>,
    items: Vec<(Path, Result<usize, Bounce>)>,
}

impl Mail {
    pub fn iter(&self) -> impl Iterator<Item = (&Path, Result<&[u8], Bounce>)> {
        let mut rest = &self.bytes[..];
        self.items.iter().map(move |(path, item)| {
            let packet = item.map(|length| rest.split_off(..length).unwrap_or_default());
            (path, packet)
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.items.clear();
    }
}

impl Inbox {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            mail: Mutex::default(),
            has_mail: AtomicBool::new(false),
            wake: Box::new(wake),
        })
    }

    /// Returns `false` if it is full.
    pub fn push(&self, path: &Path, item: Result<&[u8], Bounce>) -> bool {
        let mut mail = lock(&self.mail);
        if mail.bytes.len() >= INBOX_BYTES || mail.items.len() >= INBOX_PACKETS {
            return false;
        }
        mail.bytes.extend_from_slice(item.unwrap_or_default());
        mail.items.push((*path, item.map(<[u8]>::len)));
        let had_mail = self.has_mail.swap(true, Ordering::SeqCst);
        drop(mail);
        if !had_mail {
            (self.wake)();
        }
        true
    }

    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::SeqCst)
    }

    /// Swaps the contents with `empty`.
    #[inline]
    pub fn take(&self, empty: &mut Mail) {
        if self.has_mail() {
            let mut mail = lock(&self.mail);
            self.has_mail.store(false, Ordering::SeqCst);
            std::mem::swap(&mut *mail, empty);
        }
    }
}
