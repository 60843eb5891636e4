//! Events behind a descriptor that is readable while there are any.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::net::{self, RecvFlags, SendFlags};

use crate::failure::Outcome;

/// It is a socket so that a thread can wait by peeking, which blocks, is interrupted and is cancelled just
/// as a read of the kernel's descriptor is.
pub struct Channel<T> {
    events: VecDeque<T>,
    reader: UnixStream,
    writer: UnixStream,
}

/// The oldest event, or the descriptor on which to wait for one.
pub type Next<T> = Result<T, RawFd>;

impl<T> Channel<T> {
    pub fn new() -> Outcome<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self {
            events: VecDeque::new(),
            reader,
            writer,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    /// Each event is a new edge for epoll, unless the socket is full of earlier ones.
    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        let _ = net::send(
            &self.writer,
            &[0],
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        );
    }

    pub fn pop(&mut self) -> Next<T> {
        let event = self.events.pop_front().ok_or(self.descriptor())?;
        self.silence_if_empty();
        Ok(event)
    }

    /// Takes out the events that are chosen.
    pub fn withdraw(&mut self, is_chosen: impl Fn(&T) -> bool) -> VecDeque<T> {
        if !self.events.iter().any(&is_chosen) {
            return VecDeque::new();
        }
        let chosen;
        (chosen, self.events) = self.events.drain(..).partition(is_chosen);
        self.silence_if_empty();
        chosen
    }

    fn silence_if_empty(&self) {
        const ROOM: usize = 256;
        let read = || net::recv(&self.reader, &mut [0; ROOM], RecvFlags::DONTWAIT);
        while self.events.is_empty() && read().is_ok_and(|(count, _)| count == ROOM) {}
    }
}
