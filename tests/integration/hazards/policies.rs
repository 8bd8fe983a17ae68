//! Limits that the target has set on itself, and its room to grow.

use std::process::Command;

use super::{build, meet, survives, survives_on_defaults};
use crate::support::{Reopt, Target};

#[test]
fn seccomp_that_kills_for_the_cache_is_refused() {
    let target = Target::start_command(Command::new(build("seccomp").program()).arg("mmap"));
    Reopt::attach(target.pid(), "").finish().failure("seccomp policy does not allow mmap");
    target.process().assert_untouched();
    assert_eq!(target.process().status("Seccomp_filters").parse::<u32>().unwrap().min(3), 3);
    target.assert_same_output_as_untouched();
}

#[test]
fn seccomp_that_kills_for_other_calls_is_obeyed_on_defaults() {
    survives_on_defaults(build("seccomp"));
}

#[test]
fn write_xor_execute() {
    survives(build("write_xor_execute"));
}

#[test]
fn address_space_keeps_its_mappings_and_its_room() {
    for flags in ["", "-no-pie -fno-pie"] {
        let (mut target, reopt) = meet(build("address_space").flags(flags).program());
        assert_eq!(target.ask("grow"), "grown");
        target.finish_unharmed(reopt);
    }
}

#[test]
fn address_space_that_is_locked_is_refused() {
    let mut target = Target::start_command(Command::new(build("address_space").program()).arg("locked"));
    Reopt::attach(target.pid(), "").finish().failure("mlockall");
    target.process().assert_text_is_original();
    assert!(target.process().caches().iter().all(|cache| cache.end - cache.start == 4096));
    assert_eq!(target.ask("met"), "0");
    target.assert_same_output_as_untouched();
}
