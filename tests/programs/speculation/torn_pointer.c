/* A call's pointer is `usual` for a long time. On a command, a thread flips it between two other functions: the address
 * of one has the lower half of that of `usual`, and the other's has the upper half. */
#include "../rounds.h"
#include <pthread.h>
#include <sys/mman.h>

enum { USUAL, SAME_LOWER, SAME_UPPER, CHANGES = 3000 };
typedef int Callee(void);

OPAQUE static int usual(void) {
    return USUAL;
}

OPAQUE static int same_upper(void) {
    return SAME_UPPER;
}

static Callee *pointer = usual, *same_lower;
static volatile int is_racing;
static unsigned long calls[3], changes;

OPAQUE static uint64_t call_often(uint64_t hash) {
    Callee **word = &pointer;
    for (int i = 0, last = USUAL; i < 100000; i++) {
        /* So that the call itself reads the pointer. */
        __asm__ volatile("" : "+r"(word) : : "memory");
        int callee = (*word)();
        calls[callee]++;
        changes += callee != last && i > 0;
        hash = mix(hash, last = callee);
    }
    return hash;
}

static void *flip(void *unused) {
    while (is_racing) {
        __atomic_store_n(&pointer, same_lower, __ATOMIC_SEQ_CST);
        __atomic_store_n(&pointer, same_upper, __ATOMIC_SEQ_CST);
    }
    return NULL;
}

/* Answers how often `usual` was called meanwhile. */
static void race(const char *line) {
    pthread_t flipper;
    pointer = same_upper, is_racing = 1, calls[USUAL] = changes = 0;
    CHECK(pthread_create(&flipper, NULL, flip, NULL) == 0);
    /* With only one processor to run on, the pointer changes just once in a time slice. */
    for (int round = 0; round < 100 || (changes < CHANGES && round < 3000) || changes == 0; round++)
        call_often(0);
    is_racing = 0;
    CHECK(pthread_join(flipper, NULL) == 0);
    pointer = usual;
    answer("%lu", calls[USUAL]);
}

int main(void) {
    const unsigned char code[] = {0xb8, SAME_LOWER, 0, 0, 0, 0xc3}; /* mov eax, SAME_LOWER; ret */
    uintptr_t at = (uintptr_t)usual + (1ul << 36);
    void *pages = (void *)(at & -4096ul);
    /* cppcheck-suppress leakReturnValNotUsed */
    CHECK(mmap(pages, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == pages);
    same_lower = (Callee *)memcpy((void *)at, code, sizeof code);
    CHECK(mprotect(pages, 8192, PROT_READ | PROT_EXEC) == 0);
    return run_rounds(call_often, race);
}
