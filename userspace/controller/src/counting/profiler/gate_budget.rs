//! Choosing the gates to patch. Each costs a detour whenever it is met, also between bursts and after our death, so only
//! those that are seldom met are used. The copy keeps a thread once it has it, which makes a few of them enough.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::snapshot::Snapshot;
use super::state::{GateBudget, Profiler};
use crate::error::Result;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;

/// The share of the target's time that the gates may cost at first. The true cost is some times higher, since a gate
/// that is seldom met has left the processor's caches.
const FIRST_BUDGET: f64 = 0.004;
const LOSS_PER_BUDGET: f64 = 1.5;
const MOST_LOSS: f64 = 0.02;
/// The budget grows by this factor each time that the gates prove too few.
const RAISE: f64 = 5.0;
/// A detour through a gate costs as much as this many blocks.
const BLOCKS_PER_DETOUR: f64 = 4.0;
/// Code that has not been counted is taken to lose this share of its time to a gate.
const UNCOUNTED_LOSS: f64 = 0.2;
/// A long-lived frame is best met by a gate that runs once in this many blocks.
const RARE_SPACING: f64 = 10_000.0;
const RARE_GATES: usize = 3;
/// A gate whose site runs more often than this for each thread that it lets in was passed by chance.
const MEETINGS_PER_PASS: u64 = 50;
/// Fewer runs than this say nothing about how often a block runs.
const LEAST_RUNS: u64 = 4;
/// A change of gates costs a swap of each module that it touches, which is little for this many.
pub(crate) const FEW_MODULES: usize = 16;
/// A swap that takes us this long is put off so many times, while less than this share of a burst is outside the copy.
const DEAR_SWAP: Duration = Duration::from_millis(8);
const MOST_PUT_OFF: usize = 3;
const SERVING_OUTSIDE: f64 = 0.35;

impl GateBudget {
    pub fn new(outside: FxHashMap<u64, f64>, since: Snapshot) -> Self {
        Self { budget: FIRST_BUDGET, outside, since, chosen: Vec::new(), is_settled: false, put_off: 0 }
    }

    /// Whether new gates can wait for a later step, because a swap is dear and threads get in through the old ones.
    pub(super) fn puts_off_swap(&mut self, target: &Target) -> bool {
        let serves = self.outside.values().sum::<f64>() < SERVING_OUTSIDE && target.modules_with(Layer::Gates) > 0;
        let may_wait = serves && target.swap_time > DEAR_SWAP && self.put_off < MOST_PUT_OFF && !self.is_settled;
        self.put_off += usize::from(may_wait);
        may_wait
    }

    /// Returns false once the budget is no limit any more.
    pub fn raise(&mut self) -> bool {
        // Gates that have been put off get their turn first.
        self.budget *= if self.put_off == 0 { RAISE } else { 1.0 };
        (self.is_settled, self.put_off) = (false, MOST_PUT_OFF);
        self.budget < 1.0
    }
}

impl Profiler {
    /// The share of the target's time that the chosen gates are taken to cost while they are closed.
    pub(super) fn gate_loss(&self) -> f64 {
        self.gate_budget.as_ref().map_or(MOST_LOSS, |it| MOST_LOSS.min(it.budget * LOSS_PER_BUDGET))
    }

    /// Each block of the function's copies: an address range, and its runs in this phase.
    fn runs<'a>(
        &'a self,
        function: u64,
        now: &'a Snapshot,
        gate_budget: &'a GateBudget,
    ) -> impl Iterator<Item = (&'a std::ops::Range<u64>, u64)> {
        let blocks = self.functions.get(&function).into_iter().flat_map(|tracked| &tracked.copies);
        let blocks = blocks.flat_map(|copy| &copy.blocks);
        blocks.map(|block| (&block.range, now.get(block.runs).saturating_sub(gate_budget.since.get(block.runs))))
    }

    fn all_runs(&self, now: &Snapshot, gate_budget: &GateBudget) -> f64 {
        self.functions.keys().flat_map(|&start| self.runs(start, now, gate_budget)).map(|(_, runs)| runs as f64).sum()
    }

    /// The sites of the cheapest gates, as far as the budget goes. Without a gate_budget, all of them.
    pub(super) fn choose_gates(&mut self, target: &Target) -> Result<Vec<u64>> {
        let mut chosen = match &self.gate_budget {
            None => self.gates.keys().copied().collect(),
            Some(gate_budget) if gate_budget.is_settled => gate_budget.chosen.clone(),
            Some(gate_budget) => self.affordable_gates(target, gate_budget)?,
        };
        if !self.atomic {
            self.spare_swaps(target, &mut chosen);
        }
        if let Some(gate_budget) = &mut self.gate_budget {
            (gate_budget.chosen, gate_budget.put_off) = (chosen.clone(), 0);
        }
        Ok(chosen)
    }

    /// Among many minor modules, each keeps the gates that it got first, and so is swapped once. The copy does not follow
    /// calls into those that can be unloaded, so they get theirs at once and together, instead of in waves.
    fn spare_swaps(&self, target: &Target, sites: &mut Vec<u64>) {
        let id = |at: u64| target.modules.at(at).filter(|module| !module.is_main).map(|module| module.id);
        let mut outside = FxHashMap::<_, f64>::default();
        for (&function, share) in self.gate_budget.iter().flat_map(|gate_budget| &gate_budget.outside) {
            *outside.entry(id(function)).or_default() += share;
        }
        let is_minor = |id: &usize| outside.get(&Some(*id)).is_none_or(|share| share * (FEW_MODULES as f64) < 1.0);
        let modules =
            |sites: &[u64]| sites.iter().filter_map(|&site| id(site)).filter(is_minor).collect::<FxHashSet<_>>();
        let is_in = |modules: &FxHashSet<usize>, site: u64| id(site).is_some_and(|id| modules.contains(&id));
        let unloadable: Vec<u64> = self.gates.keys().copied().filter(|&at| !target.modules.is_permanent(at)).collect();
        let mut earlier: Vec<u64> = target.patcher.layer(Layer::Gates).into_keys().collect();
        earlier.retain(|site| self.gates.contains_key(site));
        for (chosen, theirs) in [(modules(&unloadable), unloadable), (modules(&earlier), earlier)] {
            if chosen.len() > FEW_MODULES {
                sites.retain(|&site| !is_in(&chosen, site));
                sites.extend(theirs.into_iter().filter(|&site| is_in(&chosen, site)));
            }
        }
    }

    fn affordable_gates(&self, target: &Target, gate_budget: &GateBudget) -> Result<Vec<u64>> {
        let now = self.snapshot(&target.process)?;
        let all_runs = self.all_runs(&now, gate_budget).max(1.0);
        let cost = |site: u64| {
            let function = self.functions.range(..=site).next_back().map_or(0, |(&start, _)| start);
            let (mut here, mut anywhere) = (0.0, 0.0);
            for (range, runs) in self.runs(function, &now, gate_budget) {
                here += if range.contains(&site) { runs as f64 } else { 0.0 };
                anywhere += runs as f64;
            }
            // Outside the copy, the function is taken to run its blocks in the same proportions.
            let loss = if here < LEAST_RUNS as f64 { UNCOUNTED_LOSS } else { here * BLOCKS_PER_DETOUR / anywhere };
            here * BLOCKS_PER_DETOUR / all_runs + loss * gate_budget.outside.get(&function).unwrap_or(&0.0)
        };
        let mut gates: Vec<(f64, u64)> = self.gates.keys().map(|&site| (cost(site), site)).collect();
        gates.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let mut spent = 0.0;
        let affordable = gates.iter().take_while(|(cost, _)| {
            spent += cost;
            spent <= gate_budget.budget
        });
        Ok(affordable.map(|&(_, site)| site).collect())
    }

    /// Keeps only the gates that threads have needed between two snapshots of a copy that is complete. Those are in the
    /// outermost frames, which are entered least often.
    pub fn settle_gates(&mut self, now: &Snapshot, before: &Snapshot) {
        let Some(mut gate_budget) = self.gate_budget.take() else { return };
        let recent = |counter: u64| now.get(counter).saturating_sub(before.get(counter));
        gate_budget.chosen.retain(|site| {
            let passes = self.gate_credits.get(site).map_or(0, |&index| recent(self.credits[index].0));
            let Some((start, tracked)) = self.functions.range(..=*site).next_back() else { return false };
            let runs = |at: &u64| {
                let blocks = tracked.copies.iter().flat_map(|copy| &copy.blocks);
                blocks.filter(|block| block.range.contains(at)).map(|block| recent(block.runs)).sum::<u64>()
            };
            // A gate in a loop is passed once and met many times, but nothing else catches its frame.
            passes > 0 && (runs(site) / MEETINGS_PER_PASS <= passes || runs(site) / 2 > runs(start))
        });
        self.gate_budget = Some(GateBudget { is_settled: true, ..gate_budget });
    }

    /// Blocks that seldom run, in the functions that have most time outside the copy. A frame that never returns is
    /// caught by a gate at one of those.
    pub fn rare_blocks(&self, now: &Snapshot, least_share: f64) -> Vec<u64> {
        let Some(gate_budget) = &self.gate_budget else { return Vec::new() };
        let (ideal, mut found) = ((self.all_runs(now, gate_budget) / RARE_SPACING).max(1.0), Vec::new());
        for (&function, _) in gate_budget.outside.iter().filter(|(_, share)| **share >= least_share) {
            let mut blocks: Vec<_> =
                self.runs(function, now, gate_budget).filter(|(_, runs)| *runs >= LEAST_RUNS).collect();
            let distance = |runs: u64| (runs as f64 / ideal).ln().abs();
            blocks.sort_unstable_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
            found.extend(blocks.iter().take(RARE_GATES).map(|(range, _)| range.start));
        }
        found
    }
}
