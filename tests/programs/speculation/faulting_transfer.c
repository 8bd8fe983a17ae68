/* Indirect calls and jumps that now and then fault: their pointer cannot be read, or holds no address. The handler must
 * see the registers and flags that they had. */
#include "../rounds.h"
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#define SEEN_FLAGS 0x8c1
#define NO_ADDRESS ((void *)0x4000000000000000)

/* Sets the flags by adding `addend` to itself, and keeps them in r8. The stack pointer goes in r9. */
#define TRANSFER(name, instruction)                                                                                    \
    void name(void *const *pointer, uint64_t addend);                                                                  \
    extern const char name##_end[];                                                                                    \
    __asm__(".intel_syntax noprefix; .text; .p2align 4; .type " #name ", @function;" #name ": .cfi_startproc;"         \
            "add rsi, rsi; pushfq; .cfi_def_cfa_offset 16; pop r8; .cfi_def_cfa_offset 8;"                             \
            "mov eax, 0x1111; mov ecx, 0x2222; mov r9, rsp;" instruction ";" #name "_end: ret;"                        \
            ".cfi_endproc; .att_syntax")

TRANSFER(call_memory, "call qword ptr [rdi]");
TRANSFER(jump_memory, "jmp qword ptr [rdi]");
TRANSFER(call_register, "mov rdx, [rdi]; call rdx");
TRANSFER(jump_register, "mov rdx, [rdi]; jmp rdx");

static volatile uint64_t arrivals, faults;
static const char *volatile way_on;
static void *const *unreadable, *const *misleading;
static void *const wild = NO_ADDRESS;
static sigjmp_buf probed;

OPAQUE static void arrive(void) {
    arrivals += 70000;
}

static void skip(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(registers[REG_RAX] == 0x1111 && registers[REG_RCX] == 0x2222);
    CHECK(registers[REG_RSP] == registers[REG_R9]);
    CHECK((registers[REG_EFL] & SEEN_FLAGS) == (registers[REG_R8] & SEEN_FLAGS));
    registers[REG_RIP] = (greg_t)way_on;
    faults++;
}

OPAQUE static uint64_t one_round(uint64_t hash) {
    static void *const good = arrive;
    arrivals = faults = 0;
    for (int i = 0; i < 20000; i++) {
        void *const *pointer = i % 2000 != 1999 ? &good : i % 4000 == 1999 ? unreadable : misleading;
        hash = mix(hash, i);
        if (pointer != &good)
            MET();
        way_on = call_memory_end, call_memory(pointer, hash);
        way_on = jump_memory_end, jump_memory(pointer, hash);
        way_on = call_register_end, call_register(pointer, hash);
        way_on = jump_register_end, jump_register(pointer, hash);
    }
    CHECK(faults == 40);
    return hash + arrivals;
}

/* A processor refuses a transfer to no address. QEMU makes it and faults there, which leaves nothing to compare. */
static void choose_misleading(int number, siginfo_t *info, void *context) {
    misleading = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] == (greg_t)NO_ADDRESS ? unreadable : &wild;
    siglongjmp(probed, 1);
}

int main(void) {
    unreadable = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = choose_misleading, .sa_flags = SA_SIGINFO}, NULL);
    if (!sigsetjmp(probed, 1))
        call_memory(&wild, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = skip, .sa_flags = SA_SIGINFO}, NULL);
    return run_rounds(one_round, NULL);
}
