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

static const struct {
	const char *answer, *symbol;
	void *ours, *real;
} answers[] = {
	{ "no-order-query", "ibv_query_qp_data_in_order", NULL, NULL },
	{ "writes-in-order", "ibv_query_qp_data_in_order", writes_in_order, NULL },
	{ "blocks-in-order", "ibv_query_qp_data_in_order", blocks_in_order, NULL },
	{ "dereg-fails", "ibv_dereg_mr", dereg_fails, &dereg_mr },
	{ "first-port-infiniband", "ibv_query_port", first_port_infiniband, &query_port },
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
