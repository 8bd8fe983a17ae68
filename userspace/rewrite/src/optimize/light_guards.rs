//! The `light-guards` pass: gives each hot guard the cheapest snapshot that the instructions before it allow.
//!
//! Those may lie in earlier nodes. No way in may come between them and the guard, so a node that has others is duplicated.

use iced_x86::Instruction;
use rustc_hash::FxHashSet;

use super::graph::{End, Goal, Graph, NodeId, Outcome, WaysIn};
use super::knowledge::Knowledge;
use super::snapshot::Snapshot;
use super::{Options, dead_flags};
use crate::asm::cc;
use crate::transfer::Transfer;
use crate::{Function, Insn};

const MAX_NODES: usize = 4;
const MAX_INSTRUCTIONS: usize = 14;
/// A duplicate must save at least this many instructions.
const DUPLICATE_COST: f64 = 1.0;

/// One of the nodes on the usual way to a guard.
#[derive(Clone, Copy)]
struct Link {
    node: NodeId,
    /// The position of its edge to the next.
    onward: usize,
    /// How often the guard is reached along this way from here.
    count: u64,
}

enum Step<'a> {
    /// With the indexes of its link, and of itself in that one's body.
    Run {
        link: usize,
        index: usize,
        function: &'a Function,
        insn: &'a Insn,
        instruction: Instruction,
    },
    MoveStack(i64),
    LearnZero,
}

struct Pass<'g, 'a> {
    graph: &'g mut Graph<'a>,
    ways: Vec<WaysIn>,
    /// The nodes that calls and tables lead to.
    named: FxHashSet<NodeId>,
    sites: Vec<u64>,
}

pub(super) fn run(graph: &mut Graph, options: &Options) {
    for id in 0..graph.nodes.len() {
        if graph.nodes[id].after_guard == Some(Outcome::Hit { needs_flags: true }) && dead_flags::are_dead(graph, id) {
            graph.nodes[id].after_guard = Some(Outcome::Hit { needs_flags: false });
        }
    }
    let callees =
        graph.nodes.iter().filter_map(|it| if let End::Call { callee, .. } = it.end { Some(callee) } else { None });
    let landings = graph.tables.iter().flat_map(|table| &table.entries).map(|&at| graph.goal(at));
    let named =
        callees.chain(landings).filter_map(|goal| if let Goal::Node(id) = goal { Some(id) } else { None }).collect();
    let (ways, sites) = (graph.ways_in(), super::entries::sites(graph).0);
    let mut pass = Pass { graph, ways, named, sites };
    for id in 0..pass.ways.len() {
        let node = &pass.graph.nodes[id];
        if matches!(node.end, End::Guard { first: true, .. })
            && node.count >= options.hot_count
            && node.edits().probes.is_empty()
            && pass.lighten(id, MAX_NODES).is_some_and(|lightened| lightened != id)
        {
            pass.lighten(id, 1);
        }
    }
}

impl<'a> Pass<'_, 'a> {
    /// Returns the node that has got a snapshot: this one or its duplicate.
    fn lighten(&mut self, id: NodeId, most_nodes: usize) -> Option<NodeId> {
        let links = self.way_to(id, most_nodes);
        let (steps, node) = (self.steps(&links), &self.graph.nodes[id]);
        let transfer = Transfer::of(self.graph.function(node), self.graph.block(node));
        let needing = |&id: &NodeId| match self.graph.nodes[id] {
            ref it if matches!(it.end, End::Guard { .. }) => 0,
            ref it => it.count * u64::from(it.after_guard != Some(Outcome::Hit { needs_flags: false })),
        };
        let flags_share =
            (self.members(id).iter().map(needing).sum::<u64>() as f64 / node.count.max(1) as f64).min(1.0);
        let starts = steps.iter().enumerate().rev().filter_map(|(start, step)| match *step {
            Step::Run { link, index, .. } => Some((start, link, index)),
            _ => None,
        });
        let plans = starts.take(MAX_INSTRUCTIONS).filter_map(|(start, link, index)| {
            let shared = (link + 1..links.len()).find(|&later| !self.is_private(links[later].node));
            let is_worthwhile = shared.is_none_or(|shared| links[shared - 1].count * 2 >= node.count);
            // A duplicate's edges could close a loop that is carried all the way round.
            let is_open = shared.is_none() || self.graph.nodes[links[link].node].edits().carried_from != Some(0);
            if !is_worthwhile || !is_open || self.has_site_from(links[link].node, index + 1) {
                return None;
            }
            let snapshot = Snapshot::plan(&knowledge_after(&steps[start..])?, &transfer, flags_share)?;
            let cost = snapshot.cost(&transfer, flags_share) + shared.map_or(0.0, |_| DUPLICATE_COST);
            Some((cost, snapshot, link, index, shared))
        });
        // Of equal ones, the first is the shortest.
        let (_, snapshot, first, index, shared) = plans.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let mut nodes: Vec<NodeId> = links.iter().map(|link| link.node).collect();
        for later in shared.unwrap_or(links.len())..links.len() {
            nodes[later] = self.split(nodes[later], links[shared? - 1].count);
            self.graph.redirect(nodes[later - 1], links[later - 1].onward, nodes[later]);
        }
        for (number, &id) in nodes.iter().enumerate().skip(first) {
            let (carried, from) =
                (&mut self.graph.nodes[id].edit().carried_from, if number == first { index + 1 } else { 0 });
            *carried = Some(carried.map_or(from, |earlier| earlier.min(from)));
        }
        let guard = *nodes.last()?;
        self.members(guard).into_iter().for_each(|id| self.graph.nodes[id].edit().snapshot = Some(snapshot));
        Some(guard)
    }

    /// The guard's node and those after it, up to each one's transfer.
    fn members(&self, id: NodeId) -> Vec<NodeId> {
        let node = &self.graph.nodes[id];
        let later = node.edges().filter(|_| matches!(node.end, End::Guard { .. }));
        let later = later.filter_map(|edge| if let Goal::Node(id) = edge.to { Some(id) } else { None });
        [id].into_iter().chain(later.flat_map(|id| self.members(id))).collect()
    }

    /// Moves `count` of the node's runs to a duplicate, with the rest of its guard if it has one.
    fn split(&mut self, id: NodeId, count: u64) -> NodeId {
        let copy = self.graph.split_off(id, count);
        let edges: Vec<_> = self.graph.nodes[copy].edges().collect();
        for (position, edge) in edges.into_iter().enumerate() {
            let Goal::Node(next) = edge.to else { continue };
            if matches!(self.graph.nodes[copy].end, End::Guard { .. }) {
                let next = self.split(next, edge.count);
                self.graph.redirect(copy, position, next);
            } else if let Some(ways) = self.ways.get_mut(next) {
                ways.edges += 1;
            }
        }
        copy
    }

    /// It ends with the guard's node.
    fn way_to(&self, id: NodeId, most_nodes: usize) -> Vec<Link> {
        let mut links = vec![Link { node: id, onward: 0, count: self.graph.nodes[id].count }];
        while let Some((_, from, onward)) = self.ways[links[0].node].hottest.filter(|_| links.len() < most_nodes) {
            let node = &self.graph.nodes[from];
            let is_plain = matches!(node.end, End::Goto(_) | End::Branch { .. } | End::Enter(_) | End::Resume(_))
                && node.after_guard.is_none()
                && node.edits().probes.is_empty()
                && links.iter().all(|link| link.node != from);
            let edge = node.edges().nth(onward).filter(|edge| is_plain && edge.to == Goal::Node(links[0].node));
            let Some(edge) = edge else { break };
            let share = links[0].count as f64 / self.graph.nodes[links[0].node].count.max(1) as f64;
            links.insert(0, Link { node: from, onward, count: (edge.count as f64 * share.min(1.0)) as u64 });
        }
        links
    }

    fn steps(&self, links: &[Link]) -> Vec<Step<'a>> {
        let mut steps = Vec::new();
        for (link, &Link { node, onward, .. }) in links.iter().enumerate() {
            let node = &self.graph.nodes[node];
            let (function, body) = (self.graph.function(node), self.graph.body(node).iter().enumerate());
            let body = body.skip(self.graph.body(node).len().saturating_sub(MAX_INSTRUCTIONS));
            if body.len() == MAX_INSTRUCTIONS {
                steps.clear();
            }
            let run =
                |(index, insn)| Step::Run { link, index, function, insn, instruction: function.instruction(insn) };
            steps.extend(body.filter(|(_, insn)| !insn.is_nop).map(run));
            steps.extend(match node.end {
                End::Enter(_) => Some(Step::MoveStack(-8)),
                End::Resume(_) => Some(Step::MoveStack(8)),
                End::Branch { condition, .. } if condition == [cc::NOT_EQUAL, cc::EQUAL][onward] => {
                    Some(Step::LearnZero)
                }
                _ => None,
            });
        }
        steps
    }

    /// Whether only one edge leads into it.
    fn is_private(&self, id: NodeId) -> bool {
        let node = &self.graph.nodes[id];
        let is_start = !node.is_duplicate && self.graph.block(node).start == self.graph.function(node).start();
        self.ways[id].edges == 1 && !self.named.contains(&id) && !is_start && !self.has_site_from(id, 0)
    }

    /// Whether a patch leads to the node's instruction with this index, or to a later one.
    fn has_site_from(&self, id: NodeId, index: usize) -> bool {
        let node = &self.graph.nodes[id];
        let later = self.graph.function(node).insns(self.graph.block(node)).iter().skip(index);
        !node.is_duplicate && later.into_iter().any(|insn| self.sites.binary_search(&insn.at).is_ok())
    }
}

fn knowledge_after(steps: &[Step]) -> Option<Knowledge> {
    let mut known = Knowledge::new();
    for step in steps {
        match step {
            Step::Run { function, insn, instruction, .. } => known.run(function, insn, instruction)?,
            Step::MoveStack(by) => known.move_stack(*by)?,
            Step::LearnZero => known.learn_zero(),
        }
    }
    Some(known)
}
