//! Local facts: which ports exist, which addresses they serve, and why one cannot be used.

pub(crate) mod diagnosis;
pub(crate) mod netlink;
pub(crate) mod network;
mod nldev;
pub(crate) mod settling;
pub(crate) mod sysfs;
pub(crate) mod tcp;

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyrdma_core::process::PerProcess;
use rustix::io::Errno;

use self::netlink::{Announcements, Inquirer};
use self::network::Network;
use self::nldev::Nldev;
use self::sysfs::{Extents, Port};
use crate::lock;
use crate::sys::{Failure, Outcome};

/// The last reading, good until the kernel announces a change.
struct Cache {
    sources: [Announcements; 2],
    /// Opened with them, so that a thread in another network namespace cannot spoil the reading.
    reader: Reader,
    ports: Option<Arc<[Port]>>,
}

struct Reader {
    inquirer: Inquirer,
    /// A sandbox may forbid it.
    nldev: Option<Nldev>,
    extents: Extents,
}

impl Reader {
    fn new() -> Result<Self, Errno> {
        Ok(Self {
            inquirer: Inquirer::new()?,
            nldev: (Nldev::new().ok()).filter(|_| sysfs::emulated_root().is_none()),
            extents: Extents::new(),
        })
    }

    fn ports(&mut self, root: &Path) -> Result<Vec<Port>, Errno> {
        let network = Network::read(&self.inquirer)?;
        let nldev = self.nldev.as_ref();
        #[cfg(feature = "stand-in")]
        if crate::stand_in::sysfs().is_some() {
            // The kernel knows nothing of a made-up machine.
            let devices = sysfs::net_devices(root);
            let network = Network { devices, ..network };
            return Ok(sysfs::ports(root, &network, None, &mut Extents::new()));
        }
        Ok(sysfs::ports(root, &network, nldev, &mut self.extents))
    }
}

/// A forked child would take its parent's announcements and answers from these sockets.
static CACHE: PerProcess<Mutex<Option<Cache>>> = PerProcess::new(Mutex::default);

/// Every port of every kernel RDMA device.
pub(crate) fn ports() -> Outcome<Arc<[Port]>> {
    let root = sysfs::root();
    let mut cache = lock(&CACHE);
    if cache.is_none() {
        if sysfs::device_names(&root).is_empty() {
            return Ok(Arc::default());
        }
        // Where a sandbox forbids these sockets, every call reads afresh.
        if let Ok(network) = Announcements::of_network()
            && let Ok(devices) = Announcements::of_devices()
            && let Ok(reader) = Reader::new()
        {
            *cache = Some(Cache {
                sources: [network, devices],
                reader,
                ports: None,
            });
        }
    }
    // Asked here rather than left to a thread, so that a change made just before counts.
    if let Some(cache) = &mut *cache {
        let changes = cache.sources.each_ref().map(Announcements::take);
        if changes.contains(&true) {
            cache.ports = None;
        }
        if let Some(ports) = &cache.ports {
            return Ok(ports.clone());
        }
    }
    let ports = match &mut *cache {
        Some(cache) => cache.reader.ports(&root),
        None => Reader::new().and_then(|mut reader| reader.ports(&root)),
    };
    // After a failure, the socket may still hold part of the answer.
    let ports: Arc<[Port]> = ports
        .inspect_err(|_| *cache = None)
        .map_err(Failure::of("listing local addresses"))?
        .into();
    if let Some(cache) = &mut *cache {
        cache.ports = Some(ports.clone());
    }
    Ok(ports)
}

/// Drops the last reading. Port states and GIDs change a little after their announcement.
pub(crate) fn forget() {
    if let Some(cache) = &mut *lock(&CACHE) {
        cache.ports = None;
    }
}

/// Closes the sockets, which keep their network namespace alive.
pub(crate) fn close() {
    *lock(&CACHE) = None;
}
