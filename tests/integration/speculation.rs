//! The passes that go beyond layout, and what happens when their guesses stop being true.

use crate::support::{Build, Reopt, Target};

/// Optimizes the interpreter with `flags`, then makes it run code that was left out. Returns the final dump.
#[track_caller]
fn dump_and_surprise(build_flags: &str, flags: &str) -> String {
    let mut target = Target::start(Build::new("speculation/interpreter.c").flags(build_flags).program());
    let attached = Reopt::attach(target.pid(), &format!("--keep --dump-pass align {flags}")).0.finish().success();
    target.process().assert_runs_from_cache();
    target.ask("rare");
    target.assert_works_on();
    target.assert_same_output_as_untouched();
    attached.stderr
}

#[test]
fn tables_and_inlined_calls_fall_back_to_code_that_never_ran() {
    let dump = dump_and_surprise("-pie -fPIE", "");
    for made in ["table-jump", "usually 0", "guarded-jump", "inlined-call", "inlined-return"] {
        assert!(dump.contains(made), "no {made} in:\n{dump}");
    }
}

#[test]
fn tables_at_fixed_addresses_do_too() {
    assert!(dump_and_surprise("-no-pie -fno-pie", "").contains("table-jump range-checked"));
}

#[test]
fn passes_can_be_switched_off() {
    let dump = dump_and_surprise("-pie -fPIE", "--disable-pass tables,inline");
    assert!(dump.contains(": call n") && !dump.contains("table-jump") && !dump.contains("inlined"), "{dump}");
}

#[test]
fn huge_pages_are_asked_for_unless_they_are_switched_off() {
    for (flags, is_advised) in [("", true), ("--disable-pass huge-pages", false)] {
        let target = Target::start(Build::new("speculation/moving_target.c").unstripped().program());
        let reopt = Reopt::optimize(target.pid(), flags);
        let mappings = std::fs::read_to_string(format!("/proc/{}/smaps", target.pid())).unwrap();
        let is_huge_code = |line: &str| line.starts_with("VmFlags:") && line.contains(" ex ") && line.contains(" hg");
        assert_eq!(mappings.lines().any(is_huge_code), is_advised);
        reopt.interrupt();
    }
}

#[test]
fn a_call_whose_target_keeps_moving_is_guessed_again_and_then_left_alone() {
    let mut target = Target::start(Build::new("speculation/moving_target.c").unstripped().program());
    let mut reopt = Reopt::settle(target.pid(), "--json --dump-pass promote");
    for (next, is_guessed_again) in [("1", true), ("2", false)] {
        target.ask(next);
        reopt.progress("the guess about a call target in apply_steps keeps failing");
        // The dump comes before the line that reports the new code.
        let line = |reopt: &mut Reopt| Some(reopt.progress("")).filter(|line| !line.starts_with("reopt: optimized"));
        let dump: Vec<String> = std::iter::from_fn(|| line(&mut reopt)).collect();
        assert_eq!(dump.iter().any(|line| line.contains(": guard 0x")), is_guessed_again, "{dump:#?}");
        target.process().assert_runs_from_cache();
    }
    let first = &reopt.interrupt().json()["deoptimizations"][0];
    assert_eq!((first["function"].as_str(), first["reason"].as_str()), (Some("apply_steps"), Some("call target")));
    assert!(first["count"].as_u64().unwrap() > 50_000);
    target.assert_same_output_as_untouched();
}
