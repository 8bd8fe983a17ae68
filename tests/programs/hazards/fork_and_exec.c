/* "fork" makes a child that works until its parent ends, as soon as a cache is running. "exec" starts again. */
#include "rounds.h"
#include <signal.h>
#include <sys/prctl.h>

static volatile int wants_child;
static int is_child;
static char **command_line;

OPAQUE static void make_child(void) {
    pid_t child = fork();
    wants_child = 0;
    if ((is_child = child == 0))
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    else
        answer("%d", child);
}

OPAQUE static uint64_t work(uint64_t seed) {
    for (int i = 0; i < 50000; i++)
        seed = mix(seed, i + 70000);
    if (MET() && wants_child)
        make_child();
    return seed;
}

static uint64_t one_round(uint64_t seed) {
    uint64_t result = work(seed);
    while (is_child)
        CHECK(work(seed) == result);
    return result;
}

static void command(const char *line) {
    wants_child = 1;
    if (!strcmp(line, "exec"))
        CHECK(execv(command_line[0], command_line) == 0);
}

int main(int count, char **arguments) {
    command_line = arguments;
    return run_rounds(one_round, command);
}
