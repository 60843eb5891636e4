//! The names by which a backend's caller refers to what the backend owns.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::Transport;

/// A place in one of a backend's tables, and which of its tenants is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
// One word, which travels in a register. From the top: a serial number, the transport, the index.
pub struct Slot(u64);

const INDEX_BITS: u32 = 32;
const TRANSPORT_BITS: u32 = 4;
const _: () = assert!(Transport::ALL.len() <= 1 << TRANSPORT_BITS);

impl Slot {
    /// A name for place `index` that differs from the last 250 million made in this process, so
    /// that a stale handle, or another worker's, finds nothing.
    pub fn new(transport: Transport, index: u32) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(1);
        let tenant = SERIAL.fetch_add(1, Ordering::Relaxed) << TRANSPORT_BITS | transport as u32;
        Self(u64::from(tenant) << INDEX_BITS | u64::from(index))
    }

    /// The one word that it is, for another language to hold.
    #[doc(hidden)]
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse. A word that no slot gave finds nothing, as a stale one does.
    #[doc(hidden)]
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The place in the table.
    #[inline]
    pub fn index(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn transport(self) -> Transport {
        let place = (self.0 >> INDEX_BITS) as usize % (1 << TRANSPORT_BITS);
        *Transport::ALL.get(place).unwrap_or(&Transport::Custom)
    }

    fn serial(self) -> u64 {
        self.0 >> (INDEX_BITS + TRANSPORT_BITS)
    }
}

macro_rules! handle {
    ($(#[$meta:meta])* $type:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(Slot);

        impl $type {
            /// The transport of the backend that owns it.
            #[inline]
            pub fn transport(self) -> Transport {
                self.0.transport()
            }
        }

        impl From<Slot> for $type {
            fn from(slot: Slot) -> Self {
                Self(slot)
            }
        }

        impl From<$type> for Slot {
            #[inline]
            fn from(handle: $type) -> Self {
                handle.0
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(formatter, "{}#{}", self.transport(), self.0.serial())
            }
        }
    };
}

handle! {
    /// A connection, from its resolve or request until [`Event::Ended`](crate::Event::Ended).
    ConnectionId
}
handle! {
    /// A listener.
    ListenerId
}
handle! {
    /// A queue of receives that several connections draw on.
    SharedReceivesId
}

/// The caller's name for an operation, handed back in its completion. The 256 highest values are the
/// library's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u64);

impl Token {
    /// The token of the receives that the library posts while it prepares a connection.
    pub const RECEIVE: Self = Self(u64::MAX);

    /// The token of an operation whose call reached its deadline before it finished.
    pub const OVERDUE: Self = Self(u64::MAX - 1);
}

/// The sender of a datagram, which a reply can be addressed to.
///
/// An endpoint remembers the last 4,096 senders. A send to one it has forgotten is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DatagramPeer(NonZeroU64);

impl From<NonZeroU64> for DatagramPeer {
    fn from(number: NonZeroU64) -> Self {
        Self(number)
    }
}

impl From<DatagramPeer> for NonZeroU64 {
    fn from(peer: DatagramPeer) -> Self {
        peer.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_keeps_its_parts_apart_and_differs_from_the_last_in_its_place() {
        for &transport in Transport::ALL {
            for index in [0, 7, u32::MAX] {
                let slot = Slot::new(transport, index);
                assert_eq!((slot.transport(), slot.index()), (transport, index));
                assert!(Slot::new(transport, index).serial() > slot.serial());
            }
        }
    }
}
