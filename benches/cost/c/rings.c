/* Finds the rings of any path's QP. */
#include "rig.h"

/* With the send CQ, or with the receive CQ and an unused SRQ in the place of the receive queue. */
int export_rings(struct ibv_qp *qp, bool is_receive, struct rings *rings)
{
	struct mlx5dv_qp q = { 0 };
	struct mlx5dv_cq c = { 0 };
	struct mlx5dv_srq s = { 0 };
	struct mlx5dv_obj objects = {
		.qp = { qp, &q }, .cq = { is_receive ? qp->recv_cq : qp->send_cq, &c }, .srq = { qp->srq, &s },
	};
	bool has_srq = is_receive && qp->srq;
	/* The preloaded library would leave the queues to libmlx5 if it saw the call. */
	typeof(mlx5dv_init_obj) *init_obj = dlsym(dlopen("libmlx5.so.1", RTLD_LAZY), "mlx5dv_init_obj");
	int error = init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | (has_srq ? MLX5DV_OBJ_SRQ : 0));
	*rings = (struct rings){
		.sq = q.sq.buf, .rq = q.rq.buf, .cq = c.buf, .bf = q.bf.reg,
		.dbrec = q.dbrec, .cq_dbrec = c.dbrec, .qpn = qp->qp_num,
		.sq_blocks = q.sq.wqe_cnt, .rq_entries = q.rq.wqe_cnt, .rq_stride = q.rq.stride,
		.cq_entries = c.cqe_cnt, .bf_size = q.bf.size,
	};
	if (has_srq)
		rings->rq = s.buf, rings->dbrec = s.dbrec, rings->rq_entries = s.tail + 1, rings->rq_stride = s.stride;
	return error;
}
