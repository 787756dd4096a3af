/* The engine's receives on libmlx5, which has one way to post them for both its interfaces. */

INLINE int post_receives(struct rig *r, const uint64_t *buffers, size_t count)
{
	struct ibv_recv_wr *bad, *last = &r->receives[count - 1];
	for (size_t i = 0; i < count; i++)
		r->scatter[i].addr = r->receives[i].wr_id = buffers[i];
	last->next = NULL;
	int error = r->srq ? ibv_post_srq_recv(r->srq, r->receives, &bad) : ibv_post_recv(r->qp, r->receives, &bad);
	last->next = last + 1;
	return error;
}
