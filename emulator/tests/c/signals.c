// Makes calls under a fast timer whose handler has no SA_RESTART. The argument says who makes them.
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) do { if (!(condition)) { fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition); exit(1); } } while (0)

static volatile sig_atomic_t alarms;
static sigset_t alarm_alone;

static void count_alarm(int signal) {
    alarms += signal == SIGALRM;
}

static void *make_calls(void *fifo) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context && !pthread_sigmask(SIG_UNBLOCK, &alarm_alone, NULL));
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL));
    while (alarms < 100) {
        struct ibv_pd *pd = ibv_alloc_pd(context);
        struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
        CHECK(pd && channel && !ibv_dealloc_pd(pd) && !ibv_destroy_comp_channel(channel));
        struct ibv_context *second = ibv_open_device(devices[0]);
        CHECK(second && !ibv_close_device(second) && !stat("/", &(struct stat){0}));
    }

    // A call that really waits is still interrupted.
    int ends[2];
    CHECK(!pipe(ends) && read(ends[0], ends, 1) == -1 && errno == EINTR);
    CHECK(open(fifo, O_RDONLY) == -1 && errno == EINTR);
    return NULL;
}

int main(int argc, char **argv) {
    CHECK(argc == 3 && !mkfifo(argv[2], 0600));
    sigaddset(&alarm_alone, SIGALRM);
    CHECK(!sigprocmask(SIG_BLOCK, &alarm_alone, NULL));
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm}, NULL));
    pthread_t thread;
    int status;
    if (!strcmp(argv[1], "thread"))
        CHECK(!pthread_create(&thread, NULL, make_calls, argv[2]) && !pthread_join(thread, NULL));
    else if (!strcmp(argv[1], "child") && fork())
        CHECK(wait(&status) > 0 && status == 0);
    else
        make_calls(argv[2]);
}
