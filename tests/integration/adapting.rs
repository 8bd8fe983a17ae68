//! Once code is optimized: following phases, evicting traces, and measuring whether they help.

use std::process::Command;

use crate::support::{Build, Child, REOPT, Reopt, Target};

fn phases() -> Target {
    Target::start(Build::new("adapting/phases.c").program())
}

/// Unlike the usual attach, this one measures what it installs.
fn command(target: &Target, flags: &str) -> Command {
    let mut command = Command::new(REOPT);
    command.args(Reopt::attach_arguments(target.pid(), flags).split_whitespace());
    command
}

fn start(command: &mut Command) -> Reopt {
    Reopt(Child::spawn(command))
}

/// The next line that ends a round.
#[track_caller]
fn end_of_round(reopt: &mut Reopt) -> String {
    reopt.progress("reopt: counted ");
    reopt.progress("")
}

#[track_caller]
fn change(target: &mut Target, reopt: &mut Reopt, command: &str) -> String {
    target.ask(command);
    reopt.progress("moved on");
    let line = end_of_round(reopt);
    target.process().assert_runs_from_cache();
    line
}

#[test]
fn the_cache_follows_three_phases_and_remembers_the_first() {
    let mut target = phases();
    let mut reopt = Reopt::optimize(target.pid(), "--json");
    for command in ["phase 1", "phase 2"] {
        assert!(change(&mut target, &mut reopt, command).starts_with("reopt: optimized "));
    }
    assert!(change(&mut target, &mut reopt, "phase 0").contains("still suits"));
    assert_eq!(reopt.interrupt().json()["evictions"], 2);
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn flipped_branches_get_a_new_layout_and_flipping_back_revives_the_old() {
    let mut target = phases();
    target.ask("phase 3");
    let mut reopt = Reopt::attach(target.pid(), "");
    let first = reopt.wait_until_optimized();
    let second = change(&mut target, &mut reopt, "flip");
    assert!(second.starts_with("reopt: optimized ") && second != first, "{second}");
    // A new layout would hold both arms, and so be larger.
    assert_eq!(change(&mut target, &mut reopt, "flip"), first);
    reopt.interrupt();
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_small_cache_survives_a_thousand_evictions_with_coroutines_parked_in_its_traces() {
    let mut target = Target::start(Build::new("adapting/evictions.c").flags("-pthread").program());
    let mut reopt =
        start(command(&target, "--cache-size 4K --json").envs([("REOPT_HURRY", "1"), ("REOPT_NO_TRIALS", "1")]));
    for _ in 0..36 {
        reopt.wait_until_optimized();
        target.ask("next");
    }
    let summary = reopt.interrupt().json();
    assert!(summary["evictions"].as_u64().unwrap() >= 1000, "{summary}");
    assert!(summary["bytes_copied"].as_u64().unwrap() <= 4096, "{summary}");
    assert!(target.ask("woken").parse::<u64>().unwrap() >= 50);
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn at_the_memory_cap_what_is_installed_stays() {
    let mut target = phases();
    let needed = Reopt::optimize(target.pid(), "--json").interrupt().json()["memory_added_bytes"].as_u64().unwrap();
    target = phases();
    // More to spare than two attaches differ by, and less than the other phases need.
    let cap = needed + (24 << 10);
    let mut reopt = Reopt::optimize(target.pid(), &format!("--max-memory {cap} --json"));
    let meets_cap = |phase: u32| {
        target.ask(&format!("phase {phase}"));
        let ends_round = |line: &String| line.contains("keeping what is") || line.starts_with("reopt: optimized ");
        std::iter::repeat_with(|| reopt.progress("")).find(ends_round).unwrap().contains("keeping what is installed")
    };
    assert!((1..=3).any(meets_cap));
    target.ask("phase 0");
    target.process().assert_runs_from_cache();
    assert!(reopt.interrupt().json()["memory_added_bytes"].as_u64().unwrap() <= cap + 4096);
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn time_in_code_that_cannot_be_copied_starts_no_round() {
    let mut target = phases();
    let mut reopt = Reopt::optimize(target.pid(), "");
    target.ask("vdso");
    // A second and a half of its time, which is three times what a change takes to be noticed.
    target.process().samples(3000);
    change(&mut target, &mut reopt, "phase 1");
    assert_eq!(reopt.interrupt().stderr.matches("moved on").count(), 1);
}

#[test]
fn a_good_layout_is_measured_and_stays_with_no_counter_in_it() {
    let target = phases();
    let mut reopt = start(&mut command(&target, "--json"));
    reopt.progress("measured a speed-up of ");
    target.process().assert_runs_from_cache();
    let counters = || {
        let data = target.process().mappings().into_iter().filter(|mapping| mapping.writable);
        let caches = target.process().caches();
        let data: Vec<_> = data.filter(|m| caches.iter().any(|c| c.end + (2 << 20) == m.range.start)).collect();
        assert!(!data.is_empty());
        data.iter().map(|data| target.process().read(data.range.start, 8 << 20)).collect::<Vec<_>>()
    };
    let before = counters();
    target.process().samples(200);
    assert!(before == counters(), "something still counts");
    let summary = reopt.interrupt().json();
    let [low, estimate, high] = ["low", "estimate", "high"].map(|key| summary["speedup"][key].as_f64().unwrap());
    assert!(low < estimate && estimate < high && summary["rollbacks"] == 0, "{summary}");
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_bad_layout_is_rolled_back_and_not_kept() {
    let target = phases();
    let mut reopt = start(command(&target, "--keep -d 1h --json").env("REOPT_BAD_LAYOUT", "1"));
    reopt.wait_until_optimized();
    let line = reopt.progress("95% interval");
    assert!(line.contains("rolled back") && line.contains("trying again in 1m"), "{line}");
    target.process().assert_leaves_cache();
    let summary = reopt.interrupt().json();
    assert!(summary["ending"] == "restored" && summary["rollbacks"] == 1, "{summary}");
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

/// A command that prints `on` while the optimized code is in use, and `off` otherwise. It sees that from the patches.
fn metric(target: &Target, on: u32, off: u32) -> String {
    let reopt = Reopt::optimize(target.pid(), "");
    let changed = target.process().changed_text();
    let at = changed.iter().find(|(_, place)| place.contains("phases")).unwrap().0;
    reopt.interrupt();
    let (pid, original) = (target.pid(), target.process().read(at, 1)[0]);
    let byte = format!("$(dd if=/proc/{pid}/mem bs=1 skip={at} count=1 2>/dev/null | od -An -tu1)");
    format!("[ {byte} = {original} ] && echo {off} || echo {on}")
}

#[test]
fn the_metric_command_has_the_last_word() {
    let target = phases();
    for (on, verdict) in
        [(150, "measured a speed-up of 1.50x"), (80, "rolled back the optimized code, which ran at 0.80x")]
    {
        let metric = metric(&target, on, 100);
        let mut reopt = start(command(&target, "--metric-command").arg(metric));
        let line = reopt.progress("95% interval");
        assert!(line.contains(verdict), "{line}");
        reopt.interrupt();
    }
    target.assert_same_output_as_untouched();
}

#[test]
fn a_broken_metric_command_is_named_and_counters_take_over() {
    let target = phases();
    let mut reopt = start(command(&target, "--metric-command").arg("echo many"));
    reopt.progress("the metric command printed \"many\", not one number");
    reopt.progress("measured a speed-up of ");
    reopt.interrupt();
}
