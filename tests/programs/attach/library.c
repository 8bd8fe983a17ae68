/* A shared library for containers.cpp. */
#include <stdint.h>

uint64_t collatz_steps(uint64_t number) {
    uint64_t steps = 0;
    /* The long constant gives the loop a door. */
    for (; number > 1; steps += 0x10001)
        number = number % 2 ? number * 3 + 1 : number / 2;
    return steps;
}
