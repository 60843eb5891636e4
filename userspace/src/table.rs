//! The table of memory keys.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyrdma_core::process::PerProcess;

use crate::external;
use crate::region::Region;

type Shard = HashMap<u32, Arc<Region>>;

/// The keys of many domains, so that one of another domain is told from an unknown one.
pub struct KeyTable {
    /// Several, so that workers seldom meet.
    shards: Box<[Mutex<Shard>]>,
    /// A keyed hash of a counter: the keys a peer has seen say nothing of the others.
    secret: DefaultHasher,
    drawn: AtomicU64,
    is_repeatable: bool,
}

impl KeyTable {
    /// The one that this process uses.
    pub fn of_process() -> Arc<Self> {
        static TABLE: PerProcess<Arc<KeyTable>> = PerProcess::new(|| {
            Arc::new(KeyTable {
                shards: (0..64).map(|_| Mutex::default()).collect(),
                secret: RandomState::new().build_hasher(),
                drawn: AtomicU64::new(anyrdma_runtime::random()),
                is_repeatable: false,
            })
        });
        TABLE.clone()
    }

    /// One whose keys and addresses follow from `seed` alone.
    pub fn repeatable(seed: u64) -> Arc<Self> {
        Arc::new(Self {
            shards: Box::new([Mutex::default()]),
            secret: DefaultHasher::new(),
            drawn: AtomicU64::new(seed),
            is_repeatable: true,
        })
    }

    /// Where an allocator puts things differs from run to run. Only the alignment matters to a peer.
    pub(crate) fn public_address(&self, address: u64) -> u64 {
        const START: u64 = 0x7000_0000_0000;
        match self.is_repeatable {
            true => START + address % size_of::<u64>() as u64,
            false => address,
        }
    }

    /// The same for a new registration, which gets a place of its own.
    pub(crate) fn region_address(&self, address: u64) -> u64 {
        let place = self
            .is_repeatable
            .then(|| self.drawn.load(Ordering::Relaxed) % (1 << 20));
        self.public_address(address) + (place.unwrap_or(0) << 20)
    }

    pub(crate) fn insert(&self, region: &Arc<Region>) -> u32 {
        loop {
            let mut hasher = self.secret.clone();
            hasher.write_u64(self.drawn.fetch_add(1, Ordering::Relaxed));
            if let Some(key) = self.insert_at(hasher.finish() as u32, region) {
                return key;
            }
        }
    }

    /// Returns `key`, unless it is taken or reserved.
    pub(crate) fn insert_at(&self, key: u32, region: &Arc<Region>) -> Option<u32> {
        // iWARP reserves the keys whose index, the upper 24 bits, is 0.
        let is_usable = key >> 8 != 0 && key < external::FIRST_KEY;
        match self.shard(key).entry(key) {
            Entry::Vacant(place) if is_usable => Some(*place.insert_entry(region.clone()).key()),
            _ => None,
        }
    }

    pub(crate) fn shard(&self, key: u32) -> MutexGuard<'_, Shard> {
        let shard = &self.shards[key as usize & (self.shards.len() - 1)];
        shard.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for KeyTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("KeyTable").finish_non_exhaustive()
    }
}
