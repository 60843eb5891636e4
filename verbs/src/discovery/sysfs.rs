//! RDMA ports as sysfs describes them, which needs no library and no permission.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use super::network::{Network, Place};
use super::nldev::Nldev;

/// How far to look past the last GID that was found or expected. Entries are taken lowest first.
const MARGIN: u32 = 32;
/// The bit of a partition key that tells a full member from a limited one.
const FULL_MEMBER: u16 = 0x8000;

/// One port of a kernel RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// What kind of adapter the device is.
    pub node: Node,
    /// What the port is plugged into.
    pub link: PortLinkLayer,
    pub(crate) state: String,
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) gids: Vec<Gid>,
}

/// A kind of adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    /// One that speaks the InfiniBand transport, over either link layer.
    ChannelAdapter,
    /// One that speaks iWARP.
    Rnic,
    /// A switch, or an adapter without reliable connections.
    Other,
}

/// A link layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortLinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet.
    Ethernet,
    /// Any other.
    Other,
}

/// A network interface whose addresses a port serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) addresses: Vec<IpAddr>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub(crate) index: u32,
    pub(crate) value: Ipv6Addr,
    pub(crate) routable: bool,
    pub(crate) interface: Option<String>,
}

impl Port {
    pub(crate) fn is_active(&self) -> bool {
        // Linux calls an iWARP port INIT if it has a carrier but no IPv4 address. IPv6 works then.
        self.state.starts_with("ACTIVE") || self.node == Node::Rnic && self.state == "INIT"
    }

    /// Whether it is a member, full or limited, of a partition.
    pub(crate) fn is_in_partition(&self, key: u16) -> bool {
        self.partition_index(key).is_some()
    }

    /// The place of that partition in its table, as a full member if it is one. Each key read may cost a
    /// command to the firmware, so these are not part of a reading.
    pub(crate) fn partition_index(&self, key: u16) -> Option<u16> {
        let Self { device, number, .. } = self;
        let table = root().join(format!("class/infiniband/{device}/ports/{number}/pkeys"));
        // Without a table, the kernel is left to judge.
        let mut limited = (!table.exists()).then_some(0);
        for index in 0..=u16::MAX {
            match partition_key(&table.join(index.to_string())) {
                // A free entry is 0.
                Some(own) if own & !FULL_MEMBER == 0 || !same_partition(own, key) => {}
                Some(own) if own & FULL_MEMBER != 0 => return Some(index),
                Some(_) => limited = limited.or(Some(index)),
                None => break,
            }
        }
        limited
    }

    /// That of the IP over InfiniBand interface that has `address`.
    pub(crate) fn partition_of(&self, address: IpAddr) -> Option<u16> {
        let interface = (self.interfaces.iter()).find(|it| it.addresses.contains(&address))?;
        partition_key(&root().join(format!("class/net/{}/pkey", interface.name)))
    }
}

fn partition_key(path: &Path) -> Option<u16> {
    u16::from_str_radix(text(path)?.strip_prefix("0x")?, 16).ok()
}

pub(crate) fn same_partition(one: u16, other: u16) -> bool {
    one | FULL_MEMBER == other | FULL_MEMBER
}

pub(crate) fn root() -> PathBuf {
    #[cfg(feature = "stand-in")]
    if let Some(root) = crate::stand_in::sysfs() {
        return root;
    }
    emulated_root().unwrap_or("/sys".into())
}

/// Under `anyrdma run` the device is not the kernel's, and its description lies elsewhere.
pub(crate) fn emulated_root() -> Option<PathBuf> {
    std::env::var_os("ANYRDMA_RUN_TRANSPORT").and(std::env::var_os("SYSFS_PATH").map(PathBuf::from))
}

pub(crate) fn device_names(root: &Path) -> Vec<String> {
    names(&root.join("class/infiniband"))
}

/// How far each port's GID table was in use, or expected to be, at the last reading. A GID outlives
/// its address for a moment, and must be found then too.
pub(super) type Extents = BTreeMap<(String, u8), u32>;

/// Every port. Without `nldev`, any interface with the name that a GID gives is taken for its own.
pub(super) fn ports(
    root: &Path,
    network: &Network,
    nldev: Option<&Nldev>,
    extents: &mut Extents,
) -> Vec<Port> {
    let (listed, earlier) = (nldev.and_then(Nldev::devices), std::mem::take(extents));
    let mut ports = Vec::new();
    for device in device_names(root) {
        let known = listed.iter().flatten().find(|own| own.name == device);
        // It is another namespace's alone, unless it is being removed.
        if listed.is_some() && known.is_none() && verbs_file(root, &device).is_some() {
            continue;
        }
        let folder = root.join("class/infiniband").join(&device);
        let node = match label(&folder.join("node_type")).as_deref() {
            Some("CA") => Node::ChannelAdapter,
            Some("RNIC") => Node::Rnic,
            _ => Node::Other,
        };
        for name in names(&folder.join("ports")) {
            let folder = folder.join("ports").join(&name);
            let (Ok(number), Some(state)) = (name.parse(), label(&folder.join("state"))) else {
                continue;
            };
            let link = match text(&folder.join("link_layer")).as_deref() {
                Some("InfiniBand") => PortLinkLayer::InfiniBand,
                Some("Ethernet") => PortLinkLayer::Ethernet,
                _ => PortLinkLayer::Other,
            };
            let own = (nldev.zip(known))
                .and_then(|(nldev, known)| nldev.interface(known, number).ok())
                .map(|index| index.map_or(Place::Elsewhere, Place::Here));
            let key = (device.clone(), number);
            let mut extent = earlier.get(&key).copied().unwrap_or(0);
            let (interfaces, gids) = match (node, link) {
                (Node::Rnic, _) => iwarp(&folder, network, own),
                (_, PortLinkLayer::InfiniBand) => infiniband(&folder, network),
                _ => roce(&folder, network, own, &mut extent),
            };
            extents.insert(key, extent);
            ports.push(Port {
                device: device.clone(),
                number,
                node,
                link,
                state,
                interfaces,
                gids,
            });
        }
    }
    ports
}

/// A port's GIDs, and the interfaces that the connection manager matches with it.
type Served = (Vec<Interface>, Vec<Gid>);

/// IPoIB's hardware address ends in the port's GUID.
fn infiniband(port: &Path, network: &Network) -> Served {
    let gids: Vec<_> = table(port).flatten().collect();
    let is_own = |hardware: &[u8]| {
        hardware.len() == 20 && (gids.iter()).any(|gid| hardware[12..] == gid.value.octets()[8..])
    };
    let own = (network.devices.iter()).filter(|device| is_own(&device.hardware_address));
    (own.map(|device| network.interface(device)).collect(), gids)
}

/// Its one GID names its interface, and starts with the MAC address, which VLANs share.
fn iwarp(port: &Path, network: &Network, own: Option<Place>) -> Served {
    let is_here = own != Some(Place::Elsewhere);
    let gids: Vec<_> = table(port).flatten().filter(|_| is_here).collect();
    let own = network.devices.iter().filter(|device| {
        gids.iter().any(|gid| {
            gid.is_on(&device.name) || device.hardware_address == gid.value.octets()[..6]
        })
    });
    (own.map(|device| network.interface(device)).collect(), gids)
}

/// RoCE has a GID for each address of the port's interface and of those above it.
fn roce(port: &Path, network: &Network, own: Option<Place>, extent: &mut u32) -> Served {
    let mut interfaces = network.above(own);
    let mut expected: HashSet<_> = (interfaces.iter())
        .flat_map(|own| own.addresses.iter().map(|&ip| (own.name.clone(), ip)))
        .collect();

    // Reading all 1,024 of rxe's entries would dominate start-up, but gaps can have any length.
    let (mut gids, mut end) = (Vec::new(), *extent);
    *extent = 0;
    for (index, entry) in (0..).zip(table(port)) {
        if let Some(gid) = entry {
            if let Some(name) = gid.interface.clone().filter(|_| gid.routable) {
                expected.remove(&(name, gid.value.to_canonical()));
            }
            gids.push(gid);
            (*extent, end) = (index, end.max(index));
        } else if expected.is_empty() && index >= end.saturating_add(MARGIN) {
            break;
        }
    }
    if !expected.is_empty() {
        *extent = u32::MAX;
    }

    // Only an address shows which port of another namespace an interface is stacked on.
    let is_shared = own == Some(Place::Elsewhere);
    interfaces.retain(|interface| {
        let has = |gid: &Gid| interface.addresses.contains(&gid.value.to_canonical());
        (gids.iter()).any(|gid| gid.is_on(&interface.name) && (!is_shared || has(gid)))
    });
    gids.retain(|gid| !is_shared || interfaces.iter().any(|own| gid.is_on(&own.name)));
    (interfaces, gids)
}

/// The entries of a port's GID table, read as they are asked for. A free one is `None`.
fn table(port: &Path) -> impl Iterator<Item = Option<Gid>> {
    (0..).map_while(move |index: u32| {
        let entry = |folder: &str| text(&port.join(folder).join(index.to_string()));
        // InfiniBand shows a free entry with the subnet's prefix.
        let value = entry("gids")?.parse().ok().filter(|&value| !is_free(value));
        Some(value.map(|value| Gid {
            index,
            value,
            routable: entry("gid_attrs/types").as_deref() == Some("RoCE v2"),
            interface: entry("gid_attrs/ndevs"),
        }))
    })
}

impl Gid {
    fn is_on(&self, interface: &str) -> bool {
        self.interface.as_deref() == Some(interface)
    }
}

fn is_free(gid: Ipv6Addr) -> bool {
    matches!(gid.segments(), [0 | 0xfe80, 0, 0, 0, 0, 0, 0, 0])
}

/// The name under `/dev/infiniband` of a device's verbs file.
pub(crate) fn verbs_file(root: &Path, device: &str) -> Option<String> {
    let class = root.join("class/infiniband_verbs");
    names(&class)
        .into_iter()
        .find(|file| text(&class.join(file).join("ibdev")).as_deref() == Some(device))
}

/// The interfaces of a made-up machine.
#[cfg(feature = "stand-in")]
pub(super) fn net_devices(root: &Path) -> Vec<super::network::NetDevice> {
    let net = root.join("class/net");
    let device = |name: String| {
        let entry = |file| text(&net.join(&name).join(file));
        Some(super::network::NetDevice {
            index: entry("ifindex")?.parse().ok()?,
            hardware_address: (entry("address")?.split(':'))
                .map_while(|byte| u8::from_str_radix(byte, 16).ok())
                .collect(),
            name,
            ..Default::default()
        })
    };
    names(&net).into_iter().filter_map(device).collect()
}

/// The word in a value such as `4: ACTIVE`.
fn label(path: &Path) -> Option<String> {
    Some(text(path)?.split_once(": ")?.1.to_owned())
}

fn text(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}
