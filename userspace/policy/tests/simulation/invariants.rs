//! What must hold in every simulation. It is judged from the model world, not from what the policy believes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reopt_policy::{Action, Failure, Job, Mode, Notice, Pid, Scope, Time};

use crate::engine::Engine;
use crate::world::{Code, Health, Process, adds_code, secs};

/// The longest wait before a job that has failed is tried again.
const LONGEST_RETRY: f64 = 60.0;
const MOST_JOBS_A_SECOND: usize = 20;

#[derive(Default)]
pub struct Invariants {
    records: BTreeMap<Pid, Record>,
    /// The builds that have had four processes which take turns. Their members may wait for a trial.
    crowds: BTreeSet<usize>,
    /// The time between ticks for which the deadlines were set.
    tick: Duration,
}

#[derive(Default)]
struct Record {
    /// The second of its latest job, and how many it has had in that.
    jobs: (u64, usize),
    restore_by: Option<Time>,
    install_by: Option<Time>,
    /// Until when failures excuse each of those.
    restore_excuse: Time,
    install_excuse: Time,
    /// An install has found it asleep, and it has neither worked nor forked since.
    is_sleeper: bool,
}

fn is_off_limits(engine: &Engine, process: &Process) -> bool {
    let program = &engine.programs[process.build];
    program.is_blocked || engine.now < program.out_until || process.mode == Mode::Off || engine.leaving == Some(false)
}

fn is_changed(process: &Process) -> bool {
    process.is_pilot || process.is_known_changed || process.job.is_some_and(|running| running.job == Job::Install)
}

impl Invariants {
    pub fn note_failure(&mut self, now: Time, pid: Pid, job: Job, failure: Failure) {
        let record = self.records.entry(pid).or_default();
        record.is_sleeper |= (job, failure) == (Job::Install, Failure::Asleep);
        record.install_excuse = now + secs(LONGEST_RETRY);
        if job == Job::Restore {
            record.restore_excuse = record.install_excuse;
        }
    }

    pub fn check_action(&mut self, engine: &Engine, action: &Action) {
        let now = engine.now;
        match *action {
            Action::Start(pid, job) => self.check_start(engine, pid, job),
            Action::Cancel(pid) => assert!(engine.processes[&pid].job.is_some(), "{now:?}: {pid} has no job to cancel"),
            Action::Announce(pid, Notice::Refused) => {
                assert!(!engine.processes[&pid].is_refused, "{now:?}: {pid} is named twice");
            }
            _ => {}
        }
    }

    fn check_start(&mut self, engine: &Engine, pid: Pid, job: Job) {
        let (now, process) = (engine.now, &engine.processes[&pid]);
        let require = |holds: bool, why: &str| assert!(holds, "{now:?}: {job:?} for {pid}: {why}");
        require(process.job.is_none(), "it has a job");
        let is_for_member =
            matches!(job, Job::Attach(_) | Job::Adopt | Job::Install | Job::Restore | Job::Inspect | Job::Recheck);
        require(is_for_member != process.is_pilot, "that is not for its role");
        if adds_code(job) || job == Job::Adopt {
            require(!is_off_limits(engine, process), "it is off limits");
            require(!process.is_refused, "it was refused");
        }
        match job {
            Job::Build(_) | Job::Install | Job::Adopt => require(process.mode == Mode::Optimize, "it is only profiled"),
            Job::Count { .. } => require(!engine.settings.has_given_profile, "the profile is given"),
            Job::Release { keep: true } => require(process.built_for.is_some() && !process.has_lost, "no good code"),
            Job::Attach(_) => {
                let is_recalled =
                    |it: &Process| it.is_cancelled || it.job.is_some_and(|it| matches!(it.job, Job::Release { .. }));
                let pilots = engine.processes.values().filter(|it| it.is_pilot && !(it.has_hung && is_recalled(it)));
                let builds: Vec<usize> = pilots.map(|pilot| pilot.build).collect();
                require(builds.len() < 2 && !builds.contains(&process.build), "too many pilots");
            }
            _ => {}
        }
        if job == Job::Install {
            require(engine.programs[process.build].has_profile, "there is no profile");
        }
        if matches!(job, Job::Install | Job::Attach(_)) && !is_changed(process) {
            let changed = engine.processes.values().filter(|process| is_changed(process)).count();
            require(changed < engine.settings.max_processes, "there is no room");
        }
        let (second, jobs) = &mut self.records.entry(pid).or_default().jobs;
        (*second, *jobs) = (now.as_secs(), if *second == now.as_secs() { *jobs + 1 } else { 1 });
        require(*jobs <= MOST_JOBS_A_SECOND, "a busy loop");
    }

    /// A process that is well soon has what it should, whatever becomes of the others.
    pub fn check_world(&mut self, engine: &Engine) {
        let (now, is_family) = (engine.now, engine.settings.scope == Scope::Family);
        if std::mem::replace(&mut self.tick, engine.tick) != engine.tick {
            self.records.values_mut().for_each(|record| (record.restore_by, record.install_by) = (None, None));
        }
        let turning = || engine.processes.values().filter(|it| (0.02..0.7).contains(&it.load)).map(|it| it.build);
        self.crowds.extend(turning().filter(|&build| turning().filter(|&other| other == build).nth(3).is_some()));
        // Each other process may be ahead in the queue.
        let queue = secs(0.15) * engine.processes.len() as u32;
        let (soon, later) = (now + secs(3.0) + queue + engine.tick * 3, now + secs(12.0) + queue + engine.tick * 3);
        for (&pid, process) in engine.processes.iter().filter(|_| is_family) {
            let (record, program) = (self.records.entry(pid).or_default(), &engine.programs[process.build]);
            let can_be_restored = matches!(process.health, Health::Well | Health::Unfit(_));
            let is_due = is_off_limits(engine, process) && process.code.is_some() && can_be_restored;
            record.restore_by = (is_due && now >= record.restore_excuse).then(|| record.restore_by.unwrap_or(soon));
            assert!(record.restore_by.is_none_or(|by| now <= by), "{now:?}: {pid} has not been restored");

            let is_open = !is_off_limits(engine, process) && process.mode == Mode::Optimize && !process.is_refused;
            let is_awake = process.load >= 0.02 && process.health != Health::Frozen || process.is_parent;
            record.is_sleeper &= !is_awake;
            let is_excused = now < record.install_excuse || record.is_sleeper;
            let is_able = process.health == Health::Well && !process.is_pilot && !is_excused;
            let lacks_code = program.has_profile && process.code != Some(Code::Shared(program.version));
            let has_room = engine.settings.max_processes == usize::MAX && !self.crowds.contains(&process.build);
            let is_due = is_open && is_able && lacks_code && has_room && engine.leaving.is_none();
            record.install_by = is_due.then(|| record.install_by.unwrap_or(later));
            assert!(record.install_by.is_none_or(|by| now <= by), "{now:?}: {pid} has not got its code");
        }
    }
}
