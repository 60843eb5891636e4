//! The command itself: its options, and what it passes on.

use std::collections::BTreeSet;

use rustix::process::Signal;

use crate::Test;
use crate::machine::{Machine, OWN, OWN_V6};
use crate::programs::{self, PORT, Pair};
use crate::support::{Launch, USERSPACE, command};

pub fn tests() -> Vec<(String, Test)> {
    macro_rules! named {
        ($($test:ident,)*) => { vec![$((stringify!($test).into(), Box::new($test) as Test)),*] };
    }
    named![
        the_device_is_listed_and_described,
        the_status_and_signals_are_the_programs,
        a_child_process_has_the_device,
        misuse_is_named,
        a_folder_that_others_can_write_to_is_refused,
        programs_share_the_host_at_each_of_its_addresses,
        a_profile_brings_its_limits,
        infiniband_needs_no_gid,
        lost_packets_are_sent_again,
        wireshark_reads_the_capture,
        every_symbol_of_rdma_core_is_there,
    ]
}

fn pair(name: &str) -> Pair {
    programs::all()
        .into_iter()
        .find(|it| it.name == name)
        .unwrap()
}

fn the_device_is_listed_and_described(machine: &Machine) {
    machine
        .run("", "ibv_devices")
        .run()
        .exits(0)
        .says(&["anyrdma0"]);
    let roce = machine.run("", "ibv_devinfo -v").run().exits(0);
    roce.says(&[
        "transport: InfiniBand",
        "PORT_ACTIVE",
        "link_layer: Ethernet",
        "::ffff:192.0.2.1, RoCE v2",
    ]);
    let iwarp = machine.run("--transport user-iwarp", "ibv_devinfo").run();
    iwarp.exits(0).says(&["transport: iWARP"]);
}

fn the_status_and_signals_are_the_programs(machine: &Machine) {
    machine.run("", "sh -c").arg("exit 42").run().exits(42);
    let script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
    let mut trapping = machine.run("", "sh -c").arg(script).start();
    trapping.line("ready");
    trapping.signal(Signal::TERM);
    trapping.finish().exits(7);
    let killed = machine.run("", "sh -c").arg("kill -KILL $$").run();
    assert_eq!(killed.code, None, "{killed}");
    machine
        .run("", "no-such-program")
        .run()
        .exits(127)
        .says(&["no-such-program"]);
    machine.run("", "/etc/passwd").run().exits(126);
}

fn a_child_process_has_the_device(machine: &Machine) {
    let outcome = machine
        .run("", "sh -c")
        .arg("cd /; ibv_devices | cat")
        .run();
    outcome.exits(0).says(&["anyrdma0"]);
}

fn misuse_is_named(machine: &Machine) {
    for (flags, words) in [
        ("--loss 101", "from 0 to 100"),
        ("--loss nan", "from 0 to 100"),
        ("--as mlx6", "mlx5"),
        ("--transport roce", "not on roce"),
        (
            "--as cxgb4 --transport user-roce",
            "cxgb4 runs on user-iwarp",
        ),
    ] {
        machine.run(flags, "true").run().exits(2).says(&[words]);
    }
    let outcome = machine.run("--pcap missing/file", "true").run();
    outcome.exits(1).says(&["cannot write missing/file"]);
}

fn a_folder_that_others_can_write_to_is_refused(machine: &Machine) {
    let script = "mkdir -m 777 anyrdma-run-$(id -u); anyrdma run -- true";
    let outcome = machine.command("sh -c").arg(script).run();
    outcome.exits(1).says(&["can write to it", "TMPDIR"]);
}

fn programs_share_the_host_at_each_of_its_addresses(machine: &Machine) {
    let mut ports = PORT..;
    std::thread::scope(|scope| {
        for flags in USERSPACE.map(|it| format!("-t {it}")) {
            for (host, port) in ["127.0.0.1", "::1", OWN, OWN_V6]
                .into_iter()
                .zip(&mut ports)
            {
                let flags = flags.clone();
                scope.spawn(move || machine.run_pair(&flags, &pair("rping"), (host, port)));
            }
        }
    });
}

fn a_profile_brings_its_limits(machine: &Machine) {
    let outcome = machine.run("--as cxgb4", "ibv_devinfo -v").run().exits(0);
    outcome.says(&["transport: iWARP", "vendor_id: 0x1425", "ATOMIC_NONE"]);
    let outcome = machine
        .run("--as irdma-roce", "ibv_srq_pingpong -g 0")
        .run();
    outcome
        .exits(1)
        .says(&["ibv_create_srq: irdma-roce has no shared"]);
    machine.run_pair("--as mlx5", &pair("rping"), (OWN, PORT));
}

fn infiniband_needs_no_gid(machine: &Machine) {
    let mut by_lid = pair("qperf-rc_lat");
    by_lid.client = by_lid.client.replace("-cm1", "");
    machine.run_pair("--as infiniband", &by_lid, (OWN, PORT));
}

/// A line for each packet of the capture that passes the filter.
fn packets(machine: &Machine, filter: &str) -> Vec<String> {
    let mut tshark = command("tshark -n -T fields -e _ws.col.Info -Y");
    let outcome = tshark
        .args([filter, "-r"])
        .arg(machine.file("test.pcap"))
        .run();
    outcome.exits(0).stdout.lines().map(String::from).collect()
}

/// Runs both ends as the children of one `anyrdma run`, which is how they share a capture.
fn capture(machine: &Machine, flags: &str, server: &str, client: &str) {
    let script = format!(
        "{server} & until ss -Hlntu | grep -qE ':{PORT}|.28.6:'; do sleep 0.02; done; {client}; wait $!"
    );
    let mut command = machine.run(&format!("{flags} --pcap test.pcap"), "sh -ec");
    command.arg(script).run().exits(0);
}

fn lost_packets_are_sent_again(machine: &Machine) {
    let line = format!("ib_write_bw -x 0 -p {PORT} -F -s 4096 -n 500");
    capture(machine, "--loss 3%", &line, &format!("{line} {OWN}"));
    assert!(packets(machine, "infiniband.aeth.syndrome == 0x60").len() > 1);
    assert!(packets(machine, "infiniband.bth.opcode == 10").len() > 500);
}

fn wireshark_reads_the_capture(machine: &Machine) {
    let line = format!("rping -C 3 -a {OWN} -p {PORT}");
    for (transport, request, write) in [
        (
            "user-roce",
            "infiniband.cm.req",
            "infiniband.bth.opcode == 10",
        ),
        (
            "user-iwarp",
            "iwarp_mpa.req",
            "iwarp_rdma.opcode == 0 && data.len == 64",
        ),
    ] {
        capture(
            machine,
            &format!("-t {transport}"),
            &format!("{line} -s"),
            &format!("{line} -c"),
        );
        assert_ne!(packets(machine, request), [""; 0], "{transport}");
        assert_eq!(packets(machine, write).len(), 3, "{transport}");
        assert_eq!(packets(machine, "_ws.malformed"), [""; 0], "{transport}");
    }
}

fn every_symbol_of_rdma_core_is_there(machine: &Machine) {
    let symbols = |libraries: &str| -> BTreeSet<String> {
        let outcome = command("sh -ec")
            .arg(format!("nm -D -j --defined-only {libraries}"))
            .run();
        let is_current = |it: &&str| it.contains("@@");
        outcome
            .exits(0)
            .stdout
            .lines()
            .filter(is_current)
            .map(String::from)
            .collect()
    };
    let ours = symbols(&format!("{}/*.so", machine.installed.display()));
    let theirs = symbols("/usr/lib/*/libibverbs.so.1 /usr/lib/*/librdmacm.so.1");
    assert!(theirs.len() > 200);
    assert_eq!(Vec::from_iter(theirs.difference(&ours)), [""; 0]);
}
