/* On command, sleeps with cache addresses in a parked coroutine, a jmp_buf, a signal frame and its own stack. */
#include "rounds.h"
#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>

static ucontext_t home, away;
static jmp_buf landing;
static uint64_t shared;
static volatile int wanted, coroutine_in_cache, landing_in_cache;
/* Called directly, it would be called from the original. */
static int (*volatile set_landing)(jmp_buf) = _setjmp;

OPAQUE static void yield(void) {
    // cppcheck-suppress swapcontextCalled
    CHECK(swapcontext(&away, &home) == 0);
}

OPAQUE static void coroutine_step(void) {
    for (int i = 0; i < 20000; i++)
        shared = mix(shared, i + 70000);
    coroutine_in_cache = MET();
    yield();
    shared++;
}

static void coroutine(void) {
    for (;;)
        coroutine_step();
}

static void on_tick(int number, siginfo_t *info, void *context) {
    const void *interrupted = (const void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    void *frames[32];
    if (wanted && coroutine_in_cache && landing_in_cache && is_copy(interrupted)) {
        wanted = 0;
        int depth = backtrace(frames, 32);
        park();
        CHECK(depth > 5 && backtrace(frames, 32) == depth);
    }
}

OPAQUE static void work_then_jump(void) {
    for (int i = 0; i < 50000; i++)
        shared = mix(shared, i + 70000);
    landing_in_cache = 0;
    longjmp(landing, 1);
}

OPAQUE static void catch_jump(void) {
    for (int i = 0; i < 20000; i++)
        shared = mix(shared, i + 80000);
    if (!set_landing(landing)) {
        landing_in_cache = MET();
        work_then_jump();
    }
}

static uint64_t one_round(uint64_t seed) {
    shared = seed;
    // cppcheck-suppress swapcontextCalled
    CHECK(swapcontext(&home, &away) == 0);
    catch_jump();
    return shared;
}

static void park_soon(const char *line) {
    wanted = 1;
}

int main(void) {
    static char stack[1 << 18];
    void *frame;
    /* The first one loads the unwinder, which a handler must not. */
    backtrace(&frame, 1);
    // cppcheck-suppress getcontextCalled
    getcontext(&away);
    away.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    // cppcheck-suppress makecontextCalled
    makecontext(&away, coroutine, 0);
    // cppcheck-suppress swapcontextCalled
    CHECK(swapcontext(&home, &away) == 0);
    sigaction(SIGVTALRM, &(struct sigaction){.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL);
    return run_rounds(one_round, park_soon);
}
