//! Completion queues and their channels.

use std::collections::VecDeque;
use std::ffi::c_void;

use super::Adapter;
use crate::abi::*;
use crate::c::tables;
use crate::channel::{Channel, Next};
use crate::failure::{Outcome, report, within};
use crate::section::Section;
use crate::table::{Key, Shown};

pub struct CompletionChannel {
    shown: Shown<ibv_comp_channel>,
    events: Channel<Key<ibv_cq>>,
}

pub struct CompletionQueue {
    pub shown: Shown<ibv_cq_ex>,
    entries: VecDeque<Entry>,
    capacity: usize,
    armed: Option<Wanted>,
    has_overrun: bool,
    /// The queue pairs' queues that complete on it.
    pub users: usize,
    /// Where the program's iteration is.
    pub current: ibv_wc,
    iterating: Section,
}

/// Which completion raises an event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wanted {
    Solicited,
    Any,
}

pub struct Entry {
    pub completion: ibv_wc,
    pub pair: Key<ibv_qp>,
    /// With the queue pair's serial number, the places of its send queue that polling this frees.
    pub frees: (u64, u32),
}

impl Entry {
    /// It frees no place of the send queue.
    #[inline]
    pub fn of_receive(pair: Key<ibv_qp>, completion: ibv_wc) -> Self {
        Self {
            completion,
            pair,
            frees: (0, 0),
        }
    }
}

impl CompletionQueue {
    /// Devices round it up like this, and programs get by on the slack.
    fn set_capacity(&mut self, asked: u32, most: u32) {
        let capacity = ((asked + 1).next_power_of_two() - 1).min(most);
        (self.capacity, self.shown.cq.cqe) = (capacity as usize, capacity as i32);
    }

    pub(super) fn discard(&mut self, pair: Key<ibv_qp>) {
        self.entries.retain(|entry| entry.pair != pair);
    }
}

impl Adapter {
    pub fn create_channel(&mut self, context: *mut ibv_context) -> Outcome<Key<ibv_comp_channel>> {
        self.check_context(context)?;
        let events = Channel::new()?;
        let shown = Shown::new(ibv_comp_channel {
            context,
            fd: events.descriptor(),
            refcnt: 0,
        });
        Ok(self
            .channels
            .add(shown.key(), CompletionChannel { shown, events }))
    }

    pub fn destroy_channel(&mut self, key: Key<ibv_comp_channel>) -> Outcome {
        let users = self.channels.get(key)?.shown.refcnt;
        require!(BUSY unless users == 0, "a completion queue still uses the channel");
        self.channels.remove(key).map(drop)
    }

    pub fn create_queue(
        &mut self,
        context: *mut ibv_context,
        asked: &ibv_cq_init_attr_ex,
    ) -> Outcome<Key<ibv_cq>> {
        self.check_context(context)?;
        self.check_capacity(asked.cqe)?;
        require!(
            asked.comp_vector == 0,
            "the device has one completion vector, number 0"
        );
        let flags = if asked.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 {
            0
        } else {
            asked.flags
        };
        require!(
            OPNOTSUPP unless asked.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) == 0
                && asked.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0
                && flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
            "a completion has only the standard fields, and a queue has no options"
        );
        let (channel, cq_context) = (asked.channel, asked.cq_context);
        if !channel.is_null() {
            self.channels.get(channel)?.shown.refcnt += 1;
        }
        let cq = ibv_cq {
            context,
            channel,
            cq_context,
            handle: self.next_serial() as u32,
            cqe: 0,
        };
        let mut queue = CompletionQueue {
            shown: Shown::new(ibv_cq_ex {
                cq,
                ..tables::completion_queue()
            }),
            entries: VecDeque::new(),
            capacity: 0,
            armed: None,
            has_overrun: false,
            users: 0,
            current: ibv_wc::default(),
            iterating: Section::default(),
        };
        queue.set_capacity(asked.cqe, self.model.completions);
        Ok(self.queues.add(queue.shown.key(), queue))
    }

    fn check_capacity(&self, asked: u32) -> Outcome {
        require!(
            asked as i32 > 0,
            "a completion queue cannot have {} entries",
            asked as i32
        );
        within("cqe", asked, "max_cqe", self.model.completions)
    }

    pub fn resize_queue(&mut self, cq: *mut ibv_cq, asked: u32) -> Outcome {
        self.check_capacity(asked)?;
        let queue = self.queues.get(cq)?;
        within(
            "the count of completions not polled",
            queue.entries.len(),
            "cqe",
            asked as usize,
        )?;
        queue.set_capacity(asked, self.model.completions);
        Ok(())
    }

    pub fn destroy_queue(&mut self, key: Key<ibv_cq>) -> Outcome {
        let users = self.queues.get(key)?.users;
        require!(BUSY unless users == 0, "a queue pair still uses the completion queue");
        let queue = self.queues.remove(key)?;
        self.pace.armed -= usize::from(queue.armed.is_some());
        self.retract(queue.shown.cq.context, key.0);
        if let Some(channel) = self.channels.find(queue.shown.cq.channel) {
            channel.shown.refcnt -= 1;
            channel.events.withdraw(|&of| of == key);
        }
        Ok(())
    }

    pub fn arm_queue(&mut self, cq: *mut ibv_cq, solicited_only: bool) -> Outcome {
        let queue = self.queues.get(cq)?;
        if !queue.shown.cq.channel.is_null() {
            let wanted = if solicited_only {
                Wanted::Solicited
            } else {
                Wanted::Any
            };
            self.pace.armed += usize::from(queue.armed.is_none());
            queue.armed = queue.armed.max(Some(wanted));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn complete(&mut self, cq: *mut ibv_cq, entry: Entry, is_solicited: bool) {
        let Some(queue) = self.queues.find(cq).filter(|queue| !queue.has_overrun) else {
            return;
        };
        if queue.entries.len() == queue.capacity {
            return self.overrun(cq);
        }
        let is_urgent = is_solicited || entry.completion.status != IBV_WC_SUCCESS;
        queue.entries.push_back(entry);
        self.pace.completions += 1;
        if queue
            .armed
            .take_if(|wanted| is_urgent || *wanted == Wanted::Any)
            .is_some()
        {
            self.pace.armed -= 1;
            if let Some(channel) = self.channels.find(queue.shown.cq.channel) {
                channel.events.push(cq.into());
            }
        }
    }

    #[cold]
    fn overrun(&mut self, cq: *mut ibv_cq) {
        if let Some(queue) = self.queues.find(cq) {
            queue.has_overrun = true;
            let (context, capacity) = (queue.shown.cq.context, queue.capacity);
            let rule =
                format!("a completion queue of {capacity} entries is full, and takes no more");
            report("IBV_EVENT_CQ_ERR", rule);
            self.raise(context, Key::from(cq).0, IBV_EVENT_CQ_ERR);
        }
    }

    /// Gives `take` at most `most` completions, and returns their count.
    #[inline]
    pub fn poll_queue(
        &mut self,
        cq: *mut ibv_cq,
        most: usize,
        mut take: impl FnMut(ibv_wc),
    ) -> Outcome<usize> {
        if self.queues.get(cq)?.entries.is_empty() {
            self.poll_for_program();
        }
        let queue = self.queues.get(cq)?;
        let count = most.min(queue.entries.len());
        for Entry {
            completion,
            pair,
            frees: (serial, places),
        } in queue.entries.drain(..count)
        {
            take(completion);
            if places > 0
                && let Some(pair) = self.pairs.find(pair).filter(|it| it.serial == serial)
            {
                pair.sends.occupied -= places;
            }
        }
        self.pace.note_poll(count);
        Ok(count)
    }

    pub fn iterating(&mut self, cq: *mut ibv_cq) -> Outcome<&mut Section> {
        Ok(&mut self.queues.get(cq)?.iterating)
    }

    /// Moves the program's iteration on, and returns whether there was a completion.
    pub fn advance_queue(&mut self, cq: *mut ibv_cq) -> Outcome<bool> {
        let mut next = None;
        self.poll_queue(cq, 1, |completion| next = Some(completion))?;
        if let Some(next) = next {
            let queue = self.queues.get(cq)?;
            (queue.shown.status, queue.shown.wr_id, queue.current) =
                (next.status, next.wr_id, next);
        }
        Ok(next.is_some())
    }

    pub fn current_completion(&mut self, cq: *mut ibv_cq) -> Outcome<ibv_wc> {
        Ok(self.queues.get(cq)?.current)
    }

    pub fn next_completion_event(
        &mut self,
        channel: *mut ibv_comp_channel,
    ) -> Outcome<Next<(*mut ibv_cq, *mut c_void)>> {
        let key = match self.channels.get(channel)?.events.pop() {
            Ok(key) => key,
            Err(descriptor) => return Ok(Err(descriptor)),
        };
        self.expect_acknowledgement(key.0);
        Ok(Ok((
            key.pointer(),
            self.queues.get(key)?.shown.cq.cq_context,
        )))
    }
}
