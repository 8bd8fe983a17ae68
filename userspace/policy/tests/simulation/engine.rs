//! Drives the policy as the engine does, jumping from one event to the next.

use std::collections::BTreeMap;
use std::time::Duration;

use reopt_policy::{Action, Event, Job, Mode, Notice, Pid, Policy, Scope, Settings, Time, Tuning};

use crate::invariants::Invariants;
use crate::world::{Health, MOMENT, Process, Program, Running, duration, secs};

pub const LONE: Settings =
    Settings { scope: Scope::Process, has_given_profile: false, keeps_at_once: false, max_processes: usize::MAX };
pub const FAMILY: Settings = Settings { scope: Scope::Family, ..LONE };

pub struct Engine {
    pub policy: Policy,
    pub settings: Settings,
    pub programs: Vec<Program>,
    pub processes: BTreeMap<Pid, Process>,
    pub now: Time,
    /// The time between ticks. Long, quiet stretches are run with a long one.
    pub tick: Duration,
    pub leaving: Option<bool>,
    pub log: Vec<(Time, Action)>,
    /// Without it, each job takes its longest.
    pub jitter: Option<fastrand::Rng>,
    /// The machine is so busy that each job takes a hundred times as long.
    pub is_starved: bool,
    invariants: Invariants,
    ticked: Time,
    measured: Time,
    last_pid: Pid,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        let (programs, processes, now, leaving, log) = Default::default();
        let (jitter, invariants, ticked, measured, last_pid) = Default::default();
        let (policy, tick) = (Policy::new(Tuning::default(), settings), secs(0.5));
        Self {
            policy,
            settings,
            programs,
            processes,
            now,
            tick,
            leaving,
            log,
            jitter,
            is_starved: false,
            invariants,
            ticked,
            measured,
            last_pid,
        }
    }

    pub fn add_program(&mut self, has_profile: bool) -> usize {
        self.programs.push(Program { has_profile, phases: has_profile.into(), ..Program::default() });
        self.send(Event::BuildFound { build: (self.programs.len() - 1).to_string().into(), has_profile });
        self.programs.len() - 1
    }

    pub fn spawn(&mut self, build: usize, load: f64) -> Pid {
        self.admit(Process { build, load, ..Process::default() })
    }

    pub fn fork(&mut self, parent: Pid, load: f64) -> Pid {
        let parent = self.process(parent);
        parent.is_parent = true;
        let Process { build, mode, phase, code, .. } = *parent;
        self.admit(Process { build, mode, phase, code, load, ..Process::default() })
    }

    fn admit(&mut self, process: Process) -> Pid {
        self.last_pid += 1;
        let (pid, build, mode) = (self.last_pid, process.build.to_string(), process.mode);
        self.processes.insert(pid, process);
        self.send(Event::Found { pid, build: build.into(), mode, age: secs(1.0) });
        pid
    }

    pub fn process(&mut self, pid: Pid) -> &mut Process {
        self.processes.get_mut(&pid).unwrap()
    }

    pub fn set_mode(&mut self, pid: Pid, mode: Mode) {
        self.process(pid).mode = mode;
        self.send(Event::ModeChanged { pid, mode });
    }

    pub fn block(&mut self, build: usize, is_blocked: bool) {
        self.programs[build].is_blocked = is_blocked;
        self.send(Event::Blocked { build: build.to_string().into(), is_blocked });
    }

    pub fn configure(&mut self, settings: Settings) {
        self.settings = settings;
        self.processes.values_mut().for_each(|process| process.is_refused = false);
        self.send(Event::Configured(settings));
    }

    pub fn leave(&mut self, keep: bool) {
        self.leaving = Some(keep);
        self.send(Event::Leave { keep });
    }

    /// Whether the engine would end now.
    pub fn has_left(&self) -> bool {
        let must_be_clean = self.settings.scope == Scope::Family && self.leaving == Some(false);
        let is_clean = || self.processes.keys().all(|&pid| self.policy.is_clean(pid));
        self.policy.is_leaving() && self.policy.is_settled() && (!must_be_clean || is_clean())
    }

    pub fn send(&mut self, event: Event) {
        for action in self.policy.step(self.now, event) {
            let mut invariants = std::mem::take(&mut self.invariants);
            invariants.check_action(self, &action);
            self.invariants = invariants;
            self.perform(&action);
            self.log.push((self.now, action));
        }
    }

    fn perform(&mut self, action: &Action) {
        let now = self.now;
        match *action {
            Action::Start(pid, job) => {
                let is_timed = matches!(job, Job::Watch { .. } | Job::RollBack(_) | Job::Wait(_));
                let share = self.jitter.as_mut().filter(|_| !is_timed).map_or(1.0, |rng| 0.1 + 0.9 * rng.f64());
                let share = if self.is_starved && !is_timed { share * 100.0 } else { share };
                let ends = duration(job).map(|time| now + time.mul_f64(share));
                let version = self.programs[self.processes[&pid].build].version;
                let process = self.process(pid);
                process.job = Some(Running { job, ends, version });
                if let Job::Attach(_) = job {
                    (process.is_pilot, process.has_hung) = (true, false);
                }
            }
            Action::Cancel(pid) => self.process(pid).is_cancelled = true,
            Action::Announce(pid, Notice::Refused) => self.process(pid).is_refused = true,
            Action::Announce(pid, Notice::RolledBack { retry_after, .. }) => {
                self.programs[self.processes[&pid].build].out_until = retry_after.map_or(Time::MAX, |wait| now + wait);
            }
            Action::Announce(..) => {}
            Action::DropProfile { ref build } => {
                let program = &mut self.programs[build.parse::<usize>().unwrap()];
                (program.has_profile, program.version) = (self.settings.has_given_profile, program.version + 1);
                program.phases = program.has_profile.into();
            }
        }
    }

    pub fn run(&mut self, seconds: f64) {
        self.run_until(seconds, |_| false);
    }

    /// Returns whether the goal was reached in time.
    pub fn run_until(&mut self, seconds: f64, goal: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + secs(seconds);
        while !goal(self) {
            let ends = self.processes.iter().filter_map(|(&pid, process)| Some((process.next_end(self.now)?, pid)));
            let tick = self.now.max(self.ticked + self.tick);
            match ends.min() {
                Some((time, pid)) if time < tick && time <= end => self.finish(time.max(self.now + MOMENT), pid),
                _ if tick <= end => self.tick_at(tick),
                _ => {
                    self.now = self.now.max(end);
                    return false;
                }
            }
        }
        true
    }

    fn finish(&mut self, time: Time, pid: Pid) {
        self.now = time;
        let process = self.processes.get_mut(&pid).unwrap();
        let running = process.job.take().unwrap();
        let result = process.finish(running, &mut self.programs[process.build], self.settings.scope == Scope::Process);
        if let Err(failure) = result {
            self.invariants.note_failure(time, pid, running.job, failure);
        }
        self.look_at_workers();
        self.send(Event::Done { pid, result });
    }

    fn look_at_workers(&mut self) {
        let computes = |it: &Process| it.job.is_some() && !it.is_pilot && it.health != Health::Frozen;
        let computing = self.processes.iter().filter(|(_, process)| computes(process));
        computing
            .map(|(&pid, _)| pid)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|pid| self.send(Event::Computing { pid }));
    }

    fn tick_at(&mut self, time: Time) {
        (self.now, self.ticked) = (time, time);
        let (is_due, mut events) = (time >= self.measured + secs(1.0), Vec::new());
        self.measured = if is_due { time } else { self.measured };
        self.processes.retain(|&pid, process| {
            let is_gone = process.health == Health::Dead && process.job.is_none() && !process.is_pilot;
            let is_frozen = process.health == Health::Frozen;
            process.has_hung |= is_frozen;
            let load = if is_frozen { 0.0 } else { process.load };
            let (is_parent, works_in_forks) = (process.is_parent, process.is_parent && pid % 2 == 0 && load > 0.5);
            events.extend(is_due.then_some(Event::Measured { pid, load, works_in_forks, is_parent }));
            events.extend(is_gone.then_some(Event::Gone { pid }));
            !is_gone
        });
        self.look_at_workers();
        events.into_iter().chain([Event::Tick]).for_each(|event| self.send(event));
        let mut invariants = std::mem::take(&mut self.invariants);
        invariants.check_world(self);
        self.invariants = invariants;
    }

    /// When, in seconds, and for whom each such job was started.
    pub fn starts(&self, is_it: impl Fn(Job) -> bool) -> Vec<(f64, Pid)> {
        let start = |(time, action): &(Time, Action)| match *action {
            Action::Start(pid, job) if is_it(job) => Some((time.as_secs_f64(), pid)),
            _ => None,
        };
        self.log.iter().filter_map(start).collect()
    }

    pub fn jobs(&self, pid: Pid) -> Vec<Job> {
        let job = |(_, action): &(Time, Action)| match *action {
            Action::Start(other, job) if other == pid => Some(job),
            _ => None,
        };
        self.log.iter().filter_map(job).collect()
    }

    pub fn notices(&self) -> Vec<Notice> {
        let notice = |(_, action): &(Time, Action)| match *action {
            Action::Announce(_, notice) => Some(notice),
            _ => None,
        };
        self.log.iter().filter_map(notice).collect()
    }

    /// In seconds.
    pub fn back_offs(&self) -> Vec<u64> {
        let wait = |notice| match notice {
            Notice::RolledBack { retry_after, .. } => retry_after.map(|wait| wait.as_secs()),
            _ => None,
        };
        self.notices().into_iter().filter_map(wait).collect()
    }

    pub fn is_doing(&self, pid: Pid, is_it: impl Fn(Job) -> bool) -> bool {
        self.processes[&pid].job.is_some_and(|running| is_it(running.job))
    }

    pub fn with_code(&self) -> usize {
        self.processes.values().filter(|process| process.code.is_some()).count()
    }
}

/// The whole seconds from each start to the next.
pub fn gaps(starts: &[(f64, Pid)]) -> Vec<u64> {
    starts.windows(2).map(|pair| (pair[1].0 - pair[0].0).round() as u64).collect()
}
