//! Where threads that are in the original code should cross into the optimized copy.

use super::graph::Graph;
use crate::sites::first_on_each_path;

/// The instructions to patch, in order: at each function's start, each indirect jump's target, each loop's head, and
/// after each call that runs in the original.
pub(super) fn sites(graph: &Graph) -> Vec<u64> {
    let mut sites = Vec::new();
    for unit in graph.units {
        let function = &unit.function;
        let ran = |index: usize| graph.copies.contains_key(&function.blocks[index].start);
        let blocks = function.blocks.iter().enumerate().filter(|(index, _)| ran(*index));
        let loop_heads = blocks.filter_map(|(_, block)| block.jump_target().filter(|&target| target < block.end));
        let returns = function.original_calls.iter().map(|call| call.end);
        for entry in
            [function.start()].into_iter().chain(function.jump_targets.iter().copied()).chain(loop_heads).chain(returns)
        {
            sites.extend(first_on_each_path(function, entry, ran, |_| true).iter().map(|site| site.insn.at));
        }
    }
    sites.sort_unstable();
    sites.dedup();
    sites
}
