//! What all of a pilot's jobs work with: the process, its samples, its optimized code, and what others see of them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use reopt_policy::{Speedup, Time};
use reopt_process::{Events, Sample};

use crate::counting::sampling;
use crate::counting::watch::Watch;
use crate::engine::shared::SharedCode;
use crate::error::Result;
use crate::inspect::perf_map::PerfMap;
use crate::inspect::status::{Heat, Phase, Publisher};
use crate::optimizing::guesses::{self, Guesses};
use crate::optimizing::layouts::Layouts;
use crate::optimizing::phases::Phases;
use crate::optimizing::prefetches::Prefetches;
use crate::options::Options;
use crate::patching::libraries;
use crate::patching::target::Target;
use crate::record::published::Published;
use crate::report::{Progress, Summary};

/// Watching takes at most this part of the overhead that is allowed.
const WATCHING_PART: f64 = 0.08;
const MOST_DEOPTIMIZATIONS: usize = 20;

pub(super) struct Session {
    /// Dropped before the journal's lock is, so that it never removes the next controller's files.
    pub display: Display,
    pub watch: Watch,
    pub target: Target,
    pub options: Arc<Options>,
    pub layouts: Layouts,
    pub phases: Phases,
    pub guesses: Guesses,
    pub prefetches: Prefetches,
    pub has_bad_guess: bool,
    /// The live layouts have been rolled back.
    pub has_lost: bool,
    /// From the latest trial on this load, and when that ended.
    pub speedup: Option<(Speedup, SystemTime)>,
    /// The code of its family or of the store, until it has that too.
    pub inherited: Option<Arc<SharedCode>>,
    refreshed: Time,
}

/// For people and other tools. Nothing in it is read back to steer.
pub(super) struct Display {
    pub report: Box<dyn Fn(Progress)>,
    pub status: Publisher,
    pub profile: Published,
    pub summary: Summary,
    /// The number of samples that have chosen hot code.
    pub samples: usize,
    heat: Heat,
    pub perf_map: PerfMap,
    has_map_failed: bool,
}

impl Session {
    pub fn new(
        target: Target,
        options: Arc<Options>,
        events: Arc<Events>,
        report: Box<dyn Fn(Progress)>,
    ) -> Result<Self> {
        let (profile, status, perf_map) = (Published::new(&target)?, Publisher::of(&target)?, PerfMap::default());
        let (summary, samples, heat, phases, guesses, has_bad_guess, has_lost, refreshed) = Default::default();
        let display = Display { report, status, profile, summary, samples, heat, perf_map, has_map_failed: false };
        let (watch, layouts) = (Watch::new(events, None), Layouts::new(options.cache_size));
        let (speedup, inherited) = (None, None);
        Ok(Self {
            display,
            watch,
            target,
            options,
            layouts,
            phases,
            guesses,
            prefetches: Prefetches::default(),
            has_bad_guess,
            has_lost,
            speedup,
            inherited,
            refreshed,
        })
    }

    pub fn set_speedup(&mut self, speedup: Option<Speedup>) {
        self.speedup = speedup.map(|speedup| (speedup, SystemTime::now()));
        self.target.settle();
        self.target.purse.account().inspect(|account| account.set_speedup(speedup));
    }

    /// Net of all costs.
    pub fn saved_seconds(&self) -> f64 {
        self.target.purse.account().map_or(0.0, |account| account.saved_seconds())
    }

    pub fn say(&self, progress: Progress) {
        (self.display.report)(progress);
    }

    pub fn note(&self, text: String) {
        self.say(Progress::Note(text));
    }

    pub fn sample_lightly(&mut self) -> Result<()> {
        let most = (1.0 / self.options.tuning.watch_period.as_secs_f64()).round().max(1.0) as u64;
        self.watch.sample_at(&self.target, self.options.frequency.min(most))?;
        self.watch.limit_sampling(sampling::rate_for(self.target.purse.share() * WATCHING_PART));
        Ok(())
    }

    pub fn wants_round(&self) -> bool {
        self.has_bad_guess || self.phases.drift.wants_round(self.target.now())
    }

    /// Waits for up to `time`, keeping track of phases and libraries, and of guesses if it `adapts`. Returns the samples.
    pub fn observe(&mut self, time: Duration, adapts: bool) -> Result<Vec<Sample>> {
        self.watch.nap(&mut self.target, time)?;
        let samples = self.watch.take_samples();
        if self.layouts.is_on() {
            self.phases.note(&self.target, &self.layouts, &samples);
            self.display.heat.note(&self.target.modules, &samples, |at| self.layouts.origin(at));
            if self.display.status.is_due() {
                self.enter(self.display.status.status().phase);
            }
            self.has_bad_guess |= adapts && self.guesses_fail()?;
        }
        let triggers = &mut self.watch.triggers;
        triggers.hot.retain(|&site| self.watch.sampler.is_none() && self.phases.note_trigger(&self.layouts, site));
        if self.target.now() > self.refreshed + self.options.tuning.library_check {
            self.refreshed = self.target.now();
            libraries::refresh(&mut self.target, |range| self.layouts.has_copies_in(range))?;
            if !std::mem::take(&mut self.target.swapper.is_in_use) {
                self.target.release_spares();
            }
        }
        Ok(samples)
    }

    fn guesses_fail(&mut self) -> Result<bool> {
        let failing = self.guesses.judge(&self.target, &mut self.display.profile, self.layouts.guesses())?;
        for guess in &failing {
            self.layouts.discredit(guess);
            let (reason, place) = (guesses::reason(guess.kind), self.target.modules.describe(guess.site));
            self.note(format!("the guess about a {reason} in {} keeps failing", place.escape_debug()));
        }
        Ok(!failing.is_empty())
    }

    /// Publishes the status at once.
    pub fn enter(&mut self, phase: Phase) {
        let saved = self.saved_seconds();
        self.target.purse.account().inspect(|account| account.set_pilot_bytes(self.target.cache.used_bytes()));
        let Self { display: Display { status, summary, samples, heat, .. }, target, layouts, .. } = self;
        if !layouts.is_on() {
            heat.clear();
        }
        status.update(|status| {
            (status.phase, status.cpu_seconds_saved) = (phase, Some(saved));
            status.note_costs(target);
            status.set_speedup(self.speedup);
            status.rollbacks = summary.rollbacks;
            (status.functions_copied, status.bytes_copied) = (layouts.functions(), layouts.bytes());
            status.share_in_cache = self.phases.share_in_cache().filter(|_| layouts.is_on());
            status.hottest = heat.hottest(&target.modules);
            let failures = self.guesses.totals().into_iter().take(MOST_DEOPTIMIZATIONS);
            status.deoptimizations = failures.map(Into::into).collect();
            status.skipped = target.describe_skipped(*samples);
        });
    }

    /// For after code has been added to the cache.
    pub fn name_code(&mut self) {
        let Target { process, modules, cache, .. } = &self.target;
        if !self.display.has_map_failed
            && let Err(error) = self.display.perf_map.update(process, modules, cache)
        {
            self.display.has_map_failed = true;
            if process.is_alive() {
                self.note(format!("perf will not name the optimized code: {error}"));
            }
        }
    }
}
