//! Following one process from its `exec` until it ends, or until it is old enough for the engine.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_policy::launches::{Entry, SAMPLING_LOSS, Treatment};
use reopt_process::{
    Events, Facts, Lineage, Mapping, Process, ProcessError, Sampler, Stopwatch, Wake, thread_cpu_time,
};

use super::program::Program;
use crate::counting::sampling;
use crate::error::{Error, Result};
use crate::optimizing::installed::Installed;
use crate::options::Options;
use crate::patching::images::{self, FileKey};
use crate::patching::target::Target;
use crate::patching::{libraries, restore};
use crate::stored::install::Sharing;
use crate::stored::kit::Kit;
use crate::stored::program::Samples;

/// A wait is a part of the launch's age, within these bounds.
const LOADER_POLL: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(10)];
const SAMPLE_POLL: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];
/// One that has used less than this is not worth a sampler.
const SAMPLED_FROM: Duration = Duration::from_millis(5);
const REFUELLING: Duration = Duration::from_millis(25);
/// A launch is counted all the time for so long, and then in one of this many turns.
const WHOLLY_COUNTED: Duration = Duration::from_secs(2);
const TURNS: u32 = 8;

pub(super) struct Launch<'a> {
    pub program: &'a Program,
    pub process: &'a Process,
    pub began: Instant,
    pub options: &'a Options,
    pub events: &'a Events,
    /// Hears of its lineage just before it is changed.
    pub on_change: &'a (dyn Fn(Lineage) + Sync),
    /// For once its arguments and environment are in place, which is a moment after the kernel has told of it.
    pub on_start: &'a (dyn Fn() + Sync),
}

/// What became of a launch.
#[derive(Default)]
pub(super) struct Outcome {
    /// Its code, if it or a process that it has forked may still run that.
    pub installed: Option<Installed>,
    /// It was not given what it should have been.
    pub failure: Option<Error>,
    setup: Duration,
}

impl Launch<'_> {
    pub fn follow(&self, mut treatment: Treatment) -> Result<Outcome> {
        let stopwatch = Stopwatch::start(self.process)?;
        let mut outcome = Outcome::default();
        let mut command = 0;
        let started = &mut || {
            let arguments = std::fs::read(format!("/proc/{}/cmdline", self.process.pid())).unwrap_or_default();
            command = BuildHasherDefault::<DefaultHasher>::default().hash_one(arguments);
            (self.on_start)();
        };
        if !matches!(treatment, Treatment::Optimize | Treatment::Count) && self.wait(SAMPLE_POLL[0]) {
            started();
        }
        let done = match treatment {
            Treatment::Sample => self.sample(),
            Treatment::Count => self.count(&mut outcome),
            Treatment::Optimize => self.optimize(&mut outcome, started),
            _ => Ok(()),
        };
        if done.is_err() {
            started();
        }
        if let Err(error) = done {
            treatment = Treatment::Time;
            outcome.failure = Some(error).filter(|it| self.process.is_alive() && !matches!(it, Error::Quit));
        }
        while self.wait(self.options.tuning.probe_check) {}
        if !self.process.is_alive() {
            let (seconds, setup) = (stopwatch.read().as_secs_f64(), outcome.setup.as_secs_f64());
            self.program.add(Entry::Ended { command, treatment, seconds, setup });
        } else if self.time_left().is_zero() {
            self.program.add(Entry::Outlived);
        }
        Ok(outcome)
    }

    fn time_left(&self) -> Duration {
        self.program.launch_life(&self.options.tuning).saturating_sub(self.began.elapsed())
    }

    /// Returns whether it is still to be followed.
    fn wait(&self, time: Duration) -> bool {
        let is_running = self.events.wait(self.process, &[], time.min(self.time_left())) == Wake::Continue;
        is_running && self.process.is_alive() && !self.time_left().is_zero()
    }

    fn poll(&self, [least, most]: [Duration; 2]) -> bool {
        self.wait((self.began.elapsed() / 8).clamp(least, most))
    }

    fn sample(&self) -> Result<()> {
        while !self.process.cpu_time().is_ok_and(|used| used >= SAMPLED_FROM) || !self.process.is_alive() {
            if !self.poll(SAMPLE_POLL) {
                return Ok(());
            }
        }
        let rate = sampling::rate_for(SAMPLING_LOSS.min(self.options.limits.overhead / 2.0));
        let (mut sampler, mut samples) = (Sampler::start(self.process, rate)?, Samples::default());
        let (mut code, mut is_running): (Vec<(Mapping, Option<FileKey>)>, _) = (Vec::new(), true);
        while is_running {
            is_running = self.poll(SAMPLE_POLL);
            let addresses: Vec<u64> = sampler.drain().iter().map(|sample| sample.ip).collect();
            let find = |code: &[(Mapping, _)], at: &u64| code.iter().position(|(it, _)| it.range.contains(at));
            // A library can be unloaded and another take its place, so those that come later are left out.
            if addresses.iter().any(|at| find(&code, at).is_none())
                && (code.is_empty() || self.began.elapsed() < self.options.tuning.launch_age)
            {
                code = self.code_mappings().unwrap_or(code);
            }
            for (at, index) in addresses.iter().filter_map(|at| Some((at, find(&code, at)?))) {
                if let (mapping, Some(file)) = &code[index] {
                    let offset = at - mapping.range.start + mapping.file_offset;
                    *samples.0.entry(*file).or_default().entry(offset).or_default() += 1;
                }
            }
        }
        if !self.process.is_alive() {
            self.program.add_samples(&samples);
        }
        Ok(())
    }

    fn code_mappings(&self) -> Result<Vec<(Mapping, Option<FileKey>)>> {
        let file = |mapping: &Mapping| images::key(&self.process.open_mapped(mapping).ok()?);
        let code = self.process.mappings()?.into_iter().filter(|mapping| mapping.executable);
        let code = code.map(|mapping| (mapping.clone(), file(&mapping))).collect();
        if self.process.is_alive() { Ok(code) } else { Err(ProcessError::Gone.into()) }
    }

    /// Waits for its loader, and gives it what `install` does. After a failure it has nothing of ours.
    fn change<T: Send>(
        &self,
        kit: &Kit,
        outcome: &mut Outcome,
        install: impl FnOnce(&mut Target) -> Result<T> + Send,
    ) -> Result<(Target, Lineage, T)> {
        let Options { limits, tuning, .. } = *self.options;
        let is_worth_waiting = || self.began.elapsed() < tuning.launch_age || !self.program.is_short_lived();
        let nap = || match is_worth_waiting() && self.poll(LOADER_POLL) {
            true => Ok(()),
            false => Err(Error::Starting),
        };
        kit.cast.remember();
        while !kit.cast.may_be_loaded_in(self.process)? {
            nap()?;
        }
        let (mut target, _) = loop {
            match Target::open(self.process.pid(), limits, tuning) {
                // We may still hold it as the program that it ran before, such as a start script.
                Err(Error::Controlled(_)) if self.poll(SAMPLE_POLL) => {}
                opened => break opened?,
            }
        };
        let lineage =
            Facts::of(self.process.pid()).filter(|_| self.process.is_alive()).ok_or(ProcessError::Gone)?.lineage;
        let loader = target.modules.iter().find(|module| module.is_loader()).map(|module| module.extent.clone());
        while loader.is_none() && !libraries::are_relocated(&target)? {
            nap()?;
        }
        // The first look at its files is for all its launches, and no cost of this one.
        let is_first = self.program.keep_parsed(target.modules.iter().map(|it| Arc::clone(&it.image)).collect());
        let opened = if is_first { thread_cpu_time() } else { Duration::ZERO };
        if !target.cache.arenas.is_empty() {
            return Err(Error::AlreadyOptimized(self.process.pid()));
        }
        target.journal.ensure_writable()?;
        kit.locate(&target)?;
        (self.on_change)(lineage);
        let (here, mut elsewhere) = (std::thread::current().id(), Duration::ZERO);
        let work = |target: &mut Target| {
            // It may start a thread as soon as its loader is done, so it is held until then.
            while let Some(loader) = loader.as_ref().filter(|_| !libraries::are_relocated(target).unwrap_or(true)) {
                match target.remote.catcher.hold.take() {
                    Some(hold) => target.remote.catcher.hold = hold.after_protecting(loader),
                    None => nap()?,
                }
            }
            if target.remote.catcher.hold.is_none() && self.program.is_short_lived() {
                return Err(Error::Late);
            }
            let installed = libraries::catch_up(target).and_then(|()| install(target));
            target.release_spares();
            elsewhere = if std::thread::current().id() == here { Duration::ZERO } else { thread_cpu_time() };
            installed
        };
        let installed = if self.began.elapsed() < tuning.launch_age { target.holding(work) } else { work(&mut target) };
        outcome.setup = thread_cpu_time().saturating_sub(opened) + elsewhere;
        match installed {
            Ok(value) => {
                self.program.note_fit();
                Ok((target, lineage, value))
            }
            Err(error) => {
                if !target.cache.arenas.is_empty() {
                    release(target, &|_| {});
                }
                Err(error)
            }
        }
    }

    fn optimize(&self, outcome: &mut Outcome, on_install: &mut dyn FnMut()) -> Result<()> {
        let kit = self.program.code()?.ok_or(Error::Quit)?;
        let sharing = if self.program.is_short_lived() { Sharing::Everything } else { Sharing::Tables };
        let (mut target, lineage, placed) = self.change(&kit, outcome, |target| kit.install(target, sharing))?;
        self.program.note_optimized();
        on_install();
        let know = &|target: &mut Target| kit.know(target, &placed);
        if let Err(error) = self.look_after(&mut target, know, &mut |_| Ok(Duration::MAX)) {
            release(target, know);
            return Err(error);
        }
        if self.process.is_alive() {
            know(&mut target);
            let originals = Arc::new(std::mem::take(&mut target.originals));
            outcome.installed = Some(Installed::of(&target, lineage, originals, (kit.function_count(), kit.bytes())));
        } else {
            target.journal.clear();
        }
        Ok(())
    }

    fn count(&self, outcome: &mut Outcome) -> Result<()> {
        let probes = self.program.probes()?.ok_or(Error::Quit)?;
        let (mut target, _, counting) = self.change(&probes.kit, outcome, |target| {
            let counting = probes.install(target)?;
            counting.set_open(target, true).inspect_err(|_| probes.kit.know(target, &counting.placed))?;
            Ok(counting)
        })?;
        let mut turn = 0;
        let refuel = &mut |target: &Target| {
            turn += 1;
            counting.set_open(target, REFUELLING * turn < WHOLLY_COUNTED || turn % TURNS == 0).map(|()| REFUELLING)
        };
        let know = &|target: &mut Target| probes.kit.know(target, &counting.placed);
        let followed = self.look_after(&mut target, know, refuel);
        release(target, know);
        self.program.add_readings(probes.read(&counting)?);
        followed
    }

    /// Fails if its copies must not be used any more. `step` says how long to wait for the next.
    fn look_after(
        &self,
        target: &mut Target,
        know_kit: &dyn Fn(&mut Target),
        step: &mut dyn FnMut(&Target) -> Result<Duration>,
    ) -> Result<()> {
        let period = self.options.tuning.probe_check;
        // Most launches end before the first look, which is the dearest.
        let (mut due, mut code_size) = (Instant::now() + period * 3 / 2, target.process.code_size());
        let copied: Vec<u64> = target.modules.iter().filter(|it| it.is_relied_on).map(|it| it.extent.start).collect();
        let mut look = |target: &mut Target| {
            let wait = step(target)?;
            if Instant::now() >= due {
                due = Instant::now() + period;
                know_kit(target);
                libraries::watch(target)?;
                if std::mem::replace(&mut code_size, target.process.code_size()) != code_size {
                    libraries::refresh(target, |extent| copied.iter().any(|at| extent.contains(at)))?;
                }
            }
            Ok(wait.min(due.saturating_duration_since(Instant::now())))
        };
        loop {
            match look(target) {
                Ok(wait) if self.wait(wait) => {}
                Err(error) if self.process.is_alive() => return Err(error),
                _ => return Ok(()),
            }
        }
    }
}

/// What stays is restored with the rest of its family.
fn release(mut target: Target, know_kit: &dyn Fn(&mut Target)) {
    if target.process.is_alive() {
        know_kit(&mut target);
        if restore::restore(&mut target).is_err() {
            return;
        }
    }
    target.journal.clear();
}
