/* Linked into a program, it answers for the loader from a list that it makes once, as ClickHouse does. */
#include <dlfcn.h>
#include <link.h>
#include <stddef.h>

typedef int Visitor(struct dl_phdr_info *, size_t, void *);
static struct dl_phdr_info objects[32], *end = objects;

static int remember(struct dl_phdr_info *object, size_t size, void *unused) {
    *end++ = *object;
    return end == objects + 32 || !size || unused;
}

int dl_iterate_phdr(Visitor *visitor, void *data) {
    int result = 0;
    if (end == objects) {
        int (*loaders)(Visitor *, void *) = dlsym(RTLD_NEXT, "dl_iterate_phdr");
        loaders(remember, NULL);
    }
    for (struct dl_phdr_info *object = objects; object < end && !result; object++)
        result = visitor(object, sizeof *object, data);
    return result;
}
