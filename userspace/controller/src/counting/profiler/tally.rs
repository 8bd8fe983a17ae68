//! Reading the counters, and what they say is still missing from the copy. The target could have written anything
//! there, so they only ever steer choices.

use std::collections::BTreeMap;

use reopt_process::Process;
use reopt_rewrite::instrument::{self, PAIRS_LEN, Sum};
use reopt_rewrite::{BlockCount, FunctionCounts, Refusal};
use rustc_hash::FxHashMap;

use super::snapshot::Snapshot;
use super::state::{Profiler, Requests};
use crate::error::Result;
use crate::patching::target::Target;

/// What was counted in one function, and the entries that it must be decoded with.
#[derive(Clone)]
pub(crate) struct Counts {
    pub start: u64,
    pub entries: Vec<u64>,
    pub counts: FunctionCounts,
}

impl Counts {
    /// The same for a process in which `moved` gives the counterpart of an address. Paths through loops are left out.
    pub fn moved(self, moved: impl Fn(u64) -> Option<u64>) -> Option<Self> {
        let distance = moved(self.start)?.wrapping_sub(self.start);
        let here = |at: u64| at.wrapping_add(distance);
        let block = |it: BlockCount| BlockCount { range: here(it.range.start)..here(it.range.end), ..it };
        let site = |(at, targets): (u64, Vec<(u64, u64)>)| {
            (here(at), targets.into_iter().filter_map(|(to, count)| Some((moved(to)?, count))).collect())
        };
        let FunctionCounts { blocks, targets, .. } = self.counts;
        let (blocks, targets) = (blocks.into_iter().map(block).collect(), targets.into_iter().map(site).collect());
        let counts = FunctionCounts { blocks, targets, loops: Vec::new() };
        Some(Self { start: here(self.start), entries: self.entries.into_iter().map(here).collect(), counts })
    }
}

impl Profiler {
    pub fn snapshot(&self, process: &Process) -> Result<Snapshot> {
        self.snapshot_with(|at, len| Ok(process.read_vec(at, len)?))
    }

    pub fn snapshot_with(&self, read: impl Fn(u64, usize) -> Result<Vec<u8>>) -> Result<Snapshot> {
        let counters = self.banks.values().flat_map(|bank| bank.counters.iter().cloned());
        let pairs = self.banks.values().next().map(|bank| bank.environment.pairs);
        let mut snapshot = Snapshot::read(counters, pairs, &read, Some)?;
        if let Some(observations) = &self.observations {
            let table = read(observations.table, PAIRS_LEN as usize)?;
            snapshot.observed = instrument::pairs(&table).map(|(site, value, count)| ((site, value), count)).collect();
        }
        self.complete(&mut snapshot);
        Ok(snapshot)
    }

    /// Fills in the counts that follow from others.
    pub(super) fn complete(&self, snapshot: &mut Snapshot) {
        for (gate, bypassed) in &self.credits {
            let passed = snapshot.get(*gate);
            for &counter in bypassed {
                if let Some(word) = snapshot.word(counter) {
                    *word = word.saturating_add(passed);
                }
            }
        }
        self.sums.iter().for_each(|(first, sums)| Sum::complete(sums, snapshot.words_from(*first)));
    }

    /// Whether the block that holds `at`, in this function, has run in the copy.
    pub fn has_run(&self, now: &Snapshot, function: u64, at: u64) -> bool {
        self.functions.get(&function).into_iter().flat_map(|tracked| &tracked.copies).any(|copy| {
            let block = copy.blocks[..copy.blocks.partition_point(|block| block.range.start <= at)].last();
            block.is_some_and(|block| at < block.range.end && now.get(block.runs) > 0)
        })
    }

    /// Adds the places at which threads have left the copy. Returns their share of all blocks run since `before`.
    pub fn request_exits(
        &mut self,
        target: &mut Target,
        now: &Snapshot,
        before: &Snapshot,
        requests: &mut Requests,
    ) -> f64 {
        let recent = |counter: u64| now.get(counter).saturating_sub(before.get(counter)) as f64;
        let (mut exits, mut total): (FxHashMap<u64, f64>, f64) = Default::default();
        for tracked in self.functions.values() {
            for block in tracked.copies.iter().flat_map(|copy| &copy.blocks).filter(|block| now.get(block.runs) > 0) {
                total += recent(block.runs);
                let left = block.not_taken.is_none_or(|not_taken| now.get(not_taken) < now.get(block.runs));
                if let Some(to) = block.outgoing.filter(|to| left && !self.starts.contains_key(to)) {
                    *exits.entry(to).or_default() += recent(block.runs) - block.not_taken.map_or(0.0, recent);
                }
                let calls = tracked.original_calls.iter().filter(|call| call.start == block.range.end);
                requests.gates.extend(calls.map(|call| call.end).filter(|_| target.call_free.is_none()));
            }
        }
        for (&(site, to), &count) in &now.pairs {
            let Some(&(_, from)) = self.sites.get((site as usize).wrapping_sub(1)) else { continue };
            if !self.landed.contains(&to) {
                *exits.entry(to).or_default() +=
                    count.saturating_sub(before.pairs.get(&(site, to)).copied().unwrap_or(0)) as f64;
            }
            // The target map does not lead into another library that can be unloaded.
            if target.modules.at(to).is_some_and(|module| !module.permanent && !module.extent.contains(&from)) {
                requests.gates.push(to);
            }
        }
        let mut missed = 0.0;
        for (to, count) in exits {
            let to =
                if target.modules.function_at(to) == Err(Refusal::LinkerStub) { self.rebind(target, to) } else { to };
            let Ok(function) = target.modules.function_at(to) else { continue };
            if !target.skipped.contains_key(&function.start) {
                missed += if self.functions.contains_key(&function.start) { 0.0 } else { count };
                requests.entries.push(to);
            }
        }
        missed / total.max(1.0)
    }

    /// The counts between two snapshots, for every function. With `keep_earlier`, what ran only before counts once.
    pub fn counts(&self, now: &Snapshot, before: &Snapshot, keep_earlier: bool) -> Vec<Counts> {
        let difference = |now: u64, before: u64| now.saturating_sub(before).max(u64::from(keep_earlier && now > 0));
        let recent = |counter: u64| now.get(counter).saturating_sub(before.get(counter));
        let mut all: BTreeMap<u64, Counts> = BTreeMap::new();
        for (&start, tracked) in &self.functions {
            let mut counts = FunctionCounts::default();
            for block in tracked.copies.iter().flat_map(|copy| &copy.blocks).filter(|block| now.get(block.runs) > 0) {
                let runs = difference(now.get(block.runs), before.get(block.runs));
                let taken = block.not_taken.map_or(0, |not_taken| match recent(block.runs) {
                    0 => runs * u64::from(now.get(not_taken) < now.get(block.runs) / 2 + 1),
                    _ => runs.saturating_sub(recent(not_taken)),
                });
                counts.blocks.push(BlockCount { range: block.range.clone(), runs, taken });
            }
            all.insert(start, Counts { start, entries: tracked.entries.clone(), counts });
        }
        for (&(site, target), &count) in &now.pairs {
            let count = difference(count, before.pairs.get(&(site, target)).copied().unwrap_or(0));
            let Some((function, at)) = self.sites.get((site as usize).wrapping_sub(1)).filter(|_| count > 0) else {
                continue;
            };
            let Some(targets) = all.get_mut(function).map(|found| found.counts.targets.entry(*at).or_default()) else {
                continue;
            };
            match targets.iter_mut().find(|(known, _)| *known == target) {
                Some((_, total)) => *total = total.saturating_add(count),
                None => targets.push((target, count)),
            }
        }
        all.into_values().collect()
    }
}
