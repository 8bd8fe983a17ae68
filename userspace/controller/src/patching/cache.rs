//! All the arenas in one process, and the directory through which unwinders and later runs find their fragments.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_check::Verified;
use reopt_process::{PAGE, Process};
use reopt_rewrite::instrument::{PAIRS_LEN, TargetMap};
use reopt_rewrite::runtime::{Routine, entry};
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{CodeMap, Fragment, Metadata};

use crate::error::{Error, Result};
use crate::patching::arena::{Arena, Region};
use crate::patching::modules::Modules;
use crate::patching::origins::Origins;
use crate::patching::placement::{self, HUGE_PAGE};
use crate::patching::remote::Remote;
use crate::patching::text::Change;

const DIRECTORY_ENTRIES: u64 = 16384;
const MB: u64 = 1 << 20;
/// Modules this near each other share an arena.
const CLUSTER_SPAN: u64 = 1 << 30;

/// What a directory entry describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Code that leaves by itself, or that must stay.
    Support = 0,
    Optimized = 1,
    /// Optimized code whose calls now all lead back to the original.
    Retired = 2,
    /// No code: the entry's start is a control block, and its spans' start and end are its `Tables`.
    Control = 3,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub role: Role,
    pub code: Range<u64>,
    spans: Range<u64>,
}

/// All the space that one fragment has.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    arena: usize,
    /// Its index in the directory.
    pub entry: usize,
    pub code: Range<u64>,
    metadata: Range<u64>,
}

impl Slot {
    pub fn holds(&self, fragment: &Fragment) -> bool {
        Self::first_to_hold(std::slice::from_ref(self), self.arena, fragment).is_some()
    }

    pub fn first_to_hold<'a>(slots: &'a [Self], arena: usize, fragment: &Fragment) -> Option<&'a Self> {
        let fits = |room: &Range<u64>, len: usize| len as u64 <= room.end - room.start;
        let mut roomy = slots.iter().filter(|s| s.arena == arena && fits(&s.code, fragment.bytes.len())).peekable();
        let metadata = fragment.metadata(roomy.peek()?.metadata.start).ok()?;
        roomy.find(|slot| fits(&slot.metadata, metadata.bytes.len()))
    }
}

/// All that can be installed.
#[derive(Clone, Copy)]
pub(crate) enum Installable<'a> {
    /// The bytes that the checker has passed. The fragment gives their unwind data and their map.
    Verified(&'a Verified, &'a Fragment),
    Routine(&'a Routine),
}

/// Where code goes. It must have been emitted for that place.
#[derive(Clone, Copy)]
pub(crate) enum Placement<'a> {
    /// At the start of the room in this arena's counting region.
    Support(usize),
    /// At the start of this arena's room for optimized code, in its own region or in the program's text.
    Optimized(usize),
    /// Over optimized code that nothing can run or unwind any more. Its entry keeps its start and stays within the slot,
    /// so a search of the directory for another address passes it by.
    Over(&'a Slot),
}

/// The two large tables of an instrumented copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tables {
    pub pairs: u64,
    pub targets: u64,
}

pub(crate) struct Cache {
    /// Those of an earlier run, for the first instrumented copy of this one.
    pub spare_tables: Option<Tables>,
    pub arenas: Vec<Arena>,
    pub entries: Vec<Entry>,
    /// By entry: the changes that retire a fragment, once it has been retired.
    retirements: BTreeMap<usize, Vec<Change>>,
    limit_bytes: u64,
    /// Hears of each new fragment, if stacks are being walked.
    pub origins: Option<Origins>,
}

impl Cache {
    /// Finds what earlier runs left in the process, or in the one that it was forked from.
    pub fn adopt(process: &Process, limit_bytes: u64) -> Result<Self> {
        let mappings = process.mappings()?;
        let arenas = mappings.iter().flat_map(|mapping| Arena::adopt_all(process, mapping, &mappings)).collect();
        let mut cache = Self {
            spare_tables: None,
            arenas,
            entries: Vec::new(),
            retirements: BTreeMap::new(),
            limit_bytes,
            origins: None,
        };
        let Some(directory) = cache.arenas.iter().find_map(|arena| arena.directory) else { return Ok(cache) };
        for index in 0..DIRECTORY_ENTRIES - 1 {
            let bytes = process.read_vec(directory + index * entry::LEN, entry::LEN as usize)?;
            let word = |offset: i32| bytes[offset as usize..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
            if word(entry::READY) == 0 {
                break;
            }
            let (code, spans) =
                (word(entry::START)..word(entry::END), word(entry::SPANS_START)..word(entry::SPANS_END));
            // The target could have written anything here, so believe only ranges that are ours.
            let within = |region, range: &Range<u64>| {
                cache.arenas.iter().any(|a| a.holds(region, range.start) && a.holds(region, range.end.wrapping_sub(1)))
            };
            let is_optimized = within(Region::Optimized, &code) || within(Region::InText, &code);
            let has_map = is_optimized && within(Region::Counting, &spans);
            let role = match word(entry::ROLE) {
                1 if has_map => Role::Optimized,
                2 if has_map => Role::Retired,
                3 if cache.arenas.iter().any(|arena| arena.holds(Region::Data, code.start)) => Role::Control,
                _ => Role::Support,
            };
            let table = |start: u64, len| start..start.saturating_add(len);
            if role == Role::Control
                && within(Region::Data, &table(spans.start, PAIRS_LEN))
                && within(Region::Counting, &table(spans.end, TargetMap::LEN))
            {
                cache.spare_tables = Some(Tables { pairs: spans.start, targets: spans.end });
            }
            cache.entries.push(Entry { role, code, spans });
        }
        Ok(cache)
    }

    pub fn used_bytes(&self) -> u64 {
        self.arenas.iter().map(Arena::used_bytes).sum()
    }

    pub fn contains(&self, at: u64) -> bool {
        self.arenas.iter().any(|arena| arena.contains(at))
    }

    pub fn has_code_at(&self, at: u64) -> bool {
        self.entries.iter().any(|entry| entry.code.contains(&at))
    }

    /// An arena that already reaches all of `code`.
    pub fn arena_reaching(&self, code: &Range<u64>) -> Option<usize> {
        self.arenas.iter().position(|arena| placement::reaches(&arena.range(), code))
    }

    /// An arena that reaches all of `code`, reserved now if need be. `None` if there is no room for one.
    pub fn arena_for(
        &mut self,
        process: &Process,
        remote: &mut Remote,
        modules: &Modules,
        code: &Range<u64>,
        huge_pages: bool,
    ) -> Result<Option<usize>> {
        if let Some(index) = self.arena_reaching(code) {
            return Ok(Some(index));
        }
        let (mut cluster, mut text_bytes) = (code.clone(), 0);
        for module in modules.iter().filter(|module| module.extent.start.abs_diff(code.start) < CLUSTER_SPAN / 2) {
            cluster = cluster.start.min(module.extent.start)..cluster.end.max(module.extent.end);
            text_bytes += module.text.iter().map(|mapping| mapping.range.end - mapping.range.start).sum::<u64>();
        }
        let size = |wish: u64| wish.min(self.limit_bytes).next_multiple_of(HUGE_PAGE);
        let sizes = [size(64 * MB + text_bytes * 16), size(32 * MB + text_bytes * 4), size(32 * MB + text_bytes)];
        let (len, (stack_limit, address_limit)) = (Arena::footprint(sizes), process.stack_and_address_limits());
        let program_end = modules.iter().find(|module| module.is_main).map_or(0, |module| module.extent.end);
        for _ in 0..4 {
            let mappings = process.mappings()?;
            let mapped: u64 = mappings.iter().map(|mapping| mapping.range.end - mapping.range.start).sum();
            if address_limit.is_some_and(|limit| limit.saturating_sub(mapped) / 8 < len) {
                return Err(Error::CacheRefused(
                    "its address space limit (ulimit -v) leaves too little to spare".into(),
                ));
            }
            let place = |code| placement::find(&mappings, code, len, program_end, stack_limit);
            let Some(start) = place(&cluster).or_else(|| place(code)) else { break };
            if let Some(arena) = Arena::create(process, remote, start, sizes, huge_pages)? {
                self.arenas.push(arena);
                return Ok(Some(self.arenas.len() - 1));
            }
        }
        Ok(None)
    }

    pub fn take(&mut self, process: &Process, arena: usize, region: Region, len: u64) -> Result<u64> {
        if self.used_bytes() + len > self.limit_bytes {
            return Err(Error::MemoryCap);
        }
        self.arenas[arena].take(process, region, len)
    }

    /// The directory's address. It is made in the first arena, which must exist.
    pub fn directory(&mut self, process: &Process) -> Result<u64> {
        if let Some(directory) = self.arenas.iter().find_map(|arena| arena.directory) {
            return Ok(directory);
        }
        let directory = self.take(process, 0, Region::Counting, DIRECTORY_ENTRIES * entry::LEN)?;
        self.arenas[0].directory = Some(directory);
        self.arenas[0].save(process).map(|()| directory)
    }

    /// The one way in which code gets into a cache. It is written and made known to unwinders; nothing leads into it yet.
    pub fn install(&mut self, process: &Process, code: Installable, placement: Placement) -> Result<Slot> {
        let (bytes, fragment) = match code {
            Installable::Verified(verified, fragment) => {
                assert_eq!((verified.base(), verified.code_len()), (fragment.base, fragment.code_len));
                (verified.bytes(), fragment)
            }
            Installable::Routine(routine) => (&routine.fragment().bytes[..], routine.fragment()),
        };
        let role = if matches!(placement, Placement::Support(_)) { Role::Support } else { Role::Optimized };
        let (slot, metadata) = match placement {
            Placement::Support(arena) => self.claim(process, arena, Region::Counting, fragment)?,
            Placement::Optimized(arena) => {
                self.claim(process, arena, self.arenas[arena].optimized_region_at(fragment.base), fragment)?
            }
            Placement::Over(slot) => {
                self.retirements.remove(&slot.entry);
                self.set_roles(process, &[slot.entry], Role::Support)?;
                (slot.clone(), fragment.metadata(slot.metadata.start)?)
            }
        };
        self.origins.iter().for_each(|origins| origins.add(fragment));
        process.write(fragment.base, bytes)?;
        process.write(slot.metadata.start, &metadata.bytes)?;
        let code = fragment.base..fragment.base + u64::from(fragment.code_len);
        self.write_entry(process, slot.entry, Entry { role, code, spans: metadata.span_table }, metadata.eh_frame_hdr)?;
        Ok(slot)
    }

    /// Takes the space for a fragment and its metadata.
    fn claim(
        &mut self,
        process: &Process,
        arena: usize,
        region: Region,
        fragment: &Fragment,
    ) -> Result<(Slot, Metadata)> {
        let at = self.take(process, arena, region, fragment.bytes.len() as u64)?;
        assert_eq!(at, fragment.base, "the region was used between emitting a fragment and claiming its space");
        let metadata = fragment.metadata(self.arenas[arena].room(Region::Counting).start)?;
        let tables = self.take(process, arena, Region::Counting, metadata.bytes.len() as u64)?;
        let (code, tables) = (at..at + fragment.bytes.len() as u64, tables..tables + metadata.bytes.len() as u64);
        Ok((Slot { arena, entry: self.entries.len(), code, metadata: tables }, metadata))
    }

    pub fn add_control(&mut self, process: &Process, control: u64, tables: Tables) -> Result<()> {
        let entry = Entry { role: Role::Control, code: control..control, spans: tables.pairs..tables.targets };
        self.write_entry(process, self.entries.len(), entry, 0)
    }

    fn write_entry(&mut self, process: &Process, index: usize, new: Entry, eh_frame_hdr: u64) -> Result<()> {
        // The last entry stays empty, to end every search.
        if index as u64 + 1 >= DIRECTORY_ENTRIES {
            return Err(Error::MemoryCap);
        }
        let at = self.directory(process)? + index as u64 * entry::LEN;
        let (code, spans) = (&new.code, &new.spans);
        let is_in_text = self.arenas.iter().any(|arena| arena.holds(Region::InText, code.start));
        let words = [code.start, code.end, eh_frame_hdr, spans.start, spans.end, new.role as u64, is_in_text.into()];
        process.write(at, words.map(u64::to_le_bytes).as_flattened())?;
        process.write(at + entry::READY as u64, &[1])?;
        match self.entries.get_mut(index) {
            Some(old) => *old = new,
            None => self.entries.push(new),
        }
        Ok(())
    }

    pub fn set_roles(&mut self, process: &Process, indices: &[usize], role: Role) -> Result<()> {
        for &index in indices {
            process.write(self.directory(process)? + index as u64 * entry::LEN + entry::ROLE as u64, &[role as u8])?;
            self.entries[index].role = role;
        }
        Ok(())
    }

    /// The ways out of the optimized or retired fragment that holds `at`.
    pub fn map_at(&self, process: &Process, at: u64) -> Option<CodeMap> {
        let has_map = |entry: &&Entry| matches!(entry.role, Role::Optimized | Role::Retired);
        let entry = self.entries.iter().filter(has_map).find(|entry| entry.code.contains(&at))?;
        let table =
            process.read_vec(entry.spans.start, entry.spans.end.checked_sub(entry.spans.start)? as usize).ok()?;
        Some(CodeMap::from_span_table(entry.code.clone(), &table))
    }

    /// The indices of the fragments whose calls have not been retired.
    pub fn optimized_entries(&self) -> Vec<usize> {
        (0..self.entries.len()).filter(|&index| self.entries[index].role == Role::Optimized).collect()
    }

    /// The changes that replace each call in these fragments with a jump to the original call.
    pub fn retirement(&mut self, process: &Process, indices: &[usize]) -> Result<Vec<Change>> {
        for &index in indices {
            if !self.retirements.contains_key(&index) {
                self.retirements.insert(index, self.find_calls(process, index)?);
            }
        }
        Ok(self.known_retirement(indices).collect())
    }

    /// The same, for those of them that this run has retired before.
    pub fn known_retirement(&self, indices: &[usize]) -> impl Iterator<Item = Change> {
        indices.iter().filter_map(|index| self.retirements.get(index)).flatten().copied()
    }

    fn find_calls(&self, process: &Process, index: usize) -> Result<Vec<Change>> {
        let code = &self.entries[index].code;
        let bytes = process.read_vec(code.start, code.end.saturating_sub(code.start) as usize)?;
        let change = |(at, original): (u64, u64)| {
            let from = *bytes.get((at - code.start) as usize..)?.first_chunk()?;
            (at % PAGE + PATCH_LEN as u64 <= PAGE).then_some(Change { at, from, to: sites::jump(at, original)? })
        };
        Ok(self.map_at(process, code.start).iter().flat_map(CodeMap::calls).filter_map(change).collect())
    }
}
