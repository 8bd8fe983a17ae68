/* A hot leaf that faults now and then. The handler returns from it, which takes the right stack. A timer's handler walks
 * the stack from wherever the thread is. */
#include "../rounds.h"

#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unwind.h>

uint64_t fetch(const uint64_t *word, uint64_t hash);
extern const char fetching[];
__asm__(".text\n.type fetch, @function\nfetch: .cfi_startproc\n"
        "lea (%rsi,%rsi,8), %rax\n test $0x700, %esi\n jnz fetching\n not %rax\n"
        "fetching: add (%rdi), %rax\n imul $0x1234567, %rax, %rax\n ror $17, %rax\n ret\n"
        ".cfi_endproc\n.size fetch, . - fetch");

static const uint64_t word = 5;
static const uint64_t *volatile words[2] = {&word, 0};
static volatile sig_atomic_t is_working;
static unsigned long walks;

static void on_fault(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(signal == SIGSEGV && !info->si_addr && registers[REG_RIP] == (greg_t)fetching);
    registers[REG_RIP] = *(greg_t *)registers[REG_RSP];
    registers[REG_RSP] += 8;
}

OPAQUE static uint64_t inner(uint64_t hash) {
    for (int i = 1; i <= 100000; i++)
        hash = fetch(words[i % 4096 == 0], hash) + i;
    return hash;
}

OPAQUE static uint64_t outer(uint64_t seed) {
    is_working = 1;
    seed = inner(seed);
    is_working = 0;
    return seed;
}

/* Frames from the signal's on: perhaps the leaf's, then one each of the two, in this order. */
static _Unwind_Reason_Code on_frame(struct _Unwind_Context *frame, void *seen) {
    const void *function = _Unwind_FindEnclosingFunction((char *)_Unwind_GetIP(frame) + 1);
    *(int *)seen = *(int *)seen * (function == inner || function == outer ? 10 : 1) + (function == inner) + 2 * (function == outer);
    return _URC_NO_REASON;
}

static void on_timer(int signal) {
    int seen = 0;
    if (signal == SIGALRM && is_working) {
        _Unwind_Backtrace(on_frame, &seen);
        CHECK(seen == 12 || seen == 2);
        walks += seen == 12;
    }
}

static void start_walking(const char *line) {
    const struct itimerval often = {{0, 500}, {0, 500}}, never = {{0, 0}, {0, 0}};
    CHECK(!setitimer(ITIMER_REAL, strcmp(line, "walk") ? &never : &often, 0));
    answer("%lu", walks);
}

int main(void) {
    struct sigaction fault = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    const struct sigaction timer = {.sa_handler = on_timer, .sa_flags = SA_RESTART};
    sigaddset(&fault.sa_mask, SIGALRM);
    CHECK(!sigaction(SIGSEGV, &fault, 0) && !sigaction(SIGALRM, &timer, 0));
    return run_rounds(outer, start_walking);
}
