/* What the C paths share. ROUND and BATCH come from the command line. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define BUFFER_BYTES 64
/* As in src/engine/mod.rs. */
#define DEPTH (4 * ROUND)
#define SLOTS (2 * ROUND)
#define MAX_INLINE 60

/* `Plan` in src/c_queues.rs. */
struct plan {
	struct ibv_pd *pd;
	/* A connected QP, whose port and path the rig's QPs take. */
	struct ibv_qp *template;
	const char *payload;
	char *sink;
	uint64_t remote, dc_key;
	uint32_t payload_lkey, sink_lkey, rkey, peer_qpn, qkey;
	uint32_t qp_type, qps, send_depth, recv_depth, max_inline, recv_bytes;
	/* Whether the receives are in an SRQ, and whether they have a CQ of their own. */
	uint32_t has_srq, has_recv_cq;
	/* Whether any thread may use the queues. */
	uint32_t is_locked;
	/* One message. It is inline if it has no SGE. */
	uint32_t opcode, bytes, sges;
	/* The messages to a doorbell, and to a CQE. */
	uint32_t batch, signal_every;
};

/* `Rings` in benches/loops/src/rings.rs. */
struct rings {
	char *sq, *rq, *cq, *bf;
	volatile uint32_t *dbrec, *cq_dbrec;
	uint32_t qpn, sq_blocks, rq_entries, rq_stride, cq_entries, bf_size;
};

int export_rings(struct ibv_qp *qp, bool is_receive, struct rings *rings);

/* The state of engine.h. The sink holds SLOTS send buffers, and then DEPTH receive buffers. */
struct engine {
	uint64_t sent, retired, sum, signal_mask;
	uint32_t staged, free, grh_bytes;
	uint64_t buffers[DEPTH];
};

struct rig {
	struct ibv_qp *qp, **qps;
	struct ibv_qp_ex *qp_ex, **qps_ex;
	struct ibv_cq *cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	struct plan plan;
	uint32_t next_qp;
	/* A pool of buffers in the sink. */
	uint32_t free;
	char *pool[ROUND];

	/* The state of floor.c. */
	struct rings rings;
	uint32_t posted, polled, half;
	uint64_t *ids;
	struct mlx5_wqe_av av;

	/* Filled once, as perftest does, so that a post sets only what changes. */
	struct ibv_send_wr sends[ROUND];
	struct ibv_recv_wr receives[BATCH];
	struct ibv_sge sges[4 * ROUND], scatter[BATCH];

	struct engine engine;

	struct ibv_td *td;
	struct ibv_pd *parent;
};

/* A path defines PATH as its name, which starts the names that it exports. */
#define JOIN(path, name) path##_##name
#define EXPORTED(path, name) JOIN(path, name)
/* Posts a round, whose ids start at `id`. */
#define POST(name) void EXPORTED(PATH, name)(struct rig *r, __attribute__((unused)) uint64_t id)
/* Polls a round, and returns the sum of the ids, or of the lengths received. */
#define POLL(name) uint64_t EXPORTED(PATH, name)(struct rig *r)
