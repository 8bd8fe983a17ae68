//! Guessing what else runs, besides the functions that were sampled.
//!
//! A pilot follows the exits of its copy, step by step. A launch gets one step, and much of its time is in functions that
//! are too small to have been sampled. So small callees are copied on suspicion.

use std::collections::BTreeSet;

use reopt_rewrite::sites::{self, CALL, JUMP};
use rustc_hash::FxHashMap;

use crate::patching::modules::Modules;

const DEPTH: usize = 4;
/// Each level of calls may add this much of the code that the one before has.
const GROWTH: f64 = 0.5;
/// But always this many bytes.
const LEAST_BYTES: u64 = 64 << 10;

/// The starts of the functions that `seeds` are likely to call, and that are not `known`. Those that are called from many
/// places for their size come first.
pub(super) fn likely(modules: &Modules, seeds: Vec<u64>, mut known: BTreeSet<u64>) -> Vec<u64> {
    let size = |start: u64| modules.function_at(start).map_or(0, |range| range.end - range.start);
    let (mut found, mut level) = (Vec::new(), seeds);
    for _ in 0..DEPTH {
        let mut calls = FxHashMap::<u64, u64>::default();
        for callee in level.iter().flat_map(|&start| callees(modules, start)).filter(|it| !known.contains(it)) {
            *calls.entry(callee).or_default() += 1;
        }
        let mut ranked: Vec<_> =
            calls.into_iter().map(|(start, calls)| (size(start) / calls, size(start), start)).collect();
        ranked.sort_unstable();
        let mut room = LEAST_BYTES.max((level.iter().map(|&start| size(start)).sum::<u64>() as f64 * GROWTH) as u64);
        level = ranked
            .into_iter()
            .map_while(|(_, size, start)| room.checked_sub(size).map(|left| room = left).map(|()| start))
            .collect();
        known.extend(&level);
        found.extend(&level);
    }
    found
}

/// Whatever looks like a call or a jump to the start of a function in the same module. A wrong guess costs only a copy.
fn callees(modules: &Modules, start: u64) -> BTreeSet<u64> {
    let (Some(module), Ok(range)) = (modules.at(start), modules.function_at(start)) else { return BTreeSet::new() };
    let bytes = module.image.read(module.svma(range.start), range.end - range.start).unwrap_or_default();
    let target = |offset: usize| sites::leads_to(range.start + offset as u64, *bytes[offset..].first_chunk()?);
    let is_start = |to: &u64| module.extent.contains(to) && modules.function_at(*to).is_ok_and(|it| it.start == *to);
    memchr::memchr2_iter(CALL, JUMP, &bytes).filter_map(target).filter(is_start).collect()
}
