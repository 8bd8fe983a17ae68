/* Says that it is ready and waits for its input to end. Then calls the trigger with a known value in every general register,
 * once with the status flags all set and once with them all clear, and prints how many values changed. */
#include <stdio.h>

enum { REGISTERS = 15, STATUS_FLAGS = 0x8d5 };

/* The registers, then the flags. */
unsigned long before[REGISTERS + 1], after[REGISTERS + 1];

#define EACH_REGISTER(line)                                                                                            \
    ".set at, 0\n"                                                                                                     \
    ".irp r, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15\n" line "\n"                      \
    ".set at, at + 8\n"                                                                                                \
    ".endr\n"

void call_trigger(void);
__asm__(".text\n"
        "call_trigger:\n"
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        EACH_REGISTER("mov before+at(%rip), %\\r")
        "pushq before+at(%rip); popfq\n"
        "call llvm_first_trigger\n"
        EACH_REGISTER("mov %\\r, after+at(%rip)")
        "pushfq; popq after+at(%rip)\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
        "ret\n");

int main(void) {
    int changed = 0;
    puts("ready");
    fflush(stdout);
    getchar();
    for (unsigned long flags = 0; flags <= STATUS_FLAGS; flags += STATUS_FLAGS) {
        for (int i = 0; i < REGISTERS; i++) before[i] = 0x0123456789abcdefUL * (i + 1);
        before[REGISTERS] = flags;
        call_trigger();
        after[REGISTERS] &= STATUS_FLAGS;
        for (int i = 0; i <= REGISTERS; i++) changed += before[i] != after[i];
    }
    printf("%d changed\n", changed);
    return 0;
}
