//! The controller dies, or its disk fills up, at each step that touches the target or the journal. The target must run
//! on correctly, `reopt detach` must restore every byte, and a new attach must work.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use crate::support::{Build, Child, Outcome, REOPT, Reopt, Target};

fn worker(main_thread: &str) -> Target {
    Target::start_command(Command::new(Build::new("death/worker.c").program()).arg(main_thread))
}

fn hurried(arguments: &str) -> Command {
    let mut command = Command::new(REOPT);
    command.args(arguments.split_whitespace()).env("REOPT_HURRY", "1");
    command
}

fn keep_arguments(target: &Target) -> String {
    Reopt::attach_arguments(target.pid(), "--keep")
}

#[track_caller]
fn optimize_and_keep(target: &Target) {
    Child::spawn(&mut hurried(&keep_arguments(target))).finish().success();
    assert!(!target.process().changed_text().is_empty(), "nothing was installed");
}

#[track_caller]
fn detach(target: &Target) {
    Reopt::run(&format!("detach -p {}", target.pid())).success();
    target.process().assert_text_is_original();
}

fn journal(target: &Target) -> PathBuf {
    format!("/run/reopt/{}.journal", target.pid()).into()
}

/// `None` if `reopt` took fewer such steps. `tests/programs/death/sabotage.c` lists the kinds.
fn sabotaged(arguments: &str, kind: &str, step: u32) -> Option<Outcome> {
    let (mut command, library) = (hurried(arguments), Build::new("death/sabotage.c").library("sabotage.so"));
    let outcome = Child::spawn(command.env("LD_PRELOAD", library).env("SABOTAGE", format!("{kind} {step}"))).finish();
    if !outcome.stderr.contains("sabotaged") {
        outcome.success();
        return None;
    }
    eprintln!("{kind} step {step}");
    assert_eq!(outcome.status.signal(), (kind != "disk").then_some(9), "{outcome:?}");
    Some(outcome)
}

#[track_caller]
fn assert_works_on(target: &mut Target) {
    for thread in fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        assert!(status.contains("TracerPid:\t0\n") && !status.contains("stop"), "{status}");
    }
    assert_ne!(target.ask("rounds"), target.ask("rounds"));
}

#[track_caller]
fn assert_recovers(mut target: Target) {
    assert_works_on(&mut target);
    detach(&target);
    optimize_and_keep(&target);
    assert_works_on(&mut target);
    detach(&target);
    assert!(!journal(&target).exists());
    target.assert_same_output_as_untouched();
}

/// Each step has a fresh target, since only a first attach injects system calls.
fn kill_attach_at_each(kind: &str, main_thread: &str, at_least: u32) {
    for step in 1.. {
        let target = worker(main_thread);
        if sabotaged(&keep_arguments(&target), kind, step).is_none() {
            return assert!(step > at_least, "only {step} steps were seen");
        }
        assert_recovers(target);
    }
}

#[test]
fn killed_at_each_ptrace_request_with_a_running_main_thread() {
    kill_attach_at_each("ptrace", "compute", 50);
}

#[test]
fn killed_at_each_ptrace_request_with_a_sleeping_main_thread() {
    kill_attach_at_each("ptrace", "sleep", 50);
}

#[test]
fn killed_at_each_memory_write() {
    kill_attach_at_each("memory", "compute", 50);
}

#[test]
fn killed_in_each_journal_write() {
    kill_attach_at_each("journal", "compute", 4);
}

/// `reopt attach` leaves by the same steps.
#[test]
fn killed_at_each_step_of_a_detach() {
    for kind in ["ptrace", "memory"] {
        for step in 1.. {
            let target = worker("compute");
            optimize_and_keep(&target);
            if sabotaged(&format!("detach -p {}", target.pid()), kind, step).is_none() {
                assert!(step > 5, "only {step} steps were seen");
                break;
            }
            assert_recovers(target);
        }
    }
}

#[test]
fn a_full_disk_ends_the_attach_and_leaves_nothing_behind() {
    for step in 1.. {
        let target = worker("compute");
        let Some(outcome) = sabotaged(&keep_arguments(&target), "disk", step) else {
            return assert!(step > 4, "only {step} steps were seen");
        };
        assert!(outcome.status.code() == Some(1) && outcome.stderr.contains("No space left"), "{outcome:?}");
        target.process().assert_text_is_original();
        assert_recovers(target);
    }
}

#[test]
fn a_damaged_or_lost_journal_loses_no_patch() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [Damage; 4] = [
        |text| Some(text[..text.len() / 2].to_vec()),
        |text| Some(text[20..].to_vec()),
        |text| Some(vec![0xff; text.len()]),
        |_| None,
    ];
    for damage in damages {
        let target = worker("compute");
        optimize_and_keep(&target);
        match damage(fs::read(journal(&target)).unwrap()) {
            Some(text) => fs::write(journal(&target), text).unwrap(),
            None => fs::remove_file(journal(&target)).unwrap(),
        }
        assert_recovers(target);
    }
}

#[test]
fn a_system_call_stub_is_erased_with_no_journal_and_by_a_new_attach() {
    for attach_first in [false, true] {
        let target = worker("compute");
        // The first write is the stub's.
        sabotaged(&keep_arguments(&target), "memory", 1).unwrap();
        assert!(!target.process().changed_text().is_empty());
        fs::remove_file(journal(&target)).unwrap();
        if attach_first {
            let mut reopt = Reopt(Child::spawn(&mut hurried(&Reopt::attach_arguments(target.pid(), ""))));
            reopt.wait_until_optimized();
            reopt.interrupt();
            target.process().assert_text_is_original();
        }
        assert_recovers(target);
    }
}
