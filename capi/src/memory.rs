//! The caller's memory, registered for this end's operations.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use anyrdma::{Buffer, Error, ErrorKind, ExternalMemory, Memory, ReadSink, Refused, Roles, Step};

use crate::arguments::{self, known_flags, output, start};
use crate::domain::anyrdma_domain;
use crate::error::{Failure, Result, anyrdma_result, boundary};
use crate::table::{Shared, Table};

static REGIONS: Table<Region> = Table::new("memory");

/// Role: messages are sent from it.
pub const ANYRDMA_ROLE_SEND_SOURCE: u32 = 1 << 0;
/// Role: messages are received into it.
pub const ANYRDMA_ROLE_RECEIVE: u32 = 1 << 1;
/// Role: this end's WRITEs take their data from it.
pub const ANYRDMA_ROLE_WRITE_SOURCE: u32 = 1 << 2;
/// Role: this end's READs land in it. On a kernel iWARP device the peer can then write to all of it
/// until it is deregistered, so give this role only to memory that is for nothing else.
pub const ANYRDMA_ROLE_READ_SINK: u32 = 1 << 3;
/// Role: the peer may READ it, while it is granted.
pub const ANYRDMA_ROLE_READ_SOURCE: u32 = 1 << 4;
/// Role: the peer may WRITE it, while it is granted.
pub const ANYRDMA_ROLE_WRITE_TARGET: u32 = 1 << 5;
/// Role: the peer may use atomics on it, while it is granted.
pub const ANYRDMA_ROLE_ATOMIC_TARGET: u32 = 1 << 6;

const _: () = assert!(
    ANYRDMA_ROLE_SEND_SOURCE == Roles::SEND_SOURCE.bits()
        && ANYRDMA_ROLE_RECEIVE == Roles::RECEIVE.bits()
        && ANYRDMA_ROLE_WRITE_SOURCE == Roles::WRITE_SOURCE.bits()
        && ANYRDMA_ROLE_READ_SINK == Roles::READ_SINK.bits()
        && ANYRDMA_ROLE_READ_SOURCE == Roles::READ_SOURCE.bits()
        && ANYRDMA_ROLE_WRITE_TARGET == Roles::WRITE_TARGET.bits()
        && ANYRDMA_ROLE_ATOMIC_TARGET == Roles::ATOMIC_TARGET.bits()
);

/// Registered memory. Any number of operations can use parts of it at once, on any connections of its
/// domain and from any workers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_memory {
    /// Opaque.
    pub(crate) id: u64,
}

/// Part of some registered memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_segment {
    /// The registration.
    pub(crate) memory: anyrdma_memory,
    /// Where the part starts, in bytes from the start of that.
    pub(crate) offset: usize,
    /// Its length.
    pub(crate) length: usize,
}

/// Registers `length` bytes of your own for `roles`, which are any of ANYRDMA_ROLE_*. The library
/// derives the least rights that serve. The peer's roles open nothing by themselves: they only allow
/// ANYRDMA_OPERATION_GRANT.
///
/// Ownership: the bytes stay yours, and must stay mapped until anyrdma_memory_deregister succeeds.
/// They must be writable if any role writes. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_memory_register(
    domain: anyrdma_domain,
    address: *const c_void,
    length: usize,
    roles: u32,
    memory: Option<&mut MaybeUninit<anyrdma_memory>>,
) -> anyrdma_result {
    boundary(|| {
        let (memory, domain) = (output("memory", memory)?, domain.get()?);
        let roles = self::roles(roles)?;
        // SAFETY: they stay until the region is closed, which is refused while it has an alias.
        let whole = || unsafe { borrow(address, length) };
        let mut buffer = whole()?;
        if roles != Roles::READ_SINK {
            buffer.register(&domain, roles - Roles::READ_SINK)?;
        }
        let sink = match roles.contains(Roles::READ_SINK) {
            true => Some(ReadSink::new(whole()?, &domain)?),
            false => None,
        };
        let id = REGIONS.insert(Region::Host(Host { buffer, sink }))?;
        memory.write(anyrdma_memory { id });
        Ok(())
    })
}

/// Registers `length` bytes of a dma-buf, such as a GPU's memory, from `offset` on. `roles` are this
/// end's own. It needs ANYRDMA_FEATURE_DMA_BUF. The library neither waits for a GPU nor flushes its caches.
///
/// Ownership: the descriptor stays yours, and can be closed at once. `memory` is yours until
/// anyrdma_memory_deregister. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_memory_register_dma_buf(
    domain: anyrdma_domain,
    descriptor: c_int,
    offset: u64,
    length: usize,
    roles: u32,
    memory: Option<&mut MaybeUninit<anyrdma_memory>>,
) -> anyrdma_result {
    boundary(|| {
        let (memory, domain) = (output("memory", memory)?, domain.get()?);
        // SAFETY: the header's rules.
        let descriptor = unsafe { arguments::descriptor(descriptor) }?;
        let mut external = ExternalMemory::dma_buf(descriptor, offset, length)?;
        external.register(&domain, self::roles(roles)?)?;
        let id = REGIONS.insert(Region::DmaBuf(external))?;
        memory.write(anyrdma_memory { id });
        Ok(())
    })
}

/// Ends a registration. It fails with ANYRDMA_INVALID_STATE while an operation or a grant uses any of it.
///
/// Ownership: on success the handle ends, and you may free the bytes. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_memory_deregister(memory: anyrdma_memory) -> anyrdma_result {
    boundary(|| REGIONS.remove_with(memory.id, Region::close))
}

pub(crate) fn roles(bits: u32) -> Result<Roles> {
    known_flags("roles", bits, Roles::all().bits())?;
    Ok(Roles::from_bits_retain(bits))
}

/// # Safety
///
/// The bytes stay valid until the result, and all that is made from it, has been dropped. No reference
/// is made to them through it.
pub(crate) unsafe fn borrow(address: *const c_void, length: usize) -> Result<Buffer> {
    let address = start("address", address.cast(), length)?;
    // SAFETY: the caller's promise. The rest of the contract is for the references that a buffer
    // lends: without them, only an operation or a peer touches the bytes, as their roles allow.
    Ok(unsafe { Buffer::from_raw_parts(address, length) })
}

/// Whole views that are never posted. Each operation gets an alias of its part.
pub(crate) enum Region {
    Host(Host),
    DmaBuf(ExternalMemory),
}

pub(crate) struct Host {
    buffer: Buffer,
    /// READs land in a registration of their own.
    sink: Option<ReadSink>,
}

impl Host {
    #[inline(always)]
    pub(crate) fn buffer(&self, part: &anyrdma_segment) -> Option<Buffer> {
        // SAFETY: this crate never dereferences it, and the header's rules keep operations apart.
        unsafe { self.buffer.alias(part.offset, part.length) }
    }

    #[inline(always)]
    pub(crate) fn sink(&self, part: &anyrdma_segment) -> Option<ReadSink> {
        // SAFETY: as for a buffer.
        unsafe { self.sink.as_ref()?.alias(part.offset, part.length) }
    }
}

impl Region {
    /// The part in whichever view there is. Posting checks that it suits.
    pub(crate) fn view(&self, part: &anyrdma_segment, is_read: bool) -> Result<Memory> {
        let (offset, length) = (part.offset, part.length);
        let (view, whole) = match self {
            Self::Host(host) => {
                let sink = is_read.then(|| host.sink(part).map(Memory::Sink)).flatten();
                (
                    sink.or_else(|| host.buffer(part).map(Memory::Buffer)),
                    host.buffer.capacity(),
                )
            }
            Self::DmaBuf(whole) => {
                let slice = whole.slice(offset..offset.saturating_add(length));
                (slice.ok().map(Memory::External), whole.len())
            }
        };
        view.ok_or_else(|| {
            Failure::invalid(format!(
                "{length} bytes at {offset} do not lie within memory of {whole}"
            ))
        })
    }

    fn close(mut self) -> Result<(), Refused<Self>> {
        let is_unique = match &mut self {
            Self::Host(Host { buffer, sink }) => {
                buffer.is_unique() && sink.as_mut().is_none_or(ReadSink::is_unique)
            }
            Self::DmaBuf(external) => external.is_unique(),
        };
        if !is_unique {
            let message = "an operation or a grant still uses the memory";
            let error = Error::new(ErrorKind::InvalidState, Step::Register, message)
                .with_fix("poll for its completions, and revoke its grants");
            return Err(Refused::new(error, self));
        }
        // A sink can be open to the peer, so the caller must hear if it stays so.
        if let Self::Host(Host {
            buffer,
            sink: Some(sink),
        }) = self
        {
            let restore = |sink| {
                Self::Host(Host {
                    buffer,
                    sink: Some(sink),
                })
            };
            sink.into_buffer().map_err(|no| no.map(restore))?;
        }
        Ok(())
    }
}

/// Finds regions. It keeps the last one locked, since a batch mostly has only one.
#[derive(Default)]
pub(crate) struct Regions(Option<(u64, Shared<Region>)>);

impl Regions {
    #[inline(always)]
    pub(crate) fn get(&mut self, memory: anyrdma_memory) -> Result<&Region> {
        if self.0.as_ref().is_some_and(|(id, _)| *id != memory.id) {
            self.0 = None;
        }
        match &mut self.0 {
            Some((_, region)) => Ok(region),
            none => Ok(&none.insert((memory.id, REGIONS.read(memory.id)?)).1),
        }
    }
}
