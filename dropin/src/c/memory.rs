//! Domains, regions, windows and address handles.

use std::ffi::c_void;

use anyrdma_engine::provider::ROUTING_HEADER;

use super::boundary::*;
use crate::abi::*;
use crate::adapter::Registering;
use crate::failure::Outcome;
use crate::table::Key;

/// # Safety
///
/// As for `ibv_reg_mr`.
unsafe fn register(
    pd: *mut ibv_pd,
    memory: *mut c_void,
    length: usize,
    start: u64,
    access: u32,
) -> Outcome<Key<ibv_mr>> {
    let (address, length) = (memory.expose_provenance() as u64, length as u64);
    // SAFETY: by our contract.
    with(|it| unsafe {
        it.register(Registering {
            pd,
            address,
            length,
            start,
            access,
        })
    })
}

/// # Safety
///
/// As for `ibv_init_ah_from_wc`.
unsafe fn way_back(
    completion: *mut ibv_wc,
    header: *mut [u8; ROUTING_HEADER],
    port_num: u8,
) -> Outcome<ibv_ah_attr> {
    // SAFETY: by our contract.
    let completion = unsafe { read(completion) }?;
    if completion.wc_flags & IBV_WC_GRH == 0 {
        return Ok(ibv_ah_attr {
            dlid: completion.slid,
            port_num,
            ..Default::default()
        });
    }
    // SAFETY: by our contract.
    let header = unsafe { read(header) }?;
    Ok(ibv_ah_attr {
        port_num,
        ..with(|it| it.vector_from_header(&header))?
    })
}

exports! {
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd { with(|it| it.create_domain(context)) }

    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> Code { with(|it| it.destroy_domain(pd.into())) }

    fn ibv_reg_mr(pd: *mut ibv_pd, memory: *mut c_void, length: usize, access: u32) -> *mut ibv_mr {
        // SAFETY: by the contract.
        unsafe { register(pd, memory, length, memory.addr() as u64, access) }
    }

    fn ibv_reg_mr_iova(pd: *mut ibv_pd, memory: *mut c_void, length: usize, start: u64, access: u32) -> *mut ibv_mr {
        // SAFETY: by the contract.
        unsafe { register(pd, memory, length, start, access) }
    }

    fn ibv_reg_mr_iova2(pd: *mut ibv_pd, memory: *mut c_void, length: usize, start: u64, access: u32) -> *mut ibv_mr {
        // SAFETY: by the contract.
        unsafe { register(pd, memory, length, start, access) }
    }

    /// A failure leaves the region as it was, which is what -1 says.
    fn ibv_rereg_mr(mr: *mut ibv_mr, changes: u32, pd: *mut ibv_pd, memory: *mut c_void, length: usize, access: u32) -> Status {
        let known = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
        require!(changes & !known == 0, "{changes:#x} has unknown flags");
        with(|it| {
            let mut asked = it.registering(mr.into())?;
            if changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
                let address = memory.expose_provenance() as u64;
                (asked.address, asked.start, asked.length) = (address, address, length as u64);
            }
            if changes & IBV_REREG_MR_CHANGE_PD != 0 {
                asked.pd = pd;
            }
            if changes & IBV_REREG_MR_CHANGE_ACCESS != 0 {
                asked.access = access;
            }
            // SAFETY: by the contract.
            unsafe { it.reregister(mr.into(), asked) }
        })
    }

    fn ibv_dereg_mr(mr: *mut ibv_mr) -> Code { with(|it| it.deregister(mr.into())) }

    fn ibv_alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw { with(|it| it.create_window(pd, kind)) }

    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> Code { with(|it| it.destroy_window(mw.into())) }

    fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> Code {
        // SAFETY: by the contract.
        let ibv_mw_bind { wr_id, send_flags, bind_info } = unsafe { read(bind) }?;
        require!(bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED == 0, "a window of type 1 is not zero-based");
        with(|it| {
            it.rekey_window(mw, |it, rkey| {
                let (opcode, bind_mw) = (IBV_WR_BIND_MW, bind_mw_t { mw, rkey, bind_info });
                let request = ibv_send_wr { wr_id, opcode, send_flags, bind_mw, ..Default::default() };
                // SAFETY: the list is empty.
                unsafe { it.post_send(qp.into(), &request, &[]) }
            })?;
            it.advance_sends(qp.into());
            Ok(())
        })
    }

    fn ibv_create_ah(pd: *mut ibv_pd, vector: *mut ibv_ah_attr) -> *mut ibv_ah {
        // SAFETY: by the contract.
        let vector = unsafe { read(vector) }?;
        with(|it| it.create_address_handle(pd, &vector))
    }

    fn ibv_destroy_ah(ah: *mut ibv_ah) -> Code { with(|it| it.destroy_address_handle(ah.into())) }

    fn ibv_init_ah_from_wc(
        _context: *mut ibv_context, port: u8, completion: *mut ibv_wc, header: *mut [u8; ROUTING_HEADER], vector: Out<ibv_ah_attr>,
    ) -> Status {
        // SAFETY: by the contract.
        vector.set(unsafe { way_back(completion, header, port) }?)
    }

    fn ibv_create_ah_from_wc(pd: *mut ibv_pd, completion: *mut ibv_wc, header: *mut [u8; ROUTING_HEADER], port: u8) -> *mut ibv_ah {
        // SAFETY: by the contract.
        let vector = unsafe { way_back(completion, header, port) }?;
        with(|it| it.create_address_handle(pd, &vector))
    }
}
