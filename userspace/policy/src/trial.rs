//! How long a trial goes on, and its verdict.
//!
//! The code goes off and on in pairs of short windows. A series of pairs that looks bad is followed by another at once,
//! which costs nothing if it is right. Code loses in two series or more with an interval over all of them that excludes a
//! draw, or if it still looks bad after the last series.
//! Code that looks good stays on for a long rest between pairs.

use std::time::Duration;

use crate::budget::Haste;
use crate::estimate::{MIN_PAIRS, Pair, Speedup, estimate};
use crate::protocol::{Rigour, Time, Verdict};
use crate::tuning::Tuning;

/// The length of each window in turn, over the mean. They differ so as to keep step with no cycle in the program.
const WINDOWS: [f64; 7] = [0.85, 1.3, 1.0, 0.7, 1.19, 0.81, 1.09];
const MOST_PAIRS: usize = 120;
/// So many pairs come with no rest. After them, code that looks this good is off for one part of the time in so many.
const FIRST_PAIRS: usize = 6;
const PROMISING: f64 = 1.02;
const PARTS: u32 = 20;
/// A series ends early if the interval is precise, or lies wholly below this.
const CLEAR_LOSS: f64 = 0.92;
/// A series that looks bad is not given longer than this many pairs.
const DOUBTFUL_PAIRS: usize = 16;
/// An estimate below this looks bad.
const DOUBTFUL: f64 = 0.97;
const MOST_SERIES: usize = 4;

pub struct Trial {
    tuning: Tuning,
    rigour: Rigour,
    pairs: Vec<Pair>,
    /// So many of them are from earlier trials.
    inherited: usize,
    windows: usize,
    /// From all pairs so far.
    estimate: Option<f64>,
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
            inherited: 0,
            windows: 0,
            estimate: None,
            series: 1,
            began: (now, 0),
            excused: Duration::ZERO,
        }
    }

    /// Goes on from the trial before, of the same code on the same load, if that has left a wide interval.
    pub fn after(self, mut earlier: Self) -> Self {
        if estimate(&earlier.pairs).is_none_or(|found| found.is_precise()) {
            return self;
        }
        earlier.pairs.drain(..earlier.pairs.len().saturating_sub(MOST_PAIRS));
        let inherited = earlier.pairs.len();
        Self { pairs: earlier.pairs, inherited, estimate: earlier.estimate, began: (self.began.0, inherited), ..self }
    }

    /// The CPU time of the next window.
    pub fn next_window(&mut self) -> Duration {
        self.windows += 1;
        self.tuning.trial_window.mul_f64(WINDOWS[(self.windows - 1) % WINDOWS.len()])
    }

    /// The time for which the code stays on before the next pair, given how long it was off in the last.
    pub fn rest(&self, off: Duration) -> Duration {
        let is_promising = self.pairs.len() >= FIRST_PAIRS && self.estimate.is_some_and(|it| it >= PROMISING);
        let rests = is_promising && self.rigour != Rigour::Awaited;
        if rests { (off * (PARTS - 2)).min(self.tuning.trial_time) } else { Duration::ZERO }
    }

    pub fn haste(&self) -> Haste {
        let is_known = self.pairs.len() >= FIRST_PAIRS && self.estimate.is_some_and(|it| it >= DOUBTFUL);
        if is_known && self.rigour == Rigour::Full { Haste::Leisurely } else { Haste::Urgent }
    }

    /// Switching many libraries makes a window long, however hard the program works.
    pub fn excuse(&mut self, time: Duration) {
        self.excused += time;
    }

    /// Whether the program is too idle for this trial to end.
    pub fn is_hopeless(&self, now: Time) -> bool {
        now > self.began.0 + self.excused + self.tuning.longest_trial
    }

    /// `None` asks for another pair.
    pub fn add(&mut self, now: Time, pair: Pair) -> Option<Verdict> {
        self.pairs.push(pair);
        self.estimate = estimate(&self.pairs).map(|found| found.estimate);
        let series = &self.pairs[self.began.1..];
        if !self.is_enough(series, now.saturating_sub(self.began.0)) {
            return None;
        }
        let looks_bad = estimate(series).is_some_and(|found| found.estimate < DOUBTFUL);
        // Old gains must not hide a new loss.
        if looks_bad {
            self.pairs.drain(..std::mem::take(&mut self.inherited));
        }
        match estimate(&self.pairs) {
            None => Some(Verdict::Unmeasured),
            Some(speedup) if self.rigour == Rigour::Final && !speedup.may_be_kept() => Some(Verdict::Loses(speedup)),
            Some(speedup) if looks_bad && self.series > 1 && speedup.is_loss() => Some(Verdict::Loses(speedup)),
            Some(speedup) if self.series == MOST_SERIES && speedup.estimate < DOUBTFUL => Some(Verdict::Loses(speedup)),
            Some(speedup) if self.series == MOST_SERIES || !(looks_bad || speedup.estimate < DOUBTFUL) => {
                Some(Verdict::Stands(speedup))
            }
            Some(_) => {
                (self.series, self.began, self.excused) = (self.series + 1, (now, self.pairs.len()), Duration::ZERO);
                None
            }
        }
    }

    fn is_enough(&self, series: &[Pair], lasted: Duration) -> bool {
        let is_clear = |found: Speedup| {
            let is_rough = self.rigour == Rigour::Rough && (found.is_win() || series.len() >= FIRST_PAIRS);
            let is_doubtful = found.estimate < DOUBTFUL && series.len() >= DOUBTFUL_PAIRS;
            let is_proof = self.rigour == Rigour::Awaited && found.is_win() && series.len() >= FIRST_PAIRS;
            found.is_precise()
                || is_rough
                || is_proof
                || found.high < CLEAR_LOSS
                || (is_doubtful && self.rigour != Rigour::Final)
        };
        let is_over = lasted >= self.tuning.trial_time || series.len() >= MOST_PAIRS;
        series.len() >= MIN_PAIRS && (is_over || estimate(series).is_some_and(is_clear))
    }
}
