//! The passes that go beyond layout, and what happens when their guesses stop being true.

use crate::support::{Build, Reopt, Target, wait_until};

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
    for made in ["table-jump", "light-guard", "guarded-jump", "leaf-call", "inlined-return"] {
        assert!(dump.contains(made), "no {made} in:\n{dump}");
    }
}

#[test]
fn tables_at_fixed_addresses_do_too() {
    assert!(dump_and_surprise("-no-pie -fno-pie", "").contains("table-jump range-checked"));
}

#[test]
fn a_leaf_with_no_return_address_has_one_for_a_fault_and_can_be_unwound() {
    for flags in ["-pie -fPIE", "-no-pie -fno-pie"] {
        let mut target = Target::start(Build::new("speculation/leaves.c").flags(flags).program());
        let dump = Reopt::keep(target.pid(), "--dump-pass leaves").stderr;
        assert!(dump.contains("leaf-call"), "{dump}");
        target.process().assert_runs_from_cache();
        wait_until("many walks of the stack", || target.ask_numbers("walk")[0] > 500);
        target.ask("rest");
        target.assert_same_output_as_untouched();
    }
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

/// Leaves optimized code with no controller, which could withdraw it. Returns how many guards it has.
#[track_caller]
fn keep_guards(target: &Target) -> usize {
    let dump = Reopt::keep(target.pid(), "--dump-pass promote").stderr;
    target.process().assert_runs_from_cache();
    dump.matches(": guard 0x").count()
}

#[test]
fn a_guard_is_not_fooled_by_halves_of_two_pointers() {
    let mut target = Target::start(Build::new("speculation/torn_pointer.c").flags("-pie -fPIE").program());
    assert!(keep_guards(&target) > 0);
    assert_eq!(target.ask("race"), "0");
    target.assert_same_output_as_untouched();
}

#[test]
fn no_call_misses_a_hook_in_a_writable_slot() {
    // In the last, the program lifts the loader's protection before the attach.
    for flags in ["-Wl,-z,lazy", "-fno-plt -Wl,-z,norelro", "-Wl,-z,now"] {
        let build = || Build::new("speculation/hooked_slot.c").flags(flags);
        let library = build().flags("-DLIBRARY").library("libscramble.so");
        let mut target = Target::start(build().link(&library).program());
        assert!(keep_guards(&target) >= 3, "{flags}");
        target.ask("hook");
        target.assert_works_on();
        target.assert_same_output_as_untouched();
    }
}

#[test]
fn a_fault_in_an_indirect_call_or_jump_shows_the_originals_registers() {
    let mut target = Target::start(Build::new("speculation/faulting_transfer.c").program());
    assert!(keep_guards(&target) >= 4);
    target.assert_met_both_caches();
    target.assert_works_on();
    target.assert_same_output_as_untouched();
}
