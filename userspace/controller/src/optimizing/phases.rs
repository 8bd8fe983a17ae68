//! Sorting samples into those that the counts expected and those that they did not.
//!
//! A sample is *unexpected* if the counts said that its block seldom or never runs, or if it is in original code that
//! has a copy. The policy's `Drift` tells from them when the program has entered a new phase.

use std::collections::VecDeque;
use std::ops::Range;

use reopt_process::Sample;
use rustc_hash::FxHashSet;

use crate::counting::hot_code::HotCode;
use crate::optimizing::layouts::Layouts;
use crate::patching::target::Target;
use reopt_policy::{Drift, Speedup, Time};

/// The share in the cache is of this many samples, and is not given for fewer than this.
const KEPT_SAMPLES: usize = 2000;
const FEWEST_SAMPLES: usize = 20;
/// And that of strays of this many.
const STRAY_SAMPLES: usize = 500;

#[derive(Clone, Copy)]
struct Spot {
    in_cache: bool,
    unexpected: bool,
    /// It is in code that could have a copy and has none.
    is_stray: bool,
    /// The start of its function, if that may be copied.
    function: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Phases {
    /// The common blocks of the phases that the live layouts are known to serve. Sorted and apart.
    common: Vec<Range<u64>>,
    /// Functions that a round has failed to keep in the cache, and trigger sites that a round has looked at.
    given_up: FxHashSet<u64>,
    tried_sites: FxHashSet<u64>,
    recent: VecDeque<Spot>,
    pub drift: Drift,
}

/// What a round has found.
pub(crate) struct Finding<'a> {
    pub began: Time,
    pub hot: &'a HotCode,
    pub common: Vec<Range<u64>>,
    /// Whether other layouts are live than before.
    pub changed: bool,
    /// It has only added to the round before.
    pub is_sequel: bool,
}

impl Phases {
    pub fn learn(&mut self, target: &Target, layouts: &Layouts, finding: Finding) {
        let Finding { began, hot, mut common, changed, is_sequel } = finding;
        if !changed || is_sequel {
            common.append(&mut self.common);
        }
        if changed {
            self.given_up.clear();
            self.tried_sites.clear();
        } else {
            let sampled: FxHashSet<u64> = hot.samples.iter().filter_map(|s| copyable(target, s.ip)).collect();
            let strays = self.recent.iter().rev().take(Drift::SAMPLES).filter(|spot| spot.unexpected && !spot.in_cache);
            self.given_up.extend(strays.filter_map(|spot| spot.function).filter(|start| sampled.contains(start)));
        }
        self.common = merged(common);
        self.tried_sites.extend(&hot.trigger_sites);
        let rare = hot.samples.iter().filter(|sample| self.matters(copyable(target, sample.ip)));
        let rare = rare.filter(|sample| !self.is_common(layouts.origin(sample.ip).unwrap_or(sample.ip))).count();
        let (round, usual) = (began..target.now(), rare as f64 / hot.samples.len().max(1) as f64);
        match is_sequel {
            true => self.drift.go_on(&target.tuning, round, changed, usual),
            false => self.drift.settle(&target.tuning, round, changed, usual),
        }
        self.recent.clear();
    }

    fn is_common(&self, at: u64) -> bool {
        self.common.get(self.common.partition_point(|block| block.end <= at)).is_some_and(|block| block.start <= at)
    }

    fn matters(&self, function: Option<u64>) -> bool {
        function.is_some_and(|start| !self.given_up.contains(&start))
    }

    /// For samples that were taken while the layouts were on.
    pub fn note(&mut self, target: &Target, layouts: &Layouts, samples: &[Sample]) {
        for sample in samples {
            let (in_cache, at) = (layouts.contains(sample.ip), layouts.origin(sample.ip).unwrap_or(sample.ip));
            let function = copyable(target, at);
            let unexpected = match in_cache {
                true => !self.is_common(at),
                false => self.matters(function) && (!self.is_common(at) || layouts.way_in(at).is_some()),
            };
            let is_stray = !in_cache && self.matters(function) && layouts.way_in(at).is_none();
            self.recent.push_back(Spot { in_cache, unexpected, is_stray, function });
        }
        self.drift
            .note(target.now(), self.recent.range(self.recent.len() - samples.len()..).map(|spot| spot.unexpected));
        self.recent.drain(..self.recent.len().saturating_sub(KEPT_SAMPLES));
    }

    /// For a trigger site that has become hot, where there are no samples to go by. Returns whether it is a new one.
    pub fn note_trigger(&mut self, layouts: &Layouts, site: u64) -> bool {
        let is_new = layouts.way_in(site).is_none() && !self.tried_sites.contains(&site);
        if is_new {
            self.drift.note_new_loop();
        }
        is_new
    }

    /// Whether more counting of the same load would pay.
    pub fn has_strayed(&self, now: Time, layouts: &Layouts, speedup: Option<Speedup>) -> bool {
        // The latest may be the start of a new load, which is another matter.
        let earlier = self.recent.iter().rev().skip(Drift::SAMPLES).take(STRAY_SAMPLES);
        // A round costs as much where most of the time is in code that cannot be copied, and gains little.
        let is_mostly_copyable = earlier.clone().filter(|spot| spot.function.is_some()).count() * 2 > STRAY_SAMPLES;
        let strays = earlier.filter(|spot| spot.is_stray && is_mostly_copyable).count();
        let (strays, counted) = (strays as f64 / STRAY_SAMPLES as f64, layouts.pool.counted_time());
        self.recent.len() >= Drift::SAMPLES + STRAY_SAMPLES && self.drift.wants_more(now, strays, counted, speedup)
    }

    pub fn share_in_cache(&self) -> Option<f64> {
        let inside = self.recent.iter().filter(|spot| spot.in_cache).count();
        (self.recent.len() >= FEWEST_SAMPLES).then(|| inside as f64 / self.recent.len() as f64)
    }
}

fn copyable(target: &Target, at: u64) -> Option<u64> {
    let start = target.modules.function_at(at).ok()?.start;
    (!target.skipped.contains_key(&start)).then_some(start)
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
    fn blocks_that_touch_or_overlap_become_one_range() {
        assert_eq!(merged(vec![20..30, 0..10, 2..4, 10..15]), [0..15, 20..30]);
    }
}
