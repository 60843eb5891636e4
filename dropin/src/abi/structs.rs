//! Layouts of rdma-core's structures. A function in a table is held as its address.

use std::ffi::{c_char, c_int, c_void};

use anyrdma_verbs::abi::*;
use libc::{pthread_cond_t, pthread_mutex_t, sockaddr, socklen_t};

pub type Function = *const ();

macro_rules! structs {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the fields are integers, raw pointers and aggregates of those.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

structs! {
    /// The vendors' libraries look behind a device to see whether it is theirs.
    verbs_device {
        device: ibv_device, private: [usize; 16],
    }
    /// It grows at the front, and programs find it from its `context`.
    verbs_context {
        query_port: Function, before_create_cq_ex: [Function; 24], create_cq_ex: Function,
        private: usize, query_device_ex: Function, before_create_qp_ex: [Function; 5],
        create_qp_ex: Function, before_size: [Function; 4], placeholder: u64, size: usize,
        context: ibv_context, mutex: pthread_mutex_t, abi_compat: usize,
    }
    ibv_device_attr_ex {
        orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: [u64; 3], timestamp_mask: u64,
        hca_core_clock: u64, device_cap_flags_ex: u64, other_caps: [u64; 12], pci_atomic_caps: [u16; 3],
        xrc_odp_caps: u32, phys_port_cnt_ex: u32,
    }
    ibv_gid_entry {
        gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }
    ibv_mw_bind {
        wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info,
    }
    ibv_cq_init_attr_ex {
        cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: *mut ibv_pd,
    }
    ibv_cq_ex {
        cq: ibv_cq, mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: [u32; 2],
        comp_mask: u32, status: u32, wr_id: u64, start_poll: Function, next_poll: Function,
        end_poll: Function, read: [Function; 10], unoffered: [Function; 5],
    }
    whole_ibv_srq {
        srq: ibv_srq, mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    ibv_srq_init_attr_ex {
        srq_context: *mut c_void, attr: ibv_srq_attr, comp_mask: u32, srq_type: u32, pd: *mut ibv_pd,
    }
    ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd,
        xrcd: *mut c_void, create_flags: u32, max_tso_header: u16, rwq_ind_tbl: *mut c_void,
        rx_hash_conf: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }
    ibv_qp_ex {
        qp: ibv_qp, mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
        comp_mask: u64, wr_id: u64, wr_flags: u32, builders: [Function; 21],
    }
    ibv_data_buf {
        addr: *mut c_void, length: usize,
    }
    ibv_sa_path_rec {
        dgid: ibv_gid, sgid: ibv_gid, dlid: u16, slid: u16, raw_traffic: c_int, flow_label: u32,
        hop_limit: u8, traffic_class: u8, reversible: c_int, numb_path: u8, pkey: u16, sl: u8,
        mtu_selector: u8, mtu: u8, rate_selector: u8, rate: u8, packet_life_time_selector: u8,
        packet_life_time: u8, preference: u8,
    }
    rdma_addrinfo {
        ai_flags: c_int, ai_family: c_int, ai_qp_type: u32, ai_port_space: u32, ai_src_len: socklen_t,
        ai_dst_len: socklen_t, ai_src_addr: *mut sockaddr, ai_dst_addr: *mut sockaddr,
        ai_src_canonname: *mut c_char, ai_dst_canonname: *mut c_char, ai_route_len: usize,
        ai_route: *mut c_void, ai_connect_len: usize, ai_connect: *mut c_void,
        ai_next: *mut rdma_addrinfo,
    }
}

/// The unions of a request to send, each read as the member that its opcode uses.
pub trait SendUnions {
    fn rdma(&self) -> rdma_t;
    fn atomic(&self) -> atomic_t;
    fn ud(&self) -> ud_t;
}

// SAFETY, for each: the members are integers and raw pointers, of which any bytes are a value.
impl SendUnions for ibv_send_wr {
    fn rdma(&self) -> rdma_t {
        // SAFETY: as above.
        unsafe { self.wr.rdma }
    }

    fn atomic(&self) -> atomic_t {
        // SAFETY: as above.
        unsafe { self.wr.atomic }
    }

    fn ud(&self) -> ud_t {
        // SAFETY: as above.
        unsafe { self.wr.ud }
    }
}

pub fn extended(basic: &ibv_qp_init_attr, pd: *mut ibv_pd) -> ibv_qp_init_attr_ex {
    let ibv_qp_init_attr {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
    } = *basic;
    let comp_mask = super::IBV_QP_INIT_ATTR_PD;
    ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..Default::default()
    }
}
