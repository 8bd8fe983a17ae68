/* Runs machine code for the differential tests. Each request on stdin is four 64-bit words; see runner.rs. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

enum { MAP = 1, WRITE, READ, RUN, UNMAP };
enum { TRAP_FLAG = 0x100, MAX_STEPS = 1 << 21 };

/* Sixteen registers, the flags, then ymm0 to ymm3. */
uint64_t state[17 + 16];
uint64_t entry, host_stack, has_avx;
void enter(void);
extern const char returned[];

#define EACH(DO) \
    DO(rax, 0) DO(rcx, 8) DO(rdx, 16) DO(rbx, 24) DO(rbp, 40) DO(rsi, 48) DO(rdi, 56) DO(r8, 64) DO(r9, 72) \
    DO(r10, 80) DO(r11, 88) DO(r12, 96) DO(r13, 104) DO(r14, 112) DO(r15, 120)
#define LOAD(name, offset) "mov state+" #offset "(%rip), %" #name "\n"
#define SAVE(name, offset) "mov %" #name ", state+" #offset "(%rip)\n"
#define VECTORS(DO) "cmpq $0, has_avx(%rip)\n je 1f\n" DO(ymm0, 136) DO(ymm1, 168) DO(ymm2, 200) DO(ymm3, 232) "1:\n"
#define LOAD_VECTOR(name, offset) "vmovdqu state+" #offset "(%rip), %" #name "\n"
#define SAVE_VECTOR(name, offset) "vmovdqu %" #name ", state+" #offset "(%rip)\n"

__asm__(".text\n enter:\n push %rbx\n push %rbp\n push %r12\n push %r13\n push %r14\n push %r15\n"
        "mov %rsp, host_stack(%rip)\n" VECTORS(LOAD_VECTOR) LOAD(rsp, 32)
        "lea returned(%rip), %rax\n push %rax\n" EACH(LOAD)
        "push state+128(%rip)\n popfq\n jmp *entry(%rip)\n"
        "returned:\n" EACH(SAVE) SAVE(rsp, 32)
        "mov host_stack(%rip), %rsp\n pushfq\n pop state+128(%rip)\n" VECTORS(SAVE_VECTOR)
        "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbp\n pop %rbx\n ret\n");

static uint64_t stepped[MAX_STEPS], steps, move_step, move_to, move_pushes;

/* Runs before every instruction, on the code's own stack: so it also overwrites whatever is below the red zone. */
static void on_step(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    (void)signal, (void)info;
    if ((uintptr_t)registers[REG_RIP] == (uintptr_t)returned) {
        registers[REG_EFL] &= ~TRAP_FLAG;
        return;
    }
    if (steps == MAX_STEPS)
        abort();
    if (move_to != 0 && steps == move_step) {
        registers[REG_RIP] = (greg_t)move_to;
        if (move_pushes != 0)
            *(uint64_t *)(registers[REG_RSP] -= 8) = move_pushes;
        registers[REG_EFL] &= ~TRAP_FLAG;
    }
    stepped[steps++] = (uint64_t)registers[REG_RIP];
}

static void receive(void *to, size_t len) {
    if (fread(to, 1, len, stdin) != len)
        exit(0);
}

static void reply(const void *from, size_t len) {
    if (fwrite(from, 1, len, stdout) != len || fflush(stdout) != 0)
        exit(1);
}

int main(void) {
    const struct sigaction action = {.sa_sigaction = on_step, .sa_flags = SA_SIGINFO};
    const struct itimerval limit = {.it_value = {.tv_sec = 10}};
    sigaction(SIGTRAP, &action, NULL);
    has_avx = __builtin_cpu_supports("avx2");
    for (;;) {
        uint64_t request[4];
        receive(request, sizeof request);
        void *at = (void *)request[1];
        switch (request[0]) {
        case MAP:
            // cppcheck-suppress leakReturnValNotUsed
            if (mmap(at, request[2], PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != at)
                return 1;
            break;
        case UNMAP:
            if (munmap(at, request[2]) != 0)
                return 1;
            break;
        case WRITE:
            receive(at, request[2]);
            break;
        case READ:
            reply(at, request[2]);
            break;
        case RUN:
            entry = request[1], move_step = request[2], move_to = request[3], steps = 0;
            receive(&move_pushes, sizeof move_pushes);
            receive(state, sizeof state);
            setitimer(ITIMER_PROF, &limit, NULL);
            enter();
            reply(state, sizeof state);
            reply(&steps, sizeof steps);
            reply(stepped, steps * sizeof *stepped);
            break;
        default:
            return 1;
        }
    }
}
