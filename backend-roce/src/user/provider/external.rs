//! What a program that is written to libibverbs needs beyond the engine's links.

use std::collections::btree_map::Entry;
use std::net::SocketAddr;

use anyrdma_core::{DatagramPeer, Result, Step};
use anyrdma_engine::provider::{
    Advertised, Destination, ExternalQueuePairs, LinkId, Notices, QueuePairChange, QueuePairSetup,
    Settled,
};

use super::SocketProvider;

/// An address that the user holds.
#[derive(Default)]
pub struct Held {
    count: usize,
    pub is_busy: bool,
}

impl ExternalQueuePairs for SocketProvider {
    fn hold(&mut self, address: SocketAddr, is_busy: bool) -> Result<()> {
        self.sockets.join(address.into(), Step::Prepare)?;
        let held = self.held.entry(address.into()).or_default();
        held.count += 1;
        held.is_busy |= is_busy;
        self.node.believes_neighbours = true;
        self.review_sockets();
        Ok(())
    }

    fn leave(&mut self, address: SocketAddr) {
        if let Entry::Occupied(mut held) = self.held.entry(address.into()) {
            held.get_mut().count -= 1;
            if held.get().count == 0 {
                held.remove();
                self.review_sockets();
            }
        }
    }

    fn open_queue_pair(
        &mut self,
        pair: &QueuePairSetup<'_>,
        notices: &mut Notices,
    ) -> Result<LinkId> {
        self.call(notices, |node, turn| node.open_external(pair, turn))
    }

    fn modify_queue_pair(&mut self, link: LinkId, change: QueuePairChange) {
        self.node.modify_external(link, change);
    }

    fn name_destination(
        &mut self,
        link: LinkId,
        to: &Destination,
        key: u32,
    ) -> Result<DatagramPeer> {
        (self.node).name_destination(link, to, key, &mut self.sockets)
    }

    fn advertise(&mut self, link: LinkId, pair: &Advertised) -> Result<()> {
        self.node.advertise(link, pair)
    }

    fn settled(&mut self, link: LinkId) -> Result<Settled> {
        self.node.settled(link)
    }
}
