/* UCX's side of the transport's cases: two workers in this process, of which one sends. */
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#define PAYLOAD_BYTES 16
#define AM_ID 1
#define TRY(call) do { if ((call) != UCS_OK) return NULL; } while (0)

/* It lives until the process ends. */
struct pair {
	const char *payload;
	/* Of the ids that have arrived with the right payload. */
	uint64_t sum;
	uint32_t sent, arrived;

	uct_worker_h workers[2];
	uct_iface_h ifaces[2];
	uct_ep_h eps[2];

	ucp_worker_h tag_workers[2];
	ucp_ep_h tag_ep;
};

static void arrive(struct pair *p, uint64_t id, const void *payload, size_t bytes)
{
	p->arrived++;
	if (bytes == PAYLOAD_BYTES && !memcmp(payload, p->payload, bytes))
		p->sum += id;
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
struct pair *am_new(const char *transport, const char *device, const char *port, const char *payload)
{
	struct pair *p = calloc(1, sizeof(*p));
	uct_md_h md = open_domain(device);
	char device_address[256], ep_addresses[2][256];
	if (!p || !md)
		return NULL;
	p->payload = payload;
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
		TRY(uct_iface_set_am_handler(p->ifaces[i], AM_ID, on_message, p, UCT_CB_FLAG_ASYNC));
		uct_iface_progress_enable(p->ifaces[i], UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
		uct_ep_params_t ep = { .field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = p->ifaces[i] };
		TRY(uct_ep_create(&ep, &p->eps[i]));
		TRY(uct_ep_get_address(p->eps[i], (void *)ep_addresses[i]));
	}
	TRY(uct_iface_get_device_address(p->ifaces[0], (void *)device_address));
	for (int i = 0; i < 2; i++)
		TRY(uct_ep_connect_to_ep(p->eps[i], (void *)device_address, (void *)ep_addresses[1 - i]));
	return p;
}

/* Each send returns the number of messages that went at once. */
uint32_t am_send(struct pair *p, uint64_t id)
{
	uct_ep_h ep = p->eps[0];
	const char *payload = p->payload;
	uint32_t i = 0;
	while (i < ROUND && uct_ep_am_short(ep, AM_ID, id + i, payload, PAYLOAD_BYTES) == UCS_OK)
		i++;
	p->sent += i;
	return i;
}

/* Each progress returns whether all that was sent has arrived, and has been acknowledged. */
int am_progress(struct pair *p)
{
	while (uct_worker_progress(p->workers[1]) + uct_worker_progress(p->workers[0]))
		;
	return uct_ep_flush(p->eps[0], 0, NULL) == UCS_OK && p->arrived == p->sent;
}

struct pair *tag_new(const char *transport, const char *device, const char *port, const char *payload)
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
	size_t bytes;
	(void)device;
	if (!p)
		return NULL;
	p->payload = payload;
	TRY(ucp_config_read(NULL, NULL, &config));
	TRY(ucp_config_modify(config, "TLS", transport));
	TRY(ucp_config_modify(config, "NET_DEVICES", port));
	TRY(ucp_init(&features, config, &context));
	ucp_config_release(config);
	for (int i = 0; i < 2; i++)
		TRY(ucp_worker_create(context, &worker, &p->tag_workers[i]));
	TRY(ucp_worker_get_address(p->tag_workers[1], &address, &bytes));
	ucp_ep_params_t ep = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address };
	TRY(ucp_ep_create(p->tag_workers[0], &ep, &p->tag_ep));
	ucp_worker_release_address(p->tag_workers[1], address);
	return p;
}

uint32_t tag_send(struct pair *p, uint64_t id)
{
	const ucp_request_param_t plain = { 0 };
	ucp_ep_h ep = p->tag_ep;
	const char *payload = p->payload;
	for (uint32_t i = 0; i < ROUND; i++) {
		ucs_status_ptr_t request = ucp_tag_send_nbx(ep, payload, PAYLOAD_BYTES, id + i, &plain);
		if (request) {
			if (UCS_PTR_IS_ERR(request))
				abort();
			ucp_request_free(request);
			p->sent += i + 1;
			return i;
		}
	}
	p->sent += ROUND;
	return ROUND;
}

int tag_progress(struct pair *p)
{
	ucp_worker_h receiver = p->tag_workers[1];
	ucp_tag_recv_info_t info;
	ucp_tag_message_h message;
	while (ucp_worker_progress(receiver) + ucp_worker_progress(p->tag_workers[0]))
		;
	while ((message = ucp_tag_probe_nb(receiver, 0, 0, 1, &info))) {
		char payload[PAYLOAD_BYTES] = { 0 };
		/* The whole message is here, so the receive ends at once. */
		ucs_status_ptr_t request = ucp_tag_msg_recv_nbx(receiver, payload, sizeof(payload), message,
								&(ucp_request_param_t){ 0 });
		if (UCS_PTR_IS_PTR(request))
			ucp_request_free(request);
		arrive(p, info.sender_tag, payload, info.length);
	}
	return p->arrived == p->sent;
}

uint64_t take_sum(struct pair *p)
{
	uint64_t sum = p->sum;
	p->sum = 0;
	return sum;
}
