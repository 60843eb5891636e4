//! Ranges of memory as a device sees them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

/// Where some bytes are. It keeps nothing alive: whoever hands one out says how long it is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: a span is an address and a length. Every access through it is `unsafe` in its own right.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

const WORD: usize = size_of::<u64>();

impl Span {
    pub(super) fn new(start: NonNull<u8>, length: usize) -> Self {
        Self { start, length }
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The address by which a device and the peer know the first byte.
    #[inline]
    pub fn address(self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// The size in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.length
    }

    /// Whether the size is 0.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    /// As much of `range` as lies within this span.
    #[inline]
    #[must_use]
    pub fn part(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.length);
        let offset = range.start.min(end);
        let start = NonNull::new(self.as_ptr().wrapping_add(offset)).unwrap_or(self.start);
        Self {
            start,
            length: end - offset,
        }
    }

    /// `length` bytes from `offset` on, if it has them all.
    #[inline(always)]
    pub(super) fn checked_part(self, offset: usize, length: usize) -> Option<Self> {
        // Going through `part` would clamp again, at 10 instructions for each of C's operations.
        if offset.checked_add(length)? > self.length {
            return None;
        }
        let start = NonNull::new(self.as_ptr().wrapping_add(offset))?;
        Some(Self { start, length })
    }

    /// As many of the first `length` bytes as there are.
    #[inline]
    pub(super) fn first(self, length: usize) -> Self {
        Self::new(self.start, length.min(self.length))
    }

    /// Copies out the first bytes, which a device may be changing.
    ///
    /// # Safety
    ///
    /// The span is valid for reads.
    pub(super) unsafe fn read_volatile(self, destination: &mut [u8]) {
        let length = destination.len().min(self.length);
        let mut offset = 0;
        while offset < length {
            let from = self.as_ptr().wrapping_add(offset);
            if from.cast::<u64>().is_aligned() && length - offset >= WORD {
                // SAFETY: the word is aligned and inside the span.
                let word = unsafe { from.cast::<u64>().read_volatile() };
                destination[offset..offset + WORD].copy_from_slice(&word.to_ne_bytes());
                offset += WORD;
            } else {
                // SAFETY: the byte is inside the span.
                destination[offset] = unsafe { from.read_volatile() };
                offset += 1;
            }
        }
    }

    /// Copies in the first bytes, which a device may be reading.
    ///
    /// # Safety
    ///
    /// The span is valid for writes, and no reference to it exists.
    pub(super) unsafe fn write_volatile(self, source: &[u8]) {
        let mut rest = &source[..source.len().min(self.length)];
        let mut to = self.as_ptr();
        while let Some(&byte) = rest.first() {
            let size = match rest.first_chunk() {
                Some(&word) if to.cast::<u64>().is_aligned() => {
                    // SAFETY: the word is aligned and inside the span.
                    unsafe { to.cast::<u64>().write_volatile(u64::from_ne_bytes(word)) };
                    WORD
                }
                _ => {
                    // SAFETY: the byte is inside the span.
                    unsafe { to.write_volatile(byte) };
                    1
                }
            };
            rest = &rest[size..];
            to = to.wrapping_add(size);
        }
    }
}

/// Orders reads of memory that a device writes. On Arm, Rust's fences order only among processors:
/// a device is in the outer shareable domain.
#[inline]
pub(super) fn read_barrier() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
    fence(Ordering::Acquire);
}

/// Orders writes to memory that a device reads, as [`read_barrier`] does reads.
#[inline]
pub(super) fn write_barrier() {
    fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

/// The key under which this end's device knows a registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct LocalKey(pub u32);

/// One entry of a scatter list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The bytes.
    pub span: Span,
    /// The registration that covers them. An empty segment may have none, and then this is 0.
    pub key: LocalKey,
    /// Whether they are [`ExternalMemory`](super::ExternalMemory), and so must not be sent inline.
    pub is_external: bool,
}

impl Segment {
    /// As much of `range` as lies within this segment.
    #[inline]
    #[must_use]
    pub fn part(self, range: Range<usize>) -> Self {
        Self {
            span: self.span.part(range),
            ..self
        }
    }
}
