//! Exceptions, panics, cancellation and backtraces: in instrumented code, in optimized code, and after `reopt` has left.
//! `runtimes::matrix` has the other C libraries and unwinders.

use super::meet_with;
use crate::support::{Build, Reopt, Target, Tuning};

fn cxx(flags: &str) -> Build {
    Build::new("hazards/unwinding.cpp").flags(flags)
}

#[test]
fn exceptions_with_shared_libgcc_on_defaults() {
    let (mut target, reopt) = meet_with(Tuning::Default, cxx("-DTHREADS").program());
    // It sleeps in a cache's frame while `reopt` leaves, and then throws.
    assert_eq!(target.ask("2"), "parked");
    reopt.interrupt();
    target.process().assert_text_is_original();
    target.send("resume");
    target.assert_same_output_as_untouched();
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
fn an_unwinder_that_lists_objects_does_not_take_the_cache_space_for_the_programs() {
    let (target, reopt, share) = optimize_with_space("-l:libunwind.so.1");
    assert!(share > 0.0);
    reopt.interrupt();
    target.assert_same_output_as_untouched();
}
