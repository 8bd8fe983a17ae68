//! Indirect-call promotion: where a few targets take many of a site's calls, compare and call them directly.
//! That spares the trip through the callee's original entry, and lets it be inlined. An indirect jump that has no
//! table, such as a tail call, is treated alike, and so is a transfer through a writable slot of the loader's.

use rustc_hash::FxHashSet;

use super::graph::{Edge, End, Goal, Graph, Node, NodeId, Outcome};
use super::{GuessKind, Options};
use crate::regs::Regs;
use crate::{Exit, Function};

const MIN_TARGET_SHARE: f64 = 0.03;
const MAX_TARGETS: usize = 8;
/// The share of a site's runs that its targets must take.
const MIN_HIT_SHARE: f64 = 0.3;
/// Misses are counted only where they should be this rare, since threads would fight over the counter.
const MAX_COUNTED_SHARE: f64 = 0.04;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    let shut = hot_without_entries(graph, options);
    for id in 0..graph.nodes.len() {
        let node = &graph.nodes[id];
        let next = match node.end {
            End::IndirectCall { next } => Some(next),
            End::Leave if graph.block(node).exit != Exit::Return && !graph.is_guest(node.unit) => None,
            _ => continue,
        };
        let is_banned = options.banned.contains(&(graph.last(node).at, GuessKind::CallTarget));
        let is_only_way = || {
            graph
                .targets(node)
                .first()
                .and_then(|it| graph.copies.get(&it.0))
                .is_some_and(|&id| shut.contains(&graph.nodes[id].unit))
        };
        if is_banned || (node.count < options.hot_count && !is_only_way()) {
            continue;
        }
        let share = |count: u64| count as f64 / node.count as f64;
        let usable =
            |&(target, count): &(u64, u64)| share(count) >= MIN_TARGET_SHARE && can_lead_to(graph, node, target);
        let targets: Vec<_> = graph.targets(node).into_iter().filter(usable).take(MAX_TARGETS).collect();
        let hit_share = share(targets.iter().map(|(_, count)| count).sum());
        if hit_share >= MIN_HIT_SHARE {
            // The controller reads the slots themselves.
            let is_counted = 1.0 - hit_share <= MAX_COUNTED_SHARE && graph.block(node).slot().is_none();
            promote(graph, id, &targets, next, is_counted);
        }
    }
}

/// The units with hot loops that no patch leads into. However seldom they are called, only a guard can reach their copies.
fn hot_without_entries(graph: &Graph, options: &Options) -> FxHashSet<usize> {
    let sites = super::entries::sites(graph).0;
    let has_entry = |unit: usize| {
        let function = &graph.units[unit].function;
        sites.get(sites.partition_point(|&at| at < function.start())).is_some_and(|&at| function.contains(at))
    };
    let has_loop = |it: &Function| {
        it.blocks.iter().any(|block| block.jump_target().is_some_and(|to| to < block.end && it.contains(to)))
    };
    let hot: FxHashSet<usize> =
        graph.nodes.iter().filter(|it| it.count >= options.hot_count).map(|it| it.unit).collect();
    hot.into_iter().filter(|&unit| !has_entry(unit) && has_loop(&graph.units[unit].function)).collect()
}

fn copied_at<'a>(graph: &Graph<'a>, target: u64) -> Option<&'a Function> {
    graph.copies.get(&target).map(|&id| graph.function(&graph.nodes[id]))
}

fn can_lead_to(graph: &Graph, site: &Node, target: u64) -> bool {
    if graph.block(site).slot().is_some() {
        return graph.copies.contains_key(&target)
            || (graph.block(site).is_call() && graph.guests.contains_key(&target));
    }
    // After `dlclose`, another library could pass the same guard.
    let stays = |to: &Function| to.unloadable.is_none() || to.unloadable == graph.function(site).unloadable;
    // The checker could not tell a jump to itself from a copy that hangs.
    copied_at(graph, target).is_some_and(stays) && target != graph.last(site).at
}

fn may_read_flags(graph: &Graph, site: NodeId, target: u64) -> bool {
    graph.block(&graph.nodes[site]).destination().is_none_or(|bound| !bound.kills_flags)
        && copied_at(graph, target).is_none_or(|function| function.live_at(target).meets(Regs::FLAGS))
}

/// A jump has no `next`.
fn promote(graph: &mut Graph, mut at: NodeId, targets: &[(u64, u64)], next: Option<Edge>, is_counted: bool) {
    for (index, &(target, count)) in targets.iter().enumerate() {
        let (hit, miss) = (graph.split_off(at, count), graph.duplicate(at));
        let (callee, missed) = (graph.goal(target), graph.nodes[at].count);
        graph.nodes[hit].end = match next {
            Some(next) => End::Call { callee, next: Edge { count, ..next } },
            None => End::Arrive(Edge { to: callee, count }),
        };
        graph.nodes[hit].after_guard = Some(Outcome::Hit { needs_flags: may_read_flags(graph, at, target) });
        graph.nodes[miss].after_guard = Some(Outcome::Missed { is_counted });
        let (hit_edge, miss_edge) = (Edge { to: Goal::Node(hit), count }, Edge { to: Goal::Node(miss), count: missed });
        graph.nodes[at].count += count;
        graph.nodes[at].end = End::Guard { target, first: index == 0, hit: hit_edge, miss: miss_edge };
        at = miss;
    }
}
