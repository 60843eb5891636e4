//! The command line on rxe and siw, and against programs that nobody here wrote.

mod support;

use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};
use support::*;

#[derive(Clone, Copy)]
struct Device {
    name: &'static str,
    transport: &'static str,
    interface: &'static str,
    v4: &'static str,
    v6: &'static str,
    gid_type: Option<&'static str>,
    has_disconnect_data: bool,
}

const RXE: Device = Device {
    name: "rxe0",
    transport: "roce",
    interface: "drxe",
    v4: "10.71.0.1",
    v6: "fd71::1",
    gid_type: Some("roce-v2"),
    has_disconnect_data: true,
};
const SIW: Device = Device {
    name: "siw0",
    transport: "iwarp",
    interface: "dsiw",
    v4: "10.72.0.1",
    v6: "fd72::1",
    gid_type: None,
    has_disconnect_data: false,
};

fn main() {
    let mut trials = Vec::new();
    let in_lab = std::env::var_os("ANYRDMA_LAB").is_some();
    let mut add = |name: String, test: Box<dyn FnOnce() + Send>| {
        let trial = Trial::test(name, || {
            test();
            Ok(())
        });
        let kind = if in_lab {
            ""
        } else {
            "needs the lab: scripts/test"
        };
        trials.push(trial.with_kind(kind).with_ignored_flag(!in_lab));
    };
    macro_rules! cases {
        (on each device: $($case:ident),*; once: $($single:ident),*) => {
            $(for device in [RXE, SIW] {
                add(format!("{}::{}", device.name, stringify!($case)), Box::new(move || $case(device)));
            })*
            $(add(stringify!($single).into(), Box::new($single));)*
        };
    }
    cases! {
        on each device:
            disconnect_data_goes_as_probe_said,
            probe_maps_the_device_to_its_addresses,
            every_claim_holds_when_measured,
            probe_names_the_locked_memory_limit_at_either_end,
            connect_talks_to_rdma_server,
            rdma_client_talks_to_serve,
            ping_and_rping_serve_each_other;
        once:
            probe_tells_the_ways_to_be_unusable_apart,
            probe_ranks_the_devices_that_have_what_is_required,
            auto_falls_back_only_where_there_is_no_device,
            conform_outlives_a_client_at_an_address_without_a_device,
            probe_names_a_missing_gid_and_an_mtu_that_rxe_cannot_use,
            user_iwarp_pings_with_rping_on_siw,
            user_roce_pings_with_rping_on_rxe
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn conform_outlives_a_client_at_an_address_without_a_device() {
    let mut follower = anyrdma("conform --listen 0.0.0.0:7470 -t roce --json").start();
    follower.event("listening");
    std::net::TcpStream::connect("127.0.0.1:7470").unwrap();
    let leader = format!("conform --peer {}:7470 -t roce reject/with-data", RXE.v4);
    anyrdma(&leader).run().exits(0);
    follower.finish().exits(0).says(&["ignored 127.0.0.1"]);
}

fn probe_ranks_the_devices_that_have_what_is_required() {
    let ranked = |outcome: Outcome| {
        let near = &outcome.document()["near"];
        let each = near["candidates"].as_array().unwrap().iter();
        Value::from_iter(each.map(|it| json!([it["device"], it["relation"]])))
    };
    // A dummy interface is nowhere.
    let nowhere = anyrdma("probe --near numa:0 --json").run().exits(1);
    assert_eq!(
        ranked(nowhere),
        json!([["rxe0", "unknown"], ["siw0", "unknown"]])
    );

    // So in a mount namespace, siw's gets a PCI device.
    let placed = |flags: &str| {
        let script = format!(
            "mount -t tmpfs none /sys/class/net && ln -s /sys/devices/virtual/net/* /sys/class/net \
            && cd /sys/class/net && rm dsiw && mkdir dsiw && ln -s /sys/devices/virtual/net/dsiw/* dsiw \
            && ln -s /sys/bus/pci/devices/0000:00:00.0 dsiw/device \
            && exec {PROGRAM} probe --near /sys/class/net/dsiw/device --json {flags}"
        );
        command("unshare --mount sh -c").arg(script).run()
    };
    assert_eq!(
        ranked(placed("").exits(0)),
        json!([["siw0", "same-device"], ["rxe0", "unknown"]])
    );
    let filtered = placed("--require disconnect-data").exits(1);
    assert_eq!(ranked(filtered), json!([["rxe0", "unknown"]]));
}

fn disconnect_data_goes_as_probe_said(device: Device) {
    let (transport, code) = (
        device.transport,
        if device.has_disconnect_data { 0 } else { 3 },
    );
    let probe = format!("probe -t {transport} --require disconnect-data --json");
    let said = anyrdma(&probe).run().exits(code).document();
    let reason = &said["requirements"]["candidates"][0]["missing"][0]["message"];
    let large = "x".repeat(64 << 10);
    for host in [device.v4.into(), format!("[{}]", device.v6)] {
        let mut server = anyrdma(&format!(
            "serve {host}:0 -t {transport} --once --json --data hi"
        ))
        .start();
        let flags = format!("--data hello --send {large} --disconnect-data bye --json");
        let mut client = anyrdma(&format!(
            "connect {} -t {transport} {flags}",
            server.address()
        ));
        let mut events = vec![
            json!({"event": "connected", "device": device.name, "data": hex("hi")}),
            json!({"event": "message", "data": hex(&large)}),
            json!({"event": "disconnected", "confirmed": true}),
        ];
        events.extend(
            reason
                .as_str()
                .map(|_| json!({"event": "error", "reason": "unsupported"})),
        );
        client
            .run()
            .exits(code)
            .says(reason.as_str().as_slice())
            .reports(events.into());
        server.finish().exits(0).reports(json!([
            {"event": "listening", "transports": [transport]},
            {"event": "request", "data": hex("hello")},
            {"event": "connected"},
            {"event": "message"},
            {"event": "disconnected", "reason": "peer-disconnected",
                "data": hex(if device.has_disconnect_data { "bye" } else { "" })},
        ]));
    }
}

fn probe_maps_the_device_to_its_addresses(device: Device) {
    let report = anyrdma(&format!("probe -t {} --json", device.transport))
        .run()
        .exits(0)
        .document();
    let found = &report["transports"][0]["devices"][0];
    let fields = ["name", "port", "link_layer", "interface"].map(|field| &found[field]);
    assert_eq!(
        json!(fields),
        json!([device.name, 1, "ethernet", device.interface])
    );
    for address in [device.v4, device.v6] {
        let own =
            json!({"address": address, "interface": device.interface, "gid_type": device.gid_type});
        assert!(
            found["addresses"].as_array().unwrap().contains(&own),
            "{found}"
        );
    }
    let place = format!("{} port 1, ethernet, on {}", device.name, device.interface);
    anyrdma("probe")
        .run()
        .exits(0)
        .fits_a_terminal()
        .says(&[&place, device.v4, device.v6]);
}

fn every_claim_holds_when_measured(device: Device) {
    let line = format!("probe -t {} --measure", device.transport);
    let outcome = anyrdma(&line).run().exits(0).fits_a_terminal();
    outcome.says(&["claims tried hold. 6 cannot be tried"]);
}

fn probe_tells_the_ways_to_be_unusable_apart() {
    for (hidden, expected) in [
        (
            "/sys/class/infiniband",
            ["no roce device", "sudo rdma link add"],
        ),
        (
            "/sys/class/misc",
            ["rdma_ucm is not loaded", "sudo modprobe rdma_ucm"],
        ),
        (
            "/usr/lib/*/libibverbs",
            ["no provider", "sudo apt install ibverbs-providers"],
        ),
    ] {
        without(hidden, "probe -t roce")
            .exits(1)
            .fits_a_terminal()
            .says(&expected);
    }
    anyrdma("probe -t user-roce")
        .run()
        .exits(1)
        .says(&["unusable", "UDP port 4791", "rxe"]);
}

/// Runs the binary where a folder looks empty.
fn without(folder: &str, arguments: &str) -> Outcome {
    let script = format!("mount -t tmpfs none {folder}; exec \"$0\" {arguments}");
    command("unshare --mount sh -ec")
        .args([&script, PROGRAM])
        .run()
}

fn auto_falls_back_only_where_there_is_no_device() {
    let mut server = anyrdma("serve 0.0.0.0:0 --json").start();
    let listening = server.event("listening");
    assert_eq!(
        listening["transports"],
        json!(["roce", "iwarp", "user-iwarp"])
    );
    let line = |host| format!("connect {host}:{} --json --send x", listening["port"]);
    for (host, transport) in [
        (RXE.v4, "roce"),
        (SIW.v4, "iwarp"),
        ("127.0.0.1", "user-iwarp"),
    ] {
        let over = json!({"transport": transport});
        anyrdma(&line(host))
            .run()
            .exits(0)
            .reports(json!([over, over, over]));
        assert_eq!(server.event("request")["transport"], transport);
    }
    // user-iwarp could reach this listener, but must not stand in for a device that is there.
    without("/sys/class/misc", &line(SIW.v4))
        .exits(1)
        .reports(json!([{"event": "error", "transport": "iwarp", "reason": "device-unusable"}]));
    server.interrupt().exits(0);
}

/// A port that no earlier case has left in use.
fn fresh_port() -> u16 {
    use std::sync::atomic::{AtomicU16, Ordering};
    static NEXT: AtomicU16 = AtomicU16::new(17400);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Starts a foreign server, and waits until the kernel lists it as listening.
fn foreign_server(line: &str, port: u16) -> Process {
    let (server, deadline) = (command(line).start(), Instant::now() + PATIENCE);
    loop {
        let listed = command("rdma resource show cm_id").run().exits(0).stdout;
        let port = format!(":{port} ");
        if listed
            .lines()
            .any(|line| line.contains("LISTEN") && line.contains(&port))
        {
            return server;
        }
        assert!(
            Instant::now() < deadline,
            "{line} does not listen:\n{listed}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn connect_talks_to_rdma_server(device: Device) {
    let (host, port) = (device.v4, fresh_port());
    let server = foreign_server(&format!("rdma_server -s {host} -p {port}"), port);
    anyrdma(&format!(
        "connect {host}:{port} --json --send 0123456789abcdef"
    ))
    .run()
    .exits(0)
    .reports(json!([
        {"event": "connected", "transport": device.transport, "negotiated": false},
        {"event": "message", "data": hex([0; 16])},
        {"event": "disconnected"},
    ]));
    server.finish().exits(0).says(&["rdma_server: end 0"]);
}

fn rdma_client_talks_to_serve(device: Device) {
    let mut server = anyrdma(&format!("serve {}:0 --once --json", device.v4)).start();
    let line = format!(
        "rdma_client -s {} -p {}",
        device.v4,
        server.event("listening")["port"]
    );
    command(&line).run().exits(0).says(&["rdma_client: end 0"]);
    server.finish().exits(0).reports(json!([
        {"event": "listening"},
        {"event": "request", "transport": device.transport, "negotiated": false},
        {"event": "connected"},
        {"event": "message", "data": hex([0; 16])},
        {"event": "disconnected", "reason": "peer-disconnected"},
    ]));
}

/// Our end of a run against rping.
#[derive(Clone, Copy)]
struct Pinger<'a> {
    /// What goes before the subcommand.
    program: &'a str,
    transport: &'a str,
    flags: &'a str,
    own_host: &'a str,
    rping_host: &'a str,
    count: usize,
}

impl<'a> Pinger<'a> {
    /// Several packets on either transport, and odd.
    const SIZE: usize = 20_001;

    fn beside(device: Device, transport: &'a str) -> Self {
        Self {
            program: "anyrdma",
            transport,
            flags: "",
            own_host: device.v4,
            rping_host: device.v4,
            count: 10,
        }
    }

    fn in_both_roles(self) {
        let Self {
            program,
            transport,
            flags,
            own_host,
            rping_host,
            count,
        } = self;
        let ours = |rest| {
            command(&format!(
                "{program} ping -t {transport} --json {flags} {rest}"
            ))
        };
        let (size, port) = (Self::SIZE, fresh_port());
        let rping = format!("rping -V -S {size} -C {count}");
        let summary = |outcome: Outcome| -> Value {
            let last = outcome.exits(0).events().pop().unwrap();
            json!([last["transport"], last["count"]])
        };

        let server = foreign_server(&format!("{rping} -s -a {rping_host} -p {port}"), port);
        let client = ours(format!("{rping_host}:{port} --size {size} --count {count}")).run();
        assert_eq!(summary(client), json!([transport, count]));
        server.finish().exits(0);

        let mut server = ours(format!("{own_host}:0 --listen")).start();
        let port = &server.event("listening")["port"];
        let client = command(&format!("{rping} -c -a {own_host} -p {port}"))
            .run()
            .exits(0);
        // rping can exit with 0 after it has complained.
        assert!(!client.stderr.contains("mismatch"), "{client}");
        assert_eq!(summary(server.finish()), json!([transport, count]));
    }
}

/// Only a soak has time for both. Toward rping, the default is plain but for a trailer that rping must bear.
fn modes() -> Vec<&'static str> {
    match std::env::var_os("ANYRDMA_SOAK") {
        None => vec![""],
        Some(_) => vec!["", "--plain"],
    }
}

fn ping_and_rping_serve_each_other(device: Device) {
    for flags in modes() {
        Pinger {
            flags,
            ..Pinger::beside(device, device.transport)
        }
        .in_both_roles();
    }
}

fn user_iwarp_pings_with_rping_on_siw() {
    for flags in modes() {
        Pinger {
            flags,
            ..Pinger::beside(SIW, "user-iwarp")
        }
        .in_both_roles();
    }
}

/// A network for user-roce, joined to an rxe device.
struct Namespace;

impl Namespace {
    fn up() -> Self {
        command(&format!("{NAMESPACE} up")).run().exits(0);
        Self
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        command(&format!("{NAMESPACE} down")).run();
    }
}

fn probe_names_the_locked_memory_limit_at_either_end(device: Device) {
    let limited = |bytes: usize, line: &str| {
        let limit = format!("setpriv --bounding-set -ipc_lock prlimit --memlock={bytes}");
        command(&format!("{limit} anyrdma {line}"))
    };
    let (transport, serve) = (
        device.transport,
        format!("serve {}:0 --all-transports", device.v4),
    );
    let probe =
        |server: &mut Process| format!("probe --peer {} -t {transport} --json", server.address());

    let mut server = anyrdma(&serve).start();
    let line = probe(&mut server);
    (limited(8 << 20, &line).run().exits(0))
        .finds(&[&format!("{transport} works"), "warning locked-memory"]);
    (limited(128 << 10, &line).run().exits(1))
        .finds(&[&format!("{transport} fails memory locked-memory")])
        .says(&["this process may lock only 128 KiB", "ulimit -l"]);

    let mut server = limited(256 << 10, &serve).start();
    (anyrdma(&probe(&mut server)).run().exits(1))
        .finds(&[&format!("{transport} fails connect locked-memory")])
        .says(&["`serve` there may lock only 256 KiB"]);
}

fn probe_names_a_missing_gid_and_an_mtu_that_rxe_cannot_use() {
    let _namespace = Namespace::up();
    let ip = |line: &str| command(&format!("ip {line}")).run().exits(0);
    let inside = |line: &str| command(&format!("{NAMESPACE} run anyrdma {line}"));
    let port = fresh_port();
    let serve = format!("serve 0.0.0.0:{port} --all-transports");
    let probe = |host: &str| format!("probe --peer {host}:{port} --json");
    let mut server = anyrdma(&serve).start();
    server.line("listening");

    // TCP takes a packet for any of the host's addresses on any interface, and rxe does not. The
    // warning is for the devices outside, which the namespace sees but cannot use.
    ip(&format!(
        "-netns user-roce route add {} via 10.73.0.1",
        SIW.v4
    ));
    (inside(&(probe(SIW.v4) + " --timeout 3")).run().exits(1)).finds(&[
        "user-roce fails connect gid",
        "user-iwarp works",
        "warning device",
    ]);

    let mut server = inside(&serve).start();
    server.line("listening");
    let outward = probe("10.73.0.2");
    (anyrdma(&outward).run().exits(0)).finds(&["roce works", "user-iwarp works"]);
    ip(&format!("route add 10.73.0.2 dev vkernel src {}", SIW.v4));
    (anyrdma(&outward).run().exits(1))
        .finds(&["roce fails route gid", "user-iwarp works"])
        .says(&["rxe1 has no GID for 10.72.0.1"]);
    ip("route delete 10.73.0.2");

    ip("-netns user-roce link set vuser mtu 1500");
    (anyrdma(&outward).run().exits(1))
        .finds(&["roce fails connect mtu", "user-iwarp works"])
        .says(&["9000 here, 1500 there"]);
}

fn user_roce_pings_with_rping_on_rxe() {
    let _namespace = Namespace::up();
    let pinger = Pinger {
        program: &format!("{NAMESPACE} run anyrdma"),
        own_host: "10.73.0.2",
        rping_host: "10.73.0.1",
        ..Pinger::beside(RXE, "user-roce")
    };
    for flags in modes() {
        Pinger { flags, ..pinger }.in_both_roles();
    }
    command(&format!("{NAMESPACE} loss 2")).run().exits(0);
    // About 18 packets each, so that some are all but sure to be lost.
    Pinger {
        count: 20,
        flags: "--timeout 60",
        ..pinger
    }
    .in_both_roles();
}
