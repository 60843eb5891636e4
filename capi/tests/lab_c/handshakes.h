// Choosing a transport, and every way to make and end a connection.

static void capabilities_decide_the_choice(void) {
    end it = new_end();
    const anyrdma_device *device;
    OK(anyrdma_devices(it.worker, NULL, &device));
    CHECK(device && !strcmp(device->transport, getenv("ANYRDMA_TRANSPORT")) && !device->problem);
    const anyrdma_capabilities *can = device->capabilities;
    bool is_roce = strstr(device->transport, "roce");
    CHECK(!can->unsupported[ANYRDMA_FEATURE_ECE] == is_roce);
    CHECK(can->emulated & ANYRDMA_BIT(ANYRDMA_FEATURE_CREDITS) && can->unsupported[63]);

    anyrdma_listener listener;
    const char *address;
    anyrdma_options options = ANYRDMA_INIT(anyrdma_options);
    OK(anyrdma_listen(it.worker, home, NULL, &listener, &address));
    OK(anyrdma_choose(it.worker, address, &options, &device));
    CHECK(!strcmp(device->transport, getenv("ANYRDMA_TRANSPORT")));
    options.required_features = ANYRDMA_BIT(ANYRDMA_FEATURE_ECE_APPLIED);
    FAILS(anyrdma_choose(it.worker, address, &options, &device), ANYRDMA_UNSUPPORTED, "ece-applied");

    anyrdma_domain domain, relaxed;
    OK(anyrdma_domain_open(it.worker, device->name, device->port, &domain));
    FAILS(anyrdma_domain_relax(domain, &relaxed), ANYRDMA_UNSUPPORTED,
          can->unsupported[ANYRDMA_FEATURE_RELAXED_ORDERING]);
    OK(anyrdma_domain_free(domain));
    OK(anyrdma_worker_free(it.worker));
}

static void each_step_carries_its_data(void) {
    end active, passive;
    anyrdma_options options = ANYRDMA_INIT(anyrdma_options);
    options.flags = ANYRDMA_OPTION_EMULATE_DISCONNECT_DATA | ANYRDMA_OPTION_REQUIRE_NEGOTIATION;
    options.send_depth = 8;
    options.receive_size = 512;
    options.outbound_reads = ANYRDMA_NONE;
    anyrdma_listener listener = approach(&active, &passive, &options);
    bool has_ece = has(&active, ANYRDMA_FEATURE_ECE), reviews = has(&active, ANYRDMA_FEATURE_REJECT_REPLY);

    static const char long_data[1024];
    const anyrdma_device *device;
    OK(anyrdma_devices(active.worker, &options, &device));
    anyrdma_offer offer = {
        .size = sizeof offer, .data = long_data, .data_length = device->capabilities->connect_data + 1};
    char limit[32];
    snprintf(limit, sizeof limit, "limit of %zu", device->capabilities->connect_data);
    FAILS(anyrdma_connect(active.worker, active.connection, &offer, WAIT), ANYRDMA_TOO_LARGE, limit);

    offer = offer_of("knock");
    offer.ece = (anyrdma_ece){0x1234, 7};
    if (!has_ece) {
        FAILS(anyrdma_connect(active.worker, active.connection, &offer, WAIT), ANYRDMA_UNSUPPORTED, "ece");
        offer.ece = (anyrdma_ece){0, 0};
    }
    offer.flags = reviews ? ANYRDMA_OFFER_REVIEW_REPLY : 0;
    OK(anyrdma_connect(active.worker, active.connection, &offer, WAIT));
    const anyrdma_info *info = next(&passive, ANYRDMA_EVENT_REQUEST).info;
    HOLDS(info, "knock");
    CHECK(info->listener.id == listener.id && !info->domain.id && info->ece.options == (has_ece ? 7 : 0));
    OK(anyrdma_prepare(passive.worker, passive.connection, &options, &info));
    CHECK(info->domain.id && info->send_depth == 8 && info->receive_size == 512);
    OK(anyrdma_set_context(passive.worker, passive.connection, &passive));
    offer = offer_of("come in");
    offer.ece = has_ece ? (anyrdma_ece){0x1234, 5} : offer.ece;
    OK(anyrdma_accept(passive.worker, passive.connection, &offer, WAIT));

    if (reviews) {
        info = next(&active, ANYRDMA_EVENT_REPLY).info;
        HOLDS(info, "come in");
        OK(anyrdma_confirm(active.worker, active.connection));
        FAILS(anyrdma_confirm(active.worker, active.connection), ANYRDMA_INVALID_STATE, "");
    }
    info = next(&active, ANYRDMA_EVENT_CONNECTED).info;
    HOLDS(info, "come in");
    CHECK(info->is_negotiated && info->outbound_reads == 0 && info->ece.options == (has_ece ? 5 : 0));
    CHECK(next(&passive, ANYRDMA_EVENT_CONNECTED).context == &passive);

    anyrdma_farewell farewell = {.size = sizeof farewell, .data = "bye", .data_length = 3};
    OK(anyrdma_disconnect(active.worker, active.connection, &farewell, WAIT));
    anyrdma_event event = next(&passive, ANYRDMA_EVENT_ENDED);
    CHECK(event.error->result == ANYRDMA_PEER_DISCONNECTED && event.context == &passive);
    HOLDS(event.error, "bye");
    event = next(&active, ANYRDMA_EVENT_ENDED);
    CHECK(event.error->result == ANYRDMA_CLOSED &&
          event.flags == (ANYRDMA_OUTCOME_DRAINED | ANYRDMA_OUTCOME_CONFIRMED));
    free_ends(&active, &passive);
}

static void a_reject_has_its_reason_and_data(void) {
    end active, passive;
    approach(&active, &passive, NULL);
    OK(anyrdma_connect(active.worker, active.connection, NULL, WAIT));
    next(&passive, ANYRDMA_EVENT_REQUEST);
    OK(anyrdma_reject(passive.worker, passive.connection, ANYRDMA_REJECT_VENDOR_OPTION, "no", 2));
    const anyrdma_error *error = next(&active, ANYRDMA_EVENT_ENDED).error;
    CHECK(error->result == ANYRDMA_REJECTED && error->reject_reason == ANYRDMA_REJECT_VENDOR_OPTION);
    HOLDS(error, "no");
    free_ends(&active, &passive);
}

static void described_ends_join(bool as_verbs) {
    end ends[2] = {new_end(), new_end()};
    const anyrdma_description *own[2];
    anyrdma_options options = {.size = sizeof options, .source = home, .flags = as_verbs ? ANYRDMA_OPTION_PLAIN : 0};
    anyrdma_offer offer = offer_of(as_verbs ? "" : "it is me");
    OK(anyrdma_describe(ends[0].worker, ANYRDMA_SIDE_ACTIVE, &options, &offer, &own[0]));
    OK(anyrdma_describe(ends[1].worker, ANYRDMA_SIDE_PASSIVE, &options, NULL, &own[1]));
    CHECK(!own[0]->queue_pair == !strstr(own[0]->info->transport, "roce"));
    for (int i = 1; i >= 0; i--) {
        anyrdma_connection connection = own[i]->info->connection;
        if (as_verbs)
            OK(anyrdma_join_queue_pair(ends[i].worker, connection, own[1 - i]->queue_pair, WAIT));
        else
            OK(anyrdma_join(ends[i].worker, connection, own[1 - i]->text, WAIT));
    }
    const anyrdma_info *info = next(&ends[1], ANYRDMA_EVENT_CONNECTED).info;
    HOLDS(info, as_verbs ? "" : "it is me");
    next(&ends[0], ANYRDMA_EVENT_CONNECTED);
    perform(&ends[0], operation(ANYRDMA_OPERATION_SEND, (anyrdma_memory){0}, 0, 0));
    CHECK(completion(&ends[1], ANYRDMA_OPERATION_RECEIVE).length == 0);
    free_ends(&ends[0], &ends[1]);
}

static void handshakes(void) {
    capabilities_decide_the_choice();
    each_step_carries_its_data();
    a_reject_has_its_reason_and_data();
    described_ends_join(false);
    if (strstr(getenv("ANYRDMA_TRANSPORT"), "roce"))
        described_ends_join(true);
}
