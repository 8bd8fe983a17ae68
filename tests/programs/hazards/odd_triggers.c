/* A hand-made trigger that starts with the bytes TRIGGER_NOP, and loops whose calls to it straddle a page in each way. */
#include "assembly.h"

__asm__(".text; .globl llvm_first_trigger; .type llvm_first_trigger, @function;"
        "llvm_first_trigger: .cfi_startproc; .byte " TRIGGER_NOP "; ret; .cfi_endproc; .size llvm_first_trigger, 2");

ASSEMBLY(loops, ".irp before, 1, 2, 3, 4; mov ecx, 2000; jmp 2f; .p2align 12; .skip 4096 - \\before - 7;"
                "1: imul rbx, rbx, 1000003; call llvm_first_trigger; 2: add rbx, 70001; dec ecx; jnz 1b; .endr;"
                "call MET; mov rax, rbx");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 4; i++)
        seed = loops(seed);
    return seed;
}

int main(void) {
    return run_rounds(one_round, NULL);
}
