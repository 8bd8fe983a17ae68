/* Four threads call 64 functions, which lie on 16 pages and call each other, and check every result. */
#include "rounds.h"
#include <pthread.h>

enum { FUNCTIONS = 64, THREADS = 4 };

OPAQUE static uint64_t leaf(uint64_t value) {
    return mix(value, 0x7654321);
}

#define FUNCTION(n)                                                                                                    \
    OPAQUE __attribute__((aligned(1024))) static uint64_t function_##n(uint64_t value) {                               \
        for (int i = 0; i < 40; i++)                                                                                   \
            value = value & 8 ? mix(value, n * 100003) : leaf(value) * 1000003;                                        \
        if (value % 16 == 0)                                                                                           \
            MET();                                                                                                     \
        return value + 0x1000000 + n;                                                                                  \
    }
#define NAME(n) function_##n,
#define EIGHT(M, n) M(n##0) M(n##1) M(n##2) M(n##3) M(n##4) M(n##5) M(n##6) M(n##7)
#define ALL(M) EIGHT(M, 1) EIGHT(M, 2) EIGHT(M, 3) EIGHT(M, 4) EIGHT(M, 5) EIGHT(M, 6) EIGHT(M, 7) EIGHT(M, 8)

ALL(FUNCTION)
static uint64_t (*const functions[FUNCTIONS])(uint64_t) = {ALL(NAME)};
static uint64_t expected[SEEDS];

OPAQUE static uint64_t call_all(uint64_t value) {
    for (int i = 0; i < FUNCTIONS * 20; i++)
        value = functions[i % FUNCTIONS](value);
    return value;
}

static void *keep_checking(void *unused) {
    for (unsigned turn = 0;; turn++)
        CHECK(call_all(turn % SEEDS) == expected[turn % SEEDS]);
    return NULL;
}

int main(void) {
    pthread_t thread;
    for (int seed = 0; seed < SEEDS; seed++)
        expected[seed] = call_all(seed);
    for (int i = 1; i < THREADS; i++)
        CHECK(pthread_create(&thread, NULL, keep_checking, NULL) == 0);
    return run_rounds(call_all, NULL);
}
