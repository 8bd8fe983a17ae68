//! Turning counts into optimized code that is ready to install.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use reopt_check::Verified;
use reopt_profile::{Kind, SummaryBuilder};
use reopt_rewrite::optimize::{self, Optimized, Options, Unit};
use reopt_rewrite::{EmitError, Function, Refusal};

use crate::counting::profiler::Counts;
use crate::error::Result;
use crate::optimizing::heat;
use crate::patching::arena::Region;
use crate::patching::cache_space;
use crate::patching::checker::{self, Links};
use crate::patching::pacing::{self, Pauses};
use crate::patching::target::Target;

/// Blocks that make up this many millionths of all that ran are hot; the others are only warm.
const HOT_PERCENTILE: u32 = 999_900;
/// Optimized code is seldom more than this many times as large as the blocks that it copies.
const LIKELY_GROWTH: u64 = 3;

/// Code for a group of functions. It has taken no space yet, so it must be installed or dropped before the next is made.
#[derive(Clone, Default)]
pub(crate) struct Draft {
    pub starts: Vec<u64>,
    pub parts: Vec<Part>,
    /// For each part. They are linked to each other.
    pub verified: Vec<Verified>,
}

#[derive(Clone)]
pub(crate) struct Part {
    pub arena: usize,
    /// Where its counters start.
    pub counters: u64,
    pub optimized: Optimized,
}

impl Draft {
    pub fn has_prefetches(&self) -> bool {
        self.parts.iter().any(|part| part.optimized.has_prefetches)
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.optimized.fragment.code_len)).sum()
    }
}

pub(crate) fn hot_count(counts: &[Counts]) -> u64 {
    let mut summary = SummaryBuilder::new(Kind::Instrumented);
    counts.iter().flat_map(|function| &function.counts.blocks).for_each(|block| summary.add_count(block.runs));
    summary.build().threshold(HOT_PERCENTILE).unwrap_or(0)
}

/// How to optimize these counts, given the user's options.
pub(crate) fn options(chosen: &crate::options::Options, counts: &[Counts]) -> Options {
    Options {
        hot_count: hot_count(counts),
        disabled: chosen.disabled_passes.clone(),
        dump: chosen.dump_pass,
        is_for_skylake: reopt_rewrite::optimize::is_skylake(std::arch::x86_64::__cpuid(1).eax),
        ..Options::default()
    }
}

/// Each arena's part is made for the program's own cache space, or else for the arena's room.
pub(crate) fn draft(target: &mut Target, counts: &[&Counts], options: &Options) -> Result<Draft> {
    let mut by_arena: BTreeMap<usize, Vec<&Counts>> = BTreeMap::new();
    for function in counts.iter().filter(|function| !function.counts.blocks.is_empty()) {
        if let Some(arena) = target.arena_at(function.start)? {
            by_arena.entry(arena).or_default().push(function);
        }
    }
    let mut draft = Draft::default();
    for (arena, functions) in by_arena {
        let options = &Options { counters: target.cache.arenas[arena].room(Region::Data), ..options.clone() };
        let (starts, mut optimized, verified) = loop {
            // Each try leaves out the functions whose copies have failed the check.
            let mut units = units(target, &functions)?;
            let starts: Vec<u64> = units.iter().map(|unit| unit.function.start()).collect();
            let guests = guests(&units, counts, &target.cache.arenas[arena].range());
            units.extend(guests.into_iter().filter_map(|function| unit(target, function)));
            if let Some((optimized, verified)) = checked(target, arena, units, options)? {
                break (starts, optimized, verified);
            }
        };
        draft.starts.extend(starts);
        if let Some(dump) = optimized.dump.take() {
            let _ = std::io::Write::write_all(&mut std::io::stderr(), dump.as_bytes());
        }
        if optimized.fragment.code_len > 0 {
            optimized.sites.retain(|&site| target.may_patch(site));
            draft.parts.push(Part { arena, counters: options.counters.start, optimized });
            draft.verified.push(verified);
        }
    }
    Verified::link(&mut draft.verified);
    draft.starts.retain(|&start| !target.failed_check(start));
    Ok(draft)
}

fn units(target: &mut Target, functions: &[&Counts]) -> Result<Vec<Unit>> {
    let mut units = Vec::with_capacity(functions.len());
    for function in functions {
        pacing::prepare_module(target, function.start).and_then(|()| pacing::pause(target))?;
        units.extend(unit(target, function));
    }
    Ok(units)
}

/// `None` if the copy of some function fails the check.
fn checked(
    target: &mut Target,
    arena: usize,
    units: Vec<Unit>,
    options: &Options,
) -> Result<Option<(Optimized, Verified)>> {
    let in_text = cache_space::room_in_text(target, arena).filter(|room| fits_at_all(&units, room));
    let optimized = match in_text.map(|room| emit(target, room, &units, options)).transpose()? {
        Some(Ok(optimized)) => optimized,
        _ => emit_low(target, arena, &units, options)?,
    };
    let new_counters = options.counters.start..options.counters.start + optimized.data_len();
    let links = Links { new_counters, ..Links::default() };
    // The check takes much memory, and needs only each function's bytes and frame.
    let originals: Vec<Function> = units.into_iter().map(Unit::into_undecoded).collect();
    reopt_process::return_free_memory();
    let verified = checker::check(target, arena, &optimized.fragment, &originals, &links)?;
    Ok(verified.map(|verified| (optimized, verified)))
}

type Emitted = std::result::Result<Optimized, EmitError>;

fn emit(target: &mut Target, room: Range<u64>, units: &[Unit], options: &Options) -> Result<Emitted> {
    let mut pauses = Pauses(Ok(()));
    let emitted = optimize::optimize_with_pauses(room, units, options, &mut || pauses.pause(target));
    pauses.0.map(|()| emitted)
}

/// Emits into the lowest free stretch that is likely to hold the code, so that few huge pages are in use.
fn emit_low(target: &mut Target, arena: usize, units: &[Unit], options: &Options) -> Result<Optimized> {
    let mut within = |len: u64| {
        target.cache.arenas[arena].aim(Region::Optimized, len);
        emit(target, target.cache.arenas[arena].room(Region::Optimized), units, options)
    };
    Ok(match within(units.iter().map(|unit| heat::size(&unit.counts)).sum::<u64>() * LIKELY_GROWTH)? {
        Err(EmitError::Full) => within(u64::MAX)??,
        outcome => outcome?,
    })
}

fn fits_at_all(units: &[Unit], room: &Range<u64>) -> bool {
    units.iter().map(|unit| heat::size(&unit.counts)).sum::<u64>() <= room.end - room.start
}

/// The functions that `units` call but that belong to a distant arena, such as a program's `memcpy` and `strlen`.
fn guests<'a>(units: &[Unit], counts: &[&'a Counts], arena: &Range<u64>) -> Vec<&'a Counts> {
    let blocks = units.iter().flat_map(|unit| &unit.function.blocks).filter(|block| block.is_call());
    let callees = blocks.filter_map(|block| Some(block.destination()?.address));
    let distant: BTreeSet<u64> = callees.filter(|callee| callee.abs_diff(arena.start) > 1 << 32).collect();
    counts.iter().copied().filter(|function| distant.contains(&function.start)).collect()
}

fn unit(target: &mut Target, &Counts { start, ref entries, ref counts }: &Counts) -> Option<Unit> {
    if target.failed_check(start) {
        return None;
    }
    let decoded = target.patchable(start, entries).and_then(|function| {
        // Leaving and coming back for each call would cost more than layout gains.
        let ran = |call: &Range<u64>| counts.blocks.iter().any(|block| block.range.end == call.start);
        if target.call_free.is_some() && function.original_calls.iter().any(ran) {
            Err(Refusal::MakesCalls)
        } else {
            Ok(function)
        }
    });
    decoded.map(|function| Unit::new(function, counts.clone())).map_err(|refusal| target.skip(start, refusal, 0)).ok()
}
