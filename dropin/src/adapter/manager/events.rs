//! Event channels, and the waits of synchronous ids.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::{Adapter, Step};
use crate::abi::*;
use crate::channel::{Channel, Next};
use crate::failure::{Errno, Outcome};
use crate::table::{Key, Shown};

/// Programs destroy a channel while their event thread is on its way back to wait on it. For this long,
/// such a thread is treated as if it had been a moment earlier.
const GRACE: Duration = Duration::from_secs(1);

pub struct EventChannel {
    shown: Shown<rdma_event_channel>,
    events: Channel<Event>,
}

#[repr(C)]
struct WithData(rdma_cm_event, [u8; u8::MAX as usize]);

pub struct Event(Shown<WithData>);

impl Event {
    /// Of `data`, the first 255 bytes fit.
    pub fn new(id: Key<rdma_cm_id>, event: u32, status: i32, data: &[u8]) -> Self {
        let fields = rdma_cm_event {
            id: id.pointer(),
            event,
            status,
            ..Default::default()
        };
        let room = std::array::from_fn(|index| data.get(index).copied().unwrap_or(0));
        Self(Shown::new(WithData(fields, room))).of_connection(data.len(), Default::default())
    }

    pub fn of_connection(mut self, length: usize, conn: rdma_conn_param) -> Self {
        let (private_data, private_data_len) = self.data(length);
        self.0.0.param = param_t {
            conn: rdma_conn_param {
                private_data,
                private_data_len,
                ..conn
            },
        };
        self
    }

    pub fn of_lookup(mut self, length: usize, ud: rdma_ud_param) -> Self {
        let (private_data, private_data_len) = self.data(length);
        self.0.0.param = param_t {
            ud: rdma_ud_param {
                private_data,
                private_data_len,
                ..ud
            },
        };
        self
    }

    pub fn through(mut self, listener: Key<rdma_cm_id>) -> Self {
        self.0.0.listen_id = listener.pointer();
        self
    }

    fn data(&mut self, length: usize) -> (*mut std::ffi::c_void, u8) {
        let start = self
            .0
            .pointer()
            .wrapping_byte_add(std::mem::offset_of!(WithData, 1));
        match length {
            0 => (std::ptr::null_mut(), 0),
            _ => (start.cast(), length.try_into().unwrap_or(u8::MAX)),
        }
    }

    /// The new id, if it is a request.
    pub fn request(&self) -> Option<Key<rdma_cm_id>> {
        Key::given(self.0.0.listen_id).map(|_| self.0.0.id.into())
    }

    /// The id whose destruction waits for it.
    fn owner(&self) -> Key<rdma_cm_id> {
        Key::given(self.0.0.listen_id).unwrap_or(self.0.0.id.into())
    }
}

impl Adapter {
    pub fn create_event_channel(&mut self) -> Outcome<Key<rdma_event_channel>> {
        let events = Channel::new()?;
        let shown = Shown::new(rdma_event_channel {
            fd: events.descriptor(),
        });
        Ok(self
            .manager
            .channels
            .add(shown.key(), EventChannel { shown, events }))
    }

    pub fn destroy_event_channel(&mut self, key: Key<rdma_event_channel>) -> Outcome {
        let closed = self.manager.channels.remove(key)?;
        self.manager.closed_channel = Some((closed.shown.key(), Instant::now()));
        Ok(())
    }

    pub(super) fn channel_or_own(
        &mut self,
        given: Option<Key<rdma_event_channel>>,
    ) -> Outcome<Key<rdma_event_channel>> {
        match given {
            Some(key) => self.manager.channels.get(key).map(|_| key),
            None => self.create_event_channel(),
        }
    }

    pub(super) fn announce(&mut self, event: Event) {
        if let Some(id) = self.manager.ids.find(event.owner())
            && let Some(channel) = self.manager.channels.find(id.shown.channel)
        {
            id.queued += 1;
            channel.events.push(event);
        }
    }

    pub(super) fn withdraw_events(&mut self, key: Key<rdma_cm_id>) -> Outcome<VecDeque<Event>> {
        let id = self.manager.ids.get(key)?;
        let has_any = std::mem::take(&mut id.queued) > 0;
        let channel = self
            .manager
            .channels
            .find(id.shown.channel)
            .filter(|_| has_any);
        Ok(channel.map_or_else(VecDeque::new, |it| {
            it.events.withdraw(|event| event.owner() == key)
        }))
    }

    /// `None` if the channel has only just been destroyed.
    pub fn next_manager_event(
        &mut self,
        key: Key<rdma_event_channel>,
    ) -> Outcome<Option<Next<Key<rdma_cm_event>>>> {
        let is_just_closed = |(closed, at): (_, Instant)| closed == key && at.elapsed() < GRACE;
        if self.manager.channels.find(key).is_none()
            && self.manager.closed_channel.is_some_and(is_just_closed)
        {
            return Ok(None);
        }
        self.take_event(key).map(Some)
    }

    fn take_event(
        &mut self,
        channel: Key<rdma_event_channel>,
    ) -> Outcome<Next<Key<rdma_cm_event>>> {
        let event = match self.manager.channels.get(channel)?.events.pop() {
            Ok(event) => event,
            Err(descriptor) => return Ok(Err(descriptor)),
        };
        let owner = self.manager.ids.get(event.owner())?;
        owner.queued -= 1;
        if let Some(request) = event.request() {
            // It takes after its listener as that is now.
            let (context, channel) = (
                owner.shown.context,
                (!owner.is_synchronous).then_some(channel),
            );
            self.manager.ids.get(request)?.shown.context = context;
            self.migrate_id(request, channel)?;
        }
        self.expect_acknowledgement(event.owner().0);
        Ok(Ok(self.manager.taken.add(event.0.key(), event)))
    }

    pub fn acknowledge_event(&mut self, key: Key<rdma_cm_event>) -> Outcome {
        let event = self.manager.taken.remove(key)?;
        self.acknowledge(event.owner().0, 1)
    }

    /// Acknowledges the event that a synchronous id keeps from its last call.
    pub fn drop_kept_event(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let kept = std::mem::take(&mut self.manager.ids.get(key)?.shown.event);
        match self.manager.taken.find(kept) {
            Some(_) => self.acknowledge_event(kept.into()),
            None => Ok(()),
        }
    }

    /// Without a channel it becomes synchronous.
    pub fn migrate_id(
        &mut self,
        key: Key<rdma_cm_id>,
        channel: Option<Key<rdma_event_channel>>,
    ) -> Outcome {
        let id = self.manager.ids.get(key)?;
        let (old, was_synchronous) = (Key::from(id.shown.channel), id.is_synchronous);
        require!(
            channel.is_some() || !was_synchronous,
            "the id is synchronous already"
        );
        if channel == Some(old) {
            return Ok(());
        }
        let new = self.channel_or_own(channel)?;
        let events = self.withdraw_events(key)?;
        let id = self.manager.ids.get(key)?;
        (id.shown.channel, id.is_synchronous) = (new.pointer(), channel.is_none());
        events.into_iter().for_each(|event| self.announce(event));
        if was_synchronous {
            self.drop_kept_event(key)?;
            self.destroy_event_channel(old)?;
        }
        Ok(())
    }

    /// Ends a call as its event says, if the id is synchronous. Until that comes, returns where to wait.
    pub fn conclude(&mut self, key: Key<rdma_cm_id>) -> Outcome<Option<RawFd>> {
        if !self.manager.ids.get(key)?.is_synchronous {
            return Ok(None);
        }
        self.drop_kept_event(key)?;
        let id = self.manager.ids.get(key)?;
        let is_due = matches!(
            id.step,
            Step::Connecting | Step::Accepted | Step::Disconnecting
        );
        let channel = id.shown.channel.into();
        let event = match self.take_event(channel)? {
            Ok(event) => event,
            Err(descriptor) => return Ok(is_due.then_some(descriptor)),
        };
        self.manager.ids.get(key)?.shown.event = event.pointer();
        match self.manager.taken.get(event)?.0.0 {
            rdma_cm_event { status: 0, .. } => Ok(None),
            rdma_cm_event {
                status: status @ -4095..0,
                event,
                ..
            } if event != RDMA_CM_EVENT_REJECTED => Err(Errno::from_raw_os_error(-status).into()),
            _ => Err(Errno::CONNREFUSED.into()),
        }
    }

    /// The next request of a synchronous listener, with its queue pair if the listener has a template.
    pub fn next_request(&mut self, key: Key<rdma_cm_id>) -> Outcome<Next<Key<rdma_cm_id>>> {
        let listener = self
            .manager
            .ids
            .get(key)?
            .expect(&[Step::Listening], "after rdma_listen")?;
        require!(
            listener.is_synchronous,
            "the listener has an event channel, which brings its requests"
        );
        let (fields, template) = (*listener.shown, listener.template.as_deref().copied());
        let event = match self.take_event(fields.channel.into())? {
            Ok(event) => event,
            Err(descriptor) => return Ok(Err(descriptor)),
        };
        let Some(request) = self.manager.taken.get(event)?.request() else {
            self.acknowledge_event(event)?;
            return Err(Errno::IO.into());
        };
        self.manager.ids.get(request)?.shown.event = event.pointer();
        if let Some(Err(failure)) =
            template.map(|it| self.create_id_pair(request, &mut extended(&it, fields.pd)))
        {
            self.drop_kept_event(request)?;
            self.destroy_id(request)?;
            return Err(failure);
        }
        Ok(Ok(request))
    }
}
