/* Works for about a quarter of the time, which leaves the processor to the tools around it. */
#include "rounds.h"

static uint64_t serve(uint64_t seed) {
    usleep(2000);
    for (int i = 0; i < 4; i++)
        seed = churn(seed + BUILD);
    return seed;
}

int main(void) {
    return run_rounds(serve, NULL);
}
