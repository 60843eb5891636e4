//! Posting work, by list and by the `ibv_wr_*` builders.

use std::ffi::c_void;

use super::boundary::*;
use crate::abi::*;
use crate::adapter::{Adapter, Draft};
use crate::failure::{Errno, Failure, Outcome, within};

/// Posts each of a list, and names the one that fails.
///
/// # Safety
///
/// As for `ibv_post_send`, whose requests start as these do.
#[inline]
unsafe fn post_each(
    mut next: *mut ibv_recv_wr,
    failed: &Out<*mut ibv_recv_wr>,
    mut post: impl FnMut(*mut ibv_recv_wr, u64, &[ibv_sge]) -> Outcome,
) -> Outcome {
    // SAFETY: by our contract.
    while let Some(&request) = unsafe { next.as_ref() } {
        // SAFETY: by our contract.
        let list = unsafe { slice(request.sg_list, request.num_sge) };
        let posted = list.and_then(|list| post(next, request.wr_id, list));
        posted.inspect_err(|_| failed.offer(next))?;
        next = request.next;
    }
    Ok(())
}

/// Starts a request.
fn build(qp: *mut ibv_qp, opcode: u32, imm_data: u32, wr: wr_t) -> Outcome {
    with(|it| {
        let (wr_id, send_flags, drafts) = it.drafts(qp.into())?;
        let request = ibv_send_wr {
            wr_id,
            opcode,
            send_flags,
            imm_data,
            wr,
            ..Default::default()
        };
        drafts.push(Draft {
            request,
            ..Draft::default()
        });
        Ok(())
    })
}

/// Adds to the request that was started last. If that fails, so does `ibv_wr_complete`.
fn amend(qp: *mut ibv_qp, change: impl FnOnce(&mut Draft, u32) -> Outcome) -> Outcome {
    with(|it: &mut Adapter| {
        let room = it.model.inline_data;
        let none = || Failure::new(Errno::INVAL, "no request has been started");
        let draft = it.drafts(qp.into())?.2.last_mut().ok_or_else(none)?;
        change(draft, room).inspect_err(|_| draft.request.opcode = UNOFFERED)
    })
}

/// # Safety
///
/// The buffers can be read.
unsafe fn copy_inline(qp: *mut ibv_qp, buffers: &[ibv_data_buf]) -> Outcome {
    amend(qp, |draft, room| {
        let length = buffers
            .iter()
            .fold(0usize, |sum, buffer| sum.saturating_add(buffer.length));
        within(
            "the inline length",
            length,
            "the device's limit",
            room as usize,
        )?;
        for buffer in buffers {
            // SAFETY: by our contract.
            draft
                .inline
                .extend(unsafe { slice(buffer.addr.cast::<u8>(), buffer.length) }?);
        }
        Ok(())
    })
}

/// No opcode.
const UNOFFERED: u32 = u32::MAX;
const LOCAL: wr_t = atomic(0, 0, 0, 0);

const fn atomic(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) -> wr_t {
    wr_t {
        atomic: atomic_t {
            remote_addr,
            compare_add,
            swap,
            rkey,
        },
    }
}

fn remote(rkey: u32, remote_addr: u64) -> wr_t {
    let mut all = LOCAL;
    (all.rdma.remote_addr, all.rdma.rkey) = (remote_addr, rkey);
    all
}

exports! {
    fn ibv_post_send(qp: *mut ibv_qp, first: *mut ibv_recv_wr, failed: Out<*mut ibv_recv_wr>) -> Code {
        with(|it| {
            // SAFETY: by the contract.
            let posted = unsafe { post_each(first, &failed, |request, _, list| it.post_send(qp.into(), &*request.cast(), list)) };
            it.advance_sends(qp.into());
            posted
        })
    }

    fn ibv_post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, failed: Out<*mut ibv_recv_wr>) -> Code {
        // SAFETY: by the contract.
        with(|it| unsafe { post_each(first, &failed, |_, wr_id, list| it.post_receive(qp.into(), wr_id, list)) })
    }

    fn ibv_post_srq_recv(srq: *mut ibv_srq, first: *mut ibv_recv_wr, failed: Out<*mut ibv_recv_wr>) -> Code {
        // SAFETY: by the contract.
        with(|it| unsafe { post_each(first, &failed, |_, wr_id, list| it.post_shared(srq, wr_id, list)) })
    }

    fn ibv_wr_start(qp: *mut ibv_qp) -> () { enter(|it| it.drafting(qp.into())) }

    fn ibv_wr_complete(qp: *mut ibv_qp) -> Code { with(|it| it.post_drafts(qp.into())) }

    fn ibv_wr_abort(qp: *mut ibv_qp) -> () { with(|it| it.take_drafts(qp.into()).map(drop)) }

    fn ibv_wr_unoffered(qp: *mut ibv_qp) -> () { build(qp, UNOFFERED, 0, LOCAL) }

    fn ibv_wr_send(qp: *mut ibv_qp) -> () { build(qp, IBV_WR_SEND, 0, LOCAL) }

    fn ibv_wr_send_imm(qp: *mut ibv_qp, data: u32) -> () { build(qp, IBV_WR_SEND_WITH_IMM, data, LOCAL) }

    fn ibv_wr_send_inv(qp: *mut ibv_qp, key: u32) -> () { build(qp, IBV_WR_SEND_WITH_INV, key, LOCAL) }

    fn ibv_wr_local_inv(qp: *mut ibv_qp, key: u32) -> () { build(qp, IBV_WR_LOCAL_INV, key, LOCAL) }

    fn ibv_wr_rdma_read(qp: *mut ibv_qp, key: u32, address: u64) -> () {
        build(qp, IBV_WR_RDMA_READ, 0, remote(key, address))
    }

    fn ibv_wr_rdma_write(qp: *mut ibv_qp, key: u32, address: u64) -> () {
        build(qp, IBV_WR_RDMA_WRITE, 0, remote(key, address))
    }

    fn ibv_wr_rdma_write_imm(qp: *mut ibv_qp, key: u32, address: u64, data: u32) -> () {
        build(qp, IBV_WR_RDMA_WRITE_WITH_IMM, data, remote(key, address))
    }

    fn ibv_wr_atomic_cmp_swp(qp: *mut ibv_qp, key: u32, address: u64, compare: u64, swap: u64) -> () {
        build(qp, IBV_WR_ATOMIC_CMP_AND_SWP, 0, atomic(key, address, compare, swap))
    }

    fn ibv_wr_atomic_fetch_add(qp: *mut ibv_qp, key: u32, address: u64, addend: u64) -> () {
        build(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, atomic(key, address, addend, 0))
    }

    fn ibv_wr_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, rkey: u32, bind_info: *mut ibv_mw_bind_info) -> () {
        build(qp, IBV_WR_BIND_MW, 0, LOCAL)?;
        // SAFETY: by the contract.
        amend(qp, |draft, _| unsafe { read(bind_info) }.map(|bind_info| draft.request.bind_mw = bind_mw_t { mw, rkey, bind_info }))
    }

    fn ibv_wr_set_ud_addr(qp: *mut ibv_qp, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) -> () {
        amend(qp, |draft, _| {
            draft.request.wr.ud = ud_t { ah, remote_qpn, remote_qkey };
            Ok(())
        })
    }

    fn ibv_wr_set_sge(qp: *mut ibv_qp, lkey: u32, addr: u64, length: u32) -> () {
        amend(qp, |draft, _| {
            draft.list = vec![ibv_sge { addr, length, lkey }];
            Ok(())
        })
    }

    fn ibv_wr_set_sge_list(qp: *mut ibv_qp, count: usize, list: *const ibv_sge) -> () {
        // SAFETY: by the contract.
        amend(qp, |draft, _| unsafe { slice(list, count) }.map(|list| draft.list = list.to_vec()))
    }

    fn ibv_wr_set_inline_data(qp: *mut ibv_qp, addr: *mut c_void, length: usize) -> () {
        // SAFETY: by the contract.
        unsafe { copy_inline(qp, &[ibv_data_buf { addr, length }]) }
    }

    fn ibv_wr_set_inline_data_list(qp: *mut ibv_qp, count: usize, buffers: *const ibv_data_buf) -> () {
        // SAFETY: by the contract.
        unsafe { copy_inline(qp, slice(buffers, count)?) }
    }
}
