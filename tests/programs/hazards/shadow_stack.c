/* On command, single-steps itself through a round and keeps a shadow stack as the processor would. Answers with the
 * number of returns that it checked in a cache, and of all returns for which the processor would have faulted. Built
 * with -fcf-protection. */
#include "rounds.h"
#include <signal.h>
#include <ucontext.h>

static uint64_t shadow[64], last_ip, last_sp;
static int depth, checked, faults;

static void on_step(int number, siginfo_t *info, void *context) {
    const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uint64_t ip = registers[REG_RIP], sp = registers[REG_RSP];
    const unsigned char *last = (const unsigned char *)last_ip;
    while (last && (*last == 0x2e || *last == 0x3e || *last == 0xf2 || *last == 0xf3 || (*last & 0xf0) == 0x40))
        last++;
    if (last && (last[0] == 0xe8 || (last[0] == 0xff && (last[1] >> 3 & 7) == 2))) {
        CHECK(depth < 64 && sp == last_sp - 8);
        shadow[depth++] = *(const uint64_t *)sp;
    } else if (last && (last[0] == 0xc3 || last[0] == 0xc2)) {
        faults += depth == 0 || shadow[--depth] != ip;
        checked += is_copy(last);
    }
    last_ip = ip;
    last_sp = sp;
}

OPAQUE static uint64_t seldom(uint64_t value) {
    return value * 1000003;
}

/* It has an exit that only the command takes. */
OPAQUE static uint64_t inner(uint64_t value, int rare) {
    value = mix(value, 3) + 0x12345;
    return rare ? seldom(value) + 1 : mix(value ^ 0x54321, 70000);
}

OPAQUE static uint64_t outer(uint64_t value, int times, int rare) {
    uint64_t (*volatile by_pointer)(uint64_t, int) = inner;
    for (int i = 0; i < times; i++)
        value = by_pointer(inner(value, rare & i), rare & i >> 1);
    return value;
}

static uint64_t one_round(uint64_t seed) {
    return outer(seed, 30000, 0);
}

OPAQUE static void step_through(const char *line) {
    last_ip = depth = checked = faults = 0;
    __asm__ volatile("pushf; orl $0x100, (%%rsp); popf; nop" : : : "memory");
    outer(1, 8, 0);
    outer(1, 8, 1);
    __asm__ volatile("pushf; andl $~0x100, (%%rsp); popf" : : : "memory");
    answer("%d %d", checked, faults + depth);
}

int main(void) {
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    return run_rounds(one_round, step_through);
}
