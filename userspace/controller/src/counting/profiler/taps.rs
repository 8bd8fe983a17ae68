//! The patches through which threads in optimized code enter the instrumented copy.

use std::collections::BTreeMap;

use reopt_process::PAGE;
use reopt_rewrite::instrument::{self, Tap};
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{Function, Insn};

use super::state::Profiler;
use super::tally::Counts;
use crate::error::Result;
use crate::patching::arena::Region;
use crate::patching::cache::{Installable, Placement};
use crate::patching::checker::{self, Links};
use crate::patching::pacing;
use crate::patching::target::Target;
use crate::patching::text::{Bytes, Change};

/// Taps go in the blocks that run least, until they are met in this share of all blocks.
const TAPPED_SHARE: f64 = 0.001;

/// Those of `blocks` in which optimized code can afford a tap.
pub(crate) fn affordable_taps(pool: &[Counts], blocks: &[u64]) -> Vec<u64> {
    let runs = |&at: &u64| {
        let function = pool[..pool.partition_point(|function| function.start <= at)].last()?;
        function.counts.blocks.iter().filter(|block| block.range.contains(&at)).map(|it| (it.runs, at)).max()
    };
    let mut ranked: Vec<(u64, u64)> = blocks.iter().filter_map(runs).collect();
    ranked.sort_unstable();
    let all = pool.iter().flat_map(|function| &function.counts.blocks).map(|block| block.runs as f64);
    let mut left = all.sum::<f64>() * TAPPED_SHARE;
    let is_affordable = |&(runs, _): &(u64, u64)| {
        left -= runs as f64;
        left >= 0.0
    };
    ranked.into_iter().take_while(is_affordable).map(|(_, at)| at).collect()
}

impl Profiler {
    /// Taps the live optimized code in each of these blocks that has an instruction for it.
    pub fn add_taps(&mut self, target: &mut Target, blocks: &[u64]) -> Result<()> {
        let mut by_arena: BTreeMap<usize, BTreeMap<u64, Function>> = BTreeMap::new();
        for &at in blocks.iter().filter(|&&at| self.way_in(at).is_some()) {
            pacing::pause(target)?;
            let Some((&start, tracked)) = self.functions.range(..=at).next_back() else { continue };
            let Some(functions) = target.arena_at(at)?.map(|arena| by_arena.entry(arena).or_default()) else {
                continue;
            };
            if !functions.contains_key(&start) {
                functions.extend(target.code().copyable(start, &tracked.entries).map(|function| (start, function)));
            }
        }
        let mut changes = Vec::new();
        for (arena, functions) in by_arena {
            let tap = |&at: &u64| {
                let function = functions.range(..=at).next_back()?.1;
                instrument::tap_sites(function, at).find_map(|site| self.tap(target, arena, function, site))
            };
            let (taps, replaced): (Vec<Tap>, Vec<Bytes>) = blocks.iter().filter_map(tap).unzip();
            let stubs = self.install_stubs(target, arena, &taps)?;
            let change = |((tap, from), stub): ((&Tap, Bytes), u64)| {
                Some(Change { at: tap.place, from, to: sites::jump(tap.place, stub)? })
            };
            changes.extend(taps.iter().zip(replaced).zip(stubs).filter_map(change));
        }
        self.taps.extend(&changes);
        target.set_tapped(!self.taps.is_empty());
        target.rewrite(&changes, false)
    }

    pub fn remove_taps(&mut self, target: &mut Target) -> Result<()> {
        target.rewrite(&self.taps.iter().map(|change| change.reversed()).collect::<Vec<_>>(), true)?;
        self.taps.clear();
        target.set_tapped(false);
        Ok(())
    }

    /// Also returns the bytes that its patch replaces.
    fn tap<'a>(&self, target: &Target, arena: usize, function: &'a Function, site: Insn) -> Option<(Tap<'a>, Bytes)> {
        let (place, instrumented) = (target.live_copy(site.at)?, self.way_in(site.at)?);
        let bytes = target.process.read_vec(place, site.len.into()).ok()?;
        let fits = target.live_copy(site.end()) == Some(place + u64::from(site.len))
            && target.cache.arenas[arena].contains(place)
            && place % PAGE + PATCH_LEN as u64 <= PAGE
            && instrument::is_copy_of(function, &site, place, &bytes);
        fits.then_some((Tap { function, site, place, instrumented }, *bytes.first_chunk()?))
    }

    /// Returns each tap's stub, or none at all.
    fn install_stubs(&self, target: &mut Target, arena: usize, taps: &[Tap]) -> Result<Vec<u64>> {
        let Some(bank) = self.banks.get(&arena).filter(|_| !taps.is_empty()) else { return Ok(Vec::new()) };
        let room = target.cache.arenas[arena].room(Region::Counting);
        let (fragment, stubs) = instrument::emit_taps(room, &bank.environment, taps)?;
        let entries: Vec<_> = taps.iter().zip(&stubs).map(|(tap, &stub)| (tap.site.at, stub)).collect();
        let onward =
            |tap: &Tap| [(tap.site.at, tap.instrumented), (tap.site.end(), tap.place + u64::from(tap.site.len))];
        let mut exits: Vec<_> = taps.iter().flat_map(onward).collect();
        exits.sort_unstable_by_key(|&(_, copy)| copy);
        let functions: BTreeMap<u64, &Function> = taps.iter().map(|tap| (tap.function.start(), tap.function)).collect();
        let links = Links { entries: &entries, exits: &exits, ..Links::default() };
        let Some(verified) = checker::check(target, arena, &fragment, functions.into_values(), &links)? else {
            return Ok(Vec::new());
        };
        let owner = target.cache.new_owner();
        let reached = target.live.iter().map(|(layout, _)| *layout).chain(self.owner);
        target.cache.links.extend(reached.map(|other| (owner, other)));
        target.install(Installable::Verified(&verified, &fragment), Placement::Support(arena, owner))?;
        Ok(stubs)
    }
}
