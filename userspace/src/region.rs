//! One registration, and who is copying to or from it.

use std::sync::PoisonError;
#[cfg(not(test))]
use std::{sync::Mutex, sync::MutexGuard, thread};

use anyrdma_core::{Rights, Roles};
#[cfg(test)]
use shuttle::{sync::Mutex, sync::MutexGuard, thread};
use smallvec::SmallVec;

use crate::Fault;
use crate::area::Addresses;
use crate::external::External;

/// Registered memory.
#[derive(Debug)]
pub(crate) struct Region {
    span: Addresses,
    /// The address by which the peer knows its start.
    pub(crate) start: u64,
    pub(crate) domain: u64,
    roles: Roles,
    rights: Rights,
    pub(crate) external: Option<External>,
    /// Whether a message can close it.
    pub(crate) can_be_invalidated: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Why the peer is shut out, once it is.
    refusal: Option<Fault>,
    claims: SmallVec<[Use; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Use {
    addresses: Addresses,
    writing: bool,
}

/// While this lives the region is not closed, and nobody else writes to the claimed bytes.
///
/// A checksum and the bytes it covers are read at different moments. Without claims, a write in
/// between would look like corruption on the wire.
#[derive(Debug)]
pub(crate) struct Claim<'a> {
    region: &'a Region,
    of: Use,
}

impl Region {
    /// # Safety
    ///
    /// Until [`close`](Self::close), `span` is valid. While the peer may use it, its owner does so
    /// only under a claim, except to read what the peer cannot write. If it is `external`, it need
    /// only stay mapped, with the access that `rights` take.
    #[allow(unsafe_code, reason = "an area counts on the caller's promise")]
    pub(crate) unsafe fn new(
        span: Addresses,
        start: u64,
        domain: u64,
        roles: Roles,
        rights: Rights,
        external: Option<External>,
    ) -> Self {
        let mut region = Self {
            span,
            start,
            domain,
            roles,
            rights,
            external,
            can_be_invalidated: false,
            state: Mutex::default(),
        };
        region.can_be_invalidated = !region.open_rights().is_empty();
        region
    }

    pub(crate) fn rights(&self) -> Rights {
        self.rights
    }

    /// The `length` bytes that the peer knows at `address`, if they lie within it.
    pub(crate) fn part(&self, address: u64, length: usize) -> Result<Addresses, Fault> {
        let end = address.checked_add(length as u64).ok_or(Fault::Wrap)?;
        let is_within =
            address >= self.start && end - self.start <= self.span.end - self.span.start;
        let own = |address| address - self.start + self.span.start;
        is_within
            .then(|| own(address)..own(end))
            .ok_or(Fault::Bounds)
    }

    /// What the peer may do on its own initiative. A READ sink's remote-write right is not part of
    /// that: it serves only the response to a READ.
    pub(crate) fn open_rights(&self) -> Rights {
        let mut open = self.rights & Rights::REMOTE;
        if !self.roles.contains(Roles::WRITE_TARGET) {
            open.remove(Rights::REMOTE_WRITE);
        }
        open
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.state().refusal.is_none()
    }

    /// Claims `span` on behalf of the peer.
    pub(crate) fn claim(&self, span: Addresses, writing: bool) -> Result<Claim<'_>, Fault> {
        // Looked at under the claim's own lock, so that `close` either sees the claim or is seen here.
        let (claim, refusal) = self.add_claim(span, writing);
        refusal.map_or(Ok(claim), Err)
    }

    /// Claims `span` whether or not the key is still valid.
    pub(crate) fn claim_for_owner(&self, addresses: Addresses, writing: bool) -> Claim<'_> {
        self.add_claim(addresses, writing).0
    }

    #[inline]
    fn add_claim(&self, addresses: Addresses, writing: bool) -> (Claim<'_>, Option<Fault>) {
        let conflicts = |other: &Use| {
            (writing || other.writing)
                && other.addresses.start < addresses.end
                && addresses.start < other.addresses.end
        };
        let mut state = self.once(|state| !state.claims.iter().any(conflicts));
        let of = Use { addresses, writing };
        state.claims.push(of.clone());
        (Claim { region: self, of }, state.refusal)
    }

    /// Shuts the peer out of anything it has not begun.
    pub(crate) fn invalidate(&self) {
        self.state().refusal.get_or_insert(Fault::UnknownKey);
    }

    /// As [`invalidate`](Self::invalidate), for a grant that is dropped.
    pub(crate) fn abandon(&self) {
        self.state().refusal.get_or_insert(Fault::Dropped);
    }

    /// Shuts the peer out, and waits for the copies in progress.
    pub(crate) fn close(&self) {
        self.invalidate();
        drop(self.once(|state| state.claims.is_empty()));
    }

    /// A claim lasts for one copy or one non-blocking system call, so yielding beats sleeping.
    fn once(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        loop {
            let state = self.state();
            if ready(&state) {
                return state;
            }
            drop(state);
            thread::yield_now();
        }
    }

    #[inline]
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut state = self.region.state();
        if let Some(place) = state.claims.iter().position(|other| *other == self.of) {
            state.claims.swap_remove(place);
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code, reason = "the regions are never read or written")]
mod tests {
    use std::sync::Arc;

    use shuttle::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn under_any_schedule_writers_take_turns_and_none_outlasts_a_close() {
        let scene = || {
            // SAFETY: no area is made of it.
            let region = unsafe {
                Region::new(0..16, 0, 0, Roles::WRITE_TARGET, Rights::REMOTE_WRITE, None)
            };
            let shared = Arc::new((region, AtomicUsize::new(0), AtomicBool::new(false)));
            let writers = [0..9, 8..16].map(|addresses| {
                let shared = shared.clone();
                thread::spawn(move || {
                    let (region, writers, is_closed) = &*shared;
                    if let Ok(_claim) = region.claim(addresses, true) {
                        assert_eq!(writers.fetch_add(1, SeqCst), 0, "two write at once");
                        assert!(!is_closed.load(SeqCst), "one writes to freed memory");
                        writers.fetch_sub(1, SeqCst);
                    }
                })
            });
            shared.0.close();
            shared.2.store(true, SeqCst);
            writers
                .into_iter()
                .for_each(|writer| writer.join().unwrap());
        };
        let schedules = shuttle::scheduler::RandomScheduler::new_from_seed(1, 2000);
        shuttle::Runner::new(schedules, Default::default()).run(scene);
    }
}
