//! The controller dies, or its disk fills up, at the steps that touch the target or the journal. The target must run
//! on correctly, `reopt detach` must restore every byte, and a new attach must work.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use crate::support::{Build, Outcome, Reopt, Target, Tuning, wait_for, wait_until};

fn worker(main_thread: &str) -> Target {
    Target::start_command(Command::new(Build::new("death/worker.c").program()).arg(main_thread))
}

fn keep_arguments(target: &Target) -> String {
    Tuning::Restless.attach_arguments(target.pid(), "--keep")
}

#[track_caller]
fn optimize_and_keep(target: &Target) {
    let outcome = Tuning::Restless.keep(target.pid(), "");
    assert!(!target.process().changed_text().is_empty(), "nothing was installed: {outcome:#?}");
}

#[track_caller]
fn detach(target: &Target) {
    Reopt::detach(target.pid()).success();
    target.process().assert_restored();
}

fn journal(target: &Target) -> PathBuf {
    format!("/run/reopt/{}.journal", target.pid()).into()
}

/// `None` if `reopt` took fewer such steps. `tests/programs/death/sabotage.c` lists the kinds.
fn sabotaged(arguments: &str, kind: &str, step: u32) -> Option<Outcome> {
    let (mut command, library) =
        (Tuning::Restless.reopt(arguments), Build::new("death/sabotage.c").library("sabotage.so"));
    let outcome = Reopt::spawn(command.env("LD_PRELOAD", library).env("SABOTAGE", format!("{kind} {step}"))).finish();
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
    // The guardian may be restoring it.
    wait_until("its threads to be let go", || target.process().runs_free());
    target.assert_works_on();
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

/// Each of the first steps, which hold every kind of request, and ever fewer of the later ones, which repeat them.
fn steps() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(1), |&step| Some(step + if step < 24 { 1 } else { step / 4 + 1 }))
}

/// Each step has a fresh target, since a first attach has more to set up.
fn kill_attach_at_each(kind: &str, main_thread: &str, at_least: u32) {
    for step in steps() {
        let target = worker(main_thread);
        if sabotaged(&keep_arguments(&target), kind, step).is_none() {
            return assert!(step > at_least, "only {step} steps were seen");
        }
        assert_recovers(target);
    }
}

/// Kills an attach when `reach_stage` returns, again until that is before it has said `too_late`. With no detach, the
/// process must then run its own code again.
fn a_kill_undoes(reach_stage: impl Fn(&Target, &mut Reopt), too_late: &str) {
    let mut target = wait_for("a kill in time", || {
        let target = worker("compute");
        let mut reopt = Tuning::Default.attach(target.pid(), "--wait");
        reach_stage(&target, &mut reopt);
        (!reopt.kill().stderr.contains(too_late)).then_some(target)
    });
    target.process().wait_until_restored();
    target.process().assert_leaves_cache();
    assert_works_on(&mut target);
    optimize_and_keep(&target);
    assert_recovers(target);
}

#[test]
fn killed_while_counting_it_leaves_no_patch() {
    a_kill_undoes(|target, _| target.process().wait_until_patched(), "reopt: counted ");
}

#[test]
fn killed_in_a_trial_it_leaves_no_patch() {
    let in_trial = |target: &Target, reopt: &mut Reopt| {
        reopt.wait_until_optimized();
        target.process().wait_for_swaps(3);
    };
    a_kill_undoes(in_trial, "95% interval");
}

#[test]
fn killed_with_only_optimized_code_in_it_leaves_that_until_detach() {
    let mut target = worker("compute");
    Reopt::settle(target.pid(), "").kill();
    assert_works_on(&mut target);
    target.process().assert_runs_from_cache();
    assert!(target.process().is_patched());
    assert_recovers(target);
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
        for step in steps() {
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
    for step in steps() {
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
            Tuning::Restless.optimize(target.pid(), "").interrupt();
            target.process().assert_text_is_original();
        }
        assert_recovers(target);
    }
}

#[test]
fn a_thread_that_is_busy_in_the_kernel_does_not_fail_the_attach_after_a_kill() {
    let mut target = worker("kernel");
    sabotaged(&keep_arguments(&target), "memory", 1).unwrap();
    fs::remove_file(journal(&target)).unwrap();
    Tuning::Restless.optimize(target.pid(), "").interrupt();
    target.process().assert_text_is_original();
    target.assert_works_on();
}
