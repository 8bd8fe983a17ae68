//! A stretch of the target's address space, near one cluster of modules, in which we map what we use.
//!
//! The rest of it is not reserved, since even that counts against some limits. So the program may map something there,
//! and we then go round it. Its first page describes it, so a later run can adopt it.

mod header;

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;
use reopt_process::{Backing, Errno, HUGE_PAGE, Mapping, PAGE, Process, ProcessError, Syscall};
use serde::{Deserialize, Serialize};

pub(crate) use self::header::Owner;
use self::header::{Header, MOST_EXTENTS, REGIONS};
use crate::error::{Error, Result};
use crate::patching::remote::Remote;

/// How many places in one mapping are searched for a header.
const MOST_STARTS: usize = 256;
const CACHE_LINE: u64 = 64;
/// Mapping takes a stop, so it is done in steps of at least this much.
pub(crate) const STEP: u64 = 64 << 10;
/// An arena is of no more use once the program has left a region less than this part of itself.
const LEAST_PART: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Region {
    /// Read and execute: instrumented code, gate copies, and all tables that only we write.
    Counting,
    /// Read and execute, on huge pages: optimized code and nothing else.
    Optimized,
    /// Read and write: counters.
    Data,
    /// Optimized code, in the space that a program built by `reopt cc` has in its own text. Most arenas have none.
    InText,
    /// Read and execute: the header, and after it the directory.
    Head,
}

impl Region {
    /// Those that we map, in the order of their addresses.
    const OWN: [Self; 4] = [Self::Head, Self::Counting, Self::Optimized, Self::Data];

    fn step(self) -> u64 {
        if self == Self::Optimized { HUGE_PAGE } else { STEP }
    }
}

/// The means to change a process's mappings.
pub(crate) struct Mapper<'a> {
    pub process: &'a Process,
    pub remote: &'a mut Remote,
    pub huge_pages: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Arena {
    header: Header,
    /// For each region, the free stretch from whose start it is being filled.
    rooms: [Range<u64>; REGIONS],
    /// What others had mapped in it when we last looked, widened to whole steps.
    foreign: RangeSet<u64>,
    /// The first owner of this run.
    pub first_owner: Owner,
}

impl Arena {
    /// The address space that regions of these sizes lie in, with the head and a gap after each.
    pub fn footprint(sizes: [u64; 3]) -> u64 {
        HUGE_PAGE + sizes.iter().map(|size| size + HUGE_PAGE).sum::<u64>()
    }

    /// `None` if the target has mapped something there meanwhile.
    pub fn create(mapper: &mut Mapper, start: u64, sizes: [u64; 3], first_owner: Owner) -> Result<Option<Self>> {
        // The kernel miscounts locked pages that are swapped.
        if mapper.process.is_locked(mapper.remote.prepare(mapper.process)?) {
            return Err(Error::CacheRefused(
                "it locks all its memory (mlockall), and would lock the whole cache".into(),
            ));
        }
        let (mut regions, mut at): ([Range<u64>; REGIONS], _) = (Default::default(), start + HUGE_PAGE);
        regions[Region::Head as usize] = start..at - STEP;
        for (region, len) in regions.iter_mut().zip(sizes) {
            *region = at..at + len;
            at += len + HUGE_PAGE;
        }
        let header =
            Header { is_version_1: false, directory: None, regions: regions.clone(), used: Default::default() };
        let mut arena = Self { header, rooms: regions, foreign: RangeSet::new(), first_owner };
        match arena.take(mapper, Region::Head, PAGE, Owner::LASTING) {
            Err(Error::Process(ProcessError::Busy(_))) if !arena.foreign.is_empty() => Ok(None),
            outcome => outcome.map(|_| Some(arena)),
        }
    }

    /// The arenas that start in `mapping`. The kernel may have joined one to the mapping before it.
    pub fn adopt_all(process: &Process, mapping: &Mapping, mappings: &[Mapping]) -> impl Iterator<Item = Self> {
        let is_code = mapping.backing == Backing::Anonymous && mapping.executable && !mapping.writable;
        let starts = (mapping.range.start.next_multiple_of(HUGE_PAGE)..mapping.range.end).step_by(HUGE_PAGE as usize);
        let adopt = |start| Self::adopt(&process.read_vec(start, PAGE as usize).ok()?, start, mappings);
        starts.take(if is_code { MOST_STARTS } else { 0 }).filter_map(adopt)
    }

    /// The arena at `start`, if that `page` is a header of ours and agrees with the process's mappings.
    fn adopt(page: &[u8], start: u64, mappings: &[Mapping]) -> Option<Self> {
        let (header, (rooms, foreign)) = (Header::parse(page)?, Default::default());
        let mut arena = Self { header, rooms, foreign, first_owner: Owner(u32::MAX) };
        // Counters that forks add to are shared.
        let is_ours =
            |m: &&Mapping| matches!(m.backing, Backing::Anonymous | Backing::Stored) || (m.shared && m.writable);
        let ours = mappings.iter().filter(is_ours);
        let ours: RangeSet<u64> = ours.map(|mapping| mapping.range.clone()).collect();
        let is_there = |region| arena.mapped(region).iter().all(|it| ours.gaps(it).next().is_none());
        let is_aligned = |region| (arena.region(region).start | arena.region(region).end).is_multiple_of(region.step());
        let bounds = Region::OWN.map(|region| [arena.region(region).start, arena.region(region).end]);
        let Range { start: first, end: last } = *arena.region(Region::InText);
        // A recall, or the program, may have split the text's mapping.
        let text: RangeSet<u64> = mappings.iter().filter(|m| m.executable).map(|m| m.range.clone()).collect();
        let is_sound = arena.range().start == start
            && bounds.as_flattened().is_sorted()
            && Region::OWN.into_iter().all(|region| is_aligned(region) && is_there(region))
            && (last == 0 || (first < last && text.gaps(&(first..last)).next().is_none()))
            && arena.directory().is_none_or(|at| match arena.header.is_version_1 {
                true => arena.holds(Region::Counting, at),
                false => at == start + PAGE && arena.holds(Region::Head, start),
            });
        is_sound.then(|| {
            arena.look_around(mappings);
            arena
        })
    }

    fn region(&self, region: Region) -> &Range<u64> {
        &self.header.regions[region as usize]
    }

    pub fn range(&self) -> Range<u64> {
        self.region(Region::Head).start..self.region(Region::Data).end
    }

    /// Whether more can be put in it. One of version 1 is only read, and its directory added to.
    pub fn is_open(&self) -> bool {
        let is_roomy = |&region: &Region| {
            let whole = self.region(region);
            self.foreign.gaps(whole).any(|gap| gap.end - gap.start >= (whole.end - whole.start) / LEAST_PART)
        };
        !self.header.is_version_1 && Region::OWN[1..].iter().all(is_roomy)
    }

    /// The process's one directory of fragments, if it is here.
    pub fn directory(&self) -> Option<u64> {
        self.header.directory
    }

    /// Puts the directory just after the header, whose step of the head leaves room for its first entries.
    pub fn add_directory(&mut self, process: &Process) -> Result<u64> {
        let at = *self.header.directory.insert(self.range().start + PAGE);
        self.save(process).map(|()| at)
    }

    /// Makes the directory reach as far as `end`.
    pub fn extend_directory(&mut self, mapper: &mut Mapper, end: u64) -> Result<()> {
        let missing = end.next_multiple_of(PAGE).saturating_sub(self.room(Region::Head).start);
        if !self.header.is_version_1 && missing > 0 {
            self.take(mapper, Region::Head, missing, Owner::LASTING)?;
        }
        Ok(())
    }

    /// What is in use, by owner.
    pub fn extents(&self) -> impl Iterator<Item = (Range<u64>, Owner)> {
        self.header.used.iter().map(|(extent, &owner)| (extent.clone(), owner))
    }

    pub fn owner_at(&self, at: u64) -> Option<Owner> {
        self.header.used.get(&at).copied()
    }

    /// Whether `at` is in use, in its own regions or in the text that it was lent.
    pub fn contains(&self, at: u64) -> bool {
        self.header.used.contains_key(&at)
    }

    pub fn holds(&self, region: Region, at: u64) -> bool {
        self.region(region).contains(&at) && self.contains(at)
    }

    /// What is in use in a region, widened to multiples of `step`.
    pub fn used(&self, region: Region, step: u64) -> RangeSet<u64> {
        let extents = self.header.used.iter().filter(|(extent, _)| self.region(region).contains(&extent.start));
        extents.map(|(extent, _)| widen(extent, step)).collect()
    }

    /// What we have mapped of one of its own regions.
    pub fn mapped(&self, region: Region) -> RangeSet<u64> {
        self.used(region, region.step())
    }

    /// All that we have mapped in it.
    pub fn all_mapped(&self) -> impl Iterator<Item = Range<u64>> {
        Region::OWN.into_iter().flat_map(|region| self.mapped(region))
    }

    /// What its contents can occupy. What is only set aside does not count.
    pub fn used_bytes(&self) -> u64 {
        let bytes = |region| {
            let (mut used, room) =
                (self.used(region, if region == Region::Optimized { HUGE_PAGE } else { PAGE }), self.room(region));
            let aside = room.start.next_multiple_of(PAGE)..room.end / PAGE * PAGE;
            if region == Region::Data && !aside.is_empty() {
                used.remove(aside);
            }
            used.iter().map(|extent| extent.end - extent.start).sum::<u64>()
        };
        Region::OWN.into_iter().chain([Region::InText]).map(bytes).sum()
    }

    /// How much of its fullest region cannot be had in one piece.
    pub fn fullness(&self) -> f64 {
        let share = |&region: &Region| {
            let (whole, largest) = (self.region(region), self.gaps(region).iter().map(|it| it.end - it.start).max());
            1.0 - largest.unwrap_or(0) as f64 / (whole.end - whole.start) as f64
        };
        Region::OWN[1..].iter().map(share).fold(0.0, f64::max)
    }

    /// The space in the program's text that it has been lent.
    pub fn text(&self) -> Option<&Range<u64>> {
        Some(self.region(Region::InText)).filter(|space| space.end != 0)
    }

    /// The header records this once some of it is used.
    pub fn borrow_text(&mut self, space: Range<u64>) {
        self.header.regions[Region::InText as usize] = space;
        self.aim(Region::InText, u64::MAX);
    }

    /// The region of optimized code whose room starts at `at`.
    pub fn optimized_region_at(&self, at: u64) -> Region {
        if self.room(Region::InText).start == at { Region::InText } else { Region::Optimized }
    }

    /// The free part of a region from which `take` takes. It starts on a cache line.
    pub fn room(&self, region: Region) -> Range<u64> {
        self.rooms[region as usize].clone()
    }

    fn gaps(&self, region: Region) -> Vec<Range<u64>> {
        let mut taken = self.used(region, 1);
        taken.extend(self.foreign.iter().cloned());
        taken.gaps(self.region(region)).collect()
    }

    /// Makes the region's room its lowest free stretch of `len` bytes, or else its largest.
    pub fn aim(&mut self, region: Region, len: u64) {
        let (gaps, end) = (self.gaps(region), self.region(region).end);
        let best = gaps.into_iter().rev().max_by_key(|gap| len.min(gap.end - gap.start));
        self.rooms[region as usize] = best.unwrap_or(end..end);
    }

    /// Makes the region's room start at `at`, if `len` bytes are free there.
    pub fn aim_at(&mut self, region: Region, at: u64, len: u64) -> bool {
        let gap = self.gaps(region).into_iter().find(|gap| gap.contains(&at) && len <= gap.end - at);
        gap.map(|gap| self.rooms[region as usize] = at..gap.end).is_some()
    }

    /// Leaves the first `len` bytes of each region free, where that is many times as large, until it next looks around.
    pub fn keep_clear(&mut self, len: u64) {
        for &region in &Region::OWN[1..] {
            let Range { start, end } = *self.region(region);
            self.foreign.extend((1..=(end - start) / 4).contains(&len).then_some(start..start + len));
            self.aim(region, u64::MAX);
        }
    }

    /// Notes what others have mapped in it, and gives each region its largest room.
    fn look_around(&mut self, mappings: &[Mapping]) {
        self.foreign.clear();
        for region in Region::OWN {
            let (whole, ours) = (self.region(region).clone(), self.mapped(region));
            let parts = mappings.iter().map(|m| m.range.start.max(whole.start)..m.range.end.min(whole.end));
            for part in parts.filter(|part| !part.is_empty()) {
                self.foreign.extend(ours.gaps(&part).map(|gap| widen(&gap, region.step())));
            }
            self.aim(region, u64::MAX);
        }
        // The directory cannot go round anything.
        let end = self.used(Region::Head, 1).first().map_or(self.range().start, |head| head.end);
        let after = self.gaps(Region::Head).into_iter().find(|gap| gap.start == end);
        self.rooms[Region::Head as usize] = after.unwrap_or(end..end);
        self.aim(Region::InText, u64::MAX);
    }

    /// What has to be mapped before the first `len` bytes of the region's room can be used.
    pub fn unmapped(&self, region: Region, len: u64) -> Vec<Range<u64>> {
        let start = self.room(region).start;
        match region == Region::InText || len == 0 {
            true => Vec::new(),
            false => self.mapped(region).gaps(&widen(&(start..start + len), region.step())).collect(),
        }
    }

    /// Takes the first `len` bytes of the region's room. In its own regions but the optimized, they are zero.
    pub fn take(&mut self, mapper: &mut Mapper, region: Region, len: u64, owner: Owner) -> Result<u64> {
        let taken = self.set_aside(mapper, region, len, owner)?;
        self.rooms[region as usize].start = taken.end;
        Ok(taken.start)
    }

    /// Maps and records the first `len` bytes of the region's room, which this run can still take and no later one can.
    pub fn set_aside(&mut self, mapper: &mut Mapper, region: Region, len: u64, owner: Owner) -> Result<Range<u64>> {
        let room = self.room(region);
        if len > room.end - room.start {
            return Err(Error::MemoryCap);
        }
        let extent = room.start..(room.start + len).next_multiple_of(CACHE_LINE).min(room.end);
        if extent.is_empty() {
            return Ok(extent);
        }
        for gap in self.unmapped(region, len) {
            self.map(mapper, region, &gap)?;
        }
        self.header.used.insert(extent.clone(), owner);
        self.save(mapper.process).map(|()| extent)
    }

    fn map(
        &mut self,
        Mapper { process, remote, huge_pages }: &mut Mapper,
        region: Region,
        gap: &Range<u64>,
    ) -> Result<()> {
        let len = gap.end - gap.start;
        let mut calls = vec![Syscall::map(gap.start, len, region != Region::Data)];
        calls.extend((region == Region::Optimized && *huge_pages).then(|| Syscall::prefer_huge_pages(gap.start, len)));
        let mut returned = None;
        let outcome = remote.each(process, &calls, |detour, call| {
            let value = detour.call(call)?;
            Ok(returned.get_or_insert(value).is_ok())
        });
        match returned {
            // Small pages serve too, so neither the kernel's refusal of huge ones nor seccomp's matters.
            Some(Ok(_)) => Ok(()),
            Some(Err(errno)) if errno != Errno::EEXIST => Err(Error::from_mmap(process, errno)),
            _ => {
                outcome?;
                self.look_around(&process.mappings()?);
                Err(ProcessError::Busy("it has mapped something where the cache was to grow").into())
            }
        }
    }

    pub fn keep_for_good(&mut self, process: &Process, owners: &BTreeSet<Owner>) -> Result<()> {
        for (extent, _) in self.extents().filter(|(_, owner)| owners.contains(owner)).collect::<Vec<_>>() {
            self.header.used.insert(extent, Owner::LASTING);
        }
        self.save(process)
    }

    /// Whether the header could describe it without what these owners have.
    pub fn can_give_back(&self, owners: &[Owner]) -> bool {
        let rest: RangeSet<u64> = self.extents().filter(|(_, it)| !owners.contains(it)).map(|(it, _)| it).collect();
        rest.len() + 2 * REGIONS <= MOST_EXTENTS
    }

    /// Frees all that these owners have, which nothing may run, read or write any more.
    pub fn give_back(&mut self, Mapper { process, remote, .. }: &mut Mapper, owners: &[Owner]) -> Result<()> {
        let freed: Vec<Range<u64>> = self.extents().filter(|(_, it)| owners.contains(it)).map(|(it, _)| it).collect();
        if freed.is_empty() {
            return Ok(());
        }
        let mut after = self.clone();
        freed.iter().for_each(|extent| after.header.used.remove(extent.clone()));
        for kept in [Region::Counting, Region::Data].into_iter().flat_map(|region| after.mapped(region)) {
            freed.iter().try_for_each(|it| zero(process, it.start.max(kept.start)..it.end.min(kept.end), false))?;
        }
        let (kept, mut calls) = (after.all_mapped().collect::<RangeSet<u64>>(), Vec::new());
        for stretch in self.all_mapped() {
            calls.extend(kept.gaps(&stretch).map(|gap| Syscall::unmap(gap.start, gap.end - gap.start)));
        }
        // The header never lists what is not mapped. What a failure leaves behind counts as the program's.
        let (before, mut has_begun) = (std::mem::replace(self, after), false);
        self.save(process)?;
        let outcome = remote.each(process, &calls, |detour, call| {
            has_begun = true;
            detour.call(call).map(|_| true)
        });
        if outcome.is_err() && !has_begun {
            *self = before;
            self.save(process)?;
        }
        self.look_around(&process.mappings()?);
        outcome
    }

    fn save(&self, process: &Process) -> Result<()> {
        Ok(process.write(self.range().start, &self.header.to_bytes(self.first_owner).ok_or(Error::MemoryCap)?)?)
    }
}

fn widen(range: &Range<u64>, step: u64) -> Range<u64> {
    range.start / step * step..range.end.next_multiple_of(step)
}

/// Writes zeros over a stretch of memory, but makes no page resident for it.
pub(crate) fn zero(process: &Process, range: Range<u64>, is_shared: bool) -> Result<()> {
    let resident = if range.is_empty() { Vec::new() } else { process.resident_pages(widen(&range, PAGE))? };
    for (page, _) in resident.into_iter().filter(|&(_, is_private)| is_private || is_shared) {
        let (start, end) = (page.max(range.start), (page + PAGE).min(range.end));
        if process.read_vec(start, (end - start) as usize)?.iter().any(|&byte| byte != 0) {
            process.write(start, &vec![0; (end - start) as usize])?;
        }
    }
    Ok(())
}
