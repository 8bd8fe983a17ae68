//! The known ways in which live patching breaks programs. Each has a program in `tests/programs/hazards`, and each test
//! shows that the hazard met rewritten code or was refused. docs/safety.md lists them. In each module, the test
//! whose name ends `on_defaults` runs `reopt` with no tuning file.

mod code;
mod idle;
mod lifetime;
mod memory;
mod other_tools;
mod policies;
mod refused;
pub mod rewriting;
mod stops;
mod swaps;
mod unwinding;

use std::path::PathBuf;

use reopt_process::trigger::TriggerFeed;

use crate::support::{Build, Reopt, Target, Tuning};

fn build(name: &str) -> Build {
    Build::new(&format!("hazards/{name}.c"))
}

/// Starts the program, and returns once its hazard has run in instrumented and in optimized code.
#[track_caller]
fn meet(program: PathBuf) -> (Target, Reopt) {
    meet_with(Tuning::Short, program)
}

#[track_caller]
fn meet_with(tuning: Tuning, program: PathBuf) -> (Target, Reopt) {
    let mut target = Target::start(program);
    let reopt = tuning.optimize(target.pid(), "");
    target.assert_met_both_caches();
    (target, reopt)
}

#[track_caller]
fn survives(program: Build) {
    let (target, reopt) = meet(program.program());
    target.finish_unharmed(reopt);
}

#[track_caller]
fn survives_on_defaults(program: Build) {
    let (target, reopt) = meet_with(Tuning::Default, program.program());
    target.process().wait_for_swaps(2);
    target.finish_unharmed(reopt);
}

/// Another tool's uprobe, which counts its hits.
fn uprobe(target: &Target, at: u64) -> TriggerFeed {
    let (file, offset) = target.process().place_in_file(at);
    TriggerFeed::attach(target.pid(), &file, offset, u64::MAX, u64::MAX).unwrap()
}
