/* Recurses past the end of a stack segment. Built for split stacks, whose helper goes on from its return address plus one. */
#include "rounds.h"

OPAQUE static uint64_t dive(uint64_t value, int depth) {
    volatile uint64_t ballast[128];
    for (int i = 0; i < 1024; i++)
        ballast[i % 128] = value = mix(value, i + 70000);
    MET();
    return depth ? dive(value, depth - 1) + ballast[value % 128] : value;
}

static uint64_t one_round(uint64_t seed) {
    return dive(seed, 200);
}

int main(void) {
    return run_rounds(one_round, NULL);
}
