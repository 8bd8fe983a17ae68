//! Spares: second mappings in the process, in which pages are prepared before they are moved over the live ones.
//!
//! Each lies in a reservation of ours, just after a marker that tells later runs what it is.

use std::ops::Range;

use reopt_process::{Backing, Mapping, PAGE, Process, Syscall};

use super::placement::HUGE_PAGE;
use super::remote::Remote;
use crate::error::{Error, Result};

const MAGIC: [u8; 16] = *b"reopt spare code";
/// The magic, then the reservation's start and end.
const MARKER_LEN: u64 = 32;

#[derive(Clone, Debug)]
pub(crate) struct Spare {
    pub range: Range<u64>,
    reservation: Range<u64>,
}

/// What becomes of the live mapping's first page, which is moved aside in order to make its spare.
pub(crate) enum FirstPage {
    /// It holds nothing that the next swap does not put back.
    Drop,
    /// It holds another tool's breakpoints at these addresses, which are written again. On Linux 6.1, moving a page with
    /// a uprobe back among its neighbours leaks it.
    Breakpoints(Vec<u64>),
    MoveBack,
}

/// Runs some work, in a stop, only if the live mapping is still there, and keeps it there meanwhile.
pub(crate) type WhileThere<'a> =
    &'a (dyn Fn(&mut dyn FnMut() -> reopt_process::Result<()>) -> reopt_process::Result<()> + Sync);

impl Spare {
    /// The spare that `mapping` is, if it is one.
    pub fn adopt(process: &Process, mapping: &Mapping, mappings: &[Mapping]) -> Option<Self> {
        let is_reserved = |m: &Mapping| m.backing == Backing::Anonymous && !m.writable && !m.executable;
        let before = mappings.get(mappings.partition_point(|m| m.range.end < mapping.range.start))?;
        if !mapping.executable || before.range.end != mapping.range.start || !is_reserved(before) {
            return None;
        }
        let marker = process.read_vec(mapping.range.start - MARKER_LEN, MARKER_LEN as usize).ok()?;
        let &[start, end] = marker.strip_prefix(&MAGIC)?.as_chunks().0 else { return None };
        let reservation = u64::from_le_bytes(start)..u64::from_le_bytes(end);
        let mut within = mappings.iter().filter(|m| m.range.start < reservation.end && reservation.start < m.range.end);
        (reservation.contains(&(mapping.range.end - 1)) && within.all(|other| other == mapping || is_reserved(other)))
            .then(|| Self { range: mapping.range.clone(), reservation })
    }

    /// Anonymous memory, for pages of the cache.
    pub fn for_cache(process: &Process, remote: &mut Remote, len: u64, huge_pages: bool) -> Result<Self> {
        let spare = Self::reserve(process, remote, 0, len, 0)?;
        if let Err(error) = remote.call(process, Syscall::map_code_over(spare.range.start, len)).and_then(mapped) {
            return spare.abandon(process, remote, error);
        }
        if huge_pages {
            // Small pages serve too, so neither the kernel's refusal nor seccomp's matters.
            let _ = remote.call(process, Syscall::prefer_huge_pages(spare.range.start, len));
        }
        Ok(spare)
    }

    /// A second private mapping of what `live` maps. No descriptor is needed: `live`'s first page is moved aside, which
    /// leaves the file's page in its place, and that one-page mapping is extended.
    pub fn for_text(
        process: &Process,
        remote: &mut Remote,
        live: &Range<u64>,
        first_page: &FirstPage,
        while_there: WhileThere,
    ) -> Result<Self> {
        let len = live.end - live.start;
        let spare = Self::reserve(process, remote, live.start, len, 2 * PAGE)?;
        // The page leaves a hole where it has been, so that place is outside what the spare will unmap.
        let seed = spare.reservation.end - PAGE;
        write_marker(process, seed, &spare.reservation)?;
        let extended = Self { reservation: spare.reservation.start..seed, ..spare.clone() };
        write_marker(process, spare.range.start, &extended.reservation)?;
        let mut calls = vec![Syscall::move_pages(live.start, PAGE, seed)];
        calls.extend(matches!(first_page, FirstPage::MoveBack).then(|| Syscall::move_pages(seed, PAGE, live.start)));
        calls.push(Syscall::extend_page(seed, len, spare.range.start));
        let (mut rest, mut returned) = (&calls[..], Ok(0));
        let outcome = remote.each(process, &[()], |detour, ()| {
            calls.iter().try_for_each(|call| detour.permits(call))?;
            while_there(&mut || {
                while let ([call, later @ ..], Ok(_)) = (rest, returned) {
                    returned = detour.call(call)?;
                    if let FirstPage::Breakpoints(addresses) = first_page
                        && rest.len() == calls.len()
                    {
                        addresses.iter().try_for_each(|&at| process.write(at, &[BREAKPOINT]))?;
                    }
                    rest = later;
                }
                Ok(())
            })?;
            Ok(true)
        });
        match outcome.and(returned.map_err(Error::from_mremap)) {
            Ok(_) if rest.is_empty() => Ok(extended),
            Ok(_) => spare.abandon(process, remote, Error::ModuleChanged),
            // With the first page still aside, the whole reservation is ours.
            Err(error) => spare.abandon(process, remote, error),
        }
    }

    /// A large spare lies as `live` does within a huge page, so that whole page tables can be moved.
    fn reserve(process: &Process, remote: &mut Remote, live: u64, len: u64, extra: u64) -> Result<Self> {
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let total = alignment + len + extra;
        let start = remote.call(process, Syscall::reserve(total)).and_then(mapped)?;
        let at = start + PAGE + live.wrapping_sub(start + PAGE) % alignment;
        let spare = Self { range: at..at + len, reservation: start..start + total };
        write_marker(process, at, &spare.reservation).map(|()| spare)
    }

    fn abandon(self, process: &Process, remote: &mut Remote, error: Error) -> Result<Self> {
        // Unused address space is all that a failure here leaves behind.
        let _ = remote.call(process, self.release());
        Err(error)
    }

    /// The call that gives it back.
    pub fn release(&self) -> Syscall {
        Syscall::unmap(self.reservation.start, self.reservation.end - self.reservation.start)
    }
}

pub(crate) const BREAKPOINT: u8 = 0xcc;

fn mapped(returned: reopt_process::Returned) -> Result<u64> {
    returned.map_err(Error::from_mmap)
}

fn write_marker(process: &Process, before: u64, reservation: &Range<u64>) -> Result<()> {
    let marker = [&MAGIC[..], &reservation.start.to_le_bytes(), &reservation.end.to_le_bytes()].concat();
    Ok(process.write(before - MARKER_LEN, &marker)?)
}
