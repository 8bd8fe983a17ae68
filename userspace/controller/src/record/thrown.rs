//! Which calls have thrown, worked out from the counts.
//!
//! A call that returned as often as it ran has not. One that did not may have thrown, or met `longjmp` or `exit`, or
//! still be in progress. It has thrown if its landing pad ran and no other call can have led there, or if all that
//! failed to return below it ends in a throw. Anything else stays unknown.

use std::collections::BTreeMap;

use reopt_rewrite::{Block, BlockCount, Exit, FunctionCounts};
use rustc_hash::{FxHashMap, FxHashSet};

use super::shape::Shape;

/// A function's counts, by block.
pub(super) struct Flow<'a> {
    pub shape: &'a Shape,
    pub counts: &'a FunctionCounts,
    pub blocks: Vec<BlockCount>,
    /// How often its blocks led to each address, other than by a call or its return.
    pub arrivals: FxHashMap<u64, u64>,
}

impl<'a> Flow<'a> {
    pub fn new(shape: &'a Shape, counts: &'a FunctionCounts) -> Self {
        let (blocks, mut arrivals) = (counts.per_block(&shape.function), FxHashMap::<u64, u64>::default());
        for (block, count) in shape.function.blocks.iter().zip(&blocks) {
            let edges = match block.exit {
                Exit::Next => vec![(block.end, count.runs)],
                Exit::Jump(to) => vec![(to.address, count.runs)],
                Exit::Branch { to, .. } | Exit::CountBranch(to) => {
                    vec![(to.address, count.taken), (block.end, count.runs - count.taken)]
                }
                Exit::IndirectJump => counts.ranked_targets(shape.function.last(block).at),
                _ => continue,
            };
            for (to, count) in edges {
                arrivals.entry(to).and_modify(|total| *total = total.saturating_add(count)).or_insert(count);
            }
        }
        Self { shape, counts, blocks, arrivals }
    }

    fn runs_at(&self, at: u64) -> Option<u64> {
        self.shape.function.block_index(at).map(|index| self.blocks[index].runs)
    }

    /// How often the call that ends a block returned, supposing that no other function jumps to that point.
    fn returns(&self, block: &Block) -> Option<u64> {
        Some(self.runs_at(block.end)?.saturating_sub(self.arrivals.get(&block.end).copied().unwrap_or(0)))
    }

    /// Whether some call that one of `pads` covers failed to return.
    pub fn may_land_on(&self, pads: &[u64]) -> bool {
        let calls = self
            .shape
            .function
            .blocks
            .iter()
            .zip(&self.blocks)
            .filter(|(block, count)| block.is_call() && count.runs > 0);
        let mut short = calls.filter(|(block, count)| self.returns(block) != Some(count.runs));
        short.any(|(block, _)| self.pad(block.end - 1).is_some_and(|pad| pads.contains(&pad)))
    }

    /// Where an exception from the call at `at` lands in this function.
    fn pad(&self, at: u64) -> Option<u64> {
        let handlers = self.shape.function.frame.handlers.as_ref()?;
        let site = handlers.call_sites[..handlers.call_sites.partition_point(|site| site.range.start <= at)].last()?;
        (site.range.contains(&at) && site.landing_offset != 0)
            .then(|| handlers.landing_base.wrapping_add(site.landing_offset))
    }
}

/// A call that did not always return.
struct Short {
    at: u64,
    function: u64,
    targets: Vec<u64>,
}

/// The verdict on each call about which there is one.
pub(super) fn judge(flows: &[Flow], is_exact: bool) -> FxHashMap<u64, bool> {
    let ends: BTreeMap<u64, u64> =
        flows.iter().map(|flow| &flow.shape.function).map(|f| (f.start(), f.frame.range.end)).collect();
    let owner = |at: u64| ends.range(..=at).next_back().filter(|(_, end)| at < **end).map(|(start, _)| *start);
    // Jumps between functions: tail calls, and the ways into and out of `.cold` parts.
    let (mut from_outside, mut callers) = (FxHashMap::<u64, u64>::default(), FxHashMap::<u64, Vec<u64>>::default());
    for flow in flows {
        for (to, count) in flow.arrivals.iter().filter(|(to, count)| **count > 0 && !flow.shape.function.contains(**to))
        {
            from_outside.entry(*to).and_modify(|total| *total = total.saturating_add(*count)).or_insert(*count);
            owner(*to)
                .into_iter()
                .for_each(|callee| callers.entry(callee).or_default().push(flow.shape.function.start()));
        }
    }
    let (mut verdicts, mut short) = (FxHashMap::default(), Vec::new());
    let (mut throwing, mut unexplained) = (Vec::new(), Vec::new());
    for flow in flows {
        let function = &flow.shape.function;
        let pads: FxHashSet<u64> =
            function.frame.handlers.iter().flat_map(|handlers| handlers.landing_pads()).collect();
        let mut suspects: FxHashMap<Option<u64>, Vec<Short>> = FxHashMap::default();
        for (index, block) in function.blocks.iter().enumerate().filter(|(_, block)| block.is_call()) {
            let (at, runs) = (function.last(block).at, flow.blocks[index].runs);
            let returns = flow.returns(block).filter(|_| !pads.contains(&block.end));
            let returns = returns.map(|after| after.saturating_sub(from_outside.get(&block.end).copied().unwrap_or(0)));
            if runs == 0 || returns == Some(runs) {
                verdicts.insert(at, false);
            } else if flow.shape.throws.contains(&index) {
                verdicts.insert(at, true);
                throwing.push(function.start());
            } else if is_exact && returns.is_some_and(|returns| returns < runs) {
                let indirect = flow.counts.ranked_targets(at).into_iter().map(|(target, _)| target);
                let targets = block.destination().map(|to| to.address).into_iter().chain(indirect).collect();
                suspects.entry(flow.pad(at)).or_default().push(Short { at, function: function.start(), targets });
            } else if returns.is_none() {
                suspects.entry(flow.pad(at)).or_default().push(Short {
                    at,
                    function: function.start(),
                    targets: Vec::new(),
                });
            }
        }
        for (pad, calls) in suspects {
            // Pads share their code, so only arrivals that no jump explains are the unwinder's.
            let landed = pad.is_some_and(|pad| flow.runs_at(pad) > Some(flow.arrivals.get(&pad).copied().unwrap_or(0)));
            match &calls[..] {
                [only] if landed && is_exact && !only.targets.is_empty() => {
                    verdicts.insert(only.at, true);
                    throwing.push(function.start());
                }
                _ => short.extend(calls),
            }
        }
    }
    for call in &short {
        if call.targets.is_empty() || call.targets.iter().any(|target| owner(*target).is_none()) {
            unexplained.push(call.function);
        }
        call.targets
            .iter()
            .filter_map(|target| owner(*target))
            .for_each(|f| callers.entry(f).or_default().push(call.function));
    }
    let (throwing, unexplained) = (with_callers(throwing, &callers), with_callers(unexplained, &callers));
    for call in short {
        let callees: Option<Vec<u64>> = call.targets.iter().map(|target| owner(*target)).collect();
        if callees
            .is_some_and(|all| all.iter().any(|f| throwing.contains(f)) && !all.iter().any(|f| unexplained.contains(f)))
        {
            verdicts.insert(call.at, true);
        }
    }
    verdicts
}

fn with_callers(mut pending: Vec<u64>, callers: &FxHashMap<u64, Vec<u64>>) -> FxHashSet<u64> {
    let mut found = FxHashSet::default();
    while let Some(function) = pending.pop() {
        if found.insert(function) {
            pending.extend(callers.get(&function).into_iter().flatten());
        }
    }
    found
}
