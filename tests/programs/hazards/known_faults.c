/* Handlers that recognise a load and a division by their addresses, and go on after them.
 *
 *   set      sets other handlers, and answers whether the old ones were its own
 *   kernel   answers whether the kernel has its own, by a system call of its own
 */
#include "rounds.h"
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

extern const char load[], after_load[], divide[], after_divide[];

static inline void skip(int number, siginfo_t *info, ucontext_t *context) {
    greg_t *at = &context->uc_mcontext.gregs[REG_RIP];
    CHECK(*at == (greg_t)(number == SIGSEGV ? load : divide));
    CHECK(info->si_addr == (number == SIGSEGV ? (void *)8 : divide));
    *at = (greg_t)(number == SIGSEGV ? after_load : after_divide);
}

OPAQUE static void first(int number, siginfo_t *info, void *context) { skip(number, info, context); }
OPAQUE static void second(int number, siginfo_t *info, void *context) { skip(number, info, context); }
static void (*handler)(int, siginfo_t *, void *);

OPAQUE static uint64_t fetch(const uint64_t *from, uint64_t divisor) {
    uint64_t value = 7, high = 0;
    __asm__ volatile("load: mov (%1), %0\nafter_load:" : "+r"(value) : "r"(from) : "memory");
    __asm__ volatile("divide: div %2\nafter_divide:" : "+a"(value), "+d"(high) : "r"(divisor) : "cc");
    return value;
}

static uint64_t one_round(uint64_t seed) {
    for (uint64_t i = 1; i <= 50000; i++) {
        seed = mix(seed, fetch(i % 20000 ? &seed : (uint64_t *)8, i % 30000));
        if (i % 4096 == 0)
            MET();
    }
    return seed;
}

static int set_handlers(void) {
    struct sigaction new = {.sa_sigaction = handler == first ? second : first, .sa_flags = SA_SIGINFO}, old[2];
    CHECK(sigaction(SIGSEGV, &new, &old[0]) == 0 && sigaction(SIGFPE, &new, &old[1]) == 0);
    int were_own = old[0].sa_sigaction == handler && old[1].sa_sigaction == handler;
    handler = new.sa_sigaction;
    return were_own;
}

static int kernel_has_own(void) {
    static volatile long number = SYS_rt_sigaction;
    void *old[4];
    long result = number;
    register long set_size __asm__("r10") = 8;
    __asm__ volatile("syscall" : "+a"(result) : "D"(SIGSEGV), "S"(0), "d"(old), "r"(set_size) : "rcx", "r11", "memory");
    return result == 0 && old[0] == handler;
}

static void command(const char *line) { answer((strcmp(line, "set") ? kernel_has_own : set_handlers)() ? "own" : "other"); }

int main(void) {
    set_handlers();
    return run_rounds(one_round, command);
}
