//! The books of the send queue: which operations wait, which the device has, and which have finished.

use std::collections::VecDeque;

use anyrdma_core::provider::WorkRequest;
use anyrdma_core::{Error, Memory, OperationKind, Pool};

use super::Tally;
use super::work_queue::{Entry, WorkQueue};
use crate::context::leak;
use crate::provider::Detail;

#[derive(Default)]
pub(super) struct SendQueue {
    pub(super) work: WorkQueue,
    /// How many of the unfinished operations the device has in full.
    pub(super) started: usize,
    /// What the others ask for.
    pub(super) waiting: VecDeque<WorkRequest>,
    /// If the first of those is a READ, how many of its segments the device has.
    pub(super) segments_started: usize,
    /// Work requests in the device beyond one for each operation: a long READ's, and probes.
    pub(super) extra_requests: usize,
    /// How many work requests are READs or atomics.
    pub(super) reading: usize,
    /// Operations that have begun and may finish out of turn: all but sends and WRITEs.
    pub(super) unordered: usize,
    /// The sends and WRITEs among so many operations from the first have succeeded.
    covered: usize,
    /// Eight-byte buffers for atomics to report into.
    pub(super) results: Option<Pool>,
    /// Whether credits were what last held something back.
    pub(super) lacks_credits: bool,
    /// Whether the peer's block was, which may have become known since.
    pub(super) lacks_welcome: bool,
    /// The fewest places that a refused caller needed.
    pub(super) room_wanted: usize,
    /// What a refused caller who would not wait needed.
    pub(super) credits_wanted: Option<usize>,
}

#[inline]
pub(super) fn is_one_way(kind: OperationKind) -> bool {
    matches!(kind, OperationKind::Send | OperationKind::Write)
}

impl SendQueue {
    /// How many operations have not finished.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.work.unfinished()
    }

    #[inline]
    pub(super) fn all_started(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline]
    pub(super) fn next_to_start(&self) -> u32 {
        self.work.finished.wrapping_add(self.started as u32)
    }

    #[inline(never)]
    pub(super) fn wait(&mut self, request: &WorkRequest) {
        self.waiting.push_back(*request);
    }

    /// How many places of the device's queue are taken, at most.
    #[inline]
    pub(super) fn in_device(&self) -> usize {
        self.started + self.extra_requests
    }

    /// Takes the success of a work request, and of the unsignalled ones before it. Returns whether it
    /// brought an answer from the peer.
    #[inline]
    pub(super) fn completed(&mut self, sequence: u32) -> bool {
        let place = sequence.wrapping_sub(self.work.finished) as usize;
        if self.unordered > 0 || place >= self.started {
            return self.completed_out_of_turn(place);
        }
        self.finish(place + 1);
        false
    }

    #[inline(never)]
    fn completed_out_of_turn(&mut self, place: usize) -> bool {
        let mut is_answer = false;
        match self.work.get(place) {
            Some(entry) if entry.requests > 0 => {
                entry.requests -= 1;
                self.extra_requests -= usize::from(entry.requests > 0 || place == self.started);
                is_answer = entry.kind != OperationKind::Grant;
                self.reading -= usize::from(is_answer);
            }
            _ if place < self.started => self.covered = self.covered.max(place + 1),
            _ => {}
        }
        self.retire();
        is_answer
    }

    /// Finishes operations from the first on, as far as they are done.
    pub(super) fn retire(&mut self) {
        while let Some(entry) = self.work.get(0).filter(|_| self.started > 0) {
            match is_one_way(entry.kind) {
                true if self.covered > 0 => {}
                false if entry.requests == 0 => self.unordered -= 1,
                _ => return,
            }
            keep_result(entry, &mut self.results);
            self.covered = self.covered.saturating_sub(1);
            self.finish(1);
        }
    }

    #[inline]
    fn finish(&mut self, count: usize) {
        self.work.finish(count);

        self.started -= count;
    }

    /// Gives up the memory of all that the provider may have been given.
    pub(super) fn leak(&mut self) {
        let begun = self.started + usize::from(self.segments_started > 0);
        self.work.change(begun, |entry| leak(&mut entry.memory));
    }

    /// Fails everything that is left, once the provider has let go of it.
    pub(super) fn fail(&mut self, cause: &Error, tally: &mut Tally) {
        self.work.change(self.len(), |entry| {
            tally.fail(entry, cause);
            keep_result(entry, &mut self.results);
            entry.memory = match std::mem::take(&mut entry.memory) {
                Memory::Grant(grant) => {
                    (grant.revoke()).map_or_else(|no| no.value.into(), Memory::from)
                }
                memory => memory,
            };
        });
        self.waiting.clear();
        self.started = self.len();
        self.finish(self.started);
    }
}

/// Moves the value that an atomic found out of the library's buffer, which the caller never sees.
fn keep_result(entry: &mut Entry, results: &mut Option<Pool>) {
    if entry.kind == OperationKind::Atomic
        && let (Memory::Buffer(result), Some(results)) =
            (std::mem::take(&mut entry.memory), results)
    {
        if let (Ok(detail), Some(&found)) = (&mut entry.outcome, result.first_chunk()) {
            *detail = Detail::Found(u64::from_ne_bytes(found));
        }
        results.put(result);
    }
}
