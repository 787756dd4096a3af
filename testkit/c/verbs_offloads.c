/* The commands of verbs_process.c for DC, windows, indirect keys, timestamps, compression and Ethernet. */

static int do_caps(void)
{
	struct ibv_device_attr_ex a;
	struct mlx5dv_context dv = { .comp_mask = MLX5DV_CONTEXT_MASK_CQE_COMPRESION };
	return ibv_query_device_ex(PTR(0), NULL, &a) ?: mlx5dv_query_device(PTR(0), &dv) ?:
		GIVE(a.orig_attr.device_cap_flags, a.hca_core_clock, a.tso_caps.max_tso,
		     dv.cqe_comp_caps.max_num, dv.flags);
}

/* The first bytes of one group of the firmware's capabilities. */
static int do_hca_cap(void)
{
	uint8_t in[16] = { 1, 0, [7] = arg[1] << 1 | 1 }, out[16 + 4096];
	int error = mlx5dv_devx_general_cmd(PTR(0), in, sizeof in, out, sizeof out);
	for (; !error && results < 256; results++)
		result[results] = out[16 + results];
	return error;
}

/* PD, CQ, SRQ, type, and for IBV_QPT_DRIVER the DC type and key. It can post all that its type can. */
static int do_dv_qp(void)
{
	struct ibv_pd *pd = PTR(0);
	struct ibv_qp_init_attr_ex a = {
		.send_cq = PTR(1), .recv_cq = PTR(1), .srq = PTR(2), .qp_type = arg[3], .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD };
	struct mlx5dv_qp_init_attr dv = { .dc_init_attr = { .dc_type = arg[4], .dct_access_key = arg[5] } };
	if (a.qp_type == IBV_QPT_DRIVER)
		dv.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
	else
		a.cap = (struct ibv_qp_cap){ .max_recv_wr = 128, .max_recv_sge = 2 };
	if (arg[4] != MLX5DV_DCTYPE_DCT) {
		a.cap.max_send_wr = 128, a.cap.max_send_sge = 2, a.cap.max_inline_data = 256;
		a.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		a.send_ops_flags = IBV_QP_EX_WITH_SEND;
		dv.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
		dv.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE;
	}
	if (a.qp_type == IBV_QPT_RC)
		dv.send_ops_flags |= MLX5DV_QP_EX_WITH_MR_LIST | MLX5DV_QP_EX_WITH_MR_INTERLEAVED;
	if (a.qp_type == IBV_QPT_RAW_PACKET)
		a.comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER, a.max_tso_header = 128;
	struct ibv_qp *qp = mlx5dv_create_qp(pd->context, &a, &dv);
	return qp ? GIVE(ADDR(qp), qp->qp_num) : errno;
}

static int do_qpn(void) { return GIVE(((struct ibv_qp *)PTR(0))->qp_num); }

static struct ibv_qp_ex *begin(unsigned flags)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(PTR(0));
	ibv_wr_start(qp);
	qp->wr_id = 1, qp->wr_flags = IBV_SEND_SIGNALED | flags;
	return qp;
}

/* QP, then the bytes of a WQE. */
static int do_raw_wqe(void)
{
	uint64_t wqe[128] = { 0 };
	for (size_t i = 1; i < args && i <= sizeof wqe; i++)
		((uint8_t *)wqe)[i - 1] = arg[i];
	struct ibv_qp_ex *qp = begin(0);
	mlx5dv_wr_raw_wqe(mlx5dv_qp_ex_from_ibv_qp_ex(qp), wqe);
	return ibv_wr_complete(qp);
}

/* QP, opcode, address handle, target, DC key, remote address, remote key, then SGEs. */
static int do_dc_send(void)
{
	struct ibv_sge list[MAX_SGES];
	struct ibv_qp_ex *qp = begin(0);
	switch (arg[1]) {
	case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, arg[6], arg[5]); break;
	case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, arg[6], arg[5]); break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(qp, arg[6], arg[5], 1); break;
	default: ibv_wr_send(qp);
	}
	mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), PTR(2), arg[3], arg[4]);
	ibv_wr_set_sge_list(qp, sges(list, 7), list);
	return ibv_wr_complete(qp);
}

static int post(struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	wr.wr_id = 1, wr.send_flags |= IBV_SEND_SIGNALED;
	return ibv_post_send(PTR(0), &wr, &bad);
}

static int do_mw(void) { return made(ibv_alloc_mw(PTR(0), arg[1])); }
static int do_free_mw(void) { return ibv_dealloc_mw(PTR(0)); }

/* QP, window, region, address, length and access flags. Returns the new key. */
static int do_bind(void)
{
	struct ibv_mw *mw = PTR(1);
	struct ibv_mw_bind bind = { 1, IBV_SEND_SIGNALED, { PTR(2), arg[3], arg[4], arg[5] } };
	uint32_t key = ibv_inc_rkey(mw->rkey);
	int error = mw->type == IBV_MW_TYPE_1 ? ibv_bind_mw(PTR(0), mw, &bind) :
		post((struct ibv_send_wr){ .opcode = IBV_WR_BIND_MW, .bind_mw = { mw, key, bind.bind_info } });
	return error ?: GIVE(mw->rkey = key);
}

/* QP, IBV_WR_LOCAL_INV or IBV_WR_SEND_WITH_INV, and the key. */
static int do_invalidate(void)
{
	return post((struct ibv_send_wr){ .opcode = arg[1], .invalidate_rkey = arg[2] });
}

static int do_mkey(void)
{
	struct mlx5dv_mkey *mkey = mlx5dv_create_mkey(&(struct mlx5dv_mkey_init_attr){
		.pd = PTR(0), .create_flags = MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, .max_entries = arg[1] });
	return mkey ? GIVE(ADDR(mkey), mkey->lkey) : errno;
}

static int do_free_mkey(void) { return mlx5dv_destroy_mkey(PTR(0)); }

/* QP, key, access flags, then SGEs. */
static int do_list(void)
{
	struct ibv_sge list[MAX_SGES];
	struct ibv_qp_ex *qp = begin(IBV_SEND_INLINE);
	mlx5dv_wr_mr_list(mlx5dv_qp_ex_from_ibv_qp_ex(qp), PTR(1), arg[2], sges(list, 3), list);
	return ibv_wr_complete(qp);
}

/* QP, key, access flags, cycles, then the address, length, gap and key of each entry. */
static int do_interleave(void)
{
	struct mlx5dv_mr_interleaved list[MAX_SGES];
	int count = 0;
	for (size_t i = 4; i + 3 < args && count < MAX_SGES; i += 4)
		list[count++] = (struct mlx5dv_mr_interleaved){ arg[i], arg[i + 1], arg[i + 2], arg[i + 3] };
	struct ibv_qp_ex *qp = begin(IBV_SEND_INLINE);
	mlx5dv_wr_mr_interleaved(mlx5dv_qp_ex_from_ibv_qp_ex(qp), PTR(1), arg[2], arg[3], count, list);
	return ibv_wr_complete(qp);
}

/* Context, depth, the size of an entry, the format of mini CQEs or 0, and whether it has timestamps. */
static int do_dv_cq(void)
{
	struct ibv_cq_init_attr_ex a = {
		.cqe = arg[1], .wc_flags = arg[4] ? IBV_WC_EX_WITH_COMPLETION_TIMESTAMP : 0 };
	struct mlx5dv_cq_init_attr dv = {
		.cqe_size = arg[2], .cqe_comp_res_format = arg[3],
		.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE |
			     (arg[3] ? MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE : 0) };
	return made(mlx5dv_create_cq(PTR(0), &a, &dv));
}

static int do_poll_timestamp(void)
{
	if (ibv_start_poll(PTR(0), &(struct ibv_poll_cq_attr){ 0 }))
		return EAGAIN;
	GIVE(ibv_wc_read_completion_ts(PTR(0)));
	ibv_end_poll(PTR(0));
	return 0;
}

static int do_cycles(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	return ibv_query_rt_values_ex(PTR(0), &values) ?: GIVE(values.raw_clock.tv_nsec);
}

static int do_nanoseconds(void)
{
	struct mlx5dv_clock_info info;
	return mlx5dv_get_clock_info(PTR(0), &info) ?: GIVE(mlx5dv_ts_to_ns(&info, arg[1]));
}

/* QP, kind, priority, flags, the number of specs, then their bytes. */
static int do_flow(void)
{
	struct { struct ibv_flow_attr attr; uint8_t specs[512]; } rule = { .attr = {
		.type = arg[1], .priority = arg[2], .flags = arg[3], .num_of_specs = arg[4], .port = port,
		.size = sizeof rule.attr + args - 5 } };
	for (size_t i = 5; i < args && i - 5 < sizeof rule.specs; i++)
		rule.specs[i - 5] = arg[i];
	return made(ibv_create_flow(PTR(0), &rule.attr));
}

static int do_free_flow(void) { return ibv_destroy_flow(PTR(0)); }

/* QP, flags, MSS, the header's address and length, then SGEs. */
static int do_tso(void)
{
	struct ibv_sge list[MAX_SGES];
	return post((struct ibv_send_wr){
		.opcode = IBV_WR_TSO, .send_flags = arg[1], .tso = { PTR(3), arg[4], arg[2] },
		.sg_list = list, .num_sge = sges(list, 5) });
}

#define OFFLOAD_COMMANDS \
	COMMAND(caps), COMMAND(hca_cap), COMMAND(dv_qp), COMMAND(qpn), COMMAND(raw_wqe), \
	COMMAND(dc_send), COMMAND(mw), COMMAND(free_mw), COMMAND(bind), COMMAND(invalidate), \
	COMMAND(mkey), COMMAND(free_mkey), COMMAND(list), COMMAND(interleave), COMMAND(dv_cq), \
	COMMAND(poll_timestamp), COMMAND(cycles), COMMAND(nanoseconds), COMMAND(flow), \
	COMMAND(free_flow), COMMAND(tso)
