// Makes calls under a fast timer whose handler has no SA_RESTART. The argument says who makes them.
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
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
    int file = fcntl(fileno(tmpfile()), F_DUPFD, 512);
    while (alarms < 100) {
        for (int i = 0; i < 20; i++)
            CHECK(write(file, "four", 4) == 4);
        char path[] = "/sys/class/infiniband";
        CHECK(!chdir(path) && !strcmp(path, "/sys/class/infiniband") && !access("mlx5_0", F_OK));
        struct ibv_pd *pd = ibv_alloc_pd(context);
        struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
        CHECK(pd && channel && !ibv_dealloc_pd(pd) && !ibv_destroy_comp_channel(channel));
        struct ibv_context *second = ibv_open_device(devices[0]);
        CHECK(second && !ibv_close_device(second) && !stat("/", &(struct stat){0}));
    }

    // A call that really waits is still interrupted.
    int ends[2];
    CHECK(!pipe(ends) && read(ends[0], ends, 1) == -1 && errno == EINTR);
    CHECK(epoll_wait(epoll_create(1), &(struct epoll_event){0}, 1, -1) == -1 && errno == EINTR);
    CHECK(open(fifo, O_RDONLY) == -1 && errno == EINTR);
    return NULL;
}

// The first child's SIGCHLD is ignored, so only the second child's write ends the wait.
static void outwait_a_child(void) {
    int ends[2], poller = epoll_create(1);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(!pipe(ends) && !epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event));
    for (int child = 1; child <= 2; child++)
        if (!fork())
            _exit(usleep(child * 20000) || (child == 2 && write(ends[1], "", 1) != 1));
    CHECK(epoll_wait(poller, &event, 1, -1) == 1 && wait(NULL) > 0 && wait(NULL) > 0);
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
    else if (!strcmp(argv[1], "parent"))
        outwait_a_child();
    else if (!strcmp(argv[1], "child") && fork())
        CHECK(wait(&status) > 0 && status == 0);
    else
        make_calls(argv[2]);
}
