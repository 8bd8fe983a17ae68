/* One indirect call, whose target moves on at each command. Every target gives the same results. */
#include "../rounds.h"

#define STEP(name)                                                                                                     \
    OPAQUE static uint64_t name(uint64_t hash, uint64_t value) {                                                       \
        /* The long constant gives it a door, after its first 16 bytes and before most of its work. */                 \
        return mix(mix(mix(mix(mix(hash, value) + 0x12345, 1), 2), 3), 4);                                             \
    }
STEP(first)
STEP(second)
STEP(third)
STEP(fourth)

static uint64_t (*const steps[])(uint64_t, uint64_t) = {first, second, third, fourth};
static uint64_t (*volatile step)(uint64_t, uint64_t) = first;

OPAQUE static uint64_t apply_steps(uint64_t hash) {
    for (int i = 0; i < 100000; i++)
        hash = step(hash, i) + 1;
    return hash;
}

static void move_on(const char *line) {
    step = steps[atoi(line) % 4];
    answer("moved");
}

int main(void) {
    return run_rounds(apply_steps, move_on);
}
