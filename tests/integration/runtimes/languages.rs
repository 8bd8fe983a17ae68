//! Runtimes other than C++'s and Rust's, and code that computes with its return address.

use super::{build, survives};
use crate::support::{Build, Reopt, Target};

#[test]
fn d_frames_with_handlers_are_left_alone() {
    let program = build("chained.d").link(&build("host.c").object());
    let mut target = Target::start(program.program());
    let reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    target.assert_works_on();
    let summary = target.finish_unharmed(reopt).stdout;
    assert!(summary.contains("a personality routine that is untested"), "{summary}");
}

#[test]
fn ada() {
    let summary =
        survives(build("raising.adb").flags("-largs").link(&build("host.c").object()).flags("-margs").program());
    assert!(!summary.contains("personality"), "{summary}");
}

#[test]
fn objective_c() {
    let summary =
        survives(build("classes.m").flags("-std=gnu11 -Wno-infinite-recursion -fobjc-exceptions -lobjc").program());
    assert!(!summary.contains("personality"), "{summary}");
}

#[track_caller]
fn is_refused(program: Build, why: &str) {
    let target = Target::start(program.program());
    Reopt::attach(target.pid(), "").finish().failure(why);
    target.process().assert_untouched();
}

#[test]
fn gccgo_is_refused() {
    for flags in ["", "-static-libgo"] {
        is_refused(build("spinning.go").flags(flags), "the Go runtime looks up");
    }
}

#[test]
fn sanitizers_are_refused() {
    for flags in ["-fsanitize=address", "-fsanitize=address -static-libasan", "-fsanitize=leak", "-fsanitize=undefined"]
    {
        is_refused(build("split_stacks.c").flags(flags), "the sanitizer runtime looks up");
    }
}

#[test]
fn split_stacks_in_both_code_models() {
    for flags in ["", "-mcmodel=large"] {
        let mut target = Target::start(build("split_stacks.c").flags("-fsplit-stack").flags(flags).program());
        let mut reopt = Reopt::attach(target.pid(), "");
        reopt.progress("counted ");
        target.assert_works_on();
        target.finish_unharmed(reopt);
    }
}

#[test]
fn a_callee_behind_a_pointer_that_computes_with_its_return_address() {
    survives(build("inline_operand.c").program());
}
