//! Programs that change their own code, or constants that copies were made from, once they are optimized.

use super::{build, meet};
use crate::support::{Reopt, Signal, Target, Tuning, wait_until};

pub const REWRITER: &str = "-pthread -fno-builtin -Wl,-z,now,-z,relro";
const WAYS: [&str; 4] = ["mprotect", "syscall", "mmap", "slot"];

fn start() -> Target {
    Target::start(build("rewriter").flags(REWRITER).program())
}

#[test]
fn no_call_misses_a_hook_and_its_file_is_left_alone_from_then_on() {
    let mut target = start();
    let mut reopt = Reopt::settle(target.pid(), "");
    target.process().assert_runs_from_cache();
    assert_eq!(target.ask("hook mprotect"), "0");
    assert_eq!(target.ask("unhook"), "0");
    reopt.progress("some of its code was unloaded or changed");
    reopt.progress("counted ");
    assert_eq!(target.ask("hook slowly"), "0");
    assert_eq!(target.ask("unhook"), "0");
    let summary = target.finish_unharmed(reopt).stdout;
    assert!(summary.contains("has made some of its file's code or constants writable"), "{summary}");
}

#[test]
fn no_call_misses_a_hook_while_it_is_counted() {
    let mut target = start();
    let reopt = Reopt::attach(target.pid(), "");
    wait_until("the instrumented copy to run", || target.ask_numbers("met")[0] > 0);
    assert_eq!(target.ask("hook mprotect"), "0");
    assert_eq!(target.ask("unhook"), "0");
    target.finish_unharmed(reopt);
}

#[test]
fn no_call_misses_a_hook_with_no_controller() {
    for way in WAYS {
        let mut target = start();
        let mut reopt = Reopt::settle(target.pid(), "");
        reopt.signal(Signal::SIGKILL);
        reopt.finish();
        assert_eq!(target.ask(&format!("fork {way}")), "0", "{way}");
        target.process().assert_runs_from_cache();
        assert_eq!(target.ask(&format!("hook {way}")), "0", "{way}");
        target.process().assert_leaves_cache();
        Reopt::detach(target.pid()).success();
        target.assert_works_on();
        target.assert_same_output_as_untouched();
    }
}

#[test]
fn patches_that_the_program_moves_with_its_code_keep_working() {
    let mut target = start();
    let mut reopt = Reopt::settle(target.pid(), "");
    assert_eq!(target.ask("move"), "0");
    reopt.progress("some of its code was unloaded or changed");
    reopt.progress("counted ");
    target.assert_works_on();
    reopt.interrupt();
    assert_eq!(target.ask("move"), "0");
    target.assert_same_output_as_untouched();
}

#[test]
fn no_call_misses_a_hook_where_seccomp_denies_madvise() {
    let program = build("rewriter").flags(REWRITER).program();
    let mut target = Target::start_command(std::process::Command::new(program).arg("seccomp"));
    let mut reopt = Reopt::settle(target.pid(), "");
    reopt.signal(Signal::SIGKILL);
    reopt.finish();
    assert_eq!(target.ask("hook slot"), "0");
    assert!(!target.process().patched_files().contains(&"rewriter".to_owned()));
    target.assert_same_output_as_untouched();
}

#[test]
fn no_call_misses_a_hook_in_a_static_program() {
    let (mut target, reopt) = meet(build("rewriter").flags("-pthread -fno-builtin -static").program());
    assert_eq!(target.ask("hook mprotect"), "0");
    assert_eq!(target.ask("unhook"), "0");
    reopt.interrupt();
    target.assert_same_output_as_untouched();
}

#[test]
fn no_call_misses_a_hook_after_keep_on_defaults() {
    let mut target = start();
    Reopt::spawn(&mut Tuning::Default.attach_command(target.pid(), "--keep")).finish().success();
    assert_eq!(target.ask("hook slot"), "0");
    target.assert_same_output_as_untouched();
}
