/* A jump table, a computed goto, a cold part and a jump whose register stays live, each with targets that run only on
 * command. */
#include "assembly.h"

ASSEMBLY(hop, "call MET; lea rdx, [rip + 1f]; mov eax, ebx; and eax, 0x10; add rdx, rax; jmp rdx; .p2align 4;"
              "1: lea rax, [rbx + 1]; jmp 2f; .p2align 4; lea rax, [rip + 1b]; sub rdx, rax; lea rax, [rbx + rdx]; 2:");

__attribute__((cold)) OPAQUE static uint64_t seldom(uint64_t value) {
    return value * 31;
}

OPAQUE static uint64_t interpret(uint64_t state, unsigned mask) {
    // cppcheck-suppress syntaxError
    static const void *const labels[] = {&&even, &&odd, &&even, &&odd, &&rare, &&odd, &&even, &&rare};
    MET();
    for (int i = 0; i < 10000; i++) {
        switch (state >> 20 & mask) {
        case 0: state += 11; break;
        case 1: state ^= state << 3; break;
        case 2: state = hop(state & ~(uint64_t)(mask == 3 ? 0x10 : 0)); break;
        case 3: state = ~state; break;
        case 4: state = seldom(state) + i; break;
        case 5: state -= i; break;
        case 6: state *= 5; break;
        default: state >>= 1;
        }
        goto *labels[state >> 30 & mask];
    rare:
        state += 99;
    odd:
        state += 3;
    even:
        state = mix(state, i);
    }
    return state;
}

static uint64_t one_round(uint64_t seed) {
    return interpret(seed, 3);
}

static void run_rare_paths(const char *line) {
    answer("%lu", (unsigned long)interpret(1, 7));
}

int main(void) {
    return run_rounds(one_round, run_rare_paths);
}
