/* Spends its time in a leaf. The last byte of the call to it, and the instruction after that, would make a far jump.
 * "more" adds other work, which changes no result. */
#include "../rounds.h"

uint64_t caller(uint64_t seed);
__asm__(".text\n"
        "leaf: .cfi_startproc\n"
        "imul %rdi, %rdi\n imul %rdi, %rdi\n imul %rdi, %rdi\n add %rsi, %rdi\n ret\n"
        ".cfi_endproc\n"
        "caller: .cfi_startproc\n"
        "mov $30000, %esi\n"
        "1: movabs $0x123456789, %rdx\n call leaf\n sub %al, %dl\n dec %esi\n jnz 1b\n"
        "mov %rdi, %rax\n ret\n"
        ".cfi_endproc\n");

static int has_more;

static uint64_t work(uint64_t seed) {
    if (has_more)
        CHECK(churn(seed) != seed);
    return caller(seed);
}

static void more(const char *line) {
    has_more = !strcmp(line, "more");
    answer("ok");
}

int main(void) { return run_rounds(work, more); }
