//! One process of a family. Between the times that it is changed it costs a few descriptors and nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_process::{Facts, ProcessError, Process};

use super::build::{BackOff, Build};
use super::kit::Fitting;
use super::rule::Mode;
use crate::cache::Cache;
use crate::journal::Journal;
use crate::perf_map::{PerfMap, Place};
use crate::status::{Phase, Publisher};
use crate::subject::Subject;
use crate::{Error, Options, Result};

pub(super) enum State {
    /// It may hold anything that it inherited, or that an earlier controller left.
    Unknown,
    Clean,
    Pilot,
    Optimized {
        generation: u64,
        fitting: Arc<Fitting>,
    },
}

pub(super) struct Member {
    pub facts: Facts,
    pub target: Process,
    pub build: String,
    pub mode: Mode,
    pub state: State,
    /// The share of a CPU that it used lately.
    pub load: f64,
    cpu_time: (Instant, Duration),
    /// It has run since its libraries were last looked at.
    pub has_run: bool,
    pub code_size: Option<u64>,
    pub retry: BackOff,
    /// It can never be optimized.
    pub is_refused: bool,
    /// Its build's code misses much of what it runs.
    pub is_ill_served: bool,
    /// False once it has loaded a library that the code it was forked with does not allow for.
    pub may_adopt: bool,
    is_counted: bool,
    pub glanced: Option<Instant>,
    pub perf_map: Option<PerfMap>,
    /// Once it may have a perf map of ours.
    pub map_place: Option<Place>,
    /// The last failure that was reported.
    pub failure: Option<String>,
    pub status: Option<Publisher>,
    /// Keeps other controllers away while it is optimized. Dropped after the status.
    journal: Option<Journal>,
}

/// What one job cost the process.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub pauses: usize,
    pub longest_pause: Duration,
}

impl Cost {
    fn add(&mut self, subject: &Subject) {
        self.pauses += subject.tracee.pauses;
        self.longest_pause = self.longest_pause.max(subject.tracee.longest_pause);
    }
}

/// Holds the process that `facts` describe, if it still runs the same program.
pub(super) fn hold(facts: &Facts) -> Result<Process> {
    let target = Process::open(facts.pid)?;
    Facts::of(facts.pid).filter(|now| now.is_same(facts)).map(|_| target).ok_or(ProcessError::Gone.into())
}

/// Undoes whatever any controller left in a process. Returns the number of patches that it removed.
pub(super) fn undo(target: &Process, options: &Options, cost: &mut Cost) -> Result<usize> {
    if Cache::adopt(target, 0)?.arenas.is_empty() && !Journal::exists(target.pid()) {
        return Ok(0);
    }
    let (mut subject, records) = open(target, options)?;
    let removed = subject.undo(&records);
    cost.add(&subject);
    removed
}

fn open(target: &Process, options: &Options) -> Result<(Subject, Vec<crate::journal::Record>)> {
    let opened = Subject::open(target.pid(), options.limits)?;
    // If the address space that we hold still exists, the one just opened is that one.
    if target.is_alive() { Ok(opened) } else { Err(ProcessError::Gone.into()) }
}

impl Member {
    pub fn new(facts: Facts, target: Process, build: String, mode: Mode) -> Result<Self> {
        Ok(Self {
            cpu_time: (Instant::now(), target.cpu_time()?),
            facts,
            target,
            build,
            mode,
            state: State::Unknown,
            load: 0.0,
            has_run: true,
            code_size: None,
            retry: BackOff::new(Duration::from_millis(50), Duration::from_secs(60)),
            is_refused: false,
            is_ill_served: false,
            may_adopt: true,
            is_counted: false,
            glanced: None,
            perf_map: None,
            map_place: None,
            failure: None,
            status: None,
            journal: None,
        })
    }

    pub fn is_changed(&self) -> bool {
        matches!(self.state, State::Pilot | State::Optimized { .. })
    }

    pub fn measure_load(&mut self) {
        let (since, before) = self.cpu_time;
        if let Ok(now) = self.target.cpu_time()
            && since.elapsed() >= Duration::from_millis(200)
        {
            self.load = now.saturating_sub(before).div_duration_f64(since.elapsed());
            self.has_run |= now != before;
            self.cpu_time = (Instant::now(), now);
        }
    }

    pub fn expect_perf_map(&mut self) {
        self.map_place = self.map_place.take().or_else(|| Place::of(&self.target).ok());
    }

    pub fn count_in(&mut self, build: &mut Build) {
        build.processes += usize::from(!std::mem::replace(&mut self.is_counted, true));
    }

    /// Removes the files of one that has ended or started another program.
    pub fn bury(mut self) -> Process {
        self.journal.iter_mut().for_each(Journal::clear);
        self.target
    }

    /// Lets another controller, or a `Subject` of ours, have it.
    pub fn release(&mut self, state: State) {
        (self.status, self.journal, self.state) = (None, None, state);
    }

    /// Takes charge of the code that it was forked with, if that is this generation's. It is not even paused.
    pub fn adopt(&mut self, build: &Build) -> bool {
        let is_inherited =
            |fitting: &&Arc<Fitting>| fitting.lineage == self.facts.lineage && fitting.is_in(&self.target);
        let Some(fitting) = build.fittings.iter().find(is_inherited).filter(|_| self.may_adopt) else { return false };
        let Ok((journal, _)) = Journal::open(&self.target) else { return false };
        self.settle(journal, build, Arc::clone(fitting), Cost::default());
        true
    }

    fn settle(&mut self, journal: Journal, build: &Build, fitting: Arc<Fitting>, cost: Cost) {
        self.status = Publisher::new(self.facts.pid, self.facts.name.clone(), self.build.clone()).ok();
        if let Some(publisher) = &mut self.status {
            publisher.update(|status| {
                (status.phase, status.speedup) = (Phase::Optimized, build.speedup);
                (status.functions_copied, status.bytes_copied) = (fitting.functions, fitting.bytes);
                (status.memory_added_bytes, status.skipped) = (fitting.memory_added, fitting.skipped.clone());
                (status.pauses, status.longest_pause_seconds) = (cost.pauses, cost.longest_pause.as_secs_f64());
            });
        }
        (self.journal, self.code_size, self.failure) = (Some(journal), fitting.code_size, None);
        self.state = State::Optimized { generation: build.generation, fitting };
    }

    /// Returns the number of patches that it removed.
    pub fn restore(&mut self, options: &Options, cost: &mut Cost) -> Result<usize> {
        self.release(State::Unknown);
        let removed = undo(&self.target, options, cost)?;
        self.state = State::Clean;
        Ok(removed)
    }

    /// Replaces whatever it has with the build's code. Returns whether that had to be emitted, and notes for the user.
    pub fn optimize(&mut self, build: &mut Build, options: &Options, cost: &mut Cost) -> Result<(bool, Vec<String>)> {
        let Some(profile) = build.profile.clone() else { return Ok((false, Vec::new())) };
        self.release(State::Unknown);
        let (mut subject, records) = open(&self.target, options)?;
        build.remember_files(&subject);
        let fitted = subject.undo(&records).and_then(|_| {
            subject.check_runtime()?;
            if !subject.is_relocated()? {
                return Err(Error::Starting);
            }
            build.fit(&mut subject, self.facts.lineage, &profile, options)
        });
        if fitted.is_err() && subject.restore().is_ok() {
            self.state = State::Clean;
        }
        cost.add(&subject);
        let (fitting, is_emitted) = fitted?;
        self.settle(subject.tracee.journal, build, fitting, *cost);
        Ok((is_emitted, subject.notes))
    }

    /// Catches up with a library that it has loaded. Fails if it may no longer have the code that it has.
    pub fn meet_libraries(&mut self, options: &Options, cost: &mut Cost) -> Result<()> {
        let size = self.target.library_size();
        self.journal = None;
        let (mut subject, _) = open(&self.target, options)?;
        subject.check_runtime()?;
        let State::Optimized { fitting, .. } = &self.state else { return Ok(()) };
        let makes_calls = !fitting.is_call_free;
        if makes_calls && (subject.call_free.is_some() || subject.hook_unwinders()?.is_some()) {
            return Err(Error::ModuleChanged);
        }
        cost.add(&subject);
        // A library that is still being relocated has no slot to wrap yet.
        self.has_run = !subject.is_relocated()?;
        self.code_size = size.filter(|_| !self.has_run);
        self.journal = Some(subject.tracee.journal);
        Ok(())
    }
}
