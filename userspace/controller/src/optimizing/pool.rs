//! All that has been counted in a process, as one profile. Each round adds to it, and old counts fade slowly.
//!
//! Counts are averages for one second of instrumented running, so that rounds of any length can be added.

use std::collections::BTreeMap;
use std::time::Duration;

use reopt_policy::Time;
use reopt_rewrite::{BlockCount, FunctionCounts};

use crate::counting::profiler::Counts;
use crate::counting::survey::FEW_BLOCKS;
use crate::optimizing::heat::{self, Shape};
use crate::optimizing::optimizer;

/// A new load gets the first of these shares of the pool that gives a layout which suits it, or more if it has earned that.
const NEW_LOAD_SHARES: [f64; 3] = [0.2, 0.5, 0.8];
/// A function is forgotten once the rounds in which it ran weigh less than this.
const LEAST_PRESENCE: f64 = 0.01;
/// Counts of a shorter time are not scaled up any further.
const LEAST_TIME: Duration = Duration::from_millis(10);

/// One round's counts.
#[derive(Clone, Copy)]
pub(crate) struct Fresh<'a> {
    pub counts: &'a [Counts],
    /// How long the process ran instrumented for them.
    pub time: Duration,
    /// The round before was on another load.
    pub is_new_load: bool,
}

#[derive(Default)]
pub(crate) struct Pool {
    /// In the order of their addresses.
    functions: Vec<Counts>,
    /// For each, what is left of the weight that it had when it last ran.
    presence: Vec<f64>,
    /// The seconds of counting that it stands for, as of when it was last added to.
    weight: (f64, Time),
}

impl Pool {
    pub fn functions(&self) -> &[Counts] {
        &self.functions
    }

    /// For how long its program has been counted. `None` for a small one, which one round counts well enough.
    pub fn counted_time(&self) -> Option<Duration> {
        let blocks: usize = self.functions.iter().map(|function| function.counts.blocks.len()).sum();
        (blocks > FEW_BLOCKS).then(|| Duration::try_from_secs_f64(self.weight.0).unwrap_or(Duration::MAX))
    }

    pub fn add(&mut self, now: Time, half_life: Duration, fresh: Fresh) {
        let fading = 0.5f64.powf(now.saturating_sub(self.weight.1).div_duration_f64(half_life));
        let seconds = fresh.time.max(LEAST_TIME).as_secs_f64();
        let weight = self.weight.0 * fading + seconds;
        let least = if fresh.is_new_load && !self.functions.is_empty() { &NEW_LOAD_SHARES[..] } else { &[0.0] };
        let mut mixed = Self::default();
        for (tried, least) in (1..).zip(least) {
            let share = least.max(seconds / weight);
            mixed = self.mixed(fading, 1.0 - share, fresh.counts, share / seconds);
            if *least == 0.0 || tried == NEW_LOAD_SHARES.len() || mixed.misfit(fresh.counts) <= heat::MISFIT_LIMIT {
                break;
            }
        }
        *self = Self { weight: (weight, now), ..mixed };
    }

    fn misfit(&self, counts: &[Counts]) -> f64 {
        let shape = Shape::of(self.functions.iter().map(|it| &it.counts), optimizer::hot_count(&self.functions));
        shape.misfit(counts.iter().map(|it| &it.counts))
    }

    fn mixed(&self, fading: f64, old_scale: f64, fresh: &[Counts], fresh_scale: f64) -> Self {
        let mut all = BTreeMap::<u64, (f64, Vec<(&Counts, f64)>)>::new();
        for (function, presence) in self.functions.iter().zip(&self.presence) {
            all.insert(function.start, (presence * fading, vec![(function, old_scale)]));
        }
        for function in fresh.iter().filter(|function| !function.counts.blocks.is_empty()) {
            let (presence, parts) = all.entry(function.start).or_insert((1.0, Vec::new()));
            *presence = if heat::work(&function.counts) > 0.0 { 1.0 } else { *presence };
            parts.push((function, fresh_scale));
        }
        let present = all.into_iter().filter(|(_, (presence, _))| *presence >= LEAST_PRESENCE);
        let (functions, presence) = present.map(|(start, (presence, parts))| (sum(start, &parts), presence)).unzip();
        Self { functions, presence, weight: self.weight }
    }
}

/// Each part is multiplied by its scale. What has run keeps a count, and the last part that has loops gives them.
fn sum(start: u64, parts: &[(&Counts, f64)]) -> Counts {
    let (mut blocks, mut targets) = (BTreeMap::<(u64, u64), (f64, f64)>::new(), BTreeMap::<(u64, u64), f64>::new());
    for &(Counts { counts, .. }, scale) in parts {
        for BlockCount { range, runs, taken } in &counts.blocks {
            // A count of one only says that it has run, and which way.
            let scale = if *runs > 1 { scale } else { f64::EPSILON };
            let total = blocks.entry((range.start, range.end)).or_default();
            *total = (total.0 + *runs as f64 * scale, total.1 + *taken as f64 * scale);
        }
        for (&site, found) in &counts.targets {
            found.iter().for_each(|&(to, count)| *targets.entry((site, to)).or_default() += count as f64 * scale);
        }
    }
    let block = |((start, end), (runs, taken)): ((u64, u64), (f64, f64))| {
        let whole = runs.round().max(1.0);
        BlockCount { range: start..end, runs: whole as u64, taken: (taken / runs * whole).round() as u64 }
    };
    let mut counts = FunctionCounts { blocks: blocks.into_iter().map(block).collect(), ..FunctionCounts::default() };
    for ((site, to), count) in targets {
        counts.targets.entry(site).or_default().push((to, count.round().max(1.0) as u64));
    }
    let loops = parts.iter().rev().map(|(part, _)| &part.counts.loops).find(|loops| !loops.is_empty());
    counts.loops = loops.cloned().unwrap_or_default();
    let mut entries: Vec<u64> = parts.iter().flat_map(|(part, _)| &part.entries).copied().collect();
    entries.sort_unstable();
    entries.dedup();
    Counts { start, entries, counts }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const SECOND: Duration = Duration::from_secs(1);

    /// A function whose first block branches to one of two arms, `taken` times in 1,000 to the second.
    fn diamond(start: u64, taken: u64) -> Counts {
        let blocks = [(0, 1000, taken), (10, 1000 - taken, 0), (20, taken, 0)].into_iter().filter(|it| it.1 > 0);
        let blocks = blocks.map(|(at, runs, taken)| BlockCount { range: start + at..start + at + 10, runs, taken });
        Counts { start, entries: Vec::new(), counts: FunctionCounts { blocks: blocks.collect(), ..Default::default() } }
    }

    fn add(pool: &mut Pool, now: Time, function: Counts, time: Duration, is_new_load: bool) -> Vec<(u64, u64)> {
        pool.add(now, HOUR, Fresh { counts: &[function], time, is_new_load });
        pool.functions.iter().flat_map(|it| &it.counts.blocks).map(|block| (block.runs, block.taken)).collect()
    }

    #[test]
    fn rounds_on_one_load_weigh_as_long_as_they_counted() {
        let mut pool = Pool::default();
        assert_eq!(add(&mut pool, Time::ZERO, diamond(0, 0), SECOND / 2, true), [(2000, 0); 2]);
        let counts = add(&mut pool, Time::ZERO, diamond(0, 1000), SECOND * 3 / 2, false);
        assert_eq!(counts, [(1000, 500), (500, 0), (500, 0)]);
    }

    #[test]
    fn a_new_load_takes_little_from_the_old_unless_they_disagree() {
        let old = || {
            let mut pool = Pool::default();
            add(&mut pool, Time::ZERO, diamond(0, 0), SECOND, true);
            pool.weight.0 = 100.0;
            pool
        };
        assert_eq!(
            add(&mut old(), Time::ZERO, diamond(100, 0), SECOND, true),
            [(800, 0), (800, 0), (200, 0), (200, 0)]
        );
        assert_eq!(add(&mut old(), Time::ZERO, diamond(0, 1000), SECOND, true), [(1000, 800), (200, 0), (800, 0)]);
    }

    #[test]
    fn a_function_that_no_longer_runs_is_kept_for_hours_and_then_forgotten() {
        let mut pool = Pool::default();
        add(&mut pool, Time::ZERO, diamond(0, 0), SECOND, true);
        let kept = [1, 6, 7].map(|hours| add(&mut pool, HOUR * hours, diamond(100, 0), SECOND, false).len() / 2);
        assert_eq!(kept, [2, 2, 1]);
    }
}
