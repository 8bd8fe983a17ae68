//! Turns ordered nodes into code.

use std::ops::Range;

use super::graph::{Edge, End, Goal, Graph, Node, NodeId};
use super::{Options, Pass};
use crate::asm::{Asm, Label, To};
use crate::{EmitError, Exit, Fragment};

pub(super) fn emit(
    room: Range<u64>,
    graph: &Graph,
    order: &[NodeId],
    options: &Options,
) -> Result<Fragment, EmitError> {
    let mut asm = Asm::new(room);
    let labels = graph.nodes.iter().map(|_| asm.label()).collect();
    let tables = graph.tables.iter().map(|_| asm.label()).collect();
    let mut emitter = Emitter { asm, graph, labels, tables, repairs: Default::default() };
    let landings = Emitter::landings(graph);
    let jumped_to = jump_counts(graph, order);
    for (position, &id) in order.iter().enumerate() {
        let node = &graph.nodes[id];
        let (function, block) = (graph.function(node), graph.block(node));
        emitter.asm.enter(&function.frame);
        emitter.asm.entries = !node.is_duplicate;
        if options.runs(Pass::Align)
            && jumped_to[id].0 >= options.hot_count.max(1)
            && jumped_to[id].0 > 8 * jumped_to[id].1
        {
            let (to, most) = (super::knob("ALIGN", 64) as u8, super::knob("MOST", 15) as u8);
            emitter.asm.align(block.start, to, most);
        }
        // A repair can fall into its node, unless the node before does.
        if let Some(&repair) = landings.get(&id).and_then(|repairs| repairs.first())
            && position
                .checked_sub(1)
                .is_none_or(|before| graph.nodes[order[before]].edges().all(|edge| edge.to != Goal::Node(id)))
        {
            let label = emitter.asm.bound_label();
            emitter.repairs.insert((id, repair), label);
            emitter.repair(block.start, repair);
        }
        emitter.asm.bind(emitter.labels[id]);
        if !matches!(node.end, End::Dispatch(_)) {
            emitter.asm.copy(function, graph.body(node));
        }
        emitter.end(node, order.get(position + 1).copied())?;
    }
    emitter.tables();
    Ok(emitter.asm.finish()?.0)
}

/// For each node, how often it is reached by a jump or call, and how often by falling through.
fn jump_counts(graph: &Graph, order: &[NodeId]) -> Vec<(u64, u64)> {
    let mut counts: Vec<(u64, u64)> = graph.nodes.iter().map(|node| (node.count, 0)).collect();
    for pair in order.windows(2) {
        let fallen =
            graph.nodes[pair[0]].edges().filter(|edge| edge.to == Goal::Node(pair[1])).map(|edge| edge.count).sum();
        counts[pair[1]] = (counts[pair[1]].0.saturating_sub(fallen), fallen);
    }
    counts
}

pub(super) struct Emitter<'a> {
    pub asm: Asm,
    pub graph: &'a Graph<'a>,
    pub labels: Vec<Label>,
    pub repairs: rustc_hash::FxHashMap<(NodeId, (iced_x86::Register, Option<iced_x86::Register>)), Label>,
    pub tables: Vec<Label>,
}

impl Emitter<'_> {
    pub fn to(&self, goal: Goal) -> To {
        match goal {
            Goal::Node(id) => To::Label(self.labels[id]),
            Goal::Original(address) => To::Address(address),
        }
    }

    /// Goes on along `edge`, in the state that the original has at `at`.
    fn goto(&mut self, at: u64, edge: Edge, next: Option<NodeId>) {
        if Some(edge.to) != next.map(Goal::Node) {
            self.asm.stands(at);
            self.asm.jump(None, self.to(edge.to));
        }
    }

    /// Like `goto`, where the state is already that of the edge's far end, in another frame.
    fn go_on(&mut self, edge: Edge, next: Option<NodeId>) {
        if let Goal::Node(id) = edge.to {
            let node = &self.graph.nodes[id];
            self.asm.enter(&self.graph.function(node).frame);
            self.goto(self.graph.block(node).start, edge, next);
        }
    }

    fn end(&mut self, node: &Node, next: Option<NodeId>) -> Result<(), EmitError> {
        let (function, block, last) = (self.graph.function(node), self.graph.block(node), self.graph.last(node));
        match node.end {
            End::Goto(edge) if block.exit == Exit::Next => self.goto(block.end, edge, next),
            End::Goto(edge) => {
                self.asm.replaces(last.at);
                self.goto(last.at, edge, next);
            }
            End::Branch { condition, taken, fall } => {
                let follows = |edge: Edge| Some(edge.to) == next.map(Goal::Node);
                // Where neither follows, the likelier one gets the conditional jump and so takes one jump, not two.
                let invert = follows(taken) || (!follows(fall) && fall.count > taken.count);
                let (first, second) = if invert { (fall, taken) } else { (taken, fall) };
                self.asm.replaces(last.at);
                self.asm.jump(Some(condition ^ u8::from(invert)), self.to(first.to));
                self.goto(last.at, second, next);
            }
            End::CountBranch { taken, fall } => {
                self.asm.count_branch(function, last, self.to(taken.to));
                self.goto(block.end, fall, next);
            }
            End::Call { callee, next: edge } => {
                self.asm.call(last, self.to(callee));
                self.goto(block.end, edge, next);
            }
            End::IndirectCall { next: edge } => {
                self.restore_flags(node);
                self.asm.indirect_call(function, last);
                self.goto(block.end, edge, next);
            }
            End::Enter(edge) => {
                self.asm.replaces(last.at);
                self.asm.push_address(last.at, last.end());
                self.go_on(edge, next);
            }
            End::Resume(edge) => {
                self.asm.replaces(last.at);
                self.asm.move_stack(8);
                self.go_on(edge, next);
            }
            End::Guard { target, first, hit, miss } => self.guard(node, target, first, hit, miss, next)?,
            End::Dispatch(ref dispatch) => self.dispatch(node, dispatch)?,
            End::Leave => self.asm.copy(function, &[*last]),
        }
        Ok(())
    }
}
