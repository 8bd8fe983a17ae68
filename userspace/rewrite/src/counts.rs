//! How often one function's code ran, by address, so that the counts outlive any one way of cutting it into blocks.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::function::{Block, Function};
use crate::loops::LoopCounts;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockCount {
    pub range: Range<u64>,
    pub runs: u64,
    /// How often the conditional branch that ends it was taken.
    pub taken: u64,
}

#[derive(Clone, Debug, Default)]
pub struct FunctionCounts {
    /// Ranges may overlap; their counts then add up.
    pub blocks: Vec<BlockCount>,
    /// For each indirect call or jump, by its address: its targets and their counts.
    pub targets: FxHashMap<u64, Vec<(u64, u64)>>,
    /// The paths through its hot loops.
    pub loops: Vec<LoopCounts>,
}

impl FunctionCounts {
    /// The counts of each of the function's blocks.
    pub fn per_block(&self, function: &Function) -> Vec<BlockCount> {
        let zero = |block: &Block| BlockCount { range: block.start..block.end, runs: 0, taken: 0 };
        let mut totals: Vec<BlockCount> = function.blocks.iter().map(zero).collect();
        for counted in &self.blocks {
            let Some((mut index, _)) = function.locate(counted.range.start) else { continue };
            loop {
                let (total, block) = (&mut totals[index], &function.blocks[index]);
                total.runs = total.runs.saturating_add(counted.runs);
                if block.end == counted.range.end {
                    total.taken = total.taken.saturating_add(counted.taken).min(total.runs);
                }
                match function.block_index(block.end) {
                    Some(next) if block.end < counted.range.end => index = next,
                    _ => break,
                }
            }
        }
        totals
    }

    /// The targets of the indirect transfer at `site`, most frequent first.
    pub fn ranked_targets(&self, site: u64) -> Vec<(u64, u64)> {
        let mut targets = self.targets.get(&site).cloned().unwrap_or_default();
        targets.sort_unstable_by_key(|&(target, count)| (std::cmp::Reverse(count), target));
        targets
    }
}
