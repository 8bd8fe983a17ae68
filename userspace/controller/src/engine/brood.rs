//! Telling whether a parent's work is done by forks that end too soon to be members, as in a server that forks for each
//! connection. It is then sampled, counted and tried together with them.

use std::time::{Duration, Instant};

use reopt_process::{Process, Stopwatch};

/// The share of a CPU that they must use, in so many periods in a row. One wave of lasting children fills only one.
const LEAST_LOAD: f64 = 0.1;
const LEAST_PERIODS: usize = 2;

#[derive(Default)]
pub(super) struct Brood {
    /// Covers the forks that have been born since then.
    stopwatch: Option<(Stopwatch, Instant)>,
    busy_periods: usize,
    /// There has been no stopwatch before this one.
    is_first: bool,
}

impl Brood {
    /// Returns the CPU time of those that were born since the last call, if it works in them.
    pub fn measure(&mut self, parent: &Process, has_young: bool) -> Duration {
        let theirs = |(stopwatch, began): (Stopwatch, Instant)| {
            let used = stopwatch.read().saturating_sub(parent.cpu_time().ok()?);
            Some(used).filter(|used| used.div_duration_f64(began.elapsed()) >= LEAST_LOAD)
        };
        self.is_first = self.stopwatch.is_none();
        let used = self.stopwatch.take().and_then(theirs);
        self.busy_periods = if used.is_some() { self.busy_periods.saturating_add(1) } else { 0 };
        if (has_young || used.is_some()) && parent.threads().is_ok_and(|threads| threads.len() == 1) {
            self.stopwatch = Stopwatch::with_forks(parent).ok().map(|stopwatch| (stopwatch, Instant::now()));
        }
        used.filter(|_| self.is_at_work()).unwrap_or_default()
    }

    /// Whether the next periods will tell.
    pub fn is_undecided(&self) -> bool {
        self.stopwatch.is_some() && (self.is_first || (1..LEAST_PERIODS).contains(&self.busy_periods))
    }

    pub fn is_at_work(&self) -> bool {
        self.busy_periods >= LEAST_PERIODS
    }
}
