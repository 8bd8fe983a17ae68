//! Inlining that keeps the callee's frame.
//!
//! The call becomes a push of the original's return address, and each return drops it. So the stack stays exactly the
//! original's, unwinding and exceptions need nothing new, and an exit is still a plain jump. What goes is two taken
//! branches and their predictor entries; the callee's blocks are laid out with the caller's, and predicted per caller.
//!
//! After an exit the callee's own return has no matching call. A shadow stack would not allow that, but a process
//! that has one gets no copied calls at all.

use std::collections::BinaryHeap;

use iced_x86::{Code, Mnemonic, Register};
use reopt_image::Row;
use rustc_hash::FxHashMap;

use super::Options;
use super::graph::{Edge, End, Goal, Graph, Node, NodeId};
use crate::regs::Regs;

const MAX_NODES: usize = 400;
/// The graph may double, but by no more nodes than this, which bounds the controller's memory and time.
const MAX_GROWTH: usize = 80_000;
/// Limits on the bytes that a typical call touches. A callee this small is inlined at every hot site.
const SMALL_BYTES: f64 = 96.0;
/// One that has hardly any other use merely moves, so it may be larger.
const MOVED_BYTES: f64 = 2000.0;
/// About one first-level cache, shared among the sites by their numbers of calls.
const SHARED_BYTES: f64 = 32768.0;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    let sites_from = |graph: &Graph, first: NodeId| {
        let ids = (first..graph.nodes.len()).filter(|&id| call(graph, id).is_some());
        ids.map(|id| (graph.nodes[id].count, id)).collect::<BinaryHeap<_>>()
    };
    let (mut sites, mut budget) = (sites_from(graph, 0), MAX_GROWTH.min(graph.nodes.len() + MAX_NODES * 4));
    let all_calls: f64 = sites.iter().map(|&(count, _)| count as f64).sum();
    while let Some((count, site)) = sites.pop().filter(|&(count, _)| count >= options.hot_count.max(2)) {
        // Its caller may have been inlined meanwhile, taking some of the count along.
        if graph.nodes[site].count < count {
            sites.push((graph.nodes[site].count, site));
            continue;
        }
        let Some((entry, next)) = call(graph, site) else { continue };
        let Some(body) = body(graph, site, entry).filter(|body| body.len() <= budget) else { continue };
        // A block counts in full if one call in ten runs it.
        let weighted = |&(id, runs): &(NodeId, u64)| {
            f64::from(graph.size(&graph.nodes[id])) * (runs as f64 * 10.0 / count as f64).min(1.0)
        };
        let is_main_caller = count * 10 >= graph.nodes[entry].count * 9;
        let limit = if is_main_caller { MOVED_BYTES } else { SMALL_BYTES.max(SHARED_BYTES * count as f64 / all_calls) };
        if body.iter().map(weighted).sum::<f64>() <= limit {
            budget -= body.len();
            let first = graph.nodes.len();
            splice(graph, site, &body, next);
            sites.extend(sites_from(graph, first));
        }
    }
}

/// If the node makes a call that could be inlined: the callee's first node, and the edge after the call.
fn call(graph: &Graph, id: NodeId) -> Option<(NodeId, Edge)> {
    let End::Call { callee, next: next @ Edge { to: Goal::Node(_), .. } } = graph.nodes[id].end else { return None };
    let entry = match callee {
        Goal::Node(entry) => entry,
        Goal::Original(address) => *graph.guests.get(&address)?,
    };
    (!graph.is_guest(graph.nodes[id].home)).then_some((entry, next))
}

/// The nodes that a call to `entry` can run, `entry` first, each with the runs that are due to `site`. `None` if the
/// callee has a way out, other than a plain return, that is not rare.
fn body(graph: &Graph, site: NodeId, entry: NodeId) -> Option<Vec<(NodeId, u64)>> {
    let share = |count: u64, id: NodeId| (count as f64 / graph.nodes[id].count.max(1) as f64).min(1.0);
    // A function reached by a tail call has other callers, and so a share of its own.
    let mut shares = FxHashMap::from_iter([(graph.nodes[entry].home, share(graph.nodes[site].count, entry))]);
    let (mut body, mut seen) = (vec![(entry, 0)], rustc_hash::FxHashSet::from_iter([entry]));
    for index in 0..=MAX_NODES {
        let Some(&(id, _)) = body.get(index) else { return Some(body) };
        let node = &graph.nodes[id];
        let is_rare = |count: u64| count.saturating_mul(1000) <= graph.nodes[entry].count;
        let leaves = match node.end {
            End::Leave if node.after_guard.is_some() => !is_rare(node.count),
            End::Leave => !is_plain_return(graph, node),
            ref end => matches!(end, End::Dispatch(_)),
        };
        if leaves || !graph.units[node.unit].keeps_to_its_stack || node.home == graph.nodes[site].home {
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
                Goal::Original(_) if !is_rare(edge.count) => return None,
                _ => {}
            }
        }
    }
    None
}

/// A `ret` that takes the address that the call left, and not one that the function has pushed.
fn is_plain_return(graph: &Graph, node: &Node) -> bool {
    let (function, last) = (graph.function(node), graph.last(node));
    let moves = graph.body(node).iter().rfind(|insn| insn.effects.writes.meets(Regs::of(Register::RSP)));
    function.instruction(last).code() == Code::Retnq
        && function.frame.row_at(last.at).cfa == Row::at_entry().cfa
        && moves.is_none_or(|insn| function.instruction(insn).mnemonic() != Mnemonic::Push)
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
        if matches!(node.end, End::Leave) && node.after_guard.is_none() {
            node.end = End::Resume(Edge { to: next.to, count: node.count });
        }
    }
    graph.nodes[site].end = End::Enter(Edge { to: Goal::Node(copies[&body[0].0]), count });
}
