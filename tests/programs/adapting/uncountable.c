/* One short loop that never ends, so that no instruction runs seldom enough to count its progress by. */
#include "../rounds.h"

int main(void) {
    dprintf(1, "ready\n");
    for (volatile uint64_t value = 1;;)
        value = value * 1000003 + 70000;
}
