/* A hot function calls dlsym directly, by pointer and by tail call, and uses setjmp, vfork and return addresses.
 * RTLD_NEXT fails for a caller that is in no library. */
#include "rounds.h"
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/wait.h>

static void *(*volatile look_up)(void *, const char *) = dlsym;
static pid_t (*volatile spawn)(void) = vfork;
static jmp_buf landing;
static const void *expected;

OPAQUE static void *tail_call(const char *name) {
    return dlsym(RTLD_NEXT, name);
}

OPAQUE static void *tail_call_by_pointer(const char *name) {
    return look_up(RTLD_NEXT, name);
}

OPAQUE static const void *my_caller(void) {
    return __builtin_return_address(0);
}

OPAQUE static void jump(void) {
    longjmp(landing, 1);
}

OPAQUE static void look_around(void) {
    MET();
    CHECK(look_up(RTLD_NEXT, "puts") == expected && tail_call_by_pointer("puts") == expected);
    CHECK(dlsym(RTLD_NEXT, "puts") == expected);
    CHECK(tail_call("puts") == expected);
    CHECK(!is_copy(my_caller()));
    if (!setjmp(landing))
        jump();
}

OPAQUE static int exit_status(int by_pointer) {
    int status = 0;
    // cppcheck-suppress vforkCalled
    pid_t child = by_pointer ? spawn() : vfork();
    if (child == 0)
        _exit(7);
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 20; i++) {
        look_around();
        for (int step = 0; step < 10000; step++)
            seed = mix(seed, step + 70000);
    }
    /* Seldom, or a loaded machine would keep it waiting and so idle. */
    static unsigned rounds;
    if (++rounds % 64 == 0)
        CHECK(exit_status(rounds & 64) == 7 << 8);
    return seed;
}

int main(void) {
    expected = dlsym(RTLD_NEXT, "puts");
    CHECK(expected);
    return run_rounds(one_round, NULL);
}
