//! Which processes match just now, for the commands that follow nothing.

use std::time::Duration;

use reopt_process::{Facts, Process};

use super::census::Census;
use super::rule::Rule;

const WATCH: Duration = Duration::from_millis(300);

/// Each with the index of the rule that counts for it, by process ID.
pub fn find(rules: &[Rule]) -> Vec<(Facts, usize)> {
    let mut census = Census::default();
    census.set_rules(rules.to_vec());
    census.scan(true);
    let mut found: Vec<_> = census.matches().filter_map(|seen| Some((seen.facts.clone(), seen.rule()?))).collect();
    found.sort_unstable_by_key(|(facts, _)| facts.pid);
    found
}

/// Watches them for a moment. One that may not be opened counts as idle.
pub fn busiest(processes: Vec<Facts>) -> Option<Facts> {
    let used = |facts: &Facts| Process::open(facts.pid).and_then(|it| it.cpu_time()).unwrap_or_default();
    let before: Vec<Duration> = processes.iter().map(used).collect();
    std::thread::sleep(WATCH);
    processes
        .into_iter()
        .zip(before)
        .rev()
        .max_by_key(|(facts, before)| used(facts).saturating_sub(*before))
        .map(|it| it.0)
}
