//! The device, its port, and its openings with their asynchronous events.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use anyrdma_profiles::Protocol;
use anyrdma_userspace::launch::DEVICE;
use rustix::net::netdevice;

use super::Adapter;
use super::model::c_text;
use crate::abi::*;
use crate::c::tables;
use crate::channel::{Channel, Next};
use crate::failure::{Errno, Outcome};
use crate::settings::Settings;
use crate::table::{Key, Shown};

/// The least size of the GID table, which leaves room for addresses that come later.
const GIDS: usize = 32;

pub struct Context {
    _shown: Shown<verbs_context>,
    /// The address of each event's object, and its type.
    events: Channel<(usize, u32)>,
}

impl Adapter {
    /// It is never freed, so that a forked child can open what its parent listed. Listing it opens no
    /// descriptor, which a program might close as it becomes a daemon.
    pub fn device() -> Outcome<Key<ibv_device>> {
        static THE_DEVICE: OnceLock<Key<ibv_device>> = OnceLock::new();
        let settings = Settings::get()?;
        let class = settings.sysfs.join("class");
        let path = |path: &Path| c_text(path.as_os_str().as_bytes());
        let (node_type, transport_type) = match settings.protocol == Protocol::Iwarp {
            true => (IBV_NODE_RNIC as _, IBV_TRANSPORT_IWARP as _),
            false => (IBV_NODE_CA as _, IBV_TRANSPORT_IB as _),
        };
        let device = ibv_device {
            node_type,
            transport_type,
            name: c_text(DEVICE.as_bytes()),
            dev_name: c_text(b"uverbs0"),
            dev_path: path(&class.join("infiniband_verbs/uverbs0")),
            ibdev_path: path(&class.join("infiniband").join(DEVICE)),
            ..Default::default()
        };
        Ok(*THE_DEVICE.get_or_init(|| {
            let private = Default::default();
            (&raw mut Box::leak(Box::new(verbs_device { device, private })).device).into()
        }))
    }

    pub fn check_device(device: *mut ibv_device) -> Outcome {
        let is_ours = Self::device()? == device.into();
        require!(is_ours, "the device is not from ibv_get_device_list");
        Ok(())
    }

    pub fn open_context(&mut self) -> Outcome<Key<ibv_context>> {
        let events = Channel::new()?;
        let mut shown = Shown::new(tables::context());
        shown.context.device = Self::device()?.pointer();
        shown.context.async_fd = events.descriptor();
        // No command goes through it, but programs duplicate it.
        shown.context.cmd_fd = events.descriptor();
        let start = std::mem::offset_of!(verbs_context, context);
        let key = shown
            .pointer()
            .wrapping_byte_add(start)
            .cast::<ibv_context>()
            .into();
        Ok(self.contexts.add(
            key,
            Context {
                _shown: shown,
                events,
            },
        ))
    }

    /// As the kernel does, this destroys whatever the program has left in it.
    pub fn close_context(&mut self, context: *mut ibv_context) -> Outcome {
        self.contexts.get(context)?;
        self.manager.forget_context(context.into());
        for key in self.pairs.keys_where(|it| it.shown.qp.context == context) {
            self.destroy_pair(key)?;
        }
        for key in self
            .shared_queues
            .keys_where(|it| it.shown.srq.context == context)
        {
            self.destroy_shared(key)?;
        }
        for key in self.queues.keys_where(|it| it.shown.cq.context == context) {
            self.destroy_queue(key)?;
        }
        for key in self
            .address_handles
            .keys_where(|it| it.shown.context == context)
        {
            self.destroy_address_handle(key)?;
        }
        self.close_memory(context)?;
        self.contexts.remove(context).map(drop)
    }

    pub fn check_context(&mut self, context: *mut ibv_context) -> Outcome {
        self.contexts.get(context).map(drop)
    }

    pub fn check_port(&mut self, context: *mut ibv_context, port: u32) -> Outcome {
        require!(port == 1, "there is no port {port}: the device has port 1");
        self.check_context(context)
    }

    pub fn port_attributes(&self) -> ibv_port_attr {
        const WIDTH_4X: u8 = 2;
        const SPEED_2_5_GBPS: u8 = 1;
        const LINK_UP: u8 = 5;
        let (link_layer, capabilities, flags) = match self.model.protocol {
            Protocol::Infiniband => (IBV_LINK_LAYER_INFINIBAND, 0, 0),
            Protocol::Roce => (
                IBV_LINK_LAYER_ETHERNET,
                IBV_PORT_IP_BASED_GIDS,
                IBV_QPF_GRH_REQUIRED,
            ),
            Protocol::Iwarp => (IBV_LINK_LAYER_ETHERNET, 0, 0),
        };
        ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: self.gid_count() as i32,
            port_cap_flags: IBV_PORT_CM_SUP | capabilities,
            max_msg_sz: self.model.message_size,
            pkey_tbl_len: 1,
            lid: self.model.lid(),
            sm_lid: self.model.lid(),
            max_vl_num: 1,
            active_width: WIDTH_4X,
            active_speed: SPEED_2_5_GBPS,
            phys_state: LINK_UP,
            link_layer: link_layer as u8,
            flags,
            ..Default::default()
        }
    }

    pub fn gid_count(&self) -> u32 {
        self.gids.len().max(GIDS) as u32
    }

    /// `None` for an entry that is free.
    pub fn gid_entry(&self, index: u32) -> Outcome<Option<ibv_gid_entry>> {
        if index >= self.gid_count() {
            return Err(Errno::INVAL.into());
        }
        let is_roce = self.model.protocol == Protocol::Roce;
        let index_of = |name| {
            netdevice::name_to_index(std::os::unix::net::UnixDatagram::unbound().ok()?, name).ok()
        };
        Ok(self.gids.get(index as usize).map(|entry| ibv_gid_entry {
            gid: super::address::gid(entry.address.ip()),
            gid_index: index,
            port_num: 1,
            gid_type: if is_roce {
                IBV_GID_TYPE_ROCE_V2
            } else {
                IBV_GID_TYPE_IB
            },
            ndev_ifindex: index_of(&entry.interface).unwrap_or(0),
        }))
    }

    pub(super) fn raise(&mut self, context: *mut ibv_context, object: usize, event: u32) {
        if let Some(context) = self.contexts.find(context) {
            context.events.push((object, event));
        }
    }

    /// Drops the events of an object that is being destroyed.
    pub(super) fn retract(&mut self, context: *mut ibv_context, object: usize) {
        self.unacknowledged.remove(&object);
        if let Some(context) = self.contexts.find(context) {
            context.events.withdraw(|&(of, _)| of == object);
        }
    }

    pub fn next_async_event(
        &mut self,
        context: *mut ibv_context,
    ) -> Outcome<Next<ibv_async_event>> {
        let next = self.contexts.get(context)?.events.pop();
        Ok(next.map(|(object, event_type)| {
            self.expect_acknowledgement(object);
            let element = std::ptr::with_exposed_provenance_mut(object);
            ibv_async_event {
                element,
                event_type,
            }
        }))
    }
}
