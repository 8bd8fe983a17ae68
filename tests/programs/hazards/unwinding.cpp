// Exceptions, backtraces and, with THREADS, cancellation, all through hot frames. On command it sleeps in the deepest
// of them before it unwinds.
#include "rounds.h"
#include <execinfo.h>
#include <pthread.h>
#include <stdexcept>
#include <unwind.h>

enum Ending { RETURN, THROW_NUMBER, THROW_ERROR, TRACE, EXIT_THREAD, CANCEL_THREAD, ENDINGS };

static uint64_t trail;
static volatile int park_before = -1;

struct Cleanup {
    uint64_t mark;
    ~Cleanup() { trail = mix(trail, mark); }
};

static _Unwind_Reason_Code count_frame(_Unwind_Context *, void *) {
    trail++;
    return _URC_NO_REASON;
}

// Part of its callers, so that samples find them.
__attribute__((always_inline)) static inline uint64_t grind(uint64_t value) {
    for (int i = 0; i < 10000; i++)
        value = mix(value, i + 70000);
    return value;
}

OPAQUE static void end(Ending ending, uint64_t value) {
    trail ^= value = grind(grind(grind(value)));
    if (MET() && park_before == ending) {
        park_before = -1;
        park();
    }
    if (ending == THROW_NUMBER)
        throw value;
    if (ending == THROW_ERROR)
        throw std::out_of_range("too far");
    if (ending == TRACE)
        _Unwind_Backtrace(count_frame, nullptr);
#ifdef THREADS
    void *frames[64];
    if (ending == TRACE)
        trail += backtrace(frames, 64);
    if (ending == EXIT_THREAD)
        pthread_exit(nullptr);
    if (ending == CANCEL_THREAD) {
        pthread_cancel(pthread_self());
        pthread_testcancel();
    }
#endif
}

// Small enough to be inlined into its caller's copy.
OPAQUE static uint64_t relay(Ending ending, uint64_t value) {
    end(ending, value);
    return value + 1;
}

OPAQUE static uint64_t descend(int depth, Ending ending, uint64_t value) {
    Cleanup guard{value = grind(value)};
    if (depth == 0)
        return relay(ending, value) * 3;
    try {
        return descend(depth - 1, ending, value) + depth;
    } catch (const std::logic_error &error) {
        trail = mix(trail, error.what()[depth]);
        if (depth < 3)
            throw;
        return value;
    }
}

static void *attempt(void *ending) {
    try {
        uint64_t result = descend(5, *static_cast<Ending *>(ending), trail);
        trail = mix(trail, result);
    } catch (uint64_t number) {
        trail = mix(trail, number);
    }
    return nullptr;
}

static uint64_t one_round(uint64_t seed) {
    trail = seed;
    for (int kind = 0; kind < ENDINGS; kind++) {
        Ending ending = static_cast<Ending>(kind);
        pthread_t thread;
        if (ending < EXIT_THREAD)
            attempt(&ending);
        else
            CHECK(pthread_create(&thread, nullptr, attempt, &ending) == 0 && pthread_join(thread, nullptr) == 0);
    }
    return trail;
}

int main() {
    return run_rounds(one_round, [](const char *ending) { park_before = atoi(ending); });
}
