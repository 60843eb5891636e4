//! The memory that an operation holds.

use super::view::View;
use super::{
    Buffer, Domain, ExternalMemory, Grant, ReadSink, Roles, Segment, SharedBuffer, Span, misuse,
};
use crate::{Error, ErrorKind, Refused, Result, Step};

/// The memory of an operation, as it goes in and comes back.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Memory {
    /// None: an empty message, or an atomic.
    #[default]
    None,
    /// An exclusive view.
    Buffer(Buffer),
    /// A read-only view.
    Shared(SharedBuffer),
    /// A READ sink.
    Sink(ReadSink),
    /// The result of [`Operation::grant`](crate::Operation::grant).
    Grant(Grant),
    /// A scatter list of views. Keep the vector, and using it again allocates nothing.
    List(Vec<Memory>),
    /// Part of a dma-buf or of a file.
    External(ExternalMemory),
}

// Every entry of every queue has one.
const _: () = assert!(size_of::<Memory>() <= 5 * size_of::<usize>());

/// Memory that can be sent or written: any view, a list of them, or `()` for none.
pub trait Source: Held {}

/// Memory that can be received into: a [`Buffer`], [`ExternalMemory`], or a list of them.
pub trait Destination: Held {}

/// Memory that can be read into: a [`ReadSink`], [`ExternalMemory`], or a list of them.
pub trait Sink: Held {}

/// No other crate can name this, so none can implement the three above, and they can grow.
pub trait Held: Into<Memory> {}

macro_rules! held {
    ($($variant:ident($type:ty) as $method:ident $(: $($use:ident),+)?;)*) => {$(
        impl From<$type> for Memory {
            #[inline]
            fn from(view: $type) -> Self {
                Self::$variant(view)
            }
        }

        impl Memory {
            #[doc = concat!("The `", stringify!($type), "`, if that is what this is.")]
            #[inline]
            pub fn $method(self) -> Result<$type, Refused<Self>> {
                match self {
                    Self::$variant(view) => Ok(view),
                    other => Err(Refused::new(other.mistaken_for(stringify!($type)), other)),
                }
            }
        }

        impl Held for $type {}
        $($(impl $use for $type {})+)?
    )*};
}

held! {
    Buffer(Buffer) as into_buffer: Source, Destination;
    Shared(SharedBuffer) as into_shared: Source;
    Sink(ReadSink) as into_sink: Source, Sink;
    Grant(Grant) as into_grant;
    List(Vec<Memory>) as into_list: Source, Destination, Sink;
    External(ExternalMemory) as into_external: Source, Destination, Sink;
}

impl From<()> for Memory {
    fn from((): ()) -> Self {
        Self::None
    }
}

impl Held for () {}
impl Source for () {}

// What came back can be posted again as it is. Posting checks that it suits.
impl Held for Memory {}
impl Source for Memory {}
impl Destination for Memory {}
impl Sink for Memory {}

/// For backends.
impl Memory {
    /// Appends the scatter list for using this memory in `roles`, and returns its size in bytes.
    /// Fails if any piece is of the wrong kind, or not registered in `domain` for them.
    ///
    /// The segments are valid for as long as the memory is held.
    #[inline]
    pub fn segments(
        &self,
        domain: &Domain,
        roles: Roles,
        segments: &mut Vec<Segment>,
    ) -> Result<usize> {
        self.each_segment(domain, roles, |segment| segments.push(segment))
    }

    /// As [`segments`](Self::segments), but shows them to `each`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn each_segment(
        &self,
        domain: &Domain,
        roles: Roles,
        mut each: impl FnMut(Segment),
    ) -> Result<usize> {
        let pieces = match self {
            Self::List(pieces) => pieces,
            // As a list of one, which keeps it out of the way of a single buffer.
            Self::External(_) => {
                std::hint::cold_path();
                std::slice::from_ref(self)
            }
            one => return one.segment(one.view_for(domain, roles), domain, roles, each),
        };
        let mut length = 0usize;
        for piece in pieces {
            let (view, is_external) = match piece {
                Self::External(memory) => (Some((&memory.view, memory.view.span)), true),
                _ => (piece.view_for(domain, roles), false),
            };
            let marked = |segment| {
                each(Segment {
                    is_external,
                    ..segment
                })
            };
            length = length.saturating_add(piece.segment(view, domain, roles, marked)?);
        }
        Ok(length)
    }

    #[inline(always)]
    fn segment(
        &self,
        view: Option<(&View, Span)>,
        domain: &Domain,
        roles: Roles,
        mut each: impl FnMut(Segment),
    ) -> Result<usize> {
        let Some((view, span)) = view else {
            return if matches!(self, Self::None) {
                Ok(0)
            } else {
                Err(self.unsuited(roles))
            };
        };
        let key = (view.key(domain, roles)).ok_or_else(|| view.unregistered(domain, roles))?;
        // Some devices take a length of 0 to mean 2 GiB.
        if !span.is_empty() {
            each(Segment {
                span,
                key,
                is_external: false,
            });
        }
        Ok(span.len())
    }

    /// The view, and the part of it that `roles` use, if this is one of a kind that suits them.
    #[inline(always)]
    fn view_for(&self, domain: &Domain, roles: Roles) -> Option<(&View, Span)> {
        let view = match self {
            Self::Buffer(buffer) if roles == Roles::RECEIVE => &buffer.view,
            Self::Buffer(buffer) if roles != Roles::READ_SINK => {
                return Some((&buffer.view, buffer.span()));
            }
            Self::Shared(shared) if !roles.intersects(Roles::WRITTEN) => &shared.view,
            Self::Sink(sink) if roles == Roles::READ_SINK => &sink.view,
            Self::Sink(sink) if roles != Roles::RECEIVE && sink.can_be_source(domain) => {
                return Some((&sink.view, sink.view.span.first(sink.len())));
            }
            _ => return None,
        };
        Some((view, view.span))
    }

    /// Drops it if it is one buffer or sink, and says whether it was.
    #[doc(hidden)]
    #[inline(always)]
    pub fn drop_exclusive(&mut self) -> bool {
        let view = match std::mem::take(self) {
            Self::Buffer(buffer) => buffer.view,
            Self::Sink(sink) => sink.view,
            other => {
                std::hint::cold_path();
                std::mem::forget(std::mem::replace(self, other));
                return false;
            }
        };
        view.release();
        true
    }

    /// Sets the lengths of the buffers to what a message of `length` bytes left in each.
    #[inline]
    pub fn set_received(&mut self, mut length: usize) {
        match self {
            Self::Buffer(buffer) => _ = buffer.fill(length),
            Self::List(pieces) => {
                for piece in pieces {
                    length -= match piece {
                        Self::Buffer(buffer) => buffer.fill(length),
                        Self::External(external) => external.len().min(length),
                        _ => 0,
                    };
                }
            }
            _ => {}
        }
    }

    /// Sets the lengths of the sinks to what a READ of `length` bytes leaves in each.
    #[inline]
    pub(crate) fn expect_read(&mut self, mut length: usize) {
        match self {
            Self::Sink(sink) => _ = sink.fill(length),
            Self::List(pieces) => {
                for piece in pieces {
                    length -= match piece {
                        Self::Sink(sink) => sink.fill(length),
                        Self::External(external) => external.len().min(length),
                        _ => 0,
                    };
                }
            }
            _ => {}
        }
    }

    #[cold]
    fn unsuited(&self, roles: Roles) -> Error {
        let message = format!("{self:?} cannot serve as {roles:?}");
        let error = Error::new(ErrorKind::InvalidInput, Step::Post, message);
        match self {
            Self::Sink(_) if roles != Roles::RECEIVE => error
                .about("its peer can still write to it")
                .with_fix("close it first, with ReadSink::into_buffer"),
            _ => error,
        }
    }

    #[cold]
    fn mistaken_for(&self, wanted: &str) -> Error {
        misuse(format!("the memory is {self:?}, not a {wanted}"))
    }
}
