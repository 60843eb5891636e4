//! Receives, from their posting to their completion.

use std::collections::VecDeque;
use std::sync::Arc;

use anyrdma_core::Rights;
use anyrdma_engine::provider::{Detail, LinkId, ReceiveQueueId, WorkCompletion, WorkId};
use anyrdma_userspace::Area;

use super::Adapter;
use super::completion::Entry;
use super::memory::{Region, Scatter};
use super::notices::{Ticket, status_name};
use crate::abi::*;
use crate::failure::{Outcome, within};
use crate::table::Key;

const DEREGISTERED: &str = "a receive's memory was deregistered before its message came";

pub type Receives = VecDeque<Receive>;

pub struct Receive {
    wr_id: u64,
    /// Or the rule that its memory breaks. A device notices that only when a message comes.
    scatter: Result<Scatter, String>,
}

impl Receive {
    pub(super) fn uses(&self, region: &Arc<Region>) -> bool {
        self.scatter
            .as_ref()
            .is_ok_and(|scatter| scatter.uses(region))
    }
}

impl Adapter {
    #[inline]
    pub fn post_receive(&mut self, key: Key<ibv_qp>, wr_id: u64, list: &[ibv_sge]) -> Outcome {
        let pair = self.pairs.get(key)?;
        let (sizes, state, pd) = (pair.attributes.cap, pair.state(), pair.shown.qp.pd);
        require!(
            pair.shared.is_none(),
            "the queue pair takes its receives from a shared queue"
        );
        require!(
            state != IBV_QPS_RESET,
            "the queue pair is in RESET, and receives need INIT"
        );
        let depth = sizes.max_recv_wr;
        require!(NOMEM unless pair.receives.len() < depth as usize, "the receive queue's {depth} places are taken");
        within(
            "num_sge",
            list.len(),
            "max_recv_sge",
            sizes.max_recv_sge as usize,
        )?;
        let link = pair.link;
        self.check_takes_work(state)?;
        let receive = self.receive(pd, wr_id, list);
        if let Some(link) = link {
            self.lend(ReceiveQueueId::Own(link), Ticket::Receive(link), &receive)?;
        }
        self.pairs.get(key)?.receives.push_back(receive);
        if state == IBV_QPS_ERR {
            self.flush_receives(key);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn receive(&self, pd: *mut ibv_pd, wr_id: u64, list: &[ibv_sge]) -> Receive {
        let scatter = self.memory.scatter(pd, list, Rights::LOCAL_WRITE);
        Receive { wr_id, scatter }
    }

    /// The caller keeps the receive in its queue until it completes, is recalled, or its link is abandoned.
    #[inline]
    pub(super) fn lend(
        &mut self,
        queue: ReceiveQueueId,
        ticket: Ticket,
        receive: &Receive,
    ) -> Outcome {
        self.batch.clear();
        let entries = receive
            .scatter
            .as_ref()
            .map_or(&[Area::FORBIDDEN][..], |it| &it.entries);
        self.batch.add(ticket.into(), None, entries);
        // SAFETY: the memory is registered for writing, and a deregistration ends the loan.
        Ok(unsafe { self.provider.post_receive(queue, &mut self.batch) }?)
    }

    /// Gives a queue pair its link, and the link the receives that have waited for it.
    pub(super) fn attach(&mut self, key: Key<ibv_qp>, link: LinkId) -> Outcome {
        self.owner(link).pair = Some(key);
        self.pairs.get(key)?.link = Some(link);
        self.lend_own(key, |_| {})
    }

    /// Lends afresh, after `change`, those of a queue pair's own receives in which no message has begun.
    fn lend_own(&mut self, key: Key<ibv_qp>, change: impl Fn(&mut Receive)) -> Outcome {
        let pair = self.pairs.get(key)?;
        let (link, mut receives) = (pair.link, std::mem::take(&mut pair.receives));
        let is_running = pair.state() >= IBV_QPS_RTR;
        let recalled = link.map(|link| {
            self.provider
                .recall_receives(ReceiveQueueId::Own(link))
                .len()
        });
        let begun = recalled
            .filter(|_| is_running)
            .map_or(0, |count| receives.len().saturating_sub(count));
        let lent = receives.iter_mut().skip(begun).try_for_each(|receive| {
            change(receive);
            link.map_or(Ok(()), |link| {
                self.lend(ReceiveQueueId::Own(link), Ticket::Receive(link), receive)
            })
        });
        self.pairs.get(key)?.receives = receives;
        lent
    }

    /// The same for a shared queue. Returns their tickets, in the order of their use.
    pub(super) fn lend_shared(
        &mut self,
        key: Key<ibv_srq>,
        skipped: usize,
        change: impl Fn(&mut Receive),
    ) -> Outcome<Vec<WorkId>> {
        let queue = self.shared_queues.get(key)?;
        let (id, mut receives) = (
            ReceiveQueueId::Shared(queue.key),
            std::mem::take(&mut queue.receives),
        );
        let recalled = self.provider.recall_receives(id);
        let lent = recalled.iter().skip(skipped).try_for_each(|&ticket| {
            let ticket = Ticket::from(ticket);
            let receive = ticket
                .shared_place()
                .and_then(|place| receives.get_mut(place));
            receive.map_or(Ok(()), |receive| {
                change(receive);
                self.lend(id, ticket, receive)
            })
        });
        self.shared_queues.get(key)?.receives = receives;
        lent.map(|()| recalled)
    }

    /// Takes a region that has been deregistered out of the receives that wait for a message.
    pub(super) fn spoil_receives(&mut self, region: &Arc<Region>) {
        let spoil = |receive: &mut Receive| {
            if receive.uses(region) {
                receive.scatter = Err(DEREGISTERED.into());
            }
        };
        // These fail only for a link that has ended, which no longer has the memory.
        for key in self
            .pairs
            .keys_where(|pair| pair.receives.iter().any(|it| it.uses(region)))
        {
            let _ = self.lend_own(key, spoil);
        }
        for key in self.shared_queues.keys_where(|queue| queue.uses(region)) {
            let _ = self.lend_shared(key, 0, spoil);
        }
    }

    /// Fails the queue pairs that may be in the middle of a message to such a region.
    pub(super) fn stop_receiving_in(&mut self, region: &Arc<Region>) {
        let shared = self.shared_queues.keys_where(|queue| queue.uses(region));
        let is_hit = |pair: &super::queue_pair::QueuePair| {
            shared.contains(&pair.shown.qp.srq.into())
                || pair.receives.iter().any(|it| it.uses(region))
        };
        for key in self.pairs.keys_where(is_hit) {
            self.fail_fatally(
                key,
                IBV_EVENT_QP_FATAL,
                "memory was deregistered in the middle of a message",
            );
        }
        self.digest();
        self.spoil_receives(region);
    }

    #[inline]
    pub(super) fn deliver(&mut self, key: Key<ibv_qp>, receive: &Receive, done: WorkCompletion) {
        let Some(pair) = self.pairs.find(key) else {
            return;
        };
        let (wr_id, qp) = (receive.wr_id, pair.shown.qp);
        let mut completion = ibv_wc {
            wr_id,
            opcode: IBV_WC_RECV,
            byte_len: done.length,
            qp_num: qp.qp_num,
            src_qp: pair.attributes.dest_qp_num,
            slid: self.model.lid(),
            ..Default::default()
        };
        let mut immediate = None;
        match done.detail {
            Detail::Immediate(data) => immediate = Some(data),
            Detail::WriteImmediate(data) => {
                (completion.opcode, immediate) = (IBV_WC_RECV_RDMA_WITH_IMM, Some(data))
            }
            Detail::Routed(sender, data) => {
                (completion.src_qp, completion.wc_flags, immediate) = (sender, IBV_WC_GRH, data)
            }
            Detail::Invalidated(key) => {
                (completion.wc_flags, completion.imm_data) = (IBV_WC_WITH_INV, key.0);
                // The provider has checked the key.
                let _ = self.memory.invalidate(qp.pd, key.0);
            }
            _ => {}
        }
        if let Some(data) = immediate {
            completion.wc_flags |= IBV_WC_WITH_IMM;
            completion.imm_data = data.to_be();
        }
        self.complete(
            qp.recv_cq,
            Entry::of_receive(key, completion),
            done.is_solicited,
        );
    }

    /// A message did not fit `receive`, for the reason `rule` unless its memory is at fault.
    #[cold]
    pub(super) fn fail_receive(&mut self, key: Key<ibv_qp>, receive: &Receive, rule: &str) {
        let (status, rule) = match &receive.scatter {
            Ok(_) => (IBV_WC_LOC_LEN_ERR, rule),
            Err(rule) => (IBV_WC_LOC_PROT_ERR, &**rule),
        };
        if let Some(pair) = self.pairs.find(key) {
            pair.blame(status_name(status), rule);
        }
        self.retire_receive(key, receive, status);
        self.fail_pair(key);
    }

    pub(super) fn flush_receives(&mut self, key: Key<ibv_qp>) {
        while let Some(receive) = self
            .pairs
            .find(key)
            .and_then(|pair| pair.receives.pop_front())
        {
            self.retire_receive(key, &receive, IBV_WC_WR_FLUSH_ERR);
        }
    }

    fn retire_receive(&mut self, key: Key<ibv_qp>, receive: &Receive, status: u32) {
        if let Some(qp) = self.pairs.find(key).map(|pair| pair.shown.qp) {
            let (wr_id, opcode, qp_num) = (receive.wr_id, IBV_WC_RECV, qp.qp_num);
            let completion = ibv_wc {
                wr_id,
                status,
                opcode,
                qp_num,
                ..Default::default()
            };
            self.complete(qp.recv_cq, Entry::of_receive(key, completion), false);
        }
    }
}
