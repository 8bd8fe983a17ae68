//! Changes to one mapping of a module's code, and the pages that carry them out.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use reopt_process::{Mapping, PAGE, Process};

use super::modules::Module;
use super::spare::{Seed, Spare};
use super::text::{Change, Pages};
use crate::error::{Error, Result};

/// The kernel maps this much of a file for each fault.
const FAULT_AROUND: u64 = 64 << 10;

/// Changes to one mapping of a module, to be made in order.
pub(crate) struct Edit<'a> {
    pub module: &'a Module,
    pub mapping: &'a Mapping,
    pub changes: Vec<Change>,
    /// It only takes code of ours out of use, so it is right whatever the module is bound to.
    pub is_removal: bool,
}

/// An edit, worked out against what the mapping held at one moment.
pub(super) struct Draft {
    private: Vec<u64>,
    pub old: Pages,
    pub new: Pages,
    pub written: Vec<bool>,
    /// The pages that hold something that is neither the file's nor changed by the edit. That can also be the page of
    /// another library, which had the module's place just as it was read.
    foreign: Vec<u64>,
}

impl Edit<'_> {
    fn file_page(&self, at: u64) -> Option<Vec<u8>> {
        self.module.file_bytes(at, PAGE as usize)
    }

    /// Leaves in `pages` only what others have written.
    fn undo(&self, pages: &mut Pages) {
        let is_undo =
            |change: &&Change| self.module.file_bytes(change.at, change.to.len()).is_some_and(|it| it == change.to);
        self.changes.iter().filter(is_undo).for_each(|change| _ = pages.apply(change));
    }

    /// The ways to make a spare, best first.
    pub fn seeds(&self, process: &Process, is_locked: bool) -> Result<Vec<Seed>> {
        let start = self.mapping.range.start;
        let mut pages = Pages::read(process, (start..self.mapping.range.end).step_by(PAGE as usize).take(2))?;
        let (bytes, file) =
            (pages.0[&start].clone(), Pages(self.file_page(start).map(|page| (start, page)).into_iter().collect()));
        self.undo(&mut pages);
        let foreign: Vec<_> = pages.differences(&file).map(|(at, bytes)| (at, bytes.to_vec())).collect();
        if foreign.is_empty() {
            return Ok(vec![Seed::First(bytes)]);
        }
        let data = |before: &Mapping| {
            let at = before.range.end - PAGE;
            let distance = self.mapping.file_offset.checked_sub(before.file_offset + (at - before.range.start))?;
            let is_fit = before.backing == self.mapping.backing && !before.writable && !before.shared && !is_locked;
            (is_fit && process.private_pages(at..at + PAGE).ok()?.is_empty()).then_some(Seed::Data { at, distance })
        };
        let data = process.mappings()?.iter().find(|before| before.range.end == start).and_then(data);
        Ok(data.into_iter().chain([Seed::Changed { bytes, foreign }]).collect())
    }

    pub(super) fn draft(&self, process: &Process) -> Result<Draft> {
        let private = process.private_pages(self.mapping.range.clone())?;
        let changed = self.changes.iter().flat_map(Change::pages).filter(|at| self.mapping.range.contains(at));
        let old = Pages::read(process, private.iter().copied().chain(changed))?;
        let (mut new, mut undone) = (old.clone(), old.clone());
        let written = self.changes.iter().map(|change| new.apply(change)).collect();
        self.undo(&mut undone);
        let is_foreign = |at: &u64| !self.module.lends(*at) && undone.0.get(at) != self.file_page(*at).as_ref();
        Ok(Draft { foreign: old.0.keys().copied().filter(is_foreign).collect(), private, old, new, written })
    }

    pub(super) fn fill(&self, process: &Process, spare: &Spare, draft: &Draft) -> Result<()> {
        let in_spare = |at: u64| at - self.mapping.range.start + spare.range.start;
        // An earlier attempt has left these, or the kernel has put a uprobe there.
        let stale: BTreeSet<u64> = process.private_pages(spare.range.clone())?.into_iter().collect();
        for at in stale.iter().map(|at| at - spare.range.start + self.mapping.range.start) {
            process.write(in_spare(at), &self.file_page(at).ok_or(Error::ModuleChanged)?)?;
        }
        for (&at, page) in draft.new.0.iter().filter(|(at, page)| Some(*page) != self.file_page(**at).as_ref()) {
            process.write(in_spare(at), page)?;
        }
        Ok(())
    }

    /// Maps in the spare's pages where the live ones are in use. Or the process would take those faults after the swap.
    pub(super) fn warm(&self, process: &Process, spare: &Spare, draft: &Draft) -> Result<()> {
        let in_spare = |at: u64| at - self.mapping.range.start + spare.range.start;
        let resident = process.resident_pages(self.mapping.range.clone())?;
        let mut in_use: Vec<u64> = resident.into_iter().map(|(at, _)| in_spare(at)).collect();
        in_use.retain(|at| !draft.new.0.contains_key(&(at - spare.range.start + self.mapping.range.start)));
        in_use.dedup_by_key(|at| *at / FAULT_AROUND);
        in_use.into_iter().try_for_each(|at| Ok(process.read(at, &mut [0])?))
    }

    pub fn is_there(&self, process: &Process) -> bool {
        process.still_maps(self.mapping, self.module.image.file())
            && (self.is_removal || self.module.permanent || self.module.has_its_bindings(process))
    }
}

impl Draft {
    /// Whether the mapping still holds what it did, as far as can be seen in `time`. What others have written is always
    /// compared.
    pub fn is_current(&self, process: &Process, mapping: Option<&Mapping>, time: Duration) -> bool {
        let began = Instant::now();
        let is_same = |at: &u64| process.read_vec(*at, PAGE as usize).ok().as_ref() == self.old.0.get(at);
        mapping.is_none_or(|mapping| process.private_pages(mapping.range.clone()).is_ok_and(|now| now == self.private))
            && self.foreign.iter().all(is_same)
            && self.private.iter().take_while(|_| began.elapsed() < time).all(is_same)
    }
}
