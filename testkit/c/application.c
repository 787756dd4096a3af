/* Plain verbs, as an application would use them: objects to adopt, and a look behind raw handles. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define BYTES 4096

/* src/driver/application.rs declares this struct too. */
struct application {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	void *memory;
};

/* src/driver/application.rs declares this struct too. */
struct path {
	uint32_t state, mtu, psn, service_level, is_global, gid_index, traffic_class, hop_limit,
		flow_label, ack_timeout, retries, rnr_retries, rnr_timer, read_depth;
};

/* Signalling everything is what makes libmlx5 take READ replies inside CQEs. */
static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq,
				uint32_t depth, bool signals_all)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.srq = srq,
		.cap = { depth, 16, 2, 2, 32 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = signals_all,
	};

	return ibv_create_qp(pd, &attr);
}

bool application_open(struct application *app, bool with_srq, bool signals_all)
{
	const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
			   IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 16, .max_sge = 1 } };
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (!devices || !devices[0])
		return false;
	app->context = ibv_open_device(devices[0]);
	ibv_free_device_list(devices);
	return app->context && (app->pd = ibv_alloc_pd(app->context)) &&
	       (app->channel = ibv_create_comp_channel(app->context)) &&
	       (app->cq = ibv_create_cq(app->context, 255, NULL, app->channel, 0)) &&
	       (!with_srq || (app->srq = ibv_create_srq(app->pd, &srq))) &&
	       (app->qp = create_qp(app->pd, app->cq, app->srq, 16, signals_all)) &&
	       (app->memory = calloc(1, BYTES)) &&
	       (app->mr = ibv_reg_mr(app->pd, app->memory, BYTES, access));
}

/* Fails unless every object is still there to destroy, and nothing else holds on to it. */
bool application_close(struct application *app)
{
	bool closed = !ibv_destroy_qp(app->qp) && !(app->srq && ibv_destroy_srq(app->srq)) &&
		      !ibv_destroy_cq(app->cq) && !ibv_destroy_comp_channel(app->channel) &&
		      !ibv_dereg_mr(app->mr) && !ibv_dealloc_pd(app->pd) &&
		      !ibv_close_device(app->context);

	free(app->memory);
	return closed;
}

/* Takes an RC QP from RESET up to `state`, with itself as its peer. */
bool loop_back(struct ibv_qp *qp, uint8_t gid_index, enum ibv_qp_state state)
{
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {
		.path_mtu = IBV_MTU_1024,
		.rq_psn = 77,
		.sq_psn = 77,
		.dest_qp_num = qp->qp_num,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
				   IBV_ACCESS_REMOTE_ATOMIC,
		.ah_attr = { .grh = { .sgid_index = gid_index, .hop_limit = 1 }, .port_num = 1 },
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.port_num = 1,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	struct ibv_port_attr port;

	if (ibv_query_port(qp->context, 1, &port) ||
	    ibv_query_gid(qp->context, 1, gid_index, &attr.ah_attr.grh.dgid))
		return false;
	attr.ah_attr.dlid = port.lid;
	attr.ah_attr.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= state; attr.qp_state++)
		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]))
			return false;
	return true;
}

bool query_path(struct ibv_qp *qp, struct path *path)
{
	const int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_SQ_PSN |
			 IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			 IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_QP_RD_ATOMIC;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	const struct ibv_global_route *grh = &attr.ah_attr.grh;

	if (ibv_query_qp(qp, &attr, mask, &init))
		return false;
	*path = (struct path){
		attr.qp_state, 128u << attr.path_mtu, attr.sq_psn, attr.ah_attr.sl,
		attr.ah_attr.is_global, grh->sgid_index, grh->traffic_class, grh->hop_limit,
		grh->flow_label, attr.timeout, attr.retry_cnt, attr.rnr_retry,
		attr.min_rnr_timer, attr.max_rd_atomic,
	};
	return true;
}

/* Makes a QP that the CQ's owner knows nothing of, and posts `count` empty writes to it. */
struct ibv_qp *foreign_qp_open(struct ibv_pd *pd, struct ibv_cq *cq, uint8_t gid_index, uint32_t count)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE }, *bad;
	struct ibv_qp *qp = create_qp(pd, cq, NULL, count, true);

	if (!qp || !loop_back(qp, gid_index, IBV_QPS_RTS))
		return NULL;
	while (count--)
		if (ibv_post_send(qp, &request, &bad))
			return NULL;
	return qp;
}

/* Makes an RC QP and leaves it in RESET. */
struct ibv_qp *bare_qp_open(struct ibv_pd *pd, struct ibv_cq *send_cq, struct ibv_cq *recv_cq,
			    uint32_t sends, uint32_t receives, uint32_t sges)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = send_cq,
		.recv_cq = recv_cq,
		.cap = { sends, receives, sges, 1, 64 },
		.qp_type = IBV_QPT_RC,
	};

	return ibv_create_qp(pd, &attr);
}

bool qp_fail(struct ibv_qp *qp)
{
	return !ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
}

bool qp_close(struct ibv_qp *qp)
{
	return !ibv_destroy_qp(qp);
}

struct ibv_cq *cq_open(struct ibv_context *context, int entries)
{
	return ibv_create_cq(context, entries, NULL, NULL, 0);
}

bool cq_close(struct ibv_cq *cq)
{
	return !ibv_destroy_cq(cq);
}

/* A provider that takes only `posts_left` more work requests, however they are chained. */
static struct ibv_context_ops provider;
static uint32_t posts_left;

#define LIMITED(call, Queue, Request)                                         \
	static int call(struct Queue *queue, struct Request *chain, struct Request **bad) \
	{                                                                     \
		for (; chain; chain = chain->next, posts_left--) {            \
			struct Request one = *chain;                          \
			one.next = NULL;                                      \
			if (!posts_left || provider.call(queue, &one, bad)) { \
				*bad = chain;                                 \
				return ENOMEM;                                \
			}                                                     \
		}                                                             \
		return 0;                                                     \
	}

LIMITED(post_send, ibv_qp, ibv_send_wr)
LIMITED(post_recv, ibv_qp, ibv_recv_wr)
LIMITED(post_srq_recv, ibv_srq, ibv_recv_wr)

void limit_posts(struct ibv_context *context, uint32_t requests)
{
	posts_left = requests;
	if (context->ops.post_send == post_send)
		return;
	provider = context->ops;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	context->ops.post_srq_recv = post_srq_recv;
}
