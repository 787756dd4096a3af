/* Preloaded, this makes a verbs call give the answer that $ANSWER names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Older headers lack IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS and its results. */
enum { RETURN_CAPS = 1, ALIGNED_128_BYTES = 2 };

static int (*dereg_mr)(struct ibv_mr *);
static struct ibv_mr *(*reg_mr)(struct ibv_pd *, void *, size_t, uint64_t, unsigned int);
static int (*query_qp)(struct ibv_qp *, struct ibv_qp_attr *, int, struct ibv_qp_init_attr *);
static struct ibv_pd *(*alloc_pd)(struct ibv_context *);
static int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
static int (*modify_qp)(struct ibv_qp *, struct ibv_qp_attr *, int);

/* The first libibverbs with this call answers 0 to any flag. */
static int writes_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
	return qp->state == IBV_QPS_RTS && op == IBV_WR_RDMA_WRITE && !flags;
}

static int blocks_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
	(void)qp, (void)op;
	return flags == RETURN_CAPS ? ALIGNED_128_BYTES : 0;
}

/* A failed firmware command gives EIO too. The MR does go, so that the test can end clean. */
static int dereg_fails(struct ibv_mr *mr)
{
	dereg_mr(mr);
	return EIO;
}

static int (*query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *);

/* The ports of an mlx4 device can differ in their link layers. */
static int first_port_infiniband(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr)
{
	int result = query_port(context, port, attr);

	if (port == 1)
		attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
	return result;
}

static int dereg_does_nothing(struct ibv_mr *mr)
{
	(void)mr;
	return 0;
}

static struct ibv_mr *pins_for_writing(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				       unsigned int access)
{
	return reg_mr(pd, addr, length, iova, access | IBV_ACCESS_LOCAL_WRITE);
}

static int hides_sq_sig_all(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
			    struct ibv_qp_init_attr *init)
{
	int result = query_qp(qp, attr, mask, init);

	init->sq_sig_all = 0;
	return result;
}

static int takes_a_lower_qkey(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_qp_attr changed = *attr;

	changed.qkey--;
	return modify_qp(qp, &changed, mask);
}

static int never_fails_a_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	return attr->qp_state == IBV_QPS_ERR ? 0 : modify_qp(qp, attr, mask);
}

/* Only the last word of each write leaves, as if the rest were late. */
static int post_ends_first(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
	uint32_t skipped = request->sg_list->length - 8;

	request->sg_list->addr += skipped;
	request->sg_list->length = 8;
	request->wr.rdma.remote_addr += skipped;
	return post_send(qp, request, bad);
}

static struct ibv_pd *alloc_pd_and_reorder(struct ibv_context *context)
{
	if (context->ops.post_send != post_ends_first) {
		post_send = context->ops.post_send;
		context->ops.post_send = post_ends_first;
	}
	return alloc_pd(context);
}

static int fork_seems_disabled(void)
{
	return 0;
}

static const struct {
	const char *answer, *symbol;
	void *ours, *real;
} answers[] = {
	{ "no-order-query", "ibv_query_qp_data_in_order", NULL, NULL },
	{ "writes-in-order", "ibv_query_qp_data_in_order", writes_in_order, NULL },
	{ "blocks-in-order", "ibv_query_qp_data_in_order", blocks_in_order, NULL },
	{ "ends-land-first", "ibv_query_qp_data_in_order", writes_in_order, NULL },
	{ "ends-land-first", "ibv_alloc_pd", alloc_pd_and_reorder, &alloc_pd },
	{ "dereg-fails", "ibv_dereg_mr", dereg_fails, &dereg_mr },
	{ "first-port-infiniband", "ibv_query_port", first_port_infiniband, &query_port },
	{ "dereg-does-nothing", "ibv_dereg_mr", dereg_does_nothing, NULL },
	{ "pins-for-writing", "ibv_reg_mr_iova2", pins_for_writing, &reg_mr },
	{ "hides-sq-sig-all", "ibv_query_qp", hides_sq_sig_all, &query_qp },
	{ "takes-a-lower-qkey", "ibv_modify_qp", takes_a_lower_qkey, &modify_qp },
	{ "never-fails-a-qp", "ibv_modify_qp", never_fails_a_qp, &modify_qp },
	{ "fork-seems-disabled", "ibv_is_fork_initialized", fork_seems_disabled, NULL },
};

void *dlvsym(void *library, const char *name, const char *version)
{
	void *(*next)(void *, const char *, const char *) = dlsym(RTLD_NEXT, "dlvsym");
	void *symbol = next(library, name, version);
	const char *answer = getenv("ANSWER");

	for (size_t i = 0; answer && i < sizeof(answers) / sizeof(*answers); i++) {
		if (strcmp(answer, answers[i].answer) || strcmp(name, answers[i].symbol))
			continue;
		if (answers[i].real)
			*(void **)answers[i].real = symbol;
		return answers[i].ours;
	}
	return symbol;
}
