/* Its only thread works until a command puts it to sleep, under the name "asleep". It answers "waiting" before that,
 * and "done" if the call has ended as it should.
 *
 *   CALL MILLISECONDS   a call of waits.h
 *   CALL                read, epoll_wait, accept or wait4 with no timeout, which the next line of input ends
 *   input               epoll_wait with a timeout of a day, which the next line of input ends
 */
#include "waits.h"
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>

static void skip_line(void) {
    for (char byte = 0; byte != '\n';)
        CHECK(read(0, &byte, 1) == 1);
}

static void begin(void) {
    answer("waiting");
    prctl(PR_SET_NAME, "asleep");
}

static void wait_in_epoll(int timeout) {
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, 0, &event) == 0);
    begin();
    CHECK(epoll_wait(set, &event, 1, timeout) == 1 && close(set) == 0);
    skip_line();
}

/* The child reads the line, connects and ends. */
static void wait_for_child(int in_accept) {
    struct sockaddr_un address = {AF_UNIX};
    socklen_t size = sizeof address;
    int status, listener = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(bind(listener, &address, sizeof(sa_family_t)) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address, &size) == 0);
    pid_t child = fork();
    if (child == 0) {
        skip_line();
        _exit(connect(socket(AF_UNIX, SOCK_STREAM, 0), &address, size) == 0 ? 7 : 1);
    }
    begin();
    CHECK(!in_accept || accept(listener, NULL, NULL) >= 0);
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

static void sleep_in(const char *line) {
    char call[32];
    long milliseconds;
    if (sscanf(line, "%31s %ld", call, &milliseconds) == 2) {
        struct wait wait;
        prepare_wait(&wait, call, milliseconds);
        begin();
        wait_in_full(&wait);
    } else if (!strcmp(line, "read")) {
        begin();
        skip_line();
    } else if (!strcmp(line, "epoll_wait") || !strcmp(line, "input")) {
        wait_in_epoll(line[0] == 'e' ? -1 : 24 * 3600 * 1000);
    } else {
        CHECK(!strcmp(line, "accept") || !strcmp(line, "wait4"));
        wait_for_child(line[0] == 'a');
    }
    prctl(PR_SET_NAME, "awake");
    answer("done");
}

int main(void) {
    keep_ipc_private();
    return run_rounds(churn, sleep_in);
}
