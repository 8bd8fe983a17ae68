/* Two threads work, and neither is the main one. With the arguments "WHO N", one of them starts the program anew, with
 * none, the Nth time that it finds a tracer on itself ("self") or on another thread ("other"). */
#include "rounds.h"
#include <fcntl.h>
#include <pthread.h>

static int watches_itself, sightings_left, others[2];

static int is_traced(int status_file) {
    char text[512] = "";
    CHECK(pread(status_file, text, sizeof text - 1, 0) > 0);
    const char *field = strstr(text, "TracerPid:");
    return field && atoi(field + strlen("TracerPid:")) != 0;
}

static void *watch(void *unused) {
    int own = open("/proc/thread-self/status", O_RDONLY), was_traced = 0;
    for (uint64_t hash = 0;; hash++) {
        for (int i = 0; i < 1000; i++)
            hash = mix(hash, i + 70000);
        __asm__ volatile("" : "+r"(hash));
        int traced = watches_itself ? is_traced(own) : is_traced(others[0]) || is_traced(others[1]);
        if (traced && !was_traced && --sightings_left == 0)
            CHECK(execl("/proc/self/exe", "again", NULL) == 0);
        was_traced = traced;
    }
    return NULL;
}

static void *work(void *unused) {
    pthread_t thread;
    others[1] = open("/proc/thread-self/status", O_RDONLY);
    CHECK(!sightings_left || pthread_create(&thread, NULL, watch, NULL) == 0);
    _exit(run_rounds(churn, NULL));
}

int main(int count, char **arguments) {
    pthread_t thread;
    if (count == 3) {
        watches_itself = !strcmp(arguments[1], "self");
        sightings_left = atoi(arguments[2]);
    }
    others[0] = open("/proc/thread-self/status", O_RDONLY);
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    return pthread_join(thread, NULL);
}
