//! The nodes of a promoted call or jump. `transfer` shows their code.

use super::GuessKind;
use super::emit::Emitter;
use super::graph::{Edge, Goal, Node, NodeId, Outcome};
use crate::EmitError;
use crate::asm::cc;
use crate::transfer::Transfer;

impl Emitter<'_> {
    pub(super) fn transfer(&self, node: &Node) -> Transfer {
        Transfer::of(self.graph.function(node), self.graph.block(node))
    }

    pub(super) fn guard(
        &mut self,
        node: &Node,
        target: u64,
        [hit, miss]: [Edge; 2],
        next: Option<NodeId>,
    ) -> Result<(), EmitError> {
        let missed = self.to(miss.to);
        self.transfer(node).compare(&mut self.asm, target, missed)?;
        let follows = |edge: Edge| Some(edge.to) == next.map(Goal::Node);
        let (condition, taken, other) = if follows(miss) { (cc::EQUAL, hit, miss) } else { (cc::NOT_EQUAL, miss, hit) };
        self.asm.jump(Some(condition), self.to(taken.to));
        if !follows(other) {
            self.asm.jump(None, self.to(other.to));
        }
        Ok(())
    }

    /// Comes between the last guard and the transfer, whether a guard has passed or all have failed.
    pub(super) fn leave_guards(&mut self, node: &Node, outcome: Outcome) -> Result<(), EmitError> {
        let transfer = self.transfer(node);
        transfer.within_guard(&mut self.asm);
        if outcome == (Outcome::Missed { is_counted: true }) {
            self.count_failure(GuessKind::CallTarget, transfer.at, node.count);
        }
        transfer.end_guard(&mut self.asm, outcome != Outcome::Hit { needs_flags: false })
    }
}
