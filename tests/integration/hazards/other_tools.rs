//! Breakpoints and uprobes in the code, ours and others'.

use super::{build, uprobe};
use crate::support::{Reopt, Target, Tuning, wait_until};

#[test]
fn code_with_a_foreign_breakpoint_is_left_alone_on_defaults() {
    let mut target = Target::start(build("foreign_breakpoint").program());
    let spare = target.ask_numbers("locate")[1];
    target.process().write(spare, &[0xcc]);
    let reopt = Tuning::Default.optimize(target.pid(), "");
    assert!(reopt.interrupt().stdout.contains("a breakpoint or another tool's patch"));
    assert_eq!(target.process().changed_text(), [(spare, "foreign_breakpoint".into())]);
    target.assert_same_output_as_untouched();
}

#[test]
fn code_is_optimized_once_its_breakpoint_has_gone() {
    let mut target = Target::start(build("foreign_breakpoint").program());
    let [start, spare, _] = target.ask_numbers("locate")[..] else { panic!() };
    let process = target.process();
    let original = process.read(spare, 1);
    process.write(spare, &[0xcc]);
    let reopt = Reopt::settle(target.pid(), "");
    let is_patched = || process.changed_text().iter().any(|(at, _)| (start..spare).contains(at));
    assert!(!is_patched());
    wait_until("a patch in it", || {
        // A byte that is written just before a swap can be lost.
        process.write(spare, &original);
        is_patched()
    });
    target.finish_unharmed(reopt);
}

/// Removing a uprobe writes the file's first byte back, in front of whatever is there by then.
#[test]
fn foreign_uprobes_can_come_and_go() {
    let mut target = Target::start(build("foreign_breakpoint").program());
    let [start, _, end] = target.ask_numbers("locate")[..] else { panic!() };
    let reopt = Reopt::settle(target.pid(), "");
    let patch = target.process().changed_text().into_iter().map(|(at, _)| at).find(|at| (start..end).contains(at));
    let on_entry = uprobe(&target, start);
    assert_eq!(target.process().read(start, 1), [0xcc]);
    drop(on_entry);
    target.ask("rounds");
    // Not every kernel sets a breakpoint on an instruction that differs from the file.
    let on_patch = uprobe(&target, patch.unwrap());
    reopt.interrupt();
    drop(on_patch);
    target.process().assert_text_is_original();
    target.ask("rounds");
    target.assert_same_output_as_untouched();
}

#[test]
fn a_trigger_that_starts_with_a_long_nop_is_not_probed() {
    for nop in ["0x0f,0x1f,0x44,0,0", "0x66,0x0f,0x1f,0x44,0,0"] {
        let target =
            Target::start(build("odd_triggers").unstripped().flags(&format!("-DTRIGGER_NOP=\"{nop}\"")).program());
        Reopt::attach(target.pid(), "-F 0").finish().failure("starts with a long NOP");
        target.process().assert_untouched();
    }
}

#[test]
fn trigger_calls_that_straddle_a_page_are_removed() {
    let mut target = Target::start(build("odd_triggers").unstripped().flags("-DTRIGGER_NOP=\"0x90\"").program());
    let mut reopt = Reopt::attach(target.pid(), "-F 0");
    reopt.progress("0 samples and 4 hot triggers");
    reopt.wait_until_optimized();
    target.assert_met_both_caches();
    target.finish_unharmed(reopt);
}
