//! Copying to and from dma-bufs and mapped files.
//!
//! Others can change these at any moment, so they are never lent. A transport reads a copy, which
//! also keeps a checksum true to the bytes that it covers.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyrdma_core::process::PerProcess;
use anyrdma_core::provider::{LocalKey, Origin};
use anyrdma_core::{Error, ErrorKind, Result, Rights, Step};

use crate::Fault;
use crate::area::Addresses;

/// A kind of external memory. Its value is the local key of every such registration, which is all
/// that tells a transport of it when it is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum External {
    DmaBuf = FIRST_KEY,
    File,
}

/// No registration draws a key from here on.
pub(crate) const FIRST_KEY: u32 = 0xffff_ff00;

impl External {
    /// Fails unless the processor can do to it what `rights` let a device do.
    pub(crate) fn admit(origin: Origin<'_>, rights: Rights) -> Result<Self> {
        let reason = match origin {
            Origin::File => return Ok(Self::File),
            Origin::DmaBuf {
                is_readable: false, ..
            } => "the dma-buf cannot be mapped, so only a device can reach it",
            Origin::DmaBuf {
                is_writable: false, ..
            } if rights.contains(Rights::LOCAL_WRITE) => {
                "the dma-buf can be mapped only for reading, so only a device can write to it"
            }
            Origin::DmaBuf { .. } => return Ok(Self::DmaBuf),
            _ => "a userspace transport cannot reach this kind of memory",
        };
        Err(Error::new(ErrorKind::Unsupported, Step::Register, reason))
    }

    /// For memory that comes with no word of its origin, and whose pages are present. A device would pin
    /// a file's pages, and so survive its truncation.
    pub(crate) fn detect(addresses: &Addresses, rights: Rights) -> Option<Self> {
        /// In an entry of `pagemap`.
        const FILE_OR_SHARED: u64 = 1 << 61;
        if rights.intersects(Rights::LOCAL_WRITE | Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC) {
            return None;
        }
        let last_page = addresses.end.checked_sub(1)? / rustix::param::page_size() as u64;
        let (pages, mut entry) = (File::open("/proc/thread-self/pagemap").ok()?, [0; 8]);
        pages.read_exact_at(&mut entry, last_page * 8).ok()?;
        let is_file = u64::from_ne_bytes(entry) & FILE_OR_SHARED != 0;
        (is_file && require_file_reads().is_ok()).then_some(Self::File)
    }

    pub(crate) fn key(self) -> LocalKey {
        LocalKey(self as u32)
    }
}

/// A copy of some pieces of memory, one after another.
#[derive(Debug, Default)]
struct Bounce {
    bytes: Vec<u8>,
    /// Where the copy is.
    span: [Addresses; 1],
}

thread_local! {
    /// So that a steady data path allocates nothing. A transport has few loans at once, each of
    /// one frame or packet.
    #[allow(clippy::vec_box, reason = "a loan points into the box")]
    static SPARES: RefCell<Vec<Box<Bounce>>> = const { RefCell::new(Vec::new()) };
}

/// The loan of a [`Bounce`].
#[derive(Debug, Default)]
pub(crate) struct Bounced(Option<Box<Bounce>>);

impl Bounced {
    /// Copies `length` bytes from `pieces`, each with whether it is a file's.
    ///
    /// # Safety
    ///
    /// The pieces are mapped.
    pub(crate) unsafe fn new(
        pieces: impl Iterator<Item = (Addresses, bool)>,
        length: usize,
    ) -> Result<Self, Fault> {
        let spare = SPARES.try_with(|spares| spares.borrow_mut().pop());
        let mut bounce = spare.ok().flatten().unwrap_or_default();
        if bounce.bytes.len() < length {
            bounce.bytes.resize(length, 0);
        }
        let mut rest = &mut bounce.bytes[..length];
        for (piece, is_file) in pieces {
            let copy;
            (copy, rest) = rest.split_at_mut((piece.end - piece.start) as usize);
            match is_file {
                true => read_file(piece.start, copy)?,
                // SAFETY: by our contract.
                false => unsafe { load(piece.start, copy) },
            }
        }
        let start = bounce.bytes.as_mut_ptr().expose_provenance() as u64;
        bounce.span[0] = start..start + length as u64;
        Ok(Self(Some(bounce)))
    }

    /// Where the copy is, if there is one.
    #[inline]
    pub(crate) fn spans(&self) -> Option<&[Addresses]> {
        self.0.as_ref().map(|bounce| &bounce.span[..])
    }
}

impl Drop for Bounced {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn finish(bounce: Box<Bounce>) {
            // A thread that is ending keeps none.
            let _ = SPARES.try_with(|spares| spares.borrow_mut().push(bounce));
        }
        if let Some(bounce) = self.0.take() {
            finish(bounce);
        }
    }
}

/// Has the kernel do the copy, so that a page which the file has lost is an error and not a `SIGBUS`.
fn read_file(address: u64, destination: &mut [u8]) -> Result<(), Fault> {
    let iov_len = destination.len();
    let [to, from] = [
        destination.as_mut_ptr().cast(),
        ptr::with_exposed_provenance_mut(address as usize),
    ]
    .map(|iov_base| libc::iovec { iov_base, iov_len });
    // The process's own id would name no memory once its first thread has ended.
    let thread = rustix::thread::gettid().as_raw_nonzero().get();
    // SAFETY: it writes only to `destination`, and checks the other address.
    let copied = unsafe { libc::process_vm_readv(thread, &to, 1, &from, 1, 0) };
    (copied == iov_len as isize)
        .then_some(())
        .ok_or(Fault::Unreadable)
}

/// Fails unless this process may make that call, which a sandbox can forbid.
pub(crate) fn require_file_reads() -> Result<()> {
    let byte = 0u8;
    read_file(ptr::from_ref(&byte).expose_provenance() as u64, &mut [0]).map_err(|_| {
        let doing = "cannot use process_vm_readv, with which a mapped file is read";
        Error::from_io(Step::Register, doing, std::io::Error::last_os_error())
    })
}

const BLOCK: u64 = 4096;

/// Keeps this process's other threads off the block at `address`. Clones of one view can be posted
/// and granted at once.
pub(crate) fn lock(address: u64) -> MutexGuard<'static, ()> {
    static LOCKS: PerProcess<[Mutex<()>; 64]> = PerProcess::new(|| [const { Mutex::new(()) }; 64]);
    let lock = &LOCKS[(address / BLOCK) as usize % LOCKS.len()];
    lock.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// The memory at `address` is mapped.
unsafe fn load(address: u64, destination: &mut [u8]) {
    // SAFETY: by our contract, and `destination` is writable.
    unsafe { transfer(address, destination, false) }
}

/// # Safety
///
/// The memory at `address` is mapped, writable and not lent.
pub(crate) unsafe fn store(address: u64, source: &[u8]) {
    // SAFETY: by our contract, and `source` is only read.
    unsafe { transfer(address, ptr::from_ref(source).cast_mut(), true) }
}

/// Copies `copy` to `address` if `storing`, and otherwise the other way. Aligned groups of eight bytes
/// move whole.
///
/// # Safety
///
/// Both are mapped, and the destination is writable and not lent to another.
unsafe fn transfer(mut address: u64, copy: *mut [u8], storing: bool) {
    /// Moves `count` integers, and returns where they end.
    ///
    /// # Safety
    ///
    /// As above, and `far` is aligned for a `T`.
    unsafe fn each<T>([far, near]: [*mut u8; 2], count: usize, storing: bool) -> [*mut u8; 2] {
        let (far, near) = (far.cast::<T>(), near.cast::<T>());
        // SAFETY: by our contract.
        unsafe {
            for index in 0..count {
                let (far, near) = (far.add(index), near.add(index));
                match storing {
                    true => far.write_volatile(near.read_unaligned()),
                    false => near.write_unaligned(far.read_volatile()),
                }
            }
            [far.add(count).cast(), near.add(count).cast()]
        }
    }
    let mut ends = [
        ptr::with_exposed_provenance_mut(address as usize),
        copy.cast(),
    ];
    let mut left = copy.len();
    while left > 0 {
        let (block, _turn) = ((BLOCK - address % BLOCK) as usize, lock(address));
        let length = left.min(block);
        let head = length.min(block % 8);
        // SAFETY: by our contract, and the head runs up to a word's boundary.
        unsafe {
            ends = each::<u8>(ends, head, storing);
            ends = each::<u64>(ends, (length - head) / 8, storing);
            ends = each::<u8>(ends, (length - head) % 8, storing);
        }
        (address, left) = (address + length as u64, left - length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_exact_at_every_alignment_and_across_blocks() {
        let mut memory = vec![0u8; 3 * BLOCK as usize];
        let boundary = memory.as_ptr().align_offset(BLOCK as usize) + BLOCK as usize;
        for start in boundary - 20..boundary + 9 {
            for length in 0..40 {
                memory.fill(0xff);
                let first = memory.as_mut_ptr().expose_provenance() as u64 + start as u64;
                let (sent, mut back) = (Vec::from_iter(0..length), vec![0; length.into()]);
                // SAFETY: the bytes are the vector's.
                unsafe {
                    store(first, &sent);
                    load(first, &mut back);
                }
                assert!(back.iter().copied().eq(0..length));
                assert_eq!(memory[start..][..back.len()], back);
                let changed = memory.iter().filter(|&&byte| byte != 0xff);
                assert_eq!(changed.count(), back.len());
            }
        }
    }
}
