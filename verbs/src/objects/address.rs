//! Addresses in the form the connection manager takes.

use std::net::SocketAddr;

use anyrdma_core::{Address, InfinibandAddress};
use libc::{sockaddr_in6, sockaddr_storage};
use socket2::{SockAddr, SockAddrStorage};

use crate::sys::{self, sockaddr_ib};

/// An address of any family.
#[derive(Clone, Copy)]
pub struct RawAddress(pub sockaddr_storage);

/// The forms of an address: integers alone, without padding, and no larger than their storage.
#[repr(C)]
union Forms {
    storage: sockaddr_storage,
    v6: sockaddr_in6,
    native: sockaddr_ib,
}

impl RawAddress {
    /// A native address gets the service id that `space` has for its port.
    pub fn new(address: &Address, space: u32) -> Self {
        // Zeros have no family, which the connection manager refuses.
        let mut storage = (address.as_ip().map(SockAddr::from))
            .map_or_else(SockAddrStorage::zeroed, SockAddr::as_storage);
        // SAFETY: the storage is a `sockaddr_storage`, as large as the union and as aligned.
        let forms = unsafe { storage.view_as::<Forms>() };
        if let Address::Infiniband(address) = address {
            forms.native = sockaddr_ib {
                sib_family: sys::AF_IB,
                sib_pkey: address.partition.to_be(),
                sib_addr: sys::ibv_gid(address.gid.octets()),
                sib_sid: (u64::from(space) << 16 | u64::from(address.port)).to_be(),
                sib_sid_mask: u64::MAX,
                ..Default::default()
            };
        }
        // SAFETY: the storage was zeroed, and no form has padding.
        Self(unsafe { forms.storage })
    }

    /// Linux gives a path query the id's type of service only for IPv4. For the other families it
    /// reads the flow information of the source address.
    pub(crate) fn with_traffic_class(self, class: u8) -> Self {
        let flow = (u32::from(class) << 20).to_be();
        let mut forms = Forms { storage: self.0 };
        match self.0.ss_family {
            sys::AF_IB => forms.native.sib_flowinfo = flow,
            family if i32::from(family) == libc::AF_INET6 => forms.v6.sin6_flowinfo = flow,
            _ => {}
        }
        // SAFETY: the storage is still initialised.
        Self(unsafe { forms.storage })
    }

    /// `None` for a family that RDMA does not have.
    pub fn to_address(self) -> Option<Address> {
        if self.0.ss_family == sys::AF_IB {
            // SAFETY: the storage is initialised, and any bytes are valid in every form.
            let native = unsafe { Forms { storage: self.0 }.native };
            let port = u64::from_be(native.sib_sid) as u16;
            let mut address = InfinibandAddress::new(native.sib_addr.0.into(), port);
            address.partition = u16::from_be(native.sib_pkey);
            return Some(address.into());
        }
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: it is a `sockaddr_storage`, and all of it is initialised, whatever the family.
        let mut address = unsafe {
            *storage.view_as() = self.0;
            SockAddr::new(storage, size_of::<sockaddr_storage>() as _).as_socket()?
        };
        if let SocketAddr::V6(address) = &mut address {
            address.set_flowinfo(0);
            if !address.ip().is_unicast_link_local() {
                address.set_scope_id(0);
            }
        }
        Some(address.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_family_survives_the_round_trip() {
        for text in [
            "10.1.2.3:258",
            "[fd00::1:2]:7",
            "[fe80::1%9]:65535",
            "ib:[fe80::2:1/0x8001]:513",
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(
                RawAddress::new(&address, sys::RDMA_PS_TCP).to_address(),
                Some(address)
            );
        }
    }

    #[test]
    fn a_native_address_has_the_service_id_of_its_port_space() {
        let address = "ib:[fe80::1/0x8001]:258".parse().unwrap();
        let forms = Forms {
            storage: RawAddress::new(&address, sys::RDMA_PS_TCP).0,
        };
        // SAFETY: any bytes are valid in this form.
        let native = unsafe { forms.native };
        assert_eq!(native.sib_sid.to_ne_bytes(), [0, 0, 0, 0, 1, 6, 1, 2]);
        assert_eq!(native.sib_pkey.to_ne_bytes(), [0x80, 1]);
        assert_eq!(size_of::<sockaddr_ib>(), 48);
    }

    #[test]
    fn the_class_follows_the_four_bits_of_version_in_either_family_that_has_room() {
        for (text, expected) in [
            ("[fd00::1]:7", [0x06, 0x80, 0, 0]),
            ("ib:[fe80::1]:7", [0x06, 0x80, 0, 0]),
            ("10.1.2.3:7", [10, 1, 2, 3]),
        ] {
            let address = RawAddress::new(&text.parse().unwrap(), sys::RDMA_PS_TCP);
            let storage = address.with_traffic_class(0x68).0;
            // SAFETY: the storage is initialised, and longer than this.
            let start = unsafe { (&raw const storage).cast::<[u8; 8]>().read() };
            assert_eq!(start[4..], expected);
            assert_eq!(RawAddress(storage).to_address(), address.to_address());
        }
    }
}
