//! Waiting, while the two feeds of hotness keep running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reopt_process::{Events, ProcessError, Sample, Wake};

use crate::counting::sampling::Sampling;
use crate::counting::triggers::Triggers;
use crate::error::{Error, Result};
use crate::patching::libraries;
use crate::patching::target::Target;

/// What a step of a round takes at least, on a CPU that it shares with the process.
const LONG_WORK: Duration = Duration::from_millis(500);

pub(crate) struct Watch {
    pub events: Arc<Events>,
    deadline: Option<Instant>,
    pub sampler: Option<Sampling>,
    pub triggers: Triggers,
    /// Taken but not yet used.
    pub samples: Vec<Sample>,
}

impl Watch {
    pub fn new(events: impl Into<Arc<Events>>, duration: Option<Duration>) -> Self {
        let deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
        let (sampler, triggers, samples) = Default::default();
        Self { events: events.into(), deadline, sampler, triggers, samples }
    }

    /// Starts the time allowed anew.
    pub fn end_after(&mut self, duration: Option<Duration>) {
        self.deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
    }

    /// Zero stops sampling.
    pub fn sample_at(&mut self, target: &Target, frequency: u64) -> Result<()> {
        if self.sampler.as_ref().map_or(0, |sampler| sampler.frequency) != frequency {
            self.sampler = None;
            self.sampler = (frequency > 0).then(|| Sampling::start(&target.process, frequency)).transpose()?;
        }
        self.limit_sampling(frequency);
        Ok(())
    }

    pub fn limit_sampling(&mut self, rate: u64) {
        self.sampler.iter_mut().for_each(|sampler| sampler.limit(rate));
    }

    /// For before work in which no samples are taken.
    pub fn rest(&mut self) {
        self.sampler.iter_mut().for_each(|sampler| sampler.rest(LONG_WORK));
    }

    /// Waits for up to `time`; less if a trigger fires. Fails with `Quit` when it is time to leave.
    pub fn nap(&mut self, target: &mut Target, time: Duration) -> Result<()> {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let (began, time) = (Instant::now(), time.min(left.unwrap_or(time)));
        let wait = |time: Duration| self.events.wait(&target.process, &self.triggers.descriptors(), time);
        self.sampler.iter_mut().for_each(|sampler| sampler.slice(&target.process, time, |time| _ = wait(time)));
        let wake = wait(time.saturating_sub(began.elapsed()));
        self.samples.extend(self.sampler.iter_mut().flat_map(Sampling::drain));
        target.settle();
        target.purse.pay_for_halt(self.sampler.as_mut().map(Sampling::take_cost).unwrap_or_default());
        if wake == Wake::TargetExited || !target.process.is_alive() {
            return Err(ProcessError::Gone.into());
        }
        if wake == Wake::Quit || self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Error::Quit);
        }
        libraries::watch(target)?;
        self.triggers.service(target)
    }

    pub fn take_samples(&mut self) -> Vec<Sample> {
        self.samples.extend(self.sampler.iter_mut().flat_map(Sampling::drain));
        std::mem::take(&mut self.samples)
    }
}
