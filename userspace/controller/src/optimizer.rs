//! Turning counts into installed, optimized code.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_profile::{Kind, SummaryBuilder};
use reopt_rewrite::optimize::{self, Options, Pass, Unit};
use reopt_rewrite::{CodeMap, Refusal, sites};

use crate::Result;
use crate::arena::Region;
use crate::cache::Role;
use crate::patcher::Layer;
use crate::profiler::{Counts, Profiler};
use crate::subject::Subject;

/// Blocks that make up this many millionths of all that ran are hot; the others are only warm.
const HOT_PERCENTILE: u32 = 999_000;

/// The optimized code that is in use.
#[derive(Default)]
pub(crate) struct Installed {
    maps: Vec<CodeMap>,
    starts: Vec<u64>,
    pub bytes: u64,
    pub patches: usize,
}

impl Installed {
    pub fn functions(&self) -> usize {
        self.starts.len()
    }

    pub fn contains(&self, at: u64) -> bool {
        self.maps.iter().any(|map| map.range.contains(&at))
    }

    pub fn has_copies_in(&self, range: &Range<u64>) -> bool {
        self.starts.iter().any(|start| range.contains(start))
    }

    pub fn way_in(&self, original: u64) -> Option<u64> {
        self.maps.iter().find_map(|map| map.way_in(original))
    }

    /// Moves the threads that are in copied code into the copy, for loops that have no instruction to patch.
    pub fn move_threads_in(&self, subject: &mut Subject, profiler: &Profiler) -> Result<()> {
        subject.move_threads(
            |range| self.has_copies_in(range),
            |at, _| self.way_in(profiler.origin(at).map_or(Some(at), |(original, exact)| exact.then_some(original))?),
        )
    }
}

fn hot_count(counts: &[Counts]) -> u64 {
    let mut summary = SummaryBuilder::new(Kind::Instrumented);
    counts.iter().flat_map(|function| &function.counts.blocks).for_each(|block| summary.add_count(block.runs));
    summary.build().threshold(optimize::knob("HOT", HOT_PERCENTILE.into()) as u32).unwrap_or(0)
}

/// Replaces the patches that lead to the instrumented copy with ones that lead to optimized code.
pub(crate) fn install(subject: &mut Subject, counts: Vec<Counts>, disabled: &[Pass]) -> Result<Installed> {
    let options = Options { hot_count: hot_count(&counts), disabled: disabled.to_vec() };
    let mut by_arena: BTreeMap<usize, Vec<Counts>> = BTreeMap::new();
    for function in counts.into_iter().filter(|function| !function.counts.blocks.is_empty()) {
        if let Some(arena) = subject.arena_at(function.start)? {
            by_arena.entry(arena).or_default().push(function);
        }
    }
    let (mut installed, mut emitted) = (Installed::default(), Vec::new());
    for (arena, functions) in by_arena {
        let units: Vec<Unit> = functions.into_iter().filter_map(|function| unit(subject, function)).collect();
        let optimized = optimize::optimize(subject.cache.arenas[arena].room(Region::Optimized), &units, &options)?;
        subject.cache.claim(&subject.tracee.target, arena, Region::Optimized, &optimized.fragment)?;
        installed.starts.extend(units.iter().map(|unit| unit.function.start()));
        installed.bytes += u64::from(optimized.fragment.code_len);
        installed.maps.push(optimized.fragment.map());
        emitted.push((arena, optimized));
    }
    let mut patches = BTreeMap::new();
    for (arena, mut optimized) in emitted.into_iter().filter(|(_, optimized)| optimized.fragment.code_len > 0) {
        optimized.fragment.link_far(|original| installed.way_in(original));
        subject.cache.publish(&subject.tracee.target, arena, &optimized.fragment, Role::Optimized)?;
        patches.extend(optimized.sites.iter().filter_map(|&at| Some((at, sites::jump(at, installed.way_in(at)?)?))));
    }
    installed.patches = patches.len();
    subject.patch(Layer::Entries, patches)?;
    subject.dismiss_twins()?;
    Ok(installed)
}

fn unit(subject: &mut Subject, Counts { start, entries, counts }: Counts) -> Option<Unit> {
    let decoded = subject.code().copyable(start, &entries).and_then(|function| {
        // Leaving and coming back for each call would cost more than layout gains.
        let ran = |call: &Range<u64>| counts.blocks.iter().any(|block| block.range.end == call.start);
        if subject.call_free.is_some() && function.original_calls.iter().any(ran) {
            Err(Refusal::MakesCalls)
        } else {
            Ok(function)
        }
    });
    decoded.map(|function| Unit { function, counts }).map_err(|refusal| subject.skip(start, refusal, 0)).ok()
}
