//! A thread that spends most of its time in a call that any stop would cut short is stopped thousands of times.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use reopt_process::{Catcher, Process};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

const PROGRAM: &str = r#"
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

/// Returns how many calls were cut short.
fn stop_often(stops: usize) -> u64 {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("random.c"), folder.path().join("random"));
    std::fs::write(&source, PROGRAM).unwrap();
    assert!(Command::new("cc").arg("-O1").arg(&source).arg("-o").arg(&program).status().unwrap().success());
    let mut command = Command::new(&program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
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
