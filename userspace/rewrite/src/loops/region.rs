//! A loop's region: the blocks between the target of its back-edges and their branches.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::nesting;
use crate::{Block, Exit, Function, FunctionCounts};

/// An indirect jump's rarer targets are exits.
const MAX_JUMP_TARGETS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    /// To this one of `Region::blocks`.
    Block(usize),
    /// To the region's first block, which ends the iteration.
    Back,
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub to: u64,
    pub lead: Lead,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionBlock {
    /// Indexes `Function::blocks`.
    pub index: usize,
    pub range: Range<u64>,
    /// Leaving by an edge shifts the edge's position in `edges` into this many bits of the path register.
    pub bits: u32,
    /// A branch has the edge that is not taken first. An indirect jump has its targets in the region, by address, and
    /// exits to any other.
    pub edges: Vec<Edge>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Each comes after all that lead to it, so the loop's header is first.
    pub blocks: Vec<RegionBlock>,
}

/// One function's control flow, with the targets that its indirect jumps were seen to have.
pub struct Flow<'a> {
    function: &'a Function,
    successors: Vec<Vec<u64>>,
    /// For each block, the blocks that reach it by an edge that is not a back-edge.
    predecessors: Vec<Vec<usize>>,
    /// By `nesting::ranks`.
    ranks: Vec<usize>,
    /// The blocks that end in a back-edge, by its target.
    latches: BTreeMap<usize, Vec<usize>>,
}

impl<'a> Flow<'a> {
    pub fn of(function: &'a Function, counts: &FunctionCounts) -> Self {
        let successors: Vec<Vec<u64>> = function.blocks.iter().map(|b| successors(function, counts, b)).collect();
        let indices = |targets: &Vec<u64>| targets.iter().filter_map(|&at| function.block_index(at)).collect();
        let runs: Vec<u64> = counts.per_block(function).iter().map(|block| block.runs).collect();
        let ranks = nesting::ranks(successors.iter().map(indices).collect(), &runs);
        let (mut predecessors, mut latches) = (vec![Vec::new(); successors.len()], BTreeMap::<_, Vec<_>>::new());
        for (from, targets) in successors.iter().enumerate() {
            for to in targets.iter().filter_map(|&at| function.block_index(at)) {
                if ranks[to] >= ranks[from] { latches.entry(to).or_default() } else { &mut predecessors[to] }
                    .push(from);
            }
        }
        Self { function, successors, predecessors, ranks, latches }
    }

    /// The index of each block that a back-edge leads to.
    pub fn headers(&self) -> impl Iterator<Item = usize> + '_ {
        self.latches.keys().copied()
    }

    /// Back-edges with one target share a region, since compilers copy a loop's last block freely.
    pub fn region(&self, header: usize) -> Region {
        let onward = |from: usize| {
            let targets = self.successors[from].iter().filter_map(|&at| self.function.block_index(at));
            targets.filter(move |&to| self.ranks[to] < self.ranks[from])
        };
        // A block on the way to a latch has a higher rank, which keeps the search near the loop.
        let latches = self.latches.get(&header).map_or(&[][..], Vec::as_slice);
        let earliest = latches.iter().map(|&latch| self.ranks[latch]).min().unwrap_or(usize::MAX);
        let marked = reach(vec![header], |from| onward(from).filter(|&to| self.ranks[to] >= earliest));
        let kept = reach(latches.to_vec(), |to| self.predecessors[to].iter().copied().filter(|b| marked.contains(b)));
        let mut order: Vec<usize> = kept.into_iter().collect();
        order.sort_unstable_by_key(|&index| Reverse(self.ranks[index]));
        let positions: FxHashMap<usize, usize> = order.iter().enumerate().map(|(at, &index)| (index, at)).collect();
        let block = |(position, &index): (usize, &usize)| {
            let lead = |to: u64| match self.function.block_index(to).and_then(|to| positions.get(&to)) {
                Some(0) => Lead::Back,
                Some(&next) if next > position => Lead::Block(next),
                _ => Lead::Exit,
            };
            let block = &self.function.blocks[index];
            let mut edges: Vec<Edge> = self.successors[index].iter().map(|&to| Edge { to, lead: lead(to) }).collect();
            let mut bits = u32::from(block.is_conditional());
            if block.exit == Exit::IndirectJump {
                edges.retain(|edge| edge.lead != Lead::Exit);
                bits = edges.len().next_power_of_two().ilog2().max(1);
            }
            RegionBlock { index, range: block.start..block.end, bits, edges }
        };
        Region { blocks: order.iter().enumerate().map(block).collect() }
    }
}

fn successors(function: &Function, counts: &FunctionCounts, block: &Block) -> Vec<u64> {
    match block.exit {
        Exit::Next | Exit::Call(_) | Exit::IndirectCall => vec![block.end],
        Exit::Jump(to) => vec![to.address],
        // Once `loop` has counted down on its way out of the function, no address in it describes the state.
        Exit::CountBranch(to) if !function.contains(to.address) || !function.contains(block.end) => Vec::new(),
        Exit::Branch { to, .. } | Exit::CountBranch(to) => vec![block.end, to.address],
        Exit::IndirectJump => {
            let ranked = counts.ranked_targets(function.last(block).at).into_iter().map(|(target, _)| target);
            let mut targets: Vec<u64> = ranked.filter(|&at| function.contains(at)).take(MAX_JUMP_TARGETS).collect();
            targets.sort_unstable();
            targets.dedup();
            targets
        }
        Exit::Return => Vec::new(),
    }
}

fn reach<I: Iterator<Item = usize>>(mut pending: Vec<usize>, next: impl Fn(usize) -> I) -> FxHashSet<usize> {
    let mut found: FxHashSet<usize> = pending.iter().copied().collect();
    while let Some(block) = pending.pop() {
        pending.extend(next(block).filter(|&other| found.insert(other)));
    }
    found
}

impl Region {
    pub fn header(&self) -> u64 {
        self.blocks[0].range.start
    }

    pub fn contains(&self, at: u64) -> bool {
        self.blocks.iter().any(|block| block.range.contains(&at))
    }

    /// How many bits its longest path shifts in.
    pub fn path_bits(&self) -> u32 {
        let mut from = vec![0; self.blocks.len()];
        for (position, block) in self.blocks.iter().enumerate().rev() {
            let rest = block.edges.iter().map(|edge| if let Lead::Block(next) = edge.lead { from[next] } else { 0 });
            from[position] = block.bits + rest.max().unwrap_or(0);
        }
        from[0]
    }

    /// The first address of each block on the path that leaves `value` in the register, if there is such a path.
    pub fn path(&self, value: u64) -> Option<Vec<u64>> {
        let (mut left, mut block, mut path) = (value.checked_ilog2()?, &self.blocks[0], Vec::new());
        loop {
            path.push(block.range.start);
            left = left.checked_sub(block.bits)?;
            match block.edges.get((value >> left) as usize & ((1 << block.bits) - 1))?.lead {
                Lead::Block(next) => block = &self.blocks[next],
                Lead::Back => return (left == 0).then_some(path),
                Lead::Exit => return None,
            }
        }
    }
}
