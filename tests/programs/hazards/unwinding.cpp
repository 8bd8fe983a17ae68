// Exceptions, backtraces and, with THREADS, cancellation, all through hot frames. On command it sleeps in the deepest
// of them before it unwinds.
#include "rounds.h"
#if __has_include(<execinfo.h>)
#include <execinfo.h>
#endif
#include <pthread.h>
#include <unwind.h>

enum Ending { RETURN, THROW_NUMBER, THROW_ERROR, TRACE, EXIT_THREAD, CANCEL_THREAD, ENDINGS };

static uint64_t trail;
static volatile int park_before = -1;

struct Cleanup {
    uint64_t mark;
    ~Cleanup() { trail = mix(trail, mark); }
};

struct Mistake {
    const char *text;
};
struct Overrun : Mistake {};

// The program's own frames count by their place in it. A copy's address would count as a library's.
static void note_frame(const void *address) {
    trail = mix(trail, is_copy(address) ? 1 : static_cast<const char *>(address) - __executable_start);
}

static _Unwind_Reason_Code walk_frame(_Unwind_Context *context, void *) {
    note_frame(reinterpret_cast<void *>(_Unwind_GetIP(context)));
    return _URC_NO_REASON;
}

// Calls to an unwinder in the same file are redirected for good, and no copy is entered from a page that has one.
#define APART __attribute__((section("apart"), aligned(4096)))

APART OPAQUE static void walk_frames() {
    _Unwind_Backtrace(walk_frame, nullptr);
    trail++;
}

// Arrays that are too short, and some that are long enough, on either side of what a wrapper keeps on its stack.
APART OPAQUE static void fill_arrays(int depth) {
#if __has_include(<execinfo.h>)
    static const int sizes[] = {0, 1, 3, 64, 65, 200};
    void *frames[200];
    if (depth > 0)
        fill_arrays(depth - 1);
    for (int size : sizes)
        for (int count = depth % 60 == 0 ? backtrace(frames, size) : 0; count > 0;)
            note_frame(frames[--count]);
#endif
    trail += depth;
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
        throw Overrun{{"too far"}};
    if (ending == TRACE) {
        walk_frames();
        fill_arrays(60);
    }
#ifdef THREADS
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
    } catch (const Mistake &error) {
        trail = mix(trail, error.text[depth]);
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
