/* While the main thread works, another calls into one of the two variants of plugin.c that the arguments name. When it
 * has seen that code change some times, it starts a flurry: it unloads each and loads the other, over and over.
 *
 * A command is answered with the number of flurries, and of the loads that took the place of the library before. */
#include "rounds.h"
#include <dlfcn.h>
#include <pthread.h>

enum { LOADS_IN_A_FLURRY = 301, WATCHED = 64 };

static char **paths;
static void *library;
static uint64_t (*work)(uint64_t), expected;
static const uint64_t *constant;
static unsigned long loads, flurries, same_places;

static void load_next(void) {
    uint64_t (*before)(uint64_t) = work;
    CHECK(!library || dlclose(library) == 0);
    CHECK((library = dlopen(paths[loads++ % 2], RTLD_NOW)));
    work = (uint64_t(*)(uint64_t))dlsym(library, "work");
    constant = dlsym(library, "constant");
    __atomic_fetch_add(&same_places, work == before, __ATOMIC_RELAXED);
}

OPAQUE static void call(void) {
    for (int i = 0; i < 10; i++)
        CHECK(work(1) - *constant == expected);
}

static void call_until_changed(int times) {
    char last[WATCHED];
    for (memcpy(last, work, WATCHED); times > 0; call())
        if (memcmp(last, work, WATCHED)) {
            memcpy(last, work, WATCHED);
            times--;
        }
}

static void *keep_reloading(void *unused) {
    for (;;) {
        /* Few changes end while it is counted, and more in a trial. */
        call_until_changed(1 << flurries % 6);
        for (int i = 0; i < LOADS_IN_A_FLURRY; i++) {
            load_next();
            call();
        }
        __atomic_fetch_add(&flurries, 1, __ATOMIC_RELAXED);
    }
    return NULL;
}

static void count(const char *line) {
    answer("%lu %lu", __atomic_load_n(&flurries, __ATOMIC_RELAXED), __atomic_load_n(&same_places, __ATOMIC_RELAXED));
}

int main(int argc, char **argv) {
    pthread_t thread;
    CHECK(argc == 3);
    paths = argv + 1;
    load_next();
    expected = work(1) - *constant;
    CHECK(pthread_create(&thread, NULL, keep_reloading, NULL) == 0);
    _exit(run_rounds(churn, count));
}
