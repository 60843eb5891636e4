//! Wildcard listeners, and addresses and devices that come and go.

use std::process::Command;

use anyrdma_backend_ib::Ib;
use anyrdma_core::*;
use anyrdma_verbs::stand_in::{Answer, StandIn};

use crate::harness::*;
use crate::{ALL, SOFT_DEVICES};

crate::cases! {
    wildcard_listeners_of_two_transports_share_a_port,
    a_wildcard_covers_later_addresses: SOFT_DEVICES,
    a_port_in_use_is_refused_and_free_after_closing: SOFT_DEVICES,
    a_source_port_is_free_while_other_threads_start_programs,
    a_lost_address_ends_its_connections: SOFT_DEVICES,
    a_device_outlasts_addresses_whose_gids_lag,
    a_named_device_is_used_though_another_route_is_preferred,
    an_interface_above_the_port_is_served,
    gids_beyond_a_long_gap_are_seen_while_they_last,
    no_address_is_missed_while_others_come_and_go,
    a_native_address_takes_a_port_in_its_partition,
    two_devices_on_one_interface_leave_wildcards_working,
    a_deleted_device_is_let_go_and_usable_when_it_returns: ALL,
}

fn wildcard_listeners_of_two_transports_share_a_port() {
    let (roce, wildcard) = ROCE.listening(address("[::]:0"), &Options::new());
    assert!(wildcard.is_wildcard() && wildcard.port() != 0);
    let (iwarp, _) = IWARP.listening(wildcard, &Options::new());
    let _tcp = std::net::TcpListener::bind(("127.0.0.1", wildcard.port())).unwrap();
    for (subject, mut server) in [(ROCE, roce), (IWARP, iwarp)] {
        for at in [subject.v4(1), subject.v6(1)] {
            let at = at.with_port(wildcard.port());
            assert_eq!(
                subject
                    .worker()
                    .join(&mut server, at, &Options::new())
                    .1
                    .local,
                at
            );
        }
    }
}

fn add_second_address(subject: Subject) -> Undo {
    let arguments = format!("10.{}.0.2/24 dev {}", subject.network, subject.interface);
    shell(&format!("ip address add {arguments}"));
    Undo(format!("ip address delete {arguments}"))
}

fn a_wildcard_covers_later_addresses(subject: Subject) {
    let (mut server, wildcard) = subject.listening(address("0.0.0.0:0"), &Options::new());
    let later = subject.v4(2).with_port(wildcard.port());
    let undo = add_second_address(subject);
    eventually("the new address is covered", || is_listening(later));
    subject.worker().join(&mut server, later, &Options::new());
    drop(undo);
    eventually("the address is let go", || !is_listening(later));
    subject.worker().join(
        &mut server,
        subject.v4(1).with_port(wildcard.port()),
        &Options::new(),
    );
}

fn a_port_in_use_is_refused_and_free_after_closing(subject: Subject) {
    let (mut first, mut second) = (subject.worker(), subject.worker());
    let (listener, taken) = first.listen(&subject.v4(1), &Options::new()).unwrap();
    let _live = second.join(&mut first, taken, &Options::new());
    for wanted in [taken, address("[::]:0").with_port(taken.port())] {
        assert_eq!(
            second.listen(&wanted, &Options::new()).unwrap_err().kind(),
            ErrorKind::AddressInUse
        );
    }
    first.close_listener(listener);
    second.listen(&taken, &Options::new()).unwrap();
}

/// Until it execs, a child holds a copy of any socket with which a free port was being looked for.
fn a_source_port_is_free_while_other_threads_start_programs() {
    let connects = || {
        let mut client = IWARP.worker();
        for _ in 0..300 {
            client.call(IWARP.v4(1).with_port(9), &plain(), &Offer::new());
            let cause = client.ended().cause;
            assert_eq!(cause.kind(), ErrorKind::NobodyListening, "{cause}");
        }
    };
    std::thread::scope(|scope| {
        let connects = scope.spawn(connects);
        while !connects.is_finished() {
            shell("true");
        }
    });
}

fn a_lost_address_ends_its_connections(subject: Subject) {
    let undo = add_second_address(subject);
    let (mut server, address) = subject.listening(subject.v4(2), &Options::new());
    let mut client = subject.worker();
    let (ours, _) = client.join(&mut server, address, &Options::new().source(subject.v4(1)));
    drop(undo);
    assert_eq!(server.ended().cause.kind(), ErrorKind::AddressChanged);
    // Nobody would answer an orderly close.
    client.abort(ours.id);
}

/// Has the kernel's deferred work wait for as long as any thread of this process can run.
fn outrun_the_kernel() -> Undo {
    const WORKERS: &str = "/sys/devices/virtual/workqueue/cpumask";
    let schedule = |processors: &str, policy: &str| {
        let process = std::process::id();
        // An earlier test's thread may end meanwhile.
        format!(
            "echo {processors} >{WORKERS}; cd /proc/{process}/task; for thread in *; do
                taskset -p {processors} $thread && chrt -p {policy} $thread || [ ! -e $thread ]
            done"
        )
    };
    let undo = Undo(schedule(
        shell(&format!("cat {WORKERS}")).trim(),
        "--other 0",
    ));
    shell(&schedule("1", "--fifo 1"));
    undo
}

fn a_device_outlasts_addresses_whose_gids_lag() {
    let (subject, _undo) = ROCE.spare();
    subject.add_device();
    let (mut client, mut server) = (subject.worker(), subject.worker());
    eventually("the device is usable", || {
        client.route(&subject.v4(1), &Options::new()).is_ok()
    });
    let _first = outrun_the_kernel();
    // Each round's handshake needs the device to have survived the round before.
    for _ in 0..3 {
        let second = add_second_address(subject);
        let (_, address) = server.listen(&subject.v4(2), &Options::new()).unwrap();
        client.join(&mut server, address, &Options::new().source(subject.v4(2)));
        drop(second);
        for worker in [&mut client, &mut server] {
            assert_eq!(worker.ended().cause.kind(), ErrorKind::AddressChanged);
        }
    }
}

fn a_named_device_is_used_though_another_route_is_preferred() {
    shell(
        "ip route add 10.76.0.0/24 dev dsiw metric 1; ip route add 10.76.0.0/24 dev drxe metric 2",
    );
    let _undo = Undo("ip route flush 10.76.0.0/24".into());
    let (mut worker, named) = (ROCE.worker(), Options::new().device("rxe0".to_owned()));
    assert_eq!(
        worker
            .route(&address("10.76.0.1:9"), &Options::new())
            .unwrap_err()
            .kind(),
        ErrorKind::NoDevice
    );
    assert_eq!(
        worker
            .route(&address("10.72.0.9:9"), &named)
            .unwrap_err()
            .kind(),
        ErrorKind::NoDevice
    );
    worker
        .resolve(&address("10.76.0.1:9"), &named, PATIENCE)
        .unwrap();
    assert_eq!(worker.prepared().local.with_port(0), ROCE.v4(1));
}

fn an_interface_above_the_port_is_served() {
    let (subject, _undo) = ROCE.spare();
    subject.add_device();
    shell("ip link add upper link dspare up type vlan id 5; ip address add 10.75.0.1/24 dev upper");
    let mut worker = subject.worker();
    eventually("the VLAN is served", || {
        worker
            .route(&address("10.75.0.9:9"), &Options::new())
            .is_ok_and(|device| device.name == subject.device)
    });
}

/// Runs the commands of `ip` that `lines`, a shell command, prints.
fn batch(lines: &str) -> String {
    format!("{lines} | ip -batch -")
}

fn gids_beyond_a_long_gap_are_seen_while_they_last() {
    let (subject, _undo) = ROCE.spare();
    subject.add_device();
    let has_gid = |end: &str| {
        let table = "/sys/class/infiniband/spare0/ports/1/gids";
        shell(&format!("cd {table}; cat $(seq 0 59)")).contains(&format!("ffff:{end}"))
    };
    let fillers = |verb| {
        batch(&format!(
            "seq -f 'address {verb} 10.77.0.%g/32 dev dspare' 40"
        ))
    };
    shell(&fillers("add"));
    shell("ip link add upper link dspare up type vlan id 5; ip address add 10.75.0.1/24 dev upper");
    let second = add_second_address(subject);
    eventually("the last address has a GID", || has_gid("0a4a:0002"));
    shell(&fillers("delete"));
    eventually("the gap opens", || !has_gid("0a4d"));

    let (mut client, mut server) = (subject.worker(), subject.worker());
    let device = client.route(&address("10.75.0.9:9"), &Options::new());
    assert_eq!(device.unwrap().name, subject.device);

    // The last handshake needs the close to have waited for the GID to go.
    shell("ip link delete upper");
    let (_, at) = server.listen(&subject.v4(2), &Options::new()).unwrap();
    client.join(&mut server, at, &Options::new().source(subject.v4(2)));
    let first = outrun_the_kernel();
    drop(second);
    client.ended();
    drop((server, first));
    subject.pair(&Options::new());
}

fn no_address_is_missed_while_others_come_and_go() {
    // More than one datagram of a dump holds.
    const LASTING: usize = 500;
    let (subject, _undo) = IWARP.spare();
    subject.add_device();
    shell(&batch(&format!(
        "for n in $(seq {LASTING}); do echo address add 10.77.$((n / 256)).$((n % 256))/16 dev dspare; done"
    )));
    let mut worker = subject.worker();
    // The first address of a subnet is listed before the later ones of any.
    let churn = batch(
        "for n in $(seq 400); do for verb in add delete; do \
        echo address $verb 10.78.0.1/32 dev dspare; done; done",
    );
    std::thread::scope(|scope| {
        let churning = scope.spawn(|| shell(&churn));
        while !churning.is_finished() {
            let devices = worker.devices().unwrap();
            let lasting = (devices.iter().flat_map(|device| &device.addresses))
                .filter(|own| own.address.to_string().starts_with("10.77."));
            assert_eq!(lasting.count(), LASTING);
        }
    });
}

fn a_native_address_takes_a_port_in_its_partition() {
    // A sysfs in which rxe0 has two InfiniBand ports on one subnet. The second is down.
    shell(
        "mkdir -p /tmp/partitions/class; cd /tmp/partitions/class
        ln -sf /sys/class/misc /sys/class/infiniband_verbs .
        port() (
            mkdir -p infiniband/rxe0/ports/$1; cd infiniband/rxe0/ports/$1; mkdir -p gids pkeys
            echo 1: CA >../../node_type; echo $2 >state; echo InfiniBand >link_layer
            echo fe80::$1 >gids/0; echo 0xffff >pkeys/0; echo 0x0000 >pkeys/1; echo $3 >pkeys/2
        )
        port 1 '4: ACTIVE' 0x0001; port 2 '1: DOWN' 0x8002",
    );
    let stand_in = StandIn::install(|_| Answer::Forward);
    stand_in.use_sysfs("/tmp/partitions");
    let mut ib = Ib::new().unwrap();
    let from = |source| Options::new().source(address(source));

    // A limited member is a member.
    let mut route = |to, options| ib.route(&address(to), &options);
    assert_eq!(
        route("ib:[fe80::9/0x8001]:1", Options::new()).unwrap().port,
        1
    );
    for (to, options, kind, words) in [
        (
            "ib:[fe80::9/0x8002]:1",
            Options::new(),
            ErrorKind::DeviceUnusable,
            "port 2",
        ),
        (
            "ib:[fe80::9/0x8003]:1",
            Options::new(),
            ErrorKind::NoDevice,
            "partition 0x8003",
        ),
        (
            "ib:[fe80::9/0x8002]:1",
            from("ib:[fe80::1]:0"),
            ErrorKind::NoDevice,
            "partition 0x8002",
        ),
        (
            "ib:[fe80::9/0x8002]:1",
            from("ib:[fe80::1/0x8001]:0"),
            ErrorKind::InvalidInput,
            "partition",
        ),
    ] {
        let error = route(to, options).unwrap_err();
        assert!(
            error.kind() == kind && error.message().contains(words),
            "{to}: {error:?}"
        );
    }
    let elsewhere = ib.listen(&address("ib:[fe80::1/0x8002]:1"), &Options::new());
    assert_eq!(elsewhere.unwrap_err().kind(), ErrorKind::NoDevice);
}

fn two_devices_on_one_interface_leave_wildcards_working() {
    let (first, _undo) = ROCE.spare();
    first.add_device();
    Subject {
        device: "spare1",
        interface: first.interface,
        ..IWARP
    }
    .add_device();
    let (mut roce, wildcard) = ROCE.listening(address("0.0.0.0:0"), &Options::new());
    let (mut iwarp, _) = IWARP.listening(wildcard, &Options::new());
    let shared = first.v4(1).with_port(wildcard.port());
    eventually("the address is covered", || is_listening(shared));
    ROCE.worker().join(&mut roce, shared, &Options::new());

    iwarp.resolve(&shared, &Options::new(), PATIENCE).unwrap();
    let cause = iwarp.ended().cause;
    assert!(
        cause.kind() == ErrorKind::DeviceUnusable && cause.message().contains("spare0"),
        "{cause:?}"
    );
}

fn a_deleted_device_is_let_go_and_usable_when_it_returns(subject: Subject) {
    let (subject, _undo) = subject.spare();
    let delete = || {
        Command::new("rdma")
            .args(["link", "delete", "spare0"])
            .spawn()
            .unwrap()
    };
    let (mut wildcard, everywhere) = subject.listening(address("0.0.0.0:0"), &Options::new());
    let (mut client, mut server) = (subject.worker(), subject.worker());

    for _ in 0..2 {
        subject.add_device();
        let covered = subject.v4(1).with_port(everywhere.port());
        eventually("the new device is covered", || is_listening(covered));
        let (_, address) = server.listen(&subject.v4(1), &Options::new()).unwrap();
        client.join(&mut server, address, &Options::new());
        client.join(&mut wildcard, covered, &Options::new());

        let mut deleting = delete();
        for worker in [&mut server, &mut wildcard] {
            assert_eq!(worker.ended().cause.kind(), ErrorKind::DeviceRemoved);
        }
        for _ in 0..2 {
            assert_eq!(client.ended().cause.kind(), ErrorKind::DeviceRemoved);
        }
        // The buffers that came back are registered on it.
        [&mut client, &mut server, &mut wildcard]
            .into_iter()
            .for_each(Worker::forget_events);
        eventually("the deletion finishes", || {
            deleting.try_wait().unwrap().is_some()
        });
    }

    // A process with nothing on the device but its cached context.
    subject.add_device();
    eventually("the device is usable", || {
        client.route(&subject.v4(1), &Options::new()).is_ok()
    });
    drop((client, server, wildcard));
    let mut deleting = delete();
    eventually("the deletion finishes", || {
        deleting.try_wait().unwrap().is_some()
    });
}
