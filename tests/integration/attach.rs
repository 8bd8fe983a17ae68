//! The main job: real programs run from the cache, print what they would have, and get their code back.

use crate::support::{Build, Reopt, Target};

#[track_caller]
fn optimize_and_compare(target: Target, flags: &str) {
    let reopt = Reopt::optimize(target.pid(), flags);
    target.process().assert_runs_from_cache();
    assert!(!target.process().changed_text().is_empty());
    target.process().assert_no_writable_code();
    reopt.interrupt();
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn c_program() {
    optimize_and_compare(Target::start(Build::new("attach/words.c").program()), "");
}
