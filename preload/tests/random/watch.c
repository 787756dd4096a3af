// Shows each change to libmlx5's rings, doorbell records and UAR pages.
//
// Exporting a queue would hand it back to libmlx5. So this finds the memory by standing in for the
// calls that libmlx5 allocates and maps it with.
#include "random.h"
#include <limits.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE = 4096, ARM = 0x20, REGISTERS = 0x800, HALF = 256, HALVES = 4, LINE = 32 };
// What the emulator leaves in a word of a register that it has read.
static const char BLANK[8] = "\xff" "blank\xff";

static struct region {
    uint8_t *memory, *seen;
    size_t length;
    char kind;
} regions[128];
static unsigned region_count;
static uint8_t *newest;

extern void *__libc_memalign(size_t, size_t);
extern void __libc_free(void *);

void watch(void *memory, size_t length, char kind) {
    CHECK(region_count < COUNT(regions));
    regions[region_count++] = (struct region){memory, memcpy(malloc(length), memory, length), length, kind};
    if (kind == 'r' && !newest)
        newest = memory;
}

void watch_as_cq(void *ring) {
    for (struct region *it = regions; it < regions + region_count; it++)
        if (it->memory == ring)
            it->kind = 'c';
}

void unwatch(void *memory) {
    if (memory == newest)
        newest = NULL;
    for (struct region *it = regions; it < regions + region_count; it++)
        if (it->memory == memory) {
            __libc_free(it->seen);
            memmove(it, it + 1, (regions + --region_count - it) * sizeof *it);
            return;
        }
}

// The first ring that was allocated since the last call.
uint8_t *newest_ring(void) {
    uint8_t *ring = newest;
    newest = NULL;
    return ring;
}

static bool is_libmlx5(void *code) {
    Dl_info info;
    return dladdr(code, &info) && strstr(info.dli_fname, "/libmlx5.so");
}

// The release of rdma-core, from a name such as libmlx5.so.1.24.44.0.
int rdma_core_release(void) {
    Dl_info info;
    int release;
    char path[PATH_MAX];
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "mlx5dv_is_supported"), &info) && realpath(info.dli_fname, path));
    CHECK(sscanf(strrchr(path, '/'), "/libmlx5.so.1.%*d.%d", &release) == 1);
    return release;
}

int posix_memalign(void **memory, size_t alignment, size_t length) {
    if (!(*memory = __libc_memalign(alignment, length)))
        return ENOMEM;
    if (alignment >= PAGE && is_libmlx5(__builtin_return_address(0)))
        watch(memset(*memory, 0, length), length, 'r');
    return 0;
}

void free(void *memory) {
    if (memory && (uintptr_t)memory % PAGE == 0)
        unwatch(memory);
    __libc_free(memory);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    void *memory = (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
    if (memory != MAP_FAILED && fd >= 0 && protection & PROT_WRITE && is_libmlx5(__builtin_return_address(0)))
        watch(memory, PAGE, 'u');
    return memory;
}
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int munmap(void *memory, size_t length) {
    unwatch(memory);
    return syscall(SYS_munmap, memory, length);
}

static void show_bytes(const void *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) {
        uint8_t byte = ((const uint8_t *)bytes)[i];
        if (i % 4 == 0)
            putchar_unlocked(' ');
        putchar_unlocked("0123456789abcdef"[byte >> 4]);
        putchar_unlocked("0123456789abcdef"[byte & 15]);
    }
    putchar_unlocked('\n');
}

// Replaces the doorbell that was just rung with a plain one for `wqe`.
void mend_doorbell(const void *wqe) {
    for (struct region *page = regions; page < regions + region_count; page++)
        for (size_t at = REGISTERS; page->kind == 'u' && at < REGISTERS + HALVES * HALF; at += HALF)
            if (memcmp(page->memory + at, page->seen + at, HALF))
                for (size_t word = 0; word < HALF; word += 8)
                    memcpy(page->memory + at + word, word ? BLANK : wqe, 8);
}

static void show_registers(struct region *page) {
    for (size_t at = REGISTERS; at < REGISTERS + HALVES * HALF; at += HALF) {
        uint8_t *half = page->memory + at;
        size_t length = HALF;
        while (length && !memcmp(half + length - 8, BLANK, 8))
            length -= 8;
        if (length && memcmp(half, page->seen + at, HALF)) {
            // Each library alternates between the halves by itself, on a register that both ring.
            printf("  doorbell u%td+%zx", page - regions, w.mixed ? at & ~HALF : at);
            show_bytes(half, length);
        }
        // The next store to this half may be shorter, and come before the device looks.
        for (size_t word = 8; word < length; word += 8)
            memcpy(half + word, BLANK, 8);
        memcpy(page->seen + at, half, HALF);
    }
}

// Clears the index of the WQE, if `line` is the second half of a receive's CQE.
static void hide_entry(uint8_t *line) {
    int opcode = line[LINE - 1] >> 4;
    if ((opcode >= MLX5_CQE_RESP_WR_IMM && opcode <= MLX5_CQE_RESP_SEND_INV) || opcode == MLX5_CQE_RESP_ERR)
        memset(line + offsetof(struct mlx5_cqe64, wqe_counter) - LINE, 0, 2);
}

void show_changes(void) {
    for (struct region *it = regions; !w.building && it < regions + region_count; it++) {
        if (!memcmp(it->memory, it->seen, it->length))
            continue;
        if (it->kind == 'u')
            show_registers(it);
        for (size_t at = 0; at < it->length; at += LINE) {
            size_t length = it->length - at < LINE ? it->length - at : LINE;
            if (!memcmp(it->memory + at, it->seen + at, length))
                continue;
            uint8_t old[LINE], new[LINE];
            memcpy(old, it->seen + at, length), memcpy(new, it->memory + at, length), memcpy(it->seen + at, new, length);
            if (it->kind == 'c' && at % BLOCK && has_another_srq_order())
                hide_entry(old), hide_entry(new);
            if (memcmp(old, new, length)) {
                printf("  %c%td+%zx", it->kind, it - regions, at);
                // A CQ's number follows the arm word, and depends on how many the library has made.
                show_bytes(new, it->kind == 'u' && at == ARM ? 4 : length);
            }
        }
    }
}
