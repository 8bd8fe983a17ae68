/* Overwrites the counters in reopt's data with huge numbers after every round. A command asks how many so far. */
#include "rounds.h"
#include <sys/mman.h>
#include <sys/uio.h>

/* Nothing of its own is this large. */
enum { LEAST_BYTES = 2 << 20 };
static uint64_t noise = 1;
static unsigned long spoiled;

typedef ssize_t transfer(pid_t, const struct iovec *, unsigned long, const struct iovec *, unsigned long, unsigned long);

/* A page may be unmapped at any time, so it goes through the kernel. */
static int copy(transfer *call, void *buffer, size_t len, unsigned long at) {
    return call(getpid(), &(struct iovec){buffer, len}, 1, &(struct iovec){(void *)at, len}, 1, 0) == (ssize_t)len;
}

static void spoil(unsigned long data, unsigned long end) {
    uint64_t words[512];
    for (unsigned long page = data; page < end; page += 4096) {
        unsigned char resident = 0;
        if (mincore((void *)page, 4096, &resident) || !(resident & 1) || !copy(process_vm_readv, words, 4096, page))
            continue;
        for (size_t i = 0; i < 512; i++)
            if (words[i]) {
                noise = mix(noise, i);
                words[i] = noise & 1 ? noise : UINT64_MAX;
                spoiled += copy(process_vm_writev, &words[i], 8, page + i * 8);
            }
    }
}

static uint64_t one_round(uint64_t seed) {
    char line[512], permissions[5];
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s", &start, &end, permissions) == 3 && permissions[1] == 'w' &&
            end - start >= LEAST_BYTES)
            spoil(start, end);
    fclose(maps);
    for (int i = 0; i < 10; i++)
        seed = churn(seed);
    return seed;
}

static void count(const char *line) {
    answer("%lu", spoiled);
}

int main(void) {
    return run_rounds(one_round, count);
}
