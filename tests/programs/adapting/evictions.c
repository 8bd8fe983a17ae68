/* Eight threads run one of six sets of functions, and park coroutines in the middle of them.
 *
 *   next     go on to the next set, and wake the coroutines that were parked three sets ago
 *   woken    how many coroutines have come back to a cache address
 *
 * Half the functions make calls. Every result is checked against the one from before `ready`.
 */
#include <pthread.h>
#include <ucontext.h>

#include "../rounds.h"

enum { THREADS = 8, SETS = 6, FUNCTIONS = 64, PARKED = 3, STACK = 32 << 10 };

struct coroutine {
    ucontext_t context, caller;
    int set, function, may_park, is_parked;
    char stack[STACK];
};

static __thread struct coroutine *current;
static int turn;
static unsigned long woken;

/* Parks only on a coroutine's stack, with its caller's return address in it. */
OPAQUE static uint64_t visit(uint64_t x) {
    struct coroutine *self = current;
    if (self && self->may_park) {
        int from_cache = is_copy(__builtin_return_address(0));
        self->may_park = 0, self->is_parked = 1;
        // cppcheck-suppress swapcontextCalled
        swapcontext(&self->context, &self->caller);
        self->is_parked = 0;
        __atomic_fetch_add(&woken, from_cache, __ATOMIC_RELAXED);
    }
    return x + 1;
}

/* A direct call to a function that reads its return address would run from the original. */
static uint64_t (*volatile visitor)(uint64_t) = visit;

#define FUNCTION(set, n)                                                                                               \
    OPAQUE static uint64_t f##set##_##n(uint64_t x) {                                                                  \
        for (int i = 0; i < 100; i++) {                                                                                \
            x = mix(x, set * 1000003 + n * 1009 + 0x1000000);                                                          \
            x = mix(x, x >> (n % 8 + 3));                                                                              \
        }                                                                                                              \
        return n % 2 ? mix(visitor(x), n + set * 100) : x;                                                               \
    }
#define NAME(set, n) f##set##_##n,
#define EIGHT(M, set, n) M(set, n##0) M(set, n##1) M(set, n##2) M(set, n##3) M(set, n##4) M(set, n##5) M(set, n##6) M(set, n##7)
#define SET(M, set)  \
    EIGHT(M, set, 1) EIGHT(M, set, 2) EIGHT(M, set, 3) EIGHT(M, set, 4) \
    EIGHT(M, set, 5) EIGHT(M, set, 6) EIGHT(M, set, 7) EIGHT(M, set, 8)
#define ALL(M) SET(M, 0) SET(M, 1) SET(M, 2) SET(M, 3) SET(M, 4) SET(M, 5)

ALL(FUNCTION)
static uint64_t (*const functions[SETS * FUNCTIONS])(uint64_t) = {ALL(NAME)};
static uint64_t expected[SETS * FUNCTIONS];

static void check(int set, int function) {
    int index = set * FUNCTIONS + function;
    CHECK(functions[index](index) == expected[index]);
}

static void body(void) {
    check(current->set, current->function);
}

static void resume(struct coroutine *coroutine) {
    current = coroutine;
    // cppcheck-suppress swapcontextCalled
    swapcontext(&coroutine->caller, &coroutine->context);
    current = NULL;
}

static void restart(struct coroutine *coroutine, int set, int function) {
    if (coroutine->is_parked)
        resume(coroutine);
    CHECK(!coroutine->is_parked);
    // cppcheck-suppress getcontextCalled
    getcontext(&coroutine->context);
    coroutine->context.uc_stack = (stack_t){.ss_sp = coroutine->stack, .ss_size = STACK};
    coroutine->context.uc_link = &coroutine->caller;
    // cppcheck-suppress makecontextCalled
    makecontext(&coroutine->context, body, 0);
    coroutine->set = set, coroutine->function = function, coroutine->may_park = 1;
    resume(coroutine);
    CHECK(coroutine->is_parked);
}

static void *work(void *number) {
    struct coroutine *coroutines = calloc(PARKED, sizeof *coroutines);
    CHECK(coroutines);
    for (int seen = 0;;) {
        int now = __atomic_load_n(&turn, __ATOMIC_RELAXED);
        /* The set that has just ended is still in the cache. */
        if (now != seen)
            restart(&coroutines[now % PARKED], seen % SETS, (int)((uintptr_t)number + now) * 2 % FUNCTIONS + 1);
        seen = now;
        for (int i = 0; i < FUNCTIONS * 10; i++)
            check(now % SETS, i % FUNCTIONS);
        /* Leaves the controller some of a small machine. */
        usleep(500);
    }
}

static uint64_t one_round(uint64_t seed) {
    usleep(1000);
    return expected[seed];
}

static void command(const char *line) {
    if (!strcmp(line, "next"))
        __atomic_fetch_add(&turn, 1, __ATOMIC_RELAXED);
    answer("%lu", __atomic_load_n(&woken, __ATOMIC_RELAXED));
}

int main(void) {
    for (int i = 0; i < SETS * FUNCTIONS; i++)
        expected[i] = functions[i](i);
    for (uintptr_t i = 0; i < THREADS; i++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, work, (void *)i));
    }
    return run_rounds(one_round, command);
}
