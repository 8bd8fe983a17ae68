//! The nodes of a promoted call or jump. `snapshot` and `transfer` show their code.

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
        (target, is_first): (u64, bool),
        [hit, miss]: [Edge; 2],
        next: Option<NodeId>,
    ) -> Result<(), EmitError> {
        let (transfer, snapshot) = (self.transfer(node), node.edits().snapshot);
        match snapshot {
            _ if !is_first => {}
            Some(snapshot) => snapshot.begin(&mut self.asm, &transfer)?,
            None => transfer.begin_guard(&mut self.asm)?,
        }
        let clear = self.minds_boundaries(node).then(|| {
            self.within_guard(node, &transfer, is_first);
            self.asm.begin_clear()
        });
        self.within_guard(node, &transfer, is_first);
        match snapshot {
            Some(snapshot) => snapshot.compare(&mut self.asm, target)?,
            None => transfer.compare(&mut self.asm, target)?,
        }
        let follows = |edge: Edge| Some(edge.to) == next.map(Goal::Node);
        let (condition, taken, other) = if follows(miss) { (cc::EQUAL, hit, miss) } else { (cc::NOT_EQUAL, miss, hit) };
        self.asm.jump(Some(condition), self.to(taken.to));
        clear.inspect(|&begun| self.asm.end_clear(begun));
        if !follows(other) {
            self.asm.jump(None, self.to(other.to));
        }
        Ok(())
    }

    fn within_guard(&mut self, node: &Node, transfer: &Transfer, is_first: bool) {
        match node.edits().snapshot {
            Some(snapshot) => snapshot.within(&mut self.asm, transfer, is_first),
            None => transfer.within_guard(&mut self.asm),
        }
    }

    /// Comes between the last guard and the transfer, whether a guard has passed or all have failed.
    pub(super) fn leave_guards(&mut self, node: &Node, outcome: Outcome) -> Result<(), EmitError> {
        let (transfer, needs_flags) = (self.transfer(node), outcome != Outcome::Hit { needs_flags: false });
        self.within_guard(node, &transfer, false);
        if outcome == (Outcome::Missed { is_counted: true }) {
            self.count_failure(GuessKind::CallTarget, transfer.at, node.count);
        }
        let is_miss = matches!(outcome, Outcome::Missed { .. });
        self.asm.carries &= !is_miss;
        match node.edits().snapshot {
            Some(snapshot) => snapshot.end(&mut self.asm, &transfer, needs_flags, is_miss),
            None => transfer.end_guard(&mut self.asm, needs_flags, is_miss),
        }
    }
}
