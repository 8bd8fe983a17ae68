//! Once code is optimized: following phases, evicting traces, and measuring whether they help.

use crate::support::{Build, Reopt, Target};

fn phases() -> Target {
    Target::start(Build::new("adapting/phases.c").program())
}

/// The next line that ends a round.
#[track_caller]
fn end_of_round(reopt: &mut Reopt) -> String {
    reopt.progress("reopt: counted ");
    reopt.progress("")
}

#[track_caller]
fn change(target: &mut Target, reopt: &mut Reopt, command: &str) -> String {
    target.ask(command);
    reopt.progress("moved on");
    let line = end_of_round(reopt);
    target.process().assert_runs_from_cache();
    line
}

#[test]
fn the_cache_follows_three_phases_and_remembers_the_first() {
    let mut target = phases();
    let mut reopt = Reopt::optimize(target.pid(), "--json");
    for command in ["phase 1", "phase 2"] {
        assert!(change(&mut target, &mut reopt, command).starts_with("reopt: optimized "));
    }
    assert!(change(&mut target, &mut reopt, "phase 0").contains("still suits"));
    assert_eq!(reopt.interrupt().json()["evictions"], 2);
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}
