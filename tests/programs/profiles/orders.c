/* A deterministic program whose functions are entered in every way: by call, by pointer, from libc, by a signal, in
 * threads, and before and after main. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define KEEP __attribute__((noinline))

static volatile int sink;
static jmp_buf escape;

KEEP int never_called(int x) { return x * 1234567 + sink; }
KEEP int twice(int x) { return x + x; }
KEEP int negate(int x) { return -x; }
KEEP int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
KEEP int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
KEEP void on_signal(int number) { (void)number; }
KEEP void at_end(void) { sink++; }
KEEP __attribute__((constructor)) void at_start(void) { sink++; }
KEEP void bail_out(void) { longjmp(escape, 1); }

static inline int scale(int x) {
    if (x % 4 == 0) /* line: quarter */
        sink += 3;
    return x * 7;
}

KEEP int apply(int (*operation)(int), int x) {
    return operation(x) + scale(x); /* line: indirect */
}

KEEP int price(int kind) {
    switch (kind) { /* line: switch */
    case 0: return twice(sink) + 1;
    case 1: return negate(sink) + 2;
    case 2: sink ^= 5; return 3;
    case 3: sink += 9; return 4;
    case 4: return never_called(sink) + 5; /* line: dead */
    case 5: sink -= 2; return 6;
    default: return 0;
    }
}

KEEP int spin(int x) { return x ^ (x >> 3); }

KEEP void *work(void *total) {
    for (int i = 0; i < 50000; i++)
        *(int *)total += spin(i) & 1;
    return NULL;
}

int main(int argc, char **argv) {
    int (*volatile first)(int) = twice, (*volatile second)(int) = negate;
    volatile int total = 0;
    for (int i = 0; i < 800; i++)
        total += apply(first, i); /* line: first */
    for (int i = 0; i < 200; i++)
        total += apply(second, i); /* line: second */
    static const int kinds[10] = {0, 0, 0, 0, 1, 1, 2, 3, 5, 9};
    for (int i = 0; i < 1000; i++)
        price(kinds[i % 10]);

    int numbers[64];
    for (int i = 0; i < 64; i++)
        numbers[i] = i * 37 % 64;
    qsort(numbers, 64, sizeof(int), compare);

    pthread_t threads[4];
    int totals[4] = {0};
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, work, &totals[i]);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);

    signal(SIGUSR1, on_signal);
    for (int i = 0; i < 3; i++)
        raise(SIGUSR1);
    if (setjmp(escape) == 0)
        bail_out();
    atexit(at_end);
    printf("%d %d %d %d\n", total, numbers[1], totals[3], fibonacci(15));
    return argc > 1 ? atoi(argv[1]) : 0;
}
