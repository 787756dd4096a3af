// Two ranks check a burst of sends whose WQEs wrap the ring, a long message, and one-sided calls.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); MPI_Abort(MPI_COMM_WORLD, 1); } } while (0)
enum { BURST = 1500, LONG = 1 << 20, ROUNDS = 20 };

static void message(int rank, char *buffer, int length, char value) {
    memset(buffer, rank == 0 ? value : 0, length);
    if (rank == 0)
        MPI_Send(buffer, length, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(buffer, length, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(buffer[0] == value && buffer[length - 1] == value);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *buffer = malloc(LONG);
    for (int i = 0; i < BURST; i++)
        message(rank, buffer, i * 37 % 200 + 1, i | 1);
    message(rank, buffer, LONG, 7);

    long *words = calloc(4, sizeof *words), one = 1, zero = 0, old;
    MPI_Win window;
    MPI_Win_create(words, 4 * sizeof *words, sizeof *words, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (long i = 0; i < ROUNDS; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, !rank, 0, window);
        MPI_Put(&i, 1, MPI_LONG, !rank, 0, 1, MPI_LONG, window);
        MPI_Win_flush(!rank, window);
        MPI_Get(&old, 1, MPI_LONG, !rank, 0, 1, MPI_LONG, window);
        MPI_Win_flush(!rank, window);
        CHECK(old == i);
        MPI_Fetch_and_op(&one, &old, MPI_LONG, !rank, 1, MPI_SUM, window);
        MPI_Win_unlock(!rank, window);
        CHECK(old == i);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_fence(0, window);
    MPI_Accumulate(&one, 1, MPI_LONG, !rank, 2, 1, MPI_LONG, MPI_SUM, window);
    MPI_Compare_and_swap(&one, &zero, &old, MPI_LONG, !rank, 3, window);
    MPI_Win_fence(0, window);
    CHECK(words[0] == ROUNDS - 1 && words[1] == ROUNDS && words[2] == 1 && words[3] == 1 && old == 0);
    MPI_Win_free(&window);
    if (rank == 0)
        puts("all calls agree");
    MPI_Finalize();
}
