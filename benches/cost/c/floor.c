/*
 * The floor: the same WQEs, barriers and doorbells for one QP, with every size a constant and
 * nothing checked. A WQE is composed in registers, and stored to the ring and the BlueFlame register.
 */
#define PATH floor
#include "rig.h"

#if defined(__x86_64__)
#define to_device_barrier() asm volatile("" ::: "memory")
#define from_device_barrier() asm volatile("" ::: "memory")
#define write_combining_barrier() asm volatile("sfence" ::: "memory")
#elif defined(__aarch64__)
#define to_device_barrier() asm volatile("dmb oshst" ::: "memory")
#define from_device_barrier() asm volatile("dmb oshld" ::: "memory")
#define write_combining_barrier() asm volatile("dsb st" ::: "memory")
#endif

#define OPCODE_ENHANCED_MPSW 0x29

/* A loop is unrolled too late for gcc to keep an array in registers. */
#define FOUR(from, ...) { enum { k = from }; __VA_ARGS__; } { enum { k = from + 1 }; __VA_ARGS__; } \
	{ enum { k = from + 2 }; __VA_ARGS__; } { enum { k = from + 3 }; __VA_ARGS__; }
#define FOR_K_BELOW(end, statement) \
	FOUR(0, if (k < end) statement) FOUR(4, if (k < end) statement) FOUR(8, if (k < end) statement) \
	FOUR(12, if (k < end) statement) FOUR(16, if (k < end) statement)

typedef uint64_t segment __attribute__((vector_size(16), may_alias));

/* A copy of what posting needs, which the compiler keeps in registers. */
struct sq {
	struct rings rings;
	uint64_t *ids;
	uint32_t posted, half;
	int ds;
	segment *wqe;
};

INLINE segment load(const void *from)
{
	segment s;
	memcpy(&s, from, sizeof(s));
	return s;
}

INLINE void put(struct sq *q, segment s)
{
	q->wqe[q->ds++] = s;
}

INLINE void put_address(struct sq *q, uint64_t address, uint32_t rkey)
{
	put(q, (segment){ htobe64(address), htobe32(rkey) });
}

INLINE segment pointer(const char *to, uint32_t bytes, uint32_t lkey)
{
	return (segment){ htobe32(bytes) | (uint64_t)htobe32(lkey) << 32, htobe64((uintptr_t)to) };
}

INLINE void put_av(struct sq *q, const struct rig *r)
{
	FOR_K_BELOW(3, put(q, load((const char *)&r->av + 16 * k)))
}

/* It reads up to 15 bytes past the end, which the payload has to spare. */
INLINE void put_inline(struct sq *q, const char *from, int bytes)
{
	uint64_t head, next;
	memcpy(&head, from, 8), memcpy(&next, from + 4, 8);
	put(q, (segment){ htobe32(MLX5_INLINE_SEG | bytes) | head << 32, next });
	FOR_K_BELOW((bytes + 3) / 16, put(q, load(from + 12 + 16 * k)))
}

INLINE void finish(struct sq *q, uint32_t opcode, int signaled, uint64_t id)
{
	uint32_t n = q->posted, mask = q->rings.sq_blocks - 1;
	uint64_t qpn_ds = (uint64_t)htobe32(q->rings.qpn << 8 | q->ds) << 32;
	q->wqe[0] = (segment){ htobe32((n & 0xffff) << 8 | opcode) | qpn_ds, signaled ? MLX5_WQE_CTRL_CQ_UPDATE << 24 : 0 };
	if (signaled)
		q->ids[n & mask] = id;
	segment *block = NULL;
	FOR_K_BELOW(q->ds, {
		if (k % 4 == 0)
			block = (segment *)(q->rings.sq + ((n + k / 4) & mask) * 64ul);
		block[k % 4] = q->wqe[k];
	})
	q->posted += (q->ds + 3) / 4;
}

INLINE void ring(struct sq *q, int alone)
{
	volatile segment *bf = (void *)(q->rings.bf + q->half);
	to_device_barrier();
	q->rings.dbrec[MLX5_SND_DBR] = htobe32(q->posted & 0xffff);
	write_combining_barrier();
	if (alone && q->ds <= 16 && q->rings.bf_size) {
		FOR_K_BELOW((q->ds + 3) / 4 * 4, bf[k] = k < q->ds ? q->wqe[k] : (segment){ 0 })
	} else {
		*(volatile uint64_t *)bf = q->wqe[0][0];
	}
	write_combining_barrier();
	q->half ^= q->rings.bf_size;
}

#define POST_EACH(batch, signal_every, opcode, segments)                                \
	segment wqe[20];                                                                \
	struct sq sq = { r->rings, r->ids, r->posted, r->half, 0, wqe }, *q = &sq;      \
	const struct plan p = r->plan;                                                  \
	for (long first = 0; first < ROUND; first += batch) {                           \
		for (long i = first; i < first + batch; i++) {                          \
			uint64_t wr_id = id + i;                                        \
			q->ds = 1;                                                      \
			segments;                                                       \
			finish(q, opcode, (i + 1) % signal_every == 0, wr_id);          \
		}                                                                       \
		ring(q, batch == 1);                                                    \
	}                                                                               \
	r->posted = q->posted, r->half = q->half;

#define AT(bytes) put_address(q, p.remote + bytes * i, p.rkey)
#define COPY(bytes) put_inline(q, p.payload + bytes * i, bytes)
#define POINT(to, nth, bytes) put(q, pointer(p.to + bytes * (nth), bytes, p.to##_lkey))
#define WRITES(batch, signal_every, bytes) POST_EACH(batch, signal_every, MLX5_OPCODE_RDMA_WRITE, AT(bytes); COPY(bytes))

POST(post_ring) { WRITES(1, 1, 8) }
POST(post_batch16) { WRITES(BATCH, 1, 8) }
POST(inline32) { WRITES(1, 1, 32) }
POST(inline64) { WRITES(1, 1, 64) }
POST(inline128) { WRITES(1, 1, 128) }
POST(inline220) { WRITES(1, 1, 220) }
POST(signal64) { WRITES(BATCH, ROUND, 8) }
POST(send_pointer) { POST_EACH(1, 1, MLX5_OPCODE_SEND, POINT(payload, i, 64)) }
POST(read) { POST_EACH(1, 1, MLX5_OPCODE_RDMA_READ, AT(64); POINT(sink, i, 64)) }
POST(ud_send) { POST_EACH(1, 1, MLX5_OPCODE_SEND, put_av(q, r); COPY(8)) }
POST(dc_write) { POST_EACH(1, 1, MLX5_OPCODE_RDMA_WRITE, put_av(q, r); AT(8); COPY(8)) }

POST(gather4)
{
	POST_EACH(1, 1, MLX5_OPCODE_SEND, FOR_K_BELOW(4, POINT(payload, 4 * i + k, 16)))
}

POST(fetch_add)
{
	POST_EACH(1, 1, MLX5_OPCODE_ATOMIC_FA, AT(8); put(q, (segment){ htobe64(1) }); POINT(sink, i, 8))
}

POST(pooled)
{
	uint32_t free = r->free;
	POST_EACH(BATCH, 1, MLX5_OPCODE_SEND, {
		char *buffer = r->pool[--free];
		*(uint64_t *)buffer = wr_id;
		wr_id = (uintptr_t)buffer;
		put(q, pointer(buffer, 8, p.sink_lkey));
	})
	r->free = free;
}

POST(ethernet16)
{
	segment wqe[20];
	struct sq sq = { r->rings, r->ids, r->posted, r->half, 0, wqe }, *q = &sq;
	const struct plan p = r->plan;
	for (long first = 0; first < ROUND; first += BATCH) {
		q->ds = 1;
		put(q, (segment){ 0 });
		FOR_K_BELOW(BATCH, POINT(payload, first + k, 64))
		finish(q, OPCODE_ENHANCED_MPSW, 1, id + first + BATCH - 1);
		ring(q, 1);
	}
	r->posted = q->posted, r->half = q->half;
}

POST(refill)
{
	const struct rings rings = r->rings;
	uint32_t n = r->posted, free = r->free, mask = rings.rq_entries - 1, lkey = r->plan.sink_lkey;
	uint64_t *ids = r->ids;
	for (int i = 0; i < ROUND; i += BATCH) {
		for (int j = 0; j < BATCH; j++, n++) {
			char *buffer = r->pool[--free];
			ids[n & mask] = (uintptr_t)buffer;
			((segment *)rings.rq)[n & mask] = pointer(buffer, BUFFER_BYTES, lkey);
		}
		to_device_barrier();
		rings.dbrec[MLX5_RCV_DBR] = htobe32(n & 0xffff);
	}
	r->posted = n, r->free = free;
}

#define POLL_EACH(cqes, opcode, slots, handle)                                          \
	const struct rings rings = r->rings;                                            \
	const int batch = cqes < BATCH ? cqes : BATCH;                                  \
	uint32_t n = r->polled, free = r->free;                                         \
	uint64_t sum = 0, *ids = r->ids;                                                \
	for (int i = 0; i < cqes; i += batch) {                                         \
		for (int j = 0; j < batch; j++, n++) {                                  \
			volatile struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)rings.cq + (n & (rings.cq_entries - 1)); \
			if (cqe->op_own != (opcode << 4 | !!(n & rings.cq_entries)))    \
				abort();                                                \
			from_device_barrier();                                          \
			uint64_t id = ids[be16toh(cqe->wqe_counter) & (rings.slots - 1)]; \
			sum += (handle);                                                \
		}                                                                       \
		to_device_barrier();                                                    \
		*rings.cq_dbrec = htobe32(n & 0xffffff);                                \
	}                                                                               \
	r->polled = n, r->free = free;                                                  \
	return sum

POLL(poll16) { POLL_EACH(ROUND, MLX5_CQE_REQ, sq_blocks, id); }
POLL(poll_bursts) { POLL_EACH(ROUND / BATCH, MLX5_CQE_REQ, sq_blocks, id); }
POLL(poll_one) { POLL_EACH(1, MLX5_CQE_REQ, sq_blocks, id); }
POLL(poll_pooled) { POLL_EACH(ROUND, MLX5_CQE_REQ, sq_blocks, *(uint64_t *)(r->pool[free++] = (char *)id)); }

POLL(poll_receive)
{
	POLL_EACH(ROUND, MLX5_CQE_RESP_SEND, rq_entries, (r->pool[free++] = (char *)id, be32toh(cqe->byte_cnt)));
}

POLL(poll_empty)
{
	uint64_t found = 0;
	for (int i = 0; i < ROUND; i++) {
		uint32_t n = r->polled, entries = r->rings.cq_entries;
		uint8_t op_own = ((volatile struct mlx5_cqe64 *)r->rings.cq)[n & (entries - 1)].op_own;
		found += op_own >> 4 != MLX5_CQE_INVALID && (op_own & 1) == !!(n & entries);
		from_device_barrier();
	}
	return found;
}
