//! The device as verbs have it: its objects and their rules, on a provider that carries the data.

mod address;
mod completion;
mod context;
mod manager;
#[allow(unsafe_code)]
mod memory;
mod model;
mod notices;
mod progress;
mod queue_pair;
#[allow(unsafe_code)]
mod receive;
#[allow(unsafe_code)]
mod send;
mod shared;
mod transition;

use std::ops::Range;
use std::sync::Arc;

use anyrdma_backend_iwarp::UserIwarp;
use anyrdma_backend_roce::UserRoce;
use anyrdma_core::Device;
use anyrdma_engine::provider::{Batch, ExternalQueuePairs, LinkId, Notices, Provider};
use anyrdma_profiles::Protocol;
use anyrdma_runtime::Reactor;
use anyrdma_userspace::host::LocalAddress;
use anyrdma_userspace::launch;
use rustc_hash::FxHashMap;
use slab::Slab;

pub use self::manager::{IdOption, Offer};
pub use self::memory::Registering;
pub use self::model::Model;
pub use self::progress::Rest;
pub use self::send::Draft;
use crate::abi::*;
use crate::failure::{Errno, Outcome};
use crate::settings::Settings;
use crate::table::{Key, Table};
use crate::tap;

pub struct Adapter {
    /// First, so that it lets go of the program's memory before anything else is dropped.
    provider: Box<dyn Provider>,
    reactor: Reactor,
    device: Arc<Device>,
    notices: Notices,
    batch: Batch,
    /// By link.
    owners: Vec<Owner>,
    /// The links to release before the lock is, once no notice can name them.
    abandoned: Vec<LinkId>,
    pace: progress::Pace,
    pub model: Model,
    gids: Vec<LocalAddress>,

    contexts: Table<ibv_context, context::Context>,
    domains: Table<ibv_pd, memory::Domain>,
    memory: memory::Memory,
    address_handles: Table<ibv_ah, address::Handle>,
    channels: Table<ibv_comp_channel, completion::CompletionChannel>,
    queues: Table<ibv_cq, completion::CompletionQueue>,
    shared_queues: Table<ibv_srq, shared::SharedQueue>,
    /// By the provider's keys for them.
    shared_keys: Slab<Key<ibv_srq>>,
    pairs: Table<ibv_qp, queue_pair::QueuePair>,
    numbers: FxHashMap<u32, Key<ibv_qp>>,
    blocks: Vec<Range<u32>>,
    /// The numbers that have yet to be tried in this round of the blocks.
    fresh_numbers: Vec<u32>,
    manager: manager::Manager,
    /// How many events the program has taken and not acknowledged, by the address of their object.
    unacknowledged: FxHashMap<usize, i64>,
    /// Tells an object from an earlier one at the same address.
    serial: u64,
}

/// Whose a link is. On iWARP an id and its queue pair have the same.
#[derive(Clone, Copy, Default)]
struct Owner {
    pair: Option<Key<ibv_qp>>,
    id: Option<Key<rdma_cm_id>>,
    is_abandoned: bool,
}

impl Adapter {
    pub fn new() -> Outcome<Self> {
        let settings = Settings::get()?;
        tap::install(settings)?;
        let reactor = Reactor::new()?;
        let mut provider = match settings.protocol {
            Protocol::Iwarp => UserIwarp::provider(&reactor),
            Protocol::Roce | Protocol::Infiniband => UserRoce::provider(&reactor),
        };
        let device = provider.devices()?.pop().ok_or(Errno::NODEV)?;
        Ok(Self {
            model: Model::new(settings, &device.plain_capabilities),
            gids: launch::gid_table(),
            provider,
            reactor,
            device,
            notices: Notices::new(),
            batch: Batch::default(),
            owners: Vec::new(),
            abandoned: Vec::new(),
            pace: progress::Pace::new(),
            contexts: Table::default(),
            domains: Table::default(),
            memory: memory::Memory::default(),
            address_handles: Table::default(),
            channels: Table::default(),
            queues: Table::default(),
            shared_queues: Table::default(),
            shared_keys: Slab::new(),
            pairs: Table::default(),
            numbers: FxHashMap::default(),
            blocks: Vec::new(),
            fresh_numbers: Vec::new(),
            manager: manager::Manager::default(),
            unacknowledged: FxHashMap::default(),
            serial: 0,
        })
    }

    /// Whether the object at this address has events that its destruction must wait for. One that is in
    /// use is refused at once instead.
    pub fn has_unacknowledged(&mut self, address: usize) -> bool {
        let pointer = std::ptr::without_provenance_mut::<()>(address);
        self.unacknowledged
            .get(&address)
            .is_some_and(|&count| count > 0)
            && self
                .queues
                .find(pointer.cast())
                .is_none_or(|it| it.users == 0)
            && self
                .shared_queues
                .find(pointer.cast())
                .is_none_or(|it| it.users == 0)
    }

    pub fn acknowledge(&mut self, address: usize, count: u32) -> Outcome {
        let left = self.count_events(address, -i64::from(count));
        require!(left >= 0, "more events are acknowledged than were taken");
        Ok(())
    }

    fn expect_acknowledgement(&mut self, address: usize) {
        self.count_events(address, 1);
    }

    fn count_events(&mut self, address: usize, change: i64) -> i64 {
        let count = self.unacknowledged.remove(&address).unwrap_or(0) + change;
        if count != 0 {
            self.unacknowledged.insert(address, count);
        }
        count
    }

    fn owner(&mut self, link: LinkId) -> &mut Owner {
        if link.index() >= self.owners.len() {
            self.owners.resize(link.index() + 1, Owner::default());
        }
        &mut self.owners[link.index()]
    }

    /// Has a link released before the program can see anything more.
    fn abandon(&mut self, link: Option<LinkId>) {
        if let Some(link) = link
            && !std::mem::replace(&mut self.owner(link).is_abandoned, true)
        {
            self.abandoned.push(link);
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

/// Only the InfiniBand family has them.
fn external(provider: &mut Box<dyn Provider>) -> Outcome<&mut dyn ExternalQueuePairs> {
    Ok(provider.external().ok_or(Errno::OPNOTSUPP)?)
}
