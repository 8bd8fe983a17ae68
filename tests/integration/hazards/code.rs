//! Code that breaks careless decoders, probes and patches.

use super::{build, meet, survives, survives_on_defaults};
use crate::support::{REOPT, Reopt, Target, Tuning};

/// The bytes are watched through every stage, since gates and entries are chosen separately.
#[track_caller]
fn guarded_bytes_stay(name: &str) {
    let mut target = Target::start(build(name).program());
    let [start, end] = target.ask_numbers("guarded")[..] else { panic!() };
    let process = target.process();
    let before = process.read(start, (end - start) as usize);
    let mut reopt = Reopt::attach(target.pid(), "");
    for stage in ["counted ", "reopt: optimized "] {
        reopt.progress(stage);
        assert_eq!(process.read(start, before.len()), before);
    }
    target.assert_met_both_caches();
    target.finish_unharmed(reopt);
}

#[test]
fn branch_into_patch() {
    guarded_bytes_stay("branch_into_patch");
}

#[test]
fn data_in_text() {
    guarded_bytes_stay("data_in_text");
}

#[test]
fn red_zone_and_flags_on_defaults() {
    survives_on_defaults(build("red_zone_and_flags"));
}

#[test]
fn live_registers() {
    survives(build("live_registers"));
}

#[test]
fn fault_handler() {
    survives(build("fault_handler"));
}

#[test]
fn handlers_know_the_instructions_that_fault() {
    let (mut target, reopt) = meet(build("known_faults").program());
    assert_eq!(target.ask("set"), "own", "it is shown the handlers that it has set");
    target.assert_works_on();
    assert_eq!(target.ask("set"), "own");
    reopt.interrupt();
    assert_eq!(target.ask("kernel"), "own", "the wrappers are off");
    target.assert_same_output_as_untouched();
}

#[test]
fn handlers_that_are_set_after_reopt_has_left_know_the_instructions_that_fault() {
    let mut target = Target::start(build("known_faults").program());
    Reopt::keep(target.pid(), "");
    assert_eq!(target.ask("set"), "own");
    let before = target.ask_numbers("met")[0];
    target.assert_works_on();
    assert!(target.ask_numbers("met")[0] > before);
    Reopt::detach(target.pid()).success();
    assert_eq!(target.ask("kernel"), "own");
    target.assert_same_output_as_untouched();
}

#[test]
fn looks_at_caller() {
    survives(build("looks_at_caller"));
}

#[test]
fn hidden_edges() {
    for flags in ["", "-no-pie -fno-pie"] {
        let (mut target, reopt) = meet(build("hidden_edges").flags(flags).program());
        let mut untouched = Target::start(build("hidden_edges").flags(flags).program());
        assert_eq!(target.ask("rare"), untouched.ask("rare"));
        drop(untouched);
        target.finish_unharmed(reopt);
    }
}

/// Optimizes a process whose status is made to say that it has a shadow stack, as it would on a processor and kernel
/// that have them. Only this `reopt` sees that. The program keeps the shadow stack itself.
fn keep_as_if_with_a_shadow_stack(pid: i32) -> String {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"grep -v ^x86_Thread_features: /proc/$1/status >$0 && printf 'x86_Thread_features:\tshstk \n' >>$0 &&
        mount --bind $0 /proc/$1/status && mount --bind $0 /proc/$1/task/$1/status && shift && exec "$@""#;
    let mut command = Tuning::Short.command("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(folder.path().join("status")).args([&pid.to_string(), REOPT]);
    Reopt::spawn(command.args(Tuning::Short.attach_arguments(pid, "--keep").split_whitespace()))
        .finish()
        .success()
        .stderr
}

#[test]
fn shadow_stack() {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    let program = build("shadow_stack").flags("-fcf-protection=full").program();
    let mut without = Target::start(&program);
    assert_eq!(without.ask_numbers("step"), [0, 0]);
    Reopt::keep(without.pid(), "");
    assert!(without.ask_numbers("step")[1] > 0, "the usual optimized code would suit a shadow stack too");
    drop(without);

    let mut target = Target::start(&program);
    let (process, text) = (target.process(), target.process().executable_text());
    let landings = || {
        let bytes = process.read(text.range.start, text.len());
        (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&ENDBR64)).collect::<Vec<_>>()
    };
    let before = landings();
    assert!(before.len() > 3);
    let said = keep_as_if_with_a_shadow_stack(target.pid());
    assert!(said.contains("it has a shadow stack"), "{said}");
    assert_eq!(landings(), before);
    let [checked_in_cache, faults] = target.ask_numbers("step")[..] else { panic!() };
    assert!(checked_in_cache > 0 && faults == 0, "{checked_in_cache} {faults}");
    target.assert_same_output_as_untouched();
}
