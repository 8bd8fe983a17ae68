/* Loops whose paths are known, in assembly so that no compiler changes them.
 *
 * Usage: known LOOP KIND:COUNT...   Each call of the loop walks once over the kinds, and the last one's iteration exits.
 * No loop's answer is right unless its probes keep the flags and the red zone.
 */
#include "rounds.h"

typedef uint64_t loop(const uint8_t *kinds, uint64_t count);
loop diamonds, bits64, bits65, cases, nested, latches, counted;

__asm__(".intel_syntax noprefix\n"
        ".macro BEGIN name\n"
        "  .globl \\name; .type \\name, @function\n"
        "\\name: .cfi_startproc\n"
        "  mov eax, 1; mov qword ptr [rsp - 128], 1; mov qword ptr [rsp - 8], 1\n"
        ".endm\n"
        ".macro END name\n"
        "  add rax, [rsp - 128]; add rax, [rsp - 8]; ret\n"
        "  .cfi_endproc; .size \\name, . - \\name\n"
        ".endm\n"
        /* Its branch is taken if the kind has this bit, and both arms read the carry. */
        ".macro DIAMOND bit\n"
        "  bt edx, \\bit; jc 8f\n"
        "  adc rax, 3; add [rsp - 8], rax; jmp 9f\n"
        "8: adc rax, rax; add [rsp - 128], rax\n"
        "9: rol rax, 5\n"
        ".endm\n"
        ".macro NEXT\n"
        "  inc rdi; dec rsi; jnz 1b\n"
        ".endm\n"

        "BEGIN diamonds\n"
        "1: movzx edx, byte ptr [rdi]; DIAMOND 2; DIAMOND 1; DIAMOND 0; NEXT\n"
        "END diamonds\n"

        /* With the back-edge's branch and the leading one, 62 diamonds fill the register. */
        ".macro WIDE name, width\n"
        "  BEGIN \\name\n"
        "1: movzx edx, byte ptr [rdi]\n"
        "  .rept \\width; DIAMOND 0; .endr\n"
        "  NEXT; END \\name\n"
        ".endm\n"
        "WIDE bits64, 62\n"
        "WIDE bits65, 63\n"

        /* A jump table, with the carry live across its jump, and a call. */
        "BEGIN cases\n"
        "  lea r8, [rip + 7f]; lea r9, [rip + twice]\n"
        "1: movzx edx, byte ptr [rdi]; movsxd rcx, dword ptr [r8 + 4 * rdx]; add rcx, r8; bt eax, 3; jmp rcx\n"
        "2: adc rax, 5; jmp 5f\n"
        "3: adc rax, rax; add [rsp - 128], rax; jmp 5f\n"
        "4: sbb rax, 7; sub rsp, 128; .cfi_adjust_cfa_offset 128\n"
        "  call r9; call twice; add rsp, 128; .cfi_adjust_cfa_offset -128\n"
        "5: rol rax, 7; NEXT\n"
        "END cases\n"
        ".pushsection .rodata; .balign 4\n"
        "7: .long 2b - 7b, 3b - 7b, 4b - 7b, 0\n"
        ".popsection\n"
        "twice: .cfi_startproc; lea rax, [rax + 2 * rax + 0x1000]; ret; .cfi_endproc\n"

        /* The inner loop's header runs once more than the kind says. */
        "BEGIN nested\n"
        "1: movzx edx, byte ptr [rdi]\n"
        "2: rol rax, 3; add rax, rsi; dec edx; jns 2b\n"
        "  NEXT\n"
        "END nested\n"

        /* Two back-edges to one header. */
        "BEGIN latches\n"
        "1: cmp byte ptr [rdi], 0; jne 2f\n"
        "  add rax, rsi; NEXT; jmp 3f\n"
        "2: rol rax, 9; NEXT\n"
        "3: END latches\n"

        /* No flag is ever dead, and the back-edge is a `loop`. */
        "BEGIN counted\n"
        "  mov rcx, rsi; xor edx, edx\n"
        "1: movzx edx, byte ptr [rdi]; adc rax, rdx; xchg rcx, rdx; jrcxz 2f\n"
        "  adc rax, rax\n"
        "2: xchg rcx, rdx; lea rdi, [rdi + 1]; loop 1b\n"
        "  adc rax, 0\n"
        "END counted\n"
        ".att_syntax\n");

static loop *chosen;
static uint8_t kinds[4096];
static uint64_t count;

static uint64_t one_round(uint64_t seed) {
    for (uint64_t done = 0; done < 100000; done += count)
        seed = mix(seed, chosen(kinds, count));
    return seed;
}

int main(int argc, char **argv) {
    const char *names[] = {"diamonds", "bits64", "bits65", "cases", "nested", "latches", "counted"};
    static loop *const loops[] = {diamonds, bits64, bits65, cases, nested, latches, counted};
    CHECK(argc > 2);
    for (size_t i = 0; i < sizeof loops / sizeof *loops; i++)
        if (!strcmp(argv[1], names[i]))
            chosen = loops[i];
    for (int i = 2; i < argc; i++) {
        unsigned kind, times;
        CHECK(sscanf(argv[i], "%u:%u", &kind, &times) == 2 && count + times <= sizeof kinds);
        memset(kinds + count, kind, times);
        count += times;
    }
    CHECK(chosen && count);
    return run_rounds(one_round, NULL);
}
