//! Watching optimized code, and judging it, until it is time for another round.

use std::time::{Duration, Instant};

use reopt_process::Sample;

use super::Run;
use crate::pace::Pace;
use crate::status::Phase;
use crate::{Progress, Result, Speedup, benefit, guesses, rigging};

pub(super) const TICK: Duration = Duration::from_millis(250);
/// How often to look for libraries that have come or gone.
const REFRESH_TIME: Duration = Duration::from_secs(2);
/// From installing new traces to their first trial, and from one trial to the next.
const FIRST_TRIAL: Duration = Duration::from_millis(250);
const NEXT_TRIAL: Duration = Duration::from_secs(600);
/// A trial costs half the gain while it lasts, and a warm start is often of a program that will not run for long.
const FIRST_WARM_TRIAL: Duration = Duration::from_secs(30);
/// A trial whose estimate is below this is followed by another at once, which costs nothing if it is right.
const DOUBTFUL: f64 = 0.97;
const MOST_TRIALS: usize = 4;
/// How long the traces stay out after losing. It grows fourfold with each loss in a row.
const FIRST_BACK_OFF: Duration = Duration::from_secs(60);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(24 * 3600);

impl Run<'_> {
    fn guesses_fail(&mut self) -> Result<bool> {
        let failing = self.guesses.judge(&self.subject, &mut self.published, self.traces.guesses())?;
        for guess in &failing {
            self.traces.discredit(guess);
            let (reason, place) = (guesses::reason(guess.kind), self.subject.modules.describe(guess.site));
            (self.report)(Progress::Note(format!(
                "the guess about a {reason} in {} keeps failing",
                place.escape_debug()
            )));
        }
        Ok(!failing.is_empty())
    }

    /// Watches until the program has moved on, or until traces that lost are due another chance.
    pub(super) fn settle(&mut self) -> Result<()> {
        let pace = self.subject.tracee.pace;
        if self.summary.speedup.is_none() {
            let wait = if self.options.profile.is_some() { FIRST_WARM_TRIAL } else { FIRST_TRIAL };
            self.next_trial = Instant::now() + pace.time(wait);
        }
        self.enter(Phase::Optimized);
        while !self.wants_round() {
            self.observe(TICK)?;
            if Instant::now() >= self.next_trial && self.traces.functions() > 0 && !rigging::skips_trials() {
                self.enter(Phase::Measuring);
                if let Some(loss) = self.judge()? {
                    return self.roll_back(loss);
                }
                self.enter(Phase::Optimized);
                self.next_trial = Instant::now() + NEXT_TRIAL;
            }
        }
        self.has_moved_on = true;
        self.published.withdrawn("phase change");
        (self.report)(Progress::NewPhase);
        Ok(())
    }

    /// One verdict, for a run that then leaves whatever it is.
    pub(super) fn try_once(&mut self) -> Result<()> {
        if self.traces.functions() > 0 && !rigging::skips_trials() {
            self.observe(FIRST_TRIAL)?;
            self.enter(Phase::Measuring);
            if let Some(speedup) = self.judge()? {
                (self.report)(Progress::RolledBack { speedup, retry_after: None });
            }
        }
        Ok(())
    }

    pub(super) fn wants_round(&self) -> bool {
        !self.is_capped && (self.has_bad_guess || self.phases.wants_round())
    }

    /// Waits for up to `time`, keeping track of phases and libraries. Returns the samples.
    pub(super) fn observe(&mut self, time: Duration) -> Result<Vec<Sample>> {
        self.watch.nap(&mut self.subject, time)?;
        let samples = self.watch.take_samples();
        if self.traces.is_on() {
            self.phases.note(&self.subject, &self.traces, &samples);
            self.show_samples(&samples);
            self.has_bad_guess |= !self.is_capped && self.guesses_fail()?;
        }
        let triggers = &mut self.watch.triggers;
        triggers.hot.retain(|&site| self.watch.sampler.is_none() && self.phases.note_trigger(&self.traces, site));
        if self.refreshed.elapsed() > REFRESH_TIME {
            self.subject.refresh(|range| self.traces.has_copies_in(range))?;
            self.refreshed = Instant::now();
        }
        Ok(samples)
    }

    /// Returns the speed-up if the traces lose.
    fn judge(&mut self) -> Result<Option<Speedup>> {
        let had_command = self.metric_command.is_some();
        let Some((speedup, loses)) = self.measure()? else {
            if had_command && self.metric_command.is_none() {
                return self.judge();
            }
            if !self.wants_round() && self.summary.speedup.is_none() && self.subject.tracee.pace == Pace::Normal {
                (self.report)(Progress::Unmeasured);
            }
            return Ok(None);
        };
        self.summary.speedup = Some(speedup);
        if !loses {
            self.back_off = Duration::ZERO;
            (self.report)(Progress::Measured(speedup));
        }
        Ok(loses.then_some(speedup))
    }

    /// Runs trials for as long as each looks bad. Also returns whether the traces lose beyond doubt: in two trials or
    /// more, and with an interval over all of them that excludes a draw.
    fn measure(&mut self) -> Result<Option<(Speedup, bool)>> {
        let mut all = Vec::new();
        for trials in 1..=MOST_TRIALS {
            let Some(mut pairs) = self.trial()? else { return Ok(None) };
            let looks_bad = benefit::estimate(&pairs).is_some_and(|found| found.estimate < DOUBTFUL);
            all.append(&mut pairs);
            let Some(speedup) = benefit::estimate(&all) else { break };
            let loses = looks_bad && trials > 1 && speedup.is_loss();
            if loses || !looks_bad || trials == MOST_TRIALS {
                return Ok(Some((speedup, loses)));
            }
        }
        Ok(None)
    }

    fn roll_back(&mut self, speedup: Speedup) -> Result<()> {
        self.has_lost = true;
        self.published.withdrawn("slower");
        self.traces.switch_off(&mut self.subject)?;
        self.back_off = (self.back_off * 4).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
        self.summary.rollbacks += 1;
        self.enter(Phase::RolledBack);
        (self.report)(Progress::RolledBack { speedup, retry_after: (!self.is_capped).then_some(self.back_off) });
        self.watch.sample_at(&self.subject, 0)?;
        let began = Instant::now();
        while self.is_capped || began.elapsed() < self.back_off {
            self.watch.nap(&mut self.subject, TICK * 4)?;
            self.watch.triggers.hot.clear();
        }
        Ok(())
    }
}
