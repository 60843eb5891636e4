// Every kind of operation, on the caller's own memory.

static char text[] = "one two three";

// Takes events as a busy program does, fewer at a time than there are.
static size_t poll_some(end *it, anyrdma_event events[3]) {
    size_t count;
    bool armed;
    struct pollfd watched = {.events = POLLIN};
    OK(anyrdma_worker_descriptor(it->worker, &watched.fd));
    events[0].size = sizeof events[0];
    for (;;) {
        OK(anyrdma_poll(it->worker, events, 3, &count));
        if (count)
            return count;
        OK(anyrdma_arm(it->worker, &armed));
        CHECK(!armed || poll(&watched, 1, WAIT) == 1);
    }
}

// There are more messages than the library has receives, so it must post those again.
static void a_batch_stops_where_the_queue_is_full_and_keeps_its_order(void) {
    enum { DEPTH = 40 };
    end active, passive;
    pair(&active, &passive, &(anyrdma_options){.size = sizeof(anyrdma_options), .send_depth = DEPTH});
    OK(anyrdma_set_context(passive.worker, passive.connection, text));
    anyrdma_memory memory[2] = {registered(&active, text, sizeof text, ANYRDMA_ROLE_SEND_SOURCE),
                                registered(&active, text + 4, 9, ANYRDMA_ROLE_SEND_SOURCE)};
    anyrdma_operation batch[DEPTH + 2];
    for (size_t i = 0; i < DEPTH + 2; i++) {
        batch[i] = operation(ANYRDMA_OPERATION_SEND, memory[i % 2], i % 3, i % 7);
        batch[i].token = i;
    }
    size_t posted;
    FAILS(anyrdma_post(active.worker, active.connection, batch, DEPTH + 2, &posted), ANYRDMA_WOULD_BLOCK, "full");
    CHECK(posted == DEPTH && anyrdma_last_error()->is_retryable);
    FAILS(anyrdma_memory_deregister(memory[1]), ANYRDMA_INVALID_STATE, "still uses");
    CHECK(anyrdma_last_error()->fix);

    anyrdma_event events[3];
    for (size_t got = 0; got < DEPTH;)
        for (size_t i = 0, count = poll_some(&passive, events); i < count; i++, got++) {
            CHECK(events[i].token == ANYRDMA_TOKEN_RECEIVE && events[i].context == text);
            CHECK(events[i].length == got % 7 && !memcmp(events[i].data, text + got % 2 * 4 + got % 3, got % 7));
        }
    size_t done = 0, writable = 0;
    while (done < DEPTH || !writable)
        for (size_t i = 0, count = poll_some(&active, events); i < count; i++) {
            if (events[i].kind == ANYRDMA_EVENT_WRITABLE)
                writable++;
            else
                CHECK(events[i].kind == ANYRDMA_EVENT_COMPLETED && !events[i].error && events[i].token == done++);
        }
    OK(anyrdma_memory_deregister(memory[0]));
    OK(anyrdma_memory_deregister(memory[1]));
    free_ends(&active, &passive);
}

static void own_receives_take_lists_and_fail_at_the_end(void) {
    end active, passive;
    char inbox[32] = "";
    pair(&active, &passive,
         &(anyrdma_options){.size = sizeof(anyrdma_options), .flags = ANYRDMA_OPTION_OWN_RECEIVES, .receive_size = 16});
    anyrdma_memory source = registered(&active, text, sizeof text, ANYRDMA_ROLE_SEND_SOURCE);
    anyrdma_memory target = registered(&passive, inbox, sizeof inbox, ANYRDMA_ROLE_RECEIVE);
    anyrdma_operation receives[2] = {operation(ANYRDMA_OPERATION_RECEIVE, target, 16, 16),
                                     operation(ANYRDMA_OPERATION_RECEIVE, target, 0, 16)};
    receives[1].token = 9;
    OK(anyrdma_post(passive.worker, passive.connection, receives, 2, NULL));

    anyrdma_segment parts[] = {{source, 8, 5}, {source, 3, 4}};
    anyrdma_operation send = {
        .size = sizeof send, .kind = ANYRDMA_OPERATION_SEND, .segments = parts, .segment_count = 2};
    send.flags = ANYRDMA_POST_SEGMENTS | ANYRDMA_POST_FENCE | ANYRDMA_POST_SOLICITED | ANYRDMA_POST_IMMEDIATE;
    send.immediate = 77;
    bool has_immediate = has(&active, ANYRDMA_FEATURE_IMMEDIATE);
    if (!has_immediate) {
        FAILS(anyrdma_post(active.worker, active.connection, &send, 1, NULL), ANYRDMA_UNSUPPORTED, "immediate");
        send.flags &= ~ANYRDMA_POST_IMMEDIATE;
    }
    perform(&active, send);
    anyrdma_event event = completion(&passive, ANYRDMA_OPERATION_RECEIVE);
    CHECK(event.length == 9 && !event.data && !strcmp(inbox + 16, "three two"));
    CHECK(has_immediate ? event.flags == ANYRDMA_OUTCOME_IMMEDIATE && event.immediate == 77 : !event.flags);

    OK(anyrdma_abort(passive.worker, passive.connection));
    event = next(&passive, ANYRDMA_EVENT_COMPLETED);
    CHECK(event.token == 9 && event.error && event.error->result == ANYRDMA_CLOSED);
    OK(anyrdma_memory_deregister(target));
    OK(anyrdma_memory_deregister(source));
    free_ends(&active, &passive);
}

static void a_grant_is_written_read_and_counted_until_it_is_revoked(void) {
    end active, passive;
    uint64_t open[4] = {0};
    char sink[16] = "", copy[4] = "";
    pair(&active, &passive, NULL);
    bool has_atomics = has(&active, ANYRDMA_FEATURE_ATOMICS);
    uint32_t roles =
        ANYRDMA_ROLE_READ_SOURCE | ANYRDMA_ROLE_WRITE_TARGET | (has_atomics ? ANYRDMA_ROLE_ATOMIC_TARGET : 0);
    anyrdma_grant grant;
    anyrdma_remote remote;
    uint8_t bytes[ANYRDMA_REMOTE_SIZE];
    OK(anyrdma_grant_open(passive.domain, open, sizeof open, roles, &grant));
    OK(anyrdma_grant_remote(grant, &remote));
    OK(anyrdma_remote_encode(remote, bytes));
    OK(anyrdma_grant_write(grant, 3, " more", 5));

    anyrdma_memory source = registered(&active, text, sizeof text, ANYRDMA_ROLE_WRITE_SOURCE);
    anyrdma_memory target = registered(&active, sink, sizeof sink, ANYRDMA_ROLE_READ_SINK);
    anyrdma_operation write = operation(ANYRDMA_OPERATION_WRITE, source, 4, 3);
    anyrdma_operation read = operation(ANYRDMA_OPERATION_READ, target, 2, 14);
    OK(anyrdma_remote_decode(bytes, sizeof bytes, &write.remote));
    read.remote = write.remote;
    read.remote.length = 8;
    CHECK(perform(&active, write).length == 3);
    CHECK(perform(&active, read).length == 8 && !strcmp(sink + 2, "two more"));
    OK(anyrdma_grant_read(grant, 0, copy, 3));
    CHECK(!strcmp(copy, "two"));

    anyrdma_operation atomic = {
        .size = sizeof atomic, .kind = ANYRDMA_OPERATION_ATOMIC, .remote = remote, .operand = 5};
    atomic.remote.address += 8;
    atomic.remote.length = 8;
    if (has_atomics) {
        CHECK(perform(&active, atomic).previous == 0);
        atomic.flags = ANYRDMA_POST_COMPARE_SWAP;
        atomic.expected = 5;
        atomic.operand = 11;
        CHECK(perform(&active, atomic).previous == 5);
    } else
        FAILS(anyrdma_post(active.worker, active.connection, &atomic, 1, NULL), ANYRDMA_UNSUPPORTED, "atomics");

    OK(anyrdma_grant_revoke(grant));
    CHECK(open[1] == (has_atomics ? 11 : 0));
    OK(anyrdma_post(active.worker, active.connection, &read, 1, NULL));
    CHECK(next(&active, ANYRDMA_EVENT_COMPLETED).error);
    OK(anyrdma_memory_deregister(source));
    OK(anyrdma_memory_deregister(target));
    free_ends(&active, &passive);
}

// Runs of one kind have a path of their own. The rounds take the send queue's ring past its end.
static void runs_of_writes_and_reads_stop_at_a_refusal(void) {
    enum { RUN = 5, GOOD = 2 * RUN };
    end active, passive;
    char open[RUN] = "", sink[RUN];
    pair(&active, &passive, NULL);
    anyrdma_grant grant;
    anyrdma_remote remote;
    OK(anyrdma_grant_open(passive.domain, open, RUN, ANYRDMA_ROLE_READ_SOURCE | ANYRDMA_ROLE_WRITE_TARGET, &grant));
    OK(anyrdma_grant_remote(grant, &remote));
    anyrdma_memory source = registered(&active, text, sizeof text, ANYRDMA_ROLE_WRITE_SOURCE);
    anyrdma_memory target = registered(&active, sink, RUN, ANYRDMA_ROLE_READ_SINK);
    for (size_t round = 0; round < 4; round++) {
        anyrdma_operation batch[GOOD + 2];
        for (size_t i = 0; i < GOOD + 2; i++) {
            batch[i] = i < RUN ? operation(ANYRDMA_OPERATION_WRITE, source, round + i, 1)
                               : operation(ANYRDMA_OPERATION_READ, target, i % RUN, 1);
            batch[i].remote = (anyrdma_remote){remote.address + i % RUN, 1, remote.key};
            batch[i].token = i;
        }
        // The queue refuses the one, and the memory the other.
        batch[GOOD].local.length = round % 2 ? 0 : RUN + 1;
        size_t posted;
        FAILS(anyrdma_post(active.worker, active.connection, batch, GOOD + 2, &posted), ANYRDMA_INVALID_INPUT,
              round % 2 ? "does not fit" : "do not lie within");
        CHECK(posted == GOOD);
        anyrdma_event events[3];
        for (size_t done = 0; done < GOOD;)
            for (size_t i = 0, count = poll_some(&active, events); i < count; i++, done++)
                CHECK(events[i].token == done && events[i].operation == batch[done].kind && events[i].length == 1 &&
                      !events[i].error);
        CHECK(!memcmp(sink, text + round, RUN));
    }
    OK(anyrdma_memory_deregister(source));
    OK(anyrdma_memory_deregister(target));
    OK(anyrdma_grant_revoke(grant));
    free_ends(&active, &passive);
}

static void a_grant_for_one_io_holds_its_memory(void) {
    end active, passive;
    char block[8] = "";
    pair(&active, &passive, NULL);
    anyrdma_memory source = registered(&active, text, sizeof text, ANYRDMA_ROLE_WRITE_SOURCE);
    anyrdma_memory target = registered(&passive, block, sizeof block, ANYRDMA_ROLE_WRITE_TARGET);
    anyrdma_operation open = operation(ANYRDMA_OPERATION_GRANT, target, 1, 3);
    open.roles = ANYRDMA_ROLE_WRITE_TARGET;
    anyrdma_grant grant = perform(&passive, open).grant;

    anyrdma_operation write = operation(ANYRDMA_OPERATION_WRITE, source, 0, 3);
    OK(anyrdma_grant_remote(grant, &write.remote));
    perform(&active, write);
    bool invalidates = has(&active, ANYRDMA_FEATURE_REMOTE_INVALIDATION);
    anyrdma_operation send = {.size = sizeof send, .kind = ANYRDMA_OPERATION_SEND, .remote = write.remote};
    send.flags = invalidates ? ANYRDMA_POST_INVALIDATE : 0;
    perform(&active, send);
    anyrdma_event event = completion(&passive, ANYRDMA_OPERATION_RECEIVE);
    CHECK(invalidates ? event.flags == ANYRDMA_OUTCOME_INVALIDATED && event.invalidated == write.remote.key
                      : !event.flags);

    FAILS(anyrdma_memory_deregister(target), ANYRDMA_INVALID_STATE, "still uses");
    OK(anyrdma_grant_revoke(grant));
    OK(anyrdma_memory_deregister(target));
    OK(anyrdma_memory_deregister(source));
    CHECK(!strcmp(block + 1, "one"));
    free_ends(&active, &passive);
}

static void shared_receives_serve_a_connection(void) {
    end active, passive;
    char inbox[4][16] = {""};
    approach(&active, &passive, NULL);
    OK(anyrdma_connect(active.worker, active.connection, NULL, WAIT));
    const anyrdma_info *request = next(&passive, ANYRDMA_EVENT_REQUEST).info;
    anyrdma_domain domain;
    anyrdma_options options = {.size = sizeof options, .receive_size = 16};
    OK(anyrdma_domain_open(passive.worker, request->device, request->port, &domain));
    OK(anyrdma_shared_receives_new(passive.worker, domain, 4, 16, &options.shared_receives));
    passive.domain = domain;
    anyrdma_memory target = registered(&passive, inbox, sizeof inbox, ANYRDMA_ROLE_RECEIVE);
    anyrdma_operation receives[4];
    for (size_t i = 0; i < 4; i++) {
        receives[i] = operation(ANYRDMA_OPERATION_RECEIVE, target, 16 * i, 16);
        receives[i].token = i;
    }
    size_t posted;
    OK(anyrdma_shared_receives_post(passive.worker, options.shared_receives, receives, 4, &posted));
    CHECK(posted == 4);
    OK(anyrdma_prepare(passive.worker, passive.connection, &options, NULL));
    OK(anyrdma_accept(passive.worker, passive.connection, NULL, WAIT));
    next(&active, ANYRDMA_EVENT_CONNECTED);
    next(&passive, ANYRDMA_EVENT_CONNECTED);

    anyrdma_memory source = registered(&active, text, sizeof text, ANYRDMA_ROLE_SEND_SOURCE);
    perform(&active, operation(ANYRDMA_OPERATION_SEND, source, 0, 3));
    CHECK(!strcmp(inbox[completion(&passive, ANYRDMA_OPERATION_RECEIVE).token], "one"));
    FAILS(anyrdma_shared_receives_free(passive.worker, options.shared_receives), ANYRDMA_INVALID_STATE, "");
    OK(anyrdma_abort(passive.worker, passive.connection));
    next(&passive, ANYRDMA_EVENT_ENDED);
    OK(anyrdma_shared_receives_free(passive.worker, options.shared_receives));
    FAILS(anyrdma_shared_receives_free(passive.worker, options.shared_receives), ANYRDMA_BAD_HANDLE, "stale");
    OK(anyrdma_memory_deregister(target));
    OK(anyrdma_memory_deregister(source));
    OK(anyrdma_domain_free(domain));
    free_ends(&active, &passive);
}

static void a_datagram_is_answered_to_its_sender(void) {
    end active, passive;
    pair(&active, &passive, &(anyrdma_options){.size = sizeof(anyrdma_options), .flags = ANYRDMA_OPTION_DATAGRAMS});
    anyrdma_memory source = registered(&passive, text, sizeof text, ANYRDMA_ROLE_SEND_SOURCE);
    perform(&active, operation(ANYRDMA_OPERATION_SEND, (anyrdma_memory){0}, 0, 0));
    anyrdma_operation reply = operation(ANYRDMA_OPERATION_SEND, source, 8, 5);
    reply.flags = ANYRDMA_POST_TO_PEER;
    reply.peer = completion(&passive, ANYRDMA_OPERATION_RECEIVE).sender;
    perform(&passive, reply);
    anyrdma_event event = completion(&active, ANYRDMA_OPERATION_RECEIVE);
    CHECK(event.length == 5 && !memcmp(event.data, "three", 5));
    OK(anyrdma_memory_deregister(source));
    free_ends(&active, &passive);
}

static void operations(void) {
    a_batch_stops_where_the_queue_is_full_and_keeps_its_order();
    own_receives_take_lists_and_fail_at_the_end();
    a_grant_is_written_read_and_counted_until_it_is_revoked();
    runs_of_writes_and_reads_stop_at_a_refusal();
    a_grant_for_one_io_holds_its_memory();
    shared_receives_serve_a_connection();
    if (strstr(getenv("ANYRDMA_TRANSPORT"), "roce"))
        a_datagram_is_answered_to_its_sender();
}

// Standard input is a dma-buf. Its first four bytes are written over the next four.
static void dma_buf(void) {
    end active, passive;
    pair(&active, &passive, NULL);
    anyrdma_grant grant;
    anyrdma_operation write = operation(ANYRDMA_OPERATION_WRITE, (anyrdma_memory){0}, 1, 4);
    OK(anyrdma_memory_register_dma_buf(active.domain, 0, 0, 4, ANYRDMA_ROLE_WRITE_SOURCE, &write.local.memory));
    OK(anyrdma_grant_open_dma_buf(passive.domain, 0, 4, 4, ANYRDMA_ROLE_WRITE_TARGET, &grant));
    OK(anyrdma_grant_remote(grant, &write.remote));
    FAILS(anyrdma_grant_write(grant, 0, "x", 1), ANYRDMA_INVALID_INPUT, "dma-buf");
    FAILS(anyrdma_post(active.worker, active.connection, &write, 1, NULL), ANYRDMA_INVALID_INPUT, "do not lie within");
    write.local.offset = 0;
    perform(&active, write);
    perform(&active, operation(ANYRDMA_OPERATION_SEND, (anyrdma_memory){0}, 0, 0));
    completion(&passive, ANYRDMA_OPERATION_RECEIVE);
    OK(anyrdma_memory_deregister(write.local.memory));
    OK(anyrdma_grant_revoke(grant));
    free_ends(&active, &passive);
}
