//! librdmacm.

use std::ffi::{c_int, c_void};

use anyrdma_core::RejectReason;
use libc::sockaddr;

use super::boundary::*;
use super::device::{free_list, list_of};
use super::queue_pairs::read_extended;
use crate::abi::*;
use crate::adapter::{Adapter, IdOption, Offer};
use crate::failure::{Errno, Failure, Outcome};
use crate::table::Key;

/// Takes a step, and if the id is synchronous, waits for the event that ends it.
fn step(
    id: *mut rdma_cm_id,
    body: impl FnOnce(&mut Adapter, Key<rdma_cm_id>) -> Outcome,
) -> Outcome {
    with(|it| body(it, id.into()))?;
    let concluded = wait(|it| Ok(it.conclude(id.into())?.map_or(Ok(()), Err)));
    crate::process::note_acknowledgement();
    concluded
}

/// # Safety
///
/// As for `rdma_connect`.
unsafe fn offer(parameters: *mut rdma_conn_param) -> Outcome<Option<Offer>> {
    // SAFETY: by our contract.
    let Some(it) = (unsafe { parameters.as_ref() }) else {
        return Ok(None);
    };
    Ok(Some(Offer {
        // SAFETY: by our contract.
        data: unsafe { private_data(it.private_data, it.private_data_len) }?.to_vec(),
        inbound_reads: it.responder_resources,
        outbound_reads: it.initiator_depth,
        retries: it.retry_count,
        receive_retries: it.rnr_retry_count,
        has_shared_receives: it.srq != 0,
        number: it.qp_num,
    }))
}

/// # Safety
///
/// It is null, or that long.
unsafe fn private_data<'a>(data: *const c_void, length: u8) -> Outcome<&'a [u8]> {
    // SAFETY: by our contract.
    unsafe { slice(data.cast(), if data.is_null() { 0 } else { length }) }
}

/// # Safety
///
/// As for [`socket_address`].
unsafe fn required(address: *const sockaddr) -> Outcome<std::net::SocketAddr> {
    // SAFETY: by our contract.
    unsafe { socket_address(address) }?
        .ok_or_else(|| Failure::new(Errno::INVAL, "the address is null or has no family"))
}

fn destroy_id(id: *mut rdma_cm_id) -> Outcome {
    acknowledge(|it| it.drop_kept_event(id.into()))?;
    destroy("rdma_destroy_id", id, Adapter::destroy_id)
}

/// # Safety
///
/// As for `rdma_create_ep`.
unsafe fn set_up(
    id: *mut rdma_cm_id,
    info: rdma_addrinfo,
    pd: *mut ibv_pd,
    asked: *mut ibv_qp_init_attr,
) -> Outcome {
    // SAFETY: by our contract.
    let (source, mut asked) = unsafe { (socket_address(info.ai_src_addr)?, asked.as_mut()) };
    if let Some(asked) = &mut asked {
        asked.qp_type = info.ai_qp_type;
    }
    if info.ai_flags & RAI_PASSIVE != 0 {
        return with(|it| {
            it.bind_id(id.into(), source.ok_or(Errno::INVAL)?)?;
            it.set_template(id.into(), pd, asked.copied())
        });
    }
    // SAFETY: by our contract.
    let destination = unsafe { required(info.ai_dst_addr) }?;
    step(id, |it, key| it.resolve_address(key, source, destination))?;
    step(id, Adapter::resolve_route)?;
    asked.map_or(Ok(()), |asked| create_pair(id, extended(asked, pd), asked))
}

fn create_pair(
    id: *mut rdma_cm_id,
    mut all: ibv_qp_init_attr_ex,
    asked: &mut ibv_qp_init_attr,
) -> Outcome {
    with(|it| it.create_id_pair(id.into(), &mut all)).map(|()| asked.cap = all.cap)
}

fn port(id: *mut rdma_cm_id, end: fn(rdma_addr) -> libc::sockaddr_storage) -> Outcome<u16> {
    let address = RawAddress(end(with(|it| it.id_fields(id.into()))?.route.addr));
    Ok(address.to_address().map_or(0, |it| it.port().to_be()))
}

exports! {
    fn rdma_get_devices(count: Out<c_int>) -> *mut *mut ibv_context {
        with(|it| Ok(list_of(it.manager_context()?.0, &count)))
    }

    fn rdma_free_devices(list: *mut *mut ibv_context) -> () {
        // SAFETY: by the contract.
        unsafe { free_list(list) }
    }

    fn rdma_create_event_channel() -> *mut rdma_event_channel { with(Adapter::create_event_channel) }

    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) -> () {
        with(|it| it.destroy_event_channel(channel.into()))
    }

    fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: Out<*mut rdma_cm_event>) -> Status {
        event.check()?;
        match wait(|it| Ok(it.next_manager_event(channel.into())?.transpose()))? {
            Some(taken) => event.set(taken.pointer()),
            None => wait_for_ever(),
        }
    }

    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> Status { acknowledge(|it| it.acknowledge_event(event.into())) }

    fn rdma_create_id(channel: *mut rdma_event_channel, id: Out<*mut rdma_cm_id>, context: *mut c_void, space: u32) -> Status {
        id.check()?;
        id.set(with(|it| it.create_id(Key::given(channel), context, space))?.pointer())
    }

    fn rdma_destroy_id(id: *mut rdma_cm_id) -> Status { destroy_id(id) }

    fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> Status {
        acknowledge(|it| it.migrate_id(id.into(), Key::given(channel)))
    }

    fn rdma_create_ep(id: Out<*mut rdma_cm_id>, info: *mut rdma_addrinfo, pd: *mut ibv_pd, asked: *mut ibv_qp_init_attr) -> Status {
        id.check()?;
        // SAFETY: by the contract.
        let info = unsafe { read(info) }?;
        let made = with(|it| it.create_id(None, std::ptr::null_mut(), info.ai_port_space))?.pointer();
        // SAFETY: by the contract.
        unsafe { set_up(made, info, pd, asked) }.inspect_err(|_| drop(destroy_id(made)))?;
        id.set(made)
    }

    fn rdma_destroy_ep(id: *mut rdma_cm_id) -> () {
        with(|it| it.destroy_id_pair(id.into()).and_then(|()| it.destroy_id_shared(id.into())))?;
        destroy_id(id)
    }

    fn rdma_set_option(id: *mut rdma_cm_id, level: c_int, name: c_int, value: *const u8, size: usize) -> Status {
        // SAFETY: by the contract.
        let option = match (level, name, unsafe { slice(value, size) }?) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class]) => IdOption::TypeOfService(class),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[code]) => IdOption::AckTimeout(code),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, flag @ [_, _, _, _]) => IdOption::Ipv6Only(flag != [0; 4]),
            // A port is free again as soon as its id has gone.
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => return with(|it| it.id_fields(id.into()).map(drop)),
            (RDMA_OPTION_ID, 0..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return Err(Failure::new(Errno::INVAL, format!("option {name} does not have {size} bytes")));
            }
            _ => return Err(Errno::NOSYS.into()),
        };
        with(|it| it.set_id_option(id.into(), option))
    }

    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> Status {
        // SAFETY: by the contract.
        let address = unsafe { required(address) }?;
        with(|it| it.bind_id(id.into(), address))
    }

    fn rdma_resolve_addr(id: *mut rdma_cm_id, source: *const sockaddr, destination: *const sockaddr, _timeout: c_int) -> Status {
        // SAFETY: by the contract.
        let (source, destination) = unsafe { (socket_address(source)?, required(destination)?) };
        step(id, |it, key| it.resolve_address(key, source, destination))
    }

    fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout: c_int) -> Status { step(id, Adapter::resolve_route) }

    fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 { port(id, |ends| ends.src_addr) }

    fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 { port(id, |ends| ends.dst_addr) }

    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> Status { with(|it| it.listen(id.into(), backlog)) }

    fn rdma_get_request(listener: *mut rdma_cm_id, id: Out<*mut rdma_cm_id>) -> Status {
        id.check()?;
        id.set(wait(|it| it.next_request(listener.into()))?.pointer())
    }

    fn rdma_create_qp(id: *mut rdma_cm_id, pd: *mut ibv_pd, asked: *mut ibv_qp_init_attr) -> Status {
        // SAFETY: by the contract.
        let asked = unsafe { given(asked) }?;
        create_pair(id, extended(asked, pd), asked)
    }

    fn rdma_create_qp_ex(id: *mut rdma_cm_id, asked: *mut ibv_qp_init_attr_ex) -> Status {
        // SAFETY: by the contract.
        unsafe { create_pair(id, read_extended(asked)?, given(asked.cast())?) }
    }

    fn rdma_destroy_qp(id: *mut rdma_cm_id) -> () { with(|it| it.destroy_id_pair(id.into())) }

    fn rdma_create_srq(id: *mut rdma_cm_id, pd: *mut ibv_pd, asked: *mut ibv_srq_init_attr) -> Status {
        // SAFETY: by the contract.
        let asked = unsafe { given(asked) }?;
        with(|it| it.create_id_shared(id.into(), pd, asked))
    }

    fn rdma_create_srq_ex(id: *mut rdma_cm_id, asked: *mut ibv_srq_init_attr_ex) -> Status {
        // SAFETY: by the contract, and the structure starts as the basic one does.
        let (all, asked) = unsafe { (read(asked)?, given(asked.cast())?) };
        let is_basic = all.comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 || all.srq_type == 0;
        require!(OPNOTSUPP unless is_basic, "shared receive queues are of the basic type");
        let pd = if all.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { std::ptr::null_mut() } else { all.pd };
        with(|it| it.create_id_shared(id.into(), pd, asked))
    }

    fn rdma_destroy_srq(id: *mut rdma_cm_id) -> () { with(|it| it.destroy_id_shared(id.into())) }

    fn rdma_init_qp_attr(id: *mut rdma_cm_id, attributes: *mut ibv_qp_attr, mask: Out<u32>) -> Status {
        // SAFETY: by the contract.
        let attributes = unsafe { given(attributes) }?;
        let found = with(|it| it.pair_attributes(id.into(), attributes.qp_state))?;
        *attributes = found.0;
        mask.set(found.1)
    }

    fn rdma_connect(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> Status {
        // SAFETY: by the contract.
        step(id, |it, key| it.connect(key, unsafe { offer(parameters) }?))
    }

    fn rdma_accept(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> Status {
        // SAFETY: by the contract.
        step(id, |it, key| it.accept(key, unsafe { offer(parameters) }?))
    }

    fn rdma_establish(id: *mut rdma_cm_id) -> Status { with(|it| it.establish(id.into())) }

    /// A reply is repeated until it is confirmed, so there is nothing to hurry.
    fn rdma_notify(id: *mut rdma_cm_id, _event: u32) -> Status { with(|it| it.id_fields(id.into()).map(drop)) }

    fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, length: u8) -> Status {
        // SAFETY: by the contract.
        with(|it| it.reject(id.into(), RejectReason::Consumer, unsafe { private_data(data, length) }?))
    }

    fn rdma_reject_ece(id: *mut rdma_cm_id, data: *const c_void, length: u8) -> Status {
        // SAFETY: by the contract.
        with(|it| it.reject(id.into(), RejectReason::VendorOption, unsafe { private_data(data, length) }?))
    }

    fn rdma_disconnect(id: *mut rdma_cm_id) -> Status { step(id, Adapter::disconnect) }

    fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> Status {
        // SAFETY: by the contract.
        with(|it| it.set_local_ece(id.into(), unsafe { read(ece) }?))
    }

    fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: Out<ibv_ece>) -> Status {
        ece.set(with(|it| it.remote_ece(id.into()))?)
    }
}
