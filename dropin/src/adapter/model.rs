//! What the device says of itself and holds programs to: the transport's limits, cut to a NIC's under `--as`.

use std::ffi::c_char;

use anyrdma_core::{Capabilities, Feature};
use anyrdma_profiles::{Profile, Protocol, Quirk, Verb};

use crate::abi::*;
use crate::failure::{Errno, Outcome};
use crate::settings::Settings;

/// The count given for objects that only memory limits.
const PLENTY: i32 = 1 << 20;
const MOST_INLINE: u32 = 1024;
const MOST_COMPLETIONS: u32 = (1 << 22) - 1;
/// A queue pair's attributes have a byte for it, and 255 means "any" to the connection manager.
const MOST_READS: usize = 128;

#[derive(Clone, Copy)]
pub struct Model {
    pub protocol: Protocol,
    pub profile: Option<&'static Profile>,
    pub queue_depth: u32,
    pub segments: u32,
    pub read_segments: u32,
    pub inline_data: u32,
    pub completions: u32,
    pub inbound_reads: u8,
    pub outbound_reads: u8,
    pub shared_depth: u32,
    pub shared_segments: u32,
    pub region_size: u64,
    pub message_size: u32,
    has_immediate: bool,
    has_atomics: bool,
}

impl Model {
    /// Locally administered, and "anyrdma" in ASCII.
    pub const GUID: u64 = 0x0261_6e79_7264_6d61;
    /// Of the one port, under an InfiniBand profile.
    pub const LID: u16 = 1;

    pub(super) fn new(settings: &Settings, transport: &Capabilities) -> Self {
        let (own, nic) = (&transport.limits, settings.profile.map(|it| it.limits));
        macro_rules! cut {
            ($own:expr, $field:ident) => {
                nic.map_or($own, |nic| nic.$field.value.min($own))
            };
        }
        let (depth, segments) = (own.send_depth as u32, own.segments as u32);
        let reads = own.inbound_reads.min(MOST_READS) as u32;
        let largest = own.message_size as u32;
        Self {
            protocol: settings.protocol,
            profile: settings.profile,
            queue_depth: cut!(depth, queue_depth),
            segments: cut!(segments, segments),
            read_segments: cut!(own.read_segments as u32, read_segments),
            inline_data: cut!(MOST_INLINE, inline_data),
            completions: cut!(MOST_COMPLETIONS, completions),
            inbound_reads: cut!(reads, inbound_reads) as u8,
            outbound_reads: cut!(reads, outbound_reads) as u8,
            shared_depth: cut!(depth, shared_depth),
            shared_segments: cut!(segments, shared_segments),
            region_size: cut!(u64::MAX, region_size),
            message_size: Some(cut!(largest, message_size))
                .filter(|&it| it > 0)
                .unwrap_or(largest),
            has_immediate: transport.supports(Feature::Immediate),
            has_atomics: transport.supports(Feature::Atomics),
        }
    }

    pub fn is_iwarp(&self) -> bool {
        self.protocol == Protocol::Iwarp
    }

    pub fn lid(&self) -> u16 {
        if self.protocol == Protocol::Infiniband {
            Self::LID
        } else {
            0
        }
    }

    pub fn has(&self, verb: Verb) -> bool {
        let is_carried = match verb {
            Verb::SendWithImmediate | Verb::WriteWithImmediate => self.has_immediate,
            Verb::Atomics => self.has_atomics,
            Verb::Datagrams => !self.is_iwarp(),
            Verb::Ece => self.profile.is_some(),
            _ => true,
        };
        is_carried && !self.profile.is_some_and(|profile| profile.lacks(verb))
    }

    /// Fails with `EOPNOTSUPP` unless it has `verb`, which is called `what`.
    pub fn offer(&self, verb: Verb, what: &str) -> Outcome {
        require!(OPNOTSUPP unless self.has(verb), "{} has no {what}", self.name());
        Ok(())
    }

    pub fn name(&self) -> &'static str {
        let transport = if self.is_iwarp() {
            "user-iwarp"
        } else {
            "user-roce"
        };
        self.profile.map_or(transport, |profile| profile.name)
    }

    pub fn quirks(&self) -> impl Iterator<Item = Quirk> + use<> {
        self.profile.into_iter().flat_map(Profile::quirks)
    }

    pub fn has_quirk(&self, quirk: Quirk) -> bool {
        self.profile.is_some_and(|profile| profile.has(quirk))
    }

    pub fn attributes(&self) -> ibv_device_attr {
        let shows = |verb| {
            self.has_quirk(Quirk::Claims(verb))
                || self.has(verb) && !self.has_quirk(Quirk::Hides(verb))
        };
        let flags = [
            (
                true,
                IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID,
            ),
            (!self.is_iwarp(), IBV_DEVICE_RC_RNR_NAK_GEN),
            (self.has(Verb::SharedReceives), IBV_DEVICE_SRQ_RESIZE),
            (
                shows(Verb::Windows),
                IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
            ),
            (
                shows(Verb::SendWithInvalidate),
                IBV_DEVICE_MEM_MGT_EXTENSIONS,
            ),
        ];
        let plenty_if = |is_had| if is_had { PLENTY } else { 0 };
        ibv_device_attr {
            fw_ver: c_text(env!("CARGO_PKG_VERSION").as_bytes()),
            node_guid: Self::GUID.to_be(),
            sys_image_guid: Self::GUID.to_be(),
            max_mr_size: self.region_size,
            page_size_cap: !0xfff,
            vendor_id: self
                .profile
                .map_or((Self::GUID >> 40) as u32, |it| it.vendor.value),
            vendor_part_id: (self.profile.and_then(|it| it.part)).map_or(0, |it| it.value),
            max_qp: PLENTY,
            max_qp_wr: self.queue_depth as i32,
            device_cap_flags: flags.iter().filter(|it| it.0).map(|it| it.1).sum(),
            max_sge: self.segments as i32,
            max_sge_rd: self.read_segments as i32,
            max_cq: PLENTY,
            max_cqe: self.completions as i32,
            max_mr: PLENTY,
            max_pd: PLENTY,
            max_qp_rd_atom: self.inbound_reads.into(),
            max_res_rd_atom: PLENTY,
            max_qp_init_rd_atom: self.outbound_reads.into(),
            atomic_cap: if self.has(Verb::Atomics) {
                IBV_ATOMIC_HCA
            } else {
                IBV_ATOMIC_NONE
            },
            max_mw: plenty_if(shows(Verb::Windows) && !self.has_quirk(Quirk::WindowCountIsZero)),
            max_ah: plenty_if(self.has(Verb::Datagrams)),
            max_srq: plenty_if(self.has(Verb::SharedReceives)),
            max_srq_wr: self.shared_depth as i32,
            max_srq_sge: self.shared_segments as i32,
            max_pkeys: 1,
            local_ca_ack_delay: 15,
            phys_port_cnt: 1,
            ..Default::default()
        }
    }
}

/// With its terminator, and cut if it is too long.
pub fn c_text<const N: usize>(text: &[u8]) -> [c_char; N] {
    std::array::from_fn(|index| {
        text.get(index)
            .filter(|_| index + 1 < N)
            .map_or(0, |&it| it as _)
    })
}

pub fn errno(errno: anyrdma_profiles::Errno) -> Errno {
    match errno {
        anyrdma_profiles::Errno::Io => Errno::IO,
        anyrdma_profiles::Errno::Refused => Errno::CONNREFUSED,
        anyrdma_profiles::Errno::Reset => Errno::CONNRESET,
        _ => Errno::INVAL,
    }
}
