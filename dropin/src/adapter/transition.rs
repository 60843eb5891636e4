//! `ibv_modify_qp`.

use anyrdma_core::Rights;
use anyrdma_engine::provider::{ConnectionSetup, QueuePairChange, QueuePairSetup};

use super::{Adapter, external};
use crate::abi::*;
use crate::failure::{Errno, Failure, Outcome, within};
use crate::neighbours;
use crate::table::Key;

/// About a quarter of a second. A device answers in microseconds, but here the peer is a process that may
/// have to wait for a processor.
const SHORTEST_TIMEOUT: u8 = 16;
const LOW_24: u32 = 0xff_ffff;

/// What a connection needs for RTR, and for RTS.
pub const RECEIVING: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
pub const SENDING: u32 =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

/// By bit, without the `IBV_QP_`.
const ATTRIBUTES: [&str; 21] = [
    "STATE",
    "CUR_STATE",
    "EN_SQD_ASYNC_NOTIFY",
    "ACCESS_FLAGS",
    "PKEY_INDEX",
    "PORT",
    "QKEY",
    "AV",
    "PATH_MTU",
    "TIMEOUT",
    "RETRY_CNT",
    "RNR_RETRY",
    "RQ_PSN",
    "MAX_QP_RD_ATOMIC",
    "ALT_PATH",
    "MIN_RNR_TIMER",
    "SQ_PSN",
    "MAX_DEST_RD_ATOMIC",
    "PATH_MIG_STATE",
    "CAP",
    "DEST_QPN",
];

pub fn state_name(state: u32) -> &'static str {
    let names = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
    names.get(state as usize).unwrap_or(&"an unknown state")
}

fn attribute_names(mask: u32) -> String {
    let name = |bit: usize| {
        ATTRIBUTES
            .get(bit)
            .map_or(format!("bit {bit}"), |it| format!("IBV_QP_{it}"))
    };
    Vec::from_iter((0..32).filter(|bit| mask >> bit & 1 == 1).map(name)).join(", ")
}

/// The attributes that InfiniBand requires and allows in a move, if it allows the move.
fn attributes_of(from: u32, to: u32, is_datagram: bool) -> Option<(u32, u32)> {
    let access = if is_datagram {
        IBV_QP_QKEY
    } else {
        IBV_QP_ACCESS_FLAGS
    };
    let connected = |mask| if is_datagram { 0 } else { mask };
    let place = IBV_QP_PKEY_INDEX | IBV_QP_PORT | access;
    let running = IBV_QP_CUR_STATE
        | access
        | connected(IBV_QP_ALT_PATH | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE);
    Some(match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (place, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, place),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            connected(RECEIVING),
            IBV_QP_PKEY_INDEX | access | connected(IBV_QP_ALT_PATH),
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | connected(SENDING), running),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) | (IBV_QPS_SQD, IBV_QPS_SQD) => (0, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        _ => return None,
    })
}

fn merge(old: ibv_qp_attr, new: &ibv_qp_attr, mask: u32) -> ibv_qp_attr {
    let mut merged = old;
    macro_rules! take {
        ($($bit:ident $field:ident,)*) => { $(if mask & $bit != 0 { merged.$field = new.$field })* };
    }
    take! {
        IBV_QP_STATE qp_state, IBV_QP_EN_SQD_ASYNC_NOTIFY en_sqd_async_notify,
        IBV_QP_ACCESS_FLAGS qp_access_flags, IBV_QP_PKEY_INDEX pkey_index, IBV_QP_PORT port_num,
        IBV_QP_QKEY qkey, IBV_QP_AV ah_attr, IBV_QP_PATH_MTU path_mtu, IBV_QP_TIMEOUT timeout,
        IBV_QP_RETRY_CNT retry_cnt, IBV_QP_RNR_RETRY rnr_retry, IBV_QP_RQ_PSN rq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic, IBV_QP_MIN_RNR_TIMER min_rnr_timer, IBV_QP_SQ_PSN sq_psn,
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic, IBV_QP_DEST_QPN dest_qp_num,
    }
    merged.rq_psn &= LOW_24;
    merged.sq_psn &= LOW_24;
    merged
}

impl Adapter {
    pub fn modify_pair(&mut self, key: Key<ibv_qp>, asked: &ibv_qp_attr, mask: u32) -> Outcome {
        let pair = self.pairs.get(key)?;
        let (from, is_datagram) = (pair.state(), pair.is_datagram());
        let mut new = merge(pair.attributes, asked, mask);
        let to = new.qp_state;
        require!(
            mask & IBV_QP_CUR_STATE == 0 || asked.cur_qp_state == from,
            "cur_qp_state is {}, and the queue pair is in {}",
            state_name(asked.cur_qp_state),
            state_name(from)
        );
        if self.model.is_iwarp() {
            require!(to <= IBV_QPS_ERR, "there is no state {to}");
            // Its connection decides when it runs.
            if !matches!(to, IBV_QPS_RESET | IBV_QPS_ERR) {
                new.qp_state = from;
            }
        } else {
            self.check_move(from, &new, mask, is_datagram)?;
        }
        match (from, new.qp_state) {
            (_, IBV_QPS_RESET) => new = self.reset_pair(key)?,
            (_, IBV_QPS_ERR) => self.fail_pair(key),
            (IBV_QPS_INIT, IBV_QPS_RTR) => self.open_link(key, &new)?,
            _ => {}
        }
        let pair = self.pairs.get(key)?;
        (pair.attributes, pair.shown.qp.state) = (new, to);
        if let Some((external, link)) = self.provider.external().zip(pair.link) {
            let rights = Rights::from_bits_truncate(new.qp_access_flags);
            external.modify_queue_pair(link, QueuePairChange::Rights(rights));
            external.modify_queue_pair(link, QueuePairChange::Key(new.qkey));
            external.modify_queue_pair(link, QueuePairChange::NotReadyTimer(new.min_rnr_timer));
            if (from, to) == (IBV_QPS_RTR, IBV_QPS_RTS) {
                let sending = QueuePairChange::Sending {
                    sequence: new.sq_psn,
                    outbound_reads: new.max_rd_atomic.max(1),
                    timeout: if new.timeout == 0 {
                        0
                    } else {
                        new.timeout.max(SHORTEST_TIMEOUT)
                    },
                    retries: new.retry_cnt,
                    receive_retries: new.rnr_retry,
                };
                external.modify_queue_pair(link, sending);
            }
        }
        self.advance_sends(key);
        Ok(())
    }

    fn check_move(&self, from: u32, new: &ibv_qp_attr, mask: u32, is_datagram: bool) -> Outcome {
        let name = || format!("from {} to {}", state_name(from), state_name(new.qp_state));
        let illegal = || Failure::new(Errno::INVAL, format!("a queue pair cannot move {}", name()));
        let (required, allowed) =
            attributes_of(from, new.qp_state, is_datagram).ok_or_else(illegal)?;
        let (missing, extra) = (
            required & !mask,
            mask & !(required | allowed | IBV_QP_STATE),
        );
        require!(
            missing == 0,
            "the move {} needs {}",
            name(),
            attribute_names(missing)
        );
        require!(
            extra == 0,
            "the move {} does not take {}",
            name(),
            attribute_names(extra)
        );
        require!(OPNOTSUPP unless mask & IBV_QP_ALT_PATH == 0, "there are no alternate paths");
        require!(
            mask & IBV_QP_PORT == 0 || new.port_num == 1,
            "port_num is {}, and the device has port 1",
            new.port_num
        );
        require!(
            mask & IBV_QP_PATH_MTU == 0 || (IBV_MTU_256..=IBV_MTU_4096).contains(&new.path_mtu),
            "path_mtu is {}, which is no value of enum ibv_mtu",
            new.path_mtu
        );
        let (model, most) = (&self.model, "the largest");
        within("pkey_index", new.pkey_index, most, 0)?;
        within("dest_qp_num", new.dest_qp_num, most, LOW_24)?;
        within("timeout", new.timeout, most, 31)?;
        within("min_rnr_timer", new.min_rnr_timer, most, 31)?;
        within("retry_cnt", new.retry_cnt, most, 7)?;
        within("rnr_retry", new.rnr_retry, most, 7)?;
        within(
            "max_rd_atomic",
            new.max_rd_atomic,
            "max_qp_init_rd_atom",
            model.outbound_reads,
        )?;
        within(
            "max_dest_rd_atomic",
            new.max_dest_rd_atomic,
            "max_qp_rd_atom",
            model.inbound_reads,
        )
    }

    /// Drops its work, and returns the attributes that it starts again with.
    fn reset_pair(&mut self, key: Key<ibv_qp>) -> Outcome<ibv_qp_attr> {
        self.stop_pair(key)?;
        let serial = self.next_serial();
        let pair = self.pairs.get(key)?;
        (pair.sends, pair.receives) = Default::default();
        pair.serial = serial;
        let (sizes, qp) = (pair.attributes.cap, pair.shown.qp);
        self.queues.get(qp.send_cq)?.discard(key);
        self.queues.get(qp.recv_cq)?.discard(key);
        Ok(self.first_attributes(sizes))
    }

    /// The move to RTR.
    fn open_link(&mut self, key: Key<ibv_qp>, new: &ibv_qp_attr) -> Outcome {
        let pair = self.pairs.get(key)?;
        let (number, shared, pd) = (pair.number(), pair.shared, pair.shown.qp.pd);
        let (local, connection) = if pair.is_datagram() {
            // Another process may have these, and then only that one hears from other hosts.
            let gids = self.gids.iter().map(|gid| gid.address);
            for address in Vec::from_iter(gids.filter(|it| !it.ip().is_loopback())) {
                let _ = self.hold_for(key, address);
            }
            (neighbours::home(number).ok_or(Errno::INVAL)?, None)
        } else {
            let to = self.destination(number, self.way(&new.ah_attr)?, new.dest_qp_num);
            self.hold_for(key, to.local)?;
            let connection = ConnectionSetup {
                peer: to.peer,
                peer_number: to.number,
                sequence: new.rq_psn,
                mtu: 128 << new.path_mtu,
                inbound_reads: new.max_dest_rd_atomic,
                class: new.ah_attr.grh.traffic_class,
            };
            (to.local, Some(connection))
        };
        let domain = &self.domains.get(pd)?.domain;
        let setup = QueuePairSetup {
            number,
            domain,
            shared,
            local,
            connection,
        };
        let link = external(&mut self.provider)?.open_queue_pair(&setup, &mut self.notices)?;
        self.attach(key, link)
    }
}
