//! The optimized code that a process has: its space and its entry patches.
//!
//! A layout is a group of functions that were laid out together, with one fragment in each arena that they need. Only
//! entry patches lead into a layout from outside it. To evict one is to remove those and to turn its calls into jumps to
//! the original's. Its bytes stay, since a parked coroutine may return there, and it is revived if it suits a later
//! phase. See `reuse` for the one case in which they are overwritten.

mod choose;
mod reuse;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use reopt_rewrite::optimize::{Guess, Options};
use reopt_rewrite::{CodeMap, FunctionCounts, SpanKind, sites};

use crate::counting::profiler::Counts;
use crate::error::Result;
use crate::optimizing::heat::Shape;
use crate::optimizing::optimizer::Draft;
use crate::patching::arena::Region;
use crate::patching::cache::{Installable, Placement, Slot};
use crate::patching::patcher::Layer;
use crate::patching::restore;
use crate::patching::target::Target;
use crate::patching::text::Bytes;

type LayoutId = usize;

struct Layout {
    /// Its functions, sorted.
    starts: Vec<u64>,
    parts: Vec<(Slot, CodeMap)>,
    patches: Vec<(u64, Bytes)>,
    bytes: u64,
    shape: Shape,
    /// For each part.
    guesses: Vec<Vec<Guess>>,
    /// One of its guesses has failed, so it suits no counts, however alike they look.
    is_discredited: bool,
    /// Something that we cannot see may hold an address in it.
    pinned: bool,
    /// Code elsewhere that jumps back into it.
    stubs: Vec<Range<u64>>,
}

impl Layout {
    fn maps(&self) -> impl Iterator<Item = &CodeMap> {
        self.parts.iter().map(|(_, map)| map)
    }

    fn serves<'a>(&self, counts: impl Iterator<Item = &'a FunctionCounts> + Clone) -> bool {
        !self.is_discredited && self.shape.serves(counts)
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
    /// Evicted layouts that may be overwritten.
    vacant: Vec<LayoutId>,
    /// The counts behind the latest layout of the whole working set, by function.
    earlier: BTreeMap<u64, FunctionCounts>,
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

    /// Makes a draft the one live layout. The layouts must be off.
    pub fn supersede(&mut self, target: &mut Target, draft: Draft) -> Result<()> {
        self.live = [self.add(target, draft, &[], &Options::default())?].into();
        Ok(())
    }

    /// Drops all layouts, which must be off, once the code that they copy may be gone.
    pub fn forget(&mut self) {
        *self = Self { evictions: self.evictions + self.live.len(), ..Self::new(self.size) };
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

    /// Records code that jumps into the live layouts.
    pub fn add_stubs(&mut self, stubs: Range<u64>) {
        let live = self.known.iter_mut().filter(|(id, _)| self.live.contains(id));
        live.for_each(|(_, layout)| layout.stubs.push(stubs.clone()));
    }

    /// Leads threads into the live layouts, in place of the instrumented copy. Those in copied code are moved, for loops
    /// that have no instruction to patch.
    /// `origin` gives what an address in that copy stands for, and whether a thread can go on there.
    pub fn switch_on(&mut self, target: &mut Target, origin: impl Fn(u64) -> Option<(u64, bool)> + Sync) -> Result<()> {
        let entries: Vec<usize> = self.live().flat_map(|layout| &layout.parts).map(|(slot, _)| slot.entry).collect();
        restore::revive(target, &entries)?;
        // Where two layouts hold one function, the newer gets its entries.
        let patches = self.live.iter().flat_map(|id| &self.known[id].patches).copied().collect();
        target.patch(Layer::Entries, patches, &[Layer::Gates])?;
        restore::dismiss_copies(target)?;
        self.is_on = true;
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
        let (bytes, mut starts) = (draft.bytes(), draft.starts);
        starts.sort_unstable();
        let maps: Vec<CodeMap> = draft.parts.iter().map(|part| part.optimized.fragment.map()).collect();
        let way_in = |original: u64| maps.iter().find_map(|map| map.way_in(original));
        let (mut slots, mut patches, mut guesses) = (Vec::new(), Vec::new(), Vec::new());
        let (process, cache) = (&target.process, &mut target.cache);
        let mut pinned = draft.parts.len() > 1 || process.catches_signals();
        for (part, verified) in draft.parts.into_iter().zip(&draft.verified) {
            cache.take(process, part.arena, Region::Data, part.optimized.guesses.len() as u64 * 8)?;
            guesses.push(part.optimized.guesses);
            let fragment = &part.optimized.fragment;
            pinned |= fragment.spans.iter().any(|span| span.kind == SpanKind::Return);
            let vacancy = self.take_vacancy(fragment.base);
            let placement = vacancy.as_ref().map_or(Placement::Optimized(part.arena), Placement::Over);
            slots.push(cache.install(process, Installable::Verified(verified, fragment), placement)?);
            patches.extend(part.optimized.sites.iter().filter_map(|&at| Some((at, sites::jump(at, way_in(at)?)?))));
        }
        // Functions that were left out count too: another try would leave them out again.
        let shape = Shape::of(functions.iter().map(|function| &function.counts), options.hot_count);
        let parts = slots.into_iter().zip(maps).collect();
        self.next_id += 1;
        self.known.insert(
            self.next_id,
            Layout { starts, parts, patches, bytes, shape, guesses, is_discredited: false, pinned, stubs: Vec::new() },
        );
        Ok(self.next_id)
    }
}
