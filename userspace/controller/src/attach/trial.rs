//! A trial: the traces go on and off in short windows, and the program's speed in the two is compared.

use std::time::{Duration, Instant};

use super::Run;
use crate::benefit::{self, MIN_PAIRS, Meter, Metric, Pair, Slice};
use crate::pace::Pace;
use crate::{Error, Progress, Result};

/// A trial takes this long, unless it is clear sooner or has too few windows.
const TRIAL_TIME: Duration = Duration::from_secs(5);
/// In a program's first phase it may go on until the target has used this much CPU time since the round began,
const ROUND_AND_TRIAL: Duration = Duration::from_secs(9);
/// but for no longer than this.
const LONG_TRIAL_TIME: Duration = Duration::from_secs(15);
/// A program that has not filled enough windows by then is nearly idle.
const LONGEST_TRIAL: Duration = Duration::from_secs(30);
const MOST_PAIRS: usize = 120;
const SLICE_TIME: Duration = Duration::from_millis(10);
/// The CPU time after a switch that is not counted, while frames change sides and the processor's caches fill.
const WARM_UP: Duration = Duration::from_millis(6);
/// The CPU time of each window in turn. They differ so as to keep step with no cycle in the program.
const WINDOW_MILLISECONDS: [u64; 7] = [40, 61, 47, 33, 56, 38, 51];
/// A trial may end early after each this many pairs,
const CHECK_PAIRS: usize = 8;
/// if the interval is this narrow, or lies wholly below this.
const NARROW: f64 = 0.03;
const CLEAR_LOSS: f64 = 0.9;
/// A program that moves on must not spend its phases on trial. There the interval is checked after every `MIN_PAIRS`,
/// and this share of the gain will do.
const ROUGH: f64 = 0.25;

impl Run<'_> {
    /// Starts and ends with the traces on, unless it fails. `None` if the program gave too little to go by or has moved
    /// on, or if the metric command has failed.
    pub(super) fn trial(&mut self) -> Result<Option<Vec<Pair>>> {
        if self.metric_command.is_none() {
            self.prepare_meter()?;
            if self.meter.is_empty() {
                return Ok(None);
            }
            self.meter.put_in(&mut self.subject)?;
        }
        let pairs = self.alternate()?;
        self.meter.take_out(&mut self.subject)?;
        self.switch(true).map(|()| pairs)
    }

    fn prepare_meter(&mut self) -> Result<()> {
        let Some((counts, at, cpu_time)) = self.unmetered.take() else { return Ok(()) };
        let parallelism =
            self.subject.tracee.target.cpu_time()?.saturating_sub(cpu_time).div_duration_f64(at.elapsed());
        self.meter = match Meter::build(&mut self.subject, &mut self.traces, &counts, parallelism) {
            Err(Error::MemoryCap) => Meter::default(),
            other => other?,
        };
        Ok(())
    }

    fn alternate(&mut self) -> Result<Option<Vec<Pair>>> {
        let (began, pace, mut pairs) = (Instant::now(), self.subject.tracee.pace, Vec::new());
        let mut lengths = WINDOW_MILLISECONDS.into_iter().cycle().map(|ms| pace.time(Duration::from_millis(ms)));
        while pairs.len() < MIN_PAIRS || (self.has_time_since(began)? && pairs.len() < MOST_PAIRS) {
            let mut pair = Pair::default();
            for ((is_on, slices), length) in
                [(false, &mut pair.off), (true, &mut pair.on)].into_iter().zip(&mut lengths)
            {
                let Some(found) = self.window(is_on, length, began + LONGEST_TRIAL)? else { return Ok(None) };
                *slices = found;
            }
            pairs.push(pair);
            if pace == Pace::Hurried {
                // Windows this short say nothing.
                return Ok(None);
            }
            let check_pairs = if self.has_moved_on { MIN_PAIRS } else { CHECK_PAIRS };
            if pairs.len() % check_pairs == 0
                && let Some(found) = benefit::estimate(&pairs)
                && let rough = if self.has_moved_on { (found.estimate - 1.0) * ROUGH } else { 0.0 }
                && (found.high - found.low < NARROW.max(rough) || found.high < CLEAR_LOSS)
            {
                break;
            }
        }
        Ok(Some(pairs))
    }

    fn has_time_since(&self, began: Instant) -> Result<bool> {
        let (lasted, used) =
            (began.elapsed(), self.subject.tracee.target.cpu_time()?.saturating_sub(self.cpu_at_round));
        let may_go_on = !self.has_moved_on && lasted < LONG_TRIAL_TIME && used < ROUND_AND_TRIAL;
        Ok(lasted < self.subject.tracee.pace.time(TRIAL_TIME) || may_go_on)
    }

    fn switch(&mut self, on: bool) -> Result<()> {
        match (self.traces.is_on(), on) {
            (false, true) => self.traces.switch_on(&mut self.subject, &self.survey.profiler)?,
            (true, false) => self.traces.switch_off(&mut self.subject)?,
            _ => return Ok(()),
        }
        self.watch.take_samples();
        Ok(())
    }

    /// Lasts until the target has used `length` of CPU time, and for long enough that the pauses of switching stay
    /// within the allowed overhead.
    fn window(&mut self, is_on: bool, length: Duration, give_up: Instant) -> Result<Option<Vec<Slice>>> {
        let (began, paused) = (Instant::now(), self.subject.tracee.total_pause);
        self.switch(is_on)?;
        let earliest_end = began + (self.subject.tracee.total_pause - paused).div_f64(self.options.limits.overhead);
        if let Some(command) = self.metric_command {
            return self.command_window(command, earliest_end);
        }
        let (mut slices, mut counted) = (Vec::new(), 0.0);
        let mut warm_up = self.subject.tracee.pace.time(WARM_UP).as_secs_f64();
        let mut before = self.meter.read(&self.subject.tracee.target)?;
        while counted < length.as_secs_f64() || Instant::now() < earliest_end {
            let samples = self.observe(SLICE_TIME)?;
            if Instant::now() > give_up || self.wants_round() {
                return Ok(None);
            }
            let now = self.meter.read(&self.subject.tracee.target)?;
            let slice = now.since(&before);
            before = now;
            if !is_on && samples.iter().filter(|sample| self.traces.contains(sample.ip)).count() * 4 > samples.len() {
                // A frame has returned into a loop that makes no calls.
                self.subject.move_out_of_retired()?;
            } else if warm_up > 0.0 {
                warm_up -= slice.seconds;
            } else {
                counted += slice.seconds;
                slices.push(slice);
            }
        }
        Ok(Some(slices))
    }

    fn command_window(&mut self, command: &str, earliest_end: Instant) -> Result<Option<Vec<Slice>>> {
        self.observe(SLICE_TIME)?;
        let mut metric = Metric::start(command);
        loop {
            self.observe(SLICE_TIME)?;
            match metric.as_mut().map_err(|why| why.clone()).and_then(Metric::poll) {
                Ok(Some(figure)) if Instant::now() >= earliest_end => {
                    return Ok((!self.wants_round()).then(|| vec![Slice { seconds: 1.0, counts: vec![figure] }]));
                }
                Ok(_) => {}
                Err(why) => {
                    (self.report)(Progress::Note(format!("the metric command {why}; using progress counters instead")));
                    self.metric_command = None;
                    return Ok(None);
                }
            }
        }
    }
}
