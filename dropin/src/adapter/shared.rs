//! Shared receive queues.

use std::ffi::c_void;
use std::sync::Arc;

use anyrdma_engine::provider::{ReceiveQueueId, SharedKey};
use anyrdma_profiles::{Quirk, Verb};
use slab::Slab;

use super::Adapter;
use super::memory::Region;
use super::notices::Ticket;
use super::receive::Receive;
use crate::abi::*;
use crate::failure::{Outcome, within};
use crate::table::{Key, Shown};

pub struct SharedQueue {
    pub shown: Shown<whole_ibv_srq>,
    pub key: SharedKey,
    attributes: ibv_srq_attr,
    /// Messages may finish out of order.
    pub receives: Slab<Receive>,
    /// The queue pairs that draw on it.
    pub users: usize,
}

impl SharedQueue {
    pub(super) fn uses(&self, region: &Arc<Region>) -> bool {
        self.receives
            .iter()
            .any(|(_, receive)| receive.uses(region))
    }
}

impl Adapter {
    pub fn create_shared(
        &mut self,
        pd: *mut ibv_pd,
        srq_context: *mut c_void,
        asked: &mut ibv_srq_attr,
    ) -> Outcome<Key<ibv_srq>> {
        self.model
            .offer(Verb::SharedReceives, "shared receive queues")?;
        self.check_shared_depth(asked.max_wr)?;
        within(
            "max_sge",
            asked.max_sge,
            "max_srq_sge",
            self.model.shared_segments,
        )?;
        asked.max_sge = asked.max_sge.max(1);
        let (domain, key) = (
            self.domains.get(pd)?,
            SharedKey(self.shared_keys.vacant_key() as u32),
        );
        self.provider
            .create_shared(key, &domain.domain, asked.max_wr as usize)?;
        domain.users += 1;
        let srq = ibv_srq {
            context: domain.shown.context,
            srq_context,
            pd,
            handle: key.0,
        };
        let queue = SharedQueue {
            shown: Shown::new(whole_ibv_srq {
                srq,
                ..Default::default()
            }),
            key,
            attributes: ibv_srq_attr {
                srq_limit: 0,
                ..*asked
            },
            receives: Slab::new(),
            users: 0,
        };
        self.shared_keys.insert(queue.shown.key());
        Ok(self.shared_queues.add(queue.shown.key(), queue))
    }

    fn check_shared_depth(&self, depth: u32) -> Outcome {
        require!(depth > 0, "max_wr is 0");
        let most =
            self.model.shared_depth - u32::from(self.model.has_quirk(Quirk::SharedDepthOneShort));
        within("max_wr", depth, "the device's limit", most)
    }

    pub fn query_shared(&mut self, srq: *mut ibv_srq) -> Outcome<ibv_srq_attr> {
        Ok(self.shared_queues.get(srq)?.attributes)
    }

    pub fn modify_shared(&mut self, srq: *mut ibv_srq, asked: &ibv_srq_attr, mask: u32) -> Outcome {
        let queue = self.shared_queues.get(srq)?;
        let (mut new, posted) = (queue.attributes, queue.receives.len());
        if mask & IBV_SRQ_MAX_WR != 0 {
            self.check_shared_depth(asked.max_wr)?;
            within(
                "the count of posted receives",
                posted,
                "max_wr",
                asked.max_wr as usize,
            )?;
            new.max_wr = asked.max_wr;
        }
        if mask & IBV_SRQ_LIMIT != 0 {
            new.srq_limit = asked.srq_limit;
        }
        within("srq_limit", new.srq_limit, "max_wr", new.max_wr)?;
        self.shared_queues.get(srq)?.attributes = new;
        Ok(())
    }

    pub fn destroy_shared(&mut self, key: Key<ibv_srq>) -> Outcome {
        let users = self.shared_queues.get(key)?.users;
        require!(BUSY unless users == 0, "a queue pair still draws on the shared queue");
        let queue = self.shared_queues.remove(key)?;
        // With no queue pair, no link has any of its memory.
        let _ = self.provider.close_shared(queue.key);
        self.shared_keys.remove(queue.key.0 as usize);
        self.retract(queue.shown.srq.context, key.0);
        self.leave_domain(queue.shown.srq.pd);
        Ok(())
    }

    #[inline]
    pub fn post_shared(&mut self, srq: *mut ibv_srq, wr_id: u64, list: &[ibv_sge]) -> Outcome {
        let queue = self.shared_queues.get(srq)?;
        let ibv_srq_attr {
            max_wr, max_sge, ..
        } = queue.attributes;
        require!(NOMEM unless queue.receives.len() < max_wr as usize, "the shared queue's {max_wr} places are taken");
        within("num_sge", list.len(), "max_sge", max_sge as usize)?;
        let (key, place, pd) = (
            queue.key,
            queue.receives.vacant_key() as u32,
            queue.shown.srq.pd,
        );
        let receive = self.receive(pd, wr_id, list);
        self.lend(
            ReceiveQueueId::Shared(key),
            Ticket::Shared(key, place),
            &receive,
        )?;
        self.shared_queues.get(srq)?.receives.insert(receive);
        Ok(())
    }

    /// Takes out a receive that a message has used.
    #[inline]
    pub(super) fn take_shared(&mut self, key: SharedKey, place: u32) -> Option<Receive> {
        let srq = *self.shared_keys.get(key.0 as usize)?;
        let queue = self.shared_queues.find(srq)?;
        let receive = queue.receives.try_remove(place as usize);
        if queue.receives.len() < queue.attributes.srq_limit as usize {
            queue.attributes.srq_limit = 0;
            let context = queue.shown.srq.context;
            self.raise(context, srq.0, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        receive
    }
}
