//! Trace formation: each chosen path through a loop gets its own copy of the blocks that it shares with other flow.
//!
//! A branch in such a copy is counted for its path alone. One that depends on an earlier branch then goes one way, and
//! layout makes that the fall-through. An edge off the path leads to the ordinary node of its target, in the original's
//! state, so an exit needs no fix-up but its jump. All nodes of one block do the same, so counts steer only the speed.

use rustc_hash::FxHashSet;

use super::Options;
use super::graph::{Goal, Graph, NodeId};
use crate::loops::{LoopCounts, PathCount};

/// A path that brings this share of a node's flow takes the node itself, not a copy.
const NEARLY_ALL: f64 = 0.9;
/// Once a loop has grown by this much, its paths go on through the ordinary nodes.
const MAX_ADDED_BYTES: u32 = 8 << 10;

/// A node, and the counted paths that have reached it alike, each with its rank.
struct Step<'a> {
    node: NodeId,
    /// The index of the node's block in each of the paths.
    depth: usize,
    paths: Vec<(usize, &'a PathCount)>,
}

pub(super) fn run(graph: &mut Graph, _: &Options) {
    let mut taken = FxHashSet::default();
    for counts in graph.units.iter().flat_map(|unit| &unit.counts.loops).filter(|counts| counts.traced > 0) {
        form_trace(graph, counts, &mut taken);
    }
}

/// `taken` holds the ordinary nodes that some path has made its own.
fn form_trace(graph: &mut Graph, counts: &LoopCounts, taken: &mut FxHashSet<NodeId>) {
    let Goal::Node(header) = graph.goal(counts.header) else { return };
    let mut pending = vec![Step { node: header, depth: 0, paths: counts.paths.iter().enumerate().collect() }];
    let mut added = 0;
    while let Some(step) = pending.pop() {
        let mut onward: Vec<u64> = step
            .paths
            .iter()
            .filter(|(rank, _)| *rank < counts.traced)
            .filter_map(|(_, path)| path.blocks.get(step.depth + 1).copied())
            .collect();
        let mut seen = FxHashSet::default();
        onward.retain(|&start| seen.insert(start));
        // The last to be pushed is the most frequent, which is then the first to be followed.
        for start in onward.into_iter().rev() {
            let same_way = |(_, path): &&(usize, &PathCount)| path.blocks.get(step.depth + 1) == Some(&start);
            let (depth, paths) = (step.depth + 1, step.paths.iter().filter(same_way).copied().collect());
            let Some((position, node, flow)) = edge_to(graph, step.node, start) else {
                // Past an indirect jump the path starts afresh, at the node that the jump arrives at.
                if let Goal::Node(node) = graph.goal(start) {
                    pending.push(Step { node, depth, paths });
                }
                continue;
            };
            let is_nearly_all = flow as f64 >= graph.nodes[node].count as f64 * NEARLY_ALL;
            if is_nearly_all && (graph.nodes[node].is_duplicate || taken.insert(node)) {
                pending.push(Step { node, depth, paths });
            } else if flow > 0 && added < MAX_ADDED_BYTES {
                let copy = Step { node: graph.duplicate(node), depth, paths };
                added += graph.size(&graph.nodes[node]);
                divert(graph, node, &copy, flow, counts.header);
                if let Some(edge) = graph.nodes[step.node].edges_mut().nth(position) {
                    edge.to = Goal::Node(copy.node);
                }
                pending.push(copy);
            }
        }
    }
}

fn start_of(graph: &Graph, goal: Goal) -> u64 {
    match goal {
        Goal::Node(id) => graph.block(&graph.nodes[id]).start,
        Goal::Original(at) => at,
    }
}

/// The position, target and count of the edge from a node to the block at `start`.
fn edge_to(graph: &Graph, from: NodeId, start: u64) -> Option<(usize, NodeId, u64)> {
    graph.nodes[from].edges().enumerate().find_map(|(position, edge)| match edge.to {
        Goal::Node(id) if start_of(graph, edge.to) == start => Some((position, id, edge.count)),
        _ => None,
    })
}

/// Moves `flow` from a node to its fresh copy, which divides it among its edges as its own paths do.
fn divert(graph: &mut Graph, from: NodeId, copy: &Step, flow: u64, header: u64) {
    let along = |to: u64| {
        let paths = copy.paths.iter().filter(|(_, path)| *path.blocks.get(copy.depth + 1).unwrap_or(&header) == to);
        paths.map(|(_, path)| path.count as f64).sum::<f64>()
    };
    let weights: Vec<f64> = graph.nodes[from].edges().map(|edge| along(start_of(graph, edge.to))).collect();
    let total = weights.iter().sum::<f64>().max(1.0);
    let shares: Vec<u64> = weights.iter().map(|weight| (flow as f64 * weight / total) as u64).collect();
    graph.nodes[copy.node].count = flow;
    graph.nodes[copy.node].edges_mut().zip(&shares).for_each(|(edge, &share)| edge.count = share);
    let node = &mut graph.nodes[from];
    // It is still the way in, so it must still be placed.
    node.count = node.count.saturating_sub(flow).max(1);
    node.edges_mut().zip(&shares).for_each(|(edge, &share)| edge.count = edge.count.saturating_sub(share));
}
