/* A hot function that starts with a long instruction, and has a byte that never runs. A command is answered with the
 * addresses of its start, that byte and its end. */
#include "rounds.h"

uint64_t probed(uint64_t);
extern const char spare[], probed_end[];
__asm__(".text; .p2align 6; .type probed, @function; probed: .cfi_startproc; mov $20000, %ecx; imul $1000003, %rdi, %rax;"
        "add $0x12345, %rax; xor $0x54321, %rax;"
        "1: lea 1(%rax,%rax,4), %rax; dec %ecx; jnz 1b; ret; spare: nop; probed_end: .cfi_endproc");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 8; i++)
        seed = probed(seed);
    return churn(seed);
}

static void locate(const char *line) {
    answer("%lu %lu %lu", (unsigned long)probed, (unsigned long)spare, (unsigned long)probed_end);
}

int main(void) {
    return run_rounds(one_round, locate);
}
