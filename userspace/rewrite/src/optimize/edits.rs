//! What passes change within a node, instruction by instruction, and how that is emitted.

use std::ops::Range;

use super::emit::Emitter;
use super::graph::{Node, NodeId};
use super::prefetch::Probe;
use super::snapshot::Snapshot;
use crate::EmitError;

#[derive(Clone, Debug, Default)]
pub(super) struct Edits {
    /// From this instruction of the body on, a later guard relies on what came before. So there is no way in.
    pub carried_from: Option<usize>,
    /// For the nodes of a guard: how they put back what it has borrowed.
    pub snapshot: Option<Snapshot>,
    /// The node that stands for the call that this is in, if that has pushed no return address. It may be the node itself.
    pub unpushed: Option<NodeId>,
    /// Code of ours, each with the index of the instruction that it comes before. In order.
    pub probes: Vec<(usize, Probe)>,
}

impl Node {
    pub fn edits(&self) -> &Edits {
        static NONE: Edits = Edits { carried_from: None, snapshot: None, unpushed: None, probes: Vec::new() };
        self.edits.as_deref().unwrap_or(&NONE)
    }

    pub fn edit(&mut self) -> &mut Edits {
        self.edits.get_or_insert_default()
    }
}

impl Emitter<'_> {
    /// Makes the spans that follow right for the instruction with this index, or for the node's end.
    pub(super) fn reach(&mut self, node: &Node, index: usize) {
        if node.edits().carried_from.is_some_and(|first| index >= first) {
            (self.asm.entries, self.asm.carries) = (false, true);
        }
    }

    /// Emits these instructions of the node's body, with their probes.
    pub(super) fn instructions(&mut self, node: &Node, indexes: Range<usize>) -> Result<(), EmitError> {
        let (function, body) = (self.graph.function(node), self.graph.body(node));
        for index in indexes.clone() {
            self.reach(node, index);
            for (_, probe) in node.edits().probes.iter().filter(|(before, _)| *before == index) {
                self.probe(probe, function, &body[index])?;
            }
            self.asm.copy(function, &body[index..=index]);
        }
        self.reach(node, indexes.end);
        Ok(())
    }
}
