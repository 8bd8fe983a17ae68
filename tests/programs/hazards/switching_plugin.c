/* A library for stand_in.c. Its variants have the same layout, but differ in a constant of their code, in a table of
 * offsets and in a table of addresses. */
#include <stdint.h>

#if VARIANT
#define ORDER(a, b) #b ", " #a
#else
#define ORDER(a, b) #a ", " #b
#endif

uint64_t work(uint64_t seed) {
    for (int i = 0; i < 2000; i++)
        __asm__ volatile("mov %k0, %%eax; shr $9, %%eax; and $1, %%eax; cmp $1, %%eax; ja 3f\n"
                         "lea 7f(%%rip), %%rdx; movslq (%%rdx,%%rax,4), %%rax; add %%rdx, %%rax; jmp *%%rax\n"
                         "1: add $70001, %0; jmp 3f\n"
                         "2: xor $90001, %0\n"
                         "3: imul $1000003, %0; mov %k0, %%eax; shr $9, %%eax; and $1, %%eax\n"
                         "lea 8f(%%rip), %%rdx; jmp *(%%rdx,%%rax,8)\n"
                         "4: add $50001, %0; jmp 6f\n"
                         "5: xor $30001, %0\n"
                         "6: rol $7, %0\n"
                         ".pushsection .rodata; .balign 4; .globl offsets\n"
                         "offsets: 7: .long " ORDER(1b - 7b, 2b - 7b) "; .popsection\n"
                         ".pushsection .data.rel.ro, \"aw\"; .balign 8; .globl addresses\n"
                         "addresses: 8: .quad " ORDER(4b, 5b) "; .popsection"
                         : "+r"(seed)
                         :
                         : "rax", "rdx", "cc");
    return seed + 70001 + VARIANT;
}
