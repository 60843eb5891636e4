//! What every function does at the boundary: no panic passes it, and a failure becomes what C expects.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::{sockaddr, sockaddr_in, sockaddr_in6};

use crate::abi::RawAddress;
use crate::adapter::Adapter;
use crate::channel::Next;
use crate::failure::{Errno, Failure, Outcome, report};
use crate::process;
use crate::section::Section;
use crate::table::Key;

/// Declares functions whose bodies give an `Outcome`. A body reads its arguments, and does all else through
/// [`with`]. They can be unwound only by a thread's cancellation, while they [`wait`].
macro_rules! exports {
    ($($(#[$meta:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $returned:ty $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(export_name = concat!("anyrdma_dropin_", stringify!($name)))]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $returned {
            let body = || -> $crate::failure::Outcome<<$returned as Returned>::Value> { $body };
            finish(stringify!($name), body())
        }
    )*};
}

/// One of the ways in which these functions say that they have failed. All set `errno` too.
pub trait Returned {
    type Value;
    fn success(value: Self::Value) -> Self;
    fn failure(errno: c_int) -> Self;
}

/// 0, or the `errno`.
#[repr(transparent)]
pub struct Code(c_int);

/// 0, or -1.
#[repr(transparent)]
pub struct Status(c_int);

macro_rules! returned {
    ($($type:ty: $value:ty = $success:expr, $failure:expr;)*) => {$(
        impl Returned for $type {
            type Value = $value;
            fn success(value: $value) -> Self { $success(value) }
            fn failure(errno: c_int) -> Self { $failure(errno) }
        }
    )*};
}

returned! {
    Code: () = |()| Code(0), Code;
    Status: () = |()| Status(0), |_| Status(-1);
    (): () = |()| (), |_| ();
    c_int: c_int = Self::from, |errno: c_int| -errno;
    isize: isize = Self::from, |errno: c_int| -(errno as isize);
    u8: u8 = Self::from, |_| 0;
    u16: u16 = Self::from, |_| 0;
    u32: u32 = Self::from, |_| 0;
    u64: u64 = Self::from, |_| 0;
}

impl<C> Returned for *mut C {
    type Value = Key<C>;

    fn success(key: Key<C>) -> Self {
        key.pointer()
    }

    fn failure(_: c_int) -> Self {
        std::ptr::null_mut()
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    fn recv(socket: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
    safe fn pause() -> c_int;
}

/// Runs `body` where neither a panic nor a cancellation unwinds through it.
#[inline]
pub fn guarded<T>(body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: the state is valid, and is the thread's own.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &raw mut state) };
    let outcome = catch_unwind(AssertUnwindSafe(body));
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &raw mut state) };
    outcome.unwrap_or_else(|_| Err(Failure::new(Errno::IO, "this is a bug in anyrdma")))
}

#[inline]
pub fn with<T>(body: impl FnOnce(&mut Adapter) -> Outcome<T>) -> Outcome<T> {
    guarded(|| process::call(body))
}

/// As [`with`], for the call `name`, which destroys `object` once its events are acknowledged.
pub fn destroy<C>(
    name: &str,
    object: *mut C,
    body: impl FnOnce(&mut Adapter, Key<C>) -> Outcome,
) -> Outcome {
    let key = Key::from(object);
    guarded(|| process::call_when_acknowledged(name, key.0, |adapter| body(adapter, key)))
}

/// Waits for a section as devices' libraries do, by spinning.
#[inline]
pub fn enter(section: impl Fn(&mut Adapter) -> Outcome<&mut Section>) -> Outcome {
    while !with(|it| Ok(section(it)?.enter()))? {
        std::thread::yield_now();
    }
    Ok(())
}

pub fn acknowledge(body: impl FnOnce(&mut Adapter) -> Outcome) -> Outcome {
    let outcome = with(body);
    process::note_acknowledgement();
    outcome
}

#[inline]
pub fn finish<R: Returned>(name: &str, outcome: Outcome<R::Value>) -> R {
    outcome.map_or_else(|failure| R::failure(fail(name, failure)), R::success)
}

fn fail(name: &str, Failure { errno, rule }: Failure) -> c_int {
    if let Some(rule) = rule {
        let _ = guarded(|| {
            report(name, rule);
            Ok(())
        });
    }
    // SAFETY: it is the thread's own.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    errno.raw_os_error()
}

/// Asks for an event until there is one. The caller has nothing to drop, since the thread may be cancelled.
pub fn wait<T>(next: impl Fn(&mut Adapter) -> Outcome<Next<T>> + Copy) -> Outcome<T> {
    loop {
        let descriptor = match with(next)? {
            Ok(event) => return Ok(event),
            Err(descriptor) => descriptor,
        };
        peek(descriptor)?;
    }
}

fn peek(descriptor: RawFd) -> Result<(), Errno> {
    let mut byte = 0u8;
    // SAFETY: there is room for the byte.
    match unsafe { recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
        1 => Ok(()),
        0 => wait_for_ever(),
        _ => match Errno::from_io_error(&std::io::Error::last_os_error()) {
            Some(Errno::CONNRESET) => wait_for_ever(),
            errno => Err(errno.unwrap_or(Errno::IO)),
        },
    }
}

/// What a thread does in the kernel when its channel is closed under it.
pub fn wait_for_ever() -> ! {
    loop {
        pause();
    }
}

/// # Safety
///
/// As for `as_mut`.
pub unsafe fn given<'a, T>(pointer: *mut T) -> Outcome<&'a mut T> {
    // SAFETY: by our contract.
    unsafe { pointer.as_mut() }.ok_or_else(null)
}

/// # Safety
///
/// As for `read`, unless it is null.
pub unsafe fn read<T: Copy>(pointer: *const T) -> Outcome<T> {
    // SAFETY: by our contract.
    unsafe { pointer.as_ref() }.copied().ok_or_else(null)
}

/// A place for a result, which may be uninitialised. C passes it as a plain pointer.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Fails if there is no place, so that nothing is done whose result would be lost.
    pub fn check(&self) -> Outcome {
        if self.0.is_null() {
            Err(null())
        } else {
            Ok(())
        }
    }

    pub fn set(&self, value: T) -> Outcome {
        self.check()?;
        // SAFETY: only C makes one of these, under the contract of the function that takes it.
        unsafe { self.0.write(value) };
        Ok(())
    }

    /// Where the place is optional.
    pub fn offer(&self, value: T) {
        let _ = self.set(value);
    }
}

fn null() -> Failure {
    Failure::new(Errno::INVAL, "an argument is null")
}

/// # Safety
///
/// As for `from_raw_parts`, unless it is null or the count is not positive.
#[inline]
pub unsafe fn slice<'a, T>(start: *const T, count: impl TryInto<usize>) -> Outcome<&'a [T]> {
    match count.try_into() {
        Ok(0) => Ok(&[]),
        // SAFETY: by our contract.
        Ok(count) if !start.is_null() => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
        _ => Err(Failure::new(
            Errno::INVAL,
            "a list is null, or its length is negative",
        )),
    }
}

/// `None` for a null pointer, or an address of no family.
///
/// # Safety
///
/// It is null, or as long as its family says.
pub unsafe fn socket_address(address: *const sockaddr) -> Outcome<Option<SocketAddr>> {
    // SAFETY: by our contract. A program's buffer need not be aligned.
    let family = (!address.is_null()).then(|| unsafe { address.cast::<u16>().read_unaligned() });
    let length = match family.map(c_int::from) {
        None | Some(libc::AF_UNSPEC) => return Ok(None),
        Some(libc::AF_INET) => size_of::<sockaddr_in>(),
        Some(libc::AF_INET6) => size_of::<sockaddr_in6>(),
        Some(_) => {
            return Err(Failure::new(
                Errno::AFNOSUPPORT,
                "addresses are IPv4 or IPv6",
            ));
        }
    };
    // SAFETY: zeros are a value of the storage, which has room for either family.
    let storage = unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        address
            .cast::<u8>()
            .copy_to_nonoverlapping((&raw mut storage).cast(), length);
        storage
    };
    Ok(RawAddress(storage).to_address().and_then(|it| it.as_ip()))
}

/// After the program's own exit handlers and destructors, which may still use the device.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn leave() {
        let _ = guarded(|| {
            process::leave();
            Ok(())
        });
    }
    leave
};
