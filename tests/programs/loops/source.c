/* A loop with two paths, whose source lines the test knows by their comments. */
#include "rounds.h"

static volatile uint64_t odd, even, third;

OPAQUE uint64_t alternate(uint64_t hash, const volatile uint8_t *kinds, int count) {
#pragma clang loop unroll(disable)
    for (int i = 0; i < count; i++) {
        if (kinds[i])
            odd = odd + hash; /* odd */
        else
            even = hash * 3, third = hash; /* even */
        hash = mix(hash, i);
    }
    return hash;
}

static uint8_t kinds[1000];

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 100; i++)
        seed = alternate(seed, kinds, sizeof kinds);
    return seed;
}

int main(void) {
    for (size_t i = 0; i < sizeof kinds; i++)
        kinds[i] = i % 4 != 3;
    return run_rounds(one_round, NULL);
}
