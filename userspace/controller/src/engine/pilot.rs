//! The jobs of a pilot: the one process of a build that is sampled, counted, optimized and tried.

mod round;
mod session;
mod tidy;
mod trial;

use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_policy::{Failure, Job, Outcome, Scope, Source};
use reopt_process::Events;
use reopt_profile::Profile;

use self::round::Rounds;
use self::session::Session;
use self::tidy::Tidier;
use self::trial::Trials;
use super::jobs::MemberJob;
use super::shared::Variant;
use crate::account::Purse;
use crate::counting::triggers::Triggers;
use crate::error::{Error, Result};
use crate::inspect::status::Phase;
use crate::optimizing::warm;
use crate::options::Options;
use crate::patching::target::Target;
use crate::report::{Ending, Progress, Summary};
use crate::stored::kit::Kit;

pub(super) struct Pilot {
    session: Session,
    rounds: Rounds,
    trials: Trials,
    tidier: Tidier,
}

impl Pilot {
    /// With a profile in `options`, nothing will be counted. In a family, its siblings are to get what it makes.
    pub fn attach(
        member: &mut MemberJob,
        scope: Scope,
        options: Arc<Options>,
        events: Arc<Events>,
        report: Box<dyn Fn(Progress)>,
    ) -> Result<Self> {
        let (pid, shares) = (member.facts.pid, scope == Scope::Family);
        let mut target = Target::open_unpatched(pid, options.limits, options.tuning)?;
        if member.works_in_forks {
            target.process.follow_forks()?;
            target.swapper.is_for_forks = true;
        }
        if shares && options.store_for_code().is_some() {
            Kit::leave_margins(&mut target);
        }
        target.purse = Purse::new(member.account.clone(), Arc::clone(&events), Some(&target.process));
        target.journal.ensure_writable()?;
        target.modules.select(&options.selection).into_iter().for_each(|warning| report(Progress::Note(warning)));
        target.remote.patience = options.tuning.idle_time;
        target.cache.check_limits(&target.process, &target.modules)?;
        if let Some(profile) = &options.profile {
            let main = target.modules.iter().find(|module| module.is_main);
            warm::check_build(profile, pid, &main.map(|module| module.build_id()).unwrap_or_default())?;
        }
        let trials = Trials { metric_command: options.metric_command.clone(), ..Trials::default() };
        let (rounds, mut session) = (Rounds::new(&target), Session::new(target, options, events, report)?);
        (session.inherited, session.layouts.shares) = (member.code.take(), shares);
        if session.options.profile.is_none() {
            start_feeds(&mut session)?;
        }
        Ok(Self { session, rounds, trials, tidier: Tidier::default() })
    }

    /// The code that it has just made.
    pub fn take_variant(&mut self) -> Option<Variant> {
        self.session.layouts.shared.take().map(|draft| Variant::of(&self.session.target, draft))
    }

    pub fn run(&mut self, job: Job) -> Result<Outcome> {
        let outcome = self.dispatch(job);
        match &outcome {
            Ok(Outcome::Built { .. }) if job != Job::Resume => {
                self.trials.latest = None;
                let used = self.session.target.process.work_time().unwrap_or_default();
                self.trials.unmetered = Some((std::mem::take(&mut self.rounds.counts), Instant::now(), used));
            }
            Ok(Outcome::MovedOn) => {
                self.trials.latest = None;
                self.session.display.profile.withdrawn("phase change");
                self.session.set_speedup(None);
                self.rounds.start_over();
            }
            Err(error) if matches!(error.failure(), Failure::Asleep | Failure::Loading | Failure::Passing) => {
                self.session.display.profile.interrupted(error);
                self.rounds.must_withdraw = true;
            }
            _ => {}
        }
        outcome
    }

    fn dispatch(&mut self, job: Job) -> Result<Outcome> {
        let Self { session, rounds, trials, tidier } = self;
        if matches!(job, Job::Sample | Job::Build(Source::Profile) | Job::RollBack(_)) {
            trials.meter.take_out(&mut session.target)?;
        }
        match (job, session.options.profile.clone()) {
            (Job::Sample, _) => rounds.sample(session)?,
            (Job::Count { is_thorough }, _) => rounds.count(session, is_thorough)?,
            (Job::Build(_), Some(profile)) => return rounds.build_from(session, &profile),
            (Job::Build(_) | Job::Publish, _) => return rounds.build(session, job != Job::Publish),
            (Job::Resume, _) => return rounds.resume(session),
            (Job::Watch { time, adapts }, _) => {
                return watch(session, time, adapts, |session| tidier.step(session, rounds, &trials.meter));
            }
            (Job::Trial { rigour, adapts }, _) => return trials.run(session, rigour, adapts),
            (Job::RollBack(time), _) => {
                rounds.switch_off(session)?;
                rounds.start_over();
                if !std::mem::replace(&mut session.has_lost, true) {
                    session.display.profile.withdrawn("not measured");
                    session.enter(Phase::RolledBack);
                }
                if time.is_none_or(|time| time >= session.options.tuning.copy_life) {
                    rounds.wanted_copy(&mut session.target, Duration::ZERO)?;
                }
                session.target.release_spares();
                session.watch.sample_at(&session.target, 0)?;
                wait(session, time)?;
            }
            (Job::Wait(time), _) => wait(session, Some(time))?,
            _ => {}
        }
        Ok(Outcome::Finished)
    }

    /// What it has counted, once there is something.
    pub fn profile(&self) -> Option<&Profile> {
        Some(self.session.display.profile.profile()).filter(|profile| profile.duration.is_some())
    }

    /// The summary holds whether or not the process could be restored.
    pub fn release(mut self, keep: bool) -> (Summary, Result<()>) {
        let session = &mut self.session;
        if session.layouts.is_on() {
            session.phases.note(&session.target, &session.layouts, &session.watch.take_samples());
        }
        // The last few failures are lost if the process is.
        let _ = session.guesses.read(&session.target, &mut session.display.profile, session.layouts.guesses());
        (session.watch.sampler, session.watch.triggers) = (None, Triggers::default());
        let is_kept = keep && self.put_back();
        let (profile, session) = (self.profile().cloned(), &mut self.session);
        session.target.remote.patience = Duration::ZERO;
        // Memory that cannot be given back now keeps nothing from being restored.
        let _ = self.tidier.finish(session, &mut self.rounds, &self.trials.meter);
        let restored = if is_kept { Ok(()) } else { self.rounds.restore(&mut session.target) };
        let _ = restored.is_ok().then(|| self.rounds.discard_copy(&mut session.target));
        let (ending, outcome) = match restored {
            _ if !session.target.process.is_alive() => (Ending::TargetGone, Ok(())),
            Ok(()) if is_kept => (Ending::Kept, Ok(())),
            outcome => (Ending::Restored, outcome),
        };
        match (ending, &outcome) {
            (Ending::TargetGone, _) => session.target.journal.clear(),
            (Ending::Kept, _) => {
                session.target.release_spares();
                session.enter(Phase::Kept);
                session.display.status.leave(Phase::Kept);
            }
            (Ending::Restored, Err(_)) => session.display.status.leave(Phase::Abandoned),
            (Ending::Restored, Ok(())) => {}
        }
        session.target.settle();
        let (speedup, cpu_seconds_saved) = (session.speedup, session.saved_seconds());
        let Session { target, display, .. } = session;
        if ending == Ending::Kept || outcome.is_err() {
            display.perf_map.keep();
        }
        let summary = Summary {
            ending,
            speedup: speedup.map(|(speedup, _)| speedup),
            speedup_age: speedup.and_then(|(_, at)| at.elapsed().ok()),
            cpu_seconds_saved,
            profile,
            share_in_cache: session.phases.share_in_cache(),
            evictions: session.layouts.evictions,
            deoptimizations: session.guesses.totals(),
            memory_added: target.cache.peak_bytes,
            pauses: target.remote.catcher.stops.count,
            longest_pause: target.remote.catcher.stops.longest,
            skipped: target.describe_skipped(display.samples),
            ..std::mem::take(&mut display.summary)
        };
        (summary, outcome)
    }

    /// For leaving in the middle of a round or a trial. Returns whether there is optimized code, and it is on.
    fn put_back(&mut self) -> bool {
        let Self { session, rounds, trials, .. } = self;
        if session.has_lost || trials.meter.take_out(&mut session.target).is_err() {
            return false;
        }
        // A round may have left gates and taps.
        rounds.forget_stale_copies(session).is_ok()
            && session.layouts.functions() > 0
            && rounds.switch_on(session).is_ok()
    }
}

/// Starts the samples and the triggers.
fn start_feeds(session: &mut Session) -> Result<()> {
    let Session { target, watch, options, .. } = session;
    watch.sample_at(target, options.frequency)?;
    let (pid, problem);
    (pid, (watch.triggers, problem)) = (target.process.pid(), Triggers::attach(target, options.trigger_threshold));
    if watch.sampler.is_none() && !watch.triggers.is_active() {
        let cause = problem.unwrap_or_else(|| "it has no llvm_first_trigger".into());
        return Err(Error::Unsupported { pid, why: format!("sampling is off, and {cause}") });
    }
    let (name, threads) = (target.process.name(), target.process.threads()?.len());
    let clock = watch.sampler.as_ref().map(|sampler| sampler.clock.name());
    session.say(Progress::Attached { pid, name, threads, clock });
    problem.into_iter().for_each(|why| session.note(format!("not using the program's triggers, only samples: {why}")));
    Ok(())
}

/// The rest of `time`, but no more than `most`. `None` once it is up.
fn left(began: Instant, time: Option<Duration>, most: Duration) -> Option<Duration> {
    time.map_or(Some(most), |time| time.checked_sub(began.elapsed()).map(|left| left.min(most)))
}

fn watch(
    session: &mut Session,
    time: Option<Duration>,
    adapts: bool,
    mut tidy: impl FnMut(&mut Session) -> Result<()>,
) -> Result<Outcome> {
    session.enter(Phase::Optimized);
    let began = Instant::now();
    loop {
        tidy(session)?;
        if adapts && session.wants_round() {
            return Ok(Outcome::MovedOn);
        }
        if adapts && session.phases.has_strayed(session.target.now(), &session.layouts, session.speedup.map(|it| it.0))
        {
            return Ok(Outcome::Strayed);
        }
        let Some(left) = left(began, time, session.options.tuning.watch_tick) else { return Ok(Outcome::Finished) };
        session.observe(left, adapts)?;
    }
}

fn wait(session: &mut Session, time: Option<Duration>) -> Result<()> {
    let began = Instant::now();
    while let Some(left) = left(began, time, session.options.tuning.watch_tick * 4) {
        session.watch.nap(&mut session.target, left)?;
        session.watch.triggers.hot.clear();
    }
    Ok(())
}
