//! Turns ordered nodes into code.

use std::collections::BTreeMap;
use std::ops::Range;

use super::dispatch::Tables;
use super::graph::{Edge, End, Goal, Graph, NodeId};
use super::ways_out::WaysOut;
use super::{Dial, Guess, GuessKind, Options, Pass};
use crate::asm::{Asm, Label, Place, To};
use crate::fragment::WAY_INTO_FUNCTION;
use crate::relocation::CACHE_LINE;
use crate::{EmitError, Exit};

/// A hot jump target moves to the next cache line if it would otherwise start in the last few bytes of one.
const MAX_PADDING: u8 = 15;
/// Padding that is fallen through costs time, so jumps must outnumber falls by this much.
const JUMPS_PER_FALL: u64 = 8;
const NODES_PER_PAUSE: usize = 1024;

pub(super) fn emit(
    room: Range<u64>,
    graph: &Graph,
    order: &[NodeId],
    (options, dials): (&Options, &[Dial]),
    pause: &mut dyn FnMut(),
) -> Result<(Asm, Vec<Guess>), EmitError> {
    let mut asm = Asm::new(room);
    let (labels, tables) = (graph.nodes.iter().map(|_| asm.label()).collect(), Tables::new(&mut asm, graph));
    let least_count_to_pad =
        (options.is_for_skylake && options.runs(Pass::JumpBoundaries)).then_some(options.hot_count);
    let mut emitter = Emitter {
        asm,
        graph,
        labels,
        tables,
        least_count_to_pad,
        counters: dials.last().map_or(options.counters.start, |dial| dial.at + Dial::LEN)..options.counters.end,
        guesses: BTreeMap::new(),
    };
    let ways_out = WaysOut::find(graph, order);
    for (position, &id) in order.iter().enumerate() {
        if position.is_multiple_of(NODES_PER_PAUSE) {
            pause();
        }
        let node = &graph.nodes[id];
        let before = position.checked_sub(1).map(|position| &graph.nodes[order[position]]);
        let falls = before
            .and_then(|before| before.edges_that_can_fall().find(|edge| edge.to == Goal::Node(id)))
            .map(|edge| edge.count);
        let jumps = node.count.saturating_sub(falls.unwrap_or(0));
        let call = node.edits().unpushed.filter(|&call| call != id).map(|call| &graph.nodes[call]);
        emitter.asm.enter(&graph.function(call.unwrap_or(node)).frame);
        emitter.asm.unpushed = call.map(|call| graph.last(call).end());
        emitter.asm.entries = !node.is_duplicate;
        emitter.asm.carries = node.after_guard.is_some() && node.edits().snapshot.is_some();
        emitter.reach(node, 0);
        let is_jumped_to = jumps >= options.hot_count && jumps > JUMPS_PER_FALL * falls.unwrap_or(0);
        if options.runs(Pass::Align) && is_jumped_to && node.after_guard.is_none() && call.is_none() {
            let first = graph.body(node).first().unwrap_or(graph.last(node));
            emitter.asm.align(first.at, CACHE_LINE, MAX_PADDING);
        }
        if falls.is_none() {
            emitter.repair_before(id)?;
        }
        emitter.asm.bind(emitter.labels[id]);
        if ways_out.padded.contains(&id) {
            emitter.asm.stands(graph.block(node).start);
            emitter.asm.bytes(&WAY_INTO_FUNCTION);
        }
        emitter.asm.long_jumps = ways_out.stretched.contains(&id);
        emitter.node(id, order.get(position + 1).copied())?;
        emitter.asm.long_jumps = false;
    }
    (emitter.asm.carries, emitter.asm.unpushed) = (false, None);
    emitter.finish_tables()?;
    Ok((emitter.asm, emitter.guesses.into_values().collect()))
}

pub(super) struct Emitter<'a> {
    pub asm: Asm,
    pub graph: &'a Graph<'a>,
    pub labels: Vec<Label>,
    pub tables: Tables,
    /// For `jump-boundaries`, if that runs.
    pub least_count_to_pad: Option<u64>,
    counters: Range<u64>,
    guesses: BTreeMap<(u64, GuessKind), Guess>,
}

impl Emitter<'_> {
    pub fn to(&self, goal: Goal) -> To {
        match goal {
            Goal::Node(id) => To::Label(self.labels[id]),
            Goal::Original(address) => To::Address(address),
        }
    }

    /// Changes the flags. All copies of a site share one counter.
    pub fn count_failure(&mut self, kind: GuessKind, site: u64, expected: u64) {
        let counter = self.counters.start + self.guesses.len() as u64 * 8;
        if counter + 8 <= self.counters.end {
            self.guesses.entry((site, kind)).or_insert(Guess { kind, site, counter, expected_failures: 0 });
        }
        if let Some(guess) = self.guesses.get_mut(&(site, kind)) {
            guess.expected_failures += expected;
            self.asm.rip(&[0x48, 0xff, 0x05], Place::Address(guess.counter), &[]); // inc qword [counter]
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
            self.asm.unpushed = None;
            self.asm.carries &= node.edits().carried_from == Some(0);
            self.asm.enter(&self.graph.function(node).frame);
            self.goto(self.graph.block(node).start, edge, next);
        }
    }

    fn node(&mut self, id: NodeId, next: Option<NodeId>) -> Result<(), EmitError> {
        let node = &self.graph.nodes[id];
        let (function, block, last) = (self.graph.function(node), self.graph.block(node), self.graph.last(node));
        let clear = if matches!(node.end, End::Dispatch(_)) { None } else { self.copy_body(node, next)? };
        if let Some(outcome) = node.after_guard.filter(|_| !matches!(node.end, End::Guard { .. })) {
            self.leave_guards(node, outcome)?;
        }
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
                self.asm.carries = false;
                self.goto(block.end, edge, next);
            }
            End::IndirectCall { next: edge } => {
                self.asm.exit(function, block, To::Address);
                self.goto(block.end, edge, next);
            }
            End::Enter(edge) if node.edits().unpushed.is_some() => {
                self.asm.replaces(last.at);
                self.asm.bytes(&WAY_INTO_FUNCTION);
                self.asm.unpushed = Some(last.end());
                self.goto(last.at, edge, next);
            }
            End::Resume(edge) if node.edits().unpushed.is_some() => self.go_on(edge, next),
            End::Push(edge) => {
                let address = self.asm.unpushed.ok_or(EmitError::Malformed)?;
                self.asm.probe(address - 1, 0);
                self.asm.push_address(address);
                if Some(edge.to) != next.map(Goal::Node) {
                    self.asm.probe(address - 1, 8);
                    self.asm.jump(None, self.to(edge.to));
                }
            }
            End::Enter(edge) => {
                self.asm.replaces(last.at);
                self.asm.push_address(last.end());
                self.go_on(edge, next);
            }
            End::Resume(edge) => {
                self.asm.replaces(last.at);
                self.asm.move_stack(8);
                self.go_on(edge, next);
            }
            End::Guard { target, first, hit, miss } => self.guard(node, (target, first), [hit, miss], next)?,
            End::Arrive(edge) => self.go_on(edge, next),
            End::Dispatch(ref dispatch) => self.dispatch(id, dispatch)?,
            End::Leave => self.asm.exit(function, block, To::Address),
        }
        clear.inspect(|&begun| self.asm.end_clear(begun));
        Ok(())
    }
}
