/*
 * The baselines of the cost benchmark: libmlx5's two interfaces at their best settings, and a floor
 * that checks nothing. Also the stand-in for the NIC, which writes each round's CQEs.
 */
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>

#if defined(__x86_64__)
#define to_device_barrier() asm volatile("" ::: "memory")
#define write_combining_barrier() asm volatile("sfence" ::: "memory")
#elif defined(__aarch64__)
#define to_device_barrier() asm volatile("dmb oshst" ::: "memory")
#define write_combining_barrier() asm volatile("dsb st" ::: "memory")
#endif

/* ROUND, DEPTH, BATCH and RKEY come from the command line. */

struct rig {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct mlx5dv_qp sq;
	struct mlx5dv_cq ring;
	uint32_t posted, polled, half;
	uint64_t ids[4 * DEPTH];
	struct ibv_send_wr lone[ROUND], chained[ROUND];
	struct ibv_sge sges[ROUND];
};

/* Work requests are filled once, as perftest does, so a post only sets what changes. */
static void prepare(struct rig *r, const uint64_t *payloads)
{
	for (int i = 0; i < ROUND; i++) {
		r->sges[i] = (struct ibv_sge){ (uintptr_t)&payloads[i], 8, 0 };
		r->lone[i] = r->chained[i] = (struct ibv_send_wr){
			.sg_list = &r->sges[i],
			.num_sge = 1,
			.opcode = IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
			.wr.rdma = { .remote_addr = 8 * i, .rkey = RKEY },
		};
		r->chained[i].next = (i + 1) % BATCH ? &r->chained[i + 1] : NULL;
	}
}

static int connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .dlid = 1, .port_num = 1 },
	};
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]))
			return -1;
	return 0;
}

/* The rig lives until the process ends. It has a thread domain and a single-threaded CQ. */
struct rig *rig_new(struct ibv_context *context, const uint64_t *payloads)
{
	struct rig *r = calloc(1, sizeof(*r));
	struct ibv_parent_domain_init_attr parent = {
		.pd = ibv_alloc_pd(context),
		.td = ibv_alloc_td(context, &(struct ibv_td_init_attr){ 0 }),
	};
	struct ibv_cq_init_attr_ex cq_attr = {
		.cqe = DEPTH,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
	};
	if (!r || !parent.pd || !parent.td)
		return NULL;
	r->cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &cq_attr));
	struct ibv_qp_init_attr_ex qp_attr = {
		.send_cq = r->cq,
		.recv_cq = r->cq,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1, .max_inline_data = 8 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = ibv_alloc_parent_domain(context, &parent),
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
	if (!r->cq || !qp_attr.pd || !(r->qp = ibv_create_qp_ex(context, &qp_attr)))
		return NULL;
	struct mlx5dv_obj objects = { .qp = { r->qp, &r->sq }, .cq = { r->cq, &r->ring } };
	if (mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) || connect_to_itself(r->qp))
		return NULL;
	prepare(r, payloads);
	return r;
}

struct ibv_qp *rig_qp(struct rig *r)
{
	return r->qp;
}

void post_post_send(struct rig *r, int batch, uint64_t first_id, const uint64_t *payloads)
{
	struct ibv_send_wr *wr = batch == 1 ? r->lone : r->chained, *bad;
	(void)payloads; /* the prepared SGEs point at them */
	for (int i = 0; i < ROUND; i += batch) {
		for (int j = i; j < i + batch; j++)
			wr[j].wr_id = first_id + j;
		if (ibv_post_send(r->qp, &wr[i], &bad))
			abort();
	}
}

void post_wr(struct rig *r, int batch, uint64_t first_id, const uint64_t *payloads)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(r->qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	for (int i = 0; i < ROUND; i += batch) {
		ibv_wr_start(qp);
		for (int j = i; j < i + batch; j++) {
			qp->wr_id = first_id + j;
			ibv_wr_rdma_write(qp, RKEY, 8 * j);
			ibv_wr_set_inline_data(qp, (void *)&payloads[j], 8);
		}
		if (ibv_wr_complete(qp))
			abort();
	}
}

static inline __attribute__((always_inline)) void
floor_round(struct rig *r, int batch, uint64_t first_id, const uint64_t *payloads)
{
	uint32_t n = r->posted, half = r->half, mask = r->sq.sq.wqe_cnt - 1;
	uint64_t qpn_ds = (uint64_t)htobe32(r->qp->qp_num << 8 | 3) << 32;
	char *ring = r->sq.sq.buf;
	for (int i = 0; i < ROUND; i += batch) {
		volatile uint64_t *bf = (void *)((char *)r->sq.bf.reg + half);
		uint64_t v[6] = { 0 };
		for (int j = i; j < i + batch; j++, n++) {
			volatile uint64_t *w = (void *)(ring + (n & mask) * 64);
			uint64_t payload = payloads[j];
			r->ids[n & mask] = first_id + j;
			w[0] = v[0] = htobe32((n & 0xffff) << 8 | MLX5_OPCODE_RDMA_WRITE) | qpn_ds;
			w[1] = v[1] = MLX5_WQE_CTRL_CQ_UPDATE << 24;
			w[2] = v[2] = htobe64(8 * j);
			w[3] = v[3] = htobe32(RKEY);
			w[4] = v[4] = htobe32(MLX5_INLINE_SEG | 8) | payload << 32;
			w[5] = v[5] = payload >> 32;
		}
		to_device_barrier();
		*(volatile uint32_t *)&r->sq.dbrec[MLX5_SND_DBR] = htobe32(n & 0xffff);
		write_combining_barrier();
		bf[0] = v[0];
		if (batch == 1) {
			bf[1] = v[1], bf[2] = v[2], bf[3] = v[3], bf[4] = v[4], bf[5] = v[5];
			bf[6] = 0, bf[7] = 0;
		}
		write_combining_barrier();
		half ^= r->sq.bf.size;
	}
	r->posted = n, r->half = half;
}

void post_floor(struct rig *r, int batch, uint64_t first_id, const uint64_t *payloads)
{
	if (batch == 1)
		floor_round(r, 1, first_id, payloads);
	else
		floor_round(r, BATCH, first_id, payloads);
}

/* Each poll gives the sum of the round's ids and statuses. */

uint64_t poll_post_send(struct rig *r)
{
	struct ibv_wc wc[BATCH];
	uint64_t sum = 0;
	for (int i = 0; i < ROUND; i += BATCH) {
		if (ibv_poll_cq(r->cq, BATCH, wc) != BATCH)
			abort();
		for (int j = 0; j < BATCH; j++)
			sum += wc[j].wr_id + wc[j].status;
	}
	return sum;
}

uint64_t poll_wr(struct rig *r)
{
	struct ibv_cq_ex *cq = (void *)r->cq;
	struct ibv_poll_cq_attr attr = { 0 };
	uint64_t sum = 0;
	for (int i = 0; i < ROUND; i += BATCH) {
		for (int j = 0; j < BATCH; j++) {
			if (j ? ibv_next_poll(cq) : ibv_start_poll(cq, &attr))
				abort();
			sum += cq->wr_id + cq->status;
		}
		ibv_end_poll(cq);
	}
	return sum;
}

uint64_t poll_floor(struct rig *r)
{
	uint32_t n = r->polled, count = r->ring.cqe_cnt, mask = r->sq.sq.wqe_cnt - 1;
	uint64_t sum = 0;
	for (int i = 0; i < ROUND; i += BATCH) {
		for (int j = 0; j < BATCH; j++, n++) {
			volatile struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)r->ring.buf + (n & (count - 1));
			if (cqe->op_own != !!(n & count))
				abort();
			sum += r->ids[be16toh(cqe->wqe_counter) & mask];
		}
		*(volatile uint32_t *)r->ring.dbrec = htobe32(n & 0xffffff);
	}
	r->polled = n;
	return sum;
}

/* Writes the CQEs from index `first` on, for WQEs of one block on the only QP of its context. */
void complete_round(struct ibv_qp *qp, uint32_t first)
{
	struct mlx5dv_cq cq = { 0 };
	if (mlx5dv_init_obj(&(struct mlx5dv_obj){ .cq = { qp->send_cq, &cq } }, MLX5DV_OBJ_CQ))
		abort();
	for (uint32_t n = first; n != first + ROUND; n++)
		((struct mlx5_cqe64 *)cq.buf)[n & (cq.cqe_cnt - 1)] = (struct mlx5_cqe64){
			.sop_drop_qpn = htobe32(MLX5_OPCODE_RDMA_WRITE << 24 | qp->qp_num),
			.wqe_counter = htobe16(n),
			.op_own = !!(n & cq.cqe_cnt),
		};
}
