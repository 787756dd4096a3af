/* A QP's two halves on two threads. */
#include "suite.h"

#include <pthread.h>
#include <sched.h>

enum { DEPTH = 8, MESSAGES = 200 };

struct receiver {
    struct rig *rig;
    struct mlx5d_cq *cq;
    struct mlx5d_qp *qp;
    pthread_t thread;
    /* The receives that were accepted, and those that have come out of the CQ. */
    uint64_t posted, polled;
};

/* Its QP is connected to itself, and receives into a CQ of its own. */
static void start(struct receiver *it, struct rig *r, void *(*body)(void *))
{
    OPTIONS(qp, options);
    options.send_depth = options.recv_depth = DEPTH;
    options.rnr_timer = 1;
    *it = (struct receiver){ .rig = r };
    OK(mlx5d_cq_create(r->device, DEPTH, NULL, NULL, &it->cq));
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, it->cq, NULL, &options, &it->qp));
    connect_to(it->qp, it->qp);
    OK(pthread_create(&it->thread, NULL, body, it));
}

/* Posts one receive, by each of the two calls in turn. Returns whether the QP is still up. */
static bool post_receive(struct receiver *it)
{
    struct mlx5d_recv recv = { it->posted, range(it->rig, 8 * (it->posted % DEPTH), 8) };
    bool is_refill = it->posted % 2;
    int result = is_refill ? mlx5d_qp_refill(it->qp, &recv, 1)
                           : mlx5d_qp_receive(it->qp, recv.wr_id, &recv.data, 1);
    if (result == MLX5D_ERR_WRONG_STATE)
        return false;
    EQUAL(result, is_refill);
    struct mlx5d_queue_counters counters;
    OK(mlx5d_qp_recv_counters(it->qp, &counters, sizeof(counters)));
    EQUAL(counters.posted, ++it->posted);
    return true;
}

/* Receives until the QP is stopped. Each message holds its number. */
static void *receive(void *argument)
{
    struct receiver *it = argument;
    for (;;) {
        while (it->posted < it->polled + DEPTH)
            if (!post_receive(it))
                return NULL;
        struct mlx5d_wc wc = next(it->cq);
        EQUAL(wc.wr_id, it->polled++);
        if (wc.status == MLX5D_WC_SUCCESS)
            EQUAL(((uint64_t *)it->rig->memory)[wc.wr_id % DEPTH], wc.wr_id);
        else
            EQUAL(wc.status, MLX5D_WC_WR_FLUSH_ERR);
    }
}

static void send_numbers(struct rig *r, struct mlx5d_qp *qp, uint64_t count)
{
    struct mlx5d_wc wc;
    for (uint64_t number = 0; number < count; number++) {
        struct mlx5d_send send = { .opcode = MLX5D_WR_SEND, .flags = MLX5D_SEND_INLINE };
        send.data = (struct mlx5d_sge){ (uintptr_t)&number, 8, 0 };
        while (mlx5d_qp_send_free(qp) == 0) {
            OK(mlx5d_cq_poll(r->cq, &wc, 1));
            sched_yield();
        }
        OK(mlx5d_qp_post_ring(qp, &send, 1));
    }
    OK(mlx5d_qp_drain(qp, r->cq, &wc, 1, PATIENCE_MS));
}

/* Every receive that was accepted must come out once, in order. Returns their number. */
static uint64_t finish(struct receiver *it)
{
    struct mlx5d_wc wc;
    while (it->polled < it->posted)
        EQUAL(next(it->cq).wr_id, it->polled++);
    OK(mlx5d_cq_poll(it->cq, &wc, 1));
    return it->polled;
}

CASE(one_thread_sends_and_aborts_while_another_receives)
{
    struct receiver it;
    start(&it, r, receive);
    send_numbers(r, it.qp, MESSAGES);
    OK(mlx5d_qp_abort(it.qp));
    OK(pthread_join(it.thread, NULL));

    /* Both halves work again after a reset. */
    OK(mlx5d_qp_reset(it.qp));
    CHECK(finish(&it) >= MESSAGES);
    EQUAL(describe(it.qp).recv_outstanding, 0);
    connect_to(it.qp, it.qp);
    CHECK(post_receive(&it) && post_receive(&it));
    EQUAL(describe(it.qp).recv_outstanding, 2);
    send_numbers(r, it.qp, 1);
    EQUAL(success(it.cq, MLX5D_WC_RECV).wr_id, it.polled++);

    mlx5d_qp_destroy(it.qp);
    struct mlx5d_wc wc = next(it.cq);
    CHECK(wc.wr_id == it.polled++ && wc.status == MLX5D_WC_WR_FLUSH_ERR);
    finish(&it);
    mlx5d_cq_destroy(it.cq);
}
