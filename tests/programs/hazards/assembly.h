/* For hazards that only assembly can build. */
#pragma once

#include "rounds.h"

/* A function of one argument. BODY starts with the stack aligned, and with rbx saved and holding the argument. */
#define ASSEMBLY(name, body)                                                                                           \
    uint64_t name(uint64_t);                                                                                           \
    __asm__(".intel_syntax noprefix; .text; .globl " #name "; .type " #name ", @function; .p2align 4;" #name ":"       \
            ".cfi_startproc; push rbx; .cfi_def_cfa_offset 16; .cfi_offset rbx, -16; mov rbx, rdi;" body               \
            "; pop rbx; .cfi_def_cfa_offset 8; ret; .cfi_endproc; .size " #name ", . - " #name "; .att_syntax")

/* The bytes that no patch may touch. Any command asks for them. */
extern const char guarded[], guarded_end[];

static inline void answer_guarded(const char *line) {
    answer("%lu %lu", (unsigned long)guarded, (unsigned long)guarded_end);
}
