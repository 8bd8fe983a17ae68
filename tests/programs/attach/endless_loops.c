/* Two threads in loops that never return or call. One has no instruction long enough to patch. Each checks its own
 * arithmetic. The main thread only waits for the end of its input. */
#include "rounds.h"
#include <pthread.h>

__asm__(".text; .type short_loop, @function; short_loop: .cfi_startproc; xor %eax, %eax; xor %ecx, %ecx;"
        "1: inc %eax; add $3, %ecx; lea (%rax,%rax,2), %edx; cmp %ecx, %edx; je 1b; ud2; .cfi_endproc");
void *short_loop(void *);

static void *long_loop(void *unused) {
    for (volatile uint32_t value = 1;; value = value + 1) {
        volatile uint32_t product = value * 0xcccccccd;
        CHECK(product * 5 == value);
    }
    return NULL;
}

int main(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, short_loop, NULL) == 0 && pthread_create(&thread, NULL, long_loop, NULL) == 0);
    dprintf(1, "ready\n");
    while (getchar() != EOF) {
    }
    dprintf(1, "still right\n");
    return 0;
}
