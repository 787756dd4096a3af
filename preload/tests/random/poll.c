// Polling through both interfaces, and events.
#include "random.h"

// Returns the QP of a completion that frees a place in its own receive queue.
static struct qp *note(uint64_t id, enum ibv_wc_status status) {
    uint32_t kind = id >> 56, index = id >> 32 & 0xffffff;
    CHECK(kind >= SEND && kind <= OTHER && index < QPS);
    struct qp *qp = &w.qps[index];
    w.successes += !status, w.failures += !!status;
    qp->broken |= status && kind != OTHER;
    if (kind == SEND)
        qp->sends_done = (uint32_t)id + 1;
    return kind == RECEIVE ? qp : NULL;
}

int poll_array(struct cq *cq, int count) {
    // The pattern shows which fields are left alone.
    struct ibv_wc wcs[71], untouched;
    memset(wcs, 0xee, sizeof wcs), memset(&untouched, 0xee, sizeof untouched);
    errno = 0;
    int found = ibv_poll_cq(cq->cq, count, wcs);
    printf("poll_cq cq%td, %d: %d\n", cq - w.cqs, count, found);
    for (struct ibv_wc *wc = wcs; wc < wcs + found; wc++) {
        printf("  wc %lx: status %x, opcode %x, vendor_err %x, byte_len %x, imm %x, qp_num %x, src_qp %x, flags %x, "
               "pkey_index %x, slid %x, sl %x, path_bits %x\n",
               wc->wr_id, wc->status, wc->opcode, wc->vendor_err, wc->byte_len, wc->imm_data, wc->qp_num, wc->src_qp, wc->wc_flags,
               wc->pkey_index, wc->slid, wc->sl, wc->dlid_path_bits);
        note(wc->wr_id, wc->status);
    }
    CHECK(found >= 0 && !memcmp(&wcs[found], &untouched, sizeof untouched));
    show_changes();
    return found;
}

// libmlx5 does not clean an exported CQ, so what a QP has left there must go before the QP does.
void drain_if_exported(struct cq *cq) {
    while (cq->exported && poll_array(cq, 64)) {}
}

static bool is_any_exported(void) {
    for (struct cq *cq = w.cqs; cq < w.cqs + CQS; cq++)
        if (cq->exported)
            return true;
    return false;
}

static void read_completion(struct cq *cq) {
    struct ibv_cq_ex *ex = cq->ex;
    printf("  ex %lx: status %x, opcode %x, vendor_err %x, flags %x", ex->wr_id, ex->status, ibv_wc_read_opcode(ex),
           ibv_wc_read_vendor_err(ex), ibv_wc_read_wc_flags(ex));
#define READ(flag, field) if (cq->readers & IBV_WC_EX_WITH_##flag) printf(", " #field " %lx", (uint64_t)ibv_wc_read_##field(ex))
    READ(BYTE_LEN, byte_len);
    READ(IMM, imm_data);
    READ(QP_NUM, qp_num);
    READ(SRC_QP, src_qp);
    READ(SLID, slid);
    READ(SL, sl);
    READ(DLID_PATH_BITS, dlid_path_bits);
    READ(COMPLETION_TIMESTAMP, completion_ts);
    READ(CVLAN, cvlan);
    READ(FLOW_TAG, flow_tag);
    if (cq->readers & IBV_WC_EX_WITH_TM_INFO) {
        struct ibv_wc_tm_info info;
        ibv_wc_read_tm_info(ex, &info);
        printf(", tag %lx %x", info.tag, info.priv);
    }
    if (cq->readers & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK && !ex->status) {
        // The time of day differs between runs, but its distance from the raw stamp's does not.
        struct mlx5dv_clock_info clock;
        CHECK(!mlx5dv_get_clock_info(w.context, &clock));
        printf(", wallclock %+ld", ibv_wc_read_completion_wallclock_ns(ex) - mlx5dv_ts_to_ns(&clock, ibv_wc_read_completion_ts(ex)));
    }
    putchar('\n');
}

void poll_extended(struct cq *cq) {
    struct ibv_poll_cq_attr attr = {.comp_mask = mistake()};
    int result = ibv_start_poll(cq->ex, &attr);
    printf("start_poll cq%td: %d\n", cq - w.cqs, result);
    if (result)
        return show_changes();
    w.polling = true;
    for (int left = PICK(1, 2, 5, 100); !result;) {
        read_completion(cq);
        struct qp *qp = note(cq->ex->wr_id, cq->ex->status);
        show_changes();
        // Programs post from inside the loop. On a full queue libmlx5 would wait for its own lock.
        if (qp && one_in(2))
            post_receives(qp, 1);
        qp = &w.qps[below(QPS)];
        if (qp->qp && qp->sends - qp->sends_done < qp->cap.max_send_wr && one_in(4))
            one_in(2) ? post_send(qp) : build_requests(qp);
        else if (cq->cq->channel && one_in(20))
            ibv_req_notify_cq(cq->cq, 0);
        // Release 44 would go on to use the QP that is gone.
        else if (cq->unlocked && w.release >= 65 && !is_any_exported() && !w.marathon && one_in(20))
            make_pair(qp);
        if (!--left)
            break;
        printf("  next_poll: %d\n", result = ibv_next_poll(cq->ex));
    }
    w.polling = false;
    ibv_end_poll(cq->ex);
    // rdma-core's own tests read a completion this late.
    if (one_in(3))
        read_completion(cq);
    show_changes();
}

void take_events(void) {
    struct ibv_cq *cq;
    struct ibv_async_event event;
    for (void *context; !ibv_get_cq_event(w.channel, &cq, &context); ibv_ack_cq_events(cq, 1)) {
        printf("event on cq%td\n", (struct cq *)context - w.cqs);
        CHECK(((struct cq *)context)->cq == cq);
    }
    for (; !ibv_get_async_event(w.context, &event); ibv_ack_async_event(&event)) {
        printf("event %s\n", ibv_event_type_str(event.event_type));
        for (struct qp *qp = w.qps; qp < w.qps + QPS; qp++)
            qp->broken |= qp->qp == event.element.qp;
    }
}
