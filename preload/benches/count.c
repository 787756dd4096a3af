// A library for LD_PRELOAD that counts the instructions of each data-path call, by running the call
// one instruction at a time. Unlike callgrind, it can tell the polls that find nothing from the others.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#ifndef __x86_64__
#error "this needs the trap flag of x86-64"
#endif

enum row { POST_SEND, BUILD, POST_RECV, POST_SRQ_RECV, POLL, EMPTY_POLL, ARM, ROWS };
static const char *const NAMES[ROWS] = {
    "`ibv_post_send`", "`ibv_wr_start` to `ibv_wr_complete`", "`ibv_post_recv`", "`ibv_post_srq_recv`",
    "`ibv_poll_cq`", "`ibv_poll_cq` that finds nothing", "`ibv_req_notify_cq`"};
static struct { long calls, items, instructions; } rows[ROWS];
static _Thread_local __attribute__((tls_model("initial-exec"))) volatile long steps;
static long overhead;

static void on_trap(int signal) { (void)signal, steps++; }

// Every counted function takes at most five integers or pointers.
typedef long function(long, long, long, long, long);

static __attribute__((noipa)) long run(function *callee, long *count, long a, long b, long c, long d, long e) {
    steps = 0;
    __asm__ volatile("pushfq; orq $0x100, (%%rsp); popfq" ::: "memory", "cc");
    long result = callee(a, b, c, d, e);
    __asm__ volatile("pushfq; andq $~0x100, (%%rsp); popfq" ::: "memory", "cc");
    *count = steps - overhead;
    return result;
}

static long counted(enum row row, function *callee, long a, long b, long c, long d, long e) {
    long count, result = run(callee, &count, a, b, c, d, e);
    // Stepping is slow, so a program must not spin.
    if (row == POLL && (int)result == 0)
        row = EMPTY_POLL, usleep(1000);
    rows[row].instructions += count;
    rows[row].calls += row != BUILD;
    if (row == POLL)
        rows[row].items += (int)result;
    // Sends and receives both have their link second.
    if (row == POST_SEND || row == POST_RECV || row == POST_SRQ_RECV)
        for (struct ibv_recv_wr *wr = (void *)b; wr; wr = wr->next)
            rows[row].items++;
    return result;
}

// The functions, their rows, and what each adds to the calls and to the requests of a row of `ibv_wr_*`.
#define CONTEXT_OPS(DO) DO(post_send, POST_SEND, 0, 0) DO(post_recv, POST_RECV, 0, 0) \
    DO(post_srq_recv, POST_SRQ_RECV, 0, 0) DO(poll_cq, POLL, 0, 0) DO(req_notify_cq, ARM, 0, 0)
#define BUILDERS(DO) DO(wr_start, BUILD, 0, 0) DO(wr_complete, BUILD, 1, 0) DO(wr_send, BUILD, 0, 1) \
    DO(wr_rdma_write, BUILD, 0, 1) DO(wr_rdma_read, BUILD, 0, 1) DO(wr_set_sge, BUILD, 0, 0) \
    DO(wr_set_inline_data, BUILD, 0, 0) DO(wr_set_ud_addr, BUILD, 0, 0)

#define DEFINE(name, row, more_calls, more_items) \
    static function *real_##name; \
    static long name(long a, long b, long c, long d, long e) { \
        rows[row].calls += more_calls, rows[row].items += more_items; \
        return counted(row, real_##name, a, b, c, d, e); \
    }
CONTEXT_OPS(DEFINE)
BUILDERS(DEFINE)

#define WRAP(name, ...) \
    if (ops->name && (void *)ops->name != name) \
        real_##name = (void *)ops->name, ops->name = (void *)name;

// A QP has its final functions once it can send. All the QPs of a run must be of one kind.
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    int result = ((__typeof__(ibv_modify_qp) *)dlsym(RTLD_NEXT, "ibv_modify_qp"))(qp, attr, mask);
    if (!result && qp->state == IBV_QPS_RTS) {
        struct ibv_context_ops *ops = &qp->context->ops;
        CONTEXT_OPS(WRAP)
        for (struct ibv_qp_ex *ops = ibv_qp_to_qp_ex(qp); ops; ops = NULL) {
            BUILDERS(WRAP)
        }
    }
    return result;
}

static __attribute__((naked)) void nothing(void) { __asm__("ret"); }

static __attribute__((constructor)) void start(void) {
    long count;
    signal(SIGTRAP, on_trap);
    run((function *)(void *)nothing, &count, 0, 0, 0, 0, 0);
    overhead = count - 1;
}

static __attribute__((destructor)) void finish(void) {
    for (int row = 0; row < ROWS; row++)
        if (rows[row].calls >= 5)
            fprintf(stderr, "\ncounted|%s|%.0f|%.1f\n", NAMES[row], (double)rows[row].instructions / rows[row].calls,
                    (double)rows[row].items / rows[row].calls);
}
