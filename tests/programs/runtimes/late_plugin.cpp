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

static int holds_first(dl_phdr_info *object, size_t, void *words) {
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && *static_cast<uintptr_t *>(words) - object->dlpi_addr - part->p_vaddr < part->p_memsz)
            return 1;
    return 0;
}

// As an unwinder asks, whose other words are left over from earlier calls.
extern "C" int finds(uintptr_t address, uintptr_t stale) {
    uintptr_t words[3] = {address, stale, stale};
    return dl_iterate_phdr(holds_first, words);
}

extern "C" int objects() {
    int total[4] = {};
    dl_iterate_phdr(count, total);
    return total[0];
}
