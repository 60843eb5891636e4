//! The memory keys of a protection domain.

use std::any::Any;
use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyrdma_core::provider::{LocalKey, Origin, Registrar, Registration, Span};
use anyrdma_core::{Device, Domain, Error, ErrorKind, RemoteKey, Result, Rights, Roles, Step};

use crate::external::{self, External};
use crate::region::Region;
use crate::{Area, KeyTable};

/// Why memory was refused to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The key was never given out, or has been invalidated or closed.
    UnknownKey,
    /// The key is that of a grant which was dropped. This need not end the connection.
    Dropped,
    /// The key belongs to another protection domain.
    OtherDomain,
    /// The range does not lie within the region.
    Bounds,
    /// The range runs past the end of the address space.
    Wrap,
    /// The region is not open for this.
    Rights,
    /// An atomic's target is not eight aligned bytes.
    Misaligned,
    /// The memory is a mapped file's, and the file has lost it.
    Unreadable,
}

impl Fault {
    /// The words for [`Unreadable`](Self::Unreadable).
    pub const UNREADABLE: &str = "a mapped file was truncated, or cannot be read";
}

/// The keys of one protection domain.
#[derive(Clone, Debug)]
pub struct Keys {
    domain: u64,
    /// The grants that were dropped last, oldest first, with what each was open for.
    dropped: Arc<Mutex<VecDeque<(u32, Rights)>>>,
    /// Whether it keeps that list, so that using such a grant ends nothing.
    forgives: bool,
    table: Arc<KeyTable>,
    observer: Option<Arc<dyn Observer>>,
}

/// A model of a device, which is asked before each registration in a domain.
pub trait Observer: Any + Debug + Send + Sync {
    /// Fails, or returns something to keep for as long as the registration lasts.
    fn admit(&self, length: usize, roles: Roles, rights: Rights) -> Result<Box<dyn Send + Sync>>;
}

/// How verbs let a program name its memory.
#[derive(Clone, Copy, Debug)]
pub struct Naming {
    /// The address by which the first byte is known.
    pub start: u64,
    /// The key, if it is not to be drawn.
    pub key: Option<RemoteKey>,
    /// Whether a message can close it, as it can a window of type 2.
    pub can_be_invalidated: bool,
}

/// How many dropped grants a domain remembers.
const REMEMBERED: usize = 4096;

impl Keys {
    /// A new domain on `device`.
    pub fn open_domain(device: Arc<Device>) -> Domain {
        Self::open_modelled_domain(device, KeyTable::of_process(), None)
    }

    /// A new domain with its keys in `table`.
    pub fn open_modelled_domain(
        device: Arc<Device>,
        table: Arc<KeyTable>,
        observer: Option<Arc<dyn Observer>>,
    ) -> Domain {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let keys = Self {
            domain: NEXT.fetch_add(1, Ordering::Relaxed),
            dropped: Arc::default(),
            forgives: device.plain_capabilities.behaviour.survives_dropped_grants,
            table,
            observer,
        };
        Domain::from_registrar(device, keys)
    }

    /// Its observer, if that is an `O`.
    pub fn observer<O: Observer>(&self) -> Option<&O> {
        (self.observer.as_deref()? as &dyn Any).downcast_ref()
    }

    /// The address that the wire shows for memory that starts at `address`.
    pub fn public_address(&self, address: u64) -> u64 {
        self.table.public_address(address)
    }

    /// The keys of a domain from [`open_domain`](Self::open_domain).
    pub fn of(domain: &Domain) -> Result<Self> {
        domain.registrar().cloned().ok_or_else(|| {
            let message = format!("{domain:?} does not belong to a userspace transport");
            Error::new(ErrorKind::InvalidInput, Step::Prepare, message)
        })
    }

    /// The memory that a peer names, if it is open for `right`, one of [`Rights::REMOTE`].
    ///
    /// Zero bytes need no key, as on a device.
    pub fn check(
        &self,
        key: RemoteKey,
        address: u64,
        length: usize,
        right: Rights,
    ) -> Result<Area, Fault> {
        if length == 0 {
            return Ok(Area::default());
        }
        match self.find(key.0) {
            Err(Fault::UnknownKey) if self.was_dropped(key, right) => Ok(Area::dropped(length)),
            found => Area::granted(found?, (address, length), right),
        }
    }

    /// Whether a device that places READ responses as it does WRITEs could use this sink. Here a
    /// registration's local and remote keys are the same number.
    pub fn check_tagged_sink(&self, key: RemoteKey) -> Result<(), Fault> {
        if key.0 == External::DmaBuf.key().0 {
            // It was registered as a sink, and has no other way to lose a sink's rights.
            return Ok(());
        }
        let writable = self.find(key.0)?.rights().contains(Rights::REMOTE_WRITE);
        writable.then_some(()).ok_or(Fault::Rights)
    }

    /// Closes a grant at the peer's request. [`Fault::Rights`] means that the key is not a grant's.
    pub fn invalidate(&self, key: RemoteKey) -> Result<(), Fault> {
        let region = match self.find(key.0) {
            Err(Fault::UnknownKey) if self.was_dropped(key, Rights::empty()) => return Ok(()),
            found => found?,
        };
        if !region.can_be_invalidated {
            return Err(Fault::Rights);
        }
        region.invalidate();
        Ok(())
    }

    #[cold]
    fn was_dropped(&self, key: RemoteKey, right: Rights) -> bool {
        let dropped = self.dropped();
        (dropped.iter().rev()).any(|&(old, rights)| old == key.0 && rights.contains(right))
    }

    fn dropped(&self) -> MutexGuard<'_, VecDeque<(u32, Rights)>> {
        self.dropped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, key: u32) -> Result<Arc<Region>, Fault> {
        let region = self.table.shard(key).get(&key).cloned();
        match region.filter(|region| region.is_valid()) {
            None => Err(Fault::UnknownKey),
            Some(region) if region.domain != self.domain => Err(Fault::OtherDomain),
            Some(region) => Ok(region),
        }
    }
}

#[allow(unsafe_code, reason = "a region counts on the caller's promise")]
impl Registrar for Keys {
    fn copies_in_software(&self) -> bool {
        true
    }

    unsafe fn register(
        &self,
        span: Span,
        roles: Roles,
        rights: Rights,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: by our contract.
        unsafe { self.add(span, roles, rights, None) }
    }

    unsafe fn register_external(
        &self,
        origin: Origin<'_>,
        span: Span,
        roles: Roles,
        rights: Rights,
    ) -> Result<Box<dyn Registration>> {
        let kind = External::admit(origin, rights)?;
        if kind == External::File {
            external::require_file_reads()?;
        }
        // SAFETY: by our contract, and it is mapped with the access that the rights take.
        unsafe { self.add(span, roles, rights, Some(kind)) }
    }
}

impl Keys {
    /// Opens `addresses` with exactly `rights`. `None` means that the key is taken.
    ///
    /// # Safety
    ///
    /// Until the registration is dropped they stay mapped, and writable if the rights let anyone write.
    /// No Rust code has a reference to them.
    #[allow(unsafe_code, reason = "the region counts on the caller's promise")]
    pub unsafe fn register_as(
        &self,
        addresses: std::ops::Range<u64>,
        rights: Rights,
        naming: Naming,
    ) -> Option<Box<dyn Registration>> {
        let (start, roles) = (naming.start, Roles::all());
        let external = External::detect(&addresses, rights);
        // SAFETY: by our contract, and dropping the registration closes the region.
        let mut region =
            unsafe { Region::new(addresses, start, self.domain, roles, rights, external) };
        region.can_be_invalidated = naming.can_be_invalidated;
        let region = Arc::new(region);
        Some(Box::new(Registered {
            key: match naming.key {
                Some(key) => self.table.insert_at(key.0, &region)?,
                None => self.table.insert(&region),
            },
            region,
            keys: self.clone(),
            _admitted: None,
        }))
    }

    /// # Safety
    ///
    /// As for [`Region::new`], until the registration is closed.
    #[allow(unsafe_code, reason = "the region counts on the caller's promise")]
    unsafe fn add(
        &self,
        span: Span,
        roles: Roles,
        rights: Rights,
        external: Option<External>,
    ) -> Result<Box<dyn Registration>> {
        let admitted = (self.observer.as_ref()).map(|it| it.admit(span.len(), roles, rights));
        let (_admitted, start) = (
            admitted.transpose()?,
            self.table.region_address(span.address()),
        );
        // SAFETY: by our contract, and closing or dropping the registration closes the region.
        let region =
            unsafe { Region::new(addresses(span), start, self.domain, roles, rights, external) };
        let region = Arc::new(region);
        Ok(Box::new(Registered {
            key: self.table.insert(&region),
            region,
            keys: self.clone(),
            _admitted,
        }))
    }
}

fn addresses(span: Span) -> std::ops::Range<u64> {
    span.address()..span.address() + span.len() as u64
}

struct Registered {
    key: u32,
    region: Arc<Region>,
    keys: Keys,
    _admitted: Option<Box<dyn Send + Sync>>,
}

impl Registration for Registered {
    fn local_key(&self) -> LocalKey {
        (self.region.external).map_or(LocalKey(self.key), External::key)
    }

    fn remote_key(&self) -> RemoteKey {
        RemoteKey(self.key)
    }

    fn remote_address(&self, _: Span) -> u64 {
        self.region.start
    }

    fn close(&mut self) -> Result<()> {
        self.region.close();
        Ok(())
    }

    fn abandon(&self) {
        let rights = self.region.open_rights();
        if !self.keys.forgives || rights.is_empty() || !self.region.is_valid() {
            return;
        }
        let mut dropped = self.keys.dropped();
        if dropped.len() == REMEMBERED {
            dropped.pop_front();
        }
        dropped.push_back((self.key, rights));
        self.region.abandon();
    }

    fn exclusively(&self, span: Span, copy: &mut dyn FnMut()) {
        let _claim = self.region.claim_for_owner(addresses(span), true);
        copy();
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.region.close();
        self.keys.table.shard(self.key).remove(&self.key);
    }
}
