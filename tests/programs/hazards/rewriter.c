/* Hooks its own hot code, as mocking libraries and live patchers do, while another thread is in the loop that calls it.
 *
 *   hook HOW   makes what the loop calls return 1, not 0, and answers how many later calls missed that
 *   unhook     puts the saved bytes back, and answers likewise
 *   move       moves its hot code to anonymous memory, as programs do that want it on huge pages
 *   locate     answers with the function's address
 *   fork HOW   hooks it in a child, and answers with the child's status
 *
 * HOW is `mprotect`, `syscall` or `mmap` for the function's code, or `slot` for a GOT slot that is read-only.
 * `slowly` is `mprotect` with the code left writable for a while.
 * With an argument, it forbids itself `madvise`.
 */
#include "rounds.h"
#include <cpuid.h>
#include <ctype.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { PAGE = 4096, RX = PROT_READ | PROT_EXEC, CALLS = 200000 };

static volatile int wanted = -1, is_by_slot, zero;
static volatile unsigned long calls, misses;

/* Its first instruction is as long as the jump that replaces it, so no thread can be inside that. */
int price(uint64_t value);
__asm__(".pushsection .text; .p2align 12; price: .cfi_startproc; mov $0, %eax; cmp $-1, %rdi; je 1f; "
        "imul $0x12345, %rdi, %rdx; add $0x12345, %rdx; xor $0x54321, %rdx; 1: ret; .cfi_endproc; .p2align 12; .popsection");

static int one(void) { return 1; }

OPAQUE static void call_often(uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        int before = wanted, by_code = price(i), by_slot = (toascii)(zero);
        if (before >= 0 && before == wanted) {
            misses += (is_by_slot ? by_slot : by_code) != before;
            calls++;
        }
        if (i % 4096 == 0)
            MET();
    }
}

static void *work(void *unused) {
    call_often(UINT64_MAX);
    return unused;
}

static void protect(const char *how, void *page, int protection) {
    CHECK((strcmp(how, "syscall") ? mprotect(page, PAGE, protection) : syscall(SYS_mprotect, page, PAGE, protection)) == 0);
}

static uint64_t saved;

static int is_emulated(void) {
    unsigned leaf, name[3];
    __cpuid(0x40000000, leaf, name[0], name[1], name[2]);
    return !memcmp(name, "TCGTCGTCGTCG", sizeof name);
}

static void put(const char *how, uint64_t bytes) {
    volatile uint64_t *start = (uint64_t *)price;
    if (!strcmp(how, "mmap")) {
        static uint64_t copy[PAGE / 8];
        memcpy(copy, (void *)price, PAGE);
        copy[0] = bytes;
        int file = memfd_create("code", 0);
        /* cppcheck-suppress leakReturnValNotUsed */
        CHECK(write(file, copy, PAGE) == PAGE && mmap(price, PAGE, RX, MAP_PRIVATE | MAP_FIXED, file, 0) == price);
        return;
    }
    protect(how, price, RX | PROT_WRITE);
    *start = bytes;
    /* QEMU forgets its translation just before a store, and the other thread can make it again from the old bytes. */
    if (is_emulated() || !strcmp(how, "slowly")) {
        usleep(is_emulated() ? 20000 : 300000);
        *start = bytes;
    }
    protect(how, price, RX);
}

static void hook(const char *how) {
    wanted = -1;
    if ((is_by_slot = !strcmp(how, "slot"))) {
        void *volatile *slot;
        __asm__("lea toascii@GOTPCREL(%%rip), %0" : "=r"(slot));
        void *page = (void *)((uintptr_t)slot & -PAGE);
        protect(how, page, PROT_READ | PROT_WRITE);
        *slot = one;
        protect(how, page, PROT_READ);
    } else {
        saved = *(volatile uint64_t *)price;
        put(how, saved >> 40 << 40 | (uint64_t)(uint32_t)((uintptr_t)one - (uintptr_t)price - 5) << 8 | 0xe9);
    }
    wanted = 1;
}

static void move_code(void) {
    char *start = (char *)price, *end = start + 2 * PAGE;
    char *copy = mmap(NULL, end - start, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start < (char *)call_often && (char *)call_often < end);
    memcpy(copy, start, end - start);
    CHECK(mprotect(copy, end - start, RX) == 0);
    CHECK(mremap(copy, end - start, end - start, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
    wanted = 0;
}

static void answer_misses(void) {
    for (unsigned long goal = calls + CALLS; calls < goal;)
        usleep(1000);
    answer("%lu", misses);
}

static void command(const char *line) {
    if (!strncmp(line, "hook ", 5)) {
        hook(line + 5);
        answer_misses();
    } else if (!strcmp(line, "move")) {
        move_code();
        answer_misses();
    } else if (!strcmp(line, "locate")) {
        answer("%lu", (unsigned long)price);
    } else if (!strcmp(line, "unhook")) {
        wanted = -1;
        put("mprotect", saved);
        wanted = 0;
        answer_misses();
    } else {
        int child = fork(), status;
        if (!child) {
            hook(line + 5);
            call_often(CALLS);
            /* cppcheck-suppress invalidFunctionArgBool */
            _exit(misses != 0);
        }
        CHECK(waitpid(child, &status, 0) == child);
        answer("%d", status);
    }
}

static void forbid(int number) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 1),
                                  BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}) == 0);
}

int main(int count, char **arguments) {
    pthread_t worker;
    if (count > 1)
        forbid(SYS_madvise);
    CHECK(pthread_create(&worker, NULL, work, NULL) == 0);
    return run_rounds(churn, command);
}
