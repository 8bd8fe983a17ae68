/* A hot loop writes to a protected page. The handler lifts the protection, and the instruction runs again. */
#include "rounds.h"
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

static uint64_t *page;
static volatile int faults;

static void repair(int number, siginfo_t *info, void *context) {
    CHECK(info->si_addr == &page[7] && mprotect(page, 4096, PROT_READ | PROT_WRITE) == 0);
    CHECK(!is_copy((const void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]));
    faults++;
}

OPAQUE static uint64_t fill(uint64_t value) {
    for (int i = 0; i < 50000; i++) {
        value = mix(value, i + 70000);
        if (i % 4096 == 7)
            MET();
        if (i % 16 == 15)
            page[7] = value;
    }
    return page[7];
}

static uint64_t one_round(uint64_t seed) {
    faults = 0;
    CHECK(mprotect(page, 4096, PROT_NONE) == 0);
    seed = fill(seed);
    return seed + faults;
}

int main(void) {
    page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = repair, .sa_flags = SA_SIGINFO}, NULL);
    return run_rounds(one_round, NULL);
}
