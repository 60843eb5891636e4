//! Sockets that the reactor watches.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::ops::Deref;

use anyrdma_core::Result;
use anyrdma_runtime::{Interest, Reactor};
use anyrdma_userspace::tap::{self, Passage};

use super::socket::Socket;

/// What a descriptor in the reactor stands for: a place in one of three tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Key {
    Link(u32),
    Listener(u32),
    Closing(u32),
}

impl From<Key> for u64 {
    fn from(key: Key) -> Self {
        match key {
            Key::Link(index) => index.into(),
            Key::Listener(index) => 1 << 32 | Self::from(index),
            Key::Closing(index) => 2 << 32 | Self::from(index),
        }
    }
}

impl From<u64> for Key {
    fn from(key: u64) -> Self {
        match key >> 32 {
            0 => Self::Link(key as u32),
            1 => Self::Listener(key as u32),
            _ => Self::Closing(key as u32),
        }
    }
}

/// A non-blocking socket, which leaves the reactor when it is dropped.
#[derive(Debug)]
pub(super) struct Watched {
    pub(super) socket: Socket,
    reactor: Reactor,
    watched: Option<(Key, Interest)>,
    /// The bytes written so far.
    pub(super) written: u64,
    /// The bytes read so far.
    pub(super) received: u64,
    /// Whether a read has met the end of the stream.
    pub(super) peer_closed: bool,
    is_shut: bool,
}

impl Watched {
    pub(super) fn new(socket: Socket, reactor: &Reactor) -> Self {
        Self {
            socket,
            reactor: reactor.clone(),
            watched: None,
            written: 0,
            received: 0,
            peer_closed: false,
            is_shut: false,
        }
    }

    #[inline]
    pub(super) fn watch(&mut self, key: Key, interest: Interest) -> Result<()> {
        match self.watched {
            Some(watched) if watched == (key, interest) => return Ok(()),
            Some(_) => self.reactor.rewatch(&self.socket, key.into(), interest)?,
            None => self.reactor.watch(&self.socket, key.into(), interest)?,
        }
        self.watched = Some((key, interest));
        Ok(())
    }

    pub(super) fn move_to(&mut self, reactor: &Reactor) {
        self.unwatch();
        self.reactor = reactor.clone();
    }

    pub(super) fn unwatch(&mut self) {
        if self.watched.take().is_some() {
            self.reactor.unwatch(&self.socket);
        }
    }

    /// Whether the reactor will say when there is room to write.
    #[inline]
    pub(super) fn awaits_room(&self) -> bool {
        matches!(self.watched, Some((_, Interest::ReadWrite)))
    }

    /// Sends the end of the stream, behind what has been written.
    pub(super) fn shut(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.is_shut, true) {
            true => Ok(()),
            false => self.socket.shutdown(Shutdown::Write),
        }
    }

    /// How many of the bytes written the peer has yet to acknowledge, if the system says.
    pub(super) fn unacknowledged(&self) -> Option<u64> {
        // The end of the stream counts as a byte.
        Some((self.socket.unacknowledged()? as u64).saturating_sub(self.is_shut.into()))
    }

    /// Accounts for the first `length` bytes of `pieces`.
    #[inline]
    fn count(
        &mut self,
        is_sent: bool,
        pieces: &[impl Deref<Target = [u8]>],
        length: usize,
    ) -> usize {
        if let Some(tap) = tap::installed()
            && let (Ok(local), Ok(peer)) = (self.socket.local_address(), self.socket.peer_address())
        {
            let passage = Passage {
                local,
                peer,
                is_sent,
                stream: Some((self.written, self.received)),
            };
            let bytes = pieces.iter().flat_map(|piece| piece.iter().copied());
            tap.record(passage, &Vec::from_iter(bytes.take(length)));
        }
        match is_sent {
            true => self.written += length as u64,
            false => self.received += length as u64,
        }
        length
    }
}

/// Closing alone would not do while a process that is being spawned, or a handed-over socket's
/// clone, has a copy.
impl Drop for Watched {
    fn drop(&mut self) {
        self.unwatch();
    }
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.socket.read(buffer)?;
        self.peer_closed |= count == 0;
        Ok(self.count(false, &[buffer], count))
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = self.socket.read_vectored(buffers)?;
        Ok(self.count(false, buffers, count))
    }
}

impl Write for Watched {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.count(true, &[bytes], self.socket.write(bytes)?))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.count(true, slices, self.socket.write_vectored(slices)?))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
