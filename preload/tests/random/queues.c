// Making, connecting and destroying queues.
#include "random.h"
#include <fcntl.h>
#include <sys/mman.h>

enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static void *allocate(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type) {
    (void)pd, (void)context;
    printf("  allocate %zu bytes for %lx\n", size, type);
    if (one_in(4))
        return IBV_ALLOCATOR_USE_DEFAULT;
    void *memory = memset(aligned_alloc(alignment, size), 0, size);
    watch(memory, size, type == MLX5DV_RES_TYPE_DBR ? 'b' : 'r');
    return memory;
}

static void release(struct ibv_pd *pd, void *context, void *memory, uint64_t type) {
    (void)pd, (void)context;
    printf("  release %lx\n", type);
    unwatch(memory);
    free(memory);
}

static struct ibv_td *thread_domain;

void open_device(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && (w.context = ibv_open_device(devices[0])));
    ibv_free_device_list(devices);
    CHECK((w.channel = ibv_create_comp_channel(w.context)) && (w.pd = ibv_alloc_pd(w.context)));
    CHECK(!fcntl(w.channel->fd, F_SETFL, O_NONBLOCK) && !fcntl(w.context->async_fd, F_SETFL, O_NONBLOCK));

    // A host without write-combining has no thread domains.
    CHECK((thread_domain = ibv_alloc_td(w.context, &(struct ibv_td_init_attr){0})) || errno == EOPNOTSUPP);
    struct ibv_parent_domain_init_attr threaded = {.pd = w.pd, .td = thread_domain};
    struct ibv_parent_domain_init_attr allocating = {
        .pd = w.pd, .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS, .alloc = allocate, .free = release};
    w.domains[0] = w.pd;
    CHECK(w.domains[1] = ibv_alloc_parent_domain(w.context, &threaded));
    CHECK(w.domains[2] = ibv_alloc_parent_domain(w.context, &allocating));

    // Its address is in the WQEs, so it is the same in every run.
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    w.data = mmap((void *)0x2100000000, DATA_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(w.data != MAP_FAILED);
    for (int i = 0; i < DATA_BYTES; i++)
        w.data[i] = below(256);
    watch(w.data, DATA_BYTES, 'd');
    CHECK(w.mr = ibv_reg_mr(w.pd, w.data, DATA_BYTES, ACCESS | IBV_ACCESS_MW_BIND));
    CHECK(w.type_1 = ibv_alloc_mw(w.pd, IBV_MW_TYPE_1));
    CHECK(w.null_mr = ibv_alloc_null_mr(w.pd));

    struct ibv_port_attr port;
    CHECK(!ibv_query_port(w.context, 1, &port));
    w.roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    w.path = (struct ibv_ah_attr){.dlid = port.lid, .sl = below(8), .port_num = 1, .is_global = w.roce || one_in(2)};
    w.path.grh = (struct ibv_global_route){.sgid_index = w.roce ? below(4) : 0, .hop_limit = 1, .flow_label = 77};
    CHECK(!ibv_query_gid(w.context, 1, w.path.grh.sgid_index, &w.path.grh.dgid));
    CHECK(w.ah = ibv_create_ah(w.pd, &w.path));
}

void close_device(void) {
    destroy_foreign_queue();
    for (int i = 0; i < QPS; i++)
        destroy_qp(&w.qps[i]);
    for (int i = 0; i < SRQS; i++)
        CHECK(!ibv_destroy_srq(w.srqs[i]));
    for (int i = 0; i < CQS; i++)
        CHECK(!ibv_destroy_cq(w.cqs[i].cq));
    CHECK(!ibv_destroy_ah(w.ah) && !ibv_dealloc_mw(w.type_1) && !ibv_dereg_mr(w.mr));
    CHECK(!ibv_dereg_mr(w.null_mr));
    CHECK(!ibv_dealloc_pd(w.domains[2]) && !ibv_dealloc_pd(w.domains[1]) && (!thread_domain || !ibv_dealloc_td(thread_domain)));
    CHECK(!ibv_dealloc_pd(w.pd) && !ibv_destroy_comp_channel(w.channel) && !ibv_close_device(w.context));
}

static struct ibv_pd *any_domain(void) { return w.domains[PICK(0, 0, 0, 1, 2)]; }

// How a queue is made. A program that looks mlx5dv's function up passes the library, which then leaves the queue.
enum way { CLASSIC, EXTENDED, MLX5DV, LOOKED_UP };
static enum way any_way(void) { return w.mixed && one_in(12) ? LOOKED_UP : PICK(CLASSIC, EXTENDED, EXTENDED, MLX5DV); }

void make_cq(struct cq *cq) {
    int size = w.marathon ? 1000 : mistake() || one_in(12) ? PICK(1, 2, 3, 5, 8) : PICK(31, 32, 63, 100, 255);
    struct ibv_cq_init_attr_ex attr = {.cqe = size, .cq_context = cq, .channel = one_in(4) ? NULL : w.channel};
    const char *cqe_size = getenv("MLX5_CQE_SIZE");
    *cq = (struct cq){.wide = cqe_size && atoi(cqe_size) == 128};
    enum way how = any_way();
    newest_ring();
    if (how == CLASSIC) {
        CHECK(cq->cq = ibv_create_cq(w.context, size, cq, attr.channel, 0));
    } else {
        attr.wc_flags = IBV_WC_STANDARD_FLAGS & (one_in(3) ? below(128) : ~0u);
        if (one_in(3))
            attr.wc_flags |= below(16) * IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
        if (w.mixed && one_in(4))
            attr.wc_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
        if (!w.mixed)
            attr.wc_flags &= ~IBV_WC_EX_WITH_TM_INFO;
        // The library cannot tell that such a CQ has no lock.
        if (how != LOOKED_UP && one_in(3))
            attr.comp_mask |= IBV_CQ_INIT_ATTR_MASK_FLAGS, attr.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
        if ((attr.parent_domain = any_domain()) != w.pd)
            attr.comp_mask |= IBV_CQ_INIT_ATTR_MASK_PD;
        struct mlx5dv_cq_init_attr own = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = PICK(64, 128)};
        if (how >= MLX5DV)
            cq->wide = own.cqe_size == 128;
        CHECK(cq->ex = how >= MLX5DV ? MLX5DV_FUNCTION(mlx5dv_create_cq, how == LOOKED_UP)(w.context, &attr, &own)
                                     : ibv_create_cq_ex(w.context, &attr));
        cq->cq = ibv_cq_ex_to_cq(cq->ex);
        cq->readers = attr.wc_flags, cq->unlocked = attr.flags;
    }
    watch_as_cq(newest_ring());
    printf("make cq%td: way %d, %d entries for %d, wide %d, readers %lx, mask %x\n", cq - w.cqs, how, cq->cq->cqe, size,
           cq->wide, cq->readers, attr.comp_mask);
}

void make_srq(int index) {
    struct ibv_srq_attr size = {.max_wr = w.marathon ? 40 : PICK(1, 3, 4, 15, 40), .max_sge = PICK(1, 1, 2, 3, 4, 20)};
    struct ibv_srq_init_attr plain = {.attr = size};
    struct ibv_srq_init_attr_ex extended = {
        .attr = size, .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD, .pd = any_domain()};
    bool is_plain = one_in(2);
    newest_ring();
    CHECK(w.srqs[index] = is_plain ? ibv_create_srq(extended.pd, &plain) : ibv_create_srq_ex(w.context, &extended));
    size = is_plain ? plain.attr : extended.attr;
    w.srq_sges[index] = size.max_sge;
    if (has_another_srq_order())
        unwatch(newest_ring());
    printf("make srq%d: %u entries of %u\n", index, size.max_wr, size.max_sge);
}

static uint32_t power_of_two(uint32_t least) { return least < 2 ? least : 2u << (31 - __builtin_clz(least - 1)); }

// libmlx5 keeps the send ring behind the receive ring. Their sizes follow from what it grants.
static void find_send_ring(struct qp *qp, uint8_t *buffer) {
    enum ibv_qp_type type = qp->qp->qp_type;
    uint32_t stride = 16 * (qp->cap.max_recv_sge + !!getenv("MLX5_QP_SIGNATURE"));
    uint32_t offset = qp->qp->srq ? 0 : qp->cap.max_recv_wr * stride;
    uint32_t headers = type == IBV_QPT_UD ? 64 : qp->binds ? 192 : type == IBV_QPT_RC ? 48 : 32;
    uint32_t largest = (headers + 4 + qp->cap.max_inline_data) / BLOCK;
    qp->ring = buffer + offset;
    qp->blocks = power_of_two(largest * qp->cap.max_send_wr);
}

static void make_qp(struct qp *qp, enum ibv_qp_type type) {
    *qp = (struct qp){.send_cq = &w.cqs[below(CQS)], .binds = type != IBV_QPT_UD};
    qp->recv_cq = one_in(2) ? qp->send_cq : &w.cqs[below(CQS)];
    struct ibv_qp_init_attr_ex attr = {
        .qp_context = qp, .send_cq = qp->send_cq->cq, .recv_cq = qp->recv_cq->cq, .qp_type = type,
        .srq = type != IBV_QPT_UC && one_in(3) ? w.srqs[below(SRQS)] : NULL, .sq_sig_all = one_in(4),
        .cap = {PICK(1, 2, 3, 7, 16, 33), PICK(1, 2, 5, 16, 40), PICK(1, 1, 2, 3, 6, 20, 30), PICK(1, 1, 2, 3, 7, 30),
                PICK(0, 0, 28, 60, 200, 500, 800)},
        .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = any_domain()};
    if (w.marathon)
        attr.cap.max_send_wr = attr.cap.max_recv_wr = 50;
    else if (!attr.srq && mistake())
        attr.cap.max_recv_wr = 0;
    enum way how = any_way();
    if (how != CLASSIC && !one_in(4)) {
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        if (type != IBV_QPT_UD)
            attr.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_SEND_WITH_INV;
        if (type == IBV_QPT_RC)
            attr.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        if ((qp->binds &= one_in(2)))
            attr.send_ops_flags |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    }
    struct mlx5dv_qp_init_attr own = {.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS};
    own.create_flags = PICK(0, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, type == IBV_QPT_RC ? MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE : 0);
    if ((qp->raw_wqes = how >= MLX5DV && w.mixed && attr.send_ops_flags && type == IBV_QPT_RC && one_in(3)))
        own.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS, own.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE;

    newest_ring();
    qp->qp = how == CLASSIC  ? ibv_create_qp(attr.pd, (struct ibv_qp_init_attr *)&attr)
             : how >= MLX5DV ? MLX5DV_FUNCTION(mlx5dv_create_qp, how == LOOKED_UP)(w.context, &attr, &own)
                             : ibv_create_qp_ex(w.context, &attr);
    CHECK(qp->qp && qp->qp->qp_context == qp);
    w.qps_made++;
    qp->cap = attr.cap;
    qp->ex = ibv_qp_to_qp_ex(qp->qp);
    find_send_ring(qp, newest_ring());
    CHECK(!qp->binds || (qp->window = ibv_alloc_mw(w.pd, IBV_MW_TYPE_2)));
    printf("make qp%td: way %d, number %x, type %d, cq%td and cq%td, srq %d, all signalled %d, builds %d, raw %d, "
           "sends %u of %u, receives %u of %u, inline %u\n",
           qp - w.qps, how, qp->qp->qp_num, type, qp->send_cq - w.cqs, qp->recv_cq - w.cqs, !!attr.srq, attr.sq_sig_all, !!qp->ex,
           qp->raw_wqes, attr.cap.max_send_wr, attr.cap.max_send_sge, attr.cap.max_recv_wr, attr.cap.max_recv_sge,
           attr.cap.max_inline_data);
}

void destroy_qp(struct qp *qp) {
    if (!qp->qp)
        return;
    drain_if_exported(qp->send_cq), drain_if_exported(qp->recv_cq);
    take_events();
    printf("destroy qp%td\n", qp - w.qps);
    CHECK(!ibv_destroy_qp(qp->qp) && (!qp->window || !ibv_dealloc_mw(qp->window)));
    *qp = (struct qp){0};
    show_changes();
}

void make_pair(struct qp *qp) {
    enum ibv_qp_type type = w.marathon ? IBV_QPT_RC : PICK(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD);
    destroy_qp(qp);
    if (!peer(qp)->qp || one_in(2))
        destroy_qp(peer(qp)), make_qp(peer(qp), type);
    make_qp(qp, peer(qp)->qp->qp_type);
    connect_pair(qp);
}

int move_any_qp(struct ibv_qp *qp, enum ibv_qp_state state, uint32_t peer) {
    struct ibv_qp_attr attr = {
        .qp_state = state, .port_num = 1, .qkey = QKEY, .qp_access_flags = ACCESS, .ah_attr = w.path, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer, .max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 14, .timeout = 8, .retry_cnt = 1,
        .rnr_retry = mistake() ? 1 : 7};
    bool datagram = qp->qp_type == IBV_QPT_UD, reliable = !datagram && qp->qp_type != IBV_QPT_UC;
    int mask = 0;
    if (qp->qp_type == IBV_QPT_RAW_PACKET)
        mask = state == IBV_QPS_INIT ? IBV_QP_PORT : 0;
    else if (state == IBV_QPS_INIT)
        mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    else if (state == IBV_QPS_RTR && !datagram)
        mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               (qp->qp_type == IBV_QPT_RC ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    else if (state == IBV_QPS_RTS && qp->state == IBV_QPS_RTR)
        mask = IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
    return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
}

int move_qp(struct qp *qp, enum ibv_qp_state state) {
    if (state == IBV_QPS_RESET)
        drain_if_exported(qp->send_cq), drain_if_exported(qp->recv_cq);
    int result = move_any_qp(qp->qp, state, peer(qp)->qp->qp_num);
    printf("move qp%td to %d: %d, state %d\n", qp - w.qps, state, result, qp->qp->state);
    if (!result && state == IBV_QPS_RESET)
        qp->sends = qp->sends_done = qp->producer = 0;
    qp->broken = qp->qp->state != IBV_QPS_RTS;
    show_changes();
    return result;
}

void connect_pair(struct qp *qp) {
    for (int end = 0; end < 2; end++, qp = peer(qp))
        for (int state = IBV_QPS_RESET; state <= IBV_QPS_RTS; state++) {
            move_qp(qp, state);
            if (state != IBV_QPS_RTS && mistake())
                one_in(2) ? post_send(qp) : build_requests(qp);
            if (state == IBV_QPS_INIT || mistake())
                post_receives(qp, list_length());
        }
}
