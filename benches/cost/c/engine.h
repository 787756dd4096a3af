/*
 * The twin of src/engine/rust.rs. `Step` in src/engine/mod.rs describes the methods. A path
 * includes this file after defining PATH, the type `cqe`, and:
 *   stage, ring                    to post the nth send of a batch, and to end the batch;
 *   post_receives                  to post up to BATCH buffers;
 *   poll_each                      to pass CQEs to a handler, and return their number or -1;
 *   wr_id, byte_len, is_receive    to read a CQE.
 */
#define METHOD static __attribute__((noinline)) int
#define GRH_BYTES 40

struct header {
	uint32_t id, len;
};

METHOD engine_send(struct rig *r, struct header header)
{
	struct engine *e = &r->engine;
	if (e->sent - e->retired == SLOTS || e->staged == BATCH)
		return -1;
	char *slot = r->plan.sink + e->sent++ % SLOTS * r->plan.recv_bytes;
	memcpy(slot, &header, sizeof(header));
	stage(r, e->staged++, slot, header.len, e->sent, e->sent & e->signal_mask ? 0 : IBV_SEND_SIGNALED);
	return 0;
}

METHOD engine_flush(struct rig *r)
{
	uint32_t count = r->engine.staged;
	r->engine.staged = 0;
	return count ? ring(r, count) : 0;
}

METHOD engine_refill(struct rig *r, size_t count)
{
	r->engine.free -= count;
	return count ? post_receives(r, &r->engine.buffers[r->engine.free], count) : 0;
}

INLINE int on_send(struct rig *r, cqe *c)
{
	r->engine.sum += r->engine.retired = wr_id(c);
	return 0;
}

/* Frees the buffer, and returns the message's length. */
INLINE uint32_t take(struct engine *e, cqe *c)
{
	uint32_t len = byte_len(c) - e->grh_bytes;
	e->sum += len;
	e->buffers[e->free++] = wr_id(c);
	return len;
}

INLINE int on_receive(struct rig *r, cqe *c)
{
	take(&r->engine, c);
	return 0;
}

INLINE int on_either(struct rig *r, cqe *c)
{
	return is_receive(c) ? on_receive(r, c) : on_send(r, c);
}

INLINE int on_request(struct rig *r, cqe *c)
{
	struct header header;
	uint32_t len = take(&r->engine, c);
	memcpy(&header, (char *)wr_id(c) + r->engine.grh_bytes, sizeof(header));
	return len < sizeof(header) || header.len != len ? -1 : engine_send(r, header);
}

METHOD engine_reap(struct rig *r, size_t max) { return poll_each(r, r->cq, max, on_send) < 0; }
METHOD engine_receive(struct rig *r, size_t max) { return poll_each(r, r->recv_cq, max, on_receive) < 0; }
METHOD engine_poll(struct rig *r, size_t max) { return poll_each(r, r->cq, max, on_either) < 0; }

METHOD engine_serve(struct rig *r, size_t max)
{
	if (r->engine.sent - r->engine.retired > r->engine.signal_mask && engine_reap(r, ROUND))
		return -1;
	int count = poll_each(r, r->recv_cq, max, on_request);
	return count < 0 ? -1 : engine_flush(r) ?: engine_refill(r, count);
}

static void engine_start(struct rig *r)
{
	struct engine *e = &r->engine;
	e->signal_mask = r->plan.signal_every - 1;
	e->grh_bytes = r->plan.qp_type == IBV_QPT_UD ? GRH_BYTES : 0;
	for (; e->free < DEPTH; e->free++)
		e->buffers[e->free] = (uintptr_t)r->plan.sink + (SLOTS + e->free) * r->plan.recv_bytes;
}

static uint64_t engine_sum(struct rig *r) { return r->engine.sum; }

/* `Methods` in src/engine/c.rs. */
const struct methods {
	void (*start)(struct rig *);
	uint64_t (*sum)(struct rig *);
	int (*send)(struct rig *, struct header), (*flush)(struct rig *);
	int (*reap)(struct rig *, size_t), (*receive)(struct rig *, size_t), (*poll)(struct rig *, size_t);
	int (*refill)(struct rig *, size_t), (*serve)(struct rig *, size_t);
} EXPORTED(PATH, engine) = { engine_start, engine_sum, engine_send, engine_flush, engine_reap,
			     engine_receive, engine_poll, engine_refill, engine_serve };
