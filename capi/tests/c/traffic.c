/* Requests that succeed. */
#include "suite.h"

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#define SOURCE 0
#define TARGET 4096
#define GRH_BYTES 40

static void fill_source(struct rig *r)
{
    for (int i = 0; i < TARGET; i++)
        r->memory[SOURCE + i] = 1 + i % 251;
}

/* The target must hold the source's first bytes from `offset` on, and no more. It is cleared. */
static void expect_bytes(struct rig *r, size_t offset, uint32_t length)
{
    OK(memcmp(r->memory + TARGET + offset, r->memory + SOURCE, length));
    EQUAL(r->memory[TARGET + offset + length], 0);
    memset(r->memory + TARGET, 0, offset + length);
}

/* Sends or writes `length` bytes to the target, which `qp` receives itself, and checks it all. */
static void deliver(struct rig *r, struct mlx5d_qp *qp, struct mlx5d_send send, uint32_t length,
                    bool in_batch)
{
    bool is_send = send.opcode == MLX5D_WR_SEND || send.opcode == MLX5D_WR_SEND_WITH_IMM;
    bool has_imm = send.opcode == MLX5D_WR_SEND_WITH_IMM || send.opcode == MLX5D_WR_RDMA_WRITE_WITH_IMM;
    uint32_t grh = send.destination ? GRH_BYTES : 0, qpn = describe(qp).qpn;
    struct mlx5d_sge room[] = { range(r, TARGET, 50), range(r, TARGET + 50, 1000) };
    if (is_send || has_imm)
        OK(mlx5d_qp_receive(qp, 1, room, is_send ? 2 : 0));
    send.wr_id = UINT64_MAX - length;
    send.imm_data = htonl(0x01020304);

    /* An empty write fills the batch. */
    struct mlx5d_send batch[] = { request(r, MLX5D_WR_RDMA_WRITE, range(r, 0, 0), 0), send };
    batch[0].flags = 0;
    OK(mlx5d_qp_post_ring(qp, batch + !in_batch, 1 + in_batch));

    for (int left = 1 + (is_send || has_imm); left > 0; left--) {
        struct mlx5d_wc wc = next(r->cq);
        CHECK(wc.status == MLX5D_WC_SUCCESS && wc.qp_num == qpn);
        if (wc.wr_id == send.wr_id) {
            EQUAL(wc.opcode, is_send ? MLX5D_WC_SEND : MLX5D_WC_RDMA_WRITE);
            CHECK(wc.byte_len == length && wc.wc_flags == 0);
            continue;
        }
        EQUAL(wc.opcode, is_send ? MLX5D_WC_RECV : MLX5D_WC_RECV_RDMA_WITH_IMM);
        CHECK(wc.wr_id == 1 && wc.byte_len == grh + length && wc.src_qp == (grh ? qpn : 0));
        EQUAL(wc.wc_flags & MLX5D_WC_WITH_IMM, has_imm ? MLX5D_WC_WITH_IMM : 0);
        EQUAL(ntohl(wc.imm_data), has_imm ? 0x01020304 : 0);
    }
    /* On UC a write completes when it leaves, so its bytes may still be on their way. */
    while (qp != r->qp && memcmp(r->memory + TARGET + grh, r->memory + SOURCE, length) != 0)
        usleep(10);
    expect_bytes(r, grh, length);
}

/* Each length at which the way of storing changes, as one range and as three, inline and not. */
static void deliver_shapes(struct rig *r, struct mlx5d_qp *qp, struct mlx5d_send send, bool in_batch)
{
    static const uint32_t lengths[] = { 0, 1, 3, 4, 7, 8, 9, 12, 13, 128 };
    for (size_t i = 0; i < sizeof(lengths) / sizeof(*lengths); i++) {
        uint32_t length = lengths[i], half = length / 2;
        struct mlx5d_sge list[] = { range(r, SOURCE, half), { 0 }, range(r, half, length - half) };
        send.data = range(r, SOURCE, length);
        send.sg_list = list;
        for (int shape = 0; shape < (i % 3 ? 2 : 4); shape++) {
            send.flags = MLX5D_SEND_SIGNALED | (shape & 1 ? MLX5D_SEND_INLINE : 0);
            send.num_sge = shape & 2 ? 3 : 0;
            deliver(r, qp, send, length, in_batch);
        }
    }
}

CASE(rc_carries_every_message_alone_and_in_a_batch)
{
    fill_source(r);
    for (uint16_t opcode = MLX5D_WR_RDMA_WRITE; opcode <= MLX5D_WR_SEND_WITH_IMM; opcode++)
        for (int in_batch = 0; in_batch < 2; in_batch++)
            deliver_shapes(r, r->qp, request(r, opcode, range(r, 0, 0), TARGET), in_batch);
}

/* The library posts a run of like requests in a loop of its own, which must end where they differ. */
CASE(a_batch_may_change_its_shape_at_any_request)
{
    enum { COUNT = 96 };
    struct mlx5d_send sends[COUNT];
    struct mlx5d_cq *cq;
    struct mlx5d_qp *qp;
    OK(mlx5d_cq_create(r->device, 128, NULL, NULL, &cq));
    OK(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, cq, NULL, NULL, &qp));
    connect_to(qp, qp);
    fill_source(r);

    for (int size = 1; size <= COUNT; size *= COUNT) {
        for (int i = 0; i < COUNT; i++) {
            /* In a Gray code one thing changes at a time. Each shape comes three times. */
            int shape = i / 3 ^ i / 6;
            struct mlx5d_sge data = range(r, SOURCE, shape & 1 ? 8 : 20), room = range(r, TARGET + 32 * i, 32);
            sends[i] = request(r, shape & 2 ? MLX5D_WR_SEND : MLX5D_WR_RDMA_WRITE, data, TARGET + 32 * i);
            sends[i].wr_id = i;
            sends[i].flags = (shape & 4 ? MLX5D_SEND_INLINE : 0) | (shape & 8 ? MLX5D_SEND_SIGNALED : 0) |
                             (shape & 16 ? MLX5D_SEND_FENCE : 0);
            if (shape & 2)
                OK(mlx5d_qp_receive(qp, i, &room, 1));
        }
        for (int i = 0; i < COUNT; i += size)
            OK(mlx5d_qp_post(qp, sends + i, size));
        OK(mlx5d_qp_ring(qp));
        for (int i = 0; i < COUNT; i++) {
            if (sends[i].flags & MLX5D_SEND_SIGNALED)
                EQUAL(next(r->cq).wr_id, i);
            if (sends[i].opcode == MLX5D_WR_SEND)
                EQUAL(success(cq, MLX5D_WC_RECV).wr_id, i);
        }
        OK(mlx5d_qp_drain(qp, r->cq, &(struct mlx5d_wc){ 0 }, 1, PATIENCE_MS));
        for (int i = 0; i < COUNT; i++)
            expect_bytes(r, 32 * i, sends[i].data.length);
    }
    mlx5d_qp_destroy(qp);
    mlx5d_cq_destroy(cq);
}

CASE(uc_carries_messages_and_no_reads)
{
    OPTIONS(qp, options);
    options.recv_sges = 2;
    options.scatter_to_cqe = 1;
    struct mlx5d_qp *qp = make_qp(r, MLX5D_UC, &options);
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_UC), 1);
    fill_source(r);
    for (uint16_t opcode = MLX5D_WR_RDMA_WRITE; opcode <= MLX5D_WR_SEND_WITH_IMM; opcode++)
        for (int in_batch = 0; in_batch < 2; in_batch++)
            deliver(r, qp, request(r, opcode, range(r, SOURCE, 20), TARGET), 20, in_batch);
    for (uint16_t opcode = MLX5D_WR_RDMA_READ; opcode <= MLX5D_WR_ATOMIC_FETCH_AND_ADD; opcode++) {
        struct mlx5d_send send = request(r, opcode, range(r, 0, 8), TARGET);
        REFUSED(mlx5d_qp_post(qp, &send, 1), UNSUPPORTED, "use RC or DC");
    }
    mlx5d_qp_destroy(qp);
}

CASE(ud_carries_datagrams_to_a_destination)
{
    struct mlx5d_address address;
    struct mlx5d_port_info port;
    struct mlx5d_destination *destination;
    OPTIONS(qp, options);
    options.send_sges = options.recv_sges = 3;
    options.max_inline = 128;
    options.qkey = 0x1234;
    options.mtu = 512;
    struct mlx5d_qp *qp = make_qp(r, MLX5D_UD, &options);
    OK(mlx5d_port_query(r->device, 1, &port, sizeof(port)));
    OK(mlx5d_qp_address(qp, &address));
    CHECK(address.qkey == 0x1234 && address.mtu == 512 && address.lid == port.lid);
    REFUSED(mlx5d_qp_connect(qp, &address), INVALID, "make a destination");
    OK(mlx5d_destination_create(qp, &address, &destination));
    CHECK(mlx5d_destination_raw(destination));

    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, SOURCE, 513), 0);
    REFUSED(mlx5d_qp_post(qp, &send, 1), INVALID, "`destination`");
    send.destination = destination;
    REFUSED(mlx5d_qp_post(qp, &send, 1), MESSAGE_TOO_LONG, "MTU of 512");
    send.opcode = MLX5D_WR_RDMA_WRITE;
    REFUSED(mlx5d_qp_post(qp, &send, 1), UNSUPPORTED, "use RC or DC");
    fill_source(r);
    for (send.opcode = MLX5D_WR_SEND; send.opcode <= MLX5D_WR_SEND_WITH_IMM; send.opcode++)
        deliver_shapes(r, qp, send, false);

    /* A batch, whose destination goes before it has left. */
    send.opcode = MLX5D_WR_SEND, send.flags = 0, send.data.length = 8;
    struct mlx5d_recv recvs[] = { { 0, range(r, TARGET, 48) }, { 1, range(r, TARGET + 48, 48) } };
    EQUAL(mlx5d_qp_refill(qp, recvs, 2), 2);
    OK(mlx5d_qp_post(qp, (struct mlx5d_send[]){ send, send }, 2));
    mlx5d_destination_destroy(destination);
    OK(mlx5d_qp_ring(qp));
    for (uint64_t id = 0; id < 2; id++) {
        struct mlx5d_wc wc = success(r->cq, MLX5D_WC_RECV);
        CHECK(wc.wr_id == id && (port.ethernet || wc.slid == port.lid));
        EQUAL(wc.wc_flags, port.ethernet ? MLX5D_WC_GRH : 0);
    }
    mlx5d_qp_destroy(qp);
}

CASE(a_multicast_reaches_a_qp_while_it_is_attached)
{
    struct mlx5d_address group = {
        .gid = { 0xff, 0x0e, [15] = 1 }, .lid = 0xc001, .qpn = MLX5D_MULTICAST_QPN, .qkey = 7, .mtu = 256,
    };
    struct mlx5d_destination *destination;
    OPTIONS(qp, options);
    options.qkey = group.qkey;
    struct mlx5d_qp *qp = make_qp(r, MLX5D_UD, &options);
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_MULTICAST), 1);
    REFUSED(mlx5d_qp_attach_multicast(r->qp, &group), INVALID, "only a UD QP");
    REFUSED(mlx5d_qp_attach_multicast(qp, NULL), INVALID, "`group`");
    OK(mlx5d_qp_attach_multicast(qp, &group));
    OK(mlx5d_destination_create(qp, &group, &destination));

    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, SOURCE, 8), 0);
    send.destination = destination, send.flags = 0;
    EQUAL(mlx5d_qp_refill(qp, &(struct mlx5d_recv){ 0, range(r, TARGET, 48) }, 1), 1);
    OK(mlx5d_qp_post(qp, &send, 1));
    OK(mlx5d_qp_ring(qp));
    EQUAL(success(r->cq, MLX5D_WC_RECV).wc_flags, MLX5D_WC_GRH);
    OK(mlx5d_qp_detach_multicast(qp, &group));
    REFUSED(mlx5d_qp_detach_multicast(qp, &group), INVALID, "not attached");
    mlx5d_destination_destroy(destination);
    mlx5d_qp_destroy(qp);
}

CASE(an_implicit_mr_reaches_memory_that_was_never_registered)
{
    struct mlx5d_mr *all;
    char text[] = "on the stack";
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_ON_DEMAND_PAGING), 1);
    OK(mlx5d_mr_register(r->pd, NULL, SIZE_MAX, 0, MLX5D_ACCESS_ON_DEMAND, &all));
    OK(mlx5d_mr_prefetch(all, (uintptr_t)text, sizeof(text)));
    REFUSED(mlx5d_mr_prefetch(all, SIZE_MAX, 2), INVALID, "overflows");
    REFUSED(mlx5d_mr_prefetch(r->mr, 0, 8), INVALID, "pinned");

    struct mlx5d_sge data = { (uintptr_t)text, sizeof(text), mlx5d_mr_lkey(all) };
    struct mlx5d_send send = request(r, MLX5D_WR_RDMA_WRITE, data, TARGET);
    OK(mlx5d_qp_post(r->qp, &send, 1));
    OK(mlx5d_qp_ring(r->qp));
    success(r->cq, MLX5D_WC_RDMA_WRITE);
    OK(memcmp(r->memory + TARGET, text, sizeof(text)));
    mlx5d_mr_deregister(all);
}

/* Runs a READ and both atomics as one batch. */
static void fetch(struct rig *r, struct mlx5d_qp *qp, const struct mlx5d_destination *destination)
{
    uint64_t *words = (uint64_t *)(r->memory + 2 * TARGET);
    struct mlx5d_sge halves[] = { range(r, TARGET, 100), range(r, TARGET + 100, 200) };
    struct mlx5d_send sends[] = {
        request(r, MLX5D_WR_RDMA_READ, range(r, 0, 0), SOURCE),
        request(r, MLX5D_WR_ATOMIC_FETCH_AND_ADD, range(r, 2 * TARGET + 8, 8), 2 * TARGET),
        request(r, MLX5D_WR_ATOMIC_CMP_AND_SWP, range(r, 2 * TARGET + 16, 8), 2 * TARGET),
    };
    sends[0].sg_list = halves, sends[0].num_sge = 2;
    sends[1].compare_add = 2;
    sends[2].compare_add = 42, sends[2].swap = 7, sends[2].flags |= MLX5D_SEND_FENCE;
    for (int i = 0; i < 3; i++)
        sends[i].destination = destination;
    words[0] = 40;
    OK(mlx5d_qp_post_ring(qp, sends, 3));
    EQUAL(success(r->cq, MLX5D_WC_RDMA_READ).byte_len, 300);
    success(r->cq, MLX5D_WC_FETCH_ADD);
    success(r->cq, MLX5D_WC_COMP_SWAP);
    expect_bytes(r, 0, 300);
    CHECK(words[0] == 7 && words[1] == 40 && words[2] == 42);
}

CASE(rc_reads_and_runs_atomics)
{
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_ATOMICS), 1);
    fill_source(r);
    fetch(r, r->qp, NULL);
}

SPECIAL(atomics_are_refused)
{
    struct mlx5d_send send = request(r, MLX5D_WR_ATOMIC_FETCH_AND_ADD, range(r, 0, 8), TARGET);
    REFUSED(mlx5d_qp_post(r->qp, &send, 1), UNSUPPORTED, "only the Rust API");
}

CASE(an_srq_serves_its_qps_in_another_cq)
{
    struct mlx5d_cq *cq;
    struct mlx5d_srq *srq;
    struct mlx5d_qp *qps[2];
    OPTIONS(srq, options);
    options.depth = options.sges = 2;
    OK(mlx5d_cq_create(r->device, 2, NULL, NULL, &cq));
    OK(mlx5d_srq_create(r->pd, cq, &options, &srq));
    CHECK(mlx5d_srq_raw(srq));
    struct mlx5d_sge list[] = { range(r, TARGET, 3), range(r, TARGET + 3, 61), { 0 } };
    struct mlx5d_recv recvs[] = { { 1, range(r, TARGET, 64) }, { 2, range(r, TARGET, 64) } };
    REFUSED(mlx5d_srq_receive(srq, 0, list, 3), TOO_MANY_SGES, "limit of 2");
    OK(mlx5d_srq_receive(srq, 0, list, 2));
    EQUAL(mlx5d_srq_refill(srq, recvs, 2), 1);
    REFUSED(mlx5d_srq_receive(srq, 0, list, 2), FULL, "full");

    fill_source(r);
    struct mlx5d_send send = request(r, MLX5D_WR_SEND, range(r, SOURCE, 64), 0);
    for (uint64_t i = 0; i < 2; i++) {
        OK(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, srq, NULL, &qps[i]));
        connect_to(qps[i], qps[i]);
        REFUSED(mlx5d_qp_receive(qps[i], 0, NULL, 0), UNSUPPORTED, "SRQ");
        OK(mlx5d_qp_post_ring(qps[i], &send, 1));
        success(r->cq, MLX5D_WC_SEND);
        struct mlx5d_wc wc = success(cq, MLX5D_WC_RECV);
        CHECK(wc.wr_id == i && wc.qp_num == describe(qps[i]).qpn);
        expect_bytes(r, 0, 64);
    }
    EQUAL(mlx5d_srq_refill(srq, recvs + 1, 1), 1);
    mlx5d_srq_destroy(srq);
    mlx5d_qp_destroy(qps[0]);
    mlx5d_qp_destroy(qps[1]);
    struct mlx5d_wc wc = next(cq);
    CHECK(wc.wr_id == 2 && wc.status == MLX5D_WC_WR_FLUSH_ERR && wc.qp_num == 0);
    mlx5d_cq_destroy(cq);
}

SPECIAL(a_bond_has_no_dc)
{
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_DC), 0);
}

CASE(dc_works_on_the_direct_back_end_alone)
{
    struct mlx5d_srq *srq;
    struct mlx5d_dct *dct;
    struct mlx5d_qp *qp;
    struct mlx5d_address address;
    struct mlx5d_destination *destination;
    OPTIONS(qp, options);
    options.send_sges = 2;
    options.dc_key = 0xfeed00000001;
    OK(mlx5d_srq_create(r->pd, r->cq, NULL, &srq));
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_DC), r->is_direct);
    if (!r->is_direct) {
        REFUSED(mlx5d_dct_create(r->pd, srq, NULL, &dct), UNSUPPORTED, "DC");
        REFUSED(mlx5d_qp_create(r->pd, MLX5D_DC, r->cq, NULL, NULL, NULL, &qp), UNSUPPORTED, "DC");
        mlx5d_srq_destroy(srq);
        return;
    }
    OK(mlx5d_dct_create(r->pd, srq, &options, &dct));
    OK(mlx5d_dct_address(dct, &address));
    CHECK(mlx5d_dct_raw(dct) && address.dc_key == options.dc_key);
    EQUAL(mlx5d_dct_data_in_order(dct, MLX5D_WR_SEND) & ~MLX5D_IN_ORDER_ALIGNED_128_BYTES,
          ibv_query_qp_data_in_order(mlx5d_dct_raw(dct), IBV_WR_SEND, 0));
    qp = make_qp(r, MLX5D_DC, &options);
    OK(mlx5d_destination_create(qp, &address, &destination));
    fill_source(r);
    fetch(r, qp, destination);

    struct mlx5d_send send = request(r, MLX5D_WR_RDMA_WRITE, range(r, SOURCE, 9), TARGET);
    REFUSED(mlx5d_qp_post(qp, &send, 1), INVALID, "`destination`");
    send.destination = destination;
    OK(mlx5d_qp_post_ring(qp, &send, 1));
    success(r->cq, MLX5D_WC_RDMA_WRITE);
    expect_bytes(r, 0, 9);

    struct mlx5d_sge room = range(r, TARGET, 64);
    OK(mlx5d_srq_receive(srq, 5, &room, 1));
    send.opcode = MLX5D_WR_SEND, send.flags = MLX5D_SEND_INLINE;
    OK(mlx5d_qp_post_ring(qp, &send, 1));
    EQUAL(success(r->cq, MLX5D_WC_RECV).wr_id, 5);
    expect_bytes(r, 0, 9);

    struct mlx5d_qp *ud = make_qp(r, MLX5D_UD, NULL);
    REFUSED(mlx5d_qp_post(ud, &send, 1), INVALID, "a UD QP has made");
    mlx5d_qp_destroy(ud);
    mlx5d_destination_destroy(destination);
    mlx5d_qp_destroy(qp);
    mlx5d_dct_destroy(dct);
    mlx5d_srq_destroy(srq);
}

/* On the emulator a memfd stands in for one. */
CASE(a_dmabuf_is_written_at_its_iova)
{
    struct mlx5d_mr *mr;
    char copy[16];
    const uint64_t iova = 0xffff000000010000; /* too high for the library's short cuts */
    int fd = memfd_create("dmabuf", 0);
    OK(ftruncate(fd, 8192));
    EQUAL(mlx5d_device_has(r->device, MLX5D_CAP_DMABUF), 1);
    uint32_t access = MLX5D_ACCESS_REMOTE_WRITE | MLX5D_ACCESS_RELAXED_ORDERING;
    OK(mlx5d_mr_register_dmabuf(r->pd, fd, 4096, 4096, iova, access, &mr));

    fill_source(r);
    struct mlx5d_send send = request(r, MLX5D_WR_RDMA_WRITE, range(r, SOURCE, 16), 0);
    send.remote_addr = iova + 8, send.rkey = mlx5d_mr_rkey(mr);
    OK(mlx5d_qp_post_ring(r->qp, &send, 1));
    success(r->cq, MLX5D_WC_RDMA_WRITE);
    EQUAL(pread(fd, copy, 16, 4096 + 8), 16);
    OK(memcmp(copy, r->memory + SOURCE, 16));
    mlx5d_mr_deregister(mr);
    close(fd);
}

CASE(a_read_only_mapping_is_read_and_sent)
{
    struct mlx5d_mr *mr;
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const uint64_t iova = (uintptr_t)strcpy(page, "constant");
    OK(mprotect(page, 4096, PROT_READ));
    CHECK(mlx5d_mr_register(r->pd, page, 4096, iova, MLX5D_ACCESS_LOCAL_WRITE, &mr) < 0);
    CHECK(strstr(mlx5d_last_error(), "writable"));
    OK(mlx5d_mr_register(r->pd, page, 4096, iova, MLX5D_ACCESS_REMOTE_READ, &mr));

    struct mlx5d_sge source = { iova, 8, mlx5d_mr_lkey(mr) };
    struct mlx5d_send both[] = { request(r, MLX5D_WR_RDMA_READ, range(r, 0, 8), 0),
                                 request(r, MLX5D_WR_RDMA_WRITE, source, 8) };
    both[0].remote_addr = iova, both[0].rkey = mlx5d_mr_rkey(mr);
    OK(mlx5d_qp_post_ring(r->qp, both, 2));
    success(r->cq, MLX5D_WC_RDMA_READ);
    success(r->cq, MLX5D_WC_RDMA_WRITE);
    OK(memcmp(r->memory, "constantconstant", 16));
    mlx5d_mr_deregister(mr);
    OK(munmap(page, 4096));
}

CASE(the_order_of_data_is_that_which_verbs_reports)
{
    int bits = mlx5d_qp_data_in_order(r->qp, MLX5D_WR_RDMA_WRITE);
    EQUAL(bits & ~MLX5D_IN_ORDER_ALIGNED_128_BYTES,
          ibv_query_qp_data_in_order(mlx5d_qp_raw(r->qp), IBV_WR_RDMA_WRITE, 0));
    REFUSED(mlx5d_qp_data_in_order(r->qp, MLX5D_WR_ATOMIC_CMP_AND_SWP), INVALID, "opcode");
    REFUSED(mlx5d_qp_data_in_order(NULL, MLX5D_WR_SEND), INVALID, "qp");
}
