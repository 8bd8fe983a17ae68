//! Telling that a program has entered a new phase, and whether it is worth another round.
//!
//! Every program has some samples where its counts said that it seldom runs. A phase has ended when the share of those
//! stays well above what was usual.

use std::collections::VecDeque;
use std::time::Duration;

use crate::estimate::Speedup;
use crate::protocol::Time;
use crate::tuning::Tuning;

/// This share of samples, beyond what was usual, starts a new round.
const PHASE_SHARE: f64 = 0.25;
/// Or a change could never exceed it.
const MOST_USUAL: f64 = 0.6;
/// More counting pays once this share of the samples is in code that could have a copy and has none.
const STRAY_SHARE: f64 = 0.04;
/// A large program's first counts miss much of what it does now and then. So code that gains this much is counted until
/// there are counts for this long, or they bring nothing new.
const PAYING_SPEEDUP: f64 = 1.03;
const ENOUGH_COUNTING: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Drift {
    usual: f64,
    /// Whether each sample was unexpected.
    recent: VecDeque<bool>,
    unusual_since: Option<Time>,
    has_new_loop: bool,
    /// The latest round has put new code in use.
    has_learned: bool,
    /// How long a change must last.
    patience: Duration,
    settled_at: Option<Time>,
    /// The least time from the end of one round to the start of the next.
    rest: Duration,
}

impl Drift {
    /// How many samples a judgement rests on.
    pub const SAMPLES: usize = 200;

    /// After a round, which has put new code in use if `is_new`. `usual` is the share of its samples in rare code.
    pub fn settle(&mut self, tuning: &Tuning, round: std::ops::Range<Time>, is_new: bool, usual: f64) {
        // A round that changes nothing was wasted, and a program that never settles is not worth chasing.
        let rest = match self.settled_at.map(|at| round.start.saturating_sub(at)) {
            Some(lasted) if !is_new || lasted <= self.rest + tuning.rest_step => self.rest * 2 + tuning.rest_step,
            _ => Duration::ZERO,
        };
        self.rest = rest.min(tuning.longest_rest);
        self.go_on(tuning, round, is_new, usual);
    }

    /// The same after a round that only added to the one before, which says nothing about how long phases last.
    pub fn go_on(&mut self, tuning: &Tuning, round: std::ops::Range<Time>, is_new: bool, usual: f64) {
        *self = Self {
            usual: usual.min(MOST_USUAL),
            patience: (round.end.saturating_sub(round.start) / 3).max(tuning.least_patience).min(tuning.most_patience),
            settled_at: Some(round.end),
            rest: self.rest,
            has_learned: is_new,
            ..Self::default()
        };
    }

    /// Takes in whether each new sample was unexpected.
    pub fn note(&mut self, now: Time, samples: impl Iterator<Item = bool>) {
        self.recent.extend(samples);
        self.recent.drain(..self.recent.len().saturating_sub(Self::SAMPLES));
        if self.recent.len() == Self::SAMPLES {
            let share = self.recent.iter().filter(|&&unexpected| unexpected).count() as f64 / Self::SAMPLES as f64;
            // The samples that said what is usual can be from an earlier phase than the counts.
            if share < self.usual - PHASE_SHARE {
                self.usual = share;
            }
            self.unusual_since = (share > self.usual + PHASE_SHARE).then(|| self.unusual_since.unwrap_or(now));
        }
    }

    /// For a loop that has become hot, where there are no samples to go by.
    pub fn note_new_loop(&mut self) {
        self.has_new_loop = true;
    }

    pub fn wants_round(&self, now: Time) -> bool {
        let has_moved = self.has_new_loop || self.unusual_since.is_some_and(|since| now >= since + self.patience);
        has_moved && self.has_rested(now)
    }

    /// Whether to count the same load again, given the share of its samples that has no copy, and if it is a large program,
    /// for how long it has been counted.
    pub fn wants_more(&self, now: Time, strays: f64, counted: Option<Duration>, speedup: Option<Speedup>) -> bool {
        let pays = self.has_learned && speedup.is_some_and(|it| it.cautious() >= PAYING_SPEEDUP);
        let is_thin = pays && counted.is_some_and(|time| time < ENOUGH_COUNTING);
        (strays >= STRAY_SHARE || is_thin) && self.unusual_since.is_none() && self.has_rested(now)
    }

    fn has_rested(&self, now: Time) -> bool {
        self.settled_at.is_some_and(|at| now >= at + self.rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_back_off_while_they_change_nothing_or_phases_are_brief() {
        let next = |rest, lasted, is_new| {
            let mut drift = Drift { rest: Duration::from_secs(rest), settled_at: Some(Time::ZERO), ..Drift::default() };
            drift.settle(&Tuning::default(), Time::from_secs(lasted)..Time::from_secs(lasted + 1), is_new, 0.0);
            drift.rest.as_secs()
        };
        assert_eq!([next(0, 60, false), next(2, 60, false), next(500, 999, false)], [2, 6, 600]);
        assert_eq!([next(6, 7, true), next(6, 9, true)], [14, 0]);
    }
}
