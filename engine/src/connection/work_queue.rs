//! Operations in the order posted, from their post until the caller takes their completions.

use std::mem::{self, ManuallyDrop};

use anyrdma_core::{Memory, OperationKind, Result, Token};

use crate::provider::Detail;

pub(super) struct Entry {
    pub(super) token: Token,
    pub(super) kind: OperationKind,
    pub(super) memory: Memory,
    pub(super) length: u32,
    /// Of a READ, an atomic or a grant: its work requests in the device.
    pub(super) requests: u32,
    pub(super) outcome: Result<Detail>,
}

const VACANT: Entry = Entry {
    token: Token(0),
    kind: OperationKind::Send,
    memory: Memory::None,
    length: 0,
    requests: 0,
    outcome: Ok(Detail::None),
};

/// A ring in which each entry lies where its sequence number says, and is filled and emptied in place.
/// One that is vacant has no memory and no outcome.
#[derive(Default)]
pub(super) struct WorkQueue {
    /// A power of two of them, or none.
    entries: Box<[Entry]>,
    /// The first that the caller has not taken, that has not finished, and that is vacant.
    taken: u32,
    pub(super) finished: u32,
    pub(super) posted: u32,
}

impl WorkQueue {
    /// Puts an operation in the next place, where it counts once it is [`commit`](Self::commit)ted.
    /// Memory that no unwinding has to drop can get there in registers.
    #[inline(always)]
    pub(super) fn reserve(
        &mut self,
        token: Token,
        kind: OperationKind,
        memory: ManuallyDrop<Memory>,
    ) -> &mut Entry {
        if self.posted.wrapping_sub(self.taken) as usize == self.entries.len() {
            self.resize(2 * self.entries.len());
        }
        let entry = self.at(self.posted);
        (entry.token, entry.kind) = (token, kind);
        // What it replaces owns nothing, which is cheaper to say than to have checked.
        mem::forget(mem::replace(
            &mut entry.memory,
            ManuallyDrop::into_inner(memory),
        ));

        entry
    }

    #[inline(always)]
    pub(super) fn commit(&mut self) {
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline(always)]
    pub(super) fn at(&mut self, sequence: u32) -> &mut Entry {
        &mut self.entries[sequence as usize & self.entries.len().wrapping_sub(1)]
    }

    #[inline(always)]
    pub(super) fn unfinished(&self) -> usize {
        self.posted.wrapping_sub(self.finished) as usize
    }

    /// The unfinished entry that has `place` others before it.
    #[inline(always)]
    pub(super) fn get(&mut self, place: usize) -> Option<&mut Entry> {
        (place < self.unfinished()).then(|| self.at(self.finished.wrapping_add(place as u32)))
    }

    /// Changes the first `count` unfinished entries.
    pub(super) fn change(&mut self, count: usize, mut change: impl FnMut(&mut Entry)) {
        (0..count).for_each(|place| self.get(place).into_iter().for_each(&mut change));
    }

    /// Lets the caller take the next `count`, whose memory the device is done with.
    #[inline(always)]
    pub(super) fn finish(&mut self, count: usize) {
        self.finished = self.finished.wrapping_add(count as u32);
    }

    #[inline(always)]
    pub(super) fn has_finished(&self) -> bool {
        self.taken != self.finished
    }

    /// The oldest finished entry if it `is_wanted`, which the caller leaves vacant.
    #[inline(always)]
    pub(super) fn take_if(&mut self, is_wanted: impl FnOnce(&Entry) -> bool) -> Option<&mut Entry> {
        let place = self.taken as usize & self.entries.len().wrapping_sub(1);
        let entry = (self.entries.get_mut(place))
            .filter(|it| self.taken != self.finished && is_wanted(it))?;
        self.taken = self.taken.wrapping_add(1);
        Some(entry)
    }

    /// Shows `take` up to `most` of the oldest finished entries, until it declines one or the ring turns.
    /// It leaves vacant those that it takes.
    #[inline(always)]
    pub(super) fn take_while(&mut self, most: usize, mut take: impl FnMut(&mut Entry) -> bool) {
        let place = self.taken as usize & self.entries.len().wrapping_sub(1);
        let count = most.min(self.finished.wrapping_sub(self.taken) as usize);
        let end = self.entries.len().min(place + count);
        let run = self.entries.get_mut(place..end).unwrap_or_default();
        let declined = run.iter_mut().position(|entry| !take(entry));
        self.taken = (self.taken).wrapping_add(declined.unwrap_or(run.len()) as u32);
    }

    /// Makes room for `wanted` entries, and at least for those that it has.
    #[cold]
    pub(super) fn resize(&mut self, wanted: usize) {
        let count = self.posted.wrapping_sub(self.taken);
        let size = wanted.max(count as usize).next_power_of_two();
        if size != self.entries.len() {
            let mut entries: Box<[_]> = (0..size).map(|_| VACANT).collect();
            for place in 0..count {
                let sequence = self.taken.wrapping_add(place);
                mem::swap(self.at(sequence), &mut entries[sequence as usize % size]);
            }
            self.entries = entries;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_keep_their_order_as_it_grows_and_shrinks_and_the_numbers_wrap() {
        let start = u32::MAX - 20;
        let mut queue = WorkQueue {
            taken: start,
            finished: start,
            posted: start,
            ..Default::default()
        };
        for round in 0..40 {
            for token in [2 * round, 2 * round + 1] {
                queue.reserve(Token(token), OperationKind::Send, ManuallyDrop::default());
                queue.commit();
            }
            assert_eq!(queue.get(0).map(|entry| entry.token), Some(Token(round)));
            assert!(queue.get(queue.unfinished()).is_none() && !queue.has_finished());
            queue.finish(1);
            queue.resize(0);
            assert!(queue.has_finished());
            assert_eq!(queue.take_if(|_| true).unwrap().token, Token(round));
        }
        assert_eq!((queue.unfinished(), queue.finished), (40, 19));
    }

    #[test]
    fn a_run_ends_at_the_limit_a_refusal_the_turn_of_the_ring_and_the_unfinished() {
        let start = u32::MAX - 4;
        let mut queue = WorkQueue {
            taken: start,
            finished: start,
            posted: start,
            ..Default::default()
        };
        queue.take_while(1, |_| panic!("it has no entries"));
        for token in 0..8 {
            queue.reserve(Token(token), OperationKind::Send, ManuallyDrop::default());
            queue.commit();
        }
        queue.finish(7);
        let mut shown = |most, refused| {
            let mut tokens = Vec::new();
            queue.take_while(most, |entry| {
                tokens.push(entry.token.0);
                entry.token.0 != refused
            });
            tokens
        };
        assert_eq!(shown(2, 9), [0, 1]);
        assert_eq!(shown(9, 3), [2, 3]);
        assert_eq!(shown(9, 9), [3, 4]);
        assert_eq!(shown(9, 9), [5, 6]);
        assert!(shown(9, 9).is_empty());
    }
}
