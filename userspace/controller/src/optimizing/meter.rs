//! A few dozen progress counters, spread over the hot code. They are in the target only during a trial.

use std::collections::BTreeMap;
use std::time::Duration;

use reopt_process::{PAGE, Process};
use reopt_rewrite::instrument::{self, ProgressCounter};
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{BlockCount, Function, Insn};

use crate::counting::profiler::Counts;
use crate::error::Result;
use crate::optimizing::heat;
use crate::optimizing::layouts::Layouts;
use crate::patching::arena::{Owner, Region};
use crate::patching::cache::{Installable, Placement};
use crate::patching::checker::{self, Links};
use crate::patching::pacing;
use crate::patching::patcher::{self, Layer};
use crate::patching::target::Target;
use crate::patching::text::{Bytes, Change};
use reopt_policy::Slice;

/// The hot code is cut into this many parts that do equal work, and each part gets a counter.
const PARTS: usize = 48;
/// A counter is best hit once in this many bytes of executed code: some ten thousand times a second.
const IDEAL_SPACING: f64 = 1e6;
/// All counters together are hit at most once in this many bytes, or about a thousand instructions.
const LEAST_SPACING: f64 = 4e3;
/// A program that waits for memory hides the cost of counting, and may have no rarer block than its loop.
const LEAST_SPACING_WHILE_WAITING: f64 = 20.0;
const TRIES_PER_PART: usize = 8;
const MOST_PER_PART: usize = 4;
/// Threads should not share a cache line more often than they must.
const COUNTER_LEN: u64 = 64;

#[derive(Default)]
pub(crate) struct Meter {
    /// Of its stubs and counters.
    pub owner: Option<Owner>,
    /// For each arena, its first counter and their number.
    banks: Vec<(u64, usize)>,
    in_original: BTreeMap<u64, Bytes>,
    in_layouts: Vec<Change>,
    is_in: bool,
}

/// The target's CPU time and its counters at one moment.
#[derive(Clone)]
pub(crate) struct Reading(Duration, Vec<u64>);

impl Reading {
    pub fn since(&self, before: &Self) -> Slice {
        let counts = self.1.iter().zip(&before.1).map(|(now, before)| now.saturating_sub(*before) as f64);
        Slice { seconds: self.0.saturating_sub(before.0).as_secs_f64(), counts: counts.collect() }
    }
}

struct Choice {
    function: Function,
    site: Insn,
    runs: u64,
    /// The original's address, then the copies'.
    places: Vec<u64>,
}

impl Meter {
    /// Writes the stubs, but patches nothing. `parallelism` is the CPU time that the target uses per second.
    pub fn build(
        target: &mut Target,
        layouts: &Layouts,
        counts: &[Counts],
        parallelism: f64,
        waits_for_memory: bool,
    ) -> Result<Self> {
        let spacing =
            if waits_for_memory { LEAST_SPACING_WHILE_WAITING * parallelism.max(1.0).powi(2) } else { LEAST_SPACING };
        let mut by_arena: BTreeMap<usize, Vec<Choice>> = BTreeMap::new();
        for choice in choose(target, layouts, counts, parallelism.max(1.0), spacing.min(LEAST_SPACING))? {
            if let Some(arena) = target.arena_at(choice.site.at)? {
                by_arena.entry(arena).or_default().push(choice);
            }
        }
        let owner = target.cache.new_owner();
        let mut meter = Self { owner: Some(owner), ..Self::default() };
        for (arena, choices) in by_arena {
            let len = choices.len() as u64 * COUNTER_LEN;
            let first = match target.process.follows_forks() {
                true => target.take_shared(arena, len, owner)?.start,
                false => target.take(arena, Region::Data, len, owner)?,
            };
            target.cache.links.extend(layouts.live_owners().map(|layout| (owner, layout)));
            let counters: Vec<ProgressCounter> = (choices.iter().zip((first..).step_by(COUNTER_LEN as usize)))
                .map(|(Choice { function, site, places, .. }, counter)| ProgressCounter {
                    function,
                    site: *site,
                    counter,
                    places,
                })
                .collect();
            let made = instrument::emit_progress(target.cache.arenas[arena].room(Region::Counting), &counters)?;
            let links =
                Links { entries: &made.entries, detours: &made.detours, exits: &made.exits, ..Links::default() };
            let functions: BTreeMap<u64, &Function> =
                choices.iter().map(|it| (it.function.start(), &it.function)).collect();
            let Some(verified) = checker::check(target, arena, &made.fragment, functions.into_values(), &links)? else {
                continue;
            };
            let code = Installable::Verified(&verified, &made.fragment);
            target.install(code, Placement::Support(arena, owner))?;
            for (at, stub) in made.patches {
                if !layouts.contains(at) {
                    meter.in_original.extend(patcher::door(&target.modules, at, stub).filter(|_| target.may_patch(at)));
                } else if let Some(to) = sites::jump(at, stub) {
                    let mut from = Bytes::default();
                    target.process.read(at, &mut from)?;
                    meter.in_layouts.push(Change { at, from, to });
                }
            }
            meter.banks.push((first, choices.len()));
        }

        Ok(meter)
    }

    pub fn is_empty(&self) -> bool {
        self.banks.is_empty()
    }

    pub fn put_in(&mut self, target: &mut Target) -> Result<()> {
        self.is_in = true;
        // In this order, the guardian knows of the process for as long as any counter is in.
        target.patch(Layer::Progress, self.in_original.clone(), &[])?;
        target.rewrite(&self.in_layouts, false)
    }

    pub fn take_out(&mut self, target: &mut Target) -> Result<()> {
        if self.is_in {
            target.rewrite(&self.in_layouts.iter().map(|change| change.reversed()).collect::<Vec<_>>(), true)?;
            target.unpatch(&[Layer::Progress])?;
            self.is_in = false;
        }
        Ok(())
    }

    pub fn read(&self, process: &Process) -> Result<Reading> {
        let mut reading = Reading(process.work_time()?, Vec::new());
        for &(first, count) in &self.banks {
            let bytes = process.read_vec(first, count * COUNTER_LEN as usize)?;
            let words = bytes.as_chunks().0.iter().step_by(COUNTER_LEN as usize / 8);
            reading.1.extend(words.map(|word| u64::from_le_bytes(*word)));
        }
        Ok(reading)
    }
}

/// Code that is near in address tends to run at the same time, so parts by address cover all that the program does.
fn choose(
    target: &mut Target,
    layouts: &Layouts,
    counts: &[Counts],
    parallelism: f64,
    least_spacing: f64,
) -> Result<Vec<Choice>> {
    let blocks = counts.iter().flat_map(|function| heat::running(&function.counts).map(move |block| (function, block)));
    let mut blocks: Vec<(&Counts, &BlockCount)> = blocks.collect();
    blocks.sort_unstable_by_key(|(_, block)| block.range.start);
    let work: f64 = blocks.iter().map(|(_, block)| heat::block_work(block)).sum();
    let (ideal, mut budget) = (work / IDEAL_SPACING / parallelism, work / least_spacing / parallelism);
    let (mut parts, mut before) = (vec![Vec::new(); PARTS], 0.0);
    for (function, block) in blocks {
        if block.runs as f64 <= budget && block.range.end - block.range.start >= PATCH_LEN as u64 {
            parts[((before / work * PARTS as f64) as usize).min(PARTS - 1)].push((function, block));
        }
        before += heat::block_work(block);
    }
    let mut choices: Vec<Choice> = Vec::new();
    // A hot loop takes many parts for itself. One counter may run on one side only, so the others get its share.
    parts.retain(|part| !part.is_empty());
    let per_part = (PARTS / parts.len().max(1)).min(MOST_PER_PART);
    for mut part in parts {
        let distance = |block: &BlockCount| (block.runs as f64 / ideal).ln().abs();
        part.sort_unstable_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
        pacing::pause(target)?;
        let tries = part.iter().take(TRIES_PER_PART * per_part);
        let found = tries.filter_map(|(function, block)| choose_in(target, layouts, function, block));
        let new = found.filter(|new| choices.iter().all(|old| old.site.at != new.site.at));
        let mut new: Vec<Choice> = new.take(per_part).collect();
        new.sort_unstable_by_key(|choice| choice.site.at);
        new.dedup_by_key(|choice| choice.site.at);
        choices.append(&mut new);
    }
    choices.sort_unstable_by_key(|choice| choice.runs);
    choices.retain(|choice| {
        budget -= choice.runs as f64;
        budget >= 0.0
    });
    Ok(choices)
}

/// An instruction of the block that can be patched in every copy.
fn choose_in(target: &mut Target, layouts: &Layouts, counts: &Counts, block: &BlockCount) -> Option<Choice> {
    let function = target.patchable(counts.start, &counts.entries).ok()?;
    let arena = target.arena_at(counts.start).ok()??;
    let arena = &target.cache.arenas[arena];
    let (site, places) = instrument::progress_sites(&function, &block.range).into_iter().find_map(|site| {
        let copies: Vec<Vec<u64>> = layouts.live_maps().map(|map| map.copies_of(site.at)).collect::<Option<_>>()?;
        let places: Vec<u64> = [site.at].into_iter().chain(copies.into_iter().flatten()).collect();
        let is_patchable = |&at: &u64| {
            // A copy that was inlined into another arena is out of reach of the counter.
            let is_near = arena.contains(at);
            let bytes = target.process.read_vec(at, site.len.into()).unwrap_or_default();
            is_near && at % PAGE + PATCH_LEN as u64 <= PAGE && instrument::is_copy_of(&function, &site, at, &bytes)
        };
        places[1..].iter().all(is_patchable).then_some((site, places))
    })?;
    Some(Choice { function, site, runs: block.runs, places })
}
