//! Where threads that are in the original code should cross into the optimized copy.

use std::ops::Range;

use super::graph::Graph;
use crate::sites::{Door, Search};
use crate::{Block, Insn};

/// The instructions to patch, in order: at each function's start, each indirect jump's target, each loop's head,
/// after each call that runs in the original, and where a cold exit comes back to code that has a copy.
/// Also returns those of them that are calls in loops. Leading only their callees to copies would leave the loop outside.
pub(super) fn sites(graph: &Graph) -> (Vec<u64>, Vec<u64>) {
    let (mut sites, mut looped_calls) = (Vec::new(), Vec::new());
    for unit in graph.units {
        let function = &unit.function;
        let ran = |index: usize| graph.copies.contains_key(&function.blocks[index].start);
        let blocks = function.blocks.iter().enumerate().filter(|(index, _)| ran(*index));
        let back = |block: &Block| block.jump_target().filter(|&to| to < block.end).map(|to| to..block.end);
        let loops: Vec<Range<u64>> = blocks.filter_map(|(_, block)| back(block)).collect();
        let is_looped = |insn: &Insn| insn.door == Some(Door::Call) && loops.iter().any(|it| it.contains(&insn.at));
        let leads_in = |insn: &Insn| {
            !matches!(insn.door, Some(Door::Branch | Door::Call))
                || graph.copies.contains_key(&function.instruction(insn).near_branch_target())
                || is_looped(insn)
        };
        let search = Search { usable: &ran, acceptable: &leads_in, passes_calls: true };
        let (heads, returns) = (loops.iter().map(|it| it.start), function.original_calls.iter().map(|call| call.end));
        let entries = [function.start()].into_iter().chain(function.jump_targets.iter().copied());
        let needed = entries.chain(heads).chain(returns).flat_map(|entry| search.on_each_path(function, entry));
        for site in needed.chain(unit.rejoins.iter().flat_map(|&at| search.nearby(function, at))) {
            sites.push(site.insn.at);
            looped_calls.extend(is_looped(&site.insn).then_some(site.insn.at));
        }
    }
    looped_calls.sort_unstable();
    looped_calls.dedup();
    sites.sort_unstable();
    sites.dedup();
    (sites, looped_calls)
}
