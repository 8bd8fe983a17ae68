//! The known ways in which live patching breaks programs. Each has a program in `tests/programs/hazards`, and each test
//! shows that the hazard met rewritten code or was refused. docs/safety.md lists them.

mod code;
mod lifetime;
mod other_tools;
mod policies;
mod refused;
mod stops;
mod unwinding;

use std::path::PathBuf;

use crate::support::{Build, Reopt, Target};

fn build(name: &str) -> Build {
    Build::new(&format!("hazards/{name}.c"))
}

/// Starts the program, and returns once its hazard has run in instrumented and in optimized code.
#[track_caller]
fn meet(program: PathBuf) -> (Target, Reopt) {
    let mut target = Target::start(program);
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    (target, reopt)
}

#[track_caller]
fn survives(program: Build) {
    let (target, reopt) = meet(program.program());
    target.finish_unharmed(reopt);
}
