/* Threads that are blocked halfway through a transfer, or in epoll_wait. "sip" lets the pipe's writer get further, and
 * "finish" ends each and answers with what their calls returned. Built with -fexceptions. */
#include "rounds.h"
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

enum { SIZE = 4 << 20, SIP = 1 << 17 };
enum { WRITE, SEND, RECEIVE, WAIT, CANCELLED, SIGNALLED, THREADS };

static int ends[THREADS][2], cleaned;
static long results[THREADS];
static pthread_t threads[THREADS];
static uint32_t pattern[SIZE / 4], received[SIZE / 4];
static size_t taken[THREADS];

static void clean_up(const intptr_t *role) {
    cleaned += *role == CANCELLED;
}

static void *block(void *argument) {
    __attribute__((cleanup(clean_up))) intptr_t role = (intptr_t)argument;
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, ends[role][0], &event) == 0);
    results[role] = role == SEND      ? send(ends[role][1], pattern, SIZE, MSG_NOSIGNAL)
                    : role == RECEIVE ? recv(ends[role][0], received, SIZE, MSG_WAITALL)
                    : role == WAIT    ? epoll_wait(set, &event, 1, -1)
                                      : write(ends[role][1], pattern, SIZE);
    if (role != RECEIVE && role != WAIT)
        close(ends[role][1]);
    return NULL;
}

static int queued(int role) {
    int bytes = 0;
    CHECK(ioctl(ends[role][0], FIONREAD, &bytes) == 0);
    return bytes;
}

static void take(int role, size_t until) {
    char bytes[4096];
    for (ssize_t got; taken[role] < until && (got = read(ends[role][0], bytes, sizeof bytes)) > 0; taken[role] += got)
        CHECK(taken[role] + got <= SIZE && !memcmp(bytes, (char *)pattern + taken[role], got));
}

static void ignore(int number) {}

static void command(const char *line) {
    if (!strcmp(line, "sip")) {
        take(WRITE, taken[WRITE] + SIP);
        answer("sipped");
        return;
    }
    take(WRITE, SIZE + 1);
    take(SEND, SIZE + 1);
    CHECK(write(ends[WAIT][1], "", 1) == 1);
    /* Otherwise nothing would read the rest. */
    CHECK(results[RECEIVE] == 0 && write(ends[RECEIVE][1], (char *)pattern + SIP, SIZE - SIP) == SIZE - SIP);
    CHECK(pthread_cancel(threads[CANCELLED]) == 0 && pthread_kill(threads[SIGNALLED], SIGUSR1) == 0);
    for (int role = 0; role < THREADS; role++)
        CHECK(pthread_join(threads[role], NULL) == 0);
    CHECK(!memcmp(received, pattern, SIZE) && results[SIGNALLED] == queued(SIGNALLED));
    answer("write %ld send %ld recv %ld epoll_wait %ld cleaned %d", results[WRITE], results[SEND], results[RECEIVE],
           results[WAIT], cleaned);
}

int main(void) {
    for (size_t i = 0; i < SIZE / 4; i++)
        pattern[i] = i;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
    for (intptr_t role = 0; role < THREADS; role++) {
        CHECK((role == SEND || role == RECEIVE ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends[role]) : pipe(ends[role])) == 0);
        CHECK(pthread_create(&threads[role], NULL, block, (void *)role) == 0);
    }
    CHECK(write(ends[RECEIVE][1], pattern, SIP) == SIP);
    while (!queued(WRITE) || !queued(SEND) || queued(RECEIVE) || !queued(CANCELLED) || !queued(SIGNALLED))
        usleep(1000);
    return run_rounds(churn, command);
}
