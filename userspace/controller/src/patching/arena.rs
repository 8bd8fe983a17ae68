//! One reservation of address space in the target, near one cluster of modules.
//!
//! It has three regions of its own, each filled from the bottom and never reused, since a parked coroutine or a `jmp_buf` can hold
//! an address in it that we cannot see. Its first page describes it, so a later run can adopt it.

use std::ops::Range;

use reopt_process::{Backing, Errno, Mapping, PAGE, Process, Syscall};

use crate::error::{Error, Result};
use crate::patching::placement::HUGE_PAGE;
use crate::patching::remote::Remote;

const MAGIC: [u8; 16] = *b"reopt code cache";
const VERSION: u64 = 1;
/// How many places in one mapping are searched for a header.
const MOST_STARTS: usize = 256;
const CACHE_LINE: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    /// Read and execute: instrumented code, gate copies, and all tables that only we write.
    Counting,
    /// Read and execute, on huge pages: optimized code and nothing else.
    Optimized,
    /// Read and write: counters.
    Data,
    /// Optimized code, in the space that a program built by `reopt cc` has in its own text. Most arenas have none.
    InText,
}

#[derive(Clone, Debug)]
pub(crate) struct Arena {
    /// Each region's start, first free byte and end.
    regions: [[u64; 3]; 4],
    /// The process's one directory of fragments, if it is here.
    pub directory: Option<u64>,
}

impl Arena {
    /// The address space that regions of these sizes take, with a gap after each.
    pub fn footprint(sizes: [u64; 3]) -> u64 {
        sizes.iter().map(|size| size + HUGE_PAGE).sum()
    }

    /// `None` if the target has mapped something there meanwhile.
    pub fn create(
        process: &Process,
        remote: &mut Remote,
        start: u64,
        sizes: [u64; 3],
        huge_pages: bool,
    ) -> Result<Option<Self>> {
        // The address space that an arena only reserves would be filled and locked too.
        if process.is_locked(remote.prepare(process)?) {
            return Err(Error::CacheRefused(
                "it locks all its memory (mlockall), and would lock the whole cache".into(),
            ));
        }
        let (mut regions, mut at) = ([[0; 3]; 4], start);
        for (index, len) in sizes.into_iter().enumerate() {
            let outcome = remote.call(process, Syscall::map(at, len, index != Region::Data as usize));
            if !matches!(outcome, Ok(Ok(mapped)) if mapped == at) {
                for [start, _, end] in &regions[..index] {
                    // Unused address space is all that a failure here leaves behind.
                    let _ = remote.call(process, Syscall::unmap(*start, end - start));
                }
                return match outcome? {
                    Ok(_) | Err(Errno::EEXIST) => Ok(None),
                    Err(errno) => Err(Error::from_mmap(errno)),
                };
            }
            regions[index] = [at, at, at + len];
            at += len + HUGE_PAGE;
        }
        let [optimized, _, end] = regions[Region::Optimized as usize];
        // Small pages serve too, so neither the kernel's refusal nor seccomp's matters.
        if huge_pages {
            let _ = remote.call(process, Syscall::prefer_huge_pages(optimized, end - optimized));
        }
        let mut arena = Self { regions, directory: None };
        arena.take(process, Region::Counting, PAGE)?;
        Ok(Some(arena))
    }

    /// The arenas that start in `mapping`. The kernel may have joined one to the mapping before it.
    pub fn adopt_all(process: &Process, mapping: &Mapping, mappings: &[Mapping]) -> impl Iterator<Item = Self> {
        let is_code = mapping.backing == Backing::Anonymous && mapping.executable && !mapping.writable;
        let starts = (mapping.range.start.next_multiple_of(HUGE_PAGE)..mapping.range.end).step_by(HUGE_PAGE as usize);
        starts.take(if is_code { MOST_STARTS } else { 0 }).filter_map(|start| Self::adopt(process, start, mappings))
    }

    /// The arena at `start`, if its header is ours and agrees with the process's mappings.
    fn adopt(process: &Process, start: u64, mappings: &[Mapping]) -> Option<Self> {
        let header = process.read_vec(start, MAGIC.len() + 14 * 8).ok()?;
        let words: Vec<u64> =
            header.strip_prefix(&MAGIC)?.as_chunks().0.iter().map(|w| u64::from_le_bytes(*w)).collect();
        let [VERSION, directory, ref regions @ ..] = words[..] else { return None };
        let arena =
            Self { regions: regions.as_chunks().0.try_into().ok()?, directory: Some(directory).filter(|&at| at != 0) };
        let mapped = |&[start, next, end]: &[u64; 3]| {
            // `record --exact` makes part of the data region shared.
            let ours = mappings.iter().filter(|m| m.backing == Backing::Anonymous || (m.shared && m.writable));
            let covered = ours.fold(start, |at, m| if m.range.contains(&at) { m.range.end } else { at });
            start <= next && next <= end && end <= covered
        };
        let [own @ .., in_text @ [first, _, last]] = arena.regions;
        let is_text = |m: &Mapping| m.executable && !m.writable && m.range.start <= first && last <= m.range.end;
        let sound = own.iter().all(mapped)
            && own.as_flattened().is_sorted()
            && in_text.is_sorted()
            && (last == 0 || mappings.iter().any(is_text));
        let in_use = |at: u64| (start..arena.regions[0][1]).contains(&at);
        (sound && arena.range().start == start && arena.directory.is_none_or(in_use)).then_some(arena)
    }

    pub fn range(&self) -> Range<u64> {
        self.regions[0][0]..self.regions[2][2]
    }

    pub fn used(&self, region: Region) -> Range<u64> {
        let [start, next, _] = self.regions[region as usize];
        start..next
    }

    pub fn holds(&self, region: Region, at: u64) -> bool {
        self.used(region).contains(&at)
    }

    /// Whether `at` is in its own regions or in the text that it was lent.
    pub fn contains(&self, at: u64) -> bool {
        self.range().contains(&at) || self.holds(Region::InText, at)
    }

    /// Takes `space` as its region in the text, unless it has one. The header records that once it is used.
    pub fn borrow_text(&mut self, space: &Range<u64>) {
        if let region @ [_, _, 0] = &mut self.regions[Region::InText as usize] {
            *region = [space.start, space.start, space.end];
        }
    }

    /// The region of optimized code whose room starts at `at`.
    pub fn optimized_region_at(&self, at: u64) -> Region {
        if self.room(Region::InText).start == at { Region::InText } else { Region::Optimized }
    }

    pub fn used_bytes(&self) -> u64 {
        let granules = [PAGE, HUGE_PAGE, PAGE, PAGE];
        self.regions
            .iter()
            .zip(granules)
            .map(|([start, next, _], granule)| (next - start).next_multiple_of(granule))
            .sum()
    }

    /// The free part of a region, which starts on a cache line.
    pub fn room(&self, region: Region) -> Range<u64> {
        let [_, next, end] = self.regions[region as usize];
        next..end
    }

    /// Takes the first `len` bytes of the region's room. The header records that before anything is put there.
    pub fn take(&mut self, process: &Process, region: Region, len: u64) -> Result<u64> {
        let room = self.room(region);
        if len > room.end - room.start {
            return Err(Error::MemoryCap);
        }
        self.regions[region as usize][1] = (room.start + len).next_multiple_of(CACHE_LINE).min(room.end);
        self.save(process).map(|()| room.start)
    }

    pub fn save(&self, process: &Process) -> Result<()> {
        let words = [VERSION, self.directory.unwrap_or(0)].into_iter().chain(self.regions.into_iter().flatten());
        let header: Vec<u8> = MAGIC.into_iter().chain(words.flat_map(u64::to_le_bytes)).collect();
        Ok(process.write(self.range().start, &header)?)
    }
}
