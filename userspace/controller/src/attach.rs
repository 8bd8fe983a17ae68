//! The life of `reopt attach`: find the hot code, count it, optimize it, watch it, and leave.

mod publish;
mod settle;
mod trial;
mod warm_start;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use reopt_process::{Events, PAGE, ProcessError};
use reopt_profile::Profile;
use reopt_rewrite::optimize;

use self::publish::Shown;
use self::settle::TICK;
use crate::benefit::Meter;
use crate::burst::Bursts;
use crate::guesses::Guesses;
use crate::phases::{Finding, Phases};
use crate::profiler::Counts;
use crate::record::Published;
use crate::status::Phase;
use crate::subject::Subject;
use crate::survey::{self, HotCode, Survey};
use crate::traces::Traces;
use crate::triggers::Triggers;
use crate::watch::Watch;
use crate::{Ending, Error, Options, Progress, Result, Skipped, Summary, heat, optimizer};

/// Once optimized. A prime, so that it keeps step with no timer in the target.
const SETTLED_FREQUENCY: u64 = 199;
const LEAVE_PATIENCE: Duration = Duration::from_secs(10);

/// How far a run goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Errand {
    /// One round of counting. Nothing is optimized.
    Count,
    /// One round and its trial.
    Try,
    /// Round after round, until it is time to leave.
    Follow,
}

pub fn attach(pid: i32, options: &Options, report: &mut dyn FnMut(Progress)) -> Result<Summary> {
    attach_until(pid, options, Events::catch_signals()?, report)
}

/// Like `attach`, and leaves when `events` say so.
pub fn attach_until(pid: i32, options: &Options, events: Events, report: &mut dyn FnMut(Progress)) -> Result<Summary> {
    run(pid, options, events, Errand::Follow, report, &mut |_| {})
}

/// `share` gets the profile after each round of counting.
pub(crate) fn run(
    pid: i32,
    options: &Options,
    events: Events,
    errand: Errand,
    report: &mut dyn FnMut(Progress),
    share: &mut dyn FnMut(&Profile),
) -> Result<Summary> {
    let mut subject = Subject::open_unpatched(pid, options.limits)?;
    subject.modules.select(&options.selection).into_iter().for_each(|warning| report(Progress::Note(warning)));
    let mut run = Run {
        published: Published::new(&subject)?,
        shown: Shown::new(&subject)?,
        subject,
        watch: Watch::new(events, options.duration),
        bursts: Bursts::new(options.limits.overhead),
        options,
        errand,
        report,
        share,
        survey: Survey::default(),
        surveyed: Surveyed::default(),
        traces: Traces::new(options.cache_size),
        phases: Phases::default(),
        guesses: Guesses::default(),
        is_capped: false,
        has_bad_guess: false,
        has_moved_on: false,
        refreshed: Instant::now(),
        metric_command: options.metric_command.as_deref(),
        meter: Meter::default(),
        unmetered: None,
        next_trial: Instant::now(),
        cpu_at_round: Duration::ZERO,
        has_lost: false,
        back_off: Duration::ZERO,
        summary: Summary::default(),
        samples_surveyed: 0,
        hooked: false,
    };
    let outcome = run.start().and_then(|()| run.follow());
    run.finish(outcome)
}

/// What the instrumented copy and the traces were made from.
#[derive(Default)]
struct Surveyed {
    /// Each module that has copies, by its ID.
    modules: Vec<(usize, Range<u64>)>,
    call_free: bool,
    /// A round broke off, and may have left the instrumented copy half linked.
    is_spoiled: bool,
}

struct Run<'a> {
    /// Dropped before the journal's lock is, so that it never removes the next controller's status.
    shown: Shown,
    subject: Subject,
    watch: Watch,
    published: Published,
    bursts: Bursts,
    options: &'a Options,
    errand: Errand,
    report: &'a mut dyn FnMut(Progress),
    share: &'a mut dyn FnMut(&Profile),
    survey: Survey,
    surveyed: Surveyed,
    traces: Traces,
    phases: Phases,
    guesses: Guesses,
    /// The memory cap has been reached, or the counts come from a file, so there will be no more rounds.
    is_capped: bool,
    has_bad_guess: bool,
    has_moved_on: bool,
    refreshed: Instant,
    /// Until it fails.
    metric_command: Option<&'a str>,
    meter: Meter,
    /// Counts from which no meter has been built yet, with the time and the target's CPU time at the end of their round.
    unmetered: Option<(Vec<Counts>, Instant, Duration)>,
    next_trial: Instant,
    /// The target's CPU time when the latest round began.
    cpu_at_round: Duration,
    /// The live traces have been rolled back.
    has_lost: bool,
    back_off: Duration,
    summary: Summary,
    samples_surveyed: usize,
    hooked: bool,
}

impl Run<'_> {
    fn start(&mut self) -> Result<()> {
        if let Some(profile) = &self.options.profile {
            return self.check_profile(profile);
        }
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

    /// Optimizes, and does so again whenever the program moves on. `Ok` is for leaving once the errand is done, or
    /// at once with `--keep`.
    fn follow(&mut self) -> Result<()> {
        loop {
            let outcome = self.round().and_then(|()| match self.errand {
                Errand::Count => Ok(true),
                Errand::Try => self.try_once().map(|()| true),
                Errand::Follow if self.options.keep && self.options.duration.is_none() => Ok(true),
                Errand::Follow => self.settle().map(|()| false),
            });
            match outcome {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(
                    error
                    @ (Error::ModuleChanged | Error::Process(ProcessError::Busy(_) | ProcessError::Traced { .. })),
                ) => {
                    self.published.interrupted(&error);
                    (self.report)(Progress::Note(format!("{error}; starting again")));
                    self.watch.nap(&mut self.subject, Duration::from_secs(1))?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn round(&mut self) -> Result<()> {
        let outcome = match &self.options.profile {
            Some(profile) => self.start_warm(profile),
            None => self.optimize(),
        };
        match outcome {
            Err(error @ Error::MemoryCap) if self.traces.functions() > 0 => {
                self.is_capped = true;
                if std::mem::take(&mut self.has_lost) {
                    self.summary.speedup = None;
                }
                self.sample_lightly()?;
                self.traces.switch_on(&mut self.subject, &self.survey.profiler)?;
                (self.report)(Progress::Note(format!("{error}; keeping what is installed, and optimizing no more")));
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn sample_lightly(&mut self) -> Result<()> {
        let most = self.subject.tracee.pace.rate(SETTLED_FREQUENCY);
        self.watch.sample_at(&self.subject, self.options.frequency.min(most))
    }

    /// Starts afresh if a library that has copies has gone, or if copies may no longer make calls.
    fn forget_stale_copies(&mut self) {
        let is_loaded =
            |(id, extent): &(usize, Range<u64>)| self.subject.modules.at(extent.start).is_some_and(|m| m.id == *id);
        if self.surveyed.is_spoiled
            || !self.surveyed.modules.iter().all(is_loaded)
            || self.surveyed.call_free != self.subject.call_free.is_some()
        {
            (self.survey, self.surveyed) = Default::default();
            self.traces.forget();
        }
        self.surveyed.call_free = self.subject.call_free.is_some();
    }

    fn optimize(&mut self) -> Result<()> {
        let (began, first) = (Instant::now(), !self.hooked);
        (self.has_bad_guess, self.cpu_at_round) = (false, self.subject.tracee.target.cpu_time()?);
        if !first {
            self.meter.take_out(&mut self.subject)?;
            self.traces.switch_off(&mut self.subject)?;
        }
        self.enter(Phase::Sampling);
        self.watch.sample_at(&self.subject, self.options.frequency)?;
        let hot =
            survey::find_hot_code(&mut self.subject, &mut self.watch, &mut self.bursts, first && !self.options.wait)?;
        self.samples_surveyed += hot.samples.len();
        self.enter(Phase::Counting);
        (self.report)(Progress::Counting { samples: hot.samples.len(), trigger_sites: hot.trigger_sites.len() });
        self.hook()?;
        let counts = self.count(&hot)?;
        let (survey, ran) = (&self.survey, counts.iter().filter(|function| !function.counts.blocks.is_empty()));
        (self.report)(Progress::Counted { functions: ran.count(), pages: pages(&counts), rounds: survey.rounds });
        self.enter(Phase::Optimizing);
        let changed = self.sample_lightly().and_then(|()| Ok(self.errand != Errand::Count && self.install(&counts)?));
        self.name_code();
        // The counts outlive a target that has ended meanwhile.
        if changed.as_ref().err().is_none_or(Error::is_gone) {
            self.published.add(&mut self.subject, &self.traces, &counts, &hot.samples, self.bursts.open_time);
            (self.share)(self.published.profile());
        }
        let changed = changed?;
        let common = heat::common_blocks(counts.iter().map(|function| &function.counts));
        self.phases.learn(&self.subject, &self.traces, Finding { began, hot: &hot, common, changed });
        self.watch.take_samples();
        self.watch.triggers.hot.clear();
        self.unmetered = Some((counts, Instant::now(), self.subject.tracee.target.cpu_time()?));
        Ok(())
    }

    fn hook(&mut self) -> Result<()> {
        if !self.hooked {
            if self.subject.call_free.is_none() {
                self.subject.call_free = self.subject.install_hooks()?;
            }
            if let Some(why) = &self.subject.call_free {
                (self.report)(Progress::Note(format!("copying only code that makes no calls: {why}")));
            }
            self.hooked = true;
        }
        Ok(())
    }

    /// Counts with the instrumented copy of earlier rounds, adding to it what is new.
    fn count(&mut self, hot: &HotCode) -> Result<Vec<Counts>> {
        self.forget_stale_copies();
        self.survey.rounds = 0;
        self.survey.profiler.recall(&mut self.subject)?;
        let counts = self.survey.count(&mut self.subject, &mut self.watch, &mut self.bursts, hot);
        let copied = self.subject.modules.iter().filter(|module| self.survey.profiler.has_copies_in(&module.extent));
        self.surveyed.modules = copied.map(|module| (module.id, module.extent.clone())).collect();
        self.surveyed.is_spoiled = !matches!(counts, Ok(_) | Err(Error::Quit | Error::MemoryCap));
        counts
    }

    /// Returns whether other traces are live than before.
    fn install(&mut self, counts: &[Counts]) -> Result<bool> {
        let options = optimize::Options { banned: self.guesses.banned(), ..optimizer::options(self.options, counts) };
        let had_traces = self.traces.functions() > 0;
        let changed = self.traces.follow(&mut self.subject, counts, &options)?;
        self.subject.notes.drain(..).for_each(|note| (self.report)(Progress::Note(note)));
        self.traces.switch_on(&mut self.subject, &self.survey.profiler)?;
        let (functions, bytes, patches) = (self.traces.functions(), self.traces.bytes(), self.traces.patches());
        (self.summary.functions_copied, self.summary.bytes_copied, self.summary.patches) = (functions, bytes, patches);
        (self.report)(match had_traces && !changed && !self.has_lost {
            true => Progress::Unchanged,
            false => Progress::Optimized { functions, bytes, patches },
        });
        if std::mem::take(&mut self.has_lost) || changed {
            self.summary.speedup = None;
        }
        if had_traces && changed {
            self.watch.triggers.hasten();
        }
        Ok(changed)
    }

    fn finish(mut self, outcome: Result<()>) -> Result<Summary> {
        if self.traces.is_on() {
            self.phases.note(&self.subject, &self.traces, &self.watch.take_samples());
        }
        // The last few failures are lost if the target is.
        let _ = self.guesses.read(&self.subject, &mut self.published, self.traces.guesses());
        (self.watch.sampler, self.watch.triggers) = (None, Triggers::default());
        let failure = outcome.err().filter(|error| !matches!(error, Error::Quit) && !error.is_gone());
        let is_kept = self.options.keep && failure.is_none() && self.put_back();
        self.summary.ending = match () {
            () if !self.subject.tracee.target.is_alive() => Ending::TargetGone,
            () if is_kept => Ending::Kept,
            () => self.restore()?,
        };
        if self.summary.ending == Ending::Kept {
            self.enter(Phase::Kept);
            self.shown.publisher.leave(Phase::Kept);
        }
        if self.summary.ending == Ending::TargetGone {
            self.subject.tracee.journal.clear();
        } else if let Some(error) = failure {
            return Err(error);
        }
        Ok(Summary {
            profile: Some(self.published.take()).filter(|profile| profile.duration.is_some()),
            share_in_cache: self.phases.share_in_cache(),
            evictions: self.traces.evictions,
            deoptimizations: self.guesses.totals(),
            memory_added: self.subject.cache.used_bytes(),
            pauses: self.subject.tracee.pauses,
            longest_pause: self.subject.tracee.longest_pause,
            skipped: skipped(&self.subject, self.samples_surveyed),
            ..self.summary
        })
    }

    /// For leaving in the middle of a round or a trial. Returns whether there are traces, and they are on.
    fn put_back(&mut self) -> bool {
        if self.has_lost || self.meter.take_out(&mut self.subject).is_err() {
            return false;
        }
        if self.traces.is_on() {
            return true;
        }
        self.forget_stale_copies();
        self.traces.functions() > 0 && self.traces.switch_on(&mut self.subject, &self.survey.profiler).is_ok()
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
                    self.shown.publisher.leave(Phase::Abandoned);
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

pub(crate) fn skipped(subject: &Subject, samples: usize) -> Vec<Skipped> {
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
