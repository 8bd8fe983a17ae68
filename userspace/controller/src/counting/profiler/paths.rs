//! Hanging path copies off the instrumented copy.

use std::collections::BTreeMap;

use reopt_process::PAGE;
use reopt_rewrite::instrument::{CountedBlock, CountedFunction};
use reopt_rewrite::loops::{self, Region, Request, record};
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{Function, listing};

use super::grow::{BatchLinker, onward};
use super::state::{PathCopy, Profiler};
use crate::error::Result;
use crate::patching::arena;
use crate::patching::cache::{Installable, Placement};
use crate::patching::checker::{self, Links};
use crate::patching::target::Target;
use crate::patching::text::Change;

/// A long run makes no more than this many.
const MAX_PATH_COPIES: usize = 1024;

impl Profiler {
    /// Leads into a path copy of each region, all of them in one arena. Returns the address of each one's record, which
    /// is blank, or `None` where nothing can lead to a copy.
    pub fn add_path_copies(
        &mut self,
        target: &mut Target,
        arena: usize,
        regions: &[(&Function, &Region)],
    ) -> Result<Vec<Option<u64>>> {
        // What an earlier round left unspent would keep an outer loop waiting.
        for copy in &self.path_copies {
            target.process.write(copy.record + record::LEFT, &0u64.to_le_bytes())?;
        }
        let missing = regions.iter().filter(|(function, region)| self.path_copy(function, region).is_none());
        let missing =
            missing.filter_map(|&(function, region)| Some((function, region, self.counted(function)?.clone())));
        // A path copy that declines goes on at the instruction after its patch, so that must replace a probe.
        let missing = missing.filter(|(_, region, counted)| !counted.blocks[region.blocks[0].index].is_summed);
        let mut missing: Vec<_> = missing.take(MAX_PATH_COPIES.saturating_sub(self.path_copies.len())).collect();
        while !missing.is_empty() && !self.emit_path_copies(target, arena, &missing)? {
            missing.retain(|(function, ..)| !target.failed_check(function.start()));
        }
        let (mut records, mut changes) = (vec![None; regions.len()], Vec::new());
        for ((function, region), found) in regions.iter().zip(&mut records) {
            let Some(copy) = self.path_copy(function, region) else { continue };
            target.process.write(copy.record, &[0; record::LEN as usize])?;
            // Older copies of the function may still be linked to.
            let blocks = self.functions[&function.start()].copies.iter().flat_map(|copy| &copy.blocks);
            let place = |block: &CountedBlock| (block.range.start, block.counted_before);
            for header in blocks.filter(|block| !block.is_summed && place(block) == place(&copy.header)) {
                let change = jump_over(target, header.probes, copy.entry)?;
                *found = found.or(change.map(|_| copy.record));
                changes.extend(change.filter(|change| change.from != change.to));
            }
        }
        target.rewrite(&changes, false)?;
        Ok(records)
    }

    fn path_copy(&self, function: &Function, region: &Region) -> Option<&PathCopy> {
        let header = &self.counted(function)?.blocks[region.blocks[0].index];
        self.path_copies.iter().find(|copy| copy.header.probes == header.probes && copy.region == *region)
    }

    /// Returns false, having added none, if one fails its check.
    fn emit_path_copies(
        &mut self,
        target: &mut Target,
        arena: usize,
        wanted: &[(&Function, &Region, CountedFunction)],
    ) -> Result<bool> {
        let Some(environment) = self.banks.get(&arena).map(|bank| bank.environment) else { return Ok(true) };
        let len = record::LEN * wanted.len() as u64;
        let owner = self.claim_owner(target);
        let first_record = target.take(arena, arena::Region::Data, len, owner)?;
        // The linker needs the rest of the profiler meanwhile.
        let maps = std::mem::take(&mut self.maps);
        let mut requests = Vec::new();
        for ((function, region, counted), record) in wanted.iter().zip((first_record..).step_by(record::LEN as usize)) {
            let map = maps.iter().find(|map| map.range.contains(&counted.blocks[0].probes));
            requests.extend(map.map(|map| Request { function, counted, map, region, record }));
        }
        let room = target.cache.arenas[arena].room(arena::Region::Counting);
        let emitted = loops::emit(room, &environment, &requests, &mut BatchLinker::new(self, &target.modules, 0, 0));
        let entries = emitted.iter().flat_map(|emitted| &emitted.entries);
        let entries: Vec<(u64, u64)> = requests.iter().map(Request::start).zip(entries.copied()).collect();
        let ends = requests.iter().flat_map(|request| request.function.blocks.iter().flat_map(onward));
        let starts = ends.filter_map(|at| Some((at, *self.starts.get(&at)?)));
        let ways = starts.chain(requests.iter().flat_map(Request::ways_back));
        let exits: BTreeMap<u64, (u64, u64)> = ways.map(|way| (way.1, way)).collect();
        let exits: Vec<_> = exits.into_values().collect();
        let copies =
            requests.into_iter().zip(&entries).map(|(Request { counted, region, record, .. }, &(_, entry))| PathCopy {
                region: region.clone(),
                header: counted.blocks[region.blocks[0].index].clone(),
                record,
                entry,
            });
        let copies: Vec<PathCopy> = copies.collect();
        self.maps = maps;
        let fragment = emitted?.fragment;
        let links =
            Links { entries: &entries, exits: &exits, observes: self.observations.is_some(), ..Links::default() };
        let Some(verified) =
            checker::check(target, arena, &fragment, wanted.iter().map(|(function, ..)| *function), &links)?
        else {
            return Ok(false);
        };
        target.install(Installable::Verified(&verified, &fragment), Placement::Support(arena, owner))?;
        self.maps.push(fragment.map());
        self.path_copies.extend(copies);
        Ok(true)
    }

    /// The function's newest copy, if that was cut into the same blocks.
    fn counted(&self, function: &Function) -> Option<&CountedFunction> {
        let copy = self.functions.get(&function.start())?.copies.last()?;
        let ranges = function.blocks.iter().map(|block| block.start..block.end);
        ranges.eq(copy.blocks.iter().map(|block| block.range.clone())).then_some(copy)
    }
}

/// A patch for the probe at `at`, which like any other replaces one instruction within one page.
fn jump_over(target: &Target, at: u64, to: u64) -> Result<Option<Change>> {
    let bytes = target.process.read_vec(at, 16)?;
    let fits = listing::lines(&bytes, at).next().is_some_and(|line| line.len >= PATCH_LEN)
        && at % PAGE + PATCH_LEN as u64 <= PAGE;
    let patch = bytes.first_chunk().copied().zip(sites::jump(at, to)).filter(|_| fits);
    Ok(patch.map(|(from, to)| Change { at, from, to }))
}
