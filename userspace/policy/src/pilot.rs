//! The life of a pilot: the one process of a build that is sampled, counted, optimized and tried.
//!
//! ```text
//! attach -> sample -> count -> build -> watch <-> trial
//!             ^                           |         |
//!             +---- moved on, or thin ----+         |
//!             +-------- back off <---- lost --------+
//! ```
//!
//! Its stage is the job that it has. In a family it is released where a lone process would go round again.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::protocol::{Failure, Job, Mode, Notice, Outcome, Rigour, Scope, Settings, Source, Time, Verdict};
use crate::tuning::Tuning;

#[derive(Debug)]
pub(crate) struct Pilot {
    /// `Profile` or `Optimize`.
    pub mode: Mode,
    source: Source,
    /// When it last used a CPU.
    pub last_busy: Time,
    /// It has counted or installed something.
    pub has_result: bool,
    pub recall: Option<Recall>,
    /// False once there will be no more rounds: the counts come from a file, or the memory cap has been reached.
    adapts: bool,
    has_code: bool,
    /// The code that it has did well enough in its latest trial to be left behind.
    may_be_kept: bool,
    /// A roll-back that has failed, and is to be tried again after a wait.
    roll_back: Option<Job>,
    restarts: usize,
    /// The code that is in use has had a verdict.
    is_measured: bool,
    /// The trials of that code that have brought none.
    in_vain: usize,
    /// And the latest in a row that have left a wide interval.
    imprecise: u32,
    /// Another round follows the trial.
    is_partial: bool,
    /// Partial code has lost, and the next round is to be thorough.
    was_too_partial: bool,
    next_trial: Time,
}

/// The pilot is to be released after its job.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recall {
    pub since: Time,
    pub keep: bool,
}

/// What a pilot's decisions depend on, and the back-off of its build.
pub(crate) struct Context<'a> {
    pub tuning: &'a Tuning,
    pub settings: &'a Settings,
    pub now: Time,
    pub after_loss: &'a mut Backoff,
    /// Another pilot has tried the code that its family has.
    pub is_build_measured: bool,
    /// Its siblings wait for a trial that rules out a loss.
    pub needs_proof: bool,
}

const RESTORE: Job = Job::Release { keep: false };
/// In a family, a pilot whose round keeps breaking off makes way for another.
const MOST_RESTARTS: usize = 3;
/// A trial can fail to measure because the work happened to end. After this many, the code is taken out.
const MOST_IN_VAIN: usize = 3;
/// So many trials in a row may add up to the proof that a crowd needs.
const MOST_FOR_PROOF: u32 = 4;

impl Pilot {
    pub fn new(mode: Mode, source: Source, now: Time) -> Self {
        Self {
            mode,
            source,
            last_busy: now,
            has_result: false,
            recall: None,
            adapts: source == Source::Counting,
            has_code: false,
            may_be_kept: false,
            roll_back: None,
            restarts: 0,
            is_measured: false,
            in_vain: 0,
            imprecise: 0,
            is_partial: false,
            was_too_partial: false,
            next_trial: now,
        }
    }

    /// The job after one that has ended so, and what there is to say. A `Release` is the last.
    pub fn next(&mut self, context: Context, job: Job, result: Result<Outcome, Failure>) -> (Job, Option<Notice>) {
        let (next, notice) = match result {
            Ok(outcome) => self.after_success(context, job, outcome),
            // There is no room for the counters. In a family, another member may have it.
            Err(Failure::MemoryCap) if matches!(job, Job::Trial { .. }) && context.settings.scope == Scope::Process => {
                self.after_success(context, job, Outcome::Tried(Verdict::Unmeasured))
            }
            Err(failure) => self.after_failure(&context, job, failure),
        };
        // Other code may be in use after this, with no word of it.
        if result.is_err() && matches!(job, Job::Build(_)) {
            (self.is_measured, self.may_be_kept) = (false, false);
        }
        match (self.recall, result) {
            (Some(recall), Ok(_) | Err(Failure::Cancelled)) => (self.release(recall.keep), notice),
            (Some(_), Err(_)) => (RESTORE, None),
            (None, _) => (next, notice),
        }
    }

    fn after_success(&mut self, context: Context, job: Job, outcome: Outcome) -> (Job, Option<Notice>) {
        let is_alone = context.settings.scope == Scope::Process;
        match (job, outcome) {
            (Job::Wait(_), _) if let Some(again) = self.roll_back.take() => (again, None),
            (Job::Sample, _) => {
                let is_only = context.settings.keeps_at_once || self.mode == Mode::Profile;
                (Job::Count { is_thorough: is_only || self.was_too_partial }, None)
            }
            (Job::Count { .. }, _) if self.mode == Mode::Profile => (Job::Publish, None),
            (Job::Count { .. }, _) => (Job::Build(Source::Counting), None),
            (_, Outcome::Built { has_code, is_new, is_partial, .. }) => {
                self.is_partial = is_partial && self.adapts;
                (self.after_build(&context, has_code, is_new), None)
            }
            (_, Outcome::MovedOn) if is_alone => {
                // What was measured on another load says nothing about this one.
                (self.is_measured, self.was_too_partial) = (false, false);
                (self.round(), Some(Notice::NewPhase))
            }
            (_, Outcome::MovedOn) => (RESTORE, None),
            (_, Outcome::Strayed) => (self.round(), None),
            (Job::Watch { .. }, _) if context.settings.keeps_at_once => {
                (Job::Trial { rigour: Rigour::Final, adapts: false }, None)
            }
            (Job::Watch { .. }, _) => {
                let whole = if context.needs_proof { Rigour::Awaited } else { Rigour::Full };
                let rigour = if self.is_partial { Rigour::Rough } else { whole };
                (Job::Trial { rigour, adapts: self.adapts }, None)
            }
            (_, Outcome::Tried(verdict)) => self.after_trial(context, verdict),
            _ => (self.round(), None),
        }
    }

    fn after_trial(&mut self, context: Context, verdict: Verdict) -> (Job, Option<Notice>) {
        let Context { tuning, settings, now, after_loss, is_build_measured, needs_proof } = context;
        let is_alone = settings.scope == Scope::Process;
        let is_last = is_alone && settings.keeps_at_once;
        let mut take_out = |may_return: bool| {
            let wait = after_loss.begin(now);
            let retry_after = (!is_last && (may_return || !is_alone)).then_some(wait);
            (if is_alone && !is_last { Job::RollBack(retry_after) } else { RESTORE }, retry_after)
        };
        let (rest, notice) = match verdict {
            // Threads that keep crossing between a few copies and the original can be slower than in either.
            Verdict::Loses(speedup) if self.is_partial => {
                (self.is_measured, self.may_be_kept, self.was_too_partial) = (false, false, true);
                let retry_after = Some(Duration::ZERO);
                return (Job::RollBack(retry_after), Some(Notice::RolledBack { speedup, retry_after }));
            }
            Verdict::Loses(speedup) => {
                (self.is_measured, self.may_be_kept) = (false, false);
                let (next, retry_after) = take_out(self.adapts);
                return (next, Some(Notice::RolledBack { speedup, retry_after }));
            }
            // So few windows are not worth a word, and cannot clear code for being left behind.
            Verdict::Stands(_) if self.is_partial => (Duration::ZERO, None),
            Verdict::Stands(speedup) => {
                after_loss.reset();
                (self.is_measured, self.may_be_kept) = (true, speedup.may_be_kept());
                self.imprecise = if speedup.is_precise() { 0 } else { self.imprecise.saturating_add(1) };
                let is_open =
                    speedup.estimate > 1.0 && !speedup.is_no_loss() && (1..MOST_FOR_PROOF).contains(&self.imprecise);
                if needs_proof && is_open {
                    self.next_trial = now + tuning.first_trial;
                    return (self.watch(now), Some(Notice::Measured(speedup)));
                }
                let rest = if self.imprecise == 0 { tuning.next_trial } else { tuning.refining_trial * self.imprecise };
                (rest.min(tuning.next_trial), Some(Notice::Measured(speedup)))
            }
            _ if self.is_partial => (Duration::ZERO, None),
            _ if self.is_measured || !is_alone && is_build_measured => (tuning.next_trial, None),
            // Code that does not run cannot lose, and is tried as soon as it does.
            Verdict::Idle if !is_last => (Duration::ZERO, None),
            _ => {
                self.in_vain += 1;
                if is_last || self.in_vain >= MOST_IN_VAIN {
                    return (take_out(true).0, Some(Notice::Unmeasured));
                }
                self.next_trial = now + tuning.first_trial;
                return (self.watch(now), None);
            }
        };
        self.next_trial = now + rest;
        match () {
            () if self.is_partial => (self.round(), notice),
            () if is_alone && !is_last => (self.watch(now), notice),
            () => (self.release(is_last), notice),
        }
    }

    fn after_build(&mut self, context: &Context, has_code: bool, is_new: bool) -> Job {
        let Context { tuning, settings, now, .. } = *context;
        (self.has_result, self.has_code, self.is_measured) = (true, has_code, self.is_measured && !is_new);
        let (is_alone, keeps) = (settings.scope == Scope::Process, settings.keeps_at_once);
        if !self.is_measured {
            self.next_trial = now + tuning.first_trial;
            (self.may_be_kept, self.in_vain, self.imprecise) = (self.may_be_kept && !is_new, 0, 0);
        }
        match self.watch(now) {
            _ if !has_code && (keeps || !is_alone) => RESTORE,
            _ if self.is_partial && !is_new => self.round(),
            Job::Watch { time, .. } if keeps => Job::Watch { time, adapts: false },
            watch => watch,
        }
    }

    fn after_failure(&mut self, context: &Context, job: Job, failure: Failure) -> (Job, Option<Notice>) {
        match (job, failure) {
            (Job::Attach(_) | Job::Wait(_), _) => (RESTORE, None),
            (Job::Sample | Job::Count { .. } | Job::Build(_), Failure::MemoryCap) if self.has_code => {
                self.adapts = false;
                (Job::Resume, Some(Notice::Capped))
            }
            // Code that has lost stays out for its whole time, however often taking it out has to be tried.
            (Job::RollBack(_), Failure::Asleep | Failure::Loading | Failure::Passing) => {
                self.roll_back = Some(job);
                (Job::Wait(context.tuning.retry), None)
            }
            _ if context.settings.scope == Scope::Family && self.restarts == MOST_RESTARTS => (RESTORE, None),
            (_, Failure::Asleep | Failure::Loading | Failure::Passing) => {
                self.restarts = self.restarts.saturating_add(1);
                (Job::Wait(context.tuning.retry), Some(Notice::Restarting))
            }
            _ => (RESTORE, None),
        }
    }

    fn release(&self, keep: bool) -> Job {
        Job::Release { keep: keep && self.has_code && self.may_be_kept }
    }

    fn round(&self) -> Job {
        match self.source {
            Source::Counting => Job::Sample,
            Source::Profile => Job::Build(Source::Profile),
        }
    }

    fn watch(&self, now: Time) -> Job {
        let time: Option<Duration> = self.has_code.then(|| self.next_trial.saturating_sub(now));
        Job::Watch { time, adapts: self.adapts }
    }
}
