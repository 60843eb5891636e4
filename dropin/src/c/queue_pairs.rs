//! Making and changing queue pairs and shared receive queues.

use std::ffi::c_int;

use super::boundary::*;
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::Outcome;

/// Reads what its mask says is there, since a program's header may know less of the structure.
///
/// # Safety
///
/// As for `ibv_create_qp_ex`.
pub unsafe fn read_extended(asked: *mut ibv_qp_init_attr_ex) -> Outcome<ibv_qp_init_attr_ex> {
    // SAFETY: by our contract, and the structure starts as the basic one does.
    unsafe {
        let mut known = extended(&read(asked.cast())?, (*asked).pd);
        known.comp_mask = (*asked).comp_mask;
        if known.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
            known.create_flags = (*asked).create_flags;
        }
        if known.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            known.send_ops_flags = (*asked).send_ops_flags;
        }
        Ok(known)
    }
}

exports! {
    fn ibv_create_qp(pd: *mut ibv_pd, asked: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        // SAFETY: by the contract.
        let asked = unsafe { given(asked) }?;
        let mut all = extended(asked, pd);
        with(|it| it.create_pair(&mut all)).inspect(|_| asked.cap = all.cap)
    }

    fn ibv_create_qp_ex(_context: *mut ibv_context, asked: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp {
        // SAFETY: by the contract.
        let (mut all, asked) = unsafe { (read_extended(asked)?, given(asked.cast::<ibv_qp_init_attr>())?) };
        with(|it| it.create_pair(&mut all)).inspect(|_| asked.cap = all.cap)
    }

    fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp {
        Ok(if with(|it| it.is_extended(qp))? { qp } else { std::ptr::null_mut() }.into())
    }

    fn ibv_modify_qp(qp: *mut ibv_qp, asked: *mut ibv_qp_attr, mask: u32) -> Code {
        // SAFETY: by the contract.
        let asked = unsafe { read(asked) }?;
        with(|it| it.modify_pair(qp.into(), &asked, mask))
    }

    fn ibv_query_qp(qp: *mut ibv_qp, attributes: Out<ibv_qp_attr>, _mask: c_int, first: Out<ibv_qp_init_attr>) -> Code {
        let found = with(|it| it.query_pair(qp))?;
        first.offer(found.1);
        attributes.set(found.0)
    }

    fn ibv_destroy_qp(qp: *mut ibv_qp) -> Code { destroy("ibv_destroy_qp", qp, Adapter::destroy_pair) }

    fn ibv_query_ece(qp: *mut ibv_qp, ece: Out<ibv_ece>) -> Code { ece.set(with(|it| it.pair_ece(qp, None))?) }

    fn ibv_set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> Code {
        // SAFETY: by the contract.
        let ece = unsafe { given(ece) }?;
        with(|it| it.pair_ece(qp, Some(*ece))).map(|agreed| *ece = agreed)
    }

    fn ibv_create_srq(pd: *mut ibv_pd, asked: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        // SAFETY: by the contract.
        let asked = unsafe { given(asked) }?;
        with(|it| it.create_shared(pd, asked.srq_context, &mut asked.attr))
    }

    fn ibv_modify_srq(srq: *mut ibv_srq, asked: *mut ibv_srq_attr, mask: u32) -> Code {
        // SAFETY: by the contract.
        let asked = unsafe { read(asked) }?;
        with(|it| it.modify_shared(srq, &asked, mask))
    }

    fn ibv_query_srq(srq: *mut ibv_srq, attributes: Out<ibv_srq_attr>) -> Code {
        attributes.set(with(|it| it.query_shared(srq))?)
    }

    fn ibv_destroy_srq(srq: *mut ibv_srq) -> Code { destroy("ibv_destroy_srq", srq, Adapter::destroy_shared) }
}
