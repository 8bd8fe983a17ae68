/* Dies if it maps executable memory, with the argument "mmap", or if it calls madvise or restart_syscall. A thread
 * sleeps, so that a stop would make the kernel use the latter. */
#include "filter.h"
#include <pthread.h>
#include <sys/mman.h>

static void *sleeper(void *unused) {
    CHECK(sleep(100000) == 0);
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    if (count > 1 && !strcmp(arguments[1], "mmap"))
        filter(SYS_mmap, PROT_EXEC, SECCOMP_RET_KILL_PROCESS);
    filter(SYS_madvise, 0, SECCOMP_RET_KILL_PROCESS);
    filter(SYS_restart_syscall, 0, SECCOMP_RET_KILL_PROCESS);
    CHECK(pthread_create(&thread, NULL, sleeper, NULL) == 0);
    return run_rounds(churn, NULL);
}
