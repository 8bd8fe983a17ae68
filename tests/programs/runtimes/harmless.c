/* Spends its time in code that only looks risky. A library built from it has a thread-local variable.
 *
 * `locks` calls functions with cold system calls and clean-ups, and `listed` is in a table that is shaped like the descriptor of a
 * restartable sequence. */
#ifdef LIBRARY
static __thread unsigned long calls;

unsigned long count_call(void) {
    return ++calls;
}
#else
#include "rounds.h"
#include <pthread.h>

unsigned long count_call(void);
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;

OPAQUE static uint64_t locks(uint64_t seed) {
    CHECK(!pthread_mutex_trylock(&mutex) && !pthread_mutex_unlock(&mutex));
    CHECK(!pthread_rwlock_rdlock(&lock) && !pthread_rwlock_unlock(&lock));
    CHECK(!fflush(stderr));
    return seed + 70000;
}

OPAQUE static uint64_t listed(uint64_t seed) {
    for (int i = 0; i < 8; i++)
        seed = mix(seed, 70000 + (count_call() != 0));
    return seed;
}

static const volatile struct {
    uint64_t zero, (*first)(uint64_t), size, (*second)(uint64_t);
} __attribute__((aligned(32))) table = {0, listed, 16, locks};

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 10000; i++)
        seed = table.first(table.second(seed));
    
    return seed;
}

int main(void) {
    return run_rounds(one_round, NULL);
}
#endif
