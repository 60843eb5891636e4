//! Objects that the program knows by their addresses.

use std::any::type_name;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use rustc_hash::FxHashMap;

use crate::failure::{Errno, Failure, Outcome};

/// A C structure that stays in one place, where the program reads it, and sets the fields that are its own.
pub struct Shown<C>(NonNull<C>);

// SAFETY: the structures are plain data, whose pointers are never followed here.
unsafe impl<C> Send for Shown<C> {}

impl<C> Shown<C> {
    pub fn new(value: C) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    /// As the structure that it starts with.
    pub fn key<Start>(&self) -> Key<Start> {
        self.0.as_ptr().cast::<Start>().into()
    }

    pub fn pointer(&self) -> *mut C {
        self.0.as_ptr()
    }
}

impl<C> Deref for Shown<C> {
    type Target = C;

    fn deref(&self) -> &C {
        // SAFETY: it lives until the drop, and the program changes no field during a call that uses it.
        unsafe { self.0.as_ref() }
    }
}

impl<C> DerefMut for Shown<C> {
    fn deref_mut(&mut self) -> &mut C {
        // SAFETY: as above, and only fields that verbs leave to the library are written.
        unsafe { self.0.as_mut() }
    }
}

impl<C> Drop for Shown<C> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and verbs forbid its use once it is destroyed.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The address of a `C`, which may be anything that the program passed.
pub struct Key<C>(pub usize, PhantomData<fn() -> C>);

impl<C> Key<C> {
    pub fn pointer(self) -> *mut C {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// `None` for a null pointer.
    pub fn given(pointer: *mut C) -> Option<Self> {
        (!pointer.is_null()).then(|| pointer.into())
    }
}

impl<C> From<*mut C> for Key<C> {
    fn from(pointer: *mut C) -> Self {
        Self(pointer.expose_provenance(), PhantomData)
    }
}

impl<C> Clone for Key<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Key<C> {}

impl<C> PartialEq for Key<C> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<C> Eq for Key<C> {}

impl<C> Hash for Key<C> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

/// All the objects of one kind.
pub struct Table<C, T>(FxHashMap<Key<C>, T>);

impl<C, T> Default for Table<C, T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<C, T> Table<C, T> {
    pub fn add(&mut self, key: Key<C>, object: T) -> Key<C> {
        self.0.insert(key, object);
        key
    }

    #[inline]
    pub fn find(&mut self, key: impl Into<Key<C>>) -> Option<&mut T> {
        self.0.get_mut(&key.into())
    }

    #[inline]
    pub fn get(&mut self, key: impl Into<Key<C>>) -> Outcome<&mut T> {
        self.find(key).ok_or_else(Self::unknown)
    }

    pub fn remove(&mut self, key: impl Into<Key<C>>) -> Outcome<T> {
        self.0.remove(&key.into()).ok_or_else(Self::unknown)
    }

    pub fn values(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }

    pub fn keys_where(&self, is_chosen: impl Fn(&T) -> bool) -> Vec<Key<C>> {
        let chosen = self.0.iter().filter(|(_, object)| is_chosen(object));
        chosen.map(|(&key, _)| key).collect()
    }

    #[cold]
    fn unknown() -> Failure {
        let name = type_name::<C>().rsplit(':').next().unwrap_or_default();
        let rule = format!("the {name} is null, was destroyed, or was made before a fork");
        Failure::new(Errno::INVAL, rule)
    }
}
