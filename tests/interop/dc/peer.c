/* A DC initiator and a DC target, made and driven by upstream libmlx5 alone. */
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stdlib.h>

enum { BYTES = 4096 };

/* peer.rs declares this struct too, and the next three. */
struct target {
	uint8_t gid[16];
	uint64_t key;
	uint32_t dctn;
	uint16_t lid;
};

struct peer {
	struct target target;
	uint8_t *memory;
	uint32_t rkey;
	/* The GID's index on RoCE, or -1. */
	int32_t gid_index;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_mr *mr;
	struct ibv_qp *dct, *dci;
	struct ibv_ah *ah;
};

/* Its local data is at the start of the peer's memory. */
struct request {
	uint64_t remote_addr, operands[2];
	uint32_t opcode, rkey, len;
};

struct outcome {
	uint32_t status, len, immediate;
};

static struct ibv_ah_attr path(const struct peer *peer, const struct target *to)
{
	struct ibv_ah_attr attr = { .dlid = to->lid, .port_num = 1 };

	if (peer->gid_index >= 0) {
		attr.is_global = 1;
		attr.grh = (struct ibv_global_route){ .sgid_index = peer->gid_index, .hop_limit = 64 };
		memcpy(attr.grh.dgid.raw, to->gid, sizeof(to->gid));
	}
	return attr;
}

static bool open_target(struct peer *peer)
{
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_DRIVER, .send_cq = peer->cq, .recv_cq = peer->cq, .srq = peer->srq,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = peer->pd,
	};
	struct mlx5dv_qp_init_attr dv = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
		.dc_init_attr = { .dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = peer->target.key },
	};
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .min_rnr_timer = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
				   IBV_ACCESS_REMOTE_ATOMIC,
		.ah_attr = path(peer, &peer->target),
	};

	peer->dct = mlx5dv_create_qp(peer->context, &init, &dv);
	if (!peer->dct || ibv_modify_qp(peer->dct, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX |
					IBV_QP_PORT | IBV_QP_ACCESS_FLAGS))
		return false;
	attr.qp_state = IBV_QPS_RTR;
	if (ibv_modify_qp(peer->dct, &attr,
			  IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_MIN_RNR_TIMER))
		return false;
	peer->target.dctn = peer->dct->qp_num;
	return true;
}

static bool open_initiator(struct peer *peer)
{
	struct ibv_qp_init_attr_ex init = {
		.qp_type = IBV_QPT_DRIVER, .send_cq = peer->cq, .recv_cq = peer->cq,
		.cap = { .max_send_wr = 4, .max_send_sge = 1 }, .pd = peer->pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
				  IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
				  IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
	};
	struct mlx5dv_qp_init_attr dv = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC | MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
		.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI,
	};
	struct ibv_qp_attr attr = {
		.port_num = 1, .path_mtu = IBV_MTU_1024, .ah_attr = path(peer, &peer->target),
		.timeout = 8, .retry_cnt = 2, .rnr_retry = 7, .max_rd_atomic = 1,
	};
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
		[IBV_QPS_RTR] = IBV_QP_PATH_MTU | IBV_QP_AV,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};

	peer->dci = mlx5dv_create_qp(peer->context, &init, &dv);
	for (attr.qp_state = IBV_QPS_INIT; peer->dci && attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(peer->dci, &attr, IBV_QP_STATE | masks[attr.qp_state]))
			return false;
	return peer->dci;
}

/* Opens the last device. The caller has set the key and the GID's index. */
bool dc_peer_open(struct peer *peer)
{
	const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
			   IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 16, .max_sge = 1 } };
	struct ibv_port_attr port;
	union ibv_gid gid;
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);

	if (!devices || !count)
		return false;
	peer->context = ibv_open_device(devices[count - 1]);
	ibv_free_device_list(devices);
	if (!peer->context || ibv_query_port(peer->context, 1, &port) ||
	    ibv_query_gid(peer->context, 1, peer->gid_index < 0 ? 0 : peer->gid_index, &gid) ||
	    !(peer->pd = ibv_alloc_pd(peer->context)) ||
	    !(peer->cq = ibv_create_cq(peer->context, 63, NULL, NULL, 0)) ||
	    !(peer->srq = ibv_create_srq(peer->pd, &srq)) || !(peer->memory = calloc(1, BYTES)) ||
	    !(peer->mr = ibv_reg_mr(peer->pd, peer->memory, BYTES, access)))
		return false;
	peer->rkey = peer->mr->rkey;
	peer->target.lid = port.lid;
	memcpy(peer->target.gid, gid.raw, sizeof(gid.raw));
	return open_target(peer) && open_initiator(peer);
}

bool dc_peer_close(struct peer *peer)
{
	bool failed = ibv_destroy_qp(peer->dci) || ibv_destroy_qp(peer->dct) ||
		      (peer->ah && ibv_destroy_ah(peer->ah)) || ibv_destroy_srq(peer->srq) ||
		      ibv_destroy_cq(peer->cq) || ibv_dereg_mr(peer->mr) ||
		      ibv_dealloc_pd(peer->pd) || ibv_close_device(peer->context);

	free(peer->memory);
	return !failed;
}

/* Into the whole of the peer's memory. */
bool dc_peer_receive(struct peer *peer)
{
	struct ibv_sge sge = { (uintptr_t)peer->memory, BYTES, peer->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	return !ibv_post_srq_recv(peer->srq, &wr, &bad);
}

/* Every request goes by the path of the first. */
bool dc_peer_post(struct peer *peer, const struct target *to, const struct request *r)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(peer->dci);
	struct ibv_ah_attr attr = path(peer, to);

	if (!peer->ah && !(peer->ah = ibv_create_ah(peer->pd, &attr)))
		return false;
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	switch (r->opcode) {
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htobe32(r->operands[0]));
		break;
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, r->rkey, r->remote_addr);
		break;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, r->rkey, r->remote_addr);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, r->rkey, r->remote_addr, r->operands[0], r->operands[1]);
		break;
	default:
		ibv_wr_atomic_fetch_add(qp, r->rkey, r->remote_addr, r->operands[0]);
	}
	mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), peer->ah, to->dctn, to->key);
	ibv_wr_set_sge(qp, peer->mr->lkey, (uintptr_t)peer->memory, r->len);
	return !ibv_wr_complete(qp);
}

bool dc_peer_poll(struct peer *peer, struct outcome *outcome)
{
	struct ibv_wc wc = {0};
	int count = ibv_poll_cq(peer->cq, 1, &wc);

	*outcome = (struct outcome){ wc.status, wc.byte_len, be32toh(wc.imm_data) };
	return count == 1;
}
