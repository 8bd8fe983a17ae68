//! What an operator can set for one rule, ask of the agent, and see.

use std::fs;

use super::{OPTIMIZED, Site, rule};
use crate::attach::words;
use crate::support::{Build, Cgroup, Process, Reopt, Server, Signal, Target, wait_for, wait_until};

#[test]
fn each_rule_has_its_own_terms_even_for_one_build() {
    let (targets, groups) = ([words(), words()], [(); 2].map(|()| Cgroup::new(&Server::unique_name())));
    groups.iter().zip(&targets).for_each(|(group, target)| group.add(target.process()));
    let rules = |first: &str| {
        format!("[[match]]\ncgroup = {:?}\n{first}\n[[match]]\ncgroup = {:?}\n", groups[0].0, groups[1].0)
    };
    let site = Site::new("optimize", &rules("exclude = ['words']\nmax_overhead = '50%'"));
    let mut agent = site.start();
    let [partial, whole] = targets.each_ref().map(|target| target.process());
    whole.wait_until_patched();
    wait_until("its library to be patched", || !partial.patched_files().is_empty());
    assert_eq!(partial.patched_files(), ["libc.so.6"]);

    site.write("optimize", &rules("min_speedup = 10"));
    agent.reopt.signal(Signal::SIGHUP);
    let note: serde_json::Value =
        serde_json::from_str(&agent.reopt.progress("less than the rule's min_speedup")).unwrap();
    assert_eq!((&note["pid"], &agent.event("rolled_back")["level"]), (&partial.0.into(), &"warning".into()));
    agent.stop();
    for target in targets {
        target.process().assert_text_is_original();
        target.assert_same_output_as_untouched();
    }
}

#[test]
fn a_rule_can_include_and_have_a_memory_limit() {
    let (target, group) = (words(), Cgroup::new(&Server::unique_name()));
    group.add(target.process());
    let rules = |terms: &str| format!("[[match]]\ncgroup = {:?}\n{terms}\n", group.0);
    let site = Site::new("optimize", &rules("max_memory = '4KiB'"));
    let mut agent = site.start();
    agent.reopt.progress("the memory that reopt may add to the target is used up");

    site.write("optimize", &rules("include = ['libc.so*']"));
    agent.reopt.signal(Signal::SIGHUP);
    agent.event("optimized");
    wait_until("only its library to be patched", || target.process().patched_files() == ["libc.so.6"]);
    agent.stop();
    target.assert_same_output_as_untouched();
}

#[test]
fn a_rule_has_its_own_longest_pause() {
    let (target, group) = (Target::start(Build::new("data/heap.c").program()), Cgroup::new(&Server::unique_name()));
    group.add(target.process());
    let rules = |pause: &str| format!("[[match]]\ncgroup = {:?}\nmax_pause = {pause:?}\n", group.0);
    let site = Site::new("optimize", &rules("20us"));
    let mut agent = site.start();
    let note = agent.reopt.progress("huge pages");
    assert!(note.contains("too near the longest pause"), "{note}");

    site.write("optimize", &rules("1s"));
    agent.reopt.signal(Signal::SIGHUP);
    agent.reopt.progress("of its hot data are on huge pages");
    agent.stop();
    target.assert_same_output_as_untouched();
}

#[test]
fn time_in_code_that_a_rule_leaves_out_is_no_reason_to_count_again() {
    let (target, group) = (words(), Cgroup::new(&Server::unique_name()));
    group.add(target.process());
    let site = Site::new("optimize", &format!("[[match]]\ncgroup = {:?}\nexclude = ['libc.so*']\n", group.0));
    let mut agent = site.start();
    agent.event("optimized");
    let age = || agent.metric("reopt_cache_share_age_seconds{");
    wait_until("an inspection to age", || age() > Some(2.0));
    wait_until("the next", || age().is_some_and(|seconds| seconds < 2.0));
    let log = agent.stop();
    let lines: Vec<&str> = log.lines().collect();
    let is = |line: &str, event: &str| line.contains(&format!("\"event\":\"{event}\""));
    assert!(!lines.windows(2).any(|pair| is(pair[0], "optimized") && is(pair[1], "profiling")), "{log}");
    target.assert_same_output_as_untouched();
}

#[test]
fn detach_and_record_go_through_the_agent() {
    let mut server = Server::start();
    let (site, busy) = (Site::new("optimize", &rule(&server)), server.child("busy"));
    let mut agent = site.start();
    let is_held = || Reopt::run(&format!("status -p {} --json", busy.0)).stdout.contains("\"controller_pid\": ");
    agent.wait_for_metric(OPTIMIZED, 2.0);

    let profile = site.path("recorded");
    let sampled =
        Reopt::run(&format!("record -p {} --samples-only -d 0.3s -o {}", busy.0, profile.display())).success();
    assert!(!sampled.stderr.contains("let go"), "{}", sampled.stderr);
    let said = Reopt::run(&format!("record -p {} -d 1s -o {}", busy.0, profile.display())).success().stderr;
    assert!(said.contains("the agent has let go of it") && said.contains("counted"), "{said}");
    wait_until("the agent to take it back", is_held);
    agent.wait_for_metric(OPTIMIZED, 2.0);

    assert!(Reopt::detach(busy.0).success().stdout.starts_with("The agent has let go of 1 process"));
    agent.wait_for_metric(OPTIMIZED, 1.0);
    busy.assert_text_is_original();
    assert!(!is_held());
    agent.reopt.signal(Signal::SIGHUP);
    busy.wait_until_patched();

    Reopt::run(&format!("detach --name {}", server.name)).success();
    let later = server.child("busy");
    let used = || reopt_process::Process::open(later.0).unwrap().cpu_time().unwrap();
    wait_until("a later fork to have worked", || used().as_secs() >= 2);
    [server.parent(), busy, later].into_iter().for_each(Process::assert_text_is_original);
    agent.stop();
    server.finish();
}

#[test]
fn a_service_that_has_restarted_is_measured_anew() {
    let group = Cgroup::new(&Server::unique_name());
    let site = Site::new("optimize", &format!("[[match]]\ncgroup = {:?}\n", group.0));
    let agent = site.start();
    for _ in 0..2 {
        let (target, began) = (words(), std::time::Instant::now());
        group.add(target.process());
        let age = wait_for("a trial", || agent.metric("reopt_speedup_age_seconds{"));
        assert!(age <= began.elapsed().as_secs_f64());
        drop(target);
        wait_until("its figure to go", || agent.metric("reopt_speedup_ratio{").is_none());
    }
    agent.stop();
}

#[test]
fn status_and_metrics_show_a_service_with_its_costs() {
    let mut server = Server::start();
    let (site, busy) = (Site::new("optimize", &rule(&server)), server.child("busy"));
    let agent = site.start();
    let selected = format!("status --name {}", server.name);
    let status = || Reopt::run(&selected).success().stdout;
    let first = format!(" {} ", busy.0);
    let table = wait_for("the busy one to lead", || {
        Some(status()).filter(|it| {
            it.contains("2 processes") && it.lines().nth(2).is_some_and(|row| format!(" {row}").contains(&first))
        })
    });
    let service = table.lines().nth(1).unwrap();
    assert!(
        service.contains("B added, ") && service.ends_with(&format!("s saved; name = \"{}\"", server.name)),
        "{table}"
    );
    for name in ["memory_added_bytes", "overhead_seconds_total", "cache_share_age_seconds"] {
        wait_until(name, || agent.metric(&format!("reopt_{name}{{build_id=")) > Some(0.0));
    }
    assert!(agent.metric("reopt_cpu_seconds_saved{build_id=").is_some());

    fs::write(site.path("disabled"), "").unwrap();
    let alarm = format!("The kill switch is on, so the agent (process {})", agent.reopt.pid());
    wait_until("the alarm", || status().contains(&alarm));
    wait_until("old figures to go", || agent.metric("reopt_cache_share_ratio{").is_none());
    agent.stop();
    assert!(!status().contains(&alarm));
    server.finish();
}
