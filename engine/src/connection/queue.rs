//! The one data path: every operation is posted, and every completion taken, through a [`Queue`].

use std::mem::{self, ManuallyDrop};

use anyrdma_core::{
    Completion, ConnectionInfo, Event, Memory, Operation, OperationKind, Pool, Refused, Result,
    Token, Transfer,
};

use super::admission::Typed;
use super::work_queue::Entry;

use super::Connection;
use super::sends::is_one_way;
use crate::context::Context;
use crate::provider::{Detail, Purpose};

/// One connection's send and receive queues, borrowed for a batch of work.
///
/// What is posted goes to the device together, when the borrow ends. A run of sends and WRITEs then
/// costs the device one completion, though each still gets its own here.
#[doc(alias("ibv_qp", "queue pair"))]
pub struct Queue<'a> {
    pub(crate) connection: &'a mut Connection,
    pub(crate) context: &'a mut Context,
    /// Whether anything was posted, or refused.
    is_used: bool,
}

/// An operation that has ended: a [`Completion`] in fewer bytes.
#[derive(Debug)]
pub struct Finished {
    /// The name it was posted under.
    pub token: Token,
    /// What it was.
    pub kind: OperationKind,
    /// Its memory. After a receive, each buffer's length is what arrived in it.
    pub memory: Memory,
    length: u32,
    outcome: Result<Detail>,
}

impl<'a> Queue<'a> {
    #[inline(always)]
    pub(crate) fn new(connection: &'a mut Connection, context: &'a mut Context) -> Self {
        Self {
            connection,
            context,
            is_used: false,
        }
    }

    /// What is known of the connection.
    #[inline]
    pub fn info(&self) -> &ConnectionInfo {
        &self.connection.info
    }

    /// Starts an operation, as [`Backend::post`](anyrdma_core::Backend::post) does.
    #[inline(always)]
    pub fn post(&mut self, token: Token, operation: Operation) -> Result<(), Refused<Operation>> {
        // What no unwinding has to drop can stay in registers. Once it is posted, it has no memory.
        let mut operation = ManuallyDrop::new(operation);
        let posted = self.post_kind(operation.kind(), token, &mut operation);
        posted.map_err(|error| Refused::new(error, ManuallyDrop::into_inner(operation)))
    }

    /// As [`post`](Self::post), for a caller that does not know the kind. It takes the memory.
    #[doc(hidden)]
    #[inline(always)]
    pub fn post_any(&mut self, token: Token, operation: &mut Operation) -> Result<()> {
        use OperationKind::{Receive, Send, Write};
        // The commonest get code of their own, without the others' checks.
        match operation.kind() {
            Send => self.post_kind(Send, token, operation),
            Receive => self.post_kind(Receive, token, operation),
            Write => self.post_kind(Write, token, operation),
            other => self.post_kind(other, token, operation),
        }
    }

    #[inline(always)]
    fn post_kind(
        &mut self,
        kind: OperationKind,
        token: Token,
        operation: &mut Operation,
    ) -> Result<()> {
        let (connection, context) = (&mut *self.connection, &mut *self.context);
        let (request, memory) = operation.parts_mut();
        let (request, listed) = (Typed(kind, request), context.batch(kind).entries.len());
        self.is_used = true;
        let is_receive = kind == OperationKind::Receive;
        let impatience = (request.without_waiting).then(|| usize::from(request.takes_credit()));
        let counts = (usize::from(!is_receive), usize::from(is_receive));
        let admitted = connection.admit(
            context,
            token,
            request,
            ManuallyDrop::new(mem::take(memory)),
        );
        match admitted.and_then(|it| connection.make_room(counts, impatience).map(|()| it)) {
            Ok(admitted) if is_receive => {
                connection.receives.commit();
                (context.receives)
                    .push_receive(Purpose::Receive.on(connection.link), admitted.entries);
            }
            Ok(admitted) => {
                connection.sends.work.commit();
                connection.tally.add(kind, admitted.length);
                connection.start_or_queue(context, request, admitted);
            }
            Err(error) => {
                std::hint::cold_path();
                mem::forget(mem::replace(
                    memory,
                    connection.take_back(context, kind, listed),
                ));
                return Err(error.on(connection.id.transport()));
            }
        }
        Ok(())
    }

    /// Starts all the operations, leaving `batch` empty, or none, leaving it as it was.
    pub fn post_batch(&mut self, batch: &mut Vec<(Token, Operation)>) -> Result<()> {
        let (connection, context) = (&mut *self.connection, &mut *self.context);
        self.is_used = true;
        let (mut receives, mut credits, mut impatience) = (0, 0, None);
        let transport = connection.id.transport();
        for (place, (token, operation)) in batch.iter_mut().enumerate() {
            let (request, memory) = operation.parts_mut();
            let (request, listed) = (
                Typed(request.kind, request),
                context.batch(request.kind).entries.len(),
            );
            let admitted = connection.admit(
                context,
                *token,
                request,
                ManuallyDrop::new(mem::take(memory)),
            );
            *memory = connection.take_back(context, request.kind, listed);
            let about = format_args!("operation {place} of the batch");
            admitted.map_err(|error| error.about(about).on(transport))?;
            receives += usize::from(request.kind == OperationKind::Receive);
            credits += usize::from(request.takes_credit());
            // The peer announces more only as credits run out, so a batch cannot wait for all its own.
            if request.without_waiting {
                impatience = Some(credits.min(1));
            }
        }
        let counts = (batch.len() - receives, receives);
        (connection.make_room(counts, impatience)).map_err(|error| error.on(transport))?;
        // Each has just passed, so none is refused now.
        (batch.drain(..))
            .try_for_each(|(token, operation)| self.post_any(token, &mut operation.waiting()))
    }

    /// The next operation that has ended: first those of the send queue, and then the receives, each in
    /// the order posted.
    #[inline(always)]
    pub fn completion(&mut self) -> Option<Finished> {
        let entry = self.connection.take()?;
        Some(Finished {
            token: entry.token,
            kind: entry.kind,
            memory: mem::take(&mut entry.memory),
            length: entry.length,
            outcome: mem::replace(&mut entry.outcome, Ok(Detail::None)),
        })
    }

    /// Puts back the buffers of the operations that are next to be taken, for as long as those are sends
    /// and WRITEs of one buffer that have succeeded. Returns how many that was.
    #[inline(always)]
    pub fn recycle(&mut self, pool: &mut Pool) -> usize {
        let (work, mut count) = (&mut self.connection.sends.work, 0);
        while let Some(entry) = work.take_if(|entry| {
            is_one_way(entry.kind)
                && entry.outcome.is_ok()
                && matches!(entry.memory, Memory::Buffer(_))
        }) {
            pool.put_from(&mut entry.memory);
            count += 1;
        }
        count
    }

    /// For a caller that wants no memory back. Takes up to `most` completions, for as long as they are
    /// plain successes with one buffer or sink, and shows `each` their tokens, kinds and lengths.
    #[doc(hidden)]
    #[inline(always)]
    pub fn take_plain(&mut self, most: usize, mut each: impl FnMut(Token, OperationKind, usize)) {
        let sends = &mut self.connection.sends.work;
        let work = match sends.has_finished() {
            true => sends,
            false => &mut self.connection.receives,
        };
        work.take_while(
            most,
            #[inline(always)]
            |entry| {
                let is_plain = (matches!(entry.outcome, Ok(Detail::None))
                    & (entry.token != Token::RECEIVE))
                    && entry.memory.drop_exclusive();
                if is_plain {
                    each(entry.token, entry.kind, entry.length as usize);
                }
                is_plain
            },
        );
    }

    /// Appends every completion that is left to `events`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn report(&mut self, events: &mut Vec<Event>) {
        let id = self.connection.id;
        while let Some(entry) = self.connection.take() {
            // It is made where it will lie, and filled in there, so that nothing is copied twice.
            let (token, kind, plain) =
                (entry.token, entry.kind, Transfer::of(entry.length as usize));

            let event =
                || Event::Completed(Completion::new(id, token, kind, Ok(plain), Memory::None));
            events.extend(std::iter::once_with(event));
            if let Some(Event::Completed(completion)) = events.last_mut() {
                mem::forget(mem::replace(
                    &mut completion.memory,
                    mem::take(&mut entry.memory),
                ));
                if !matches!(entry.outcome, Ok(Detail::None)) {
                    let outcome = mem::replace(&mut entry.outcome, Ok(Detail::None));
                    completion.result = outcome.map(|detail| detail.transfer(entry.length));
                }
            }
        }
    }
}

impl Drop for Queue<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_used {
            self.connection.submit(self.context);
        }
    }
}

impl Finished {
    /// What it did, or why the connection ended first. A failed operation may have taken effect.
    #[inline(always)]
    pub fn result(&self) -> Result<Transfer> {
        match &self.outcome {
            Ok(detail) => Ok(detail.transfer(self.length)),
            Err(error) => Err(error.clone()),
        }
    }
}

impl Connection {
    #[inline(always)]
    fn take(&mut self) -> Option<&mut Entry> {
        match self.sends.work.has_finished() {
            true => self.sends.work.take_if(|_| true),
            false => self.receives.take_if(|_| true),
        }
    }

    /// Gives up the operation that was put in the next place, and its scatter list from `listed` on.
    fn take_back(&mut self, context: &mut Context, kind: OperationKind, listed: usize) -> Memory {
        context.batch(kind).entries.truncate(listed);
        let queue = match kind {
            OperationKind::Receive => &mut self.receives,
            _ => &mut self.sends.work,
        };
        mem::take(&mut queue.at(queue.posted).memory)
    }
}
