// Posting through both interfaces, with mistakes.
#include "random.h"

enum { WINDOW_BYTES = 4096 };

// A request, and the list that it points to.
struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sges[MOST_SGES];
};

uint32_t list_length(void) { return w.polling ? 1 : w.marathon ? 1 + (int)below(MOST_WRS) : PICK(1, 1, 1, 1, 2, 3, 5, 1 + below(MOST_WRS)); }

static uint64_t any_address(uint32_t length) { return (uintptr_t)w.data + below(DATA_BYTES - length); }

// Splits `total` bytes among `count` SGEs.
static void fill_sges(struct ibv_sge *sges, int count, uint32_t total, bool may_be_empty) {
    for (int i = 0; i < count; i++) {
        uint32_t length = i == count - 1 ? total : one_in(5) ? 0 : below(total + 1);
        total -= length;
        length += !length && !may_be_empty;
        uint32_t lkey = mistake() && one_in(4) ? 0xbad00 : one_in(20) ? w.null_mr->lkey : w.mr->lkey;
        sges[i] = (struct ibv_sge){any_address(length), length, lkey};
    }
}

static int sge_count(uint32_t most) { return mistake() ? most + 1 : one_in(12) ? 0 : one_in(2) && most ? 1 : below(most + 1); }

static enum ibv_wr_opcode any_opcode(struct qp *qp) {
    enum ibv_qp_type type = qp->qp->qp_type;
    if (w.marathon)
        return PICK(IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM);
    if (qp->binds && one_in(12))
        return qp->bound != mistake() ? IBV_WR_LOCAL_INV : IBV_WR_BIND_MW;
    if (type == IBV_QPT_RC && (peer(qp)->bound ? one_in(6) : mistake() && one_in(4)))
        return IBV_WR_SEND_WITH_INV;
    if (type == IBV_QPT_UD || one_in(3))
        return PICK(IBV_WR_SEND, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM);
    if (type == IBV_QPT_UC || one_in(2))
        return PICK(IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM);
    return PICK(IBV_WR_RDMA_READ, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD);
}

static struct ibv_mw_bind_info any_binding(void) {
    uint64_t length = mistake() ? (one_in(2) ? 0 : 1ull << 32) : WINDOW_BYTES;
    return (struct ibv_mw_bind_info){w.mr, (uintptr_t)w.data, length, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};
}

static void make_request(struct qp *qp, struct request *request, uint32_t nth, enum ibv_wr_opcode opcode) {
    struct ibv_send_wr *wr = &request->wr;
    // What the opcode does not use must not reach the WQE.
    memset(request, 0x5a, sizeof *request);
    wr->wr_id = wr_id(SEND, qp, qp->sends + nth), wr->next = NULL, wr->sg_list = request->sges, wr->opcode = opcode;
    wr->imm_data = below(~0u);
    wr->send_flags = (one_in(3) ? 0 : IBV_SEND_SIGNALED) | (one_in(8) ? IBV_SEND_FENCE : 0) | (one_in(5) ? IBV_SEND_SOLICITED : 0) |
                     (mistake() ? PICK(IBV_SEND_IP_CSUM, 1 << 9) : 0);
    if (qp->sends + nth - qp->sends_done + 1 >= qp->cap.max_send_wr)
        wr->send_flags |= IBV_SEND_SIGNALED;
    wr->num_sge = sge_count(qp->cap.max_send_sge);

    bool atomic = opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    bool local = opcode == IBV_WR_BIND_MW || opcode == IBV_WR_LOCAL_INV;
    uint32_t total = below(1 + PICK(8, 32, 32, 64, 70, 200)), room = qp->cap.max_inline_data;
    if (atomic || opcode == IBV_WR_RDMA_READ || local ? w.wild && !local && mistake() : one_in(3)) {
        wr->send_flags |= IBV_SEND_INLINE;
        total = mistake() ? room + 1 + below(3) : one_in(8) ? room : total <= room ? total : below(room + 1);
    }
    if (atomic && !(w.wild && mistake()))
        wr->num_sge = 1, total = mistake() ? 4 : 8;
    if (local)
        wr->num_sge = 0;
    // Before release 64, libmlx5 takes a short reply from the wrong place in a 128-byte CQE.
    if (opcode == IBV_WR_RDMA_READ && qp->send_cq->wide && w.release < 64 && total <= 64)
        total += 65;
    fill_sges(request->sges, wr->num_sge, total, true);

    uint32_t rkey = mistake() && one_in(3) ? 0xbad00 : w.mr->rkey;
    uint64_t address = any_address(total + 8);
    if (peer(qp)->bound && !atomic && w.mistakes && one_in(8))
        rkey = peer(qp)->window->rkey, address = (uintptr_t)w.data + below(WINDOW_BYTES / 2);
    if (qp->qp->qp_type == IBV_QPT_UD) {
        wr->wr.ud.ah = w.ah, wr->wr.ud.remote_qpn = peer(qp)->qp->qp_num, wr->wr.ud.remote_qkey = QKEY + mistake();
    } else if (atomic) {
        address &= mistake() ? ~0ull : ~7ull;
        wr->wr.atomic.remote_addr = address, wr->wr.atomic.rkey = rkey, wr->wr.atomic.swap = below(~0u) * 0x100000003ull;
        memcpy(&wr->wr.atomic.compare_add, one_in(2) ? (void *)address : w.data, 8);
    } else {
        wr->wr.rdma.remote_addr = address, wr->wr.rdma.rkey = rkey;
    }
    if (opcode == IBV_WR_BIND_MW && qp->window) {
        wr->bind_mw.mw = qp->window, wr->bind_mw.rkey = qp->window->rkey, wr->bind_mw.bind_info = any_binding();
        qp->bound = true;
    } else if (opcode == IBV_WR_LOCAL_INV && qp->window) {
        wr->invalidate_rkey = qp->window->rkey, qp->bound = false;
    } else if (opcode == IBV_WR_SEND_WITH_INV && peer(qp)->window) {
        wr->invalidate_rkey = peer(qp)->window->rkey, peer(qp)->bound = false;
    }
    printf("  request %lx: opcode %d, flags %x, %u bytes in %d\n", wr->wr_id, opcode, wr->send_flags, total, wr->num_sge);
}

static uint8_t *block(struct qp *qp, uint32_t count) { return qp->ring + count % qp->blocks * BLOCK; }

// Counts the requests that a call has accepted, and returns the last one's WQE.
static void *count_accepted(struct qp *qp, uint32_t count) {
    uint8_t *wqe = NULL;
    for (; count; count--) {
        wqe = block(qp, qp->starts[qp->sends++ % COUNT(qp->starts)] = qp->producer);
        CHECK(be32toh(*(uint32_t *)(wqe + 4)) >> 8 == qp->qp->qp_num);
        qp->producer += (wqe[7] + 3) / 4;
    }
    return wqe;
}

// What a refused or aborted request leaves in the free part of the ring is not compared.
static void clear_free_blocks(struct qp *qp) {
    uint32_t oldest = qp->sends_done == qp->sends ? qp->producer : qp->starts[qp->sends_done % COUNT(qp->starts)];
    for (uint32_t count = qp->producer; count != oldest + qp->blocks; count++)
        memset(block(qp, count), 0, BLOCK);
}

// An opcode that does not exist, or else one that the transport may lack.
static enum ibv_wr_opcode wrong_opcode(void) {
    if (!w.wild || one_in(2))
        return PICK(-1, 12, 16, 1000);
    return PICK(IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND_WITH_INV, IBV_WR_TSO, IBV_WR_DRIVER1);
}

void post_send(struct qp *qp) {
    static struct request requests[MOST_WRS];
    uint32_t count = mistake() && one_in(4) ? 0 : list_length();
    printf("post_send qp%td\n", qp - w.qps);
    for (uint32_t i = 0; i < count; i++) {
        make_request(qp, &requests[i], i, mistake() ? wrong_opcode() : any_opcode(qp));
        requests[i].wr.next = i + 1 < count ? &requests[i + 1].wr : NULL;
    }
    struct ibv_send_wr *bad = NULL;
    errno = 0;
    int result = ibv_post_send(qp->qp, count ? &requests[0].wr : NULL, &bad);
    printf("  = %d, errno %d, bad %td\n", result, errno, bad ? (struct request *)bad - requests : -1);
    void *last = count_accepted(qp, bad ? (struct request *)bad - requests : count);
    if (bad)
        clear_free_blocks(qp);
    // If libmlx5 has begun the WQE that it refuses, it rings for the earlier ones with that WQE's
    // stale first word. The emulator objects to that, and no library should repeat it.
    if (bad && last && (bad->send_flags & IBV_SEND_INLINE || bad->opcode == IBV_WR_TSO || result == EOPNOTSUPP))
        mend_doorbell(last);
    show_changes();
}

static void set_data(struct ibv_qp_ex *ex, struct ibv_send_wr *wr) {
    struct ibv_sge *sge = wr->sg_list;
    struct ibv_data_buf buffers[MOST_SGES];
    for (int i = 0; i < wr->num_sge; i++)
        buffers[i] = (struct ibv_data_buf){(void *)sge[i].addr, sge[i].length};
    bool single = wr->num_sge == 1 && !one_in(4);
    if (wr->send_flags & IBV_SEND_INLINE)
        single ? ibv_wr_set_inline_data(ex, buffers->addr, buffers->length) : ibv_wr_set_inline_data_list(ex, wr->num_sge, buffers);
    else
        single ? ibv_wr_set_sge(ex, sge->lkey, sge->addr, sge->length) : ibv_wr_set_sge_list(ex, wr->num_sge, sge);
}

static void build(struct ibv_qp_ex *ex, struct ibv_send_wr *wr) {
    uint32_t rkey = wr->wr.rdma.rkey;
    uint64_t address = wr->wr.rdma.remote_addr;
    ex->wr_id = wr->wr_id, ex->wr_flags = wr->send_flags;
    switch (wr->opcode) {
    case IBV_WR_SEND: ibv_wr_send(ex); break;
    case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(ex, wr->imm_data); break;
    case IBV_WR_SEND_WITH_INV: ibv_wr_send_inv(ex, wr->invalidate_rkey); break;
    case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(ex, rkey, address); break;
    case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(ex, rkey, address, wr->imm_data); break;
    case IBV_WR_RDMA_READ: ibv_wr_rdma_read(ex, rkey, address); break;
    case IBV_WR_ATOMIC_CMP_AND_SWP: ibv_wr_atomic_cmp_swp(ex, wr->wr.atomic.rkey, address, wr->wr.atomic.compare_add, wr->wr.atomic.swap); break;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(ex, wr->wr.atomic.rkey, address, wr->wr.atomic.compare_add); break;
    case IBV_WR_BIND_MW: ibv_wr_bind_mw(ex, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info); return;
    default: ibv_wr_local_inv(ex, wr->invalidate_rkey); return;
    }
    // The builder has taken these two already.
    ex->wr_id = 0, ex->wr_flags = ~0u;
    bool datagram = ex->qp_base.qp_type == IBV_QPT_UD, address_first = one_in(2);
    if (datagram && address_first)
        ibv_wr_set_ud_addr(ex, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
    set_data(ex, wr);
    if (datagram && !address_first)
        ibv_wr_set_ud_addr(ex, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
}

static void build_raw_nop(struct qp *qp, uint32_t nth) {
    struct mlx5_wqe_ctrl_seg wqe[BLOCK / 16] = {0};
    mlx5dv_set_ctrl_seg(wqe, 0, MLX5_OPCODE_NOP, 0, qp->qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_FENCE, 1, 0, 0);
    qp->ex->wr_id = wr_id(SEND, qp, qp->sends + nth), qp->ex->wr_flags = IBV_SEND_SIGNALED;
    mlx5dv_wr_raw_wqe(mlx5dv_qp_ex_from_ibv_qp_ex(qp->ex), wqe);
}

void build_requests(struct qp *qp) {
    // On a full queue, libmlx5 writes over the last WQE that it built, which may be live. So a
    // queue that was full from the start is reset straight after.
    uint32_t room = qp->cap.max_send_wr - (qp->sends - qp->sends_done), count = mistake() ? 0 : list_length();
    if (!qp->ex || (!room && !(qp->has_built && qp->qp->state == IBV_QPS_RTS && !qp->send_cq->exported &&
                               !qp->recv_cq->exported && mistake())))
        return;
    if (room && count > room && !one_in(4))
        count = room;
    printf("wr_start qp%td\n", qp - w.qps);
    errno = 0;
    ibv_wr_start(qp->ex);
    w.building = true;
    for (uint32_t i = 0; i < count; i++) {
        struct request request;
        if (qp->raw_wqes && i < room && one_in(4))
            build_raw_nop(qp, i);
        else
            make_request(qp, &request, i, any_opcode(qp)), build(qp->ex, &request.wr);
        qp->has_built = true;
        if (room && !w.polling && one_in(20))
            one_in(2) ? post_receives(qp, 1) : (void)poll_array(qp->send_cq, 4);
    }
    w.building = false;
    int result = one_in(12) ? (ibv_wr_abort(qp->ex), -1) : ibv_wr_complete(qp->ex);
    printf("  = %d, errno %d\n", result, errno);
    if (!room && count)
        memset(qp->ring, 0, qp->blocks * BLOCK), move_qp(qp, IBV_QPS_RESET);
    result ? clear_free_blocks(qp) : (void)count_accepted(qp, count);
    show_changes();
}

// Binding such a window is a post that libmlx5 makes by itself.
void bind_type_1(struct qp *qp) {
    if (!qp->binds)
        return;
    struct ibv_mw_bind bind = {wr_id(SEND, qp, qp->sends), IBV_SEND_SIGNALED * below(2), any_binding()};
    int result = ibv_bind_mw(qp->qp, w.type_1, &bind);
    printf("bind_mw qp%td: %d, key %x\n", qp - w.qps, result, w.type_1->rkey);
    result ? clear_free_blocks(qp) : (void)count_accepted(qp, 1);
    show_changes();
}

void post_receives(struct qp *qp, uint32_t count) {
    static struct ibv_recv_wr wrs[MOST_WRS];
    static struct ibv_sge sges[MOST_WRS][MOST_SGES];
    static uint32_t serial;
    struct ibv_srq *srq = qp->qp->srq;
    uint32_t most = srq ? w.srq_sges[srq == w.srqs[1]] : qp->cap.max_recv_sge;
    for (uint32_t i = 0; i < count; i++) {
        int length = sge_count(most);
        length += !length && !mistake();
        // To the device, an empty SGE in an SRQ is one of 2 GiB. libmlx5 copies a message out of its CQE
        // past the end of such a list, unless the other SGEs have room.
        uint32_t total = mistake() ? below(64) : 1100;
        fill_sges(sges[i], length, total, !srq || (w.wild && total >= 64));
        // libmlx5 copies a message out of its CQE even to the null MR, if the receive is an SRQ's.
        for (int at = 0; srq && at < length; at++)
            if (sges[i][at].lkey == w.null_mr->lkey)
                sges[i][at].lkey = w.mr->lkey;
        wrs[i] = (struct ibv_recv_wr){wr_id(srq ? OTHER : RECEIVE, qp, serial++), i + 1 < count ? &wrs[i + 1] : NULL, sges[i], length};
    }
    struct ibv_recv_wr *bad = NULL;
    errno = 0;
    int result = srq ? ibv_post_srq_recv(srq, wrs, &bad) : ibv_post_recv(qp->qp, wrs, &bad);
    printf("post_%srecv qp%td, %u from %lx: %d, errno %d, bad %td\n", srq ? "srq_" : "", qp - w.qps, count, wrs->wr_id, result, errno,
           bad ? bad - wrs : -1);
    show_changes();
}
