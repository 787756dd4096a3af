/* Makes libmlx5's queues with locks, or at their best: with a thread domain and a single-threaded CQ. */
#include "rig.h"

static void fill_requests(struct rig *r)
{
	const struct plan *p = &r->plan;
	int fetches = p->opcode == IBV_WR_RDMA_READ || p->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	uint32_t sges = p->sges ?: 1, piece = p->bytes / sges;
	uintptr_t local = (uintptr_t)(fetches ? p->sink : p->payload);

	for (uint32_t i = 0; i < ROUND * sges; i++)
		r->sges[i] = (struct ibv_sge){ local + i * piece, piece, fetches ? p->sink_lkey : p->payload_lkey };
	for (uint32_t i = 0; i < ROUND; i++) {
		struct ibv_send_wr *wr = &r->sends[i];
		wr->next = (i + 1) % p->batch ? wr + 1 : NULL;
		wr->sg_list = &r->sges[i * sges];
		wr->num_sge = sges;
		wr->opcode = p->opcode;
		wr->send_flags = ((i + 1) % p->signal_every ? 0 : IBV_SEND_SIGNALED) | (p->sges ? 0 : IBV_SEND_INLINE);
		if (p->qp_type == IBV_QPT_UD)
			wr->wr.ud = (typeof(wr->wr.ud)){ r->ah, p->peer_qpn, p->qkey };
		else if (p->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
			wr->wr.atomic = (typeof(wr->wr.atomic)){ p->remote + i * p->bytes, 1, 0, p->rkey };
		else
			wr->wr.rdma = (typeof(wr->wr.rdma)){ p->remote + i * p->bytes, p->rkey };
		r->pool[r->free++] = p->sink + i * BUFFER_BYTES;
	}
	for (int i = 0; i < BATCH && p->recv_depth; i++) {
		r->scatter[i] = (struct ibv_sge){ 0, p->recv_bytes, p->sink_lkey };
		r->receives[i] = (struct ibv_recv_wr){ 0, i + 1 < BATCH ? &r->receives[i + 1] : NULL, &r->scatter[i], 1 };
	}
}

static struct ibv_qp *make_qp(struct rig *r)
{
	const struct plan *p = &r->plan;
	uint32_t recv_depth = r->srq ? 0 : p->recv_depth;
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = r->cq,
		.recv_cq = r->recv_cq,
		.srq = r->srq,
		.cap = { p->send_depth, recv_depth, p->sges ?: 1, !!recv_depth, p->max_inline },
		.qp_type = p->qp_type,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = r->parent,
		.send_ops_flags = 1 << p->opcode,
	};
	struct mlx5dv_qp_init_attr dc = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
		.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI,
	};
	return p->qp_type == IBV_QPT_DRIVER ? mlx5dv_create_qp(p->pd->context, &attr, &dc) :
					      ibv_create_qp_ex(p->pd->context, &attr);
}

static int query_template(struct rig *r, struct ibv_qp_attr *attr)
{
	int mask = IBV_QP_AV | IBV_QP_PORT | IBV_QP_PATH_MTU | IBV_QP_PKEY_INDEX;
	return ibv_query_qp(r->plan.template, attr, mask, &(struct ibv_qp_init_attr){ 0 });
}

/* Takes the nth QP to RTS. Both ends start at PSN 0. */
int rig_connect(struct rig *r, uint32_t nth, uint32_t peer_qpn)
{
	const int port = IBV_QP_PKEY_INDEX | IBV_QP_PORT, path = IBV_QP_AV | IBV_QP_PATH_MTU;
	const int requester = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			      IBV_QP_MAX_QP_RD_ATOMIC;
	const int responder = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int masks[IBV_QPT_DRIVER + 1][3] = {
		[IBV_QPT_RC] = { port | IBV_QP_ACCESS_FLAGS, path | responder, requester },
		[IBV_QPT_UD] = { port | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN },
		[IBV_QPT_RAW_PACKET] = { IBV_QP_PORT },
		[IBV_QPT_DRIVER] = { port, path, requester },
	};
	struct ibv_qp_attr attr;
	int error = query_template(r, &attr);
	attr.dest_qp_num = peer_qpn;
	attr.qkey = r->plan.qkey;
	attr.sq_psn = attr.rq_psn = attr.qp_access_flags = 0;
	for (int step = 0; step < 3 && !error; step++) {
		attr.qp_state = IBV_QPS_INIT + step;
		error = ibv_modify_qp(r->qps[nth], &attr, IBV_QP_STATE | masks[r->plan.qp_type][step]);
	}
	return error;
}

void rig_free(struct rig *r)
{
	for (uint32_t i = 0; r->qps && i < r->plan.qps && r->qps[i]; i++)
		ibv_destroy_qp(r->qps[i]);
	if (r->ah)
		ibv_destroy_ah(r->ah);
	if (r->srq)
		ibv_destroy_srq(r->srq);
	if (r->recv_cq && r->recv_cq != r->cq)
		ibv_destroy_cq(r->recv_cq);
	if (r->cq)
		ibv_destroy_cq(r->cq);
	if (r->parent)
		ibv_dealloc_pd(r->parent);
	if (r->td)
		ibv_dealloc_td(r->td);
	free(r->qps), free(r->qps_ex), free(r->ids), free(r);
}

static int set_up(struct rig *r)
{
	const struct plan *p = &r->plan;
	struct ibv_context *context = p->pd->context;
	struct ibv_cq_init_attr_ex cq = {
		.cqe = p->qps * (p->send_depth + p->recv_depth),
		.wc_flags = p->recv_depth ? IBV_WC_EX_WITH_BYTE_LEN : 0,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = p->is_locked ? 0 : IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};
	/* Without write combining there is no thread domain, and libmlx5 uses a shared UAR. */
	r->td = p->is_locked ? NULL : ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 });
	r->parent = ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){ .pd = p->pd, .td = r->td });
	r->cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &cq));
	r->recv_cq = p->has_recv_cq ? ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &cq)) : r->cq;
	r->qps = calloc(p->qps, sizeof(*r->qps));
	r->qps_ex = calloc(p->qps, sizeof(*r->qps_ex));
	if (!r->parent || !r->cq || !r->recv_cq || !r->qps || !r->qps_ex)
		return -1;
	if (p->has_srq && !(r->srq = ibv_create_srq(r->parent, &(struct ibv_srq_init_attr){ .attr = { p->recv_depth, 1 } })))
		return -1;
	for (uint32_t i = 0; i < p->qps; i++) {
		if (!(r->qps[i] = make_qp(r)))
			return -1;
		r->qps_ex[i] = ibv_qp_to_qp_ex(r->qps[i]);
	}
	r->qp = r->qps[0], r->qp_ex = r->qps_ex[0];
	if (export_rings(r->qp, false, &r->rings) || !(r->ids = calloc(r->rings.sq_blocks + r->rings.rq_entries, 8)))
		return -1;

	if (p->qp_type == IBV_QPT_UD || p->qp_type == IBV_QPT_DRIVER) {
		struct ibv_qp_attr attr;
		struct mlx5dv_ah ah = { 0 };
		if (query_template(r, &attr) || !(r->ah = ibv_create_ah(p->pd, &attr.ah_attr)) ||
		    mlx5dv_init_obj(&(struct mlx5dv_obj){ .ah = { r->ah, &ah } }, MLX5DV_OBJ_AH))
			return -1;
		r->av = *ah.av;
		r->av.dqp_dct = htobe32(p->peer_qpn | MLX5_EXTENDED_UD_AV);
		r->av.key.dc_key = htobe64(p->qp_type == IBV_QPT_UD ? (uint64_t)p->qkey << 32 : p->dc_key);
	}
	fill_requests(r);
	return 0;
}

struct rig *rig_new(const struct plan *plan)
{
	struct rig *r = calloc(1, sizeof(*r));
	if (r && (r->plan = *plan, set_up(r))) {
		int cause = errno;
		rig_free(r);
		errno = cause;
		return NULL;
	}
	return r;
}

struct ibv_qp *rig_qp(struct rig *r, uint32_t nth)
{
	return r->qps[nth];
}

/* A QP that the preloaded library has left to libmlx5 gets libmlx5's setters back. */
bool rig_is_preloaded(struct rig *r)
{
	Dl_info info;
	return dladdr(r->qp_ex->wr_set_sge, &info) && strstr(info.dli_fname, "libmlx5direct_verbs");
}
