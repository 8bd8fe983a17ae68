/* Sums its own code in every round. WAY says how it finds the end of that. */
#include "rounds.h"

#if WAY == 1
extern const char etext[];
#define START __executable_start
#define END etext
#elif WAY == 2
extern const char etext[];
static const char *volatile bounds[] = {__executable_start, etext};
#define START bounds[0]
#define END bounds[1]
#elif WAY == 3
extern const char __start_summed[], __stop_summed[];
#define START __start_summed
#define END __stop_summed
#else
const char path[] = "/proc/self/mem";
#define START __executable_start
#define END (const char *)text_end
#endif

__attribute__((section("summed"))) OPAQUE static uint64_t sum(uint64_t hash) {
    /* cppcheck-suppress comparePointers */
    for (const volatile char *at = START; at < END; at++)
        hash = hash & 64 ? mix(hash, *at) : hash * 1000003 + *at;
    return hash;
}

static uint64_t one_round(uint64_t seed) {
    return churn(sum(seed));
}

int main(void) {
    return run_rounds(one_round, NULL);
}
