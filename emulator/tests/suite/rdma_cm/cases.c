/*
 * The RDMA CM through upstream librdmacm. The argument names a case. A line on standard output
 * asks the test to do something to the NIC, and a byte on standard input says that it has.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? (void)0 : \
		       (fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, strerror(errno)), exit(1)))
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
#define NEXT(id, type, status) next(__LINE__, (id)->channel, RDMA_CM_EVENT_##type, status)

typedef struct rdma_cm_id *Id;

static void ask(const char *action)
{
	puts(action);
	fflush(stdout);
	CHECK(getchar() != EOF);
}

static struct sockaddr *address(const char *ip, int port)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *found;

	CHECK(!getaddrinfo(ip, NULL, &hints, &found));
	((struct sockaddr_in *)found->ai_addr)->sin_port = htons(port);
	return found->ai_addr;
}

/* A copy of the next event, with its private data. */
static struct rdma_cm_event next(int line, struct rdma_event_channel *channel, unsigned type, int status)
{
	static unsigned char data[256];
	struct rdma_cm_event *event, copy;

	CHECK(!rdma_get_cm_event(channel, &event));
	if (event->event != type || event->status != status) {
		fprintf(stderr, "line %d: %s, status %d\n", line, rdma_event_str(event->event), event->status);
		exit(1);
	}
	copy = *event;
	if (copy.param.conn.private_data_len)
		copy.param.conn.private_data = memcpy(data, copy.param.conn.private_data, copy.param.conn.private_data_len);
	rdma_ack_cm_event(event);
	return copy;
}

static int is_readable(Id id)
{
	return poll(&(struct pollfd){ .fd = id->channel->fd, .events = POLLIN }, 1, 0);
}

/* An ID on a channel of its own. */
static Id create(enum rdma_port_space space)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	Id id;

	CHECK(channel && !rdma_create_id(channel, &id, NULL, space));
	return id;
}

static Id listening(enum rdma_port_space space, struct sockaddr *at, int backlog)
{
	Id id = create(space);

	CHECK(!rdma_bind_addr(id, at) && !rdma_listen(id, backlog));
	return id;
}

static Id resolved(enum rdma_port_space space, struct sockaddr *from, struct sockaddr *to)
{
	Id id = create(space);

	CHECK(!rdma_resolve_addr(id, from, to, 1000));
	NEXT(id, ADDR_RESOLVED, 0);
	CHECK(!rdma_resolve_route(id, 1000));
	NEXT(id, ROUTE_RESOLVED, 0);
	return id;
}

static struct rdma_conn_param plain = { .qp_num = 5 };

static Id requesting(struct sockaddr *from, struct sockaddr *to)
{
	Id id = resolved(RDMA_PS_TCP, from, to);

	CHECK(!rdma_connect(id, &plain));
	return id;
}

/* Finishes a client's connection, and returns the server's end. */
static Id accepted(Id listener, Id client)
{
	Id server = NEXT(listener, CONNECT_REQUEST, 0).id;

	CHECK(!rdma_accept(server, &plain));
	NEXT(client, CONNECT_RESPONSE, 0);
	CHECK(!rdma_establish(client));
	NEXT(server, ESTABLISHED, 0);
	return server;
}

static int is_on(Id id, const char *device, int port)
{
	return !strcmp(id->verbs->device->name, device) && id->port_num == port;
}

static void addresses(void)
{
	struct ifaddrs *interface;
	Id id;

	CHECK(is_on(resolved(RDMA_PS_TCP, NULL, address("127.0.0.1", 1)), "mlx5_0", 1));
	CHECK(is_on(resolved(RDMA_PS_TCP, NULL, address("::1", 1)), "mlx5_0", 1));
	CHECK(is_on(resolved(RDMA_PS_TCP, NULL, address("192.0.2.2", 1)), "mlx5_1", 1));
	CHECK(is_on(resolved(RDMA_PS_TCP, NULL, address("192.0.2.65", 1)), "mlx5_0", 2));
	CHECK(is_on(resolved(RDMA_PS_TCP, address("192.0.2.66", 0), address("127.0.0.1", 1)), "mlx5_1", 2));
	CHECK(!getifaddrs(&interface));
	for (; interface; interface = interface->ifa_next) {
		struct sockaddr *own = interface->ifa_addr;

		/* A host may have a device's address too, and then the device comes first. */
		if (own && (own->sa_family == AF_INET || own->sa_family == AF_INET6))
			CHECK(is_on(resolved(RDMA_PS_TCP, NULL, own), "mlx5_0", 1) ||
			      ntohl(((struct sockaddr_in *)own)->sin_addr.s_addr) >> 8 == 0xc00002);
	}

	id = create(RDMA_PS_TCP);
	FAILS(rdma_bind_addr(id, address("2001:db8:ffff::7", 0)), EADDRNOTAVAIL);
	CHECK(!rdma_resolve_addr(id, NULL, address("2001:db8:ffff::7", 1), 1000));
	NEXT(id, ADDR_ERROR, -EHOSTUNREACH);
	FAILS(rdma_resolve_addr(id, NULL, address("127.0.0.1", 1), 1000), EINVAL);
}

static void ports(void)
{
	Id one = listening(RDMA_PS_TCP, address("127.0.0.1", 7000), 0), id = create(RDMA_PS_TCP), any;
	int yes = 1;

	FAILS(rdma_bind_addr(id, address("127.0.0.1", 7000)), EADDRINUSE);
	FAILS(rdma_bind_addr(id, address("0.0.0.0", 7000)), EADDRNOTAVAIL);
	listening(RDMA_PS_UDP, address("127.0.0.1", 7000), 0);
	NEXT(requesting(NULL, address("192.0.2.1", 7000)), REJECTED, 28);
	CHECK(!rdma_destroy_id(one));
	NEXT(requesting(NULL, address("127.0.0.1", 7000)), REJECTED, 8);

	/* IDs may share a port until one of them listens. */
	one = create(RDMA_PS_TCP);
	for (int i = 0; i < 2; i++) {
		CHECK(!rdma_set_option(i ? one : id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes, sizeof(yes)));
		CHECK(!rdma_bind_addr(i ? one : id, address("127.0.0.1", 7000)));
	}
	FAILS(rdma_listen(one, 0), EADDRINUSE);

	/* An IPv6 wildcard takes IPv4 too. */
	any = listening(RDMA_PS_TCP, address("::", 0), 0);
	CHECK(!any->verbs && rdma_get_src_port(any));
	id = requesting(NULL, address("127.0.0.1", ntohs(rdma_get_src_port(any))));
	one = accepted(any, id);
	CHECK(!memcmp(rdma_get_peer_addr(one), rdma_get_local_addr(id), sizeof(struct sockaddr_in)));
}

static struct ibv_qp_attr attributes(Id id, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;

	CHECK(!rdma_init_qp_attr(id, &attr, &mask));
	return attr;
}

static void negotiation(void)
{
	struct rdma_conn_param request = { "request", 7, 1, 2, .retry_count = 3, .rnr_retry_count = 4, .qp_num = 10 };
	struct rdma_conn_param reply = { "reply", 5, 0, 1, .rnr_retry_count = 9, .qp_num = 20 }, seen;
	Id listener = listening(RDMA_PS_TCP, address("192.0.2.2", 7000), 0), server;
	Id client = resolved(RDMA_PS_TCP, address("192.0.2.1", 0), address("192.0.2.2", 7000));
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR };
	struct rdma_cm_event event;
	uint8_t timeout = 12;
	int mask;

	FAILS(rdma_disconnect(client), EINVAL);
	FAILS(rdma_connect(client, &(struct rdma_conn_param){ (char[57]){ 0 }, .private_data_len = 57 }), EINVAL);
	CHECK(!rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK(!rdma_connect(client, &request));
	FAILS(rdma_init_qp_attr(client, &attr, &mask), EINVAL);
	event = NEXT(listener, CONNECT_REQUEST, 0);
	server = event.id;
	seen = event.param.conn;
	CHECK(event.listen_id == listener && is_on(server, "mlx5_1", 1) && seen.qp_num == 10);
	CHECK(seen.private_data_len == 56 && !strcmp(seen.private_data, "request"));
	CHECK(seen.responder_resources == 2 && seen.initiator_depth == 1);
	CHECK(attributes(server, IBV_QPS_INIT).qp_access_flags & IBV_ACCESS_REMOTE_READ);

	CHECK(!rdma_accept(server, &reply));
	seen = NEXT(client, CONNECT_RESPONSE, 0).param.conn;
	CHECK(seen.private_data_len == 196 && !strcmp(seen.private_data, "reply") && seen.qp_num == 20);
	CHECK(attributes(server, IBV_QPS_INIT).qp_access_flags == IBV_ACCESS_REMOTE_WRITE);
	attr = attributes(client, IBV_QPS_RTS);
	CHECK(attr.max_rd_atomic == 0 && attr.retry_cnt == 3 && attr.rnr_retry == 7 && attr.timeout == 12);
	CHECK(attr.sq_psn == attributes(server, IBV_QPS_RTR).rq_psn);
	attr = attributes(server, IBV_QPS_RTS);
	CHECK(attr.max_rd_atomic == 1 && attr.retry_cnt == 3 && attr.rnr_retry == 4 && attr.timeout == 18);
	attr = attributes(client, IBV_QPS_RTR);
	CHECK(attr.dest_qp_num == 20 && attr.max_dest_rd_atomic == 1 && attr.path_mtu == IBV_MTU_1024);

	CHECK(!is_readable(server) && !rdma_notify(server, IBV_EVENT_COMM_EST));
	NEXT(server, ESTABLISHED, 0);
	FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
}

static void datagrams(void)
{
	struct sockaddr *at = address("127.0.0.1", 7000);
	struct rdma_conn_param param = { "who", 3, .qp_num = 30 };
	Id client = resolved(RDMA_PS_UDP, NULL, at), listener;
	struct rdma_cm_event event;

	CHECK(!rdma_connect(client, &param));
	NEXT(client, UNREACHABLE, 1);
	listener = listening(RDMA_PS_UDP, at, 0);
	CHECK(!rdma_connect(client = resolved(RDMA_PS_UDP, NULL, at), &param));
	event = NEXT(listener, CONNECT_REQUEST, 0);
	CHECK(event.param.ud.private_data_len == 180 && !strcmp(event.param.ud.private_data, "who"));
	CHECK(!rdma_reject(event.id, "no", 2));
	CHECK(!strcmp(NEXT(client, UNREACHABLE, 2).param.ud.private_data, "no"));

	CHECK(!rdma_connect(client = resolved(RDMA_PS_UDP, NULL, at), &plain));
	CHECK(!rdma_accept(NEXT(listener, CONNECT_REQUEST, 0).id, &param));
	event = NEXT(client, ESTABLISHED, 0);
	CHECK(event.param.ud.private_data_len == 136 && !strcmp(event.param.ud.private_data, "who"));
	CHECK(event.param.ud.qp_num == 30 && event.param.ud.qkey == RDMA_UDP_QKEY);
	CHECK(ibv_create_ah(client->pd, &event.param.ud.ah_attr));
}

static void gids(void)
{
	struct sockaddr_ib at = { AF_IB, .sib_sid = htobe64(RDMA_IB_IP_PS_TCP + 7000), .sib_sid_mask = ~0ULL };
	Id listener = listening(RDMA_PS_TCP, (void *)&at, 0), client;
	struct rdma_cm_event event;

	CHECK(!ibv_query_gid(rdma_get_devices(NULL)[1], 1, 0, (void *)&at.sib_addr));
	client = requesting(NULL, (void *)&at);
	event = NEXT(listener, CONNECT_REQUEST, 0);
	CHECK(is_on(client, "mlx5_1", 1) && is_on(event.id, "mlx5_1", 1));
	CHECK(event.param.conn.private_data_len == 92);
}

static void channels(void)
{
	struct sockaddr *at = address("127.0.0.1", 7000);
	Id listener = listening(RDMA_PS_TCP, at, 0), id = create(RDMA_PS_TCP), other = create(RDMA_PS_TCP);
	struct rdma_event_channel *first = id->channel;
	struct rdma_cm_event *event;

	/* Unread events move with their ID, and go with it. */
	CHECK(!fcntl(first->fd, F_SETFL, O_NONBLOCK) && !is_readable(id));
	FAILS(rdma_get_cm_event(first, &event), EAGAIN);
	CHECK(!rdma_resolve_addr(id, NULL, at, 1000) && is_readable(id));
	CHECK(!rdma_migrate_id(id, other->channel) && is_readable(other));
	CHECK(!poll(&(struct pollfd){ .fd = first->fd, .events = POLLIN }, 1, 0));
	CHECK(!rdma_destroy_id(id) && !is_readable(other));

	/* A listener takes its unread requests with it. */
	id = requesting(NULL, at);
	CHECK(is_readable(listener) && !rdma_destroy_id(listener));
	NEXT(id, REJECTED, 28);

	/* A process that ends disconnects. */
	listener = listening(RDMA_PS_TCP, at, 0);
	if (!fork()) {
		id = requesting(NULL, at);
		NEXT(id, CONNECT_RESPONSE, 0);
		_exit(rdma_establish(id));
	}
	CHECK(!rdma_accept(NEXT(listener, CONNECT_REQUEST, 0).id, &plain));
	NEXT(listener, ESTABLISHED, 0);
	NEXT(listener, DISCONNECTED, 0);
}

static void descriptors(void)
{
	struct { uint32_t command; uint16_t in, out; uint64_t response; uint32_t id, unused; } destroy = { 1, 16, 4, 0, 0, 0 };
	int fd = create(RDMA_PS_TCP)->channel->fd, ends[2], count = 0;
	struct rlimit limit = { 560, 560 };
	char text[16];

	FAILS(write(fd, &destroy, sizeof(destroy)), EFAULT);
	destroy.response = (uintptr_t)text;
	FAILS(write(fd, &destroy, sizeof(destroy)), ENOENT);
	FAILS(write(fd, &destroy, sizeof(destroy) - 4), EINVAL);
	destroy.command = 1000;
	FAILS(write(fd, &destroy, sizeof(destroy)), ENOSYS);

	/* Another file with such a number is written as usual, and keeps its number. */
	CHECK(!pipe(ends) && dup2(ends[1], fd + 1) == fd + 1 && !setrlimit(RLIMIT_NOFILE, &limit));
	while (rdma_create_event_channel())
		count++;
	CHECK(errno == EMFILE && count == 560 - fd - 2);
	CHECK(write(fd + 1, "sixteen letters", 16) == 16 && read(ends[0], text, 16) == 16);
}

static volatile sig_atomic_t alarms;

static void count_alarm(int signal)
{
	alarms += signal == SIGALRM;
}

static void *wait_for_ever(void *id)
{
	NEXT((Id)id, ESTABLISHED, 0);
	return NULL;
}

static void *resolve_after_alarms(void *id)
{
	while (alarms < 10)
		usleep(1000);
	CHECK(!rdma_resolve_addr(id, NULL, address("127.0.0.1", 1), 1000));
	return NULL;
}

static void signals(void)
{
	struct sigaction action = { .sa_handler = count_alarm };
	struct itimerval every = { { 0, 5000 }, { 0, 5000 } };
	Id id = create(RDMA_PS_TCP);
	struct rdma_cm_event *event;
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, wait_for_ever, id) && !usleep(20000));
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);

	CHECK(!sigaction(SIGALRM, &action, NULL) && !setitimer(ITIMER_REAL, &every, NULL));
	for (int i = 0; i < 3; i++)
		FAILS(rdma_get_cm_event(id->channel, &event), EINTR);

	action.sa_flags = SA_RESTART;
	CHECK(!sigaction(SIGALRM, &action, NULL) && !pthread_create(&thread, NULL, resolve_after_alarms, id));
	NEXT(id, ADDR_RESOLVED, 0);
}

/* The NIC is paused, so only the test moves the clock. */
static void timers(void)
{
	struct sockaddr *from = address("192.0.2.1", 0), *at = address("192.0.2.2", 7000);
	Id listener = listening(RDMA_PS_TCP, at, 1), first = requesting(from, at), second = requesting(from, at);
	Id server = accepted(listener, first);

	/* The backlog had no room for the second request, which comes again. */
	CHECK(!is_readable(listener));
	ask("1 second");
	accepted(listener, second);

	CHECK(!rdma_disconnect(first));
	CHECK(NEXT(server, DISCONNECTED, 0).id == server && !is_readable(first) && !rdma_disconnect(server));
	NEXT(first, DISCONNECTED, 0);
	ask("70 seconds");
	NEXT(first, TIMEWAIT_EXIT, 0);
	NEXT(server, TIMEWAIT_EXIT, 0);

	first = resolved(RDMA_PS_TCP, from, at);
	ask("link down");
	CHECK(!rdma_connect(first, &plain) && !rdma_disconnect(second));
	ask("1 second");
	CHECK(!is_readable(first) && !is_readable(second));
	ask("70 seconds");
	NEXT(first, UNREACHABLE, -ETIMEDOUT);
	NEXT(second, DISCONNECTED, -ETIMEDOUT);
	CHECK(!is_readable(listener));
}

static void removal(void)
{
	struct sockaddr *at = address("192.0.2.2", 7000);
	Id any = listening(RDMA_PS_TCP, address("0.0.0.0", 7000), 0);
	Id bound = listening(RDMA_PS_TCP, address("192.0.2.2", 7001), 0);
	Id client = requesting(address("192.0.2.1", 0), at), server = accepted(any, client);

	ask("unplug");
	NEXT(bound, DEVICE_REMOVAL, 0);
	CHECK(NEXT(any, DEVICE_REMOVAL, 0).id == server && !is_readable(any));
	FAILS(rdma_disconnect(server), ENXIO);
	CHECK(!rdma_destroy_id(server) && !rdma_destroy_id(bound) && !is_readable(client));
	accepted(any, requesting(NULL, address("127.0.0.1", 7000)));
}

int main(int argc, char **argv)
{
#define CASE(name) if (argc == 2 && !strcmp(argv[1], #name)) return name(), 0
	CASE(addresses);
	CASE(ports);
	CASE(negotiation);
	CASE(datagrams);
	CASE(gids);
	CASE(channels);
	CASE(descriptors);
	CASE(signals);
	CASE(timers);
	CASE(removal);
	return 2;
}
