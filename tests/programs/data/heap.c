/* Works on several kinds of memory. "parts" gives the address of each. Its argument says what it does at its start. */
#include "../rounds.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

enum { HOT, COLD, SPARSE, UNWANTED, LAZY, PARTS };
enum { HUGE_PAGE = 2 << 20, PART = 32 << 20, WORDS = PART / 8, PAGE_WORDS = 512 };

static uint64_t *parts[PARTS];

static uint64_t *fill(int part) {
    char *room = mmap(0, PART + 2 * HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint64_t *words = (uint64_t *)(((uintptr_t)room + HUGE_PAGE) & -(uintptr_t)HUGE_PAGE);
    CHECK(room != MAP_FAILED && !mprotect(words, PART, PROT_READ | PROT_WRITE));
    CHECK(part != UNWANTED || !madvise(words, PART, MADV_NOHUGEPAGE));
    for (size_t i = 0; i < WORDS; i++)
        if (part != SPARSE || i / PAGE_WORDS % 256)
            words[i] = part == LAZY ? 0 : mix(part, i);
    for (size_t at = HUGE_PAGE / 2; part == LAZY && at < PART; at += HUGE_PAGE)
        CHECK(!madvise((char *)words + at, HUGE_PAGE / 2, MADV_FREE));
    return words;
}

OPAQUE static uint64_t chase(uint64_t seed) {
    static const int used[] = {HOT, SPARSE, UNWANTED, LAZY};
    for (int i = 0; i < 20000; i++) {
        const uint64_t *word = parts[used[i % 4]] + seed % WORDS;
        __asm__("" : "+r"(word));
        seed = mix(seed, *word + i);
        __asm__ volatile("" : : "r"(word));
    }
    return seed;
}

static void list(const char *line) {
    CHECK(!strcmp(line, "parts"));
    answer("%lu %lu %lu %lu %lu", (uintptr_t)parts[0], (uintptr_t)parts[1], (uintptr_t)parts[2], (uintptr_t)parts[3],
           (uintptr_t)parts[4]);
}

int main(int argc, char **argv) {
    const char *habit = argc > 1 ? argv[1] : "";
    if (!strncmp(habit, "fork", 4) && !fork()) {
        prctl(PR_SET_PDEATHSIG, 9);
        while (strcmp(habit, "forked"))
            pause();
        while (clock() < CLOCKS_PER_SEC / 4)
            churn(0);
        _exit(0);
    }
    CHECK(strcmp(habit, "forked") || wait(0) > 0);
    signal(SIGCHLD, strcmp(habit, "ignores") ? SIG_DFL : SIG_IGN);
#ifdef WARNS
    CHECK(access("/sys/kernel/mm/transparent_hugepage/enabled", F_OK) <= 0);
#endif
    CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    for (int part = 0; part < PARTS; part++)
        parts[part] = fill(part);
    CHECK(!prctl(PR_SET_THP_DISABLE, !strcmp(habit, "refuses"), 0, 0, 0));
    return run_rounds(chase, list);
}
