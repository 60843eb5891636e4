//! Memory that is open to the peer, and how the peer names it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use anyrdma::{ExternalGrant, ExternalMemory, Grant, RemoteKey, RemoteMemory};

use crate::arguments::{self, items, output, zeroed_bytes};
use crate::domain::anyrdma_domain;
use crate::error::{Failure, Result, anyrdma_result, boundary};
use crate::memory::{self, borrow};
use crate::table::Table;

static GRANTS: Table<Open> = Table::new("grant");

/// The size of an anyrdma_remote in its byte form.
pub const ANYRDMA_REMOTE_SIZE: usize = 24;

const _: () = assert!(ANYRDMA_REMOTE_SIZE == RemoteMemory::SIZE);

/// Memory that the peer can reach, until it is revoked.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_grant {
    /// Opaque.
    id: u64,
}

/// A range of the peer's memory. For a part of it, raise the address and lower the length.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_remote {
    /// The address of the first byte.
    address: u64,
    /// The size in bytes.
    length: usize,
    /// The rkey, or the iWARP steering tag.
    key: u32,
}

pub(crate) enum Open {
    Host(Grant),
    DmaBuf(ExternalGrant),
}

/// Opens `length` bytes of your own to the peers of every connection in `domain`. They need no
/// registration first. `roles` are any of ANYRDMA_ROLE_READ_SOURCE, _WRITE_TARGET and _ATOMIC_TARGET.
///
/// Ownership: the bytes stay yours, and must stay mapped until anyrdma_grant_revoke succeeds. They must
/// be writable if anybody writes. Touch them directly only where your protocol says that the peer is
/// not using them. Otherwise use anyrdma_grant_read and anyrdma_grant_write. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_grant_open(
    domain: anyrdma_domain,
    address: *const c_void,
    length: usize,
    roles: u32,
    grant: Option<&mut MaybeUninit<anyrdma_grant>>,
) -> anyrdma_result {
    boundary(|| {
        let (grant, domain) = (output("grant", grant)?, domain.get()?);
        // SAFETY: they stay until the grant is revoked, and a grant lends no bytes.
        let buffer = unsafe { borrow(address, length) }?;
        grant.write(Open::Host(domain.grant(buffer, memory::roles(roles)?)?).insert()?);
        Ok(())
    })
}

/// The same, for `length` bytes of a dma-buf from `offset` on. It needs ANYRDMA_FEATURE_DMA_BUF.
///
/// Ownership: the descriptor stays yours, and can be closed at once. `grant` is yours until
/// anyrdma_grant_revoke. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_grant_open_dma_buf(
    domain: anyrdma_domain,
    descriptor: c_int,
    offset: u64,
    length: usize,
    roles: u32,
    grant: Option<&mut MaybeUninit<anyrdma_grant>>,
) -> anyrdma_result {
    boundary(|| {
        let (grant, domain) = (output("grant", grant)?, domain.get()?);
        // SAFETY: the header's rules.
        let descriptor = unsafe { arguments::descriptor(descriptor) }?;
        let external = ExternalMemory::dma_buf(descriptor, offset, length)?;
        let open = domain.grant_external(&external, memory::roles(roles)?)?;
        grant.write(Open::DmaBuf(open).insert()?);
        Ok(())
    })
}

/// Gives what the peer needs in order to use a grant.
///
/// Ownership: keeps nothing. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_grant_remote(
    grant: anyrdma_grant,
    remote: Option<&mut MaybeUninit<anyrdma_remote>>,
) -> anyrdma_result {
    boundary(|| {
        output("remote", remote)?.write(match &*GRANTS.read(grant.id)? {
            Open::Host(grant) => grant.remote().into(),
            Open::DmaBuf(grant) => grant.remote().into(),
        });
        Ok(())
    })
}

/// Copies bytes out of a grant while the peer may be writing. The copy can be a mix of old and new,
/// but aligned groups of eight bytes are whole. A dma-buf is refused.
///
/// Ownership: keeps nothing. `destination` lies outside the grant. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_grant_read(
    grant: anyrdma_grant,
    offset: usize,
    destination: *mut c_void,
    length: usize,
) -> anyrdma_result {
    boundary(|| {
        let Open::Host(grant) = &*GRANTS.read(grant.id)? else {
            return Err(out_of_reach());
        };
        // A range that is refused leaves the destination alone.
        grant
            .remote()
            .slice(offset..offset.saturating_add(length))?;
        // SAFETY: the header's rules.
        let destination = unsafe { zeroed_bytes("destination", destination.cast(), length) }?;
        Ok(grant.read_at(offset, destination)?)
    })
}

/// Copies bytes into a grant while the peer may be reading, on the same terms.
///
/// Ownership: keeps nothing. `source` lies outside the grant. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_grant_write(
    grant: anyrdma_grant,
    offset: usize,
    source: *const c_void,
    length: usize,
) -> anyrdma_result {
    boundary(|| {
        let Open::Host(grant) = &mut *GRANTS.write(grant.id)? else {
            return Err(out_of_reach());
        };
        // SAFETY: the header's rules.
        Ok(grant.write_at(offset, unsafe { items("source", source.cast(), length) }?)?)
    })
}

/// Shuts the peer out. If it uses the key afterwards, it touches nothing and its connection ends.
/// Call this even for a grant that the peer has invalidated.
///
/// Ownership: on success the handle ends, and you may free the bytes. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_grant_revoke(grant: anyrdma_grant) -> anyrdma_result {
    boundary(|| {
        GRANTS.remove_with(grant.id, |open| match open {
            Open::Host(it) => it.revoke().map(drop).map_err(|no| no.map(Open::Host)),
            Open::DmaBuf(it) => it.revoke().map(drop).map_err(|no| no.map(Open::DmaBuf)),
        })
    })
}

/// Writes the ANYRDMA_REMOTE_SIZE bytes that any release reads back, in C or in Rust, on any machine.
///
/// Ownership: keeps nothing. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_remote_encode(
    remote: anyrdma_remote,
    bytes: *mut c_void,
) -> anyrdma_result {
    boundary(|| {
        // SAFETY: the header's rules.
        let bytes = unsafe { zeroed_bytes("bytes", bytes.cast(), ANYRDMA_REMOTE_SIZE) }?;
        bytes.copy_from_slice(&RemoteMemory::from(remote).to_bytes());
        Ok(())
    })
}

/// Reads that form at the start of `bytes`. What follows, such as padding, is ignored.
///
/// Ownership: keeps nothing. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_remote_decode(
    bytes: *const c_void,
    length: usize,
    remote: Option<&mut MaybeUninit<anyrdma_remote>>,
) -> anyrdma_result {
    boundary(|| {
        // SAFETY: the header's rules.
        let bytes = unsafe { items("bytes", bytes.cast(), length) }?;
        output("remote", remote)?.write(RemoteMemory::from_bytes(bytes)?.into());
        Ok(())
    })
}

fn out_of_reach() -> Failure {
    Failure::invalid("the library does not copy into or out of a dma-buf")
}

impl Open {
    pub(crate) fn insert(self) -> Result<anyrdma_grant> {
        GRANTS.insert(self).map(|id| anyrdma_grant { id })
    }
}

impl From<RemoteMemory> for anyrdma_remote {
    fn from(remote: RemoteMemory) -> Self {
        Self {
            address: remote.address(),
            length: remote.len(),
            key: remote.key().0,
        }
    }
}

impl From<anyrdma_remote> for RemoteMemory {
    #[inline(always)]
    fn from(remote: anyrdma_remote) -> Self {
        Self::new(remote.address, remote.length, RemoteKey(remote.key))
    }
}
