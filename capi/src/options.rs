//! How a connection is set up, and what goes with its connect, accept and disconnect.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use anyrdma::{Ece, Error, Farewell, Negotiation, Offer, Options, Service, Step};

use crate::arguments::{Growable, items, known_flags, optional, optional_text};
use crate::capabilities;
use crate::domain::anyrdma_domain;
use crate::error::{Failure, Result};
use crate::handshake::anyrdma_connection;
use crate::post::anyrdma_shared_receives;

/// In a number of anyrdma_options, where 0 asks for the default, this asks for none.
pub const ANYRDMA_NONE: u32 = 0xffff_ffff;

/// Options: send your bytes and nothing else, as a peer that is not anyrdma may need.
pub const ANYRDMA_OPTION_PLAIN: u32 = 1 << 0;
/// Options: refuse a peer that does not negotiate.
pub const ANYRDMA_OPTION_REQUIRE_NEGOTIATION: u32 = 1 << 1;
/// Options: sends do not wait for the peer's receives.
pub const ANYRDMA_OPTION_NO_CREDITS: u32 = 1 << 2;
/// Options: you post every receive, and the library none.
pub const ANYRDMA_OPTION_OWN_RECEIVES: u32 = 1 << 3;
/// Options: carry disconnect data on iWARP, if the peer asks for that too.
pub const ANYRDMA_OPTION_EMULATE_DISCONNECT_DATA: u32 = 1 << 4;
/// Options: unreliable datagrams. Connecting looks a service up, and accepting answers.
pub const ANYRDMA_OPTION_DATAGRAMS: u32 = 1 << 5;

/// Offer: on connect, stop at ANYRDMA_EVENT_REPLY, to confirm or reject the peer's reply.
pub const ANYRDMA_OFFER_REVIEW_REPLY: u32 = 1 << 0;

/// Farewell: send the data even to a plain peer, whose system may discard it.
pub const ANYRDMA_FAREWELL_MAY_GO_UNSEEN: u32 = 1 << 0;

/// How a listener or a connection is set up. Zero is the default in every field, and the defaults work
/// on every device. A value beyond the device is refused, never lowered.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_options {
    /// Set by ANYRDMA_INIT.
    size: u32,
    /// Any of ANYRDMA_OPTION_*.
    flags: u32,
    /// The ANYRDMA_BIT of each feature that you cannot do without. Transports and peers that lack one
    /// are passed over.
    required_features: u64,
    /// The protection domain to join. By default each connection has its own.
    domain: anyrdma_domain,
    /// Draw on this queue of receives, and join its domain.
    shared_receives: anyrdma_shared_receives,
    /// The local address to connect from.
    source: *const c_char,
    /// The only device to use, by name.
    device: *const c_char,
    /// How many requests may wait to be polled for.
    backlog: u32,
    /// How many requests and connections a listener may have on each of its transports.
    max_connections: u32,
    /// How many operations other than receives may be unfinished.
    send_depth: u32,
    /// How many receives may be posted.
    receive_depth: u32,
    /// The largest message to receive, and so the least size of a receive.
    receive_size: u32,
    /// Segments in a send, a receive or a WRITE.
    segments: u32,
    /// The size up to which data is copied into the work request.
    inline_data: u32,
    /// READs and atomics under way toward the peer.
    outbound_reads: u32,
    /// READs and atomics of the peer's being served.
    inbound_reads: u32,
    /// How often an unacknowledged packet is sent again, up to 7.
    retry_count: u32,
    /// How often the peer retries a message that finds no receive here, up to 7, which means for ever.
    receive_retry_count: u32,
    /// How long to wait for an acknowledgement, in microseconds.
    ack_timeout_us: u32,
    /// End the connection when its peer has answered no probe for this long. ANYRDMA_NONE sends no probes.
    keepalive_ms: u32,
    /// The IP type of service, or the InfiniBand traffic class.
    type_of_service: u32,
}

/// Enhanced connection establishment. A vendor of 0 means none, or in an offer, the device's own.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct anyrdma_ece {
    /// The vendor's IEEE identifier, of 24 bits.
    vendor: u32,
    /// Bits that the vendor defines.
    options: u32,
}

/// What goes with a connect, an accept or a description.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_offer {
    /// Set by ANYRDMA_INIT.
    size: u32,
    /// Any of ANYRDMA_OFFER_*.
    flags: u32,
    /// On connect, the ECE options wanted. On accept, those of them that are granted.
    ece: anyrdma_ece,
    /// On accepting a datagram lookup: answer with this live endpoint, rather than a new one.
    endpoint: anyrdma_connection,
    /// Private data. 44 bytes fit everywhere, and anyrdma_capabilities has each limit.
    data: *const c_void,
    /// Its length.
    data_length: usize,
}

/// What goes with a disconnect.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_farewell {
    /// Set by ANYRDMA_INIT.
    size: u32,
    /// Any of ANYRDMA_FAREWELL_*.
    flags: u32,
    /// Private data. Any at all needs ANYRDMA_FEATURE_DISCONNECT_DATA.
    data: *const c_void,
    /// Its length.
    data_length: usize,
}

// SAFETY: it starts with its size, and has only numbers and raw pointers.
unsafe impl Growable for anyrdma_options {
    const NAME: &'static str = "anyrdma_options";
}

// SAFETY: likewise.
unsafe impl Growable for anyrdma_offer {
    const NAME: &'static str = "anyrdma_offer";
}

// SAFETY: likewise.
unsafe impl Growable for anyrdma_farewell {
    const NAME: &'static str = "anyrdma_farewell";
}

/// # Safety
///
/// `given`, and the pointers in it, keep the header's rules.
pub(crate) unsafe fn options(given: *const anyrdma_options) -> Result<Options> {
    // SAFETY: the caller's promise.
    let (given, source, device) = unsafe {
        let given = optional(given)?;
        let source = optional_text("source", given.source)?;
        (given, source, optional_text("device", given.device)?)
    };
    known_flags(
        anyrdma_options::NAME,
        given.flags,
        2 * ANYRDMA_OPTION_DATAGRAMS - 1,
    )?;
    let has = |flag| given.flags & flag != 0;

    let mut options = Options::new();
    match (
        has(ANYRDMA_OPTION_PLAIN),
        has(ANYRDMA_OPTION_REQUIRE_NEGOTIATION),
    ) {
        (true, true) => {
            return Err(Failure::invalid(
                "a plain connection cannot require negotiation",
            ));
        }
        (true, false) => options.negotiation = Negotiation::Off,
        (false, true) => options.negotiation = Negotiation::Require,
        (false, false) => {}
    }
    if has(ANYRDMA_OPTION_DATAGRAMS) {
        options.service = Service::Datagram;
    }
    options.credits = !has(ANYRDMA_OPTION_NO_CREDITS);
    options.own_receives = has(ANYRDMA_OPTION_OWN_RECEIVES);
    options.emulate_disconnect_data = has(ANYRDMA_OPTION_EMULATE_DISCONNECT_DATA);
    options.requirements = capabilities::required(given.required_features)?;
    options.domain = (given.domain.id != 0)
        .then(|| given.domain.get())
        .transpose()?;
    options.shared_receives = (given.shared_receives.id != 0).then(|| given.shared_receives.into());
    options.source = source.map(str::parse).transpose()?;
    options.device = device.map(str::to_owned);

    macro_rules! numbers {
        ($($name:ident: $type:ty),*) => {$(
            if let Some(number) = number::<$type>(stringify!($name), given.$name)? {
                options.$name = number.into();
            }
        )*};
    }
    numbers!(
        backlog: usize, max_connections: usize, send_depth: usize, receive_depth: usize,
        receive_size: usize, segments: usize, inline_data: usize, outbound_reads: usize,
        inbound_reads: usize, retry_count: u8, receive_retry_count: u8, type_of_service: u8
    );
    options.ack_timeout =
        number("ack_timeout_us", given.ack_timeout_us)?.map(Duration::from_micros);
    options.keepalive = number("keepalive_ms", given.keepalive_ms)?.map(|it| match it {
        0 => Duration::MAX,
        _ => Duration::from_millis(it),
    });
    Ok(options)
}

/// `None` for the default.
fn number<T: TryFrom<u32>>(name: &str, given: u32) -> Result<Option<T>> {
    let wanted = match given {
        0 => return Ok(None),
        ANYRDMA_NONE => 0,
        _ => given,
    };
    let limit = || format!("{} bits", 8 * size_of::<T>());
    let fitted =
        T::try_from(wanted).map_err(|_| Error::too_large(Step::Parse, name, given, limit()));
    Ok(Some(fitted?))
}

/// # Safety
///
/// As for [`options`].
pub(crate) unsafe fn offer(given: *const anyrdma_offer) -> Result<Offer> {
    // SAFETY: the caller's promise.
    let (given, data) = unsafe {
        let given = optional(given)?;
        (
            given,
            items::<u8>("data", given.data.cast(), given.data_length)?,
        )
    };
    known_flags(anyrdma_offer::NAME, given.flags, ANYRDMA_OFFER_REVIEW_REPLY)?;
    let mut offer = Offer::new().data(data).ece(given.ece.get()?);
    offer.review_reply = given.flags & ANYRDMA_OFFER_REVIEW_REPLY != 0;
    offer.endpoint = (given.endpoint.id != 0).then(|| given.endpoint.into());
    Ok(offer)
}

/// # Safety
///
/// As for [`options`].
pub(crate) unsafe fn farewell(given: *const anyrdma_farewell) -> Result<Farewell> {
    // SAFETY: the caller's promise.
    let (given, data) = unsafe {
        let given = optional(given)?;
        (
            given,
            items::<u8>("data", given.data.cast(), given.data_length)?,
        )
    };
    known_flags(
        anyrdma_farewell::NAME,
        given.flags,
        ANYRDMA_FAREWELL_MAY_GO_UNSEEN,
    )?;
    let may_go_unseen = given.flags & ANYRDMA_FAREWELL_MAY_GO_UNSEEN != 0;
    Ok(Farewell::new().data(data).may_go_unseen(may_go_unseen))
}

impl anyrdma_ece {
    pub(crate) fn get(self) -> Result<Option<Ece>> {
        match (self.vendor, self.options) {
            (0, 0) => Ok(None),
            (vendor, options) => Ok(Some(Ece::new(vendor, options)?)),
        }
    }
}

impl From<Option<Ece>> for anyrdma_ece {
    fn from(ece: Option<Ece>) -> Self {
        ece.map_or(Self::default(), |ece| Self {
            vendor: ece.vendor(),
            options: ece.options(),
        })
    }
}
