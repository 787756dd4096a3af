/* Our C interface, through its shared library. It has its own rig, with the calls of rig.c. */
#define rig verbs_rig
#include "rig.h"
#undef rig

#include <mlx5direct.h>
#include <stdio.h>

struct rig {
	struct mlx5d_qp *qp;
	struct mlx5d_cq *cq, *recv_cq;
	struct mlx5d_srq *srq;
	struct mlx5d_destination *destination;
	struct plan plan;
	uint32_t free;
	char *pool[ROUND];

	/* Filled once, as libmlx5's are. */
	struct mlx5d_send sends[ROUND];
	struct mlx5d_recv receives[BATCH];
	struct mlx5d_sge sges[4 * ROUND];

	struct engine engine;
};

/* Only a signalled request needs its id. */
INLINE void post(struct rig *r, uint64_t id, int batch, int signal_every)
{
	for (int i = 0; i < ROUND; i += batch) {
		for (int j = i; j < i + batch; j++)
			if ((j + 1) % signal_every == 0)
				r->sends[j].wr_id = id + j;
		if (mlx5d_qp_post_ring(r->qp, &r->sends[i], batch))
			abort();
	}
}

POST(c_post_ring) { post(r, id, 1, 1); }
POST(c_post_batch16) { post(r, id, BATCH, 1); }
POST(c_inline32) { post(r, id, 1, 1); }
POST(c_inline64) { post(r, id, 1, 1); }
POST(c_inline128) { post(r, id, 1, 1); }
POST(c_inline220) { post(r, id, 1, 1); }
POST(c_send_pointer) { post(r, id, 1, 1); }
POST(c_gather4) { post(r, id, 1, 1); }
POST(c_read) { post(r, id, 1, 1); }
POST(c_fetch_add) { post(r, id, 1, 1); }
POST(c_ud_send) { post(r, id, 1, 1); }
POST(c_dc_write) { post(r, id, 1, 1); }
POST(c_signal64) { post(r, id, BATCH, ROUND); }

POST(c_refill)
{
	uint32_t free = r->free;
	for (int i = 0; i < ROUND; i += BATCH) {
		for (int j = 0; j < BATCH; j++)
			r->receives[j].data.addr = r->receives[j].wr_id = (uintptr_t)r->pool[--free];
		if (mlx5d_qp_refill(r->qp, r->receives, BATCH) != BATCH)
			abort();
	}
	r->free = free;
}

#define POLL_EACH(cqes, handle)                                          \
	struct mlx5d_wc wcs[BATCH];                                      \
	const int batch = cqes < BATCH ? cqes : BATCH;                   \
	uint64_t sum = 0;                                                \
	uint32_t free = r->free;                                         \
	for (int i = 0; i < cqes; i += batch) {                          \
		if (mlx5d_cq_poll(r->cq, wcs, BATCH) != batch)           \
			abort();                                         \
		for (struct mlx5d_wc *wc = wcs; wc < wcs + batch; wc++)  \
			sum += wc->status + (handle);                    \
	}                                                                \
	r->free = free;                                                  \
	return sum

POLL(c_poll16) { POLL_EACH(ROUND, wc->wr_id); }
POLL(c_poll_one) { POLL_EACH(1, wc->wr_id); }
POLL(c_poll_receive) { POLL_EACH(ROUND, (r->pool[free++] = (char *)wc->wr_id, wc->byte_len)); }

POLL(c_poll_empty)
{
	struct mlx5d_wc wcs[BATCH];
	uint64_t found = 0;
	for (int i = 0; i < ROUND; i++)
		found += mlx5d_cq_poll(r->cq, wcs, BATCH);
	return found;
}

static void fill_requests(struct rig *r)
{
	const struct plan *p = &r->plan;
	int fetches = p->opcode == MLX5D_WR_RDMA_READ || p->opcode == MLX5D_WR_ATOMIC_FETCH_AND_ADD;
	uint32_t sges = p->sges ?: 1, piece = p->bytes / sges, lkey = fetches ? p->sink_lkey : p->payload_lkey;
	uintptr_t local = (uintptr_t)(fetches ? p->sink : p->payload);

	for (uint32_t i = 0; i < ROUND * sges; i++)
		r->sges[i] = (struct mlx5d_sge){ local + i * piece, piece, lkey };
	for (uint32_t i = 0; i < ROUND; i++) {
		r->sends[i] = (struct mlx5d_send){
			.opcode = p->opcode,
			.flags = ((i + 1) % p->signal_every ? 0 : MLX5D_SEND_SIGNALED) | (p->sges ? 0 : MLX5D_SEND_INLINE),
			.data = r->sges[i],
			.sg_list = &r->sges[i * sges],
			.num_sge = sges > 1 ? sges : 0,
			.remote_addr = p->remote + i * p->bytes,
			.rkey = p->rkey,
			.destination = r->destination,
			.compare_add = 1,
		};
		r->pool[r->free++] = p->sink + i * BUFFER_BYTES;
	}
	for (int i = 0; i < BATCH; i++)
		r->receives[i].data = (struct mlx5d_sge){ 0, p->recv_bytes, p->sink_lkey };
}

/* The rig's callers know only errno. */
static int failed(int result)
{
	if (result < 0)
		fprintf(stderr, "%s\n", mlx5d_last_error());
	return result < 0 ? errno = EINVAL : 0;
}

/* The peer is on the same port, and both ends start at PSN 0. */
int rig_connect(struct rig *r, __attribute__((unused)) uint32_t nth, uint32_t peer_qpn)
{
	const struct plan *p = &r->plan;
	struct mlx5d_address peer;
	int is_connected = p->qp_type == MLX5D_RC, result = mlx5d_qp_address(r->qp, &peer);
	peer.qpn = is_connected ? peer_qpn : p->peer_qpn;
	peer.qkey = p->qkey, peer.dc_key = p->dc_key;
	result = result ?: is_connected ? mlx5d_qp_connect(r->qp, &peer) :
					  mlx5d_destination_create(r->qp, &peer, &r->destination);
	fill_requests(r);
	return failed(result);
}

void rig_free(struct rig *r)
{
	mlx5d_destination_destroy(r->destination);
	mlx5d_qp_destroy(r->qp);
	mlx5d_srq_destroy(r->srq);
	mlx5d_cq_destroy(r->recv_cq);
	mlx5d_cq_destroy(r->cq);
	free(r);
}

struct rig *rig_new(const struct plan *p)
{
	struct rig *r = calloc(1, sizeof(*r));
	struct mlx5d_device *device = NULL;
	struct mlx5d_pd *pd = NULL;
	struct mlx5d_qp_options options;
	struct mlx5d_srq_options srq;
	size_t entries = p->send_depth + p->recv_depth;
	if (!r)
		return NULL;
	r->plan = *p;
	mlx5d_options_init(&options, sizeof(options));
	options.send_depth = p->send_depth, options.recv_depth = p->recv_depth;
	options.send_sges = p->sges, options.max_inline = p->max_inline, options.psn = 0;
	mlx5d_options_init(&srq, sizeof(srq));
	srq.depth = p->recv_depth;
	int result = mlx5d_device_adopt(p->pd->context, MLX5D_BACKEND_DIRECT, &device) ?:
		     mlx5d_pd_adopt(p->pd, device, &pd) ?:
		     mlx5d_cq_create(device, entries, NULL, NULL, &r->cq) ?:
		     (p->has_recv_cq ? mlx5d_cq_create(device, entries, NULL, NULL, &r->recv_cq) : 0) ?:
		     (p->has_srq ? mlx5d_srq_create(pd, r->recv_cq ?: r->cq, &srq, &r->srq) : 0) ?:
		     mlx5d_qp_create(pd, p->qp_type, r->cq, r->recv_cq, r->srq, &options, &r->qp);
	mlx5d_pd_destroy(pd);
	mlx5d_device_close(device);
	if (result == 0)
		return r;
	rig_free(r);
	failed(result);
	return NULL;
}

struct ibv_qp *rig_qp(struct rig *r, __attribute__((unused)) uint32_t nth)
{
	return mlx5d_qp_raw(r->qp);
}

#define ENGINE c_engine
typedef const struct mlx5d_wc cqe;

INLINE void stage(struct rig *r, uint32_t nth, char *bytes, uint32_t len, uint64_t id, int flags)
{
	struct mlx5d_send *send = &r->sends[nth];
	send->data.addr = (uintptr_t)bytes, send->data.length = len;
	send->wr_id = id, send->flags = flags | (len <= MAX_INLINE ? MLX5D_SEND_INLINE : 0);
}

INLINE int ring(struct rig *r, uint32_t count)
{
	return mlx5d_qp_post_ring(r->qp, r->sends, count);
}

INLINE int post_receives(struct rig *r, const uint64_t *buffers, size_t count)
{
	for (size_t i = 0; i < count; i++)
		r->receives[i].data.addr = r->receives[i].wr_id = buffers[i];
	return (r->srq ? mlx5d_srq_refill(r->srq, r->receives, count) :
			 mlx5d_qp_refill(r->qp, r->receives, count)) != (int)count;
}

INLINE int poll_each(struct rig *r, struct mlx5d_cq *cq, int max, int (*handle)(struct rig *, cqe *))
{
	struct mlx5d_wc wcs[ROUND];
	int count = mlx5d_cq_poll(cq, wcs, max);
	for (int i = 0; i < count; i++)
		if (wcs[i].status || handle(r, &wcs[i]))
			return -1;
	return count;
}

INLINE uint64_t wr_id(cqe *c) { return c->wr_id; }
INLINE uint32_t byte_len(cqe *c) { return c->byte_len; }
INLINE int is_receive(cqe *c) { return c->opcode & MLX5D_WC_RECV; }

#include "engine.h"
