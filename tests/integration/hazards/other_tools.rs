//! Breakpoints and uprobes in the code, ours and others'.

use super::rewriting::REWRITER;
use super::{build, uprobe};
use crate::support::{Reopt, Signal, Target, Tuning, wait_until};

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
fn foreign_uprobes_can_come_and_go_on_a_patch() {
    const DOOR: u64 = 18;
    let mut target = Target::start(build("rewriter").flags(REWRITER).program());
    let (process, site) = (target.process(), target.ask_numbers("locate")[0] + DOOR);
    let mut reopt = Reopt::settle(target.pid(), "");
    reopt.signal(Signal::SIGKILL);
    reopt.finish();
    let patched = process.read(site, 7);
    assert_eq!(patched[..2], [0x48, 0xe9]);
    // Not every kernel sets a breakpoint on an instruction that differs from the file.
    drop(uprobe(&target, site));
    assert_eq!(process.read(site, 7), patched);
    target.assert_works_on();
    let on_patch = uprobe(&target, site);
    Reopt::detach(target.pid()).success();
    drop(on_patch);
    process.assert_text_is_original();
    target.assert_works_on();
    target.assert_same_output_as_untouched();
}

#[test]
fn the_copy_of_a_function_is_withdrawn_once_it_is_probed() {
    let mut target = Target::start(build("rewriter").unstripped().flags(REWRITER).program());
    let mut reopt = Reopt::settle(target.pid(), "");
    let function = target.ask_numbers("locate")[0];
    let probe = uprobe(&target, function);
    wait_until("the probe to be hit", || probe.counts().iter().any(|&(_, hits)| hits > 1000));
    reopt.progress("some of its code was unloaded or changed");
    drop(probe);
    target.finish_unharmed(reopt);
}

#[test]
fn a_members_copies_are_withdrawn_once_one_is_probed() {
    let mut target = Target::start(build("rewriter").flags(REWRITER).program());
    let function = target.ask_numbers("locate")[0];
    let mut reopt = Reopt::attach_steady(target.pid(), "--children");
    reopt.progress(": installed ");
    let probe = uprobe(&target, function);
    wait_until("the probe to be hit", || probe.counts().iter().any(|&(_, hits)| hits > 1000));
    reopt.progress(": removed ");
    drop(probe);
    target.finish_unharmed(reopt);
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
    // The calls need not all be hot by the first round. Removing one changes its first byte.
    wait_until("each call to be removed", || {
        let changed = target.process().changed_text();
        (4092..4096).all(|offset| changed.iter().any(|(at, file)| at % 4096 == offset && file == "odd_triggers"))
    });
    reopt.wait_until_optimized();
    target.assert_met_both_caches();
    target.finish_unharmed(reopt);
}
