//! Code and processes that go away, multiply or are not what their names say.

use std::process::Command;

use super::{build, meet, meet_with};
use crate::support::{Build, Process, Reopt, Target, Tuning, wait_until};

#[test]
fn evicted_code() {
    let (mut target, reopt) = meet(build("evicted_code").program());
    assert_eq!(target.ask("park"), "parked");
    reopt.interrupt();
    target.process().assert_text_is_original();
    target.send("resume");
    target.process().assert_leaves_cache();
    target.assert_same_output_as_untouched();
}

#[test]
fn another_library_at_the_same_address() {
    let [first, second] =
        [70001, 70002].map(|n| build("plugin").flags(&format!("-DCONSTANT={n}")).library("plugin.so"));
    let mut target = Target::start_command(Command::new(build("unloading").program()).arg(&first));
    let address = target.ask(first.to_str().unwrap());
    let mut reopt = Reopt::optimize(target.pid(), "");
    target.assert_met_both_caches();
    wait_until("a patch in the library", || target.process().patched_files().contains(&"plugin.so".into()));
    assert_eq!(target.ask(second.to_str().unwrap()), address);
    reopt.wait_until_optimized();
    target.process().assert_runs_from_cache();
    target.ask(first.to_str().unwrap());
    target.finish_unharmed(reopt);
}

#[test]
fn a_child_forked_while_counting_stops_counting_and_can_be_restored() {
    let mut target = Target::start(build("fork_and_exec").program());
    let own = target.process().mappings();
    let mut reopt = Reopt::attach(target.pid(), "");
    let child = Process(target.ask("fork").parse().unwrap());
    reopt.kill();
    assert!(!child.changed_text().is_empty());
    let mut data = child.mappings();
    data.retain(|map| {
        map.writable && !own.iter().any(|it| it.range.start < map.range.end && map.range.start < it.range.end)
    });
    let counters = || data.iter().map(|map| child.read(map.range.start, map.len())).collect::<Vec<_>>();
    assert!(!data.is_empty());
    // Its loop would add millions. What runs once a round may be counted for longer, since it burns little fuel.
    wait_until("the child to stop counting its loop", || {
        let before = counters().concat();
        child.samples(200);
        let now = counters().concat();
        let changes = before
            .as_chunks()
            .0
            .iter()
            .zip(now.as_chunks().0)
            .map(|(a, b)| u64::from_le_bytes(*a).abs_diff(u64::from_le_bytes(*b)));
        changes.max() < Some(50_000)
    });
    assert!(Reopt::detach(child.0).success().stdout.starts_with("Restored"));
    child.assert_text_is_original();
    child.assert_leaves_cache();
    target.assert_same_output_as_untouched();
}

#[test]
fn exec_leaves_no_stale_patch_on_defaults() {
    let (mut target, mut reopt) =
        meet_with(Tuning::Default, build("fork_and_exec").flags("-no-pie -fno-pie").program());
    target.send("exec");
    target.stdout_line("ready");
    assert!(reopt.finish().success().stdout.contains("started another program"));
    assert!(Reopt::detach(target.pid()).success().stdout.contains("no patches"));
    target.process().assert_untouched();
    assert_eq!(target.ask("met"), "0");
    target.finish().success();
}

/// The program runs as process 1 of a container, from a file that only it can see and that is then replaced.
#[test]
fn replaced_binary_in_a_container() {
    let (folder, program) = (tempfile::tempdir().unwrap(), Build::new("attach/words.c").program());
    let script = r#"mount -t tmpfs none "$0" && cp "$1" "$0/words" && exec "$0/words""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--kill-child", "sh", "-c", script]).args([folder.path(), &program]);
    let target = Target::start_command(&mut command);
    let children =
        std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_child = |pid: &i32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{}\n", target.pid()))
    };
    let inside = Process(children.into_iter().find(is_child).unwrap());
    let path = format!("/proc/{}/root{}/words", inside.0, folder.path().display());
    std::fs::remove_file(&path).unwrap();
    std::fs::copy(build("held_lock").program(), &path).unwrap();
    let reopt = Reopt::optimize(inside.0, "");
    inside.assert_runs_from_cache();
    wait_until("a patch in the program", || inside.patched_files().contains(&"words (deleted)".into()));
    reopt.interrupt();
    inside.assert_text_is_original();
    target.assert_same_output_as_untouched();
}

/// As if its process had ended and another had been given the number, a journal is copied to another's name.
#[test]
fn reused_process_id() {
    let program = build("held_lock").flags("-no-pie -fno-pie").program();
    let journal = |target: &Target| format!("/run/reopt/{}.journal", target.pid());
    let first = Target::start(&program);
    Reopt::attach(first.pid(), "--keep").finish().success();
    let mut second = Target::start(&program);
    std::fs::rename(journal(&first), journal(&second)).unwrap();
    drop(first);
    let reopt = Reopt::optimize(second.pid(), "");
    second.assert_met_both_caches();
    second.finish_unharmed(reopt);
}
