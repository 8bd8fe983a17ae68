//! Adding functions to the instrumented copy, and linking what is already there to them.

use std::collections::{BTreeMap, BTreeSet};

use reopt_process::PAGE;
use reopt_rewrite::instrument::{self, Environment, Linker, MAX_SCOPE, MAX_SITES, PAIRS_LEN, TargetMap, control};
use reopt_rewrite::{Block, Function, Program};
use rustc_hash::FxHashMap;

use super::state::{Bank, Profiler, Requests, Slots};
use crate::error::{Error, Result};
use crate::patching::arena::{Owner, Region};
use crate::patching::cache::{Installable, Placement, Tables};
use crate::patching::checker::{self, Links};
use crate::patching::modules::Modules;
use crate::patching::target::Target;
use crate::patching::{pacing, restore};

/// The original code in one fragment, which bounds the controller's memory.
const BATCH_BYTES: usize = 256 << 10;
const MAX_COPIES: usize = 6;
/// For its runs, for the way out that falls through, and to spare.
const COUNTERS_PER_BLOCK: u64 = 4;
/// Each is a mapping, which adds to the cost of a fork.
const SHARED_BYTES: u64 = 1 << 20;

impl Profiler {
    /// Copies what is wished for, then links and patches. Returns the number of functions copied.
    pub fn grow(&mut self, target: &mut Target, requests: &Requests) -> Result<usize> {
        let mut by_arena: BTreeMap<usize, Vec<(u64, Vec<u64>)>> = BTreeMap::new();
        for (start, addresses) in self.missing(target, requests) {
            match target.arena_at(start)? {
                Some(arena) => by_arena.entry(arena).or_default().push((start, addresses)),
                None => target.skip(start, reopt_rewrite::Refusal::NoRoom, 0),
            }
        }
        let gated: BTreeSet<u64> = requests.gates.iter().copied().collect();
        let (mut copied, mut decoded) = (0, FxHashMap::default());
        for (arena, wanted) in by_arena {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            for (index, (start, addresses)) in wanted.iter().enumerate() {
                pacing::pause(target)?;
                match self.decode(target, *start, addresses) {
                    Ok(function) => {
                        bytes += function.bytes.len();
                        batch.push(function);
                    }
                    Err(refusal) => {
                        target.skip(*start, refusal, addresses.iter().filter_map(|at| requests.code.get(at)).sum())
                    }
                }
                if !batch.is_empty() && (bytes > BATCH_BYTES || index + 1 == wanted.len()) {
                    while !batch.is_empty() && !self.add(target, arena, &batch)? {
                        batch.retain(|function| !target.failed_check(function.start()));
                        self.functions.retain(|&start, known| !(known.copies.is_empty() && target.failed_check(start)));
                    }
                    (copied, bytes) = (copied + batch.len(), 0);
                    let is_gated = |function: &Function| gated.range(function.frame.range.clone()).next().is_some();
                    decoded.extend(batch.drain(..).filter(is_gated).map(|function| (function.start(), function)));
                }
            }
        }
        self.link(target)?;
        self.add_gates(target, &requests.gates, decoded)?;
        Ok(copied)
    }

    /// The functions to copy, or to copy again, each with the wished-for addresses in it. New entries are recorded.
    fn missing(&mut self, target: &mut Target, requests: &Requests) -> BTreeMap<u64, Vec<u64>> {
        let mut wanted: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
        let code = requests.code.iter().map(|(&at, &samples)| (at, samples, false));
        let others =
            requests.entries.iter().map(|&at| (at, 0, true)).chain(requests.gates.iter().map(|&at| (at, 0, false)));
        for (at, samples, is_entry) in code.chain(others) {
            let start = match target.modules.function_at(at) {
                Ok(function) => function.start,
                Err(refusal) => {
                    target.skip(at, refusal, samples);
                    continue;
                }
            };
            if let Some((_, skipped_samples)) = target.skipped.get_mut(&start) {
                *skipped_samples += samples;
                continue;
            }
            let covered = if is_entry { self.landed.contains(&at) } else { self.way_in(at).is_some() };
            let tracked = self.functions.entry(start).or_default();
            let tried = tracked.entries.contains(&at)
                || (!is_entry && tracked.call_tails.contains(&at))
                || tracked.original_calls.iter().any(|call| call.start == at);
            if tracked.copies.is_empty() || !(covered || tried || at == start || tracked.copies.len() >= MAX_COPIES) {
                if is_entry && at != start && !tried {
                    tracked.entries.push(at);
                }
                wanted.entry(start).or_default().push(at);
            }
        }
        for addresses in wanted.values_mut() {
            addresses.sort_unstable();
            addresses.dedup();
        }
        wanted
    }

    /// Decodes a function so that it has an instruction at each of `addresses`, which were seen to run.
    fn decode(
        &mut self,
        target: &mut Target,
        start: u64,
        addresses: &[u64],
    ) -> std::result::Result<Function, reopt_rewrite::Refusal> {
        let tracked = self.functions.entry(start).or_default();
        let mut decoded = target.code().copyable(start, &tracked.entries);
        if let Ok(function) = &decoded {
            let known =
                |at: u64| function.locate(at).is_some() || function.original_calls.iter().any(|call| call.start == at);
            let is_tail = |&at: &u64| function.blocks.iter().any(|block| block.is_call() && block.end == at + 1);
            let (tails, hidden): (Vec<u64>, Vec<u64>) =
                addresses.iter().copied().filter(|&at| !known(at)).partition(is_tail);
            tracked.call_tails.extend(tails);
            if !hidden.is_empty() {
                tracked.entries.extend(hidden);
                decoded = target.code().copyable(start, &tracked.entries);
            }
        }
        match &decoded {
            Ok(function) => tracked.original_calls = function.original_calls.clone(),
            Err(_) if tracked.copies.is_empty() => _ = self.functions.remove(&start),
            Err(_) => {}
        }
        decoded
    }

    pub(super) fn bank(&mut self, target: &mut Target, arena: usize) -> Result<Environment> {
        if let Some(bank) = self.banks.get(&arena) {
            return Ok(bank.environment);
        }
        target.cache.directory(&target.process)?;
        let tables @ Tables { pairs, targets } = match self.banks.values().next() {
            Some(bank) => Tables { pairs: bank.environment.pairs, targets: bank.environment.targets },
            None => empty_tables(target, arena, self.atomic)?,
        };
        let owner = self.claim_owner(target);
        let control = target.take(arena, Region::Data, control::LEN, owner)?;
        target.process.write(control + control::LOW, &control::CLOSED.to_le_bytes())?;
        let (cache, mut mapper, _) = target.space();
        cache.add_control(&mut mapper, control, tables)?;
        let environment = Environment { control, pairs, targets, atomic: self.atomic };
        self.banks.insert(arena, Bank { environment, counters: Default::default(), shared: 0..0 });
        Ok(environment)
    }

    /// Where `take_counters` will find up to `count` of them.
    fn next_counter(&mut self, target: &mut Target, arena: usize, count: u64) -> Result<u64> {
        let owner = self.claim_owner(target);
        let Some(bank) = self.banks.get_mut(&arena).filter(|_| target.process.follows_forks()) else {
            return Ok(target.cache.arenas[arena].room(Region::Data).start);
        };
        if bank.shared.end - bank.shared.start < count * 8 {
            bank.shared = target.take_shared(arena, SHARED_BYTES.max(count * 8), owner)?;
        }
        Ok(bank.shared.start)
    }

    /// Takes counters for the arena's bank, which must exist. Returns the first one's address.
    pub(super) fn take_counters(&mut self, target: &mut Target, arena: usize, count: u64) -> Result<u64> {
        let (at, owner) = (self.next_counter(target, arena, count)?, self.claim_owner(target));
        let Some(bank) = self.banks.get_mut(&arena) else { return Ok(at) };
        let end = if target.process.follows_forks() {
            bank.shared.start += count * 8;
            bank.shared.start
        } else {
            target.take(arena, Region::Data, count * 8, owner)?;
            // Up to the next one's place, so that they join.
            target.cache.arenas[arena].room(Region::Data).start
        };
        bank.counters.extend((at < end).then_some(at..end));
        Ok(at)
    }

    /// Returns false, having added none, if the copy of one fails its check.
    fn add(&mut self, target: &mut Target, arena: usize, functions: &[Function]) -> Result<bool> {
        let (environment, owner) = (self.bank(target, arena)?, self.claim_owner(target));
        let mut outgoing: Vec<u64> = Vec::new();
        for function in functions {
            let ends = function.blocks.iter().flat_map(onward);
            outgoing.extend(ends.filter(|&at| !function.contains(at) && !self.starts.contains_key(&at)));
        }
        outgoing.sort_unstable();
        outgoing.dedup();
        let slots = target.take(arena, Region::Counting, outgoing.len() as u64 * 8, owner)?;
        let blocks: usize = functions.iter().map(|function| function.blocks.len()).sum();
        let counters = self.next_counter(target, arena, blocks as u64 * COUNTERS_PER_BLOCK)?;
        let mut linker = BatchLinker::new(self, &target.modules, counters, slots);
        let emitted =
            instrument::emit(target.cache.arenas[arena].room(Region::Counting), &environment, functions, &mut linker)?;
        let BatchLinker { next_counter, slots, .. } = linker;
        let ends = functions.iter().flat_map(|function| function.blocks.iter().flat_map(onward));
        let mut exits: Vec<_> = ends.filter_map(|at| Some((at, *self.starts.get(&at)?))).collect();
        exits.sort_unstable_by_key(|&(_, copy)| copy);
        let links = Links {
            entries: &emitted.block_starts,
            landings: &emitted.landings,
            exits: &exits,
            slots_at: slots.base,
            slots: &slots.links.iter().map(|&(original, _)| original).collect::<Vec<_>>(),
            new_counters: counters..next_counter,
            observes: self.observations.is_some(),
            ..Links::default()
        };
        let Some(verified) = checker::check(target, arena, &emitted.fragment, functions, &links)? else {
            return Ok(false);
        };
        if self.take_counters(target, arena, (next_counter - counters) / 8)? != counters {
            return Err(Error::MemoryCap);
        }
        target.process.write(slots.base, &slots.bytes())?;
        target.install(Installable::Verified(&verified, &emitted.fragment), Placement::Support(arena, owner))?;
        self.slots.push(slots);
        self.sums.push((counters, emitted.sums));
        self.maps.push(emitted.fragment.map());
        self.starts.extend(emitted.block_starts);
        for (original, landing) in emitted.landings {
            self.landed.insert(original);
            match target.modules.at(original) {
                Some(module) if module.permanent => self.target_map.insert(original, landing, 0),
                _ if scope(&target.modules, original) == 0 => {}
                _ => self.target_map.insert(original, landing, scope(&target.modules, original)),
            }
        }
        for counted in emitted.functions {
            self.functions.entry(counted.start).or_default().copies.push(counted);
        }
        Ok(true)
    }

    /// Points slots and the target map at the newest copies. A running thread could see half of a pointer, so this
    /// takes a swap.
    fn link(&mut self, target: &mut Target) -> Result<()> {
        let Some(targets) = self.banks.values().next().map(|bank| bank.environment.targets) else { return Ok(()) };
        let mut writes: Vec<(u64, Vec<u8>)> = Vec::new();
        for slots in &mut self.slots {
            let mut changed = false;
            for (original, value) in &mut slots.links {
                if let Some(&copy) = self.starts.get(original) {
                    changed |= std::mem::replace(value, copy) != copy;
                }
            }
            writes.extend(changed.then(|| (slots.base, slots.bytes())));
        }
        writes.extend(self.target_map.take_changes().into_iter().map(|(offset, page)| (targets + offset, page)));
        target.write_tables(&writes)
    }

    /// Follows a linker stub that the loader has bound since the code that calls it was copied.
    pub(super) fn rebind(&mut self, target: &mut Target, stub: u64) -> u64 {
        let callee = target.code().callee(stub);
        if callee.address != stub && !callee.looks_at_caller {
            let links = self.slots.iter_mut().flat_map(|slots| &mut slots.links);
            links.filter(|(original, _)| *original == stub).for_each(|(original, _)| *original = callee.address);
        }
        callee.address
    }
}

impl Slots {
    fn bytes(&self) -> Vec<u8> {
        self.links.iter().flat_map(|(_, value)| value.to_le_bytes()).collect()
    }
}

/// Takes over an earlier copy's tables if there are any. Once its code is dismissed, that starts no more searches, but a
/// frame that returns into it may count a few stray pairs, which `exact` counts cannot have.
fn empty_tables(target: &mut Target, arena: usize, exact: bool) -> Result<Tables> {
    let (with_forks, mappings) = (target.process.follows_forks(), target.process.mappings()?);
    let is_own = |tables: &Tables| mappings.iter().any(|it| it.range.contains(&tables.pairs) && !it.shared);
    let Some(tables) = target.cache.spare_tables.filter(|tables| !exact && !with_forks && is_own(tables)) else {
        let owner = if exact { Owner::LASTING } else { Owner::TABLES };
        let shared = with_forks.then(|| target.take_shared(arena, PAIRS_LEN, owner)).transpose()?;
        // Whole pages, so that no entry of a table straddles two.
        let mut pages = |region, len| target.take(arena, region, len + PAGE, owner).map(|at| at.next_multiple_of(PAGE));
        let pairs = shared.map_or_else(|| pages(Region::Data, PAIRS_LEN), |shared| Ok(shared.start))?;
        return Ok(Tables { pairs, targets: pages(Region::Counting, TargetMap::LEN)? });
    };
    restore::dismiss_copies(target)?;
    const EMPTY: [u8; PAGE as usize] = [0; PAGE as usize];
    let used_pages = |start: u64, len: u64| -> Result<Vec<u64>> {
        let mut pages = target.process.private_pages(start..start + len)?;
        pages.retain(|&at| !target.process.read_vec(at, EMPTY.len()).is_ok_and(|bytes| bytes == EMPTY));
        Ok(pages)
    };
    let (pairs, targets) = (used_pages(tables.pairs, PAIRS_LEN)?, used_pages(tables.targets, TargetMap::LEN)?);
    pairs.iter().try_for_each(|&at| target.process.write(at, &EMPTY))?;
    // A thread that is still in a search must not see half an entry.
    target.write_tables(&targets.into_iter().map(|at| (at, EMPTY.to_vec())).collect::<Vec<_>>())?;
    Ok(tables)
}

/// The addresses that a block may jump to, call or run into.
pub(super) fn onward(block: &Block) -> impl Iterator<Item = u64> {
    block.destination().map(|to| to.address).into_iter().chain([block.end])
}

/// Zero once the scopes have run out.
fn scope(modules: &Modules, at: u64) -> u16 {
    modules.at(at).and_then(|module| u16::try_from(module.id + 1).ok()).filter(|&id| id <= MAX_SCOPE).unwrap_or(0)
}

pub(super) struct BatchLinker<'a> {
    profiler: &'a mut Profiler,
    modules: &'a Modules,
    next_counter: u64,
    slots: Slots,
    slot_of: FxHashMap<u64, u64>,
}

impl<'a> BatchLinker<'a> {
    /// Hands out counters and slots from these addresses on.
    pub fn new(profiler: &'a mut Profiler, modules: &'a Modules, counters: u64, slots: u64) -> Self {
        let slots = Slots { base: slots, links: Vec::new() };
        Self { profiler, modules, next_counter: counters, slots, slot_of: FxHashMap::default() }
    }
}

impl Linker for BatchLinker<'_> {
    fn counter(&mut self) -> u64 {
        self.next_counter += 8;
        self.next_counter - 8
    }

    fn allows_sums(&self) -> bool {
        !self.profiler.atomic && self.profiler.observations.is_none()
    }

    fn starts_function(&self, at: u64) -> bool {
        self.modules.any_function_at(at).is_ok_and(|function| function.start == at)
    }

    fn site(&mut self, function: u64, at: u64) -> u32 {
        if self.profiler.sites.len() as u32 + 1 >= MAX_SITES {
            return 0;
        }
        self.profiler.sites.push((function, at));
        self.profiler.sites.len() as u32
    }

    fn observations(&self) -> Option<u64> {
        self.profiler.observations.as_ref().map(|observations| observations.table)
    }

    fn observe(&mut self, at: u64, what: instrument::Observation) -> u32 {
        self.profiler.observations.as_mut().map_or(0, |observations| observations.number(at, what))
    }

    fn scope(&self, function: u64) -> u16 {
        scope(self.modules, function)
    }

    fn copy_of(&self, original: u64) -> Option<u64> {
        self.profiler.starts.get(&original).copied()
    }

    fn slot(&mut self, original: u64) -> u64 {
        *self.slot_of.entry(original).or_insert_with(|| {
            self.slots.links.push((original, original));
            self.slots.base + (self.slots.links.len() as u64 - 1) * 8
        })
    }
}
