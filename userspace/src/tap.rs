//! Watching what the sockets of this process carry.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use socket2::Socket;

static TAP: OnceLock<Box<dyn Tap>> = OnceLock::new();

/// Sees every socket that a userspace transport opens, and all that passes through it.
pub trait Tap: Send + Sync {
    /// Comes before the socket is bound or connected.
    fn prepare(&self, socket: &Socket) -> io::Result<()>;

    /// Notes one datagram, or one read or write of a stream.
    fn record(&self, passage: Passage, bytes: &[u8]);
}

/// Where some bytes have passed.
#[derive(Clone, Copy, Debug)]
pub struct Passage {
    /// This end.
    pub local: SocketAddr,
    /// The other.
    pub peer: SocketAddr,
    /// Whether they were sent, not received.
    pub is_sent: bool,
    /// In a stream, how many bytes had been sent and received before them.
    pub stream: Option<(u64, u64)>,
}

/// Sets the tap, unless there is one. Each datagram then passes by itself.
pub fn install(tap: impl Tap + 'static) {
    TAP.get_or_init(|| Box::new(tap));
}

/// The tap, if there is one.
#[inline]
pub fn installed() -> Option<&'static dyn Tap> {
    TAP.get().map(|tap| &**tap)
}

/// The start of a pcap file of raw IP packets.
pub fn pcap_header() -> Vec<u8> {
    const MAGIC: u32 = 0xa1b2_c3d4;
    const VERSION_2_4: u32 = 4 << 16 | 2;
    const LINKTYPE_RAW: u32 = 101;
    let fields = [MAGIC, VERSION_2_4, 0, 0, u16::MAX.into(), LINKTYPE_RAW];
    fields.map(u32::to_le_bytes).concat()
}

/// Adds a packet to such a file.
pub fn append_to_pcap(file: &mut Vec<u8>, time: Duration, packet: &[u8]) {
    let length = packet.len() as u32;
    let fields = [time.as_secs() as u32, time.subsec_micros(), length, length];
    file.extend(fields.map(u32::to_le_bytes).as_flattened());
    file.extend(packet);
}
