//! Packets as a pcap file of raw IP, stamped with virtual time.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyrdma_userspace::tap;
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    Icmpv4Type, IpHeaders, Ipv4Header, PacketBuilder, PacketBuilderStep, TcpOptionElement,
};

use super::tcp::{Kind, SEGMENT_SIZE, WINDOW_SCALE};
use super::wire::{Header, Packet};

pub(super) fn append(file: &mut Vec<u8>, time: Duration, packet: &Packet) {
    let bytes = encode(
        packet.source,
        packet.destination,
        &packet.header,
        &packet.payload,
    );
    tap::append_to_pcap(file, time, &bytes);
}

fn encode(from: SocketAddr, to: SocketAddr, header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let written = match *header {
        Header::Udp(class) => {
            (ip(from, to, class).udp(from.port(), to.port())).write(&mut bytes, payload)
        }
        Header::Bounce => {
            let kind = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port);
            let quoted = encode(to, from, &Header::Udp(0), payload);
            ip(from, to, 0).icmpv4(kind).write(&mut bytes, &quoted)
        }
        Header::Tcp(segment) => {
            // Both directions start at the connection's number, so no two connections look alike.
            let number = |offset: u64| (segment.connection << 20).wrapping_add(offset) as u32;
            let window = (segment.window >> WINDOW_SCALE) as u16;
            let mut tcp =
                ip(from, to, 0).tcp(from.port(), to.port(), number(segment.sequence), window);
            if segment.acknowledged > 0 {
                tcp = tcp.ack(number(segment.acknowledged));
            }
            let options = [
                TcpOptionElement::MaximumSegmentSize(SEGMENT_SIZE as u16),
                TcpOptionElement::WindowScale(WINDOW_SCALE),
            ];
            let tcp = match segment.kind {
                Kind::Syn => tcp.syn().options(&options).expect("two options fit"),
                Kind::Fin => tcp.fin(),
                Kind::Reset => tcp.rst(),
                Kind::Plain => tcp,
            };
            tcp.write(&mut bytes, payload)
        }
    };
    written.expect("no packet is longer than the MTU");
    bytes
}

/// Not to be fragmented, and with an identification of 0, as RoCE's CRC assumes.
fn ip(from: SocketAddr, to: SocketAddr, class: u8) -> PacketBuilderStep<IpHeaders> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => ip.octets(),
        IpAddr::V6(_) => [0; 4],
    };
    let header = Ipv4Header {
        dscp: (class >> 2).try_into().unwrap_or_default(),
        dont_fragment: true,
        time_to_live: 64,
        source: octets(from),
        destination: octets(to),
        ..Ipv4Header::default()
    };
    PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
}
