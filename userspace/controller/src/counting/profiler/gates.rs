//! The patches through which threads enter the instrumented copy.

use std::collections::BTreeMap;

use reopt_rewrite::instrument::{self, CountedFunction, Gate};
use reopt_rewrite::sites::{self, Door, Site};
use reopt_rewrite::{Function, Insn};

use super::state::Profiler;
use crate::error::Result;
use crate::patching::arena::Region;
use crate::patching::cache::{Installable, Placement};
use crate::patching::call_doors;
use crate::patching::checker::{self, Links};
use crate::patching::pacing;
use crate::patching::patcher::{self, Layer};
use crate::patching::target::Target;

/// Each new gate costs its function another gate copy.
const MAX_GATE_ENTRIES: usize = 24;
const BATCH_FUNCTIONS: usize = 1024;

type Decoded = rustc_hash::FxHashMap<u64, Function>;

impl Profiler {
    /// Lets threads in soon after each of `addresses`, where their functions are copied. Some of those are `decoded`.
    pub(super) fn add_gates(&mut self, target: &mut Target, addresses: &[u64], mut decoded: Decoded) -> Result<()> {
        let mut by_arena: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
        for &at in addresses {
            let Ok(range) = target.modules.function_at(at) else { continue };
            let Some(tracked) = self.functions.get_mut(&range.start).filter(|t| !t.copies.is_empty()) else { continue };
            let has_room = self.atomic || tracked.gate_entries.len() < MAX_GATE_ENTRIES;
            match tracked.gate_entries.iter_mut().find(|(known, _)| *known == at) {
                Some((_, is_needed @ false)) => *is_needed = true,
                None if has_room => tracked.gate_entries.push((at, self.atomic)),
                _ => continue,
            }
            if let Some(arena) = target.arena_at(at)? {
                by_arena.entry(arena).or_default().push(range.start);
            }
        }
        for (arena, mut starts) in by_arena {
            starts.sort_unstable();
            starts.dedup();
            for batch in starts.chunks(BATCH_FUNCTIONS) {
                self.add_gate_copies(target, arena, batch, &mut decoded)?;
            }
        }
        if self.gate_budget.as_mut().is_some_and(|budget| budget.puts_off_swap(target)) {
            return Ok(());
        }
        self.patch_gates(target)
    }

    pub fn patch_gates(&mut self, target: &mut Target) -> Result<()> {
        let sites = self.choose_gates(target)?.into_iter();
        let jumps = sites.filter(|&site| target.may_patch(site));
        let jumps = jumps.filter_map(|site| patcher::door(&target.modules, site, self.gates[&site]));
        let jumps = jumps.collect();
        target.purse.gate_loss = self.gate_loss();
        target.patch(Layer::Gates, jumps, &[])
    }

    fn add_gate_copies(
        &mut self,
        target: &mut Target,
        arena: usize,
        starts: &[u64],
        decoded: &mut Decoded,
    ) -> Result<()> {
        let Some(environment) = self.banks.get(&arena).map(|bank| bank.environment) else { return Ok(()) };
        let mut found: Vec<(Function, Vec<Site>)> = Vec::new();
        for start in starts {
            pacing::pause(target)?;
            if target.failed_check(*start) {
                continue;
            }
            let tracked = &self.functions[start];
            let function = decoded.remove(start).or_else(|| target.code().copyable(*start, &tracked.entries).ok());
            let Some(function) = function else { continue };
            let mut sites: Vec<Site> = Vec::new();
            for &(entry, is_needed) in &tracked.gate_entries {
                let find = |may_save_flags: bool| {
                    let fits = |insn: &Insn| (may_save_flags || insn.flags_dead()) && self.way_in(insn.at).is_some();
                    sites::for_gates(&function, entry, fits)
                };
                // A gate that has to save the flags costs ten times as much, even when closed or if we are killed.
                let mut new = find(self.atomic);
                if new.is_empty() && is_needed {
                    new = find(true);
                }
                new.retain(|site| sites.iter().all(|known| known.insn.at != site.insn.at));
                sites.append(&mut new);
            }
            if sites.iter().any(|site| !self.gates.contains_key(&site.insn.at)) {
                found.push((function, sites));
            }
        }
        if found.is_empty() {
            return Ok(());
        }
        let mut counter = self.take_counters(target, arena, found.iter().map(|(_, sites)| sites.len() as u64).sum())?;
        let mut copies = Vec::new();
        for (function, sites) in &found {
            let mut gates = Vec::new();
            for site in sites {
                gates.extend(self.way_in(site.insn.at).map(|instrumented| Gate {
                    site: site.insn,
                    instrumented,
                    counter,
                }));
                let copy = self.functions[&function.start()].copies.last();
                self.gate_credits.extend(copy.map(|_| (site.insn.at, self.credits.len())));
                self.credits.extend(copy.map(|copy| (counter, bypassed(function, copy, site))));
                counter += 8;
            }
            copies.push((function, gates));
        }
        let emitted =
            instrument::emit_gate_copies(target.cache.arenas[arena].room(Region::Counting), &environment, &copies)?;
        let gates = copies.iter().flat_map(|(_, gates)| gates);
        let mut exits: Vec<_> = gates.map(|gate| (gate.site.at, gate.instrumented)).collect();
        exits.sort_unstable_by_key(|&(_, copy)| copy);
        let links = Links { entries: &emitted.patches, exits: &exits, ..Links::default() };
        let Some(verified) =
            checker::check(target, arena, &emitted.fragment, found.iter().map(|(function, _)| function), &links)?
        else {
            return self.add_gate_copies(target, arena, starts, decoded);
        };
        let owner = self.claim_owner(target);
        target.install(Installable::Verified(&verified, &emitted.fragment), Placement::Support(arena, owner))?;
        self.gate_maps.push(emitted.fragment.map());
        self.gates.extend(emitted.patches);
        let calls = found.iter().flat_map(|(_, sites)| sites).filter(|site| site.insn.door == Some(Door::Call));
        // Until it has its stub, a call must not be patched.
        let calls: Vec<_> = calls.filter_map(|site| self.gates.remove_entry(&site.insn.at)).collect();
        self.gates.extend(call_doors::install(target, (arena, owner), calls)?);
        Ok(())
    }

    /// Moves the running threads that are in copied functions into the copy, for loops that have no instruction to patch.
    pub fn move_threads_in(&self, target: &mut Target, stacks: &std::ops::Range<u64>) -> Result<()> {
        let live = target.live.clone();
        target.move_threads(
            |range| self.has_copies_in(range),
            |reopt_process::Position { ip: at, sp: stack }| {
                let origin = self.origin(at).or_else(|| live.iter().find_map(|(_, map)| map.origin(at)));
                let original = origin.map_or(Some(at), |(original, exact)| exact.then_some(original))?;
                self.way_in(original).filter(|_| stacks.contains(&stack) && !self.is_instrumented(at))
            },
        )
    }
}

/// The counters that a thread would have passed between the gate's entry and its site, had it been in the copy.
pub(super) fn bypassed(function: &Function, copy: &CountedFunction, site: &Site) -> Vec<u64> {
    let mut counters = Vec::new();
    let counted = |index: usize| {
        let start = function.blocks[index].start;
        copy.blocks.binary_search_by_key(&start, |block| block.range.start).ok().map(|index| &copy.blocks[index])
    };
    for (step, block) in site.path.iter().enumerate().filter_map(|(step, &index)| Some((step, counted(index)?))) {
        let next = site.path.get(step + 1).and_then(|&index| counted(index));
        if next.is_some() || block.counted_before <= site.insn.at {
            counters.push(block.runs);
        }
        // A block that only this branch reaches shares its counter, and is dealt with in the next step.
        let falls = next.filter(|next| next.range.start == block.range.end);
        counters.extend(falls.and_then(|next| block.not_taken.filter(|&counter| counter != next.runs)));
    }
    counters
}
