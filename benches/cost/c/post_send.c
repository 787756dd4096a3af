/* libmlx5 through ibv_post_send, ibv_post_recv and ibv_poll_cq. It cannot post DC. */
#include "rig.h"

/* Only a signalled request needs its id. */
INLINE void post(struct rig *r, uint64_t id, int batch, int signal_every)
{
	struct ibv_send_wr *bad;
	for (int i = 0; i < ROUND; i += batch) {
		for (int j = i; j < i + batch; j++)
			if ((j + 1) % signal_every == 0)
				r->sends[j].wr_id = id + j;
		if (ibv_post_send(r->qp, &r->sends[i], &bad))
			abort();
	}
}

POST(post_send_post_ring) { post(r, id, 1, 1); }
POST(post_send_post_batch16) { post(r, id, BATCH, 1); }
POST(post_send_inline32) { post(r, id, 1, 1); }
POST(post_send_inline64) { post(r, id, 1, 1); }
POST(post_send_inline128) { post(r, id, 1, 1); }
POST(post_send_inline220) { post(r, id, 1, 1); }
POST(post_send_send_pointer) { post(r, id, 1, 1); }
POST(post_send_gather4) { post(r, id, 1, 1); }
POST(post_send_read) { post(r, id, 1, 1); }
POST(post_send_fetch_add) { post(r, id, 1, 1); }
POST(post_send_ud_send) { post(r, id, 1, 1); }
POST(post_send_ethernet16) { post(r, id, BATCH, BATCH); }
POST(post_send_signal64) { post(r, id, BATCH, ROUND); }

POST(post_send_pooled)
{
	struct ibv_send_wr *bad;
	uint32_t free = r->free, lkey = r->plan.sink_lkey;
	for (int i = 0; i < ROUND; i += BATCH) {
		for (int j = i; j < i + BATCH; j++) {
			char *buffer = r->pool[--free];
			*(uint64_t *)buffer = id + j;
			r->sges[j].addr = r->sends[j].wr_id = (uintptr_t)buffer;
			r->sges[j].lkey = lkey;
		}
		if (ibv_post_send(r->qp, &r->sends[i], &bad))
			abort();
	}
	r->free = free;
}

POST(post_send_refill)
{
	struct ibv_recv_wr *bad;
	uint32_t free = r->free;
	for (int i = 0; i < ROUND; i += BATCH) {
		for (int j = 0; j < BATCH; j++)
			r->scatter[j].addr = r->receives[j].wr_id = (uintptr_t)r->pool[--free];
		if (ibv_post_recv(r->qp, r->receives, &bad))
			abort();
	}
	r->free = free;
}

POST(post_send_post_to_each)
{
	struct ibv_send_wr *bad;
	for (int i = 0; i < ROUND; i++) {
		r->sends[i].wr_id = id + i;
		if (ibv_post_send(r->qps[r->next_qp++ % r->plan.qps], &r->sends[i], &bad))
			abort();
	}
}

#define POLL_EACH(cqes, handle)                                        \
	struct ibv_wc wcs[BATCH];                                      \
	const int batch = cqes < BATCH ? cqes : BATCH;                 \
	uint64_t sum = 0;                                              \
	uint32_t free = r->free;                                       \
	for (int i = 0; i < cqes; i += batch) {                        \
		if (ibv_poll_cq(r->cq, batch, wcs) != batch)           \
			abort();                                       \
		for (struct ibv_wc *wc = wcs; wc < wcs + batch; wc++)  \
			sum += wc->status + (handle);                  \
	}                                                              \
	r->free = free;                                                \
	return sum

POLL(post_send_poll16) { POLL_EACH(ROUND, wc->wr_id); }
POLL(post_send_poll_bursts) { POLL_EACH(ROUND / BATCH, wc->wr_id); }
POLL(post_send_poll_one) { POLL_EACH(1, wc->wr_id); }
POLL(post_send_poll_pooled) { POLL_EACH(ROUND, *(uint64_t *)(r->pool[free++] = (char *)wc->wr_id)); }
POLL(post_send_poll_receive) { POLL_EACH(ROUND, (r->pool[free++] = (char *)wc->wr_id, wc->byte_len)); }

POLL(post_send_poll_empty)
{
	struct ibv_wc wcs[BATCH];
	uint64_t found = 0;
	for (int i = 0; i < ROUND; i++)
		found += ibv_poll_cq(r->cq, BATCH, wcs);
	return found;
}

#define ENGINE post_send_engine
typedef const struct ibv_wc cqe;

INLINE void stage(struct rig *r, uint32_t nth, char *bytes, uint32_t len, uint64_t id, int flags)
{
	r->sges[nth].addr = (uintptr_t)bytes, r->sges[nth].length = len;
	r->sends[nth].wr_id = id, r->sends[nth].send_flags = flags | (len <= MAX_INLINE ? IBV_SEND_INLINE : 0);
}

INLINE int ring(struct rig *r, uint32_t count)
{
	struct ibv_send_wr *bad, *last = &r->sends[count - 1];
	last->next = NULL;
	int error = ibv_post_send(r->qp, r->sends, &bad);
	last->next = last + 1;
	return error;
}

INLINE int poll_each(struct rig *r, struct ibv_cq *cq, int max, int (*handle)(struct rig *, cqe *))
{
	struct ibv_wc wcs[ROUND];
	int count = ibv_poll_cq(cq, max, wcs);
	for (int i = 0; i < count; i++)
		if (wcs[i].status || handle(r, &wcs[i]))
			return -1;
	return count;
}

INLINE uint64_t wr_id(cqe *c) { return c->wr_id; }
INLINE uint32_t byte_len(cqe *c) { return c->byte_len; }
INLINE int is_receive(cqe *c) { return c->opcode & IBV_WC_RECV; }

#include "receives.h"
#include "engine.h"
