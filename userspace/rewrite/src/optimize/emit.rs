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
    let mut emitter = Emitter { asm, graph, labels };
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
        emitter.asm.bind(emitter.labels[id]);
        emitter.asm.copy(function, function.body(block));
        emitter.end(node, order.get(position + 1).copied());
    }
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

struct Emitter<'a> {
    asm: Asm,
    graph: &'a Graph<'a>,
    labels: Vec<Label>,
}

impl Emitter<'_> {
    fn to(&self, goal: Goal) -> To {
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

    fn end(&mut self, node: &Node, next: Option<NodeId>) {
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
                self.asm.indirect_call(function, last);
                self.goto(block.end, edge, next);
            }
            End::Leave => self.asm.copy(function, &[*last]),
        }
    }
}
