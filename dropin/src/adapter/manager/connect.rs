//! Connecting, accepting, rejecting and disconnecting.

use std::time::Duration;

use anyrdma_core::{Address, Ece, RejectReason};
use anyrdma_engine::provider::{Advertised, Handshake, LinkId, QueueRequest, ReadDepths};

use super::{Adapter, Step};
use crate::abi::*;
use crate::adapter::address::Way;
use crate::adapter::external;
use crate::failure::{Errno, Failure, Outcome, within};
use crate::neighbours;
use crate::table::Key;

/// The most retries that can be asked for. For messages that find no receive it means for ever.
const MOST_RETRIES: u8 = 7;

/// A connection's parameters.
#[derive(Clone)]
pub struct Offer {
    pub data: Vec<u8>,
    pub inbound_reads: u8,
    pub outbound_reads: u8,
    pub retries: u8,
    pub receive_retries: u8,
    pub has_shared_receives: bool,
    /// That of the queue pair, unless the id has one.
    pub number: u32,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            data: Vec::new(),
            inbound_reads: RDMA_MAX_DEPTH,
            outbound_reads: RDMA_MAX_DEPTH,
            retries: MOST_RETRIES,
            receive_retries: MOST_RETRIES,
            has_shared_receives: false,
            number: 0,
        }
    }
}

impl Offer {
    fn reads(&self) -> ReadDepths {
        ReadDepths {
            outbound: self.outbound_reads.into(),
            inbound: self.inbound_reads.into(),
        }
    }
}

impl Adapter {
    /// Checks an offer, whose depths are `most` where it leaves them open, and makes it the id's.
    fn settle(
        &mut self,
        key: Key<rdma_cm_id>,
        given: Option<Offer>,
        most: (u8, u8),
        room: usize,
    ) -> Outcome {
        let (pair, is_datagram) = (self.id_pair(key), self.manager.ids.get(key)?.is_datagram());
        require!(
            given.is_some() || pair.is_some() || is_datagram,
            "an id without a queue pair needs conn_param"
        );
        let mut offer = given.unwrap_or_default();
        within(
            "private_data_len",
            offer.data.len(),
            "the room for it",
            room,
        )?;
        let depths = [
            (
                &mut offer.outbound_reads,
                most.0,
                "initiator_depth",
                "max_qp_init_rd_atom",
                self.model.outbound_reads,
            ),
            (
                &mut offer.inbound_reads,
                most.1,
                "responder_resources",
                "max_qp_rd_atom",
                self.model.inbound_reads,
            ),
        ];
        for (depth, most, what, name, limit) in depths {
            if *depth == RDMA_MAX_DEPTH || is_datagram {
                *depth = most.min(limit);
            }
            within(what, *depth, name, limit)?;
        }
        offer.retries = offer.retries.min(MOST_RETRIES);
        offer.receive_retries = offer.receive_retries.min(MOST_RETRIES);
        if let Some(pair) = pair.and_then(|it| self.pairs.find(it)) {
            (offer.number, offer.has_shared_receives) = (pair.number(), pair.shared.is_some());
        }
        if self.model.is_iwarp() {
            self.offered_pair(offer.number)?;
        }
        let id = self.manager.ids.get(key)?;
        (id.reads, id.offer) = (offer.reads(), offer);
        Ok(())
    }

    /// On iWARP, the queue pair that a connection is to run.
    fn offered_pair(&mut self, number: u32) -> Outcome<Key<ibv_qp>> {
        let key = self.numbers.get(&number).copied();
        let key = key.filter(|&key| {
            self.pairs
                .find(key)
                .is_some_and(|it| it.link.is_none() && it.state() == IBV_QPS_INIT)
        });
        key.ok_or_else(|| {
            Failure::new(
                Errno::INVAL,
                format!("{number:#x} is no queue pair that is ready to be connected"),
            )
        })
    }

    pub fn connect(&mut self, key: Key<rdma_cm_id>, offer: Option<Offer>) -> Outcome {
        let id = self
            .manager
            .ids
            .get(key)?
            .expect(&[Step::RouteResolved], "after rdma_resolve_route")?;
        let limits = &self.device.plain_capabilities.limits;
        let room = if id.is_datagram() {
            limits.lookup_data
        } else {
            limits.connect_data
        };
        self.settle(key, offer, (u8::MAX, u8::MAX), room)?;
        self.dial(key)
    }

    pub(super) fn dial(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let (space, id) = (self.port_space(key)?, self.manager.ids.get(key)?);
        let (mut source, mut destination) = id.source.zip(id.destination).ok_or(Errno::INVAL)?;
        let timeout = id
            .ack_timeout
            .filter(|&code| code > 0)
            .map(|code| Duration::from_nanos(4096 << code));
        let options = id
            .options()
            .retry_count(id.offer.retries)
            .ack_timeout(timeout);
        if !self.model.is_iwarp() {
            let (way, mut number, port) = (
                Way::new(source, destination),
                id.offer.number,
                source.port(),
            );
            if !self.numbers.contains_key(&number) {
                number = self.free_number()?;
            }
            let neighbour = way.is_local.then(|| space.find(destination)).flatten();
            self.manager.ids.get(key)?.named_ends = neighbour.map(|_| (source, destination.ip()));
            (source, destination) = match neighbours::home(number).zip(neighbour) {
                Some(ends) => ends,
                None => (self.source_toward(number, way), destination),
            };
            source.set_port(port);
        }
        let (options, now) = (
            options.source(Address::from(source)),
            anyrdma_runtime::now(),
        );
        let link = self
            .provider
            .resolve(&destination.into(), &options, now, &mut self.notices)?;
        self.owner(link).id = Some(key);
        let id = self.manager.ids.get(key)?;
        (id.link, id.step) = (Some(link), Step::Connecting);
        Ok(())
    }

    /// Sends an id's request or reply, which on iWARP gives its queue pair the link.
    pub(super) fn send_offer(&mut self, key: Key<rdma_cm_id>, link: LinkId) -> Outcome {
        let own = self
            .id_pair(key)
            .and_then(|pair| self.pair_ece(pair.pointer(), None).ok());
        let id = self.manager.ids.get(key)?;
        let ece = own
            .and_then(|it| Ece::new(it.vendor_id, it.options).ok())
            .or(id.local_ece);
        let (offer, options, is_active) =
            (id.offer.clone(), id.options(), id.step == Step::Connecting);
        if let Some(external) = self.provider.external() {
            let Offer {
                number,
                receive_retries,
                has_shared_receives,
                ..
            } = offer;
            external.advertise(
                link,
                &Advertised {
                    number,
                    receive_retries,
                    has_shared_receives,
                    ends: id.named_ends,
                },
            )?;
        } else {
            let pair_key = self.offered_pair(offer.number)?;
            let pair = self.pairs.get(pair_key)?;
            let sizes = pair.attributes.cap;
            let request = QueueRequest {
                domain: &self.domains.get(pair.shown.qp.pd)?.domain,
                send_depth: sizes.max_send_wr as usize,
                receive_depth: sizes.max_recv_wr as usize,
                segments: self.model.segments as usize,
                inline_data: None,
                shared: pair.shared,
                raw: false,
                options: &options,
            };
            self.provider.create_queues(link, &request)?;
            self.attach(pair_key, link)?;
        }
        let handshake = Handshake {
            data: &offer.data,
            ece,
            reads: offer.reads(),
            endpoint: None,
        };
        Ok(match is_active {
            true => self.provider.connect(link, &handshake, &mut self.notices),
            false => self.provider.accept(link, &handshake, &mut self.notices),
        }?)
    }

    /// The link of an id that is at one of `steps`, unless the peer has given up meanwhile.
    fn link_at(&mut self, key: Key<rdma_cm_id>, steps: &[Step], calls: &str) -> Outcome<LinkId> {
        let id = self.manager.ids.get(key)?;
        if id.step == Step::Over {
            return Err(Errno::CONNRESET.into());
        }
        Ok(id.expect(steps, calls)?.link.ok_or(Errno::CONNRESET)?)
    }

    pub fn accept(&mut self, key: Key<rdma_cm_id>, offer: Option<Offer>) -> Outcome {
        let link = self.link_at(key, &[Step::Requested], "after a request")?;
        let (id, limits) = (
            self.manager.ids.get(key)?,
            &self.device.plain_capabilities.limits,
        );
        let (is_datagram, asked) = (id.is_datagram(), id.reads.as_bytes());
        let room = if is_datagram {
            limits.lookup_reply_data
        } else {
            limits.accept_data
        };
        self.settle(key, offer, asked, room)?;
        if !is_datagram {
            self.move_id_pair(key, IBV_QPS_RTS)?;
        }
        self.send_offer(key, link)?;
        self.manager.ids.get(key)?.step = Step::Accepted;
        if is_datagram {
            self.close_id(key);
        }
        Ok(())
    }

    pub fn establish(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let link = self.link_at(
            key,
            &[Step::Replied],
            "after RDMA_CM_EVENT_CONNECT_RESPONSE",
        )?;
        self.provider.confirm(link, &mut self.notices)?;
        self.manager.ids.get(key)?.step = Step::Established;
        Ok(())
    }

    pub fn reject(&mut self, key: Key<rdma_cm_id>, reason: RejectReason, data: &[u8]) -> Outcome {
        let link = self.link_at(
            key,
            &[Step::Requested, Step::Replied],
            "after a request or a reply",
        )?;
        let limits = &self.device.plain_capabilities.limits;
        let room = if self.manager.ids.get(key)?.is_datagram() {
            limits.lookup_reply_data
        } else {
            limits.reject_data
        };
        within("private_data_len", data.len(), "the room for it", room)?;
        self.provider.reject(link, reason, data)?;
        self.close_id(key);
        Ok(())
    }

    pub fn disconnect(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let id = self.manager.ids.get(key)?;
        let (step, link) = (id.step, id.link);
        if let Some(pair) = self
            .id_pair(key)
            .filter(|_| !self.model.is_iwarp() || link.is_none())
        {
            self.fail_pair(pair);
            // What it has received is acknowledged first.
            self.digest();
        }
        match (step, link) {
            (Step::Accepted | Step::Established, Some(link)) => {
                self.manager.ids.get(key)?.step = Step::Disconnecting;
                if let Some(pair) = self.owner(link).pair.and_then(|it| self.pairs.find(it)) {
                    pair.attributes.qp_state = IBV_QPS_SQD;
                }
                Ok(self.provider.disconnect(link, &[], &mut self.notices)?)
            }
            (Step::Disconnecting | Step::Over, _) => Ok(()),
            // Programs try this in any state as they clean up.
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// Gives up an id's link, with no event.
    pub(super) fn close_id(&mut self, key: Key<rdma_cm_id>) {
        if let Some(id) = self.manager.ids.find(key) {
            id.step = Step::Over;
            let link = id.link.take();
            self.abandon(link);
        }
    }

    pub(super) fn settled(&mut self, link: LinkId) -> anyrdma_engine::provider::Settled {
        let settled = external(&mut self.provider).and_then(|it| Ok(it.settled(link)?));
        settled.unwrap_or_default()
    }
}
