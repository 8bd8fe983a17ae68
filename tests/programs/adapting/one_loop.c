/* One long loop, in which every block is too hot for a tap.
 *
 *   stray   from now on, about a tenth of the time goes to a function that has never run
 */
#include "../rounds.h"

enum { TURNS = 100000, STEPS = 128, DETOUR = 16 };

OPAQUE static uint64_t direct(uint64_t x) { return x; }

OPAQUE static uint64_t detour(uint64_t x) {
    uint64_t nothing = x;
    for (int i = 0; i < DETOUR; i++)
        nothing = mix(nothing, 0x12345678 + i);
    __asm__ volatile("and $0, %0" : "+r"(nothing) : : "cc");
    return x + nothing;
}

static uint64_t (*volatile way)(uint64_t) = direct;

static uint64_t one_round(uint64_t x) {
    for (int i = 0; i < TURNS; i++) {
        for (int j = 0; j < STEPS; j++)
            x = mix(x + 0x12345, j);
        x = way(x) ^ 0x12345678;
    }
    return x;
}

static void command(const char *line) {
    CHECK(!strcmp(line, "stray"));
    way = detour;
    answer("done");
}

int main(void) { return run_rounds(one_round, command); }
