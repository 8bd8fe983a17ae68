//! The state machine: every process and build, and the job that each process should have next.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::build::Build;
use crate::member::{BUSY, Holding, Member, Running};
use crate::pilot::{Context, Pilot};
use crate::protocol::{Action, Event, Failure, Job, Mode, Notice, Outcome, Pid, Scope, Settings, Source, Time};
use crate::tuning::Tuning;

/// Counting a large program takes a CPU and a few hundred megabytes.
const MOST_PILOTS: usize = 2;
/// How many members are worked on at once. A job that has taken `SLOW_JOB` may be waiting for a process that is frozen
/// or stuck, and makes room for another.
const MOST_JOBS: usize = 2;
const SLOW_JOB: Duration = Duration::from_millis(100);
/// Installs also wait for one another's code, so even slow ones are limited.
const MOST_INSTALLS: usize = 32;

/// Where a process stands, for people to see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Waiting,
    Profiling,
    Optimized,
    RolledBack,
    Refused,
    Blocked,
}

pub struct Policy {
    tuning: Tuning,
    settings: Settings,
    members: BTreeMap<Pid, Member>,
    builds: BTreeMap<String, Build>,
    /// Whether the code is to be kept, once it is time to leave.
    leaving: Option<bool>,
    last_inspection: Option<Time>,
    now: Time,
    actions: Vec<Action>,
}

impl Policy {
    pub fn new(tuning: Tuning, settings: Settings) -> Self {
        let (members, builds, leaving, last_inspection, now, actions) = Default::default();
        Self { tuning, settings, members, builds, leaving, last_inspection, now, actions }
    }

    pub fn step(&mut self, now: Time, event: Event) -> Vec<Action> {
        self.now = now;
        let decides = matches!(event, Event::Tick | Event::Done { .. });
        self.take_in(event);
        if decides {
            self.recall_pilots();
            self.start_pilots();
            self.start_jobs();
            self.inspect();
        }
        std::mem::take(&mut self.actions)
    }

    /// Whether no job is running, and none is wanted but by members that have been failing.
    pub fn is_settled(&self) -> bool {
        let has_room = self.room() > 0;
        let is_busy = |member: &Member| member.job.is_some_and(|running| running.job != Job::Inspect);
        let wants = |member: &Member| member.failure.is_none() && self.wanted(member, has_room).is_some();
        !self.members.values().any(|member| is_busy(member) || wants(member))
    }

    /// Whether the process is known to hold nothing of ours, and is not about to.
    pub fn is_clean(&self, pid: Pid) -> bool {
        self.members.get(&pid).is_some_and(|member| member.holding == Holding::Nothing && member.job.is_none())
    }

    pub fn has_build(&self, build: &str) -> bool {
        self.builds.contains_key(build)
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    pub fn standing(&self, pid: Pid) -> Option<Standing> {
        let member = self.members.get(&pid)?;
        let build = self.builds.get(&member.build)?;
        Some(match member.holding {
            Holding::Pilot => Standing::Profiling,
            Holding::Code(_) => Standing::Optimized,
            _ if build.is_blocked => Standing::Blocked,
            _ if !build.after_loss.is_over(self.now) => Standing::RolledBack,
            _ if member.is_refused => Standing::Refused,
            _ => Standing::Waiting,
        })
    }

    fn take_in(&mut self, event: Event) {
        let mut change = |pid: Pid, change: &dyn Fn(&mut Member)| self.members.get_mut(&pid).map_or((), change);
        match event {
            Event::Tick => {}
            Event::ModeChanged { pid, mode } => change(pid, &|member| member.mode = mode),
            Event::Measured { pid, load, is_parent } => change(pid, &|member| member.measure(load, is_parent)),
            Event::LibrariesChanged { pid } => change(pid, &|member| member.has_new_libraries = true),
            Event::Configured(settings) => {
                self.settings = settings;
                self.members.values_mut().for_each(|member| member.is_refused = false);
                self.retry_all();
            }
            Event::BuildFound { build, has_profile } => {
                self.builds.entry(build).or_insert_with(|| Build::new(&self.tuning, self.now, has_profile));
            }
            Event::Blocked { build, is_blocked } => {
                self.builds.entry(build).and_modify(|build| build.is_blocked = is_blocked);
            }
            Event::BuildUnused { build } => {
                let is_used = self.members.values().any(|member| member.build == build);
                self.builds.retain(|id, known| *id != build || is_used || !known.after_loss.is_over(self.now));
            }
            Event::Found { pid, build, mode, age } => {
                self.members.insert(pid, Member::new(&self.tuning, build, mode, (self.now, age)));
            }
            Event::Gone { pid } => _ = self.members.remove(&pid),
            Event::Done { pid, result } => self.finish(pid, result),
            Event::Leave { keep } => {
                self.leaving = Some(keep);
                self.retry_all();
            }
        }
    }

    fn retry_all(&mut self) {
        self.members.values_mut().for_each(|member| member.retry.reset());
    }

    fn start(&mut self, pid: Pid, job: Job) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let generation = self.builds.get(&member.build).map_or(0, |build| build.generation);
        member.job = Some(Running { job, since: self.now, generation, is_cancelled: false });
        self.actions.push(Action::Start(pid, job));
    }

    fn cancel(&mut self, pid: Pid) {
        let running = self.members.get_mut(&pid).and_then(|member| member.job.as_mut());
        if running.is_some_and(|running| !std::mem::replace(&mut running.is_cancelled, true)) {
            self.actions.push(Action::Cancel(pid));
        }
    }

    fn finish(&mut self, pid: Pid, result: Result<Outcome, Failure>) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let (Some(running), Some(build)) = (member.job.take(), self.builds.get_mut(&member.build)) else { return };
        if member.holding == Holding::Pilot {
            return self.finish_as_pilot(pid, running.job, result);
        }
        match (running.job, result) {
            (Job::Inspect, Ok(Outcome::Inspected { is_ill_served: Some(is_ill_served) })) => {
                member.is_ill_served = is_ill_served;
                build.is_inspected |= running.generation == build.generation;
            }
            (Job::Inspect, _) | (Job::Recheck, Ok(_)) => {}
            (Job::Adopt, Ok(Outcome::Adopted(true))) | (Job::Install, Ok(_)) => {
                (member.holding, member.failure) = (Holding::Code(running.generation), None);
                member.retry.reset();
            }
            (Job::Adopt, _) => member.may_adopt = false,
            (_, Ok(_)) => member.holding = Holding::Nothing,
            (_, Err(failure)) => {
                (member.holding, member.may_adopt) = (Holding::Unknown, false);
                let notice = member.fail(&self.tuning, self.now, failure);
                // What it has must go at once, whatever becomes of its next install.
                if running.job == Job::Recheck {
                    member.retry.reset();
                }
                self.actions.extend(notice.map(|notice| Action::Announce(pid, notice)));
            }
        }
    }

    fn finish_as_pilot(&mut self, pid: Pid, job: Job, result: Result<Outcome, Failure>) {
        let (tuning, settings, now) = (&self.tuning, &self.settings, self.now);
        let Some(member) = self.members.get_mut(&pid) else { return };
        let Some(build) = self.builds.get_mut(&member.build) else { return };
        let Some(mut pilot) = build.pilot.take() else { return };
        if let Job::Release { keep } = job {
            if pilot.has_result { &mut build.after_success } else { &mut build.after_failure }.begin(now);
            member.holding = match result {
                Ok(_) if keep => Holding::Code(build.generation),
                Ok(_) => Holding::Nothing,
                Err(_) => Holding::Unknown,
            };
            member.may_adopt = false;
            if settings.scope == Scope::Process {
                self.leaving = Some(keep && result.is_ok());
            }
            return;
        }
        let (next, notice) =
            pilot.next(Context { tuning, settings, now, after_loss: &mut build.after_loss }, job, result);
        let notice = match (result, next) {
            (Err(failure), Job::Release { .. }) => member.fail(tuning, now, failure),
            _ => notice,
        };
        match (result, notice) {
            (Ok(Outcome::Built { learned: true, .. }), _) => build.change_profile(true),
            (_, Some(Notice::Measured(_))) => build.is_measured = true,
            (_, Some(Notice::RolledBack { .. })) if settings.scope == Scope::Family => {
                build.change_profile(settings.has_given_profile);
                self.actions.push(Action::DropProfile { build: member.build.clone() });
            }
            _ => {}
        }
        build.pilot = Some(pilot);
        self.actions.extend(notice.map(|notice| Action::Announce(pid, notice)));
        self.start(pid, next);
    }

    /// How many more processes may be changed.
    fn room(&self) -> usize {
        self.settings.max_processes.saturating_sub(self.members.values().filter(|member| member.is_changed()).count())
    }

    /// The members that could serve as pilots, if their builds had none. The best is first.
    fn candidates(&self) -> Vec<(Pid, Source)> {
        let has_room = self.room() > 0;
let source = |build: &Build, member| build.pilot_source(&self.tuning, &self.settings, self.now, member);
let members = self.members.iter().filter(|(_, member)| has_room || member.is_changed());
        let mut found: Vec<(f64, Pid, Source)> = Vec::new();
        for (&pid, member) in members.filter(|_| self.leaving.is_none()) {
            // A parent would pass its instrumented code on, and its children's work is usually the real one.
            let merit = member.load * if member.is_parent { 0.1 } else { 1.0 };
            found.extend(self.builds.get(&member.build).and_then(|b| source(b, member)).map(|it| (merit, pid, it)));
        }
        found.sort_by(|a, b| b.0.total_cmp(&a.0));
        found.into_iter().map(|(_, pid, source)| (pid, source)).collect()
    }

    fn pilots(&self) -> usize {
        self.builds.values().filter(|build| build.pilot.is_some()).count()
    }

    fn recall_pilots(&mut self) {
        let (now, is_alone, is_full) = (self.now, self.settings.scope == Scope::Process, self.pilots() >= MOST_PILOTS);
        let waiting = self.candidates();
        let mut recalled = Vec::new();
        for (id, build) in &mut self.builds {
            let may_be_changed = build.may_be_changed(now);
            let Some(pilot) = build.pilot.as_mut().filter(|pilot| pilot.recall.is_none()) else { continue };
            let Some(member) = self.members.get(&pilot.pid) else { continue };
            if member.load >= BUSY / 2.0 {
                pilot.last_busy = now;
            }
            let is_rival = |(pid, _): &(Pid, Source)| is_full || self.members[pid].build == *id;
            let is_in_the_way = now > pilot.last_busy + self.tuning.pilot_patience && waiting.iter().any(is_rival);
            let is_unwanted = !is_alone && (is_in_the_way || member.mode != pilot.mode || !may_be_changed);
            if self.leaving.is_some() || is_unwanted {
                pilot.recall = Some(is_alone && self.leaving == Some(true));
                recalled.push(pilot.pid);
            }
        }
        recalled.into_iter().for_each(|pid| self.cancel(pid));
    }

    fn start_pilots(&mut self) {
        let now = self.now;
        let waiting = self.candidates();
        for (pid, source) in waiting {
            let is_allowed = self.pilots() < MOST_PILOTS && (self.room() > 0 || self.members[&pid].is_changed());
            let Some(member) = self.members.get_mut(&pid).filter(|member| member.job.is_none()) else { continue };
            if let Some(build) = self.builds.get_mut(&member.build).filter(|build| is_allowed && build.pilot.is_none())
            {
                build.pilot = Some(Pilot::new(pid, member.mode, source, now));
                (member.holding, member.is_ill_served) = (Holding::Pilot, false);
                self.start(pid, Job::Attach(source));
            }
        }
    }

    /// The job that brings a member nearer to what it should have: its build's latest code, or its own.
    fn wanted(&self, member: &Member, has_room: bool) -> Option<Job> {
        let build = self.builds.get(&member.build)?;
        let is_wanted = member.mode == Mode::Optimize && !member.is_refused && self.leaving != Some(false);
        let is_wanted = is_wanted && build.has_profile && build.may_be_changed(self.now);
        match member.holding {
            Holding::Pilot => None,
            Holding::Code(_) if self.settings.scope == Scope::Process => None,
            Holding::Code(generation) if is_wanted && generation != build.generation => Some(Job::Install),
            Holding::Code(_) if is_wanted => member.has_new_libraries.then_some(Job::Recheck),
            Holding::Unknown if is_wanted && member.may_adopt => Some(Job::Adopt),
            _ if is_wanted && has_room && self.settings.scope == Scope::Family => Some(Job::Install),
            Holding::Nothing => None,
            _ => Some(Job::Restore),
        }
    }

    fn start_jobs(&mut self) {
        let (now, mut room) = (self.now, self.room());
        let running = || self.members.values().filter(|m| m.holding != Holding::Pilot).filter_map(|member| member.job);
        let mut fresh = running().filter(|it| it.job != Job::Inspect && now < it.since + SLOW_JOB).count();
        let mut installs = running().filter(|running| running.job == Job::Install).count();
        let ready = self.members.iter().filter(|(_, member)| member.retry.is_over(now));
        // Restoring is urgent. Parents come next, since what they have spreads. Among the rest the busiest gain most.
        let rank = |(&pid, member): (&Pid, &Member)| {
            let is_optional = self.wanted(member, room > 0)? == Job::Install;
            Some((is_optional, !member.is_parent, Reverse((member.load * 100.0) as u32), Reverse(member.age(now)), pid))
        };
        let mut ranked: Vec<_> = ready.filter_map(rank).collect();
        ranked.sort_unstable();
        for (.., pid) in ranked {
            let member = &self.members[&pid];
            match (member.job.map(|running| running.job), self.wanted(member, room > 0)) {
                (Some(Job::Inspect), _) => self.cancel(pid),
                (None, Some(job)) if fresh < MOST_JOBS && (job != Job::Install || installs < MOST_INSTALLS) => {
                    (fresh, installs) = (fresh + 1, installs + usize::from(job == Job::Install));
                    room = room.saturating_sub(usize::from(job == Job::Install && !member.is_changed()));
                    self.members.entry(pid).and_modify(|member| member.has_new_libraries = false);
                    self.start(pid, job);
                }
                _ => {}
            }
        }
    }

    /// Samples one busy member at a time.
    fn inspect(&mut self) {
        let is_inspected = |member: &Member| member.job.is_some_and(|running| running.job == Job::Inspect);
        if let Some((&pid, _)) = self.members.iter().find(|(_, member)| is_inspected(member)) {
            return if self.leaving.is_some() { self.cancel(pid) };
        }
        let rested = |rest: Duration| self.last_inspection.is_none_or(|at| self.now >= at + rest);
        let is_due = |(_, member): &(&Pid, &Member)| {
            let Some(build) = self.builds.get(&member.build) else { return false };
            let is_fit = member.holding == Holding::Code(build.generation) && member.load >= BUSY;
            let is_free = member.job.is_none() && self.wanted(member, true).is_none() && self.leaving.is_none();
            let rest = if build.is_inspected { self.tuning.inspection_rest } else { self.tuning.load_period };
            is_fit && is_free && !member.is_mere_parent() && rested(rest)
        };
        if let Some((&pid, _)) = self.members.iter().filter(is_due).min_by_key(|(_, member)| member.inspected) {
            self.last_inspection = Some(self.now);
            self.members.entry(pid).and_modify(|member| member.inspected = self.last_inspection);
            self.start(pid, Job::Inspect);
        }
    }
}
