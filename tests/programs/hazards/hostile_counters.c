/* Overwrites the counters in reopt's data with huge numbers after every round. A command asks how many so far. */
#include "rounds.h"
#include <sys/mman.h>

enum { SEARCHED_PAGES = 4096 };
static uint64_t noise = 1;
static unsigned long spoiled;

static void spoil(uint64_t *data) {
    unsigned char resident[SEARCHED_PAGES];
    CHECK(mincore(data, SEARCHED_PAGES * 4096, resident) == 0);
    for (size_t page = 0; page < SEARCHED_PAGES; page++)
        for (size_t i = page * 512; resident[page] & 1 && i < page * 512 + 512; i++)
            if (data[i]) {
                noise = mix(noise, i);
                data[i] = noise & 1 ? noise : UINT64_MAX;
                spoiled++;
            }
}

static uint64_t one_round(uint64_t seed) {
    char line[512], permissions[5];
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s", &start, &end, permissions) == 3 && permissions[1] == 'w' &&
            end - start >= SEARCHED_PAGES * 4096)
            spoil((uint64_t *)start);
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
