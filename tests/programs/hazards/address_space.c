/* On command, grows its heap by 200 MB and its stack by 6. The argument "locked" makes it lock all future memory. */
#include "rounds.h"
#include <sys/mman.h>

OPAQUE static int recurse(int depth) {
    volatile char frame[4096];
    frame[0] = 1;
    return depth ? recurse(depth - 1) + frame[0] : 0;
}

static void grow(const char *line) {
    answer(sbrk(200 << 20) != (void *)-1 && recurse(1500) == 1500 ? "grown" : "blocked");
}

int main(int count, char **arguments) {
    CHECK(count == 1 || mlockall(MCL_FUTURE) == 0);
    return run_rounds(churn, grow);
}
