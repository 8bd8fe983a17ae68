/* A thread holds the loader's lock and stdio's for good, so any library call that reopt injected could hang. */
#include "rounds.h"
#include <link.h>
#include <pthread.h>
#include <semaphore.h>

static sem_t holding;

static int hold(struct dl_phdr_info *info, size_t size, void *data) {
    flockfile(stdout);
    flockfile(stderr);
    sem_post(&holding);
    for (;;)
        pause();
    return 0;
}

static void *holder(void *unused) {
    dl_iterate_phdr(hold, NULL);
    return NULL;
}

int main(void) {
    pthread_t thread;
    CHECK(sem_init(&holding, 0, 0) == 0 && pthread_create(&thread, NULL, holder, NULL) == 0);
    sem_wait(&holding);
    _exit(run_rounds(churn, NULL));
}
