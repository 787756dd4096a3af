// threads MESSAGES [export]: threads share QPs, an SRQ and a CQ, while another makes, resets and destroys
// QPs on that CQ and resizes it. Every message must arrive once, and every send must complete once.
#include "loopback.h"
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { SENDERS = 3, POLLERS = 2, LINKS = 2, DEPTH = 16, BUFFERS = 24, CQES = 500 };
enum kind { SEND, RECEIVE, PASSING };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq_ex *cq;
static struct ibv_srq *srq;
// The first link's target has the SRQ, and the second's a receive queue of its own.
static struct ibv_qp *sources[LINKS], *targets[LINKS];
static uint64_t buffers[LINKS * BUFFERS + 1][16];
// libmlx5's `ibv_wr_*` damages a full queue, so the first link, which uses it, never fills.
static sem_t places;
static uint32_t total;
static bool exports;
static atomic_uint next_message, completed, arrived;
static atomic_char *was_completed, *has_arrived;

static uint64_t wr_id(enum kind kind, uint32_t number) { return (uint64_t)kind << 32 | number; }
static uint32_t length_of(uint32_t message) { return 8 * (1 + message % 12); }
static int link_of(uint32_t message) { return message / 3 % LINKS; }
static bool is_done(void) { return completed == total && arrived == total; }

static struct ibv_qp *make_qp(struct ibv_cq *on, struct ibv_srq *shared) {
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = on, .recv_cq = on, .srq = shared, .cap = {DEPTH, BUFFERS, 1, 1, 96}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE};
    struct ibv_qp *qp = ibv_create_qp_ex(context, &attr);
    CHECK(qp);
    return qp;
}

static void post_buffer(uint32_t buffer) {
    struct ibv_sge sge = {(uintptr_t)buffers[buffer], sizeof *buffers, mr->lkey};
    struct ibv_recv_wr wr = {wr_id(RECEIVE, buffer), NULL, &sge, 1}, *bad;
    CHECK(!(buffer < BUFFERS ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(targets[1], &wr, &bad)));
}

static void *send_messages(void *unused) {
    for (uint32_t message; (message = next_message++) < total;) {
        uint64_t words[12];
        for (int i = 0; i < 12; i++)
            words[i] = message;
        struct ibv_sge sge = {(uintptr_t)words, length_of(message), 0};
        struct ibv_send_wr wr = {.wr_id = wr_id(SEND, message), .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND,
                                 .send_flags = IBV_SEND_INLINE}, *bad;
        int link = link_of(message), result;
        CHECK(link || !sem_wait(&places));
        if (link || message % 2) {
            while ((result = ibv_post_send(sources[link], &wr, &bad)) == ENOMEM)
                sched_yield();
        } else {
            struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(sources[link]);
            ibv_wr_start(ex);
            ex->wr_id = wr.wr_id, ex->wr_flags = 0;
            ibv_wr_send(ex);
            ibv_wr_set_inline_data(ex, words, sge.length);
            result = ibv_wr_complete(ex);
        }
        CHECK(!result);
    }
    return unused;
}

static void handle(const struct ibv_wc *wc) {
    uint32_t number = wc->wr_id;
    if (wc->wr_id >> 32 == PASSING)
        return;
    CHECK(wc->status == IBV_WC_SUCCESS);
    if (wc->wr_id >> 32 == SEND) {
        CHECK(number < total && !was_completed[number]++);
        CHECK(link_of(number) || !sem_post(&places));
        completed++;
        return;
    }
    uint64_t message = buffers[number][0];
    CHECK(message < total && wc->byte_len == length_of(message) && buffers[number][wc->byte_len / 8 - 1] == message);
    CHECK(wc->qp_num == targets[number / BUFFERS]->qp_num && !has_arrived[message]++);
    post_buffer(number);
    arrived++;
}

static void *poll_completions(void *unused) {
    for (uint32_t round = 0; !is_done(); round++) {
        struct ibv_wc wcs[5];
        int found = 0;
        if (round % 3) {
            CHECK((found = ibv_poll_cq(ibv_cq_ex_to_cq(cq), 1 + round % 5, wcs)) >= 0);
        } else if (!ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0})) {
            do
                wcs[found++] = (struct ibv_wc){.wr_id = cq->wr_id, .status = cq->status, .byte_len = ibv_wc_read_byte_len(cq),
                                               .qp_num = ibv_wc_read_qp_num(cq)};
            while (found < 5 && !ibv_next_poll(cq));
            ibv_end_poll(cq);
        }
        for (int i = 0; i < found; i++)
            handle(&wcs[i]);
        if (!found)
            sched_yield();
    }
    return unused;
}

static void export(struct ibv_qp *qp) {
    struct mlx5dv_qp out = {0};
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &out}}, MLX5DV_OBJ_QP));
}

static void write_to_self(struct ibv_qp *qp) {
    struct ibv_sge sge = {(uintptr_t)buffers[LINKS * BUFFERS], 8, mr->lkey};
    struct ibv_send_wr wr = {.wr_id = wr_id(PASSING, 0), .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
                             .wr.rdma = {sge.addr + 8, mr->rkey}}, *bad;
    connect_qp(LINKED_VERBS, qp, qp->qp_num);
    for (int i = 0; i < 4; i++)
        CHECK(!ibv_post_send(qp, &wr, &bad));
}

// Its QPs go with their completions still in the CQ, or while a poller takes them.
static unsigned churn(void) {
    unsigned round = 0;
    do {
        struct ibv_cq *own = ibv_create_cq(context, 8, NULL, NULL, 0);
        struct ibv_qp *qp = make_qp(round % 4 ? ibv_cq_ex_to_cq(cq) : own, round % 2 ? srq : NULL);
        if (exports && round % 3 == 0)
            export(qp);
        write_to_self(qp), write_to_self(qp);
        if (exports && completed > total / 2)
            export(sources[round % LINKS]), export(targets[round % LINKS]);
        if (round % 3 == 0)
            CHECK(!ibv_resize_cq(ibv_cq_ex_to_cq(cq), CQES << round % 2));
        CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(own));
        round++;
    } while (!is_done());
    return round;
}

int main(int count, char **arguments) {
    total = atoi(arguments[1]), exports = count > 2;
    CHECK(!sem_init(&places, 0, DEPTH));
    was_completed = calloc(total, 1), has_arrived = calloc(total, 1);
    CHECK((context = ibv_open_device(ibv_get_device_list(NULL)[0])) && (pd = ibv_alloc_pd(context)));
    CHECK(mr = ibv_reg_mr(pd, buffers, sizeof buffers, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    CHECK(cq = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = CQES, .wc_flags = IBV_WC_STANDARD_FLAGS}));
    CHECK(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {BUFFERS, 1, 0}}));
    for (int i = 0; i < LINKS; i++) {
        sources[i] = make_qp(ibv_cq_ex_to_cq(cq), NULL), targets[i] = make_qp(ibv_cq_ex_to_cq(cq), i ? NULL : srq);
        connect_qp(LINKED_VERBS, sources[i], targets[i]->qp_num), connect_qp(LINKED_VERBS, targets[i], sources[i]->qp_num);
    }
    for (int i = 0; i < LINKS * BUFFERS; i++)
        post_buffer(i);

    pthread_t threads[SENDERS + POLLERS];
    for (int i = 0; i < SENDERS + POLLERS; i++)
        CHECK(!pthread_create(&threads[i], NULL, i < SENDERS ? send_messages : poll_completions, NULL));
    unsigned passing = churn();
    for (int i = 0; i < SENDERS + POLLERS; i++)
        CHECK(!pthread_join(threads[i], NULL));
    printf("all messages arrived, with %u QPs\n", 2 * LINKS + passing);
}
