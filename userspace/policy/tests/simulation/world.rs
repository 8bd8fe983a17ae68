//! Processes and programs, and what each job does to them.

use std::time::Duration;

use reopt_policy::{Failure, Job, Mode, Outcome, Service, Speedup, Time, Verdict};

pub const GAIN: Speedup = Speedup { estimate: 1.4, low: 1.35, high: 1.45 };
pub const LOSS: Speedup = Speedup { estimate: 0.8, low: 0.75, high: 0.85 };
pub const MOMENT: Duration = Duration::from_millis(1);

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// One build.
#[derive(Default)]
pub struct Program {
    pub loses: bool,
    /// Its trials cannot tell a gain from a loss.
    pub is_unclear: bool,
    /// Counting finds nothing in it.
    pub is_barren: bool,
    /// One short round does not count all of it.
    pub is_large: bool,
    pub has_profile: bool,
    /// Goes up with each profile.
    pub version: u64,
    /// The phases that the profile covers, as bits.
    pub phases: u64,
    pub is_blocked: bool,
    /// The end of the back-off that was last announced.
    pub out_until: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Well,
    /// Its jobs hang, whether cancelled or not.
    Frozen,
    /// Every job that touches it fails.
    Failing(Failure),
    /// Every job that adds to it fails.
    Unfit(Failure),
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// Its build's, of this version.
    Shared(u64),
    /// A pilot's, or what a job that failed has left.
    Other,
}

#[derive(Clone, Copy)]
pub struct Running {
    pub job: Job,
    /// If nothing interferes.
    pub ends: Option<Time>,
    /// That of the profile when it began.
    pub version: u64,
}

#[derive(Default)]
pub struct Process {
    pub build: usize,
    pub mode: Mode,
    pub load: f64,
    pub is_parent: bool,
    pub health: Health,
    pub phase: u32,
    /// Counting it again would exceed the memory cap.
    pub is_full: bool,
    pub code: Option<Code>,
    /// It got its code by a job, not by a fork.
    pub is_known_changed: bool,
    pub job: Option<Running>,
    pub is_cancelled: bool,
    pub is_pilot: bool,
    /// As a pilot: the phase that it has optimized code for, whether that has lost, and whether it has been frozen.
    pub built_for: Option<u32>,
    pub has_lost: bool,
    pub is_partial: bool,
    pub has_hung: bool,
    pub is_refused: bool,
}

pub fn adds_code(job: Job) -> bool {
    matches!(job, Job::Attach(_) | Job::Count { .. } | Job::Build(_) | Job::Resume | Job::Trial { .. } | Job::Install)
}

/// The longest that a job takes in a process that is well.
pub fn duration(job: Job) -> Option<Duration> {
    match job {
        Job::Watch { time, .. } | Job::RollBack(time) => time,
        Job::Wait(time) => Some(time),
        Job::Sample | Job::Inspect => Some(secs(0.6)),
        Job::Count { .. } | Job::Build(_) => Some(secs(1.5)),
        Job::Trial { .. } => Some(secs(5.0)),
        Job::Install => Some(secs(0.15)),
        _ => Some(secs(0.01)),
    }
}

impl Process {
    fn failure(&self, job: Job) -> Option<Failure> {
        let has_wait = matches!(
            job,
            Job::Sample | Job::Count { .. } | Job::Watch { .. } | Job::Trial { .. } | Job::RollBack(_) | Job::Wait(_)
        );
        match (self.health, job) {
            (Health::Dead, Job::Release { .. }) => None,
            (Health::Dead, _) => Some(Failure::Gone),
            _ if self.is_cancelled && (has_wait || matches!(job, Job::Install | Job::Inspect)) => {
                Some(Failure::Cancelled)
            }
            (_, Job::Wait(_) | Job::Watch { .. } | Job::Publish) => None,
            (Health::Failing(failure), _) => Some(failure),
            (Health::Unfit(failure), _) if adds_code(job) || job == Job::Recheck => Some(failure),
            (_, Job::Count { .. }) if self.is_full => Some(Failure::MemoryCap),
            _ => None,
        }
    }

    fn has_moved_on(&self, job: Job) -> bool {
        let adapts = matches!(job, Job::Watch { adapts: true, .. } | Job::Trial { adapts: true, .. });
        adapts && self.built_for.is_some_and(|phase| phase != self.phase)
    }

    /// When its job ends, as things stand.
    pub fn next_end(&self, now: Time) -> Option<Time> {
        let running = self.job.filter(|_| self.health != Health::Frozen)?;
        let is_cut_short = self.failure(running.job).is_some() || self.has_moved_on(running.job);
        if is_cut_short { Some(now) } else { running.ends.map(|ends| ends.max(now)) }
    }

    pub fn finish(&mut self, running: Running, program: &mut Program, is_alone: bool) -> Result<Outcome, Failure> {
        let job = running.job;
        if matches!(job, Job::Release { .. }) {
            self.is_pilot = false;
        }
        let failure = self.failure(job);
        self.is_cancelled &= self.is_pilot;
        if let Some(failure) = failure {
            self.code = if job == Job::Install { Some(Code::Other) } else { self.code };
            return Err(failure);
        }
        if self.has_moved_on(job) {
            return Ok(Outcome::MovedOn);
        }
        match job {
            Job::Attach(_) | Job::Restore | Job::Release { keep: false } => {
                (self.code, self.is_known_changed, self.built_for, self.has_lost) = (None, false, None, false);
            }
            Job::Count { is_thorough } => {
                let is_first = self.built_for != Some(self.phase) || self.has_lost;
                (self.code, self.is_partial) = (Some(Code::Other), program.is_large && is_first && !is_thorough);
            }
            Job::Install => (self.code, self.is_known_changed) = (Some(Code::Shared(running.version)), true),
            Job::Build(_) | Job::Resume | Job::Publish => return Ok(self.build(job, program, is_alone)),
            Job::Trial { .. } if self.load == 0.0 => return Ok(Outcome::Tried(Verdict::Idle)),
            Job::Trial { .. } => {
                self.has_lost = program.loses;
                let gain = if program.is_unclear { Speedup { low: 0.9, ..GAIN } } else { GAIN };
                return Ok(Outcome::Tried(if program.loses { Verdict::Loses(LOSS) } else { Verdict::Stands(gain) }));
            }
            Job::Adopt => {
                self.is_known_changed = self.code == Some(Code::Shared(running.version));
                return Ok(Outcome::Adopted(self.is_known_changed));
            }
            Job::Inspect => {
                let service = if program.phases >> self.phase & 1 == 0 { Service::Poor } else { Service::Good };
                return Ok(Outcome::Inspected((self.load > 0.0).then_some(service)));
            }
            _ => {}
        }
        Ok(Outcome::Finished)
    }

    fn build(&mut self, job: Job, program: &mut Program, is_alone: bool) -> Outcome {
        let has_counted = matches!(job, Job::Publish | Job::Build(reopt_policy::Source::Counting));
        let is_novel = !program.has_profile || program.phases >> self.phase & 1 == 0;
        let learned = has_counted && is_novel && !is_alone && !program.is_barren;
        if learned {
            (program.has_profile, program.version) = (true, program.version + 1);
            program.phases |= 1 << self.phase;
        }
        let has_code = job != Job::Publish && !program.is_barren;
        let is_better = has_counted && program.is_large;
        let is_new = has_code && job != Job::Resume && (is_better || self.built_for != Some(self.phase));
        self.is_partial &= has_counted;
        if has_code {
            (self.code, self.built_for, self.has_lost) = (Some(Code::Other), Some(self.phase), false);
        }
        Outcome::Built { has_code, is_new, learned, is_partial: self.is_partial }
    }
}
