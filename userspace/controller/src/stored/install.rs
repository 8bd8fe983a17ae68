//! Putting a kit in a process: testing what its proofs have assumed, and writing its bytes for the new addresses.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;
use reopt_process::{PAGE, Syscall};
use reopt_rewrite::sites::{self, PATCH_LEN};

use super::blob::{Blob, Shifts, out_of_reach};
use super::kit::{Kit, Piece, Stretch};
use crate::error::{Error, Result};
use crate::patching::arena::{Owner, Region};
use crate::patching::cache::Role;
use crate::patching::journal::Patch;
use crate::patching::modules::Module;
use crate::patching::patcher::Layer;
use crate::patching::placement::HUGE_PAGE;
use crate::patching::recall::{self, Image};
use crate::patching::target::Target;
use crate::patching::text::Bytes;
use crate::patching::{hooks, tripwires};

impl Kit {
    /// Changes nothing. Fails unless the process has the modules that this was made for.
    pub fn locate(&self, target: &Target) -> Result<Shifts> {
        // A process can mislead us in small ways, so it may serve only those that it could harm anyway.
        if self.user != 0 && target.process.status().is_none_or(|status| status.euid != self.user) {
            return Err(Error::Misfit("it was made in another user's process".into()));
        }
        self.cast.find(&self.places, &target.modules)
    }

    /// Gives a process with no patches the optimized code. After `Misfit` or `Outdated` it has at most its hooks.
    pub fn install(&self, target: &mut Target) -> Result<Shifts> {
        let owner = target.cache.new_owner();
        let shifts = self.write(target, owner)?;
        target.cache.entered.insert(owner);
        self.enter(target, &shifts, Layer::Entries).map(|()| shifts)
    }

    /// All but the patches.
    pub(super) fn write(&self, target: &mut Target, owner: Owner) -> Result<Shifts> {
        let mut shifts = self.locate(target)?;
        hooks::install(target)?;
        if target.call_free.is_some() != self.is_call_free {
            return Err(Error::Misfit(target.call_free.clone().unwrap_or("its calls could be copied".into())));
        }
        // What the proofs have read is compared only once a change to it would be noticed.
        let relied_on = self.cast.0.iter().filter(|needed| needed.is_relied_on);
        let relied_on: Vec<u64> = relied_on.map(|needed| shifts.known(needed.extent.start)).collect::<Result<_>>()?;
        target.rely_on(relied_on.iter().copied())?;
        relied_on.iter().filter_map(|&at| target.modules.at(at)).try_for_each(|module| compare_code(target, module))?;
        self.compare_constants(target, &shifts)?;
        shifts.set(self.state, target.swapper.recall.ok_or(Error::ModuleChanged)?.0);
        for stretch in &self.stretches {
            let start = take(target, shifts.known(stretch.anchor)?, stretch, owner)?;
            shifts.set(stretch.range.start, start);
        }
        let mut runs = RangeSet::new();
        for Piece { code, .. } in self.pieces.iter().filter(|it| it.ways_out.is_some() && !it.code.bytes.is_empty()) {
            let start = shifts.known(code.at)?;
            runs.insert(recall::page(start)..(start + code.bytes.len() as u64).next_multiple_of(PAGE));
        }
        let image = Image::blank(&target.process, &mut target.remote, &runs, target.limits.huge_pages)?;
        match self.pieces.iter().try_for_each(|piece| piece.write(target, &shifts, image.as_ref())) {
            Ok(()) => tripwires::cover_with(target, image).map(|()| shifts),
            Err(error) => {
                target.swapper.discard(image.map(|image| image.spare));
                Err(error)
            }
        }
    }

    pub(super) fn enter(&self, target: &mut Target, shifts: &Shifts, layer: Layer) -> Result<()> {
        let moved = |&(old, original, patched): &(u64, Bytes, Bytes)| {
            let at = shifts.moved(old)?;
            let [_, a, b, c, d] = sites::jump(at, shifts.moved(sites::leads_to(old, patched)?)?)?;
            Some(Patch { at, original, patched: [patched[0], a, b, c, d] })
        };
        let mut patches: Vec<Patch> = self.patches.iter().map(moved).collect::<Option<_>>().ok_or_else(out_of_reach)?;
        patches.sort_by_key(|patch| patch.at);
        target.patch_anew(layer, patches)
    }

    /// The rest are as their files have them.
    fn compare_constants(&self, target: &Target, shifts: &Shifts) -> Result<()> {
        let same_module = |a: &(u64, usize, u64), b: &(u64, usize, u64)| self.places.of(a.0) == self.places.of(b.0);
        for constants in self.constants.chunk_by(same_module) {
            let (first, last) = (constants[0].0, constants[constants.len() - 1].0);
            let Range { start, end } = shifts.range(&(first..last.saturating_add(8)))?;
            let private: BTreeSet<u64> = target.process.private_pages(recall::page(start)..end)?.into_iter().collect();
            for near in constants.chunk_by(|a, b| a.0 / PAGE == b.0 / PAGE) {
                let (old, last) = (near[0].0, near[near.len() - 1]);
                let Range { start, end } = shifts.range(&(old..last.0.saturating_add(last.1 as u64)))?;
                if target.modules.is_writable(start) {
                    return Err(Error::Misfit("it has made its constants writable".into()));
                }
                let is_relocated =
                    |module: &Module| module.image.segment_at(module.svma(start)).is_none_or(|it| it.writable);
                let is_relocated = target.modules.at(start).is_none_or(is_relocated);
                if !is_relocated && private.range(recall::page(start)..end).next().is_none() {
                    continue;
                }
                let mut memory = target.process.read_vec(start, (end.wrapping_sub(start)).min(PAGE + 8) as usize)?;
                target.patcher.hide_patches(start, &mut memory);
                for &(at, len, value) in near {
                    let value = shifts.moved(value).filter(|_| is_relocated && len == 8).unwrap_or(value).to_le_bytes();
                    let found = memory.get(at.wrapping_sub(old) as usize..).and_then(|rest| rest.get(..len));
                    if found.is_none() || found != value.get(..len) {
                        return Err(Error::Misfit("its libraries are bound to other functions".into()));
                    }
                }
            }
        }
        Ok(())
    }

    /// Lets the target notice when another tool changes what was copied.
    pub fn note_originals(&self, target: &mut Target, shifts: &Shifts) {
        for Range { start, end } in self.functions.iter().filter_map(|function| shifts.range(function).ok()) {
            let Some(module) = target.modules.at(start) else { continue };
            let bytes = module.image.read(module.svma(start), end.wrapping_sub(start));
            bytes.into_iter().for_each(|bytes| target.originals.add(module, start, &bytes));
        }
    }
}

/// Only a page that is no longer the file's can differ.
fn compare_code(target: &Target, module: &Module) -> Result<()> {
    for mapping in &module.text {
        for page in target.process.private_pages(mapping.range.clone())? {
            let mut memory = target.process.read_vec(page, PAGE as usize)?;
            target.patcher.hide_patches(page, &mut memory);
            module.hide_redirected_calls(page, &mut memory);
            if module.file_bytes(page, PAGE as usize) != Some(memory) {
                return Err(Error::Misfit(format!(
                    "the code of {} differs from its file",
                    module.name().escape_debug()
                )));
            }
        }
    }
    Ok(())
}

/// Gives it pages of its own, and returns where it starts.
fn take(target: &mut Target, anchor: u64, Stretch { region, range, .. }: &Stretch, owner: Owner) -> Result<u64> {
    let arena = target.arena_at(anchor)?.ok_or_else(|| Error::Misfit("there is no room for a cache".into()))?;
    let len = range.end.div_ceil(PAGE).saturating_sub(range.start / PAGE) * PAGE;
    target.cache.arenas[arena].aim(*region, len + PAGE);
    let next = target.cache.arenas[arena].room(*region).start;
    let start = next.next_multiple_of(PAGE);
    target.take(arena, *region, start - next + len, owner)?;
    if *region == Region::Counting && len >= 2 * HUGE_PAGE && target.limits.huge_pages {
        // It is all written at once, which small pages make several times dearer. They serve too.
        let _ = target.remote.call(&target.process, Syscall::prefer_huge_pages(start, len));
    }
    Ok(start + range.start % PAGE)
}

impl Piece {
    fn write(&self, target: &mut Target, shifts: &Shifts, image: Option<&Image>) -> Result<()> {
        let (process, base) = (&target.process, place(target, &self.code, shifts)?);
        self.code.moved(shifts, |first, window, piece| {
            let at = base + (first + piece.start) as u64;
            process.write(at, &window[piece.clone()])?;
            let Some((ways, image)) = self.ways_out.as_ref().zip(image) else { return Ok(()) };
            for (&place, ways) in ways {
                let motion = shifts
                    .distance(Some(place))
                    .ok_or_else(out_of_reach)?
                    .wrapping_sub(base.wrapping_sub(self.code.at));
                for &(offset, distance) in &ways[ways.partition_point(|way| (way.0 as usize) < first)..] {
                    let rest = window.get_mut((offset as usize).wrapping_sub(first)..);
                    let Some(jump) = rest.and_then(<[u8]>::first_chunk_mut::<PATCH_LEN>) else { break };
                    let distance = i32::try_from(i64::from(distance).wrapping_add(motion as i64));
                    let [a, b, c, d] = distance.map_err(|_| out_of_reach())?.to_le_bytes();
                    *jump = [sites::JUMP, a, b, c, d];
                }
            }
            image.write(process, at, &window[piece])
        })?;
        let tables = place(target, &self.tables, shifts)?;
        self.tables.moved(shifts, |first, window, piece| {
            Ok(process.write(tables + (first + piece.start) as u64, &window[piece])?)
        })?;
        let role = if self.ways_out.is_some() { Role::Optimized } else { Role::Support };
        let moved = |old: u64| old.wrapping_sub(self.tables.at).wrapping_add(tables);
        let ranges = [base..base + u64::from(self.code_len), moved(self.spans.start)..moved(self.spans.end)];
        let (cache, mut mapper, _) = target.space();
        cache.list_copied(&mut mapper, role, ranges, moved(self.eh_frame_hdr))
    }
}

/// Where a blob goes, which must be in the cache.
fn place(target: &Target, blob: &Blob, shifts: &Shifts) -> Result<u64> {
    let start = shifts.known(blob.at)?;
    let last = start.saturating_add(blob.bytes.len().saturating_sub(1) as u64);
    if target.cache.contains(start) && target.cache.contains(last) { Ok(start) } else { Err(out_of_reach()) }
}
