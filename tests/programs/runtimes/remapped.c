/* Moves its code onto anonymous pages, as programs do to get huge ones: with ALL the whole of it, else one hot function. */
#include "rounds.h"
#include <sys/mman.h>

extern char __start_apart[], __stop_apart[], _init[];

__attribute__((section("apart"), aligned(4096))) OPAQUE static uint64_t moved(uint64_t seed) {
    for (int i = 0; i < 50000; i++)
        seed = mix(seed, i + 70000);
    return seed;
}

static uint64_t one_round(uint64_t seed) {
    return moved(churn(seed)) + 1;
}

int main(void) {
#ifdef ALL
    char *start = (char *)((uintptr_t)_init & -4096);
#else
    char *start = __start_apart;
#endif
    size_t len = ((uintptr_t)__stop_apart - (uintptr_t)start + 4095) & -4096;
    void *copy = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(copy != MAP_FAILED && mprotect(memcpy(copy, start, len), len, PROT_READ | PROT_EXEC) == 0);
    CHECK(mremap(copy, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
    return run_rounds(one_round, NULL);
}
