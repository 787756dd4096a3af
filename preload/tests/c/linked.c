// A program, or a plugin, that is linked to libibverbs. With an argument it forks in mid-traffic.
#include "loopback.h"
#include <sys/wait.h>
#include <unistd.h>

void run(void) { exchange(LINKED_VERBS, NULL); }

// The child opens the device for itself.
static void run_child(void) {
    int status;
    pid_t child = fork();
    if (!child)
        run(), exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char **arguments) {
    (void)arguments;
    CHECK(count == 1 || !ibv_fork_init());
    exchange(LINKED_VERBS, count > 1 ? run_child : NULL);
}
