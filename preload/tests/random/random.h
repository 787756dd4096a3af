// A random verbs program, which prints all that it can observe. A seed fixes the whole trace.
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { if (!(condition)) { printf("%s:%d: %s, errno %d\n", __FILE__, __LINE__, #condition, errno); exit(1); } } while (0)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(...) ((const int[]){__VA_ARGS__}[below(COUNT(((const int[]){__VA_ARGS__})))])
// A function of mlx5dv, as the linker finds it or as a program looks it up.
#define MLX5DV_FUNCTION(name, looks_up) ((looks_up) ? (__typeof__(name) *)dlsym(dlopen("libmlx5.so.1", RTLD_LAZY), #name) : name)

enum { CQS = 3, SRQS = 2, QPS = 6, DATA_BYTES = 16384, QKEY = 0x1234, MOST_WRS = 40, MOST_SGES = 34, BLOCK = 64 };

struct cq {
    struct ibv_cq *cq;
    struct ibv_cq_ex *ex;
    uint64_t readers;
    bool exported, wide, unlocked;
};

// QPs 2n and 2n + 1 are connected to each other.
struct qp {
    struct ibv_qp *qp;
    struct ibv_qp_ex *ex;
    struct ibv_qp_cap cap;
    struct cq *send_cq, *recv_cq;
    bool binds, raw_wqes, broken, has_built;
    // The sends that were accepted, and those that are known to be complete.
    uint32_t sends, sends_done;
    uint8_t *ring;
    // The ring's size and producer count, and the first block of each recent request.
    uint32_t blocks, producer, starts[256];
    struct ibv_mw *window;
    bool bound;
};

extern struct world {
    struct ibv_context *context;
    struct ibv_comp_channel *channel;
    struct ibv_pd *pd, *domains[3];
    struct ibv_mr *mr, *null_mr;
    struct ibv_mw *type_1;
    struct ibv_ah *ah;
    struct ibv_ah_attr path;
    struct cq cqs[CQS];
    struct ibv_srq *srqs[SRQS];
    uint32_t srq_sges[SRQS];
    struct qp qps[QPS];
    uint8_t *data;
    bool roce;
    int release;
    // Whether to break rules of the device, and to use what the library leaves to libmlx5.
    bool wild, mixed;
    // Whether there is only one pair of QPs, which must live until its counters wrap.
    bool marathon;
    // Whether `ibv_wr_start` is open. What is built so far need not be in the ring yet.
    bool building;
    // Whether `ibv_start_poll` is open.
    bool polling;
    // Of a thousand chances for a mistake, how many are taken.
    uint32_t mistakes;
    uint32_t qps_made, successes, failures;
} w;

// A wr_id holds its kind, its QP and its serial number.
enum kind { SEND = 0xa1, RECEIVE, OTHER };
static inline uint64_t wr_id(enum kind kind, const struct qp *qp, uint32_t serial) {
    return (uint64_t)kind << 56 | (uint64_t)(qp ? qp - w.qps : 0) << 32 | serial;
}
static inline struct qp *peer(const struct qp *qp) { return &w.qps[(qp - w.qps) ^ 1]; }

// The library takes an SRQ's entries in release 44's order. On later releases the ring of an SRQ is
// not compared, nor the index of the entry in a receive's CQE.
static inline bool has_another_srq_order(void) { return w.release > 44; }

// main.c
uint32_t below(uint32_t limit);
static inline bool one_in(uint32_t n) { return below(n) == 0; }
static inline bool mistake(void) { return below(1000) < w.mistakes; }

// watch.c
void watch(void *memory, size_t length, char kind);
void watch_as_cq(void *ring);
void unwatch(void *memory);
uint8_t *newest_ring(void);
int rdma_core_release(void);
void mend_doorbell(const void *wqe);
void show_changes(void);

// queues.c
void open_device(void);
void close_device(void);
void make_cq(struct cq *cq);
void make_srq(int index);
void make_pair(struct qp *qp);
void destroy_qp(struct qp *qp);
int move_qp(struct qp *qp, enum ibv_qp_state state);
int move_any_qp(struct ibv_qp *qp, enum ibv_qp_state state, uint32_t peer);
void connect_pair(struct qp *qp);

// foreign.c
void export_queue(struct qp *qp);
void replace_foreign_queue(void);
void destroy_foreign_queue(void);

// post.c
void post_send(struct qp *qp);
void build_requests(struct qp *qp);
void bind_type_1(struct qp *qp);
void post_receives(struct qp *qp, uint32_t count);
uint32_t list_length(void);

// poll.c
int poll_array(struct cq *cq, int count);
void poll_extended(struct cq *cq);
void drain_if_exported(struct cq *cq);
void take_events(void);
