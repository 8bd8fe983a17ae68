/* Sleeps until its first line of input, then works in a new thread. */
#include "rounds.h"
#include <pthread.h>

static void *work(void *unused) {
    exit(run_rounds(churn, NULL));
}

int main(void) {
    pthread_t thread;
    char byte;
    dprintf(1, "ready\n");
    while (read(0, &byte, 1) == 1 && byte != '\n') {
    }
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    return pthread_join(thread, NULL);
}
