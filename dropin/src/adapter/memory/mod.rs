//! Protection domains and regions.

mod window;

use std::ops::Range;
use std::sync::Arc;

use anyrdma_core::provider::{LocalKey, Registration};
use anyrdma_core::{RemoteKey, Rights};
use anyrdma_engine::provider::ScatterEntry;
use anyrdma_profiles::Quirk;
use anyrdma_userspace::{Keys, Naming};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use self::window::Bind;
use self::window::Window;
use super::Adapter;
use crate::abi::*;
use crate::failure::{Errno, Failure, Outcome, within};
use crate::table::{Key, Shown, Table};

pub struct Domain {
    pub shown: Shown<ibv_pd>,
    pub domain: anyrdma_core::Domain,
    keys: Keys,
    /// The objects made in it.
    pub users: usize,
}

/// What a program asks to have registered.
#[derive(Clone, Copy)]
pub struct Registering {
    pub pd: *mut ibv_pd,
    pub address: u64,
    pub length: u64,
    /// The address by which work names the first byte.
    pub start: u64,
    pub access: u32,
}

/// Work and windows that use a region each hold one of these.
pub struct Region {
    domain: Key<ibv_pd>,
    address: u64,
    length: u64,
    start: u64,
    rights: Rights,
}

struct Registered {
    shown: Shown<ibv_mr>,
    region: Arc<Region>,
    registration: Box<dyn Registration>,
    /// The windows that are bound to it.
    windows: usize,
}

#[derive(Default)]
pub struct Memory {
    regions: Table<ibv_mr, Registered>,
    /// With the key by which the provider knows each.
    by_key: FxHashMap<u32, (Arc<Region>, LocalKey)>,
    windows: Table<ibv_mw, Window>,
    /// By their keys without the tag.
    window_keys: FxHashMap<u32, Key<ibv_mw>>,
}

/// A scatter list that has been checked, and so lies in the program's registered memory.
#[derive(Default)]
pub struct Scatter {
    pub entries: SmallVec<[ScatterEntry; 1]>,
    regions: SmallVec<[Arc<Region>; 1]>,
}

impl Region {
    /// The addresses of `length` bytes that work names by `start`.
    fn part(&self, start: u64, length: u64) -> Option<Range<u64>> {
        let offset = start.checked_sub(self.start)?;
        let end = offset
            .checked_add(length)
            .filter(|&end| end <= self.length)?;
        Some(self.address + offset..self.address + end)
    }
}

impl Scatter {
    pub fn uses(&self, region: &Arc<Region>) -> bool {
        self.regions.iter().any(|own| Arc::ptr_eq(own, region))
    }
}

impl Memory {
    /// Checks a list as a device does when it comes to the work, and says what is wrong with it.
    #[inline]
    pub fn scatter(
        &self,
        pd: *mut ibv_pd,
        list: &[ibv_sge],
        needs: Rights,
    ) -> Result<Scatter, String> {
        let mut scatter = Scatter::default();
        for &ibv_sge { addr, length, lkey } in list.iter().filter(|entry| entry.length > 0) {
            let found = self.by_key.get(&lkey).filter(|it| it.0.domain == pd.into());
            let (region, key) = found.ok_or_else(|| {
                format!("the local key {lkey:#x} is of no region in this protection domain")
            })?;
            let part = region.part(addr, length.into()).ok_or_else(|| {
                format!("{length} bytes at {addr:#x} reach outside the region of the local key {lkey:#x}")
            })?;
            if !region.rights.contains(needs) {
                let right = match region.rights.contains(Rights::LOCAL_WRITE) {
                    true => "IBV_ACCESS_REMOTE_WRITE, which this NIC wants of a READ's sink",
                    false => "IBV_ACCESS_LOCAL_WRITE",
                };
                return Err(format!(
                    "the region of the local key {lkey:#x} lacks {right}"
                ));
            }
            let (address, key) = (part.start, *key);
            scatter.entries.push(ScatterEntry {
                address,
                length,
                key,
            });
            scatter.regions.push(region.clone());
        }
        Ok(scatter)
    }
}

impl Adapter {
    pub fn create_domain(&mut self, context: *mut ibv_context) -> Outcome<Key<ibv_pd>> {
        self.check_context(context)?;
        let domain = self.provider.open_domain(&self.device)?;
        let (keys, handle) = (Keys::of(&domain)?, self.next_serial() as u32);
        let shown = Shown::new(ibv_pd { context, handle });
        Ok(self.domains.add(
            shown.key(),
            Domain {
                shown,
                domain,
                keys,
                users: 0,
            },
        ))
    }

    pub fn destroy_domain(&mut self, key: Key<ibv_pd>) -> Outcome {
        let users = self.domains.get(key)?.users;
        require!(BUSY unless users == 0, "the domain still has {users} of its objects");
        self.domains.remove(key).map(drop)
    }

    pub(super) fn leave_domain(&mut self, pd: *mut ibv_pd) {
        if let Some(domain) = self.domains.find(pd) {
            domain.users = domain.users.saturating_sub(1);
        }
    }

    pub(super) fn close_memory(&mut self, context: *mut ibv_context) -> Outcome {
        for key in self
            .memory
            .windows
            .keys_where(|it| it.shown.context == context)
        {
            self.destroy_window(key)?;
        }
        for key in self
            .memory
            .regions
            .keys_where(|it| it.shown.context == context)
        {
            self.deregister(key)?;
        }
        let domains = self.domains.keys_where(|it| it.shown.context == context);
        domains
            .into_iter()
            .try_for_each(|key| self.destroy_domain(key))
    }

    /// # Safety
    ///
    /// The program keeps the memory mapped until it deregisters it.
    pub unsafe fn register(&mut self, asked: Registering) -> Outcome<Key<ibv_mr>> {
        let region = self.check_region(asked)?;
        // SAFETY: by our contract.
        let registered = unsafe { self.open_region(region, None) }?;
        Ok(self.memory.regions.add(registered.shown.key(), registered))
    }

    /// What a region was registered with.
    pub fn registering(&mut self, key: Key<ibv_mr>) -> Outcome<Registering> {
        let region = &self.memory.regions.get(key)?.region;
        Ok(Registering {
            pd: region.domain.pointer(),
            address: region.address,
            length: region.length,
            start: region.start,
            access: region.rights.bits(),
        })
    }

    /// The region keeps its key, which the peer may know already.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn reregister(&mut self, key: Key<ibv_mr>, asked: Registering) -> Outcome {
        self.check_unbound(key)?;
        let region = self.check_region(asked)?;
        let old = self.memory.regions.remove(key)?;
        let remote_key = old.registration.remote_key();
        let mut shown = self.close_region(old);
        // SAFETY: by our contract.
        let new = unsafe { self.open_region(region, Some(remote_key)) }?;
        *shown = *new.shown;
        self.memory.regions.add(key, Registered { shown, ..new });
        Ok(())
    }

    pub fn deregister(&mut self, key: Key<ibv_mr>) -> Outcome {
        self.check_unbound(key)?;
        let registered = self.memory.regions.remove(key)?;
        self.close_region(registered);
        Ok(())
    }

    fn check_unbound(&mut self, key: Key<ibv_mr>) -> Outcome {
        let windows = self.memory.regions.get(key)?.windows;
        require!(BUSY unless windows == 0, "a window is still bound to the region");
        Ok(())
    }

    fn check_region(&mut self, asked: Registering) -> Outcome<Region> {
        let Registering {
            pd,
            address,
            length,
            access,
            ..
        } = asked;
        let start = if access & IBV_ACCESS_ZERO_BASED == 0 {
            asked.start
        } else {
            0
        };
        let rights = self.rights(access)?;
        let wraps = address.max(start).checked_add(length).is_none();
        require!(length > 0 && !wraps, "a region cannot have {length} bytes");
        within("the length", length, "max_mr_size", self.model.region_size)?;
        self.domains.get(pd)?;
        populate(address..address + length, rights)?;
        Ok(Region {
            domain: pd.into(),
            address,
            length,
            start,
            rights,
        })
    }

    /// # Safety
    ///
    /// As for [`register`](Self::register), and the region has been checked.
    unsafe fn open_region(
        &mut self,
        region: Region,
        key: Option<RemoteKey>,
    ) -> Outcome<Registered> {
        let Region {
            address,
            length,
            start,
            rights,
            ..
        } = region;
        let (pd, domain) = (region.domain.pointer(), self.domains.get(region.domain)?);
        let naming = Naming {
            start,
            key,
            can_be_invalidated: false,
        };
        // SAFETY: it is mapped with the access that the rights take, and stays so by our contract.
        let registration = unsafe {
            domain
                .keys
                .register_as(address..address + length, rights, naming)
        };
        let registration = registration.ok_or(Errno::NOMEM)?;
        domain.users += 1;
        let key = registration.remote_key().0;
        let shown = Shown::new(ibv_mr {
            context: domain.shown.context,
            pd,
            addr: std::ptr::with_exposed_provenance_mut(address as usize),
            length: length as usize,
            handle: key,
            lkey: key,
            rkey: key,
        });
        let region = Arc::new(region);
        self.memory
            .by_key
            .insert(key, (region.clone(), registration.local_key()));
        Ok(Registered {
            shown,
            region,
            registration,
            windows: 0,
        })
    }

    fn rights(&self, access: u32) -> Outcome<Rights> {
        let on_demand = access & IBV_ACCESS_ON_DEMAND;
        require!(OPNOTSUPP unless on_demand == 0, "there is no paging on demand");
        let hints = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
        let unknown = || {
            Failure::new(
                Errno::INVAL,
                format!("{access:#x} has unknown access flags"),
            )
        };
        let rights = Rights::from_bits(access & !hints).ok_or_else(unknown)?;
        require!(
            rights.contains(Rights::LOCAL_WRITE) || !changes_memory(rights),
            "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too"
        );
        let is_unused = rights.intersects(Rights::REMOTE_ATOMIC | Rights::BIND_WINDOWS);
        require!(
            !(is_unused && self.model.has_quirk(Quirk::RefusesUnusedRights)),
            "{} refuses the rights for atomics and windows",
            self.model.name()
        );
        Ok(rights)
    }

    /// Afterwards nothing touches the memory, which the program may unmap.
    fn close_region(&mut self, registered: Registered) -> Shown<ibv_mr> {
        let Registered {
            shown,
            region,
            registration,
            ..
        } = registered;
        self.memory.by_key.remove(&registration.remote_key().0);
        drop(registration);
        self.leave_domain(region.domain.pointer());
        if Arc::strong_count(&region) > 1 {
            self.spoil_receives(&region);
            self.stop_work_in(&region);
        }
        shown
    }
}

fn changes_memory(rights: Rights) -> bool {
    rights.intersects(Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC)
}

/// Faults the pages in, as pinning them would, and so finds those that are missing or protected.
fn populate(addresses: Range<u64>, rights: Rights) -> Outcome {
    let start = addresses.start as usize & !(rustix::param::page_size() - 1);
    let (advice, use_) = match rights.contains(Rights::LOCAL_WRITE) {
        true => (libc::MADV_POPULATE_WRITE, "writing"),
        false => (libc::MADV_POPULATE_READ, "reading"),
    };
    let page = std::ptr::with_exposed_provenance_mut(start);
    // SAFETY: this advice changes no contents, and fails for what is not mapped.
    let advise = |length| unsafe { libc::madvise(page, length, advice) } == 0;
    // Linux before 5.14 refuses the advice itself, even for no bytes.
    let is_mapped = advise(addresses.end as usize - start) || !advise(0);
    require!(FAULT unless is_mapped, "the memory is not all mapped for {use_}");
    Ok(())
}
