//! How long a trial goes on, and its verdict.
//!
//! The code goes off and on in pairs of short windows. A series of pairs that looks bad is followed by another at once,
//! which costs nothing if it is right. Code loses only beyond doubt: in two series or more, and with an interval over
//! all of them that excludes a draw.

use std::time::Duration;

use crate::estimate::{MIN_PAIRS, Pair, estimate};
use crate::protocol::{Rigour, Time, Verdict};
use crate::tuning::Tuning;

/// The length of each window in turn, over the mean. They differ so as to keep step with no cycle in the program.
const WINDOWS: [f64; 7] = [0.85, 1.3, 1.0, 0.7, 1.19, 0.81, 1.09];
const MOST_PAIRS: usize = 120;
/// A series may end early after each this many pairs,
const CHECK_PAIRS: usize = 8;
/// if the interval is this narrow, or lies wholly below this.
const NARROW: f64 = 0.03;
const CLEAR_LOSS: f64 = 0.9;
/// In a rough trial the interval is checked after every `MIN_PAIRS`, and this share of the gain will do.
const ROUGH: f64 = 0.25;
/// An estimate below this looks bad.
const DOUBTFUL: f64 = 0.97;
const MOST_SERIES: usize = 4;

pub struct Trial {
    tuning: Tuning,
    rigour: Rigour,
    pairs: Vec<Pair>,
    windows: usize,
    series: usize,
    /// The time and the first pair of this series.
    began: (Time, usize),
    /// The time of this series that has gone into switching.
    excused: Duration,
}

impl Trial {
    pub fn new(tuning: &Tuning, now: Time, rigour: Rigour) -> Self {
        Self {
            tuning: *tuning,
            rigour,
            pairs: Vec::new(),
            windows: 0,
            series: 1,
            began: (now, 0),
            excused: Duration::ZERO,
        }
    }

    /// The CPU time of the next window.
    pub fn next_window(&mut self) -> Duration {
        self.windows += 1;
        self.tuning.trial_window.mul_f64(WINDOWS[(self.windows - 1) % WINDOWS.len()])
    }

    /// Switching many libraries makes a window long, however hard the program works.
    pub fn excuse(&mut self, time: Duration) {
        self.excused += time;
    }

    /// Whether the program is too idle for this trial to end.
    pub fn is_hopeless(&self, now: Time) -> bool {
        now > self.began.0 + self.excused + self.tuning.longest_trial
    }

    /// `used` is the program's CPU time since its round began. `None` asks for another pair.
    pub fn add(&mut self, now: Time, used: Duration, pair: Pair) -> Option<Verdict> {
        self.pairs.push(pair);
        let series = &self.pairs[self.began.1..];
        if !self.is_enough(series, now.saturating_sub(self.began.0), used) {
            return None;
        }
        let looks_bad = estimate(series).is_some_and(|found| found.estimate < DOUBTFUL);
        match estimate(&self.pairs) {
            None => Some(Verdict::Unmeasured),
            Some(speedup) if self.rigour == Rigour::Final && !speedup.may_be_kept() => Some(Verdict::Loses(speedup)),
            Some(speedup) if looks_bad && self.series > 1 && speedup.is_loss() => Some(Verdict::Loses(speedup)),
            Some(speedup) if !looks_bad || self.series == MOST_SERIES => Some(Verdict::Stands(speedup)),
            Some(_) => {
                (self.series, self.began, self.excused) = (self.series + 1, (now, self.pairs.len()), Duration::ZERO);
                None
            }
        }
    }

    fn is_enough(&self, series: &[Pair], lasted: Duration, used: Duration) -> bool {
        let is_rough = self.rigour != Rigour::Full;
        let may_go_on = !is_rough && lasted < self.tuning.long_trial_time && used < self.tuning.round_and_trial;
        let is_over = (lasted >= self.tuning.trial_time && !may_go_on) || series.len() >= MOST_PAIRS;
        let is_clear = || {
            let found = estimate(series)?;
            let rough = if is_rough { (found.estimate - 1.0) * ROUGH } else { 0.0 };
            Some(found.high - found.low < NARROW.max(rough) || found.high < CLEAR_LOSS)
        };
        let is_due = series.len().is_multiple_of(if is_rough { MIN_PAIRS } else { CHECK_PAIRS });
        series.len() >= MIN_PAIRS && (is_over || is_due && is_clear() == Some(true))
    }
}
