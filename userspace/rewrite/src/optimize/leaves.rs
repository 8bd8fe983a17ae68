//! The `leaves` pass: an inlined call pushes no return address while its callee has no use for the stack.
//!
//! The callee's first nodes get duplicates that do without it. An edge from those to any other code, or round a loop, goes
//! through a node that pushes it after all. A fault's handler is given it too. No thread is moved from there, and an
//! unwinder sees the thread as still at the call.

use iced_x86::Register;
use reopt_image::Row;
use rustc_hash::FxHashMap;

use super::Options;
use super::graph::{Edge, End, Goal, Graph, NodeId};
use crate::regs::Regs;

/// The share of the calls that must return with nothing pushed.
const MIN_SHARE: f64 = 0.75;
/// A node that runs in fewer of the calls than this gets no duplicate.
const MIN_NODE_SHARE: f64 = 0.02;
/// The checker walks each path by itself, so this bounds the nodes on all paths together.
const MAX_WALKED: usize = 40;

/// The nodes that do without the return address, each after all that lead to it.
struct Region {
    nodes: Vec<NodeId>,
    /// How often each is reached with nothing pushed.
    flow: FxHashMap<NodeId, f64>,
}

pub(super) fn run(graph: &mut Graph, options: &Options) {
    let (ways, first_new) = (graph.ways_in(), graph.nodes.len());
    for site in 0..first_new {
        let End::Enter(Edge { to: Goal::Node(entry), .. }) = graph.nodes[site].end else { continue };
        let is_hot = graph.nodes[site].count >= options.hot_count && entry < first_new;
        if let Some(region) = is_hot.then(|| region(graph, site, entry)).flatten() {
            // Where all edges to a node are forward ones of the region's, that node itself can serve.
            let mut edges: FxHashMap<NodeId, usize> = [(entry, 1)].into_iter().collect();
            let mut copies = FxHashMap::default();
            for &id in &region.nodes {
                let is_private = edges.get(&id) == ways.get(id).map(|ways| &ways.edges);
                copies.insert(id, if is_private { id } else { graph.split_off(id, region.flow[&id].round() as u64) });
                for edge in graph.nodes[id].edges().filter(|_| is_private) {
                    if let Goal::Node(next) = edge.to {
                        *edges.entry(next).or_default() += 1;
                    }
                }
            }
            link(graph, site, &region, &copies);
        }
    }
}

impl Region {
    /// Whether an edge from the node at `index` stays in the region.
    fn keeps(&self, index: usize, to: Goal) -> Option<NodeId> {
        self.nodes[index + 1..].iter().copied().find(|&later| Goal::Node(later) == to)
    }
}

fn region(graph: &Graph, site: NodeId, entry: NodeId) -> Option<Region> {
    let (first, calls) = (&graph.nodes[entry], graph.nodes[site].count.max(1) as f64);
    let frame = &graph.function(first).frame;
    let is_plain = frame.personality.is_none() && frame.handlers.is_none();
    // The checker knows that the call has been made by its first instruction.
    let shows_itself = graph.body(first).iter().any(|insn| !insn.is_nop) || matches!(first.end, End::Resume(_));
    let fits = |id: NodeId| {
        let node = &graph.nodes[id];
        let is_bare = |at: u64| **frame.row_at(at) == Row::at_entry();
        let uses_stack = |insn: &crate::Insn| (insn.effects.reads | insn.effects.writes).meets(Regs::of(Register::RSP));
        matches!(node.end, End::Goto(_) | End::Branch { .. } | End::Resume(_))
            && (node.unit, node.after_guard) == (first.unit, None)
            && node.edits().probes.is_empty()
            && node.edits().unpushed.is_none()
            && node.count as f64 >= first.count as f64 * MIN_NODE_SHARE
            && !graph.body(node).iter().any(uses_stack)
            && graph.function(node).insns(graph.block(node)).iter().all(|insn| is_bare(insn.at))
    };
    (is_plain && shows_itself && fits(entry)).then_some(())?;
    let (mut nodes, mut seen) = (Vec::new(), Vec::new());
    visit(graph, entry, &fits, &mut seen, &mut nodes)?;
    nodes.reverse();
    let mut region = Region { nodes, flow: [(entry, calls)].into_iter().collect() };
    let (mut paths, mut returned): (FxHashMap<NodeId, usize>, f64) = ([(entry, 1)].into_iter().collect(), 0.0);
    for (index, id) in region.nodes.clone().into_iter().enumerate() {
        let (node, flow, ways) = (&graph.nodes[id], *region.flow.get(&id)?, *paths.get(&id)?);
        if matches!(node.end, End::Resume(_)) {
            returned += flow;
            continue;
        }
        let total = node.edges().map(|edge| edge.count).sum::<u64>().max(1) as f64;
        for edge in node.edges() {
            if let Some(next) = region.keeps(index, edge.to) {
                *region.flow.entry(next).or_default() += flow * edge.count as f64 / total;
                *paths.entry(next).or_default() += ways;
            }
        }
    }
    (returned >= calls * MIN_SHARE && paths.values().sum::<usize>() <= MAX_WALKED).then_some(region)
}

/// Adds the nodes that fit to `finished`, each after those that it leads to. Fails if they are too many.
fn visit(
    graph: &Graph,
    id: NodeId,
    fits: &dyn Fn(NodeId) -> bool,
    seen: &mut Vec<NodeId>,
    finished: &mut Vec<NodeId>,
) -> Option<()> {
    seen.push(id);
    (seen.len() <= MAX_WALKED).then_some(())?;
    let node = &graph.nodes[id];
    for edge in node.edges().filter(|_| !matches!(node.end, End::Resume(_))) {
        match edge.to {
            Goal::Node(next) if !seen.contains(&next) && fits(next) => visit(graph, next, fits, seen, finished)?,
            _ => {}
        }
    }
    finished.push(id);
    Some(())
}

fn link(graph: &mut Graph, site: NodeId, region: &Region, copies: &FxHashMap<NodeId, NodeId>) {
    graph.nodes[site].edit().unpushed = Some(site);
    graph.redirect(site, 0, copies[&region.nodes[0]]);
    let mut pushes: Vec<(Goal, NodeId)> = Vec::new();
    for (index, copy) in region.nodes.iter().map(|id| copies[id]).enumerate() {
        graph.nodes[copy].edit().unpushed = Some(site);
        let is_return = matches!(graph.nodes[copy].end, End::Resume(_));
        let edges: Vec<Edge> = graph.nodes[copy].edges().filter(|_| !is_return).collect();
        for (position, edge) in edges.into_iter().enumerate() {
            let next = region.keeps(index, edge.to).map(|next| copies[&next]).unwrap_or_else(|| {
                let known = pushes.iter().find(|(goal, _)| *goal == edge.to).map(|&(_, push)| push);
                let push = known.unwrap_or_else(|| graph.duplicate(copy));
                let count = known.map_or(0, |push| graph.nodes[push].count) + edge.count;
                (graph.nodes[push].count, graph.nodes[push].end) = (count, End::Push(Edge { count, ..edge }));
                pushes.push((edge.to, push));
                push
            });
            graph.redirect(copy, position, next);
        }
    }
}
