//! The nodes of a promoted call or jump. `transfer` shows their code.

use super::GuessKind;
use super::emit::Emitter;
use super::graph::{Edge, Goal, Node, NodeId, Outcome};
use crate::EmitError;
use crate::asm::cc;
use crate::transfer::Transfer;

impl Emitter<'_> {
    pub(super) fn transfer(&self, node: &Node) -> Transfer {
        let targets = self.graph.targets(node).into_iter().map(|(target, _)| target);
        Transfer::of(self.graph.function(node), self.graph.block(node)).expecting(targets)
    }

    pub(super) fn guard(
        &mut self,
        node: &Node,
        target: u64,
        [hit, miss]: [Edge; 2],
        next: Option<NodeId>,
    ) -> Result<(), EmitError> {
        let clear = self.minds_boundaries(node).then(|| {
            self.transfer(node).within_guard(&mut self.asm);
            self.asm.begin_clear()
        });
        self.transfer(node).compare(&mut self.asm, target)?;
        let follows = |edge: Edge| Some(edge.to) == next.map(Goal::Node);
        let (condition, taken, other) = if follows(miss) { (cc::EQUAL, hit, miss) } else { (cc::NOT_EQUAL, miss, hit) };
        self.asm.jump(Some(condition), self.to(taken.to));
        clear.inspect(|&begun| self.asm.end_clear(begun));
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
