//! All the arenas in one process, and the directory through which unwinders and later runs find their fragments.

mod allowance;
pub mod tape;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use reopt_check::Verified;
use reopt_process::{Backing, HUGE_PAGE, Mapping, PAGE, Process, Syscall};
use reopt_rewrite::instrument::{PAIRS_LEN, TargetMap};
use reopt_rewrite::runtime::{Routine, entry};
use reopt_rewrite::sites::{self, PATCH_LEN};
use reopt_rewrite::{CodeMap, Fragment, SpanKind};
use serde::{Deserialize, Serialize};

use self::allowance::Demand;
use self::tape::{Tape, Taped};
use crate::error::{Error, Result};
use crate::options::Limits;
use crate::patching::arena::{self, Arena, Mapper, Owner, Region};
use crate::patching::modules::{Module, Modules};
use crate::patching::origins::Origins;
use crate::patching::placement;
use crate::patching::text::Change;

const DIRECTORY_ENTRIES: u64 = 16384;
const MB: u64 = 1 << 20;
/// Modules this near each other share an arena.
const CLUSTER_SPAN: u64 = 1 << 30;

/// What a directory entry describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// Code that leaves by itself, or that must stay. Or nothing, if the entry's end is zero.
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
    pub spans: Range<u64>,
    /// What is to be added to the original addresses in its spans.
    pub shift: u64,
}

/// Where a fragment is.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// Its index in the directory.
    pub entry: usize,
    pub code: Range<u64>,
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
pub(crate) enum Placement {
    /// At the start of the room in this arena's counting region.
    Support(usize, Owner),
    /// At the start of this arena's room for optimized code, in its own region or in the program's text.
    Optimized(usize, Owner),
}

/// The two large tables of an instrumented copy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Tables {
    pub pairs: u64,
    pub targets: u64,
}

pub(crate) struct Cache {
    /// Those of the latest instrumented copy, for the next one.
    pub spare_tables: Option<Tables>,
    pub arenas: Vec<Arena>,
    pub entries: Vec<Entry>,
    /// By entry: the changes that retire a fragment, once it has been retired.
    retirements: BTreeMap<usize, Vec<Change>>,
    /// Entries that describe nothing, and in which no search of the directory can still be held up.
    vacant: BTreeSet<usize>,
    limit_bytes: u64,
    /// The most that has been in use during this run.
    pub peak_bytes: u64,
    /// This run's owners so far.
    owners: Range<u32>,
    /// The owners whose code makes calls, or may, as that of an earlier run.
    callers: BTreeSet<Owner>,
    /// Stubs without loops, each with an owner that it jumps into.
    pub links: BTreeSet<(Owner, Owner)>,
    /// The owners that something has led into since this was last emptied.
    pub entered: BTreeSet<Owner>,
    /// Hears of each new fragment, if stacks are being walked.
    pub origins: Option<Origins>,
    /// Notes all that is taken and installed, while there is one.
    pub tape: Option<Tape>,
    /// What new arenas leave free at the start of each region.
    pub margin: u64,
}

impl Cache {
    /// Finds what earlier runs left in the process, or in the one that it was forked from.
    pub fn adopt(process: &Process, limit_bytes: u64) -> Result<Self> {
        let mappings = process.mappings()?;
        let mut arenas: Vec<Arena> =
            mappings.iter().flat_map(|mapping| Arena::adopt_all(process, mapping, &mappings)).collect();
        let callers: BTreeSet<Owner> = arenas.iter().flat_map(Arena::extents).map(|(_, owner)| owner).collect();
        let first = callers.last().map_or(0, |last| last.0).max(Owner::TABLES.0).saturating_add(1);
        arenas.iter_mut().for_each(|arena| arena.first_owner = Owner(first));
        let mut cache = Self {
            spare_tables: None,
            peak_bytes: arenas.iter().map(Arena::used_bytes).sum(),
            arenas,
            entries: Vec::new(),
            retirements: BTreeMap::new(),
            vacant: BTreeSet::new(),
            limit_bytes,
            owners: first..first,
            callers,
            links: BTreeSet::new(),
            entered: BTreeSet::new(),
            origins: None,
            tape: None,
            margin: 0,
        };
        let Some(directory) = cache.arenas.iter().find_map(Arena::directory) else { return Ok(cache) };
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
            cache.entries.push(Entry { role, code, spans, shift: word(entry::READY) & entry::SHIFT_MASK as u64 });
        }
        Ok(cache)
    }

    pub fn used_bytes(&self) -> u64 {
        self.arenas.iter().map(Arena::used_bytes).sum()
    }

    pub fn contains(&self, at: u64) -> bool {
        self.arenas.iter().any(|arena| arena.contains(at))
    }

    /// An arena with room that reaches all of `code`.
    pub fn arena_reaching(&self, code: &Range<u64>) -> Option<usize> {
        self.arenas.iter().position(|arena| placement::reaches(&arena.range(), code) && arena.is_open())
    }

    /// The same, begun now if need be. `None` if there is no place for one.
    pub fn arena_for(&mut self, mapper: &mut Mapper, modules: &Modules, code: &Range<u64>) -> Result<Option<usize>> {
        if let Some(index) = self.arena_reaching(code) {
            return Ok(Some(index));
        }
        self.check_limits(mapper.process, modules)?;
        let (mut cluster, mut text_bytes) = (code.clone(), 0);
        for module in modules.iter().filter(|module| module.extent.start.abs_diff(code.start) < CLUSTER_SPAN / 2) {
            cluster = cluster.start.min(module.extent.start)..cluster.end.max(module.extent.end);
            text_bytes += text_len(module);
        }
        // A later attach takes the arena over, and may have a higher limit.
        let size =
            |wish: u64| wish.min(self.limit_bytes.max(Limits::default().memory_bytes)).next_multiple_of(HUGE_PAGE);
        let sizes = [size(64 * MB + text_bytes * 16), size(32 * MB + text_bytes * 4), size(32 * MB + text_bytes)];
        let (len, stack_limit) = (Arena::footprint(sizes), mapper.process.stack_and_address_limits().0);
        let program_end = modules.iter().find(|module| module.is_main).map_or(0, |module| module.extent.end);
        for _ in 0..4 {
            let mappings = self.with_whole_arenas(mapper.process.mappings()?);
            let place = |code| placement::find(&mappings, code, len, program_end, stack_limit);
            let Some(start) = place(&cluster).or_else(|| place(code)) else { break };
            if let Some(mut arena) = Arena::create(mapper, start, sizes, Owner(self.owners.start))? {
                arena.keep_clear(self.margin);
                self.arenas.push(arena);
                return Ok(Some(self.arenas.len() - 1));
            }
        }
        Ok(None)
    }

    /// The mappings as they would be if each arena were one.
    fn with_whole_arenas(&self, mut mappings: Vec<Mapping>) -> Vec<Mapping> {
        for mut range in self.arenas.iter().map(Arena::range) {
            let Range { start, end } = range;
            for inside in mappings.extract_if(.., |it| it.range.start < end && start < it.range.end) {
                range = range.start.min(inside.range.start)..range.end.max(inside.range.end);
            }
            let (writable, executable, shared, file_offset) = Default::default();
            mappings.push(Mapping { range, writable, executable, shared, file_offset, backing: Backing::Anonymous });
        }
        mappings.sort_unstable_by_key(|mapping| mapping.range.start);
        mappings
    }

    /// What the caches have mapped.
    fn demand(&self, modules: &Modules) -> Demand {
        let len = |range: Range<u64>| range.end - range.start;
        Demand {
            all: self.arenas.iter().flat_map(Arena::all_mapped).map(len).sum(),
            writable: self.arenas.iter().flat_map(|arena| arena.mapped(Region::Data)).map(len).sum(),
            ..Demand::least(modules.iter().filter(|module| module.is_main).map(text_len).sum())
        }
    }

    /// Fails if one of the process's limits leaves too little for the least that a cache needs.
    pub fn check_limits(&self, process: &Process, modules: &Modules) -> Result<()> {
        let (held, least) = (self.demand(modules), Demand::least(0));
        let wanted = Demand { all: held.all.max(least.all), writable: held.writable.max(least.writable), ..held };
        allowance::check(process, modules, held, wanted)
    }

    /// The greatest share that is used of anything that can run out.
    pub fn fullness(&self, process: &Process, modules: &Modules) -> Result<f64> {
        let entries = self.entries.iter().filter(|entry| entry.code.end != 0).count();
        let shares = [
            self.used_bytes() as f64 / self.limit_bytes as f64,
            entries as f64 / DIRECTORY_ENTRIES as f64,
            allowance::share(process, modules, self.demand(modules))?,
        ];
        Ok(self.arenas.iter().filter(|arena| arena.is_open()).map(Arena::fullness).chain(shares).fold(0.0, f64::max))
    }

    /// Takes the first `len` bytes of a region's room, within every limit.
    pub fn take(
        &mut self,
        mapper: &mut Mapper,
        modules: &Modules,
        (arena, region): (usize, Region),
        len: u64,
        owner: Owner,
    ) -> Result<u64> {
        if self.used_bytes() + len > self.limit_bytes {
            return Err(Error::MemoryCap);
        }
        self.check_growth(mapper.process, modules, (arena, region), len)?;
        let at = self.arenas[arena].take(mapper, region, len, owner)?;
        self.tape.iter_mut().filter(|_| len > 0).for_each(|tape| tape.taken.push((arena, region, at..at + len)));
        self.peak_bytes = self.peak_bytes.max(self.used_bytes());
        Ok(at)
    }

    /// Fails if the process's limits do not allow for using `len` bytes of a region's room.
    pub fn check_growth(
        &self,
        process: &Process,
        modules: &Modules,
        (arena, region): (usize, Region),
        len: u64,
    ) -> Result<()> {
        let more: u64 = self.arenas[arena].unmapped(region, len).iter().map(|gap| gap.end - gap.start).sum();
        if more == 0 {
            return Ok(());
        }
        let held = self.demand(modules);
        let writable = held.writable + if region == Region::Data { more } else { 0 };
        allowance::check(process, modules, held, Demand { all: held.all + more, writable, ..held })
    }

    /// The directory's address. It is made in the first arena that has room, which must exist.
    pub fn directory(&mut self, process: &Process) -> Result<u64> {
        match self.arenas.iter().find_map(Arena::directory) {
            Some(directory) => Ok(directory),
            None => self.arenas.iter_mut().find(|it| it.is_open()).ok_or(Error::MemoryCap)?.add_directory(process),
        }
    }

    /// The one way in which new code gets into a cache. It is written and made known to unwinders; nothing leads into it yet.
    pub fn install(
        &mut self,
        mapper: &mut Mapper,
        modules: &Modules,
        code: Installable,
        placement: Placement,
    ) -> Result<Slot> {
        let (bytes, fragment) = match code {
            Installable::Verified(verified, fragment) => {
                assert_eq!((verified.base(), verified.code_len()), (fragment.base, fragment.code_len));
                (verified.bytes(), fragment)
            }
            Installable::Routine(routine) => (&routine.fragment().bytes[..], routine.fragment()),
        };
        let (role, arena, region, owner) = match placement {
            Placement::Support(arena, owner) => (Role::Support, arena, Region::Counting, owner),
            Placement::Optimized(arena, owner) => {
                (Role::Optimized, arena, self.arenas[arena].optimized_region_at(fragment.base), owner)
            }
        };
        let at = self.take(mapper, modules, (arena, region), bytes.len() as u64, owner)?;
        assert_eq!(at, fragment.base, "the region was used between emitting a fragment and claiming its space");
        let metadata = fragment.metadata(self.arenas[arena].room(Region::Counting).start)?;
        let tables = self.take(mapper, modules, (arena, Region::Counting), metadata.bytes.len() as u64, owner)?;
        self.callers.extend(fragment.spans.iter().any(|span| span.kind == SpanKind::Return).then_some(owner));
        self.origins.iter().for_each(|origins| origins.add(fragment));
        if let Some(tape) = &mut self.tape {
            let fragment = Fragment { bytes: bytes.to_vec(), ..fragment.clone() };
            tape.fragments.push(Taped { fragment, is_optimized: role == Role::Optimized, tables_at: tables });
            if let Installable::Verified(verified, _) = code {
                tape.constants.extend(verified.assumptions().constants());
            }
        }
        mapper.process.write(at, bytes)?;
        mapper.process.write(tables, &metadata.bytes)?;
        let entry = Entry { role, code: at..at + u64::from(fragment.code_len), spans: metadata.span_table, shift: 0 };
        Ok(Slot { entry: self.add_entry(mapper, entry, metadata.eh_frame_hdr)?, code: at..at + bytes.len() as u64 })
    }

    /// Makes known a fragment that `install` has put in another process, and that has been copied from its tape.
    pub fn list_copied(&mut self, mapper: &mut Mapper, entry: Entry, eh_frame_hdr: u64) -> Result<()> {
        self.callers.extend(self.owner_at(entry.code.start));
        self.add_entry(mapper, entry, eh_frame_hdr).map(drop)
    }

    pub fn add_control(&mut self, mapper: &mut Mapper, control: u64, tables: Tables) -> Result<()> {
        let entry =
            Entry { role: Role::Control, code: control..control, spans: tables.pairs..tables.targets, shift: 0 };
        self.add_entry(mapper, entry, 0).map(|_| self.spare_tables = Some(tables))
    }

    fn add_entry(&mut self, mapper: &mut Mapper, new: Entry, eh_frame_hdr: u64) -> Result<usize> {
        let (index, process) = (self.vacant.pop_first().unwrap_or(self.entries.len()), mapper.process);
        // The last entry stays empty, to end every search.
        if index as u64 + 1 >= DIRECTORY_ENTRIES {
            return Err(Error::MemoryCap);
        }
        let at = self.directory(process)? + index as u64 * entry::LEN;
        if let Some(arena) = self.arenas.iter_mut().find(|arena| arena.directory().is_some()) {
            arena.extend_directory(mapper, at + 2 * entry::LEN)?;
        }
        let (code, spans) = (&new.code, &new.spans);
        let is_in_text = self.arenas.iter().any(|arena| arena.holds(Region::InText, code.start));
        // A vacant entry is being read. It holds no address until its end is written, and no wrong one while that is.
        let words = [code.start, 0, eh_frame_hdr, spans.start, spans.end, new.role as u64, is_in_text.into()];
        process.write(at, words.map(u64::to_le_bytes).as_flattened())?;
        process.write(at + entry::END as u64, &code.end.to_le_bytes())?;
        process.write(at + entry::READY as u64, &(new.shift | 1).to_le_bytes())?;
        match self.entries.get_mut(index) {
            Some(old) => *old = new,
            None => self.entries.push(new),
        }
        Ok(index)
    }

    pub fn new_owner(&mut self) -> Owner {
        self.owners.end = self.owners.end.saturating_add(1);
        // Numbers run out only if the target has written its own into a header.
        if self.owners.end == u32::MAX { Owner::LASTING } else { Owner(self.owners.end - 1) }
    }

    pub fn owner_at(&self, at: u64) -> Option<Owner> {
        self.arenas.iter().find_map(|arena| arena.owner_at(at))
    }

    /// The bytes of each owner that can be given back some day.
    pub fn holdings(&self) -> BTreeMap<Owner, u64> {
        let mut holdings = BTreeMap::new();
        for (extent, owner) in self.arenas.iter().flat_map(Arena::extents).filter(|(_, it)| *it > Owner::TABLES) {
            *holdings.entry(owner).or_default() += extent.end - extent.start;
        }
        holdings
    }

    /// Lets nobody give back what this owner has, nor any code that is there now.
    pub fn keep_for_good(&mut self, process: &Process, also: Owner) -> Result<()> {
        let owners = self.entries.iter().filter_map(|entry| self.owner_at(entry.code.start));
        let owners: BTreeSet<Owner> = owners.chain([also]).collect();
        self.arenas.iter_mut().try_for_each(|arena| arena.keep_for_good(process, &owners))
    }

    /// Whether a return address can point into the owner's code.
    pub fn makes_calls(&self, owner: Owner) -> bool {
        self.callers.contains(&owner)
    }

    pub fn is_inherited(&self, owner: Owner) -> bool {
        owner.0 < self.owners.start
    }

    /// The entries that describe nothing.
    pub fn empty_entries(&self) -> Vec<usize> {
        (0..self.entries.len()).filter(|&index| self.entries[index].code.end == 0).collect()
    }

    /// Lets these be used again, if they are still empty. A search of the directory that had read an entry's old start
    /// would take its new end for that one's, so each thread must have been seen outside our routines since they were.
    pub fn reuse_entries(&mut self, indices: &[usize]) {
        self.vacant.extend(indices.iter().filter(|&&index| self.entries[index].code.end == 0));
    }

    /// Frees all that these owners have, and the tables once no instrumented copy is left. Nothing may lead into their
    /// code, or hold an address in it. Once this has begun, none of it may be used, even if it fails.
    pub fn give_back(&mut self, mapper: &mut Mapper, owners: &[Owner]) -> Result<()> {
        let (process, mut owners) = (mapper.process, owners.to_vec());
        for index in 0..self.entries.len() {
            if self.owner_at(self.entries[index].code.start).is_some_and(|owner| owners.contains(&owner)) {
                // The end only falls and the start only rises. So whatever mix of old and new bytes a search sees, now or
                // when the entry is used again, it holds no address that is not its fragment's.
                let at = self.directory(process)? + index as u64 * entry::LEN;
                process.write(at + entry::END as u64, &[0; (entry::READY - entry::END) as usize])?;
                process.write(at + entry::START as u64, &u64::MAX.to_le_bytes())?;
                self.entries[index] = Entry { role: Role::Support, code: 0..0, spans: 0..0, shift: 0 };
                self.retirements.remove(&index);
            }
        }
        self.callers.retain(|owner| !owners.contains(owner));
        self.links.retain(|(from, to)| !owners.contains(from) && !owners.contains(to));
        if self.entries.iter().all(|entry| entry.role != Role::Control) {
            self.spare_tables = None;
            owners.push(Owner::TABLES);
        }
        self.arenas.iter_mut().try_for_each(|arena| arena.give_back(mapper, &owners))
    }

    /// Frees the whole pages of these stretches of the caches, which stay mapped and read as zeros.
    pub fn discard(&self, Mapper { process, remote, .. }: &mut Mapper, stretches: &[Range<u64>]) -> Result<()> {
        let (mut calls, shared) = (Vec::new(), shared_ranges(process)?);
        for stretch in stretches.iter().filter(|it| self.owner_at(it.start).is_some_and(|it| it != Owner::LASTING)) {
            let pages = stretch.start.next_multiple_of(PAGE)..stretch.end / PAGE * PAGE;
            if !pages.is_empty() && shared.contains(&pages.start) {
                calls.push(Syscall::discard_shared(pages.start, pages.end - pages.start));
            } else if !pages.is_empty() && !process.private_pages(pages.clone())?.is_empty() {
                calls.push(Syscall::discard(pages.start, pages.end - pages.start));
            }
        }
        match remote.each(process, &calls, |detour, call| detour.call(call).map(|_| true)) {
            Err(error) if error.is_gone() => Err(error),
            // Locked pages stay too. They are still counted as ours.
            _ => Ok(()),
        }
    }

    /// Makes counters zero, and frees what pages it can.
    pub fn clear(&self, mapper: &mut Mapper, stretches: &[Range<u64>]) -> Result<()> {
        self.discard(mapper, stretches)?;
        let shared = shared_ranges(mapper.process)?;
        stretches.iter().try_for_each(|it| arena::zero(mapper.process, it.clone(), shared.contains(&it.start)))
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
        Some(CodeMap::from_span_table(entry.code.clone(), &table, entry.shift))
    }

    /// The indices of the fragments whose calls have not been retired.
    pub fn optimized_entries(&self) -> Vec<usize> {
        (0..self.entries.len()).filter(|&index| self.entries[index].role == Role::Optimized).collect()
    }

    /// The changes that replace each call in these fragments, and each other way into a function, with a jump to the original.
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
        let Some(map) = self.map_at(process, code.start) else { return Ok(Vec::new()) };
        Ok(map.calls().chain(map.ways_into_functions(&bytes)).filter_map(change).collect())
    }
}

fn text_len(module: &Module) -> u64 {
    module.text.iter().map(|mapping| mapping.range.end - mapping.range.start).sum()
}

fn shared_ranges(process: &Process) -> Result<rangemap::RangeSet<u64>> {
    Ok(process.mappings()?.into_iter().filter(|mapping| mapping.shared).map(|mapping| mapping.range).collect())
}
