//! Putting a kit in a process: testing what its proofs have assumed, and giving it its bytes for the new addresses.

use std::collections::BTreeSet;
use std::ops::Range;

use reopt_process::{HUGE_PAGE, PAGE, Syscall};
use reopt_rewrite::sites;

use super::blob::{Blob, Shifts, out_of_reach};
use super::edition::Sheet;
use super::kit::{Kit, Piece, Run, Stretch};
use crate::error::{Error, Result};
use crate::patching::arena::{Owner, Region, STEP};
use crate::patching::cache::{Entry, Role};
use crate::patching::journal::Patch;
use crate::patching::modules::Module;
use crate::patching::patcher::Layer;
use crate::patching::recall::{self, Image};
use crate::patching::target::Target;
use crate::patching::text::{self, Bytes};
use crate::patching::{hooks, tripwires};

/// Code of this size gains more from huge pages than from being shared.
const LARGE_CODE: usize = 1 << 20;

/// Which of a kit's pages a process shares with others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    Nothing,
    /// Optimized code stays anonymous, as it must be for perf to name it.
    Tables,
    Everything,
}

/// Where a kit is in one process.
pub(crate) struct Placed {
    pub shifts: Shifts,
    layer: Layer,
    /// The pages of text that had been written to before.
    private: BTreeSet<u64>,
    /// It has patches of which the target does not know yet.
    has_unlisted: bool,
}

impl Kit {
    /// Changes nothing. Fails unless the process has the modules that this was made for.
    pub fn locate(&self, target: &Target) -> Result<Shifts> {
        // A process can mislead us in small ways, so it may serve only those that it could harm anyway.
        if self.user != 0 && target.process.status().is_none_or(|status| status.euid != self.user) {
            return Err(Error::Misfit("it was made in another user's process".into()));
        }
        if self.root.is_some() {
            match target.process.foreign_root()? {
                // Code that is made here can serve all.
                None => return Err(Error::Outdated("its root folder".into())),
                root if root != self.root => return Err(Error::Misfit("it was made in another container".into())),
                _ => {}
            }
        }
        self.cast.find(&self.places, &target.modules)
    }

    /// Gives a process with no patches the optimized code. After `Misfit` or `Outdated` it has at most its hooks.
    /// The target must be made to `know` the kit before it is used for anything else.
    pub fn install(&self, target: &mut Target, sharing: Sharing) -> Result<Placed> {
        let owner = target.cache.new_owner();
        let mut placed = self.write(target, (owner, Layer::Entries), sharing)?;
        target.cache.entered.insert(owner);
        self.enter(target, &mut placed).map(|()| placed)
    }

    /// All but the patches, which are to be of `layer`.
    pub(super) fn write(
        &self,
        target: &mut Target,
        (owner, layer): (Owner, Layer),
        sharing: Sharing,
    ) -> Result<Placed> {
        let mut shifts = self.locate(target)?;
        hooks::install(target)?;
        if target.call_free.is_some() != self.is_call_free {
            return Err(Error::Misfit(target.call_free.clone().unwrap_or("its calls could be copied".into())));
        }
        // What the proofs have read is compared only once a change to it would be noticed.
        let relied_on = self.cast.0.iter().filter(|needed| needed.is_relied_on);
        let relied_on: Vec<u64> = relied_on.map(|needed| shifts.known(needed.extent.start)).collect::<Result<_>>()?;
        target.rely_on(relied_on.iter().copied())?;
        let mut private = BTreeSet::new();
        for module in relied_on.iter().filter_map(|&at| target.modules.at(at)) {
            private.extend(compare_code(target, module)?);
        }
        self.compare_constants(target, &shifts)?;
        shifts.set(self.state, target.swapper.recall.ok_or(Error::ModuleChanged)?.0);
        for stretch in &self.stretches {
            shifts.set(stretch.range.start, take(target, shifts.known(stretch.anchor)?, stretch, owner)?);
        }
        let recalled = self.runs.iter().filter(|run| run.image.is_some()).map(|run| place(target, run, &shifts));
        let recalled: Vec<Range<u64>> = recalled.collect::<Result<_>>()?;
        let is_huge = target.limits.huge_pages && sharing == Sharing::Nothing;
        let image = Image::blank(&target.process, &mut target.remote, recalled, is_huge)?;
        match self.fill(target, &shifts, image.as_ref(), sharing) {
            Ok(()) => {
                tripwires::cover_with(target, image).map(|()| Placed { shifts, layer, private, has_unlisted: false })
            }
            Err(error) => {
                target.swapper.discard(image.map(|image| image.spare));
                Err(error)
            }
        }
    }

    fn fill(&self, target: &mut Target, shifts: &Shifts, image: Option<&Image>, sharing: Sharing) -> Result<()> {
        let (mut sheets, mut images) = (Vec::new(), Vec::new());
        for run in &self.runs {
            let range = place(target, run, shifts)?;
            sheets.push(Sheet { blob: &run.contents, at: range.start, is_code: run.image.is_some() });
            if let Some((blob, image)) = run.image.as_ref().zip(image) {
                let at = image.place(range.start, blob.bytes.len()).ok_or_else(out_of_reach)?;
                images.push(Sheet { blob, at, is_code: false });
            }
        }
        let is_shared = |sheet: &Sheet| match sharing {
            Sharing::Nothing => false,
            Sharing::Tables => !sheet.is_code,
            Sharing::Everything => {
                !sheet.is_code || sheet.blob.bytes.len() < LARGE_CODE || sheet.at.is_multiple_of(HUGE_PAGE)
            }
        };
        let (shared, own): (Vec<_>, Vec<_>) = sheets.into_iter().chain(images).partition(is_shared);
        own.iter().try_for_each(|sheet| sheet.write(target, shifts, 0..usize::MAX))?;
        self.editions.fill(target, &shared, shifts)?;
        self.pieces.iter().try_for_each(|piece| piece.list(target, shifts))
    }

    pub(super) fn enter(&self, target: &mut Target, placed: &mut Placed) -> Result<()> {
        let Placed { shifts, layer, private, .. } = &*placed;
        // The first patch of a page stands for it, unless the page holds more than its file does.
        let (mut firsts, mut single, mut pages) = (Vec::new(), Vec::new(), Vec::new());
        for text in &self.text {
            let (at, rest) =
                (shifts.known(text.at)?, &self.patches[self.patches.partition_point(|it| it.0 < text.at)..]);
            let patches = rest.iter().take_while(|it| text.range().contains(&it.0));
            let mut patches = patches.map(|patch| moved(shifts, patch).ok_or_else(out_of_reach));
            if private.contains(&recall::page(at)) {
                single.extend(patches.collect::<Result<Vec<_>>>()?);
            } else {
                firsts.extend(patches.next().transpose()?);
                pages.push((at, text));
            }
        }
        single.retain(|patch| !target.patcher.applied.contains_key(&patch.at));
        if !target.expect_patches(*layer, firsts.iter().chain(&single).copied())? {
            let all = self.patches.iter().map(|patch| moved(shifts, patch).map(|it| (it.at, it.patched)));
            return target.patch(*layer, all.collect::<Option<_>>().ok_or_else(out_of_reach)?, &[]);
        }
        let process = &target.process;
        let write = |&(at, text): &(u64, &Blob)| {
            text.moved(shifts, 0..usize::MAX, |offset, bytes| Ok(process.write(at + offset as u64, bytes)?))
        };
        let written = text::write_in_place(process, &single).and_then(|()| pages.iter().try_for_each(write));
        placed.has_unlisted = true;
        written.inspect_err(|_| self.know(target, placed))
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

    /// Tells the target of all its patches, and of what was copied. That is too dear for a launch that soon ends.
    pub fn know(&self, target: &mut Target, Placed { shifts, layer, has_unlisted, .. }: &Placed) {
        if target.originals.starts().next().is_some() {
            return;
        }
        if *has_unlisted {
            target.patcher.note_written(*layer, self.patches.iter().filter_map(|patch| moved(shifts, patch)));
        }
        for Range { start, end } in self.functions.iter().filter_map(|function| shifts.range(function).ok()) {
            let Some(module) = target.modules.at(start) else { continue };
            let bytes = module.image.read(module.svma(start), end.wrapping_sub(start));
            bytes.into_iter().for_each(|bytes| target.originals.add(module, start, &bytes));
        }
    }
}

fn moved(shifts: &Shifts, &(old, original, patched): &(u64, Bytes, Bytes)) -> Option<Patch> {
    let at = shifts.moved(old)?;
    let [_, a, b, c, d] = sites::jump(at, shifts.moved(sites::leads_to(old, patched)?)?)?;
    Some(Patch { at, original, patched: [patched[0], a, b, c, d] })
}

/// Only a page that is no longer the file's can differ. Returns those.
fn compare_code(target: &Target, module: &Module) -> Result<Vec<u64>> {
    let mut pages = Vec::new();
    for mapping in &module.text {
        pages.extend(target.process.private_pages(mapping.range.clone())?);
    }
    for &page in &pages {
        let mut memory = target.process.read_vec(page, PAGE as usize)?;
        target.patcher.hide_patches(page, &mut memory);
        module.hide_redirected_calls(page, &mut memory);
        if module.file_bytes(page, PAGE as usize) != Some(memory) {
            return Err(Error::Misfit(format!("the code of {} differs from its file", module.name().escape_debug())));
        }
    }
    Ok(pages)
}

/// Gives it mappings of its own, if it can at its former distance from `anchor`. Returns where it starts.
fn take(target: &mut Target, anchor: u64, stretch: &Stretch, owner: Owner) -> Result<u64> {
    let (arena, Stretch { region, range, .. }) = (target.arena_at(anchor)?, stretch);
    let arena = arena.ok_or_else(|| Error::Misfit("there is no room for a cache".into()))?;
    let wish = range.start.wrapping_sub(stretch.anchor).wrapping_add(anchor);
    let len = (wish % STEP).saturating_add(range.end.saturating_sub(range.start));
    let start = target.take_steps((arena, *region), len, Some(wish / STEP * STEP), owner)?;
    if *region == Region::Counting && len >= 2 * HUGE_PAGE && target.limits.huge_pages {
        // What is not shared is all written at once, which small pages make several times dearer. They serve too.
        let _ = target.remote.call(&target.process, Syscall::prefer_huge_pages(start, len));
    }
    Ok(start + wish % STEP)
}

impl Piece {
    fn list(&self, target: &mut Target, shifts: &Shifts) -> Result<()> {
        let (code, eh_frame_hdr) = (shifts.range(&self.code)?, shifts.known(self.eh_frame_hdr)?);
        let moved = |old: u64| old.wrapping_sub(self.eh_frame_hdr).wrapping_add(eh_frame_hdr);
        let role = if self.is_optimized { Role::Optimized } else { Role::Support };
        let (spans, shift) = (moved(self.spans.start)..moved(self.spans.end), code.start.wrapping_sub(self.code.start));
        let (cache, mut mapper, _) = target.space();
        cache.list_copied(&mut mapper, Entry { role, code, spans, shift }, eh_frame_hdr)
    }
}

/// Where a run goes, which must be in the cache.
fn place(target: &Target, Run { within, contents, .. }: &Run, shifts: &Shifts) -> Result<Range<u64>> {
    let start = shifts.known(*within)?.wrapping_sub(*within).wrapping_add(contents.at);
    let end = start.saturating_add(contents.bytes.len() as u64);
    let is_ours = start < end && target.cache.contains(start) && target.cache.contains(end - 1);
    if is_ours { Ok(start..end) } else { Err(out_of_reach()) }
}
