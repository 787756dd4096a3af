/* Upstream verbs, much of which is inline functions, as symbols that libmlx5.rs can call. */

#include <endian.h>
#include <infiniband/mlx5dv.h>

enum { MAX_BATCH = 8, MAX_SGES = 4 };

struct request {
	uint64_t id, remote_addr, compare_add, swap;
	struct ibv_ah *ah;
	uint32_t opcode, flags, immediate, rkey, remote_qpn, qkey, count;
	struct ibv_sge list[MAX_SGES];
};

struct path {
	uint8_t gid[16];
	uint32_t flow_label;
	uint16_t lid;
	uint8_t has_grh, gid_index, sl, traffic_class, hop_limit;
};

struct area {
	void *start;
	size_t len;
};

struct rings {
	struct area sq, rq, cq, qp_record, cq_record, srq_record, blueflame;
	size_t rq_stride, cq_stride;
};

struct completion {
	uint64_t id;
	uint32_t status, opcode, vendor, len, qpn, has_immediate, immediate;
	uint32_t source_qpn, source_lid, sl, path_bits, has_grh;
};

/* A domain with a register of its own if there is one. It lives as long as the context. */
struct ibv_pd *oracle_domain(struct ibv_context *context)
{
	struct ibv_td_init_attr td = {0};
	struct ibv_parent_domain_init_attr parent = {
		.pd = ibv_alloc_pd(context),
		.td = ibv_alloc_td(context, &td),
	};

	return parent.td ? ibv_alloc_parent_domain(context, &parent) : parent.pd;
}

struct ibv_qp *oracle_create_qp(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq,
				enum ibv_qp_type type, const struct ibv_qp_cap *cap)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq, .recv_cq = cq, .srq = srq, .cap = *cap, .qp_type = type, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};

	if (type != IBV_QPT_UD)
		attr.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (type == IBV_QPT_RC)
		attr.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
				       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	return ibv_create_qp_ex(pd->context, &attr);
}

int oracle_reset_qp(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };

	return ibv_modify_qp(qp, &attr, IBV_QP_STATE);
}

int oracle_destroy_qp(struct ibv_qp *qp)
{
	return ibv_destroy_qp(qp);
}

/* It lives as long as the context. */
struct ibv_ah *oracle_create_ah(struct ibv_pd *pd, const struct path *path)
{
	struct ibv_ah_attr attr = {
		.dlid = path->lid, .sl = path->sl,
		.is_global = path->has_grh, .port_num = 1,
	};

	if (path->has_grh) {
		attr.grh = (struct ibv_global_route){
			.flow_label = path->flow_label, .sgid_index = path->gid_index,
			.hop_limit = path->hop_limit, .traffic_class = path->traffic_class,
		};
		memcpy(attr.grh.dgid.raw, path->gid, sizeof(path->gid));
	}
	return ibv_create_ah(pd, &attr);
}

int oracle_export(struct ibv_qp *qp, struct rings *rings)
{
	struct mlx5dv_qp q = {0};
	struct mlx5dv_cq c = {0};
	struct mlx5dv_srq s = {0};
	struct mlx5dv_obj objects = { .qp = {qp, &q}, .cq = {qp->send_cq, &c}, .srq = {qp->srq, &s} };
	uint64_t kinds = MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | (qp->srq ? MLX5DV_OBJ_SRQ : 0);
	int error = mlx5dv_init_obj(&objects, kinds);

	*rings = (struct rings){
		.sq = {q.sq.buf, q.sq.wqe_cnt * q.sq.stride},
		.rq = {q.rq.buf, q.rq.wqe_cnt * q.rq.stride},
		.cq = {c.buf, c.cqe_cnt * c.cqe_size},
		.qp_record = {q.dbrec, 8},
		.cq_record = {c.dbrec, 8},
		.srq_record = {s.dbrec, qp->srq ? 4 : 0},
		.blueflame = {q.bf.reg, q.bf.size ? 2 * q.bf.size : 64},
		.rq_stride = qp->srq ? s.stride : q.rq.stride,
		.cq_stride = c.cqe_size,
	};
	if (qp->srq)
		rings->rq = (struct area){s.buf, (s.tail + 1) * s.stride};
	return error;
}

int oracle_post_send(struct ibv_qp *qp, struct request *requests, size_t count)
{
	struct ibv_send_wr list[MAX_BATCH], *bad;

	for (size_t i = 0; i < count; i++) {
		struct request *r = &requests[i];
		struct ibv_send_wr *wr = &list[i];

		*wr = (struct ibv_send_wr){
			.wr_id = r->id, .next = i + 1 < count ? wr + 1 : NULL, .sg_list = r->list,
			.num_sge = r->count, .opcode = r->opcode, .send_flags = r->flags,
			.imm_data = htobe32(r->immediate),
		};
		if (r->ah) {
			wr->wr.ud.ah = r->ah;
			wr->wr.ud.remote_qpn = r->remote_qpn;
			wr->wr.ud.remote_qkey = r->qkey;
		} else if (r->opcode >= IBV_WR_ATOMIC_CMP_AND_SWP) {
			wr->wr.atomic.remote_addr = r->remote_addr;
			wr->wr.atomic.compare_add = r->compare_add;
			wr->wr.atomic.swap = r->swap;
			wr->wr.atomic.rkey = r->rkey;
		} else {
			wr->wr.rdma.remote_addr = r->remote_addr;
			wr->wr.rdma.rkey = r->rkey;
		}
	}
	return ibv_post_send(qp, list, &bad);
}

static void start_request(struct ibv_qp_ex *qp, const struct request *r)
{
	qp->wr_id = r->id;
	qp->wr_flags = r->flags;
	switch (r->opcode) {
	case IBV_WR_SEND:
		ibv_wr_send(qp);
		break;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htobe32(r->immediate));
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
		ibv_wr_atomic_cmp_swp(qp, r->rkey, r->remote_addr, r->compare_add, r->swap);
		break;
	default:
		ibv_wr_atomic_fetch_add(qp, r->rkey, r->remote_addr, r->compare_add);
	}
}

int oracle_wr(struct ibv_qp *base, struct request *requests, size_t count)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(base);

	ibv_wr_start(qp);
	for (const struct request *r = requests; r < requests + count; r++) {
		struct ibv_data_buf pieces[MAX_SGES];

		start_request(qp, r);
		if (r->ah)
			ibv_wr_set_ud_addr(qp, r->ah, r->remote_qpn, r->qkey);
		for (uint32_t i = 0; i < r->count; i++)
			pieces[i] = (struct ibv_data_buf){(void *)r->list[i].addr, r->list[i].length};
		if (r->flags & IBV_SEND_INLINE && r->count == 1)
			ibv_wr_set_inline_data(qp, pieces->addr, pieces->length);
		else if (r->flags & IBV_SEND_INLINE)
			ibv_wr_set_inline_data_list(qp, r->count, pieces);
		else if (r->count == 1)
			ibv_wr_set_sge(qp, r->list->lkey, r->list->addr, r->list->length);
		else
			ibv_wr_set_sge_list(qp, r->count, r->list);
	}
	return ibv_wr_complete(qp);
}

int oracle_post_recv(struct ibv_qp *qp, uint64_t id, struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = list, .num_sge = count }, *bad;

	return qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
}

int oracle_poll(struct ibv_qp *qp, struct completion *completion)
{
	struct ibv_wc wc = {0};
	int count = ibv_poll_cq(qp->send_cq, 1, &wc);

	*completion = (struct completion){
		.id = wc.wr_id, .status = wc.status, .opcode = wc.opcode, .vendor = wc.vendor_err,
		.len = wc.byte_len, .qpn = wc.qp_num, .immediate = be32toh(wc.imm_data),
		.has_immediate = !!(wc.wc_flags & IBV_WC_WITH_IMM),
		.source_qpn = wc.src_qp, .source_lid = wc.slid, .sl = wc.sl,
		.path_bits = wc.dlid_path_bits, .has_grh = !!(wc.wc_flags & IBV_WC_GRH),
	};
	return count;
}
