//! Debian's programs, in pairs of a server and a client.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::support::{Launch, PATIENCE};

/// udaddy can use no other.
pub const PORT: u16 = 7174;

/// In the command lines, `HOST` is the server's address and `PORT` its port. `DEVICE` and `GID` are the
/// end's own.
#[derive(Clone)]
pub struct Pair {
    pub name: String,
    pub server: String,
    pub client: String,
    /// The client prints this if it has done its work.
    pub proof: &'static str,
    /// Whether siw can do it, and so iWARP is expected to.
    pub works_on_siw: bool,
}

/// Where a program runs.
pub struct End<'a> {
    /// Makes a command of its words.
    pub command: &'a dyn Fn(&str) -> Command,
    pub device: &'a str,
    pub gid: u8,
}

pub fn all() -> Vec<Pair> {
    let mut pairs = Vec::new();
    let mut add = |name: &str, both: &str, [server, client]: [&str; 2], proof, works_on_siw| {
        pairs.push(Pair {
            name: name.into(),
            server: format!("{both} {server}"),
            client: format!("{both} {client}"),
            proof,
            works_on_siw,
        });
    };
    for (name, line) in [
        ("rc_pingpong", "ibv_rc_pingpong -c"),
        ("rc_pingpong-e", "ibv_rc_pingpong -c -e"),
        ("srq_pingpong", "ibv_srq_pingpong -c"),
        ("ud_pingpong", "ibv_ud_pingpong -c"),
    ] {
        let line = format!("{line} -d DEVICE -g GID -p PORT -n 100");
        add(name, &line, ["", "HOST"], "100 iters in", false);
    }
    let rping = "rping -V -v -C 10 -a HOST -p PORT";
    add("rping", rping, ["-s", "-c"], "rdma-ping-9", true);
    let ends = ["-b HOST", "-s HOST"];
    add(
        "ucmatose",
        "ucmatose -p PORT",
        ends,
        "return status 0",
        true,
    );
    add("udaddy", "udaddy", ends, "return status 0", false);
    add("cmtime", "cmtime -p PORT -c 10", ends, "destroy", true);
    let ends = ["rdma_server -s HOST -p PORT", "rdma_client -s HOST -p PORT"];
    add("rdma_client", "", ends, "rdma_client: end 0", true);

    for (test, proof) in [
        ("rc_lat", "latency ="),
        ("rc_bw", "bw ="),
        ("rc_bi_bw", "bw ="),
        ("rc_rdma_read_lat", "latency ="),
        ("rc_rdma_read_bw", "bw ="),
        ("rc_rdma_write_lat", "latency ="),
        ("rc_rdma_write_poll_lat", "latency ="),
        ("rc_rdma_write_bw", "bw ="),
        ("rc_compare_swap_mr", "msg_rate ="),
        ("rc_fetch_add_mr", "msg_rate ="),
    ] {
        let (name, client) = (
            format!("qperf-{test}"),
            format!("HOST -cm1 -t 1 {test} quit"),
        );
        // siw refuses the others, but for rc_bi_bw, which can overrun its receives on any iWARP device.
        add(
            &name,
            "qperf -lp PORT",
            ["", &client],
            proof,
            test == "rc_lat",
        );
    }
    for operation in ["send", "write", "read", "atomic"] {
        for (kind, proof) in [("bw", "BW average"), ("lat", "t_typical")] {
            let name = format!("ib_{operation}_{kind}");
            let line = format!("{name} -d DEVICE -p PORT -F -n 100");
            add(&name, &format!("{line} -x GID"), ["", "HOST"], proof, false);
            let (name, line) = (format!("{name}-R"), format!("{line} -R"));
            add(&name, &line, ["", "HOST"], proof, operation != "atomic");
        }
    }
    for verb in ["write", "read", "send"] {
        let line = "fio --thread --name=test --ioengine=rdma --port=PORT --bs=4k --size=256k";
        // Its sends are never retried, so all their receives must be there.
        let server = "--rw=read --iodepth=64";
        let client = format!("--rw=write --hostname=HOST --verb={verb}");
        add(
            &format!("fio-{verb}"),
            line,
            [server, &client],
            "io=256KiB",
            true,
        );
    }
    let line = "fi_pingpong -p verbs -e msg -d DEVICE -c -S 4096 -I 20";
    add(
        "fi_pingpong",
        line,
        ["-B PORT", "-P PORT HOST"],
        "4k 20 =20",
        true,
    );
    pairs
}

impl Pair {
    /// The server is ready once it has a socket that listens, or the `kernel_listens` for it.
    #[track_caller]
    pub fn run(
        &self,
        [server, client]: [End; 2],
        (host, port): (&str, u16),
        kernel_listens: impl Fn() -> bool,
    ) {
        let start = |end: End, line: &str| {
            let line = line
                .replace("HOST", host)
                .replace("PORT", &port.to_string());
            let line = line
                .replace("DEVICE", end.device)
                .replace("GID", &end.gid.to_string());
            (end.command)(&line).start()
        };
        let server = start(server, &self.server);
        if !comes_true(|| has_listener(server.id(), port) || kernel_listens()) {
            panic!("it never listened: {}", server.interrupt());
        }
        start(client, &self.client)
            .finish()
            .exits(0)
            .says(&[self.proof]);
        // cmtime serves for ever.
        if self.name != "cmtime" {
            server.finish().exits(0);
        }
    }
}

fn comes_true(condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}

/// Whether a socket listens for `port` in the network of the process `id`. A listener of the connection
/// manager has one too, but on RoCE its port is in its address.
fn has_listener(id: u32, port: u16) -> bool {
    let tables = ["tcp", "tcp6", "udp"]
        .map(|name| std::fs::read_to_string(format!("/proc/{id}/net/{name}")).unwrap_or_default());
    let (own, inside) = (format!(":{port:04X}"), format!("{:04X}", port.swap_bytes()));
    tables.iter().flat_map(|it| it.lines()).any(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, "0A", ..] => local.ends_with(&own),
            [_, local, _, "07", ..] => local.starts_with(&inside),
            _ => false,
        }
    })
}
