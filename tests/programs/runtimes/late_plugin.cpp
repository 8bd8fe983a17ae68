// The plugin of late_unwinder.c.
#include <link.h>
#include <stdint.h>

static uint64_t fail(uint64_t value) {
    throw value;
}

extern "C" uint64_t around(uint64_t (*work)(uint64_t, uint64_t (*)(uint64_t)), uint64_t seed) {
    try {
        return ~work(seed, fail);
    } catch (uint64_t thrown) {
        return thrown;
    }
}

static int count(dl_phdr_info *, size_t, void *total) {
    ++*static_cast<int *>(total);
    return 0;
}

extern "C" int objects() {
    int total[4] = {};
    dl_iterate_phdr(count, total);
    return total[0];
}
