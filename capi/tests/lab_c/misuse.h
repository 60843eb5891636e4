// Null pointers, stale handles, wrong struct sizes and calls in the wrong state.

#define IS_NULL(call) FAILS(call, ANYRDMA_INVALID_INPUT, "is NULL")
#define IS_STALE(call) FAILS(call, ANYRDMA_BAD_HANDLE, "handle")
#define IS_INVALID(call, words) FAILS(call, ANYRDMA_INVALID_INPUT, words)
#define IS_OUT_OF_STEP(call) FAILS(call, ANYRDMA_INVALID_STATE, "")

// Somewhere for each kind of output to go.
static struct {
    anyrdma_worker worker;
    anyrdma_listener listener;
    anyrdma_connection connection;
    anyrdma_domain domain;
    anyrdma_memory memory;
    anyrdma_grant grant;
    anyrdma_remote remote;
    anyrdma_shared_receives queue;
    anyrdma_client client;
    anyrdma_event event;
    const anyrdma_device *device;
    const anyrdma_info *info;
    const anyrdma_description *description;
    size_t count;
    int descriptor;
    bool armed;
    char bytes[4096];
} out = {.event = ANYRDMA_INIT(anyrdma_event)};

static const anyrdma_operation empty = {.size = sizeof empty, .kind = ANYRDMA_OPERATION_SEND};
static const char nowhere[] = "127.0.0.1:0";

static void null_pointers(end *it, anyrdma_grant grant) {
    anyrdma_worker worker = it->worker;
    IS_NULL(anyrdma_worker_new(NULL, NULL));
    IS_NULL(anyrdma_worker_descriptor(worker, NULL));
    IS_NULL(anyrdma_devices(worker, NULL, NULL));
    IS_NULL(anyrdma_choose(worker, NULL, NULL, &out.device));
    IS_NULL(anyrdma_choose(worker, nowhere, NULL, NULL));
    IS_NULL(anyrdma_listen(worker, NULL, NULL, &out.listener, NULL));
    IS_NULL(anyrdma_listen(worker, home, NULL, NULL, NULL));
    IS_NULL(anyrdma_resolve(worker, NULL, NULL, 0, &out.connection));
    IS_NULL(anyrdma_resolve(worker, nowhere, NULL, 0, NULL));
    anyrdma_offer offer = {.size = sizeof offer, .data_length = 1};
    IS_NULL(anyrdma_connect(worker, it->connection, &offer, 0));
    IS_NULL(anyrdma_accept(worker, it->connection, &offer, 0));
    IS_NULL(anyrdma_reject(worker, it->connection, ANYRDMA_REJECT_CONSUMER, NULL, 1));
    anyrdma_farewell farewell = {.size = sizeof farewell, .data_length = 1};
    IS_NULL(anyrdma_disconnect(worker, it->connection, &farewell, 0));
    IS_NULL(anyrdma_describe(worker, ANYRDMA_SIDE_ACTIVE, NULL, NULL, NULL));
    IS_NULL(anyrdma_join(worker, it->connection, NULL, 0));
    IS_NULL(anyrdma_join_queue_pair(worker, it->connection, NULL, 0));
    IS_NULL(anyrdma_domain_open(worker, NULL, 1, &out.domain));
    IS_NULL(anyrdma_domain_open(worker, "any", 1, NULL));
    IS_NULL(anyrdma_domain_relax(it->domain, NULL));
    IS_NULL(anyrdma_memory_register(it->domain, NULL, 1, ANYRDMA_ROLE_RECEIVE, &out.memory));
    IS_NULL(anyrdma_memory_register(it->domain, out.bytes, 1, ANYRDMA_ROLE_RECEIVE, NULL));
    IS_NULL(anyrdma_memory_register_dma_buf(it->domain, 0, 0, 1, ANYRDMA_ROLE_RECEIVE, NULL));
    IS_NULL(anyrdma_grant_open(it->domain, NULL, 1, ANYRDMA_ROLE_READ_SOURCE, &out.grant));
    IS_NULL(anyrdma_grant_open(it->domain, out.bytes, 1, ANYRDMA_ROLE_READ_SOURCE, NULL));
    IS_NULL(anyrdma_grant_open_dma_buf(it->domain, 0, 0, 1, ANYRDMA_ROLE_READ_SOURCE, NULL));
    IS_NULL(anyrdma_grant_remote(grant, NULL));
    IS_NULL(anyrdma_grant_read(grant, 0, NULL, 1));
    IS_NULL(anyrdma_grant_write(grant, 0, NULL, 1));
    IS_NULL(anyrdma_remote_encode(out.remote, NULL));
    IS_NULL(anyrdma_remote_decode(NULL, ANYRDMA_REMOTE_SIZE, &out.remote));
    IS_NULL(anyrdma_remote_decode(out.bytes, ANYRDMA_REMOTE_SIZE, NULL));
    IS_NULL(anyrdma_post(worker, it->connection, NULL, 1, NULL));
    anyrdma_operation list = {.size = sizeof list, .kind = ANYRDMA_OPERATION_SEND, .flags = ANYRDMA_POST_SEGMENTS};
    list.segment_count = 1;
    IS_NULL(anyrdma_post(worker, it->connection, &list, 1, NULL));
    IS_NULL(anyrdma_shared_receives_new(worker, it->domain, 1, 1, NULL));
    IS_NULL(anyrdma_poll(worker, NULL, 1, &out.count));
    IS_NULL(anyrdma_poll(worker, &out.event, 1, NULL));
    IS_NULL(anyrdma_wait(worker, NULL, 1, 0, &out.count));
    IS_NULL(anyrdma_arm(worker, NULL));
    IS_NULL(anyrdma_client_connect(NULL, NULL, NULL, NULL, 0, &out.client));
    IS_NULL(anyrdma_client_connect(NULL, nowhere, NULL, NULL, 0, NULL));
}

static void wrong_sizes(end *it) {
    const uint32_t sizes[] = {0, 8, sizeof(anyrdma_event) + 1, 0xdeadbee0};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        uint32_t size = sizes[i];
        IS_INVALID(anyrdma_devices(it->worker, &(anyrdma_options){.size = size}, &out.device), "ANYRDMA_INIT");
        IS_INVALID(anyrdma_connect(it->worker, it->connection, &(anyrdma_offer){.size = size}, 0), "size of");
        IS_INVALID(anyrdma_disconnect(it->worker, it->connection, &(anyrdma_farewell){.size = size}, 0), "size of");
        IS_INVALID(anyrdma_join_queue_pair(it->worker, it->connection, &(anyrdma_queue_pair){.size = size}, 0),
                   "size of");
        IS_INVALID(anyrdma_post(it->worker, it->connection, &(anyrdma_operation){.size = size}, 1, NULL), "size of");
        IS_INVALID(anyrdma_poll(it->worker, &(anyrdma_event){.size = size}, 1, &out.count), "size of");
    }

    // A program that was built for a later release works until it uses what this one lacks.
    struct {
        anyrdma_operation known;
        uint64_t later;
    } sends[2] = {{empty, 0}, {empty, 1}};
    struct {
        anyrdma_event known;
        uint64_t later;
    } events[2] = {{{.size = sizeof events[0]}, 1}, {{0}, 1}};
    sends[0].known.size = sizeof sends[0];
    sends[1].known.token = 2;
    IS_INVALID(anyrdma_post(it->worker, it->connection, &sends[0].known, 2, &out.count), "does not know");
    CHECK(out.count == 0);
    sends[1].later = 0;
    OK(anyrdma_post(it->worker, it->connection, &sends[0].known, 2, NULL));
    for (size_t got = 0; got < 2; got += out.count) {
        OK(anyrdma_wait(it->worker, &events[0].known, 2, WAIT, &out.count));
        CHECK(out.count && events[out.count - 1].known.size == sizeof events[0] && !events[out.count - 1].later);
    }
    CHECK(events[out.count - 1].known.token == 2);
}

static void wrong_numbers(end *it, anyrdma_memory memory, anyrdma_grant grant) {
    anyrdma_worker worker = it->worker;
    IS_INVALID(anyrdma_worker_new("carrier-pigeon", &out.worker), "the choices are");
    IS_INVALID(anyrdma_worker_new("\xff", &out.worker), "UTF-8");
    IS_INVALID(anyrdma_describe(worker, 0, NULL, NULL, &out.description), "no side");
    IS_INVALID(anyrdma_poll(worker, &out.event, 0, &out.count), "no room");
    IS_INVALID(anyrdma_poll(worker, &out.event, SIZE_MAX, &out.count), "cannot have a length");
    IS_INVALID(anyrdma_memory_register(it->domain, out.bytes, 1, 1 << 20, &out.memory), "unknown flags");
    IS_INVALID(anyrdma_memory_register(it->domain, out.bytes, 1, 0, &out.memory), "at least one role");
    IS_INVALID(anyrdma_memory_register(it->domain, out.bytes, SIZE_MAX, 1, &out.memory), "cannot have a length");
    IS_INVALID(anyrdma_memory_register_dma_buf(it->domain, -1, 0, 1, 1, &out.memory), "not a descriptor");
    IS_INVALID(anyrdma_grant_read(grant, SIZE_MAX, out.bytes, 2), "does not lie within");
    FAILS(anyrdma_domain_open(worker, "absent", 1, &out.domain), ANYRDMA_NO_DEVICE, "absent");

    anyrdma_options options = {.size = sizeof options, .flags = 1u << 31};
    IS_INVALID(anyrdma_devices(worker, &options, &out.device), "unknown flags");
    options = (anyrdma_options){.size = sizeof options, .required_features = ANYRDMA_BIT(63)};
    IS_INVALID(anyrdma_devices(worker, &options, &out.device), "no feature 63");
    options = (anyrdma_options){.size = sizeof options, .retry_count = 256};
    FAILS(anyrdma_devices(worker, &options, &out.device), ANYRDMA_TOO_LARGE, "retry_count");
    options = (anyrdma_options){.size = sizeof options, .flags = ANYRDMA_OPTION_OWN_RECEIVES};
    IS_INVALID(anyrdma_client_connect(NULL, nowhere, &options, NULL, 0, &out.client), "use a worker");

    struct {
        anyrdma_operation operation;
        const char *words;
    } wrong[] = {
        {operation(0, memory, 0, 1), "no kind"},
        {operation(ANYRDMA_OPERATION_SEND, memory, 1, sizeof out.bytes), "do not lie within"},
        {operation(ANYRDMA_OPERATION_SEND, memory, SIZE_MAX, 2), "do not lie within"},
        {operation(ANYRDMA_OPERATION_WRITE, memory, 0, 1), "not for Roles(WRITE_SOURCE)"},
        {operation(ANYRDMA_OPERATION_READ, memory, 0, 1), "READ_SINK"},
        {{.size = sizeof empty, .kind = ANYRDMA_OPERATION_SEND, .flags = 1u << 31}, "unknown flags"},
        {{.size = sizeof empty,
          .kind = ANYRDMA_OPERATION_RECEIVE,
          .token = ANYRDMA_TOKEN_RECEIVE,
          .local = {memory, 0, 1}},
         "the library's"},
    };
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        IS_INVALID(anyrdma_post(worker, it->connection, &wrong[i].operation, 1, NULL), wrong[i].words);
}

static void stale_connection(anyrdma_worker worker, anyrdma_connection connection) {
    IS_STALE(anyrdma_set_context(worker, connection, NULL));
    IS_STALE(anyrdma_connect(worker, connection, NULL, 0));
    IS_STALE(anyrdma_confirm(worker, connection));
    IS_STALE(anyrdma_prepare(worker, connection, NULL, NULL));
    IS_STALE(anyrdma_accept(worker, connection, NULL, 0));
    IS_STALE(anyrdma_reject(worker, connection, ANYRDMA_REJECT_CONSUMER, NULL, 0));
    IS_STALE(anyrdma_disconnect(worker, connection, NULL, 0));
    IS_STALE(anyrdma_abort(worker, connection));
    IS_STALE(anyrdma_join(worker, connection, "", 0));
    IS_STALE(anyrdma_join_queue_pair(worker, connection, NULL, 0));
    IS_STALE(anyrdma_post(worker, connection, &empty, 1, NULL));
}

// Gives a number that stands for nothing to every call, as every kind of handle.
static void stale(end *live, uint64_t id) {
    anyrdma_worker worker = {id};
    anyrdma_domain domain = {id};
    anyrdma_grant grant = {id};
    anyrdma_client client = {id};
    stale_connection(worker, live->connection);
    stale_connection(live->worker, (anyrdma_connection){id});
    IS_STALE(anyrdma_worker_free(worker));
    IS_STALE(anyrdma_worker_descriptor(worker, &out.descriptor));
    IS_STALE(anyrdma_devices(worker, NULL, &out.device));
    IS_STALE(anyrdma_choose(worker, nowhere, NULL, &out.device));
    IS_STALE(anyrdma_listen(worker, home, NULL, &out.listener, NULL));
    IS_STALE(anyrdma_resolve(worker, nowhere, NULL, 0, &out.connection));
    IS_STALE(anyrdma_describe(worker, ANYRDMA_SIDE_ACTIVE, NULL, NULL, &out.description));
    IS_STALE(anyrdma_domain_open(worker, "any", 1, &out.domain));
    IS_STALE(anyrdma_poll(worker, &out.event, 1, &out.count));
    IS_STALE(anyrdma_wait(worker, &out.event, 1, 0, &out.count));
    IS_STALE(anyrdma_arm(worker, &out.armed));
    IS_STALE(anyrdma_close_listener(live->worker, (anyrdma_listener){id}));
    IS_STALE(anyrdma_domain_free(domain));
    IS_STALE(anyrdma_domain_relax(domain, &out.domain));
    IS_STALE(anyrdma_memory_register(domain, out.bytes, 1, ANYRDMA_ROLE_RECEIVE, &out.memory));
    IS_STALE(anyrdma_memory_register_dma_buf(domain, 0, 0, 1, ANYRDMA_ROLE_RECEIVE, &out.memory));
    IS_STALE(anyrdma_memory_deregister((anyrdma_memory){id}));
    anyrdma_operation send = operation(ANYRDMA_OPERATION_SEND, (anyrdma_memory){id}, 0, 1);
    IS_STALE(anyrdma_post(live->worker, live->connection, &send, 1, NULL));
    IS_STALE(anyrdma_grant_open(domain, out.bytes, 1, ANYRDMA_ROLE_READ_SOURCE, &out.grant));
    IS_STALE(anyrdma_grant_open_dma_buf(domain, 0, 0, 1, ANYRDMA_ROLE_READ_SOURCE, &out.grant));
    IS_STALE(anyrdma_grant_remote(grant, &out.remote));
    IS_STALE(anyrdma_grant_read(grant, 0, out.bytes, 1));
    IS_STALE(anyrdma_grant_write(grant, 0, out.bytes, 1));
    IS_STALE(anyrdma_grant_revoke(grant));
    IS_STALE(anyrdma_shared_receives_new(live->worker, domain, 1, 1, &out.queue));
    IS_STALE(anyrdma_shared_receives_post(live->worker, (anyrdma_shared_receives){id}, &empty, 1, NULL));
    IS_STALE(anyrdma_shared_receives_free(live->worker, (anyrdma_shared_receives){id}));
    IS_STALE(anyrdma_client_info(client, &out.info));
    IS_STALE(anyrdma_client_send(client, NULL, 0, 0));
    IS_STALE(anyrdma_client_receive(client, out.bytes, sizeof out.bytes, 0, &out.event));
    IS_STALE(anyrdma_client_perform(client, &empty, 0, &out.event));
    IS_STALE(anyrdma_client_disconnect(client, NULL, 0, NULL));
    IS_STALE(anyrdma_client_free(client));
}

static void *accept_one(void *server) {
    end *it = server;
    OK(anyrdma_accept(it->worker, next(it, ANYRDMA_EVENT_REQUEST).connection, NULL, WAIT));
    next(it, ANYRDMA_EVENT_CONNECTED);
    return NULL;
}

// Returns the client's handle, once it is freed.
static uint64_t misused_client(void) {
    end server = new_end();
    const char *bound;
    char address[64];
    pthread_t thread;
    anyrdma_client client;
    OK(anyrdma_listen(server.worker, home, NULL, &out.listener, &bound));
    snprintf(address, sizeof address, "%s", bound);
    CHECK(!pthread_create(&thread, NULL, accept_one, &server));
    OK(anyrdma_client_connect(NULL, address, NULL, NULL, WAIT, &client));
    CHECK(!pthread_join(thread, NULL));

    IS_NULL(anyrdma_client_info(client, NULL));
    IS_NULL(anyrdma_client_send(client, NULL, 1, 0));
    IS_NULL(anyrdma_client_receive(client, NULL, sizeof out.bytes, 0, &out.event));
    IS_NULL(anyrdma_client_receive(client, out.bytes, sizeof out.bytes, 0, NULL));
    IS_NULL(anyrdma_client_perform(client, NULL, 0, &out.event));
    IS_NULL(anyrdma_client_perform(client, &empty, 0, NULL));
    IS_INVALID(anyrdma_client_receive(client, out.bytes, 16, 0, &out.event), "below the receive size");
    FAILS(anyrdma_client_receive(client, out.bytes, sizeof out.bytes, 0, &out.event), ANYRDMA_TIMED_OUT, "");
    OK(anyrdma_client_disconnect(client, NULL, WAIT, NULL));
    FAILS(anyrdma_client_send(client, NULL, 0, WAIT), ANYRDMA_CLOSED, "");
    OK(anyrdma_client_free(client));
    OK(anyrdma_worker_free(server.worker));
    return client.id;
}

static void misuse(void) {
    CHECK(anyrdma_last_error()->result == ANYRDMA_OK);
    end early, listening, active, passive;
    anyrdma_listener listener = approach(&early, &listening, NULL);
    IS_OUT_OF_STEP(anyrdma_post(early.worker, early.connection, &empty, 1, NULL));
    IS_OUT_OF_STEP(anyrdma_accept(early.worker, early.connection, NULL, 0));
    IS_OUT_OF_STEP(anyrdma_prepare(early.worker, early.connection, NULL, NULL));
    OK(anyrdma_abort(early.worker, early.connection));
    next(&early, ANYRDMA_EVENT_ENDED);
    stale_connection(early.worker, early.connection);
    OK(anyrdma_close_listener(listening.worker, listener));
    IS_STALE(anyrdma_close_listener(listening.worker, listener));
    anyrdma_options options = {.size = sizeof options, .domain = early.domain};
    IS_STALE(anyrdma_listen(listening.worker, home, &options, &listener, NULL));
    free_ends(&early, &listening);

    // These take the places of those that were just freed.
    pair(&active, &passive, NULL);
    IS_OUT_OF_STEP(anyrdma_connect(active.worker, active.connection, NULL, 0));
    IS_OUT_OF_STEP(anyrdma_accept(passive.worker, passive.connection, NULL, 0));
    IS_OUT_OF_STEP(anyrdma_reject(passive.worker, passive.connection, ANYRDMA_REJECT_CONSUMER, NULL, 0));
    IS_OUT_OF_STEP(anyrdma_prepare(passive.worker, passive.connection, NULL, NULL));
    stale_connection(active.worker, passive.connection);
    IS_STALE(anyrdma_domain_free((anyrdma_domain){active.worker.id}));

    anyrdma_memory memory = registered(&active, out.bytes, sizeof out.bytes, ANYRDMA_ROLE_SEND_SOURCE);
    anyrdma_grant grant;
    char open[8] = "";
    OK(anyrdma_grant_open(active.domain, open, sizeof open, ANYRDMA_ROLE_READ_SOURCE, &grant));
    null_pointers(&active, grant);
    wrong_numbers(&active, memory, grant);
    wrong_sizes(&active);
    OK(anyrdma_memory_deregister(memory));
    OK(anyrdma_grant_revoke(grant));

    const uint64_t ids[] = {0,         UINT64_MAX, early.worker.id, early.domain.id, early.connection.id,
                            memory.id, grant.id,   misused_client()};
    for (size_t i = 0; i < sizeof ids / sizeof *ids; i++)
        stale(&active, ids[i]);

    // None of that has harmed the connection.
    perform(&active, empty);
    free_ends(&active, &passive);
}
