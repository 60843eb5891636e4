//! Queue pairs that their user numbers and moves, and links that only speak of one.

use anyrdma_core::{DatagramPeer, Error, ErrorKind, Options, Result, Step};
use anyrdma_engine::provider::{
    Advertised, Destination, LinkId, QueuePairChange, QueuePairSetup, Settled,
};
use anyrdma_userspace::Keys;

use super::{Environment, Node, Queues, Service, Turn, has_ended};
use crate::user::datagram::Remote;
use crate::user::reliable::Retry;
use crate::user::wire::management::CommunicationId;
use crate::user::wire::{Host, MASK_24, Mtu, Path, QueuePair, Sequence, Timeout};

impl Node {
    pub fn open_external(
        &mut self,
        pair: &QueuePairSetup<'_>,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<LinkId> {
        let queues = Queues {
            keys: Keys::of(pair.domain)?,
            shared: pair.shared,
            timeout: None,
        };
        let (number, local) = (QueuePair(pair.number), Host::from(pair.local));
        if self.place_of(number).is_some() {
            let message = "the queue pair's number is in use";
            return Err(Error::new(ErrorKind::InvalidState, Step::Prepare, message));
        }
        self.directory.reassign(number, &self.inbox);
        let peer = pair.connection.map_or(local, |it| it.peer.into());
        let options = Options::new().type_of_service(pair.connection.map(|it| it.class));
        let (name, path) = (CommunicationId(number.0), Path { local, peer });
        let id = self.add_named(name, path, (0, 0), &options, turn.environment);
        let link = &mut self.links[id.index()];
        link.queues = Some(queues);
        let Some(connection) = pair.connection else {
            link.open_endpoint(None);
            if let Service::Datagram(endpoint) = &mut link.service {
                endpoint.gives_headers = true;
            }
            return Ok(id);
        };
        let mut fitting = std::iter::successors(Some(link.path_terms.mtu), |mtu| mtu.smaller());
        let mtu = fitting.find(|mtu| mtu.bytes() <= connection.mtu);
        link.path_terms.mtu = mtu.unwrap_or(Mtu::SMALLEST);
        link.ours.expects = Sequence::of(connection.sequence.into());
        link.ours.inbound_reads = connection.inbound_reads;
        // It is not known, and no other link's can be taken for it.
        link.theirs.adapter = number.0.into();
        link.theirs.queue_pair = QueuePair(connection.peer_number);
        // It is not greeted: a device does not notice that an idle peer has gone.
        self.open_reliable(id).map(|()| id)
    }

    pub fn modify_external(&mut self, id: LinkId, change: QueuePairChange) {
        use QueuePairChange::*;
        let link = self.links.get_mut(id.index());
        match (link.map(|link| &mut link.service), change) {
            (Some(Service::Datagram(endpoint)), Key(key)) => endpoint.key = key,
            (Some(Service::Reliable(it)), Rights(rights)) => it.responder.rights = rights,
            (Some(Service::Reliable(it)), NotReadyTimer(code)) => it.responder.fix_pause(code),
            (
                Some(Service::Reliable(it)),
                Sending {
                    sequence,
                    outbound_reads,
                    timeout,
                    retries,
                    receive_retries,
                },
            ) => {
                let timeout = Timeout::from_power(timeout);
                let retry = Retry::new(timeout, retries, false, receive_retries).excusing();
                (it.requester).begin(Sequence::of(sequence.into()), outbound_reads.into(), retry);
            }
            _ => {}
        }
    }

    pub fn name_destination(
        &mut self,
        id: LinkId,
        to: &Destination,
        key: u32,
        environment: &mut impl Environment,
    ) -> Result<DatagramPeer> {
        let Service::Datagram(endpoint) = &mut self.link(id, Step::Post)?.service else {
            return Err(has_ended(Step::Post));
        };
        let (local, peer) = (to.local.into(), to.peer.into());
        let (path, queue_pair) = (Path { local, peer }, QueuePair(to.number));
        endpoint.mtu = environment.mtu(&path);
        Ok(endpoint.name(Remote {
            path,
            queue_pair,
            key,
        }))
    }

    pub fn advertise(&mut self, id: LinkId, pair: &Advertised) -> Result<()> {
        let link = self.link(id, Step::Prepare)?;
        link.ours.queue_pair = QueuePair(pair.number);
        link.exchange.external = Some(link.ours.queue_pair);
        link.ours.receive_retries = pair.receive_retries;
        link.ours.shared_receives = pair.has_shared_receives;
        if let Some(ends) = pair.ends {
            (link.addressing.source, link.addressing.destination) = ends;
        }
        Ok(())
    }

    pub fn settled(&mut self, id: LinkId) -> Result<Settled> {
        let link = self.link(id, Step::Prepare)?;
        let (theirs, path) = (link.theirs, link.path_terms);
        let service = match &link.service {
            Service::Datagram(endpoint) => endpoint.service,
            _ => None,
        };
        let number = |sequence: Sequence| sequence.first_count() as u32 & MASK_24;
        Ok(Settled {
            number: service.map_or(theirs.queue_pair, |it| it.queue_pair).0,
            key: service.map_or(0, |it| it.key),
            send_sequence: number(theirs.expects),
            receive_sequence: number(link.ours.expects),
            mtu: path.mtu.bytes(),
            timeout: path.timeout.power(),
            retries: path.retries,
            receive_retries: theirs.receive_retries,
            has_shared_receives: theirs.shared_receives,
            class: path.class,
        })
    }
}
