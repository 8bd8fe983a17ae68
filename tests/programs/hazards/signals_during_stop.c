/* A child sends numbered real-time signals in volleys, while each round starts and ends threads. "signals" ends the
 * child and answers whether all came, in order. "stick" leaves a thread unstoppable in vfork, until "unstick". */
#include "rounds.h"
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static volatile struct { int sent, received, done; } *shared;
static pid_t sender;
static int gate[2];
static sigset_t numbered;

static void on_signal(int number, siginfo_t *info, void *context) {
    CHECK(info->si_value.sival_int == shared->received);
    shared->received++;
}

static void send_signals(pid_t parent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (!shared->done && getppid() == parent) {
        if (shared->sent - shared->received < 64 && !sigqueue(parent, SIGRTMIN, (union sigval){shared->sent}))
            shared->sent++;
        /* An injection needs a moment without a signal, which on a loaded machine is a long one. */
        usleep(shared->sent % 256 ? 300 : 300000);
    }
    _exit(0);
}

/* Only the main thread takes the signals, so that their order is defined. */
static pthread_t start(void *(*body)(void *), void *argument) {
    pthread_t thread;
    pthread_sigmask(SIG_BLOCK, &numbered, NULL);
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    pthread_sigmask(SIG_UNBLOCK, &numbered, NULL);
    return thread;
}

static void *work(void *value) {
    *(uint64_t *)value = churn(*(uint64_t *)value);
    return NULL;
}

static uint64_t one_round(uint64_t seed) {
    uint64_t other = seed + 100;
    pthread_t thread = start(work, &other);
    seed = churn(seed);
    CHECK(pthread_join(thread, NULL) == 0);
    return mix(seed, other);
}

static void *stick(void *unused) {
    char byte;
    // cppcheck-suppress vforkCalled
    if (vfork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        _exit(write(1, "= stuck\n", 8) == 8 && read(gate[0], &byte, 1) == 1 ? 0 : 1);
    }
    return NULL;
}

static void command(const char *line) {
    if (!strcmp(line, "stick")) {
        start(stick, NULL);
    } else if (!strcmp(line, "unstick")) {
        CHECK(write(gate[1], "", 1) == 1);
    } else {
        shared->done = 1;
        CHECK(waitpid(sender, NULL, 0) == sender);
        answer(shared->sent > 0 && shared->received == shared->sent ? "all came" : "some are lost");
    }
}

int main(void) {
    pid_t parent = getpid();
    shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED && pipe(gate) == 0);
    sigaddset(&numbered, SIGRTMIN);
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    if ((sender = fork()) == 0)
        send_signals(parent);
    return run_rounds(one_round, command);
}
