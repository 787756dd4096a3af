/* An upstream QP of the same kind as one of ours, and the offloads that libmlx5 can post on it. */

#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>

enum { DEPTH = 256, MAX_ENTRIES = 16, MAX_TSO_HEADER = 128 };

/* mirror.rs declares this struct too. */
struct request {
	uint64_t remote_addr, operands[2], dc_key;
	struct ibv_ah *ah;
	/* A gather list, or the entries of a layout. */
	const struct ibv_sge *list;
	/* If the layout is interleaved, the bytes to skip after each entry. */
	const uint32_t *skips;
	const void *header;
	uint32_t opcode, flags, immediate, rkey, dctn, count, header_len, mss;
	/* The key to bind, lay out or invalidate, and what a bind makes of it. */
	uint32_t key, new_key, access, repeats;
};

struct mirror {
	struct ibv_qp *qp;
	struct mlx5dv_mkey *mkey;
};

static struct ibv_qp *create(struct ibv_pd *pd, enum ibv_qp_type type)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0);
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq, .recv_cq = cq, .qp_type = type, .pd = pd,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 4, .max_inline_data = 320 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	struct mlx5dv_qp_init_attr dv = {0};

	if (type == IBV_QPT_RAW_PACKET) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
		attr.max_tso_header = MAX_TSO_HEADER;
		attr.send_ops_flags |= IBV_QP_EX_WITH_TSO;
		return ibv_create_qp_ex(pd->context, &attr);
	}
	attr.send_ops_flags |= IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
			       IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
			       IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	if (type == IBV_QPT_DRIVER) {
		dv.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
		dv.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
	} else {
		attr.send_ops_flags |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
				       IBV_QP_EX_WITH_SEND_WITH_INV;
		dv.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
		dv.send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MR_INTERLEAVED;
	}
	return mlx5dv_create_qp(pd->context, &attr, &dv);
}

/* libmlx5 posts only in RTS. The device is paused, so the path need lead nowhere. */
static int start(struct ibv_qp *qp)
{
	enum {
		PORT = IBV_QP_PORT | IBV_QP_PKEY_INDEX,
		PATH = IBV_QP_AV | IBV_QP_PATH_MTU,
		PEER = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		RETRY = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			IBV_QP_MAX_QP_RD_ATOMIC,
	};
	static const int raw[] = { IBV_QP_PORT, 0, 0 }, dc[] = { PORT, PATH, RETRY },
			 rc[] = { PORT | IBV_QP_ACCESS_FLAGS, PATH | PEER, RETRY };
	const int *masks = qp->qp_type == IBV_QPT_RC ? rc : qp->qp_type == IBV_QPT_DRIVER ? dc : raw;
	struct ibv_qp_attr attr = {
		.port_num = 1, .path_mtu = IBV_MTU_1024, .max_rd_atomic = 1,
		.ah_attr = { .port_num = 1, .is_global = 1, .grh.hop_limit = 1 },
	};
	int error = ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid);

	for (attr.qp_state = IBV_QPS_INIT; !error && attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | *masks++);
	return error;
}

/* It lives as long as the context. Its ring is too long to wrap. */
int oracle_mirror_open(struct mirror *mirror, struct ibv_pd *pd, enum ibv_qp_type type)
{
	struct mlx5dv_mkey_init_attr mkey = { pd, MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, MAX_ENTRIES };

	mirror->qp = create(pd, type);
	mirror->mkey = type == IBV_QPT_RC ? mlx5dv_create_mkey(&mkey) : NULL;
	return mirror->qp && (mirror->mkey || type != IBV_QPT_RC) ? start(mirror->qp) : errno;
}

/* libmlx5 reads only the keys of these objects, so they can stand for ours. */
static void bind(struct ibv_qp_ex *qp, const struct request *r)
{
	struct ibv_mw window = { .rkey = r->key, .type = IBV_MW_TYPE_2 };
	struct ibv_mr region = { .lkey = r->list->lkey };
	struct ibv_mw_bind_info info = { &region, r->list->addr, r->list->length, r->access };

	ibv_wr_bind_mw(qp, &window, r->new_key, &info);
}

static void lay_out(struct ibv_qp_ex *qp, struct mlx5dv_mkey *mkey, const struct request *r)
{
	struct mlx5dv_qp_ex *dv = mlx5dv_qp_ex_from_ibv_qp_ex(qp);
	struct mlx5dv_mr_interleaved entries[MAX_ENTRIES];

	mkey->lkey = r->key;
	qp->wr_flags |= IBV_SEND_INLINE;
	if (!r->skips) {
		mlx5dv_wr_mr_list(dv, mkey, r->access, r->count, (struct ibv_sge *)r->list);
		return;
	}
	for (uint32_t i = 0; i < r->count; i++)
		entries[i] = (struct mlx5dv_mr_interleaved){
			r->list[i].addr, r->list[i].length, r->skips[i], r->list[i].lkey,
		};
	mlx5dv_wr_mr_interleaved(dv, mkey, r->access, r->repeats, r->count, entries);
}

static void transfer(struct ibv_qp_ex *qp, const struct request *r)
{
	switch (r->opcode) {
	case IBV_WR_SEND:
		ibv_wr_send(qp);
		break;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htobe32(r->immediate));
		break;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(qp, r->key);
		break;
	case IBV_WR_TSO:
		ibv_wr_send_tso(qp, (void *)r->header, r->header_len, r->mss);
		break;
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, r->rkey, r->remote_addr);
		break;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		ibv_wr_rdma_write_imm(qp, r->rkey, r->remote_addr, htobe32(r->immediate));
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
	if (r->ah)
		mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), r->ah, r->dctn, r->dc_key);
	/* ibv_wr_set_inline_data would write a frame of 18 bytes twice: as its header, and as data. */
	if (r->flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){ (void *)r->list->addr, r->list->length });
	else
		ibv_wr_set_sge_list(qp, r->count, r->list);
}

int oracle_mirror_post(struct mirror *mirror, const struct request *r)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(mirror->qp);

	ibv_wr_start(qp);
	qp->wr_flags = r->flags;
	if (r->opcode == IBV_WR_BIND_MW)
		bind(qp, r);
	else if (r->opcode == IBV_WR_LOCAL_INV)
		ibv_wr_local_inv(qp, r->key);
	else if (r->opcode == IBV_WR_DRIVER1)
		lay_out(qp, mirror->mkey, r);
	else
		transfer(qp, r);
	return ibv_wr_complete(qp);
}
