// Makes an RC QP from firmware commands alone, and runs the check that its argument names.
// The offsets are in bits, as in Linux's mlx5_ifc.h.
#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { if (!(condition)) { fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition); exit(1); } } while (0)

// Where each ring and record lies in the one umem.
enum { CQ = 0, SQ = 4096, RMP = 8192, CQ_RECORD = 12288, QP_RECORD = 12352, RMP_RECORD = 12416, BYTES = 16384 };
enum { QPC = 0xc0, BAD_PARAMETER = 3, BAD_RESOURCE = 5, BAD_QP_STATE = 0x10, LAST_WQE = 0x13 };

struct command { uint32_t words[0x900 / 32]; };

static struct ibv_context *context;
static struct mlx5dv_devx_umem *umem;
static struct mlx5dv_devx_uar *uar;
static struct mlx5dv_devx_obj *cq, *rmp, *qp;
static struct ibv_mr *mr;
static uint32_t pdn, cqn, rmpn, qpn, reply[0x880 / 32], posted, polled;
static _Alignas(4096) unsigned char memory[BYTES], data[4096];

static void set(struct command *command, int offset, int width, uint32_t value) {
    int shift = 32 - offset % 32 - width;
    uint32_t *word = &command->words[offset / 32], mask = ~0u >> (32 - width) << shift;
    *word = htobe32((be32toh(*word) & ~mask) | value << shift);
}

static void set_wide(struct command *command, int offset, uint64_t value) {
    set(command, offset, 32, value >> 32);
    set(command, offset + 32, 32, value);
}

static uint32_t get(int offset, int width) {
    return be32toh(reply[offset / 32]) >> (32 - offset % 32 - width) & ~0u >> (32 - width);
}

static struct command start(int opcode) {
    return (struct command){{htobe32(opcode << 16)}};
}

static struct mlx5dv_devx_obj *create(struct command command, uint32_t *number) {
    struct mlx5dv_devx_obj *object = mlx5dv_devx_obj_create(context, &command, sizeof command, reply, 16);
    if (number)
        *number = get(0x48, 24);
    return object;
}

static struct command cq_command(void) {
    struct command command = start(0x400);
    uint32_t eqn;
    CHECK(!mlx5dv_devx_query_eqn(context, 0, &eqn));
    set(&command, 0xa0, 32, umem->umem_id);
    set(&command, 0xe3, 5, 6);
    set(&command, 0xe8, 24, uar->page_id);
    set(&command, 0x138, 8, eqn);
    set_wide(&command, 0x240, CQ_RECORD);
    set(&command, 0x2c0, 32, umem->umem_id);
    return command;
}

// A cyclic one, of 4 entries of 32 bytes.
static struct command rmp_command(void) {
    struct command command = start(0x90c);
    set(&command, 0x108, 4, 1);
    set(&command, 0x280, 4, 1);
    set(&command, 0x2c8, 24, pdn);
    set_wide(&command, 0x300, RMP_RECORD);
    set(&command, 0x38c, 4, 5);
    set(&command, 0x39b, 5, 2);
    set(&command, 0x3c0, 32, umem->umem_id);
    set(&command, 0x3e0, 32, umem->umem_id);
    set_wide(&command, 0x400, RMP);
    return command;
}

static struct command qp_command(void) {
    struct command command = start(0x500);
    set(&command, QPC + 0x28, 24, pdn);
    set(&command, QPC + 0x51, 4, 6);
    set(&command, QPC + 0x68, 24, uar->page_id);
    set(&command, QPC + 0x3e8, 24, cqn);
    set(&command, QPC + 0x4e8, 24, cqn);
    set_wide(&command, QPC + 0x500, QP_RECORD);
    set(&command, QPC + 0x565, 3, 1);
    set(&command, QPC + 0x568, 24, rmpn);
    set(&command, QPC + 0x720, 32, umem->umem_id);
    set_wide(&command, 0x800, SQ);
    set(&command, 0x840, 32, umem->umem_id);
    return command;
}

// A KSM key that puts 256 bytes of `data`, from byte 1024, at address 0x1000.
static struct command key_command(void) {
    struct command command = start(0x200);
    set(&command, 0x92, 6, 0x3f);
    set(&command, 0xb8, 8, 0x42);
    set(&command, 0xe8, 24, pdn);
    set_wide(&command, 0x100, 0x1000);
    set_wide(&command, 0x140, 256);
    set(&command, 0x220, 32, 1);
    set(&command, 0x25b, 5, 8);
    set(&command, 0x300, 32, 1);
    set(&command, 0x8a0, 32, mr->lkey);
    set_wide(&command, 0x8c0, (uintptr_t)data + 1024);
    return command;
}

// Each step reads only its own fields, so one context serves them all.
static struct command step_command(int opcode) {
    struct command command = start(opcode);
    set(&command, 0x48, 24, qpn);
    set(&command, QPC + 0x40, 3, IBV_MTU_1024);
    set(&command, QPC + 0xa8, 24, qpn);
    set(&command, QPC + 0xf0, 16, 1);
    set(&command, QPC + 0x1e8, 8, 1);
    set(&command, QPC + 0x490, 3, 7);
    return command;
}

static int modify(struct command command) {
    return mlx5dv_devx_obj_modify(qp, &command, sizeof command, reply, 16);
}

static void connect_to_itself(void) {
    for (int opcode = 0x502; opcode <= 0x504; opcode++)
        CHECK(!modify(step_command(opcode)));
}

// Posts the first 8 bytes of `data`.
static void post(int opcode, uint32_t rkey, uint64_t address) {
    struct mlx5_wqe_ctrl_seg *ctrl = (void *)&memory[SQ + 64 * posted];
    int ds = opcode == MLX5_OPCODE_SEND ? 2 : 3;
    mlx5dv_set_ctrl_seg(ctrl, posted, opcode, 0, qpn, MLX5_WQE_CTRL_CQ_UPDATE, ds, 0, 0);
    *(struct mlx5_wqe_raddr_seg *)(ctrl + 1) = (struct mlx5_wqe_raddr_seg){htobe64(address), htobe32(rkey), 0};
    mlx5dv_set_data_seg((void *)(ctrl + ds - 1), 8, mr->lkey, (uintptr_t)data);
    __atomic_store_n((uint32_t *)&memory[QP_RECORD + 4], htobe32(++posted), __ATOMIC_SEQ_CST);
    __atomic_store_n((uint64_t *)uar->reg_addr, *(uint64_t *)ctrl, __ATOMIC_SEQ_CST);
}

static struct mlx5_cqe64 *next_cqe(void) {
    struct mlx5_cqe64 *cqe = (void *)&memory[CQ + 64 * polled++];
    while (__atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE) == 0xff)
        poll(NULL, 0, 1);
    return cqe;
}

static void traffic(void) {
    connect_to_itself();
    struct command query = step_command(0x50b);
    CHECK(!mlx5dv_devx_obj_query(qp, &query, 16, reply, sizeof reply));
    CHECK(get(QPC, 4) == 3 && get(QPC + 0xa8, 24) == qpn && get(QPC + 0xf0, 16) == 1);

    // Every link is 0, and the counter runs past the ring's end.
    for (int i = 0; i < 6; i++) {
        mlx5dv_set_data_seg((void *)&memory[RMP + i % 4 * 32 + 16], 8, mr->lkey, (uintptr_t)&data[8 + 8 * i]);
        __atomic_store_n((uint32_t *)&memory[RMP_RECORD], htobe32(i + 1), __ATOMIC_SEQ_CST);
        data[0] = 'a' + i;
        post(MLX5_OPCODE_SEND, 0, 0);
        struct mlx5_cqe64 *cqe = next_cqe();
        CHECK(mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_RESP_SEND && be16toh(cqe->wqe_counter) == i);
        CHECK(data[8 + 8 * i] == 'a' + i && mlx5dv_get_cqe_opcode(next_cqe()) == MLX5_CQE_REQ);
    }

    uint32_t index;
    CHECK(create(key_command(), &index));
    post(MLX5_OPCODE_RDMA_WRITE, index << 8 | 0x42, 0x1010);
    CHECK(mlx5dv_get_cqe_opcode(next_cqe()) == MLX5_CQE_REQ && data[1024 + 0x10] == data[0]);
    post(MLX5_OPCODE_RDMA_WRITE, index << 8 | 0x42, 0x10fc);
    CHECK(((struct mlx5_err_cqe *)next_cqe())->syndrome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
}

static void events(void) {
    struct mlx5dv_devx_event_channel *bare = mlx5dv_devx_create_event_channel(context, 1);
    struct mlx5dv_devx_event_channel *whole = mlx5dv_devx_create_event_channel(context, 0);
    CHECK(bare && !mlx5dv_devx_subscribe_devx_event(bare, cq, 2, &(uint16_t){0}, 77));
    CHECK(whole && !mlx5dv_devx_subscribe_devx_event(whole, qp, 2, &(uint16_t){LAST_WQE}, 88));
    connect_to_itself();
    __atomic_store_n((uint32_t *)&memory[CQ_RECORD + 4], 0, __ATOMIC_SEQ_CST);
    __atomic_store_n((uint64_t *)((char *)uar->base_addr + MLX5_CQ_DOORBELL), htobe64(cqn), __ATOMIC_SEQ_CST);
    post(MLX5_OPCODE_RDMA_WRITE, mr->rkey, (uintptr_t)data + 8);

    uint64_t event[9];
    CHECK(mlx5dv_devx_get_event(bare, (void *)event, 8) == 8 && event[0] == 77);
    CHECK(!modify(step_command(0x507)));
    CHECK(mlx5dv_devx_get_event(whole, (void *)event, sizeof event) == sizeof event && event[0] == 88);
    memcpy(reply, event + 1, 64);
    CHECK(get(0x8, 8) == LAST_WQE && get(0x1c8, 24) == qpn);
    CHECK(poll(&(struct pollfd){context->async_fd, POLLIN, 0}, 1, 0) == 0);
}

static void refuses(struct command command, int offset, int width, uint32_t value, uint32_t status) {
    set(&command, offset, width, value);
    CHECK(!create(command, NULL) && errno == EREMOTEIO && get(0, 8) == status);
}

static void refusals(void) {
    refuses(cq_command(), 0xe3, 5, 9, BAD_PARAMETER);
    refuses(cq_command(), 0x138, 8, 0, BAD_PARAMETER);
    refuses(rmp_command(), 0x3e0, 32, pdn, BAD_RESOURCE);
    refuses(qp_command(), QPC + 0x3e8, 24, cqn + 1, BAD_RESOURCE);
    refuses(key_command(), 0x300, 32, 2, BAD_PARAMETER);
    CHECK(!create(start(0xa00), NULL) && errno == EOPNOTSUPP);
    CHECK(modify(step_command(0x504)) == EREMOTEIO && get(0, 8) == BAD_QP_STATE);
    CHECK(mlx5dv_devx_obj_destroy(cq) == EBUSY && mlx5dv_devx_umem_dereg(umem) == EBUSY);
    CHECK(!mlx5dv_devx_obj_destroy(qp) && !mlx5dv_devx_obj_destroy(rmp));
    CHECK(!mlx5dv_devx_obj_destroy(cq) && !mlx5dv_devx_umem_dereg(umem));
}

static void corruption(void) {
    struct command commands[] = {cq_command(), rmp_command(), qp_command(), key_command()};
    int made = 0, rounds = 600;
    for (int i = 0; i < rounds; i++) {
        struct command command = commands[i % 4], step = step_command(0x502 + rand() % 13);
        for (int flips = 0; flips < 12; flips++) {
            command.words[1 + rand() % 71] ^= 1u << rand() % 32;
            step.words[3 + rand() % 65] ^= 1u << rand() % 32;
        }
        struct mlx5dv_devx_obj *object = create(command, NULL);
        CHECK(!object || (++made && !mlx5dv_devx_obj_destroy(object)));
        modify(step);
    }
    CHECK(0 < made && made < rounds);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    struct mlx5dv_context_attr attr = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX};
    CHECK(context = mlx5dv_open_device(ibv_get_device_list(NULL)[0], &attr));
    struct mlx5dv_pd exported = {0};
    struct mlx5dv_obj pd = {.pd = {ibv_alloc_pd(context), &exported}};
    CHECK(pd.pd.in && !mlx5dv_init_obj(&pd, MLX5DV_OBJ_PD));
    pdn = exported.pdn;
    CHECK(mr = ibv_reg_mr(pd.pd.in, data, sizeof data, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    CHECK(umem = mlx5dv_devx_umem_reg(context, memory, BYTES, IBV_ACCESS_LOCAL_WRITE));
    CHECK(uar = mlx5dv_devx_alloc_uar(context, MLX5DV_UAR_ALLOC_TYPE_NC));
    memset(&memory[CQ], 0xff, 4096);
    CHECK(cq = create(cq_command(), &cqn));
    CHECK(rmp = create(rmp_command(), &rmpn));
    CHECK(qp = create(qp_command(), &qpn));

    const char *names[] = {"traffic", "events", "refusals", "corruption"};
    void (*checks[])(void) = {traffic, events, refusals, corruption};
    for (int i = 0; i < 4; i++)
        if (!strcmp(argv[1], names[i]))
            return checks[i](), 0;
    return 1;
}
