//! Turning the send queue's operations into work requests, and giving those to the provider.

use anyrdma_core::provider::WorkRequest;
use anyrdma_core::{
    Feature, Grant, Memory, OperationKind, Pool, Result, Roles, Support, Transport,
};

use super::Connection;
use super::admission::{Admitted, Typed, list};
use super::control::Control;
use super::sends::is_one_way;
use crate::context::Context;
use crate::provider::{Action, Detail, Flags, Purpose, Urgency, WorkId};

impl Connection {
    /// Takes the operation that was just posted, whose scatter list is the last in the batch.
    #[inline(always)]
    pub(super) fn start_or_queue(
        &mut self,
        context: &mut Context,
        request: Typed<'_>,
        admitted: Admitted,
    ) {
        let is_listed = !matches!(request.0, OperationKind::Atomic | OperationKind::Grant);
        if !(is_listed && self.sends.all_started() && self.can_start(request)) {
            let entries = &mut context.sends.entries;
            entries.truncate(entries.len() - admitted.entries);
        } else if self.start(context, request, admitted) {
            return;
        }
        std::hint::cold_path();
        self.sends.wait(&{ *request });
    }

    /// Starts the operations that wait, until one cannot.
    pub(super) fn start_waiting(&mut self, context: &mut Context) -> Result<()> {
        (self.sends.lacks_credits, self.sends.lacks_welcome) = (false, false);
        while let Some(request) = self.sends.waiting.front().copied()
            && self.can_start(Typed(request.kind, &request))
            && let Some(entry) = self.sends.work.get(self.sends.started)
        {
            if request.kind == OperationKind::Grant {
                self.start_grant(context, request.roles)?;
            } else {
                let (domain, batch) = (self.info.domain()?, &mut context.sends);
                let (mut roles, length) = (request.roles, entry.length);
                if request.kind == OperationKind::Atomic {
                    let result = self.sends.results.as_mut().and_then(Pool::take);
                    (entry.memory, roles) =
                        (result.map_or(Memory::None, Memory::from), Roles::RECEIVE);
                }
                let (entries, _, is_external) =
                    list(batch, &entry.memory, (domain, roles), length as usize)?;
                if !self.start(
                    context,
                    Typed(request.kind, &request),
                    Admitted {
                        length,
                        entries,
                        is_external,
                    },
                ) {
                    break;
                }
            }
            self.sends.waiting.pop_front();
        }
        if self.sends.lacks_credits {
            self.count_credit_wait();
        }
        Ok(())
    }

    /// Gives the batch to the provider.
    #[inline(always)]
    pub(super) fn post_sends(&mut self, context: &mut Context, urgency: Urgency) -> Result<()> {
        let Context {
            provider,
            sends,
            notices,
            ..
        } = context;
        if sends.is_empty() {
            return Ok(());
        }
        sends.signal_last();
        // SAFETY: the send queue holds each operation's memory until its completion or the link's
        // release. The control block outlives the link, and each kind of its work has bytes of its own.
        // Only fences share theirs, as a link's READs may, and nothing looks at those.
        let posted = unsafe { provider.post_send(self.link, sends, urgency, notices) };
        sends.clear();
        posted
    }

    /// Counts the message that is next to start, whether it is queued or was refused, once.
    pub(super) fn count_credit_wait(&mut self) {
        self.tally.waits_for_credit(self.sends.next_to_start());
    }

    /// Whether the next operation in turn can start.
    #[inline(always)]
    fn can_start(&mut self, request: Typed<'_>) -> bool {
        let is_fenced = request.fenced
            && self.sends.segments_started == 0
            && self.sends.reading > 0
            && !self.device_fences(request.0);
        let is_full = self.sends.in_device() >= self.info.granted.send_depth;
        if self.muted || self.teardown.is_failing() || is_full || is_fenced {
            return false;
        }
        if let Some(control) = self.fence_for(request) {
            self.sends.lacks_welcome = !control.channel.knows_peer();
            return !self.sends.lacks_welcome;
        }
        if request.takes_credit() && self.credits(1) == 0 {
            self.sends.lacks_credits = true;
            return false;
        }
        true
    }

    /// The channel whose fence goes in place of this request, and proves as much. Any iWARP peer may
    /// be siw, which ends the connection if a READ of no bytes comes while it is sending.
    #[inline(always)]
    fn fence_for(&self, request: Typed<'_>) -> Option<&Control> {
        let is_at_risk = request.0 == OperationKind::Read
            && request.remote.is_empty()
            && matches!(self.id.transport(), Transport::Iwarp | Transport::UserIwarp);
        self.control.as_deref().filter(|_| is_at_risk)
    }

    #[inline]
    fn device_fences(&self, kind: OperationKind) -> bool {
        kind != OperationKind::Grant
            && *self.info.capabilities.support(Feature::Fence) == Support::Native
    }

    #[inline(always)]
    fn next_id(&self) -> WorkId {
        Purpose::Operation(self.sends.next_to_start()).on(self.link)
    }

    /// Adds the next operation, whose scatter list is the last, to the batch. Returns whether there was
    /// room for all of it.
    #[inline(always)]
    fn start(&mut self, context: &mut Context, request: Typed<'_>, admitted: Admitted) -> bool {
        let Typed(
            kind,
            &WorkRequest {
                remote,
                immediate,
                invalidate,
                peer,
                ..
            },
        ) = request;
        let mut flags = Flags::empty();
        flags.set(Flags::FENCED, request.fenced && self.device_fences(kind));
        flags.set(Flags::SOLICITED, request.solicited);
        if let Some((source, sink)) = self.fence_for(request).and_then(Control::fence) {
            let mut fence = *request;
            fence.remote = source;
            context.sends.entries.push(sink);
            return self.start_reading(context, &fence, flags, 1);
        }
        if !is_one_way(kind) {
            return self.start_reading(context, &{ *request }, flags, admitted.entries);
        }
        let is_small = (1..=self.info.granted.inline_data).contains(&(admitted.length as usize));
        // The processor copies inline data, and may not be able to read external memory.
        flags.set(Flags::INLINE, is_small && !admitted.is_external);
        let action = match kind {
            OperationKind::Write => Action::Write {
                target: remote,
                immediate,
            },
            _ => Action::Send {
                immediate,
                invalidate,
                peer,
            },
        };
        context
            .sends
            .push(self.next_id(), action, flags, admitted.entries);
        self.sends.started += 1;
        if request.takes_credit()
            && let Some(control) = &mut self.control
        {
            control.channel.sent();
        }
        true
    }

    /// Starts an atomic, or as much of a READ as there is room for, in pieces that the device can scatter.
    fn start_reading(
        &mut self,
        context: &mut Context,
        request: &WorkRequest,
        mut flags: Flags,
        entries: usize,
    ) -> bool {
        let (id, granted, batch) = (self.next_id(), &self.info.granted, &mut context.sends);
        let width = (self.info.capabilities.limits.read_segments).clamp(1, granted.segments);
        let (sends, mut next) = (&mut self.sends, batch.entries.len() - entries);
        let done = batch.entries.drain(next..next + sends.segments_started);
        let mut offset = done.map(|entry| entry.length as usize).sum::<usize>();
        sends.unordered += usize::from(offset == 0);
        while sends.in_device() < granted.send_depth {
            let piece = &batch.entries[next..batch.entries.len().min(next + width)];
            let count = piece.len();
            let rest = request.remote.slice(offset..).unwrap_or(request.remote);
            let action = (request.atomic).map_or(Action::Read(rest), |it| Action::Atomic(rest, it));
            flags.set(Flags::FENCED, flags.contains(Flags::FENCED) && offset == 0);
            offset += piece
                .iter()
                .map(|entry| entry.length as usize)
                .sum::<usize>();
            batch.push(id, action, flags | Flags::SIGNALLED, count);
            (next, sends.reading) = (next + count, sends.reading + 1);
            (sends.work.get(sends.started).into_iter()).for_each(|entry| entry.requests += 1);
            if next == batch.entries.len() {
                (sends.started, sends.segments_started) = (sends.started + 1, 0);
                return true;
            }
            sends.segments_started += count;
            sends.extra_requests += 1;
        }
        batch.entries.truncate(next);
        false
    }

    /// A grant that cannot be made fails by itself, and leaves the connection alone.
    fn start_grant(&mut self, context: &mut Context, roles: Roles) -> Result<()> {
        // A bind goes in a call of its own, which must not overtake the batch.
        self.post_sends(context, Urgency::Now)?;
        let (id, domain) = (self.next_id(), self.info.domain()?);
        let Some(entry) = self.sends.work.get(self.sends.started) else {
            return Ok(());
        };
        let buffer = std::mem::take(&mut entry.memory).into_buffer()?;
        let windows = self.info.capabilities.supports(Feature::MemoryWindows) && !buffer.is_empty();
        let granted = match buffer.registration(domain, roles).filter(|_| windows) {
            None => domain
                .grant(buffer, roles)
                .map_err(|no| (no.error, no.value)),
            Some(region) => {
                let window = (&buffer, region, domain.rights(roles));
                // SAFETY: the grant holds the buffer until the window is closed.
                match unsafe { context.provider.bind_window(id, window) } {
                    Ok(window) => {
                        entry.requests = 1;
                        Ok(Grant::new(buffer, Some(window)))
                    }
                    Err(error) => Err((error, buffer)),
                }
            }
        };
        match granted {
            Ok(grant) => {
                (entry.outcome, entry.memory) = (Ok(Detail::Granted(grant.len())), grant.into())
            }
            Err((error, buffer)) => {
                entry.memory = buffer.into();
                self.tally.fail(entry, &error);
            }
        }
        self.sends.started += 1;
        self.sends.unordered += 1;
        self.sends.retire();
        self.note_completions(context);
        Ok(())
    }
}
