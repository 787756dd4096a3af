// Prints the seconds that it takes to make, connect and destroy COUNT RC QPs.
//
//     many_qps COUNT plain|domains|regions
//
// With `domains` each QP has a thread domain, and with `regions` a CQ and an MR, of its own.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define CHECK(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void connect_to_itself(struct ibv_qp *qp) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num, .ah_attr = {.dlid = 1, .port_num = 1}};
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                         IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    int count = atoi(argv[1]), domains = !strcmp(argv[2], "domains"), regions = !strcmp(argv[2], "regions");
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    CHECK(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    struct ibv_qp **qps = calloc(count, sizeof *qps);
    CHECK(pd && cq && qps);

    double start = now();
    for (int i = 0; i < count; i++) {
        struct ibv_pd *parent = pd;
        if (domains) {
            struct ibv_parent_domain_init_attr attr = {
                .pd = pd, .td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0})};
            CHECK(attr.td && (parent = ibv_alloc_parent_domain(context, &attr)));
        }
        if (regions) {
            // A shared mapping is never merged with its neighbours.
            void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
            CHECK(ibv_reg_mr(pd, page, 4096, IBV_ACCESS_LOCAL_WRITE));
            CHECK(cq = ibv_create_cq(context, 16, NULL, NULL, 0));
        }
        struct ibv_qp_init_attr attr = {
            .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}};
        CHECK(qps[i] = ibv_create_qp(parent, &attr));
        connect_to_itself(qps[i]);
    }
    for (int i = 0; i < count; i++)
        CHECK(!ibv_destroy_qp(qps[i]));
    printf("%f\n", now() - start);
}
