//! Send queues. Work completes in the order posted, and keeps its place until a completion is polled.

mod request;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyrdma_engine::provider::{Action, Destination, Flags, LinkId, Urgency};

pub use self::request::Draft;
use super::completion::Entry;
use super::memory::{Bind, Region, Scatter};
use super::notices::{Ticket, status_name};
use super::{Adapter, external};
use crate::abi::*;
use crate::failure::{Failure, Outcome};
use crate::section::Section;
use crate::table::Key;

/// How long a deregistration waits for acknowledgements, which a device would have had at once.
const DRAIN: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct SendQueue {
    work: VecDeque<Work>,
    /// The number of the oldest.
    first: u32,
    /// How many have been begun.
    started: usize,
    /// The places taken, by those and by finished work whose completion has not been polled.
    pub occupied: u32,
    /// Work that has finished unsignalled since the last completion.
    unreported: u32,
    drafting: Section,
}

struct Work {
    wr_id: u64,
    /// As its completion has it.
    opcode: u32,
    flags: Flags,
    length: u32,
    task: Task,
    scatter: Scatter,
    /// The copy that the scatter list then names.
    _inline: Vec<u8>,
    is_done: bool,
}

enum Task {
    Transfer(Action),
    Datagram(Option<u32>, Destination, u32),
    Bind(Bind),
    Invalidate(u32),
    /// It breaks a rule, and fails with this status when its turn comes.
    Fault(u32, String),
}

impl SendQueue {
    pub fn is_busy(&self) -> bool {
        self.started > 0
    }

    fn push(&mut self, work: Work) {
        self.occupied += 1;
        self.work.push_back(work);
    }
}

impl Adapter {
    /// Begins the work whose turn has come, and completes what has finished.
    #[inline]
    pub fn advance_sends(&mut self, key: Key<ibv_qp>) {
        loop {
            self.report_sends(key);
            let Some(pair) = self.pairs.find(key) else {
                return;
            };
            let begun = match (pair.state(), pair.link) {
                (IBV_QPS_RTS, Some(link)) if pair.sends.started < pair.sends.work.len() => {
                    self.begin(key, link)
                }
                (IBV_QPS_ERR, _) => return self.flush_sends(key),
                (IBV_QPS_SQD, _)
                    if !pair.sends.is_busy() && pair.attributes.en_sqd_async_notify != 0 =>
                {
                    pair.attributes.en_sqd_async_notify = 0;
                    let context = pair.shown.qp.context;
                    return self.raise(context, key.0, IBV_EVENT_SQ_DRAINED);
                }
                _ => return,
            };
            match begun {
                Ok(true) => {}
                Ok(false) => return,
                Err((status, rule)) => return self.fail_send(key, status, &rule),
            }
        }
    }

    /// Begins a run of transfers, or one piece of other work. Returns whether it could.
    #[inline]
    fn begin(&mut self, key: Key<ibv_qp>, link: LinkId) -> Result<bool, (u32, String)> {
        let Some(pair) = self.pairs.find(key) else {
            return Ok(false);
        };
        let (pd, sends) = (pair.shown.qp.pd, &mut pair.sends);
        let ticket =
            |first: u32, place: usize| Ticket::Send(link, first.wrapping_add(place as u32)).into();
        let flags =
            |work: &Work| work.flags & (Flags::FENCED | Flags::SOLICITED) | Flags::SIGNALLED;
        self.batch.clear();
        while let Some(
            work @ Work {
                task: Task::Transfer(action),
                ..
            },
        ) = sends.work.get(sends.started)
        {
            self.batch.add(
                ticket(sends.first, sends.started),
                Some((*action, flags(work))),
                &work.scatter.entries,
            );
            sends.started += 1;
        }
        if !self.batch.is_empty() {
            return self
                .submit(link)
                .map_err(|failure| failure.with_status(IBV_WC_LOC_QP_OP_ERR));
        }
        // Other work can fail here, and may do so only when all before it has completed.
        let is_first = !sends.is_busy();
        let Some(work) = sends.work.front_mut().filter(|_| is_first) else {
            return Ok(false);
        };
        sends.started = 1;
        work.is_done = matches!(work.task, Task::Bind(_) | Task::Invalidate(_));
        let done = match work.task {
            Task::Bind(bind) => self
                .bind(pd, bind)
                .map_err(|rule| (IBV_WC_MW_BIND_ERR, rule)),
            Task::Invalidate(key) => self
                .memory
                .invalidate(pd, key)
                .map_err(|rule| (IBV_WC_MW_BIND_ERR, rule)),
            Task::Fault(status, ref rule) => Err((status, rule.clone())),
            Task::Transfer(_) => Ok(()),
            Task::Datagram(immediate, to, queue_key) => {
                let (id, flags, entries) = (
                    ticket(sends.first, 0),
                    flags(work),
                    work.scatter.entries.clone(),
                );
                let named = (self.hold_for(key, to.local)).and_then(|()| {
                    Ok(external(&mut self.provider)?.name_destination(link, &to, queue_key)?)
                });
                let peer =
                    Some(named.map_err(|failure| failure.with_status(IBV_WC_LOC_QP_OP_ERR))?);
                self.batch.add(
                    id,
                    Some((
                        Action::Send {
                            immediate,
                            invalidate: None,
                            peer,
                        },
                        flags,
                    )),
                    &entries,
                );
                return self
                    .submit(link)
                    .map_err(|failure| failure.with_status(IBV_WC_LOC_LEN_ERR));
            }
        };
        if let (Err(_), Some(work)) = (
            &done,
            self.pairs
                .find(key)
                .and_then(|it| it.sends.work.front_mut()),
        ) {
            work.is_done = false;
        }
        done.map(|()| true)
    }

    #[inline]
    fn submit(&mut self, link: LinkId) -> Outcome<bool> {
        // SAFETY: the memory is the work's own copy, or registered. The work is kept until it completes or
        // the link is abandoned, which a deregistration also brings about.
        unsafe {
            self.provider
                .post_send(link, &mut self.batch, Urgency::Now, &mut self.notices)
        }?;
        Ok(true)
    }

    /// The provider has finished the work with this number.
    #[inline]
    pub(super) fn finish_send(&mut self, key: Key<ibv_qp>, number: u32) {
        let sends = self.pairs.find(key).map(|pair| &mut pair.sends);
        if let Some(work) =
            sends.and_then(|it| it.work.get_mut(number.wrapping_sub(it.first) as usize))
        {
            work.is_done = true;
            self.advance_sends(key);
        }
    }

    #[inline]
    fn report_sends(&mut self, key: Key<ibv_qp>) {
        while self.retire_send(key, IBV_WC_SUCCESS) {}
    }

    /// Takes the oldest work out of the queue, unless it is to succeed and has not yet.
    #[inline]
    fn retire_send(&mut self, key: Key<ibv_qp>, status: u32) -> bool {
        let Some(pair) = self.pairs.find(key) else {
            return false;
        };
        let (sends, has_failed) = (&mut pair.sends, status != IBV_WC_SUCCESS);
        let Some(work) = sends.work.pop_front_if(|work| work.is_done || has_failed) else {
            return false;
        };
        (sends.first, sends.started) =
            (sends.first.wrapping_add(1), sends.started.saturating_sub(1));
        sends.unreported += 1;
        if has_failed || work.flags.contains(Flags::SIGNALLED) {
            let frees = (pair.serial, std::mem::take(&mut sends.unreported));
            let (
                Work {
                    wr_id,
                    opcode,
                    length: byte_len,
                    ..
                },
                qp_num,
            ) = (work, pair.number());
            let completion = ibv_wc {
                wr_id,
                status,
                opcode,
                byte_len,
                qp_num,
                ..Default::default()
            };
            let cq = pair.shown.qp.send_cq;
            self.complete(
                cq,
                Entry {
                    completion,
                    pair: key,
                    frees,
                },
                false,
            );
        }
        true
    }

    /// Fails the oldest unfinished work, and with it the queue pair.
    #[cold]
    pub(super) fn fail_send(&mut self, key: Key<ibv_qp>, status: u32, rule: &str) {
        self.report_sends(key);
        if let Some(pair) = self.pairs.find(key) {
            pair.blame(status_name(status), rule);
        }
        self.retire_send(key, status);
        self.fail_pair(key);
    }

    pub(super) fn flush_sends(&mut self, key: Key<ibv_qp>) {
        while self.retire_send(key, IBV_WC_WR_FLUSH_ERR) {}
    }

    /// Fails the queue pairs that are still using a region which has been deregistered.
    pub(super) fn stop_work_in(&mut self, region: &Arc<Region>) {
        let deadline = Instant::now() + DRAIN;
        while Arc::strong_count(region) > 1 && Instant::now() < deadline {
            self.poll_for_program();
            std::thread::yield_now();
        }
        let uses = |scatter: &Scatter| scatter.uses(region);
        for key in self
            .pairs
            .keys_where(|pair| pair.sends.work.iter().any(|it| uses(&it.scatter)))
        {
            self.fail_send(
                key,
                IBV_WC_LOC_PROT_ERR,
                "memory was deregistered before its work completed",
            );
        }
        self.stop_receiving_in(region);
    }
}

impl Failure {
    fn with_status(self, status: u32) -> (u32, String) {
        (status, self.rule.unwrap_or_else(|| self.errno.to_string()))
    }
}
