//! The queues that the manager makes for an id, and the attributes that it moves them by.

use anyrdma_profiles::Verb;

use super::{Adapter, Step};
use crate::abi::*;
use crate::adapter::external;
use crate::adapter::transition::{RECEIVING, SENDING};
use crate::failure::{Errno, Failure, Outcome};
use crate::table::{Key, Shown};

/// 0.64 ms, for a sender that never gives up. Otherwise it is 655 ms, as Linux always asks.
const SHORT_PAUSE: u8 = 12;
const UNLIMITED: u8 = 7;

impl Adapter {
    /// The id's fields, and the domain to use: `pd`, or else the default.
    fn id_domain(
        &mut self,
        key: Key<rdma_cm_id>,
        pd: *mut ibv_pd,
    ) -> Outcome<(rdma_cm_id, *mut ibv_pd)> {
        let fields = self.id_fields(key)?;
        require!(
            !fields.verbs.is_null(),
            "the id has no device before it has an address"
        );
        let pd = if pd.is_null() { fields.pd } else { pd };
        require!(
            self.domains.get(pd)?.shown.context == fields.verbs,
            "the domain is not of the id's context, id->verbs"
        );
        Ok((fields, pd))
    }

    /// Keeps what a listener's requests are to have.
    pub fn set_template(
        &mut self,
        key: Key<rdma_cm_id>,
        pd: *mut ibv_pd,
        template: Option<ibv_qp_init_attr>,
    ) -> Outcome {
        let id = self.manager.ids.get(key)?;
        id.template = template.map(Shown::new);
        if !pd.is_null() {
            id.shown.pd = pd;
        }
        Ok(())
    }

    pub fn create_id_pair(
        &mut self,
        key: Key<rdma_cm_id>,
        asked: &mut ibv_qp_init_attr_ex,
    ) -> Outcome {
        let given = if asked.comp_mask & IBV_QP_INIT_ATTR_PD == 0 {
            std::ptr::null_mut()
        } else {
            asked.pd
        };
        let (fields, pd) = self.id_domain(key, given)?;
        require!(fields.qp.is_null(), "the id has a queue pair already");
        (asked.pd, asked.comp_mask) = (pd, asked.comp_mask | IBV_QP_INIT_ATTR_PD);
        if asked.srq.is_null() {
            asked.srq = fields.srq;
        }
        let made = self.equip(key, asked);
        if made.is_err() {
            self.destroy_id_pair(key)?;
        }
        made
    }

    fn equip(&mut self, key: Key<rdma_cm_id>, asked: &mut ibv_qp_init_attr_ex) -> Outcome {
        let receives = match self.shared_queues.find(asked.srq) {
            Some(_) => self.query_shared(asked.srq)?.max_wr,
            None => asked.cap.max_recv_wr,
        };
        if asked.recv_cq.is_null() {
            asked.recv_cq = self.create_id_queue(key, receives, |it| {
                (&mut it.recv_cq_channel, &mut it.recv_cq)
            })?;
        }
        if asked.send_cq.is_null() {
            asked.send_cq = self.create_id_queue(key, asked.cap.max_send_wr, |it| {
                (&mut it.send_cq_channel, &mut it.send_cq)
            })?;
        }
        let pair = self.create_pair(asked)?;
        let shown = &mut self.manager.ids.get(key)?.shown;
        (shown.qp, shown.pd) = (pair.pointer(), asked.pd);
        let states = if asked.qp_type == IBV_QPT_UD {
            IBV_QPS_RTS
        } else {
            IBV_QPS_INIT
        };
        self.move_id_pair(key, states)
    }

    fn create_id_queue(
        &mut self,
        key: Key<rdma_cm_id>,
        depth: u32,
        fields: impl Fn(&mut rdma_cm_id) -> (&mut *mut ibv_comp_channel, &mut *mut ibv_cq),
    ) -> Outcome<*mut ibv_cq> {
        let context = self.id_fields(key)?.verbs;
        let channel = self.create_channel(context)?.pointer();
        *fields(&mut self.manager.ids.get(key)?.shown).0 = channel;
        let asked = ibv_cq_init_attr_ex {
            cqe: depth.max(1),
            cq_context: key.pointer().cast(),
            channel,
            ..Default::default()
        };
        let cq = self.create_queue(context, &asked)?.pointer();
        *fields(&mut self.manager.ids.get(key)?.shown).1 = cq;
        Ok(cq)
    }

    /// With the completion queues and channels that were made for it.
    pub fn destroy_id_pair(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        use std::mem::take;
        let it = &mut *self.manager.ids.get(key)?.shown;
        let (qp, queues) = (
            take(&mut it.qp),
            [take(&mut it.send_cq), take(&mut it.recv_cq)],
        );
        let channels = [take(&mut it.send_cq_channel), take(&mut it.recv_cq_channel)];
        // The program may have destroyed any of them itself.
        if self.pairs.find(qp).is_some() {
            self.destroy_pair(qp.into())?;
        }
        queues
            .into_iter()
            .for_each(|cq| drop(self.destroy_queue(cq.into())));
        channels
            .into_iter()
            .for_each(|channel| drop(self.destroy_channel(channel.into())));
        Ok(())
    }

    pub fn create_id_shared(
        &mut self,
        key: Key<rdma_cm_id>,
        pd: *mut ibv_pd,
        asked: &mut ibv_srq_init_attr,
    ) -> Outcome {
        let (_, pd) = self.id_domain(key, pd)?;
        let srq = self
            .create_shared(pd, asked.srq_context, &mut asked.attr)?
            .pointer();
        let shown = &mut self.manager.ids.get(key)?.shown;
        (shown.srq, shown.pd) = (srq, pd);
        Ok(())
    }

    pub fn destroy_id_shared(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let srq = std::mem::take(&mut self.manager.ids.get(key)?.shown.srq);
        Key::given(srq).map_or(Ok(()), |srq| self.destroy_shared(srq))
    }

    /// The queue pair that an id moves by itself.
    pub(super) fn id_pair(&mut self, key: Key<rdma_cm_id>) -> Option<Key<ibv_qp>> {
        let qp = self.manager.ids.find(key)?.shown.qp;
        self.pairs.find(qp).map(|_| qp.into())
    }

    /// Takes that one, if there is one, through each state up to `last`.
    pub(super) fn move_id_pair(&mut self, key: Key<rdma_cm_id>, last: u32) -> Outcome {
        let Some(pair) = self.id_pair(key) else {
            return Ok(());
        };
        let remote = self
            .manager
            .ids
            .get(key)?
            .remote_ece
            .filter(|_| self.model.has(Verb::Ece));
        if let Some(ece) = remote {
            let wanted = ibv_ece {
                vendor_id: ece.vendor(),
                options: ece.options(),
                comp_mask: 0,
            };
            // Another vendor's options are ignored.
            let _ = self.pair_ece(pair.pointer(), Some(wanted));
        }
        (IBV_QPS_INIT..=last).try_for_each(|state| {
            let (attributes, mask) = self.pair_attributes(key, state)?;
            self.modify_pair(pair, &attributes, mask)
        })
    }

    /// `rdma_init_qp_attr`.
    pub fn pair_attributes(
        &mut self,
        key: Key<rdma_cm_id>,
        qp_state: u32,
    ) -> Outcome<(ibv_qp_attr, u32)> {
        let id = self.manager.ids.get(key)?;
        require!(
            !id.shown.verbs.is_null(),
            "the id has no device before it has an address"
        );
        let mut it = ibv_qp_attr {
            qp_state,
            port_num: 1,
            ..Default::default()
        };
        let (reads, link) = (id.reads.as_bytes(), id.link);
        if link.is_some() || self.model.is_iwarp() {
            let serves = if reads.1 > 0 {
                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
            } else {
                0
            };
            it.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | serves;
        }
        let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let mask = match (qp_state, id.is_datagram()) {
            (IBV_QPS_INIT..=IBV_QPS_RTS, _) if self.model.is_iwarp() => {
                IBV_QP_ACCESS_FLAGS | IBV_QP_PORT
            }
            (IBV_QPS_INIT, false) => place | IBV_QP_ACCESS_FLAGS,
            (IBV_QPS_INIT, true) => {
                it.qkey = RDMA_UDP_QKEY;
                place | IBV_QP_QKEY
            }
            (IBV_QPS_RTR, true) => 0,
            (IBV_QPS_RTS, true) => IBV_QP_SQ_PSN,
            (IBV_QPS_RTR | IBV_QPS_RTS, false) => {
                let steps = [
                    Step::Requested,
                    Step::Replied,
                    Step::Accepted,
                    Step::Established,
                ];
                id.expect(&steps, "after the peer's request or reply")?;
                let (source, destination) = id.source.zip(id.destination).ok_or(Errno::INVAL)?;
                let (timeout, never_gives_up) =
                    (id.ack_timeout, id.offer.receive_retries >= UNLIMITED);
                let settled = external(&mut self.provider)?.settled(link.ok_or(Errno::NOTCONN)?)?;
                it = ibv_qp_attr {
                    ah_attr: self.vector(source.ip(), destination.ip(), settled.class),
                    path_mtu: (settled.mtu / 128).max(2).ilog2(),
                    dest_qp_num: settled.number,
                    rq_psn: settled.receive_sequence,
                    sq_psn: settled.send_sequence,
                    max_rd_atomic: reads.0.min(self.model.outbound_reads),
                    max_dest_rd_atomic: reads.1.min(self.model.inbound_reads),
                    min_rnr_timer: if never_gives_up { SHORT_PAUSE } else { 0 },
                    timeout: timeout.unwrap_or(settled.timeout),
                    retry_cnt: settled.retries,
                    rnr_retry: settled.receive_retries,
                    ..it
                };
                if qp_state == IBV_QPS_RTR {
                    RECEIVING
                } else {
                    SENDING | IBV_QP_SQ_PSN
                }
            }
            _ => {
                return Err(Failure::new(
                    Errno::INVAL,
                    "qp_state must be set to INIT, RTR or RTS",
                ));
            }
        };
        Ok((it, mask | IBV_QP_STATE))
    }
}
