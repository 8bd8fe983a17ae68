/* Traces the process that its argument names, without stopping it, until its input ends. */
#include "rounds.h"
#include <sys/ptrace.h>

int main(int count, char **arguments) {
    CHECK(count == 2 && ptrace(PTRACE_SEIZE, atoi(arguments[1]), NULL, NULL) == 0);
    dprintf(1, "ready\n");
    while (getchar() != EOF) {
    }
    return 0;
}
