/* One thread computes and one sleeps in a read that must never end early. The argument says which is the main
 * thread. With "kernel" it computes, and a third thread works in the kernel, with brief visits to user code. */
#include <fcntl.h>
#include <pthread.h>
#include <time.h>

#include "rounds.h"

static int gate[2];

OPAQUE static uint64_t steps_to_one(uint64_t value) {
    uint64_t steps = 1000003;
    for (; value != 1; steps++)
        value = value & 1 ? value * 3 + 1 : value / 2;
    return mix(steps, 0x1234567);
}

static uint64_t round_of_steps(uint64_t seed) {
    uint64_t hash = seed;
    for (uint64_t i = 1; i < 200; i++)
        hash = mix(hash, steps_to_one(seed * 1000 + i));
    return hash;
}

static void *compute(void *unused) {
    run_rounds(round_of_steps, NULL);
    CHECK(write(gate[1], "x", 1) == 1);
    return unused;
}

static void *sleep_in_read(void *unused) {
    char byte = 0;
    CHECK(read(gate[0], &byte, 1) == 1 && byte == 'x');
    return unused;
}

static long milliseconds(void) {
    struct timespec now;
    CHECK(!clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void *work_in_kernel(void *unused) {
    static char noise[4 << 20];
    for (int source = open("/dev/urandom", O_RDONLY);;) {
        for (long end = milliseconds() + 700; milliseconds() < end;)
            CHECK(read(source, noise, sizeof noise) > 0);
        for (long end = milliseconds() + 70; milliseconds() < end;)
            for (volatile int i = 0; i < 100000; i++) {}
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t other;
    CHECK(argc == 2 && !pipe(gate));
    CHECK(strcmp(argv[1], "kernel") || !pthread_create(&other, NULL, work_in_kernel, NULL));
    int main_sleeps = !strcmp(argv[1], "sleep");
    CHECK(!pthread_create(&other, NULL, main_sleeps ? compute : sleep_in_read, NULL));
    (main_sleeps ? sleep_in_read : compute)(NULL);
    return pthread_join(other, NULL);
}
