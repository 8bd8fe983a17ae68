//! What a mapping of code is to hold once some instructions in it have changed, worked out beside the process.

use std::collections::BTreeMap;

use reopt_process::{PAGE, Process, ProcessError};
use reopt_rewrite::sites::PATCH_LEN;

use super::journal::Patch;
use crate::error::{Error, Result};

pub(crate) const BREAKPOINT: u8 = 0xcc;

pub(crate) type Bytes = [u8; PATCH_LEN];

/// Write `to` at `at`, if `from` is there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub at: u64,
    pub from: Bytes,
    pub to: Bytes,
}

impl Change {
    pub fn reversed(self) -> Self {
        Self { at: self.at, from: self.to, to: self.from }
    }

    /// One page, or two for the rare instruction that crosses.
    pub fn pages(&self) -> [u64; 2] {
        [self.at, self.at + PATCH_LEN as u64 - 1].map(|at| at / PAGE * PAGE)
    }
}

/// Code that was there a moment ago, and cannot be read, has been unloaded since.
pub(crate) fn read_code(process: &Process, at: u64, len: usize) -> Result<Vec<u8>> {
    process.read_vec(at, len).map_err(|error| match error {
        ProcessError::Gone => error.into(),
        _ => Error::ModuleChanged,
    })
}

/// For a process in which nothing runs. The patches of a page come together and in order, and none crosses one.
pub(crate) fn write_in_place(process: &Process, patches: &[Patch]) -> Result<()> {
    let mut buffer = [0; PAGE as usize];
    for page in patches.chunk_by(|a, b| a.at / PAGE == b.at / PAGE) {
        let (start, end) = (page[0].at, page[page.len() - 1].at + PATCH_LEN as u64);
        let bytes = buffer.get_mut(..end.wrapping_sub(start) as usize).ok_or(Error::ModuleChanged)?;
        process.read(start, bytes)?;
        for patch in page {
            let place = bytes.get_mut(patch.at.wrapping_sub(start) as usize..).and_then(<[u8]>::first_chunk_mut);
            *place.filter(|it| **it == patch.original).ok_or(Error::ModuleChanged)? = patch.patched;
        }
        process.write(start, bytes)?;
    }
    Ok(())
}

/// Whole pages, by address.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Pages(pub BTreeMap<u64, Vec<u8>>);

impl Pages {
    pub fn read(process: &Process, addresses: impl IntoIterator<Item = u64>) -> Result<Self> {
        let mut pages = BTreeMap::new();
        for at in addresses {
            if let std::collections::btree_map::Entry::Vacant(entry) = pages.entry(at) {
                entry.insert(read_code(process, at, PAGE as usize)?);
            }
        }
        Ok(Self(pages))
    }

    fn byte(&mut self, at: u64) -> Option<&mut u8> {
        self.0.get_mut(&(at / PAGE * PAGE))?.get_mut((at % PAGE) as usize)
    }

    /// Returns whether the change's bytes were there.
    pub fn apply(&mut self, change: &Change) -> bool {
        let within = |page: &'_ mut Vec<u8>| {
            let bytes = page.get_mut((change.at % PAGE) as usize..)?.first_chunk_mut()?;
            Some((*bytes == change.from).then(|| *bytes = change.to).is_some())
        };
        if let Some(was_there) = self.0.get_mut(&(change.at / PAGE * PAGE)).and_then(within) {
            return was_there;
        }
        let is_there = (change.at..).zip(change.from).all(|(at, byte)| self.byte(at).is_some_and(|it| *it == byte));
        if is_there {
            self.write(change.at, &change.to);
        }
        is_there
    }

    /// What lies on no page that it has is left out.
    pub fn write(&mut self, start: u64, bytes: &[u8]) {
        let end = start + bytes.len() as u64;
        for (&at, page) in self.0.range_mut(start / PAGE * PAGE..end) {
            let (from, to) = (start.max(at), end.min(at + PAGE));
            page[(from - at) as usize..(to - at) as usize]
                .copy_from_slice(&bytes[(from - start) as usize..(to - start) as usize]);
        }
    }

    /// The stretch of each page in which it differs from `earlier`.
    pub fn differences<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = (u64, &'a [u8])> {
        self.0.iter().filter_map(|(&at, page)| {
            let old = earlier.0.get(&at).filter(|old| *old != page)?;
            let differs = |index: &usize| page[*index] != old[*index];
            let (first, last) = ((0..page.len()).find(differs)?, (0..page.len()).rfind(differs)?);
            Some((at + first as u64, &page[first..=last]))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_across_two_pages_is_made_whole_or_not_at_all() {
        let blank = Pages([PAGE, 2 * PAGE].map(|at| (at, vec![0; PAGE as usize])).into());
        let (mut pages, change) = (blank.clone(), Change { at: 2 * PAGE - 2, from: [0; 5], to: [0, 1, 2, 0, 3] });
        assert!(pages.apply(&change) && !pages.apply(&change));
        assert!(!pages.apply(&Change { at: 3 * PAGE - 2, ..change }));
        let differences: Vec<_> = pages.differences(&blank).collect();
        assert_eq!(differences, [(2 * PAGE - 1, &[1][..]), (2 * PAGE, &[2, 0, 3])]);
        assert!(pages.apply(&change.reversed()) && pages == blank);
    }

    #[test]
    fn a_page_that_is_not_mapped_means_a_library_that_has_gone() {
        let mut child = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let process = Process::open(child.id() as i32).unwrap();
        assert!(matches!(Pages::read(&process, [PAGE]), Err(Error::ModuleChanged)));
        child.wait().unwrap();
        assert!(Pages::read(&process, [PAGE]).is_err_and(|error| error.is_gone()));
    }
}
