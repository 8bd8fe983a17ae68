//! Optimized code that is emitted and checked once, and installed in every process that has the same addresses.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reopt_image::Image;
use reopt_process::{Lineage, Mapping, PAGE, Process};
use reopt_profile::Profile;
use reopt_rewrite::Refusal;
use rustc_hash::FxHashMap;

use crate::counting::profiler::Counts;
use crate::error::{Error, Result};
use crate::optimizing::installed::Installed;
use crate::optimizing::layouts::Layouts;
use crate::optimizing::optimizer::{self, Draft, Part};
use crate::optimizing::{prefetches, reclaim, warm};
use crate::options::Options;
use crate::patching::arena::Region;
use crate::patching::cache::tape::Tape;
use crate::patching::modules::{Module, are_bound};
use crate::patching::originals::Originals;
use crate::patching::patcher::Layer;
use crate::patching::target::Target;
use crate::patching::{cache_space, hooks, pacing};
use crate::report::Skipped;
use crate::stored::kit::Kit;
use crate::stored::store::Kind;

/// Forked siblings differ in little, so a few variants serve all.
const MOST_VARIANTS: usize = 3;
const VARIANT_LIFE: Duration = Duration::from_secs(30);

/// One profile of a build, and the code that has been made from it.
pub(super) struct SharedCode {
    pub profile: Arc<Profile>,
    state: Mutex<State>,
    /// Held while code is emitted, so that siblings wait for it and do not emit it too.
    emitting: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Newest first.
    variants: VecDeque<Arc<Variant>>,
    used: Option<Instant>,
    installed: Vec<Arc<Installed>>,
    /// Keeps the build's files parsed.
    images: Vec<Arc<Image>>,
    /// The store has this code, or cannot have it.
    is_stored: bool,
}

/// Checked code for one arrangement of modules and arenas.
pub(super) struct Variant {
    modules: Vec<Loaded>,
    is_call_free: bool,
    draft: Draft,
    /// For each part: a function in it, and where its counters start.
    anchors: Vec<(u64, u64)>,
    skipped: Vec<Skipped>,
    originals: Arc<Originals>,
}

struct Loaded {
    text: Vec<Mapping>,
    is_permanent: bool,
    refusal: Option<Refusal>,
    bindings: BTreeMap<u64, u64>,
}

/// The sentry watches a member for as long as this is kept.
pub(super) struct Post {
    pub process: Arc<Process>,
    pub installed: Arc<Installed>,
}

impl SharedCode {
    /// A pilot may have made a `variant` already.
    pub fn new(profile: Arc<Profile>, variant: Option<Variant>) -> Self {
        let (used, variants) = (variant.is_some().then(Instant::now), variant.into_iter().map(Arc::new).collect());
        Self { profile, state: Mutex::new(State { variants, used, ..State::default() }), emitting: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the process was forked with, if that is this code.
    pub fn inherited_by(&self, process: &Process, lineage: Lineage) -> Option<Arc<Installed>> {
        let installed = self.state().installed.clone();
        installed.into_iter().find(|it| it.is_in(process, lineage))
    }

    /// For code that the store has put in a launch.
    pub fn take_in(&self, installed: Arc<Installed>) {
        let mut state = self.state();
        if !state.installed.iter().any(|known| Arc::ptr_eq(known, &installed)) {
            state.installed.push(installed);
        }
    }

    pub fn mark_stored(&self) {
        self.state().is_stored = true;
    }

    /// Optimizes a process that has no patches. Also returns whether code had to be emitted for it.
    pub fn install(
        &self,
        target: &mut Target,
        (lineage, build_id): (Lineage, &str),
        options: &Options,
    ) -> Result<(Arc<Installed>, bool)> {
        self.state().images = target.modules.iter().map(|module| Arc::clone(&module.image)).collect();
        target.modules.select(&options.selection);
        options.store_for_code().inspect(|_| Kit::leave_margins(target));
        hooks::install(target)?;
        pacing::pause(target)?;
        let (variant, is_emitted) = self.variant_for(target, options)?;
        pacing::pause(target)?;
        let store =
            options.store_for_code().filter(|store| !self.state().is_stored || !store.has(build_id, Kind::Code));
        // Nobody looks at what a launch will map.
        let store = store.filter(|_| !variant.draft.has_prefetches());
        target.cache.tape = store.map(|_| Tape::default());
        let layouts = variant.layouts(target);
        let tape = target.cache.tape.take();
        let layouts = layouts?;
        pacing::pause(target)?;
        let installed = variant.switch_on(target, layouts, lineage)?;
        if let Some((store, tape)) = store.zip(tape) {
            self.mark_stored();
            let kit = Kit::new(target, tape, target.patcher.layer(Layer::Entries));
            if let Err(error) = kit.and_then(|kit| store.save(build_id, Kind::Code, &kit)) {
                target.notes.push(format!("its next start will not be warm at once: {error}"));
            }
        }
        let mut state = self.state();
        let known = state.installed.iter().find(|known| ***known == installed).cloned();
        let installed = known.unwrap_or_else(|| {
            let new = Arc::new(installed);
            state.installed.push(Arc::clone(&new));
            new
        });
        Ok((installed, is_emitted))
    }

    /// The code for a pilot that has its hooks. It is off.
    pub fn layouts(&self, target: &mut Target, options: &Options) -> Result<Layouts> {
        let (variant, _) = self.variant_for(target, options)?;
        target.originals = Originals::clone(&variant.originals);
        variant.layouts(target).inspect(|_| widen_data_rooms(target))
    }

    fn variant_for(&self, target: &mut Target, options: &Options) -> Result<(Arc<Variant>, bool)> {
        // Only this needs a thread of the process, so nobody waits while one is looked for.
        for start in warm::counted_modules(&target.modules, &self.profile) {
            target.arena_at(start)?;
        }
        let mut unsuitable: Vec<Arc<Variant>> = Vec::new();
        let mut find = |target: &mut Target| -> Result<Option<Arc<Variant>>> {
            let variants = self.state().variants.clone();
            for variant in variants {
                if !unsuitable.iter().any(|known| Arc::ptr_eq(known, &variant)) && variant.suits(target)? {
                    self.state().used = Some(Instant::now());
                    return Ok(Some(variant));
                }
                unsuitable.push(variant);
            }
            Ok(None)
        };
        if let Some(variant) = find(target)? {
            return Ok((variant, false));
        }
        let _emitting = self.emitting.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(variant) = find(target)? {
            return Ok((variant, false));
        }
        widen_data_rooms(target);
        let variant = Arc::new(Variant::emit(target, &self.profile, options)?);
        let mut state = self.state();
        state.variants.truncate(MOST_VARIANTS - 1);
        state.variants.push_front(Arc::clone(&variant));
        state.used = Some(Instant::now());
        Ok((variant, true))
    }

    /// Frees what no member is likely to need. Returns whether that was much.
    pub fn tidy(&self, is_present: impl Fn(Lineage) -> bool) -> bool {
        let mut state = self.state();
        state.installed.retain(|installed| is_present(installed.lineage));
        state.used.is_some_and(|at| at.elapsed() > VARIANT_LIFE) && !std::mem::take(&mut state.variants).is_empty()
    }
}

impl Variant {
    fn emit(target: &mut Target, profile: &Profile, options: &Options) -> Result<Self> {
        let counts = warm::counts(target, profile);
        let functions: Vec<&Counts> = counts.iter().collect();
        let draft = optimizer::draft(target, &functions, &optimizer::options(options, &counts))?;
        Ok(Self::of(target, draft))
    }

    pub fn of(target: &Target, draft: Draft) -> Self {
        let anchor = |&Part { arena, counters, .. }: &Part| {
            let arena_of = |start: u64| target.modules.at(start).and_then(|it| target.cache.arena_reaching(&it.extent));
            let function = draft.starts.iter().copied().find(|&start| arena_of(start) == Some(arena)).unwrap_or(0);
            (function, counters)
        };
        let loaded = |module: &Module| Loaded {
            text: module.text.clone(),
            is_permanent: module.permanent,
            refusal: module.refusal,
            bindings: module.bindings.clone(),
        };
        Self {
            modules: target.modules.iter().map(loaded).collect(),
            is_call_free: target.call_free.is_some(),
            anchors: draft.parts.iter().map(anchor).collect(),
            skipped: target.describe_skipped(0),
            originals: Arc::new(target.originals.clone()),
            draft,
        }
    }

    /// Whether the checker's proof holds for this process too: the same files are at the same addresses, the code's
    /// place is free, and all that the proof read from memory is the same.
    fn suits(&self, target: &mut Target) -> Result<bool> {
        if self.draft.has_prefetches() && !prefetches::are_safe_in(target)? {
            return Ok(false);
        }
        let is_loaded = |loaded: &Loaded| {
            let module = loaded.text.first().and_then(|text| target.modules.at(text.range.start));
            module.is_some_and(|module| {
                module.text == loaded.text
                    && (module.permanent, module.refusal) == (loaded.is_permanent, loaded.refusal)
            }) && are_bound(&target.process, &loaded.bindings)
        };
        if target.call_free.is_some() != self.is_call_free || !self.modules.iter().all(is_loaded) {
            return Ok(false);
        }
        // What the proof has read is compared only once a change to it would be noticed.
        target.rely_on(self.originals.starts())?;
        for (part, &(function, counters)) in self.draft.parts.iter().zip(&self.anchors) {
            let Some(arena) = target.arena_at(function)? else { return Ok(false) };
            let (base, len) = (part.optimized.fragment.base, part.optimized.fragment.bytes.len() as u64);
            let is_in_text = cache_space::room_in_text(target, arena).is_some_and(|room| room.contains(&base));
            let (arena, region) =
                (&mut target.cache.arenas[arena], if is_in_text { Region::InText } else { Region::Optimized });
            if !arena.aim_at(region, base, len)
                || !arena.aim_at(Region::Data, counters, part.optimized.guesses.len() as u64 * 8)
            {
                return Ok(false);
            }
        }
        let mut pages = FxHashMap::default();
        let mut memory = |at: u64, len: usize| read_unpatched(target, &mut pages, at, len);
        Ok(self.draft.verified.iter().all(|verified| verified.assumptions().hold(&mut memory)))
    }

    /// Into the process that it was emitted for, or one that it `suits`.
    fn layouts(&self, target: &mut Target) -> Result<Layouts> {
        for loaded in &self.modules {
            // Each swap of a library that can be unloaded compares them again.
            if let Some(module) = loaded.text.first().and_then(|text| target.modules.at_mut(text.range.start))
                && !loaded.bindings.iter().all(|(&slot, &value)| module.bind(slot, value))
            {
                return Err(Error::ModuleChanged);
            }
        }
        let mut draft = self.draft.clone();
        for (part, &(function, _)) in draft.parts.iter_mut().zip(&self.anchors) {
            part.arena = target.arena_at(function)?.unwrap_or(part.arena);
        }
        Layouts::of_draft(target, draft)
    }

    fn switch_on(&self, target: &mut Target, mut layouts: Layouts, lineage: Lineage) -> Result<Installed> {
        layouts.switch_on(target, |_| None)?;
        target.release_spares();
        reclaim::sweep(target, &layouts.live_owners().collect())?;
        let mut installed =
            Installed::of(target, lineage, Arc::clone(&self.originals), (layouts.functions(), layouts.bytes()));
        installed.skipped.clone_from(&self.skipped);
        Ok(installed)
    }
}

/// `suits` aims them at a variant's counters, which may lie in a gap that holds little else.
fn widen_data_rooms(target: &mut Target) {
    target.cache.arenas.iter_mut().for_each(|arena| arena.aim(Region::Data, u64::MAX));
}

/// Reads each page once.
fn read_unpatched(
    target: &Target,
    pages: &mut FxHashMap<u64, Option<Vec<u8>>>,
    at: u64,
    len: usize,
) -> Option<Vec<u8>> {
    let (mut bytes, end) = (Vec::with_capacity(len), at.checked_add(len as u64)?);
    for start in (at / PAGE * PAGE..end).step_by(PAGE as usize) {
        let read = || {
            let mut page = target.process.read_vec(start, PAGE as usize).ok()?;
            target.patcher.hide_patches(start, &mut page);
            target.modules.at(start).inspect(|module| module.hide_redirected_calls(start, &mut page));
            Some(page)
        };
        let page = pages.entry(start).or_insert_with(read).as_ref()?;
        bytes.extend(&page[at.saturating_sub(start) as usize..(end - start).min(PAGE) as usize]);
    }
    Some(bytes)
}
