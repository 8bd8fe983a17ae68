/* As many threads as the argument says: one computes all the time, and the others wake fifty times a second. For each
 * line of input it prints the longest that the first went without running since the last, in microseconds. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static atomic_long longest_gap;
static _Thread_local volatile double result;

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
    while (!usleep(20000))
        work(microseconds());
    abort();
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    for (int i = 1; argc == 2 && i < atoi(argv[1]); i++)
        if (pthread_create(&thread, NULL, i == 1 ? compute : doze, NULL))
            return 1;
    for (char line[8]; fgets(line, sizeof line, stdin); fflush(stdout))
        printf("%ld\n", atomic_exchange(&longest_gap, 0));
    return 0;
}
