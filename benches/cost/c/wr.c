/* libmlx5 through ibv_wr_* and ibv_start_poll. It has no way of its own to post receives. */
#define PATH wr
#include "rig.h"

#define POST_EACH(batch, signal_every, request)                                               \
	struct ibv_qp_ex *qp = r->qp_ex;                                                      \
	const struct plan p = r->plan;                                                        \
	qp->wr_flags = IBV_SEND_SIGNALED;                                                     \
	for (int first = 0; first < ROUND; first += batch) {                                  \
		ibv_wr_start(qp);                                                             \
		for (int i = first; i < first + batch; i++) {                                 \
			qp->wr_id = id + i;                                                   \
			if (signal_every > 1)                                                 \
				qp->wr_flags = (i + 1) % signal_every ? 0 : IBV_SEND_SIGNALED; \
			request;                                                              \
		}                                                                             \
		if (ibv_wr_complete(qp))                                                      \
			abort();                                                              \
	}

#define WRITE(bytes) ibv_wr_rdma_write(qp, p.rkey, p.remote + bytes * i)
#define COPY(bytes) ibv_wr_set_inline_data(qp, (void *)(p.payload + bytes * i), bytes)
#define POINT(to, bytes) ibv_wr_set_sge(qp, p.to##_lkey, (uintptr_t)p.to + bytes * i, bytes)

POST(post_ring) { POST_EACH(1, 1, WRITE(8); COPY(8)) }
POST(post_batch16) { POST_EACH(BATCH, 1, WRITE(8); COPY(8)) }
POST(inline32) { POST_EACH(1, 1, WRITE(32); COPY(32)) }
POST(inline64) { POST_EACH(1, 1, WRITE(64); COPY(64)) }
POST(inline128) { POST_EACH(1, 1, WRITE(128); COPY(128)) }
POST(inline220) { POST_EACH(1, 1, WRITE(220); COPY(220)) }
POST(send_pointer) { POST_EACH(1, 1, ibv_wr_send(qp); POINT(payload, 64)) }
POST(ethernet16) { POST_EACH(BATCH, BATCH, ibv_wr_send(qp); POINT(payload, 64)) }
POST(signal64) { POST_EACH(BATCH, ROUND, WRITE(8); COPY(8)) }
POST(read) { POST_EACH(1, 1, ibv_wr_rdma_read(qp, p.rkey, p.remote + 64 * i); POINT(sink, 64)) }

POST(gather4)
{
	POST_EACH(1, 1, ibv_wr_send(qp); ibv_wr_set_sge_list(qp, 4, &r->sges[4 * i]); (void)p)
}

POST(fetch_add)
{
	POST_EACH(1, 1, ibv_wr_atomic_fetch_add(qp, p.rkey, p.remote + 8 * i, 1); POINT(sink, 8))
}

POST(ud_send)
{
	POST_EACH(1, 1, ibv_wr_send(qp); ibv_wr_set_ud_addr(qp, r->ah, p.peer_qpn, p.qkey); COPY(8))
}

POST(dc_write)
{
	struct mlx5dv_qp_ex *dc = mlx5dv_qp_ex_from_ibv_qp_ex(r->qp_ex);
	POST_EACH(1, 1, WRITE(8); mlx5dv_wr_set_dc_addr(dc, r->ah, p.peer_qpn, p.dc_key); COPY(8))
}

POST(pooled)
{
	uint32_t free = r->free;
	POST_EACH(BATCH, 1, {
		char *buffer = r->pool[--free];
		*(uint64_t *)buffer = id + i;
		qp->wr_id = (uintptr_t)buffer;
		ibv_wr_send(qp);
		ibv_wr_set_sge(qp, p.sink_lkey, (uintptr_t)buffer, 8);
	})
	r->free = free;
}

POST(post_to_each)
{
	const struct plan p = r->plan;
	for (int i = 0; i < ROUND; i++) {
		struct ibv_qp_ex *qp = r->qps_ex[r->next_qp++ % p.qps];
		ibv_wr_start(qp);
		qp->wr_id = id + i;
		qp->wr_flags = IBV_SEND_SIGNALED;
		WRITE(8);
		COPY(8);
		if (ibv_wr_complete(qp))
			abort();
	}
}

#define POLL_EACH(cqes, handle)                                                \
	struct ibv_cq_ex *cq = (void *)r->cq;                                  \
	struct ibv_poll_cq_attr attr = { 0 };                                  \
	const int batch = cqes < BATCH ? cqes : BATCH;                         \
	uint64_t sum = 0;                                                      \
	uint32_t free = r->free;                                               \
	for (int i = 0; i < cqes; i += batch) {                                \
		for (int j = 0; j < batch; j++) {                              \
			if (j ? ibv_next_poll(cq) : ibv_start_poll(cq, &attr)) \
				abort();                                       \
			sum += cq->status + (handle);                          \
		}                                                              \
		ibv_end_poll(cq);                                              \
	}                                                                      \
	r->free = free;                                                        \
	return sum

POLL(poll16) { POLL_EACH(ROUND, cq->wr_id); }
POLL(poll_bursts) { POLL_EACH(ROUND / BATCH, cq->wr_id); }
POLL(poll_one) { POLL_EACH(1, cq->wr_id); }
POLL(poll_pooled) { POLL_EACH(ROUND, *(uint64_t *)(r->pool[free++] = (char *)cq->wr_id)); }
POLL(poll_receive) { POLL_EACH(ROUND, (r->pool[free++] = (char *)cq->wr_id, ibv_wc_read_byte_len(cq))); }

POLL(poll_empty)
{
	struct ibv_poll_cq_attr attr = { 0 };
	uint64_t found = 0;
	for (int i = 0; i < ROUND; i++)
		found += ibv_start_poll((void *)r->cq, &attr) != ENOENT;
	return found;
}

typedef struct ibv_cq_ex cqe;

INLINE void stage(struct rig *r, uint32_t nth, char *bytes, uint32_t len, uint64_t id, int flags)
{
	struct ibv_qp_ex *qp = r->qp_ex;
	if (nth == 0)
		ibv_wr_start(qp);
	qp->wr_id = id, qp->wr_flags = flags;
	ibv_wr_send(qp);
	if (r->ah)
		ibv_wr_set_ud_addr(qp, r->ah, r->plan.peer_qpn, r->plan.qkey);
	if (len <= MAX_INLINE)
		ibv_wr_set_inline_data(qp, bytes, len);
	else
		ibv_wr_set_sge(qp, r->plan.sink_lkey, (uintptr_t)bytes, len);
}

INLINE int ring(struct rig *r, __attribute__((unused)) uint32_t count)
{
	return ibv_wr_complete(r->qp_ex);
}

INLINE int poll_each(struct rig *r, struct ibv_cq *queue, int max, int (*handle)(struct rig *, cqe *))
{
	struct ibv_cq_ex *cq = (void *)queue;
	int count = 0, error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });
	if (error)
		return error == ENOENT ? 0 : -1;
	do
		error = cq->status || handle(r, cq) ? EIO : ++count < max ? ibv_next_poll(cq) : ENOENT;
	while (!error);
	ibv_end_poll(cq);
	return error == ENOENT ? count : -1;
}

INLINE uint64_t wr_id(cqe *c) { return c->wr_id; }
INLINE uint32_t byte_len(cqe *c) { return ibv_wc_read_byte_len(c); }
INLINE int is_receive(cqe *c) { return ibv_wc_read_opcode(c) & IBV_WC_RECV; }

#include "receives.h"
#include "engine.h"
