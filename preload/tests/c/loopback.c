#include "loopback.h"
#include <sched.h>

enum { MESSAGES = 40, PAGE = 4096 };

void connect_qp(const struct verbs *verbs, struct ibv_qp *qp, uint32_t peer) {
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC};
    struct ibv_qp_attr attr = {.port_num = 1, .ah_attr = {.dlid = 1, .port_num = 1}, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
                               .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ, .max_rd_atomic = 1, .max_dest_rd_atomic = 1,
                               .min_rnr_timer = 1, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
    for (; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!verbs->ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

void exchange(const struct verbs *verbs, void (*midway)(void)) {
    struct ibv_device **devices = verbs->ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct ibv_cq *cq;
    struct ibv_qp *qps[2];
    // A child lacks the pages that are registered, so nothing else may lie in them.
    uint64_t *words = aligned_alloc(PAGE, PAGE);
    CHECK(devices && devices[0] && (context = verbs->ibv_open_device(devices[0])) && (pd = verbs->ibv_alloc_pd(context)));
    verbs->ibv_free_device_list(devices);
    CHECK(mr = verbs->ibv_reg_mr(pd, words, PAGE, IBV_ACCESS_LOCAL_WRITE));
    CHECK(cq = verbs->ibv_create_cq(context, 8, NULL, NULL, 0));
    struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    CHECK((qps[0] = verbs->ibv_create_qp(pd, &attr)) && (qps[1] = verbs->ibv_create_qp(pd, &attr)));
    connect_qp(verbs, qps[0], qps[1]->qp_num), connect_qp(verbs, qps[1], qps[0]->qp_num);

    for (uint64_t n = 1; n <= MESSAGES; n++) {
        struct ibv_sge from = {(uintptr_t)words, 8, mr->lkey}, to = {(uintptr_t)(words + 1), 8, mr->lkey};
        struct ibv_recv_wr receive = {n, NULL, &to, 1}, *bad_receive;
        struct ibv_send_wr send = {.wr_id = n, .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
        struct ibv_wc wc;
        words[0] = n;
        CHECK(!ibv_post_recv(qps[1], &receive, &bad_receive) && !ibv_post_send(qps[0], &send, &bad_send));
        if (midway && n == MESSAGES / 2)
            midway();
        for (int left = 2; left; sched_yield())
            if (ibv_poll_cq(cq, 1, &wc)) {
                CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == n);
                left--;
            }
        CHECK(words[1] == n);
    }
    CHECK(!verbs->ibv_destroy_qp(qps[0]) && !verbs->ibv_destroy_qp(qps[1]) && !verbs->ibv_destroy_cq(cq));
    CHECK(!verbs->ibv_dereg_mr(mr) && !verbs->ibv_dealloc_pd(pd) && !verbs->ibv_close_device(context));
    free(words);
    puts("all messages arrived");
}
