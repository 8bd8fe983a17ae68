/* A C program with no unwinder, whose hot frames a plugin later throws through.
 *
 *   PATH    load that plugin, whose `around` makes a call and gives it a callback that throws
 *   list    how many objects the plugin is told of, and then how many the program is
 */
#include "rounds.h"
#include <dlfcn.h>
#include <link.h>

typedef uint64_t Callback(uint64_t), Work(uint64_t, Callback *);
static uint64_t (*around)(Work *, uint64_t);
static int (*plugin_objects)(void), (*finds)(uintptr_t, uintptr_t);

OPAQUE static uint64_t nothing(uint64_t value) {
    return value;
}

OPAQUE static uint64_t work(uint64_t seed, Callback *callback) {
    seed = churn(seed);
    MET();
    return callback(seed) + 70000;
}

static uint64_t one_round(uint64_t seed) {
    uint64_t result = work(seed, nothing);
    CHECK(!around || around(work, seed) + 70000 == result);
    return result;
}

static int count(struct dl_phdr_info *object, size_t size, void *total) {
    *(int *)total += object && size;
    return 0;
}

static void command(const char *line) {
    if (!strcmp(line, "list")) {
        /* The second address is that of a wrapper, and so in another fragment. */
        CHECK(finds(met_places[0], (uintptr_t)dlsym(RTLD_DEFAULT, "dl_iterate_phdr")));
        int total = 0;
        dl_iterate_phdr(count, &total);
        answer("%d %d", plugin_objects(), total);
        return;
    }
    void *plugin = dlopen(line, RTLD_NOW);
    CHECK(plugin && (around = dlsym(plugin, "around")) && (plugin_objects = dlsym(plugin, "objects")));
    CHECK((finds = dlsym(plugin, "finds")));
    answer("loaded");
}

int main(void) {
    return run_rounds(one_round, command);
}
