//! Telling back-edges from the others. Addresses would not, since compilers rotate loops and put cold blocks last.
//!
//! Each set of blocks that all reach each other is a loop, and its edges to its header are back-edges. Without those,
//! the same sets within it are its inner loops. The header is the block through which the loop is entered. Compilers
//! also make loops with several ways in, by peeling off a first test. Those get their most frequent block, since a
//! header on one arm of a branch would make the other arm an exit.

use std::cmp::Reverse;

use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;

/// Deeper loops get the headers that a depth-first search meets first, which bounds the time.
const MAX_DEPTH: usize = 32;

/// Ranks the blocks so that an edge is a back-edge exactly if it does not lead to a lower rank. Block 0 is the entry.
pub(super) fn ranks(successors: Vec<Vec<usize>>, runs: &[u64]) -> Vec<usize> {
    let mut graph = DiGraph::<(), ()>::new();
    let blocks: Vec<NodeIndex> = successors.iter().map(|_| graph.add_node(())).collect();
    for (&from, targets) in blocks.iter().zip(successors) {
        graph.extend_with_edges(targets.into_iter().map(|to| (from, blocks[to])));
    }
    for _ in 0..MAX_DEPTH {
        let mut headers = vec![None; blocks.len()];
        // Unlike `tarjan_scc` this does not recurse, so no function is too large for it.
        for mut members in kosaraju_scc(&graph).into_iter().filter(|members| members.len() > 1) {
            members.sort_unstable();
            // A case that never ran looks like another way in.
            let is_outside = |from: NodeIndex| runs[from.index()] > 0 && members.binary_search(&from).is_err();
            let is_entry =
                |block: &NodeIndex| block.index() == 0 || graph.neighbors_directed(*block, Incoming).any(is_outside);
            let entries: Vec<NodeIndex> = members.iter().copied().filter(is_entry).collect();
            let candidates = if entries.len() == 1 { &entries } else { &members };
            let header = candidates.iter().copied().min_by_key(|block| Reverse(runs[block.index()]));
            members.iter().for_each(|member| headers[member.index()] = header);
        }
        if headers.iter().all(Option::is_none) {
            break;
        }
        graph.retain_edges(|graph, edge| {
            graph.edge_endpoints(edge).is_some_and(|(from, to)| headers[from.index()] != Some(to))
        });
    }
    let (mut search, mut ranks, mut finished) = (DfsPostOrder::empty(&graph), vec![0; blocks.len()], 0);
    for root in blocks {
        search.move_to(root);
        while let Some(block) = search.next(&graph) {
            ranks[block.index()] = finished;
            finished += 1;
        }
    }
    ranks
}

#[cfg(test)]
mod tests {
    fn back_edges(successors: &[&[usize]], runs: &[u64]) -> Vec<(usize, usize)> {
        let ranks = super::ranks(successors.iter().map(|targets| targets.to_vec()).collect(), runs);
        let edges = successors.iter().enumerate().flat_map(|(from, targets)| targets.iter().map(move |&to| (from, to)));
        edges.filter(|&(from, to)| ranks[to] >= ranks[from]).collect()
    }

    #[test]
    fn nested_loops_keep_their_entries_as_headers_however_hot_the_inner_one_is() {
        assert_eq!(
            back_edges(&[&[1], &[2], &[3], &[2, 4], &[4, 1, 5], &[]], &[1, 9, 99, 99, 20, 1]),
            [(3, 2), (4, 4), (4, 1)]
        );
    }

    #[test]
    fn a_loop_that_is_entered_in_both_arms_gets_their_join() {
        assert_eq!(
            back_edges(&[&[1, 2], &[3], &[3], &[4, 5], &[1, 2], &[]], &[1, 75, 25, 100, 99, 1]),
            [(1, 3), (2, 3)]
        );
    }
}
