/* Spends its time three calls deep, in frames of different sizes, and can be told to crash there.
 *
 *   crash    write through a null pointer in `inner`, once it has been reached through the cache
 *   map      open its perf map as a JIT would, and write a line: "map w" for its own offset, "map a" to append
 */
#include "rounds.h"

static uint64_t sink;
static uint64_t *volatile output = &sink;

/* Each function saves too many registers, or has too large a frame, for a debugger to guess its caller. */
OPAQUE static uint64_t inner(uint64_t seed, uint64_t *to) {
    volatile uint64_t scratch[40];
    for (int i = 0; i < 400; i++)
        scratch[i % 40] = seed = seed & 4 ? mix(seed, i) : seed * 1000003 + i;
    *to = scratch[seed % 40]; /* the fault */
    return seed;
}

OPAQUE static uint64_t middle(uint64_t seed) {
    volatile uint64_t scratch[100];
    for (int i = 0; i < 100; i++) {
        /* Enough work of its own for samples to find it. */
        for (int step = 0; step < 40; step++)
            scratch[i] = seed = mix(seed, step + 70000);
        seed += inner(seed, i == 50 && MET() ? output : &sink); /* the call of inner */
    }
    return seed + scratch[seed % 100];
}

OPAQUE static uint64_t outer(uint64_t seed) {
    for (int i = 0; i < 4; i++)
        seed = mix(middle(seed), seed); /* the call of middle */
    return seed;
}

static void command(const char *line) {
    if (!strcmp(line, "crash")) {
        output = NULL;
        return;
    }
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    static FILE *map;
    if (!map)
        map = fopen(path, line + strlen("map "));
    CHECK(map && fputs("1000 10 generated\n", map) >= 0 && !fflush(map));
    answer("written");
}

int main(void) {
    return run_rounds(outer, command);
}
