//! Getting a CPU in time, however many threads want it.
//!
//! The scheduler gives one thread among twenty a twentieth, and keeps it waiting for all the others each time it wakes.
//! A burst then outlasts its time, and work that the budget allows takes several times as long. So a thread that keeps
//! to a budget raises its weight until it gets about a fifth of a CPU when it wants one.

use std::time::Duration;

use procfs::FromRead;
use procfs::process::Schedstat;
use rustix::process::{getpriority_process, setpriority_process};

use crate::headroom::thread_cpu_time;
use crate::priority;

/// The CPU time between two adjustments.
const PERIOD: Duration = Duration::from_millis(4);
/// How long it may wait for each second that it runs. Work that cannot pause then slows the others by a quarter.
const WAITING: f64 = 4.0;
/// One nice level changes a thread's weight by this factor.
const WEIGHT_PER_LEVEL: f64 = 1.25;
const LARGEST_STEPS: (f64, f64) = (-4.0, 1.0);
const LEAST_NICE: i32 = -15;

/// For the thread that has made it. Where that has no right to a higher weight, nothing changes.
#[derive(Default)]
pub struct FairShare {
    /// For how long the thread had run and waited at the last adjustment.
    seen: Option<(Duration, Duration)>,
    /// The level that it had at first, once that has been changed.
    usual: Option<i32>,
}

impl FairShare {
    /// Cheap enough to call often.
    pub fn adjust(&mut self) {
        let ran = thread_cpu_time();
        if self.seen.is_some_and(|(before, _)| ran < before + PERIOD) {
            return;
        }
        let found = Schedstat::from_file("/proc/thread-self/schedstat");
        let waited = Duration::from_nanos(found.map_or(0, |it| it.run_delay));
        let Some((ran_before, waited_before)) = self.seen.replace((ran, waited)) else { return };
        let waiting = waited.saturating_sub(waited_before).div_duration_f64(ran - ran_before);
        let Ok(now) = getpriority_process(None) else { return };
        let usual = self.usual.unwrap_or(now);
        let wanted = level(now, usual, waiting);
        if wanted != now && priority::keep_from_children() && setpriority_process(None, wanted).is_ok() {
            self.usual = Some(usual);
        }
    }
}

fn level(now: i32, usual: i32, waiting: f64) -> i32 {
    let step = (WAITING / waiting).log(WEIGHT_PER_LEVEL).clamp(LARGEST_STEPS.0, LARGEST_STEPS.1) as i32;
    // Whoever has started us with `nice` wants us to wait.
    if usual > 0 { now } else { (now + step).max(LEAST_NICE).min(usual) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weight_follows_the_number_of_rivals_and_never_falls_below_the_usual() {
        let settled = |from, usual, rivals: f64| {
            (0..30).fold(from, |now, _| level(now, usual, rivals * WEIGHT_PER_LEVEL.powi(now - usual)))
        };
        assert_eq!([0.0, 1.0, 16.0, 500.0].map(|rivals| settled(0, 0, rivals)), [0, 0, -6, LEAST_NICE]);
        assert_eq!([settled(LEAST_NICE, 0, 0.0), settled(10, 10, 16.0), settled(-18, -18, 16.0)], [0, 10, -18]);
    }
}
