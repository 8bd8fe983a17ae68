/* An idle parent that starts children on command, and answers with each one's process ID. All end when its input does,
 * and its status says whether any has gone wrong unasked.
 *
 *   server NAME   takes that name, and so do its children
 *
 *   busy      a child that works, and checks every result
 *   idle      a child that waits
 *   renamed   a busy child with another name
 *   orphan    an idle grandchild whose parent has ended
 *   exec      a busy child that starts this program anew
 *   breeder   a child that keeps forking children, each of which works for a moment
 *   crash     a child that dies of SIGSEGV at once
 */
#include "rounds.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { LIFELINE = 100 };

static uint64_t expected[SEEDS];

static int is_over(int milliseconds) {
    struct pollfd lifeline = {LIFELINE, POLLIN, 0};
    return poll(&lifeline, 1, milliseconds) > 0;
}

OPAQUE static void work(void) {
    for (int seed = 0; seed < SEEDS; seed++)
        CHECK(churn(seed) == expected[seed]);
}

static void breed(void) {
    while (!is_over(0)) {
        if (!fork()) {
            work();
            is_over(150);
            _exit(0);
        }
        is_over(20);
        for (int status; waitpid(-1, &status, WNOHANG) > 0;)
            CHECK(status == 0);
    }
}

static void live(const char *role, const char *name) {
    if (!strcmp(role, "orphan") && fork())
        _exit(0);
    if (!strcmp(role, "exec"))
        execl("/proc/self/exe", "server", name, "busy", NULL);
    if (!strcmp(role, "renamed"))
        prctl(PR_SET_NAME, "renamed");
    answer("%d", getpid());
    if (!strcmp(role, "crash")) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        raise(SIGSEGV);
    }
    if (!strcmp(role, "breeder"))
        breed();
    int is_busy = !strcmp(role, "busy") || !strcmp(role, "renamed");
    while (!is_over(is_busy ? 0 : -1))
        work();
    _exit(0);
}

int main(int argc, char **argv) {
    CHECK(argc > 1 && prctl(PR_SET_NAME, argv[1]) == 0);
    for (int seed = 0; seed < SEEDS; seed++)
        expected[seed] = churn(seed);
    if (argc > 2)
        live(argv[2], argv[1]);
    int lifeline[2], failures = 0;
    CHECK(pipe(lifeline) == 0 && dup2(lifeline[0], LIFELINE) == LIFELINE);
    dprintf(1, "ready\n");
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        line[strcspn(line, "\n")] = 0;
        for (int status; waitpid(-1, &status, WNOHANG) > 0;)
            failures += status != 0;
        failures -= !strcmp(line, "crash");
        if (!fork()) {
            close(lifeline[1]);
            live(line, argv[1]);
        }
    }
    close(lifeline[1]);
    for (int status; wait(&status) > 0;)
        failures += status != 0;
    return failures != 0;
}
