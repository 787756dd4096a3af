// Makes a QP for each reason to leave one, and two that are taken. It prints the number of each QP that
// must be left, and a word of the reason.
#include "loopback.h"
#include <infiniband/mlx5dv.h>

static struct ibv_pd *pd;

// The attributes of a QP on `cq`, or on a CQ of its own.
static struct ibv_qp_init_attr_ex attributes(enum ibv_qp_type type, struct ibv_cq *cq) {
    CHECK(cq || (cq = ibv_create_cq(pd->context, 8, NULL, NULL, 0)));
    return (struct ibv_qp_init_attr_ex){.send_cq = cq, .recv_cq = cq, .cap = {.max_send_wr = 4, .max_send_sge = 1}, .qp_type = type,
                                        .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};
}

static struct ibv_qp *make_qp(enum ibv_qp_type type, struct ibv_cq *cq) {
    struct ibv_qp_init_attr_ex attr = attributes(type, cq);
    struct ibv_qp *qp = ibv_create_qp_ex(pd->context, &attr);
    CHECK(qp);
    return qp;
}

static struct ibv_qp *make_with_mlx5dv(enum ibv_qp_type type, struct mlx5dv_qp_init_attr own) {
    struct ibv_qp_init_attr_ex attr = attributes(type, NULL);
    attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
    struct ibv_qp *qp = mlx5dv_create_qp(pd->context, &attr, &own);
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == IBV_QPT_RC ? IBV_QP_ACCESS_FLAGS : 0);
    CHECK(qp && !ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1}, mask));
    return qp;
}

static struct ibv_qp *expect(struct ibv_qp *qp, const char *word) {
    printf("%#x %s\n", qp->qp_num, word);
    return qp;
}

int main(void) {
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    CHECK(context && (pd = ibv_alloc_pd(context)));
    make_qp(IBV_QPT_RC, NULL);
    make_with_mlx5dv(IBV_QPT_RC, (struct mlx5dv_qp_init_attr){.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                                                              .create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE});
    expect(make_with_mlx5dv(IBV_QPT_RC, (struct mlx5dv_qp_init_attr){.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
                                                                     .send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE}), "mlx5dv");
    expect(make_with_mlx5dv(IBV_QPT_DRIVER, (struct mlx5dv_qp_init_attr){.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
                                                                         .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI}), "DC");
    expect(make_qp(IBV_QPT_RAW_PACKET, NULL), "raw packets");

    // One neighbour comes before the XRC QP, and one after it.
    struct ibv_cq *cq = expect(make_qp(IBV_QPT_UD, NULL), "shares")->send_cq;
    expect(make_qp(IBV_QPT_XRC_SEND, cq), "XRC");
    expect(make_qp(IBV_QPT_UC, cq), "shares");

    struct mlx5dv_qp out = {0};
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {expect(make_qp(IBV_QPT_RC, NULL), "exported"), &out}}, MLX5DV_OBJ_QP));
}
