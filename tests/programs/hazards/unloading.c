/* Calls into the library that its argument names. A command names another to load in its place, and is answered with
 * the new function's address. */
#include "rounds.h"
#include <dlfcn.h>

static void *library;
static uint64_t (*work)(uint64_t);
static const uint64_t *constant;

static void load(const char *path) {
    CHECK(!library || dlclose(library) == 0);
    library = dlopen(path, RTLD_NOW);
    CHECK(library);
    work = (uint64_t(*)(uint64_t))dlsym(library, "work");
    constant = dlsym(library, "constant");
    answer("%p", (void *)work);
}

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 50; i++) {
        MET();
        seed = work(seed) - *constant;
        for (int step = 0; step < 500; step++)
            seed = mix(seed, step + 70000);
    }
    return seed;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    load(arguments[1]);
    return run_rounds(one_round, load);
}
