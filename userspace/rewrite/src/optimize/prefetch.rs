//! The `prefetch` pass: a loop that waits for memory asks for what a later iteration will need.
//!
//! Where the address comes from a load that walks through an array, a probe before that load reads an element further on,
//! puts it through the loop's own arithmetic, and prefetches the result. Only that read could fault, so it wraps round
//! within the page that the loop is about to read. Whatever else goes wrong merely wastes a prefetch.

mod cycle;
mod probe;
mod slice;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use reopt_image::{Cfa, RBP, RSP, Row, Rule};
use rustc_hash::FxHashSet;

use self::cycle::Cycle;
pub(super) use self::probe::Probe;
use self::probe::{Distance, Prefetch};
use self::slice::Slice;
use super::Options;
use super::graph::{End, Goal, Graph, NodeId};

/// A sample lands on the load that waits, or up to this many instructions after it.
const SKID: usize = 3;
const MAX_DIALS: usize = 8;
/// Of one stall's nodes, only so many of the hottest get probes.
const MAX_COPIES: usize = 4;

/// What is known about the loads that the program waits for.
#[derive(Clone, Debug, Default)]
pub struct Stalls {
    /// The instructions at which samples pile up.
    pub places: BTreeSet<u64>,
    /// For each prefetch that has been tried, by its site: how many iterations it looks ahead, or zero for none.
    pub distances: BTreeMap<u64, u32>,
    /// Whether the others get a dial, or are left out.
    pub may_dial: bool,
}

/// The data of a prefetch that is being tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dial {
    /// The original instruction that its probe comes before.
    pub site: u64,
    /// The word that holds its distance. At zero it prefetches nothing.
    pub at: u64,
}

impl Dial {
    /// Threads count its iterations in this many words, which they choose by their stacks.
    const COUNTERS: u64 = 16;
    const SPACING: u64 = 64;
    pub const LEN: u64 = (1 + Self::COUNTERS) * Self::SPACING;

    /// From its `LEN` bytes.
    pub fn iterations(bytes: &[u8]) -> u64 {
        let counters = bytes.as_chunks().0.iter().step_by(Self::SPACING as usize / 8).skip(1);
        counters.fold(0, |sum, word| sum.wrapping_add(u64::from_le_bytes(*word)))
    }
}

pub(super) fn run(graph: &mut Graph, options: &Options) {
    if options.stalls.places.is_empty() {
        return;
    }
    let mut before: Vec<Vec<(u64, NodeId)>> = vec![Vec::new(); graph.nodes.len()];
    for (from, node) in graph.nodes.iter().enumerate() {
        for edge in node.edges().filter(|edge| edge.count > 0) {
            if let Goal::Node(to) = edge.to {
                before[to].push((edge.count, from));
            }
        }
    }
    before.iter_mut().for_each(|nodes| nodes.sort_unstable_by(|a, b| b.cmp(a)));
    let mut holders: BTreeMap<u64, Vec<NodeId>> = BTreeMap::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        if !graph.is_guest(node.home) && node.after_guard.is_none() && node.count >= options.hot_count {
            let places = options.stalls.places.range(graph.block(node).start..graph.block(node).end);
            places.for_each(|&place| holders.entry(place).or_default().push(id));
        }
    }
    let mut found = Vec::new();
    for (place, mut nodes) in holders {
        nodes.sort_by_key(|&id| Reverse(graph.nodes[id].count));
        for cycle in nodes.into_iter().take(MAX_COPIES).filter_map(|id| Cycle::ending_at(graph, &before, id, place)) {
            let mut accesses = (0..cycle.len()).rev().take(1 + SKID);
            let sliced = accesses.find_map(|index| Some((index, Slice::for_access(&cycle, index, 0)?.accesses)));
            found.extend(sliced.map(|(index, accesses)| (cycle, index, accesses)));
        }
    }
    // One prefetch may serve several accesses that wait.
    let waiting: FxHashSet<_> = found.iter().map(|(cycle, index, _)| cycle.0[*index].place).collect();
    found.sort_by_key(|(.., accesses)| Reverse(accesses.iter().filter(|place| waiting.contains(place)).count()));
    let (mut served, mut lane) = (FxHashSet::default(), 0);
    for (cycle, index, accesses) in found {
        if !served.contains(&cycle.0[index].place) {
            served.extend(accesses);
            Slice::for_access(&cycle, index, lane).into_iter().for_each(|slice| add(graph, options, slice));
            lane += 1;
        }
    }
}

fn add(graph: &mut Graph, options: &Options, slice: Slice) {
    let (node, index) = slice.place;
    let is_plain = |id: NodeId| !matches!(graph.nodes[id].end, End::Dispatch(_));
    // A probe borrows registers that an unusual row may read.
    let is_usual = |id: NodeId| graph.function(&graph.nodes[id]).frame.rows.iter().all(|(_, row)| is_usual_row(row));
    if !is_usual(node) || !is_plain(node) || !slice.captures.iter().all(|((node, _), _)| is_plain(*node)) {
        return;
    }
    let site = graph.body(&graph.nodes[node])[index].at;
    let known = graph.dials.iter().copied().find(|dial| dial.site == site);
    let dial = known.unwrap_or(Dial { site, at: options.counters.start + graph.dials.len() as u64 * Dial::LEN });
    let may_dial =
        options.stalls.may_dial && graph.dials.len() < MAX_DIALS && dial.at + Dial::LEN <= options.counters.end;
    let distance = match options.stalls.distances.get(&site) {
        Some(&iterations @ 1..) => Distance::Fixed(iterations),
        None if may_dial || known.is_some() => Distance::Dial(dial),
        _ => return,
    };
    graph.dials.extend((known.is_none() && matches!(distance, Distance::Dial(_))).then_some(dial));
    let prefetch = Probe::Prefetch(Box::new(Prefetch { code: slice.code, distance }));
    for ((node, index), probe) in slice.captures.into_iter().chain([(slice.place, prefetch)]) {
        let probes = &mut graph.nodes[node].edit().probes;
        probes.insert(probes.partition_point(|(before, _)| *before <= index), (index, probe));
    }
}

fn is_usual_row(row: &Row) -> bool {
    matches!(row.cfa, Cfa::Register { register: RSP | RBP, .. })
        && row.saved.iter().all(|(_, rule)| matches!(rule, Rule::Offset(_)))
}
