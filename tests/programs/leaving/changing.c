/* Works in a second thread, and changes on command in ways that have nothing to do with its code.
 *
 *   rename     takes a name that is not UTF-8
 *   map PATH   makes and maps a file, whose name is PATH and a byte that is not UTF-8
 *   end        ends the main thread, and answers with the ID of the one that works on
 *   fork       answers with the ID of a child that works
 *   orphan     the same for a grandchild whose parent has ended
 *
 * Children end with the program's input.
 */
#include "rounds.h"

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>

static pthread_t main_thread;
static sem_t ending;

static void live_as_child(int is_orphan) {
    if (is_orphan && fork())
        _exit(0);
    answer("%d", getpid());
    for (struct pollfd input = {0, 0, 0}; poll(&input, 1, 0) <= 0;)
        churn(1);
    _exit(0);
}

static void command(const char *line) {
    if (!strcmp(line, "rename")) {
        CHECK(pthread_setname_np(main_thread, "caf\xe9) R \n") == 0);
        answer("renamed");
    } else if (!strncmp(line, "map ", 4)) {
        char path[600];
        snprintf(path, sizeof path, "%s\xe9", line + 4);
        /* cppcheck-suppress [leakNoVarFunctionCall, leakReturnValNotUsed] */
        CHECK(mmap(NULL, 4096, PROT_READ, MAP_SHARED, open(path, O_RDWR | O_CREAT, 0600), 0) != MAP_FAILED);
        answer("mapped");
    } else if (!strcmp(line, "end")) {
        CHECK(sem_post(&ending) == 0 && pthread_join(main_thread, NULL) == 0);
        answer("%d", gettid());
    } else if (!fork()) {
        live_as_child(!strcmp(line, "orphan"));
    }
}

static void *work(void *unused) {
    exit(run_rounds(churn, command));
}

int main(void) {
    pthread_t worker;
    main_thread = pthread_self();
    CHECK(sem_init(&ending, 0, 0) == 0 && pthread_create(&worker, NULL, work, NULL) == 0);
    CHECK(sem_wait(&ending) == 0);
    pthread_exit(NULL);
}
