/* Small programs of libibverbs and librdmacm, each of which checks what the device answers. The argument
 * names one. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define EXPECT(found, wanted) expect((long)(found), (long)(wanted), #found, __LINE__)
#define REQUIRE(condition) EXPECT(!!(condition), 1)

enum { DEPTH = 4, PATIENCE_MS = 60000 };
static const int ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

struct end {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    char bytes[64];
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct end near, far;

static void expect(long found, long wanted, const char *what, int line) {
    if (found != wanted) {
        printf("line %d: %s is %ld, not %ld (%s)\n", line, what, found, wanted, strerror(errno));
        exit(1);
    }
}

static void await_readable(int descriptor) {
    struct pollfd watch = {.fd = descriptor, .events = POLLIN};
    EXPECT(poll(&watch, 1, PATIENCE_MS), 1);
}

static struct ibv_qp_init_attr queues_of(struct end *end) {
    return (struct ibv_qp_init_attr){
        .send_cq = end->cq, .recv_cq = end->cq, .cap = {DEPTH, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
}

static void create(struct end *end, int rights) {
    REQUIRE(end->cq = ibv_create_cq(context, 2 * DEPTH, NULL, channel, 0));
    REQUIRE(end->mr = ibv_reg_mr(pd, end->bytes, sizeof end->bytes, rights));
    struct ibv_qp_init_attr queues = queues_of(end);
    REQUIRE(end->qp = ibv_create_qp(pd, &queues));
}

static int to_ready_to_send(struct end *end) {
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_RTS, .timeout = 18, .retry_cnt = 7, .max_rd_atomic = 1};
    return ibv_modify_qp(end->qp, &state,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC);
}

static void aim(struct end *end, struct end *peer) {
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_RIGHTS};
    EXPECT(ibv_modify_qp(end->qp, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS), 0);
    state = (struct ibv_qp_attr){
        .qp_state = IBV_QPS_RTR,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp->qp_num,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = 1,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.hop_limit = 64}},
    };
    EXPECT(ibv_query_gid(context, 1, 0, &state.ah_attr.grh.dgid), 0);
    EXPECT(ibv_modify_qp(end->qp, &state,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
           0);
    EXPECT(to_ready_to_send(end), 0);
}

static void join(int far_rights) {
    create(&near, ALL_RIGHTS);
    create(&far, far_rights);
    aim(&near, &far);
    aim(&far, &near);
    strcpy(near.bytes, "hello");
}

static int post(enum ibv_wr_opcode opcode, uint32_t local_key, uint32_t remote_key) {
    struct ibv_sge entry = {(uintptr_t)near.bytes, sizeof near.bytes, local_key};
    struct ibv_send_wr *refused,
        request = {.sg_list = &entry, .num_sge = 1, .opcode = opcode, .wr.rdma = {(uintptr_t)far.bytes, remote_key}};
    return ibv_post_send(near.qp, &request, &refused);
}

static int post_receive(uint32_t length, uint32_t key) {
    struct ibv_sge entry = {(uintptr_t)far.bytes, length, key};
    struct ibv_recv_wr *refused, request = {.sg_list = &entry, .num_sge = 1};
    return ibv_post_recv(far.qp, &request, &refused);
}

static enum ibv_wc_status status_at(struct end *end) {
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(end->cq, 1, &completion)) == 0) {
    }
    EXPECT(count, 1);
    return completion.status;
}

static void wrong_remote_key(void) {
    join(ALL_RIGHTS);
    EXPECT(post(IBV_WR_RDMA_WRITE, near.mr->lkey, ~far.mr->rkey), 0);
    EXPECT(status_at(&near), IBV_WC_REM_ACCESS_ERR);
    EXPECT(far.bytes[0], 0);
    EXPECT(post(IBV_WR_RDMA_WRITE, near.mr->lkey, far.mr->rkey), 0);
    EXPECT(status_at(&near), IBV_WC_WR_FLUSH_ERR);
}

static void missing_right(void) {
    join(IBV_ACCESS_REMOTE_READ);
    EXPECT(post(IBV_WR_RDMA_WRITE, near.mr->lkey, far.mr->rkey), 0);
    EXPECT(status_at(&near), IBV_WC_REM_ACCESS_ERR);
    EXPECT(far.bytes[0], 0);
}

static void wrong_local_key(void) {
    join(ALL_RIGHTS);
    EXPECT(post(IBV_WR_RDMA_WRITE, ~near.mr->lkey, far.mr->rkey), 0);
    EXPECT(status_at(&near), IBV_WC_LOC_PROT_ERR);
}

static void no_receive(void) {
    join(ALL_RIGHTS);
    EXPECT(post(IBV_WR_SEND, near.mr->lkey, 0), 0);
    EXPECT(status_at(&near), IBV_WC_RNR_RETRY_EXC_ERR);
}

static void short_receive(void) {
    join(ALL_RIGHTS);
    EXPECT(post_receive(8, far.mr->lkey), 0);
    EXPECT(post(IBV_WR_SEND, near.mr->lkey, 0), 0);
    EXPECT(status_at(&near), IBV_WC_REM_INV_REQ_ERR);
    EXPECT(status_at(&far), IBV_WC_LOC_LEN_ERR);
}

static void receive_with_wrong_key(void) {
    join(ALL_RIGHTS);
    EXPECT(post_receive(sizeof far.bytes, ~far.mr->lkey), 0);
    EXPECT(post(IBV_WR_SEND, near.mr->lkey, 0), 0);
    EXPECT(status_at(&near), IBV_WC_REM_OP_ERR);
    EXPECT(status_at(&far), IBV_WC_LOC_PROT_ERR);
}

static void bad_state_change(void) {
    create(&near, ALL_RIGHTS);
    EXPECT(to_ready_to_send(&near), EINVAL);
}

static void busy_queue(void) {
    struct ibv_cq *cq;
    void *own;
    join(ALL_RIGHTS);
    EXPECT(ibv_req_notify_cq(near.cq, 0), 0);
    EXPECT(post(IBV_WR_RDMA_WRITE, near.mr->lkey, far.mr->rkey), 0);
    /* The refusal does not wait for this to be acknowledged. */
    EXPECT(ibv_get_cq_event(channel, &cq, &own), 0);
    EXPECT(ibv_destroy_cq(near.cq), EBUSY);
}

static void stale_handle(void) {
    create(&near, ALL_RIGHTS);
    EXPECT(ibv_dereg_mr(near.mr), 0);
    EXPECT(ibv_dereg_mr(near.mr), EINVAL);
    EXPECT(ibv_destroy_qp(NULL), EINVAL);
}

static void absent_calls(void) {
    join(ALL_RIGHTS);
    EXPECT(ibv_attach_mcast(near.qp, &(union ibv_gid){0}, 0), EOPNOTSUPP);
    errno = 0;
    REQUIRE(!ibv_import_pd(context, 1) && errno == EOPNOTSUPP);
    errno = 0;
    REQUIRE(rsocket(AF_INET, SOCK_STREAM, 0) == -1 && errno == EOPNOTSUPP);
}

/* Neither wait makes a call. */
static void unattended_transfers(void) {
    join(ALL_RIGHTS);
    EXPECT(post(IBV_WR_RDMA_WRITE, near.mr->lkey, far.mr->rkey), 0);
    while (*(volatile char *)far.bytes != 'h') {
    }
    EXPECT(status_at(&near), IBV_WC_SUCCESS);
    far.bytes[0] = 'j';
    EXPECT(post(IBV_WR_RDMA_READ, near.mr->lkey, far.mr->rkey), 0);
    while (*(volatile char *)near.bytes != 'j') {
        usleep(1000);
    }
}

static void descriptors(void) {
    join(ALL_RIGHTS);
    int set = epoll_create1(0);
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    EXPECT(epoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &ready), 0);
    EXPECT(fcntl(channel->fd, F_SETFL, O_NONBLOCK), 0);
    for (int round = 0; round < 3; round++) {
        struct ibv_cq *cq;
        void *own;
        EXPECT(ibv_req_notify_cq(far.cq, 0), 0);
        EXPECT(post_receive(sizeof far.bytes, far.mr->lkey), 0);
        EXPECT(epoll_wait(set, &ready, 1, 0), 0);
        REQUIRE(ibv_get_cq_event(channel, &cq, &own) == -1 && errno == EAGAIN);
        EXPECT(post(IBV_WR_SEND, near.mr->lkey, 0), 0);
        EXPECT(epoll_wait(set, &ready, 1, PATIENCE_MS), 1);
        REQUIRE(ibv_get_cq_event(channel, &cq, &own) == 0 && cq == far.cq);
        ibv_ack_cq_events(cq, 1);
        EXPECT(status_at(&far), IBV_WC_SUCCESS);
        EXPECT(status_at(&near), IBV_WC_SUCCESS);
    }
    struct ibv_async_event event;
    EXPECT(post(IBV_WR_RDMA_WRITE, near.mr->lkey, ~far.mr->rkey), 0);
    await_readable(context->async_fd);
    EXPECT(ibv_get_async_event(context, &event), 0);
    REQUIRE(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == far.qp);
    ibv_ack_async_event(&event);
    EXPECT(status_at(&near), IBV_WC_REM_ACCESS_ERR);
}

enum { TURNS = 500 };
static struct ibv_cq_ex *shared_cq;
static atomic_int posted, seen[2 * TURNS], polled;

static void *post_and_poll(void *unused) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(near.qp);
    for (int turn = 0; turn < TURNS; turn++) {
        ibv_wr_start(qp);
        qp->wr_id = posted++;
        qp->wr_flags = IBV_SEND_SIGNALED;
        sched_yield();
        ibv_wr_rdma_write(qp, far.mr->rkey, (uintptr_t)far.bytes);
        ibv_wr_set_sge(qp, near.mr->lkey, (uintptr_t)near.bytes, 8);
        EXPECT(ibv_wr_complete(qp), 0);
    }
    while (polled < 2 * TURNS) {
        if (ibv_start_poll(shared_cq, &(struct ibv_poll_cq_attr){0}) == 0) {
            sched_yield();
            EXPECT(seen[shared_cq->wr_id]++, 0);
            polled++;
            ibv_end_poll(shared_cq);
        }
    }
    return unused;
}

static void threads_share_extended_queues(void) {
    create(&near, ALL_RIGHTS);
    create(&far, ALL_RIGHTS);
    REQUIRE(shared_cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 2 * TURNS}));
    struct ibv_qp_init_attr_ex queues = {
        .send_cq = ibv_cq_ex_to_cq(shared_cq),
        .recv_cq = near.cq,
        .cap = {2 * TURNS, 1, 1, 1, 0},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
    };
    REQUIRE(near.qp = ibv_create_qp_ex(context, &queues));
    aim(&near, &far);
    aim(&far, &near);
    pthread_t other;
    EXPECT(pthread_create(&other, NULL, post_and_poll, NULL), 0);
    post_and_poll(NULL);
    EXPECT(pthread_join(other, NULL), 0);
}

static void exit_once_refused(int signal) {
    (void)signal;
    if (ibv_req_notify_cq(near.cq, 0) == EDEADLK) {
        _exit(0);
    }
}

static void a_handler_interrupts_a_call(void) {
    join(ALL_RIGHTS);
    signal(SIGALRM, exit_once_refused);
    ualarm(1000, 1000);
    status_at(&near);
    exit(1);
}

static void main_thread_leaves(void) {
    join(ALL_RIGHTS);
    pthread_exit(NULL);
}

/* Returns the id that the event is about. */
static struct rdma_cm_id *await_event(struct rdma_event_channel *events, enum rdma_cm_event_type type,
                                      const char *data) {
    struct rdma_cm_event *event;
    await_readable(events->fd);
    EXPECT(rdma_get_cm_event(events, &event), 0);
    EXPECT(event->event, type);
    REQUIRE(!data || strcmp(event->param.conn.private_data, data) == 0);
    struct rdma_cm_id *id = event->id;
    EXPECT(rdma_ack_cm_event(event), 0);
    return id;
}

static void manager_with_ece(void) {
    struct rdma_event_channel *passive = rdma_create_event_channel(), *active = rdma_create_event_channel();
    struct rdma_cm_id *listener, *client, *server;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    EXPECT(rdma_create_id(passive, &listener, NULL, RDMA_PS_TCP), 0);
    EXPECT(rdma_bind_addr(listener, (struct sockaddr *)&address), 0);
    EXPECT(rdma_listen(listener, 1), 0);
    EXPECT(rdma_create_id(active, &client, NULL, RDMA_PS_TCP), 0);
    EXPECT(rdma_resolve_addr(client, NULL, rdma_get_local_addr(listener), PATIENCE_MS), 0);
    await_event(active, RDMA_CM_EVENT_ADDR_RESOLVED, NULL);
    EXPECT(rdma_resolve_route(client, PATIENCE_MS), 0);
    await_event(active, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL);

    create(&near, ALL_RIGHTS);
    create(&far, ALL_RIGHTS);
    struct ibv_ece found, offered = {.vendor_id = 0x123456, .options = 7},
                          agreed = {.vendor_id = 0x123456, .options = 5};
    struct rdma_conn_param request = {.private_data = "ask", .private_data_len = 4, .qp_num = near.qp->qp_num};
    struct rdma_conn_param reply = {.private_data = "yes", .private_data_len = 4, .qp_num = far.qp->qp_num};
    EXPECT(rdma_set_local_ece(client, &offered), 0);
    EXPECT(rdma_connect(client, &request), 0);
    server = await_event(passive, RDMA_CM_EVENT_CONNECT_REQUEST, "ask");
    EXPECT(rdma_get_remote_ece(server, &found), 0);
    REQUIRE(found.vendor_id == offered.vendor_id && found.options == offered.options);
    EXPECT(rdma_set_local_ece(server, &agreed), 0);
    EXPECT(rdma_accept(server, &reply), 0);
    await_event(active, RDMA_CM_EVENT_CONNECT_RESPONSE, "yes");
    EXPECT(rdma_get_remote_ece(client, &found), 0);
    EXPECT(found.options, agreed.options);
    EXPECT(rdma_establish(client), 0);
    await_event(passive, RDMA_CM_EVENT_ESTABLISHED, NULL);
    EXPECT(rdma_disconnect(client), 0);
    await_event(passive, RDMA_CM_EVENT_DISCONNECTED, NULL);
}

static struct rdma_cm_id *listen_at(struct rdma_event_channel *events, const char *host) {
    struct rdma_addrinfo *found, hints = {.ai_flags = RAI_PASSIVE};
    struct rdma_cm_id *id;
    int one_family = 1;
    EXPECT(rdma_getaddrinfo(host, "7471", &hints, &found), 0);
    EXPECT(rdma_create_id(events, &id, NULL, RDMA_PS_TCP), 0);
    EXPECT(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family, sizeof one_family), 0);
    EXPECT(rdma_bind_addr(id, found->ai_src_addr), 0);
    EXPECT(rdma_listen(id, 1), 0);
    rdma_freeaddrinfo(found);
    return id;
}

/* Returns the listener that a request for the host comes to. */
static struct rdma_cm_id *listener_for(struct rdma_event_channel *events, const char *host) {
    struct rdma_addrinfo *found;
    struct rdma_cm_id *id, *listener;
    struct rdma_cm_event *event;
    struct ibv_qp_init_attr queues = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    EXPECT(rdma_getaddrinfo(host, "7471", NULL, &found), 0);
    EXPECT(rdma_create_ep(&id, found, NULL, &queues), 0);
    EXPECT(rdma_migrate_id(id, rdma_create_event_channel()), 0);
    EXPECT(rdma_connect(id, NULL), 0);
    await_readable(events->fd);
    EXPECT(rdma_get_cm_event(events, &event), 0);
    EXPECT(event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
    listener = event->listen_id;
    EXPECT(rdma_reject(event->id, NULL, 0), 0);
    EXPECT(rdma_ack_cm_event(event), 0);
    rdma_freeaddrinfo(found);
    return listener;
}

static void a_listener_for_each_family(void) {
    struct rdma_event_channel *events = rdma_create_event_channel();
    struct rdma_cm_id *four = listen_at(events, "0.0.0.0");
    for (int round = 0; round < 2; round++) {
        struct rdma_cm_id *six = listen_at(events, "::");
        REQUIRE(listener_for(events, "127.0.0.1") == four && listener_for(events, "::1") == six);
        EXPECT(rdma_destroy_id(four), 0);
        four = listen_at(events, "0.0.0.0");
        REQUIRE(listener_for(events, "127.0.0.1") == four && listener_for(events, "::1") == six);
        EXPECT(rdma_destroy_id(six), 0);
        REQUIRE(listener_for(events, "127.0.0.1") == four);
    }
}

static void a_listener_for_each_address(void) {
    struct rdma_event_channel *events = rdma_create_event_channel();
    struct rdma_cm_id *listeners[32];
    char hosts[32][16];
    for (int index = 0; index < 32; index++) {
        sprintf(hosts[index], "127.%d.7.%d", index, 1 + index * index % 200);
        listeners[index] = listen_at(events, hosts[index]);
    }
    for (int index = 0; index < 32; index++) {
        REQUIRE(listener_for(events, hosts[index]) == listeners[index]);
    }
}

#define CASE(name)                                                                                                     \
    { #name, name }
static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    CASE(wrong_remote_key),
    CASE(missing_right),
    CASE(wrong_local_key),
    CASE(no_receive),
    CASE(short_receive),
    CASE(receive_with_wrong_key),
    CASE(bad_state_change),
    CASE(busy_queue),
    CASE(stale_handle),
    CASE(absent_calls),
    CASE(unattended_transfers),
    CASE(descriptors),
    CASE(manager_with_ece),
    CASE(threads_share_extended_queues),
    CASE(a_handler_interrupts_a_call),
    CASE(main_thread_leaves),
    CASE(a_listener_for_each_family),
    CASE(a_listener_for_each_address),
};

int main(int count, char **arguments) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    /* As a daemon does. */
    closefrom(3);
    REQUIRE(count == 2 && devices && (context = ibv_open_device(*devices)));
    REQUIRE(pd = ibv_alloc_pd(context));
    REQUIRE(channel = ibv_create_comp_channel(context));
    for (size_t index = 0; index < sizeof CASES / sizeof *CASES; index++) {
        if (strcmp(CASES[index].name, arguments[1]) == 0) {
            CASES[index].run();
            return 0;
        }
    }
    return 2;
}
