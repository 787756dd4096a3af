/* The commands of verbs_process.c for multicast groups, XRC, on-demand paging and RSS. */

/* QP, the halves of the GID, and the LID. */
static union ibv_gid group(void) { return (union ibv_gid){ .global = { htobe64(arg[1]), htobe64(arg[2]) } }; }
static int do_attach(void) { union ibv_gid gid = group(); return ibv_attach_mcast(PTR(0), &gid, arg[3]); }
static int do_detach(void) { union ibv_gid gid = group(); return ibv_detach_mcast(PTR(0), &gid, arg[3]); }

/* A UD QP that does not receive its own multicasts. PD and CQ. */
static int do_no_loopback_qp(void)
{
	struct ibv_pd *pd = PTR(0);
	struct ibv_qp *qp = ibv_create_qp_ex(pd->context, &(struct ibv_qp_init_attr_ex){
		.send_cq = PTR(1), .recv_cq = PTR(1), .qp_type = IBV_QPT_UD, .cap = { 16, 16, 1, 1, 0 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS, .pd = pd,
		.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB });
	return qp ? GIVE(ADDR(qp), qp->qp_num) : errno;
}

/* Context and flags, then the characters of a file's path, if the domain has one. */
static int do_xrcd(void)
{
	char path[256] = "";
	for (size_t i = 2; i < args && i < sizeof path; i++)
		path[i - 2] = arg[i];
	int fd = args > 2 ? open(path, O_RDONLY) : -1;
	int error = made(ibv_open_xrcd(PTR(0), &(struct ibv_xrcd_init_attr){
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, arg[1] }));
	close(fd);
	return error;
}

static int do_free_xrcd(void) { return ibv_close_xrcd(PTR(0)); }

/* Domain, PD and CQ. Returns the SRQ and its number. */
static int do_xrc_srq(void)
{
	struct ibv_pd *pd = PTR(1);
	struct ibv_srq *srq = ibv_create_srq_ex(pd->context, &(struct ibv_srq_init_attr_ex){
		.attr = { 16, 1, 0 }, .srq_type = IBV_SRQT_XRC, .xrcd = PTR(0), .pd = pd, .cq = PTR(2),
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_CQ });
	uint32_t number;
	return !srq ? errno : ibv_get_srq_num(srq, &number) ?: GIVE(ADDR(srq), number);
}

/* SRQ, id, then SGEs. */
static int do_srq_recv(void)
{
	struct ibv_sge list[MAX_SGES];
	struct ibv_recv_wr *bad, wr = { .wr_id = arg[1], .sg_list = list, .num_sge = sges(list, 2) };
	return ibv_post_srq_recv(PTR(0), &wr, &bad);
}

static int do_use_srqn(void) { return remote_srqn = arg[0], 0; }

/* Domain, and the number of a target to open in place of a new one. */
static int do_xrc_target(void)
{
	struct ibv_xrcd *xrcd = PTR(0);
	struct ibv_qp *qp = args > 1 ?
		ibv_open_qp(xrcd->context, &(struct ibv_qp_open_attr){
			IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, arg[1], xrcd,
			NULL, IBV_QPT_XRC_RECV }) :
		ibv_create_qp_ex(xrcd->context, &(struct ibv_qp_init_attr_ex){
			.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd });
	return qp ? GIVE(ADDR(qp), qp->qp_num) : errno;
}

/* PD, advice, flags, then SGEs. */
static int do_advise(void)
{
	struct ibv_sge list[MAX_SGES];
	return ibv_advise_mr(PTR(0), arg[1], arg[2], list, sges(list, 3));
}

/* A work queue that is ready. PD and CQ. */
static int do_wq(void)
{
	struct ibv_pd *pd = PTR(0);
	struct ibv_wq *wq = ibv_create_wq(pd->context, &(struct ibv_wq_init_attr){
		.wq_type = IBV_WQT_RQ, .max_wr = 16, .max_sge = 1, .pd = pd, .cq = PTR(1) });
	struct ibv_wq_attr ready = { .attr_mask = IBV_WQ_ATTR_STATE, .wq_state = IBV_WQS_RDY };
	return !wq ? errno : ibv_modify_wq(wq, &ready) ?: made(wq);
}

static int do_free_wq(void) { return ibv_destroy_wq(PTR(0)); }

/* Work queue, id, then SGEs. */
static int do_wq_recv(void)
{
	struct ibv_sge list[MAX_SGES];
	struct ibv_recv_wr *bad, wr = { .wr_id = arg[1], .sg_list = list, .num_sge = sges(list, 2) };
	return ibv_post_wq_recv(PTR(0), &wr, &bad);
}

/* PD, the fields to hash, two work queues, then the bytes of the key. */
static int do_rss_qp(void)
{
	struct ibv_pd *pd = PTR(0);
	uint8_t key[64];
	for (size_t i = 4; i < args && i - 4 < sizeof key; i++)
		key[i - 4] = arg[i];
	struct ibv_rwq_ind_table *table = ibv_create_rwq_ind_table(pd->context,
		&(struct ibv_rwq_ind_table_init_attr){ 1, (struct ibv_wq *[]){ PTR(2), PTR(3) }, 0 });
	return !table ? errno : made(ibv_create_qp_ex(pd->context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_RAW_PACKET, .pd = pd, .rwq_ind_tbl = table,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
		.rx_hash_conf = { IBV_RX_HASH_FUNC_TOEPLITZ, args - 4, key, arg[1] } }));
}

#define SHARING_COMMANDS \
	COMMAND(attach), COMMAND(detach), COMMAND(no_loopback_qp), COMMAND(xrcd), COMMAND(free_xrcd), \
	COMMAND(xrc_srq), COMMAND(srq_recv), COMMAND(use_srqn), COMMAND(xrc_target), COMMAND(advise), \
	COMMAND(wq), COMMAND(free_wq), COMMAND(wq_recv), COMMAND(rss_qp)
