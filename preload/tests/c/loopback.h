// Traffic on one pair of QPs, through whichever libibverbs the caller has found.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { if (!(condition)) { fprintf(stderr, "%s:%d: %s, errno %d\n", __FILE__, __LINE__, #condition, errno); exit(1); } } while (0)

// These two are macros as well as functions.
#undef ibv_reg_mr
#undef ibv_get_device_list

#define EACH_VERB(DO) \
    DO(ibv_get_device_list) DO(ibv_free_device_list) DO(ibv_open_device) DO(ibv_close_device) DO(ibv_alloc_pd) DO(ibv_dealloc_pd) \
    DO(ibv_reg_mr) DO(ibv_dereg_mr) DO(ibv_create_cq) DO(ibv_destroy_cq) DO(ibv_create_qp) DO(ibv_modify_qp) DO(ibv_destroy_qp)

#define DECLARE(name) __typeof__(name) *name;
struct verbs { EACH_VERB(DECLARE) };

// The verbs that the linker finds.
#define ADDRESS(name) name,
#define LINKED_VERBS (&(struct verbs){EACH_VERB(ADDRESS)})

// Resets an RC QP of the first InfiniBand device, and connects it.
void connect_qp(const struct verbs *verbs, struct ibv_qp *qp, uint32_t peer);

// Makes two QPs, sends checked messages, and destroys all. It calls `midway` with work outstanding.
void exchange(const struct verbs *verbs, void (*midway)(void));
