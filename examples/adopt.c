/* The application of adopt.rs: plain verbs, which knows nothing of the driver. */
#include <infiniband/verbs.h>
#include <stddef.h>

enum { DEPTH = 16, CQ_ENTRIES = 64 };

struct application {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	char *memory;
};

static char memory[4096] = "made in C";

/* Makes one of everything, and leaves the queues unused. Returns 0 on success. */
int application_open(struct application *app)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (!devices)
		return -1;
	app->context = devices[0] ? ibv_open_device(devices[0]) : NULL;
	ibv_free_device_list(devices);
	if (!app->context)
		return -1;

	app->memory = memory;
	app->pd = ibv_alloc_pd(app->context);
	app->cq = ibv_create_cq(app->context, CQ_ENTRIES, NULL, NULL, 0);
	if (!app->pd || !app->cq)
		return -1;
	app->mr = ibv_reg_mr(app->pd, memory, sizeof memory,
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	app->qp = ibv_create_qp(app->pd, &(struct ibv_qp_init_attr){
		.qp_type = IBV_QPT_RC,
		.send_cq = app->cq,
		.recv_cq = app->cq,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH,
			 .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = 32 },
	});
	return app->mr && app->qp ? 0 : -1;
}

/* Returns 0 if everything was still there to destroy. */
int application_close(struct application *app)
{
	return ibv_destroy_qp(app->qp) || ibv_destroy_cq(app->cq) || ibv_dereg_mr(app->mr) ||
	       ibv_dealloc_pd(app->pd) || ibv_close_device(app->context);
}
