//! What is copied although it looks risky, and what is refused before anything is paid for it.

use super::build;
use crate::support::{Build, Reopt, Target, Tuning};

#[test]
fn cold_system_calls_thread_locals_and_tables_of_functions_are_no_obstacle() {
    let library = build("harmless.c").flags("-DLIBRARY").library("libcount.so");
    let target = Target::start(build("harmless.c").link(&library).program());
    let plan = Tuning::Default.attach(target.pid(), "--dry-run").finish().success().stdout;
    assert!(plan.contains("of samples: ld-linux"), "{plan}");
    assert!(
        ["(pthread_", "personality", "restartable", "dynamic loader"].iter().all(|why| !plan.contains(why)),
        "{plan}"
    );
    let reopt = Reopt::settle(target.pid(), "");
    target.process().assert_runs_from_cache();
    assert!(target.process().patched_files().iter().any(|name| name.starts_with("ld-linux")));
    target.finish_unharmed(reopt);
}

#[test]
fn a_remapped_function_is_left_alone_with_that_reason() {
    let mut target = Target::start(build("remapped.c").program());
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    let outcome = target.finish_unharmed(reopt);
    assert!(outcome.stdout.contains("onto anonymous or huge pages"), "{}", outcome.stdout);
    assert!(!outcome.stderr.contains("bug in reopt"), "{}", outcome.stderr);
}

/// `doctor` and `attach` give the same reason, and the process gets no cache.
#[track_caller]
fn is_refused_by_both(program: Build, why: &str) {
    let target = Target::start(program.program());
    let doctor = Reopt::run(&format!("doctor -p {}", target.pid()));
    assert!(!doctor.status.success() && doctor.stdout.contains(why), "{}", doctor.stdout);
    let mappings = target.process().mappings();
    Tuning::Default.attach(target.pid(), "").finish().failure(why);
    assert_eq!(target.process().mappings(), mappings);
}

#[test]
fn a_program_that_has_remapped_all_its_code_is_told_so() {
    is_refused_by_both(build("remapped.c").flags("-DALL"), "moved its code from its file onto anonymous or huge pages");
}

#[test]
fn a_process_whose_hot_code_cannot_be_copied_is_refused_before_counting() {
    let program = Build::new("hazards/held_lock.c").flags("-fno-asynchronous-unwind-tables");
    is_refused_by_both(program, "of samples: no unwind entry");
}
