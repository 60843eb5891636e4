//! `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::ptr::{NonNull, null_mut};

use libc::{sockaddr_in, sockaddr_in6, socklen_t};

use super::boundary::*;
use crate::abi::*;
use crate::failure::{Errno, Outcome};

/// The first address that the system finds, or its `EAI_` code.
///
/// # Safety
///
/// Each name is null or a C string.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Outcome<Result<Option<SocketAddr>, c_int>> {
    let flag = |ours, theirs| {
        if hints.ai_flags & ours == 0 {
            0
        } else {
            theirs
        }
    };
    let mut found = null_mut();
    // SAFETY: zeros are hints that ask for nothing, the names are valid by our contract, and the list is
    // read only between its making and its freeing.
    unsafe {
        let hints = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        match libc::getaddrinfo(node, service, &hints, &raw mut found) {
            0 => {
                let first = socket_address((*found).ai_addr);
                libc::freeaddrinfo(found);
                first.map(Ok)
            }
            code => Ok(Err(code)),
        }
    }
}

/// libfabric frees lists of its own making with `rdma_freeaddrinfo`, so each part is `malloc`'s.
fn allocate<T>(value: T) -> Outcome<*mut T> {
    // SAFETY: the room is enough, and aligned for any C type.
    unsafe {
        let place = NonNull::new(libc::malloc(size_of::<T>()))
            .ok_or(Errno::NOMEM)?
            .cast::<T>();
        place.write(value);
        Ok(place.as_ptr())
    }
}

fn answer(
    hints: &rdma_addrinfo,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
) -> Outcome<*mut rdma_addrinfo> {
    let (ai_qp_type, ai_port_space) = match (hints.ai_qp_type, hints.ai_port_space) {
        (0 | IBV_QPT_UD, RDMA_PS_UDP) | (IBV_QPT_UD, 0) => (IBV_QPT_UD, RDMA_PS_UDP),
        (0 | IBV_QPT_RC, 0) => (IBV_QPT_RC, RDMA_PS_TCP),
        (0, space) => (IBV_QPT_RC, space),
        given => given,
    };
    let is_ipv4 = destination.or(source).is_some_and(|it| it.is_ipv4());
    let store = |address: Option<SocketAddr>| {
        let Some(address) = address else {
            return Outcome::Ok((null_mut(), 0));
        };
        let length = if address.is_ipv4() {
            size_of::<sockaddr_in>()
        } else {
            size_of::<sockaddr_in6>()
        };
        Ok((
            allocate(RawAddress::new(&address.into(), ai_port_space).0)?.cast(),
            length,
        ))
    };
    let (source, destination) = (store(source)?, store(destination)?);
    let info = rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: if is_ipv4 {
            libc::AF_INET
        } else {
            libc::AF_INET6
        },
        ai_qp_type,
        ai_port_space,
        ai_src_addr: source.0,
        ai_src_len: source.1 as socklen_t,
        ai_dst_addr: destination.0,
        ai_dst_len: destination.1 as socklen_t,
        ..Default::default()
    };
    allocate(info)
}

exports! {
    /// Gives 0, -1 with `errno`, or a code of `getaddrinfo`.
    fn rdma_getaddrinfo(node: *const c_char, service: *const c_char, hints: *mut rdma_addrinfo, result: Out<*mut rdma_addrinfo>) -> c_int {
        let outcome = guarded(|| {
            result.check()?;
            require!(!(node.is_null() && service.is_null() && hints.is_null()), "there is nothing to look up");
            // SAFETY: by the contract.
            let hints = unsafe { read(hints) }.unwrap_or_default();
            // SAFETY: by the contract.
            let hinted = |address, length| if length == 0 { Ok(None) } else { unsafe { socket_address(address) } };
            let mut source = hinted(hints.ai_src_addr, hints.ai_src_len)?;
            let mut destination = hinted(hints.ai_dst_addr, hints.ai_dst_len)?;
            if !node.is_null() || !service.is_null() {
                // SAFETY: by the contract.
                match unsafe { look_up(node, service, &hints) }? {
                    Ok(found) if hints.ai_flags & RAI_PASSIVE != 0 => source = found,
                    Ok(found) => destination = found,
                    Err(code) => return Ok(code),
                }
            }
            result.set(answer(&hints, source, destination)?).map(|()| 0)
        });
        outcome.or_else(|failure| {
            finish::<()>("rdma_getaddrinfo", Err(failure));
            Ok(-1)
        })
    }

    fn rdma_freeaddrinfo(info: *mut rdma_addrinfo) -> () {
        let mut next = info;
        // SAFETY: by the contract, each entry and each of its parts is null or `malloc`'s, and is not used again.
        unsafe {
            while let Some(&it) = next.as_ref() {
                let names = [it.ai_src_canonname.cast(), it.ai_dst_canonname.cast()];
                let rest = [it.ai_src_addr.cast(), it.ai_dst_addr.cast(), it.ai_route, it.ai_connect, next.cast()];
                names.into_iter().chain(rest).for_each(|part| libc::free(part));
                next = it.ai_next;
            }
        }
        Ok(())
    }
}
