//! What replacing a mapping of code, while threads run in it, must not change or lose.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::{build, uprobe};
use crate::support::{Mapping, Reopt, Target, Tuning, wait_until};

#[test]
fn threads_run_through_patches_while_they_are_swapped() {
    let mut target = Target::start(build("many_patches").program());
    let reopt = Tuning::Restless.optimize(target.pid(), "");
    target.assert_met_both_caches();
    target.process().wait_for_swaps(100);
    target.process().assert_no_writable_code();
    target.finish_unharmed(reopt);
}

#[test]
fn files_are_mapped_as_before_after_leaving_on_defaults() {
    let target = crate::attach::words();
    let (pid, process) = (target.pid(), target.process());
    // A page of data whose protection has changed and changed back stays apart on some file systems, such as FUSE.
    let files = || {
        let mut files: Vec<_> = process.mappings().into_iter().filter(Mapping::is_of_file).collect();
        files.dedup_by(|next, joined| {
            let (range, file_offset) = (joined.range.end..next.range.end, joined.file_offset + joined.len() as u64);
            let continues = !next.executable && *next == Mapping { range, file_offset, ..joined.clone() };
            if continues {
                joined.range.end = next.range.end;
            }
            continues
        });
        files
    };
    let (before, text) = (files(), process.text());
    let reopt = Tuning::Default.optimize(pid, "");
    process.wait_for_swaps(2);
    wait_until("its text to be whole mappings still", || process.text() == text);
    reopt.interrupt();
    assert_eq!(files(), before);
    Reopt::keep(pid, "");
    assert_eq!(process.text(), text);
    Reopt::detach(pid).success();
    assert_eq!(files(), before);
    target.assert_same_output_as_untouched();
}

/// A metric command that can be kept from ending, which keeps a trial between two swaps.
struct Brake(TempDir);

impl Brake {
    fn command(&self) -> String {
        format!("cd {}; while [ -e hold ]; do touch held; sleep 0.01; done; echo 100", self.0.path().display())
    }

    fn between_swaps<T>(&self, act: impl FnOnce() -> T) -> T {
        let [hold, held] = ["hold", "held"].map(|name| self.0.path().join(name));
        let _ = fs::remove_file(&held);
        fs::write(&hold, "").unwrap();
        wait_until("the metric command to wait", || held.exists());
        let outcome = act();
        fs::remove_file(hold).unwrap();
        outcome
    }
}

/// Starts `foreign_changes.c`, runs `first` on it, and returns once trials follow each other.
fn on_trial<T>(first: impl FnOnce(&mut Target) -> T) -> (Target, Reopt, Brake, T) {
    let (mut target, brake) = (Target::start(build("foreign_changes").program()), Brake(TempDir::new().unwrap()));
    let outcome = first(&mut target);
    let mut command = Tuning::Restless.attach_command(target.pid(), "--metric-command");
    let mut reopt = Reopt::spawn(command.arg(brake.command()));
    reopt.wait_until_optimized();
    (target, reopt, brake, outcome)
}

/// Enough to have each mapping live, with and without patches.
const SWAPS: usize = 5;

/// A breakpoint that came back after its probe was removed would kill the program.
#[test]
fn a_foreign_uprobe_keeps_firing_and_stays_removed() {
    let probe = |target: &mut Target| {
        let seldom = target.ask_numbers("call")[1];
        uprobe(target, seldom)
    };
    let (mut target, reopt, brake, earlier) = on_trial(probe);
    let (process, seldom) = (target.process(), target.ask_numbers("call")[1]);
    let mut feed = earlier;
    for _ in 0..2 {
        let hits = || feed.counts().iter().map(|(_, count)| count).sum::<u64>();
        for _ in 0..SWAPS {
            let before = hits();
            process.wait_for_swaps(1);
            assert_eq!((target.ask_numbers("call")[0], hits()), (1, before + 1));
        }
        brake.between_swaps(|| drop(feed));
        for _ in 0..SWAPS {
            process.wait_for_swaps(1);
            assert_ne!(process.read(seldom, 1), [0xcc]);
        }
        feed = brake.between_swaps(|| probe(&mut target));
    }
    reopt.interrupt();
    target.ask("call");
    assert_eq!(feed.counts().iter().map(|(_, count)| count).sum::<u64>(), 1);
    drop(feed);
    process.assert_restored();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_byte_that_a_debugger_writes_survives_swaps_and_leaving() {
    let (mut target, reopt, brake, returned) = on_trial(|target| {
        let returned = target.ask_numbers("call")[2];
        target.process().write(returned, &[2]);
        returned
    });
    let process = target.process();
    // The file has 1.
    for (written, next) in [(2, 3), (3, 1), (1, 4)] {
        for _ in 0..SWAPS {
            process.wait_for_swaps(1);
            assert_eq!(target.ask_numbers("call")[0], written);
        }
        brake.between_swaps(|| process.write(returned, &[next]));
    }
    reopt.interrupt();
    assert_eq!(target.ask_numbers("call")[0], 4);
    assert_eq!(process.changed_text(), [(returned, "foreign_changes".into())]);
    target.assert_same_output_as_untouched();
}

#[test]
fn libraries_that_keep_replacing_each_other_get_no_stale_code() {
    let plugins = [70001, 70002].map(|n| build("plugin").flags(&format!("-DCONSTANT={n}")).library("plugin.so"));
    let mut target = Target::start_command(Command::new(build("reloading").program()).args(plugins));
    let reopt = Tuning::Restless.attach(target.pid(), "");
    for flurries in 1..=6 {
        wait_until("another flurry", || target.ask_numbers("count")[0] >= flurries);
    }
    assert!(target.ask_numbers("count")[1] > 1000, "the libraries did not take each other's place");
    target.finish_unharmed(reopt);
}

/// Returns whether another library took the plugin's place during reads of `symbol`. `stand_in.c` explains `step`.
fn another_library_stands_in(symbol: &str, step: u32) -> bool {
    let plugins = [0, 1].map(|n| build("switching_plugin").flags(&format!("-DVARIANT={n}")).library("plugin.so"));
    let (board, mut program) = (tempfile::NamedTempFile::new().unwrap(), Command::new(build("stand_in").program()));
    let mut target = Target::start_command(program.args(plugins).arg(symbol).env("BOARD", board.path()));
    let mut command = Tuning::Restless.attach_command(target.pid(), "--keep");
    command.env("LD_PRELOAD", build("stand_in").flags("-DPRELOAD").library("ask.so"));
    let said = Reopt::spawn(command.env("BOARD", board.path()).env("STEP", step.to_string())).finish().success().stderr;
    target.assert_works_on();
    target.assert_same_output_as_untouched();
    said.contains("stood in")
}

#[test]
fn a_page_of_a_library_that_stood_in_for_a_moment_is_not_swapped_in() {
    // These reads take in the first swap. During some of them the program is stopped.
    assert!((1..=6).filter(|&step| another_library_stands_in("work", step)).count() >= 3);
}

#[test]
fn a_table_of_a_library_that_stood_in_for_a_moment_is_not_copied() {
    assert!(another_library_stands_in("offsets", 0) && another_library_stands_in("addresses", 0));
}

#[test]
fn seccomp_that_kills_for_a_swap_is_refused() {
    for call in ["mremap", "munmap"] {
        let target = Target::start_command(Command::new(build("seccomp").program()).arg(call));
        Reopt::attach(target.pid(), "").finish().failure(&format!("seccomp policy does not allow {call}"));
        target.process().assert_untouched();
        target.assert_same_output_as_untouched();
    }
}
