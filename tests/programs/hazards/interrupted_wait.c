/* Makes the blocking call that each command names, and answers "timed out" if it ended as its timeout should, and no
 * sooner. "padding" asks for executable bytes that nothing uses. */
#include "rounds.h"
#include <errno.h>
#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <time.h>

enum { WAIT_MS = 150 };
static const struct timespec timeout = {0, WAIT_MS * 1000000};

extern const char padding[];
__asm__(".text; .p2align 8; padding: .skip 256");

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int fails(long result, int error) {
    return result == -1 && errno == error;
}

static int semaphore_times_out(void) {
    int set = semget(IPC_PRIVATE, 1, 0600);
    int timed_out = fails(semtimedop(set, &(struct sembuf){0, -1, 0}, 1, &timeout), EAGAIN);
    return semctl(set, 0, IPC_RMID) == 0 && timed_out;
}

static int socket_times_out(int sending) {
    static char bytes[4096];
    int pair[2];
    struct timeval limit = {0, WAIT_MS * 1000};
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    CHECK(setsockopt(pair[0], SOL_SOCKET, sending ? SO_SNDTIMEO : SO_RCVTIMEO, &limit, sizeof limit) == 0);
    while (sending && send(pair[0], bytes, sizeof bytes, MSG_DONTWAIT) > 0) {
    }
    return fails(sending ? write(pair[0], bytes, sizeof bytes) : read(pair[0], bytes, 1), EAGAIN);
}

static int times_out(const char *call) {
    struct epoll_event event;
    struct io_event completion;
    aio_context_t queue = 0;
    uint64_t word = 0;
    sigset_t none;
    sigemptyset(&none);
    if (!strcmp(call, "epoll_wait"))
        return epoll_wait(epoll_create1(0), &event, 1, WAIT_MS) == 0;
    if (!strcmp(call, "epoll_pwait2"))
        return epoll_pwait2(epoll_create1(0), &event, 1, &timeout, &none) == 0;
    if (!strcmp(call, "sigtimedwait"))
        return fails(sigtimedwait(&none, NULL, &timeout), EAGAIN);
    if (!strcmp(call, "io_getevents"))
        return !syscall(SYS_io_setup, 1, &queue) && !syscall(SYS_io_getevents, queue, 1, 1, &completion, &timeout);
    if (!strcmp(call, "semtimedop"))
        return semaphore_times_out();
    if (!strcmp(call, "recv") || !strcmp(call, "send"))
        return socket_times_out(call[0] == 's');
    if (!strcmp(call, "nanosleep"))
        return nanosleep(&timeout, NULL) == 0;
    if (!strcmp(call, "futex"))
        return fails(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &timeout), ETIMEDOUT);
    if (!strcmp(call, "poll"))
        return poll(NULL, 0, WAIT_MS) == 0;
    if (!strcmp(call, "select"))
        return select(0, NULL, NULL, NULL, &(struct timeval){0, WAIT_MS * 1000}) == 0;
    CHECK(!strcmp(call, "read"));
    int timer = timerfd_create(CLOCK_MONOTONIC, 0);
    CHECK(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = timeout}, NULL) == 0);
    return read(timer, &word, sizeof word) == sizeof word && word == 1;
}

int main(void) {
    char line[64];
    dprintf(1, "ready\n");
    while (scanf("%63s", line) == 1) {
        long began = milliseconds();
        if (!strcmp(line, "padding"))
            answer("%lu", (unsigned long)padding);
        else if (!times_out(line))
            answer("failed: %s", strerror(errno));
        else
            /* Socket timeouts count in ticks, of up to 10 ms. */
            answer(milliseconds() - began < WAIT_MS - 10 ? "too soon" : "timed out");
    }
    return 0;
}
