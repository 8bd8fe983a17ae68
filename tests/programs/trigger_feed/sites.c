/* Calls a trigger from two sites on request.
 *
 * Prints the addresses of the trigger and of both sites. Then, for each line "SITE CALLS THREADS", makes that many
 * calls in each of that many new threads, and prints the trigger's first byte. */
#include <pthread.h>
#include <stdio.h>

__asm__(".text\n"
        "trigger: nop; ret\n"
        "call_0: call trigger\n"
        "site_0: ret\n"
        "call_1: call trigger\n"
        "site_1: ret\n");
extern const volatile unsigned char trigger[], site_0[], site_1[];
void call_0(void), call_1(void);

static int site, calls;

static void *work(void *unused) {
    for (int i = 0; i < calls; i++) (site ? call_1 : call_0)();
    return unused;
}

int main(void) {
    pthread_t threads[16];
    int count;
    setlinebuf(stdout);
    printf("%lu %lu %lu\n", (unsigned long)trigger, (unsigned long)site_0, (unsigned long)site_1);
    while (scanf("%d %d %d", &site, &calls, &count) == 3 && count <= 16) {
        for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, work, NULL);
        for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
        printf("%d\n", trigger[0]);
    }
    return 0;
}
