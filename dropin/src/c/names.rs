//! The names of values, and the conversions of rates. Programs print the names, and scripts look for them.

use std::ffi::{CStr, c_char, c_int};

use super::boundary::*;
use crate::failure::Outcome;
use crate::table::Key;

/// By `enum ibv_rate`, from 2: megabits a second, and the multiple of 2.5 Gb/s where there is one.
const RATES: [(c_int, c_int); 23] = [
    (2500, 1),
    (10_000, 4),
    (30_000, 12),
    (5000, 2),
    (20_000, 8),
    (40_000, 16),
    (60_000, 24),
    (80_000, 32),
    (120_000, 48),
    (14_062, -1),
    (56_250, -1),
    (112_500, -1),
    (168_750, -1),
    (25_781, -1),
    (103_125, -1),
    (206_250, -1),
    (309_375, -1),
    (28_125, 11),
    (53_125, 20),
    (425_000, 160),
    (637_500, 240),
    (850_000, 320),
    (1_275_000, 480),
];

fn rate(code: c_int) -> (c_int, c_int) {
    (2..)
        .zip(RATES)
        .find(|&(own, _)| own == code)
        .map_or((-1, -1), |(_, rate)| rate)
}

fn rate_code(is_it: impl Fn((c_int, c_int)) -> bool) -> Outcome<c_int> {
    Ok((2..)
        .zip(RATES)
        .find(|&(_, rate)| is_it(rate))
        .map_or(0, |(code, _)| code))
}

fn name(names: &[&'static CStr], value: u32) -> Outcome<Key<c_char>> {
    Ok(names
        .get(value as usize)
        .unwrap_or(&c"unknown")
        .as_ptr()
        .cast_mut()
        .into())
}

exports! {
    fn ibv_rate_to_mbps(code: c_int) -> c_int { Ok(rate(code).0) }
    fn ibv_rate_to_mult(code: c_int) -> c_int { Ok(rate(code).1) }
    fn mbps_to_ibv_rate(megabits: c_int) -> c_int { rate_code(|rate| rate.0 == megabits) }
    fn mult_to_ibv_rate(multiple: c_int) -> c_int { rate_code(|rate| multiple > 0 && rate.1 == multiple) }

    fn ibv_node_type_str(kind: u32) -> *mut c_char {
        name(&[
            c"unknown", c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router",
            c"iWARP NIC", c"usNIC", c"usNIC UDP", c"unspecified",
        ], kind)
    }

    fn ibv_port_state_str(state: u32) -> *mut c_char {
        name(&[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"], state)
    }

    fn ibv_event_type_str(kind: u32) -> *mut c_char {
        name(&[
            c"CQ error", c"local work queue catastrophic error", c"invalid request local work queue error",
            c"local access violation work queue error", c"communication established",
            c"send queue drained", c"path migrated", c"path migration request error",
            c"local catastrophic error", c"port active", c"port error", c"LID change", c"P_Key change",
            c"SM change", c"SRQ catastrophic error", c"SRQ limit reached", c"last WQE reached",
            c"client reregistration", c"GID table change", c"WQ fatal",
        ], kind)
    }

    fn ibv_wc_status_str(status: u32) -> *mut c_char {
        name(&[
            c"success", c"local length error", c"local QP operation error",
            c"local EE context operation error", c"local protection error", c"Work Request Flushed Error",
            c"memory management operation error", c"bad response error", c"local access error",
            c"remote invalid request error", c"remote access error", c"remote operation error",
            c"transport retry counter exceeded", c"RNR retry counter exceeded",
            c"local RDD violation error", c"remote invalid RD request", c"aborted error",
            c"invalid EE context number", c"invalid EE context state", c"fatal error",
            c"response timeout error", c"general error", c"TM error", c"TM software rendezvous",
        ], status)
    }

    fn rdma_event_str(kind: u32) -> *mut c_char {
        name(&[
            c"RDMA_CM_EVENT_ADDR_RESOLVED", c"RDMA_CM_EVENT_ADDR_ERROR", c"RDMA_CM_EVENT_ROUTE_RESOLVED",
            c"RDMA_CM_EVENT_ROUTE_ERROR", c"RDMA_CM_EVENT_CONNECT_REQUEST",
            c"RDMA_CM_EVENT_CONNECT_RESPONSE", c"RDMA_CM_EVENT_CONNECT_ERROR", c"RDMA_CM_EVENT_UNREACHABLE",
            c"RDMA_CM_EVENT_REJECTED", c"RDMA_CM_EVENT_ESTABLISHED", c"RDMA_CM_EVENT_DISCONNECTED",
            c"RDMA_CM_EVENT_DEVICE_REMOVAL", c"RDMA_CM_EVENT_MULTICAST_JOIN",
            c"RDMA_CM_EVENT_MULTICAST_ERROR", c"RDMA_CM_EVENT_ADDR_CHANGE", c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        ], kind)
    }
}
