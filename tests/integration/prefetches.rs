//! Loops that wait for memory.

use std::path::PathBuf;

use crate::support::{Build, Reopt, Target, Tuning, is_emulated};

fn gather() -> PathBuf {
    Build::new("data/gather.c").flags(if is_emulated() { "-DEMULATED" } else { "" }).program()
}

/// Returns what `reopt` says while it optimizes the program for good, with the blocks of each layout that it makes.
fn said_for(arguments: &[&str]) -> String {
    let mut target = Target::start_command(std::process::Command::new(gather()).args(arguments));
    let said = Reopt::keep(target.pid(), "--dump-pass prefetch --max-overhead 100%").stderr;
    target.process().assert_runs_from_cache();
    target.assert_works_on();
    target.assert_same_output_as_untouched();
    said
}

/// Leaves out the part that a layout has for libc, high in memory, if a sample has fallen there.
fn layouts(said: &str) -> Vec<&str> {
    said.split("\nn0 ").skip(1).filter(|part| !part.starts_with("0x7")).collect()
}

#[test]
fn a_prefetch_is_tried_and_never_reads_past_its_array() {
    let said = said_for(&[]);
    let layouts = layouts(&said);
    assert!(layouts.len() >= 2 && layouts[0].contains(" prefetches"), "{said}");
    // Whether it pays depends on the machine.
    assert_eq!(layouts[layouts.len() - 1].contains(" prefetches"), said.contains("iterations ahead"), "{said}");
}

#[test]
fn prefetches_go_if_the_whole_code_shows_no_gain() {
    let target = Target::start(gather());
    let flags = "--dump-pass prefetch --max-overhead 100% --metric-command";
    let mut reopt = Reopt::spawn(Tuning::Short.attach_command(target.pid(), flags).arg("echo 1"));
    // Whether a loop gets one at all depends on the machine.
    let mut said = std::iter::repeat_with(|| reopt.progress("reopt: "));
    let first = said.find(|line| line.contains("iterations ahead") || line.contains("reopt: optimized ")).unwrap();
    if first.contains("iterations ahead") {
        reopt.progress("the prefetches show no clear gain");
        reopt.wait_until_optimized();
    }
    let said = target.finish_unharmed(reopt).stderr;
    let last = layouts(&said).pop().unwrap();
    assert!(!last.split("reopt: ").next().unwrap().contains(" prefetches"), "{said}");
}

#[test]
fn a_process_that_has_a_device_mapped_gets_none() {
    let said = said_for(&["device"]);
    assert!(said.contains("\nn0 ") && !said.contains(" prefetches"), "{said}");
}
