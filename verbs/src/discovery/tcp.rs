//! Asking the kernel about TCP: a free port, or one of its own sockets, such as siw makes for a connection.

use std::io;
use std::mem::offset_of;
use std::net::SocketAddr;
use std::time::Duration;

use libc::tcp_info;
use netlink_packet_core::{Emitable, Parseable, parse_u32};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, INET_DIAG_INFO, IPPROTO_TCP, SOCK_DIAG_BY_FAMILY, TCP_LISTEN,
};
use rustix::net::netlink::SOCK_DIAG;
use socket2::{Domain, Socket, Type};

use super::netlink::{Inquirer, attribute};

/// A port that no TCP socket has at `address`, whose own port is 0.
pub fn free_tcp_port(address: SocketAddr) -> io::Result<u16> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&address.into())?;
    // A child that another thread has just forked keeps this socket until it execs, and siw must be able
    // to bind beside it. Set before the bind, the option could bring a port that is shared already.
    socket.set_reuse_address(true)?;
    let bound = socket.local_addr()?.as_socket();
    Ok(bound.ok_or(io::ErrorKind::AddrNotAvailable)?.port())
}

/// For how long the socket between two addresses has been sending without an answer. Zero while the
/// peer's kernel answers, if only to say that its window is closed.
///
/// `None` if there is no such socket, as on a NIC that runs its own TCP, or the kernel will not say.
pub(crate) fn unanswered_for(local: SocketAddr, peer: SocketAddr) -> Option<Duration> {
    silence(&ask(local, peer)?.1)
}

/// Whether the peer's kernel has acknowledged all that was written to that socket.
pub(crate) fn has_delivered(local: SocketAddr, peer: SocketAddr) -> Option<bool> {
    Some(ask(local, peer)?.0.send_queue == 0)
}

/// The socket's state, and its `tcp_info`, whose length depends on the kernel.
fn ask(local: SocketAddr, peer: SocketAddr) -> Option<(InetResponseHeader, Vec<u8>)> {
    let (family, interface_id) = match local {
        SocketAddr::V4(_) => (AF_INET, 0),
        SocketAddr::V6(local) => (AF_INET6, local.scope_id()),
    };
    let request = InetRequest {
        family,
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::INFO,
        states: StateFlags::all(),
        socket_id: SocketId {
            source_port: local.port(),
            destination_port: peer.port(),
            source_address: local.ip(),
            destination_address: peer.ip(),
            interface_id,
            // Any.
            cookie: [0xff; 8],
        },
    };
    let read = |reply: &[u8]| {
        let header = InetResponseHeader::parse(reply).ok()?;
        let info = attribute(reply.get(header.buffer_len()..)?, INET_DIAG_INFO);
        // The kernel looks for the socket that would get a packet, which may be a listener.
        (header.state != TCP_LISTEN).then(|| (header, info.unwrap_or_default().into()))
    };
    let inquirer = Inquirer::of(SOCK_DIAG).ok()?;
    inquirer.get(SOCK_DIAG_BY_FAMILY, &request, read).ok()?
}

fn silence(info: &[u8]) -> Option<Duration> {
    let number = |at: usize| parse_u32(info.get(at..at + 4)?).ok();
    let probes = *info.get(offset_of!(tcp_info, tcpi_probes))?;
    let retransmits = *info.get(offset_of!(tcp_info, tcpi_retransmits))?;
    let last_answer = number(offset_of!(tcp_info, tcpi_last_ack_recv))?;
    // Probes of a closed window grow minutes apart, so the last answer may be old though all is
    // well, and one probe may be on its way. Data sent again into such a window is a probe too.
    let is_closed = number(offset_of!(tcp_info, tcpi_snd_wnd)) == Some(0);
    let is_unanswered = probes > 1 || retransmits > 0 && !is_closed;
    let silence = if is_unanswered { last_answer } else { 0 };
    Some(Duration::from_millis(silence.into()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::time::Instant;

    use socket2::{SockFilter, SockRef};

    use super::*;

    fn pair(at: &str) -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind(at).unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (client, listener.accept().unwrap().0)
    }

    fn of(stream: &TcpStream) -> Option<Duration> {
        unanswered_for(stream.local_addr().unwrap(), stream.peer_addr().unwrap())
    }

    fn drop_all_packets(stream: &TcpStream) {
        let drop = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        SockRef::from(stream).attach_filter(&[drop]).unwrap();
    }

    fn await_silence(stream: &TcpStream) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while of(stream).unwrap() < Duration::from_millis(200) {
            assert!(Instant::now() < deadline, "the silence went unseen");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn data_that_nobody_acknowledges_is_unanswered() {
        let (mut client, server) = pair("127.0.0.1:0");
        assert_eq!(of(&client), Some(Duration::ZERO));
        let ends = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        assert_eq!(has_delivered(ends.0, ends.1), Some(true));
        drop_all_packets(&server);
        client.write_all(b"anyone?").unwrap();
        await_silence(&client);
        assert_eq!(has_delivered(ends.0, ends.1), Some(false));
    }

    #[test]
    fn a_closed_window_is_an_answer_until_its_probes_get_none() {
        let (mut client, server) = pair("127.0.0.1:0");
        client.set_nonblocking(true).unwrap();
        for _ in 0..50 {
            while client.write(&[0; 1 << 16]).is_ok() {}
            assert_eq!(of(&client), Some(Duration::ZERO));
            std::thread::sleep(Duration::from_millis(10));
        }
        drop_all_packets(&server);
        await_silence(&client);
    }

    #[test]
    fn a_listener_does_not_stand_in_for_a_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (local, peer) = (listener.local_addr().unwrap(), ([127, 0, 0, 1], 9).into());
        assert_eq!(unanswered_for(local, peer), None);
        drop(listener);
        assert_eq!(unanswered_for(local, peer), None);
    }
}
