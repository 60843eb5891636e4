// What the C tests share: checks, and the two ends of a connection, each on a worker of its own.
#include <anyrdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Only a failing test waits this long.
enum { WAIT = 120000 };

#define CHECK(condition) check(condition, __FILE__, __LINE__, #condition)
#define OK(call) CHECK((call) == ANYRDMA_OK)
// The call fails with this code, and says these words.
#define FAILS(call, code, words)                                                                                       \
    CHECK((call) == (code) && anyrdma_last_error()->result == (code) && strstr(anyrdma_last_error()->message, words))
#define HOLDS(it, text) CHECK((it)->data_length == strlen(text) && !memcmp((it)->data, text, strlen(text)))

typedef struct {
    anyrdma_worker worker;
    anyrdma_connection connection;
    anyrdma_domain domain;
    uint64_t features;
} end;

// Where to listen.
static const char *home;

static inline void check(bool holds, const char *file, int line, const char *condition) {
    if (!holds) {
        fprintf(stderr, "%s:%d: %s\nthe last error: %s\n", file, line, condition, anyrdma_last_error()->message);
        exit(1);
    }
}

static inline end new_end(void) {
    end it = {0};
    OK(anyrdma_worker_new(NULL, &it.worker));
    return it;
}

static inline bool has(const end *it, anyrdma_feature feature) {
    return it->features & ANYRDMA_BIT(feature);
}

// The next event, which must be of this kind.
static inline anyrdma_event next(end *it, uint32_t kind) {
    anyrdma_event event = ANYRDMA_INIT(anyrdma_event);
    size_t count;
    OK(anyrdma_wait(it->worker, &event, 1, WAIT, &count));
    if (count != 1 || event.kind != kind)
        fprintf(stderr, "event %u is not %u: %s\n", event.kind, kind, event.error ? event.error->message : "");
    CHECK(count == 1 && event.kind == kind);
    if (event.info) {
        it->connection = event.connection;
        it->domain = event.info->domain;
        it->features = 0;
        for (int feature = 0; feature < 64; feature++)
            it->features |= event.info->capabilities->unsupported[feature] ? 0 : ANYRDMA_BIT(feature);
    }
    return event;
}

static inline anyrdma_event completion(end *it, uint32_t operation) {
    anyrdma_event event = next(it, ANYRDMA_EVENT_COMPLETED);
    CHECK(event.operation == operation && event.connection.id == it->connection.id && !event.error);
    return event;
}

static inline anyrdma_event perform(end *it, anyrdma_operation operation) {
    OK(anyrdma_post(it->worker, it->connection, &operation, 1, NULL));
    anyrdma_event event = completion(it, operation.kind);
    CHECK(event.token == operation.token);
    return event;
}

static inline anyrdma_operation operation(uint32_t kind, anyrdma_memory memory, size_t offset, size_t length) {
    return (anyrdma_operation){.size = sizeof(anyrdma_operation), .kind = kind, .local = {memory, offset, length}};
}

static inline anyrdma_memory registered(const end *it, const void *bytes, size_t length, uint32_t roles) {
    anyrdma_memory memory;
    OK(anyrdma_memory_register(it->domain, bytes, length, roles, &memory));
    return memory;
}

static inline anyrdma_offer offer_of(const char *text) {
    return (anyrdma_offer){.size = sizeof(anyrdma_offer), .data = text, .data_length = strlen(text)};
}

// Makes both ends, as far as the active one's being prepared.
static inline anyrdma_listener approach(end *active, end *passive, const anyrdma_options *options) {
    anyrdma_listener listener;
    const char *address;
    *active = new_end();
    *passive = new_end();
    OK(anyrdma_listen(passive->worker, home, options, &listener, &address));
    OK(anyrdma_resolve(active->worker, address, options, WAIT, &active->connection));
    next(active, ANYRDMA_EVENT_PREPARED);
    return listener;
}

static inline void pair(end *active, end *passive, const anyrdma_options *options) {
    approach(active, passive, options);
    OK(anyrdma_connect(active->worker, active->connection, NULL, WAIT));
    OK(anyrdma_accept(passive->worker, next(passive, ANYRDMA_EVENT_REQUEST).connection, NULL, WAIT));
    next(active, ANYRDMA_EVENT_CONNECTED);
    next(passive, ANYRDMA_EVENT_CONNECTED);
}

static inline void free_ends(end *active, end *passive) {
    OK(anyrdma_worker_free(active->worker));
    OK(anyrdma_worker_free(passive->worker));
}
