//! Which loops are hot: those whose triggers said so, and those whose back-edges the counts show to be.

use std::cmp::Reverse;
use std::sync::Arc;

use reopt_rewrite::loops::{Flow, Lead, Region, RegionBlock};
use reopt_rewrite::{BlockCount, Exit, Function, FunctionCounts};

use crate::counting::profiler::Counts;
use crate::patching::target::Target;

/// Without a trigger, a loop is hot if its iterations are this share of all the code that ran.
const HOT_SHARE: f64 = 0.002;
/// Finding a region can take a search of its whole function.
const MAX_PER_FUNCTION: usize = 64;

#[derive(Clone)]
pub(crate) struct HotLoop {
    pub function: Arc<Function>,
    pub region: Region,
    /// Of all the code that ran, in bytes.
    pub share: f64,
    /// The trigger call that reported it.
    pub trigger: Option<u64>,
}

/// Hottest first.
pub(super) fn find(target: &mut Target, counts: &[Counts], trigger_sites: &[u64]) -> Vec<HotLoop> {
    let heat = |counts: &FunctionCounts| counts.blocks.iter().map(|block| heat(block, u64::MAX)).sum::<f64>();
    let total = counts.iter().map(|function| heat(&function.counts)).sum::<f64>().max(1.0);
    let functions = trigger_sites.iter().filter_map(|&site| target.modules.function_at(site).ok());
    let triggered: Vec<u64> = functions.map(|function| function.start).collect();
    let mut found = Vec::new();
    for Counts { start, entries, counts } in counts {
        if heat(counts) < total * HOT_SHARE && !triggered.contains(start) {
            continue;
        }
        let Ok(function) = target.code().copyable(*start, entries).map(Arc::new) else { continue };
        let (flow, blocks) = (Flow::of(&function, counts), counts.per_block(&function));
        let mut headers: Vec<usize> = flow.headers().filter(|&header| blocks[header].runs > 0).collect();
        headers.sort_by_key(|&header| Reverse(blocks[header].runs));
        for region in headers.into_iter().take(MAX_PER_FUNCTION).map(|header| flow.region(header)) {
            let back = region.blocks.iter().map(|block| back_edges(&function, counts, block, &blocks[block.index]));
            let iterations = back.fold(0, u64::saturating_add);
            let share = region.blocks.iter().map(|b| self::heat(&blocks[b.index], iterations)).sum::<f64>() / total;
            let trigger = trigger_sites.iter().copied().find(|&site| function.contains(site) && region.contains(site));
            if share >= HOT_SHARE || trigger.is_some() {
                found.push(HotLoop { function: function.clone(), region, share, trigger });
            }
        }
    }
    found.sort_by(|a, b| b.share.total_cmp(&a.share));
    found
}

/// The bytes executed in no more than `most` runs.
fn heat(block: &BlockCount, most: u64) -> f64 {
    block.runs.min(most) as f64 * (block.range.end - block.range.start) as f64
}

/// How often a block was left by a back-edge.
fn back_edges(function: &Function, counts: &FunctionCounts, member: &RegionBlock, counted: &BlockCount) -> u64 {
    let block = &function.blocks[member.index];
    let back = member.edges.iter().enumerate().filter(|(_, edge)| edge.lead == Lead::Back);
    let along = back.map(|(position, edge)| match block.exit {
        Exit::IndirectJump => {
            let mut targets = counts.targets.get(&function.last(block).at).into_iter().flatten();
            targets.find(|(target, _)| *target == edge.to).map_or(0, |(_, count)| *count)
        }
        _ if position == 1 => counted.taken,
        _ => counted.runs.saturating_sub(counted.taken),
    });
    along.fold(0, u64::saturating_add)
}
