//! The seam: every declaration of rdma-core that anyrdma uses, under its C name.
//!
//! The calls are loaded at run time, or linked through rdma-sys under the feature of that name,
//! which also checks each declaration against rdma-sys while compiling. Nothing outside this
//! module knows which.

#![allow(non_camel_case_types, missing_docs)]

pub(crate) mod calls;
pub(crate) mod constants;
#[cfg(not(feature = "rdma-sys"))]
mod library;
#[cfg(feature = "rdma-sys")]
mod linked;
pub(crate) mod structs;

pub(crate) use calls::*;
pub(crate) use constants::*;
pub(crate) use structs::*;

// These take the place of the calls of the same names, which they make in turn.
#[cfg(feature = "nic-rig")]
pub(crate) use crate::nic_rig::{
    cm::{
        rdma_accept, rdma_ack_cm_event, rdma_connect, rdma_destroy_id, rdma_get_cm_event,
        rdma_listen, rdma_resolve_route,
    },
    completions::{
        ibv_create_cq, ibv_destroy_cq, ibv_get_async_event, ibv_init_ah_from_wc, ibv_poll_cq,
    },
    device::{ibv_close_device, ibv_open_device, ibv_query_device, ibv_query_port},
    dma_buf::ibv_reg_dmabuf_mr,
    memory::{ibv_alloc_mw, ibv_dealloc_mw, ibv_dereg_mr, ibv_reg_mr, ibv_reg_mr_iova2},
    queues::{
        ibv_create_qp, ibv_create_srq, ibv_destroy_qp, ibv_modify_qp, ibv_query_ece, ibv_set_ece,
    },
    work::{ibv_post_recv, ibv_post_send},
};
