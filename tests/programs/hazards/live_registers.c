/* Every register that the ABI calls dead holds a value across a direct and an indirect call, and the callee takes and
 * returns the carry flag. */
#include "assembly.h"

__asm__(".text; .type step, @function; step: .cfi_startproc; adc $0x1234567, %rbx; js 1f; not %rbx; 1: ret; .cfi_endproc;"
        ".data; step_pointer: .quad step; .text");

ASSEMBLY(keep, "call MET; .irp r, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11; imul rbx, rbx, 77; mov \\r, rbx; .endr;"
               "movq xmm3, rbx; cmp rax, rcx; call step; call [rip + step_pointer];"
               ".irp r, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rbx; adc rax, \\r; .endr; movq rcx, xmm3; adc rax, rcx");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 10000; i++)
        seed = mix(seed, keep(seed + i));
    return seed;
}

int main(void) {
    return run_rounds(one_round, NULL);
}
