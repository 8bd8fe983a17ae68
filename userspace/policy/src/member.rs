//! What the policy knows of one process.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::protocol::{Failure, Job, Mode, Notice, Time};
use crate::tuning::Tuning;

/// A process that uses this share of a CPU is worth sampling.
pub(crate) const BUSY: f64 = 0.02;
/// A parent that uses less does little but fork.
const WORKING_PARENT: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holding {
    /// Anything that it inherited, or that an earlier controller left.
    Unknown,
    Nothing,
    /// It is a pilot, with code of its own.
    Pilot,
    /// Its build's code, of this generation.
    Code(u64),
}

#[derive(Debug)]
pub(crate) struct Member {
    pub build: String,
    pub mode: Mode,
    pub holding: Holding,
    pub job: Option<Running>,
    /// When it was found, and how old it was then.
    pub found: (Time, Duration),
    pub load: f64,
    pub is_parent: bool,
    pub retry: Backoff,
    /// Why its last job failed.
    pub failure: Option<Failure>,
    pub is_refused: bool,
    pub may_adopt: bool,
    pub has_new_libraries: bool,
    /// Its build's code misses much of what it runs.
    pub is_ill_served: bool,
    pub inspected: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Running {
    pub job: Job,
    pub since: Time,
    /// That of its build when it began.
    pub generation: u64,
    pub is_cancelled: bool,
}

impl Member {
    pub fn new(tuning: &Tuning, build: String, mode: Mode, found: (Time, Duration)) -> Self {
        Self {
            build,
            mode,
            holding: Holding::Unknown,
            job: None,
            found,
            load: 0.0,
            is_parent: false,
            retry: Backoff::new(tuning.retry / 20, tuning.first_back_off.max(tuning.retry)),
            failure: None,
            is_refused: false,
            may_adopt: true,
            has_new_libraries: false,
            is_ill_served: false,
            inspected: None,
        }
    }

    pub fn age(&self, now: Time) -> Duration {
        now.saturating_sub(self.found.0) + self.found.1
    }

    pub fn is_changed(&self) -> bool {
        matches!(self.holding, Holding::Pilot | Holding::Code(_))
            || self.job.is_some_and(|running| running.job == Job::Install)
    }

    /// Once such a parent has code, sampling or counting it would only slow its children.
    pub fn is_mere_parent(&self) -> bool {
        self.is_parent && self.is_changed() && self.load < WORKING_PARENT
    }

    pub fn measure(&mut self, load: f64, is_parent: bool) {
        (self.load, self.is_parent) = (load, is_parent);
        if load >= BUSY && self.failure == Some(Failure::Asleep) {
            self.retry.reset();
        }
    }

    /// Returns what there is to say about it.
    pub fn fail(&mut self, tuning: &Tuning, now: Time, failure: Failure) -> Option<Notice> {
        if failure == Failure::Cancelled {
            return None;
        }
        let waits = self.retry.begin(now);
        // It takes a moment to load libraries, and there is nothing to say about that.
        if failure == Failure::Loading && waits < tuning.retry * 3 {
            return None;
        }
        self.failure = Some(failure);
        match failure {
            Failure::Gone | Failure::Cancelled | Failure::Asleep => None,
            Failure::Loading | Failure::Passing => Some(Notice::Failed),
            Failure::MemoryCap | Failure::Lasting => {
                self.is_refused = true;
                Some(Notice::Refused)
            }
        }
    }
}
