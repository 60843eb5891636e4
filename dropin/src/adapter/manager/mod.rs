//! The connection manager: ids, and the steps that they take.

mod addresses;
mod connect;
mod events;
mod listen;
mod news;
mod queues;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyrdma_core::Ece;
use anyrdma_engine::provider::{LinkId, ListenerKey, ReadDepths};
use slab::Slab;

pub use self::connect::Offer;
use self::events::{Event, EventChannel};
use super::Adapter;
use crate::abi::*;
use crate::failure::{Errno, Failure, Outcome};
use crate::neighbours::Claim;
use crate::table::{Key, Shown, Table};

#[derive(Default)]
pub struct Manager {
    /// The context that all ids share, with its default domain.
    context: Option<(Key<ibv_context>, Key<ibv_pd>)>,
    channels: Table<rdma_event_channel, EventChannel>,
    /// The last that was destroyed, and when.
    closed_channel: Option<(Key<rdma_event_channel>, Instant)>,
    ids: Table<rdma_cm_id, Id>,
    /// The events that the program has taken and not acknowledged.
    taken: Table<rdma_cm_event, Event>,
    /// By the provider's keys, with the address of each.
    listeners: Slab<(Key<rdma_cm_id>, IpAddr)>,
    /// When an id with this serial number is to connect again, or leaves its time-wait.
    timers: BTreeMap<(Instant, u64), Key<rdma_cm_id>>,
    is_used: bool,
}

struct Id {
    shown: Shown<rdma_cm_id>,
    serial: u64,
    step: Step,
    /// Its channel is its own, and its calls wait for their events.
    is_synchronous: bool,
    /// How many events in its channel count as its.
    queued: usize,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    claim: Option<Claim>,
    path: Option<Shown<ibv_sa_path_rec>>,
    listeners: Vec<ListenerKey>,
    /// Where it takes its neighbours' requests.
    rendezvous: Option<SocketAddr>,
    /// The queue pair that each request to a synchronous listener gets.
    template: Option<Shown<ibv_qp_init_attr>>,
    link: Option<LinkId>,
    class: Option<u8>,
    ack_timeout: Option<u8>,
    is_ipv6_only: bool,
    backlog: usize,
    /// Tells neighbours of a rendezvous that is not its first choice.
    signpost: Option<Claim>,
    /// What this end has asked for or granted.
    offer: Offer,
    /// How long it waits before it asks again, if nobody listens.
    pause: Duration,
    /// What the peer has, and then what is agreed.
    reads: ReadDepths,
    local_ece: Option<Ece>,
    remote_ece: Option<Ece>,
    /// The source and destination that a request to a neighbour names.
    named_ends: Option<(SocketAddr, IpAddr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting,
    /// The reply has come, and waits for `rdma_establish`.
    Replied,
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Over,
}

pub enum IdOption {
    TypeOfService(u8),
    AckTimeout(u8),
    Ipv6Only(bool),
}

impl Id {
    fn is_datagram(&self) -> bool {
        self.shown.qp_type == IBV_QPT_UD
    }

    /// Fails unless it is at one of `steps`, which the program reaches by `calls`.
    fn expect(&mut self, steps: &[Step], calls: &str) -> Outcome<&mut Self> {
        require!(
            steps.contains(&self.step),
            "this comes {calls}, and the id's state is {:?}",
            self.step
        );
        Ok(self)
    }
}

impl Manager {
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    pub fn listens_at(&self, address: IpAddr) -> bool {
        self.listeners
            .iter()
            .any(|(_, &(_, own))| own == address || own.is_unspecified())
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.keys().next().map(|&(due, _)| due)
    }

    pub fn forget_context(&mut self, context: Key<ibv_context>) {
        self.context.take_if(|(own, _)| *own == context);
    }

    pub fn take_links(&mut self) -> Vec<Option<LinkId>> {
        self.ids.values().map(|id| id.link.take()).collect()
    }
}

impl Adapter {
    pub fn manager_context(&mut self) -> Outcome<(Key<ibv_context>, Key<ibv_pd>)> {
        if let Some(opened) = self.manager.context {
            return Ok(opened);
        }
        let context = self.open_context()?;
        let domain = self.create_domain(context.pointer())?;
        Ok(*self.manager.context.insert((context, domain)))
    }

    /// Without a channel it is synchronous.
    pub fn create_id(
        &mut self,
        channel: Option<Key<rdma_event_channel>>,
        context: *mut c_void,
        ps: u32,
    ) -> Outcome<Key<rdma_cm_id>> {
        let qp_type = match ps {
            RDMA_PS_TCP => IBV_QPT_RC,
            RDMA_PS_UDP => IBV_QPT_UD,
            RDMA_PS_IPOIB | RDMA_PS_IB => {
                return Err(Failure::new(
                    Errno::OPNOTSUPP,
                    "the port spaces are RDMA_PS_TCP and RDMA_PS_UDP",
                ));
            }
            _ => {
                return Err(Failure::new(
                    Errno::INVAL,
                    format!("there is no port space {ps:#x}"),
                ));
            }
        };
        let (is_synchronous, channel) =
            (channel.is_none(), self.channel_or_own(channel)?.pointer());
        let id = Id {
            shown: Shown::new(rdma_cm_id {
                channel,
                context,
                ps,
                qp_type,
                ..Default::default()
            }),
            serial: self.next_serial(),
            step: Step::Idle,
            is_synchronous,
            queued: 0,
            source: None,
            destination: None,
            claim: None,
            path: None,
            listeners: Vec::new(),
            rendezvous: None,
            template: None,
            link: None,
            class: None,
            ack_timeout: None,
            is_ipv6_only: false,
            backlog: 0,
            signpost: None,
            offer: Offer::default(),
            pause: news::PAUSES.0,
            reads: ReadDepths::default(),
            local_ece: None,
            remote_ece: None,
            named_ends: None,
        };
        self.manager.is_used = true;
        Ok(self.manager.ids.add(id.shown.key(), id))
    }

    pub fn destroy_id(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        self.stop_listening(key)?;
        // The requests that the program has not seen go with their listener.
        for request in self.withdraw_events(key)?.iter().filter_map(Event::request) {
            self.destroy_id(request)?;
        }
        let id = self.manager.ids.remove(key)?;
        if let Some(link) = id.link {
            self.owner(link).id = None;
            self.abandon(Some(link));
        }
        if id.is_synchronous {
            self.destroy_event_channel(id.shown.channel.into())?;
        }
        Ok(())
    }

    pub fn id_fields(&mut self, key: Key<rdma_cm_id>) -> Outcome<rdma_cm_id> {
        Ok(*self.manager.ids.get(key)?.shown)
    }

    pub fn set_id_option(&mut self, key: Key<rdma_cm_id>, option: IdOption) -> Outcome {
        let id = self.manager.ids.get(key)?;
        match option {
            IdOption::TypeOfService(class) => id.class = Some(class),
            IdOption::AckTimeout(code) => {
                require!(
                    code < 32 && !id.is_datagram(),
                    "the timeout is a connection's, and at most 31"
                );
                id.ack_timeout = Some(code);
            }
            IdOption::Ipv6Only(is_set) => id.is_ipv6_only = is_set,
        }
        Ok(())
    }

    pub fn set_local_ece(&mut self, key: Key<rdma_cm_id>, ece: ibv_ece) -> Outcome {
        let id = self.manager.ids.get(key)?;
        require!(
            id.shown.qp.is_null(),
            "an id that has a queue pair takes the options from that"
        );
        require!(ece.comp_mask == 0, "comp_mask is not 0");
        id.local_ece = Some(Ece::new(ece.vendor_id, ece.options)?);
        Ok(())
    }

    pub fn remote_ece(&mut self, key: Key<rdma_cm_id>) -> Outcome<ibv_ece> {
        let id = self.manager.ids.get(key)?;
        require!(
            id.shown.qp.is_null(),
            "an id that has a queue pair gives the options to that"
        );
        let (vendor_id, options) = id
            .remote_ece
            .map_or((0, 0), |it| (it.vendor(), it.options()));
        Ok(ibv_ece {
            vendor_id,
            options,
            comp_mask: 0,
        })
    }
}
