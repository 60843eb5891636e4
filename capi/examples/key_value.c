// A key-value server on epoll. Clients store by message, and fetch by RDMA READ with no help from it.
// It serves the clients of the Rust example key_value until SIGINT or SIGTERM.
//
//     cc key_value.c -o key_value $(pkg-config --cflags --libs anyrdma)
//     ./key_value 127.0.0.1:7471
//
// The table is an array of slots with linear probing. A READ can cross an update, so each slot has a
// checksum, and a client that finds it wrong reads again.
#define _POSIX_C_SOURCE 200809L
#include <anyrdma.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { WAIT_MS = 10000, SLOTS = 4096, EVENTS = 16 };

typedef struct {
    uint8_t checksum[8]; // Of all that follows, big-endian.
    uint8_t key_length, value_length;
    uint8_t text[246]; // The key, and then the value.
} slot;

// What the clients on one port share: a domain, and in it the answers and a copy of the table.
typedef struct port {
    struct port *next;
    char device[64];
    uint8_t number;
    anyrdma_domain domain;
    anyrdma_memory answers;
    anyrdma_grant grant;
    slot copy[SLOTS];
} port;

#define STORED "stored"
#define FULL "the table is full"
static char answers[] = STORED FULL;
static slot table[SLOTS];
static port *ports;
static anyrdma_worker worker;

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void check(anyrdma_result result) {
    if (result != ANYRDMA_OK)
        fail(anyrdma_last_error()->message);
}

static int check_system(int result) {
    if (result < 0 && errno != EINTR)
        fail(strerror(errno));
    return result;
}

// FNV-1a.
static uint64_t hash(const uint8_t *bytes, size_t length) {
    uint64_t sum = 0xcbf29ce484222325;
    while (length--)
        sum = (sum ^ *bytes++) * 0x100000001b3;
    return sum;
}

static bool is_valid(const slot *it) {
    uint64_t checksum = 0;
    for (size_t i = 0; i < sizeof it->checksum; i++)
        checksum = checksum << 8 | it->checksum[i];
    return (size_t)it->key_length + it->value_length <= sizeof it->text &&
           checksum == hash((const uint8_t *)it + sizeof it->checksum, sizeof *it - sizeof it->checksum);
}

// Returns whether there was room.
static bool store(const slot *item) {
    uint64_t home = hash(item->text, item->key_length) % SLOTS;
    for (size_t step = 0; step < SLOTS; step++) {
        size_t place = (home + step) % SLOTS;
        const slot *old = &table[place];
        if (is_valid(old) && (old->key_length != item->key_length || memcmp(old->text, item->text, old->key_length)))
            continue;
        table[place] = *item;
        for (port *it = ports; it; it = it->next)
            check(anyrdma_grant_write(it->grant, place * sizeof *item, item, sizeof *item));
        return true;
    }
    return false;
}

static port *port_of(const anyrdma_info *request) {
    port *it = ports;
    while (it && (it->number != request->port || strcmp(it->device, request->device)))
        it = it->next;
    if (it)
        return it;
    it = (port *)malloc(sizeof *it);
    if (!it)
        fail("out of memory");
    it->next = ports;
    ports = it;
    snprintf(it->device, sizeof it->device, "%s", request->device);
    it->number = request->port;
    memcpy(it->copy, table, sizeof table);
    check(anyrdma_domain_open(worker, it->device, it->number, &it->domain));
    check(anyrdma_memory_register(it->domain, answers, sizeof answers, ANYRDMA_ROLE_SEND_SOURCE, &it->answers));
    check(anyrdma_grant_open(it->domain, it->copy, sizeof it->copy, ANYRDMA_ROLE_READ_SOURCE, &it->grant));
    return it;
}

// Accepts, and says in the private data where the table is. Returns why not, or NULL.
static const char *welcome(const anyrdma_info *request) {
    port *shared = port_of(request);
    anyrdma_remote remote;
    uint8_t where[ANYRDMA_REMOTE_SIZE];
    check(anyrdma_grant_remote(shared->grant, &remote));
    check(anyrdma_remote_encode(remote, where));

    anyrdma_options options = ANYRDMA_INIT(anyrdma_options);
    options.domain = shared->domain;
    options.receive_size = sizeof(slot);
    anyrdma_offer offer = ANYRDMA_INIT(anyrdma_offer);
    offer.data = where;
    offer.data_length = sizeof where;
    if (anyrdma_set_context(worker, request->connection, shared) ||
        anyrdma_prepare(worker, request->connection, &options, NULL) ||
        anyrdma_accept(worker, request->connection, &offer, WAIT_MS))
        return anyrdma_last_error()->message;
    return NULL;
}

// Stores a message's slot, and says how that went. Returns why not, or NULL.
static const char *answer(const anyrdma_event *message) {
    if (message->length != sizeof(slot) || !is_valid((const slot *)message->data))
        return "the message is not a slot";
    bool is_stored = store((const slot *)message->data);
    anyrdma_operation send = ANYRDMA_INIT(anyrdma_operation);
    send.kind = ANYRDMA_OPERATION_SEND;
    send.local.memory = ((const port *)message->context)->answers;
    send.local.offset = is_stored ? 0 : strlen(STORED);
    send.local.length = strlen(is_stored ? STORED : FULL);
    return anyrdma_post(worker, message->connection, &send, 1, NULL) ? anyrdma_last_error()->message : NULL;
}

// A client's failure ends only its own connection.
static void handle(const anyrdma_event *event) {
    const char *problem = NULL;
    if (event->kind == ANYRDMA_EVENT_REQUEST)
        problem = welcome(event->info);
    else if (event->kind == ANYRDMA_EVENT_COMPLETED && event->data)
        problem = answer(event);
    else if (event->kind == ANYRDMA_EVENT_LISTENER_FAILED)
        fail(event->error->message);
    if (problem) {
        fprintf(stderr, "%s\n", problem);
        anyrdma_abort(worker, event->connection);
    }
}

static void watch(int epoll, int descriptor) {
    struct epoll_event interest;
    memset(&interest, 0, sizeof interest);
    interest.events = EPOLLIN;
    interest.data.fd = descriptor;
    check_system(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &interest));
}

int main(int argc, char **argv) {
    if (argc != 2)
        return fputs("usage: key_value ADDRESS\n", stderr), 2;
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigprocmask(SIG_BLOCK, &stops, NULL);
    int signals = check_system(signalfd(-1, &stops, 0));
    int epoll = check_system(epoll_create1(0));

    anyrdma_listener listener;
    const char *address;
    int descriptor;
    check(anyrdma_worker_new(NULL, &worker));
    check(anyrdma_worker_descriptor(worker, &descriptor));
    check(anyrdma_listen(worker, argv[1], NULL, &listener, &address));
    printf("listening on %s\n", address);
    fflush(stdout);
    watch(epoll, signals);
    watch(epoll, descriptor);

    for (bool is_stopped = false; !is_stopped;) {
        anyrdma_event events[EVENTS] = {ANYRDMA_INIT(anyrdma_event)};
        size_t count;
        check(anyrdma_poll(worker, events, EVENTS, &count));
        for (size_t i = 0; i < count; i++)
            handle(&events[i]);

        bool armed;
        struct epoll_event ready[2];
        check(anyrdma_arm(worker, &armed));
        for (int left = check_system(epoll_wait(epoll, ready, 2, armed ? -1 : 0)); left > 0; left--)
            is_stopped |= ready[left - 1].data.fd == signals;
    }

    // The answers are static, so they can stay registered for sends that are still under way.
    check(anyrdma_worker_free(worker));
    while (ports) {
        port *it = ports;
        ports = it->next;
        check(anyrdma_grant_revoke(it->grant));
        check(anyrdma_domain_free(it->domain));
        free(it);
    }
    close(epoll);
    close(signals);
}
