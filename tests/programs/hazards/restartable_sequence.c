/* A hot restartable sequence, whose descriptor is in the section DESCRIPTORS. */
#include "rounds.h"
#include <sys/rseq.h>

OPAQUE static void add_on_this_cpu(uint64_t *total, uint64_t value) {
    struct rseq *area = (struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset);
    __asm__ volatile(".pushsection " DESCRIPTORS ", \"aw\"; .balign 32; 3: .quad 0, 1f, 2f - 1f, 4f; .popsection;"
                     "0: lea 3b(%%rip), %%rax; mov %%rax, %0;"
                     "1: mov %1, %%rax; .rept 8; imul $1000003, %%rax; .endr; add %2, %%rax; mov %%rax, %1;"
                     "2: jmp 5f; .long %c3; 4: jmp 0b; 5:"
                     : "=m"(area->rseq_cs), "+m"(*total)
                     : "r"(value), "i"(RSEQ_SIG)
                     : "rax", "cc");
}

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 20000; i++)
        add_on_this_cpu(&seed, i);
    return churn(seed);
}

int main(void) {
    CHECK(__rseq_size > 0);
    return run_rounds(one_round, NULL);
}
