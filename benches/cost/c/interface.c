/* The driver's C interface, through its shared library. It has its own rig, with the calls of rig.c. */
#define PATH c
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

typedef struct mlx5d_wc cqe;

#define post_list(r, first, count) mlx5d_qp_post_ring(r->qp, &r->sends[first], count)
#define poll_array(cq, max, wcs) mlx5d_cq_poll(cq, wcs, max)
#include "lists.h"

POST(dc_write) { post(r, id, 1, 1); }
POLL(poll_one) { POLL_EACH(1, BATCH, wc->wr_id); }

POST(refill)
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

/* Prints the message, since the rig's callers read only errno. */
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

INLINE int is_receive(cqe *c) { return c->opcode & MLX5D_WC_RECV; }

#include "engine.h"
