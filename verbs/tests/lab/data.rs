//! The data path.

use anyrdma_core::*;

use crate::harness::*;
use crate::{ALL, INFINIBAND_PROTOCOL, SOFT_DEVICES};

crate::cases! {
    writes_and_reads_move_scattered_and_empty_ranges: ALL,
    a_peer_that_is_sending_answers_empty_reads: SOFT_DEVICES,
    atomics_and_immediate_data_work_or_are_refused: ALL,
    a_grant_opens_memory_until_it_is_revoked: ALL,
    a_send_closes_a_window: INFINIBAND_PROTOCOL,
    a_window_outlives_its_connection_closed: INFINIBAND_PROTOCOL,
    a_write_out_of_bounds_ends_both_sides_and_touches_nothing: SOFT_DEVICES,
    a_late_receive_is_waited_for: INFINIBAND_PROTOCOL,
    a_burst_larger_than_a_batch_needs_no_further_wakeup: SOFT_DEVICES,
    connections_draw_on_shared_receives: ALL,
    a_datagram_service_answers_lookups_and_senders: INFINIBAND_PROTOCOL,
    lookups_are_rejected_or_find_nobody: INFINIBAND_PROTOCOL,
    datagrams_are_refused_on_iwarp,
    raw_queues_are_the_connections_own: SOFT_DEVICES,
    many_connections_outgrow_a_completion_queue_and_leave_nothing: SOFT_DEVICES,
}

fn writes_and_reads_move_scattered_and_empty_ranges(subject: Subject) {
    let (mut client, mut server) = subject.pair(&Options::new());
    let data = pattern(300_000);
    let grant = server.grant(
        &vec![0; data.len()],
        Roles::WRITE_TARGET | Roles::READ_SOURCE,
    );
    let pieces = data
        .chunks(100_000)
        .map(|piece| filled(&client.info, piece, Roles::WRITE_SOURCE).into());
    client
        .run(Operation::write(
            pieces.collect::<Vec<Memory>>(),
            grant.remote(),
        ))
        .result
        .unwrap();

    let sinks = client
        .domain()
        .allocate_sink(data.len())
        .unwrap()
        .into_chunks(75_000)
        .unwrap();
    let read = client.run(Operation::read(
        sinks.map(Memory::from).collect::<Vec<_>>(),
        grant.remote(),
    ));
    read.result.unwrap();
    let sinks = read
        .memory
        .into_list()
        .unwrap()
        .into_iter()
        .map(|sink| sink.into_sink().unwrap());
    assert!(
        sinks
            .flat_map(|sink| sink.bytes().into_owned())
            .eq(data.iter().copied())
    );

    let nothing = grant.remote().slice(0..0).unwrap();
    client.run(Operation::write((), nothing)).result.unwrap();
    client
        .run(Operation::read(
            client.domain().allocate_sink(0).unwrap(),
            nothing,
        ))
        .result
        .unwrap();
    client.tell(&mut server, b"done");
    assert_eq!(*grant.revoke().unwrap(), data);
}

fn a_peer_that_is_sending_answers_empty_reads(subject: Subject) {
    const SIZE: usize = 1 << 16;
    let (mut client, mut server) = subject.pair(&Options::new());
    let read_nothing = |client: &mut Peer| {
        let sink = client.domain().allocate_sink(0).unwrap();
        let read = client.run(Operation::read(sink, RemoteMemory::new(0, 0, RemoteKey(1))));
        assert_eq!(read.result.unwrap().length, 0);
    };
    // These meet the control channel's first messages.
    read_nothing(&mut client);
    read_nothing(&mut server);

    let target = client.grant(&vec![0; SIZE], Roles::WRITE_TARGET);
    let mut source = Memory::from(filled(&server.info, &pattern(SIZE), Roles::WRITE_SOURCE));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| (0..50).for_each(|_| read_nothing(&mut client)));
        loop {
            let written = server.run(Operation::write(source, target.remote()));
            written.result.unwrap();
            source = written.memory;
            if reader.is_finished() {
                break;
            }
        }
    });
    server.tell(&mut client, b"done");
    assert_eq!(*target.revoke().unwrap(), pattern(SIZE));
}

fn atomics_and_immediate_data_work_or_are_refused(subject: Subject) {
    let (mut client, mut server) = subject.pair(&Options::new());
    let has_them = subject.transport != Transport::Iwarp;
    assert_eq!(
        (
            client.supports(Feature::Atomics),
            client.supports(Feature::Immediate)
        ),
        (has_them, has_them)
    );
    if !has_them {
        let nowhere = RemoteMemory::new(0, 8, RemoteKey(0));
        for operation in [
            Operation::fetch_add(nowhere, 1),
            Operation::send(()).with_immediate(1),
        ] {
            let refused = client
                .worker
                .post(client.info.id, Token(0), operation)
                .unwrap_err();
            assert_eq!(refused.error.kind(), ErrorKind::Unsupported);
        }
        return client.tell(&mut server, b"still here");
    }

    let word = server.grant(&40u64.to_ne_bytes(), Roles::ATOMIC_TARGET);
    assert_eq!(
        client
            .run(Operation::fetch_add(word.remote(), 2))
            .result
            .unwrap()
            .previous,
        Some(40)
    );
    assert_eq!(
        client
            .run(Operation::compare_swap(word.remote(), 42, 7))
            .result
            .unwrap()
            .previous,
        Some(42)
    );
    assert_eq!(*word.revoke().unwrap(), 7u64.to_ne_bytes());

    client
        .run(Operation::send(()).with_immediate(0x0102_0304))
        .result
        .unwrap();
    assert_eq!(server.worker.receive().1.immediate, Some(0x0102_0304));
    let target = server.grant(&[0; 3], Roles::WRITE_TARGET);
    let source = filled(&client.info, b"abc", Roles::WRITE_SOURCE);
    client
        .run(Operation::write(source, target.remote()).with_immediate(9))
        .result
        .unwrap();
    let (_, transfer) = server.worker.receive();
    assert_eq!(
        (transfer.immediate, transfer.by_write, transfer.length),
        (Some(9), true, 3)
    );
}

fn granted_for_one_read(side: &mut Peer, bytes: &[u8]) -> Grant {
    let buffer = filled(&side.info, bytes, Roles::READ_SOURCE);
    let granted = side.run(Operation::grant(buffer, Roles::READ_SOURCE));
    granted.result.unwrap();
    granted.memory.into_grant().unwrap()
}

fn read(side: &mut Peer, remote: RemoteMemory) -> Result<Vec<u8>> {
    let completion = side.run(Operation::read(
        side.domain().allocate_sink(remote.len()).unwrap(),
        remote,
    ));
    completion.result?;
    Ok(completion.memory.into_sink().unwrap().bytes().into_owned())
}

fn a_grant_opens_memory_until_it_is_revoked(subject: Subject) {
    let (mut client, mut server) = subject.pair(&Options::new());
    assert_eq!(
        client.supports(Feature::MemoryWindows),
        subject.transport != Transport::Iwarp
    );
    let grant = granted_for_one_read(&mut client, b"secret");
    let remote = grant.remote();
    assert_eq!(read(&mut server, remote).unwrap(), b"secret");
    assert_eq!(*grant.revoke().unwrap(), *b"secret");
    read(&mut server, remote).unwrap_err();
    client.worker.ended();
}

fn a_send_closes_a_window(subject: Subject) {
    let (mut client, mut server) = subject.pair(&Options::new());
    let grant = granted_for_one_read(&mut client, b"once");
    server
        .run(Operation::send(()).invalidating(grant.remote().key()))
        .result
        .unwrap();
    assert_eq!(
        client.worker.receive().1.invalidated,
        Some(grant.remote().key())
    );
    assert_eq!(
        read(&mut server, grant.remote()).unwrap_err().kind(),
        ErrorKind::AccessDenied
    );
    grant.revoke().unwrap();
}

fn a_window_outlives_its_connection_closed(subject: Subject) {
    let before = subject.objects_at_rest();
    let (mut client, server) = subject.pair(&Options::new());
    let grant = granted_for_one_read(&mut client, b"kept");
    drop((client, server));
    assert_eq!(*grant.revoke().unwrap(), *b"kept");
    eventually("the queue pair is destroyed", || kernel_objects() == before);
}

fn a_write_out_of_bounds_ends_both_sides_and_touches_nothing(subject: Subject) {
    let (mut client, mut server) = subject.pair(&plain());
    let grant = server.grant(&[0; 8], Roles::WRITE_TARGET);
    let beyond = RemoteMemory::new(grant.remote().address(), 9, grant.remote().key());
    let written = client.run(Operation::write(
        filled(&client.info, &[1; 9], Roles::WRITE_SOURCE),
        beyond,
    ));
    let causes = (
        client.worker.ended().cause.kind(),
        server.worker.ended().cause.kind(),
    );
    if client.info.capabilities.behaviour.completion_means_delivery {
        assert_eq!(
            written.result.unwrap_err().raw_status(),
            Some(RawStatus::Completion(10))
        );
        assert_eq!(causes.0, ErrorKind::AccessDenied);
    } else {
        assert_eq!(causes.1, ErrorKind::AccessDenied);
    }
    assert_eq!(*grant.revoke().unwrap(), [0; 8]);
}

fn a_late_receive_is_waited_for(subject: Subject) {
    let (mut client, mut server) = subject.pair(&plain().own_receives(true));
    client
        .worker
        .post(
            client.info.id,
            Token(0),
            Operation::send(filled(&client.info, b"early", Roles::SEND_SOURCE)),
        )
        .unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    let received = server.run(Operation::receive(
        server.domain().allocate(4096, Roles::RECEIVE).unwrap(),
    ));
    assert_eq!(*received.memory.into_buffer().unwrap(), *b"early");

    let (mut client, _server) = subject.pair(&plain().own_receives(true).receive_retry_count(0));
    assert_eq!(
        client.run(Operation::send(())).result.unwrap_err().kind(),
        ErrorKind::ReceiverNotReady
    );
}

fn a_burst_larger_than_a_batch_needs_no_further_wakeup(subject: Subject) {
    let (mut client, mut server) =
        subject.pair(&plain().send_depth(300).receive_depth(300).receive_size(16));
    let message = |index: u16| {
        Operation::send(filled(
            &client.info,
            &index.to_be_bytes(),
            Roles::SEND_SOURCE,
        ))
    };
    let mut batch = (0..300)
        .map(|index| (Token(index.into()), message(index)))
        .collect();
    client
        .worker
        .post_batch(client.info.id, &mut batch)
        .unwrap();
    for index in 0..300 {
        assert_eq!(
            client.worker.completed(OperationKind::Send).token,
            Token(index)
        );
    }
    for index in 0..300u16 {
        assert_eq!(server.worker.receive().0, index.to_be_bytes());
    }
}

fn connections_draw_on_shared_receives(subject: Subject) {
    let mut server = subject.worker();
    let device = server.devices().unwrap().remove(0);
    let domain = server.open_domain(&device).unwrap();
    let queue = server.create_shared_receives(&domain, 32, 64).unwrap();
    for buffer in domain
        .allocate(32 * 64, Roles::RECEIVE)
        .unwrap()
        .into_chunks(64)
        .unwrap()
    {
        server
            .post_shared(queue, Token(0), Operation::receive(buffer))
            .unwrap();
    }
    let (_, address) = server
        .listen(
            &subject.v4(1),
            &Options::new().shared_receives(queue).receive_depth(4),
        )
        .unwrap();
    let mut client = subject.worker();
    let pairs: Vec<_> = (0..3)
        .map(|_| client.join(&mut server, address, &Options::new()))
        .collect();
    for (index, (ours, theirs)) in pairs.iter().enumerate().rev() {
        client.send(ours, &[index as u8]);
        let received = server.completed(OperationKind::Receive);
        assert_eq!(received.connection, theirs.id);
        assert_eq!(*received.memory.into_buffer().unwrap(), [index as u8]);
    }
    for (_, theirs) in pairs {
        server.abort(theirs.id);
        server.ended();
    }
    assert_eq!(server.close_shared_receives(queue).unwrap().len(), 29);
}

fn a_datagram_service_answers_lookups_and_senders(subject: Subject) {
    let options = Options::new().service(Service::Datagram);
    for at in [subject.v4(1), subject.v6(1)] {
        let (mut server, address) = subject.listening(at, &options);
        let mut clients = [subject.worker(), subject.worker()];
        clients[0].call(address, &options, &Offer::new().data(pattern(180)));
        let request = server.request();
        assert_eq!(request.private_data, pattern(180));
        server
            .accept(request.id, &Offer::new().data(pattern(136)), PATIENCE)
            .unwrap();
        let (first, endpoint) = (clients[0].connected(), server.connected());
        assert_eq!(first.private_data, pattern(136));

        clients[1].call(address, &options, &Offer::new());
        let request = server.request();
        server
            .accept(request.id, &Offer::new().endpoint(endpoint.id), PATIENCE)
            .unwrap();
        let infos = [first, clients[1].connected()];

        let largest = pattern(endpoint.capabilities.limits.datagram_size);
        let mut senders = Vec::new();
        for index in [0, 1, 0] {
            clients[index].send(&infos[index], &largest);
            let (datagram, transfer) = server.receive();
            assert_eq!(datagram, largest);
            let reply = Operation::send(filled(&endpoint, &[index as u8], Roles::SEND_SOURCE));
            server
                .run(&endpoint, reply.to(transfer.sender.unwrap()))
                .result
                .unwrap();
            assert_eq!(clients[index].receive().0, [index as u8]);
            senders.push(transfer.sender);
        }
        assert!(senders[0] == senders[2] && senders[0] != senders[1]);
    }
}

fn lookups_are_rejected_or_find_nobody(subject: Subject) {
    let options = Options::new().service(Service::Datagram);
    let (mut server, address) = subject.listening(subject.v4(1), &options);
    let mut client = subject.worker();
    client.call(address, &options, &Offer::new());
    let request = server.request();
    server
        .reject(request.id, RejectReason::Consumer, b"busy")
        .unwrap();
    let cause = client.ended().cause;
    assert!(
        cause.kind() == ErrorKind::Rejected && cause.data().starts_with(b"busy"),
        "{cause:?}"
    );
    client.call(address.with_port(9), &options, &Offer::new());
    assert_eq!(client.ended().cause.kind(), ErrorKind::NobodyListening);
}

fn datagrams_are_refused_on_iwarp() {
    let options = Options::new().service(Service::Datagram);
    assert_eq!(
        IWARP
            .worker()
            .listen(&IWARP.v4(1), &options)
            .unwrap_err()
            .kind(),
        ErrorKind::Unsupported
    );
}

fn raw_queues_are_the_connections_own(subject: Subject) {
    let (mut client, _server) = subject.pair_with(&plain().raw_queues(true), &plain());
    let raw = client.worker.raw_queues(client.info.id).unwrap();
    // SAFETY: an `ibv_qp` starts with five pointers: context, user data, domain and two queues.
    let [_, _, domain, sends, receives] =
        unsafe { raw.queue_pair.cast::<[*mut std::ffi::c_void; 5]>().read() };
    let completions = raw.completion_queue.as_ptr();
    assert_eq!(
        (domain, sends, receives),
        (raw.protection_domain.as_ptr(), completions, completions)
    );
}

/// On siw this also crosses the mmap offset that it cannot use.
fn many_connections_outgrow_a_completion_queue_and_leave_nothing(subject: Subject) {
    let before = subject.objects_at_rest();
    let options = Options::new().receive_depth(100).receive_size(16);
    let (mut server, address) = subject.listening(subject.v4(1), &options);
    let mut client = subject.worker();
    for round in 0..2u8 {
        let pairs: Vec<_> = (0..40)
            .map(|_| client.join(&mut server, address, &options))
            .collect();
        for (index, (ours, _)) in pairs.iter().enumerate() {
            client.send(ours, &[round, index as u8]);
            assert_eq!(server.receive().0, [round, index as u8]);
        }
        // Every receive is flushed at once.
        pairs.iter().for_each(|(ours, _)| client.abort(ours.id));
        for _ in 0..40 * 99 {
            server.completed(OperationKind::Receive).result.unwrap_err();
        }
        server.forget_events();
        client.forget_events();
    }
    drop((client, server));
    eventually("everything is destroyed", || kernel_objects() == before);
}
