/* UCX's side of the transport's cases: two workers in this process, of which one sends. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#define AM_ID 1
#define TRY(call) do { if ((call) != UCS_OK) return NULL; } while (0)

/* `Burst` in transport.rs. */
struct burst {
	uint64_t first_id, count, sent, arrived, sum;
	bool is_checking;
};

/* It lives until the process ends. */
struct pair {
	size_t bytes;
	/* These two hold only during a call of progress. */
	struct burst *burst;
	const char *payload;

	uct_worker_h workers[2];
	uct_iface_h ifaces[2];
	uct_ep_h eps[2];
	bool is_short;

	ucp_worker_h tag_workers[2];
	ucp_ep_h tag_ep;
	/* A receive's request lies just before its room. That is cheaper than one from UCP's pool. */
	char *rooms[BATCH];
};

static void arrive(struct pair *p, uint64_t id, const void *found, size_t bytes)
{
	struct burst *burst = p->burst;
	burst->arrived++;
	if (bytes == p->bytes && (!burst->is_checking || !memcmp(found, p->payload, bytes)))
		burst->sum += id;
}

static ucs_status_t on_message(void *pair, void *data, size_t bytes, unsigned flags)
{
	uint64_t id;
	(void)flags;
	memcpy(&id, data, sizeof(id));
	arrive(pair, id, (char *)data + sizeof(id), bytes - sizeof(id));
	return UCS_OK;
}

static uct_md_h open_domain(const char *device)
{
	uct_component_h *components;
	uct_md_config_t *config;
	uct_md_h md = NULL;
	unsigned count;
	TRY(uct_query_components(&components, &count));
	for (unsigned i = 0; i < count; i++) {
		uct_component_attr_t attr = { .field_mask = UCT_COMPONENT_ATTR_FIELD_NAME };
		TRY(uct_component_query(components[i], &attr));
		if (strcmp(attr.name, "ib"))
			continue;
		TRY(uct_md_config_read(components[i], NULL, NULL, &config));
		TRY(uct_md_open(components[i], device, config, &md));
		uct_config_release(config);
	}
	uct_release_component_list(components);
	return md;
}

/* `port` is as in "mlx5_0:1". */
struct pair *am_new(const char *transport, const char *device, const char *port, size_t bytes)
{
	struct pair *p = calloc(1, sizeof(*p));
	uct_md_h md = open_domain(device);
	char device_address[256], addresses[2][256];
	uct_iface_attr_t attr;
	if (!p || !md)
		return NULL;
	p->bytes = bytes;
	for (int i = 0; i < 2; i++) {
		ucs_async_context_t *async;
		uct_iface_config_t *config;
		uct_iface_params_t iface = {
			.field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
			.open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
			.mode.device = { .tl_name = transport, .dev_name = port },
		};
		/* The mode with the cheapest lock. */
		TRY(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
		TRY(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &p->workers[i]));
		TRY(uct_md_iface_config_read(md, transport, NULL, NULL, &config));
		TRY(uct_iface_open(md, p->workers[i], &iface, config, &p->ifaces[i]));
		uct_config_release(config);
		TRY(uct_iface_set_am_handler(p->ifaces[i], AM_ID, on_message, p, 0));
		uct_iface_progress_enable(p->ifaces[i], UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
	}
	TRY(uct_iface_query(p->ifaces[0], &attr));
	TRY(uct_iface_get_device_address(p->ifaces[0], (void *)device_address));
	p->is_short = sizeof(uint64_t) + bytes <= attr.cap.am.max_short;
	if (!(attr.cap.flags & UCT_IFACE_FLAG_CONNECT_TO_EP)) {
		uct_ep_params_t ep = {
			.field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR |
				      UCT_EP_PARAM_FIELD_IFACE_ADDR,
			.iface = p->ifaces[0],
			.dev_addr = (void *)device_address,
			.iface_addr = (void *)addresses[1],
		};
		TRY(uct_iface_get_address(p->ifaces[1], (void *)addresses[1]));
		TRY(uct_ep_create(&ep, &p->eps[0]));
		return p;
	}
	for (int i = 0; i < 2; i++) {
		uct_ep_params_t ep = { .field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = p->ifaces[i] };
		TRY(uct_ep_create(&ep, &p->eps[i]));
		TRY(uct_ep_get_address(p->eps[i], (void *)addresses[i]));
	}
	for (int i = 0; i < 2; i++)
		TRY(uct_ep_connect_to_ep(p->eps[i], (void *)device_address, (void *)addresses[1 - i]));
	return p;
}

struct packing {
	uint64_t id;
	const char *payload;
	size_t bytes;
};

static size_t pack(void *room, void *argument)
{
	const struct packing *message = argument;
	memcpy(room, &message->id, sizeof(message->id));
	memcpy((char *)room + sizeof(message->id), message->payload, message->bytes);
	return sizeof(message->id) + message->bytes;
}

void am_send(struct pair *p, struct burst *burst, const char *payload)
{
	for (; burst->sent < burst->count; burst->sent++) {
		uint64_t id = burst->first_id + burst->sent;
		ssize_t result = p->is_short ?
			uct_ep_am_short(p->eps[0], AM_ID, id, payload, p->bytes) :
			uct_ep_am_bcopy(p->eps[0], AM_ID, pack, &(struct packing){ id, payload, p->bytes }, 0);
		if (result == UCS_ERR_NO_RESOURCE)
			return;
		if (result < 0)
			abort();
	}
}

void am_progress(struct pair *p, struct burst *burst, const char *payload)
{
	p->burst = burst;
	p->payload = payload;
	while (uct_worker_progress(p->workers[1]) + uct_worker_progress(p->workers[0]))
		;
}

void am_idle(struct pair *p)
{
	for (int i = 0; i < ROUND; i++)
		uct_worker_progress(p->workers[1]);
}

struct pair *tag_new(const char *transport, const char *device, const char *port, size_t bytes)
{
	struct pair *p = calloc(1, sizeof(*p));
	ucp_params_t features = { .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG };
	ucp_worker_params_t worker = {
		.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
		.thread_mode = UCS_THREAD_MODE_SINGLE,
	};
	ucp_config_t *config;
	ucp_context_h context;
	ucp_address_t *address;
	ucp_context_attr_t attr = { .field_mask = UCP_ATTR_FIELD_REQUEST_SIZE };
	size_t address_bytes;
	(void)device;
	if (!p)
		return NULL;
	p->bytes = bytes;
	TRY(ucp_config_read(NULL, NULL, &config));
	TRY(ucp_config_modify(config, "TLS", transport));
	TRY(ucp_config_modify(config, "NET_DEVICES", port));
	TRY(ucp_init(&features, config, &context));
	ucp_config_release(config);
	TRY(ucp_context_query(context, &attr));
	for (int i = 0; i < BATCH; i++) {
		char *request = malloc(attr.request_size + bytes);
		if (!request)
			return NULL;
		p->rooms[i] = request + attr.request_size;
	}
	for (int i = 0; i < 2; i++)
		TRY(ucp_worker_create(context, &worker, &p->tag_workers[i]));
	TRY(ucp_worker_get_address(p->tag_workers[1], &address, &address_bytes));
	ucp_ep_params_t ep = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address };
	TRY(ucp_ep_create(p->tag_workers[0], &ep, &p->tag_ep));
	ucp_worker_release_address(p->tag_workers[1], address);
	return p;
}

static void on_receive(void *room, ucs_status_t status, const ucp_tag_recv_info_t *info, void *pair)
{
	if (status != UCS_OK)
		abort();
	arrive(pair, info->sender_tag, room, info->length);
}

void tag_receive(struct pair *p, const struct burst *burst)
{
	ucp_request_param_t param = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK |
				UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
		.cb.recv = on_receive,
		.user_data = p,
		.memory_type = UCS_MEMORY_TYPE_HOST,
	};
	for (uint64_t i = 0; i < burst->count; i++) {
		param.request = p->rooms[i];
		if (!UCS_PTR_IS_PTR(ucp_tag_recv_nbx(p->tag_workers[1], p->rooms[i], p->bytes,
						     burst->first_id + i, UINT64_MAX, &param)))
			abort();
	}
}

void tag_send(struct pair *p, struct burst *burst, const char *payload)
{
	const ucp_request_param_t plain = { 0 };
	for (uint64_t i = burst->sent; i < burst->count; i++) {
		void *request = ucp_tag_send_nbx(p->tag_ep, payload, p->bytes, burst->first_id + i, &plain);
		if (UCS_PTR_IS_ERR(request))
			abort();
		if (request)
			ucp_request_free(request);
	}
	burst->sent = burst->count;
}

void tag_progress(struct pair *p, struct burst *burst, const char *payload)
{
	p->burst = burst;
	p->payload = payload;
	while (ucp_worker_progress(p->tag_workers[1]) + ucp_worker_progress(p->tag_workers[0]))
		;
}

void tag_idle(struct pair *p)
{
	for (int i = 0; i < ROUND; i++)
		ucp_worker_progress(p->tag_workers[1]);
}
