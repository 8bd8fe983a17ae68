/* For `cargo xtask bench stops`: a thread named "busy" computes, and as many as the argument says sleep, the first among
 * them. For each line of input it prints the longest that the busy one went without running since the last, in
 * microseconds. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { STACK_BYTES = 1 << 16 };

static atomic_long longest_gap;
static volatile double result;

static long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void work(long value) {
    char text[64];
    snprintf(text, sizeof text, "%ld.%ld", value, value % 977);
    result = strtod(text, NULL);
}

static void *compute(void *unused) {
    for (long before = microseconds();;) {
        for (int i = 0; i < 20; i++)
            work(before + i);
        long now = microseconds();
        if (now - before > longest_gap)
            longest_gap = now - before;
        before = now;
    }
    return unused;
}

static void *doze(void *unused) {
    pause();
    abort();
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    pthread_attr_t small;
    if (argc != 2 || pthread_attr_init(&small) || pthread_attr_setstacksize(&small, STACK_BYTES))
        return 1;
    for (int i = 1; i < atoi(argv[1]); i++)
        if (pthread_create(&thread, &small, doze, NULL))
            return 1;
    if (pthread_create(&thread, NULL, compute, NULL) || pthread_setname_np(thread, "busy"))
        return 1;
    for (char line[8]; fgets(line, sizeof line, stdin); fflush(stdout))
        printf("%ld\n", atomic_exchange(&longest_gap, 0));
    return 0;
}
