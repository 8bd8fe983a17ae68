//! Tail duplication: a small block that ends in a return or an indirect jump is copied for each hot block that runs into
//! it. That saves a jump, and gives each of an interpreter's handlers a dispatch of its own to predict.

use super::Options;
use super::graph::{End, Goal, Graph};

const MAX_BYTES: u32 = 24;
const MAX_DISPATCH_BYTES: u32 = 64;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    // The block that runs into each most often keeps the first copy.
    let mut keepers = vec![(0, usize::MAX); graph.nodes.len()];
    for (from, node) in graph.nodes.iter().enumerate() {
        for edge in node.edges() {
            if let Goal::Node(to) = edge.to {
                keepers[to] = keepers[to].max((edge.count, from));
            }
        }
    }
    for from in 0..keepers.len() {
        let node = &graph.nodes[from];
        let Some((index, edge)) = node.edges().enumerate().max_by_key(|(_, edge)| edge.count) else { continue };
        let Goal::Node(to) = edge.to else { continue };
        let tail = &graph.nodes[to];
        let limit = match tail.end {
            End::Leave => MAX_BYTES,
            End::Dispatch(_) => MAX_DISPATCH_BYTES,
            _ => continue,
        };
        let is_kept = keepers.get(to).is_none_or(|&(_, keeper)| keeper == from);
        if !is_kept && edge.count >= options.hot_count && tail.home == node.home && graph.size(tail) <= limit {
            let copy = graph.split_off(to, edge.count);
            graph.nodes[from].edges_mut().skip(index).take(1).for_each(|edge| edge.to = Goal::Node(copy));
        }
    }
}
