//! Once code is optimized: following phases, evicting traces, and measuring whether they help.

mod giving_back;

use std::process::Command;

use crate::support::{Build, Child, Mapping, Reopt, STEADY_METRIC, Signal, Target, Tuning, wait_until};

fn phases() -> Target {
    Target::start(Build::new("adapting/phases.c").program())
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
    let mut reopt = Reopt::settle(target.pid(), "--json");
    for command in ["phase 1", "phase 2"] {
        assert!(change(&mut target, &mut reopt, command).starts_with("reopt: optimized "));
    }
    assert!(change(&mut target, &mut reopt, "phase 0").contains("still suits"));
    assert_eq!(reopt.interrupt().json()["evictions"], 2);
    target.process().assert_text_is_original();
    target.assert_same_output_as_untouched();
}

#[test]
fn samples_in_an_inlined_leaf_do_not_cost_its_caller_its_place() {
    let mut target = Target::start(Build::new("adapting/leafy.c").program());
    let mut reopt = Reopt::attach_steady(target.pid(), "--dump-pass leaves");
    reopt.progress("leaf-call");
    reopt.wait_until_optimized();
    target.ask("more");
    reopt.progress("moved on");
    reopt.progress("leaf-call");
    let summary = reopt.interrupt().stdout;
    assert!(!summary.contains("cannot be moved"), "{summary}");
    target.assert_same_output_as_untouched();
}

#[test]
fn the_code_arrives_on_default_times_with_a_low_overhead() {
    let target = phases();
    let mut reopt = Tuning::Default.attach(target.pid(), "--wait --max-overhead 3%");
    reopt.progress("reopt: optimized ");
    target.process().assert_runs_from_cache();
    target.finish_unharmed(reopt);
}

#[test]
fn flipped_branches_get_a_new_layout_and_flipping_back_revives_the_old() {
    let mut target = phases();
    target.ask("phase 3");
    let mut reopt = Reopt::attach_steady(target.pid(), "");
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
fn optimized_code_stays_on_through_a_round() {
    let mut target = phases();
    let (mut reopt, process) = (Reopt::settle(target.pid(), ""), target.process());
    let patched = process.changed_text();
    target.ask("phase 1");
    reopt.progress("counting the code behind");
    reopt.signal(Signal::SIGSTOP);
    let during = process.changed_text();
    reopt.signal(Signal::SIGCONT);
    let kept = patched.iter().filter(|byte| during.contains(byte)).count();
    assert!(kept * 10 >= patched.len() * 9, "{patched:x?} {during:x?}");
    reopt.wait_until_optimized();
    process.assert_runs_from_cache();
    target.finish_unharmed(reopt);
}

#[test]
fn optimized_code_stays_on_through_a_later_round_that_cannot_count_it() {
    let mut target = Target::start(Build::new("adapting/one_loop.c").program());
    // A guess that fails would make it a new load.
    let (reopt, process) = (Reopt::settle(target.pid(), "--disable-pass promote"), target.process());
    let text = process.executable_text().range;
    let patched: Vec<u64> = process.changed_text().into_iter().map(|it| it.0).filter(|at| text.contains(at)).collect();
    let bytes = || patched.iter().map(|&at| process.read(at, 1)[0]).collect::<Vec<u8>>();
    let is_counting = || Reopt::run(&format!("status --json -p {}", process.0)).json()["phase"] == "counting";
    let (before, mut looks) = (bytes(), Vec::new());
    assert!(!before.is_empty());
    target.ask("stray");
    wait_until("a round to count and end", || {
        let (began, during) = (is_counting(), bytes());
        looks.extend((began && is_counting()).then(|| during == before));
        !looks.is_empty() && !began
    });
    // A look in the middle of a swap finds the file's bytes.
    assert!(looks.iter().filter(|&&is_on| !is_on).count() <= looks.len().div_ceil(3), "{looks:?}");
    target.finish_unharmed(reopt);
}

#[test]
fn a_small_cache_survives_a_thousand_evictions_with_coroutines_parked_in_its_traces() {
    let mut target = Target::start(Build::new("adapting/evictions.c").flags("-pthread").program());
    // At the default overhead, most of the time would go to resting between bursts.
    let flags = "--cache-size 4K --max-overhead 50% --json";
    let mut reopt = Reopt::spawn(Tuning::Restless.attach_command(target.pid(), flags).args(STEADY_METRIC));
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
    let needed = Reopt::settle(target.pid(), "--json").interrupt().json()["memory_added_bytes"].as_u64().unwrap();
    target = phases();
    // More to spare than two attaches differ by, and less than the other phases need.
    let cap = needed + (24 << 10);
    let mut reopt = Reopt::settle(target.pid(), &format!("--max-memory {cap} --json"));
    let meets_cap = |phase: u32| {
        target.ask(&format!("phase {phase}"));
        // Near the cap, a layout that it has must serve for any phase.
        let ends_round =
            |line: &String| ["keeping what is", "still suits", "reopt: optimized "].iter().any(|it| line.contains(it));
        !std::iter::repeat_with(|| reopt.progress("")).find(ends_round).unwrap().starts_with("reopt: optimized ")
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
    let mut reopt = Reopt::settle(target.pid(), "");
    target.ask("jit");
    // A second and a half of its time, which is several times what a change takes to be noticed.
    target.process().samples(3000);
    change(&mut target, &mut reopt, "phase 1");
    assert_eq!(reopt.interrupt().stderr.matches("moved on").count(), 1);
}

#[test]
fn a_good_layout_takes_few_of_the_jumps_that_the_original_takes() {
    let mut target = phases();
    assert_eq!(target.ask("jumps"), "96");
    Reopt::keep(target.pid(), "");
    // The way in comes after the first few.
    let jumps = target.ask_numbers("jumps")[0];
    assert!(jumps <= 8, "{jumps}");
    target.assert_same_output_as_untouched();
}

/// It runs several times as fast outside the code that `wastes_in` names.
fn lopsided(wastes_in: &str) -> Target {
    Target::start_command(Command::new(Build::new("adapting/lopsided.c").program()).arg(wastes_in))
}

#[test]
fn faster_code_is_measured_as_such_and_stays_with_no_counter_in_it() {
    let target = lopsided("original");
    let mut reopt = Reopt::attach(target.pid(), "--json");
    reopt.wait_until_measured();
    target.process().assert_runs_from_cache();
    let counters = || {
        // The cache's data is mapped in whole steps, apart from the code before it.
        let mappings = target.process().mappings();
        let is_apart = |pair: &&[Mapping]| pair[0].name.is_empty() && pair[0].range.end < pair[1].range.start;
        let data = mappings.windows(2).filter(is_apart).map(|pair| &pair[1]);
        let data: Vec<_> =
            data.filter(|map| map.writable && map.name.is_empty() && map.len() % (64 << 10) == 0).collect();
        assert!(!data.is_empty());
        data.iter().map(|data| target.process().read(data.range.start, data.len())).collect::<Vec<_>>()
    };
    // The counts are cleared once.
    wait_until("nothing to count", || {
        let before = counters();
        target.process().samples(200);
        before == counters()
    });
    let summary = reopt.interrupt().json();
    let [low, estimate, high] = ["low", "estimate", "high"].map(|key| summary["speedup"][key].as_f64().unwrap());
    assert!(1.0 < low && low < estimate && estimate < high && estimate > 1.5, "{summary}");
    assert_eq!(summary["rollbacks"], 0);
    assert!(summary["speedup_age_seconds"].is_u64() && summary["cpu_seconds_saved"].is_f64(), "{summary}");
    target.process().assert_restored();
    target.assert_same_output_as_untouched();
}

#[test]
fn slower_code_is_rolled_back_and_not_kept() {
    let target = lopsided("copy");
    let mut reopt = Tuning::Default.optimize(target.pid(), "--keep -d 1h --json");
    let line = reopt.progress("95% interval");
    assert!(line.contains("rolled back") && line.contains("trying again in 1m"), "{line}");
    target.process().assert_leaves_cache();
    let summary = reopt.interrupt().json();
    assert!(summary["ending"] == "restored" && summary["rollbacks"] == 1, "{summary}");
    target.process().assert_restored();
    target.assert_same_output_as_untouched();
}

/// An attach whose metric is `on` while the program's code is patched, and 100 otherwise.
fn attach_with_metric(target: &Target, on: u32) -> Reopt {
    let text = target.process().executable_text();
    let (pid, start, len) = (target.pid(), text.range.start, text.len());
    let checksum = format!("dd if=/proc/{pid}/mem iflag=skip_bytes skip={start} bs={len} count=1 status=none | cksum");
    let original = Child::spawn(Command::new("sh").args(["-c", &checksum])).finish().success().stdout;
    let metric = format!("[ \"$({checksum})\" = '{}' ] && echo 100 || echo {on}", original.trim());
    Reopt::spawn(Tuning::Short.attach_command(pid, "--json --metric-command").arg(metric))
}

#[test]
fn the_metric_command_has_the_last_word() {
    for (wastes_in, on, verdict) in [
        ("copy", 150, "measured a speed-up of 1.50x"),
        ("original", 80, "rolled back the optimized code, which ran at 0.80x"),
    ] {
        let target = lopsided(wastes_in);
        let mut reopt = attach_with_metric(&target, on);
        let line = reopt.progress("95% interval");
        assert!(line.contains(verdict), "{line}");
        target.finish_unharmed(reopt);
    }
}

#[test]
fn code_that_has_lost_is_tried_again_after_a_longer_time_each() {
    let target = phases();
    let mut reopt = attach_with_metric(&target, 50);
    for back_off in ["200ms", "400ms", "400ms"] {
        let line = reopt.progress("95% interval");
        assert!(line.contains("rolled back") && line.ends_with(&format!("trying again in {back_off}")), "{line}");
    }
    assert!(target.finish_unharmed(reopt).json()["rollbacks"].as_u64() >= Some(3));
}

#[test]
fn a_broken_metric_command_is_named_and_counters_take_over() {
    let target = lopsided("original");
    let mut reopt = Reopt::spawn(Tuning::Short.attach_command(target.pid(), "--metric-command").arg("echo many"));
    reopt.progress("the metric command printed \"many\", not one number");
    reopt.wait_until_measured();
    reopt.interrupt();
}

#[test]
fn threads_that_switch_often_have_no_sampler_between_slices_and_are_still_watched() {
    let mut target = Target::start(Build::new("adapting/switching.c").program());
    let mut reopt = Reopt::settle(target.pid(), "");
    wait_until("the sampler to be closed", || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", reopt.pid())).unwrap().flatten();
        !open.filter_map(|it| std::fs::read_link(it.path()).ok()).any(|path| path.ends_with("anon_inode:[perf_event]"))
    });
    assert!(change(&mut target, &mut reopt, "other").starts_with("reopt: optimized "));
    target.finish_unharmed(reopt);
}
