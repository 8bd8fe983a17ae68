//! A rough estimate of the gain, from two things that samples show: how much of the CPU time goes to code that can be
//! copied, and over how many pages that code is spread.

use std::time::{Duration, Instant};

use reopt_process::{Events, PAGE};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::counting::outlook;
use crate::counting::watch::Watch;
use crate::error::Result;
use crate::patching::libraries;
use crate::patching::target::Target;
use crate::report::Skipped;

const FREQUENCY: u64 = 4999;
/// Sampling ends after this much of the target's CPU time, or after `LONGEST_TIME`.
const CPU_TIME: Duration = Duration::from_secs(1);
const LONGEST_TIME: Duration = Duration::from_secs(3);
const IDLE_CPUS: f64 = 0.02;
/// The hot pages hold this share of the samples in code that can be copied.
const HOT_SHARE: f64 = 0.95;
/// From here on, hot code no longer fits a processor's decoded-instruction cache; then, its instruction TLB is strained.
const SOME_PAGES: usize = 8;
const MANY_PAGES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Idle,
    Unlikely,
    Modest,
    Likely,
}

#[derive(Clone, Debug, Serialize)]
pub struct Worth {
    pub verdict: Verdict,
    pub reason: &'static str,
    /// How many it keeps busy.
    pub cpus: f64,
    /// Of its CPU time.
    pub user_share: f64,
    /// Of its time in user code.
    pub copyable_share: f64,
    pub hot_pages: usize,
    pub skipped: Vec<Skipped>,
}

/// Also returns why an attach would refuse the process for what it runs.
pub(super) fn estimate(target: &mut Target, events: Events) -> Result<(Worth, Option<String>)> {
    let (pid, mut watch) = (target.process.pid(), Watch::new(events, None));
    watch.sample_at(target, FREQUENCY)?;
    let (began, before, ticks_before) = (Instant::now(), target.process.cpu_time()?, ticks(pid));
    let mut used = Duration::ZERO;
    while used < CPU_TIME && began.elapsed() < LONGEST_TIME {
        watch.nap(target, Duration::from_millis(50))?;
        used = target.process.cpu_time()?.saturating_sub(before);
    }
    let cpus = used.div_duration_f64(began.elapsed());
    let ticks_after = ticks(pid);
    let [user, system] = [0, 1].map(|kind| ticks_after[kind].saturating_sub(ticks_before[kind]) as f64);
    let samples = watch.take_samples();
    libraries::catch_up(target)?;
    let (obstacle, mut pages) = (outlook::obstacle(target, &samples), FxHashMap::<u64, usize>::default());
    for at in outlook::copyable(target, &samples).into_iter().flat_map(|(_, addresses)| addresses) {
        *pages.entry(at / PAGE).or_default() += 1;
    }
    let copyable_share = pages.values().sum::<usize>() as f64 / samples.len().max(1) as f64;
    let (user_share, hot_pages) = (user / (user + system).max(1.0), hot_pages(pages.into_values().collect()));
    let (verdict, reason) = judge(cpus, user_share, copyable_share, hot_pages);
    let skipped = target.describe_skipped(samples.len());
    let obstacle = obstacle.filter(|_| verdict != Verdict::Idle);
    Ok((Worth { verdict, reason, cpus, user_share, copyable_share, hot_pages, skipped }, obstacle))
}

/// Its time in user code and in the kernel.
fn ticks(pid: i32) -> [u64; 2] {
    reopt_process::proc_file::stat(pid).map_or([0; 2], |stat| [stat.utime, stat.stime])
}

fn hot_pages(mut samples_by_page: Vec<usize>) -> usize {
    samples_by_page.sort_unstable_by(|a, b| b.cmp(a));
    let mut left = (samples_by_page.iter().sum::<usize>() as f64 * HOT_SHARE).ceil() as usize;
    let is_needed = |samples: &&usize| {
        let before = left;
        left = left.saturating_sub(**samples);
        before > 0
    };
    samples_by_page.iter().take_while(is_needed).count()
}

fn judge(cpus: f64, user_share: f64, copyable_share: f64, hot_pages: usize) -> (Verdict, &'static str) {
    let reach = user_share * copyable_share;
    match () {
        () if cpus < IDLE_CPUS => (Verdict::Idle, "it is idle: ask again under load, or ask about a busy child"),
        () if user_share < 0.25 => (Verdict::Unlikely, "most of its time is in the kernel"),
        () if reach < 0.25 => (Verdict::Unlikely, "most of its time is in code that cannot be copied"),
        () if hot_pages < SOME_PAGES => (Verdict::Unlikely, "its hot code is compact already"),
        () if hot_pages < MANY_PAGES => (Verdict::Modest, "its hot code is fairly small"),
        () if reach < 0.5 => (Verdict::Modest, "under half of its time is in code that can be copied"),
        () => (Verdict::Likely, "its hot code is large and scattered"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rarely_sampled_pages_are_not_hot() {
        assert_eq!([vec![], vec![1, 96, 1, 2], vec![25; 4]].map(hot_pages), [0, 1, 4]);
    }

    #[test]
    fn only_busy_scattered_user_code_is_likely_to_gain() {
        let cases = [(1.0, 0.9, 0.9, 90), (0.01, 0.9, 0.9, 90), (1.0, 0.1, 0.9, 90), (1.0, 0.9, 0.1, 90)];
        let verdicts = cases.map(|(cpus, user, copyable, pages)| judge(cpus, user, copyable, pages).0);
        assert_eq!(verdicts, [Verdict::Likely, Verdict::Idle, Verdict::Unlikely, Verdict::Unlikely]);
        assert_eq!([2, 20].map(|pages| judge(1.0, 1.0, 1.0, pages).0), [Verdict::Unlikely, Verdict::Modest]);
    }
}
