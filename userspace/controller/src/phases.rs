//! Telling from samples that the program has moved on: to other code, or to other paths through the same code.
//!
//! A sample is *unexpected* if the counts said that its block seldom or never runs, or if it is in original code that
//! has a copy. Every program has some. A phase has ended when their share stays well above what was usual.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_process::Sample;
use rustc_hash::FxHashSet;

use crate::pace::Pace;
use crate::subject::Subject;
use crate::survey::HotCode;
use crate::traces::Traces;

/// How many samples a judgement rests on.
const RECENT_SAMPLES: usize = 200;
/// This share of samples, beyond what was usual, starts a new round.
const PHASE_SHARE: f64 = 0.25;
/// Or a change could never exceed it.
const MOST_USUAL: f64 = 0.6;
/// How long a change must last: a third of what a round takes, within these bounds.
const PATIENCE: Range<Duration> = Duration::from_millis(400)..Duration::from_secs(5);
const REST_STEP: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Spot {
    in_cache: bool,
    unexpected: bool,
    /// The start of its function, if that may be copied.
    function: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Phases {
    /// The common blocks of the phases that the live traces are known to serve. Sorted and apart.
    common: Vec<Range<u64>>,
    /// Functions that a round has failed to keep in the cache, and trigger sites that a round has looked at.
    given_up: FxHashSet<u64>,
    tried_sites: FxHashSet<u64>,
    usual: f64,
    recent: VecDeque<Spot>,
    unusual_since: Option<Instant>,
    new_loop: bool,
    patience: Duration,
    settled_at: Option<Instant>,
    /// The least time from the end of one round to the start of the next.
    rest: Duration,
}

/// What a round has found.
pub(crate) struct Finding<'a> {
    pub began: Instant,
    pub hot: &'a HotCode,
    pub common: Vec<Range<u64>>,
    /// Whether other traces are live than before.
    pub changed: bool,
}

impl Phases {
    pub fn learn(&mut self, subject: &Subject, traces: &Traces, Finding { began, hot, mut common, changed }: Finding) {
        let pace = subject.tracee.pace;
        if changed {
            self.given_up.clear();
            self.tried_sites.clear();
        } else {
            common.append(&mut self.common);
            let sampled: FxHashSet<u64> = hot.samples.iter().filter_map(|s| copyable(subject, s.ip)).collect();
            let strays = self.recent.iter().rev().take(RECENT_SAMPLES).filter(|spot| spot.unexpected && !spot.in_cache);
            self.given_up.extend(strays.filter_map(|spot| spot.function).filter(|start| sampled.contains(start)));
        }
        self.common = merged(common);
        self.tried_sites.extend(&hot.trigger_sites);
        let rare = hot.samples.iter().filter(|sample| self.matters(copyable(subject, sample.ip)));
        let rare = rare.filter(|sample| !self.is_common(traces.origin(sample.ip).unwrap_or(sample.ip))).count();
        self.usual = (rare as f64 / hot.samples.len().max(1) as f64).min(MOST_USUAL);
        if let Some(settled_at) = self.settled_at {
            let lasted = began.saturating_duration_since(settled_at);
            self.rest = if pace == Pace::Hurried { Duration::ZERO } else { next_rest(self.rest, lasted, changed) };
        }
        self.patience = pace.time((began.elapsed() / 3).clamp(PATIENCE.start, PATIENCE.end));
        (self.settled_at, self.unusual_since, self.new_loop) = (Some(Instant::now()), None, false);
        self.recent.clear();
    }

    fn is_common(&self, at: u64) -> bool {
        self.common.get(self.common.partition_point(|block| block.end <= at)).is_some_and(|block| block.start <= at)
    }

    fn matters(&self, function: Option<u64>) -> bool {
        function.is_some_and(|start| !self.given_up.contains(&start))
    }

    /// For samples that were taken while the traces were on.
    pub fn note(&mut self, subject: &Subject, traces: &Traces, samples: &[Sample]) {
        for sample in samples {
            let (in_cache, at) = (traces.contains(sample.ip), traces.origin(sample.ip).unwrap_or(sample.ip));
            let function = copyable(subject, at);
            let unexpected = match in_cache {
                true => !self.is_common(at),
                false => self.matters(function) && (!self.is_common(at) || traces.way_in(at).is_some()),
            };
            self.recent.push_back(Spot { in_cache, unexpected, function });
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_SAMPLES * 10));
        let window = subject.tracee.pace.repeats(RECENT_SAMPLES);
        if self.recent.len() >= window {
            let unexpected = self.recent.iter().rev().take(window).filter(|spot| spot.unexpected).count();
            let share = unexpected as f64 / window as f64;
            // The samples that said what is usual can be from an earlier phase than the counts.
            if share < self.usual - PHASE_SHARE {
                self.usual = share;
            }
            let unusual = share > self.usual + PHASE_SHARE;
            self.unusual_since = unusual.then(|| self.unusual_since.unwrap_or_else(Instant::now));
        }
    }

    /// For a trigger site that has become hot, where there are no samples to go by. Returns whether it is a new one.
    pub fn note_trigger(&mut self, traces: &Traces, site: u64) -> bool {
        let is_new = traces.way_in(site).is_none() && !self.tried_sites.contains(&site);
        self.new_loop |= is_new;
        is_new
    }

    pub fn wants_round(&self) -> bool {
        let moved = self.new_loop || self.unusual_since.is_some_and(|since| since.elapsed() >= self.patience);
        moved && self.settled_at.is_some_and(|at| at.elapsed() >= self.rest)
    }

    pub fn share_in_cache(&self) -> Option<f64> {
        let inside = self.recent.iter().filter(|spot| spot.in_cache).count();
        (!self.recent.is_empty()).then(|| inside as f64 / self.recent.len() as f64)
    }
}

fn copyable(subject: &Subject, at: u64) -> Option<u64> {
    let start = subject.modules.function_at(at).ok()?.start;
    (!subject.skipped.contains_key(&start)).then_some(start)
}

/// A round that changes nothing was wasted, and a program that never settles is not worth chasing.
fn next_rest(rest: Duration, lasted: Duration, changed: bool) -> Duration {
    if changed && lasted > rest + REST_STEP { Duration::ZERO } else { (rest * 2 + REST_STEP).min(LONGEST_REST) }
}

fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_back_off_while_they_change_nothing_or_phases_are_brief() {
        let next = |rest, lasted, changed| next_rest(Duration::from_secs(rest), Duration::from_secs(lasted), changed);
        assert_eq!([next(0, 60, false), next(2, 60, false), next(500, 999, false)].map(|d| d.as_secs()), [2, 6, 600]);
        assert_eq!([next(6, 7, true), next(6, 9, true)].map(|rest| rest.as_secs()), [14, 0]);
    }

    #[test]
    fn blocks_that_touch_or_overlap_become_one_range() {
        assert_eq!(merged(vec![20..30, 0..10, 2..4, 10..15]), [0..15, 20..30]);
    }
}
