//! Giving each member what it should have: its build's latest code, or its own.

use reopt_process::ProcessError;
use rustc_hash::FxHashSet;

use super::member::{Cost, Member, State};
use super::{Family, Happening, Keeper, Mode, has_gone};
use crate::{Error, Progress, Result};

/// Each member's libraries are looked at once in this many rounds.
const LIBRARY_ROUNDS: u64 = 3;

/// In the order of urgency.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Restore,
    Optimize,
}

impl Family {
    pub(super) fn has_room(&self) -> bool {
        self.members.values().filter(|member| member.is_changed()).count() < self.settings.max_processes
    }

    fn job_for(&self, member: &Member, has_room: bool) -> Option<Job> {
        let build = self.builds.get(&member.build)?;
        let is_wanted =
            member.mode == Mode::Optimize && !member.is_refused && build.may_be_changed() && build.profile.is_some();
        match member.state {
            State::Pilot => None,
            State::Optimized { generation, .. } if is_wanted => {
                (generation != build.generation).then_some(Job::Optimize)
            }
            _ if is_wanted && has_room => Some(Job::Optimize),
            State::Clean => None,
            _ => Some(Job::Restore),
        }
    }

    /// Whether some member lacks what it should have, apart from those that have been failing for a while.
    pub(super) fn has_jobs(&self) -> bool {
        let has_room = self.has_room();
        self.members.values().any(|member| member.failure.is_none() && self.job_for(member, has_room).is_some())
    }

    pub(super) fn do_a_job(&mut self, keeper: &mut dyn Keeper) -> bool {
        self.adopt_children();
        let (has_room, parents) = (self.has_room(), self.parents());
        let ready = self.members.values().filter(|member| member.retry.is_over());
        // Parents come first, since what they have spreads. Among the rest the busiest gain most.
        let ranked = ready.filter_map(|member| {
            let (pid, idleness) = (member.facts.pid, -(member.load * 100.0) as i32);
            Some((self.job_for(member, has_room)?, !parents.contains(&pid), idleness, member.facts.start_ticks, pid))
        });
        let Some((job, .., pid)) = ranked.min() else { return false };
        let outcome = match job {
            Job::Restore => self.restore(pid, keeper),
            Job::Optimize => self.optimize(pid, keeper),
        };
        if let Err(error) = outcome {
            self.fail(pid, &error, keeper);
        }
        true
    }

    pub(super) fn parents(&self) -> FxHashSet<i32> {
        self.census.seen.values().filter(|seen| seen.facts.is_fork).map(|seen| seen.facts.parent).collect()
    }

    /// Parents that do little but fork. Once they have code, sampling or counting them would only slow their children.
    pub(super) fn mere_parents(&self) -> FxHashSet<i32> {
        let mut parents = self.parents();
        parents.retain(|pid| self.members.get(pid).is_some_and(|member| member.is_changed() && member.load < 0.7));
        parents
    }

    fn adopt_children(&mut self) {
        let unknown = self.members.values_mut().filter(|member| matches!(member.state, State::Unknown));
        for member in unknown.filter(|member| member.mode == Mode::Optimize && member.retry.is_over()) {
            if let Some(build) = self.builds.get_mut(&member.build).filter(|build| build.may_be_changed())
                && !member.is_refused
                && member.adopt(build)
            {
                member.count_in(build);
                self.census.touch(member.facts.pid, member.facts.start_ticks);
                self.deaths.expect(member);
            }
        }
    }

    pub(super) fn restore(&mut self, pid: i32, keeper: &mut dyn Keeper) -> Result<()> {
        let Some(member) = self.members.get_mut(&pid) else { return Ok(()) };
        let is_foreign = self.census.seen.get(&pid).is_some_and(|seen| seen.touched.is_none());
        let patches = member.restore(&self.settings.options, &mut self.cost)?;
        self.deaths.forget(pid);
        if patches > 0 {
            keeper.hear(member.event(Happening::Restored { patches }));
        }
        if patches > 0 && is_foreign {
            // The children that it has forked have an earlier controller's patches too.
            self.census.touch_with_heirs(pid);
        }
        Ok(())
    }

    fn optimize(&mut self, pid: i32, keeper: &mut dyn Keeper) -> Result<()> {
        self.touch(pid, keeper);
        let Some(member) = self.members.get_mut(&pid) else { return Ok(()) };
        let Some(build) = self.builds.get_mut(&member.build) else { return Ok(()) };
        let mut cost = Cost::default();
        let outcome = member.optimize(build, &self.settings.options, &mut cost);
        self.cost.longest_pause = self.cost.longest_pause.max(cost.longest_pause);
        let (is_emitted, notes) = outcome?;
        self.deaths.expect(member);
        for note in notes.into_iter().filter(|note| build.notes.insert(note.clone())) {
            keeper.hear(member.event(Happening::Progress(Progress::Note(note))));
        }
        member.count_in(build);
        if let State::Optimized { fitting, .. } = &member.state {
            let (functions, bytes) = (fitting.functions, fitting.bytes);
            keeper.hear(member.event(Happening::Optimized { functions, bytes, is_emitted }));
        }
        Ok(())
    }

    pub(super) fn fail(&mut self, pid: i32, error: &Error, keeper: &mut dyn Keeper) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let waited = member.retry.begin();
        if has_gone(error) || !member.target.is_alive() {
            return;
        }
        let is_passing = matches!(
            error,
            Error::Starting
                | Error::ModuleChanged
                | Error::Controlled(_)
                | Error::AlreadyOptimized(_)
                | Error::NotRestored { .. }
                | Error::State { .. }
                | Error::Process(ProcessError::Busy(_) | ProcessError::Traced { .. })
        );
        // It takes a moment to load libraries, and there is nothing to say about that.
        if matches!(error, Error::Starting | Error::ModuleChanged) && waited.as_secs() < 3 {
            return;
        }
        member.is_refused |= !is_passing;
        let text = error.to_string();
        if member.failure.replace(text.clone()).as_ref() != Some(&text) {
            keeper.hear(member.event(if is_passing { Happening::Failed(text) } else { Happening::Refused(text) }));
        }
    }

    /// A library that a member loads may bring an unwinder to hook, or a runtime that rules the member out.
    pub(super) fn check_libraries(&mut self, keeper: &mut dyn Keeper) {
        let mut failed = Vec::new();
        for member in self.members.values_mut().filter(|member| matches!(member.state, State::Optimized { .. })) {
            if (member.facts.pid as u64 + self.rounds).is_multiple_of(LIBRARY_ROUNDS)
                && std::mem::take(&mut member.has_run)
                && member.target.library_size() != member.code_size
                && let Err(error) = member.meet_libraries(&self.settings.options, &mut self.cost)
            {
                member.release(State::Unknown);
                member.may_adopt = !matches!(error, Error::ModuleChanged);
                failed.push((member.facts.pid, error));
            }
        }
        failed.into_iter().for_each(|(pid, error)| self.fail(pid, &error, keeper));
    }
}
