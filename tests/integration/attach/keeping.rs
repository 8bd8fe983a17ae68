//! Code stays only on the word of a trial. These tests use the progress counters, and no metric command.

use std::process::Command;

use crate::support::{Build, Outcome, Reopt, Target, Tuning, wait_until};

/// It runs several times as fast outside the code that `wastes_in` names.
fn lopsided(wastes_in: &str) -> Target {
    Target::start_command(Command::new(Build::new("adapting/lopsided.c").program()).arg(wastes_in))
}

#[track_caller]
fn keep(target: &Target, flags: &str) -> Outcome {
    Tuning::Unhurried.start(&format!("attach -p {} --wait --keep --json {flags}", target.pid())).finish().success()
}

#[test]
fn keep_leaves_code_that_gains_and_none_that_loses() {
    let saved = tempfile::NamedTempFile::new().unwrap();
    let [save, warm] = ["--save", "--profile"].map(|flag| format!("{flag} {}", saved.path().display()));
    for flags in [save, warm.clone(), "--children".into(), format!("--children {warm}")] {
        for (wastes_in, ending, rollbacks) in [("copy", "restored", 1), ("original", "kept", 0)] {
            let target = lopsided(wastes_in);
            let outcome = keep(&target, &flags);
            assert!(
                outcome.json()["ending"] == ending && outcome.json()["rollbacks"] == rollbacks,
                "{flags}: {outcome:?}"
            );
            match ending {
                "kept" => target.process().assert_runs_from_cache(),
                _ => target.process().assert_restored(),
            }
            target.assert_same_output_as_untouched();
        }
    }
}

#[test]
fn code_that_cannot_be_measured_is_taken_out_and_not_kept() {
    let target = Target::start(Build::new("adapting/uncountable.c").program());
    let outcome = keep(&target, "");
    assert!(outcome.json()["ending"] == "restored" && outcome.stderr.contains("too little progress"), "{outcome:?}");
    target.process().assert_restored();

    let mut reopt = Tuning::Default.optimize(target.pid(), "--wait");
    reopt.progress("so the optimized code is taken out");
    target.process().assert_leaves_cache();
    let phase = || Reopt::run(&format!("status --json -p {}", target.pid())).json()["phase"].clone();
    wait_until("the status to say so", || phase() == "rolled_back");
    reopt.interrupt();
    target.process().assert_restored();
}
