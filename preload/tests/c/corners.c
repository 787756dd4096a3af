// Rare but correct programs. The first argument names one. Each must end, and print "done".
#include "loopback.h"
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq_ex *cq_ex;
static struct ibv_cq *cq;
static char bytes[4096];

static struct ibv_qp *make(enum ibv_qp_type type, struct ibv_cq *its_cq, struct ibv_srq *srq) {
    struct ibv_qp_init_attr attr = {.send_cq = its_cq, .recv_cq = its_cq, .srq = srq, .cap = {4, 4, 1, 1, 0}, .qp_type = type, .sq_sig_all = 1};
    struct ibv_qp *qp = ibv_create_qp(pd, &attr);
    CHECK(qp);
    return qp;
}

static struct ibv_qp *connected(struct ibv_qp *qp) {
    connect_qp(LINKED_VERBS, qp, qp->qp_num);
    return qp;
}

static int post(struct ibv_qp *qp, uint64_t id) {
    struct ibv_sge sge = {(uintptr_t)bytes, 8, mr->lkey};
    struct ibv_send_wr wr = {id, NULL, &sge, 1, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, .wr.rdma = {sge.addr + 8, mr->rkey}}, *bad;
    return ibv_post_send(qp, &wr, &bad);
}

static int post_receive(struct ibv_qp *qp, uint64_t id) {
    struct ibv_recv_wr wr = {id, NULL, &(struct ibv_sge){(uintptr_t)bytes, 2048, mr->lkey}, 1}, *bad;
    return ibv_post_recv(qp, &wr, &bad);
}

static uint64_t next_id(struct ibv_cq *from) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(from, 1, &wc))
        sched_yield();
    return wc.wr_id;
}

// Waits for the WRITE's bytes, and leaves its CQE in the CQ. The earlier requests' CQEs are there by then.
static void write_and_wait(struct ibv_qp *qp, uint64_t id) {
    bytes[0] = id;
    CHECK(!post(qp, id));
    while (((volatile char *)bytes)[8] != (char)id)
        sched_yield();
}

static void start_poll(void) {
    while (ibv_start_poll(cq_ex, &(struct ibv_poll_cq_attr){0}))
        sched_yield();
}

static void set_state(struct ibv_qp *qp, enum ibv_qp_state state, int mask) {
    CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state, .port_num = 1}, IBV_QP_STATE | mask));
}

static void *destroy(void *qp) { return (void *)(intptr_t)ibv_destroy_qp(qp); }

// One thread waits in ibv_destroy_qp for an event that this one acknowledges only after more work.
static void unacknowledged(bool is_left) {
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    if (is_left)
        make(IBV_QPT_XRC_SEND, cq, NULL);
    struct ibv_qp *dying = connected(make(IBV_QPT_RC, cq, srq)), *other = connected(make(IBV_QPT_RC, cq, srq));
    struct ibv_async_event event;
    pthread_t thread;
    void *status;
    struct ibv_sge sge = {(uintptr_t)bytes + 100, 8, mr->lkey};
    struct ibv_send_wr read = {1, NULL, &sge, 1, IBV_WR_RDMA_READ, .wr.rdma = {(uintptr_t)bytes + 200, mr->rkey}}, *bad;
    strcpy(bytes + 200, "inside");
    // The READ's reply lies inside its CQE.
    CHECK(!ibv_post_send(dying, &read, &bad));
    write_and_wait(dying, 4);
    set_state(dying, IBV_QPS_ERR, 0);
    CHECK(!ibv_get_async_event(context, &event) && event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
    CHECK(!pthread_create(&thread, NULL, destroy, dying));
    usleep(100000);
    CHECK(!post(other, 2) && next_id(cq) == 1 && next_id(cq) == 4 && next_id(cq) == 2);
    CHECK(!strcmp(bytes + 100, "inside"));
    CHECK(!ibv_destroy_qp(other) && !ibv_resize_cq(cq, 200));
    CHECK(!post(connected(make(IBV_QPT_RC, cq, srq)), 3) && next_id(cq) == 3);
    ibv_ack_async_event(&event);
    CHECK(!pthread_join(thread, &status) && !status);
}

static void *reset(void *qp) { return set_state(qp, IBV_QPS_RESET, 0), NULL; }

// Another thread stops a QP, and must wait for the CQ. The open poll goes on past that QP's CQE.
static void open_poll(void *(*stop)(void *)) {
    struct ibv_qp *stopped = connected(make(IBV_QPT_RC, cq, NULL)), *other = connected(make(IBV_QPT_RC, cq, NULL));
    pthread_t thread;
    write_and_wait(other, 1), write_and_wait(stopped, 2), write_and_wait(other, 3);
    start_poll();
    CHECK(!pthread_create(&thread, NULL, stop, stopped));
    usleep(100000);
    while (ibv_next_poll(cq_ex) || cq_ex->wr_id != 3)
        sched_yield();
    ibv_end_poll(cq_ex);
    CHECK(!pthread_join(thread, NULL));
}

// A destruction waits for an open poll, whose thread makes and uses a QP on another CQ.
static void reused_index(void) {
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    struct ibv_cq *another = ibv_create_cq(context, 8, NULL, NULL, 0);
    struct ibv_qp *dying = connected(make(IBV_QPT_RC, cq, srq)), *other = connected(make(IBV_QPT_RC, cq, srq));
    struct ibv_async_event event;
    pthread_t thread;
    set_state(dying, IBV_QPS_ERR, 0);
    CHECK(!ibv_get_async_event(context, &event) && !pthread_create(&thread, NULL, destroy, dying) && !post(other, 1));
    usleep(100000);
    start_poll();
    ibv_ack_async_event(&event);
    usleep(100000);
    CHECK(!post(connected(make(IBV_QPT_RC, another, NULL)), 2) && next_id(another) == 2);
    ibv_end_poll(cq_ex);
    CHECK(!pthread_join(thread, NULL));
}

// An SRQ that has had a post stays with the library, whatever happens to its QPs.
static struct ibv_srq *used_srq(void) {
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    struct ibv_recv_wr wr = {7, NULL, &(struct ibv_sge){(uintptr_t)bytes, 2048, mr->lkey}, 1}, *bad;
    CHECK(srq && !ibv_post_srq_recv(srq, &wr, &bad));
    return srq;
}

static _Atomic bool is_acknowledged;

static void *acknowledge_late(void *event) {
    usleep(200000);
    is_acknowledged = true;
    return ibv_ack_async_event(event), NULL;
}

// A CQ gets its first queue of the library's while libmlx5 has yet to remove another QP's CQEs.
static void becomes_mixed(void) {
    make(IBV_QPT_XRC_SEND, cq, NULL);
    struct ibv_qp *dying = connected(make(IBV_QPT_RC, cq, ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}})));
    struct ibv_async_event event;
    pthread_t threads[2];
    write_and_wait(dying, 1), set_state(dying, IBV_QPS_ERR, 0);
    CHECK(!ibv_get_async_event(context, &event) && !pthread_create(&threads[0], NULL, destroy, dying));
    // The device has forgotten the QP once it refuses a query.
    while (!ibv_query_qp(dying, &(struct ibv_qp_attr){0}, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}))
        sched_yield();
    CHECK(!pthread_create(&threads[1], NULL, acknowledge_late, &event));
    struct ibv_qp *qp = connected(make(IBV_QPT_RC, cq, used_srq()));
    CHECK(is_acknowledged);
    CHECK(!ibv_post_send(qp, &(struct ibv_send_wr){.wr_id = 7, .opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){0}));
    CHECK(next_id(cq) == 7 && next_id(cq) == 7 && !pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
}

// Freed memory keeps its contents, so that a use of it gives an old value.
static bool is_leaking;
void __libc_free(void *);
void free(void *memory) { is_leaking ? (void)0 : __libc_free(memory); }

// A single-threaded CQ lets a program destroy a QP during a poll. The next QP gets that one's index.
static void destroyed_in_poll(void) {
    struct ibv_cq_init_attr_ex attr = {.cqe = 64, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED};
    CHECK(cq = ibv_cq_ex_to_cq(cq_ex = ibv_create_cq_ex(context, &attr)));
    make(IBV_QPT_XRC_SEND, cq, NULL);
    struct ibv_qp *first = connected(make(IBV_QPT_RC, cq, used_srq()));
    CHECK(!post(first, 1));
    start_poll();
    is_leaking = true;
    CHECK(cq_ex->wr_id == 1 && !ibv_destroy_qp(first) && !post(connected(make(IBV_QPT_RC, cq, NULL)), 2));
    while (ibv_next_poll(cq_ex))
        sched_yield();
    CHECK(cq_ex->wr_id == 2);
    ibv_end_poll(cq_ex);
}

static void *overflow(void *qp) { return (void *)(intptr_t)post(qp, 9); }

// libmlx5 takes the CQ's lock to post to a full queue. The poller posts through the same register.
static void shared_register(void) {
    struct ibv_qp *qps[64], *full = NULL, *other = NULL;
    void *registers[64], *status;
    pthread_t thread;
    for (int new = 0; new < 64 && !full; new++) {
        struct mlx5dv_qp out = {0};
        qps[new] = make(IBV_QPT_RC, cq, NULL);
        CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qps[new], &out}}, MLX5DV_OBJ_QP));
        registers[new] = out.bf.size ? out.bf.reg : NULL;
        for (int old = 0; old < new; old++)
            if (registers[new] && registers[old] == registers[new])
                full = qps[old], other = qps[new];
    }
    CHECK(full && connected(full) && connected(other));
    while (!post(full, 1)) {}
    start_poll();
    CHECK(!post(full, 1) && !pthread_create(&thread, NULL, overflow, full));
    usleep(100000);
    CHECK(!post(other, 2));
    ibv_end_poll(cq_ex);
    CHECK(!pthread_join(thread, &status) && (intptr_t)status == ENOMEM);
}

// The emulator has no flow tags, so this turns a flushed receive's CQE into a tagged frame's.
static void flow_tag(void) {
    struct ibv_cq *frames = ibv_create_cq(context, 8, NULL, NULL, 0);
    struct ibv_qp *rc = make(IBV_QPT_RC, cq, NULL), *raw = make(IBV_QPT_RAW_PACKET, frames, NULL);
    struct mlx5dv_cq ring = {0};
    set_state(rc, IBV_QPS_INIT, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
    set_state(raw, IBV_QPS_INIT, IBV_QP_PORT), set_state(raw, IBV_QPS_RTR, 0);
    CHECK(!post_receive(rc, 1) && !post_receive(raw, 2));
    set_state(raw, IBV_QPS_ERR, 0);
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {frames, &ring}}, MLX5DV_OBJ_CQ));
    volatile struct mlx5_cqe64 *cqe = ring.buf;
    while (cqe->op_own >> 4 != MLX5_CQE_RESP_ERR)
        sched_yield();
    cqe->op_own = MLX5_CQE_RESP_SEND << 4, cqe->sop_drop_qpn = htobe32(rc->qp_num);
    CHECK(next_id(frames) == 2);
}

// The emulator lacks DEVX commands on a verbs QP, so this answers them with success.
static bool is_mocking;
int ioctl(int fd, unsigned long request, void *argument) { return is_mocking ? 0 : syscall(SYS_ioctl, fd, request, argument); }

static void command(struct ibv_qp *qp, uint16_t opcode) {
    uint32_t in[128] = {htobe32(opcode << 16)}, out[16] = {0};
    is_mocking = true;
    CHECK(!mlx5dv_devx_qp_modify(qp, in, sizeof in, out, sizeof out));
    is_mocking = false;
}

static int build(struct ibv_qp *qp) {
    struct ibv_qp_ex *extended = ibv_qp_to_qp_ex(qp);
    ibv_wr_start(extended);
    ibv_wr_rdma_write(extended, mr->rkey, (uintptr_t)bytes + 8);
    ibv_wr_set_sge(extended, mr->lkey, (uintptr_t)bytes, 8);
    return ibv_wr_complete(extended);
}

// It needs a paused device, which takes no WQE.
static void devx_states(void) {
    enum { RST2INIT = 0x502, INIT2RTR, RTR2RTS, TO_RST = 0x50a };
    struct ibv_qp *qp = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE});
    CHECK(qp && post_receive(qp, 1) == EINVAL);
    command(qp, RST2INIT);
    CHECK(!post_receive(qp, 1) && post(qp, 1) == ENOMEM);
    command(qp, INIT2RTR), command(qp, RTR2RTS);
    CHECK(!post(qp, 1) && !build(qp) && !build(qp));
    command(qp, TO_RST);
    CHECK(build(qp) == EINVAL && post_receive(qp, 1) == EINVAL);
}

int main(int count, char **arguments) {
    CHECK(count == 2 && (context = ibv_open_device(ibv_get_device_list(NULL)[0])) && (pd = ibv_alloc_pd(context)));
    CHECK(mr = ibv_reg_mr(pd, bytes, sizeof bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ));
    CHECK(cq = ibv_cq_ex_to_cq(cq_ex = ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 64})));
    const char *name = arguments[1];
    if (!strcmp(name, "unacknowledged") || !strcmp(name, "unacknowledged-left"))
        unacknowledged(strchr(name, '-'));
    else if (!strcmp(name, "open-poll"))
        open_poll(reset), open_poll(destroy);
    else if (!strcmp(name, "reused-index"))
        reused_index();
    else if (!strcmp(name, "becomes-mixed"))
        becomes_mixed();
    else if (!strcmp(name, "destroyed-in-poll"))
        destroyed_in_poll();
    else if (!strcmp(name, "shared-register"))
        shared_register();
    else if (!strcmp(name, "flow-tag"))
        flow_tag();
    else if (!strcmp(name, "devx-states"))
        devx_states();
    else
        return 2;
    puts("done");
}
