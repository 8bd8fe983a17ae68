//! Inlining that keeps the callee's frame.
//!
//! The call becomes a push of the original's return address, and each return drops it. So the stack stays exactly the
//! original's, unwinding and exceptions need nothing new, and an exit is still a plain jump. What goes is two taken
//! branches and their predictor entries; the callee's blocks are laid out with the caller's, and predicted per caller.
//!
//! After an exit the callee's own return has no matching call. A shadow stack would not allow that, but a process
//! that has one gets no copied calls at all.

use std::collections::BinaryHeap;

use iced_x86::Code;
use rustc_hash::FxHashMap;

use super::graph::{Edge, End, Goal, Graph, NodeId};
use super::{Options, knob};
use crate::Exit;

const MAX_NODES: usize = 400;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    let is_call = |graph: &Graph, id: NodeId| {
        matches!(graph.nodes[id].end, End::Call { callee: Goal::Node(_), next: Edge { to: Goal::Node(_), .. } })
    };
    let mut sites: BinaryHeap<(u64, NodeId)> =
        (0..graph.nodes.len()).filter(|&id| is_call(graph, id)).map(|id| (graph.nodes[id].count, id)).collect();
    let mut budget = graph.nodes.len() * 2 + MAX_NODES;
    let (small, moved, rate) = (knob("SMALL", 48) as f64, knob("MOVED", 2000) as f64, knob("RATE", 0) as f64);
    let calls: f64 = sites.iter().map(|&(count, _)| count as f64).sum();
    while let Some((count, site)) = sites.pop() {
        if count < options.hot_count.max(2) {
            break;
        }
        // Its caller may have been inlined meanwhile, taking some of the count along.
        if graph.nodes[site].count < count {
            sites.push((graph.nodes[site].count, site));
            continue;
        }
        let End::Call { callee: Goal::Node(entry), next } = graph.nodes[site].end else { continue };
        let Some(body) = body(graph, site, entry).filter(|body| body.len() <= budget) else { continue };
        // The bytes that a typical call touches, which now take cache space twice unless the callee has no other use.
        let touched: f64 = body
            .iter()
            .map(|&(id, runs)| f64::from(graph.size(&graph.nodes[id])) * (runs as f64 * 10.0 / count as f64).min(1.0))
            .sum();
        let is_main_caller = count * 10 >= graph.nodes[entry].count * 9;
        if touched <= small || (is_main_caller && touched <= moved) || count as f64 / calls * rate > touched {
            budget -= body.len();
            let first = graph.nodes.len();
            splice(graph, site, &body, next);
            sites.extend(
                (first..graph.nodes.len()).filter(|&id| is_call(graph, id)).map(|id| (graph.nodes[id].count, id)),
            );
        }
    }
}

/// The nodes that a call to `entry` can run, `entry` first, each with the runs that are due to `site`. `None` if the
/// callee has a way out other than a plain return.
fn body(graph: &Graph, site: NodeId, entry: NodeId) -> Option<Vec<(NodeId, u64)>> {
    let share = |count: u64, id: NodeId| (count as f64 / graph.nodes[id].count.max(1) as f64).min(1.0);
    // A function reached by a tail call has other callers, and so a share of its own.
    let mut shares = FxHashMap::from_iter([(graph.nodes[entry].home, share(graph.nodes[site].count, entry))]);
    let (mut body, mut seen) = (vec![(entry, 0)], rustc_hash::FxHashSet::from_iter([entry]));
    for index in 0..=MAX_NODES {
        let Some(&(id, _)) = body.get(index) else { return Some(body) };
        let node = &graph.nodes[id];
        let is_plain_return = || graph.function(node).instruction(graph.last(node)).code() == Code::Retnq;
        let leaves = matches!(node.end, End::Dispatch(_) | End::Leave)
            && !(graph.block(node).exit == Exit::Return && is_plain_return());
        if leaves || node.home == graph.nodes[site].home {
            return None;
        }
        let own = shares[&node.home];
        body[index].1 = (node.count as f64 * own).round() as u64;
        for edge in node.edges() {
            match edge.to {
                Goal::Node(to) if seen.insert(to) => {
                    shares.entry(graph.nodes[to].home).or_insert_with(|| own * share(edge.count, to));
                    body.push((to, 0));
                }
                Goal::Original(_) if edge.count.saturating_mul(1000) > graph.nodes[entry].count => return None,
                _ => {}
            }
        }
    }
    None
}

fn splice(graph: &mut Graph, site: NodeId, body: &[(NodeId, u64)], next: Edge) {
    let (home, count) = (graph.nodes[site].home, graph.nodes[site].count);
    let copies: FxHashMap<NodeId, NodeId> = body.iter().map(|&(id, runs)| (id, graph.split_off(id, runs))).collect();
    for &copy in copies.values() {
        let node = &mut graph.nodes[copy];
        node.home = home;
        for edge in node.edges_mut() {
            if let Goal::Node(to) = &mut edge.to {
                *to = copies[to];
            }
        }
        if matches!(node.end, End::Leave) {
            node.end = End::Resume(Edge { to: next.to, count: node.count });
        }
    }
    graph.nodes[site].end = End::Enter(Edge { to: Goal::Node(copies[&body[0].0]), count });
}
