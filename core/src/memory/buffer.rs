//! The exclusive view.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, slice};

use super::allocation::{Alignment, Allocation};
use super::view::View;
use super::{Domain, Registration, Roles, SharedBuffer, Span, misuse};
use crate::{Error, Refused, Result, Step};

/// Bytes that only their holder can touch, and that derefs to a slice.
///
/// A buffer has a fixed capacity and a length. Sends, WRITEs and grants use the length; a receive
/// uses the capacity and sets the length. Every byte is always initialised.
///
/// Posting gives a buffer away, so it cannot be used while the device has it:
///
/// ```compile_fail,E0382
/// # use anyrdma_core::{Buffer, Operation};
/// let mut buffer = Buffer::from(vec![0; 8]);
/// let operation = Operation::receive(buffer);
/// buffer[0] = 1;
/// ```
pub struct Buffer {
    pub(super) view: View,
    length: usize,
}

/// The cutting, joining and filling of a type that is a `view` and a `length`. A `ReadSink` does not
/// wrap a [`Buffer`] for these, because that would lend its bytes.
macro_rules! divisible {
    () => {
        /// Cuts off and returns the first `at` bytes of the capacity.
        pub fn split_to(&mut self, at: usize) -> Result<Self> {
            let head = Self {
                view: self.view.split_to(at)?,
                length: self.length.min(at),
            };
            self.length -= head.length;
            Ok(head)
        }

        /// Cuts off and returns the capacity from `at` on.
        pub fn split_off(&mut self, at: usize) -> Result<Self> {
            let head = self.split_to(at)?;
            Ok(std::mem::replace(self, head))
        }

        /// Cuts the capacity into pieces of `size` bytes, and a shorter last one if some are left.
        pub fn into_chunks(
            mut self,
            size: usize,
        ) -> Result<impl Iterator<Item = Self>, Refused<Self>> {
            if size == 0 {
                return Err(Refused::new(misuse("a chunk cannot be empty"), self));
            }
            Ok(std::iter::from_fn(move || match self.capacity() {
                0 => None,
                left => self.split_to(size.min(left)).ok(),
            }))
        }

        /// Takes back the piece that was cut off right after this one. The length runs to the end of `next`'s.
        pub fn join(&mut self, next: Self) -> Result<(), Refused<Self>> {
            let length = self.capacity() + next.length;
            self.view
                .join(&next.view)
                .map_err(|error| Refused::new(error, next))?;
            self.length = length;
            Ok(())
        }

        /// A second view of `length` bytes from `offset` on, if the capacity has them. It is for a
        /// language whose programs keep operations apart by themselves.
        ///
        /// # Safety
        ///
        /// While both exist, no reference is made to the bytes of either, and no byte that one
        /// operation writes is used by another.
        #[doc(hidden)]
        #[inline(always)]
        pub unsafe fn alias(&self, offset: usize, length: usize) -> Option<Self> {
            let view = self.view.checked_part(offset, length)?;
            Some(Self { view, length })
        }

        /// Whether no other view shares its newest registration.
        #[doc(hidden)]
        pub fn is_unique(&mut self) -> bool {
            self.view.is_unique()
        }

        /// Takes as much of `length` as fits, and returns how much that is.
        #[inline]
        pub(super) fn fill(&mut self, length: usize) -> usize {
            self.length = length.min(self.capacity());
            self.length
        }
    };
}
pub(super) use divisible;

impl Buffer {
    /// Zeroed memory that is not registered yet, aligned to at least 64 bytes.
    pub fn zeroed(length: usize) -> Result<Self> {
        Self::aligned(length, Alignment::suiting(length))
    }

    pub(super) fn aligned(length: usize, alignment: Alignment) -> Result<Self> {
        Allocation::zeroed(length, alignment)
            .map(View::new)
            .map(Self::over)
    }

    /// A buffer over memory that the caller keeps.
    ///
    /// # Safety
    ///
    /// `start` points to `length` initialised bytes that can be read and written from any thread.
    /// Until this buffer and every view, grant and operation made from it has been dropped, they
    /// stay valid and are used through those alone. One that is forgotten, that a backend still
    /// holds, or whose revocation failed, has not been dropped.
    pub unsafe fn from_raw_parts(start: NonNull<u8>, length: usize) -> Self {
        Self::over(View::new((Allocation::Borrowed, Span::new(start, length))))
    }

    /// Registers the whole capacity in `domain`, beside any earlier registrations.
    ///
    /// The peer's roles only make it ready for [`Operation::grant`](crate::Operation::grant).
    /// Pieces cut afterwards share the registration, which ends with the last of them.
    pub fn register(&mut self, domain: &Domain, roles: Roles) -> Result<()> {
        self.view
            .register(domain, roles, domain.closed_rights(roles)?)
    }

    /// Gives up this buffer's share in all its registrations.
    pub fn unregister(&mut self) {
        self.view.forget_registrations();
    }

    /// The most it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.view.span.len()
    }

    /// Sets the length. Growing uncovers whatever was there before.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<()> {
        if length > self.capacity() {
            let (what, limit) = ("the buffer's length", self.capacity());
            return Err(Error::too_large(Step::Register, what, length, limit));
        }
        self.length = length;
        Ok(())
    }

    /// Replaces the contents, and the length, with `bytes`.
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    divisible!();

    /// Makes the bytes read-only, so that many operations can use them at once.
    pub fn freeze(self) -> SharedBuffer {
        SharedBuffer::new(self)
    }

    /// Hands back the vector this was made from, cut to the buffer's length. Refused for other
    /// memory, and while any piece is cut off.
    pub fn into_vec(mut self) -> Result<Vec<u8>, Refused<Self>> {
        let Some(mut bytes) = self.view.take_vector() else {
            let error = misuse("the buffer is not the whole of a vector");
            return Err(Refused::new(error, self));
        };
        bytes.truncate(self.length);
        Ok(bytes)
    }

    /// For a backend that binds a window: the registration in `domain` for `roles`. Empty memory has none.
    pub fn registration(&self, domain: &Domain, roles: Roles) -> Option<&dyn Registration> {
        self.view.registration(domain, roles)
    }

    pub(super) fn over(view: View) -> Self {
        Self {
            length: view.span.len(),
            view,
        }
    }

    #[inline]
    pub(super) fn span(&self) -> Span {
        self.view.span.first(self.length)
    }
}

/// Takes over the vector's elements, without copying them.
impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::over(View::new(Allocation::adopt(bytes)))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the view keeps its initialised bytes alive and overlaps no writable one. Its
        // registrations give the peer no rights, and a device writes only to what is posted.
        unsafe { slice::from_raw_parts(self.view.span.as_ptr(), self.length) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`; and a `SharedBuffer` lets nobody at its origin while it exists.
        unsafe { slice::from_raw_parts_mut(self.view.span.as_ptr(), self.length) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (length, capacity) = (self.length, self.capacity());
        write!(formatter, "Buffer({length} of {capacity} bytes)")
    }
}
