//! What every kind of view has in common: a range, and the registrations that cover it.

use std::sync::Arc;

use super::allocation::Allocation;
use super::registered::Registered;
use super::{Domain, LocalKey, Registration, Rights, Roles, Span, misuse};
use crate::{Error, ErrorKind, Result, Step};

/// Cloning one makes an alias, which only the view types may do, each by its own rule.
#[derive(Clone)]
pub(super) struct View {
    pub(super) span: Span,
    backing: Arc<Backing>,
}

/// A stack from the newest registration down to the allocation.
///
/// Views that are cut from one another share their stack, and each can extend it alone. So a
/// registration lasts exactly as long as some view that can use it.
enum Backing {
    Allocated(Allocation),
    Registered(Layer),
}

struct Layer {
    domain: Domain,
    roles: Roles,
    key: LocalKey,
    registration: Registered,
    /// `None` only while the layer is taken apart.
    below: Option<Arc<Backing>>,
}

impl View {
    pub(super) fn new((allocation, span): (Allocation, Span)) -> Self {
        Self {
            span,
            backing: Arc::new(Backing::Allocated(allocation)),
        }
    }

    pub(super) fn register(&mut self, domain: &Domain, roles: Roles, rights: Rights) -> Result<()> {
        let registration = domain.register(self.span, roles, rights)?;
        self.add_registration(domain, roles, registration);
        Ok(())
    }

    /// Takes a registration of the whole view.
    pub(super) fn add_registration(
        &mut self,
        domain: &Domain,
        roles: Roles,
        registration: Option<Box<dyn Registration>>,
    ) {
        let registration = Registered::new(registration);
        self.backing = Arc::new(Backing::Registered(Layer {
            domain: domain.clone(),
            roles,
            key: registration.local_key(),
            registration,
            below: Some(self.backing.clone()),
        }));
    }

    /// Closes the newest registration, which no other view may share.
    pub(super) fn close_newest(&mut self) -> Result<()> {
        let Some(Backing::Registered(layer)) = Arc::get_mut(&mut self.backing) else {
            return Err(misuse("other pieces of this memory still exist"));
        };
        layer.registration.close()?;
        if let Some(below) = layer.below.take() {
            self.backing = below;
        }
        Ok(())
    }

    pub(super) fn forget_registrations(&mut self) {
        while let Backing::Registered(Layer {
            below: Some(below), ..
        }) = &*self.backing
        {
            self.backing = below.clone();
        }
    }

    /// The vector behind this view, if the view is all of it and no other exists.
    pub(super) fn take_vector(&mut self) -> Option<Vec<u8>> {
        let mut backing = &mut self.backing;
        loop {
            match Arc::get_mut(backing)? {
                Backing::Registered(layer) => backing = layer.below.as_mut()?,
                Backing::Allocated(Allocation::Vector(bytes)) if bytes.len() == self.span.len() => {
                    break;
                }
                Backing::Allocated(_) => return None,
            }
        }
        self.forget_registrations();
        match Arc::get_mut(&mut self.backing)? {
            Backing::Allocated(Allocation::Vector(bytes)) => Some(std::mem::take(bytes)),
            _ => None,
        }
    }

    /// Keeps the bytes from `at` on, and returns those before it.
    pub(super) fn split_to(&mut self, at: usize) -> Result<Self> {
        let head = self.part(super::within(..at, self.span.len())?);
        self.span = self.span.part(at..self.span.len());
        Ok(head)
    }

    pub(super) fn part(&self, range: std::ops::Range<usize>) -> Self {
        Self {
            span: self.span.part(range),
            backing: self.backing.clone(),
        }
    }

    #[inline(always)]
    pub(super) fn checked_part(&self, offset: usize, length: usize) -> Option<Self> {
        Some(Self {
            span: self.span.checked_part(offset, length)?,
            backing: self.backing.clone(),
        })
    }

    /// Drops it, without first copying all of it to where a destructor could see it.
    #[inline(always)]
    pub(super) fn release(self) {
        drop(self.backing);
    }

    pub(super) fn is_unique(&mut self) -> bool {
        Arc::get_mut(&mut self.backing).is_some()
    }

    /// Grows over `next`, which the caller then drops.
    pub(super) fn join(&mut self, next: &Self) -> Result<()> {
        let adjacent = self.span.as_ptr().wrapping_add(self.span.len()) == next.span.as_ptr();
        match std::ptr::NonNull::new(self.span.as_ptr()) {
            Some(start) if adjacent && Arc::ptr_eq(&self.backing, &next.backing) => {
                self.span = Span::new(start, self.span.len() + next.span.len());
                Ok(())
            }
            _ => Err(misuse(
                "only neighbours with the same registrations can be joined",
            )),
        }
    }

    #[inline]
    pub(super) fn key(&self, domain: &Domain, roles: Roles) -> Option<LocalKey> {
        Some(self.layer_for(domain, roles)?.key)
    }

    pub(super) fn newest_domain(&self) -> Option<&Domain> {
        Some(&self.backing.layer()?.domain)
    }

    /// The registration that [`key`](Self::key) finds.
    pub(super) fn registration(&self, domain: &Domain, roles: Roles) -> Option<&dyn Registration> {
        self.layer_for(domain, roles)?.registration.get()
    }

    #[inline]
    fn layer_for(&self, domain: &Domain, roles: Roles) -> Option<&Layer> {
        // Unlike `layers`, this looks at the next only when it has to.
        let mut layer = self.backing.layer()?;
        while layer.domain != *domain || !layer.roles.contains(roles) {
            layer = layer.below.as_deref()?.layer()?;
        }
        Some(layer)
    }

    #[cold]
    pub(super) fn unregistered(&self, domain: &Domain, roles: Roles) -> Error {
        let message = if let Some(layer) = self.layers().find(|layer| layer.domain == *domain) {
            format!(
                "the memory is registered for {:?}, not for {roles:?}",
                layer.roles
            )
        } else if let Some(layer) = self.layers().next() {
            format!(
                "the memory is registered in {:?}, not in this connection's {domain:?}",
                layer.domain
            )
        } else {
            "the memory is not registered".to_owned()
        };
        Error::new(ErrorKind::InvalidInput, Step::Post, message)
            .with_fix("register it in the connection's domain, for the role it is used in")
    }

    #[inline]
    fn layers(&self) -> impl Iterator<Item = &Layer> {
        std::iter::successors(self.backing.layer(), |layer| {
            layer.below.as_deref()?.layer()
        })
    }
}

impl Backing {
    #[inline]
    fn layer(&self) -> Option<&Layer> {
        match self {
            Self::Registered(layer) => Some(layer),
            Self::Allocated(_) => None,
        }
    }
}

impl Layer {
    /// Closes the registration and lets go of what is below, or leaks that if the device may still
    /// reach it.
    fn peel(&mut self) -> Option<Arc<Backing>> {
        let below = self.below.take()?;
        if !self.registration.closes() {
            std::mem::forget(below);
            return None;
        }
        Some(below)
    }
}

/// A loop, because recursion would overflow the stack on a tall stack.
impl Drop for Layer {
    fn drop(&mut self) {
        let mut below = self.peel();
        while let Some(Backing::Registered(mut layer)) = below.and_then(Arc::into_inner) {
            below = layer.peel();
        }
    }
}
