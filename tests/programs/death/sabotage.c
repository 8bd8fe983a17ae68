/* Preloaded into reopt, to make one of its steps go wrong. SABOTAGE is "KIND NUMBER", counting from 1:
 *
 *   ptrace    killed after that ptrace request
 *   memory    killed after that write to the target's memory
 *   journal   killed halfway through that write to the journal
 *   disk      the disk fills up halfway through that write to the journal, and stays full
 *   stall     held up just before that PTRACE_INTERRUPT and each multiple of it, as by a hypervisor
 *
 * It says "sabotaged" on standard error when the step is reached. Processes that reopt starts are left alone.
 */
#include <errno.h>
#include <linux/ptrace.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static char chosen_kind[16];
static long chosen_step, steps;
static pid_t chosen_process;

__attribute__((constructor)) static void choose(void) {
    const char *plan = getenv("SABOTAGE");
    if (!plan || sscanf(plan, "%15s %ld", chosen_kind, &chosen_step) != 2)
        abort();
    chosen_process = getpid();
    unsetenv("LD_PRELOAD");
}

static int is_due(const char *kind) {
    if (getpid() != chosen_process || strcmp(kind, chosen_kind))
        return 0;
    if (__atomic_add_fetch(&steps, 1, __ATOMIC_SEQ_CST) != chosen_step)
        return 0;
    syscall(SYS_write, 2, "sabotaged\n", 10);
    return 1;
}

static int path_has(int file, const char *part) {
    char link[64], path[256] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, part);
}

/* reopt makes no PEEK request, whose result libc would have to convert. */
long ptrace(int request, ...) {
    va_list arguments;
    va_start(arguments, request);
    int thread = va_arg(arguments, int);
    void *address = va_arg(arguments, void *), *data = va_arg(arguments, void *);
    va_end(arguments);
    if (request == PTRACE_INTERRUPT && is_due("stall")) {
        steps = 0;
        usleep(30000);
    }
    long result = syscall(SYS_ptrace, request, thread, address, data);
    if (is_due("ptrace"))
        raise(SIGKILL);
    return result;
}

ssize_t pwrite64(int file, const void *bytes, size_t len, off64_t at) {
    int to_target = path_has(file, "/mem");
    ssize_t result = syscall(SYS_pwrite64, file, bytes, len, at);
    if (to_target && is_due("memory"))
        raise(SIGKILL);
    return result;
}

ssize_t write(int file, const void *bytes, size_t len) {
    static int disk_is_full;
    if (!path_has(file, ".journal"))
        return syscall(SYS_write, file, bytes, len);
    if (disk_is_full) {
        errno = ENOSPC;
        return -1;
    }
    int dies = is_due("journal");
    disk_is_full = is_due("disk");
    ssize_t result = syscall(SYS_write, file, bytes, dies || disk_is_full ? len / 2 : len);
    if (dies)
        raise(SIGKILL);
    return result;
}
