//! The code that ran, as one graph across functions. Passes change it; layout and emission only read it.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Dial;
use super::edits::Edits;
use super::tables::{Dispatch, Table};
use super::unit::Unit;
use crate::asm::is_near;
use crate::{Block, Exit, Function, Insn};

pub(super) type NodeId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    Node(NodeId),
    /// Code that is not copied.
    Original(u64),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub to: Goal,
    pub count: u64,
}

#[derive(Clone, Debug)]
pub(super) enum End {
    Goto(Edge),
    Branch {
        condition: u8,
        taken: Edge,
        fall: Edge,
    },
    CountBranch {
        taken: Edge,
        fall: Edge,
    },
    Call {
        callee: Goal,
        next: Edge,
    },
    IndirectCall {
        next: Edge,
    },
    /// Stands for a call: pushes the original's return address, and goes on into a copy of the callee.
    Enter(Edge),
    /// Stands for the return from such a copy: drops the return address.
    Resume(Edge),
    /// Pushes the return address that the nodes before it have done without.
    Push(Edge),
    /// Compares the operand of an indirect transfer with a constant. `first` starts a chain of such comparisons.
    Guard {
        target: u64,
        first: bool,
        hit: Edge,
        miss: Edge,
    },
    /// Stands for an indirect jump whose guard has passed.
    Arrive(Edge),
    /// An indirect jump through one of `Graph::tables`.
    Dispatch(Box<Dispatch>),
    /// An indirect jump or a return, as the original has it.
    Leave,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub unit: usize,
    pub block: usize,
    pub count: u64,
    pub end: End,
    /// Another copy of a block that already has a node, and so no way in from the original.
    pub is_duplicate: bool,
    /// The unit with whose code it is laid out: not its own if it was inlined.
    pub home: usize,
    /// If an earlier node has run the block's body, and a guard after it.
    pub after_guard: Option<Outcome>,
    /// How its instructions differ from the block's, if they do.
    pub edits: Option<Box<Edits>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Hit { needs_flags: bool },
    Missed { is_counted: bool },
}

impl Node {
    /// The edges on which it goes on within its frame, or leaves it by a jump.
    pub fn edges(&self) -> impl Iterator<Item = Edge> + '_ {
        let pair = match self.end {
            End::Goto(next) | End::Call { next, .. } | End::IndirectCall { next } => [Some(next), None],
            End::Enter(next) | End::Resume(next) | End::Push(next) | End::Arrive(next) => [Some(next), None],
            End::Guard { hit, miss, .. } => [Some(hit), Some(miss)],
            End::Branch { taken, fall, .. } | End::CountBranch { taken, fall } => [Some(fall), Some(taken)],
            End::Dispatch(ref dispatch) => [dispatch.range_check.map(|check| check.beyond), None],
            End::Leave => [None, None],
        };
        pair.into_iter().flatten()
    }

    /// A range check always branches, since the table's jump comes after it.
    pub fn edges_that_can_fall(&self) -> impl Iterator<Item = Edge> + '_ {
        self.edges().filter(|_| !matches!(self.end, End::Dispatch(_)))
    }

    pub fn edges_mut(&mut self) -> impl Iterator<Item = &mut Edge> {
        let pair = match &mut self.end {
            End::Goto(next) | End::Call { next, .. } | End::IndirectCall { next } => [Some(next), None],
            End::Enter(next) | End::Resume(next) | End::Push(next) | End::Arrive(next) => [Some(next), None],
            End::Guard { hit, miss, .. } => [Some(hit), Some(miss)],
            End::Branch { taken, fall, .. } | End::CountBranch { taken, fall } => [Some(fall), Some(taken)],
            End::Dispatch(dispatch) => [dispatch.range_check.as_mut().map(|check| &mut check.beyond), None],
            End::Leave => [None, None],
        };
        pair.into_iter().flatten()
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct WaysIn {
    pub edges: usize,
    /// With its count first.
    pub hottest: Option<(u64, NodeId, usize)>,
}

pub(super) struct Graph<'a> {
    pub units: &'a [Unit],
    pub nodes: Vec<Node>,
    /// The node for each copied block, by its original address.
    pub copies: FxHashMap<u64, NodeId>,
    /// The same for guests, which only inlining leads into.
    pub guests: FxHashMap<u64, NodeId>,
    pub tables: Vec<Table>,
    pub dials: Vec<Dial>,
    room: Range<u64>,
}

impl<'a> Graph<'a> {
    pub fn build(units: &'a [Unit], room: &Range<u64>) -> Self {
        let (nodes, copies, guests, tables, dials) = Default::default();
        let (mut graph, mut taken) =
            (Self { units, nodes, copies, guests, tables, dials, room: room.clone() }, Vec::new());
        for (index, Unit { function, counts, .. }) in units.iter().enumerate() {
            let is_guest = graph.is_guest(index);
            // Its landing pads and types would be out of reach.
            let has_handlers = units[index].function.frame.handlers.is_some();
            let uses_own_data = |index: usize| {
                let block = &function.blocks[index];
                block.slot().is_some() || function.insns(block).iter().any(|insn| insn.rip_field != 0)
            };
            let counts = counts.per_block(function).into_iter().enumerate();
            for (block, counted) in counts.filter(|(block, _)| !(is_guest && (has_handlers || uses_own_data(*block)))) {
                if is_guest { &mut graph.guests } else { &mut graph.copies }
                    .insert(counted.range.start, graph.nodes.len());
                // The counters are the target's, so they are kept far from overflow.
                let (count, end) = (counted.runs.min(1 << 40), End::Leave);
                graph.nodes.push(Node {
                    unit: index,
                    block,
                    count,
                    end,
                    is_duplicate: false,
                    home: index,
                    after_guard: None,
                    edits: None,
                });
                taken.push(counted.taken.min(1 << 40));
            }
        }
        for (id, taken) in taken.into_iter().enumerate() {
            let (block, count) = (graph.block(&graph.nodes[id]), graph.nodes[id].count);
            let peers = if graph.is_guest(graph.nodes[id].unit) { &graph.guests } else { &graph.copies };
            let edge = |at, count| Edge { to: peers.get(&at).map_or(Goal::Original(at), |&id| Goal::Node(id)), count };
            let (next, fall) = (edge(block.end, count), edge(block.end, count - taken));
            graph.nodes[id].end = match block.exit {
                Exit::Next => End::Goto(next),
                Exit::Jump(_) if block.slot().is_some() => End::Leave,
                Exit::Call(_) if block.slot().is_some() => End::IndirectCall { next },
                Exit::Jump(to) => End::Goto(edge(to.address, count)),
                Exit::Branch { condition, to } => End::Branch { condition, taken: edge(to.address, taken), fall },
                Exit::CountBranch(to) => End::CountBranch { taken: edge(to.address, taken), fall },
                Exit::Call(to) => End::Call { callee: graph.goal(to.address), next },
                Exit::IndirectCall => End::IndirectCall { next },
                Exit::IndirectJump | Exit::Return => End::Leave,
            };
        }
        graph
    }

    /// A second copy of a node, with the same edges and counts. Nothing leads to it yet.
    pub fn duplicate(&mut self, id: NodeId) -> NodeId {
        self.nodes.push(Node { is_duplicate: true, ..self.nodes[id].clone() });
        self.nodes.len() - 1
    }

    pub fn is_guest(&self, unit: usize) -> bool {
        !is_near(&self.room, self.units[unit].function.start())
    }

    pub fn goal(&self, original: u64) -> Goal {
        self.copies.get(&original).map_or(Goal::Original(original), |&id| Goal::Node(id))
    }

    pub fn function(&self, node: &Node) -> &'a Function {
        &self.units[node.unit].function
    }

    pub fn block(&self, node: &Node) -> &'a Block {
        &self.function(node).blocks[node.block]
    }

    pub fn last(&self, node: &Node) -> &'a Insn {
        self.function(node).last(self.block(node))
    }

    /// The instructions that the node copies before its end.
    pub fn body(&self, node: &Node) -> &'a [Insn] {
        if node.after_guard.is_some() || matches!(node.end, End::Push(_)) {
            &[]
        } else {
            self.function(node).body(self.block(node))
        }
    }

    /// The targets of the node's indirect transfer, most frequent first, with its share of their counts.
    pub fn targets(&self, node: &Node) -> Vec<(u64, u64)> {
        if let Some(bound) = self.block(node).destination() {
            return vec![(bound.address, node.count)];
        }
        let mut targets = self.units[node.unit].counts.ranked_targets(self.last(node).at);
        let total = targets.iter().map(|&(_, count)| count as f64).sum::<f64>().max(1.0);
        targets.iter_mut().for_each(|(_, count)| *count = (*count as f64 / total * node.count as f64) as u64);
        targets
    }

    /// Moves `count` of a node's runs, and as much of each of its edges, to a new duplicate.
    pub fn split_off(&mut self, id: NodeId, count: u64) -> NodeId {
        let (copy, count) = (self.duplicate(id), count.min(self.nodes[id].count));
        let share = count as f64 / self.nodes[id].count.max(1) as f64;
        let moved = |edge: &Edge| (edge.count as f64 * share).round() as u64;
        self.nodes[id].edges_mut().for_each(|edge| edge.count = edge.count.saturating_sub(moved(edge)));
        self.nodes[copy].edges_mut().for_each(|edge| edge.count = moved(edge));
        self.nodes[id].count -= count;
        self.nodes[copy].count = count;
        copy
    }

    /// For each node: how many edges lead to it, and the node and the position of the most frequent.
    pub fn ways_in(&self) -> Vec<WaysIn> {
        let mut ways = vec![WaysIn::default(); self.nodes.len()];
        for (from, node) in self.nodes.iter().enumerate() {
            for (position, edge) in node.edges().enumerate() {
                if let Goal::Node(to) = edge.to {
                    ways[to].edges += 1;
                    ways[to].hottest = ways[to].hottest.max(Some((edge.count, from, position)));
                }
            }
        }
        ways
    }

    pub fn redirect(&mut self, from: NodeId, position: usize, to: NodeId) {
        self.nodes[from].edges_mut().nth(position).into_iter().for_each(|edge| edge.to = Goal::Node(to));
    }

    /// Roughly how many bytes the node will take.
    pub fn size(&self, node: &Node) -> u32 {
        let end = match node.end {
            End::Goto(_) | End::Leave => 1,
            End::Dispatch(ref dispatch) if dispatch.range_check.is_some() => 24,
            End::Branch { .. } | End::Dispatch(_) => 4,
            End::Resume(_) if node.edits().unpushed.is_some() => 1,
            End::Guard { .. } if node.edits().snapshot.is_some() => 16,
            End::Guard { first, .. } => 16 + 16 * u32::from(first),
            _ => 5,
        };
        let end = end + if node.after_guard.is_some() && !matches!(node.end, End::Guard { .. }) { 8 } else { 0 };
        self.body(node).iter().filter(|insn| !insn.is_nop).map(|insn| u32::from(insn.len)).sum::<u32>() + end
    }
}
