//! What handles stand for. A handle is a number, never an address, so a stale one finds nothing.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyrdma::{Error, ErrorKind, Refused, Step};

use crate::error::{Failure, Result};

/// A handle has its slot's index in the low bits, and above them a serial number of the process.
const INDEX_BITS: u32 = 24;

/// Each slot has a lock of its own, so threads that use different objects share nothing.
pub(crate) struct Table<T> {
    what: &'static str,
    slots: boxcar::Vec<Slot<T>>,
    vacant: Mutex<Vec<usize>>,
}

#[repr(align(64))]
struct Slot<T> {
    /// Changed under the lock. It is also read before, so that a stale handle waits for nobody.
    handle: AtomicU64,
    value: RwLock<Option<T>>,
}

/// A locked slot that has a value.
pub(crate) struct Locked<G>(G);

pub(crate) type Shared<T> = Locked<RwLockReadGuard<'static, Option<T>>>;
pub(crate) type Exclusive<T> = Locked<RwLockWriteGuard<'static, Option<T>>>;

impl<T> Table<T> {
    pub(crate) const fn new(what: &'static str) -> Self {
        Self {
            what,
            slots: boxcar::Vec::new(),
            vacant: Mutex::new(Vec::new()),
        }
    }

    pub(crate) fn insert(&self, value: T) -> Result<u64> {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let vacant = self.vacant().pop();
        let index = vacant.unwrap_or_else(|| {
            self.slots.push(Slot {
                handle: AtomicU64::new(0),
                value: RwLock::new(None),
            })
        });
        if index >> INDEX_BITS != 0 {
            let message = format!("no more {} handles are left", self.what);
            return Err(Error::new(ErrorKind::Exhausted, Step::Open, message).into());
        }
        let (slot, serial) = (&self.slots[index], SERIAL.fetch_add(1, Relaxed));
        let handle = serial << INDEX_BITS | index as u64;
        let mut place = slot.value.write().unwrap_or_else(PoisonError::into_inner);
        *place = Some(value);
        slot.handle.store(handle, Relaxed);
        Ok(handle)
    }

    #[inline(always)]
    pub(crate) fn read(&'static self, handle: u64) -> Result<Shared<T>> {
        self.lock(handle, |it| it.read().map_err(|_| Failure::poisoned()))
    }

    #[inline(always)]
    pub(crate) fn write(&'static self, handle: u64) -> Result<Exclusive<T>> {
        self.lock(handle, |it| it.write().map_err(|_| Failure::poisoned()))
    }

    /// Ends a handle, even one whose object has panicked.
    pub(crate) fn remove(&'static self, handle: u64) -> Result<T> {
        self.remove_with(handle, Ok)
    }

    /// The same, unless `end` refuses.
    pub(crate) fn remove_with<R>(
        &'static self,
        handle: u64,
        end: impl FnOnce(T) -> Result<R, Refused<T>>,
    ) -> Result<R> {
        let lock = |it: &'static RwLock<_>| Ok(it.write().unwrap_or_else(PoisonError::into_inner));
        let Locked(mut place) = self.lock(handle, lock)?;
        let value = place.take().ok_or_else(|| self.stale(handle))?;
        let ended = end(value).map_err(|refused| {
            *place = Some(refused.value);
            refused.error
        })?;
        let slot = &self.slots[index(handle)];
        slot.handle.store(0, Relaxed);
        slot.value.clear_poison();
        self.vacant().push(index(handle));
        Ok(ended)
    }

    #[inline(always)]
    fn lock<G: Deref<Target = Option<T>>>(
        &'static self,
        handle: u64,
        lock: impl FnOnce(&'static RwLock<Option<T>>) -> Result<G>,
    ) -> Result<Locked<G>> {
        let is_current = |slot: &&Slot<T>| slot.handle.load(Relaxed) == handle;
        if let Some(slot) = self.slots.get(index(handle)).filter(is_current) {
            let place = lock(&slot.value)?;
            if is_current(&slot) && place.is_some() {
                return Ok(Locked(place));
            }
        }
        Err(self.stale(handle))
    }

    fn stale(&self, handle: u64) -> Failure {
        Failure::bad_handle(self.what, handle)
    }

    fn vacant(&self) -> MutexGuard<'_, Vec<usize>> {
        self.vacant.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[inline(always)]
fn index(handle: u64) -> usize {
    (handle % (1 << INDEX_BITS)) as usize
}

impl<T, G: Deref<Target = Option<T>>> Deref for Locked<G> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it had one under this lock")
    }
}

impl<T, G: DerefMut<Target = Option<T>>> DerefMut for Locked<G> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it had one under this lock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::anyrdma_result::{ANYRDMA_BAD_HANDLE, ANYRDMA_OK, ANYRDMA_PANIC};
    use crate::error::boundary;

    #[test]
    fn a_stale_handle_neither_finds_nor_waits_for_the_next_in_its_slot() {
        static TABLE: Table<u8> = Table::new("number");
        let old = TABLE.insert(1).unwrap();
        assert_eq!(TABLE.remove(old).unwrap(), 1);
        assert_eq!(boundary(|| TABLE.read(0).map(drop)), ANYRDMA_BAD_HANDLE);
        let new = TABLE.insert(2).unwrap();
        let held = TABLE.write(new).unwrap();
        assert_eq!((index(new), *held), (index(old), 2));
        assert_eq!(boundary(|| TABLE.read(old).map(drop)), ANYRDMA_BAD_HANDLE);
    }

    #[test]
    fn a_panic_is_a_code_and_its_object_can_only_be_freed() {
        static TABLE: Table<u8> = Table::new("number");
        let handle = TABLE.insert(1).unwrap();
        let panics = || TABLE.write(handle).map(|_held| panic!("a bug"));
        assert_eq!(boundary(panics), ANYRDMA_PANIC);
        assert_eq!(boundary(|| TABLE.read(handle).map(drop)), ANYRDMA_PANIC);
        assert_eq!(boundary(|| TABLE.remove(handle).map(drop)), ANYRDMA_OK);
        assert_eq!(*TABLE.read(TABLE.insert(2).unwrap()).unwrap(), 2);
    }
}
