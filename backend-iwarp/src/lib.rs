//! The iWARP backends of anyrdma: [`Iwarp`] drives the kernel's devices, and [`UserIwarp`] speaks
//! standard iWARP on a TCP socket.
//!
//! Most programs reach them through the `anyrdma` crate, as the transports `iwarp` and `user-iwarp`.
//! Depend on this crate to change the [`Settings`], or to read a [`Terminate`]. The manual's
//! `docs/user-iwarp.md` is the introduction, and this page has the fine points.
//!
//! # How `user-iwarp` behaves
//!
//! **Completion.** A send or a WRITE completes when the kernel has taken its last byte, which says
//! nothing about the peer. A refused WRITE shows as the end of the connection.
//!
//! **Closing.** What has completed is still delivered after an abort or a drop. The socket stays open,
//! and discards its input, until the peer's system has acknowledged all of it. A dead host is given up
//! after 30 s, and a live one that takes nothing after 5 minutes. Such a peer keeps a dropped worker or
//! an exiting process for only 30 s. Linux then goes on alone, as for any closed socket, and succeeds
//! unless the peer sends first. Where the system does not count unacknowledged bytes, as on gVisor, the
//! socket waits for the peer to close.
//!
//! **Dead hosts.** A host that answers nothing ends the connection within about 30 s, from the moment TCP
//! has connected. A peer that is stopped or slow lives for as long as its kernel answers, even with a
//! closed window. Before Linux 6.15, TCP probes a window that stays closed as seldom as every 2 minutes,
//! so a host that dies behind one can take 4 minutes to notice. A `keepalive` of more than 30 s
//! lengthens TCP's own keepalive to match.
//!
//! **Memory.** Keys are 32 unpredictable bits. A READ sink takes the response to its own READ and nothing
//! else. Revoking a grant waits for at most a copy in progress, and nothing touches it afterwards.
//! `Grant::write_at` during a peer's READ gives the peer a mix of old and new bytes, never a bad CRC.
//! A frame over 2 KiB may be placed in its checked range before its CRC is known. If the CRC is bad,
//! nothing completes and the connection ends.
//!
//! **Listening.** `[::]` covers IPv4 as well, and on a kernel without IPv6 it becomes `0.0.0.0`. siw uses
//! the same TCP ports, so beside a kernel iWARP listener a wildcard takes each local address that siw does
//! not hold, and a new one within about 0.5 s. Of 127.0.0.0/8 it then serves only the addresses that an
//! interface lists.
//!
//! **Strangers.** A client that is not iWARP, or is too slow with its request, is dropped and logged
//! through `tracing`. The application never sees it. One that demands markers is rejected with the private
//! data `MPA markers are not supported`.
//!
//! **RFC 7306.** The RFC has immediate data only as a message of its own, which takes a receive. After a
//! WRITE that is what verbs means, and the receive reports the length of the WRITE before it. After a send
//! it would take a second receive, so there the value travels in the send's header, which only
//! `user-iwarp` reads. What a peer sends is served whether or not it negotiates. That includes the RFC's
//! masked fetch-add and compare-swap, which the API cannot post.
//!
//! # When a rule is broken
//!
//! The end that notices sends a Terminate, and both report it. [`Terminate::of`] gives the typed cause, and
//! `RawStatus::Terminate` the layer, type and code.
//!
//! | Mistake | Terminate | Error kind |
//! |---|---|---|
//! | A send, or immediate data, finds no receive | 1/2/2 | `ReceiverNotReady` |
//! | A send is longer than its receive | 1/2/5 | `TooLarge` |
//! | WRITE: unknown or revoked key; bounds; another domain | 1/1/0; 1/1/1; 1/1/2 | `AccessDenied` |
//! | READ or atomic: the same | 0/1/0; 0/1/1; 0/1/3 | `AccessDenied` |
//! | The memory is not open for that, or is a READ sink | 0/1/2 | `AccessDenied` |
//! | The key to invalidate is not a live grant | 0/1/9 | `AccessDenied` |
//! | More READs and atomics than agreed, rounded up to a power of two; or a misaligned atomic | 0/2/7 | `PeerMisbehaved` here, `ConnectionLost` at the peer |
//! | A bad CRC, version, opcode, queue, sequence number or offset | its own code | the same |
//!
//! # `user-iwarp` with siw as its peer
//!
//! | siw's behaviour | What to do, or what is done |
//! |---|---|
//! | It sends at most 251 bytes of private data, and hangs up on more than 252 | Keep to 251, or 239 when negotiating. |
//! | It refuses a reply of revision 1 | Keep the default `revision` on a listener. |
//! | It raises the READ depth it serves to what the client asks for | `granted.outbound_reads` shows the raised value. |
//! | It rounds its own READ depth up to a power of two | That many READs are served. |
//! | A first frame that follows its reply too closely stays unread until more arrives | While the server has sent nothing, an empty WRITE follows after 10 ms, and up to four more at growing intervals. |
//! | A frame right behind our reply kills the connection | A passive end sends nothing until it has had a frame. |
//! | A connection closed before siw has accepted it stops the listener, and can crash Linux 6.12 | A connect that is given up keeps its socket until the server answers, or 0.5 s after it began. A killed process cannot do that. |
//! | A READ of no bytes that arrives while it is sending can end the connection | With negotiation, a fence is sent in its place. Toward a plain peer, read at least one byte; keepalive uses WRITEs there. |
//! | It swaps the fields of a Terminate | Both encodings are read. Its 2/0/5 to 2/0/7 cannot be told from the standard's 0/2/5 to 0/2/7. |
//! | It reports a message that is too long as 1/2/2 | That arrives as `ReceiverNotReady`. |
//!
//! # `user-iwarp` with an adapter as its peer
//!
//! This comes from their drivers in Linux 6.12, and from rdma-core. No adapter has been tried.
//!
//! | Peer | Behaviour | What to do, or what is done |
//! |---|---|---|
//! | irdma | It refuses revision 2 without peer-to-peer mode | Keep the default `peer_to_peer`. |
//! | irdma | Its reply asks for the READ depth that its application named, whatever the client offered | If the connect fails over READs, raise `inbound_reads`. |
//! | cxgb4 | It offers only a READ as its first message | A listener takes that, and serves at least one READ. |
//! | cxgb4, irdma | No standard says which four of the eight immediate bytes are verbs'. cxgb4's driver fills the first four, and irdma's the low half of a 64-bit number. | The value is sent in both halves. The second is read if the first is zero, so from cxgb4, which leaves that half unset, avoid a value of 0. |
//! | erdma | It speaks only its own MPA revision, 129 | It cannot connect in either role. |
//! | Any, with `iwpmd` running | The TCP port on the wire is not the one that its application listens on | A connect that is refused, off loopback, asks the server's UDP port 3935 for the mapped port, and waits 0.5 s for the answer. A firewall must let both through, and must not silently drop the first try. A `user-iwarp` listener has no mapping, and answers no such question. |
//!
//! # `iwarp` on siw
//!
//! These are the habits of siw in Linux 6.12.
//!
//! - It reports a peer that hangs up during the handshake just as it does a reject, so both are `Rejected`.
//! - It waits ten seconds for a handshake's reply whatever the deadline. A shorter deadline holds, but
//!   a process that exits meanwhile takes the rest of that time to go.
//! - It raises the passive side's inbound read depth to what the request asks. A plain peer can so
//!   have more READs under way than `inbound_reads`.
//! - As the passive side it can leave a message that comes in the instant of the accept unread, until
//!   more bytes arrive. Negotiation covers that. A plain client that sends at once and then waits for
//!   the answer can, rarely, wait for ever. Linux's NFS and SRP clients are such clients.
//! - Linux's SRP target sends an empty WRITE as soon as it has accepted. If siw finds that behind the
//!   reply, the connect fails as `PeerMisbehaved`, and removing the target can then hang.
//! - A READ of no bytes that reaches it while it is sending can end the connection. With negotiation the
//!   library sends a fence in its place. A plain connection has nothing else to read, so there the READ goes
//!   as it was posted.
//! - It reports a close as finished even when every packet is lost. So `End::confirmed` says only that the
//!   peer's device had acknowledged the farewell and all that had started before it.
//! - It ignores the type of service.
//! - A TCP connection that is closed before siw has accepted it makes siw close the listener, and corrupts
//!   kernel memory when that is destroyed. To see it in the lab's guest, which is thrown away afterwards:
//!
//! ```sh
//! conformance/lab/run bash -c '
//!     rping -s -P -a 10.72.0.1 -p 7174 & sleep 2
//!     while taskset 1 bash -c ": <>/dev/tcp/10.72.0.1/7174"; do :; done
//!     kill $!; sleep 2; dmesg | grep -m 3 -e list_del -e siw_'
//! ```

#![deny(unsafe_code)]

mod kernel;
mod user;

pub use kernel::Iwarp;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use user::exercise;
pub use user::{MpaRevision, Settings, Terminate, UserIwarp};
