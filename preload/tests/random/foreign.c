// What the library must leave to libmlx5, arriving while other queues have work outstanding.
#include "random.h"

enum { DC_KEY = 0x77 };

static struct ibv_qp *sender, *target;
static struct ibv_wq *wq;
static struct cq *shared;

void export_queue(struct qp *qp) {
    struct mlx5dv_qp qp_out = {0};
    struct mlx5dv_cq cq_out = {0};
    struct mlx5dv_srq srq_out = {0};
    struct cq *cq = one_in(2) ? qp->send_cq : qp->recv_cq;
    struct mlx5dv_obj objects = {.qp = {qp->qp, &qp_out}, .cq = {cq->cq, &cq_out}, .srq = {qp->qp->srq, &srq_out}};
    uint64_t kinds = PICK(MLX5DV_OBJ_QP, MLX5DV_OBJ_CQ, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ, qp->qp->srq ? MLX5DV_OBJ_SRQ : MLX5DV_OBJ_QP);
    CHECK(!MLX5DV_FUNCTION(mlx5dv_init_obj, one_in(3))(&objects, kinds));
    cq->exported |= kinds & MLX5DV_OBJ_CQ;
    printf("export %lx of qp%td and cq%td: %u blocks, register of %u, %u CQEs of %u\n", kinds, qp - w.qps, cq - w.cqs,
           qp_out.sq.wqe_cnt, qp_out.bf.size, cq_out.cqe_cnt, cq_out.cqe_size);
    CHECK(!(kinds & MLX5DV_OBJ_QP) || (qp_out.sq.buf == qp->ring && qp_out.sq.wqe_cnt == qp->blocks));
}

void destroy_foreign_queue(void) {
    if (!shared)
        return;
    drain_if_exported(shared);
    take_events();
    CHECK((!sender || !ibv_destroy_qp(sender)) && (!target || !ibv_destroy_qp(target)) && (!wq || !ibv_destroy_wq(wq)));
    sender = target = NULL, wq = NULL, shared = NULL;
}

static void send_on_verbs_qp(struct ibv_qp_init_attr_ex attr, enum ibv_qp_type type, struct ibv_sge sge) {
    attr.qp_type = type;
    CHECK(sender = ibv_create_qp_ex(w.context, &attr));
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        CHECK(!move_any_qp(sender, state, 0xfffff0));
    struct ibv_send_wr wr = {.wr_id = wr_id(OTHER, NULL, type), .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    CHECK(!ibv_post_send(sender, &wr, &bad));
}

// The target takes its receives from an SRQ that other QPs use.
static void send_on_dc(struct ibv_qp_init_attr_ex attr, struct ibv_sge sge) {
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC};
    struct ibv_qp_init_attr_ex target_attr = attr;
    own.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY};
    target_attr.qp_type = attr.qp_type = IBV_QPT_DRIVER, target_attr.srq = w.srqs[below(SRQS)];
    CHECK(target = mlx5dv_create_qp(w.context, &target_attr, &own));
    own.dc_init_attr = (struct mlx5dv_dc_init_attr){.dc_type = MLX5DV_DCTYPE_DCI};
    attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
    CHECK(sender = mlx5dv_create_qp(w.context, &attr, &own));

    struct ibv_qp_attr step = {.qp_state = IBV_QPS_INIT, .port_num = 1, .ah_attr = w.path, .path_mtu = IBV_MTU_1024,
                               .min_rnr_timer = 14, .timeout = 8, .retry_cnt = 1, .rnr_retry = 1, .max_rd_atomic = 1};
    CHECK(!ibv_modify_qp(target, &step, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    CHECK(!ibv_modify_qp(sender, &step, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT));
    step.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(target, &step, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_MIN_RNR_TIMER));
    CHECK(!ibv_modify_qp(sender, &step, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV));
    step.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(sender, &step, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));

    struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(sender);
    ibv_wr_start(ex);
    ex->wr_id = wr_id(OTHER, NULL, IBV_QPT_DRIVER), ex->wr_flags = 0;
    ibv_wr_send(ex);
    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(ex), w.ah, target->qp_num, DC_KEY);
    ibv_wr_set_sge(ex, sge.lkey, sge.addr, sge.length);
    CHECK(!ibv_wr_complete(ex));
}

static void flush_work_queue(struct ibv_sge sge) {
    struct ibv_wq_init_attr attr = {.wq_type = IBV_WQT_RQ, .max_wr = 4, .max_sge = 1, .pd = w.pd, .cq = shared->cq};
    struct ibv_recv_wr wr = {wr_id(OTHER, NULL, 0), NULL, &sge, 1}, *bad;
    CHECK(wq = ibv_create_wq(w.context, &attr));
    CHECK(!ibv_modify_wq(wq, &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY}));
    CHECK(!ibv_post_wq_recv(wq, &wr, &bad));
    printf("  flush: %d\n", ibv_modify_wq(wq, &(struct ibv_wq_attr){.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_ERR}));
}

void replace_foreign_queue(void) {
    destroy_foreign_queue();
    if (one_in(3))
        return;
    shared = &w.cqs[below(CQS)];
    struct ibv_sge sge = {(uintptr_t)w.data, 60, w.mr->lkey};
    struct ibv_qp_init_attr_ex attr = {.send_cq = shared->cq, .recv_cq = shared->cq, .sq_sig_all = 1,
                                       .cap = {.max_send_wr = 4, .max_send_sge = 1}, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = w.pd};
    int kind = below(w.roce ? 4 : 2);
    printf("foreign queue %d on cq%td\n", kind, shared - w.cqs);
    switch (kind) {
    case 0: return send_on_dc(attr, sge);
    case 1: return send_on_verbs_qp(attr, IBV_QPT_XRC_SEND, sge);
    case 2: return send_on_verbs_qp(attr, IBV_QPT_RAW_PACKET, sge);
    default: return flush_work_queue(sge);
    }
}
