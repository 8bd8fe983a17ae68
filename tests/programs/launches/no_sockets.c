/* Starts its arguments under a seccomp filter that kills for `socketpair`. */
#include "hazards/filter.h"

int main(int count, char **words) {
    filter(SYS_socketpair, 0, SECCOMP_RET_KILL_PROCESS);
    CHECK(count > 1 && execv(words[1], words + 1) == 0);
}
