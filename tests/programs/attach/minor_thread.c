/* A second thread does a quarter as much as the first, in a loop that it never leaves. Only that one calls MET(). */
#include <pthread.h>

#include "../rounds.h"

static volatile unsigned long rounds_done;
static volatile uint64_t sink;

OPAQUE static void *help(void *unused) {
    for (unsigned long seen = 0;; seen++) {
        while (seen == rounds_done)
            usleep(200);
        for (int i = 0; i < 100000; i++)
            sink = mix(sink, i + 70000);
        MET();
    }
    return unused;
}

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 400000; i++)
        seed = mix(seed, i + 70000);
    rounds_done++;
    return seed;
}

int main(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, help, NULL) == 0);
    return run_rounds(one_round, NULL);
}
