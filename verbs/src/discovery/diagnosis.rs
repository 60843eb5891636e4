//! Why a device cannot be used, and what to type.

use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::nldev;
use super::sysfs::{self, Node, Port, PortLinkLayer};
use crate::sys::{self, Unloadable};

/// What stands between this process and a device that exists.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("the kernel module {0} is not loaded")]
    Module(&'static str),
    #[error("{0} does not exist")]
    FileMissing(PathBuf),
    #[error("no permission to read and write {0}")]
    Permission(PathBuf),
    #[error("the library {} cannot be loaded: {}", .0.library, .0.reason)]
    Library(Unloadable),
    #[error("libibverbs has no provider (userspace driver) for {device}")]
    Provider { device: String },
    #[error("{device} offers no verbs to programs, as when it is being removed")]
    Withdrawn { device: String },
    #[error("port {} of {} is down (state {})", .0.number, .0.device, .0.state)]
    PortDown(Port),
    #[error(
        "port {} of {} can make and accept no connections, because its management queue pair has \
        failed", .0.number, .0.device
    )]
    ManagementFailed(Port),
}

/// The first problem that shows without opening the device.
pub(crate) fn examine(device: &str) -> Result<(), Problem> {
    let root = sysfs::root();
    for (class, client, module) in [
        ("class/misc/rdma_cm", "rdma_cm", "rdma_ucm"),
        ("class/infiniband_verbs", "uverbs", "ib_uverbs"),
    ] {
        let class = root.join(class);
        if !class.exists() {
            nldev::request_module(client);
            if !class.exists() {
                return Err(Problem::Module(module));
            }
        }
    }
    let verbs = sysfs::verbs_file(&root, device).ok_or_else(|| Problem::Withdrawn {
        device: device.to_owned(),
    })?;
    let is_the_kernels = sysfs::emulated_root().is_none();
    for file in ["rdma_cm", &verbs].into_iter().filter(|_| is_the_kernels) {
        let path = Path::new("/dev/infiniband").join(file);
        match rustix::fs::access(&path, Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => {}
            Err(Errno::NOENT) => return Err(Problem::FileMissing(path)),
            Err(_) => return Err(Problem::Permission(path)),
        }
    }
    sys::available().map_err(Problem::Library)
}

/// Fails for a port that shows as active, but can make or answer no connection. Nothing announces
/// that, so the kernel is asked each time.
pub(crate) fn examine_management(port: &Port) -> Result<(), Problem> {
    let has_one = port.node == Node::ChannelAdapter && port.is_active();
    match has_one && nldev::management_has_failed(&port.device, port.number) {
        true => Err(Problem::ManagementFailed(port.clone())),
        false => Ok(()),
    }
}

impl Problem {
    pub(crate) fn fix(&self) -> String {
        match self {
            Self::Module(module) => format!("sudo modprobe {module}"),
            Self::FileMissing(_) => {
                "sudo udevadm trigger; for a container, start it with --device /dev/infiniband"
                    .into()
            }
            Self::Permission(path) => format!("sudo chmod a+rw {}", path.display()),
            Self::Library(unloadable) => unloadable.fix.into(),
            Self::Provider { .. } => {
                "sudo apt install ibverbs-providers (or dnf install libibverbs)".into()
            }
            Self::Withdrawn { .. } => {
                "drop its connections, domains and memory, so that the removal can finish".into()
            }
            // A link that is up waits in this state for a subnet manager.
            Self::PortDown(port)
                if port.link == PortLinkLayer::InfiniBand && port.state == "INIT" =>
            {
                "start a subnet manager on the fabric: sudo systemctl start opensm".into()
            }
            Self::PortDown(port) => match port.interfaces.first() {
                Some(interface) => format!(
                    "sudo ip link set {} up, and check the cable",
                    interface.name
                ),
                None => "check the cable, then `rdma link show`".into(),
            },
            Self::ManagementFailed(Port { device, gids, .. }) => {
                let interface = gids.first().and_then(|gid| gid.interface.as_deref());
                format!(
                    "for rxe, sudo rdma link delete {device} && sudo rdma link add {device} type rxe \
                    netdev {}; for a NIC, reload its driver",
                    interface.unwrap_or("INTERFACE")
                )
            }
        }
    }
}

/// The locked-memory limit in bytes, if it binds this process.
pub fn locked_memory_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    (!exempt).then_some(limit)
}

/// How to raise that limit.
pub const LOCKED_MEMORY_FIX: &str = "raise it with `ulimit -l unlimited`, after adding \
    `* - memlock unlimited` to /etc/security/limits.conf; for a service, LimitMEMLOCK=infinity; \
    for a container, --ulimit memlock=-1";
