/* Four workloads that share no hot code, and a switch that turns all their branches the other way.
 *
 *   phase N   run workload N from now on
 *   flip      reverse the branches
 *   jit       spend the time in code that cannot be copied
 *   jumps     how many jumps one step of the first workload takes, found by single-stepping it
 *
 * Every round checks its result against the one from before `ready`.
 */
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "../rounds.h"

static int phase, flipped;
static void (*generated)(int);

/* In assembly, so that no compiler improves it. Each step skips three arms, where a better layout takes no branch. */
#define ARM(jump, operation) "test %1, %1\n" jump " 1f\n" operation "\n1:\n"
#define ARMS ARM("jz", "not %0") ARM("jnz", "neg %0")
#define STEP(n)                                                                                                        \
    __asm__ volatile(ARMS ARMS ARMS "xor %2, %0"                                                                       \
                     : "+r"(x)                                                                                         \
                     : "r"(flipped), "i"(0x10001 * (n))                                                                \
                     : "cc");
#define STEPS(n) STEP(n) STEP(n + 1) STEP(n + 2) STEP(n + 3) STEP(n + 4) STEP(n + 5) STEP(n + 6) STEP(n + 7)
#define WORKLOAD(name, n)                                                                                              \
    OPAQUE static uint64_t name##_step(uint64_t x) {                                                                   \
        STEPS(n) STEPS(n + 8) STEPS(n + 16) STEPS(n + 24) return x;                                                    \
    }                                                                                                                  \
    OPAQUE static uint64_t name(uint64_t x) {                                                                          \
        for (int i = 0; i < 200; i++) {                                                                                \
            for (int j = 0; j < 50; j++)                                                                               \
                x = name##_step(x);                                                                                    \
            x = mix(x, 0x12345678 + i);                                                                                \
        }                                                                                                              \
        return x;                                                                                                      \
    }

WORKLOAD(first, 100)
WORKLOAD(second, 200)
WORKLOAD(third, 300)

/* Its time goes to the arms, so samples show which of them run. */
#undef ARMS
#define ARMS ARM("jz", "imul $3, %0, %0\nimul $5, %0, %0") ARM("jnz", "imul $7, %0, %0\nimul $9, %0, %0")
WORKLOAD(fourth, 400)

static uint64_t (*const workloads[])(uint64_t) = {first, second, third, fourth};
static uint64_t expected[4][2][SEEDS];

/* A whole loop, since calls into the vDSO would leave much of the time in their callers, which can be copied. */
static void *generate(void) {
    static const unsigned char count_down[] = {0xff, 0xcf, 0x75, 0xfc, 0xc3};
    void *page = mmap(0, sizeof count_down, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    memcpy(page, count_down, sizeof count_down);
    CHECK(!mprotect(page, sizeof count_down, PROT_READ | PROT_EXEC));
    return page;
}

static uint64_t one_round(uint64_t seed) {
    if (generated)
        generated(2000000);
    else
        CHECK(workloads[phase](seed) == expected[phase][flipped][seed]);
    return seed;
}

static const unsigned char *last_instruction;
static volatile int jumps;

static void on_step(int number, siginfo_t *info, void *context) {
    const unsigned char *last = last_instruction;
    last_instruction = (const unsigned char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (last && (last[0] == 0xeb || (last[0] & 0xf0) == 0x70))
        jumps += last_instruction != last + 2;
    else if (last && last[0] == 0x0f && (last[1] & 0xf0) == 0x80)
        jumps += last_instruction != last + 6;
    else if (last)
        jumps += last[0] == 0xe9;
}

OPAQUE static void count_jumps(void) {
    last_instruction = NULL, jumps = 0;
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    __asm__ volatile("pushf; orl $0x100, (%%rsp); popf; nop" : : : "memory");
    first_step(1);
    __asm__ volatile("pushf; andl $~0x100, (%%rsp); popf" : : : "memory");
    answer("%d", jumps);
}

static void command(const char *line) {
    if (!strcmp(line, "jumps")) {
        count_jumps();
        return;
    }
    generated = strcmp(line, "jit") ? NULL : generate();
    if (!strcmp(line, "flip"))
        flipped = !flipped;
    else if (!generated)
        CHECK(sscanf(line, "phase %d", &phase) == 1 && phase >= 0 && phase < 4);
    answer("done");
}

int main(void) {
    for (int i = 0; i < 4 * 2 * SEEDS; i++) {
        flipped = i / SEEDS % 2;
        expected[i / SEEDS / 2][flipped][i % SEEDS] = workloads[i / SEEDS / 2](i % SEEDS);
    }
    flipped = 0;
    return run_rounds(one_round, command);
}
