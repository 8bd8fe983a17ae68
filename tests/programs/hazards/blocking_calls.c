/* While the main thread works, two threads make each call of waits.h. The one named "long CALL" waits for a day, and
 * the other keeps timing out. A command is answered with the number of calls, and the fewest timeouts of any. */
#include "waits.h"
#include <pthread.h>
#include <sys/prctl.h>

enum { SHORT = 200, LONG = 24 * 3600 * 1000 };

static struct waiter {
    struct wait wait;
    unsigned long timeouts;
} brief[TIMED_CALLS], lasting[TIMED_CALLS];

static void *keep_waiting(void *argument) {
    struct waiter *waiter = argument;
    char name[32];
    snprintf(name, sizeof name, "%s %s", waiter->wait.milliseconds == LONG ? "long" : "short", waiter->wait.call);
    prctl(PR_SET_NAME, name);
    for (;;) {
        wait_in_full(&waiter->wait);
        __atomic_fetch_add(&waiter->timeouts, 1, __ATOMIC_RELAXED);
    }
    return NULL;
}

static void start(struct waiter *waiter, const char *call, long milliseconds) {
    pthread_t thread;
    prepare_wait(&waiter->wait, call, milliseconds);
    CHECK(pthread_create(&thread, NULL, keep_waiting, waiter) == 0);
}

static void count(const char *line) {
    unsigned long fewest = -1;
    for (int i = 0; i < TIMED_CALLS; i++) {
        unsigned long timeouts = __atomic_load_n(&brief[i].timeouts, __ATOMIC_RELAXED);
        fewest = timeouts < fewest ? timeouts : fewest;
    }
    answer("%d %lu", TIMED_CALLS, fewest);
}

int main(void) {
    keep_ipc_private();
    for (int i = 0; i < TIMED_CALLS; i++) {
        start(&brief[i], timed_calls[i], SHORT);
        start(&lasting[i], timed_calls[i], LONG);
    }
    return run_rounds(churn, count);
}
