//! The trace manager. It owns the optimized code's space and its entry patches.
//!
//! A trace is a group of functions that were laid out together, with one fragment in each arena that they need. Only
//! entry patches lead into a trace from outside it. To evict one is to remove those and to turn its calls into jumps to
//! the original's. Its bytes stay, since a parked coroutine may return there, and it is revived if it suits a later
//! phase. See `reuse` for the one case in which they are overwritten.

mod choose;
mod reuse;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use reopt_rewrite::optimize::{Guess, Options};
use reopt_rewrite::{CodeMap, FunctionCounts, SpanKind, sites};

use crate::Result;
use crate::arena::Region;
use crate::cache::{Role, Slot};
use crate::heat::Shape;
use crate::optimizer::Draft;
use crate::patcher::{Bytes, Layer};
use crate::profiler::{Counts, Profiler};
use crate::subject::Subject;

type TraceId = usize;

struct Trace {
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

impl Trace {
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
pub(crate) struct Traces {
    /// The most bytes that the live traces may have.
    size: Option<u64>,
    known: BTreeMap<TraceId, Trace>,
    next_id: TraceId,
    /// The next to be evicted is first.
    live: VecDeque<TraceId>,
    /// Evicted traces that may be overwritten.
    vacant: Vec<TraceId>,
    /// The counts behind the latest layout of the whole working set, by function.
    earlier: BTreeMap<u64, FunctionCounts>,
    is_on: bool,
    pub evictions: usize,
}

impl Traces {
    pub fn new(size: Option<u64>) -> Self {
        Self { size, ..Self::default() }
    }

    /// One live trace, which is off.
    pub fn of_draft(subject: &mut Subject, draft: Draft) -> Result<Self> {
        let mut traces = Self::default();
        traces.supersede(subject, draft).map(|()| traces)
    }

    /// Makes a draft the one live trace. The traces must be off.
    pub fn supersede(&mut self, subject: &mut Subject, draft: Draft) -> Result<()> {
        self.live = [self.add(subject, draft, &[], &Options::default())?].into();
        Ok(())
    }

    /// Drops all traces, which must be off, once the code that they copy may be gone.
    pub fn forget(&mut self) {
        *self = Self { evictions: self.evictions + self.live.len(), ..Self::new(self.size) };
    }

    /// Newest first.
    fn live(&self) -> impl Iterator<Item = &Trace> {
        self.live.iter().rev().map(|id| &self.known[id])
    }

    pub fn live_maps(&self) -> impl Iterator<Item = &CodeMap> {
        self.live().flat_map(Trace::maps)
    }

    pub fn guesses(&self) -> impl Iterator<Item = &[Guess]> {
        self.live().flat_map(|trace| &trace.guesses).map(Vec::as_slice)
    }

    /// The next round replaces the trace that made this guess.
    pub fn discredit(&mut self, failed: &Guess) {
        for trace in self.known.values_mut() {
            trace.is_discredited |= trace.guesses.iter().flatten().any(|guess| guess.counter == failed.counter);
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn functions(&self) -> usize {
        self.live().map(|trace| trace.starts.len()).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.live().map(|trace| trace.bytes).sum()
    }

    pub fn patches(&self) -> usize {
        self.live().map(|trace| trace.patches.len()).sum()
    }

    pub fn entry_patches(&self) -> impl Iterator<Item = (u64, Bytes)> {
        self.live().flat_map(|trace| &trace.patches).copied()
    }

    pub fn contains(&self, at: u64) -> bool {
        self.live_maps().any(|map| map.range.contains(&at))
    }

    pub fn has_copies_in(&self, range: &Range<u64>) -> bool {
        self.live().any(|trace| trace.starts.iter().any(|start| range.contains(start)))
    }

    pub fn way_in(&self, original: u64) -> Option<u64> {
        self.live_maps().find_map(|map| map.way_in(original))
    }

    /// The original code that an address in any trace, live or evicted, stands for.
    pub fn origin(&self, at: u64) -> Option<u64> {
        let mut maps = self.live_maps().chain(self.known.values().flat_map(Trace::maps));
        maps.find_map(|map| map.origin(at)).map(|(original, _)| original)
    }

    /// Records code that jumps into the live traces.
    pub fn add_stubs(&mut self, stubs: Range<u64>) {
        let live = self.known.iter_mut().filter(|(id, _)| self.live.contains(id));
        live.for_each(|(_, trace)| trace.stubs.push(stubs.clone()));
    }

    /// Leads threads into the live traces, in place of the instrumented copy. Those in copied code are moved, for loops
    /// that have no instruction to patch.
    pub fn switch_on(&mut self, subject: &mut Subject, profiler: &Profiler) -> Result<()> {
        let entries: Vec<usize> = self.live().flat_map(|trace| &trace.parts).map(|(slot, _)| slot.entry).collect();
        subject.cache.revive(&mut subject.tracee, &entries)?;
        // Where two traces hold one function, the newer gets its entries.
        let patches = self.live.iter().flat_map(|id| &self.known[id].patches).copied().collect();
        subject.patch(Layer::Entries, patches)?;
        subject.dismiss_twins()?;
        self.is_on = true;
        subject.move_threads(
            |range| self.has_copies_in(range),
            |at, _| self.way_in(profiler.origin(at).map_or(Some(at), |(original, exact)| exact.then_some(original))?),
        )
    }

    /// Removes every branch into every trace, and gets the threads out.
    pub fn switch_off(&mut self, subject: &mut Subject) -> Result<()> {
        self.is_on = false;
        subject.withdraw()
    }

    /// Writes a draft of `functions` into the target. Nothing leads into it yet.
    fn add(
        &mut self,
        subject: &mut Subject,
        draft: Draft,
        functions: &[&Counts],
        options: &Options,
    ) -> Result<TraceId> {
        let (bytes, mut starts) = (draft.bytes(), draft.starts);
        starts.sort_unstable();
        let maps: Vec<CodeMap> = draft.parts.iter().map(|part| part.optimized.fragment.map()).collect();
        let way_in = |original: u64| maps.iter().find_map(|map| map.way_in(original));
        let (mut slots, mut patches, mut guesses) = (Vec::new(), Vec::new(), Vec::new());
        let (target, cache) = (&subject.tracee.target, &mut subject.cache);
        let mut pinned = draft.parts.len() > 1 || target.catches_signals();
        for mut part in draft.parts {
            cache.take(target, part.arena, Region::Data, part.optimized.guesses.len() as u64 * 8)?;
            guesses.push(part.optimized.guesses);
            let fragment = &mut part.optimized.fragment;
            fragment.link_far(way_in);
            pinned |= fragment.spans.iter().any(|span| span.kind == SpanKind::Return);
            slots.push(match self.take_vacancy(fragment.base) {
                Some(slot) => cache.refill(target, &slot, fragment).map(|()| slot)?,
                None => {
                    let region = cache.arenas[part.arena].optimized_region_at(fragment.base);
                    cache.claim(target, part.arena, region, fragment)?;
                    cache.publish(target, part.arena, fragment, Role::Optimized)?
                }
            });
            patches.extend(part.optimized.sites.iter().filter_map(|&at| Some((at, sites::jump(at, way_in(at)?)?))));
        }
        // Functions that were left out count too: another try would leave them out again.
        let shape = Shape::of(functions.iter().map(|function| &function.counts), options.hot_count);
        let parts = slots.into_iter().zip(maps).collect();
        self.next_id += 1;
        self.known.insert(
            self.next_id,
            Trace { starts, parts, patches, bytes, shape, guesses, is_discredited: false, pinned, stubs: Vec::new() },
        );
        Ok(self.next_id)
    }
}
