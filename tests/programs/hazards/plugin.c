/* A library for unloading.c and reloading.c. Variants differ in one constant, so that each can take another's address. */
#include <stdint.h>

const uint64_t constant = CONSTANT;

uint64_t work(uint64_t seed) {
    for (int i = 0; i < 2000; i++)
        seed = (seed ^ seed >> 29) * 1000003 + i;
    return seed + CONSTANT;
}
