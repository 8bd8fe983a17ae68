/* Uses its memory up to the limit, on command. With -DLOCKS it can lock all of it too.
 *
 *   take N     allocate N MB, and answer how many it got
 *   touch N    the same, and write to them
 *   lock       mlockall
 *   map AT N   map N bytes at AT and fill them, and check them in each round from then on
 */
#include "rounds.h"
#include <sys/mman.h>

static char *volatile kept;
static const unsigned char *filled;
static unsigned long filled_len;

static uint64_t one_round(uint64_t seed) {
    for (unsigned long i = 0; i < filled_len; i += 4096)
        CHECK(filled[i] == 0x5a);
    return churn(seed);
}

static void command(const char *line) {
    unsigned long wanted = 0, got = 0, at = 0;
    int touches = sscanf(line, "touch %lu", &wanted) == 1;
    if (touches || sscanf(line, "take %lu", &wanted) == 1)
        for (; got < wanted && (kept = malloc(1 << 20)); got++)
            memset(kept, 1, touches << 20);
    if (sscanf(line, "map %lu %lu", &at, &filled_len) == 2) {
        void *place = mmap((void *)at, filled_len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        CHECK(place == (void *)at);
        filled = memset(place, 0x5a, filled_len);
    /* cppcheck-suppress memleak */
    }
#ifdef LOCKS
    if (!strcmp(line, "lock"))
        CHECK(mlockall(MCL_CURRENT | MCL_FUTURE) == 0);
#endif
    answer("%lu", got);
}

int main(void) {
    return run_rounds(one_round, command);
}
