//! The order of all nodes: blocks within functions, functions beside their callers, hot code before warm.

use rustc_hash::FxHashMap;

use super::call_order::{self, Member};
use super::ext_tsp::{self, Arc, Vertex};
use super::graph::{End, Goal, Graph, NodeId};
use super::{Options, Pass};

/// Saving an unconditional jump saves its bytes too.
const GOTO_BONUS: f64 = 1.05;

pub(super) fn order(graph: &Graph, options: &Options, pause: &mut dyn FnMut()) -> Vec<NodeId> {
    let mut members: Vec<Vec<NodeId>> = vec![Vec::new(); graph.units.len()];
    for (id, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !graph.is_guest(node.home)) {
        members[node.home].push(id);
    }
    let (mut hot, mut warm) = (vec![Vec::new(); members.len()], vec![Vec::new(); members.len()]);
    for (unit, ids) in members.into_iter().enumerate() {
        pause();
        let chains = if options.runs(Pass::BlockOrder) { chains(graph, unit, &ids) } else { vec![ids] };
        for chain in chains {
            let is_warm = chain.iter().all(|&id| graph.nodes[id].count < options.hot_count);
            if is_warm && options.runs(Pass::Split) { &mut warm[unit] } else { &mut hot[unit] }.extend(chain);
        }
    }
    let units = if options.runs(Pass::FunctionOrder) { function_order(graph, &hot) } else { (0..hot.len()).collect() };
    [hot, warm].iter().flat_map(|part| units.iter().flat_map(|&unit| &part[unit])).copied().collect()
}

/// `ids` is sorted.
fn chains(graph: &Graph, unit: usize, ids: &[NodeId]) -> Vec<Vec<NodeId>> {
    let local = |goal: Goal| if let Goal::Node(id) = goal { ids.binary_search(&id).ok() } else { None };
    let (mut vertices, mut arcs) = (Vec::new(), Vec::new());
    for (from, node) in ids.iter().map(|&id| &graph.nodes[id]).enumerate() {
        vertices.push(Vertex { size: graph.size(node), count: node.count });
        let bonus = if node.edges().filter(|edge| edge.count > 0).count() == 1 { GOTO_BONUS } else { 1.0 };
        for (index, edge) in node.edges().enumerate().filter(|(_, edge)| edge.count > 0) {
            let can_fall = index < node.edges_that_can_fall().count();
            arcs.extend(local(edge.to).map(|to| Arc { from, to, weight: edge.count as f64 * bonus, can_fall }));
        }
    }
    let first = local(graph.goal(graph.units[unit].function.start()));
    let chains = ext_tsp::chains(&vertices, &arcs, first);
    chains.into_iter().map(|chain| chain.into_iter().map(|index| ids[index]).collect()).collect()
}

fn function_order(graph: &Graph, parts: &[Vec<NodeId>]) -> Vec<usize> {
    let mut members = vec![Member::default(); parts.len()];
    let mut calls: FxHashMap<(usize, usize), u64> = FxHashMap::default();
    for (caller, node) in parts.iter().enumerate().flat_map(|(i, ids)| ids.iter().map(move |&id| (i, &graph.nodes[id])))
    {
        members[caller].size += u64::from(graph.size(node));
        members[caller].heat += node.count as f64 * f64::from(graph.size(node));
        let mut reached: Vec<(Goal, u64)> = node.edges().map(|edge| (edge.to, edge.count)).collect();
        match node.end {
            End::Call { callee, .. } => reached.push((callee, node.count)),
            End::IndirectCall { .. } | End::Leave => {
                reached.extend(graph.targets(node).into_iter().map(|(target, count)| (graph.goal(target), count)));
            }
            _ => {}
        }
        for (goal, count) in reached {
            if let Goal::Node(id) = goal
                && graph.nodes[id].home != caller
            {
                *calls.entry((graph.nodes[id].home, caller)).or_default() += count;
            }
        }
    }
    let mut calls: Vec<_> = calls.into_iter().filter(|(_, count)| *count > 0).collect();
    calls.sort_unstable_by_key(|&(pair, count)| (count, pair));
    for ((callee, caller), _) in calls {
        members[callee].best_caller = Some(caller);
    }
    call_order::order(&members)
}
