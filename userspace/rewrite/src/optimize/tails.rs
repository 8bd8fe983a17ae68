//! Tail duplication: a small block that several hot blocks run into is copied, so that each can fall into its own.

use super::graph::{End, Goal, Graph};
use super::{Options, knob};

pub(super) fn run(graph: &mut Graph, options: &Options) {
    let max_bytes = knob("TAIL", 24) as u32;
    let mut best = vec![(0, usize::MAX); graph.nodes.len()];
    for (from, node) in graph.nodes.iter().enumerate() {
        for edge in node.edges() {
            if let Goal::Node(to) = edge.to {
                best[to] = best[to].max((edge.count, from));
            }
        }
    }
    for from in 0..graph.nodes.len() {
        let node = &graph.nodes[from];
        let Some((index, edge)) = node.edges().enumerate().max_by_key(|(_, edge)| edge.count) else { continue };
        let Goal::Node(to) = edge.to else { continue };
        let tail = &graph.nodes[to];
        // A copy that ends in a jump of its own would save nothing.
        let saves = matches!(tail.end, End::Leave | End::Dispatch(_))
            || (knob("TAILBR", 0) > 0 && matches!(tail.end, End::Branch { .. }));
        if saves
            && best.get(to).is_some_and(|best| best.1 != from)
            && edge.count >= options.hot_count
            && tail.home == node.home
            && graph.size(tail) <= max_bytes
        {
            let copy = graph.split_off(to, edge.count);
            graph.nodes[from].edges_mut().skip(index).take(1).for_each(|edge| edge.to = Goal::Node(copy));
        }
    }
}
