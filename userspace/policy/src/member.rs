//! What the policy knows of one process.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::protocol::{BuildKey, Failure, Job, Mode, Notice, Time};
use crate::tuning::Tuning;

/// A process that uses this share of a CPU is worth sampling.
pub const BUSY: f64 = 0.02;
/// A parent that uses less does little but fork.
pub const WORKING_PARENT: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holding {
    /// Anything that it inherited, or that an earlier controller left.
    Unknown,
    Nothing,
    /// Whatever a job that failed has left. It must go before anything else is done.
    Remains,
    /// It is a pilot, with code of its own.
    Pilot,
    /// Its build's code, of this generation.
    Code(u64),
}

#[derive(Debug)]
pub(crate) struct Member {
    pub build: BuildKey,
    pub mode: Mode,
    pub holding: Holding,
    pub job: Option<Running>,
    /// When it was found, and how old it was then.
    pub found: (Time, Duration),
    pub load: f64,
    pub is_parent: bool,
    pub works_in_forks: bool,
    /// These are apart, so that a process which cannot be optimized is still restored at once.
    pub changing: Attempts,
    pub restoring: Attempts,
    pub is_refused: bool,
    pub may_adopt: bool,
    /// It has been given code in place, so newer code takes no shared pages from it.
    pub has_had_copy: bool,
    pub has_new_libraries: bool,
    /// Its build's code misses much of what it runs.
    pub is_ill_served: bool,
    /// At its latest inspection, whatever code it had then.
    pub was_poorly_served: bool,
    pub inspected: Option<Time>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Running {
    pub job: Job,
    pub since: Time,
    /// When it was last known to want a CPU.
    pub computed: Option<Time>,
    /// That of its build when it began.
    pub generation: u64,
    pub is_cancelled: bool,
}

/// How one kind of job has fared in a member.
#[derive(Clone, Debug)]
pub(crate) struct Attempts {
    pub retry: Backoff,
    /// Why the last one failed.
    pub failure: Option<Failure>,
}

impl Attempts {
    pub fn succeed(&mut self) {
        self.retry.reset();
        self.failure = None;
    }
}

impl Member {
    pub fn new(tuning: &Tuning, build: BuildKey, mode: Mode, found: (Time, Duration)) -> Self {
        let retry = Backoff::new(tuning.retry / 20, tuning.first_back_off.max(tuning.retry));
        let attempts = Attempts { retry, failure: None };
        Self {
            build,
            mode,
            holding: Holding::Unknown,
            job: None,
            found,
            load: 0.0,
            is_parent: false,
            works_in_forks: false,
            changing: attempts.clone(),
            restoring: attempts,
            is_refused: false,
            may_adopt: true,
            has_had_copy: false,
            has_new_libraries: false,
            is_ill_served: false,
            was_poorly_served: false,
            inspected: None,
        }
    }

    pub fn age(&self, now: Time) -> Duration {
        now.saturating_sub(self.found.0).saturating_add(self.found.1)
    }

    pub fn is_changed(&self) -> bool {
        matches!(self.holding, Holding::Pilot | Holding::Code(_) | Holding::Remains)
            || self.job.is_some_and(|running| matches!(running.job, Job::Install | Job::Adopt))
    }

    /// Whether its children's work is likely to be the real one, and is not seen with its own.
    pub fn leaves_work_to_children(&self) -> bool {
        self.is_parent && !self.works_in_forks
    }

    /// Once such a parent has code, sampling or counting it would only slow its children.
    pub fn is_mere_parent(&self) -> bool {
        self.leaves_work_to_children() && self.is_changed() && self.load < WORKING_PARENT
    }

    pub fn measure(&mut self, load: f64, is_parent: bool, works_in_forks: bool) {
        let has_woken = load >= BUSY || (is_parent || works_in_forks) && !self.is_parent;
        (self.load, self.is_parent, self.works_in_forks) = (load, is_parent || works_in_forks, works_in_forks);
        for attempts in [&mut self.changing, &mut self.restoring] {
            if has_woken && attempts.failure == Some(Failure::Asleep) {
                attempts.retry.end_by(Time::ZERO);
            }
        }
    }

    pub fn attempts(&self, job: Job) -> &Attempts {
        if job == Job::Restore { &self.restoring } else { &self.changing }
    }

    pub fn has_failed_at(&self, job: Job) -> bool {
        self.attempts(job).failure.is_some()
    }

    pub fn forget_failures(&mut self) {
        self.changing.succeed();
        self.restoring.succeed();
    }

    /// Returns what there is to say about it.
    pub fn fail(&mut self, tuning: &Tuning, now: Time, job: Job, failure: Failure) -> Option<Notice> {
        if failure == Failure::Cancelled {
            return None;
        }
        // The engine can only report an end while the member has no job.
        if failure == Failure::Gone {
            for attempts in [&mut self.changing, &mut self.restoring] {
                attempts.retry.begin(now);
                attempts.failure = Some(failure);
            }
            return None;
        }
        let attempts = if job == Job::Restore { &mut self.restoring } else { &mut self.changing };
        let waits = attempts.retry.begin(now);
        // It takes a moment to load libraries, and there is nothing to say about that.
        if failure == Failure::Loading && waits < tuning.retry * 3 {
            return None;
        }
        // Each try costs milliseconds, and a sleeper gains nothing from code until it works or forks.
        if (job, failure) == (Job::Install, Failure::Asleep) && waits >= tuning.retry * 30 && !self.is_parent {
            attempts.retry.suspend();
        }
        attempts.failure = Some(failure);
        match failure {
            Failure::Gone | Failure::Cancelled | Failure::Asleep => None,
            Failure::Loading | Failure::Passing => Some(Notice::Failed),
            Failure::MemoryCap | Failure::Lasting => {
                (!std::mem::replace(&mut self.is_refused, true)).then_some(Notice::Refused)
            }
        }
    }
}
