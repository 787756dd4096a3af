/*
 * A program on upstream libibverbs that does what its standard input says.
 *
 * Each line is a command and its numbers. The answer is a line with an errno and the results.
 * Objects and memory go by their addresses.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_NUMBERS = 1 << 14, MAX_SGES = 32 };
static uint64_t arg[MAX_NUMBERS], result[MAX_NUMBERS];
static size_t args, results;
/* The port that every command means. */
static uint8_t port = 1;
/* The SRQ that every XRC request is for. */
static uint32_t remote_srqn;

#define PTR(i) ((void *)(uintptr_t)arg[i])
#define ADDR(p) ((uint64_t)(uintptr_t)(p))
#define GIVE(...) give((uint64_t[]){ __VA_ARGS__ }, sizeof((uint64_t[]){ __VA_ARGS__ }))

static int give(const uint64_t *values, size_t bytes)
{
	memcpy(result, values, bytes);
	results = bytes / sizeof *values;
	return 0;
}

static int made(const void *object) { return object ? GIVE(ADDR(object)) : errno; }
static int no_wait(int fd) { return fcntl(fd, F_SETFL, O_NONBLOCK); }

static int do_open(void)
{
	int count = 0;
	struct ibv_device **list = ibv_get_device_list(&count);
	/* The list is in no set order, and a name ends with its device's number. */
	for (int i = 0; i < count; i++) {
		const char *name = ibv_get_device_name(list[i]);
		if ((uint64_t)(name[strlen(name) - 1] - '0') != arg[0])
			continue;
		struct ibv_context *context = ibv_open_device(list[i]);
		return context && !no_wait(context->async_fd) ? made(context) : errno;
	}
	return ENODEV;
}

static int do_device(void)
{
	struct ibv_device_attr a;
	return ibv_query_device(PTR(0), &a) ?: GIVE(a.atomic_cap);
}

static int do_use_port(void) { return port = arg[0], 0; }

static int do_port(void)
{
	struct ibv_port_attr a;
	return ibv_query_port(PTR(0), port, &a) ?:
		GIVE(a.state, 128u << a.active_mtu, a.lid, a.max_msg_sz, a.gid_tbl_len, a.flags);
}

static int do_gid(void)
{
	struct ibv_gid_entry e;
	return ibv_query_gid_ex(PTR(0), port, arg[1], &e, 0) ?:
		GIVE(be64toh(e.gid.global.subnet_prefix), be64toh(e.gid.global.interface_id), e.gid_type);
}

/* Context, and the room for entries. Returns the index of each. */
static int do_gid_table(void)
{
	struct ibv_gid_entry e[16];
	ssize_t count = ibv_query_gid_table(PTR(0), e, arg[1] < 16 ? arg[1] : 16, 0);
	for (; (ssize_t)results < count; results++)
		result[results] = e[results].gid_index;
	return count < 0 ? -count : 0;
}

static int do_pd(void) { return made(ibv_alloc_pd(PTR(0))); }

/* A parent domain with a BlueFlame register of its own. */
static int do_thread_domain(void)
{
	struct ibv_pd *pd = PTR(0);
	struct ibv_parent_domain_init_attr a = {
		.pd = pd, .td = ibv_alloc_td(pd->context, &(struct ibv_td_init_attr){ 0 }) };
	return a.td ? made(ibv_alloc_parent_domain(pd->context, &a)) : errno;
}

/* Length and protection. Returns the address, and a descriptor of the same memory. */
static int do_map(void)
{
	int fd = memfd_create("buffer", 0);
	void *addr = ftruncate(fd, arg[0]) ? MAP_FAILED : mmap(NULL, arg[0], arg[1], MAP_SHARED, fd, 0);
	return addr == MAP_FAILED ? errno : GIVE(ADDR(addr), fd);
}

/* Another descriptor of the same file, for reading only. */
static int do_read_only(void)
{
	char path[64];
	snprintf(path, sizeof path, "/proc/self/fd/%" PRIu64, arg[0]);
	int fd = open(path, O_RDONLY);
	return fd < 0 ? errno : GIVE(fd);
}

static int do_unmap(void) { return munmap(PTR(0), arg[1]) ? errno : 0; }
static int region(struct ibv_mr *mr) { return mr ? GIVE(ADDR(mr), mr->lkey) : errno; }
static int do_mr(void) { return region(ibv_reg_mr_iova2(PTR(0), PTR(1), arg[2], arg[3], arg[4])); }

static int do_dmabuf_mr(void)
{
	return region(ibv_reg_dmabuf_mr(PTR(0), arg[1], arg[2], arg[3], arg[4], arg[5]));
}

static int do_null_mr(void)
{
	return region(ibv_alloc_null_mr(PTR(0)));
}

static int do_channel(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(PTR(0));
	return channel && !no_wait(channel->fd) ? made(channel) : errno;
}

static int do_cq(void) { return made(ibv_create_cq(PTR(0), arg[1], NULL, PTR(2), 0)); }
static int do_resize_cq(void) { return ibv_resize_cq(PTR(0), arg[1]); }
static int do_arm(void) { return ibv_req_notify_cq(PTR(0), arg[1]); }

static int do_srq(void)
{
	return made(ibv_create_srq(PTR(0), &(struct ibv_srq_init_attr){ .attr = { arg[1], 1, 0 } }));
}

static int do_srq_limit(void)
{
	return ibv_modify_srq(PTR(0), &(struct ibv_srq_attr){ .srq_limit = arg[1] }, IBV_SRQ_LIMIT);
}

static int do_qp(void)
{
	struct ibv_qp_init_attr a = {
		.send_cq = PTR(1), .recv_cq = PTR(1), .srq = PTR(2), .qp_type = arg[3],
		.cap = { arg[4], arg[2] ? 0 : arg[4], 2, 2, arg[5] }, .sq_sig_all = arg[6] };
	struct ibv_qp *qp = ibv_create_qp(PTR(0), &a);
	return qp ? GIVE(ADDR(qp), qp->qp_num, a.cap.max_inline_data) : errno;
}

/* LID, whether global, source GID index, and the halves of the GID. */
static struct ibv_ah_attr path(const uint64_t *p)
{
	return (struct ibv_ah_attr){
		.dlid = p[0], .is_global = p[1], .port_num = port,
		.grh = { .sgid_index = p[2], .hop_limit = 64,
			 .dgid.global = { htobe64(p[3]), htobe64(p[4]) } } };
}

static int do_ah(void)
{
	struct ibv_ah_attr a = path(arg + 1);
	return made(ibv_create_ah(PTR(0), &a));
}

/* The GID that libibverbs would answer a datagram to, from the header in its buffer. */
static int do_sender(void)
{
	struct ibv_wc wc = { .wc_flags = IBV_WC_GRH };
	struct ibv_ah_attr a;
	return ibv_init_ah_from_wc(PTR(0), port, &wc, PTR(1), &a) ? EINVAL :
		GIVE(a.grh.sgid_index, be64toh(a.grh.dgid.global.subnet_prefix),
		     be64toh(a.grh.dgid.global.interface_id));
}

static int do_modify(void)
{
	struct ibv_qp_attr a = {
		.qp_state = arg[2], .dest_qp_num = arg[3], .path_mtu = arg[4], .qp_access_flags = arg[5],
		.qkey = arg[6], .sq_psn = arg[7], .timeout = arg[8], .retry_cnt = arg[9],
		.rnr_retry = arg[10], .ah_attr = path(arg + 11), .port_num = port, .min_rnr_timer = 12,
		.max_rd_atomic = args > 16 ? arg[16] : 1, .max_dest_rd_atomic = args > 17 ? arg[17] : 1,
		.en_sqd_async_notify = 1 };
	return ibv_modify_qp(PTR(0), &a, arg[1]);
}

static int do_state(void)
{
	struct ibv_qp_attr a;
	return ibv_query_qp(PTR(0), &a, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 }) ?: GIVE(a.qp_state);
}

static int sges(struct ibv_sge *list, size_t first)
{
	int count = 0;
	for (size_t i = first; i + 2 < args && count < MAX_SGES; i += 3)
		list[count++] = (struct ibv_sge){ arg[i], arg[i + 1], arg[i + 2] };
	return count;
}

/* QP, id, opcode, flags, immediate, four operands, then SGEs. */
static int do_send(void)
{
	struct ibv_qp *qp = PTR(0);
	struct ibv_sge list[MAX_SGES];
	struct ibv_send_wr *bad, wr = {
		.wr_id = arg[1], .opcode = arg[2], .send_flags = arg[3], .imm_data = htonl(arg[4]),
		.sg_list = list, .num_sge = sges(list, 9), .wr.rdma = { arg[5], arg[6] },
		.qp_type.xrc = { remote_srqn } };
	if (qp->qp_type == IBV_QPT_UD)
		wr.wr.ud = (typeof(wr.wr.ud)){ PTR(5), arg[6], arg[7] };
	else if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (typeof(wr.wr.atomic)){ arg[5], arg[7], arg[8], arg[6] };
	return ibv_post_send(qp, &wr, &bad);
}

static int do_recv(void)
{
	struct ibv_qp *qp = PTR(0);
	struct ibv_sge list[MAX_SGES];
	struct ibv_recv_wr *bad, wr = { .wr_id = arg[1], .sg_list = list, .num_sge = sges(list, 2) };
	return qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
}

static int do_poll(void)
{
	struct ibv_wc wc = { 0 };
	int count = ibv_poll_cq(PTR(0), 1, &wc);
	return count < 0 ? EIO : !count ? EAGAIN :
		GIVE(wc.wr_id, wc.status, wc.byte_len, ntohl(wc.imm_data), wc.src_qp, wc.slid, wc.wc_flags);
}

static int do_cq_event(void)
{
	struct ibv_cq *cq;
	void *context;
	/* The end of the file sets no errno. */
	errno = EPIPE;
	if (ibv_get_cq_event(PTR(0), &cq, &context))
		return errno;
	ibv_ack_cq_events(cq, 1);
	return made(cq);
}

static int do_async_event(void)
{
	struct ibv_async_event event = { 0 };
	if (ibv_get_async_event(PTR(0), &event))
		return errno;
	ibv_ack_async_event(&event);
	return GIVE(event.event_type, ADDR(event.element.qp));
}

static int do_export_qp(void)
{
	struct mlx5dv_qp out = { 0 };
	return mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { PTR(0), &out } }, MLX5DV_OBJ_QP) ?:
		GIVE(ADDR(out.dbrec), ADDR(out.sq.buf), out.sq.wqe_cnt, ADDR(out.rq.buf),
		     out.rq.wqe_cnt, ADDR(out.bf.reg), out.bf.size);
}

static int do_export_cq(void)
{
	struct mlx5dv_cq out = { 0 };
	return mlx5dv_init_obj(&(struct mlx5dv_obj){ .cq = { PTR(0), &out } }, MLX5DV_OBJ_CQ) ?:
		GIVE(ADDR(out.dbrec), ADDR(out.buf), ADDR(out.cq_uar), out.cqn);
}

static int do_export_srq(void)
{
	struct mlx5dv_srq out = { 0 };
	return mlx5dv_init_obj(&(struct mlx5dv_obj){ .srq = { PTR(0), &out } }, MLX5DV_OBJ_SRQ) ?:
		GIVE(ADDR(out.dbrec), ADDR(out.buf), out.stride);
}

static int do_poke(void)
{
	for (size_t i = 1; i < args; i++)
		((volatile uint8_t *)PTR(0))[i - 1] = arg[i];
	return 0;
}

static int do_peek(void)
{
	for (results = 0; results < arg[1] && results < MAX_NUMBERS; results++)
		result[results] = ((volatile uint8_t *)PTR(0))[results];
	return 0;
}

static int do_close(void) { return ibv_close_device(PTR(0)) ? errno : 0; }
static int do_free_pd(void) { return ibv_dealloc_pd(PTR(0)); }
static int do_free_mr(void) { return ibv_dereg_mr(PTR(0)); }
static int do_free_cq(void) { return ibv_destroy_cq(PTR(0)); }
static int do_free_qp(void) { return ibv_destroy_qp(PTR(0)); }
static int do_free_srq(void) { return ibv_destroy_srq(PTR(0)); }

#include "verbs_offloads.c"
#include "verbs_sharing.c"

#define COMMAND(name) { #name, do_##name }
static const struct { const char *name; int (*run)(void); } commands[] = {
	COMMAND(open), COMMAND(device), COMMAND(port), COMMAND(gid), COMMAND(pd),
	COMMAND(thread_domain), COMMAND(map), COMMAND(unmap), COMMAND(mr), COMMAND(dmabuf_mr),
	COMMAND(null_mr), COMMAND(channel), COMMAND(cq), COMMAND(resize_cq), COMMAND(arm), COMMAND(srq),
	COMMAND(srq_limit), COMMAND(qp), COMMAND(ah), COMMAND(sender), COMMAND(modify),
	COMMAND(state), COMMAND(send), COMMAND(recv), COMMAND(poll), COMMAND(cq_event),
	COMMAND(async_event), COMMAND(export_qp), COMMAND(export_cq), COMMAND(export_srq),
	COMMAND(poke), COMMAND(peek), COMMAND(close), COMMAND(free_pd), COMMAND(free_mr),
	COMMAND(free_cq), COMMAND(free_qp), COMMAND(free_srq), COMMAND(read_only),
	COMMAND(use_port), COMMAND(gid_table), OFFLOAD_COMMANDS, SHARING_COMMANDS,
};

int main(void)
{
	char *line = NULL, *word;
	size_t capacity = 0;
	while (getline(&line, &capacity, stdin) > 1) {
		const char *name = strtok(line, " \n");
		for (args = results = 0; args < MAX_NUMBERS && (word = strtok(NULL, " \n"));)
			arg[args++] = strtoull(word, NULL, 10);
		int error = ENOSYS;
		for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
			if (!strcmp(name, commands[i].name))
				error = commands[i].run();
		printf("= %d", error);
		for (size_t i = 0; i < results; i++)
			printf(" %" PRIu64, result[i]);
		putchar('\n');
		fflush(stdout);
	}
	return 0;
}
