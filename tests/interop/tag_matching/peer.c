/* One end of tag-matching traffic, on upstream libibverbs and libmlx5 alone.
 *
 * It answers each line of its input with one line. Numbers are decimal, and offsets count from the
 * start of its one region. Like UCX, it has two QPs on its SRQ: one that sends, and one without a
 * send queue. Both start at PSN 0.
 */
#include <infiniband/mlx5dv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEED(ok) ((ok) ? (void)0 : (fprintf(stderr, "peer: %s: %m\n", #ok), exit(1)))

enum { REGION = 1 << 20, SPARES = 40, SPARE_BYTES = 1024 };

static unsigned char *memory, *command_ring;
static struct ibv_mr *mr;
static struct ibv_cq_ex *cq;
static struct ibv_srq *srq;
static struct ibv_qp *sending, *matching;

/* The first QP that the library allocates is its command QP, whose ring has no other way out. */
static void *allocate(struct ibv_pd *pd, void *context, size_t size, size_t align, uint64_t type)
{
	(void)pd, (void)context;
	if (type != MLX5DV_RES_TYPE_QP || command_ring)
		return IBV_ALLOCATOR_USE_DEFAULT;
	NEED(!posix_memalign((void **)&command_ring, align, size));
	return memset(command_ring, 0, size);
}

static void release(struct ibv_pd *pd, void *context, void *pointer, uint64_t type)
{
	(void)pd, (void)context, (void)type;
	free(pointer);
}

static struct ibv_sge range(uint64_t offset, uint64_t len)
{
	return (struct ibv_sge){(uintptr_t)memory + offset, len, mr->lkey};
}

static struct ibv_qp *make_qp(struct ibv_pd *pd, uint32_t depth)
{
	struct ibv_cq *plain = ibv_cq_ex_to_cq(cq);
	struct ibv_qp_init_attr init = {
		.send_cq = plain, .recv_cq = plain, .srq = srq, .qp_type = IBV_QPT_RC,
		.cap = {.max_send_wr = depth, .max_send_sge = !!depth}};
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_READ};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	NEED(qp);
	NEED(!ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	return qp;
}

static void connect_qp(struct ibv_qp *qp, uint16_t lid, uint32_t qpn, uint32_t psn)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096, .dest_qp_num = qpn, .rq_psn = psn,
		.ah_attr = {.dlid = lid, .port_num = 1}, .max_dest_rd_atomic = 1, .max_rd_atomic = 1,
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
	NEED(!ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	NEED(!ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void set_up(uint32_t tags)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	NEED(devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	NEED(context);
	struct ibv_port_attr port;
	NEED(!ibv_query_port(context, 1, &port));
	struct ibv_parent_domain_init_attr parent = {
		.pd = ibv_alloc_pd(context), .alloc = allocate, .free = release,
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS};
	struct ibv_pd *pd = ibv_alloc_parent_domain(context, &parent);
	NEED(pd && (memory = calloc(1, REGION)));
	NEED(mr = ibv_reg_mr(pd, memory, REGION, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ));
	struct ibv_cq_init_attr_ex cq_init = {
		.cqe = 256, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_TM_INFO};
	NEED(cq = ibv_create_cq_ex(context, &cq_init));
	struct ibv_srq_init_attr_ex srq_init = {
		.attr = {.max_wr = SPARES, .max_sge = 1}, .srq_type = IBV_SRQT_TM, .pd = pd,
		.cq = ibv_cq_ex_to_cq(cq), .tm_cap = {.max_num_tags = tags, .max_ops = 64},
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_TM};
	NEED(srq = ibv_create_srq_ex(context, &srq_init));
	/* A spare's id is its offset, at the end of the region. */
	for (uint64_t at = REGION - SPARES * SPARE_BYTES; at < REGION; at += SPARE_BYTES) {
		struct ibv_sge sge = range(at, SPARE_BYTES);
		struct ibv_recv_wr wr = {.wr_id = at, .sg_list = &sge, .num_sge = 1}, *bad;
		NEED(!ibv_post_srq_recv(srq, &wr, &bad));
	}
	sending = make_qp(pd, 64), matching = make_qp(pd, 0);
	printf("%u %u %u %" PRIuPTR " %u", port.lid, sending->qp_num, matching->qp_num,
	       (uintptr_t)memory, mr->rkey);
}

static void list_operation(enum ibv_ops_wr_opcode opcode, uint32_t count, struct ibv_ops_wr wr)
{
	struct ibv_ops_wr *bad;
	wr.opcode = opcode, wr.flags = IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC;
	wr.tm.unexpected_cnt = count;
	NEED(!ibv_post_srq_ops(srq, &wr, &bad));
	printf("%u", wr.tm.handle);
}

static void post(struct ibv_sge sge, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	wr.sg_list = &sge, wr.num_sge = 1;
	NEED(!ibv_post_send(sending, &wr, &bad));
}

/* Prints the kind, the flags and any failure; then a colon, the id, length, tag and context. */
static void poll_one(void)
{
	struct ibv_poll_cq_attr attr = {0};
	struct ibv_wc_tm_info info;
	for (int tries = 0; ibv_start_poll(cq, &attr); tries++) {
		NEED(tries < 100000);
		usleep(200);
	}
	if (cq->status && cq->status != IBV_WC_TM_ERR && cq->status != IBV_WC_TM_RNDV_INCOMPLETE) {
		printf("%s: 0 0 0 0", ibv_wc_status_str(cq->status));
		return ibv_end_poll(cq);
	}
	enum ibv_wc_opcode opcode = ibv_wc_read_opcode(cq);
	unsigned flags = ibv_wc_read_wc_flags(cq);
	ibv_wc_read_tm_info(cq, &info);
	printf("%s%s%s%s%s%s: %" PRIu64 " %u %" PRIu64 " %u",
	       opcode == IBV_WC_TM_ADD ? "add" : opcode == IBV_WC_TM_DEL ? "del" :
	       opcode == IBV_WC_TM_SYNC ? "sync" : opcode == IBV_WC_TM_RECV ? "recv" :
	       opcode == IBV_WC_TM_NO_TAG ? "no-tag" : "other",
	       flags & IBV_WC_TM_MATCH ? " match" : "", flags & IBV_WC_TM_DATA_VALID ? " data" : "",
	       flags & IBV_WC_TM_SYNC_REQ ? " sync-req" : "",
	       cq->status == IBV_WC_TM_ERR ? " failed" : "",
	       cq->status == IBV_WC_TM_RNDV_INCOMPLETE ? " incomplete" : "",
	       cq->wr_id, ibv_wc_read_byte_len(cq), info.tag, info.priv);
	ibv_end_poll(cq);
}

static void dump(const unsigned char *bytes, uint64_t len)
{
	while (len--)
		printf("%u ", *bytes++);
}

int main(void)
{
	static uint64_t n[1 << 16];
	char *line = NULL;
	for (size_t room = 0; getline(&line, &room, stdin) > 0; puts(""), fflush(stdout)) {
		char *verb = strtok(line, " \n");
		size_t count = 0;
		for (char *word; count < sizeof n / sizeof *n && (word = strtok(NULL, " \n"));)
			n[count++] = strtoull(word, NULL, 10);
#define IS(name) (!strcmp(verb, name))
		if (IS("open")) { /* tags */
			set_up(n[0]);
		} else if (IS("connect")) { /* lid, then QP number and PSN for each of ours */
			connect_qp(sending, n[0], n[1], n[2]);
			connect_qp(matching, n[0], n[3], n[4]);
		} else if (IS("put")) { /* offset, bytes */
			for (size_t i = 1; i < count; i++)
				memory[n[0] + i - 1] = n[i];
		} else if (IS("get")) { /* offset, length */
			dump(memory + n[0], n[1]);
		} else if (IS("ring")) { /* length */
			dump(command_ring, n[0]);
		} else if (IS("send")) { /* offset, length */
			post(range(n[0], n[1]), (struct ibv_send_wr){.opcode = IBV_WR_SEND});
		} else if (IS("read")) { /* offset, length, address, key */
			post(range(n[0], n[1]), (struct ibv_send_wr){
				.opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED,
				.wr.rdma = {n[2], n[3]}});
		} else if (IS("add")) { /* count, tag, mask, offset (which is its id), length */
			struct ibv_sge sge = range(n[3], n[4]);
			list_operation(IBV_WR_TAG_ADD, n[0],
				       (struct ibv_ops_wr){.tm.add = {n[3], &sge, 1, n[1], n[2]}});
		} else if (IS("del")) { /* count, handle */
			list_operation(IBV_WR_TAG_DEL, n[0], (struct ibv_ops_wr){.tm.handle = n[1]});
		} else if (IS("sync")) { /* count */
			list_operation(IBV_WR_TAG_SYNC, n[0], (struct ibv_ops_wr){0});
		} else {
			NEED(IS("poll"));
			poll_one();
		}
	}
	return 0;
}
