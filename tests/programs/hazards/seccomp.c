/* Dies if it calls madvise or restart_syscall, or the call that its argument names: mremap, munmap, or mmap for
 * executable memory. A thread sleeps, so that a stop would make the kernel use restart_syscall. */
#include "filter.h"
#include <pthread.h>
#include <sys/mman.h>

static void *sleeper(void *unused) {
    CHECK(sleep(100000) == 0);
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    const char *denied = count > 1 ? arguments[1] : "";
    if (!strcmp(denied, "mmap"))
        filter(SYS_mmap, PROT_EXEC, SECCOMP_RET_KILL_PROCESS);
    if (!strcmp(denied, "mremap"))
        filter(SYS_mremap, 0, SECCOMP_RET_KILL_PROCESS);
    if (!strcmp(denied, "munmap"))
        filter(SYS_munmap, 0, SECCOMP_RET_KILL_PROCESS);
    filter(SYS_madvise, 0, SECCOMP_RET_KILL_PROCESS);
    filter(SYS_restart_syscall, 0, SECCOMP_RET_KILL_PROCESS);
    CHECK(pthread_create(&thread, NULL, sleeper, NULL) == 0);
    return run_rounds(churn, NULL);
}
