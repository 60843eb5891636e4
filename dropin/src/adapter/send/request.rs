//! Checks a program's requests, and makes work of them.

use anyrdma_core::provider::{Atomic, LocalKey};
use anyrdma_core::{RemoteKey, RemoteMemory, Rights};
use anyrdma_engine::provider::{Action, Flags, ScatterEntry};
use anyrdma_profiles::{Quirk, Verb};

use super::{Task, Work};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::adapter::memory::Scatter;
use crate::adapter::transition::state_name;
use crate::failure::{Errno, Failure, Outcome, within};
use crate::section::Section;
use crate::table::Key;

/// In a datagram's queue key: use the sender's own.
const OWN_KEY: u32 = 1 << 31;

/// A request that `ibv_wr_*` is building.
#[derive(Default)]
pub struct Draft {
    pub request: ibv_send_wr,
    pub list: Vec<ibv_sge>,
    pub inline: Vec<u8>,
}

// SAFETY: the request's pointers are only ever looked up.
unsafe impl Send for Draft {}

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

    pub fn drafting(&mut self, key: Key<ibv_qp>) -> Outcome<&mut Section> {
        Ok(&mut self.pairs.get(key)?.sends.drafting)
    }

    /// Lets another thread build.
    pub fn take_drafts(&mut self, key: Key<ibv_qp>) -> Outcome<Vec<Draft>> {
        self.drafting(key)?.leave();
        Ok(std::mem::take(self.drafts(key)?.2))
    }

    /// Posts all that has been built, or none of it.
    pub fn post_drafts(&mut self, key: Key<ibv_qp>) -> Outcome {
        let drafts = self.take_drafts(key)?;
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
}
