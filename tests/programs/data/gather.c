/* A loop that waits for a large table, at places that an array gives. That array ends where its mapping does.
 * With an argument, it has a device mapped too. */
#include "../rounds.h"

#include <linux/perf_event.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { TABLE = 1 << 24, KEYS = 1 << 22, PER_ROUND = KEYS / SEEDS, PAGE = 4096 };

static uint64_t *table;
static uint32_t *keys;

/* Nothing can overlap the waits but a prefetch. */
OPAQUE static uint64_t gather(const uint32_t *key, const uint32_t *end, const uint64_t *words, uint64_t hash) {
    for (; key != end; key++) {
        uint64_t word = words[*key * 2654435761u >> 8];
#ifdef EMULATED
        /* QEMU takes a sample only between the blocks that it translates, and this ends one. */
        __asm__ volatile("pause" : "+r"(word));
#endif
        hash = mix(hash, word);
        __asm__ volatile("lfence");
    }
    return hash;
}

static uint64_t one_round(uint64_t seed) {
    const uint32_t *first = keys + seed * PER_ROUND;
    for (int part = 0; part < PER_ROUND; part += PAGE)
        seed = gather(first + part, first + part + PAGE, table, seed + MET() * 0);
    return seed;
}

int main(int argc, char **argv) {
    char *room = mmap(0, KEYS * sizeof *keys + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(room != MAP_FAILED && !mprotect(room + KEYS * sizeof *keys, PAGE, PROT_NONE));
    keys = (uint32_t *)room;
    CHECK((table = malloc(TABLE * sizeof *table)));
    for (size_t i = 0; i < TABLE; i++)
        table[i] = mix(1, i);
    for (size_t i = 0; i < KEYS; i++)
        keys[i] = mix(2, i);
    if (argc > 1) {
        struct perf_event_attr event = {.type = PERF_TYPE_SOFTWARE, .size = sizeof event, .exclude_kernel = 1};
        int device = syscall(SYS_perf_event_open, &event, 0, -1, -1, 0);
        room = mmap(0, PAGE, PROT_READ, MAP_SHARED, device, 0);
        CHECK(!strcmp(argv[1], "device") && room != MAP_FAILED);
    }
    return run_rounds(one_round, 0);
}
