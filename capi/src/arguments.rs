//! Turning C's pointers and numbers into Rust's values.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use anyrdma::Deadline;

use crate::error::{Failure, Result};

/// A timeout that never passes. So does any other negative one.
#[allow(dead_code, reason = "only C names it")]
pub const ANYRDMA_FOREVER: c_int = -1;

/// No struct will grow beyond this, so a larger size was never set.
const LARGEST_STRUCT: usize = 4096;
const MOST_STRUCTS: usize = isize::MAX as usize / LARGEST_STRUCT;

/// A struct that later releases may add fields to.
///
/// # Safety
///
/// It starts with its size as a `u32`, and all zeros are a value of it.
pub(crate) unsafe trait Growable: Copy {
    const NAME: &'static str;

    #[inline(always)]
    fn zeroed() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

pub(crate) fn deadline(timeout_ms: c_int) -> Deadline {
    let milliseconds = u64::try_from(timeout_ms).ok();
    milliseconds.map(Duration::from_millis).into()
}

/// Takes an output, before the call does anything that it could then not report.
#[inline(always)]
pub(crate) fn output<'a, T>(
    name: &str,
    place: Option<&'a mut MaybeUninit<T>>,
) -> Result<&'a mut MaybeUninit<T>> {
    place.ok_or_else(|| null(name))
}

#[inline(always)]
pub(crate) fn known_flags(name: &str, flags: u32, known: u32) -> Result {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(Failure::invalid(format!(
            "{name} has unknown flags {unknown:#x}"
        ))),
    }
}

/// # Safety
///
/// `text` is null, or a C string that outlives the result.
pub(crate) unsafe fn optional_text<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    (text.transpose()).map_err(|_| Failure::invalid(format!("{name} is not UTF-8")))
}

/// # Safety
///
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(name, text) }?.ok_or_else(|| null(name))
}

/// The start of `length` items, which may be null only if there are none.
pub(crate) fn start<T>(name: &str, start: *const T, length: usize) -> Result<NonNull<T>> {
    let size = length.checked_mul(size_of::<T>());
    let size = size.filter(|&size| isize::try_from(size).is_ok());
    match size.and_then(|size| start.addr().checked_add(size)) {
        _ if length == 0 => Ok(NonNull::dangling()),
        Some(_) => NonNull::new(start.cast_mut()).ok_or_else(|| null(name)),
        None => Err(too_long(name, length)),
    }
}

/// # Safety
///
/// `first` is null, or points to `length` items that outlive the result and do not change.
pub(crate) unsafe fn items<'a, T>(name: &str, first: *const T, length: usize) -> Result<&'a [T]> {
    let first = start(name, first, length)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(first.as_ptr(), length) })
}

/// # Safety
///
/// `first` is null, or points to `length` writable bytes that only the result uses while it lives.
pub(crate) unsafe fn zeroed_bytes<'a>(
    name: &str,
    first: *mut u8,
    length: usize,
) -> Result<&'a mut [u8]> {
    let first = start(name, first, length)?;
    // SAFETY: the caller's promise. C need not have initialised them, so this does.
    unsafe {
        first.write_bytes(0, length);
        Ok(slice::from_raw_parts_mut(first.as_ptr(), length))
    }
}

/// # Safety
///
/// Nobody closes `descriptor` while the result lives.
pub(crate) unsafe fn descriptor<'a>(descriptor: c_int) -> Result<BorrowedFd<'a>> {
    match descriptor {
        // SAFETY: the caller's promise, and it is not -1.
        0.. => Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }),
        _ => Err(Failure::invalid(format!(
            "{descriptor} is not a descriptor"
        ))),
    }
}

/// A struct that the caller may leave out, and that is then all zeros.
///
/// # Safety
///
/// As for [`Inputs::new`], with a count of one.
pub(crate) unsafe fn optional<T: Growable>(value: *const T) -> Result<T> {
    match value.is_null() {
        true => Ok(T::zeroed()),
        // SAFETY: the caller's promise.
        false => unsafe { required(value) },
    }
}

/// # Safety
///
/// As for [`optional`].
pub(crate) unsafe fn required<T: Growable>(value: *const T) -> Result<T> {
    // SAFETY: the caller's promise.
    let value = unsafe { Inputs::new(value, 1) }?.peek();
    value.copied().ok_or_else(|| null(T::NAME))
}

/// An array of structs whose size is the caller's, and so may be that of a later release.
#[derive(Clone, Copy)]
struct Array<T> {
    next: NonNull<T>,
    left: usize,
    stride: usize,
}

impl<T: Growable> Array<T> {
    /// # Safety
    ///
    /// `first` is null, or points to `count` structs of the size that the first states. `each_tail`
    /// is given the part of each that this release does not know.
    #[inline(always)]
    unsafe fn new(first: *mut T, count: usize, each_tail: fn(*mut [u8]) -> Result) -> Result<Self> {
        let mut array = Self {
            next: NonNull::new(first).unwrap_or(NonNull::dangling()),
            left: count,
            stride: size_of::<T>(),
        };
        // SAFETY: the caller's promise, and the trait's.
        let size = || unsafe { first.cast::<u32>().read() as usize };
        if !(1..=MOST_STRUCTS).contains(&count) || first.is_null() || size() != size_of::<T>() {
            array.stride = Self::unusual_stride(first, count, size, each_tail)?;
        }
        Ok(array)
    }

    #[cold]
    fn unusual_stride(
        first: *mut T,
        count: usize,
        size: impl FnOnce() -> usize,
        each_tail: fn(*mut [u8]) -> Result,
    ) -> Result<usize> {
        let (name, known) = (T::NAME, size_of::<T>());
        let stride = match count {
            0 => known,
            _ if first.is_null() => return Err(null(name)),
            1..=MOST_STRUCTS => size(),
            _ => return Err(too_long(name, count)),
        };
        if !(known..=LARGEST_STRUCT).contains(&stride) || stride % align_of::<T>() != 0 {
            let message = format!("{name} has a size of {stride}, where {known} is expected");
            return Err(Failure::invalid(message).with_fix("initialise it with ANYRDMA_INIT"));
        }
        for place in 0..count {
            let tail = first.wrapping_byte_add(place * stride + known).cast();
            each_tail(std::ptr::slice_from_raw_parts_mut(tail, stride - known))?;
        }
        Ok(stride)
    }

    #[inline(always)]
    fn peek(&self) -> Option<NonNull<T>> {
        (self.left > 0).then_some(self.next)
    }

    #[inline(always)]
    fn advance(&mut self) {
        if self.left > 0 {
            // SAFETY: it stays within the structs that `new` was promised, or at their end.
            self.next = unsafe { self.next.byte_add(self.stride) };
            self.left -= 1;
        }
    }
}

/// Structs to read.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a, T>(Array<T>, PhantomData<&'a T>);

impl<'a, T: Growable> Inputs<'a, T> {
    /// # Safety
    ///
    /// `first` is null, or points to `count` structs of the size that the first states. They outlive
    /// the result, and do not change.
    #[inline(always)]
    pub(crate) unsafe fn new(first: *const T, count: usize) -> Result<Self> {
        let is_unused = |tail: *mut [u8]| {
            // SAFETY: it is within one of the structs.
            if unsafe { &*tail }.iter().all(|&byte| byte == 0) {
                return Ok(());
            }
            let message = format!("{} sets a field that this release does not know", T::NAME);
            Err(Failure::invalid(message).with_fix("install a later libanyrdma"))
        };
        // SAFETY: the caller's promise.
        let array = unsafe { Array::new(first.cast_mut(), count, is_unused) }?;
        Ok(Self(array, PhantomData))
    }

    #[inline(always)]
    pub(crate) fn remaining(&self) -> usize {
        self.0.left
    }

    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<&'a T> {
        // SAFETY: it is one of the structs that `new` was promised.
        self.0.peek().map(|it| unsafe { it.as_ref() })
    }

    #[inline(always)]
    pub(crate) fn skip(&mut self) {
        self.0.advance();
    }

    /// Shows them to `take` in turn, up to the first that it declines. That one remains.
    #[inline(always)]
    pub(crate) fn take_while(&mut self, mut take: impl FnMut(&'a T) -> bool) {
        // A copy can stay in registers.
        let mut rest = *self;
        while let Some(next) = rest.peek()
            && take(next)
        {
            rest.0.advance();
        }
        *self = rest;
    }
}

/// Structs to fill in.
pub(crate) struct Outputs<T>(Array<T>);

impl<T: Growable> Outputs<T> {
    /// # Safety
    ///
    /// `first` is null, or points to `count` writable structs of the size that the first states. Only
    /// the result uses them while it lives.
    #[inline(always)]
    pub(crate) unsafe fn new(first: *mut T, count: usize) -> Result<Self> {
        let clear = |tail: *mut [u8]| {
            // SAFETY: it is within one of the structs.
            unsafe { tail.cast::<u8>().write_bytes(0, tail.len()) };
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { Array::new(first, count, clear) }.map(Self)
    }

    #[inline(always)]
    pub(crate) fn remaining(&self) -> usize {
        self.0.left
    }

    /// Lends `fill` a copy, which can stay in registers.
    #[inline(always)]
    pub(crate) fn in_registers(&mut self, fill: impl FnOnce(&mut Self)) {
        let mut copy = Self(self.0);
        fill(&mut copy);
        *self = copy;
    }

    /// Fills in the next, if there is one. It keeps the caller's size.
    #[inline(always)]
    pub(crate) fn push(&mut self, value: T) {
        if let Some(place) = self.0.peek() {
            // SAFETY: it is one of the structs that `new` was promised, and starts with its size.
            unsafe {
                place.write(value);
                place.cast::<u32>().write(self.0.stride as u32);
            }
            self.0.advance();
        }
    }
}

#[cold]
fn null(name: &str) -> Failure {
    Failure::invalid(format!("{name} is NULL"))
}

#[cold]
fn too_long(name: &str, length: usize) -> Failure {
    Failure::invalid(format!("{name} cannot have a length of {length}"))
}
