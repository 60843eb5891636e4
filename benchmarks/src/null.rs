//! A device that does nothing, so that what is left to measure is the library.
//!
//! Work completes as it is posted. A connection leads to the worker's own listener, or without one, back
//! to itself. No bytes move, but for the control channel's few.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use anyrdma::{
    Address, Capabilities, Device, Domain, Error, ErrorKind, Feature, LinkLayer, Options,
    RejectReason, Result, Step, Support, Transport,
};
use anyrdma_engine::provider::*;
use anyrdma_runtime::Runtime;
use anyrdma_userspace::Keys;

use crate::loops::SMALL;

/// A backend on that device.
pub struct Null(Runtime);

anyrdma_runtime::backend!(newtype Null);

impl Null {
    /// One with no connection.
    pub fn new() -> Result<Self> {
        let mut capabilities = Capabilities::default();
        for feature in [
            Feature::ExactLengths,
            Feature::PassiveSendsFirst,
            Feature::Fence,
        ] {
            capabilities.set(feature, Support::Native);
        }
        let limits = &mut capabilities.limits;
        (limits.connect_data, limits.accept_data) = (SMALL, SMALL);
        (limits.message_size, limits.transfer_size) = (1 << 30, 1 << 30);
        (limits.send_depth, limits.receive_depth, limits.segments) = (1024, 1024, 4);
        (limits.outbound_reads, limits.inbound_reads) = (16, 16);
        capabilities.behaviour.completion_means_delivery = true;
        let device = Device::new(Transport::Custom, "null", LinkLayer::Socket, capabilities);
        Runtime::new(|_| NullDevice {
            device: Arc::new(device),
            listener: None,
            links: Vec::new(),
            completions: Vec::new(),
        })
        .map(Self)
    }
}

struct NullDevice {
    device: Arc<Device>,
    listener: Option<ListenerKey>,
    /// Each link's peer, and its receives with their addresses.
    links: Vec<(LinkId, VecDeque<(WorkId, u64)>)>,
    completions: Vec<WorkCompletion>,
}

impl NullDevice {
    fn add_link(&mut self) -> (LinkId, Ends) {
        let link = LinkId(self.links.len() as u32);
        self.links.push((link, VecDeque::new()));
        let address = Address::from(SocketAddr::from(([127, 0, 0, 1], 1)));
        let (device, local, peer) = (self.device.clone(), address, address);
        (
            link,
            Ends {
                device,
                local,
                peer,
            },
        )
    }
}

fn heard(handshake: &Handshake<'_>) -> PeerHandshake {
    PeerHandshake {
        data: handshake.data.to_vec(),
        ..Default::default()
    }
}

// SAFETY: it touches memory only within the call that lends the source, while the target is a posted
// receive or a control block, which its owner keeps until the link is released.
unsafe impl Provider for NullDevice {
    fn progress(&self) -> Progress {
        Progress::Device
    }

    fn transport(&self) -> Transport {
        Transport::Custom
    }

    fn devices(&mut self) -> Result<Vec<Arc<Device>>> {
        Ok(vec![self.device.clone()])
    }

    fn route(&mut self, _: &Address, _: &Options) -> Result<Arc<Device>> {
        Ok(self.device.clone())
    }

    fn open_domain(&mut self, _: &Device) -> Result<Domain> {
        Ok(Keys::open_domain(self.device.clone()))
    }

    fn listen(&mut self, key: ListenerKey, address: &Address, _: &Options) -> Result<Address> {
        self.listener = Some(key);
        Ok(address.with_port(1))
    }

    fn close_listener(&mut self, _: ListenerKey) {
        self.listener = None;
    }

    fn resolve(
        &mut self,
        _: &Address,
        _: &Options,
        _: Instant,
        notices: &mut Notices,
    ) -> Result<LinkId> {
        let (link, ends) = self.add_link();
        notices.push(Notice::Resolved(link, Box::new(ends)));
        Ok(link)
    }

    fn create_queues(&mut self, _: LinkId, _: &QueueRequest<'_>) -> Result<usize> {
        Ok(SMALL)
    }

    fn connect(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()> {
        if self.listener.is_none() {
            notices.push(Notice::Established(link, None));
            return Ok(());
        }
        let (peer, ends) = self.add_link();
        (self.links[link.index()].0, self.links[peer.index()].0) = (peer, link);
        notices.push(Notice::Request(
            peer,
            self.listener,
            Box::new((ends, heard(handshake))),
        ));
        Ok(())
    }

    fn accept(
        &mut self,
        link: LinkId,
        handshake: &Handshake<'_>,
        notices: &mut Notices,
    ) -> Result<()> {
        let reply = Some(Box::new(heard(handshake)));
        notices.push(Notice::Established(link, None));
        notices.push(Notice::Established(self.links[link.index()].0, reply));
        Ok(())
    }

    fn reject(&mut self, _: LinkId, _: RejectReason, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn disconnect(&mut self, link: LinkId, _: &[u8], notices: &mut Notices) -> Result<()> {
        let cause = || Error::new(ErrorKind::PeerDisconnected, Step::Transfer, "disconnected");
        notices.extend([link, self.links[link.index()].0].map(|end| Notice::Ended(end, cause())));
        Ok(())
    }

    fn release(&mut self, link: LinkId, notices: &mut Notices) -> Release {
        // Its peer's work then goes nowhere.
        let peer = self.links[link.index()].0;
        (self.links[peer.index()].0, self.links[link.index()].1) = (peer, VecDeque::new());
        notices.extend(self.completions.drain(..).map(Notice::Completed));
        Release::Freed
    }

    unsafe fn post_receive(&mut self, queue: ReceiveQueueId, batch: &mut Batch) -> Result<()> {
        if let ReceiveQueueId::Own(link) = queue {
            let receives = batch.iter().map(|work| (work.id, work.entries[0].address));
            self.links[link.index()].1.extend(receives);
        }
        Ok(())
    }

    unsafe fn post_send(
        &mut self,
        link: LinkId,
        batch: &mut Batch,
        _: Urgency,
        _: &mut Notices,
    ) -> Result<()> {
        let peer = self.links[link.index()].0;
        for work in batch.iter() {
            let source = work.entries.first().copied().unwrap_or_default();
            let done = |id, length| WorkCompletion {
                id,
                shared_by: None,
                length,
                detail: Detail::None,
                is_solicited: false,
            };
            let target = match work.action {
                Action::Send { .. } => {
                    (self.links[peer.index()].1.pop_front()).map(|(id, address)| {
                        self.completions.push(done(id, source.length));
                        address
                    })
                }
                Action::Write { target, .. } => Some(target.address()),
                _ => None,
            };
            if let Some(target) = target.filter(|_| peer != link && source.length < SMALL as u32) {
                let at = |address| std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
                // SAFETY: as for the trait. Nothing but the control channel sends so little.
                unsafe { at(target).copy_from(at(source.address), source.length as usize) };
            }
            if work.flags.contains(Flags::SIGNALLED) {
                self.completions.push(done(work.id, 0));
            }
        }
        Ok(())
    }

    fn poll(&mut self, notices: &mut Notices) -> Result<()> {
        (self.completions.iter()).for_each(|&done| notices.push(Notice::Completed(done)));
        self.completions.clear();
        Ok(())
    }

    fn ready(&mut self, _: Readiness, _: Instant, _: &mut Notices) {}

    fn arm(&mut self) -> Result<bool> {
        Ok(self.completions.is_empty())
    }
}
