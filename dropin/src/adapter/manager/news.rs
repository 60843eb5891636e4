//! The events that the provider's news of links comes to.

use std::time::{Duration, Instant};

use anyrdma_core::{Error, ErrorKind, RawStatus, RejectReason, Side};
use anyrdma_engine::provider::{Ends, LinkId, ListenerKey, Notice, PeerHandshake};
use anyrdma_profiles::{Quirk, ReportedDepths};

use super::addresses::canonical;
use super::events::Event;
use super::{Adapter, Id, Step};
use crate::abi::*;
use crate::adapter::model;
use crate::failure::{Errno, Failure, Outcome, errno_of, report};
use crate::table::Key;

const TIME_WAIT: Duration = Duration::from_secs(1);
/// The first and the last wait before a request that found nobody is sent again. Programs such as perftest
/// and qperf count on a device being slower to connect than their server is to listen.
pub const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(128));
/// InfiniBand's reason for rejecting a request, and its status for a lookup, when nobody listens.
const UNKNOWN_SERVICE: (i32, i32) = (8, 1);

fn status(errno: Errno) -> i32 {
    -errno.raw_os_error()
}

impl Adapter {
    fn id_on(&mut self, link: LinkId) -> Option<Key<rdma_cm_id>> {
        let key = self.owner(link).id?;
        (self.manager.ids.find(key)?.link == Some(link)).then_some(key)
    }

    pub(in crate::adapter) fn take_manager_notice(&mut self, notice: Notice) {
        let (link, taken) = match notice {
            Notice::Request(link, listener, request) => {
                if self
                    .take_request(link, listener, &request.0, &request.1)
                    .is_err()
                {
                    self.abandon(Some(link));
                }
                return;
            }
            Notice::Resolved(link, _) => {
                (link, self.id_on(link).map(|key| self.send_offer(key, link)))
            }
            Notice::Reply(link, reply) => (
                link,
                self.id_on(link)
                    .map(|key| self.take_reply(key, link, &reply)),
            ),
            Notice::Established(link, reply) => (
                link,
                self.id_on(link)
                    .map(|key| self.take_establishment(key, link, reply.as_deref())),
            ),
            _ => return,
        };
        if let (Some(Err(failure)), Some(key)) = (taken, self.id_on(link)) {
            self.give_up(key, failure);
        }
    }

    fn give_up(&mut self, key: Key<rdma_cm_id>, failure: Failure) {
        failure
            .rule
            .iter()
            .for_each(|rule| report("RDMA_CM_EVENT_CONNECT_ERROR", rule));
        self.close_id(key);
        self.announce(Event::new(
            key,
            RDMA_CM_EVENT_CONNECT_ERROR,
            status(failure.errno),
            &[],
        ));
    }

    fn take_request(
        &mut self,
        link: LinkId,
        listener: Option<ListenerKey>,
        ends: &Ends,
        request: &PeerHandshake,
    ) -> Outcome {
        let through = listener.and_then(|it| self.manager.listeners.get(it.0 as usize));
        let mut through = through.ok_or(Errno::INVAL)?.0;
        let (local, peer) = ends
            .local
            .as_ip()
            .zip(ends.peer.as_ip())
            .ok_or(Errno::INVAL)?;
        let listener = self.manager.ids.get(through)?;
        if listener.is_ipv6_only
            && canonical(local).is_ipv4()
            && listener.source.is_some_and(|it| it.is_ipv6())
        {
            through = self.other_family(through).ok_or(Errno::AFNOSUPPORT)?;
        }
        let listener = self.manager.ids.get(through)?;
        let (fields, class) = (*listener.shown, listener.class);
        let key = self.create_id(Some(fields.channel.into()), fields.context, fields.ps)?;
        let placed = self
            .place(key, local, Some(peer))
            .and_then(|()| self.show_path(key));
        if placed.is_err() {
            return self.destroy_id(key).and(placed);
        }
        self.owner(link).id = Some(key);
        let id = self.manager.ids.get(key)?;
        (id.link, id.step, id.class) = (Some(link), Step::Requested, class);
        let event = self.handshake_event(key, link, RDMA_CM_EVENT_CONNECT_REQUEST, request)?;
        self.announce(event.through(through));
        Ok(())
    }

    /// Notes what the peer has said, and returns the event that shows it.
    fn handshake_event(
        &mut self,
        key: Key<rdma_cm_id>,
        link: LinkId,
        kind: u32,
        said: &PeerHandshake,
    ) -> Outcome<Event> {
        let (settled, id) = (self.settled(link), self.manager.ids.get(key)?);
        (id.reads, id.remote_ece) = (said.reads.unwrap_or(id.reads), said.ece);
        let (event, length) = (Event::new(key, kind, 0, &said.data), said.data.len());
        let side = if kind == RDMA_CM_EVENT_CONNECT_REQUEST {
            Side::Passive
        } else {
            Side::Active
        };
        if id.is_datagram() {
            let (source, destination) = id.source.zip(id.destination).ok_or(Errno::INVAL)?;
            let ah_attr = self.vector(source.ip(), destination.ip(), settled.class);
            let found = rdma_ud_param {
                ah_attr,
                qp_num: settled.number,
                qkey: settled.key,
                ..Default::default()
            };
            return Ok(event.of_lookup(
                length,
                if side == Side::Active {
                    found
                } else {
                    Default::default()
                },
            ));
        }
        let (outbound, inbound) = id.reads.as_bytes();
        let reported = self.model.quirks().find_map(|quirk| match (quirk, side) {
            (Quirk::ReportsDepths { request, .. }, Side::Passive) => Some(request),
            (Quirk::ReportsDepths { reply, .. }, Side::Active) => Some(reply),
            _ => None,
        });
        let (initiator_depth, responder_resources) = match reported {
            Some(ReportedDepths::Swapped) => (inbound, outbound),
            Some(ReportedDepths::InboundLimitAndZero) => (self.model.inbound_reads, 0),
            Some(ReportedDepths::DeviceLimits) => {
                (self.model.inbound_reads, self.model.outbound_reads)
            }
            Some(ReportedDepths::Zeros) => (0, 0),
            _ => (outbound, inbound),
        };
        let parameters = rdma_conn_param {
            responder_resources,
            initiator_depth,
            retry_count: settled.retries,
            rnr_retry_count: settled.receive_retries,
            srq: settled.has_shared_receives.into(),
            qp_num: settled.number,
            ..Default::default()
        };
        Ok(event.of_connection(length, parameters))
    }

    /// An id with a queue pair of its own goes on by itself.
    fn take_reply(&mut self, key: Key<rdma_cm_id>, link: LinkId, reply: &PeerHandshake) -> Outcome {
        let has_pair = self.id_pair(key).is_some();
        let kind = if has_pair {
            RDMA_CM_EVENT_ESTABLISHED
        } else {
            RDMA_CM_EVENT_CONNECT_RESPONSE
        };
        let event = self.handshake_event(key, link, kind, reply)?;
        self.manager.ids.get(key)?.step = Step::Replied;
        if has_pair {
            self.move_id_pair(key, IBV_QPS_RTS)?;
            self.establish(key)?;
        }
        self.announce(event);
        Ok(())
    }

    fn take_establishment(
        &mut self,
        key: Key<rdma_cm_id>,
        link: LinkId,
        reply: Option<&PeerHandshake>,
    ) -> Outcome {
        let id = self.manager.ids.get(key)?;
        if !matches!(id.step, Step::Connecting | Step::Accepted) {
            return Ok(());
        }
        id.step = Step::Established;
        let (destination, is_datagram) = (id.destination, id.is_datagram());
        if let Some(local) = reply.and_then(|it| it.local?.as_ip()) {
            self.place(key, local, destination)?;
        }
        let event = match reply {
            Some(reply) => self.handshake_event(key, link, RDMA_CM_EVENT_ESTABLISHED, reply)?,
            None => Event::new(key, RDMA_CM_EVENT_ESTABLISHED, 0, &[]),
        };
        if let Some(pair) = self.owner(link).pair.and_then(|it| self.pairs.find(it)) {
            pair.attributes.qp_state = IBV_QPS_RTS;
        }
        if is_datagram {
            self.close_id(key);
        }
        self.announce(event);
        Ok(())
    }

    /// Reports the end of an id's link. Returns whether its queue pair, if it has one there, never ran.
    pub(in crate::adapter) fn end_connection(&mut self, link: LinkId, cause: &Error) -> bool {
        let Some((key, id)) = self
            .id_on(link)
            .and_then(|key| Some((key, self.manager.ids.find(key)?)))
        else {
            return false;
        };
        let (step, is_datagram) = (id.step, id.is_datagram());
        if matches!(step, Step::Established | Step::Disconnecting) {
            self.lose_link(key, link);
            self.abandon(Some(link));
            return false;
        }
        self.close_id(key);
        if let Some(pair) = self
            .owner(link)
            .pair
            .take()
            .and_then(|it| self.pairs.find(it))
        {
            pair.link = None;
        }
        let is_early =
            |id: &&mut Id| cause.kind() == ErrorKind::NobodyListening && id.pause <= PAUSES.1;
        if let Some(id) = self.manager.ids.find(key).filter(is_early) {
            self.manager
                .timers
                .insert((Instant::now() + id.pause, id.serial), key);
            (id.step, id.pause) = (Step::Connecting, id.pause * 2);
            return true;
        }
        let (kind, status) = self.refusal(cause, is_datagram);
        if let Some(pair) = self.id_pair(key).filter(|_| kind == RDMA_CM_EVENT_REJECTED) {
            self.fail_pair(pair);
        }
        // On iWARP it is the accept that fails.
        if step != Step::Requested || !self.model.is_iwarp() {
            self.announce(Event::new(key, kind, status, cause.data()));
        }
        true
    }

    /// The event and the status of a handshake that failed.
    fn refusal(&self, cause: &Error, is_datagram: bool) -> (u32, i32) {
        let refused = if is_datagram {
            RDMA_CM_EVENT_UNREACHABLE
        } else {
            RDMA_CM_EVENT_REJECTED
        };
        let reject_errno = self.model.quirks().find_map(|quirk| match quirk {
            Quirk::RejectStatus(errno) => Some(model::errno(errno)),
            _ => None,
        });
        match (cause.kind(), cause.raw_status()) {
            (_, Some(RawStatus::ConnectionManager(code))) => (refused, code),
            (ErrorKind::Rejected, _) if !self.model.is_iwarp() => {
                (refused, RejectReason::Consumer.code().into())
            }
            (ErrorKind::Rejected, _) => (refused, status(reject_errno.unwrap_or(Errno::CONNRESET))),
            (ErrorKind::NobodyListening, _) if is_datagram => (refused, UNKNOWN_SERVICE.1),
            (ErrorKind::NobodyListening, _) if !self.model.is_iwarp() => {
                (refused, UNKNOWN_SERVICE.0)
            }
            (ErrorKind::NobodyListening, _)
                if self.model.has_quirk(Quirk::ClosedPortIsRejected) =>
            {
                (refused, status(Errno::CONNRESET))
            }
            (ErrorKind::NobodyListening, _) => {
                (RDMA_CM_EVENT_UNREACHABLE, status(Errno::CONNREFUSED))
            }
            (ErrorKind::TimedOut | ErrorKind::Unreachable, _) => {
                (RDMA_CM_EVENT_UNREACHABLE, status(errno_of(cause)))
            }
            _ => (RDMA_CM_EVENT_CONNECT_ERROR, status(errno_of(cause))),
        }
    }

    /// Tells an id that its link has gone, if it still has it.
    pub(in crate::adapter) fn lose_link(&mut self, key: Key<rdma_cm_id>, link: LinkId) {
        let Some(id) = self
            .manager
            .ids
            .find(key)
            .filter(|id| id.link == Some(link))
        else {
            return;
        };
        let step = std::mem::replace(&mut id.step, Step::Over);
        id.link = None;
        if !id.is_synchronous && !self.model.is_iwarp() {
            self.manager
                .timers
                .insert((Instant::now() + TIME_WAIT, id.serial), key);
        }
        self.announce(match step {
            Step::Established | Step::Disconnecting => {
                Event::new(key, RDMA_CM_EVENT_DISCONNECTED, 0, &[])
            }
            _ => Event::new(
                key,
                RDMA_CM_EVENT_CONNECT_ERROR,
                status(Errno::CONNRESET),
                &[],
            ),
        });
    }

    pub(in crate::adapter) fn run_manager_timers(&mut self, now: Instant) {
        while let Some(timer) = self
            .manager
            .timers
            .first_entry()
            .filter(|it| it.key().0 <= now)
        {
            let ((_, serial), key) = timer.remove_entry();
            match self
                .manager
                .ids
                .find(key)
                .filter(|id| id.serial == serial)
                .map(|id| id.step)
            {
                Some(Step::Connecting) => self.dial(key).unwrap_or_else(|it| self.give_up(key, it)),
                Some(_) => self.announce(Event::new(key, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, &[])),
                None => {}
            }
        }
    }
}
