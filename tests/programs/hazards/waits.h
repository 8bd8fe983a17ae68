/* Blocking calls with a timeout, for which nothing ever comes. */
#pragma once

#include "rounds.h"
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <mqueue.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/sem.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <time.h>

static const char *const timed_calls[] = {
    "epoll_wait", "epoll_pwait2", "sigtimedwait", "io_getevents", "io_uring", "semtimedop", "mq_receive",
    "recv",       "readv",        "send",         "sendfile",     "splice",   "accept",     "timerfd",
    "nanosleep",  "futex",        "poll",         "ppoll",        "select",
};
enum { TIMED_CALLS = sizeof timed_calls / sizeof *timed_calls };

/* What the calls of one thread wait on. */
struct wait {
    const char *call;
    long milliseconds;
    int epoll, ring, semaphore, timer, file, listener, pipe[2], empty[2], full[2];
    mqd_t queue;
    aio_context_t aio;
};

/* Semaphores and message queues then end with the process. Call it before there are threads. */
static inline void keep_ipc_private(void) {
    CHECK(unshare(CLONE_NEWIPC) == 0);
}

static inline void prepare_wait(struct wait *wait, const char *call, long milliseconds) {
    static const char bytes[4096];
    struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
    *wait = (struct wait){.call = call, .milliseconds = milliseconds};
    CHECK((wait->epoll = epoll_create1(0)) >= 0 && (wait->timer = timerfd_create(CLOCK_MONOTONIC, 0)) >= 0);
    CHECK((wait->file = open("/proc/self/exe", O_RDONLY)) >= 0 && pipe(wait->pipe) == 0);
    CHECK((wait->semaphore = semget(IPC_PRIVATE, 1, 0600)) >= 0);
    wait->queue = mq_open("/empty", O_RDONLY | O_CREAT, 0600, &(struct mq_attr){.mq_maxmsg = 1, .mq_msgsize = 8});
    CHECK(wait->queue >= 0);
    if (!strcmp(call, "io_getevents"))
        CHECK(syscall(SYS_io_setup, 1, &wait->aio) == 0);
    if (!strcmp(call, "io_uring"))
        CHECK((wait->ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0})) >= 0);

    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, wait->empty) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, wait->full) == 0);
    /* Some kernels let sendfile add to a socket that is full for send. */
    CHECK(fcntl(wait->full[0], F_SETFL, O_NONBLOCK) == 0);
    while (send(wait->full[0], bytes, sizeof bytes, 0) > 0 || sendfile(wait->full[0], wait->file, &(off_t){0}, 4096) > 0) {
    }
    CHECK(fcntl(wait->full[0], F_SETFL, 0) == 0);
    /* An address with no name has the kernel choose one. */
    wait->listener = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(bind(wait->listener, &(struct sockaddr){AF_UNIX}, sizeof(sa_family_t)) == 0 && listen(wait->listener, 1) == 0);
    CHECK(setsockopt(wait->listener, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    CHECK(setsockopt(wait->empty[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    CHECK(setsockopt(wait->full[0], SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) == 0);
}

static inline long nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline struct timespec as_timespec(long nanos) {
    return (struct timespec){nanos / 1000000000, nanos % 1000000000};
}

static inline int fails(long result, int error) {
    return result == -1 && errno == error;
}

/* Whether the call returned what it does when its time is up. */
static inline int times_out(const struct wait *wait) {
    const char *call = wait->call;
    struct timespec timeout = as_timespec(wait->milliseconds * 1000000);
    struct epoll_event event;
    struct io_event completion;
    uint64_t word = 0;
    sigset_t none;
    sigemptyset(&none);
    if (!strcmp(call, "epoll_wait"))
        return epoll_wait(wait->epoll, &event, 1, wait->milliseconds) == 0;
    if (!strcmp(call, "epoll_pwait2"))
        return epoll_pwait2(wait->epoll, &event, 1, &timeout, &none) == 0;
    if (!strcmp(call, "sigtimedwait"))
        return fails(sigtimedwait(&none, NULL, &timeout), EAGAIN);
    if (!strcmp(call, "io_getevents"))
        return syscall(SYS_io_getevents, wait->aio, 1, 1, &completion, &timeout) == 0;
    if (!strcmp(call, "io_uring")) {
        struct io_uring_getevents_arg limit = {.ts = (uintptr_t)&timeout};
        unsigned flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG;
        return fails(syscall(SYS_io_uring_enter, wait->ring, 0, 1, flags, &limit, sizeof limit), ETIME);
    }
    if (!strcmp(call, "semtimedop"))
        return fails(semtimedop(wait->semaphore, &(struct sembuf){0, -1, 0}, 1, &timeout), EAGAIN);
    if (!strcmp(call, "mq_receive")) {
        struct timespec end = as_timespec(nanoseconds(CLOCK_REALTIME) + wait->milliseconds * 1000000);
        return fails(mq_timedreceive(wait->queue, (char *)&word, sizeof word, NULL, &end), ETIMEDOUT);
    }
    if (!strcmp(call, "recv"))
        return fails(recv(wait->empty[0], &word, 1, 0), EAGAIN);
    if (!strcmp(call, "readv"))
        return fails(readv(wait->empty[0], &(struct iovec){&word, 1}, 1), EAGAIN);
    if (!strcmp(call, "send"))
        return fails(send(wait->full[0], &word, 1, 0), EAGAIN);
    if (!strcmp(call, "sendfile"))
        return fails(sendfile(wait->full[0], wait->file, &(off_t){0}, 4096), EAGAIN);
    if (!strcmp(call, "splice"))
        return fails(splice(wait->empty[0], NULL, wait->pipe[1], NULL, 1, 0), EAGAIN);
    if (!strcmp(call, "accept"))
        return fails(accept(wait->listener, NULL, NULL), EAGAIN);
    if (!strcmp(call, "nanosleep"))
        return nanosleep(&timeout, NULL) == 0;
    if (!strcmp(call, "futex"))
        return fails(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &timeout), ETIMEDOUT);
    if (!strcmp(call, "poll"))
        return poll(NULL, 0, wait->milliseconds) == 0;
    if (!strcmp(call, "ppoll"))
        return ppoll(NULL, 0, &timeout, &none) == 0;
    if (!strcmp(call, "select"))
        return select(0, NULL, NULL, NULL, &(struct timeval){timeout.tv_sec, timeout.tv_nsec / 1000}) == 0;
    CHECK(!strcmp(call, "timerfd"));
    CHECK(timerfd_settime(wait->timer, 0, &(struct itimerspec){.it_value = timeout}, NULL) == 0);
    return read(wait->timer, &word, sizeof word) == sizeof word && word == 1;
}

/* Makes the call, and ends the program if it fails or returns too soon. */
static inline void wait_in_full(const struct wait *wait) {
    long began = nanoseconds(CLOCK_MONOTONIC);
    int timed_out = times_out(wait), error = errno;
    long lasted = (nanoseconds(CLOCK_MONOTONIC) - began) / 1000000;
    /* Socket timeouts count in ticks, which a busy virtual machine delivers late and then all at once. */
    if (!timed_out || lasted < wait->milliseconds / 2) {
        dprintf(2, "%s ended after %ld of %ld ms (%s)\n", wait->call, lasted, wait->milliseconds, strerror(error));
        _exit(1);
    }
}
