/* Dies if memory is ever mapped writable and executable, or made executable later. */
#include "filter.h"
#include <sys/mman.h>

int main(void) {
    /* PR_SET_MDWE, in Linux 6.3 and later. The filters do the same on any kernel. */
    prctl(65, 1, 0, 0, 0);
    filter(SYS_mmap, PROT_WRITE | PROT_EXEC, SECCOMP_RET_KILL_PROCESS);
    filter(SYS_mprotect, PROT_EXEC, SECCOMP_RET_KILL_PROCESS);
    return run_rounds(churn, NULL);
}
