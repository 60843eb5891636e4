//! Send queues. Work completes in the order posted, and keeps its place until a completion is polled.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyrdma_core::provider::{Atomic, LocalKey};
use anyrdma_core::{RemoteKey, RemoteMemory, Rights};
use anyrdma_engine::provider::{Action, Destination, Flags, LinkId, ScatterEntry, Urgency};
use anyrdma_profiles::{Quirk, Verb};

use super::completion::Entry;
use super::memory::{Bind, Region, Scatter};
use super::notices::{Ticket, status_name};
use super::transition::state_name;
use super::{Adapter, external};
use crate::abi::*;
use crate::failure::{Errno, Failure, Outcome, within};
use crate::table::Key;

/// How long a deregistration waits for acknowledgements, which a device would have had at once.
const DRAIN: Duration = Duration::from_millis(100);
/// In a datagram's queue key: use the sender's own.
const OWN_KEY: u32 = 1 << 31;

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

/// A request that `ibv_wr_*` is building.
#[derive(Default)]
pub struct Draft {
    pub request: ibv_send_wr,
    pub list: Vec<ibv_sge>,
    pub inline: Vec<u8>,
}

// SAFETY: the request's pointers are only ever looked up.
unsafe impl Send for Draft {}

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
    /// Queues a request, for [`advance_sends`](Self::advance_sends) to begin.
    ///
    /// # Safety
    ///
    /// If it is inline, the list names readable memory.
    #[inline]
    pub unsafe fn post_send(
        &mut self,
        key: Key<ibv_qp>,
        request: &ibv_send_wr,
        list: &[ibv_sge],
    ) -> Outcome {
        // SAFETY: by our contract.
        let work = unsafe { self.prepare(key, request, list, 0) }?;
        self.pairs.get(key)?.sends.push(work);
        Ok(())
    }

    /// The queue pair's `wr_id` and `wr_flags`, and what has been built.
    pub fn drafts(&mut self, key: Key<ibv_qp>) -> Outcome<(u64, u32, &mut Vec<Draft>)> {
        let pair = self.pairs.get(key)?;
        let plain = || {
            Failure::new(
                Errno::INVAL,
                "the queue pair was made without send_ops_flags",
            )
        };
        Ok((
            pair.shown.wr_id,
            pair.shown.wr_flags,
            pair.drafts.as_mut().ok_or_else(plain)?,
        ))
    }

    /// Posts all that has been built, or none of it.
    pub fn post_drafts(&mut self, key: Key<ibv_qp>) -> Outcome {
        let drafts = std::mem::take(self.drafts(key)?.2);
        let prepare = |(
            earlier,
            Draft {
                mut request,
                mut list,
                inline,
            },
        )| {
            request.send_flags &= !IBV_SEND_INLINE;
            if !Vec::is_empty(&inline) {
                request.send_flags |= IBV_SEND_INLINE;
                let (addr, length) = (
                    inline.as_ptr().expose_provenance() as u64,
                    inline.len() as u32,
                );
                list = vec![ibv_sge {
                    addr,
                    length,
                    lkey: 0,
                }];
            }
            // SAFETY: if it is inline, the list names the draft's own bytes.
            unsafe { self.prepare(key, &request, &list, earlier) }
        };
        let all: Vec<_> = (0..).zip(drafts).map(prepare).collect::<Outcome<_>>()?;
        let sends = &mut self.pairs.get(key)?.sends;
        all.into_iter().for_each(|work| sends.push(work));
        self.advance_sends(key);
        Ok(())
    }

    /// Checks a request that has `earlier` ones before it, which are not yet in the queue.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    #[inline]
    unsafe fn prepare(
        &mut self,
        key: Key<ibv_qp>,
        request: &ibv_send_wr,
        list: &[ibv_sge],
        earlier: u32,
    ) -> Outcome<Work> {
        let pair = self.pairs.get(key)?;
        let (sizes, state, pd) = (pair.attributes.cap, pair.state(), pair.shown.qp.pd);
        require!(
            state >= IBV_QPS_RTS,
            "the queue pair is in {}, and sends need RTS",
            state_name(state)
        );
        require!(
            NOMEM unless pair.sends.occupied + earlier < sizes.max_send_wr,
            "the send queue's {} places are taken: each is freed when its completion or a later one is polled",
            sizes.max_send_wr
        );
        let mut flags = Flags::from_bits_truncate(request.send_flags);
        if pair.signals_all {
            flags |= Flags::SIGNALLED;
        }
        let is_datagram = pair.is_datagram();
        self.check_takes_work(state)?;
        let (opcode, mut task) = self.task(request)?;
        if is_datagram {
            task = self.address_datagram(key, request, task)?;
        }
        let list = if matches!(task, Task::Bind(_) | Task::Invalidate(_)) {
            &[]
        } else {
            list
        };
        let length: u64 = list.iter().map(|entry| u64::from(entry.length)).sum();
        let needs = match task {
            Task::Transfer(Action::Read(_)) => {
                within(
                    "a READ's num_sge",
                    list.len(),
                    "max_sge_rd",
                    self.model.read_segments as usize,
                )?;
                let mut needs = Rights::LOCAL_WRITE;
                needs.set(
                    Rights::REMOTE_WRITE,
                    self.model.has_quirk(Quirk::ReadSinkNeedsRemoteWrite),
                );
                needs
            }
            Task::Transfer(Action::Atomic(..)) => {
                require!(length == 8, "an atomic takes 8 bytes, not {length}");
                Rights::LOCAL_WRITE
            }
            _ => Rights::empty(),
        };

        let (mut scatter, mut inline) = (Scatter::default(), Vec::new());
        let largest = self.model.message_size;
        if flags.contains(Flags::INLINE) && needs.is_empty() {
            within(
                "the inline length",
                length,
                "max_inline_data",
                sizes.max_inline_data.into(),
            )?;
            for entry in list.iter().filter(|entry| entry.length > 0) {
                let start = std::ptr::with_exposed_provenance::<u8>(entry.addr as usize);
                // SAFETY: by our contract.
                inline.extend_from_slice(unsafe {
                    std::slice::from_raw_parts(start, entry.length as usize)
                });
            }
            let (address, length) = (inline.as_ptr().expose_provenance() as u64, length as u32);
            scatter.entries.extend((length > 0).then_some(ScatterEntry {
                address,
                length,
                key: LocalKey(0),
            }));
        } else {
            within(
                "num_sge",
                list.len(),
                "max_send_sge",
                sizes.max_send_sge as usize,
            )?;
            match self.memory.scatter(pd, list, needs) {
                _ if length > largest.into() => {
                    let rule = format!("the length is {length}, and max_msg_sz is {largest}");
                    task = Task::Fault(IBV_WC_LOC_LEN_ERR, rule);
                }
                Ok(checked) => scatter = checked,
                Err(rule) => task = Task::Fault(IBV_WC_LOC_PROT_ERR, rule),
            }
        }
        let (wr_id, length) = (request.wr_id, length as u32);
        Ok(Work {
            wr_id,
            opcode,
            flags,
            length,
            task,
            scatter,
            _inline: inline,
            is_done: false,
        })
    }

    /// What a request asks for, with the opcode of its completion.
    #[inline]
    fn task(&self, request: &ibv_send_wr) -> Outcome<(u32, Task)> {
        let remote = |address, key| RemoteMemory::new(address, 0, RemoteKey(key));
        let (rdma, atomic) = (request.rdma(), request.atomic());
        let (target, word) = (
            remote(rdma.remote_addr, rdma.rkey),
            remote(atomic.remote_addr, atomic.rkey),
        );
        let (data, key) = (Some(u32::from_be(request.imm_data)), request.imm_data);
        let send = |immediate, invalidate| {
            (
                IBV_WC_SEND,
                Task::Transfer(Action::Send {
                    immediate,
                    invalidate,
                    peer: None,
                }),
            )
        };
        let write = |immediate| {
            (
                IBV_WC_RDMA_WRITE,
                Task::Transfer(Action::Write { target, immediate }),
            )
        };
        let change = |opcode, change| (opcode, Task::Transfer(Action::Atomic(word, change)));
        let (verb, what, task) = match request.opcode {
            IBV_WR_SEND => return Ok(send(None, None)),
            IBV_WR_RDMA_WRITE => return Ok(write(None)),
            IBV_WR_RDMA_READ => {
                return Ok((IBV_WC_RDMA_READ, Task::Transfer(Action::Read(target))));
            }
            IBV_WR_SEND_WITH_IMM => (
                Verb::SendWithImmediate,
                "sends with immediate data",
                send(data, None),
            ),
            IBV_WR_RDMA_WRITE_WITH_IMM => (
                Verb::WriteWithImmediate,
                "WRITEs with immediate data",
                write(data),
            ),
            IBV_WR_SEND_WITH_INV => (
                Verb::SendWithInvalidate,
                "sends that invalidate",
                send(None, Some(RemoteKey(key))),
            ),
            IBV_WR_ATOMIC_FETCH_AND_ADD => (
                Verb::Atomics,
                "atomics",
                change(IBV_WC_FETCH_ADD, Atomic::FetchAdd(atomic.compare_add)),
            ),
            IBV_WR_ATOMIC_CMP_AND_SWP => (
                Verb::Atomics,
                "atomics",
                change(
                    IBV_WC_COMP_SWAP,
                    Atomic::CompareSwap(atomic.compare_add, atomic.swap),
                ),
            ),
            IBV_WR_BIND_MW => (
                Verb::Windows,
                "windows",
                (IBV_WC_BIND_MW, Task::Bind(request.bind_mw.into())),
            ),
            IBV_WR_LOCAL_INV => (
                Verb::Windows,
                "windows",
                (IBV_WC_LOCAL_INV, Task::Invalidate(key)),
            ),
            other => {
                return Err(Failure::new(
                    Errno::INVAL,
                    format!("there is no opcode {other}"),
                ));
            }
        };
        require!(self.model.has(verb), "{} has no {what}", self.model.name());
        Ok(task)
    }

    fn address_datagram(
        &mut self,
        key: Key<ibv_qp>,
        request: &ibv_send_wr,
        task: Task,
    ) -> Outcome<Task> {
        let Task::Transfer(Action::Send {
            immediate,
            invalidate: None,
            ..
        }) = task
        else {
            return Err(Failure::new(Errno::INVAL, "a UD queue pair can only send"));
        };
        let ud_t {
            ah,
            remote_qpn,
            remote_qkey,
        } = request.ud();
        let (way, pair) = (self.address_handles.get(ah)?.way, self.pairs.get(key)?);
        let queue_key = if remote_qkey & OWN_KEY == 0 {
            remote_qkey
        } else {
            pair.attributes.qkey
        };
        let own = pair.number();
        Ok(Task::Datagram(
            immediate,
            self.destination(own, way, remote_qpn & 0xff_ffff),
            queue_key,
        ))
    }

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
