//! `--loss` and `--pcap`.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::SystemTime;

use anyrdma_userspace::launch;
use anyrdma_userspace::tap::{self, Passage, Tap};
use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, PacketBuilderStep};
use nix::fcntl::{FcntlArg, fcntl};
use socket2::{SockFilter, Socket};

use crate::failure::{Errno, Failure, Outcome, report};
use crate::settings::Settings;

/// What fits an IP packet, with room for the headers.
const LARGEST_SEGMENT: usize = 65_000;
const HOP_LIMIT: u8 = 64;

struct Interference {
    loss: f64,
    capture: Option<Capture>,
}

/// A file that several processes append to. A packet between two of them is recorded by its sender alone,
/// which marks its address with a lock on the file.
struct Capture {
    file: File,
    /// The same file again, since a lock is not seen through the opening that holds it.
    onlooker: File,
}

pub fn install(settings: &Settings) -> Outcome {
    let open = |path: &Path| {
        let open = || File::options().append(true).read(true).open(path);
        let both = open().and_then(|file| Ok((file, open()?)));
        let (file, onlooker) = both.map_err(|error| {
            Failure::new(
                Errno::IO,
                format!("cannot open {}: {error}", path.display()),
            )
        })?;
        Outcome::Ok(Capture { file, onlooker })
    };
    let (loss, path) = (settings.loss, settings.capture.as_deref());
    if tap::installed().is_none() && (loss > 0.0 || path.is_some()) {
        let capture = path.map(open).transpose()?;
        tap::install(Interference { loss, capture });
    }
    Ok(())
}

impl Tap for Interference {
    /// The kernel does the dropping, so that TCP loses segments as UDP loses datagrams.
    fn prepare(&self, socket: &Socket) -> io::Result<()> {
        use libc::{BPF_ABS, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SKF_AD_OFF, SKF_AD_RANDOM};
        if self.loss == 0.0 {
            return Ok(());
        }
        let step = |code: u32, skipped, operand| SockFilter::new(code as u16, 0, skipped, operand);
        socket.attach_filter(&[
            step(
                BPF_LD | BPF_W | BPF_ABS,
                0,
                (SKF_AD_OFF + SKF_AD_RANDOM) as u32,
            ),
            step(
                BPF_JMP | BPF_JGT,
                1,
                (self.loss * f64::from(u32::MAX)) as u32,
            ),
            step(BPF_RET, 0, u32::MAX),
            step(BPF_RET, 0, 0),
        ])
    }

    fn record(&self, passage: Passage, bytes: &[u8]) {
        if let Some(Err(error)) = self.capture.as_ref().map(|it| it.record(passage, bytes)) {
            report("--pcap", error);
        }
    }
}

impl Capture {
    fn record(&self, passage: Passage, bytes: &[u8]) -> io::Result<()> {
        let (sent, received) = passage.stream.unwrap_or_default();
        let (from, to, sequence, acknowledged) = match passage.is_sent {
            true => (passage.local, passage.peer, sent, received),
            false => (passage.peer, passage.local, received, sent),
        };
        // A file system without locks gets such packets twice.
        if passage.is_sent {
            let _ = fcntl(
                &self.file,
                FcntlArg::F_OFD_SETLK(&mark(from, libc::F_RDLCK)),
            );
        } else {
            let mut lock = mark(from, libc::F_WRLCK);
            let asked = fcntl(&self.onlooker, FcntlArg::F_OFD_GETLK(&mut lock));
            if asked.is_ok() && i32::from(lock.l_type) != libc::F_UNLCK {
                return Ok(());
            }
        }
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut records = Vec::new();
        let offsets = (sequence..).step_by(LARGEST_SEGMENT);
        for (offset, payload) in offsets.zip(bytes.chunks(LARGEST_SEGMENT)) {
            let (mut packet, ip) = (Vec::new(), ip(from.ip(), to.ip()));
            let written = match passage.stream {
                None => ip.udp(from.port(), to.port()).write(&mut packet, payload),
                Some(_) => (ip.tcp(from.port(), to.port(), offset as u32, u16::MAX))
                    .ack(acknowledged as u32)
                    .write(&mut packet, payload),
            };
            written.map_err(io::Error::other)?;
            tap::append_to_pcap(&mut records, time, &packet);
        }
        (&self.file).write_all(&records)
    }
}

/// The lock that stands for a sender's address.
fn mark(sender: SocketAddr, kind: i32) -> libc::flock {
    let sender = (launch::gid(sender.ip()), sender.port());
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(sender);
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (hash >> 2) as _,
        l_len: 1,
        l_pid: 0,
    }
}

/// Not to be fragmented, and with an identification of 0, as RoCE's CRC has it.
fn ip(from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let (IpAddr::V4(source), IpAddr::V4(destination)) = (from.to_canonical(), to.to_canonical())
    else {
        return PacketBuilder::ipv6(
            launch::gid(from).octets(),
            launch::gid(to).octets(),
            HOP_LIMIT,
        );
    };
    let header = Ipv4Header {
        dont_fragment: true,
        time_to_live: HOP_LIMIT,
        source: source.octets(),
        destination: destination.octets(),
        ..Ipv4Header::default()
    };
    PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
}
