//! The tables through which the header's inline functions call.

use super::completions::*;
use super::device::{ibv_query_device_ex, query_port};
use super::memory::{ibv_alloc_mw, ibv_bind_mw, ibv_dealloc_mw};
use super::queue_pairs::ibv_create_qp_ex;
use super::work::*;
use crate::abi::*;

pub fn context() -> verbs_context {
    /// The places in `ibv_context_ops`.
    const OPERATIONS: [(usize, Function); 8] = [
        (7, ibv_alloc_mw as _),
        (8, ibv_bind_mw as _),
        (9, ibv_dealloc_mw as _),
        (11, ibv_poll_cq as _),
        (12, ibv_req_notify_cq as _),
        (20, ibv_post_srq_recv as _),
        (25, ibv_post_send as _),
        (26, ibv_post_recv as _),
    ];
    let mut operations: [Function; 32] = [std::ptr::null(); _];
    for (place, function) in OPERATIONS {
        operations[place] = function;
    }
    verbs_context {
        query_port: query_port as _,
        create_cq_ex: ibv_create_cq_ex as _,
        query_device_ex: ibv_query_device_ex as _,
        create_qp_ex: ibv_create_qp_ex as _,
        size: size_of::<verbs_context>(),
        context: ibv_context {
            // SAFETY: the table is all pointers to functions that may be null, and only C calls them.
            ops: unsafe { std::mem::transmute::<[Function; 32], ibv_context_ops>(operations) },
            num_comp_vectors: 1,
            ..Default::default()
        },
        // It tells the header that the rest is there.
        abi_compat: usize::MAX,
        ..Default::default()
    }
}

pub fn completion_queue() -> ibv_cq_ex {
    ibv_cq_ex {
        start_poll: ibv_start_poll as _,
        next_poll: ibv_next_poll as _,
        end_poll: ibv_end_poll as _,
        read: [
            ibv_wc_read_opcode as _,
            ibv_wc_read_vendor_err as _,
            ibv_wc_read_byte_len as _,
            ibv_wc_read_imm_data as _,
            ibv_wc_read_qp_num as _,
            ibv_wc_read_src_qp as _,
            ibv_wc_read_wc_flags as _,
            ibv_wc_read_slid as _,
            ibv_wc_read_sl as _,
            ibv_wc_read_dlid_path_bits as _,
        ],
        unoffered: [super::absent::zero as _; _],
        ..Default::default()
    }
}

pub fn queue_pair() -> ibv_qp_ex {
    let builders = [
        ibv_wr_atomic_cmp_swp as _,
        ibv_wr_atomic_fetch_add as _,
        ibv_wr_bind_mw as _,
        ibv_wr_local_inv as _,
        ibv_wr_rdma_read as _,
        ibv_wr_rdma_write as _,
        ibv_wr_rdma_write_imm as _,
        ibv_wr_send as _,
        ibv_wr_send_imm as _,
        ibv_wr_send_inv as _,
        ibv_wr_unoffered as _,
        ibv_wr_set_ud_addr as _,
        ibv_wr_unoffered as _,
        ibv_wr_set_inline_data as _,
        ibv_wr_set_inline_data_list as _,
        ibv_wr_set_sge as _,
        ibv_wr_set_sge_list as _,
        ibv_wr_start as _,
        ibv_wr_complete as _,
        ibv_wr_abort as _,
        ibv_wr_unoffered as _,
    ];
    ibv_qp_ex {
        builders,
        ..Default::default()
    }
}
