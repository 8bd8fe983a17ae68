/* The whole red zone, and the carry and overflow flags, stay live across branches, long instructions and an indirect
 * jump. */
#include "assembly.h"

/* The third instruction is a door. */
ASSEMBLY(carry, "imul rax, rbx, 1000003; add rax, 0x12345; add rax, 0x54321; call MET; mov rax, rbx; mov rcx, -16;"
                "1: imul rax, rax, 1000003; add rax, rcx; mov [rsp + rcx * 8], rax; inc rcx; jnz 1b;"
                "mov ecx, 16; lea rsi, [rsp - 128]; xor edi, edi;"
                "2: adc rax, [rsi]; mov edx, 0x12345678; jo 3f; lea rdi, [rdi + 0x1001]; js 4f;"
                "3: lea rdx, [rip + 4f]; jmp rdx;"
                "4: seto dl; movzx edx, dl; lea rdi, [rdi + rdx * 2]; lea rsi, [rsi + 8]; loop 2b;"
                "adc rax, rdi");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 3000; i++)
        seed = mix(seed, carry(seed));
    /* A door, for a progress counter. */
    __asm__ volatile("add $0x12345, %0" : "+r"(seed));
    return seed;
}

int main(void) {
    return run_rounds(one_round, NULL);
}
