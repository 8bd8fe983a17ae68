//! The optimized code that a process has: its space and its entry patches.
//!
//! A layout is a group of functions that were laid out together, with one fragment in each arena that they need. Only
//! entry patches lead into a layout from outside it. To evict one is to remove those and to turn its calls into jumps to
//! the original's. Its bytes stay, since a parked coroutine may return there, and it is revived if it suits a later
//! phase. Older ones are given back once `reclaim` finds that nothing can return into them.

mod choose;
mod entries;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use reopt_rewrite::optimize::{Dial, Guess, Options};
use reopt_rewrite::{CodeMap, FunctionCounts};

use crate::counting::profiler::Counts;
use crate::error::{Error, Result};
use crate::optimizing::heat::Shape;
use crate::optimizing::optimizer::{self, Draft};
use crate::optimizing::pool::{Fresh, Pool};
use crate::patching::arena::{Owner, Region};
use crate::patching::cache::{Installable, Placement, Slot};
use crate::patching::patcher::{Layer, Patches};
use crate::patching::target::Target;
use crate::patching::text::Bytes;
use crate::patching::{restore, tripwires};

/// Evicted layouts are kept for revival up to this many times the code of the live ones,
const SPARE_PER_LIVE: u64 = 4;
/// and up to this part of `--max-memory` with their tables.
const SPARE_PART: u64 = 8;

type LayoutId = usize;

struct Layout {
    /// Its functions, sorted.
    starts: Vec<u64>,
    parts: Vec<(Slot, Arc<CodeMap>)>,
    patches: Vec<(u64, Bytes)>,
    bytes: u64,
    shape: Shape,
    /// For each part.
    guesses: Vec<Vec<Guess>>,
    /// Of the prefetches that it is to try.
    dials: Vec<Dial>,
    /// It has dials, or one of its guesses has failed. So it suits no counts, however alike they look.
    is_discredited: bool,
    has_prefetches: bool,
    /// It prefetches, and that has since become unsafe. So it never comes back.
    is_banned: bool,
    owner: Owner,
    /// The value of `Layouts::switches` when it was last in use.
    last_on: usize,
}

impl Layout {
    fn maps(&self) -> impl Iterator<Item = &CodeMap> {
        self.parts.iter().map(|(_, map)| &**map)
    }

    /// The share of the blocks that run which suit it badly.
    fn misfit<'a>(&self, counts: impl Iterator<Item = &'a FunctionCounts>) -> f64 {
        // Its guards keep it right, so it can serve as a last resort.
        if self.is_discredited { 1.0 } else { self.shape.misfit(counts) }
    }

    fn has(&self, function: u64) -> bool {
        self.starts.binary_search(&function).is_ok()
    }
}

#[derive(Default)]
pub(crate) struct Layouts {
    /// The most bytes that the live layouts may have.
    size: Option<u64>,
    known: BTreeMap<LayoutId, Layout>,
    next_id: LayoutId,
    /// The next to be evicted is first.
    live: VecDeque<LayoutId>,
    /// How often layouts have been switched on.
    switches: usize,
    /// The modules that any layout has copies from, by their IDs, each with an address in it.
    modules: BTreeMap<usize, u64>,
    /// Those that a recall would stop.
    covered: VecDeque<LayoutId>,
    pub pool: Pool,
    /// Whether to keep the latest draft of the whole working set, which other processes may use, and that draft.
    pub shares: bool,
    pub shared: Option<Draft>,
    is_on: bool,
    pub evictions: usize,
}

impl Layouts {
    pub fn new(size: Option<u64>) -> Self {
        Self { size, ..Self::default() }
    }

    /// One live layout, which is off.
    pub fn of_draft(target: &mut Target, draft: Draft) -> Result<Self> {
        let mut layouts = Self::default();
        layouts.supersede(target, draft).map(|()| layouts)
    }

    /// Says what the live layouts, which were made elsewhere, were made from.
    pub fn seed(&mut self, target: &Target, counts: Fresh) {
        self.pool.add(target.now(), target.tuning.half_life, counts);
        let functions = self.pool.functions();
        for layout in self.known.values_mut() {
            layout.shape = Shape::of(functions.iter().map(|it| &it.counts), optimizer::hot_count(functions));
        }
    }

    /// Makes a draft the one live layout, for the next `switch_on`.
    pub fn supersede(&mut self, target: &mut Target, draft: Draft) -> Result<()> {
        self.live = [self.add(target, draft, &[], &Options::default())?].into();
        Ok(())
    }

    /// Drops all layouts, which must be off, once the code that they copy may be gone.
    pub fn forget(&mut self) {
        *self = Self { evictions: self.evictions + self.live.len(), shares: self.shares, ..Self::new(self.size) };
    }

    /// Whether a module that some layout was made from has gone or changed.
    pub fn are_stale(&self, target: &Target) -> bool {
        self.modules.iter().any(|(&id, &at)| target.modules.at(at).is_none_or(|module| module.id != id))
    }

    /// Newest first.
    fn live(&self) -> impl Iterator<Item = &Layout> {
        self.live.iter().rev().map(|id| &self.known[id])
    }

    pub fn live_maps(&self) -> impl Iterator<Item = &CodeMap> {
        self.live().flat_map(Layout::maps)
    }

    pub fn guesses(&self) -> impl Iterator<Item = &[Guess]> {
        self.live().flat_map(|layout| &layout.guesses).map(Vec::as_slice)
    }

    pub fn dials(&self) -> Vec<Dial> {
        self.live().flat_map(|layout| &layout.dials).copied().collect()
    }

    pub fn ban_prefetches(&mut self) {
        self.known.values_mut().for_each(|layout| layout.is_banned = layout.has_prefetches);
    }

    /// The next round replaces the layout that made this guess.
    pub fn discredit(&mut self, failed: &Guess) {
        for layout in self.known.values_mut() {
            layout.is_discredited |= layout.guesses.iter().flatten().any(|guess| guess.counter == failed.counter);
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn functions(&self) -> usize {
        self.live().map(|layout| layout.starts.len()).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.live().map(|layout| layout.bytes).sum()
    }

    pub fn patches(&self) -> usize {
        self.live().map(|layout| layout.patches.len()).sum()
    }

    pub fn entry_patches(&self) -> impl Iterator<Item = (u64, Bytes)> {
        self.live().flat_map(|layout| &layout.patches).copied()
    }

    pub fn contains(&self, at: u64) -> bool {
        self.live_maps().any(|map| map.range.contains(&at))
    }

    pub fn has_copies_in(&self, range: &Range<u64>) -> bool {
        let first_in = |starts: &[u64]| starts.get(starts.partition_point(|&start| start < range.start)).copied();
        self.live().filter_map(|layout| first_in(&layout.starts)).any(|start| start < range.end)
    }

    pub fn way_in(&self, original: u64) -> Option<u64> {
        self.live_maps().find_map(|map| map.way_in(original))
    }

    /// The original code that an address in any layout, live or evicted, stands for.
    pub fn origin(&self, at: u64) -> Option<u64> {
        let mut maps = self.live_maps().chain(self.known.values().flat_map(Layout::maps));
        maps.find_map(|map| map.origin(at)).map(|(original, _)| original)
    }

    pub fn live_owners(&self) -> impl Iterator<Item = Owner> {
        self.live().map(|layout| layout.owner)
    }

    /// The owners of the live layouts, and of the evicted ones that are worth keeping for revival.
    pub fn wanted_owners(&self, target: &Target) -> BTreeSet<Owner> {
        let mut evicted: Vec<&Layout> = self.evicted().collect();
        evicted.sort_unstable_by_key(|layout| std::cmp::Reverse(layout.last_on));
        let (holdings, mut code, mut memory) = (target.cache.holdings(), 0, 0);
        let most_code = self.bytes().max(evicted.first().map_or(0, |layout| layout.bytes)) * SPARE_PER_LIVE;
        let spared =
            evicted.into_iter().filter(|layout| !layout.is_discredited && !layout.is_banned).take_while(|layout| {
                (code, memory) = (code + layout.bytes, memory + holdings.get(&layout.owner).unwrap_or(&0));
                code <= most_code && memory <= target.limits.memory_bytes / SPARE_PART
            });
        spared.map(|layout| layout.owner).chain(self.live_owners()).collect()
    }

    fn evicted(&self) -> impl Iterator<Item = &Layout> {
        self.known.iter().filter(|(id, _)| !self.live.contains(id)).map(|(_, layout)| layout)
    }

    /// Forgets the evicted layouts that these owners have.
    pub fn drop_owners(&mut self, owners: &[Owner]) {
        self.known.retain(|_, layout| !owners.contains(&layout.owner));
    }

    /// Leads threads into the live layouts, in place of the instrumented copy and of the layouts that were on. Those in
    /// copied code are moved, for loops that have no instruction to patch.
    /// `origin` gives what an address in that copy stands for, and whether a thread can go on there.
    pub fn switch_on(&mut self, target: &mut Target, origin: impl Fn(u64) -> Option<(u64, bool)> + Sync) -> Result<()> {
        if self.are_stale(target) {
            return Err(Error::ModuleChanged);
        }
        let entries: Vec<usize> = self.live().flat_map(|layout| &layout.parts).map(|(slot, _)| slot.entry).collect();
        self.switches += 1;
        for (_, layout) in self.known.iter_mut().filter(|(id, _)| self.live.contains(id)) {
            layout.last_on = self.switches;
            target.cache.entered.insert(layout.owner);
        }
        restore::revive(target, &entries)?;
        // Where two layouts hold one function, the newer gets its entries.
        let patches: Patches = self.live.iter().flat_map(|id| &self.known[id].patches).copied().collect();
        // The former code runs until it is retired.
        let former = target.live.iter().filter(|(owner, _)| self.live_owners().all(|live| live != *owner));
        let former: Vec<Arc<CodeMap>> = former.map(|(_, map)| Arc::clone(map)).collect();
        let maps: Vec<&CodeMap> = self.live.iter().flat_map(|id| self.known[id].maps()).collect();
        if self.covered != self.live {
            let earlier = target.patcher.layer(Layer::Entries);
            let all: Vec<&CodeMap> = maps.iter().copied().chain(former.iter().map(|map| &**map)).collect();
            self.covered.clear();
            tripwires::cover(target, &all, [&earlier, &patches])?;
        }
        target.patch(Layer::Entries, patches, &[Layer::Gates])?;
        let parts = self.live().flat_map(|layout| layout.parts.iter().map(|(_, map)| (layout.owner, Arc::clone(map))));
        target.live = parts.collect();
        restore::dismiss_copies(target)?;
        if !former.is_empty() {
            let mut retiring = target.cache.optimized_entries();
            retiring.retain(|entry| !entries.contains(entry));
            restore::retire(target, &retiring)?;
            tripwires::cover_only(target, &maps)?;
        }
        (self.is_on, self.covered) = (true, self.live.clone());
        target.move_threads(
            |range| self.has_copies_in(range),
            |reopt_process::Position { ip: at, .. }| {
                self.way_in(origin(at).map_or(Some(at), |(original, exact)| exact.then_some(original))?)
            },
        )
    }

    /// Removes every branch into every layout, and gets the threads out.
    pub fn switch_off(&mut self, target: &mut Target) -> Result<()> {
        self.is_on = false;
        restore::withdraw(target)
    }

    /// Writes a draft of `functions` into the target. Nothing leads into it yet.
    fn add(&mut self, target: &mut Target, draft: Draft, functions: &[&Counts], options: &Options) -> Result<LayoutId> {
        let (bytes, has_prefetches, mut starts) = (draft.bytes(), draft.has_prefetches(), draft.starts);
        starts.sort_unstable();
        self.modules.extend(starts.iter().filter_map(|&at| Some((target.modules.at(at)?.id, at))));
        let maps: Vec<CodeMap> = draft.parts.iter().map(|part| part.optimized.fragment.map()).collect();
        let way_in = |original: u64| maps.iter().find_map(|map| map.way_in(original));
        let (mut slots, mut patches, mut guesses, mut dials) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let owner = target.cache.new_owner();
        for (part, verified) in draft.parts.into_iter().zip(&draft.verified) {
            target.take(part.arena, Region::Data, part.optimized.data_len(), owner)?;
            dials.extend(&part.optimized.dials);
            guesses.push(part.optimized.guesses.clone());
            let code = Installable::Verified(verified, &part.optimized.fragment);
            slots.push(target.install(code, Placement::Optimized(part.arena, owner))?);
            patches.extend(entries::patches(target, (part.arena, owner), &part.optimized, way_in)?);
        }
        // Functions that were left out count too: another try would leave them out again.
        let shape = Shape::of(functions.iter().map(|function| &function.counts), options.hot_count);
        let parts = slots.into_iter().zip(maps.into_iter().map(Arc::new)).collect();
        let is_discredited = !dials.is_empty();
        self.next_id += 1;
        self.known.insert(
            self.next_id,
            Layout {
                starts,
                parts,
                patches,
                bytes,
                shape,
                guesses,
                dials,
                is_discredited,
                has_prefetches,
                is_banned: false,
                owner,
                last_on: 0,
            },
        );
        Ok(self.next_id)
    }
}
