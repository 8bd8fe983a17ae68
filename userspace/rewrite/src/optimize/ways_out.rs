//! Making sure that a recall can stop every loop, and every way into a function. It can only replace long instructions.

use rustc_hash::FxHashSet;

use super::graph::{End, Goal, Graph, Node, NodeId};
use crate::Insn;
use crate::sites::PATCH_LEN;

#[derive(Default)]
pub(super) struct WaysOut {
    /// The starts of functions that are reached with no call.
    pub padded: FxHashSet<NodeId>,
    /// The nodes whose jump back may be the only long instruction in a loop.
    pub stretched: FxHashSet<NodeId>,
}

impl WaysOut {
    pub fn find(graph: &Graph, order: &[NodeId]) -> Self {
        let is_long = |insn: &Insn| usize::from(insn.len) >= PATCH_LEN && !insn.is_nop;
        // The copy of a door may have to stay.
        let has_one = |node: &Node| {
            // A loop through a leaf with no return address has that leaf's way in.
            !matches!(node.end, End::Goto(_) | End::Branch { .. })
                || node.edits().unpushed.is_some()
                || graph.body(node).iter().any(|insn| is_long(insn) && insn.door.is_none())
                || graph.body(node).iter().filter(|insn| is_long(insn)).count() > 2
        };
        let (mut found, mut placed) = (Self::default(), vec![false; graph.nodes.len()]);
        for &id in order {
            let node = &graph.nodes[id];
            placed[id] = true;
            for edge in node.edges().filter(|_| !matches!(node.end, End::Enter(_))) {
                let Goal::Node(to) = edge.to else { continue };
                let (next, function) = (&graph.nodes[to], graph.function(&graph.nodes[to]).start());
                let is_start = graph.block(next).start == function && graph.function(node).start() != function;
                if is_start && next.after_guard.is_none() {
                    found.padded.insert(to);
                }
                if placed[to] && !has_one(node) && !has_one(next) {
                    found.stretched.insert(id);
                }
            }
        }
        found
    }
}
