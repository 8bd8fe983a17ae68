/* Tables that decode as long instructions and that control seems to reach, but whose addresses no code takes: one
 * behind a branch that is always taken, and one behind a call that never returns. */
#include "../hazards/assembly.h"

#define TABLE ".rept 4; .byte 0xb8, 1, 2, 3, 4, 0x90, 0x90, 0x90; .endr;"
enum { TABLE_LEN = 32 };

ASSEMBLY(lend, "xor eax, eax; jz 1f; .globl guarded, guarded_end; guarded:" TABLE
               "1: test rsp, rsp; jnz 2f; call abort@PLT;" TABLE "guarded_end:"
               "2: mov rax, rbx");

static const volatile char *volatile bounds[] = {guarded, guarded_end};

static uint64_t one_round(uint64_t seed) {
    for (int i = 0; i < 2000; i++)
        for (int at = 0; at < TABLE_LEN; at++)
            seed = lend(mix(mix(seed, bounds[0][at]), bounds[1][at - TABLE_LEN]));
    return seed;
}

int main(void) {
    return run_rounds(one_round, NULL);
}
