/* Only compiled: the layouts and codes that are verbs' own, and the sizes that were released. */
#include <infiniband/verbs.h>

/* Padding could hide an option, or leave a byte of a result unset. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include <mlx5direct.h>
#pragma GCC diagnostic pop

#define ASSERT(condition) _Static_assert(condition, #condition)
#define SIZE(name) sizeof(struct mlx5d_##name)
#define FIELD(name, field)                                                              \
    ASSERT(offsetof(struct mlx5d_##name, field) == offsetof(struct ibv_##name, field)); \
    ASSERT(sizeof((struct mlx5d_##name){ 0 }.field) == sizeof((struct ibv_##name){ 0 }.field))
#define CODE(name) ASSERT(MLX5D_##name == IBV_##name)

ASSERT(SIZE(send) == 96 && SIZE(recv) == 24 && SIZE(address) == 64 && SIZE(event) == 128);
ASSERT(SIZE(device_name) == 64);
ASSERT(SIZE(cq_options) >= 12 && SIZE(srq_options) >= 12 && SIZE(qp_options) >= 104);
ASSERT(SIZE(device_info) >= 432 && SIZE(port_info) >= 40 && SIZE(qp_info) >= 40);
ASSERT(SIZE(queue_counters) >= 40 && SIZE(poll_counters) >= 32);

ASSERT(SIZE(sge) == sizeof(struct ibv_sge) && SIZE(wc) == sizeof(struct ibv_wc));
FIELD(sge, addr);
FIELD(sge, length);
FIELD(sge, lkey);
FIELD(wc, wr_id);
FIELD(wc, status);
FIELD(wc, opcode);
FIELD(wc, vendor_err);
FIELD(wc, byte_len);
FIELD(wc, imm_data);
FIELD(wc, qp_num);
FIELD(wc, src_qp);
FIELD(wc, wc_flags);
FIELD(wc, pkey_index);
FIELD(wc, slid);
FIELD(wc, sl);
FIELD(wc, dlid_path_bits);

ASSERT(MLX5D_RC == IBV_QPT_RC);
ASSERT(MLX5D_UC == IBV_QPT_UC);
ASSERT(MLX5D_UD == IBV_QPT_UD);
ASSERT(MLX5D_DC == IBV_QPT_DRIVER);
CODE(ACCESS_LOCAL_WRITE);
CODE(ACCESS_REMOTE_WRITE);
CODE(ACCESS_REMOTE_READ);
CODE(ACCESS_REMOTE_ATOMIC);
CODE(ACCESS_RELAXED_ORDERING);
CODE(WR_RDMA_WRITE);
CODE(WR_RDMA_WRITE_WITH_IMM);
CODE(WR_SEND);
CODE(WR_SEND_WITH_IMM);
CODE(WR_RDMA_READ);
CODE(WR_ATOMIC_CMP_AND_SWP);
CODE(WR_ATOMIC_FETCH_AND_ADD);
CODE(SEND_FENCE);
CODE(SEND_SIGNALED);
CODE(SEND_SOLICITED);
CODE(SEND_INLINE);
CODE(WC_SUCCESS);
CODE(WC_LOC_LEN_ERR);
CODE(WC_LOC_QP_OP_ERR);
CODE(WC_LOC_PROT_ERR);
CODE(WC_WR_FLUSH_ERR);
CODE(WC_MW_BIND_ERR);
CODE(WC_BAD_RESP_ERR);
CODE(WC_LOC_ACCESS_ERR);
CODE(WC_REM_INV_REQ_ERR);
CODE(WC_REM_ACCESS_ERR);
CODE(WC_REM_OP_ERR);
CODE(WC_RETRY_EXC_ERR);
CODE(WC_RNR_RETRY_EXC_ERR);
CODE(WC_REM_ABORT_ERR);
CODE(WC_GENERAL_ERR);
CODE(WC_SEND);
CODE(WC_RDMA_WRITE);
CODE(WC_RDMA_READ);
CODE(WC_COMP_SWAP);
CODE(WC_FETCH_ADD);
CODE(WC_RECV);
CODE(WC_RECV_RDMA_WITH_IMM);
CODE(WC_GRH);
CODE(WC_WITH_IMM);
