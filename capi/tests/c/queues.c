/* Queues that refuse, fill, fail, drain and wake. */
#include "suite.h"

/* The request must be refused alone, and as the last of a batch, with nothing posted. */
static void refuse(struct rig *r, struct mlx5d_send bad, int code, const char *words, int line)
{
    struct mlx5d_send good = request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 8), 64);
    struct mlx5d_send batch[] = { good, good, bad };
    refused(mlx5d_qp_post_ring(r->qp, &bad, 1), code, words, "alone", __FILE__, line);
    refused(mlx5d_qp_post_ring(r->qp, batch, 3), code, words, "in a batch", __FILE__, line);
    CHECK(strstr(mlx5d_last_error(), "sends[2]: "));
    EQUAL(describe(r->qp).send_outstanding, 0);
}

#define BAD_REQUEST(code, words, ...) \
    refuse(r, (struct mlx5d_send){ __VA_ARGS__ }, MLX5D_ERR_##code, words, __LINE__)

CASE(a_bad_request_leaves_nothing_posted)
{
    enum { ADD = MLX5D_WR_ATOMIC_FETCH_AND_ADD, INLINE = MLX5D_SEND_INLINE };
    struct mlx5d_sge word = range(r, 0, 8), many[33] = { 0 };
    struct mlx5d_wc wc;
    memset(r->memory, 1, 8);

    BAD_REQUEST(INVALID, "`opcode`", .opcode = 7);
    BAD_REQUEST(INVALID, "`flags`", .flags = 16, .data = word);
    BAD_REQUEST(INVALID, "`sg_list` is null", .num_sge = 1);
    BAD_REQUEST(INVALID, "inline data is null", .flags = INLINE, .data.length = 8);
    BAD_REQUEST(INVALID, "cannot be inline", .opcode = MLX5D_WR_RDMA_READ, .flags = INLINE);
    BAD_REQUEST(INVALID, "8 bytes", .opcode = ADD, .data = range(r, 0, 4));
    BAD_REQUEST(INVALID, "multiple", .opcode = ADD, .data = word, .remote_addr = 4);
    BAD_REQUEST(INVALID, "do not fit", .data = word, .remote_addr = UINT64_MAX - 3);
    BAD_REQUEST(INVALID, "do not fit", .flags = INLINE, .data = word, .remote_addr = UINT64_MAX - 3);
    BAD_REQUEST(INLINE_TOO_LONG, "limit of 128", .flags = INLINE, .data = range(r, 0, 129));
    BAD_REQUEST(INLINE_TOO_LONG, "limit of 128", .flags = INLINE, .data = range(r, 0, -1));
    BAD_REQUEST(TOO_MANY_SGES, "limit of 4", .sg_list = many, .num_sge = 5);
    BAD_REQUEST(TOO_MANY_SGES, "limit of 32", .flags = INLINE, .sg_list = many, .num_sge = 33);
    BAD_REQUEST(TOO_MANY_SGES, "4294967295 SGEs", .sg_list = many, .num_sge = -1);
    BAD_REQUEST(MESSAGE_TOO_LONG, "split it", .data = range(r, 0, -1));

    struct mlx5d_recv recvs[] = { { 0, word }, { 1, range(r, 0, -1) } };
    REFUSED(mlx5d_qp_refill(r->qp, recvs, 2), MESSAGE_TOO_LONG, "4294967295");
    REFUSED(mlx5d_qp_receive(r->qp, 0, many, 5), TOO_MANY_SGES, "limit of 4");
    EQUAL(describe(r->qp).recv_outstanding, 0);

    struct mlx5d_send send = request(r, MLX5D_WR_RDMA_WRITE, word, 128);
    OK(mlx5d_qp_post_ring(r->qp, &send, 1));
    success(r->cq, MLX5D_WC_RDMA_WRITE);
    OK(mlx5d_cq_poll(r->cq, &wc, 1));
    CHECK(r->memory[64] == 0 && r->memory[128] == 1);
}

CASE(a_full_queue_says_so_and_drains)
{
    OPTIONS(qp, options);
    options.send_depth = 8, options.recv_depth = 2;
    struct mlx5d_qp *qp = make_qp(r, MLX5D_RC, &options);
    struct mlx5d_send sends[9];
    struct mlx5d_wc wc[3];
    for (int i = 0; i < 9; i++) {
        sends[i] = request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 8), 64);
        sends[i].wr_id = i;
    }
    REFUSED(mlx5d_qp_post(qp, sends, 9), BATCH_TOO_LONG, "split it");
    OK(mlx5d_qp_post(qp, sends, 7));
    EQUAL(mlx5d_qp_send_free(qp), 1);
    REFUSED(mlx5d_qp_post(qp, sends, 2), FULL, "poll");
    OK(mlx5d_qp_post(qp, sends + 7, 1));
    REFUSED(mlx5d_qp_post(qp, sends, 1), FULL, "poll");

    uint64_t seen = 0;
    for (int count; (count = mlx5d_qp_drain(qp, r->cq, wc, 3, -1)) != 0;) {
        CHECK(count > 0 && count <= 3);
        for (int i = 0; i < count; i++)
            EQUAL(wc[i].wr_id, seen++);
    }
    CHECK(seen == 8 && mlx5d_qp_send_free(qp) == 8);

    /* An unsignalled tail gives no completion, whichever way it is retired. */
    sends[0].flags = 0;
    OK(mlx5d_qp_post(qp, sends, 1));
    OK(mlx5d_qp_drain(qp, r->cq, wc, 3, PATIENCE_MS));
    OK(mlx5d_qp_post(qp, sends, 1));
    OK(mlx5d_qp_signal_tail(qp));
    while (describe(qp).send_outstanding)
        OK(mlx5d_cq_poll(r->cq, wc, 3));

    EQUAL(mlx5d_qp_refill(qp, (struct mlx5d_recv[3]){ 0 }, 3), 2);
    REFUSED(mlx5d_qp_receive(qp, 0, NULL, 0), FULL, "poll");
    mlx5d_qp_destroy(qp);
}

CASE(a_cq_with_credits_takes_deeper_queues)
{
    struct mlx5d_cq *cq;
    struct mlx5d_qp *qp;
    OPTIONS(cq, options);
    options.credits = 1, options.cqe_size = 128;
    OK(mlx5d_cq_create(r->device, 1, NULL, &options, &cq));
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, cq, r->cq, NULL, NULL, &qp));
    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, 0, 0), 0);
    REFUSED(mlx5d_qp_post(qp, &send, 1), WRONG_STATE, "connect");
    EQUAL(describe(qp).state, MLX5D_QP_UNCONNECTED);
    connect_to(qp, qp);
    OK(mlx5d_qp_receive(qp, 0, NULL, 0));
    OK(mlx5d_qp_post_ring(qp, &send, 1));
    REFUSED(mlx5d_qp_post(qp, &send, 1), FULL, "credit");
    success(cq, MLX5D_WC_SEND);
    success(r->cq, MLX5D_WC_RECV);
    mlx5d_qp_destroy(qp);
    mlx5d_cq_destroy(cq);
}

CASE(an_unchecked_cq_leaves_the_accounting_to_the_caller)
{
    enum { SIGNALLED = 2, INTERVAL = 16 };
    struct mlx5d_cq *cq;
    struct mlx5d_qp *qp;
    OPTIONS(cq, options);
    options.unchecked = 1;
    OK(mlx5d_cq_create(r->device, SIGNALLED + 2, NULL, &options, &cq));
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, cq, NULL, NULL, NULL, &qp));
    connect_to(qp, qp);

    /* More requests than entries are outstanding, which credits would refuse. */
    struct mlx5d_send send = request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 8), 64);
    for (send.wr_id = 1; send.wr_id <= SIGNALLED * INTERVAL; send.wr_id++) {
        send.flags = send.wr_id % INTERVAL ? 0 : MLX5D_SEND_SIGNALED;
        OK(mlx5d_qp_post_ring(qp, &send, 1));
    }
    for (int i = 1; i <= SIGNALLED; i++)
        EQUAL(success(cq, MLX5D_WC_RDMA_WRITE).wr_id, i * INTERVAL);
    EQUAL(describe(qp).send_outstanding, 0);
    mlx5d_qp_destroy(qp);
    mlx5d_cq_destroy(cq);
}

/* The call must give these counters, and zeros for the rest. */
#define COUNTS(call, handle, kind, ...)                                  \
    do {                                                                 \
        struct mlx5d_##kind##_counters seen, expected = { __VA_ARGS__ }; \
        OK(call(handle, &seen, sizeof(seen)));                           \
        OK(memcmp(&seen, &expected, sizeof(seen)));                      \
    } while (0)

CASE(queues_and_cqs_count_across_a_reset)
{
    struct mlx5d_send good = request(r, MLX5D_WR_SEND, range(r, 0, 0), 0);
    struct mlx5d_send bad = request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 8), MEMORY_BYTES);
    EQUAL(mlx5d_qp_refill(r->qp, (struct mlx5d_recv[3]){ 0 }, 3), 3);
    OK(mlx5d_qp_receive(r->qp, 0, NULL, 0));
    EQUAL(mlx5d_cq_arm(r->cq, MLX5D_WAKE_ANY), 1);
    OK(mlx5d_qp_post_ring(r->qp, (struct mlx5d_send[]){ good, good, good }, 3));
    COUNTS(mlx5d_qp_send_counters, r->qp, queue, .posted = 3, .doorbells = 1);
    CHECK(is_readable(mlx5d_channel_fd(r->channel), PATIENCE_MS));
    OK(mlx5d_channel_acknowledge(r->channel));
    for (int i = 0; i < 6; i++)
        EQUAL(next(r->cq).status, MLX5D_WC_SUCCESS);
    COUNTS(mlx5d_qp_recv_counters, r->qp, queue, .posted = 4, .completed = 3, .doorbells = 2);
    COUNTS(mlx5d_cq_counters, r->cq, poll, .cqes = 6, .events = 1);

    OK(mlx5d_qp_reset(r->qp));
    EQUAL(next(r->cq).status, MLX5D_WC_WR_FLUSH_ERR);
    COUNTS(mlx5d_qp_recv_counters, r->qp, queue, .posted = 4, .completed = 4, .flushed = 1,
           .doorbells = 2);

    /* Another QP responds, so that this one fails only as a requester. */
    struct mlx5d_qp *peer;
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, NULL, NULL, &peer));
    connect_to(r->qp, peer);
    connect_to(peer, r->qp);
    OK(mlx5d_qp_post_ring(r->qp, (struct mlx5d_send[]){ bad, good, good, good }, 4));
    for (int i = 0; i < 4; i++)
        EQUAL(next(r->cq).status, i ? MLX5D_WC_WR_FLUSH_ERR : MLX5D_WC_REM_ACCESS_ERR);
    COUNTS(mlx5d_qp_send_counters, r->qp, queue, .posted = 7, .completed = 7, .failed = 1,
           .flushed = 3, .doorbells = 2);
    mlx5d_qp_destroy(peer);
}

CASE(an_srq_counts_the_receives_of_its_qps)
{
    struct mlx5d_srq *srq;
    struct mlx5d_qp *qp;
    struct mlx5d_send send = { .opcode = MLX5D_WR_SEND };
    OK(mlx5d_srq_create(r->pd, r->cq, NULL, &srq));
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, srq, NULL, &qp));
    connect_to(qp, qp);
    EQUAL(mlx5d_srq_refill(srq, (struct mlx5d_recv[2]){ 0 }, 2), 2);
    OK(mlx5d_srq_receive(srq, 0, NULL, 0));
    OK(mlx5d_qp_post_ring(qp, &send, 1));
    success(r->cq, MLX5D_WC_RECV);
    COUNTS(mlx5d_srq_counters, srq, queue, .posted = 3, .completed = 1, .doorbells = 2);
    COUNTS(mlx5d_qp_recv_counters, qp, queue, 0);
    mlx5d_qp_destroy(qp);
    mlx5d_srq_destroy(srq);
}

CASE(a_drain_times_out_and_an_abort_ends_the_wait)
{
    struct mlx5d_wc wc;
    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, 0, 8), 0);
    send.flags = 0, send.wr_id = 3;
    OK(mlx5d_qp_post(r->qp, &send, 1));
    /* No receive is posted, so it is retried for ever. */
    REFUSED(mlx5d_qp_drain(r->qp, r->cq, &wc, 1, 2), TIMED_OUT, "outstanding");
    OK(mlx5d_qp_abort(r->qp));
    EQUAL(mlx5d_qp_drain(r->qp, r->cq, &wc, 1, -1), 1);
    CHECK(wc.wr_id == 3 && wc.status == MLX5D_WC_WR_FLUSH_ERR && wc.opcode == MLX5D_WC_SEND);
    /* The drain's own request is flushed too, and stays hidden. */
    REFUSED(mlx5d_qp_drain(r->qp, r->cq, &wc, 1, -1), FAILED, "aborted");
    EQUAL(describe(r->qp).send_outstanding, 0);
}

CASE(a_failure_is_reported_at_both_ends_and_a_reset_mends_it)
{
    struct mlx5d_qp *peer;
    struct mlx5d_mr *mr;
    struct mlx5d_event event;
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, NULL, NULL, &peer));
    OK(mlx5d_qp_reset(r->qp));
    connect_to(r->qp, peer);
    connect_to(peer, r->qp);
    OK(mlx5d_device_next_event(r->device, 0, &event));

    OK(mlx5d_mr_register(r->pd, r->memory, 128, (uintptr_t)r->memory, ALL_ACCESS, &mr));
    struct mlx5d_send good = request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 8), 64), bad = good;
    bad.wr_id = 1, bad.flags = 0, bad.rkey = mlx5d_mr_rkey(mr);
    mlx5d_mr_deregister(mr);
    OK(mlx5d_qp_post_ring(r->qp, (struct mlx5d_send[]){ bad, good }, 2));
    struct mlx5d_wc wc = next(r->cq);
    CHECK(wc.wr_id == 1 && wc.qp_num == describe(r->qp).qpn && wc.opcode == MLX5D_WC_RDMA_WRITE);
    EQUAL(wc.status, MLX5D_WC_REM_ACCESS_ERR);
    EQUAL(next(r->cq).status, MLX5D_WC_WR_FLUSH_ERR);
    EQUAL(describe(r->qp).state, MLX5D_QP_FAILED);
    REFUSED(mlx5d_qp_check(r->qp), FAILED, "remote access");
    REFUSED(mlx5d_qp_post(r->qp, &good, 1), WRONG_STATE, "reset");
    REFUSED(mlx5d_qp_refill(r->qp, NULL, 0), WRONG_STATE, "reset");

    CHECK(is_readable(mlx5d_device_event_fd(r->device), PATIENCE_MS));
    EQUAL(mlx5d_device_next_event(r->device, -1, &event), 1);
    CHECK(event.kind == MLX5D_EVENT_QP_FAILED && event.number == describe(peer).qpn);
    CHECK(strstr(event.text, "memory access"));
    mlx5d_qp_destroy(peer);

    OK(mlx5d_qp_reset(r->qp));
    connect_to(r->qp, r->qp);
    OK(mlx5d_qp_check(r->qp));
    OK(mlx5d_qp_post_ring(r->qp, &good, 1));
    success(r->cq, MLX5D_WC_RDMA_WRITE);
}

CASE(a_sleeper_is_woken)
{
    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, 0, 0), 0);
    struct mlx5d_cq *twice[] = { r->cq, r->cq };
    int fd = mlx5d_channel_fd(r->channel);
    EQUAL(mlx5d_qp_refill(r->qp, (struct mlx5d_recv[3]){ 0 }, 3), 3);
    send.flags = 0;

    EQUAL(mlx5d_cq_arm(r->cq, MLX5D_WAKE_SOLICITED), 1);
    OK(mlx5d_qp_post_ring(r->qp, &send, 1));
    success(r->cq, MLX5D_WC_RECV);
    CHECK(!is_readable(fd, 0));
    send.flags = MLX5D_SEND_SOLICITED;
    OK(mlx5d_qp_post_ring(r->qp, &send, 1));
    CHECK(is_readable(fd, PATIENCE_MS));
    OK(mlx5d_channel_acknowledge(r->channel));
    CHECK(!is_readable(fd, 0));
    EQUAL(mlx5d_cq_arm(r->cq, MLX5D_WAKE_ANY), 0);
    success(r->cq, MLX5D_WC_RECV);

    EQUAL(mlx5d_channel_wait(r->channel, twice, 2, MLX5D_WAKE_ANY, 1), 0);
    OK(mlx5d_qp_post_ring(r->qp, &send, 1));
    EQUAL(mlx5d_channel_wait(r->channel, twice, 2, MLX5D_WAKE_ANY, -1), 1);
    success(r->cq, MLX5D_WC_RECV);
}
