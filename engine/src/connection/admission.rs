//! Deciding whether an operation may be posted. Whatever passes here, the device accepts.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use anyrdma_core::provider::WorkRequest;
use anyrdma_core::{
    ConnectionInfo, Domain, Error, ErrorKind, Feature, Memory, OperationKind, Pool, RemoteMemory,
    Result, Roles, Side, Step, Token,
};

use super::{Connection, State};
use crate::context::Context;
use crate::provider::{Batch, ScatterEntry};
use crate::settings::invalid;

const STEP: Step = Step::Post;

/// A request, with its own kind beside it. Where that is a constant, so is all that follows from it.
#[derive(Clone, Copy)]
pub(super) struct Typed<'a>(pub(super) OperationKind, pub(super) &'a WorkRequest);

impl Typed<'_> {
    #[inline(always)]
    pub(super) fn takes_credit(self) -> bool {
        self.0 == OperationKind::Send || self.immediate.is_some()
    }
}

impl Deref for Typed<'_> {
    type Target = WorkRequest;

    #[inline(always)]
    fn deref(&self) -> &WorkRequest {
        self.1
    }
}

/// What checking an operation has found out.
#[derive(Clone, Copy)]
pub(super) struct Admitted {
    /// The bytes that it moves.
    pub(super) length: u32,
    /// The length of its scatter list.
    pub(super) entries: usize,
    /// Whether any of that is external memory.
    pub(super) is_external: bool,
}

/// Appends the scatter list of the first `most` bytes of `memory`. Returns how many entries that is,
/// the size of the whole, and whether any of it is external.
#[inline(always)]
pub(crate) fn list(
    batch: &mut Batch,
    memory: &Memory,
    (domain, roles): (&Domain, Roles),
    mut most: usize,
) -> Result<(usize, usize, bool)> {
    let (mut entries, mut is_external) = (0, false);
    let size = memory.each_segment(
        domain,
        roles,
        #[inline(always)]
        |segment| {
            let length = segment.span.len().min(most);
            if length > 0 {
                (most, entries) = (most - length, entries + 1);
                is_external |= segment.is_external;
                batch.entries.push(ScatterEntry {
                    length: length as u32,
                    ..segment.into()
                });
            }
        },
    );
    Ok((entries, size?, is_external))
}

impl Context {
    #[inline(always)]
    pub(super) fn batch(&mut self, kind: OperationKind) -> &mut Batch {
        match kind {
            OperationKind::Receive => &mut self.receives,
            _ => &mut self.sends,
        }
    }
}

impl Connection {
    /// Puts an operation in the next place of its queue, checks it, and appends its scatter list to the
    /// batch. Inlined where the operation is made, this keeps only the checks that can concern it.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        context: &mut Context,
        token: Token,
        request: Typed<'_>,
        memory: ManuallyDrop<Memory>,
    ) -> Result<Admitted> {
        let (kind, remote, is_datagram) = (request.0, request.remote.len(), self.is_datagram());
        let (in_step, most) = match kind {
            OperationKind::Receive => (
                (State::Prepared..State::Ending).contains(&self.state),
                self.largest_message as usize,
            ),
            OperationKind::Read => (self.state == State::Live, remote),
            _ => (self.state == State::Live, usize::MAX),
        };
        let is_unusual = has_extras(&request) || self.options.raw_queues || is_datagram;
        let checked = match in_step && !is_unusual && kind != OperationKind::Grant {
            true => Ok(()),
            false => self.check_extras(context, &{ *request }, in_step),
        };
        let (info, queue) = match kind {
            OperationKind::Receive => (&*self.info, &mut self.receives),
            _ => (&*self.info, &mut self.sends.work),
        };
        let entry = queue.reserve(token, kind, memory);
        checked?;
        let Some(domain) = &info.domain else {
            return Err(self.out_of_step(STEP));
        };
        let (entries, size, is_external) = list(
            context.batch(kind),
            &entry.memory,
            (domain, request.roles_as(kind)),
            most,
        )?;
        let (limits, granted) = (&info.capabilities.limits, &info.granted);
        if entries > 1 && entries > granted.segments && kind != OperationKind::Read {
            return Err(too_many_segments(entries, granted.segments));
        }
        let length = match kind {
            OperationKind::Send if is_datagram => {
                at_most("the datagram", size, limits.datagram_size)
            }
            OperationKind::Send if size > limits.message_size => Err(message_too_large(info, size)),
            OperationKind::Send => Ok(size),
            OperationKind::Receive if self.share.is_some() => {
                let message = "this connection draws on shared receives; post to those";
                Err(invalid(STEP, message))
            }
            OperationKind::Receive => at_least_receive_size(size, granted.receive_size),
            OperationKind::Write if size > remote => Err(overrun("WRITE", size, "target", remote)),
            OperationKind::Write => at_most("the WRITE", size, limits.transfer_size),
            OperationKind::Read if remote > size => Err(overrun("READ", remote, "sink", size)),
            OperationKind::Read => check_read_depth(info)
                .and_then(|()| at_most("the READ", remote, limits.transfer_size)),
            OperationKind::Atomic => admit_atomic(info, request.remote, &mut self.sends.results),
            // A grant tells its length when it is made.
            _ => Ok(0),
        }? as u32;
        entry.length = length;
        Ok(Admitted {
            length,
            entries,
            is_external,
        })
    }

    #[cold]
    fn check_extras(
        &self,
        context: &mut Context,
        request: &WorkRequest,
        in_step: bool,
    ) -> Result<()> {
        use OperationKind::{Grant, Receive, Send, Write};
        let domain = (self.info.domain.as_ref().filter(|_| in_step))
            .ok_or_else(|| self.out_of_step(STEP))?;
        let (kind, capabilities) = (request.kind, &self.info.capabilities);
        if self.options.raw_queues {
            return Err(invalid(
                STEP,
                "the queues of this connection are the caller's to post on",
            ));
        }
        if self.is_datagram() && (!matches!(kind, Send | Receive) || request.invalidate.is_some()) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                STEP,
                "a datagram endpoint can only send and receive",
            ));
        }
        if request.immediate.is_some() {
            let feature = match kind {
                Write => Feature::WriteImmediate,
                _ => Feature::Immediate,
            };
            capabilities.require(feature, STEP)?;
            if !matches!(kind, Send | Write) {
                return Err(invalid(
                    STEP,
                    format!("a {kind} cannot carry immediate data"),
                ));
            }
        }
        if request.invalidate.is_some() {
            capabilities.require(Feature::RemoteInvalidation, STEP)?;
            if kind != Send || request.immediate.is_some() {
                return Err(invalid(
                    STEP,
                    "only a send without immediate data can invalidate a key",
                ));
            }
        }
        if request.solicited && !Typed(kind, request).takes_credit() {
            return Err(invalid(
                STEP,
                "only a send, or a WRITE with immediate data, can be solicited",
            ));
        }
        let is_datagram = kind == Send && self.is_datagram();
        match request.peer {
            Some(_) if !is_datagram => {
                Err(invalid(STEP, "only a datagram can be addressed to a peer"))
            }
            Some(peer) if !context.provider.reaches_peer(self.link, peer)? => Err(invalid(
                STEP,
                "the peer is not among this endpoint's last 4,096 senders",
            )),
            None if is_datagram && self.info.side == Side::Passive => {
                Err(invalid(STEP, "a service's datagram needs a peer")
                    .with_fix("address it to the sender of one received"))
            }
            _ if kind == Grant => domain.check_grant(request.roles),
            _ => Ok(()),
        }
    }

    /// Fails unless the queues can take so many more. `impatience` is the number of credits that
    /// must be there at once, if the caller will not wait.
    #[inline(always)]
    pub(super) fn make_room(
        &mut self,
        (sends, receives): (usize, usize),
        impatience: Option<usize>,
    ) -> Result<()> {
        let granted = &self.info.granted;
        if receives > 0 && self.receives.unfinished() + receives > granted.receive_depth {
            return Err(full("receive", receives, granted.receive_depth));
        }
        if sends > 0 && self.sends.len() + sends > granted.send_depth {
            let depth = granted.send_depth;
            if sends <= depth {
                self.await_room(sends);
            }
            return Err(full("send", sends, depth));
        }
        if let Some(credits) = impatience.filter(|_| sends > 0)
            && !self.could_start(credits)
        {
            self.await_room(sends);
            self.sends.credits_wanted = Some(credits);
            return Err(Error::new(
                ErrorKind::WouldBlock,
                STEP,
                "the peer is not ready for it yet",
            ));
        }
        Ok(())
    }

    fn await_room(&mut self, sends: usize) {
        let least = if self.refused {
            self.sends.room_wanted
        } else {
            sends
        };
        (self.refused, self.sends.room_wanted) = (true, sends.min(least));
    }

    /// Whether work that needs `credits` could start now. The peer can add credits at any moment, so
    /// one look decides both this and whether to watch for more.
    fn could_start(&mut self, credits: usize) -> bool {
        let short = self.credits(credits) < credits;
        self.sends.lacks_credits |= short;
        if short {
            self.count_credit_wait();
        }
        !short && !self.muted && self.sends.all_started()
    }

    /// Tells a caller who was refused that the same post would now pass.
    pub(super) fn report_writable(&mut self, context: &mut Context) {
        if !self.refused || self.sends.len() + self.sends.room_wanted > self.info.granted.send_depth
        {
            return;
        }
        if self
            .sends
            .credits_wanted
            .is_some_and(|wanted| !self.could_start(wanted))
        {
            return;
        }
        self.announce_writable(context);
    }

    pub(super) fn announce_writable(&mut self, context: &mut Context) {
        (self.refused, self.refused_since) = (false, None);
        self.sends.credits_wanted = None;
        self.is_writable = true;
        self.note_news(context);
    }

    /// Whether to report that now, behind the completions that made the room.
    #[inline(always)]
    pub(crate) fn take_writable(&mut self) -> bool {
        self.is_writable && std::mem::take(&mut self.is_writable) && self.state < State::Ending
    }
}

/// Whether it has any of the details that only some sends and WRITEs can carry.
#[inline]
pub(crate) fn has_extras(request: &WorkRequest) -> bool {
    request.immediate.is_some()
        || request.invalidate.is_some()
        || request.peer.is_some()
        || request.solicited
}

#[inline]
fn at_most(what: &str, length: usize, limit: usize) -> Result<usize> {
    #[cold]
    fn too_large(what: &str, length: usize, limit: usize) -> Error {
        Error::too_large(STEP, what, format_args!("{length} bytes"), limit)
    }
    if length > limit {
        return Err(too_large(what, length, limit));
    }
    Ok(length)
}

#[inline]
pub(crate) fn at_least_receive_size(length: usize, size: usize) -> Result<usize> {
    #[cold]
    fn too_small(length: usize, size: usize) -> Error {
        let message =
            format!("the receive has room for {length} bytes, below the receive size of {size}");
        invalid(STEP, message)
    }
    if length < size {
        return Err(too_small(length, size));
    }
    at_most("the receive", length, u32::MAX as usize)
}

#[cold]
fn overrun(operation: &str, length: usize, place: &str, room: usize) -> Error {
    invalid(
        STEP,
        format!("a {operation} of {length} bytes does not fit its {place} of {room}"),
    )
}

#[cold]
fn too_many_segments(count: usize, limit: usize) -> Error {
    Error::too_large(STEP, "the number of segments", count, limit)
        .with_fix("raise the segments option")
}

#[cold]
fn full(queue: &str, count: usize, depth: usize) -> Error {
    if count > depth {
        Error::too_large(
            STEP,
            &format!("the batch's share of the {queue} queue"),
            count,
            depth,
        )
    } else {
        Error::new(
            ErrorKind::WouldBlock,
            STEP,
            format!("the {queue} queue is full, at its depth of {depth}"),
        )
    }
}

fn admit_atomic(
    info: &ConnectionInfo,
    target: RemoteMemory,
    results: &mut Option<Pool>,
) -> Result<usize> {
    const SIZE: usize = size_of::<u64>();
    info.capabilities.require(Feature::Atomics, STEP)?;
    check_read_depth(info)?;

    if target.len() < SIZE || !target.address().is_multiple_of(SIZE as u64) {
        let (length, address) = (target.len(), target.address());
        return Err(invalid(
            STEP,
            format!("an atomic needs 8 aligned bytes, not {length} at {address:#x}"),
        ));
    }
    if results.is_none() {
        let (domain, depth) = (info.domain()?, info.granted.send_depth);
        *results = Some(Pool::new(domain, depth, SIZE, Roles::RECEIVE)?);
    }
    Ok(SIZE)
}

#[inline]
fn check_read_depth(info: &ConnectionInfo) -> Result<()> {
    match info.granted.outbound_reads {
        0 => Err(Error::new(
            ErrorKind::Unsupported,
            STEP,
            "the two ends agreed on a read depth of 0",
        )),
        _ => Ok(()),
    }
}

#[cold]
fn message_too_large(info: &ConnectionInfo, length: usize) -> Error {
    let error = Error::too_large(
        STEP,
        "the message",
        format_args!("{length} bytes"),
        info.capabilities.limits.message_size,
    );
    if info.negotiated {
        error.with_fix("send less, or raise the peer's receive_size")
    } else {
        error
    }
}
