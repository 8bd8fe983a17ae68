/* Large blocking transfers, which a signal or a stop would cut short. A child process is the slow other end.
 *
 *   transfers aside     a thread for each call, while the main thread works
 *   transfers busy      the only thread makes the calls, between its work
 *   transfers masked    as busy, but in a worker. Every thread blocks every signal, and none may become pending
 *   transfers handled   as busy, with handlers for the signals that are ignored by default. None may run unasked
 *   transfers traced    the only thread works, and turns to transfers if it has run for a while under a tracer
 *
 * A command is answered with the fewest transfers of any kind. With handlers, it also raises each signal once.
 */
#include "rounds.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { SIZE = 256 << 10, SIP = 64 << 10 };
enum { WRITE, WRITEV, SENDMSG, SENDFILE, RECV, RECVMSG, URANDOM, GETRANDOM, KINDS };
_Static_assert((int)KINDS == (int)SEEDS, "each seed has its call");

static const int quiet_signals[] = {SIGURG, SIGWINCH, SIGCHLD, SIGCONT};
static int ends[KINDS][2], file, urandom, is_aside, is_masked, is_handled, waits_for_tracer;
static char buffers[KINDS][SIZE];
static unsigned long transfers[KINDS];
static volatile int awaited;

static void transfer(int kind) {
    char *bytes = buffers[kind];
    int end = ends[kind][1];
    struct iovec parts[] = {{bytes, 100}, {bytes + 100, SIZE - 100}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    long moved = kind == WRITE      ? write(end, bytes, SIZE)
                 : kind == WRITEV   ? writev(end, parts, 2)
                 : kind == SENDMSG  ? sendmsg(end, &message, 0)
                 : kind == SENDFILE ? sendfile(end, file, &(off_t){0}, SIZE)
                 : kind == RECV     ? recv(end, bytes, SIZE, MSG_WAITALL)
                 : kind == RECVMSG  ? recvmsg(end, &message, MSG_WAITALL)
                 : kind == URANDOM  ? read(urandom, bytes, SIZE)
                                    : getrandom(bytes, SIZE, 0);
    if (moved != SIZE) {
        dprintf(2, "call %d moved %ld of %d bytes\n", kind, moved, SIZE);
        _exit(1);
    }
    __atomic_fetch_add(&transfers[kind], 1, __ATOMIC_RELAXED);
}

static void *keep_transferring(void *kind) {
    for (;;) {
        transfer((intptr_t)kind);
        usleep((intptr_t)kind >= URANDOM ? 10000 : 0);
    }
    return NULL;
}

static void *serve(void *argument) {
    intptr_t kind = (intptr_t)argument;
    while ((kind >= RECV ? write(ends[kind][0], buffers[kind], SIP) : read(ends[kind][0], buffers[kind], SIP)) > 0)
        usleep(is_aside ? 5000 : 100);
    return NULL;
}

static void start_other_end(void) {
    pthread_t thread;
    for (int kind = 0; kind < URANDOM; kind++) {
        CHECK((kind <= WRITEV ? pipe(ends[kind]) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends[kind])) == 0);
        for (int side = 0; side < 2 && kind > WRITEV; side++)
            CHECK(setsockopt(ends[kind][side], SOL_SOCKET, SO_SNDBUF, &(int){SIP / 2}, sizeof(int)) == 0);
    }
    if (fork() != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (intptr_t kind = 0; kind < URANDOM; kind++)
        CHECK(pthread_create(&thread, NULL, serve, (void *)kind) == 0);
    for (;;)
        pause();
}

static void check_mask(void) {
    sigset_t pending, blocked;
    sigemptyset(&pending);
    CHECK(sigpending(&pending) == 0 && pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0);
    for (int number = 1; number <= SIGRTMAX; number++) {
        int can_be_blocked = number != SIGKILL && number != SIGSTOP && (number <= SIGSYS || number >= SIGRTMIN);
        CHECK(!sigismember(&pending, number) && sigismember(&blocked, number) == (is_masked && can_be_blocked));
    }
}

static int is_traced(void) {
    char status[1024] = "";
    int self = open("/proc/self/status", O_RDONLY);
    CHECK(read(self, status, sizeof status - 1) > 0);
    close(self);
    return !strstr(status, "TracerPid:\t0\n");
}

static uint64_t one_round(uint64_t seed) {
    static int traced_rounds;
    if (waits_for_tracer) {
        traced_rounds = is_traced() ? traced_rounds + 1 : 0;
        while (traced_rounds > 5 && is_traced())
            transfer(WRITE);
    } else if (!is_aside) {
        transfer(seed);
    }
    check_mask();
    return churn(churn(churn(seed)));
}

static void on_signal(int number) {
    CHECK(number == awaited);
    awaited = 0;
}

static void count(const char *line) {
    for (size_t i = 0; is_handled && i < sizeof quiet_signals / sizeof *quiet_signals; i++) {
        awaited = quiet_signals[i];
        CHECK(raise(awaited) == 0 && awaited == 0);
    }
    unsigned long fewest = -1;
    for (int kind = 0; kind < KINDS; kind++) {
        unsigned long done = __atomic_load_n(&transfers[kind], __ATOMIC_RELAXED);
        fewest = done < fewest ? done : fewest;
    }
    answer("%lu", fewest);
}

static void *work(void *unused) {
    _exit(run_rounds(one_round, count));
}

int main(int argc, char **argv) {
    pthread_t thread;
    sigset_t blocked;
    CHECK(argc == 2);
    is_aside = !strcmp(argv[1], "aside"), is_masked = !strcmp(argv[1], "masked"), is_handled = !strcmp(argv[1], "handled");
    waits_for_tracer = !strcmp(argv[1], "traced");
    CHECK((file = memfd_create("file", 0)) >= 0 && write(file, buffers[0], SIZE) == SIZE);
    CHECK((urandom = open("/dev/urandom", O_RDONLY)) >= 0);
    start_other_end();
    CHECK((is_masked ? sigfillset(&blocked) : sigemptyset(&blocked)) == 0);
    CHECK(pthread_sigmask(SIG_SETMASK, &blocked, NULL) == 0);
    for (size_t i = 0; is_handled && i < sizeof quiet_signals / sizeof *quiet_signals; i++)
        CHECK(sigaction(quiet_signals[i], &(struct sigaction){.sa_handler = on_signal}, NULL) == 0);
    for (intptr_t kind = 0; is_aside && kind < KINDS; kind++)
        CHECK(pthread_create(&thread, NULL, keep_transferring, (void *)kind) == 0);
    if (!is_masked)
        work(NULL);
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
    return pthread_join(thread, NULL);
}
