/* The first long instruction has a lock prefix that a branch skips, and a loop re-enters the short ones before it. */
#include "assembly.h"

uint64_t cell;

ASSEMBLY(add_all, ".globl guarded, guarded_end; guarded: xor eax, eax; mov cl, 9;"
                  "1: inc eax; test cl, 1; jz 2f; lock; 2: add [rip + cell], rbx; dec cl; jnz 1b; guarded_end:"
                  "add rbx, [rip + cell]; add rbx, rax; call MET; mov rax, rbx");

static uint64_t one_round(uint64_t seed) {
    uint64_t (*volatile hidden)(uint64_t) = add_all;
    cell = 0;
    for (int i = 0; i < 5000; i++)
        seed = mix(seed, hidden(seed));
    return seed;
}

int main(void) {
    return run_rounds(one_round, answer_guarded);
}
