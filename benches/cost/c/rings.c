/* Finds the rings of any path's QP. */
#include "rig.h"

static int export(struct ibv_qp *qp, struct ibv_cq *cq, struct rings *rings)
{
	struct mlx5dv_qp q = { 0 };
	struct mlx5dv_cq c = { 0 };
	struct mlx5dv_obj objects = { .qp = { qp, &q }, .cq = { cq, &c } };
	int error = mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ);
	*rings = (struct rings){
		.sq = q.sq.buf, .rq = q.rq.buf, .cq = c.buf, .bf = q.bf.reg,
		.dbrec = q.dbrec, .cq_dbrec = c.dbrec, .qpn = qp->qp_num,
		.sq_blocks = q.sq.wqe_cnt, .rq_entries = q.rq.wqe_cnt, .rq_stride = q.rq.stride,
		.cq_entries = c.cqe_cnt, .bf_size = q.bf.size,
	};
	return error;
}

int export_rings(struct ibv_qp *qp, struct rings *rings)
{
	return export(qp, qp->send_cq, rings);
}

/* With the receive CQ, and with an unused SRQ in the place of the receive queue. */
int export_receive_rings(struct ibv_qp *qp, struct rings *rings)
{
	struct mlx5dv_srq s = { 0 };
	int error = export(qp, qp->recv_cq, rings);
	if (error || !qp->srq)
		return error;
	error = mlx5dv_init_obj(&(struct mlx5dv_obj){ .srq = { qp->srq, &s } }, MLX5DV_OBJ_SRQ);
	rings->rq = s.buf, rings->dbrec = s.dbrec, rings->rq_entries = s.tail + 1, rings->rq_stride = s.stride;
	return error;
}
