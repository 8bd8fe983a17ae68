//! Whether the flags are dead at a node, across calls and inlined returns.

use super::graph::{End, Goal, Graph, NodeId};
use crate::Exit;
use crate::regs::Regs;

/// Flags that live for longer than this many nodes are taken to be read.
const MAX_NODES: usize = 24;

/// Whether every path from the node's start overwrites each flag before it reads that.
pub(super) fn are_dead(graph: &Graph, id: NodeId) -> bool {
    let mut pending = vec![(id, Regs::FLAGS)];
    for _ in 0..MAX_NODES {
        let Some((id, flags)) = pending.pop() else { return true };
        let node = &graph.nodes[id];
        let left = match through(graph, id, flags) {
            None => return false,
            Some(Regs::NONE) => continue,
            Some(left) => left,
        };
        let goals = match node.end {
            End::Goto(_) | End::Branch { .. } | End::Enter(_) | End::Resume(_) | End::Arrive(_) => {
                node.edges().map(|edge| edge.to).collect()
            }
            End::Call { callee, .. } => vec![callee],
            _ => return false,
        };
        for goal in goals {
            let Goal::Node(next) = goal else { return false };
            pending.push((next, left));
        }
    }
    false
}

/// Those of `flags` that are still in doubt at the node's end. `None` if it may read one.
fn through(graph: &Graph, id: NodeId, mut flags: Regs) -> Option<Regs> {
    let node = &graph.nodes[id];
    let last = (node.after_guard.is_none() && graph.block(node).exit != Exit::Next).then(|| graph.last(node));
    for insn in graph.body(node).iter().chain(last) {
        if !insn.live.meets(flags) {
            return Some(Regs::NONE);
        }
        if insn.effects.reads.meets(flags) {
            return None;
        }
        flags = flags.without(insn.effects.kills);
    }
    Some(flags)
}
