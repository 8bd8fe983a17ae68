/* For `cargo xtask bench phases`: three workloads that share no hot code. The command `phase N` moves to another.
 *
 * Each is 64 functions whose checks jump over error handling that never runs, as in code built without a profile.
 */
#include "../../tests/programs/rounds.h"

/* In assembly, so that no compiler moves the handling out of the way. */
#define CHECKS ".rept 24\nadd %1, %0\ntest %1, %1\njnz 1f\n.rept 12\nimul $3, %0, %0\n.endr\n1:\n.endr\nxor %2, %0"
#define DEFINE(name)                                                                                                   \
    OPAQUE static uint64_t name(uint64_t x, uint64_t odd) {                                                            \
        __asm__ volatile(CHECKS : "+r"(x) : "r"(odd), "i"(0x10001 * __COUNTER__) : "cc");                              \
        return x;                                                                                                      \
    }
#define CALL(name) sum += name(i, seed | 1);
#define FOUR(use, name) use(name##0) use(name##1) use(name##2) use(name##3)
#define SIXTEEN(use, name) FOUR(use, name##0) FOUR(use, name##1) FOUR(use, name##2) FOUR(use, name##3)
#define ALL(use, name) SIXTEEN(use, name##0) SIXTEEN(use, name##1) SIXTEEN(use, name##2) SIXTEEN(use, name##3)
#define WORKLOAD(name)                                                                                                 \
    ALL(DEFINE, name)                                                                                                  \
    OPAQUE static uint64_t name(uint64_t seed) {                                                                       \
        uint64_t sum = 0;                                                                                              \
        for (int i = 0; i < 300; i++) {                                                                                \
            ALL(CALL, name)                                                                                            \
        }                                                                                                              \
        return sum;                                                                                                    \
    }

WORKLOAD(first)
WORKLOAD(second)
WORKLOAD(third)

static uint64_t (*const workloads[])(uint64_t) = {first, second, third};
static uint64_t expected[3][SEEDS];
static int phase;

static uint64_t one_round(uint64_t seed) {
    CHECK(workloads[phase](seed) == expected[phase][seed]);
    return seed;
}

static void command(const char *line) {
    CHECK(sscanf(line, "phase %d", &phase) == 1 && phase >= 0 && phase < 3);
    answer("done");
}

int main(void) {
    for (int i = 0; i < 3 * SEEDS; i++)
        expected[i / SEEDS][i % SEEDS] = workloads[i / SEEDS](i % SEEDS);
    return run_rounds(one_round, command);
}
