/* Arguments that are null, out of range, or of another revision. */
#include "suite.h"

#include <pthread.h>

#define NO(call, name) REFUSED(call, INVALID, "`" name "` is null")

CASE(null_is_refused_in_making_handles)
{
    struct rig out = { 0 };
    struct mlx5d_srq *srq = NULL;
    struct mlx5d_dct *dct = NULL;
    struct mlx5d_destination *destination = NULL;
    struct mlx5d_address address;
    OK(mlx5d_qp_address(r->qp, &address));

    NO(mlx5d_device_open(NULL, 0, NULL), "out");
    NO(mlx5d_device_adopt(NULL, 0, &out.device), "ibv_context");
    NO(mlx5d_pd_create(NULL, &out.pd), "device");
    NO(mlx5d_pd_create(r->device, NULL), "out");
    NO(mlx5d_pd_adopt(NULL, r->device, &out.pd), "ibv_pd");
    NO(mlx5d_pd_adopt(mlx5d_pd_raw(r->pd), NULL, &out.pd), "device");
    NO(mlx5d_mr_register(NULL, r->memory, 1, 0, 0, &out.mr), "pd");
    NO(mlx5d_mr_register(r->pd, NULL, 1, 0, 0, &out.mr), "addr");
    NO(mlx5d_mr_register_dmabuf(NULL, 0, 0, 1, 0, 0, &out.mr), "pd");
    NO(mlx5d_channel_create(NULL, &out.channel), "device");
    NO(mlx5d_channel_adopt(NULL, r->device, &out.channel), "ibv_comp_channel");
    NO(mlx5d_channel_adopt(mlx5d_channel_raw(r->channel), NULL, &out.channel), "device");
    NO(mlx5d_cq_create(NULL, 1, NULL, NULL, &out.cq), "device");
    NO(mlx5d_cq_adopt(NULL, r->device, NULL, NULL, &out.cq), "ibv_cq");
    NO(mlx5d_srq_create(NULL, r->cq, NULL, &srq), "pd");
    NO(mlx5d_srq_create(r->pd, NULL, NULL, &srq), "cq");
    NO(mlx5d_srq_adopt(NULL, r->pd, r->cq, NULL, &srq), "ibv_srq");
    NO(mlx5d_qp_create(NULL, MLX5D_RC, r->cq, NULL, NULL, NULL, &out.qp), "pd");
    NO(mlx5d_qp_create(r->pd, MLX5D_RC, NULL, NULL, NULL, NULL, &out.qp), "send_cq");
    NO(mlx5d_qp_adopt(NULL, r->pd, MLX5D_RC, r->cq, NULL, NULL, NULL, &out.qp), "ibv_qp");
    NO(mlx5d_dct_create(NULL, NULL, NULL, &dct), "pd");
    NO(mlx5d_dct_create(r->pd, NULL, NULL, &dct), "srq");
    NO(mlx5d_destination_create(NULL, &address, &destination), "qp");
    NO(mlx5d_destination_create(r->qp, NULL, &destination), "peer");
    CHECK(!out.device && !out.pd && !out.mr && !out.channel && !out.cq && !out.qp);
    CHECK(!srq && !dct && !destination);
}

CASE(null_is_refused_in_using_handles)
{
    struct mlx5d_device_info device;
    struct mlx5d_port_info port;
    struct mlx5d_qp_info qp;
    struct mlx5d_queue_counters queue;
    struct mlx5d_poll_counters polls;
    struct mlx5d_event event;
    struct mlx5d_address address;
    struct mlx5d_wc wc;
    struct mlx5d_send send = { 0 };
    char bytes[MLX5D_ADDRESS_BYTES];
    OK(mlx5d_qp_address(r->qp, &address));

    NO(mlx5d_options_init(NULL, 12), "options");
    NO(mlx5d_device_list(NULL, 1), "names");
    NO(mlx5d_device_query(NULL, &device, sizeof(device)), "device");
    NO(mlx5d_device_query(r->device, NULL, sizeof(device)), "info");
    NO(mlx5d_port_query(NULL, 1, &port, sizeof(port)), "device");
    NO(mlx5d_device_has(NULL, MLX5D_CAP_UC), "device");
    NO(mlx5d_device_next_event(NULL, 0, &event), "device");
    NO(mlx5d_device_next_event(r->device, 0, NULL), "event");
    NO(mlx5d_device_event_fd(NULL), "device");
    NO(mlx5d_address_to_bytes(NULL, bytes, sizeof(bytes)), "address");
    NO(mlx5d_address_to_bytes(&address, NULL, sizeof(bytes)), "bytes");
    NO(mlx5d_address_from_bytes(NULL, 1, &address), "bytes");
    NO(mlx5d_address_from_bytes(bytes, 0, NULL), "address");
    NO(mlx5d_cq_poll(NULL, &wc, 1), "cq");
    NO(mlx5d_cq_poll(r->cq, NULL, 1), "wc");
    NO(mlx5d_cq_arm(NULL, MLX5D_WAKE_ANY), "cq");
    NO(mlx5d_channel_wait(NULL, &r->cq, 1, MLX5D_WAKE_ANY, 0), "channel");
    NO(mlx5d_channel_wait(r->channel, NULL, 1, MLX5D_WAKE_ANY, 0), "cqs");
    NO(mlx5d_channel_wait(r->channel, &(struct mlx5d_cq *){ NULL }, 1, MLX5D_WAKE_ANY, 0), "cq");
    NO(mlx5d_channel_fd(NULL), "channel");
    NO(mlx5d_channel_acknowledge(NULL), "channel");
    NO(mlx5d_qp_query(NULL, &qp, sizeof(qp)), "qp");
    NO(mlx5d_qp_address(NULL, &address), "qp");
    NO(mlx5d_qp_address(r->qp, NULL), "address");
    NO(mlx5d_qp_connect(NULL, &address), "qp");
    NO(mlx5d_qp_connect(r->qp, NULL), "peer");
    NO(mlx5d_qp_check(NULL), "qp");
    NO(mlx5d_qp_abort(NULL), "qp");
    NO(mlx5d_qp_reset(NULL), "qp");
    NO(mlx5d_qp_signal_tail(NULL), "qp");
    NO(mlx5d_qp_drain(NULL, r->cq, &wc, 1, 0), "qp");
    NO(mlx5d_qp_drain(r->qp, NULL, &wc, 1, 0), "cq");
    NO(mlx5d_qp_drain(r->qp, r->cq, NULL, 1, 0), "wc");
    NO(mlx5d_qp_post(NULL, &send, 1), "qp");
    NO(mlx5d_qp_post(r->qp, NULL, 1), "sends");
    NO(mlx5d_qp_post_ring(NULL, &send, 1), "qp");
    NO(mlx5d_qp_post_ring(r->qp, NULL, 2), "sends");
    NO(mlx5d_qp_ring(NULL), "qp");
    NO(mlx5d_qp_send_free(NULL), "qp");
    NO(mlx5d_qp_receive(NULL, 0, NULL, 0), "qp");
    NO(mlx5d_qp_receive(r->qp, 0, NULL, 1), "sg_list");
    NO(mlx5d_qp_refill(NULL, NULL, 0), "qp");
    NO(mlx5d_qp_refill(r->qp, NULL, 1), "recvs");
    NO(mlx5d_srq_receive(NULL, 0, NULL, 0), "srq");
    NO(mlx5d_srq_refill(NULL, NULL, 0), "srq");
    NO(mlx5d_dct_address(NULL, &address), "dct");
    NO(mlx5d_qp_send_counters(NULL, &queue, sizeof(queue)), "qp");
    NO(mlx5d_qp_send_counters(r->qp, NULL, sizeof(queue)), "counters");
    NO(mlx5d_qp_recv_counters(NULL, &queue, sizeof(queue)), "qp");
    NO(mlx5d_srq_counters(NULL, &queue, sizeof(queue)), "srq");
    NO(mlx5d_cq_counters(NULL, &polls, sizeof(polls)), "cq");
    NO(mlx5d_cq_counters(r->cq, NULL, sizeof(polls)), "counters");
}

CASE(null_is_harmless_where_the_header_says_so)
{
    mlx5d_device_close(NULL);
    mlx5d_pd_destroy(NULL);
    mlx5d_mr_deregister(NULL);
    mlx5d_channel_destroy(NULL);
    mlx5d_cq_destroy(NULL);
    mlx5d_srq_destroy(NULL);
    mlx5d_qp_destroy(NULL);
    mlx5d_dct_destroy(NULL);
    mlx5d_destination_destroy(NULL);
    CHECK(!mlx5d_device_raw(NULL) && !mlx5d_pd_raw(NULL) && !mlx5d_mr_raw(NULL));
    CHECK(!mlx5d_channel_raw(NULL) && !mlx5d_cq_raw(NULL) && !mlx5d_srq_raw(NULL));
    CHECK(!mlx5d_qp_raw(NULL) && !mlx5d_dct_raw(NULL) && !mlx5d_destination_raw(NULL));
    CHECK(!mlx5d_mr_lkey(NULL) && !mlx5d_mr_rkey(NULL));
    OK(mlx5d_qp_post_ring(r->qp, NULL, 0));
    OK(mlx5d_qp_refill(r->qp, NULL, 0));
    OK(mlx5d_cq_poll(r->cq, NULL, 0));
}

CASE(a_negative_count_is_refused)
{
    struct mlx5d_wc wc;
    REFUSED(mlx5d_cq_poll(r->cq, &wc, -1), INVALID, "INT_MAX");
    REFUSED(mlx5d_qp_post(r->qp, &(struct mlx5d_send){ 0 }, -1), INVALID, "INT_MAX");
    REFUSED(mlx5d_qp_refill(r->qp, &(struct mlx5d_recv){ 0 }, -1), INVALID, "INT_MAX");
    REFUSED(mlx5d_qp_receive(r->qp, 0, &(struct mlx5d_sge){ 0 }, -1), INVALID, "INT_MAX");
    REFUSED(mlx5d_channel_wait(r->channel, &r->cq, -1, MLX5D_WAKE_ANY, 0), INVALID, "INT_MAX");
}

#define BAD_QP_OPTION(transport, field, value, code, words)                                   \
    do {                                                                                      \
        OPTIONS(qp, o);                                                                       \
        o.field = value;                                                                      \
        REFUSED(mlx5d_qp_create(r->pd, transport, r->cq, NULL, NULL, &o, &out.qp), code, words); \
    } while (0)

CASE(bad_settings_are_refused)
{
    struct rig out;
    struct mlx5d_srq *srq;
    struct mlx5d_port_info port;
    struct mlx5d_wc wc;
    uintptr_t iova = (uintptr_t)r->memory;

    REFUSED(mlx5d_device_open("nonesuch", 0, &out.device), NOT_FOUND, "nonesuch");
    REFUSED(mlx5d_device_open(NULL, 3, &out.device), INVALID, "MLX5D_BACKEND_");
    REFUSED(mlx5d_port_query(r->device, 2, &port, sizeof(port)), NOT_FOUND, "port 2");
    REFUSED(mlx5d_port_query(r->device, 257, &port, sizeof(port)), INVALID, "at most 255");
    REFUSED(mlx5d_mr_register(r->pd, r->memory, 0, iova, 0, &out.mr), INVALID, "0 bytes");
    REFUSED(mlx5d_mr_register(r->pd, r->memory, -1, iova, 0, &out.mr), LIMIT, "length");
    REFUSED(mlx5d_mr_register(r->pd, r->memory, 1, iova + 1, 0, &out.mr), INVALID, "offsets");
    REFUSED(mlx5d_mr_register(r->pd, r->memory, 1, iova, 16, &out.mr), INVALID, "MLX5D_ACCESS_");
    REFUSED(mlx5d_mr_register_dmabuf(r->pd, -1, 0, 1, 0, 0, &out.mr), INVALID, "no descriptor");
    REFUSED(mlx5d_cq_create(r->device, 0, NULL, NULL, &out.cq), INVALID, "at least one");
    REFUSED(mlx5d_cq_create(r->device, -1, NULL, NULL, &out.cq), LIMIT, "at most");
    REFUSED(mlx5d_cq_arm(r->cq, 2), INVALID, "MLX5D_WAKE_");
    REFUSED(mlx5d_qp_create(r->pd, 0, r->cq, NULL, NULL, NULL, &out.qp), INVALID, "`transport`");
    REFUSED(mlx5d_qp_drain(r->qp, r->cq, &wc, 0, 0), INVALID, "`max` is 0");

    OPTIONS(cq, cq);
    cq.cqe_size = 96;
    REFUSED(mlx5d_cq_create(r->device, 1, NULL, &cq, &out.cq), INVALID, "64 or 128");
    cq.cqe_size = 64, cq.unchecked = 2;
    REFUSED(mlx5d_cq_create(r->device, 1, NULL, &cq, &out.cq), INVALID, "`unchecked` is 2");
    cq.unchecked = cq.credits = 1;
    REFUSED(mlx5d_cq_create(r->device, 1, NULL, &cq, &out.cq), INVALID, "only one of");
    OPTIONS(srq, deep);
    deep.depth = 1u << 31;
    REFUSED(mlx5d_srq_create(r->pd, r->cq, &deep, &srq), LIMIT, "at most");

    BAD_QP_OPTION(MLX5D_RC, send_depth, 0, INVALID, "send_depth");
    BAD_QP_OPTION(MLX5D_RC, send_depth, 4096, LIMIT, "CQ");
    BAD_QP_OPTION(MLX5D_RC, recv_depth, 1u << 31, LIMIT, "recv_depth");
    BAD_QP_OPTION(MLX5D_RC, send_sges, 1000, LIMIT, "send_sges");
    BAD_QP_OPTION(MLX5D_RC, recv_sges, 1000, LIMIT, "recv_sges");
    BAD_QP_OPTION(MLX5D_RC, max_inline, 1u << 31, LIMIT, "max_inline");
    BAD_QP_OPTION(MLX5D_RC, blueflame, 2, INVALID, "0 or 1");
    BAD_QP_OPTION(MLX5D_RC, scatter_to_cqe, 2, INVALID, "0 or 1");
    BAD_QP_OPTION(MLX5D_RC, psn, 1 << 24, LIMIT, "psn");
    BAD_QP_OPTION(MLX5D_RC, ack_timeout, 32, LIMIT, "ack_timeout");
    BAD_QP_OPTION(MLX5D_RC, retries, 263, INVALID, "`retries` is 263");
    BAD_QP_OPTION(MLX5D_RC, rnr_retries, 8, LIMIT, "rnr_retries");
    BAD_QP_OPTION(MLX5D_RC, rnr_timer, 32, LIMIT, "rnr_timer");
    BAD_QP_OPTION(MLX5D_RC, read_depth, 0, INVALID, "read_depth");
    BAD_QP_OPTION(MLX5D_UD, port, 2, NOT_FOUND, "port 2");
    BAD_QP_OPTION(MLX5D_UD, gid_index, 200, NOT_FOUND, "index 200");
    BAD_QP_OPTION(MLX5D_UD, mtu, 1500, INVALID, "256, 512");
    BAD_QP_OPTION(MLX5D_UC, service_level, 16, LIMIT, "service level");
    BAD_QP_OPTION(MLX5D_UC, traffic_class, 256, INVALID, "traffic_class");
    BAD_QP_OPTION(MLX5D_UC, hop_limit, 256, INVALID, "hop_limit");
    BAD_QP_OPTION(MLX5D_UC, flow_label, 1 << 20, LIMIT, "flow label");
    BAD_QP_OPTION(MLX5D_UC, path_bits, 128, LIMIT, "path_bits");
    BAD_QP_OPTION(MLX5D_UC, pkey_index, 60000, LIMIT, "P_Key");

    OK(mlx5d_cq_create(r->device, 1, NULL, NULL, &out.cq));
    REFUSED(mlx5d_cq_arm(out.cq, MLX5D_WAKE_ANY), INVALID, "no channel");
    REFUSED(mlx5d_channel_wait(r->channel, &out.cq, 1, MLX5D_WAKE_ANY, 0), INVALID, "not on this");
    REFUSED(mlx5d_qp_drain(r->qp, out.cq, &wc, 1, 0), INVALID, "sends complete in");
    mlx5d_cq_destroy(out.cq);
}

CASE(a_program_may_be_newer_than_the_library)
{
    struct {
        struct mlx5d_qp_options known;
        uint64_t added;
    } options;
    struct {
        struct mlx5d_qp_info known;
        uint32_t added;
    } info = { .added = 1 };
    struct mlx5d_qp *qp;

    OK(mlx5d_options_init(&options, sizeof(options)));
    options.known.send_depth = 5;
    qp = make_qp(r, MLX5D_RC, &options.known);
    OK(mlx5d_qp_query(qp, &info.known, sizeof(info)));
    CHECK(info.known.send_depth == 5 && info.known.recv_depth == 128 && info.added == 0);
    mlx5d_qp_destroy(qp);

    options.added = 0;
    REFUSED(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, NULL, &options.known, &qp), UNSUPPORTED,
            "upgrade");
}

CASE(a_program_of_the_first_revision_gets_a_checked_cq)
{
    struct mlx5d_cq *cq;
    struct mlx5d_qp *qp;
    /* What follows its shorter struct must not be taken for an option. */
    struct mlx5d_cq_options options = { .unchecked = 1 };
    OK(mlx5d_options_init(&options, offsetof(struct mlx5d_cq_options, unchecked)));
    OK(mlx5d_cq_create(r->device, 1, NULL, &options, &cq));
    REFUSED(mlx5d_qp_create(r->pd, MLX5D_RC, cq, NULL, NULL, NULL, &qp), LIMIT, "CQ");
    mlx5d_cq_destroy(cq);
}

CASE(a_wrong_size_is_refused)
{
    struct mlx5d_qp_options options = { .send_depth = 5 };
    struct mlx5d_qp_info info;
    struct mlx5d_qp *qp;
    REFUSED(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, NULL, &options, &qp), INVALID,
            "mlx5d_options_init");
    OK(mlx5d_options_init(&options, sizeof(struct mlx5d_cq_options)));
    REFUSED(mlx5d_qp_create(r->pd, MLX5D_RC, r->cq, NULL, NULL, &options, &qp), INVALID, "sizeof");
    REFUSED(mlx5d_options_init(&options, sizeof(void *)), INVALID, "sizeof");
    REFUSED(mlx5d_options_init(&options, -1), INVALID, "sizeof");
    REFUSED(mlx5d_qp_query(r->qp, &info, sizeof(void *)), INVALID, "sizeof(*info)");
    struct mlx5d_poll_counters polls;
    REFUSED(mlx5d_cq_counters(r->cq, &polls, sizeof(void *)), INVALID, "sizeof(*counters)");
}

CASE(addresses_cross_as_bytes_and_bad_ones_are_refused)
{
    struct mlx5d_address address, copy;
    struct mlx5d_destination *destination;
    char bytes[MLX5D_ADDRESS_BYTES];
    OK(mlx5d_qp_address(r->qp, &address));
    address.dc_key = 0x0123456789abcdef;
    int size = mlx5d_address_to_bytes(&address, bytes, sizeof(bytes));
    CHECK(size > 0);
    OK(mlx5d_address_from_bytes(bytes, size, &copy));
    OK(memcmp(&address, &copy, sizeof(copy)));

    REFUSED(mlx5d_address_to_bytes(&address, bytes, size - 1), INVALID, "needs");
    REFUSED(mlx5d_address_from_bytes(bytes, size - 1, &copy), INVALID, "address");
    bytes[size / 2] ^= 1;
    REFUSED(mlx5d_address_from_bytes(bytes, size, &copy), INVALID, "address");
    REFUSED(mlx5d_qp_connect(r->qp, &address), WRONG_STATE, "connected");
    REFUSED(mlx5d_destination_create(r->qp, &address, &destination), INVALID, "connect it");

    copy.qpn = 1 << 24;
    REFUSED(mlx5d_qp_connect(r->qp, &copy), INVALID, "24 bits");
    copy = address, copy.mtu = 0;
    REFUSED(mlx5d_qp_connect(r->qp, &copy), INVALID, "`mtu`");
    copy = address, copy.reserved[2] = 1;
    REFUSED(mlx5d_qp_connect(r->qp, &copy), INVALID, "`reserved`");
}

static void *fail_elsewhere(void *unused)
{
    OK(strcmp(mlx5d_last_error(), ""));
    NO(mlx5d_channel_fd(NULL), "channel");
    return unused;
}

CASE(each_thread_has_its_own_message)
{
    pthread_t thread;
    NO(mlx5d_qp_ring(NULL), "qp");
    const char *message = mlx5d_last_error();
    OK(pthread_create(&thread, NULL, fail_elsewhere, NULL));
    OK(pthread_join(thread, NULL));
    OK(mlx5d_qp_ring(r->qp));
    OK(strcmp(message, "`qp` is null"));
    CHECK(mlx5d_last_error() == message);
}

CASE(each_code_has_its_own_words)
{
    for (int code = 0; code >= MLX5D_ERR_INTERNAL; code--)
        for (int other = code - 1; other >= MLX5D_ERR_INTERNAL - 1; other--)
            CHECK(strcmp(mlx5d_strerror(code), mlx5d_strerror(other)) != 0);
    OK(strcmp(mlx5d_strerror(INT32_MIN), "unknown error"));
}
