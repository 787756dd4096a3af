/* The library beside plain libibverbs. */
#include "suite.h"

#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>

CASE(it_describes_things_as_verbs_does)
{
    struct ibv_context *context = mlx5d_device_raw(r->device);
    struct mlx5d_device_name names[2];
    struct mlx5d_device_info device;
    struct mlx5d_port_info port;
    struct ibv_device_attr its_device;
    struct ibv_port_attr its_port;
    union ibv_gid gid;

    CHECK(mlx5d_api_version() == MLX5D_API_VERSION && strcmp(mlx5d_version(), VERSION) == 0);
    EQUAL(mlx5d_device_list(NULL, 0), 1);
    EQUAL(mlx5d_device_list(names, 2), 1);
    OK(strcmp(names[0].name, ibv_get_device_name(context->device)));
    EQUAL(mlx5d_device_has(r->device, 1000), 0);

    OK(mlx5d_device_query(r->device, &device, sizeof(device)));
    OK(ibv_query_device(context, &its_device));
    OK(strcmp(device.name, names[0].name));
    OK(strcmp(device.firmware, its_device.fw_ver));
    CHECK(strstr(device.backend_reason, r->is_direct ? "libmlx5" : "MLX5_DIRECT_BACKEND"));
    EQUAL(device.guid, be64toh(its_device.node_guid));
    EQUAL(device.max_region, its_device.max_mr_size);
    EQUAL(device.ports, its_device.phys_port_cnt);
    EQUAL(device.max_qps, its_device.max_qp);
    EQUAL(device.max_depth, its_device.max_qp_wr);
    EQUAL(device.max_sges, its_device.max_sge);
    EQUAL(device.max_cq_entries, its_device.max_cqe);
    EQUAL(device.max_srq_depth, its_device.max_srq_wr);
    EQUAL(device.max_read_depth, its_device.max_qp_init_rd_atom);

    OK(mlx5d_port_query(r->device, 1, &port, sizeof(port)));
    OK(ibv_query_port(context, 1, &its_port));
    OK(ibv_query_gid(context, 1, port.gid_index, &gid));
    OK(memcmp(port.gid, gid.raw, sizeof(gid)));
    CHECK(port.active && port.lid == its_port.lid && port.max_message == its_port.max_msg_sz);
    EQUAL(port.ethernet, its_port.link_layer == IBV_LINK_LAYER_ETHERNET);
    EQUAL(port.mtu, 128 << its_port.active_mtu);

    struct ibv_qp *qp = mlx5d_qp_raw(r->qp);
    struct ibv_mr *mr = mlx5d_mr_raw(r->mr);
    struct mlx5d_qp_info info = describe(r->qp);
    CHECK(mr->pd == mlx5d_pd_raw(r->pd) && mr->lkey == mlx5d_mr_lkey(r->mr));
    CHECK(qp->send_cq == mlx5d_cq_raw(r->cq) && qp->qp_num == info.qpn);
    CHECK(qp->send_cq->channel == mlx5d_channel_raw(r->channel));
    CHECK(info.state == MLX5D_QP_READY && info.blueflame == r->is_direct);
    CHECK(info.send_sges == 4 && info.recv_sges == 4 && info.max_inline == 128);
}

CASE(options_reach_the_qp)
{
    struct ibv_qp_attr attr;
    OPTIONS(qp, options);
    options.psn = 0x123456, options.ack_timeout = 20, options.retries = 3, options.rnr_retries = 2;
    options.rnr_timer = 5, options.read_depth = 4, options.mtu = 1024, options.service_level = 6;
    options.gid_index = 0, options.traffic_class = 104, options.flow_label = 77;
    options.blueflame = 0;
    struct mlx5d_qp *qp = make_qp(r, MLX5D_RC, &options);
    OK(ibv_query_qp(mlx5d_qp_raw(qp), &attr, IBV_QP_AV, &(struct ibv_qp_init_attr){ 0 }));
    CHECK(attr.sq_psn == 0x123456 && attr.timeout == 20 && attr.retry_cnt == 3);
    CHECK(attr.rnr_retry == 2 && attr.min_rnr_timer == 5 && attr.max_rd_atomic == 4);
    CHECK(attr.path_mtu == IBV_MTU_1024 && attr.ah_attr.sl == 6);
    CHECK(attr.ah_attr.grh.traffic_class == 104 && attr.ah_attr.grh.flow_label == 77);
    EQUAL(describe(qp).blueflame, 0);
    mlx5d_qp_destroy(qp);
}

CASE(the_back_end_can_be_named)
{
    for (uint32_t backend = MLX5D_BACKEND_DIRECT; backend <= MLX5D_BACKEND_VERBS; backend++) {
        struct mlx5d_device *device;
        struct mlx5d_device_info info;
        OK(mlx5d_device_open("mlx5_0", backend, &device));
        OK(mlx5d_device_query(device, &info, sizeof(info)));
        EQUAL(info.backend, backend);
        mlx5d_device_close(device);
    }
}

static int (*provider_s_post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);

static int refuse_empty_receives(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    if (wr->num_sge > 0)
        return provider_s_post_recv(qp, wr, bad);
    *bad = wr;
    return ENOMEM;
}

CASE(a_receive_that_the_provider_refuses_fails_the_qp_where_a_poller_sees_it)
{
    struct mlx5d_device *device;
    struct mlx5d_pd *pd;
    struct mlx5d_mr *mr;
    struct mlx5d_cq *cq;
    OK(mlx5d_device_open(NULL, MLX5D_BACKEND_VERBS, &device));
    OK(mlx5d_pd_create(device, &pd));
    OK(mlx5d_mr_register(pd, r->memory, 8, (uintptr_t)r->memory, ALL_ACCESS, &mr));
    OK(mlx5d_cq_create(device, 256, NULL, NULL, &cq));
    struct ibv_context *context = mlx5d_device_raw(device);
    provider_s_post_recv = context->ops.post_recv;
    context->ops.post_recv = refuse_empty_receives;

    for (int has_earlier = 0; has_earlier < 2; has_earlier++) {
        struct mlx5d_qp *qp;
        struct mlx5d_sge room = { (uintptr_t)r->memory, 8, mlx5d_mr_lkey(mr) };
        OK(mlx5d_qp_create(pd, MLX5D_RC, cq, NULL, NULL, NULL, &qp));
        connect_to(qp, qp);
        if (has_earlier)
            OK(mlx5d_qp_receive(qp, 1, &room, 1));
        OK(mlx5d_qp_receive(qp, 2, NULL, 0));
        REFUSED(mlx5d_qp_receive(qp, 3, &room, 1), WRONG_STATE, "failed");
        EQUAL(mlx5d_qp_check(qp), MLX5D_ERR_FAILED);
        if (has_earlier) {
            struct mlx5d_wc wc = next(cq);
            CHECK(wc.wr_id == 1 && wc.status == MLX5D_WC_WR_FLUSH_ERR);
            OK(mlx5d_qp_abort(qp));
        }
        struct mlx5d_wc wc = next(cq);
        CHECK(wc.wr_id == 2 && wc.status == MLX5D_WC_GENERAL_ERR);
        mlx5d_qp_destroy(qp);
        OK(mlx5d_cq_poll(cq, &wc, 1));
    }
    mlx5d_cq_destroy(cq);
    mlx5d_mr_deregister(mr);
    mlx5d_pd_destroy(pd);
    mlx5d_device_close(device);
}

CASE(an_application_s_objects_are_adopted_and_left_alive)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(list[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = ibv_reg_mr(pd, r->memory, MEMORY_BYTES, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_cq *cq = ibv_create_cq(context, 256, NULL, channel, 0);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } });
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = { 16, 0, 1, 0, 16 }, .qp_type = IBV_QPT_RC
    };
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(mr && qp);

    struct rig a;
    struct mlx5d_srq *shared;
    REFUSED(mlx5d_pd_adopt(pd, r->device, &a.pd), INVALID, "another context");
    REFUSED(mlx5d_channel_adopt(channel, r->device, &a.channel), INVALID, "another context");
    REFUSED(mlx5d_cq_adopt(cq, r->device, NULL, NULL, &a.cq), INVALID, "another context");
    REFUSED(mlx5d_srq_adopt(srq, r->pd, r->cq, NULL, &shared), INVALID, "another context");
    OK(mlx5d_device_adopt(context, MLX5D_BACKEND_AUTO, &a.device));
    OK(mlx5d_pd_adopt(pd, a.device, &a.pd));
    OK(mlx5d_channel_adopt(channel, a.device, &a.channel));
    OK(mlx5d_cq_adopt(cq, a.device, a.channel, NULL, &a.cq));
    OK(mlx5d_srq_adopt(srq, a.pd, a.cq, NULL, &shared));
    REFUSED(mlx5d_qp_adopt(qp, a.pd, MLX5D_UC, a.cq, NULL, shared, NULL, &a.qp), INVALID, "transport");
    REFUSED(mlx5d_qp_adopt(qp, a.pd, MLX5D_RC, a.cq, NULL, NULL, NULL, &a.qp), INVALID, "SRQ");
    REFUSED(mlx5d_qp_create(a.pd, MLX5D_RC, r->cq, NULL, NULL, NULL, &a.qp), INVALID, "another device");
    OK(mlx5d_qp_adopt(qp, a.pd, MLX5D_RC, a.cq, NULL, shared, NULL, &a.qp));
    CHECK(mlx5d_device_raw(a.device) == context && mlx5d_qp_raw(a.qp) == qp);
    connect_to(a.qp, a.qp);

    /* Small enough to arrive inside its CQE. Verbs' own structs stand in for ours. */
    struct ibv_sge room = { (uintptr_t)r->memory, 64, mr->lkey };
    struct mlx5d_send send = {
        .opcode = IBV_WR_SEND, .flags = IBV_SEND_INLINE, .data = { (uintptr_t) "adopted", 8, 0 }
    };
    struct ibv_wc wc;
    OK(mlx5d_srq_receive(shared, 9, (struct mlx5d_sge *)&room, 1));
    OK(mlx5d_qp_post_ring(a.qp, &send, 1));
    EQUAL(mlx5d_channel_wait(a.channel, &a.cq, 1, MLX5D_WAKE_ANY, PATIENCE_MS), 1);
    EQUAL(mlx5d_cq_poll(a.cq, (struct mlx5d_wc *)&wc, 1), 1);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV && wc.wr_id == 9);
    CHECK(wc.byte_len == 8 && wc.qp_num == qp->qp_num && strcmp(r->memory, "adopted") == 0);

    mlx5d_qp_destroy(a.qp);
    mlx5d_srq_destroy(shared);
    mlx5d_cq_destroy(a.cq);
    mlx5d_channel_destroy(a.channel);
    mlx5d_pd_destroy(a.pd);
    mlx5d_device_close(a.device);
    OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_srq(srq));
    OK(ibv_destroy_cq(cq));
    OK(ibv_destroy_comp_channel(channel));
    OK(ibv_dereg_mr(mr));
    OK(ibv_dealloc_pd(pd));
    OK(ibv_close_device(context));
    ibv_free_device_list(list);
}
