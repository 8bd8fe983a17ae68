/* Runs several times as fast either from a copy or from its own code, on any machine: the argument, "copy" or
 * "original", says where it wastes time. It wastes that in code that is never copied or counted. */
#include "../rounds.h"

static int wastes_in_copy;

void waste(uint64_t steps);
__asm__(".text; waste: imul %rax, %rax; dec %rdi; jnz waste; ret");

OPAQUE static uint64_t step(uint64_t value) {
    for (int i = 0; i < 2000; i++)
        value = mix(value, i + 70000);
    /* A door, for a progress counter. */
    __asm__ volatile("add $0x12345, %0" : "+r"(value));
    waste(MET() == wastes_in_copy ? 20000 : 1);
    return value;
}

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 50; i++)
        seed = step(seed);
    return seed;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    wastes_in_copy = !strcmp(arguments[1], "copy");
    return run_rounds(one_round, NULL);
}
