//! Running a trial: the optimized code goes off and on in short windows, and the program's progress in each is read.

use std::time::{Duration, Instant};

use reopt_policy::{BUSY, Haste, Outcome, Pair, Rigour, Slice, Trial, Verdict};

use super::session::Session;
use crate::counting::profiler::Counts;
use crate::error::{Error, Result};
use crate::inspect::status::Phase;
use crate::optimizing::meter::Meter;
use crate::optimizing::metric::Metric;
use crate::patching::{pacing, restore};

#[derive(Default)]
pub(super) struct Trials {
    /// Until it fails.
    pub metric_command: Option<String>,
    pub meter: Meter,
    /// Counts from which no meter has been built yet, with the time and the process's CPU time at the end of their round.
    pub unmetered: Option<(Vec<Counts>, Instant, Duration)>,
    /// The latest trial with this meter, if the code stood.
    pub latest: Option<Trial>,
}

/// Why a window has no slices.
enum Broken {
    MovedOn,
    TooIdle,
    CommandFailed,
}

type Window = std::result::Result<Vec<Slice>, Broken>;

impl Trials {
    /// Ends with the code on, unless it loses or this fails.
    pub fn run(&mut self, session: &mut Session, rigour: Rigour, adapts: bool) -> Result<Outcome> {
        session.target.purse.haste = Haste::Urgent;
        if self.metric_command.is_none()
            && let Some(outcome) = wait_for_work(session, rigour, adapts)?
        {
            return Ok(outcome);
        }
        session.enter(Phase::Measuring);
        let outcome = loop {
            if self.metric_command.is_none() && !self.put_in_meter(session)? {
                return Ok(Outcome::Tried(Verdict::Unmeasured));
            }
            let trial = Trial::new(&session.options.tuning, session.target.now(), rigour);
            let mut trial = self.latest.take().into_iter().fold(trial, Trial::after);
            match self.alternate(session, &mut trial, adapts)? {
                Ok(Verdict::Stands(speedup))
                    if session.options.least_speedup.is_some_and(|it| speedup.estimate < it) =>
                {
                    session.note("its speed-up is less than the rule's min_speedup".into());
                    break Outcome::Tried(Verdict::Loses(speedup));
                }
                Ok(verdict) => {
                    self.latest = matches!(verdict, Verdict::Stands(_)).then_some(trial);
                    break Outcome::Tried(verdict);
                }
                Err(Broken::MovedOn) => break Outcome::MovedOn,
                Err(Broken::TooIdle) => break Outcome::Tried(Verdict::Unmeasured),
                Err(Broken::CommandFailed) => self.metric_command = None,
            }
        };
        self.meter.take_out(&mut session.target)?;
        if let Outcome::Tried(verdict @ (Verdict::Stands(speedup) | Verdict::Loses(speedup))) = outcome {
            session.set_speedup(Some(speedup));
            session.has_lost = matches!(verdict, Verdict::Loses(_));
            if adapts && session.prefetches.give_up_unless_gain(&mut session.layouts, speedup) {
                session.note("the prefetches show no clear gain, so the next code has none".into());
                session.has_bad_guess = true;
            }
        }
        switch(session, !session.has_lost)?;
        if session.has_lost {
            session.display.profile.withdrawn("slower");
            session.display.summary.rollbacks += 1;
        }
        session.enter(if session.has_lost { Phase::RolledBack } else { Phase::Optimized });
        Ok(outcome)
    }

    /// False if there is nothing to count.
    fn put_in_meter(&mut self, session: &mut Session) -> Result<bool> {
        let Session { target, layouts, prefetches, .. } = session;
        if let Some((counts, at, cpu_time)) = self.unmetered.take() {
            let parallelism = target.process.work_time()?.saturating_sub(cpu_time).div_duration_f64(at.elapsed());
            self.meter = match Meter::build(target, layouts, &counts, parallelism, prefetches.are_in_use()) {
                Err(Error::MemoryCap | Error::NearLimit(_)) => Meter::default(),
                other => other?,
            };
        }
        if self.meter.is_empty() {
            switch(session, true).map(|()| false)
        } else {
            self.meter.put_in(target).map(|()| true)
        }
    }

    fn alternate(
        &self,
        session: &mut Session,
        trial: &mut Trial,
        adapts: bool,
    ) -> Result<std::result::Result<Verdict, Broken>> {
        loop {
            let (mut pair, mut off) = (Pair::default(), Duration::ZERO);
            for (is_on, slices) in [(false, &mut pair.off), (true, &mut pair.on)] {
                let began = Instant::now();
                match self.window(session, trial, is_on, adapts)? {
                    Ok(found) => *slices = found,
                    Err(why) => return Ok(Err(why)),
                }
                off = if is_on { off } else { began.elapsed() };
            }
            if let Some(verdict) = trial.add(session.target.now(), pair) {
                return Ok(Ok(verdict));
            }
            session.target.purse.haste = trial.haste();
            let (began, rest) = (Instant::now(), trial.rest(off));
            while began.elapsed() < rest || !session.target.purse.allows() {
                let left = rest.saturating_sub(began.elapsed());
                session.observe(left.min(session.options.tuning.watch_tick).max(pacing::POLL), adapts)?;
                if adapts && session.wants_round() {
                    return Ok(Err(Broken::MovedOn));
                }
            }
            trial.excuse(began.elapsed());
        }
    }

    /// Lasts until the process has used its CPU time.
    fn window(&self, session: &mut Session, trial: &mut Trial, is_on: bool, adapts: bool) -> Result<Window> {
        let (began, tuning) = (Instant::now(), session.options.tuning);
        switch(session, is_on)?;
        trial.excuse(began.elapsed());
        if let Some(command) = &self.metric_command {
            return command_window(session, command, adapts);
        }
        let (mut slices, mut left, mut warm_up) =
            (Vec::new(), trial.next_window().as_secs_f64(), tuning.trial_warm_up.as_secs_f64());
        let mut before = self.meter.read(&session.target.process)?;
        while left > 0.0 {
            let samples = session.observe(tuning.trial_slice, adapts)?;
            if adapts && session.wants_round() {
                return Ok(Err(Broken::MovedOn));
            }
            if trial.is_hopeless(session.target.now()) {
                return Ok(Err(Broken::TooIdle));
            }
            let now = self.meter.read(&session.target.process)?;
            let slice = now.since(&std::mem::replace(&mut before, now.clone()));
            if !is_on && samples.iter().filter(|sample| session.layouts.contains(sample.ip)).count() * 4 > samples.len()
            {
                // A frame has returned into a loop that makes no calls.
                restore::move_out_of_retired(&mut session.target)?;
            } else if warm_up > 0.0 {
                warm_up -= slice.seconds;
            } else {
                left -= slice.seconds;
                slices.push(slice);
            }
        }
        Ok(Ok(slices))
    }
}

/// `None` as soon as the process is seen not to be idle. Until then its code stays on, with no counters in it.
fn wait_for_work(session: &mut Session, rigour: Rigour, adapts: bool) -> Result<Option<Outcome>> {
    let (tuning, is_patient) = (session.options.tuning, rigour == Rigour::Final && session.options.wait);
    loop {
        let (began, before) = (Instant::now(), session.target.process.work_time()?);
        while began.elapsed() < tuning.idle_time {
            session
                .observe(began.elapsed().clamp(tuning.trial_slice.min(tuning.watch_tick), tuning.watch_tick), adapts)?;
            if adapts && session.wants_round() {
                return Ok(Some(Outcome::MovedOn));
            }
            if session.target.process.work_time()?.saturating_sub(before) >= tuning.idle_time.mul_f64(BUSY) {
                return Ok(None);
            }
        }
        if !is_patient {
            return Ok(Some(Outcome::Tried(Verdict::Idle)));
        }
    }
}

fn switch(session: &mut Session, on: bool) -> Result<()> {
    match (session.layouts.is_on(), on) {
        (false, true) => session.layouts.switch_on(&mut session.target, |_| None)?,
        (true, false) => session.layouts.switch_off(&mut session.target)?,
        _ => return Ok(()),
    }
    session.watch.take_samples();
    Ok(())
}

fn command_window(session: &mut Session, command: &str, adapts: bool) -> Result<Window> {
    let slice = session.options.tuning.trial_slice;
    session.observe(slice, adapts)?;
    let mut metric = Metric::start(command);
    loop {
        session.observe(slice, adapts)?;
        match metric.as_mut().map_err(|why| why.clone()).and_then(Metric::poll) {
            Ok(Some(_)) if adapts && session.wants_round() => return Ok(Err(Broken::MovedOn)),
            Ok(Some(figure)) => return Ok(Ok(vec![Slice { seconds: 1.0, counts: vec![figure] }])),
            Ok(None) => {}
            Err(why) => {
                session.note(format!("the metric command {why}; using progress counters instead"));
                return Ok(Err(Broken::CommandFailed));
            }
        }
    }
}
