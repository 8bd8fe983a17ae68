//! The life of `reopt attach`: find the hot code, count it, optimize it, watch it, and leave.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use reopt_process::{Events, PAGE, ProcessError, Sample};

use crate::burst::Bursts;
use crate::optimizer::{self, Installed};
use crate::profiler::Counts;
use crate::subject::Subject;
use crate::survey::{self, Survey};
use crate::triggers::Triggers;
use crate::watch::Watch;
use crate::{Ending, Error, Options, Progress, Result, Skipped, Summary};

/// Once optimized. A prime, so that it keeps step with no timer in the target.
const SETTLED_FREQUENCY: u64 = 199;
const TICK: Duration = Duration::from_millis(250);
/// How many samples a judgement of the cache rests on.
const RECENT_SAMPLES: usize = 200;
/// This share of samples, beyond what was usual, in code that could be in the cache starts a new round.
const PHASE_SHARE: f64 = 0.25;
const LEAVE_PATIENCE: Duration = Duration::from_secs(10);

pub fn attach(pid: i32, options: &Options, report: &mut dyn FnMut(Progress)) -> Result<Summary> {
    let events = Events::catch_signals()?;
    let subject = Subject::open_unpatched(pid, options.limits)?;
    let mut run = Run {
        subject,
        watch: Watch::new(events, options.duration),
        bursts: Bursts::new(options.limits.overhead),
        options,
        report,
        installed: None,
        recent: VecDeque::new(),
        summary: Summary::default(),
        samples_surveyed: 0,
        hooked: false,
    };
    let outcome = run.start().and_then(|()| run.follow());
    run.finish(outcome)
}

/// Where a sample fell.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spot {
    Cache,
    /// Outside the cache, in code that could be in it.
    Missed,
    Uncopyable,
}

struct Run<'a> {
    subject: Subject,
    watch: Watch,
    bursts: Bursts,
    options: &'a Options,
    report: &'a mut dyn FnMut(Progress),
    installed: Option<Installed>,
    recent: VecDeque<Spot>,
    summary: Summary,
    samples_surveyed: usize,
    hooked: bool,
}

impl Run<'_> {
    fn start(&mut self) -> Result<()> {
        self.watch.sample_at(&self.subject, self.options.frequency)?;
        let problem;
        (self.watch.triggers, problem) = Triggers::attach(&self.subject, self.options.trigger_threshold);
        let target = &self.subject.tracee.target;
        if self.watch.sampler.is_none() && !self.watch.triggers.is_active() {
            let cause = problem.unwrap_or_else(|| "it has no llvm_first_trigger".into());
            return Err(Error::Unsupported { pid: target.pid(), why: format!("sampling is off, and {cause}") });
        }
        let clock = self.watch.sampler.as_ref().map(|sampler| sampler.clock.name());
        (self.report)(Progress::Attached {
            pid: target.pid(),
            name: target.name(),
            threads: target.threads()?.len(),
            clock,
        });
        if let Some(problem) = problem {
            (self.report)(Progress::Note(format!("not using the program's triggers, only samples: {problem}")));
        }
        Ok(())
    }

    /// Optimizes, and does so again whenever the program moves on. `Ok` is for leaving at once with `--keep`.
    fn follow(&mut self) -> Result<()> {
        let mut rest = Duration::ZERO;
        loop {
            let outcome = self.optimize().and_then(|()| match self.options.keep && self.options.duration.is_none() {
                true => Ok(true),
                false => self.settle(rest).map(|lasted| {
                    // A program that never settles is not worth chasing.
                    rest = if lasted > rest + Duration::from_secs(2) {
                        Duration::ZERO
                    } else {
                        rest * 2 + Duration::from_secs(2)
                    };
                    false
                }),
            });
            match outcome {
                Ok(true) => return Ok(()),
                Ok(false) => (self.report)(Progress::NewPhase),
                Err(
                    error
                    @ (Error::ModuleChanged | Error::Process(ProcessError::Busy(_) | ProcessError::Traced { .. })),
                ) => {
                    (self.report)(Progress::Note(format!("{error}; starting again")));
                    self.watch.nap(&mut self.subject, Duration::from_secs(1))?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn optimize(&mut self) -> Result<()> {
        let first = self.summary.functions_copied == 0 && !self.hooked;
        if !first {
            self.installed = None;
            self.subject.withdraw()?;
        }
        self.watch.sample_at(&self.subject, self.options.frequency)?;
        let hot =
            survey::find_hot_code(&mut self.subject, &mut self.watch, &mut self.bursts, first && !self.options.wait)?;
        self.samples_surveyed += hot.samples.len();
        (self.report)(Progress::Counting { samples: hot.samples.len(), trigger_sites: hot.trigger_sites.len() });
        if !self.hooked {
            if self.subject.call_free.is_none() {
                self.subject.call_free = self.subject.install_hooks()?;
            }
            if let Some(why) = &self.subject.call_free {
                (self.report)(Progress::Note(format!("copying only code that makes no calls: {why}")));
            }
            self.hooked = true;
        }
        let mut survey = Survey::default();
        let counts = survey.count(&mut self.subject, &mut self.watch, &mut self.bursts, &hot)?;
        let ran = counts.iter().filter(|function| !function.counts.blocks.is_empty());
        (self.report)(Progress::Counted { functions: ran.count(), pages: pages(&counts), rounds: survey.rounds });
        self.watch.sample_at(&self.subject, self.options.frequency.min(SETTLED_FREQUENCY))?;
        let installed = optimizer::install(&mut self.subject, counts, &self.options.disabled_passes)?;
        installed.move_threads_in(&mut self.subject, &survey.profiler)?;
        let (functions, bytes, patches) = (installed.functions(), installed.bytes, installed.patches);
        (self.summary.functions_copied, self.summary.bytes_copied, self.summary.patches) = (functions, bytes, patches);
        (self.report)(Progress::Optimized { functions, bytes, patches });
        self.installed = Some(installed);
        self.watch.take_samples();
        self.watch.triggers.hot.clear();
        self.recent.clear();
        Ok(())
    }

    fn note(&mut self, samples: &[Sample]) {
        let Some(installed) = &self.installed else { return };
        for sample in samples {
            let copyable = || {
                self.subject.modules.function_at(sample.ip).is_ok_and(|f| !self.subject.skipped.contains_key(&f.start))
            };
            self.recent.push_back(match () {
                () if installed.contains(sample.ip) => Spot::Cache,
                () if self.subject.cache.contains(sample.ip) || copyable() => Spot::Missed,
                () => Spot::Uncopyable,
            });
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_SAMPLES * 10));
    }

    fn share(&self, spot: Spot, latest: usize) -> f64 {
        let latest = self.recent.iter().rev().take(latest);
        latest.clone().filter(|found| **found == spot).count() as f64 / latest.len().max(1) as f64
    }

    /// Watches until the program has moved on, but for at least `rest`. Returns how long that took.
    fn settle(&mut self, rest: Duration) -> Result<Duration> {
        let (began, mut refreshed) = (Instant::now(), Instant::now());
        loop {
            self.watch.nap(&mut self.subject, TICK)?;
            let samples = self.watch.take_samples();
            self.note(&samples);
            let Some(installed) = &self.installed else { return Ok(began.elapsed()) };
            if refreshed.elapsed() > TICK * 8 {
                self.subject.refresh(|range| installed.has_copies_in(range))?;
                refreshed = Instant::now();
            }
            let new_loop = self.watch.triggers.hot.iter().any(|&site| installed.way_in(site).is_none());
            let missed = self.recent.len() >= RECENT_SAMPLES && self.share(Spot::Missed, RECENT_SAMPLES) > PHASE_SHARE;
            if (missed || (new_loop && self.watch.sampler.is_none())) && began.elapsed() >= rest {
                return Ok(began.elapsed());
            }
            self.watch.triggers.hot.retain(|&site| self.watch.sampler.is_none() && installed.way_in(site).is_none());
        }
    }

    fn finish(mut self, outcome: Result<()>) -> Result<Summary> {
        let samples = self.watch.take_samples();
        self.note(&samples);
        (self.watch.sampler, self.watch.triggers) = (None, Triggers::default());
        let failure = outcome.err().filter(|error| !matches!(error, Error::Quit) && !error.is_gone());
        self.summary.ending = match () {
            () if !self.subject.tracee.target.is_alive() => Ending::TargetGone,
            () if self.options.keep && self.installed.is_some() && failure.is_none() => Ending::Kept,
            () => self.restore()?,
        };
        if self.summary.ending == Ending::TargetGone {
            self.subject.tracee.journal.clear();
        } else if let Some(error) = failure {
            return Err(error);
        }
        Ok(Summary {
            share_in_cache: (!self.recent.is_empty()).then(|| self.share(Spot::Cache, usize::MAX)),
            memory_added: self.subject.cache.used_bytes(),
            pauses: self.subject.tracee.pauses,
            longest_pause: self.subject.tracee.longest_pause,
            skipped: skipped(&self.subject, self.samples_surveyed),
            ..self.summary
        })
    }

    /// A debugger may hold the target just now, so this waits a while for it.
    fn restore(&mut self) -> Result<Ending> {
        let began = Instant::now();
        loop {
            match self.subject.restore() {
                Ok(()) => return Ok(Ending::Restored),
                Err(_) if !self.subject.tracee.target.is_alive() => return Ok(Ending::TargetGone),
                Err(_) if began.elapsed() < LEAVE_PATIENCE => std::thread::sleep(TICK),
                Err(error) => {
                    return Err(Error::NotRestored { pid: self.subject.tracee.target.pid(), cause: error.into() });
                }
            }
        }
    }
}

fn pages(counts: &[Counts]) -> usize {
    let blocks = counts.iter().flat_map(|function| &function.counts.blocks);
    blocks.map(|block| block.range.start / PAGE).collect::<rustc_hash::FxHashSet<_>>().len()
}

fn skipped(subject: &Subject, samples: usize) -> Vec<Skipped> {
    let mut by_reason = BTreeMap::<_, Vec<(usize, u64)>>::new();
    for (&at, &(refusal, samples)) in &subject.skipped {
        by_reason.entry(refusal).or_default().push((samples, at));
    }
    let summarize = |(refusal, mut places): (reopt_rewrite::Refusal, Vec<(usize, u64)>)| {
        places.sort_unstable_by(|a, b| b.cmp(a));
        Skipped {
            reason: refusal.to_string(),
            functions: places.len(),
            sample_share: places.iter().map(|(samples, _)| samples).sum::<usize>() as f64 / samples.max(1) as f64,
            examples: places
                .iter()
                .filter(|(_, at)| *at != 0)
                .take(3)
                .map(|(_, at)| subject.modules.describe(*at))
                .collect(),
        }
    };
    let mut skipped: Vec<Skipped> = by_reason.into_iter().map(summarize).collect();
    skipped.sort_by(|a, b| b.sample_share.total_cmp(&a.sample_share));
    skipped
}
