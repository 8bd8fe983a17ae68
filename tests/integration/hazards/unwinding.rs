//! Exceptions, panics, cancellation and backtraces: in instrumented code, in optimized code, and after `reopt` has left.

use super::meet_with;
use crate::support::{Build, Reopt, Target, Tuning};

fn cxx(flags: &str) -> Build {
    Build::new("hazards/unwinding.cpp").flags(flags)
}

/// The program sleeps in a cache's frame while `reopt` leaves, and then unwinds in the way that `command` names.
#[track_caller]
fn unwinds_everywhere(program: Build, command: &str) {
    unwinds_with(Tuning::Short, program, command);
}

#[track_caller]
fn unwinds_with(tuning: Tuning, program: Build, command: &str) {
    let (mut target, reopt) = meet_with(tuning, program.program());
    assert_eq!(target.ask(command), "parked");
    assert!(!reopt.interrupt().stderr.contains("only code that makes no calls"));
    target.process().assert_text_is_original();
    target.send("resume");
    target.assert_same_output_as_untouched();
}

#[test]
fn exceptions_with_shared_libgcc_on_defaults() {
    unwinds_with(Tuning::Default, cxx("-DTHREADS"), "2");
}

#[test]
fn backtraces() {
    unwinds_everywhere(cxx("-DTHREADS"), "3");
}

#[test]
fn cancellation() {
    unwinds_everywhere(cxx("-DTHREADS"), "5");
}

#[test]
fn exceptions_with_static_libgcc() {
    unwinds_everywhere(cxx("-static-libgcc -static-libstdc++"), "1");
}

#[test]
fn exceptions_with_llvm_libunwind() {
    unwinds_everywhere(cxx("-l:libunwind.so.1"), "2");
}

#[test]
fn exceptions_with_nongnu_libunwind() {
    unwinds_everywhere(cxx("-l:libunwind.so.8"), "2");
}

#[test]
fn rust_panics() {
    unwinds_everywhere(Build::new("attach/panics.rs"), "park");
}

#[test]
fn a_static_program_gets_call_free_copies() {
    let mut target = Target::start(cxx("-static").program());
    let mut reopt = Reopt::attach(target.pid(), "");
    reopt.progress("copying only code that makes no calls");
    reopt.wait_until_optimized();
    crate::support::wait_until("samples in the cache", || target.process().share_in_cache() > 0.0);
    assert_eq!(target.ask("met"), "0");
    target.finish_unharmed(reopt);
}

/// Optimizes a build with triggers. Also returns the share of its time that goes to its own cache space.
fn optimize_with_space(flags: &str) -> (Target, Reopt, f64) {
    let target = Target::start(cxx(flags).with_triggers().program());
    let reopt = Reopt::settle(target.pid(), "");
    crate::support::wait_until("samples in the cache", || target.process().share_in_cache() > 0.0);
    let (samples, [space]) = (target.process().samples(1000), target.process().cache_spaces().try_into().unwrap());
    let share = samples.iter().filter(|at| space.contains(at)).count() as f64 / samples.len() as f64;
    (target, reopt, share)
}

#[test]
fn exceptions_in_the_programs_own_cache_space() {
    let (mut target, reopt, share) = optimize_with_space("-DTHREADS");
    assert!(share > 0.0);
    assert_eq!(target.ask("2"), "parked");
    reopt.interrupt();
    let [space] = target.process().cache_spaces().try_into().unwrap();
    let code = target.process().read(space.start, 256);
    assert_ne!(code, [0xcc; 256]);
    // Nothing may overwrite the code that the parked frame returns into.
    Reopt::detach(target.pid()).success();
    assert_eq!(target.process().read(space.start, 256), code);
    target.send("resume");
    Reopt::optimize(target.pid(), "").interrupt();
    assert_eq!(target.process().read(space.start, 256), code);
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn the_cache_space_is_not_used_with_an_unwinder_that_would_take_it_for_the_programs() {
    let (target, reopt, share) = optimize_with_space("-l:libunwind.so.1");
    assert_eq!(share, 0.0);
    target.finish_unharmed(reopt);
}
