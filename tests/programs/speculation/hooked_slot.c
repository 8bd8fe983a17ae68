/* Calls and tail calls through the GOT, within a library and into it. After a command, half of each round is hooked.
 * Built with -DLIBRARY, this is the library. */
#include <stdint.h>

uint64_t scramble(uint64_t value), within_library(uint64_t value);

#ifdef LIBRARY
uint64_t scramble(uint64_t value) {
    return (value ^ value >> 31) * 0x2545f491 + 0x1234567;
}

uint64_t within_library(uint64_t value) {
    return scramble(scramble(value + 0x7654321) + 1);
}
#else
#include "../rounds.h"
#include <link.h>
#include <sys/mman.h>

static void *volatile *slots[2];
static int found, is_hooking;
static unsigned long hooked;

static uint64_t hook(uint64_t value) {
    hooked++;
    return value;
}

OPAQUE static uint64_t tail_call(uint64_t value) {
    return scramble(value ^ 0x1357911);
}

/* Each step makes four calls to `scramble`. */
OPAQUE static uint64_t steps(uint64_t value) {
    for (int i = 0; i < 20000; i++) {
        value = within_library(tail_call(scramble(value) + 70000));
        if (i % 4096 == 0)
            MET();
    }
    return value;
}

static uint64_t one_round(uint64_t seed) {
    if (is_hooking) {
        void *bound = *slots[0];
        *slots[0] = *slots[1] = hook, hooked = 0;
        steps(seed);
        *slots[0] = *slots[1] = bound;
        CHECK(hooked == 4 * 20000);
    }
    return steps(seed);
}

static void start_hooking(const char *line) {
    is_hooking = 1;
    answer("hooking");
}

/* Finds the object's slot that is bound to `function`, and leaves it writable. */
static int find_slot(struct dl_phdr_info *object, size_t size, void *function) {
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        void **words = (void **)(object->dlpi_addr + segment->p_vaddr);
        for (size_t i = 0; segment->p_type == PT_LOAD && segment->p_flags & PF_W && i < segment->p_filesz / 8; i++)
            if (words[i] == function && found < 2) {
                slots[found++] = &words[i];
                CHECK(mprotect((void *)((uintptr_t)&words[i] & -4096ul), 4096, PROT_READ | PROT_WRITE) == 0);
            }
    }
    return 0;
}

int main(void) {
    steps(0);
    dl_iterate_phdr(find_slot, dlsym(RTLD_DEFAULT, "scramble"));
    CHECK(found == 2);
    return run_rounds(one_round, start_hooking);
}
#endif
