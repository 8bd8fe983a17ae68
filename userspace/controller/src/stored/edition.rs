//! A kit's pages in a sealed file, which the processes that get the kit map and so share.
//!
//! Most fields hold a distance between a module and its cache, and that is kept the same in every process. The distances
//! between libraries take a few values, so there are a few editions. A process gets its own copy of each page that differs.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use rangemap::RangeSet;
use reopt_process::{HUGE_PAGE, MESSAGE_LEN, PAGE, Sealed, Unsealed};

use super::blob::{Blob, Shifts};
use crate::error::{Error, Result};
use crate::patching::arena::Region;
use crate::patching::target::Target;

const MOST_EDITIONS: usize = 4;
/// If one of this many parts of a large kit differs, it is quicker to write all, onto huge pages.
const USABLE_PARTS: usize = 2;

/// Whole pages of the kit, and where they go in one process.
pub(super) struct Sheet<'a> {
    pub blob: &'a Blob,
    pub at: u64,
    pub is_code: bool,
}

struct Edition {
    shifts: Shifts,
    file: Sealed,
    /// Of each sheet: its address in the kit, and its offset in the file.
    sheets: Vec<(u64, u64)>,
}

#[derive(Default)]
pub(super) struct Editions(Mutex<Vec<Arc<Edition>>>);

/// An edition, and the offsets in each sheet that differ from it.
type Choice = (Arc<Edition>, Vec<RangeSet<usize>>);

impl Sheet<'_> {
    fn range(&self) -> Range<u64> {
        self.at..self.at + self.blob.bytes.len() as u64
    }

    /// Makes these bytes of it the process's own.
    pub fn write(&self, target: &Target, shifts: &Shifts, offsets: Range<usize>) -> Result<()> {
        self.blob.moved(shifts, offsets, |offset, bytes| Ok(target.process.write(self.at + offset as u64, bytes)?))
    }
}

impl Edition {
    fn new(sheets: &[Sheet], shifts: &Shifts) -> Result<Self> {
        let (mut places, mut end) = (Vec::new(), 0);
        for sheet in sheets {
            // Code can be on huge pages only if it lies in the file as it does in memory.
            let start = end + if sheet.is_code { sheet.at.wrapping_sub(end) % HUGE_PAGE } else { 0 };
            places.push((sheet.blob.at, start));
            end = start + sheet.blob.bytes.len() as u64;
        }
        let lost = |error| Error::Misfit(format!("its code cannot be shared: {error}"));
        let file = Unsealed::new(end).map_err(lost)?;
        for (sheet, &(_, start)) in sheets.iter().zip(&places) {
            let write = |offset: usize, bytes: &[u8]| file.write(start + offset as u64, bytes).map_err(lost);
            sheet.blob.moved(shifts, 0..usize::MAX, write)?;
            if sheet.is_code {
                file.gather(start..start + sheet.blob.bytes.len() as u64);
            }
        }
        Ok(Self { shifts: shifts.clone(), file: file.seal().map_err(lost)?, sheets: places })
    }
}

impl Editions {
    /// Puts `sheets` in memory that the cache has for them. They are shared if the process is held, and is allowed to.
    pub fn fill(&self, target: &mut Target, sheets: &[Sheet], shifts: &Shifts) -> Result<()> {
        let mut own = Vec::new();
        let choice = target.remote.catcher.hold.is_some().then(|| self.choose(sheets, shifts)).flatten();
        if let Some((edition, differences)) = choice {
            own = differences;
            own.truncate(map(target, &edition, sheets)?);
        }
        for (index, sheet) in sheets.iter().enumerate() {
            let len = sheet.blob.bytes.len();
            let Some(pages) = own.get_mut(index) else {
                sheet.write(target, shifts, 0..len)?;
                continue;
            };
            // A core dump has a private mapping only if some of it has been written to.
            pages.extend(len.checked_sub(PAGE as usize).map(|last| last..len));
            pages.iter().try_for_each(|offsets| sheet.write(target, shifts, offsets.clone()))?;
        }
        Ok(())
    }

    fn choose(&self, sheets: &[Sheet], shifts: &Shifts) -> Option<Choice> {
        let mut editions = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let has_them = |it: &&Arc<Edition>| it.sheets.iter().map(|it| it.0).eq(sheets.iter().map(|it| it.blob.at));
        let compare = |edition: &Arc<Edition>| -> Choice {
            (Arc::clone(edition), sheets.iter().map(|it| it.blob.differences(&edition.shifts, shifts)).collect())
        };
        let differing = |(_, all): &Choice| all.iter().flat_map(RangeSet::iter).map(Range::len).sum::<usize>();
        let best = editions.iter().filter(has_them).map(compare).min_by_key(differing);
        let total: usize = sheets.iter().map(|sheet| sheet.blob.bytes.len()).sum();
        let suits = |(it, _): &Choice| sheets.iter().all(|sheet| sheet.blob.is_arranged_alike(&it.shifts, shifts));
        if editions.len() < MOST_EDITIONS && !best.as_ref().is_some_and(suits) {
            editions.push(Arc::new(Edition::new(sheets, shifts).ok()?));
            return editions.last().map(compare);
        }
        best.filter(|best| suits(best) || differing(best) * USABLE_PARTS < total.max(2 * HUGE_PAGE as usize))
    }
}

/// Returns how many of the sheets it has mapped.
fn map(target: &mut Target, edition: &Edition, sheets: &[Sheet]) -> Result<usize> {
    let arena = target.recall.as_ref().ok_or(Error::ModuleChanged)?.arena;
    let scratch = target.take(arena, Region::Data, MESSAGE_LEN, target.hook_owner)?;
    let parts: Vec<_> = sheets.iter().zip(&edition.sheets).map(|(sheet, it)| (sheet.range(), it.1)).collect();
    target.swapper.stored.extend(sheets.iter().map(Sheet::range));
    let (mut may_try, mut mapped) = (target.remote.catcher.hold.is_some(), 0);
    target.remote.each(&target.process, &[()], |detour, ()| {
        // After a signal the process runs, and must not find descriptors that come and go.
        if std::mem::take(&mut may_try) {
            mapped = detour.without_signals(|detour| edition.file.map_into(detour, scratch, &parts))?;
        }
        Ok(true)
    })?;
    Ok(mapped)
}
