/* Works in generated code as well as in its own. SIGN, in its read-only data, can make it pass for a runtime. */
#include "rounds.h"
#include <sys/mman.h>

#ifdef SIGN
const char sign[] = SIGN;
#endif

/* mov rax, rdi; mov ecx, 100000; 1: imul rax, rax, 1000003; dec ecx; jnz 1b; ret */
static const char code[] = "\x48\x89\xf8\xb9\xa0\x86\x01\x00\x48\x69\xc0\x43\x42\x0f\x00\xff\xc9\x75\xf5\xc3";
static void *generated;

static uint64_t one_round(uint64_t seed) {
    CHECK(!memcmp(generated, code, sizeof code));
    return churn(((uint64_t(*)(uint64_t))generated)(seed));
}

int main(void) {
#ifdef WRITABLE
    size_t len = text_end - (uintptr_t)__executable_start;
    CHECK(mprotect((void *)__executable_start, len, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
#endif
    generated = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(generated != MAP_FAILED);
    memcpy(generated, code, sizeof code);
    return run_rounds(one_round, NULL);
}
