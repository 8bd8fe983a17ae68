//! Spares: second mappings in the process, in which pages are prepared before they are moved over the live ones.
//!
//! Each lies in a reservation of ours, just after a marker that tells later runs what it is.

use std::ops::Range;

use reopt_process::{Backing, HUGE_PAGE, Mapping, PAGE, Process, Syscall};

use super::mappings::meeting;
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

/// The page that is moved aside and extended, in order to make a spare. The file's page takes its place.
pub(crate) enum Seed {
    /// The live mapping's first page, with these bytes: nothing that the next swap does not put back.
    First(Vec<u8>),
    /// An untouched page of read-only data, that is this far before the live mapping in their file.
    Data { at: u64, distance: u64 },
    /// The first page with these bytes, some of them another tool's or the program's. They are written again at once.
    /// Moving the page back would be quicker, but on Linux 6.1 that leaks it if it has a uprobe.
    Changed { bytes: Vec<u8>, foreign: Vec<(u64, Vec<u8>)> },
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
        let mut within = meeting(mappings, reservation.clone()).iter();
        (reservation.contains(&(mapping.range.end - 1)) && within.all(|other| other == mapping || is_reserved(other)))
            .then(|| Self { range: mapping.range.clone(), reservation })
    }

    /// Anonymous memory, for pages of the cache.
    pub fn for_cache(process: &Process, remote: &mut Remote, len: u64, huge_pages: bool) -> Result<Self> {
        // The page after it keeps the kernel from joining it to a neighbour.
        let spare = Self::reserve(process, remote, &(0..len), 0, PAGE)?;
        if let Err(error) = map(process, remote, Syscall::map_code_over(spare.range.start, len)) {
            spare.abandon(process, remote);
            return Err(error);
        }
        if huge_pages {
            // Small pages serve too, so neither the kernel's refusal nor seccomp's matters.
            let _ = remote.call(process, Syscall::prefer_huge_pages(spare.range.start, len));
        }
        Ok(spare)
    }

    /// A second private mapping of what `live` maps, made with no descriptor. `None` if the seed has changed meanwhile.
    pub fn for_text(
        process: &Process,
        remote: &mut Remote,
        live: &Range<u64>,
        seed: &Seed,
        while_there: WhileThere,
    ) -> Result<Option<Self>> {
        let len = live.end - live.start;
        let (from, distance, expected) = match seed {
            Seed::First(bytes) | Seed::Changed { bytes, .. } => (live.start, 0, Some(bytes)),
            Seed::Data { at, distance } => (*at, *distance, None),
        };
        let spare = Self::reserve(process, remote, live, distance, 2 * PAGE)?;
        // The page leaves a hole where it has been, so that place is outside what the spare will unmap.
        let aside = spare.reservation.end - PAGE;
        let extended = Self { reservation: spare.reservation.start..aside, ..spare.clone() };
        write_marker(process, aside, &spare.reservation)?;
        write_marker(process, spare.range.start, &extended.reservation)?;
        let start = spare.range.start - distance;
        let mut calls =
            vec![Syscall::move_pages(from, PAGE, aside), Syscall::extend_page(aside, distance + len, start)];
        calls.extend((distance > 0).then(|| Syscall::reserve_over(start, distance)));
        calls.extend(expected.is_none().then(|| Syscall::make_executable(spare.range.start, len)));
        let (mut done, mut returned) = (0, Ok(0));
        let outcome = remote.each(process, &[()], |detour, ()| {
            calls.iter().try_for_each(|call| detour.permits(call))?;
            while_there(&mut || {
                let is_same =
                    || expected.is_none_or(|bytes| process.read_vec(from, bytes.len()).is_ok_and(|now| now == *bytes));
                while let Some(call) = calls.get(done).filter(|_| returned.is_ok() && (done > 0 || is_same())) {
                    returned = detour.call(call)?;
                    done += usize::from(returned.is_ok());
                    match (done, seed) {
                        (1, Seed::Changed { foreign, .. }) => {
                            foreign.iter().try_for_each(|(at, bytes)| process.write(*at, bytes))?
                        }
                        (3, _) => write_marker(process, spare.range.start, &extended.reservation)?,
                        _ => {}
                    }
                }
                Ok(())
            })?;
            Ok(true)
        });
        let (spare, outcome) =
            (if done < 2 { spare } else { extended }, outcome.and(returned.map_err(Error::from_mremap)));
        if outcome.is_ok() && done == calls.len() {
            return Ok(Some(spare));
        }
        spare.abandon(process, remote);
        outcome.map(|_| None)
    }

    /// A large spare lies as `live` does within a huge page, so that whole page tables can be moved.
    fn reserve(process: &Process, remote: &mut Remote, live: &Range<u64>, before: u64, after: u64) -> Result<Self> {
        let len = live.end - live.start;
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let total = before + alignment + len + after;
        let start = map(process, remote, Syscall::reserve(total))?;
        let lowest = start + before + PAGE;
        let at = lowest + live.start.wrapping_sub(lowest) % alignment;
        let spare = Self { range: at..at + len, reservation: start..start + total };
        write_marker(process, at, &spare.reservation)?;
        Ok(spare)
    }

    fn abandon(self, process: &Process, remote: &mut Remote) {
        // Unused address space is all that a failure here leaves behind.
        let _ = remote.call(process, self.release());
    }

    /// False once a call of a killed controller has given it back.
    pub fn is_there(&self, process: &Process) -> bool {
        process.read_vec(self.range.start - MARKER_LEN, MAGIC.len()).is_ok_and(|bytes| bytes == MAGIC)
    }

    /// The call that gives it back.
    pub fn release(&self) -> Syscall {
        Syscall::unmap(self.reservation.start, self.reservation.end - self.reservation.start)
    }
}

fn map(process: &Process, remote: &mut Remote, call: Syscall) -> Result<u64> {
    remote.call(process, call)?.map_err(|errno| Error::from_mmap(process, errno))
}

fn write_marker(process: &Process, before: u64, reservation: &Range<u64>) -> reopt_process::Result<()> {
    let marker = [&MAGIC[..], &reservation.start.to_le_bytes(), &reservation.end.to_le_bytes()].concat();
    process.write(before - MARKER_LEN, &marker)
}
