/* One thread works. As many as the argument says, the main thread among them, are named "asleep" and sleep for good, in
 * calls that the kernel would restart without their knowing. */
#include "rounds.h"
#include <pthread.h>
#include <semaphore.h>
#include <sys/prctl.h>

static int silent[2];

static void *fall_asleep(void *number) {
    sem_t never;
    char byte;
    CHECK(sem_init(&never, 0, 0) == 0 && prctl(PR_SET_NAME, "asleep") == 0);
    intptr_t way = (intptr_t)number % 5;
    long result = way == 0   ? pause()
                  : way == 1 ? sem_wait(&never)
                  : way == 2 ? read(silent[0], &byte, 1)
                  : way == 3 ? poll(NULL, 0, -1)
                             : sleep(1000000);
    dprintf(2, "sleeper %ld woke with %ld\n", (long)number, result);
    _exit(1);
}

static void *work(void *unused) {
    _exit(run_rounds(churn, NULL));
}

int main(int count, char **arguments) {
    pthread_t thread;
    pthread_attr_t small;
    CHECK(count == 2 && pipe(silent) == 0);
    CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 64 << 10) == 0);
    for (intptr_t number = atoi(arguments[1]) - 1; number > 0; number--)
        CHECK(pthread_create(&thread, &small, fall_asleep, (void *)number) == 0);
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    fall_asleep(NULL);
}
