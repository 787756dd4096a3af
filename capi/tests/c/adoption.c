/* An application that keeps its own set-up, and hands over its queues. */
#include "suite.h"

#include <infiniband/verbs.h>
#include <sched.h>

#define QKEY 0x22222222

/* The application's objects, on the rig's PD. */
struct app {
    struct rig *rig;
    struct ibv_cq *ibv_cq;
    struct ibv_qp *ibv_qp;
    struct mlx5d_cq *cq;
    struct mlx5d_qp *qp;
};

static struct app create(struct rig *r, enum ibv_qp_type type, struct ibv_qp_cap cap, int entries,
                         int sq_sig_all)
{
    struct ibv_comp_channel *channel = mlx5d_channel_raw(r->channel);
    struct ibv_cq *cq = ibv_create_cq(mlx5d_device_raw(r->device), entries, NULL, channel, 0);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = type, .sq_sig_all = sq_sig_all
    };
    struct ibv_qp *qp = ibv_create_qp(mlx5d_pd_raw(r->pd), &init);
    CHECK(qp);
    return (struct app){ .rig = r, .ibv_cq = cq, .ibv_qp = qp };
}

static struct app usual(struct rig *r, enum ibv_qp_type type)
{
    return create(r, type, (struct ibv_qp_cap){ 16, 16, 1, 1, 64 }, 256, 0);
}

static struct ibv_ah_attr path_to_self(struct rig *r)
{
    struct mlx5d_port_info port;
    OK(mlx5d_port_query(r->device, 1, &port, sizeof(port)));
    struct ibv_ah_attr path = { .dlid = port.lid, .is_global = port.ethernet, .port_num = 1 };
    memcpy(path.grh.dgid.raw, port.gid, sizeof(port.gid));
    path.grh.sgid_index = port.gid_index, path.grh.hop_limit = 1;
    return path;
}

/* Takes the QP through each state from `first` to `last`, with itself as its peer. */
static void modify(struct app *a, enum ibv_qp_state first, enum ibv_qp_state last)
{
    const int connected[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
        [IBV_QPS_ERR] = 0,
    };
    const int datagrams[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN,
    };
    struct ibv_qp_attr attr = {
        .path_mtu = IBV_MTU_1024, .qkey = QKEY, .dest_qp_num = a->ibv_qp->qp_num,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .ah_attr = path_to_self(a->rig), .port_num = 1,
        .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
        .min_rnr_timer = 12,
    };
    const int *masks = a->ibv_qp->qp_type == IBV_QPT_UD ? datagrams : connected;
    for (attr.qp_state = first; attr.qp_state <= last; attr.qp_state++)
        OK(ibv_modify_qp(a->ibv_qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

static int adopt(struct app *a, const struct mlx5d_qp_options *options)
{
    if (!a->cq)
        OK(mlx5d_cq_adopt(a->ibv_cq, a->rig->device, a->rig->channel, NULL, &a->cq));
    uint32_t transport = a->ibv_qp->qp_type;
    return mlx5d_qp_adopt(a->ibv_qp, a->rig->pd, transport, a->cq, NULL, NULL, options, &a->qp);
}

static void destroy(struct app *a)
{
    mlx5d_qp_destroy(a->qp);
    mlx5d_cq_destroy(a->cq);
    OK(ibv_destroy_qp(a->ibv_qp));
    OK(ibv_destroy_cq(a->ibv_cq));
}

static int post(struct app *a, uint16_t opcode, uint64_t wr_id, uint16_t flags)
{
    struct mlx5d_send send = request(a->rig, opcode, range(a->rig, 0, 8), 64);
    send.wr_id = wr_id, send.flags = flags;
    return mlx5d_qp_post_ring(a->qp, &send, 1);
}

static int receive(struct app *a)
{
    struct mlx5d_sge room = range(a->rig, 128, 64);
    return mlx5d_qp_receive(a->qp, 9, &room, 1);
}

static void assert_delivers(struct app *a)
{
    OK(post(a, MLX5D_WR_SEND, 1, 0));
    EQUAL(success(a->cq, MLX5D_WC_RECV).wr_id, 9);
    EQUAL(mlx5d_qp_drain(a->qp, a->cq, &(struct mlx5d_wc){ 0 }, 1, PATIENCE_MS), 0);
}

static void write_through_verbs(struct app *a)
{
    struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad;
    OK(ibv_post_send(a->ibv_qp, &wr, &bad));
    while (ibv_poll_cq(a->ibv_cq, 1, &(struct ibv_wc){ 0 }) == 0)
        sched_yield();
}

CASE(with_sq_sig_all_every_request_completes)
{
    struct app a = create(r, IBV_QPT_RC, (struct ibv_qp_cap){ 16, 16, 1, 1, 64 }, 256, 1);
    modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
    OK(adopt(&a, NULL));
    for (uint64_t wr_id = 0; wr_id < 100; wr_id++) {
        OK(post(&a, MLX5D_WR_RDMA_WRITE, wr_id, wr_id % 3 ? 0 : MLX5D_SEND_SIGNALED));
        EQUAL(success(a.cq, MLX5D_WC_RDMA_WRITE).wr_id, wr_id);
    }
    destroy(&a);
}

CASE(the_application_connects_before_or_after_adoption)
{
    for (enum ibv_qp_state state = IBV_QPS_RESET; state <= IBV_QPS_RTS; state++) {
        struct app a = usual(r, IBV_QPT_RC);
        modify(&a, IBV_QPS_INIT, state);
        OK(adopt(&a, NULL));
        OK(receive(&a));
        if (state != IBV_QPS_RTS)
            REFUSED(post(&a, MLX5D_WR_SEND, 1, 0), WRONG_STATE, "not connected");
        if (state == IBV_QPS_RTR) {
            struct mlx5d_address address;
            OK(mlx5d_qp_address(a.qp, &address));
            REFUSED(mlx5d_qp_connect(a.qp, &address), WRONG_STATE, "RTR");
        }
        modify(&a, state + 1, IBV_QPS_RTS);
        assert_delivers(&a);
        destroy(&a);
    }
}

CASE(the_application_reconnects_after_a_reset)
{
    struct app a = usual(r, IBV_QPT_RC);
    OK(adopt(&a, NULL));
    for (int round = 0; round < 3; round++) {
        modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
        struct mlx5d_send batch[2];
        batch[0] = batch[1] = request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 8), 64);
        OK(mlx5d_qp_post_ring(a.qp, batch, 2));
        success(a.cq, MLX5D_WC_RDMA_WRITE), success(a.cq, MLX5D_WC_RDMA_WRITE);
        OK(receive(&a));
        modify(&a, IBV_QPS_ERR, IBV_QPS_ERR);
        EQUAL(next(a.cq).status, MLX5D_WC_WR_FLUSH_ERR);
        /* Verbs would take a marker, and flush it. */
        REFUSED(post(&a, MLX5D_WR_SEND, 1, MLX5D_SEND_SIGNALED), WRONG_STATE, "failed");
        if (round == 0)
            modify(&a, IBV_QPS_RESET, IBV_QPS_RESET);
        OK(mlx5d_qp_reset(a.qp));
        if (round == 1)
            modify(&a, IBV_QPS_RESET, IBV_QPS_RESET);
    }
    destroy(&a);
}

CASE(a_reset_that_the_library_is_not_told_of_fails_the_next_post)
{
    for (int is_send = 0; is_send < 2 && r->is_direct; is_send++) {
        struct app a = usual(r, IBV_QPT_RC);
        modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
        OK(adopt(&a, NULL));
        OK(receive(&a));
        assert_delivers(&a);
        modify(&a, IBV_QPS_RESET, IBV_QPS_RTS);
        OK(is_send ? post(&a, MLX5D_WR_RDMA_WRITE, 1, 0) : receive(&a));
        EQUAL(next(a.cq).status, MLX5D_WC_GENERAL_ERR);
        REFUSED(mlx5d_qp_check(a.qp), FAILED, "reset through verbs");
        destroy(&a);
    }
}

CASE(a_qp_that_verbs_has_posted_to_is_refused_until_it_is_reset)
{
    for (int is_send = 0; is_send < 2; is_send++) {
        struct app a = usual(r, IBV_QPT_RC);
        modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
        struct ibv_recv_wr wr = { 0 }, *bad;
        if (is_send)
            write_through_verbs(&a);
        else
            OK(ibv_post_recv(a.ibv_qp, &wr, &bad));
        REFUSED(adopt(&a, NULL), WRONG_STATE, "verbs has posted");

        /* The CQ goes on from where verbs left it. */
        modify(&a, IBV_QPS_RESET, IBV_QPS_RTS);
        OK(adopt(&a, NULL));
        for (int round = 0; round < 300; round++) {
            OK(receive(&a));
            assert_delivers(&a);
        }
        destroy(&a);
    }
}

CASE(a_cq_that_has_had_an_event_still_wakes_its_sleeper)
{
    struct app a = usual(r, IBV_QPT_RC);
    struct ibv_comp_channel *channel = mlx5d_channel_raw(r->channel);
    modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
    OK(ibv_req_notify_cq(a.ibv_cq, 0));
    write_through_verbs(&a);
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    OK(ibv_get_cq_event(channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }));
    ibv_ack_cq_events(a.ibv_cq, 1);

    modify(&a, IBV_QPS_RESET, IBV_QPS_RTS);
    OK(adopt(&a, NULL));
    EQUAL(mlx5d_cq_arm(a.cq, MLX5D_WAKE_ANY), 1);
    OK(post(&a, MLX5D_WR_RDMA_WRITE, 1, MLX5D_SEND_SIGNALED));
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    OK(mlx5d_channel_acknowledge(r->channel));
    destroy(&a);
}

CASE(a_used_srq_is_refused)
{
    struct ibv_srq_init_attr init = { .attr = { 16, 1, 0 } };
    struct ibv_srq *srq = ibv_create_srq(mlx5d_pd_raw(r->pd), &init);
    struct ibv_recv_wr wr = { 0 }, *bad;
    struct mlx5d_srq *adopted;
    OK(ibv_post_srq_recv(srq, &wr, &bad));
    REFUSED(mlx5d_srq_adopt(srq, r->pd, r->cq, NULL, &adopted), INVALID, "has been used");
    OK(ibv_destroy_srq(srq));
}

CASE(a_cq_that_holds_a_completion_is_refused_and_keeps_it)
{
    if (!r->is_direct)
        return;
    struct app a = usual(r, IBV_QPT_RC);
    modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
    struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad;
    struct ibv_send_wr first = wr;
    first.next = &wr;
    OK(ibv_post_send(a.ibv_qp, &first, &bad));
    /* The error state ends both requests before the call returns. */
    modify(&a, IBV_QPS_ERR, IBV_QPS_ERR);
    while (ibv_poll_cq(a.ibv_cq, 1, &(struct ibv_wc){ 0 }) == 0)
        sched_yield();
    REFUSED(mlx5d_cq_adopt(a.ibv_cq, r->device, NULL, NULL, &a.cq), WRONG_STATE, "holds completions");
    EQUAL(ibv_poll_cq(a.ibv_cq, 1, &(struct ibv_wc){ 0 }), 1);
    destroy(&a);
}

CASE(the_depths_that_verbs_was_asked_for_fit)
{
    const uint32_t sizes[][3] = { { 501, 1, 500 }, { 200, 100, 100 }, { 256, 128, 128 } };
    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
        struct ibv_qp_cap cap = { sizes[i][1], sizes[i][2], 1, 1, 0 };
        struct app a = create(r, IBV_QPT_RC, cap, (int)sizes[i][0], 0);
        OK(adopt(&a, NULL));
        CHECK(describe(a.qp).send_depth >= sizes[i][1] && describe(a.qp).recv_depth >= sizes[i][2]);
        destroy(&a);
    }
    /* These are granted as 256 and 512, so only the options can tell how to share the CQ. */
    for (int has_options = 0; has_options < 2; has_options++) {
        struct app a = create(r, IBV_QPT_RC, (struct ibv_qp_cap){ 200, 300, 1, 1, 0 }, 500, 0);
        OPTIONS(qp, options);
        options.send_depth = 200, options.recv_depth = 300;
        OK(adopt(&a, has_options ? &options : NULL));
        CHECK(describe(a.qp).send_depth >= (has_options ? 200 : 101));
        CHECK(describe(a.qp).recv_depth >= 300);
        destroy(&a);
    }
}

CASE(a_ud_qp_and_its_ah_are_adopted_with_or_without_the_application_s_own_start)
{
    for (int has_own_start = 0; has_own_start < 2; has_own_start++) {
        enum ibv_qp_state state = has_own_start ? IBV_QPS_INIT : IBV_QPS_RESET;
        for (; state <= IBV_QPS_INIT; state++) {
            struct app a = usual(r, IBV_QPT_UD);
            struct ibv_ah_attr path = path_to_self(r);
            struct ibv_ah *ah = ibv_create_ah(mlx5d_pd_raw(r->pd), &path);
            struct mlx5d_destination *to;
            OPTIONS(qp, options);
            options.qkey = QKEY;
            modify(&a, IBV_QPS_INIT, state);
            OK(adopt(&a, &options));
            OK(receive(&a));
            EQUAL(describe(a.qp).state, MLX5D_QP_READY);
            if (has_own_start)
                modify(&a, state + 1, IBV_QPS_RTS);

            uint32_t qpn = a.ibv_qp->qp_num;
            REFUSED(mlx5d_destination_adopt(ah, r->qp, qpn, QKEY, &to), INVALID, "no destinations");
            REFUSED(mlx5d_destination_adopt(ah, a.qp, 1 << 24, QKEY, &to), INVALID, "24 bits");
            REFUSED(mlx5d_destination_adopt(ah, a.qp, qpn, 1ull << 32, &to), INVALID, "32 bits");
            OK(mlx5d_destination_adopt(ah, a.qp, qpn, QKEY, &to));
            CHECK(mlx5d_destination_raw(to) == ah);
            struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, 0, 8), 0);
            send.destination = to;
            OK(mlx5d_qp_post_ring(a.qp, &send, 1));
            struct mlx5d_wc first = next(a.cq), second = next(a.cq);
            CHECK(first.status == MLX5D_WC_SUCCESS && second.status == MLX5D_WC_SUCCESS);
            EQUAL(first.opcode + second.opcode, MLX5D_WC_SEND + MLX5D_WC_RECV);
            mlx5d_destination_destroy(to);
            destroy(&a);
            OK(ibv_destroy_ah(ah));
        }
    }
}

CASE(an_adopted_ud_qp_takes_datagrams_once_it_has_given_its_address)
{
    struct app a = usual(r, IBV_QPT_UD);
    struct mlx5d_qp *sender = make_qp(r, MLX5D_UD, NULL);
    struct mlx5d_address address;
    struct mlx5d_destination *to;
    modify(&a, IBV_QPS_INIT, IBV_QPS_INIT);
    OK(adopt(&a, NULL));
    OK(receive(&a));
    OK(mlx5d_qp_address(a.qp, &address));
    EQUAL(address.qkey, QKEY);
    OK(mlx5d_destination_create(sender, &address, &to));
    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, 0, 8), 0);
    send.destination = to;
    OK(mlx5d_qp_post_ring(sender, &send, 1));
    success(r->cq, MLX5D_WC_SEND), success(a.cq, MLX5D_WC_RECV);

    /* After a reset, the peer need not ask for the address again. */
    OK(mlx5d_qp_reset(a.qp));
    OK(receive(&a));
    OK(mlx5d_qp_post_ring(sender, &send, 1));
    success(r->cq, MLX5D_WC_SEND), success(a.cq, MLX5D_WC_RECV);
    mlx5d_destination_destroy(to);
    mlx5d_qp_destroy(sender);
    destroy(&a);
}

CASE(destroying_the_handle_flushes_an_unsignalled_tail_unless_it_was_drained)
{
    for (int is_drained = 0; is_drained < 2; is_drained++) {
        struct app a = usual(r, IBV_QPT_RC);
        struct mlx5d_wc wc;
        modify(&a, IBV_QPS_INIT, IBV_QPS_RTS);
        OK(adopt(&a, NULL));
        OK(post(&a, MLX5D_WR_RDMA_WRITE, 1, 0));
        if (is_drained)
            OK(mlx5d_qp_drain(a.qp, a.cq, &wc, 1, PATIENCE_MS));
        mlx5d_qp_destroy(a.qp), a.qp = NULL;
        EQUAL(mlx5d_cq_poll(a.cq, &wc, 1), !is_drained);
        CHECK(is_drained || wc.status == MLX5D_WC_WR_FLUSH_ERR);
        destroy(&a);
    }
}

/* The emulator stops the program if the two do not take the register's halves in turn. */
CASE(the_qps_of_a_thread_domain_keep_blueflame)
{
    struct ibv_context *context = mlx5d_device_raw(r->device);
    struct ibv_td *td = ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 });
    struct ibv_parent_domain_init_attr parent = { .pd = mlx5d_pd_raw(r->pd), .td = td };
    struct ibv_pd *pd = ibv_alloc_parent_domain(context, &parent);
    struct app apps[2];
    OPTIONS(qp, options);
    options.blueflame = 1;
    for (struct app *a = apps; a < apps + 2; a++) {
        struct ibv_cq *cq = ibv_create_cq(context, 256, NULL, mlx5d_channel_raw(r->channel), 0);
        struct ibv_qp_init_attr init = {
            .send_cq = cq, .recv_cq = cq, .cap = { 16, 16, 1, 1, 64 }, .qp_type = IBV_QPT_RC
        };
        *a = (struct app){ .rig = r, .ibv_cq = cq, .ibv_qp = ibv_create_qp(pd, &init) };
        modify(a, IBV_QPS_INIT, IBV_QPS_RTS);
        OK(adopt(a, &options));
        EQUAL(describe(a->qp).blueflame, r->is_direct);
    }
    for (int round = 0; round < 20; round++) {
        struct app *a = &apps[round % 3 % 2];
        OK(post(a, MLX5D_WR_RDMA_WRITE, 1, MLX5D_SEND_SIGNALED));
        success(a->cq, MLX5D_WC_RDMA_WRITE);
    }
    destroy(&apps[0]), destroy(&apps[1]);
    OK(ibv_dealloc_pd(pd));
    OK(ibv_dealloc_td(td));
}
