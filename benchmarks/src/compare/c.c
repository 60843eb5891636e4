// The loop through libanyrdma. c.rs has the same in Rust.
#include <anyrdma.h>
#include <stdio.h>
#include <stdlib.h>

enum { SMALL = 64, BATCH = 16 };

static anyrdma_worker worker;
static anyrdma_connection connection;
static char bytes[BATCH + 1][SMALL];
static anyrdma_operation writes[BATCH];
static anyrdma_event events[BATCH] = {ANYRDMA_INIT(anyrdma_event)};

static void require(bool holds) {
    if (!holds) {
        fprintf(stderr, "the C loop failed: %s\n", anyrdma_last_error()->message);
        exit(1);
    }
}

// Connects a worker to itself, and sets up a WRITE for each buffer, as programs do with ibv_send_wr.
void loop_connect(anyrdma_worker given) {
    worker = given;
    anyrdma_listener listener;
    anyrdma_domain domain = {0};
    const char *address;
    require(!anyrdma_listen(worker, "127.0.0.1:0", NULL, &listener, &address));
    require(!anyrdma_resolve(worker, address, NULL, ANYRDMA_FOREVER, &connection));
    for (size_t ends = 0, count; ends < 2;) {
        require(!anyrdma_wait(worker, events, 1, ANYRDMA_FOREVER, &count));
        if (events->kind == ANYRDMA_EVENT_PREPARED) {
            domain = events->info->domain;
            require(!anyrdma_connect(worker, connection, NULL, ANYRDMA_FOREVER));
        } else if (events->kind == ANYRDMA_EVENT_REQUEST) {
            require(!anyrdma_accept(worker, events->connection, NULL, ANYRDMA_FOREVER));
        } else {
            require(events->kind == ANYRDMA_EVENT_CONNECTED);
            ends++;
        }
    }

    anyrdma_grant target;
    anyrdma_operation write = {.size = sizeof write, .kind = ANYRDMA_OPERATION_WRITE, .local.length = SMALL};
    require(!anyrdma_memory_register(domain, bytes, BATCH * SMALL, ANYRDMA_ROLE_WRITE_SOURCE, &write.local.memory));
    require(!anyrdma_grant_open(domain, bytes[BATCH], SMALL, ANYRDMA_ROLE_WRITE_TARGET, &target));
    require(!anyrdma_grant_remote(target, &write.remote));
    for (size_t i = 0; i < BATCH; i++) {
        writes[i] = write;
        writes[i].local.offset = i * SMALL;
    }
}

// Posts `left` WRITEs as one batch, and checks the completion of each.
void loop_write(size_t left) {
    require(!anyrdma_post(worker, connection, writes, left, NULL));
    for (size_t count; left > 0; left -= count) {
        require(!anyrdma_poll(worker, events, BATCH, &count));
        for (const anyrdma_event *event = events; event < events + count; event++)
            require(!event->error);
    }
}
