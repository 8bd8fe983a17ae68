//! Which thread is stopped, and where.

use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use reopt_process::{Catcher, Errno, Process, Syscall};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// Spends most of its time in a call that any stop would cut short.
const RANDOM: &str = r#"
#include <poll.h>
#include <stdio.h>
#include <sys/random.h>
int main(void) {
    static char bytes[16384];
    long cut = 0;
    puts("ready");
    fflush(stdout);
    for (struct pollfd input = {0, POLLIN, 0}; poll(&input, 1, 0) == 0;) {
        for (volatile int i = 0; i < 10000; i++) {}
        cut += getrandom(bytes, sizeof bytes, 0) != sizeof bytes;
    }
    printf("%ld\n", cut);
}
"#;

/// The main thread sleeps. After a line of input, the other waits for a page a fifth of a second at a time.
const SLOW_PAGES: &str = r#"
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
static void *work(void *page) {
    puts("ready");
    fflush(stdout);
    for (struct pollfd input = {0, POLLIN, 0};;) {
        for (volatile int i = 0; i < 5000000; i++) {}
        if (poll(&input, 1, 0) && (madvise(page, 4096, MADV_DONTNEED) || *(volatile char *)page)) _exit(1);
    }
}
int main(void) {
    void *page = mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int faults = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    struct uffdio_register range = {{(long)page, 4096}, UFFDIO_REGISTER_MODE_MISSING};
    if (ioctl(faults, UFFDIO_API, &(struct uffdio_api){UFFD_API}) || ioctl(faults, UFFDIO_REGISTER, &range)) return 1;
    if (!fork()) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (struct uffd_msg fault; read(faults, &fault, sizeof fault) > 0;) {
            puts("waiting");
            fflush(stdout);
            usleep(200000);
            ioctl(faults, UFFDIO_ZEROPAGE, &(struct uffdio_zeropage){range.range});
        }
        return 1;
    }
    pthread_create(&(pthread_t){0}, 0, work, page);
    pause();
}
"#;

/// Returns once it is ready, with the rest of its output.
fn start(text: &str) -> (Child, Lines<BufReader<ChildStdout>>) {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("program.c"), folder.path().join("program"));
    std::fs::write(&source, text).unwrap();
    assert!(
        Command::new("cc").args(["-O1", "-pthread"]).arg(&source).arg("-o").arg(&program).status().unwrap().success()
    );
    let mut child = Command::new(&program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    (child, lines)
}

/// Returns how many calls were cut short.
fn stop_often(stops: usize) -> u64 {
    let (mut child, mut lines) = start(RANDOM);
    let (process, mut catcher) = (Process::open(child.id() as i32).unwrap(), Catcher::default());
    for _ in 0..stops {
        catcher.any(&process, |_| Ok(())).unwrap();
    }
    assert!(catcher.stops.count >= stops);

    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    let cut = lines.next().unwrap().unwrap().parse().unwrap();
    assert!(child.wait().unwrap().success());
    cut
}

#[test]
fn a_signal_waits_for_calls_that_belong_together() {
    let (mut child, _) = start(RANDOM);
    let process = Process::open(child.id() as i32).unwrap();
    let made = Catcher::default().any(&process, |stopped| {
        // Its code ends well before that place.
        stopped.detour(process.entry_point().unwrap() / 4096 * 4096 + 3900, |detour| {
            detour.without_signals(|detour| {
                rustix::process::pidfd_send_signal(&process, rustix::process::Signal::USR1).unwrap();
                Ok([detour.call(&Syscall::close(99))?, detour.call(&Syscall::close(99))?])
            })
        })
    });
    assert_eq!(made.unwrap(), [Err(Errno::EBADF); 2]);
    child.stdin = None;
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGUSR1));
}

#[test]
fn no_stop_falls_in_a_system_call() {
    assert_eq!(stop_often(1500), 0);
}

#[test]
fn nor_does_one_without_the_right_to_be_real_time() {
    // Capabilities belong to a thread, and pass to those that it starts.
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::SYS_NICE);
    set_capabilities(None, sets).unwrap();
    assert_eq!(stop_often(1500), 0);
}

#[test]
fn no_sleeper_is_borrowed_while_the_worker_waits_for_a_page() {
    let (mut child, mut lines) = start(SLOW_PAGES);
    let (process, mut catcher) = (Process::open(child.id() as i32).unwrap(), Catcher::default());
    let worker = catcher.any(&process, |stopped| Ok(stopped.tid()));
    child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    let (said, next) = (lines.next(), catcher.any(&process, |stopped| Ok(stopped.tid())));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(said.unwrap().unwrap(), "waiting");
    assert_eq!(next.unwrap(), worker.unwrap());
}
