//! Finding the way to a peer: its address, then the route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyrdma_core::{Address, Options, Result, Service, Side, Step};
use anyrdma_engine::provider::LinkId;

use super::adapter::Ports;
use super::errors::{self, During};
use super::handshake::{PORT_ATTEMPTS, in_use, is_taken, port_space};
use super::inbox::Message;
use super::link::{Link, Phase};
use super::queues::Tuning;
use super::{KernelProvider, Tag, route};
use crate::discovery::settling::{self, Lag};
use crate::discovery::tcp::free_tcp_port;
use crate::objects::address::RawAddress;
use crate::objects::cm::Id;
use crate::pool;

const STEP: Step = Step::Resolve;

/// A little longer than the kernel looks for a neighbour, so that a missing host is unreachable
/// after about as long as it is for TCP.
const ADDRESS_RESOLUTION: Duration = Duration::from_secs(4);

/// One try at a route. On InfiniBand, Linux repeats a lost query only after a tenth of this time.
const ROUTE_RESOLUTION: Duration = Duration::from_secs(2);

/// What resolving an address takes.
pub(super) struct Plan {
    destination: Address,
    source: Option<Address>,
    service: Service,
    tuning: Tuning,
}

impl KernelProvider {
    pub(super) fn start_resolving(
        &mut self,
        destination: &Address,
        options: &Options,
        deadline: Instant,
    ) -> Result<LinkId> {
        let way = Ports::read(self.rules)?.way_to(destination, options)?;
        let plan = Plan {
            destination: *destination,
            source: way.source,
            service: options.service,
            tuning: Tuning::new(options, STEP)?,
        };
        let tag = self.new_tag();
        // A destination on this machine is its own source. A listener there may be waiting too, and
        // must go first.
        let source = way.source.unwrap_or(*destination);
        let is_early = self.rules.protocol.has_gids
            && (settling::lag(source) == Some(Lag::Coming) || settling::has_jobs());
        let id = if is_early {
            let inbox = self.inbox.clone();
            let go_on = move || inbox.leave(Message::Settled(tag, Box::new(plan)));
            settling::after(source, go_on).during(STEP)?;
            Id::default()
        } else {
            self.resolve_address(&plan, tag)?
        };
        Ok(self.add_link(Link::new(
            id,
            tag,
            way.adapter,
            Side::Active,
            options.service,
            Phase::Resolving { deadline },
        )))
    }

    pub(super) fn resolve_address(&mut self, plan: &Plan, tag: Tag) -> Result<Id> {
        let (channel, space) = (self.channel(STEP)?, port_space(plan.service));
        let unbound = (plan.source).unwrap_or_else(|| route::wildcard_like(&plan.destination));
        let picks_port = self.rules.protocol.uses_tcp_ports && unbound.port() == 0;

        let mut attempts = 0;
        loop {
            attempts += 1;
            let id = Id::new(&channel, space, tag.0).during(STEP)?;
            if let Some(value) = plan.tuning.type_of_service {
                id.set_type_of_service(value).during(STEP)?;
            }
            if let Some(exponent) =
                (plan.tuning.ack_timeout).filter(|_| plan.service == Service::Connection)
            {
                id.set_ack_timeout(exponent).during(STEP)?;
            }
            // The connection manager would pick a port without looking at TCP's.
            let picked = (unbound.as_ip())
                .filter(|_| picks_port && attempts < PORT_ATTEMPTS)
                .and_then(|address| free_tcp_port(address).ok());
            let source = picked.map(|port| unbound.with_port(port)).or(plan.source);
            let raw = |address: &Address| RawAddress::new(address, space);
            let from = match plan.tuning.type_of_service {
                Some(class) => Some(raw(&source.unwrap_or(unbound)).with_traffic_class(class)),
                None => source.as_ref().map(raw),
            };
            match id.resolve_address(from, raw(&plan.destination), ADDRESS_RESOLUTION) {
                Ok(()) => return Ok(id),
                Err(failure) if is_taken(failure) && picked.is_some() => {}
                Err(failure) if is_taken(failure) && unbound.port() != 0 => {
                    return Err(in_use(&unbound, failure, STEP));
                }
                Err(failure) => return Err(errors::failed(failure, STEP)),
            }
        }
    }

    /// Starts one try.
    pub(super) fn resolve_route(&self, link: LinkId, deadline: Instant) -> Result<()> {
        let Link { id, tag, .. } = &self.links[link.index()];
        let limit = ROUTE_RESOLUTION.min(deadline.saturating_duration_since(Instant::now()));
        // librdmacm asks ibacm for the route of every port that has GIDs, RoCE's too.
        if !self.rules.protocol.has_gids {
            return id.resolve_route(limit).during(STEP);
        }
        let (id, tag, inbox) = (Arc::downgrade(id), *tag, self.inbox.clone());
        let resolve = move || {
            if let Some(Err(failure)) = id.upgrade().map(|id| id.resolve_route(limit)) {
                inbox.leave(Message::Failed(tag, errors::failed(failure, STEP)));
            }
        };
        pool::ROUTES.run(resolve).during(STEP)
    }
}
