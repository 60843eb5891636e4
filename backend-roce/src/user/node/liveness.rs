//! What to make of a peer that acknowledges nothing: it may be stopped, killed, cut off, or behind a
//! link that takes only small packets.

use std::time::{Duration, Instant};

use anyrdma_core::{Error, ErrorKind, Result, Step};
use anyrdma_engine::provider::LinkId;

use super::{Environment, Node, Service, Turn};
use crate::user::reliable::{Progress, Reliable};
use crate::user::wire::{Mtu, Path};

/// After this much silence, about when a device would give up, other signs count.
const SUSPICIOUS: Duration = Duration::from_secs(4);

/// What is known of a peer besides its packets.
#[derive(Default)]
pub struct Signs {
    /// When its system last said that its port is closed.
    pub refused_at: Option<Instant>,
    /// When its socket was last looked at, and whether it was stalled.
    stalled: Option<(Instant, bool)>,
}

impl Signs {
    /// Looks seldom, because a process that runs has a backlog for a moment too.
    fn is_stalled(&mut self, path: &Path, turn: &Turn<'_, impl Environment>) -> bool {
        self.stalled.take_if(|(at, _)| *at + SUSPICIOUS <= turn.now);
        let look = || (turn.now, turn.environment.is_stalled(path));
        self.stalled.get_or_insert_with(look).1
    }

    /// Runs out the retransmission timer of a connection to this peer.
    pub fn expire(
        &mut self,
        reliable: &mut Reliable,
        progress: &mut Progress,
        turn: &mut Turn<'_, impl Environment>,
    ) -> Result<()> {
        let Reliable {
            channel, requester, ..
        } = reliable;
        let (path, payload) = (&channel.route.path, requester.awaited_payload(channel));
        let silence = requester.retry.unanswered_for(turn.now);
        if silence >= Some(SUSPICIOUS) {
            if self.refused_at.is_some_and(|at| turn.now < at + SUSPICIOUS) {
                return Err(process_gone());
            }
            if self.is_stalled(path, turn) {
                requester.retry.excuse();
            } else if let now = turn.environment.mtu(path)
                && payload > now.bytes()
            {
                let (agreed, now) = (channel.mtu.bytes(), now.bytes());
                let message = format!("the path MTU has fallen from {agreed} to {now} bytes");
                let error = Error::new(ErrorKind::ConnectionLost, Step::Transfer, message);
                return Err(error.with_fix("connect again"));
            }
        }
        if requester.retry.wants_excuse() && turn.environment.is_stalled(path) {
            requester.retry.excuse();
        }
        requester.expire(progress).map_err(|error| {
            if !may_not_fit(payload, path) {
                return error;
            }
            let message = format!(
                "{}: it has gone, or a link on the way is too small for the path MTU of {} bytes",
                error.message(),
                channel.mtu.bytes()
            );
            Error::new(error.kind(), Step::Transfer, message)
                .with_fix("if small messages arrive, lower the MTU of the route to the peer")
        })
    }
}

impl Node {
    /// As `Provider::unanswered_for`.
    pub fn unanswered_for(&self, id: LinkId, now: Instant) -> Duration {
        let service = self.links.get(id.index()).map(|link| &link.service);
        let Some(Service::Reliable(reliable)) = service else {
            return Duration::ZERO;
        };
        let (channel, requester) = (&reliable.channel, &reliable.requester);
        // Where the MTU may be to blame, giving up is left to `expire`, which says so.
        let is_plain = !may_not_fit(requester.awaited_payload(channel), &channel.route.path);
        let silence = requester.retry.unanswered_for(now);
        silence.filter(|_| is_plain).unwrap_or_default()
    }

    /// Keeps a question of the connection manager open while its peer is stopped.
    pub(super) fn excuse_exchange(&mut self, id: LinkId, turn: &Turn<'_, impl Environment>) {
        let link = &mut *self.links[id.index()];
        let (exchange, signs) = (&mut link.exchange, &mut self.peers[link.peer].signs);
        if exchange.unanswered_for() >= SUSPICIOUS && signs.is_stalled(&exchange.route.path, turn) {
            exchange.excuse();
        }
    }
}

fn may_not_fit(payload: usize, path: &Path) -> bool {
    payload > Mtu::SMALLEST.bytes() && !path.is_loopback()
}

pub(super) fn process_gone() -> Error {
    let message = "the peer's process has gone, or has closed its socket";
    Error::new(ErrorKind::ConnectionLost, Step::Transfer, message)
}
