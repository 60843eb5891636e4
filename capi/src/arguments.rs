//! Turning C's pointers and numbers into Rust's values.

use std::ffi::{CStr, c_char, c_int};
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
        None => Err(Failure::invalid(format!(
            "{name} cannot have a length of {length}"
        ))),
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
    let value = unsafe { Inputs::new(value, 1) }?.next();
    value.copied().ok_or_else(|| null(T::NAME))
}

/// An array of structs whose size is the caller's, and so may be that of a later release.
struct Array<T> {
    next: *mut T,
    end: *mut T,
    stride: usize,
}

impl<T: Growable> Array<T> {
    /// # Safety
    ///
    /// `first` is null, or points to `count` structs of the size that the first states.
    #[inline(always)]
    unsafe fn new(first: *mut T, count: usize) -> Result<Self> {
        let stride = match count {
            0 => size_of::<T>(),
            _ if first.is_null() => return Err(null(T::NAME)),
            // SAFETY: the caller's promise, and the trait's.
            _ => unsafe { first.cast::<u32>().read() as usize },
        };
        if !(size_of::<T>()..=LARGEST_STRUCT).contains(&stride) || stride % align_of::<T>() != 0 {
            return Err(wrong_size(T::NAME, stride, size_of::<T>()));
        }
        if count > isize::MAX as usize / LARGEST_STRUCT {
            return Err(too_many(T::NAME, count));
        }
        Ok(Self {
            next: first,
            end: first.wrapping_byte_add(count * stride),
            stride,
        })
    }

    #[inline(always)]
    fn next(&mut self) -> Option<*mut T> {
        let this = self.next;
        (this != self.end).then(|| {
            self.next = this.wrapping_byte_add(self.stride);
            this
        })
    }

    /// Of each struct, the part that this release does not know.
    fn tails(&self) -> impl Iterator<Item = *mut [u8]> {
        let (mut rest, length) = (Self { ..*self }, self.stride - size_of::<T>());
        let tail =
            move |it: *mut T| std::ptr::slice_from_raw_parts_mut(it.wrapping_add(1).cast(), length);
        std::iter::from_fn(move || rest.next().map(tail))
    }
}

/// Structs to read.
pub(crate) struct Inputs<'a, T>(Array<T>, std::marker::PhantomData<&'a T>);

impl<T: Growable> Inputs<'_, T> {
    /// # Safety
    ///
    /// `first` is null, or points to `count` structs of the size that the first states. They outlive
    /// the result, and do not change.
    #[inline(always)]
    pub(crate) unsafe fn new(first: *const T, count: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let array = unsafe { Array::new(first.cast_mut(), count) }?;
        // SAFETY: each tail is within its struct.
        let is_set = |tail: *mut [u8]| unsafe { &*tail }.iter().any(|&byte| byte != 0);
        if array.stride != size_of::<T>() && array.tails().any(is_set) {
            return Err(too_new(T::NAME));
        }
        Ok(Self(array, std::marker::PhantomData))
    }

    /// How many are left.
    pub(crate) fn remaining(&self) -> usize {
        (self.0.end.addr() - self.0.next.addr()) / self.0.stride
    }
}

impl<'a, T: Growable> Iterator for Inputs<'a, T> {
    type Item = &'a T;

    #[inline(always)]
    fn next(&mut self) -> Option<&'a T> {
        // SAFETY: it is one of the structs that `new` was promised.
        self.0.next().map(|it| unsafe { &*it })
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
        // SAFETY: the caller's promise.
        let array = unsafe { Array::new(first, count) }?;
        if array.stride != size_of::<T>() {
            // SAFETY: each tail is within its struct.
            (array.tails())
                .for_each(|tail| unsafe { tail.cast::<u8>().write_bytes(0, tail.len()) });
        }
        Ok(Self(array))
    }

    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.0.next == self.0.end
    }

    /// How many are left.
    #[inline(always)]
    pub(crate) fn remaining(&self) -> usize {
        (self.0.end.addr() - self.0.next.addr()) / self.0.stride
    }

    /// Fills in the next, if there is one, and keeps the caller's size in it.
    #[inline(always)]
    pub(crate) fn push(&mut self, value: T) {
        if let Some(place) = self.0.next() {
            // SAFETY: it is one of the structs that `new` was promised, and starts with its size.
            unsafe {
                place.write(value);
                place.cast::<u32>().write(self.0.stride as u32);
            }
        }
    }
}

#[cold]
fn null(name: &str) -> Failure {
    Failure::invalid(format!("{name} is NULL"))
}

#[cold]
fn wrong_size(name: &str, size: usize, known: usize) -> Failure {
    Failure::invalid(format!(
        "{name} has a size of {size}, where {known} is expected"
    ))
    .with_fix("initialise it with ANYRDMA_INIT")
}

#[cold]
fn too_many(name: &str, count: usize) -> Failure {
    Failure::invalid(format!(
        "an array of {name} cannot have a length of {count}"
    ))
}

#[cold]
fn too_new(name: &str) -> Failure {
    Failure::invalid(format!(
        "{name} sets a field that this release does not know"
    ))
    .with_fix("install a later libanyrdma")
}
