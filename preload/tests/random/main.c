// random SEED STEPS [wild] [mixed] [marathon], under a paused emulator.
#include "random.h"
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct world w;
static uint64_t state;
static int control;

// SplitMix64.
uint32_t below(uint32_t limit) {
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % limit;
}

// The requests of `Nic::step` and of `Nic::advance` for 2^21 ns. Each ends with its only zero.
static const char STEP[] = "\x02\x01", ADVANCE[] = "\x02\x03\x05\x80\x80\x80\x01";

static void run_device(const char *request) {
    char reply[64];
    ssize_t length = strlen(request) + 1;
    printf(request == STEP ? "step\n" : "advance\n");
    CHECK(write(control, request, length) == length);
    do
        CHECK((length = read(control, reply, sizeof reply)) > 0);
    while (reply[length - 1]);
    show_changes();
}

static bool is_in_use(const void *queue) {
    for (struct qp *qp = w.qps; qp < w.qps + QPS; qp++)
        if (qp->qp && (qp->send_cq == queue || qp->recv_cq == queue || qp->qp->srq == queue))
            return true;
    return false;
}

// Replaces a CQ and an SRQ, and every QP that uses them.
static void replace_shared_queues(struct cq *cq, int srq) {
    destroy_foreign_queue();
    for (struct qp *qp = w.qps; qp < w.qps + QPS; qp++)
        if (qp->send_cq == cq || qp->recv_cq == cq || (qp->qp && qp->qp->srq == w.srqs[srq]))
            destroy_qp(qp);
    take_events();
    CHECK(!ibv_destroy_cq(cq->cq) && !ibv_destroy_srq(w.srqs[srq]));
    make_cq(cq), make_srq(srq);
    for (struct qp *qp = w.qps; qp < w.qps + QPS; qp++)
        if (!qp->qp)
            make_pair(qp);
}

static void change_queues(struct qp *qp, struct cq *cq) {
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr made;
    int srq = below(SRQS), number;
    switch (below(w.mixed ? 14 : 11)) {
    case 0: return make_pair(qp);
    case 1: return connect_pair(qp);
    case 2: move_qp(qp, IBV_QPS_ERR); break;
    case 3: move_qp(qp, PICK(IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_SQD)); break;
    case 4:
    case 5:
        number = PICK(1, 6, 20, 33, 64, 200, 300, cq->cq->cqe);
        printf("resize cq%td to %d: ", cq - w.cqs, number);
        newest_ring();
        number = ibv_resize_cq(cq->cq, number);
        watch_as_cq(newest_ring());
        printf("%d, %d entries\n", number, cq->cq->cqe);
        // libmlx5 updates the doorbell record at the next poll, and the library at once.
        poll_array(cq, 0);
        break;
    case 6:
        CHECK(!ibv_query_qp(qp->qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &made));
        printf("query qp%td: state %d, %u sends, %u inline\n", qp - w.qps, attr.qp_state, made.cap.max_send_wr, made.cap.max_inline_data);
        break;
    case 7:
        // Both are refused, and must go on working.
        if (is_in_use(cq))
            printf("destroy busy cq%td: %d\n", cq - w.cqs, ibv_destroy_cq(cq->cq));
        if (is_in_use(w.srqs[srq]))
            printf("destroy busy srq%d: %d\n", srq, ibv_destroy_srq(w.srqs[srq]));
        break;
    case 8: printf("limit srq%d: %d\n", srq, ibv_modify_srq(w.srqs[srq], &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT)); break;
    case 9: return bind_type_1(qp);
    case 10: return replace_shared_queues(cq, srq);
    case 11: return export_queue(qp);
    default: return replace_foreign_queue();
    }
}

static void step(void) {
    struct qp *qp = &w.qps[w.marathon ? 0 : below(QPS)];
    struct cq *cq = &w.cqs[below(CQS)];
    uint32_t choice = below(100);
    if (qp->broken && one_in(5))
        qp->qp->state == IBV_QPS_SQD ? (void)move_qp(qp, IBV_QPS_RTS) : connect_pair(qp);
    else if (choice < 30)
        qp->ex && !one_in(3) ? build_requests(qp) : post_send(qp);
    else if (choice < 50)
        post_receives(peer(qp), list_length());
    else if (choice < 65)
        run_device(one_in(4) ? STEP : ADVANCE);
    else if (choice < 90)
        cq->ex && one_in(2) ? poll_extended(cq) : (void)poll_array(cq, PICK(-1, 0, 1, 1, 2, 3, 8, 16, 17, 70, 70, 70));
    else if (choice < 94 && cq->cq->channel)
        printf("arm cq%td: %d\n", cq - w.cqs, ibv_req_notify_cq(cq->cq, PICK(0, 0, 1, 2)));
    else if (choice < 97)
        take_events();
    else if (!w.marathon)
        change_queues(qp, cq);
    show_changes();
    // So that the trace of a crash ends near it.
    fflush(stdout);
}

static bool have_counters_wrapped(void) { return w.qps[0].sends > 0x10100; }

int main(int count, char **arguments) {
    CHECK(count >= 3 && getenv("MLX5_EMULATOR"));
    state = strtoull(arguments[1], NULL, 10) << 32;
    for (int i = 3; i < count; i++) {
        w.wild |= !strcmp(arguments[i], "wild");
        w.mixed |= !strcmp(arguments[i], "mixed");
        w.marathon |= !strcmp(arguments[i], "marathon");
    }
    w.mistakes = w.marathon ? 0 : PICK(0, 2, 5, 15, 50);

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", getenv("MLX5_EMULATOR"));
    CHECK((control = socket(AF_UNIX, SOCK_STREAM, 0)) >= 0 && !connect(control, (struct sockaddr *)&address, sizeof address));

    w.release = rdma_core_release();
    open_device();
    for (int i = 0; i < CQS; i++)
        make_cq(&w.cqs[i]);
    for (int i = 0; i < SRQS; i++)
        make_srq(i);
    for (int i = 0; i < (w.marathon ? 2 : QPS); i += 2)
        make_pair(&w.qps[i]);
    for (int left = atoi(arguments[2]); left && !(w.marathon && have_counters_wrapped()); left--)
        step();
    CHECK(!w.marathon || have_counters_wrapped());
    // Many programs exit with their queues open.
    if (!one_in(4))
        close_device();
    printf("end: %u QPs, %u successes, %u failures\n", w.qps_made, w.successes, w.failures);
}
