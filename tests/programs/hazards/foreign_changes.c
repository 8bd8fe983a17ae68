/* A function for other tools to probe and change, on the same page as some hot code. Only a command calls it, and is
 * answered with its result, its address, and the address of the byte that it returns. */
#include "rounds.h"

uint64_t hot(uint64_t), seldom(void);
extern const char returned[];
__asm__(".text; .p2align 12; .type hot, @function; hot: .cfi_startproc; mov $50000, %ecx; imul $1000003, %rdi, %rax;"
        "add $0x12345, %rax; xor $0x54321, %rax;"
        "1: lea 1(%rax,%rax,4), %rax; dec %ecx; jnz 1b; ret; .cfi_endproc;"
        ".p2align 6; .type seldom, @function; seldom: .cfi_startproc; xor %eax, %eax; mov $1, %al; returned = . - 1;"
        "ret; .cfi_endproc; .p2align 12");

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 8; i++)
        seed = hot(seed);
    return churn(seed);
}

static void call_seldom(const char *line) {
    answer("%lu %lu %lu", (unsigned long)seldom(), (unsigned long)seldom, (unsigned long)returned);
}

int main(void) {
    return run_rounds(one_round, call_seldom);
}
