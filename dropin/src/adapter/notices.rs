//! What the provider's news means in verbs.

use anyrdma_core::{Error, ErrorKind, RawStatus};
use anyrdma_engine::provider::{LinkId, Notice, SharedKey, WorkId};

use super::Adapter;
use super::receive::Receive;
use crate::abi::*;
use crate::table::Key;

/// The name under which the provider knows some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ticket {
    /// With its number in the send queue.
    Send(LinkId, u32),
    /// The oldest.
    Receive(LinkId),
    /// With its place.
    Shared(SharedKey, u32),
}

impl Ticket {
    pub fn shared_place(self) -> Option<usize> {
        match self {
            Self::Shared(_, place) => Some(place as usize),
            _ => None,
        }
    }
}

// From the top: 32 bits of number, 30 of link or shared queue, and 2 of kind.
impl From<Ticket> for WorkId {
    #[inline]
    fn from(ticket: Ticket) -> Self {
        let (number, owner, kind) = match ticket {
            Ticket::Send(link, number) => (number, link.0, 0),
            Ticket::Receive(link) => (0, link.0, 1),
            Ticket::Shared(queue, place) => (place, queue.0, 2),
        };
        Self(u64::from(number) << 32 | u64::from(owner << 2 | kind))
    }
}

impl From<WorkId> for Ticket {
    #[inline]
    fn from(WorkId(id): WorkId) -> Self {
        let (number, owner) = ((id >> 32) as u32, id as u32 >> 2);
        match id & 3 {
            0 => Self::Send(LinkId(owner), number),
            1 => Self::Receive(LinkId(owner)),
            _ => Self::Shared(SharedKey(owner), number),
        }
    }
}

pub fn status_name(status: u32) -> &'static str {
    match status {
        IBV_WC_LOC_LEN_ERR => "IBV_WC_LOC_LEN_ERR",
        IBV_WC_LOC_QP_OP_ERR => "IBV_WC_LOC_QP_OP_ERR",
        IBV_WC_LOC_PROT_ERR => "IBV_WC_LOC_PROT_ERR",
        IBV_WC_MW_BIND_ERR => "IBV_WC_MW_BIND_ERR",
        IBV_WC_BAD_RESP_ERR => "IBV_WC_BAD_RESP_ERR",
        IBV_WC_REM_INV_REQ_ERR => "IBV_WC_REM_INV_REQ_ERR",
        IBV_WC_REM_ACCESS_ERR => "IBV_WC_REM_ACCESS_ERR",
        IBV_WC_REM_OP_ERR => "IBV_WC_REM_OP_ERR",
        IBV_WC_RETRY_EXC_ERR => "IBV_WC_RETRY_EXC_ERR",
        IBV_WC_RNR_RETRY_EXC_ERR => "IBV_WC_RNR_RETRY_EXC_ERR",
        _ => "IBV_WC_GENERAL_ERR",
    }
}

impl Adapter {
    /// Acts on all the provider's news, and releases the links that have been abandoned.
    #[inline]
    pub fn digest(&mut self) {
        loop {
            if !self.notices.is_empty() {
                let mut notices = std::mem::take(&mut self.notices);
                notices
                    .drain(..)
                    .for_each(|notice| self.take_notice(notice));
                if self.notices.is_empty() {
                    self.notices = notices;
                }
            } else if let Some(link) = self.abandoned.pop() {
                self.release(link);
            } else {
                return;
            }
        }
    }

    fn release(&mut self, link: LinkId) {
        let owner = std::mem::take(self.owner(link));
        // A socket transport always frees the memory.
        let _ = self.provider.release(link, &mut self.notices);
        // On iWARP, what ends one of the two ends the other.
        if let Some(key) = owner.pair
            && (self
                .pairs
                .find(key)
                .and_then(|it| it.link.take_if(|own| *own == link)))
            .is_some()
        {
            self.fail_pair(key);
        }
        if let Some(id) = owner.id {
            self.lose_link(id, link);
        }
    }

    /// The queue pair that still runs on a link.
    #[inline]
    fn pair_on(&mut self, link: LinkId) -> Option<Key<ibv_qp>> {
        let key = self.owners.get(link.index())?.pair?;
        (self.pairs.find(key)?.link == Some(link)).then_some(key)
    }

    /// The receive of a ticket, and the queue pair whose message it took.
    #[inline]
    fn take_receive(
        &mut self,
        ticket: Ticket,
        by: Option<LinkId>,
    ) -> Option<(Key<ibv_qp>, Receive)> {
        match ticket {
            Ticket::Receive(link) => {
                let key = self.pair_on(link)?;
                Some((key, self.pairs.find(key)?.receives.pop_front()?))
            }
            Ticket::Shared(queue, place) => {
                let receive = self.take_shared(queue, place)?;
                Some((self.owner(by?).pair?, receive))
            }
            Ticket::Send(..) => None,
        }
    }

    #[inline]
    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Completed(done) => match done.id.into() {
                Ticket::Send(link, number) => {
                    if let Some(key) = self.pair_on(link) {
                        self.finish_send(key, number);
                    }
                }
                ticket => {
                    if let Some((key, receive)) = self.take_receive(ticket, done.shared_by) {
                        self.deliver(key, &receive, done);
                    }
                }
            },
            Notice::Failed(id, by, cause) => {
                if let Some((key, receive)) = self.take_receive(id.into(), by) {
                    self.fail_receive(key, &receive, cause.as_ref().map_or("", Error::message));
                }
            }
            Notice::Refused(id) => {
                if let Ticket::Send(link, _) = id.into()
                    && let Some(key) = self.pair_on(link)
                {
                    self.fail_send(key, IBV_WC_REM_ACCESS_ERR, "the peer has withdrawn the key");
                }
            }
            Notice::Ended(link, cause) => {
                let pair = self.pair_on(link);
                // A failed attempt to connect leaves an iWARP queue pair for another.
                if !self.end_connection(link, &cause)
                    && let Some(key) = pair
                {
                    self.end_pair(key, &cause);
                }
            }
            other => self.take_manager_notice(other),
        }
    }

    #[cold]
    fn end_pair(&mut self, key: Key<ibv_qp>, cause: &Error) {
        let Some(pair) = self.pairs.find(key) else {
            return;
        };
        let (is_sending, srq, rule) = (pair.sends.is_busy(), pair.shown.qp.srq, cause.message());
        let was_told = matches!(
            cause.raw_status(),
            Some(RawStatus::Syndrome(_) | RawStatus::Terminate(..))
        );
        let status = match cause.kind() {
            ErrorKind::TooLarge if cause.is_refusal() => {
                // A shared receive that was too small has been put back, as the next to be used.
                let receive = pair.receives.pop_front().or_else(|| {
                    let first = *self.lend_shared(srq.into(), 1, |_| {}).ok()?.first()?;
                    let Ticket::Shared(queue, place) = first.into() else {
                        return None;
                    };
                    self.take_shared(queue, place)
                });
                return match receive {
                    Some(receive) => self.fail_receive(key, &receive, rule),
                    None => self.fail_fatally(key, IBV_EVENT_QP_REQ_ERR, rule),
                };
            }
            // On iWARP a WRITE has completed by the time that it is refused.
            ErrorKind::AccessDenied if cause.is_refusal() || !is_sending => {
                return self.fail_fatally(key, IBV_EVENT_QP_ACCESS_ERR, rule);
            }
            ErrorKind::ReceiverNotReady if cause.is_refusal() => {
                return self.fail_fatally(key, IBV_EVENT_QP_FATAL, rule);
            }
            _ if cause.is_refusal() => return self.fail_fatally(key, IBV_EVENT_QP_REQ_ERR, rule),
            _ if was_told && !is_sending => {
                return self.fail_fatally(key, IBV_EVENT_QP_FATAL, rule);
            }
            _ if !was_told && (self.model.is_iwarp() || !is_sending) => return self.fail_pair(key),
            ErrorKind::AccessDenied => IBV_WC_REM_ACCESS_ERR,
            ErrorKind::InvalidInput | ErrorKind::TooLarge => IBV_WC_REM_INV_REQ_ERR,
            ErrorKind::ReceiverNotReady if !self.model.is_iwarp() => IBV_WC_RNR_RETRY_EXC_ERR,
            ErrorKind::PeerMisbehaved => IBV_WC_BAD_RESP_ERR,
            _ if was_told => IBV_WC_REM_OP_ERR,
            _ => IBV_WC_RETRY_EXC_ERR,
        };
        self.fail_send(key, status, rule);
    }

    /// Fails a queue pair with an asynchronous event, where no work is to blame.
    #[cold]
    pub(super) fn fail_fatally(&mut self, key: Key<ibv_qp>, event: u32, rule: &str) {
        if let Some(pair) = self.pairs.find(key) {
            let name = match event {
                IBV_EVENT_QP_ACCESS_ERR => "IBV_EVENT_QP_ACCESS_ERR",
                IBV_EVENT_QP_REQ_ERR => "IBV_EVENT_QP_REQ_ERR",
                _ => "IBV_EVENT_QP_FATAL",
            };
            pair.blame(name, rule);
            let context = pair.shown.qp.context;
            self.raise(context, key.0, event);
        }
        self.fail_pair(key);
    }
}
