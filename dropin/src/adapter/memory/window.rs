//! Windows, which open part of a region under a key of their own.

use anyrdma_core::provider::Registration;
use anyrdma_core::{RemoteKey, Rights};
use anyrdma_profiles::Verb;
use anyrdma_userspace::Naming;

use super::{Memory, changes_memory};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::Outcome;
use crate::table::{Key, Shown};

/// The part of a window's key that the program chooses.
const TAG: u32 = 0xff;

pub(super) struct Window {
    pub(super) shown: Shown<ibv_mw>,
    key: u32,
    bound: Option<(Key<ibv_mr>, Box<dyn Registration>)>,
}

/// A request to bind a window.
#[derive(Clone, Copy)]
pub struct Bind {
    window: Key<ibv_mw>,
    key: u32,
    region: Option<Key<ibv_mr>>,
    start: u64,
    length: u64,
    access: u32,
}

impl From<bind_mw_t> for Bind {
    fn from(
        bind_mw_t {
            mw,
            rkey,
            bind_info,
        }: bind_mw_t,
    ) -> Self {
        Self {
            window: mw.into(),
            key: rkey,
            region: Key::given(bind_info.mr),
            start: bind_info.addr,
            length: bind_info.length,
            access: bind_info.mw_access_flags,
        }
    }
}

impl Memory {
    fn unbind(&mut self, window: Key<ibv_mw>) {
        let bound = self.windows.find(window).and_then(|it| it.bound.take());
        if let Some(region) = bound.and_then(|(region, _)| self.regions.find(region)) {
            region.windows -= 1;
        }
    }

    /// Closes a window of type 2, for this end or the peer.
    pub fn invalidate(&mut self, pd: *mut ibv_pd, key: u32) -> Result<(), String> {
        let found = self
            .window_keys
            .get(&(key & !TAG))
            .and_then(|&it| self.windows.find(it));
        let window = found.filter(|it| it.key == key && it.shown.pd == pd);
        let window = window
            .filter(|it| it.shown.type_ == IBV_MW_TYPE_2)
            .map(|it| it.shown.key());
        let missing = || format!("the key {key:#x} to invalidate is of no window of type 2 here");
        self.unbind(window.ok_or_else(missing)?);
        Ok(())
    }
}

impl Adapter {
    pub fn create_window(&mut self, pd: *mut ibv_pd, type_: u32) -> Outcome<Key<ibv_mw>> {
        self.model.offer(Verb::Windows, "memory windows")?;
        require!(
            matches!(type_, IBV_MW_TYPE_1 | IBV_MW_TYPE_2),
            "no window has type {type_}"
        );
        let domain = self.domains.get(pd)?;
        domain.users += 1;
        // The transports keep the lowest and the highest index to themselves.
        let draw = || (anyrdma_runtime::random() as u32).clamp(TAG + 1, !TAG - 1) & !TAG;
        let mut rkey = draw();
        while self.memory.window_keys.contains_key(&rkey) {
            rkey = draw();
        }
        let context = domain.shown.context;
        let shown = Shown::new(ibv_mw {
            context,
            pd,
            rkey,
            handle: rkey,
            type_,
        });
        self.memory.window_keys.insert(rkey, shown.key());
        Ok(self.memory.windows.add(
            shown.key(),
            Window {
                shown,
                key: rkey,
                bound: None,
            },
        ))
    }

    pub fn destroy_window(&mut self, key: Key<ibv_mw>) -> Outcome {
        self.memory.unbind(key);
        let window = self.memory.windows.remove(key)?;
        self.memory.window_keys.remove(&(window.key & !TAG));
        self.leave_domain(window.shown.pd);
        Ok(())
    }

    /// The next key of a window of type 1, which `post` is to bind, and which the program sees if it does.
    pub fn rekey_window(
        &mut self,
        mw: *mut ibv_mw,
        post: impl FnOnce(&mut Self, u32) -> Outcome,
    ) -> Outcome {
        let old = self.memory.windows.get(mw)?.shown.rkey;
        let new = old & !TAG | old.wrapping_add(1) & TAG;
        post(self, new)?;
        self.memory.windows.get(mw)?.shown.rkey = new;
        Ok(())
    }

    pub fn bind(&mut self, pd: *mut ibv_pd, bind: Bind) -> Result<(), String> {
        let window = self
            .memory
            .windows
            .find(bind.window)
            .filter(|it| it.shown.pd == pd);
        let window = window.ok_or("the window is not of this protection domain")?;
        let can_be_invalidated = window.shown.type_ == IBV_MW_TYPE_2;
        if can_be_invalidated && (window.bound.is_some() || bind.length == 0) {
            return Err(
                "a window of type 2 is bound once, to at least a byte, and then invalidated".into(),
            );
        }
        let key = window.key & !TAG | bind.key & TAG;
        window.key = key;
        self.memory.unbind(bind.window);
        let Some(mr) = bind.region.filter(|_| bind.length > 0) else {
            return Ok(());
        };
        let registered = self
            .memory
            .regions
            .find(mr)
            .filter(|it| it.region.domain == pd.into());
        let registered =
            registered.ok_or("the window's region is not of this protection domain")?;
        let (region, rights) = (
            &registered.region,
            Rights::from_bits_truncate(bind.access) & Rights::REMOTE,
        );
        if !region.rights.contains(Rights::BIND_WINDOWS) {
            return Err("the window's region lacks IBV_ACCESS_MW_BIND".into());
        }
        if changes_memory(rights) && !region.rights.contains(Rights::LOCAL_WRITE) {
            return Err("the window's region lacks IBV_ACCESS_LOCAL_WRITE".into());
        }
        let part = region
            .part(bind.start, bind.length)
            .ok_or("the window reaches outside its region")?;
        let start = if bind.access & IBV_ACCESS_ZERO_BASED == 0 {
            bind.start
        } else {
            0
        };
        let naming = Naming {
            start,
            key: Some(RemoteKey(key)),
            can_be_invalidated,
        };
        let keys = &self.domains.find(pd).ok_or("the domain has gone")?.keys;
        // SAFETY: it lies in a region that allows as much, and that stays while a window is bound to it.
        let registration = unsafe { keys.register_as(part, rights, naming) };
        let registration = registration.ok_or("the window's new key is in use")?;
        registered.windows += 1;
        if let Some(window) = self.memory.windows.find(bind.window) {
            window.bound = Some((mr, registration));
        }
        Ok(())
    }
}
