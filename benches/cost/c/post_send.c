/* libmlx5 through ibv_post_send, ibv_post_recv and ibv_poll_cq. It cannot post DC. */
#define PATH post_send
#include "rig.h"

typedef struct ibv_wc cqe;

INLINE int post_list(struct rig *r, int first, __attribute__((unused)) int count)
{
	struct ibv_send_wr *bad;
	return ibv_post_send(r->qp, &r->sends[first], &bad);
}

#define poll_array ibv_poll_cq
#include "lists.h"

POST(ethernet16) { post(r, id, BATCH, BATCH); }

POST(pooled)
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

POST(refill)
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

POST(post_to_each)
{
	struct ibv_send_wr *bad;
	for (int i = 0; i < ROUND; i++) {
		r->sends[i].wr_id = id + i;
		if (ibv_post_send(r->qps[r->next_qp++ % r->plan.qps], &r->sends[i], &bad))
			abort();
	}
}

POLL(poll_bursts) { POLL_EACH(ROUND / BATCH, batch, wc->wr_id); }
POLL(poll_one) { POLL_EACH(1, 1, wc->wr_id); }
POLL(poll_pooled) { POLL_EACH(ROUND, BATCH, *(uint64_t *)(r->pool[free++] = (char *)wc->wr_id)); }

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

INLINE int is_receive(cqe *c) { return c->opcode & IBV_WC_RECV; }

#include "receives.h"
#include "engine.h"
