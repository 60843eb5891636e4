//! Making, failing and destroying queue pairs.

use std::fmt::Display;
use std::net::SocketAddr;

use anyrdma_engine::provider::{LinkId, SharedKey};
use anyrdma_profiles::{Quirk, Verb};

use super::receive::Receives;
use super::send::{Draft, SendQueue};
use super::{Adapter, external};
use crate::abi::*;
use crate::c::tables;
use crate::failure::{Errno, Failure, Outcome, report, within};
use crate::neighbours;
use crate::table::{Key, Shown};

/// The operations that `ibv_wr_*` can build: one bit for each opcode up to a send that invalidates.
const BUILDABLE: u64 = (1 << (IBV_WR_SEND_WITH_INV + 1)) - 1;

pub struct QueuePair {
    pub shown: Shown<ibv_qp_ex>,
    /// It changes at a reset too.
    pub serial: u64,
    /// All that has been set, with the true state. The program's structure has the one that it last heard of.
    pub attributes: ibv_qp_attr,
    pub signals_all: bool,
    pub shared: Option<SharedKey>,
    /// From when it can receive until it fails.
    pub link: Option<LinkId>,
    /// The addresses, other than its home, at which it takes packets.
    pub held: Vec<SocketAddr>,
    pub sends: SendQueue,
    pub receives: Receives,
    /// What `ibv_wr_*` has built, if it was made for those.
    pub drafts: Option<Vec<Draft>>,
    pub ece: u32,
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        self.shown.qp.qp_num
    }

    pub fn state(&self) -> u32 {
        self.attributes.qp_state
    }

    pub fn is_datagram(&self) -> bool {
        self.shown.qp.qp_type == IBV_QPT_UD
    }

    /// Names the rule whose breach has the status or event called `outcome`.
    pub fn blame(&self, outcome: &str, rule: impl Display) {
        report(
            format_args!("{outcome} on queue pair {:#x}", self.number()),
            rule,
        );
    }
}

impl Adapter {
    /// Writes back the sizes that it got.
    pub fn create_pair(&mut self, asked: &mut ibv_qp_init_attr_ex) -> Outcome<Key<ibv_qp>> {
        let has = |bit| asked.comp_mask & bit != 0;
        let known =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        let is_plain =
            !has(!known) && (!has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || asked.create_flags == 0);
        let is_extended = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        match asked.qp_type {
            IBV_QPT_RC => {}
            IBV_QPT_UD => self.model.offer(Verb::Datagrams, "UD queue pairs")?,
            _ => return Err(Failure::new(Errno::OPNOTSUPP, "queue pairs are RC or UD")),
        }
        require!(OPNOTSUPP unless is_plain, "a queue pair has no creation flags or offloads");
        require!(
            has(IBV_QP_INIT_ATTR_PD),
            "a queue pair needs a protection domain"
        );
        require!(
            OPNOTSUPP unless !is_extended || asked.send_ops_flags & !BUILDABLE == 0,
            "there is no segmentation offload, atomic write or flush"
        );
        let ibv_qp_init_attr_ex {
            pd,
            send_cq,
            recv_cq,
            srq,
            ..
        } = *asked;
        let context = self.domains.get(pd)?.shown.context;
        let mut contexts = vec![
            self.queues.get(send_cq)?.shown.cq.context,
            self.queues.get(recv_cq)?.shown.cq.context,
        ];
        let mut shared = None;
        if !srq.is_null() {
            let queue = self.shared_queues.get(srq)?;
            contexts.push(queue.shown.srq.context);
            shared = Some(queue.key);
            (asked.cap.max_recv_wr, asked.cap.max_recv_sge) = (0, 0);
        }
        require!(
            contexts.iter().all(|&it| it == context),
            "its queues and its domain are of different contexts"
        );
        self.fit(&mut asked.cap)?;
        let (qp_num, serial) = (self.free_number()?, self.next_serial());

        self.domains.get(pd)?.users += 1;
        self.queues.get(send_cq)?.users += 1;
        self.queues.get(recv_cq)?.users += 1;
        if let Some(queue) = self.shared_queues.find(srq) {
            queue.users += 1;
        }
        let qp = ibv_qp {
            context,
            qp_context: asked.qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            handle: qp_num,
            qp_num,
            state: IBV_QPS_RESET,
            qp_type: asked.qp_type,
        };
        let pair = QueuePair {
            shown: Shown::new(ibv_qp_ex {
                qp,
                ..tables::queue_pair()
            }),
            serial,
            attributes: self.first_attributes(asked.cap),
            signals_all: asked.sq_sig_all != 0,
            shared,
            link: None,
            held: Vec::new(),
            sends: SendQueue::default(),
            receives: Receives::default(),
            drafts: is_extended.then(Vec::new),
            ece: (self.model.profile.and_then(|it| it.ece_options)).map_or(0, |it| it.value),
        };
        self.numbers.insert(qp_num, pair.shown.key());
        Ok(self.pairs.add(pair.shown.key(), pair))
    }

    /// iWARP has no state before the one in which receives are posted.
    pub(super) fn first_attributes(&self, cap: ibv_qp_cap) -> ibv_qp_attr {
        let qp_state = if self.model.is_iwarp() {
            IBV_QPS_INIT
        } else {
            IBV_QPS_RESET
        };
        ibv_qp_attr {
            qp_state,
            cap,
            ..Default::default()
        }
    }

    fn fit(&self, sizes: &mut ibv_qp_cap) -> Outcome {
        let model = &self.model;
        if model.has_quirk(Quirk::InlineCutSilently) {
            sizes.max_inline_data = sizes.max_inline_data.min(model.inline_data);
        }
        within(
            "max_send_wr",
            sizes.max_send_wr,
            "max_qp_wr",
            model.queue_depth,
        )?;
        within(
            "max_recv_wr",
            sizes.max_recv_wr,
            "max_qp_wr",
            model.queue_depth,
        )?;
        within(
            "max_send_sge",
            sizes.max_send_sge,
            "max_sge",
            model.segments,
        )?;
        within(
            "max_recv_sge",
            sizes.max_recv_sge,
            "max_sge",
            model.segments,
        )?;
        within(
            "max_inline_data",
            sizes.max_inline_data,
            "the device's limit",
            model.inline_data,
        )?;
        for quirk in model.quirks() {
            if let Quirk::SendQueueInBytes { capacity, overhead } = quirk {
                let request = overhead + (16 * sizes.max_send_sge).max(sizes.max_inline_data + 4);
                let bytes = sizes.max_send_wr * request.next_multiple_of(64);
                within(
                    "the send queue's size in bytes",
                    bytes,
                    "the NIC's limit",
                    capacity,
                )?;
            }
        }
        // Every device has room for one entry, and for inline bytes in the place of the entries.
        sizes.max_send_sge = sizes.max_send_sge.max(1);
        sizes.max_recv_sge = sizes.max_recv_sge.max(sizes.max_recv_wr.min(1));
        let room = (sizes.max_send_sge * size_of::<ibv_sge>() as u32).min(model.inline_data);
        sizes.max_inline_data = sizes.max_inline_data.max(room);
        Ok(())
    }

    /// Numbers come round only after a block's worth, so that a late packet finds no new owner.
    pub(super) fn free_number(&mut self) -> Outcome<u32> {
        if self.fresh_numbers.is_empty() {
            let capacity: usize = self.blocks.iter().map(|block| block.len()).sum();
            if 2 * self.numbers.len() >= capacity {
                self.claim_block()?;
            }
            let all = self.blocks.iter().cloned().flatten().rev();
            self.fresh_numbers = all.filter(|it| !self.numbers.contains_key(it)).collect();
        }
        Ok(self.fresh_numbers.pop().ok_or(Errno::NOMEM)?)
    }

    fn claim_block(&mut self) -> Outcome {
        let mut failure = Failure::new(Errno::NOMEM, "every queue pair number is in use");
        for block in neighbours::blocks().filter(|block| !self.blocks.contains(block)) {
            let home = self.provider.external().zip(neighbours::home(block.start));
            match home.map(|(external, home)| external.hold(home, true).map_err(Failure::from)) {
                Some(Err(error)) if error.errno == Errno::ADDRINUSE => failure = error,
                Some(Err(error)) => {
                    let rule = error.rule.unwrap_or_default();
                    return Err(Failure::new(
                        error.errno,
                        format!("{rule}; loopback must be up"),
                    ));
                }
                _ => {
                    self.blocks.push(block);
                    return Ok(());
                }
            }
        }
        Err(failure)
    }

    /// Has a queue pair take packets at `address` until it is reset or destroyed.
    pub(super) fn hold_for(&mut self, key: Key<ibv_qp>, address: SocketAddr) -> Outcome {
        let pair = self.pairs.get(key)?;
        if neighbours::home(pair.number()) != Some(address) && !pair.held.contains(&address) {
            external(&mut self.provider)?.hold(address, true)?;
            pair.held.push(address);
        }
        Ok(())
    }

    pub fn destroy_pair(&mut self, key: Key<ibv_qp>) -> Outcome {
        self.stop_pair(key)?;
        let pair = self.pairs.remove(key)?;
        let qp = pair.shown.qp;
        self.numbers.remove(&qp.qp_num);
        self.retract(qp.context, key.0);
        self.leave_domain(qp.pd);
        for cq in [qp.send_cq, qp.recv_cq] {
            let queue = self.queues.get(cq)?;
            queue.users -= 1;
            if self.model.has_quirk(Quirk::DestroyDiscardsCompletions) {
                queue.discard(key);
            }
        }
        if let Some(queue) = self.shared_queues.find(qp.srq) {
            queue.users -= 1;
        }
        Ok(())
    }

    /// Ends its link at once, with no word of its work.
    pub(super) fn stop_pair(&mut self, key: Key<ibv_qp>) -> Outcome {
        let pair = self.pairs.get(key)?;
        let (link, held) = (pair.link.take(), std::mem::take(&mut pair.held));
        self.abandon(link);
        self.digest();
        for address in held {
            external(&mut self.provider)?.leave(address);
        }
        Ok(())
    }

    /// Moves it to the error state, which flushes its work.
    pub(super) fn fail_pair(&mut self, key: Key<ibv_qp>) {
        let Some(pair) = self.pairs.find(key) else {
            return;
        };
        let was = std::mem::replace(&mut pair.attributes.qp_state, IBV_QPS_ERR);
        let (context, is_shared) = (pair.shown.qp.context, pair.shared.is_some());
        let link = pair.link.take();
        self.abandon(link);
        self.flush_sends(key);
        self.flush_receives(key);
        if is_shared && was != IBV_QPS_ERR {
            self.raise(context, key.0, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    /// Fails as the NICs do that take no work to flush.
    pub(super) fn check_takes_work(&self, state: u32) -> Outcome {
        for quirk in self.model.quirks().filter(|_| state == IBV_QPS_ERR) {
            if let Quirk::RefusesWorkAfterError { errno, .. } = quirk {
                let rule = format!("{} takes no work in the error state", self.model.name());
                return Err(Failure::new(super::model::errno(errno), rule));
            }
        }
        Ok(())
    }

    pub fn query_pair(&mut self, qp: *mut ibv_qp) -> Outcome<(ibv_qp_attr, ibv_qp_init_attr)> {
        let pair = self.pairs.get(qp)?;
        pair.shown.qp.state = pair.state();
        let ibv_qp {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            qp_type,
            state,
            ..
        } = pair.shown.qp;
        let (cap, sq_sig_all) = (pair.attributes.cap, pair.signals_all.into());
        let sq_draining = (state == IBV_QPS_SQD && pair.sends.is_busy()).into();
        Ok((
            ibv_qp_attr {
                cur_qp_state: state,
                sq_draining,
                ..pair.attributes
            },
            ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap,
                qp_type,
                sq_sig_all,
            },
        ))
    }

    pub fn is_extended(&mut self, qp: *mut ibv_qp) -> Outcome<bool> {
        Ok(self.pairs.get(qp)?.drafts.is_some())
    }

    /// Sets the options to those of `wanted` that the NIC has, and returns them.
    pub fn pair_ece(&mut self, qp: *mut ibv_qp, wanted: Option<ibv_ece>) -> Outcome<ibv_ece> {
        /// Only mlx5 has any.
        const VENDOR: u32 = 0x15b3;
        let pair = self.pairs.get(qp)?;
        if !self.model.has(Verb::Ece) {
            return Err(Errno::OPNOTSUPP.into());
        }
        if let Some(wanted) = wanted {
            require!(
                wanted.vendor_id == VENDOR,
                "the options are another vendor's"
            );
            pair.ece &= wanted.options;
        }
        Ok(ibv_ece {
            vendor_id: VENDOR,
            options: pair.ece,
            comp_mask: 0,
        })
    }
}
