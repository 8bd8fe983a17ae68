/* A table that decodes as long instructions, in one function, and that only another function reads. */
#include "../hazards/assembly.h"

ASSEMBLY(lend, "xor eax, eax; jz 1f; .globl guarded, guarded_end;"
               "guarded: .rept 8; .byte 0xb8, 1, 2, 3, 4, 0x90, 0x90, 0x90; .endr; guarded_end:"
               "1: mov rax, rbx");
ASSEMBLY(borrow, "lea rdx, [rip + guarded]; xor ecx, ecx;"
                 "1: imul rbx, rbx, 1000003; add rbx, [rdx + rcx * 8]; inc ecx; cmp ecx, 8; jb 1b;"
                 "mov rax, rbx");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 20000; i++)
        seed = borrow(lend(seed));
    return seed;
}

int main(void) {
    return run_rounds(one_round, answer_guarded);
}
