//! Indirect-call promotion: where a few targets take nearly all of a site's calls, compare and call them directly.
//! That spares the trip through the callee's original entry, and lets it be inlined.

use iced_x86::{OpKind, Register};

use super::graph::{Edge, End, Goal, Graph, Node, NodeId};
use super::{GuessKind, Options};
use crate::regs::Regs;

const MAX_TARGETS: usize = 3;
const MIN_TARGET_SHARE: f64 = 0.03;
/// A miss has to restore the flags, which costs as much as a dozen hits save.
const MIN_HIT_SHARE: f64 = 0.96;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    for id in 0..graph.nodes.len() {
        let node = &graph.nodes[id];
        let End::IndirectCall { next } = node.end else { continue };
        let is_banned = options.banned.contains(&(graph.last(node).at, GuessKind::CallTarget));
        if node.count < options.hot_count || is_banned || !has_plain_operand(graph, node) {
            continue;
        }
        let share = |count: u64| count as f64 / node.count as f64;
        let usable = |&(target, count): &(u64, u64)| share(count) >= MIN_TARGET_SHARE && can_call(graph, node, target);
        let targets: Vec<_> = graph.targets(node).into_iter().filter(usable).take(MAX_TARGETS).collect();
        if share(targets.iter().map(|(_, count)| count).sum()) >= MIN_HIT_SHARE {
            promote(graph, id, &targets, next);
        }
    }
}

/// Not in the word that holds the flags, and with a displacement that can grow by four.
fn has_plain_operand(graph: &Graph, node: &Node) -> bool {
    let call = graph.function(node).instruction(graph.last(node));
    let (base, displacement) = (call.memory_base(), call.memory_displacement64() as i64);
    let lowest = if base == Register::RSP { 0 } else { i32::MIN.into() };
    let is_narrow = base.is_gpr32() || call.memory_index().is_gpr32();
    call.op0_kind() == OpKind::Register
        || base == Register::RIP
        || (!is_narrow && (lowest..(1 << 31) - 4).contains(&displacement))
}

fn can_call(graph: &Graph, site: &Node, target: u64) -> bool {
    let Goal::Node(callee) = graph.goal(target) else { return false };
    let callee = graph.function(&graph.nodes[callee]);
    // After `dlclose`, another library could pass the same guard.
    let outlives = callee.unloadable.is_none() || callee.unloadable == graph.function(site).unloadable;
    outlives && !callee.live_at(target).meets(Regs::FLAGS)
}

fn promote(graph: &mut Graph, mut at: NodeId, targets: &[(u64, u64)], next: Edge) {
    for (index, &(target, count)) in targets.iter().enumerate() {
        let (hit, miss) = (graph.split_off(at, count), graph.duplicate(at));
        let (callee, missed) = (graph.goal(target), graph.nodes[at].count);
        graph.nodes[hit].end = End::Call { callee, next: Edge { count, ..next } };
        (graph.nodes[hit].is_after_guard, graph.nodes[miss].is_after_guard) = (true, true);
        let (hit_edge, miss_edge) = (Edge { to: Goal::Node(hit), count }, Edge { to: Goal::Node(miss), count: missed });
        graph.nodes[at].count += count;
        graph.nodes[at].end = End::Guard { target, first: index == 0, hit: hit_edge, miss: miss_edge };
        at = miss;
    }
}
