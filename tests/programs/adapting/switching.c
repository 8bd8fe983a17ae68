/* Hands each short piece of work to another thread and waits for it, as a server and its client do.
 *
 *   other   from now on, the work is in another function
 */
#include <pthread.h>
#include <semaphore.h>

#include "../rounds.h"

enum { REQUESTS = 50, STEPS = 10000 };

#define DEFINE(name, salt)                                                                                             \
    OPAQUE static uint64_t name(uint64_t x) {                                                                          \
        uint64_t nothing = x;                                                                                          \
        for (int i = 0; i < STEPS; i++)                                                                                \
            nothing = mix(nothing + salt, i);                                                                          \
        __asm__ volatile("and $0, %0" : "+r"(nothing) : : "cc");                                                       \
        return mix(x, nothing);                                                                                        \
    }
DEFINE(first, 0x12345)
DEFINE(second, 0x54321)

static uint64_t (*volatile work)(uint64_t) = first;
static uint64_t value;
static sem_t asked, answered;

static void *serve(void *unused) {
    while (!sem_wait(&asked)) {
        value = work(value);
        CHECK(!sem_post(&answered));
    }
    return unused;
}

static uint64_t one_round(uint64_t seed) {
    value = seed;
    for (int i = 0; i < REQUESTS; i++)
        CHECK(!sem_post(&asked) && !sem_wait(&answered));
    return value;
}

static void command(const char *line) {
    CHECK(!strcmp(line, "other"));
    work = second;
    answer("done");
}

int main(void) {
    pthread_t thread;
    CHECK(!sem_init(&asked, 0, 0) && !sem_init(&answered, 0, 0) && !pthread_create(&thread, NULL, serve, NULL));
    return run_rounds(one_round, command);
}
