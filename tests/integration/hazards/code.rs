//! Code that breaks careless decoders, probes and patches.

use super::{build, meet, survives};
use crate::support::{Reopt, Target, wait_until};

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
fn red_zone_and_flags() {
    survives(build("red_zone_and_flags"));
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

/// A process with a shadow stack gets call-free copies. So does a static one, which needs no such processor.
#[test]
fn shadow_stack() {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    let mut target = Target::start(build("shadow_stack").flags("-fcf-protection=full -static").program());
    let process = target.process();
    let text = process.mappings().into_iter().find(|map| map.executable).unwrap().range;
    let landings = || {
        let bytes = process.read(text.start, (text.end - text.start) as usize);
        (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&ENDBR64)).collect::<Vec<_>>()
    };
    let before = landings();
    assert!(before.len() > 3);
    let reopt = Reopt::optimize(target.pid(), "");
    assert_eq!(landings(), before);
    wait_until("returns to be checked in the cache", || target.ask("step") != "0");
    target.finish_unharmed(reopt);
}
