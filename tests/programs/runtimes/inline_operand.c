/* A helper, called through a pointer, takes its operand from behind the call and returns past it. */
#include "rounds.h"

void take_operand(void);
__asm__(".text; take_operand: .cfi_startproc\n"
        "mov (%rsp), %rcx; movzbl 1(%rcx), %eax; addq $2, (%rsp); ret\n"
        ".cfi_endproc");
static void (*volatile helper)(void) = take_operand;

OPAQUE static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 30; i++) {
        uint64_t operand;
        /* The two bytes are a short jump, which a copy would not keep. */
        __asm__ volatile("call *%1; jmp 1f; 1:" : "=a"(operand) : "d"(helper) : "rcx", "cc", "memory");
        for (int step = 0; step < 5000; step++)
            seed = mix(seed, operand + 70000);
        MET();
    }
    return seed;
}

int main(void) {
    return run_rounds(one_round, NULL);
}
