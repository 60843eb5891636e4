//! Posted receives.

use std::collections::{HashMap, VecDeque};

use anyrdma_core::{Error, ErrorKind, Result, Step};
use anyrdma_engine::provider::{QueueRequest, Release, ScatterEntry, SharedKey, WorkId};

use crate::Area;

/// Room for one message.
#[derive(Debug)]
pub struct Receive {
    /// The engine's name for it.
    pub id: WorkId,
    /// Where the message goes.
    pub area: Area,
}

/// Receives in the order posted. The engine keeps it within its depth.
#[derive(Debug, Default)]
pub struct ReceiveQueue {
    /// Every scatter entry, with the receive's name if it is its last. An empty receive has an empty one.
    entries: VecDeque<(ScatterEntry, Option<WorkId>)>,
    /// Those that were put back.
    returned: Vec<Receive>,
}

#[allow(unsafe_code)]
impl ReceiveQueue {
    /// Adds a receive.
    ///
    /// # Safety
    ///
    /// The memory is lent as `Provider` says, and no [`Receive`] is used once its loan has ended.
    #[inline]
    pub unsafe fn post(&mut self, id: WorkId, entries: &[ScatterEntry]) {
        let empty = ScatterEntry::default();
        let (&last, others) = entries.split_last().unwrap_or((&empty, &[]));
        (others.iter()).for_each(|&entry| self.entries.push_back((entry, None)));
        self.entries.push_back((last, Some(id)));
    }

    /// The receive for the next message.
    #[inline]
    pub fn take(&mut self) -> Option<Receive> {
        if !self.returned.is_empty() {
            return self.returned.pop();
        }
        let mut id = None;
        let entries = std::iter::from_fn(|| {
            let entry;
            (entry, id) = self.entries.pop_front_if(|_| id.is_none())?;
            Some(entry)
        });
        // SAFETY: by the contract of `post`.
        let area = unsafe { Area::posted(entries, true) };
        Some(Receive { id: id?, area })
    }

    /// Returns a receive whose message was never finished. A link that is released must do this for
    /// a shared one, or the queue loses it.
    pub fn put_back(&mut self, receive: Receive) {
        self.returned.push(receive);
    }

    /// As `Provider::recall_receives`.
    pub fn recall(&mut self) -> Vec<WorkId> {
        std::iter::from_fn(|| Some(self.take()?.id)).collect()
    }

    /// Whether none waits.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.returned.is_empty()
    }
}

/// The shared receive queues of one provider.
#[derive(Debug, Default)]
pub struct SharedQueues(HashMap<SharedKey, ReceiveQueue>);

impl SharedQueues {
    /// As `Provider::create_shared`.
    pub fn create(&mut self, queue: SharedKey) {
        self.0.insert(queue, ReceiveQueue::default());
    }

    /// A link's own queue. Fails if the link is to draw on a shared one that is closed.
    pub fn own_queue(&mut self, request: &QueueRequest<'_>) -> Result<ReceiveQueue> {
        // One that grew by doubling would be half empty whenever a hello's receive comes on top of
        // the usual depths.
        const MOST_RESERVED: usize = 256;
        let reserved = match request.shared {
            Some(queue) => self.get(queue, Step::Prepare).map(|_| 0)?,
            None => request.receive_depth.min(MOST_RESERVED),
        };
        let (entries, returned) = (VecDeque::with_capacity(reserved), Vec::new());
        Ok(ReceiveQueue { entries, returned })
    }

    /// As `Provider::close_shared`. A queue that a link still draws on stays, since that link may be
    /// filling one of its receives.
    pub fn close(&mut self, queue: SharedKey, is_in_use: bool) -> Release {
        if is_in_use {
            return Release::Leaked;
        }
        self.0.remove(&queue);
        Release::Freed
    }

    /// One that is open.
    pub fn get(&mut self, queue: SharedKey, step: Step) -> Result<&mut ReceiveQueue> {
        let message = "the shared receive queue is closed";
        (self.0.get_mut(&queue)).ok_or_else(|| Error::new(ErrorKind::InvalidState, step, message))
    }

    /// The queue that takes a link's messages: the `shared` one if it has one, or else its `own`.
    #[inline]
    pub fn choose<'a>(
        &'a mut self,
        shared: Option<SharedKey>,
        own: &'a mut ReceiveQueue,
    ) -> &'a mut ReceiveQueue {
        shared.and_then(|key| self.0.get_mut(&key)).unwrap_or(own)
    }
}
