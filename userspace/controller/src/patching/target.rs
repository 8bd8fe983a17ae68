//! A process that we may change, and the ways in which its code is changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_image::ImageError;
use reopt_policy::Tuning;
use reopt_process::{Catcher, HUGE_PAGE, Hold, PAGE, Position, Process, STUB_LEN, Syscall};
use reopt_rewrite::runtime::{Handlers, Routine};
use reopt_rewrite::unwinder::Service;
use reopt_rewrite::{CodeMap, EmitError, Function, Refusal, Sweep, runtime, sites};
use rustc_hash::FxHashMap;

use super::arena::{Mapper, Owner, Region, STEP};
use super::cache::{Cache, Installable, Placement, Slot};
use super::code::{Callees, Code};
use super::edit::Edit;
use super::guardian::Guard;
use super::journal::{Journal, Patch, Record};
use super::latch::Latch;
use super::modules::Modules;
use super::originals::{Originals, Sound};
use super::patcher::{self, Layer, Patcher, Patches};
use super::recall::Recall;
use super::remote::Remote;
use super::swap::Swapper;
use super::text::{Change, Pages};
use super::{images, leftovers, loader, obstacles};
use crate::account::{Purse, Standing};
use crate::error::{Error, Result};
use crate::options::Limits;
use crate::report::Skipped;

/// The wrappers around the program's fault handlers.
#[derive(Clone)]
pub(crate) struct Wrapped {
    pub handlers: Handlers,
    /// Those that were caught when we last looked.
    pub signals: Vec<u32>,
}

pub(crate) struct Target {
    pub process: Process,
    pub limits: Limits,
    pub tuning: Tuning,
    pub remote: Remote,
    pub swapper: Swapper,
    pub modules: Modules,
    pub cache: Cache,
    pub patcher: Patcher,
    pub purse: Purse,
    /// The optimized code that patches lead into.
    pub live: Vec<(Owner, Arc<CodeMap>)>,
    /// Of this run's hooks, which a later run can give back once it has taken out their patches.
    pub hook_owner: Owner,
    pub recall: Option<Recall>,
    pub fault_handlers: Option<Wrapped>,
    pub originals: Originals,
    pub sound: Sound,
    /// When they were last compared with the process's code. `None` if our own probes are in it.
    pub compared: Option<Instant>,
    callees: Callees,
    /// Why only call-free code is copied.
    pub call_free: Option<String>,
    /// Our wrappers, by service, wrapped function and arena, once an unwinder that is loaded from now on must be hooked.
    pub wrappers: Option<FxHashMap<(Service, u64, usize), u64>>,
    /// What was left alone, by function or else by module, with the number of samples that chose it.
    pub skipped: FxHashMap<u64, (Refusal, usize)>,
    /// The functions whose counts came from a profile, by their starts.
    pub swept: BTreeMap<u64, Sweep>,
    /// What the user has yet to be told.
    pub notes: Vec<String>,
    /// The CPU time that it took us to make the latest change of patches.
    pub swap_time: Duration,
    opened: Instant,
    guard: Option<Guard>,
    /// Its lock is the last thing to go.
    pub journal: Journal,
}

impl Target {
    /// Changes nothing in the process. Also returns what earlier controllers left in its journal.
    pub fn open(pid: i32, limits: Limits, tuning: Tuning) -> Result<(Self, Vec<Record>)> {
        let process = Process::open(pid)?;
        // Held until the modules have it too.
        let executable = process.open_executable().map(images::open);
        if let Ok(Err(ImageError::NotX86_64)) = executable {
            return Err(Error::NotX86_64(pid));
        }
        let (journal, records) = Journal::open(&process)?;
        process.ensure_untraced()?;
        let (mut modules, mappings) = (Modules::default(), process.mappings()?);
        modules.refresh(&process)?;
        let (mut remote, mut swapper) =
            (Remote::new(&process, &mappings, limits.pause), Swapper::adopt(&process, &mappings));
        let mut cache = Cache::adopt(&process, limits.memory_bytes)?;
        let hook_owner = cache.new_owner();
        remote.padding = modules.paddings().next().map(|(_, at)| at);
        swapper.latch = loader::latch(&process, &modules, |at| cache.contains(at));
        let (call_free, opened) = (obstacles::to_calls(&process, &modules), Instant::now());
        let (patcher, callees, wrappers, skipped, swept, notes, guard) = Default::default();
        let target = Self {
            process,
            limits,
            tuning,
            remote,
            swapper,
            modules,
            cache,
            patcher,
            purse: Purse::default(),
            live: Vec::new(),
            hook_owner,
            recall: None,
            fault_handlers: None,
            originals: Originals::default(),
            sound: Sound::default(),
            compared: Some(opened),
            callees,
            call_free,
            wrappers,
            skipped,
            swept,
            notes,
            swap_time: Duration::ZERO,
            opened,
            guard,
            journal,
        };
        Ok((target, records))
    }

    /// Like `open`, for a process that must be fit to change and free of earlier patches.
    pub fn open_unpatched(pid: i32, limits: Limits, tuning: Tuning) -> Result<Self> {
        reopt_process::kernel::check()?;
        let (mut target, records) = Self::open(pid, limits, tuning)?;
        target.erase_stubs()?;
        target.if_unpatched(&records)
    }

    /// Makes the checks of `open_unpatched`, and changes nothing in the process.
    pub fn open_to_read(pid: i32, limits: Limits, tuning: Tuning) -> Result<Self> {
        Self::open(pid, limits, tuning).and_then(|(target, records)| target.if_unpatched(&records))
    }

    fn if_unpatched(self, records: &[Record]) -> Result<Self> {
        self.check_runtime()?;
        match leftovers::find(&self.process, &self.modules, &self.cache, records)?.is_empty() {
            true => Ok(self),
            false => Err(Error::AlreadyOptimized(self.process.pid())),
        }
    }

    /// Runs `work` while the process stands still, if it has one thread. That makes each change many times cheaper, and is
    /// for a program that has only just begun.
    pub fn holding<T: Send>(&mut self, work: impl FnOnce(&mut Self) -> Result<T> + Send) -> Result<T> {
        let (process, mut work) = (Process::open(self.process.pid())?, Some(work));
        let held = Catcher::default().any(&process, |stopped| {
            self.remote.catcher.hold = Hold::of(stopped, &self.process).filter(|_| self.process.is_alive());
            let outcome = work.take_if(|_| self.remote.catcher.hold.is_some()).map(|work| work(self));
            self.remote.catcher.hold = None;
            Ok(outcome)
        })?;
        held.or_else(|| work.map(|work| work(self))).unwrap_or(Err(Error::Quit))
    }

    pub fn check_runtime(&self) -> Result<()> {
        let why = obstacles::to_anything(&self.process, &self.modules);
        why.map_or(Ok(()), |why| Err(Error::Unsupported { pid: self.process.pid(), why }))
    }

    /// The time since it was opened.
    pub fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    /// Pays for all that has happened since the last call.
    pub fn settle(&mut self) {
        let has_gates = self.patcher.wanted.get(&Layer::Gates).is_some_and(|gates| !gates.is_empty());
        let (stopped, is_optimized) = (self.remote.catcher.stops.total, !self.live.is_empty());
        self.purse.settle(&self.process, Standing { stopped, has_gates, is_optimized });
    }

    /// The original code that an address in the live optimized code stands for, and whether a thread can go on there.
    pub fn live_origin(&self, at: u64) -> Option<(u64, bool)> {
        self.live.iter().find_map(|(_, map)| map.origin(at))
    }

    pub fn live_copy(&self, original: u64) -> Option<u64> {
        self.live.iter().find_map(|(_, map)| map.way_in(original))
    }

    /// Catches up with loaded and unloaded libraries. Returns the extent of each that has gone or changed, and whether it
    /// was a permanent one.
    pub fn refresh_modules(&mut self) -> Result<Vec<(Range<u64>, bool)>> {
        self.heed_recall();
        let gone = self.modules.refresh(&self.process)?;
        for module in &gone {
            self.originals.forget(&module.extent);
            self.patcher.forget(&module.extent);
            // A permanent module is back at once, and is still left alone for having been rewritten.
            let still_holds = |refusal| module.permanent && refusal == Refusal::Rewritten;
            self.skipped.retain(|at, (refusal, _)| !module.extent.contains(at) || still_holds(*refusal));
            self.swept.retain(|at, _| !module.extent.contains(at));
            self.callees.clear();
        }
        self.pardon_restored_code();
        self.swapper.latch = self.swapper.latch.or_else(|| loader::latch(&self.process, &self.modules, |_| false));
        Ok(gone.into_iter().map(|module| (module.extent, module.permanent)).collect())
    }

    /// Code differs from its file only until a breakpoint is removed, or while another library has its place.
    fn pardon_restored_code(&mut self) {
        let mut skipped = std::mem::take(&mut self.skipped);
        skipped
            .retain(|&start, (refusal, _)| *refusal != Refusal::Modified || self.code().function(start, &[]).is_err());
        self.skipped = skipped;
    }

    pub fn code(&mut self) -> Code<'_> {
        Code {
            process: &self.process,
            modules: &mut self.modules,
            patcher: &self.patcher,
            callees: &mut self.callees,
            may_copy_calls: self.call_free.is_none(),
        }
    }

    /// The arena for the module that holds `at`, begun now if need be.
    pub fn arena_at(&mut self, at: u64) -> Result<Option<usize>> {
        let Some(module) = self.modules.at(at) else { return Ok(None) };
        let extent = module.extent.clone();
        let (cache, mut mapper, modules) = self.space();
        let arena = cache.arena_for(&mut mapper, modules, &extent)?;
        if arena.is_none()
            && let Some(module) = self.modules.at_mut(at)
        {
            module.refusal = Some(Refusal::NoRoom);
        }
        Ok(arena)
    }

    /// The caches, and what it takes to change their size.
    pub fn space(&mut self) -> (&mut Cache, Mapper<'_>, &Modules) {
        let Self { cache, process, remote, limits, modules, .. } = self;
        (cache, Mapper { process, remote, huge_pages: limits.huge_pages }, modules)
    }

    /// Takes the first `len` bytes of a region's room.
    pub fn take(&mut self, arena: usize, region: Region, len: u64, owner: Owner) -> Result<u64> {
        let (cache, mut mapper, modules) = self.space();
        cache.take(&mut mapper, modules, (arena, region), len, owner)
    }

    /// Takes at least `len` bytes that share no mapping with others, so that they can be mapped in another way. They start
    /// at `wish` if that is free. The region's room stays where it is, if that leaves it much.
    pub fn take_steps(&mut self, place: (usize, Region), len: u64, wish: Option<u64>, owner: Owner) -> Result<u64> {
        let (region, len) = (place.1, len.checked_next_multiple_of(STEP).ok_or(Error::MemoryCap)?);
        let arena = &mut self.cache.arenas[place.0];
        let before = arena.room(region).start;
        if !wish.is_some_and(|at| arena.aim_at(region, at, len)) {
            arena.aim(region, len.saturating_add(STEP));
            if !arena.aim_at(region, arena.room(region).start.next_multiple_of(STEP), len) {
                return Err(Error::MemoryCap);
            }
        }
        let start = self.take(place.0, region, len, owner)?;
        if !self.cache.arenas[place.0].aim_at(region, before, 2 * HUGE_PAGE) {
            self.cache.arenas[place.0].aim(region, u64::MAX);
        }
        Ok(start)
    }

    /// Takes counters that the process's forks add to.
    pub fn take_shared(&mut self, arena: usize, len: u64, owner: Owner) -> Result<Range<u64>> {
        let (start, len) = (self.take_steps((arena, Region::Data), len, None, owner)?, len.next_multiple_of(STEP));
        self.remote
            .call(&self.process, Syscall::share(start, len))?
            .map_err(|errno| Error::from_mmap(&self.process, errno))?;
        Ok(start..start + len)
    }

    pub fn install(&mut self, code: Installable, placement: Placement) -> Result<Slot> {
        let (cache, mut mapper, modules) = self.space();
        cache.install(&mut mapper, modules, code, placement)
    }

    /// Installs hand-written code for good, and returns where it starts.
    pub fn add_routine(
        &mut self,
        arena: usize,
        emit: impl FnOnce(Range<u64>) -> std::result::Result<Routine, EmitError>,
    ) -> Result<u64> {
        let routine = emit(self.cache.arenas[arena].room(Region::Counting))?;
        Ok(self.install(Installable::Routine(&routine), Placement::Support(arena, Owner::LASTING))?.code.start)
    }

    /// Installs hand-written code that only a patch leads to, and returns where it starts.
    pub fn add_hook(&mut self, arena: usize, hook: &Routine) -> Result<u64> {
        Ok(self.install(Installable::Routine(hook), Placement::Support(arena, self.hook_owner))?.code.start)
    }

    /// For a slot that we have redirected, before any copy was made of its module.
    pub fn forget_binding(&mut self, slot: u64) {
        if self.modules.at_mut(slot).and_then(|module| module.bindings.remove(&slot)).is_some() {
            self.callees.clear();
        }
    }

    pub fn skip(&mut self, at: u64, refusal: Refusal, samples: usize) {
        // A thread can be sampled while it makes a call for us.
        if self.remote.has_stub_at(at) {
            return;
        }
        let module = self.modules.at(at);
        let key = module.map_or(0, |module| module.function_at(at).map_or(module.extent.start, |range| range.start));
        let (reason, count) = self.skipped.entry(key).or_insert((refusal, 0));
        *count += samples;
        // What is in no function shares a key, and this reason can mean coroutines.
        if refusal == Refusal::NoUnwindEntry {
            *reason = refusal;
        }
    }

    /// What was left alone, by reason. `samples` is the number of those that chose the hot code.
    pub fn describe_skipped(&self, samples: usize) -> Vec<Skipped> {
        let mut by_reason = BTreeMap::<_, Vec<(usize, u64)>>::new();
        for (&at, &(refusal, samples)) in &self.skipped {
            by_reason.entry(refusal).or_default().push((samples, at));
        }
        let summarize = |(refusal, mut places): (Refusal, Vec<(usize, u64)>)| {
            places.sort_unstable_by(|a, b| b.cmp(a));
            let named = places.iter().filter(|(_, at)| *at != 0).take(3);
            Skipped {
                reason: refusal.to_string(),
                functions: places.len(),
                sample_share: places.iter().map(|(samples, _)| samples).sum::<usize>() as f64 / samples.max(1) as f64,
                examples: named.map(|(_, at)| self.modules.describe(*at)).collect(),
            }
        };
        let mut skipped: Vec<Skipped> = by_reason.into_iter().map(summarize).collect();
        skipped.sort_by(|a, b| b.sample_share.total_cmp(&a.sample_share));
        skipped
    }

    pub fn failed_check(&self, start: u64) -> bool {
        self.skipped.get(&start).is_some_and(|(refusal, _)| *refusal == Refusal::FailedCheck)
    }

    /// False for what is not proved to be code, in a function whose counts came from a profile.
    pub fn may_patch(&self, at: u64) -> bool {
        let sweep = self.swept.range(..=at).next_back().map(|(_, sweep)| sweep);
        sweep.is_none_or(|sweep| !sweep.range.contains(&at) || sweep.is_proved(at))
    }

    /// Decodes a function in which patches are to be chosen.
    pub fn patchable(&mut self, start: u64, entries: &[u64]) -> std::result::Result<Function, Refusal> {
        let mut function = self.code().copyable(start, entries)?;
        if let Some(sweep) = self.swept.get(&function.start()) {
            sweep.restrict(&mut function);
        }
        Ok(function)
    }

    /// Replaces a layer's patches, and removes those of the layers that it `displaces` in the same step. A patch whose
    /// instruction somebody else has changed is left out.
    pub fn patch(&mut self, layer: Layer, mut patches: Patches, displaces: &[Layer]) -> Result<()> {
        self.rely_on(patches.keys().copied().filter(|_| layer != Layer::Latch))?;
        if !Layer::HOOKS.contains(&layer) {
            self.keep_recallable(&mut patches);
        }
        if patches.keys().any(|&at| !self.modules.is_permanent(at)) && layer != Layer::Latch && !self.install_latch()? {
            patches.retain(|&at, _| self.modules.is_permanent(at));
        }
        let earlier = self.patcher.wanted.clone();
        self.patcher.wanted.retain(|layer, _| !displaces.contains(layer));
        self.patcher.wanted.insert(layer, patches);
        let goal = self.patcher.goal(&self.modules);
        let new = goal.values().filter(|patch| self.patcher.applied.get(&patch.at) != Some(patch));
        if let Err(error) = self.journal.record_patches(new, self.patcher.applied.values()) {
            // Taking the other layers out must not depend on the journal too.
            self.patcher.wanted = earlier;
            return Err(error);
        }
        self.guard_detours();
        self.commit(&goal, false)
    }

    /// For the first patches of a layer above the hooks, in permanent modules. Each must lie in one page, which a recall
    /// can drop. Returns whether the process is held. If so the caller is to write them in place, and any others on their
    /// pages, which `detach` knows by sight.
    pub fn expect_patches(&mut self, layer: Layer, patches: impl Iterator<Item = Patch>) -> Result<bool> {
        if self.remote.catcher.hold.is_none() {
            return Ok(false);
        }
        let earlier = self.patcher.clone();
        self.patcher.note_written(layer, patches);
        let updated = self.update_recall(&BTreeMap::new());
        if updated.is_err() || self.remote.catcher.hold.is_none() {
            self.patcher = earlier;
            return updated.map(|()| false);
        }
        self.guard_detours();
        Ok(true)
    }

    fn guard_detours(&mut self) {
        if self.patcher.has_detours() && self.guard.is_none() {
            self.guard = Some(Guard::new(&self.process));
        }
    }

    /// For before the first tap goes in, and after the last is out.
    pub fn set_tapped(&mut self, has_taps: bool) {
        self.patcher.has_taps = has_taps;
        self.guard_detours();
    }

    /// The number of modules in which a layer has patches.
    pub fn modules_with(&self, layer: Layer) -> usize {
        let sites = self.patcher.wanted.get(&layer).into_iter().flat_map(Patches::keys);
        sites.filter_map(|&at| Some(self.modules.at(at)?.id)).collect::<BTreeSet<_>>().len()
    }

    pub fn unpatch(&mut self, layers: &[Layer]) -> Result<()> {
        self.heed_recall();
        self.patcher.wanted.retain(|layer, _| !layers.contains(layer));
        let goal = self.patcher.goal(&self.modules);
        // Removing a patch can uncover that of a lower layer. If the journal lacks it, `detach` still knows it by sight.
        let _ = self.journal.record_patches(goal.values(), self.patcher.applied.values());
        self.commit(&goal, true)
    }

    /// Swaps each mapping whose patches are not those of `goal`.
    fn commit(&mut self, goal: &BTreeMap<u64, Patch>, is_removal: bool) -> Result<()> {
        if self.patcher.applied == *goal {
            self.guard.take_if(|_| self.patcher.may_outlive_us());
            return Ok(());
        }
        self.update_recall(goal).or_else(|error| if is_removal { Ok(()) } else { Err(error) })?;
        let (is_optimized, began) = (!self.live.is_empty(), reopt_process::thread_cpu_time());
        let Self { process, remote, swapper, modules, purse, patcher: Patcher { applied, .. }, .. } = self;
        let mappings = modules.text_as_now_mapped(&process.mappings()?);
        applied.retain(|at, _| mappings.iter().any(|(_, mapping)| mapping.range.contains(at)));
        for &(module, ref mapping) in &mappings {
            let (there, wanted) = (applied.range(mapping.range.clone()), goal.range(mapping.range.clone()));
            if there.clone().eq(wanted.clone()) {
                continue;
            }
            let mut changes: Vec<Change> = there.flat_map(|(_, patch)| patcher::undoing(patch)).collect();
            let undone = changes.len();
            changes.extend(wanted.clone().map(|(&at, it)| Change { at, from: it.original, to: it.patched }));
            if !is_removal && wanted.clone().next().is_some() && !module.text.contains(mapping) {
                return Err(Error::ModuleChanged);
            }
            let written = swapper.edit(process, remote, &Edit { module, mapping, changes, is_removal })?;
            // Hundreds of swaps take seconds, and each is paid for when it is made.
            purse.settle(process, Standing { stopped: remote.catcher.stops.total, has_gates: false, is_optimized });
            applied.retain(|at, _| !mapping.range.contains(at));
            applied.extend(wanted.zip(&written[undone..]).filter(|(_, is_in)| **is_in).map(|(patch, _)| patch));
        }
        self.swap_time = reopt_process::thread_cpu_time().saturating_sub(began);
        self.guard.take_if(|_| self.patcher.may_outlive_us());
        Ok(())
    }

    /// Makes changes that are no patches of this run: in the caches, or those that undo an earlier run's.
    pub fn rewrite(&mut self, changes: &[Change], is_removal: bool) -> Result<()> {
        if is_removal {
            self.heed_recall()
        } else {
            self.ensure_current()?
        }
        let mut edits = BTreeMap::<u64, Edit>::new();
        for (change, module) in changes.iter().filter_map(|change| Some((change, self.modules.at(change.at)?))) {
            if let Some(mapping) = module.text.iter().find(|mapping| mapping.range.contains(&change.at)) {
                let empty = Edit { module, mapping, changes: Vec::new(), is_removal };
                edits.entry(mapping.range.start).or_insert(empty).changes.push(*change);
            }
        }
        for edit in edits.values() {
            self.swapper.edit(&self.process, &mut self.remote, edit)?;
        }
        let pages = changes.iter().flat_map(Change::pages).collect();
        self.edit_cache(&pages, is_removal, |pages| changes.iter().for_each(|change| _ = pages.apply(change)))
    }

    /// Writes tables in the caches that threads may be reading.
    pub fn write_tables(&mut self, writes: &[(u64, Vec<u8>)]) -> Result<()> {
        let pages =
            writes.iter().flat_map(|(at, bytes)| (at / PAGE * PAGE..at + bytes.len() as u64).step_by(PAGE as usize));
        self.edit_cache(&pages.collect(), false, |pages| writes.iter().for_each(|(at, bytes)| pages.write(*at, bytes)))
    }

    fn edit_cache(&mut self, pages: &BTreeSet<u64>, is_removal: bool, change: impl Fn(&mut Pages)) -> Result<()> {
        for arena in &self.cache.arenas {
            for region in [Region::Counting, Region::Optimized] {
                let is_huge = region == Region::Optimized && self.limits.huge_pages;
                // What lies between two stretches may be the program's.
                for stretch in arena.mapped(region) {
                    let pages = (pages.range(stretch).copied().collect(), is_huge);
                    self.swapper.edit_cache(&self.process, &mut self.remote, pages, is_removal, &change)?;
                }
            }
        }
        Ok(())
    }

    /// Returns whether libraries that can be unloaded may be swapped.
    pub fn install_latch(&mut self) -> Result<bool> {
        let Some(Latch { word: None, site, .. }) = self.swapper.latch else { return Ok(true) };
        let Some((site, Some(arena))) = site.map(|site| Ok::<_, Error>((site, self.arena_at(site)?))).transpose()?
        else {
            return Ok(false);
        };
        let word = self.take(arena, Region::Data, 8, Owner::LASTING)?;
        let routine = self.add_routine(arena, |room| runtime::latch_hook(room, word))?;
        let jump = sites::jump(site, routine).map(|jump| (site, jump));
        self.patch(Layer::Latch, jump.into_iter().collect(), &[])?;
        let is_in = self.patcher.applied.contains_key(&site);
        self.swapper.latch.iter_mut().for_each(|latch| latch.word = is_in.then_some(word));
        Ok(is_in)
    }

    /// Moves each running thread to where `relocate` says. None is moved if a library for which `is_copied` answers has
    /// been replaced.
    pub fn move_threads(
        &mut self,
        is_copied: impl Fn(&Range<u64>) -> bool,
        relocate: impl Fn(Position) -> Option<u64> + Sync,
    ) -> Result<()> {
        let Self { process, remote, modules, .. } = self;
        let unloadable: Vec<_> =
            modules.iter().filter(|module| !module.permanent && is_copied(&module.extent)).collect();
        for tid in remote.catcher.running(process)? {
            remote.catcher.meet(process, tid, &mut |stopped| match relocate(stopped.position()) {
                Some(to) if unloadable.iter().all(|module| module.is_still_loaded(process)) => stopped.move_to(to),
                _ => Ok(()),
            })?;
        }
        Ok(())
    }

    /// Makes sure that no call of a killed controller is still to come, and clears any padding that it left its stub in.
    /// A stub is known by its shape, so that a damaged journal or a `fork` loses none.
    pub fn erase_stubs(&mut self) -> Result<()> {
        self.remote.settle(&self.process)?;
        for (module, at) in self.modules.paddings() {
            if let Some(original) = module.file_bytes(at, STUB_LEN) {
                self.remote.erase_stub(&self.process, at, &original)?;
            }
        }
        Ok(())
    }

    /// For when no swap is to be expected soon. A spare that cannot be unmapped now costs only address space.
    pub fn release_spares(&mut self) {
        let patience = std::mem::take(&mut self.remote.patience);
        let _ = self.swapper.release(&self.process, &mut self.remote);
        self.remote.patience = patience;
    }
}
