/* The runtime that `reopt cc` links into each executable and shared library. CACHE_BYTES is a multiple of a page. */

        .section .text.reopt, "ax", @progbits

/* Never called: it reserves whole pages of text that the controller can fill with traces. */
        .p2align 12
        .globl  reopt_cache_space
        .hidden reopt_cache_space
        .type   reopt_cache_space, @function
reopt_cache_space:
        .cfi_startproc
        .cfi_undefined rip
        .fill   CACHE_BYTES, 1, 0xcc
        .cfi_endproc
        .size   reopt_cache_space, CACHE_BYTES

/* Changes no register and no flag. The uprobe goes on the one-byte nop, which the kernel emulates without a step. */
        .globl  llvm_first_trigger
        .hidden llvm_first_trigger
        .type   llvm_first_trigger, @function
llvm_first_trigger:
        .cfi_startproc
        nop
        ret
        .cfi_endproc
        .size   llvm_first_trigger, . - llvm_first_trigger

/* Says where both are after `strip`. The format is in docs/triggers.md. */
        .section .note.reopt, "a", @note
        .p2align 2
        .long   6, 12, 1                        /* name size, descriptor size, type (the format's version) */
        .asciz  "reopt"
        .p2align 2
.Ldescriptor:
        .long   llvm_first_trigger - .Ldescriptor
        .long   reopt_cache_space - .Ldescriptor
        .long   CACHE_BYTES

/* One object without these marks would cost the whole program its CET protection and its non-executable stack. */
        .section .note.gnu.property, "a", @note
        .p2align 3
        .long   4, 16, 5                        /* name size, descriptor size, NT_GNU_PROPERTY_TYPE_0 */
        .asciz  "GNU"
        .long   0xc0000002, 4, 3, 0             /* GNU_PROPERTY_X86_FEATURE_1_AND, size, IBT | SHSTK, padding */

        .section .note.GNU-stack, "", @progbits
