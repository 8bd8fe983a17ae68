/* A table that decodes as long instructions, behind a branch that is always taken. */
#include "assembly.h"

ASSEMBLY(look_up, "xor eax, eax; jz 1f; .globl guarded, guarded_end;"
                  "guarded: .rept 8; .byte 0xb8, 1, 2, 3, 4, 0x90, 0x90, 0x90; .endr; guarded_end:"
                  "1: lea rdx, [rip + guarded]; xor ecx, ecx;"
                  "2: imul rbx, rbx, 1000003; add rbx, [rdx + rcx * 8]; inc ecx; cmp ecx, 8; jb 2b;"
                  "call MET; mov rax, rbx");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 20000; i++)
        seed = look_up(seed);
    return seed;
}

int main(void) {
    return run_rounds(one_round, answer_guarded);
}
