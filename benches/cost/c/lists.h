/*
 * What post_send.c and interface.c share: both post lists of requests that were filled once, and poll
 * into an array. A path includes this file after defining PATH, the type `cqe`, `post_list` and `poll_array`.
 */

/* Only a signalled request needs its id. */
INLINE void post(struct rig *r, uint64_t id, int batch, int signal_every)
{
	for (int i = 0; i < ROUND; i += batch) {
		for (int j = i; j < i + batch; j++)
			if ((j + 1) % signal_every == 0)
				r->sends[j].wr_id = id + j;
		if (post_list(r, i, batch))
			abort();
	}
}

POST(post_ring) { post(r, id, 1, 1); }
POST(post_batch16) { post(r, id, BATCH, 1); }
POST(inline32) { post(r, id, 1, 1); }
POST(inline64) { post(r, id, 1, 1); }
POST(inline128) { post(r, id, 1, 1); }
POST(inline220) { post(r, id, 1, 1); }
POST(send_pointer) { post(r, id, 1, 1); }
POST(gather4) { post(r, id, 1, 1); }
POST(read) { post(r, id, 1, 1); }
POST(fetch_add) { post(r, id, 1, 1); }
POST(ud_send) { post(r, id, 1, 1); }
POST(signal64) { post(r, id, BATCH, ROUND); }

#define POLL_EACH(cqes, max, handle)                        \
	cqe wcs[BATCH];                                     \
	const int batch = cqes < BATCH ? cqes : BATCH;      \
	uint64_t sum = 0;                                   \
	uint32_t free = r->free;                            \
	for (int i = 0; i < cqes; i += batch) {             \
		if (poll_array(r->cq, max, wcs) != batch)   \
			abort();                            \
		for (cqe *wc = wcs; wc < wcs + batch; wc++) \
			sum += wc->status + (handle);       \
	}                                                   \
	r->free = free;                                     \
	return sum

POLL(poll16) { POLL_EACH(ROUND, BATCH, wc->wr_id); }
POLL(poll_receive) { POLL_EACH(ROUND, BATCH, (r->pool[free++] = (char *)wc->wr_id, wc->byte_len)); }

POLL(poll_empty)
{
	cqe wcs[BATCH];
	uint64_t found = 0;
	for (int i = 0; i < ROUND; i++)
		found += poll_array(r->cq, BATCH, wcs);
	return found;
}

INLINE int poll_each(struct rig *r, void *cq, int max, int (*handle)(struct rig *, cqe *))
{
	cqe wcs[ROUND];
	int count = poll_array(cq, max, wcs);
	for (int i = 0; i < count; i++)
		if (wcs[i].status || handle(r, &wcs[i]))
			return -1;
	return count;
}

INLINE uint64_t wr_id(cqe *c) { return c->wr_id; }
INLINE uint32_t byte_len(cqe *c) { return c->byte_len; }
