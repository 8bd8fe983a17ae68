/* Works until its input ends, and checks every result. Nine tenths of the work go through `heavy`.
 * With an argument it forks, and the child prints that at its end. */
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define KEEP __attribute__((noinline))

static volatile unsigned seed = 12345;

KEEP unsigned mix(unsigned x) {
    for (int i = 0; i < 16; i++)
        x = x * 1664525 + seed + (x >> 7);
    return x;
}

KEEP unsigned inner(unsigned rounds) {
    unsigned x = seed;
    for (unsigned i = 0; i < rounds; i++) {
        if (i % 4 == 0) /* line: quarter */
            x = mix(x);
        x += seed;
    }
    return x;
}

KEEP unsigned heavy(void) { return inner(900) + seed; }
KEEP unsigned light(void) { return inner(100) + seed; }

int main(int argc, char **argv) {
    int is_child = argc > 1 && fork() == 0;
    unsigned expected = heavy() ^ light();
    puts("ready");
    fflush(stdout);
    struct pollfd input = {.fd = 0, .events = POLLIN};
    while (poll(&input, 1, 0) == 0)
        for (int i = 0; i < 200; i++)
            if ((heavy() ^ light()) != expected)
                return 1;
    if (is_child)
        puts(argv[1]);
    return 0;
}
