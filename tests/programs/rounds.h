/* The main loop of a test program, in C or C++.
 *
 * The program prints "ready", then works in rounds until its input ends. A round is a function of one of SEEDS seeds.
 * A result is printed when it differs from that seed's last one, so a run of any length prints the same lines unless
 * some round goes wrong. Between rounds it reads commands, and answers each with a line that starts "= ".
 *
 *   rounds   how many rounds it has run
 *   met      the number of calls to MET() from a code cache, then one such caller for each 2 MB of cache
 */
#pragma once

#include <elf.h>
#include <poll.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#ifdef __clang__
#define OPAQUE __attribute__((noinline))
#else
#define OPAQUE __attribute__((noipa))
#endif
#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __LINE__))

enum { SEEDS = 8, PLACES = 16 };

__attribute__((noreturn, cold, unused)) static void check_failed(const char *condition, int line) {
    dprintf(2, "line %d: %s is false\n", line, condition);
    _exit(1);
}

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

__attribute__((format(printf, 1, 2))) static inline void answer(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(1, "= %s\n", text);
}

#ifdef __cplusplus
extern "C" {
#endif
extern const char __executable_start[];
/* Only a build by `reopt cc` has these, and the space ends where the trigger starts. */
__attribute__((weak, visibility("hidden"))) extern const char reopt_cache_space[], llvm_first_trigger[];
#ifdef __cplusplus
}
#endif
static unsigned long met_count;
static uintptr_t met_places[PLACES];

/* From the program's headers: reopt leaves a program alone that takes the linker's `etext`. */
static uintptr_t text_end;

__attribute__((constructor)) static void find_text_end(void) {
    const Elf64_Ehdr *file = (const Elf64_Ehdr *)(getauxval(AT_PHDR) & -4096ul);
    const Elf64_Phdr *header = (const Elf64_Phdr *)((const char *)file + file->e_phoff);
    for (int i = 0; i < file->e_phnum; i++)
        if (header[i].p_type == PT_LOAD && header[i].p_flags & PF_X)
            text_end = (file->e_type == ET_DYN ? (uintptr_t)file : 0) + header[i].p_vaddr + header[i].p_memsz;
}

/* Whether an address of the main program's code is that of a copy. */
static inline int is_copy(const void *code) {
    uintptr_t space = (uintptr_t)reopt_cache_space;
    if (space && (uintptr_t)code >= space && (uintptr_t)code < (uintptr_t)llvm_first_trigger)
        return 1;
    return (uintptr_t)code < (uintptr_t)__executable_start || (uintptr_t)code >= text_end;
}

/* Notes that a hazard has met the main program's code at `code`, if that is a copy. Says whether it is. */
static inline int met_at(const void *code) {
    if (!is_copy(code))
        return 0;
    __atomic_fetch_add(&met_count, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < PLACES; i++) {
        uintptr_t known = __atomic_load_n(&met_places[i], __ATOMIC_RELAXED);
        if (!known)
            __atomic_store_n(&met_places[i], (uintptr_t)code, __ATOMIC_RELAXED);
        if (!known || known >> 21 == (uintptr_t)code >> 21)
            break;
    }
    return 1;
}

/* Call it beside a hazard in the main program: it is met_at() for the caller. reopt must not see that it reads its
 * return address, or it would make the call from the original, and the system call keeps it from being inlined. */
__attribute__((used)) OPAQUE static int MET(void) {
    const void *const *frame = (const void *const *)__builtin_frame_address(0);
    __asm__ volatile("test %0, %0; jnz 1f; syscall; 1:" : "+r"(frame) : : "cc");
    return met_at(frame[1]);
}

/* Blocks until the next line of input. */
static inline void park(void) {
    answer("parked");
    for (char byte = 0; byte != '\n';)
        CHECK(read(0, &byte, 1) == 1);
}

/* Reads one line if one is waiting. Returns 1 for a line, 0 for none, and -1 at the end of the input. */
static inline int read_command(char *line, size_t size) {
    struct pollfd input = {0, POLLIN, 0};
    if (poll(&input, 1, 0) <= 0)
        return 0;
    for (size_t len = 0; len < size && read(0, line + len, 1) == 1; len++)
        if (line[len] == '\n') {
            line[len] = 0;
            return 1;
        }
    return -1;
}

static inline void answer_met(void) {
    char places[PLACES * 20] = "";
    for (int i = 0; i < PLACES && met_places[i]; i++)
        sprintf(places + strlen(places), " %lu", (unsigned long)met_places[i]);
    answer("%lu%s", met_count, places);
}

/* Ordinary work, for a program whose hazard lies elsewhere. */
__attribute__((unused)) OPAQUE static uint64_t churn(uint64_t seed) {
    for (int i = 0; i < 50000; i++) {
        seed = seed & 4 ? mix(seed, i) : seed * 1000003 + i;
        if (i % 4096 == 0)
            MET();
    }
    return seed;
}

/* A round should take about a millisecond. `command`, which may be null, gets the commands not listed above. */
static inline int run_rounds(uint64_t (*round)(uint64_t seed), void (*command)(const char *line)) {
    uint64_t results[SEEDS] = {0};
    dprintf(1, "ready\n");
    for (unsigned long done = 0;; done++) {
        uint64_t seed = done % SEEDS, result = round(seed);
        if (done < SEEDS || results[seed] != result)
            dprintf(1, "%lu %016lx\n", (unsigned long)seed, (unsigned long)result);
        results[seed] = result;
        char line[512];
        int got = done < SEEDS ? 0 : read_command(line, sizeof line);
        if (got < 0)
            return 0;
        if (got && !strcmp(line, "rounds"))
            answer("%lu", done);
        else if (got && !strcmp(line, "met"))
            answer_met();
        else if (got) {
            CHECK(command);
            command(line);
        }
    }
}
