//! Arithmetic on counts: what is hot, what fits, and whether an older layout still suits the program.

use std::ops::Range;

use reopt_rewrite::{BlockCount, FunctionCounts};
use rustc_hash::FxHashMap;

/// The least-run blocks that together do this share of the work are rare.
const RARE_SHARE: f64 = 0.1;
/// A layout serves a program while less than this share of the blocks that it runs suit the layout badly.
pub(crate) const MISFIT_LIMIT: f64 = 0.05;

/// A count of one says only that a block has run at some time.
pub(crate) fn running(counts: &FunctionCounts) -> impl Iterator<Item = &BlockCount> {
    counts.blocks.iter().filter(|block| block.runs > 1)
}

pub(crate) fn block_work(block: &BlockCount) -> f64 {
    block.runs as f64 * (block.range.end - block.range.start) as f64
}

/// The bytes of code that were executed.
pub(crate) fn work(counts: &FunctionCounts) -> f64 {
    running(counts).map(block_work).sum()
}

/// The bytes of original code that a copy would hold.
pub(crate) fn size(counts: &FunctionCounts) -> u64 {
    counts.blocks.iter().map(|block| block.range.end - block.range.start).sum()
}

/// The blocks that do most of the work.
pub(crate) fn common_blocks<'a>(functions: impl Iterator<Item = &'a FunctionCounts>) -> Vec<Range<u64>> {
    let mut blocks: Vec<&BlockCount> = functions.flat_map(running).collect();
    blocks.sort_unstable_by_key(|block| block.runs);
    let mut rare = blocks.iter().copied().map(block_work).sum::<f64>() * RARE_SHARE;
    let least = blocks.iter().find(|block| {
        rare -= block_work(block);
        rare < 0.0
    });
    let least = least.map_or(0, |block| block.runs);
    blocks.iter().filter(|block| block.runs >= least).map(|block| block.range.clone()).collect()
}

/// What a layout assumed: for each hot block, by its end, whether its branch is mostly taken.
#[derive(Default)]
pub(crate) struct Shape(FxHashMap<u64, bool>);

impl Shape {
    pub fn of<'a>(functions: impl Iterator<Item = &'a FunctionCounts>, hot_count: u64) -> Self {
        let hot = by_end(functions).into_iter().filter(|(_, (runs, _))| *runs >= hot_count as f64);
        Self(hot.map(|(end, (runs, taken))| (end, taken * 2.0 > runs)).collect())
    }

    /// The share of the blocks that run which are out of the hot code, or jump where they could fall through.
    pub fn misfit<'a>(&self, functions: impl Iterator<Item = &'a FunctionCounts>) -> f64 {
        let (mut misfit, mut total) = (0.0, 0.0);
        for (end, (runs, taken)) in by_end(functions) {
            total += runs;
            misfit += match self.0.get(&end) {
                None => runs,
                Some(true) => (runs - 2.0 * taken).max(0.0),
                Some(false) => (2.0 * taken - runs).max(0.0),
            };
        }
        (misfit / f64::max(total, 1.0)).min(1.0)
    }
}

/// Runs and taken branches. A function that was instrumented twice has two counts for a block.
fn by_end<'a>(functions: impl Iterator<Item = &'a FunctionCounts>) -> FxHashMap<u64, (f64, f64)> {
    let mut totals = FxHashMap::<u64, (f64, f64)>::default();
    for block in functions.flat_map(running) {
        let total = totals.entry(block.range.end).or_default();
        *total = (total.0 + block.runs as f64, total.1 + block.taken as f64);
    }
    totals
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A loop whose head branches to one of two arms, `taken` times in 1,000 to the second.
    fn diamond(taken: u64) -> FunctionCounts {
        let blocks = [(0..10, 1000, taken), (10..20, 1000 - taken, 0), (20..30, taken, 0)];
        let blocks = blocks.map(|(range, runs, taken)| BlockCount { range, runs, taken });
        FunctionCounts { blocks: blocks.into(), ..FunctionCounts::default() }
    }

    #[test]
    fn a_layout_serves_until_its_branch_clearly_flips_or_a_cold_arm_runs() {
        let misfit = |then, now| Shape::of([&diamond(then)].into_iter(), 10).misfit([&diamond(now)].into_iter());
        let serves = |then, now| misfit(then, now) <= MISFIT_LIMIT;
        assert!(serves(100, 400) && serves(480, 540) && serves(900, 600));
        assert!(!serves(100, 600) && !serves(900, 100));
        assert!(serves(0, 90) && !serves(0, 110));
    }

    #[test]
    fn an_arm_is_rare_below_a_tenth_of_the_work() {
        assert_eq!(common_blocks([&diamond(190)].into_iter()), [10..20, 0..10]);
        assert_eq!(common_blocks([&diamond(210)].into_iter()), [20..30, 10..20, 0..10]);
    }
}
