// One hot loop that threads, a signal handler and recursive calls all run at once, and that exceptions leave.
// The handler also unwinds from wherever the signal arrived, and must reach the frame that started the work.

#include <signal.h>
#include <sys/time.h>
#include <unwind.h>

#include <exception>
#include <thread>

#include "rounds.h"

static thread_local volatile bool inside;
static thread_local volatile uint64_t odd, even;
static uint64_t expected, handled;

OPAQUE static uint64_t may_throw(uint64_t value) {
    if (value % 8192 == 0)
        throw value;
    return value * 3;
}

static uint64_t (*volatile indirect)(uint64_t) = may_throw;

extern "C" OPAQUE uint64_t contested(uint64_t hash, int count, int depth, bool throws) {
    for (int i = 0; i < count; i++) {
        hash = mix(hash, i);
        if (i & 1)
            odd = hash;
        else
            even = hash;
        if (depth > 0 && hash % 128 == 0)
            hash ^= contested(hash, 40, depth - 1, throws);
        if (i & 1)
            even = hash += throws ? indirect(hash) : 1;
        else
            odd = hash += throws ? may_throw(hash) : 2;
    }
    return hash;
}

OPAQUE static uint64_t work(uint64_t hash) {
    for (int i = 0; i < 200; i++) {
        try {
            hash = contested(hash, 500, 2, true);
        } catch (uint64_t thrown) {
            hash = mix(thrown, i);
        }
    }
    return hash;
}

static thread_local void *volatile marked_frame;

OPAQUE static uint64_t marked_work(uint64_t seed) {
    marked_frame = __builtin_frame_address(0);
    sigset_t none;
    sigemptyset(&none);
    CHECK(pthread_sigmask(SIG_SETMASK, &none, nullptr) == 0);
    inside = true;
    uint64_t result = work(seed);
    inside = false;
    return result;
}

static _Unwind_Reason_Code look_for_mark(_Unwind_Context *context, void *found) {
    *static_cast<bool *>(found) |= _Unwind_GetCFA(context) == reinterpret_cast<uintptr_t>(marked_frame) + 16;
    return _URC_NO_REASON;
}

static void on_signal(int, siginfo_t *, void *context) {
    CHECK(contested(7, 30, 1, false) == expected);
    uintptr_t at = static_cast<ucontext_t *>(context)->uc_mcontext.gregs[REG_RIP];
    // The unwinder's own frames, while it installs a handler's context, cannot be walked.
    if (inside && !std::uncaught_exceptions()) {
        bool found = false;
        _Unwind_Backtrace(look_for_mark, &found);
        if (!found)
            dprintf(2, "no way up from %#lx\n", static_cast<unsigned long>(at));
        __atomic_fetch_add(&handled, 1, __ATOMIC_RELAXED);
    }
}

static uint64_t one_round(uint64_t seed) {
    uint64_t results[3];
    std::thread threads[3];
    for (int i = 0; i < 3; i++)
        threads[i] = std::thread([&results, i, seed] { results[i] = marked_work(seed * 3 + i); });
    for (auto &thread : threads)
        thread.join();
    return mix(mix(results[0], results[1]), results[2]);
}

static void command(const char *) { answer("%lu", static_cast<unsigned long>(handled)); }

int main() {
    expected = contested(7, 30, 1, false);
    work(0);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    CHECK(sigaction(SIGALRM, &action, nullptr) == 0);
    // Only the workers take the signal: each unblocks it for itself.
    itimerval timer = {{0, 500}, {0, 500}};
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    CHECK(pthread_sigmask(SIG_BLOCK, &alarm, nullptr) == 0 && setitimer(ITIMER_REAL, &timer, nullptr) == 0);
    return run_rounds(one_round, command);
}
