//! One process under our control: its modules, its caches and our patches in it.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_image::ImageError;
use reopt_process::Process;
use reopt_rewrite::{Refusal, Sweep};
use rustc_hash::FxHashMap;

use crate::cache::Cache;
use crate::code::{Callees, Code};
use crate::journal::{Journal, Record};
use crate::modules::{self, Modules};
use crate::patcher::{Bytes, Layer, Patcher};
use crate::tracee::Tracee;
use crate::{Error, Limits, Result, finisher, hooks, images};

pub(crate) struct Subject {
    pub tracee: Tracee,
    pub modules: Modules,
    pub cache: Cache,
    pub patcher: Patcher,
    callees: Callees,
    /// Why only call-free code is copied.
    pub call_free: Option<String>,
    /// Whether an unwinder that is loaded from now on must be hooked.
    pub has_hooks: bool,
    /// Our wrapper for each `dl_iterate_phdr`.
    pub list_wrappers: FxHashMap<u64, u64>,
    /// What was left alone, by function or else by module, with the number of samples that chose it.
    pub skipped: FxHashMap<u64, (Refusal, usize)>,
    /// The functions whose counts came from a profile, by their starts.
    pub swept: BTreeMap<u64, Sweep>,
    /// What the user has yet to be told.
    pub notes: Vec<String>,
}

impl Subject {
    /// Changes nothing in the process. Also returns what earlier controllers left in its journal.
    pub fn open(pid: i32, limits: Limits) -> Result<(Self, Vec<Record>)> {
        let target = Process::open(pid)?;
        // Held until the modules have it too.
        let executable = target.open_executable().map(images::open);
        if let Ok(Err(ImageError::NotX86_64)) = executable {
            return Err(Error::NotX86_64(pid));
        }
        let (journal, records) = Journal::open(&target)?;
        target.ensure_untraced()?;
        let mut modules = Modules::default();
        modules.refresh(&target)?;
        finisher::adopt(&target)?;
        let subject = Self {
            cache: Cache::adopt(&target, limits.memory_bytes)?,
            call_free: hooks::obstacle(&target, &modules),
            tracee: Tracee::new(target, journal, limits),
            modules,
            has_hooks: false,
            list_wrappers: FxHashMap::default(),
            patcher: Patcher::default(),
            callees: Callees::default(),
            skipped: FxHashMap::default(),
            swept: BTreeMap::new(),
            notes: Vec::new(),
        };
        Ok((subject, records))
    }

    /// Like `open`, for a process that must be fit to change and free of earlier patches.
    pub fn open_unpatched(pid: i32, limits: Limits) -> Result<Self> {
        let mut subject = Self::open_to_read(pid, limits)?;
        subject.erase_stubs()?;
        Ok(subject)
    }

    /// Makes the checks of `open_unpatched`, and changes nothing in the process.
    pub fn open_to_read(pid: i32, limits: Limits) -> Result<Self> {
        let (subject, records) = Self::open(pid, limits)?;
        subject.check_runtime()?;
        if !subject.leftovers(&records)?.is_empty() {
            return Err(Error::AlreadyOptimized(pid));
        }
        Ok(subject)
    }

    pub fn check_runtime(&self) -> Result<()> {
        let why = if self.tracee.target.pid() == std::process::id() as i32 {
            "it is reopt itself".to_owned()
        } else if let Some(runtime) = self.modules.iter().find_map(|module| module.hostile_runtime) {
            format!("the {runtime} runtime looks up its own program counters")
        } else if !self.modules.iter().any(|module| module.is_main) {
            "its executable cannot be read; if the file was deleted or replaced, run as root".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Unsupported { pid: self.tracee.target.pid(), why })
    }

    /// Catches up with loaded and unloaded libraries. Fails with `ModuleChanged`, once, if that outdates any copy for
    /// which `is_copied` answers, or the way in which copies are made.
    pub fn refresh(&mut self, is_copied: impl Fn(&Range<u64>) -> bool) -> Result<()> {
        let was_stranded = self.is_text_stranded();
        let gone = self.modules.refresh(&self.tracee.target)?;
        self.check_runtime()?;
        let mut outdated = !was_stranded && self.is_text_stranded();
        for module in &gone {
            self.patcher.forget(&module.extent);
            self.skipped.retain(|at, _| !module.extent.contains(at));
            self.swept.retain(|at, _| !module.extent.contains(at));
            self.callees.clear();
            outdated |= is_copied(&module.extent);
        }
        if self.call_free.is_none() {
            self.call_free = hooks::obstacle(&self.tracee.target, &self.modules);
            if self.call_free.is_none() && self.has_hooks {
                // A module that has changed has lost its patches, those on `dlsym` and its kin included.
                let lost_hooks = gone.iter().any(|module| module.permanent);
                self.call_free = if lost_hooks { self.install_hooks() } else { self.hook_unwinders() }?;
            }
            outdated |= self.call_free.is_some();
        }
        if outdated { Err(Error::ModuleChanged) } else { Ok(()) }
    }

    pub fn code(&mut self) -> Code<'_> {
        Code {
            target: &self.tracee.target,
            modules: &mut self.modules,
            patcher: &self.patcher,
            callees: &mut self.callees,
            may_copy_calls: self.call_free.is_none(),
        }
    }

    /// The arena for the module that holds `at`, reserved now if need be.
    pub fn arena_at(&mut self, at: u64) -> Result<Option<usize>> {
        let Some(module) = self.modules.at(at) else { return Ok(None) };
        let arena = self.cache.arena_for(&mut self.tracee, &self.modules, &module.extent)?;
        if arena.is_none()
            && let Some(module) = self.modules.at_mut(at)
        {
            module.refusal = Some(Refusal::NoRoom);
        }
        Ok(arena)
    }

    pub fn patch(&mut self, layer: Layer, mut patches: BTreeMap<u64, Bytes>) -> Result<()> {
        patches.retain(|&at, _| self.may_patch(at));
        self.patcher.set(&mut self.tracee, &self.modules, layer, patches)
    }

    /// Moves each thread to where `relocate` says, given its instruction and stack pointers. None is moved if a library
    /// for which `is_copied` answers has been replaced.
    pub fn move_threads(
        &mut self,
        is_copied: impl Fn(&Range<u64>) -> bool,
        relocate: impl Fn(u64, u64) -> Option<u64> + Sync,
    ) -> Result<()> {
        let copied: Vec<_> = self.modules.iter().filter(|module| is_copied(&module.extent)).collect();
        self.tracee.pause(|paused| {
            if modules::still_loaded(paused.target(), &copied) {
                paused.move_threads(&relocate);
            }
            Ok(())
        })
    }

    pub fn skip(&mut self, at: u64, refusal: Refusal, samples: usize) {
        let module = self.modules.at(at);
        let key = module.map_or(0, |module| module.function_at(at).map_or(module.extent.start, |range| range.start));
        self.skipped.entry(key).or_insert((refusal, 0)).1 += samples;
    }
}
