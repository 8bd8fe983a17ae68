//! Each reason for not attaching gets one clear message, and leaves the target untouched.

use std::process::Command;

use crate::attach::words;
use crate::support::{Build, Child, REOPT, Reopt, Target};

#[test]
fn no_such_process() {
    for command in ["attach", "detach"] {
        Reopt::run(&format!("{command} -p {}", i32::MAX)).failure(&format!("no such process: {}", i32::MAX));
    }
}

#[test]
fn a_thread_instead_of_a_process() {
    let target = Target::start(Build::new("hazards/held_lock.c").program());
    let threads = target.process().threads();
    let thread = threads.into_keys().find(|&tid| tid != target.pid()).unwrap();
    Reopt::attach(thread, "").finish().failure(&format!("is a thread of process {}", target.pid()));
    target.process().assert_untouched();
}

#[test]
fn the_advice_names_the_capability_that_is_missing_and_that_suffices() {
    let mut other = Command::new("setpriv");
    let mut cat = Child::spawn(other.args(["--reuid=1", "--regid=1", "--clear-groups", "cat"]));
    cat.send("ready");
    cat.stdout_line("ready");
    let doctor = |wrapper: &str| {
        let line = format!("{wrapper} {REOPT} doctor -p {}", cat.pid());
        Child::spawn(Command::new("sh").args(["-c", &line])).finish().stdout
    };
    let with = |capabilities: &str| doctor(&format!("setpriv --bounding-set=-all{capabilities}"));
    assert!(with("").contains("fix: run as root or with CAP_SYS_PTRACE and CAP_DAC_OVERRIDE\n"));
    let said = with(",+sys_ptrace");
    assert!(said.contains("no permission to trace it") && !said.contains("CAP_SYS_PTRACE"), "{said}");
    assert!(said.contains("fix: run as root or with CAP_DAC_OVERRIDE\n"), "{said}");
    assert!(with(",+sys_ptrace,+dac_override").contains("cat is a native x86-64 program"));
    let said = doctor("unshare --user --map-root-user");
    assert!(said.contains("outside this user namespace") && !said.contains("any process may be traced"), "{said}");
}

#[test]
fn no_permission() {
    let target = words();
    let arguments = ["--bounding-set=-sys_ptrace", REOPT, "attach", "-p", &target.pid().to_string()];
    let outcome = Child::spawn(Command::new("setpriv").args(arguments)).finish().failure("no permission to trace");
    assert!(outcome.stderr.contains("CAP_SYS_PTRACE"));
    target.process().assert_untouched();
}

#[test]
fn already_traced() {
    let target = words();
    let tracer =
        Target::start_command(Command::new(Build::new("attach/tracer.c").program()).arg(target.pid().to_string()));
    Reopt::attach(target.pid(), "").finish().failure(&format!("is already traced by process {}", tracer.pid()));
    drop(tracer);
    target.process().assert_untouched();
    target.assert_same_output_as_untouched();
}

#[test]
fn already_optimized_by_a_running_reopt() {
    let target = words();
    let first = Reopt::optimize(target.pid(), "");
    Reopt::attach(target.pid(), "").finish().failure("another reopt, which is still running");
    Reopt::run(&format!("detach -p {}", target.pid())).failure("another reopt, which is still running");
    target.process().assert_runs_from_cache();
    target.finish_unharmed(first);
}

#[test]
fn not_x86_64() {
    let mut target = Target::start(Build::new("attach/i386.c").flags("-m32 -nostdlib -static -fno-pie").program());
    Reopt::attach(target.pid(), "").finish().failure("is not an x86-64 program");
    target.process().assert_untouched();
    target.finish().success();
}

#[test]
fn idle() {
    let target = Target::start(Build::new("attach/late_threads.c").program());
    Reopt::run(&format!("attach -p {}", target.pid())).failure("is idle");
    target.process().assert_untouched();
}

#[test]
fn neither_samples_nor_triggers() {
    let target = words();
    Reopt::attach(target.pid(), "-F 0").finish().failure("sampling is off, and it has no llvm_first_trigger");
    target.process().assert_untouched();
}
