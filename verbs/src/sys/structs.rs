//! Layouts of rdma-core's structures.

use std::ffi::{c_char, c_int, c_void};

use libc::sockaddr_storage;

/// Declares structures and checks them against rdma-sys.
///
/// A `prefix` is only the start of a structure that rdma-core allocates. `field as name` gives
/// the name in rdma-sys of what C leaves anonymous.
macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident $(as $theirs:ident)?: $type:ty,)* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: the fields are integers, raw pointers and aggregates of those.
                unsafe { std::mem::zeroed() }
            }
        }

        #[cfg(feature = "rdma-sys")]
        const _: () = {
            same_layout!($extent $name);
            $(same_layout!($name.$field $(as $theirs)?);)*
        };
    )*};
}

#[cfg(feature = "rdma-sys")]
macro_rules! same_layout {
    (whole $name:ident) => {
        assert!(size_of::<$name>() == size_of::<rdma_sys::$name>());
        assert!(align_of::<$name>() == align_of::<rdma_sys::$name>());
    };
    (prefix $name:ident) => {
        assert!(size_of::<$name>() <= size_of::<rdma_sys::$name>());
    };
    ($name:ident.$field:ident) => {
        same_layout!($name.$field as $field);
    };
    ($name:ident.$field:ident as $theirs:ident) => {
        assert!(
            std::mem::offset_of!($name, $field) == std::mem::offset_of!(rdma_sys::$name, $theirs)
        );
        assert!(
            size_of_field(|ours: &$name| &ours.$field)
                == size_of_field(|theirs: &rdma_sys::$name| &theirs.$theirs)
        );
    };
}

#[cfg(feature = "rdma-sys")]
const fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

structs! {
    whole rdma_event_channel {
        fd: c_int,
    }
    prefix rdma_cm_id {
        verbs: *mut ibv_context, channel: *mut rdma_event_channel, context: *mut c_void,
        qp: *mut ibv_qp, route: rdma_route, ps: u32, port_num: u8, event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel, send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        pd: *mut ibv_pd, qp_type: u32,
    }
    whole rdma_route {
        addr: rdma_addr, path_rec: *mut c_void, num_paths: c_int,
    }
    whole rdma_addr {
        src_addr as src_addr_union: sockaddr_storage, dst_addr as dst_addr_union: sockaddr_storage,
        ibaddr as addr: rdma_ib_addr,
    }
    whole rdma_ib_addr {
        sgid: ibv_gid, dgid: ibv_gid, pkey: u16,
    }
    whole rdma_conn_param {
        private_data: *mut c_void, private_data_len: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8,
        qp_num: u32,
    }
    whole rdma_ud_param {
        private_data: *mut c_void, private_data_len: u8, ah_attr: ibv_ah_attr, qp_num: u32,
        qkey: u32,
    }
    whole rdma_cm_event {
        id: *mut rdma_cm_id, listen_id: *mut rdma_cm_id, event: u32, status: c_int, param: param_t,
    }
    prefix ibv_device {
        _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64],
        dev_name: [c_char; 64], dev_path: [c_char; 256], ibdev_path: [c_char; 256],
    }
    prefix ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int,
        num_comp_vectors: c_int,
    }
    whole ibv_device_attr {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: c_int,
        max_qp_wr: c_int, device_cap_flags: u32, max_sge: c_int, max_sge_rd: c_int, max_cq: c_int,
        max_cqe: c_int, max_mr: c_int, max_pd: c_int, max_qp_rd_atom: c_int, max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int, max_qp_init_rd_atom: c_int, max_ee_init_rd_atom: c_int,
        atomic_cap: u32, max_ee: c_int, max_rdd: c_int, max_mw: c_int, max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int, max_mcast_grp: c_int, max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int, max_ah: c_int, max_fmr: c_int, max_map_per_fmr: c_int,
        max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    prefix ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16,
        sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8,
    }
    whole ibv_async_event {
        element: *mut c_void, event_type: u32,
    }
    whole ibv_pd {
        context: *mut ibv_context, handle: u32,
    }
    whole ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32,
        lkey: u32, rkey: u32,
    }
    whole ibv_mw {
        context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32, handle: u32, type_: u32,
    }
    whole ibv_comp_channel {
        context: *mut ibv_context, fd: c_int, refcnt: c_int,
    }
    prefix ibv_cq {
        context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: *mut c_void,
        handle: u32, cqe: c_int,
    }
    prefix ibv_srq {
        context: *mut ibv_context, srq_context: *mut c_void, pd: *mut ibv_pd, handle: u32,
    }
    whole ibv_srq_attr {
        max_wr: u32, max_sge: u32, srq_limit: u32,
    }
    whole ibv_srq_init_attr {
        srq_context: *mut c_void, attr: ibv_srq_attr,
    }
    prefix ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, pd: *mut ibv_pd, send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq, srq: *mut ibv_srq, handle: u32, qp_num: u32, state: u32,
        qp_type: u32,
    }
    whole ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    whole ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    whole ibv_ece {
        vendor_id: u32, options: u32, comp_mask: u32,
    }
    whole ibv_global_route {
        dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    whole ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8,
    }
    whole ibv_ah {
        context: *mut ibv_context, pd: *mut ibv_pd, handle: u32,
    }
    whole ibv_sge {
        addr: u64, length: u32, lkey: u32,
    }
    whole ibv_recv_wr {
        wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int,
    }
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data as imm_data_invalidated_rkey_union: u32, wr: wr_t, qp_type: u32,
        bind_mw as bind_mw_tso_union: bind_mw_t,
    }
    whole rdma_t {
        remote_addr: u64, rkey: u32,
    }
    whole atomic_t {
        remote_addr: u64, compare_add: u64, swap: u64, rkey: u32,
    }
    whole ud_t {
        ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32,
    }
    whole bind_mw_t {
        mw: *mut ibv_mw, rkey: u32, bind_info: ibv_mw_bind_info,
    }
    whole ibv_mw_bind_info {
        mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32,
    }
    whole ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32,
        imm_data as imm_data_invalidated_rkey_union: u32, qp_num: u32, src_qp: u32, wc_flags: u32,
        pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct ibv_gid(pub [u8; 16]);

#[repr(C)]
#[derive(Clone, Copy)]
pub union param_t {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union wr_t {
    pub rdma: rdma_t,
    pub atomic: atomic_t,
    pub ud: ud_t,
}

/// Room for the whole of `ibv_port_attr`, which has grown with rdma-core's releases.
#[repr(C)]
#[derive(Default)]
pub struct PortAttributes {
    pub known: ibv_port_attr,
    rest: [u64; 16],
}

/// The provider's table of what C reaches through inline functions.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_context_ops {
    before_alloc_mw: [usize; 7],
    pub alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
    pub bind_mw: usize,
    pub dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
    before_poll_cq: usize,
    pub poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
    pub req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
    before_post_srq_recv: [usize; 7],
    pub post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
    before_post_send: [usize; 4],
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
    rest: [usize; 5],
}

type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

#[cfg(feature = "rdma-sys")]
const _: () = {
    same_layout!(whole ibv_gid);
    same_layout!(whole param_t);
    same_layout!(whole wr_t);
    same_layout!(whole ibv_context_ops);
    same_layout!(ibv_context_ops.alloc_mw);
    same_layout!(ibv_context_ops.dealloc_mw);
    same_layout!(ibv_context_ops.poll_cq);
    same_layout!(ibv_context_ops.req_notify_cq);
    same_layout!(ibv_context_ops.post_srq_recv);
    same_layout!(ibv_context_ops.post_send);
    same_layout!(ibv_context_ops.post_recv);
    assert!(size_of::<PortAttributes>() >= size_of::<rdma_sys::ibv_port_attr>());
};

/// A native InfiniBand address, in network byte order. rdma-sys does not have it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sockaddr_ib {
    pub sib_family: u16,
    pub sib_pkey: u16,
    pub sib_flowinfo: u32,
    pub sib_addr: ibv_gid,
    pub sib_sid: u64,
    pub sib_sid_mask: u64,
    pub sib_scope_id: u64,
}
