//! Changing code while threads run it.
//!
//! The new pages are prepared in a spare, and one `mremap` moves them over the live ones. Each change replaces one whole
//! instruction or word, so a thread sees the old page or the new one, and both are right.
//!
//! A file's mapping is always swapped whole, which keeps it one mapping of its file. The new one carries whatever else
//! has been written into the old, such as other tools' breakpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use reopt_process::{Backing, HUGE_PAGE, Mapping, PAGE, Process, ProcessError, Syscall};

use super::edit::{Draft, Edit};
use super::latch::Latch;
use super::mappings::Listing;
use super::recall::State;
use super::remote::Remote;
use super::spare::Spare;
use super::text::{Change, Pages};
use crate::error::{Error, Result};

/// A swap is given up if others have written to the mapping during this many attempts.
const ATTEMPTS: usize = 8;
/// How long a stop spends on a last look at the pages, if all were compared less than `FRESH` ago, and if not.
const LAST_LOOK: Duration = Duration::from_micros(80);
const LATE_LOOK: Duration = Duration::from_micros(400);
const FRESH: Duration = Duration::from_millis(2);
/// The page map of a mapping of up to this size is quick enough to read in a stop.
const SMALL_MAPPING: u64 = 16 << 20;
/// Pages of the cache that are this near each other are moved by one call.
const NEAR: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Swapper {
    pub latch: Option<Latch>,
    pub recall: Option<State>,
    /// Each with the mapping that it doubles, by that mapping's start.
    text_spares: BTreeMap<u64, (Mapping, Spare)>,
    listing: Listing,
    /// For small pages and for huge ones.
    cache_spares: [Option<Spare>; 2],
    /// Those of earlier runs, and those that have become too small.
    useless: Vec<Spare>,
    /// The mappings that the process had locked in memory, and how much it had locked in all, when we last looked.
    locked: (Vec<Range<u64>>, Option<u64>),
    /// The pages of the cache that may be a file's, and so hold something even where they are not resident.
    pub stored: RangeSet<u64>,
    /// The process does little but fork. Each fork copies the entry of every page that is mapped in beside a patched one.
    pub is_for_forks: bool,
    /// There has been a swap since this was last taken.
    pub is_in_use: bool,
}

impl Swapper {
    pub fn adopt(process: &Process, mappings: &[Mapping]) -> Self {
        let useless = mappings.iter().filter_map(|mapping| Spare::adopt(process, mapping, mappings)).collect();
        let stored = mappings.iter().filter(|it| it.backing == Backing::Stored).map(|it| it.range.clone()).collect();
        Self { useless, stored, ..Self::default() }
    }

    /// Makes one mapping's changes in one step. Returns which of them took effect.
    pub fn edit(&mut self, process: &Process, remote: &mut Remote, edit: &Edit) -> Result<Vec<bool>> {
        // Our death could tear a change across two pages.
        if remote.catcher.hold.is_some() && edit.changes.iter().map(Change::pages).all(|[first, last]| first == last) {
            let draft = edit.draft(process)?;
            draft.new.differences(&draft.old).try_for_each(|(at, bytes)| process.write(at, bytes))?;
            return Ok(draft.written);
        }
        self.is_in_use = true;
        for _ in 0..ATTEMPTS {
            match self.attempt(process, remote, edit) {
                Ok(None) => {}
                Ok(Some(written)) => return Ok(written),
                Err(error) if edit.is_removal && !error.is_gone() && edit.is_there(process) => {
                    let draft = edit.draft(process)?;
                    let is_there = || edit.is_there(process);
                    write_in_place(process, remote, (&draft.new, &draft.old), is_there, error)?;
                    return Ok(draft.written);
                }
                Err(error) => return Err(error),
            }
        }
        Err(ProcessError::Busy("something else keeps changing its code").into())
    }

    /// `None` if the mapping has changed meanwhile.
    fn attempt(&mut self, process: &Process, remote: &mut Remote, edit: &Edit) -> Result<Option<Vec<bool>>> {
        let draft = edit.draft(process)?;
        if draft.new == draft.old {
            return Ok(Some(draft.written));
        }
        remote.prepare(process)?;
        let (live, is_locked) = (&edit.mapping.range, self.is_locked(process, &edit.mapping.range));
        // The kernel would count a locked page twice once it is moved.
        if is_locked {
            let _ = remote.call(process, Syscall::unlock(live.start, live.end - live.start))?;
        }
        let outcome = self.swap(process, remote, edit, draft, is_locked);
        if is_locked {
            // It was allowed this much a moment ago.
            let _ = remote.call(process, Syscall::lock(live.start, live.end - live.start));
        }
        outcome
    }

    fn swap(
        &mut self,
        process: &Process,
        remote: &mut Remote,
        edit: &Edit,
        mut draft: Draft,
        is_locked: bool,
    ) -> Result<Option<Vec<bool>>> {
        let (live, latch) = (&edit.mapping.range, self.latch.filter(|_| !edit.module.permanent));
        let recall = self.recall;
        let while_there = |work: &mut dyn FnMut() -> reopt_process::Result<()>| {
            let work = || if edit.is_there(process) { work() } else { Ok(()) };
            Latch::hold(latch, process, || State::hold(recall, process, work))
        };
        let spare = match self.text_spares.get(&live.start).filter(|(mapping, _)| mapping == edit.mapping) {
            Some((_, spare)) => spare.clone(),
            None => {
                let mut made = Ok(None);
                for seed in edit.seeds(process, is_locked)? {
                    made = Spare::for_text(process, remote, live, &seed, &while_there);
                    if !made.as_ref().is_err_and(is_forbidden) {
                        break;
                    }
                }
                let Some(spare) = made? else {
                    return if edit.is_there(process) { Ok(None) } else { Err(Error::ModuleChanged) };
                };
                let outdated = self.text_spares.insert(live.start, (edit.mapping.clone(), spare.clone()));
                self.useless.extend(outdated.map(|(_, spare)| spare));
                self.listing.add_code(live.end - live.start);
                draft = edit.draft(process)?;
                spare
            }
        };
        edit.fill(process, &spare, &draft)?;
        if !self.is_for_forks {
            edit.warm(process, &spare, &draft)?;
        }
        // Text that is made writable no longer counts as code.
        let code_size = process.code_size();
        if !self.listing.has(process, code_size, edit.mapping)? {
            return Err(Error::ModuleChanged);
        }
        let code_size = code_size.filter(|_| edit.module.permanent);
        if !draft.is_current(process, Some(edit.mapping), Duration::MAX) {
            return Ok(None);
        }
        let (len, compared, mut outcome) = (live.end - live.start, Instant::now(), Ok(None));
        remote.each(process, &[()], |detour, ()| {
            outcome = Err(Error::ModuleChanged);
            // Only here are the pages sure to be this module's, and not those of a library that has come and gone.
            while_there(&mut || {
                outcome = Ok(None);
                let is_fresh = compared.elapsed() < FRESH;
                let listed = Some(edit.mapping).filter(|_| len <= SMALL_MAPPING || !is_fresh);
                if draft.is_current(process, listed, if is_fresh { LAST_LOOK } else { LATE_LOOK })
                    && (code_size.is_none() || process.code_size() >= code_size)
                {
                    let returned = detour.call(&Syscall::move_pages(spare.range.start, len, live.start))?;
                    outcome = returned.map(Some).map_err(Error::from_mremap);
                }
                Ok(())
            })?;
            Ok(true)
        })?;
        Ok(outcome?.map(|_| draft.written))
    }

    /// A mapping that takes the place of a locked one is not locked.
    fn is_locked(&mut self, process: &Process, live: &Range<u64>) -> bool {
        let total = process.status().and_then(|status| status.vmlck).filter(|&kilobytes| kilobytes > 0);
        if total != self.locked.1 {
            self.locked = (if total.is_some() { process.locked_ranges() } else { Vec::new() }, total);
        }
        self.locked.0.iter().any(|range| range.contains(&live.start))
    }

    /// Gives pages of the cache new contents: `change` gets those that hold `addresses`. They must lie in one region.
    pub fn edit_cache(
        &mut self,
        process: &Process,
        remote: &mut Remote,
        (addresses, huge_pages): (BTreeSet<u64>, bool),
        is_removal: bool,
        change: impl FnOnce(&mut Pages),
    ) -> Result<()> {
        let old = Pages::read(process, addresses)?;
        let mut new = old.clone();
        change(&mut new);
        let granule = if huge_pages { HUGE_PAGE } else { PAGE };
        let mut runs: Vec<Range<u64>> = Vec::new();
        for start in new.differences(&old).map(|(at, _)| at / granule * granule) {
            match runs.last_mut() {
                Some(run) if start <= run.end + NEAR => run.end = start + granule,
                _ => runs.push(start..start + granule),
            }
        }
        match self.move_runs(process, remote, &runs, &new, huge_pages) {
            Err(error) if is_removal && !error.is_gone() => {
                write_in_place(process, remote, (&new, &old), || true, error)
            }
            outcome => outcome,
        }
    }

    fn move_runs(
        &mut self,
        process: &Process,
        remote: &mut Remote,
        runs: &[Range<u64>],
        new: &Pages,
        huge_pages: bool,
    ) -> Result<()> {
        let total: u64 = runs.iter().map(|run| run.end - run.start).sum();
        if total == 0 {
            return Ok(());
        }
        remote.prepare(process)?;
        self.is_in_use = true;
        // It is put back only once it is empty again.
        let kept = self.cache_spares[usize::from(huge_pages)].take();
        let (roomy, small): (Vec<_>, Vec<_>) = kept.into_iter().partition(|it| it.range.end - it.range.start >= total);
        self.useless.extend(small);
        let spare = match roomy.into_iter().next() {
            Some(spare) => spare,
            None => Spare::for_cache(process, remote, total.next_power_of_two().max(HUGE_PAGE), huge_pages)?,
        };
        self.useless.push(spare.clone());
        let (mut calls, mut next) = (Vec::new(), spare.range.start);
        for run in runs {
            let mut bytes = vec![0; (run.end - run.start) as usize];
            let filled: Vec<u64> = match self.stored.overlaps(run) {
                true => run.clone().step_by(PAGE as usize).collect(),
                false => process.resident_pages(run.clone())?.into_iter().map(|(at, _)| at).collect(),
            };
            let unchanged: Vec<u64> = filled.into_iter().filter(|at| !new.0.contains_key(at)).collect();
            for pages in unchanged.chunk_by(|a, b| a + PAGE == *b) {
                let offset = (pages[0] - run.start) as usize;
                process.read(pages[0], &mut bytes[offset..offset + pages.len() * PAGE as usize])?;
            }
            for (at, page) in new.0.range(run.clone()) {
                bytes[(at - run.start) as usize..][..page.len()].copy_from_slice(page);
            }
            let pages = bytes.as_chunks::<{ PAGE as usize }>().0;
            let used: Vec<usize> = (0..pages.len()).filter(|&index| pages[index] != [0; PAGE as usize]).collect();
            for stretch in used.chunk_by(|a, b| a + 1 == *b) {
                process.write(next + stretch[0] as u64 * PAGE, pages[stretch[0]..][..stretch.len()].as_flattened())?;
            }
            calls.push(Syscall::move_pages(next, run.end - run.start, run.start));
            next += run.end - run.start;
        }
        let (mut returned, recall) = (Ok(0), self.recall);
        remote.each(process, &calls, |detour, call| {
            State::hold(recall, process, || detour.call(call)).map(|value| returned = value).map(|()| returned.is_ok())
        })?;
        returned.map_err(Error::from_mremap)?;
        self.cache_spares[usize::from(huge_pages)] = self.useless.pop();
        Ok(())
    }

    /// Has a spare unmapped with the others.
    pub fn discard(&mut self, spare: Option<Spare>) {
        self.useless.extend(spare);
    }

    /// Unmaps the spares.
    pub fn release(&mut self, process: &Process, remote: &mut Remote) -> Result<()> {
        self.useless.extend(std::mem::take(&mut self.text_spares).into_values().map(|(_, spare)| spare));
        self.useless.extend(self.cache_spares.iter_mut().filter_map(Option::take));
        remote.settle(process)?;
        self.useless.retain(|spare| spare.is_there(process));
        let (calls, mut done) = (self.useless.iter().map(Spare::release).collect::<Vec<_>>(), 0);
        let outcome = remote.each(process, &calls, |detour, call| detour.call(call).map(|_| done += 1).map(|()| true));
        self.useless.drain(..done);
        outcome
    }
}

/// For taking our changes out of a process that cannot swap, because it is stopped, frozen or asleep, or has forbidden
/// itself the call. Each page is written just after its threads are seen not to run. Fails with `cause` if they do.
fn write_in_place(
    process: &Process,
    remote: &mut Remote,
    (new, old): (&Pages, &Pages),
    is_there: impl Fn() -> bool + Sync,
    cause: Error,
) -> Result<()> {
    remote.settle(process)?;
    let differences: Vec<(u64, &[u8])> = new.differences(old).collect();
    let mut rest = &differences[..];
    // Returns whether there is no use in another try.
    let mut write = |held: Option<i32>| {
        let stillness = process.stillness(held);
        if stillness.is_some() && !is_there() {
            return Ok(true);
        }
        while let [(at, bytes), later @ ..] = rest
            && stillness.as_ref().is_some_and(|stillness| stillness.lasts())
        {
            process.write(*at, bytes)?;
            rest = later;
        }
        reopt_process::Result::Ok(rest.is_empty())
    };
    if matches!(cause, Error::Process(ProcessError::Traced { .. })) || !write(None)? {
        if !is_forbidden(&cause) {
            return Err(cause);
        }
        let busy = || ProcessError::Busy("it forbids mremap, and several of its threads run");
        remote.catcher.any(process, |stopped| write(Some(stopped.tid()))?.then_some(()).ok_or_else(busy))?;
    }
    // A mapping that has only been split still holds our changes.
    if rest.is_empty() { Ok(()) } else { Err(Error::ModuleChanged) }
}

fn is_forbidden(error: &Error) -> bool {
    matches!(error, Error::CacheRefused(_) | Error::Process(ProcessError::Seccomp(_)))
}
