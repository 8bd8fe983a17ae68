/* Lends rounds.h to programs in other languages. */
#include "rounds.h"

extern int met_here(void) __attribute__((alias("MET")));

int host_rounds(uint64_t (*round)(uint64_t seed)) {
    return run_rounds(round, NULL);
}
