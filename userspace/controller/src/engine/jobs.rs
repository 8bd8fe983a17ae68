//! The jobs of a member that is no pilot. Between them it costs a few descriptors and nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use reopt_policy::{Job, Outcome, Service, Speedup};
use reopt_process::{Events, Facts, Process, ProcessError, Sample, Sampler, Stops, Wake};
use reopt_rewrite::CodeMap;

use super::shared::{Post, SharedCode};
use crate::account::{Account, Purse};
use crate::detach;
use crate::error::{Error, Result};
use crate::inspect::perf_map::PerfMap;
use crate::inspect::status::{Heat, Phase, Publisher};
use crate::optimizing::installed::Installed;
use crate::options::Options;
use crate::patching::cache::{Cache, Role};
use crate::patching::journal::{Journal, Record};
use crate::patching::modules::Modules;
use crate::patching::target::Target;
use crate::patching::{libraries, pacing, restore, tripwires, unwinders};

/// Dozens of installs may wait, so they ask less often than other work does.
const TURN_POLLS: u32 = 3;

/// A sampler that is on slows each context switch, so it is better fast and brief.
const INSPECTION_FREQUENCY: u64 = 1999;
const ENOUGH_SAMPLES: usize = 200;
const FEWEST_SAMPLES: usize = 30;
const LONGEST_INSPECTION: Duration = Duration::from_secs(5);
/// The shares of its time in original code that could be copied, from which a member's service is patchy and poor.
const PATCHY: f64 = 0.12;
const POOR: f64 = 0.3;

/// What we hold for a member while it has its build's code.
pub(super) struct Custody {
    pub installed: Arc<Installed>,
    /// Once the sentry knows of it.
    pub post: Option<Arc<Post>>,
    /// The size of its code when its libraries were last looked at.
    code_size: Option<u64>,
    /// Its size without data, when that was last seen to be right.
    size_without_data: Option<u64>,
    /// How often that has been compared.
    looks: u32,
    /// As of its last inspection. Finding them anew would cost more than all the rest of one.
    modules: Option<Box<Modules>>,
    perf_map: PerfMap,
    pub status: Option<Publisher>,
    /// Keeps other controllers away. Dropped after the status.
    journal: Option<Journal>,
}

impl Custody {
    /// One that has not run since the last call has loaded nothing.
    pub fn has_other_libraries(&mut self, process: &Process, has_run: bool) -> bool {
        // A change of protection, or of one library for another, can leave the cheaper figure as it was.
        const LOOKS_PER_FULL_ONE: u32 = 16;
        if self.code_size.is_some() && !has_run {
            return false;
        }
        self.looks = self.looks.wrapping_add(1);
        if self.code_size.is_none() || self.looks.is_multiple_of(LOOKS_PER_FULL_ONE) {
            self.size_without_data = None;
        }
        let size = process.size_without_data();
        let has_changed = (size.is_none() || size != self.size_without_data) && self.code_size != process.code_size();
        self.size_without_data = size.filter(|_| !has_changed);
        has_changed
    }

    pub fn keep(&mut self) {
        self.status.iter_mut().for_each(|publisher| publisher.leave(Phase::Kept));
        self.perf_map.keep();
    }

    /// Removes the files of a process that has ended or started another program.
    pub fn discard(mut self) {
        self.journal.iter_mut().for_each(Journal::clear);
    }
}

/// What a job needs to know, and what it has found.
pub(super) struct MemberJob {
    pub facts: Facts,
    pub process: Arc<Process>,
    pub works_in_forks: bool,
    /// It has forks, and does little work itself.
    pub is_mere_parent: bool,
    pub build_id: String,
    pub code: Option<Arc<SharedCode>>,
    pub speedup: Option<(Speedup, SystemTime)>,
    pub account: Account,
    pub options: Arc<Options>,
    pub custody: Option<Custody>,
    pub found: Findings,
}

#[derive(Default)]
pub(super) struct Findings {
    pub stops: Stops,
    pub patches_removed: usize,
    pub is_emitted: bool,
    pub notes: Vec<String>,
    pub share_in_cache: Option<f64>,
}

impl MemberJob {
    pub fn run(&mut self, job: Job, events: &Arc<Events>) -> Result<Outcome> {
        match job {
            Job::Adopt => Ok(Outcome::Adopted(self.adopt().is_some())),
            Job::Install => self.install(events).map(|()| Outcome::Finished),
            Job::Recheck => self.recheck().inspect_err(|_| self.custody = None).map(|()| Outcome::Finished),
            Job::Inspect => self.inspect(events).map(Outcome::Inspected),
            _ => self.restore().map(|()| Outcome::Finished),
        }
    }

    /// No thread is stopped for this.
    fn adopt(&mut self) -> Option<()> {
        let installed = self.code.as_ref()?.inherited_by(&self.process, self.facts.lineage)?;
        self.take_custody(Journal::open(&self.process).ok()?.0, installed);
        Some(())
    }

    fn open(&self) -> Result<(Target, Vec<Record>)> {
        let mut opened = Target::open(self.facts.pid, self.options.limits, self.options.tuning)?;
        opened.0.swapper.is_for_forks = self.is_mere_parent;
        // If the address space that we hold still exists, the one just opened is that one.
        if self.process.is_alive() { Ok(opened) } else { Err(ProcessError::Gone.into()) }
    }

    pub fn restore(&mut self) -> Result<()> {
        self.custody = None;
        if Cache::adopt(&self.process, 0)?.arenas.is_empty() && !Journal::exists(self.facts.pid) {
            return Ok(());
        }
        let (mut target, records) = self.open()?;
        let removed = detach::undo(&mut target, &records);
        self.found.stops = target.remote.catcher.stops;
        removed.map(|patches| self.found.patches_removed = patches)
    }

    fn install(&mut self, events: &Arc<Events>) -> Result<()> {
        let Some(code) = self.code.clone() else { return Err(Error::Starting) };
        reopt_process::kernel::check()?;
        // It runs what it has until it is its turn.
        let mut purse = Purse::new(self.account.clone(), Arc::clone(events), None);
        let _turn = loop {
            purse.settle(&self.process, Default::default());
            match self.account.take_turn() {
                Some(turn) => break turn,
                None if purse.sleep(pacing::POLL * TURN_POLLS) => return Err(Error::Quit),
                None => {}
            }
        };
        self.custody = None;
        let (mut target, records) = self.open()?;
        target.purse = purse;
        let outcome = detach::undo(&mut target, &records).and_then(|_| {
            target.journal.ensure_writable()?;
            pacing::pause(&mut target)?;
            target.check_runtime()?;
            if !libraries::are_relocated(&target)? {
                return Err(Error::Starting);
            }
            code.install(&mut target, (self.facts.lineage, &self.build_id), &self.options)
        });
        if outcome.is_err() && !target.patcher.applied.is_empty() {
            // The next job tries again.
            let _ = restore::restore(&mut target);
        }
        target.settle();
        self.found.stops = target.remote.catcher.stops;
        let installed;
        (installed, self.found.is_emitted) = outcome?;
        self.found.notes = target.notes;
        self.take_custody(target.journal, installed);
        Ok(())
    }

    fn take_custody(&mut self, mut journal: Journal, installed: Arc<Installed>) {
        journal.shrink();
        let mut status = Publisher::new(self.facts.pid, self.facts.name.clone(), self.build_id.clone()).ok();
        if let Some(publisher) = &mut status {
            publisher.update(|status| {
                status.phase = Phase::Optimized;
                status.set_speedup(self.speedup);
                (status.functions_copied, status.bytes_copied) = (installed.functions, installed.bytes);
                (status.memory_added_bytes, status.skipped) = (installed.memory_added, installed.skipped.clone());
                let Stops { count, longest, .. } = self.found.stops;
                (status.pauses, status.longest_pause_seconds) = (count, longest.as_secs_f64());
            });
        }
        let (code_size, perf_map, journal) = (installed.code_size, PerfMap::default(), Some(journal));
        self.custody = Some(Custody {
            installed,
            post: None,
            code_size,
            size_without_data: None,
            looks: 0,
            modules: None,
            perf_map,
            status,
            journal,
        });
    }

    /// A library that it loads may bring an unwinder to hook, or a runtime that rules it out.
    fn recheck(&mut self) -> Result<()> {
        if self.custody.as_ref().is_some_and(|custody| !custody.installed.still_serves(&self.process)) {
            return Err(Error::ModuleChanged);
        }
        let size = self.process.code_size();
        self.custody.iter_mut().for_each(|custody| custody.journal = None);
        let (mut target, _) = self.open()?;
        target.check_runtime()?;
        let Some(custody) = &mut self.custody else { return Ok(()) };
        let makes_calls = !custody.installed.is_call_free;
        if tripwires::are_missing(&target) {
            return Err(Error::ModuleChanged);
        }
        if makes_calls && (target.call_free.is_some() || unwinders::hook(&mut target)?.is_some()) {
            return Err(Error::ModuleChanged);
        }
        self.found.stops = target.remote.catcher.stops;
        // A library that is still being relocated has no slot to wrap yet.
        custody.code_size = if libraries::are_relocated(&target)? { size } else { None };
        custody.journal = Some(target.journal);
        Ok(())
    }

    fn inspect(&mut self, events: &Events) -> Result<Option<Service>> {
        let (began, mut samples) = (Instant::now(), Vec::new());
        let with_forks = self.works_in_forks.then(|| Process::open(self.facts.pid)).transpose()?;
        // If the address space that we hold still exists, the one just opened is that one.
        let with_forks = with_forks.filter(|_| self.process.is_alive());
        with_forks.iter().try_for_each(Process::follow_forks)?;
        let mut sampler = Sampler::start(with_forks.as_ref().unwrap_or(&self.process), INSPECTION_FREQUENCY)?;
        drop(with_forks);
        while samples.len() < ENOUGH_SAMPLES && began.elapsed() < LONGEST_INSPECTION {
            if events.wait(&self.process, &[], self.options.tuning.sampling_poll) != Wake::Continue {
                return Err(Error::Quit);
            }
            samples.append(&mut sampler.drain());
        }
        drop(sampler);
        (samples.len() >= FEWEST_SAMPLES).then(|| self.judge(&samples)).transpose()
    }

    fn judge(&mut self, samples: &[Sample]) -> Result<Service> {
        let mut modules = self.custody.as_mut().and_then(|custody| custody.modules.take()).unwrap_or_else(|| {
            // Time in code that the user has left out is no reason to count again.
            let mut modules = Box::<Modules>::default();
            modules.select(&self.options.selection);
            modules
        });
        let (process, mut heat) = (&self.process, Heat::default());
        modules.refresh(process)?;
        let cache = Cache::adopt(process, 0)?;
        let live = cache.entries.iter().filter(|entry| entry.role == Role::Optimized);
        let code: Vec<CodeMap> = live.filter_map(|entry| cache.map_at(process, entry.code.start)).collect();
        heat.note(&modules, samples, |at| code.iter().find_map(|map| map.origin(at)).map(|(original, _)| original));
        let share = |holds: &dyn Fn(u64) -> bool| {
            samples.iter().filter(|sample| holds(sample.ip)).count() as f64 / samples.len() as f64
        };
        let in_cache = Some(share(&|at| cache.contains(at)));
        self.found.share_in_cache = in_cache;
        if let Some(Custody { status, perf_map, .. }) = &mut self.custody {
            if let Some(publisher) = status {
                publisher.update(|status| (status.share_in_cache, status.hottest) = (in_cache, heat.hottest(&modules)));
            }
            // Only for those that a profiler would see, since a map is large.
            let _ = perf_map.update(process, &modules, &cache);
        }
        let missed = share(&|at| modules.function_at(at).is_ok());
        if let Some(custody) = &mut self.custody {
            custody.modules = Some(modules);
        }
        Ok(match missed {
            ..PATCHY => Service::Good,
            // Each of a pilot's forks has to copy the page tables of all that counts.
            PATCHY..POOR if self.works_in_forks => Service::Good,
            PATCHY..POOR => Service::Patchy,
            _ => Service::Poor,
        })
    }
}
