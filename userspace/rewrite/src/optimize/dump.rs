//! The graph as text, one node a line, for finding out what a pass did.

use super::graph::{Edge, End, Goal, Graph, NodeId};

pub(super) fn text(graph: &Graph, ids: impl Iterator<Item = NodeId>) -> String {
    let goal = |goal: Goal| match goal {
        Goal::Node(id) => format!("n{id}"),
        Goal::Original(address) => format!("{address:#x}"),
    };
    let line = |id: NodeId| {
        let node = &graph.nodes[id];
        let end = match node.end {
            End::Goto(_) => "goto".to_owned(),
            End::Branch { .. } | End::CountBranch { .. } => "branch".to_owned(),
            End::Call { callee, .. } => format!("call {}", goal(callee)),
            End::IndirectCall { .. } => "indirect-call".to_owned(),
            End::Enter(_) if node.edits().unpushed.is_some() => "leaf-call".to_owned(),
            End::Push(_) => "late-push".to_owned(),
            End::Guard { target, .. } if node.edits().snapshot.is_some() => format!("light-guard {target:#x}"),
            End::Enter(_) => "inlined-call".to_owned(),
            End::Resume(_) => "inlined-return".to_owned(),
            End::Arrive(_) => "guarded-jump".to_owned(),
            End::Guard { target, .. } => format!("guard {target:#x}"),
            End::Dispatch(ref dispatch) => {
                format!("table-jump{}", dispatch.range_check.map_or("", |_| " range-checked"))
            }
            End::Leave => "leave".to_owned(),
        };
        let edges: String = node.edges().map(|Edge { to, count }| format!(" {}:{count}", goal(to))).collect();
        let (block, home) = (graph.block(node), graph.units[node.home].function.start());
        let prefetches = node.edits().probes.iter().any(|(_, probe)| probe.is_prefetch());
        let edges = edges + if prefetches { " prefetches" } else { "" };
        format!("n{id} {:#x}..{:#x} in {home:#x} ran {}: {end}{edges}\n", block.start, block.end, node.count)
    };
    ids.map(line).collect()
}
