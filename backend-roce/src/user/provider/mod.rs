//! A node and its sockets, as the engine sees them.

mod addresses;
mod external;
mod migration;
mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyrdma_core::{
    Address, DatagramPeer, Device, Domain, Ece, Error, GidType, Options, QueuePairAddress,
    RejectReason, Result, Step, Transport,
};
use anyrdma_engine::provider::Readiness;
use anyrdma_engine::provider::{
    Batch, Detached, ExternalQueuePairs, Handshake, Joining, LinkId, ListenerKey, Notices,
    Progress, Provider, QueueRequest, ReceiveQueueId, Release, SharedKey, Urgency, Work, WorkId,
};
use anyrdma_runtime::Reactor;
use anyrdma_userspace::{AddressWatch, Area, Keys, ReceiveQueue};

use super::Dropped;
use super::node::{Environment, Node, Turn};
use super::socket::Sockets;
use super::wire::{Host, Mtu};
use addresses::Listener;
use external::Held;
use progress::Reader;

/// Every packet is copied on its way out, so "inline" means nothing here. These are a typical
/// device's figures, so that what works here works there.
const DEFAULT_INLINE: usize = 64;
const LARGEST_INLINE: usize = 512;

pub struct SocketProvider {
    node: Node,
    sockets: Sockets,
    reader: Reader,
    listeners: BTreeMap<ListenerKey, Listener>,
    held: BTreeMap<Host, Held>,
    address_watch: Option<AddressWatch>,
    addresses_changed: bool,
    /// The timers run at the end of the next poll, so that an answer in the socket beats them.
    timers_are_due: bool,
    /// WRITEs that are posted at the next poll. Ahead of a reply one would delay that by a system call,
    /// since one call carries only packets of one size and a shorter last one.
    deferred: Vec<(LinkId, Work<'static>, Area)>,
}

impl SocketProvider {
    pub fn new(reactor: &Reactor) -> Self {
        let sockets = Sockets::new(reactor);
        let directory = sockets.network.directory.clone();
        Self {
            node: Node::new(
                directory,
                sockets.inbox.clone(),
                sockets.counters.clone(),
                anyrdma_runtime::random(),
            ),
            sockets,
            reader: Reader::default(),
            listeners: BTreeMap::new(),
            held: BTreeMap::new(),
            address_watch: None,
            addresses_changed: false,
            timers_are_due: false,

            deferred: Vec::new(),
        }
    }

    pub fn dropped(&self) -> Dropped {
        self.sockets.counters.read()
    }

    /// Calls the node, and sends what that produced.
    #[inline]
    fn call<T>(
        &mut self,
        notices: &mut Notices,
        call: impl FnOnce(&mut Node, &mut Turn<'_, Sockets>) -> T,
    ) -> T {
        let mut turn = Turn {
            now: anyrdma_runtime::now(),
            environment: &mut self.sockets,
            notices,
        };
        let result = call(&mut self.node, &mut turn);
        self.finish_turn();
        result
    }

    #[inline]
    fn finish_turn(&mut self) {
        self.sockets.flush();
        if self.node.take_hosts_changed() || self.sockets.has_joined {
            self.review_sockets();
        }
    }
}

// SAFETY: posted memory is reached only through the `Area` that is made of it here, which writes only
// where that is allowed. A link's queues hold the area. They are served in order, and give the area
// up as they push its completion, or before that of later work. `release` drops them, except for a
// shared receive, which goes back to its queue; and a shared queue is not freed while a link uses it.
#[allow(unsafe_code)]
unsafe impl Provider for SocketProvider {
    // A poll reads the busy sockets itself, which is one system call fewer than asking first.
    fn progress(&self) -> Progress {
        Progress::Polling
    }

    fn transport(&self) -> Transport {
        Transport::UserRoce
    }

    fn devices(&mut self) -> Result<Vec<Arc<Device>>> {
        self.sockets.devices.refresh();
        let mut device = self.sockets.device(Mtu::LARGEST);
        if let Some(obstacle) = self.sockets.obstacle() {
            Arc::make_mut(&mut device).problem = Some(obstacle.on(Transport::UserRoce));
        }
        Ok(vec![device])
    }

    fn route(&mut self, destination: &Address, options: &Options) -> Result<Arc<Device>> {
        self.plan(destination, options)?;
        Ok(self.sockets.device(Mtu::LARGEST))
    }

    fn open_domain(&mut self, _: &Device) -> Result<Domain> {
        Ok(Keys::open_domain(self.sockets.device(Mtu::LARGEST)))
    }

    fn listen(
        &mut self,
        key: ListenerKey,
        address: &Address,
        options: &Options,
    ) -> Result<Address> {
        let listening = self.open_listener(key, address, options);
        self.review_sockets();
        listening
    }

    fn close_listener(&mut self, key: ListenerKey) {
        self.remove_listener(key);
        self.review_sockets();
    }

    fn resolve(
        &mut self,
        destination: &Address,
        options: &Options,
        _deadline: Instant,
        notices: &mut Notices,
    ) -> Result<LinkId> {
        let (path, ports) = self.open_path(destination, options)?;
        self.call(notices, |node, turn| {
            node.resolve(path, ports, options, turn)
        })
    }

    fn create_queues(&mut self, link: LinkId, request: &QueueRequest<'_>) -> Result<usize> {
        let inline = request.inline_data.unwrap_or(DEFAULT_INLINE);
        if inline > LARGEST_INLINE {
            return Err(Error::too_large(
                Step::Prepare,
                "inline_data",
                inline,
                LARGEST_INLINE,
            ));
        }
        self.node.create_queues(link, request)?;
        Ok(inline)
    }

    fn deepen_receive_queue(&mut self, _: LinkId, _: usize) -> Result<()> {
        Ok(())
    }

    fn connect(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()> {
        self.call(notices, |node, turn| node.connect(link, handshake, turn))
    }

    fn confirm(&mut self, link: LinkId, notices: &mut Notices) -> Result<()> {
        self.call(notices, |node, turn| node.confirm(link, turn))
    }

    fn accept(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()> {
        self.call(notices, |node, turn| node.accept(link, handshake, turn))
    }

    fn open_link(
        &mut self,
        local: &Address,
        options: &Options,
        sequence: u32,
    ) -> Result<(LinkId, Arc<Device>, Address)> {
        let local = self.take_host_near(local, options)?;
        let link = (self.node).open_unmanaged(local, options, sequence, &mut self.sockets);
        self.finish_turn();
        let device = self.sockets.device(Mtu::LARGEST);
        Ok((link?, device, local.with_port(0).into()))
    }

    fn queue_pair_address(
        &mut self,
        link: LinkId,
    ) -> Result<(QueuePairAddress, GidType, Option<Ece>)> {
        Ok((self.node.queue_pair_address(link)?, GidType::RoceV2, None))
    }

    fn join(&mut self, link: LinkId, joining: &Joining, notices: &mut Notices) -> Result<Address> {
        let path = addresses::path_to(self.node.local_host(link)?, joining.peer.gid)?;
        self.call(notices, |node, turn| node.join(link, path, joining, turn))?;
        Ok(path.peer.with_port(0).into())
    }

    fn detach(&mut self, link: LinkId) -> Result<Detached> {
        self.give_up_request(link)
    }

    fn attach(&mut self, request: Detached, notices: &mut Notices) -> Result<LinkId> {
        self.take_over_request(request, notices)
    }

    fn reject(&mut self, link: LinkId, reason: RejectReason, data: &[u8]) -> Result<()> {
        // A reject gives rise to no notice.
        self.call(&mut Notices::new(), |node, turn| {
            node.reject(link, reason, data, turn)
        })
    }

    fn disconnect(&mut self, link: LinkId, data: &[u8], notices: &mut Notices) -> Result<()> {
        self.call(notices, |node, turn| node.disconnect(link, data, turn))
    }

    fn release(&mut self, link: LinkId, notices: &mut Notices) -> Release {
        self.deferred.retain(|&(of, ..)| of != link);
        self.call(notices, |node, turn| node.release(link, turn));
        Release::Freed
    }

    fn unanswered_for(&mut self, link: LinkId) -> Option<Duration> {
        Some(self.node.unanswered_for(link, anyrdma_runtime::now()))
    }

    fn is_delivering(&self) -> bool {
        self.node.is_leaving()
    }

    unsafe fn post_receive(&mut self, queue: ReceiveQueueId, batch: &mut Batch) -> Result<()> {
        let queue = self.node.receives(queue)?;
        // SAFETY: by our contract.
        (batch.iter()).for_each(|work| unsafe { queue.post(work.id, work.entries) });
        Ok(())
    }

    unsafe fn post_send(
        &mut self,
        link: LinkId,
        batch: &mut Batch,
        urgency: Urgency,
        notices: &mut Notices,
    ) -> Result<()> {
        for work in batch.iter() {
            // SAFETY: by our contract.
            let area = unsafe { Area::of(&work) };
            if urgency == Urgency::NextPoll {
                self.deferred.push((
                    link,
                    Work {
                        id: work.id,
                        action: work.action,
                        flags: work.flags,
                        entries: &[],
                    },
                    area,
                ));
            } else {
                self.node.post_send(link, &work, area, &mut self.sockets)?;
            }
        }
        match urgency {
            Urgency::Now => self.call(notices, |node, turn| node.flush(link, turn)),
            Urgency::NextPoll => Ok(()),
        }
    }

    #[inline]
    fn poll(&mut self, notices: &mut Notices) -> Result<()> {
        while let Some((link, work, area)) = self.deferred.pop() {
            self.node.post_send(link, &work, area, &mut self.sockets)?;
            self.call(notices, |node, turn| node.flush(link, turn))?;
        }
        self.make_progress(notices);
        Ok(())
    }

    fn ready(&mut self, readiness: Readiness, _: Instant, _: &mut Notices) {
        if readiness.key == AddressWatch::KEY {
            self.address_watch.iter().for_each(AddressWatch::drain);
            self.addresses_changed = true;
            // In case this is the background thread, and that is in another network namespace.
            self.sockets.reactor.ring();
        } else if let Some(member) = self.sockets.members.get_mut(readiness.key as usize) {
            member.is_ready = true;
            // Only reading is asked about, so this is an error: something has bounced.
            if readiness.writable {
                member.port.note_trouble();
            }
        }
    }

    fn advance(&mut self, now: Instant, notices: &mut Notices) {
        if self.addresses_changed && self.sockets.network.is_current() {
            self.addresses_changed = false;
            self.follow_addresses(notices);
        }
        self.timers_are_due = self.node.next_timer().is_some_and(|due| due <= now);
    }

    fn next_timer(&self) -> Option<Instant> {
        self.node.next_timer()
    }

    fn arm(&mut self) -> Result<bool> {
        let owes_nothing = self.node.acknowledge_all(&mut self.sockets);
        self.sockets.flush();
        Ok(owes_nothing
            && self.deferred.is_empty()
            && !self.timers_are_due
            && !self.sockets.inbox.has_mail())
    }

    fn create_shared(&mut self, queue: SharedKey, _: &Domain, _: usize) -> Result<()> {
        self.node.shared.create(queue);
        Ok(())
    }

    fn close_shared(&mut self, queue: SharedKey) -> Release {
        let is_in_use = self.node.draws_on(queue);
        self.node.shared.close(queue, is_in_use)
    }

    fn recall_receives(&mut self, queue: ReceiveQueueId) -> Vec<WorkId> {
        (self.node.receives(queue)).map_or_else(|_| Vec::new(), ReceiveQueue::recall)
    }

    fn external(&mut self) -> Option<&mut dyn ExternalQueuePairs> {
        Some(self)
    }

    fn reaches_peer(&mut self, link: LinkId, peer: DatagramPeer) -> Result<bool> {
        Ok(self.node.knows_peer(link, peer))
    }
}

impl Drop for SocketProvider {
    fn drop(&mut self) {
        while let Some(&key) = self.listeners.keys().next() {
            self.remove_listener(key);
        }
    }
}
