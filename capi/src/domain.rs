//! Protection domains.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use anyrdma::{ConnectionInfo, Domain, Error, ErrorKind, Step};

use crate::arguments::{output, text};
use crate::error::{Result, anyrdma_result, boundary};
use crate::table::Table;
use crate::worker::anyrdma_worker;

static DOMAINS: Table<Domain> = Table::new("domain");

/// The scope of memory keys: a peer can use only those of its own connection's domain. It works with
/// any worker.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct anyrdma_domain {
    /// Opaque.
    pub(crate) id: u64,
}

/// Opens a domain for several connections to share, by naming it in their options. Memory is then
/// registered once for all, and their peers can use each other's keys. anyrdma_device and anyrdma_info
/// have the `device` and the `port`.
///
/// Ownership: yours, until anyrdma_domain_free. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_domain_open(
    worker: anyrdma_worker,
    device: *const c_char,
    port: u8,
    domain: Option<&mut MaybeUninit<anyrdma_domain>>,
) -> anyrdma_result {
    worker.call(|state| {
        let domain = output("domain", domain)?;
        // SAFETY: the header's rules.
        let name = unsafe { text("device", device) }?;
        let mut devices = state.worker.devices().into_iter();
        let device = devices.find(|it| it.name == name && it.port == port);
        let device = device.ok_or_else(|| {
            let message = format!("this worker has no device {name:?} with a port {port}");
            Error::new(ErrorKind::NoDevice, Step::Open, message)
        })?;
        domain.write(anyrdma_domain::new(state.worker.open_domain(&device)?)?);
        Ok(())
    })
}

/// Gives a second handle to the same domain. What is registered or granted through it has relaxed
/// ordering, so never poll that memory. It needs ANYRDMA_FEATURE_RELAXED_ORDERING.
///
/// Ownership: `relaxed` is yours, until anyrdma_domain_free. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_domain_relax(
    domain: anyrdma_domain,
    relaxed: Option<&mut MaybeUninit<anyrdma_domain>>,
) -> anyrdma_result {
    boundary(|| {
        let relaxed = output("relaxed", relaxed)?;
        relaxed.write(anyrdma_domain::new(domain.get()?.with_relaxed_ordering()?)?);
        Ok(())
    })
}

/// Frees a handle. The domain itself lasts while any connection, memory or grant is in it.
///
/// Ownership: ends the handle. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_domain_free(domain: anyrdma_domain) -> anyrdma_result {
    boundary(|| DOMAINS.remove(domain.id).map(drop))
}

impl anyrdma_domain {
    fn new(domain: Domain) -> Result<Self> {
        DOMAINS.insert(domain).map(|id| Self { id })
    }

    pub(crate) fn get(self) -> Result<Domain> {
        Ok(DOMAINS.read(self.id)?.clone())
    }
}

/// The handle of a connection's domain, which ends with the connection.
#[derive(Default)]
pub(crate) struct ConnectionDomain(Option<anyrdma_domain>);

impl ConnectionDomain {
    /// Zero until the connection has a domain.
    pub(crate) fn handle(&mut self, info: &ConnectionInfo) -> Result<anyrdma_domain> {
        if self.0.is_none() {
            self.0 = info.domain.clone().map(anyrdma_domain::new).transpose()?;
        }
        Ok(self.0.unwrap_or_default())
    }
}

impl Drop for ConnectionDomain {
    fn drop(&mut self) {
        // The caller may have freed it already.
        drop(self.0.map(|domain| DOMAINS.remove(domain.id)));
    }
}
