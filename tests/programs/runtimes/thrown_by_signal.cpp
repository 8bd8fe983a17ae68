// A timer's handler throws into whatever instruction of a hot loop it interrupts, a probe's too.
#include "rounds.h"
#include <signal.h>
#include <sys/time.h>
#include <ucontext.h>

static volatile long is_armed, words[4];

struct Witness {
    volatile long mark = 0x5eed5eed;
    ~Witness() {
        CHECK(mark == 0x5eed5eed);
        words[3] = 1;
    }
};

static void ring(int, siginfo_t *, void *context) {
    if (!is_armed)
        return;
    is_armed = 0;
    met_at(reinterpret_cast<void *>(static_cast<ucontext_t *>(context)->uc_mcontext.gregs[REG_RIP]));
    throw 1;
}

// The loop lies between two accesses that can throw, so one entry of the exception table covers it.
OPAQUE static void spin(volatile long *word, volatile long *armed) {
    Witness witness;
    *armed = 1;
    do {
        long value = word[0] + 70001;
        word[0] = value;
        if (value & 8)
            word[1] = value;
    } while (word[2] == 0);
    *armed = 0;
}

static uint64_t one_round(uint64_t seed) {
    words[3] = 0;
    try {
        spin(words, &is_armed);
    } catch (int) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, nullptr);
    }
    return seed + words[3];
}

int main() {
    struct sigaction action = {};
    action.sa_sigaction = ring;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    itimerval often = {{0, 200}, {0, 200}};
    CHECK(sigaction(SIGALRM, &action, nullptr) == 0 && setitimer(ITIMER_REAL, &often, nullptr) == 0);
    return run_rounds(one_round, nullptr);
}
