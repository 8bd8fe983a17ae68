//! The state machine: events go in, and each process's next job comes out.

use crate::build::Build;
use crate::member::{Holding, Member};
use crate::protocol::{Action, Event, Job, Pid, Settings, Time};
use crate::state::State;
use crate::tuning::Tuning;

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
    state: State,
}

impl Policy {
    pub fn new(tuning: Tuning, settings: Settings) -> Self {
        Self { state: State::new(tuning, settings) }
    }

    pub fn step(&mut self, now: Time, event: Event) -> Vec<Action> {
        let state = &mut self.state;
        state.now = now;
        let decides = matches!(event, Event::Tick | Event::Done { .. });
        state.take_in(event);
        if decides {
            state.find_crowds();
            state.steer_pilots();
            state.start_jobs();
            state.inspect();
        }
        std::mem::take(&mut state.actions)
    }

    /// Whether no job is running, and none is wanted but by members in which it has been failing.
    pub fn is_settled(&self) -> bool {
        let has_room = self.state.room() > 0;
        let is_busy = |member: &Member| member.job.is_some_and(|running| running.job != Job::Inspect);
        let wants = |member| self.state.wanted(member, has_room).is_some_and(|job| !member.has_failed_at(job));
        !self.state.members.values().any(|member| is_busy(member) || wants(member))
    }

    /// Whether the process is known to hold nothing of ours, and is not about to.
    pub fn is_clean(&self, pid: Pid) -> bool {
        self.state.members.get(&pid).is_some_and(|member| member.holding == Holding::Nothing && member.job.is_none())
    }

    /// Whether some build's code has had a trial, whatever came of it.
    pub fn has_verdict(&self) -> bool {
        self.state.builds.values().any(|build| build.is_measured || !build.after_loss.is_over(self.state.now))
    }

    /// Whether some build of a family has code that may be left behind.
    pub fn has_code_to_keep(&self) -> bool {
        self.state.builds.values().any(|build| build.may_be_kept && build.may_be_changed(self.state.now))
    }

    pub fn has_build(&self, build: &str) -> bool {
        self.state.builds.contains_key(build)
    }

    pub fn is_leaving(&self) -> bool {
        self.state.leaving.is_some()
    }

    pub fn standing(&self, pid: Pid) -> Option<Standing> {
        let member = self.state.members.get(&pid)?;
        let build = self.state.builds.get(&member.build)?;
        Some(match member.holding {
            Holding::Pilot => Standing::Profiling,
            Holding::Code(_) => Standing::Optimized,
            _ if build.is_blocked => Standing::Blocked,
            _ if !build.after_loss.is_over(self.state.now) => Standing::RolledBack,
            _ if member.is_refused => Standing::Refused,
            _ => Standing::Waiting,
        })
    }
}

impl State {
    fn take_in(&mut self, event: Event) {
        let mut change = |pid: Pid, change: &dyn Fn(&mut Member)| self.members.get_mut(&pid).map_or((), change);
        match event {
            Event::Tick => {}
            Event::ModeChanged { pid, mode } => change(pid, &|member| member.mode = mode),
            Event::Measured { pid, load, works_in_forks, is_parent } => {
                change(pid, &|member| member.measure(load, is_parent, works_in_forks));
            }
            Event::LibrariesChanged { pid } => change(pid, &|member| member.has_new_libraries = true),
            Event::Computing { pid } => {
                let now = Some(self.now);
                change(pid, &|member| member.job.iter_mut().for_each(|running| running.computed = now));
            }
            Event::Configured(settings) => {
                self.settings = settings;
                self.members.values_mut().for_each(|member| member.is_refused = false);
                self.members.values_mut().for_each(Member::forget_failures);
            }
            Event::BuildFound { build, has_profile } => {
                self.builds.entry(build).or_insert_with(|| Build::new(&self.tuning, has_profile));
            }
            Event::Blocked { build, is_blocked } => {
                self.builds.entry(build).and_modify(|build| build.is_blocked = is_blocked);
            }
            Event::BuildUnused { build } => {
                let is_used = self.members.values().any(|member| member.build == build);
                self.builds.retain(|id, known| *id != build || is_used || !known.after_loss.is_over(self.now));
            }
            Event::Restarted { build } => {
                self.builds.entry(build).and_modify(|build| (build.is_measured, build.is_inspected) = (false, false));
            }
            Event::Found { pid, build, mode, age } => {
                self.pilots.remove(&pid);
                self.members.insert(pid, Member::new(&self.tuning, build, mode, (self.now, age)));
            }
            Event::Gone { pid } => _ = (self.members.remove(&pid), self.pilots.remove(&pid)),
            Event::Done { pid, result } => match self.members.get_mut(&pid).and_then(|member| member.job.take()) {
                Some(running) if self.pilots.contains_key(&pid) => self.finish_as_pilot(pid, running.job, result),
                Some(running) => self.finish_as_member(pid, running, result),
                None => {}
            },
            Event::Leave { keep } => {
                self.leaving = Some(keep);
                self.members.values_mut().for_each(Member::forget_failures);
            }
        }
    }
}
