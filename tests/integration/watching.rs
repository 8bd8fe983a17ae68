//! Seeing `reopt` at work: `status`, `top` and `doctor`, and other tools' view of the cache.

mod doctor;
mod gdb;
mod perf;
mod status;
mod top;

use std::path::PathBuf;
use std::process::Command;

use crate::support::{Build, Child, Outcome};

/// With symbols and source lines.
fn nested() -> PathBuf {
    Build::new("watching/nested.c").unstripped().flags("-g").program()
}

#[track_caller]
fn run(command: &mut Command) -> Outcome {
    Child::spawn(command).finish().success()
}
