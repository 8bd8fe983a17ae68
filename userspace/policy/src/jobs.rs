//! The jobs of members that are no pilots: giving each what it should have, and seeing how well that serves it.

use std::cmp::Reverse;
use std::time::Duration;

use crate::build::Build;
use crate::member::{BUSY, Holding, Member, Running};
use crate::protocol::{Action, Failure, Job, Mode, Outcome, Pid};
use crate::state::State;

/// How many members are worked on at once. A job that has taken `SLOW_JOB` may be waiting for a process that is frozen
/// or stuck, and makes room for another.
const MOST_JOBS: usize = 2;
const SLOW_JOB: Duration = Duration::from_millis(100);
/// A slow restore that wants no CPU makes room for two, up to this many, so that a frozen container does not use up the
/// time to leave.
const MOST_RESTORES: usize = 64;
/// Installs also wait for one another's code, so even slow ones are limited, until they seem to be stuck.
const MOST_INSTALLS: usize = 32;
/// On a busy machine all jobs are slow, and each further one would hold memory and slow the rest. So none starts while this
/// many of its kind have been seen `COMPUTING_LATELY`.
const MOST_COMPUTING: usize = 8;
const COMPUTING_LATELY: Duration = Duration::from_millis(400);

impl State {
    /// Whether the member should have its build's code.
    fn is_to_be_optimized(&self, member: &Member) -> bool {
        let is_open = member.mode == Mode::Optimize && !member.is_refused && self.leaving != Some(false);
        let has_code = |build: &Build| build.has_profile && (self.leaving.is_none() || build.may_be_kept);
        is_open && self.builds.get(&member.build).is_some_and(|it| has_code(it) && it.may_be_changed(self.now))
    }

    /// The job that brings a member nearer to what it should have: its build's latest code, or its own.
    pub fn wanted(&self, member: &Member, has_room: bool) -> Option<Job> {
        let is_wanted = || !self.is_alone() && self.is_to_be_optimized(member);
        let is_held_back = || self.builds.get(&member.build).is_some_and(|build| build.crowd.holds_back(member));
        match member.holding {
            Holding::Pilot => None,
            Holding::Remains => Some(Job::Restore),
            Holding::Code(_) if self.is_alone() && self.leaving == Some(true) => None,
            Holding::Code(generation) if is_wanted() => {
                match generation == self.builds.get(&member.build)?.generation || is_held_back() {
                    true => member.has_new_libraries.then_some(Job::Recheck),
                    false => Some(Job::Install),
                }
            }
            Holding::Unknown if member.may_adopt && is_wanted() => Some(Job::Adopt),
            Holding::Unknown | Holding::Nothing if has_room && is_wanted() && !is_held_back() => Some(Job::Install),
            Holding::Nothing => None,
            Holding::Unknown | Holding::Code(_) => Some(Job::Restore),
        }
    }

    pub fn start_jobs(&mut self) {
        let (now, mut room) = (self.now, self.room());
        let (mut fresh, mut installs, mut held_restores) = (0, 0, 0);
        let (mut ranked, mut needless, mut computing) = (Vec::new(), Vec::new(), Vec::new());
        for (&pid, member) in self.members.iter().filter(|(_, member)| member.holding != Holding::Pilot) {
            let wanted = self.wanted(member, room > 0).filter(|&job| member.attempts(job).retry.is_over(now));
            if let Some(Running { job, since, computed, .. }) = member.job {
                let (is_fresh, is_stuck) = (now < since + SLOW_JOB, now > since + self.tuning.leave_patience);
                fresh += usize::from(is_fresh && job != Job::Inspect);
                installs += usize::from(!is_stuck && job == Job::Install);
                let is_computing = computed.is_some_and(|at| now < at + COMPUTING_LATELY);
                held_restores += usize::from(!is_fresh && !is_computing && !is_stuck && job == Job::Restore);
                computing.extend(is_computing.then_some(job));
                let is_needless = match job {
                    Job::Inspect => wanted.is_some() || self.leaving.is_some(),
                    Job::Install => !self.is_to_be_optimized(member),
                    _ => false,
                };
                needless.extend(is_needless.then_some(pid));
            } else if let Some(job) = wanted {
                // Restoring is urgent. Parents come next, since what they have spreads. Then the busiest gain most.
                let urgency = (job != Job::Restore, job == Job::Install);
                ranked.push((
                    urgency,
                    !member.is_parent,
                    Reverse(((member.load * 100.0) as u32, member.age(now))),
                    pid,
                ));
            }
        }
        needless.into_iter().for_each(|pid| self.cancel(pid));
        ranked.sort_unstable();
        for (.., pid) in ranked {
            let member = &self.members[&pid];
            let Some(job) = self.wanted(member, room > 0) else { continue };
            if fresh >= if job == Job::Restore { MOST_RESTORES.min(MOST_JOBS + held_restores) } else { MOST_JOBS } {
                break;
            }
            let has_cpu = computing.iter().filter(|&&other| other == job).count() < MOST_COMPUTING;
            if has_cpu && member.attempts(job).retry.is_over(now) && (job != Job::Install || installs < MOST_INSTALLS) {
                (fresh, installs) = (fresh + 1, installs + usize::from(job == Job::Install));
                room =
                    room.saturating_sub(usize::from(matches!(job, Job::Install | Job::Adopt) && !member.is_changed()));
                // Code that it has inherited knows nothing of the libraries that it has loaded since.
                self.members.entry(pid).and_modify(|member| member.has_new_libraries &= job == Job::Adopt);
                self.start(pid, job);
            }
        }
    }

    /// Samples one busy member at a time. One that takes longer than the rest between them is not waited for.
    /// Code that is still being handed out comes first, since a new pilot would share its budget.
    pub fn inspect(&mut self) {
        let rested = |rest: Duration| self.last_inspection.is_none_or(|at| self.now >= at + rest);
        let is_awaited = |it: Running| match it.job {
            Job::Inspect => self.now < it.since + self.tuning.inspection_rest,
            job => job == Job::Install && self.now < it.since + self.tuning.leave_patience,
        };
        if self.leaving.is_some() || self.members.values().any(|member| member.job.is_some_and(is_awaited)) {
            return;
        }
        let is_due = |(_, member): &(&Pid, &Member)| {
            let Some(build) = self.builds.get(&member.build) else { return false };
            let rest = if build.is_inspected { self.tuning.inspection_rest } else { self.tuning.load_period };
            let is_fit = member.holding == Holding::Code(build.generation);
            let is_free = || member.job.is_none() && self.wanted(member, true).is_none();
            rested(rest) && is_fit && is_free() && !member.is_mere_parent()
        };
        let busy = self.members.iter().filter(|(_, member)| member.load >= BUSY);
        if let Some((&pid, _)) = busy.filter(is_due).min_by_key(|(_, member)| member.inspected) {
            self.last_inspection = Some(self.now);
            self.members.entry(pid).and_modify(|member| member.inspected = self.last_inspection);
            self.start(pid, Job::Inspect);
        }
    }

    pub fn finish_as_member(&mut self, pid: Pid, running: Running, result: Result<Outcome, Failure>) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        let Some(build) = self.builds.get_mut(&member.build) else { return };
        match (running.job, result) {
            (Job::Inspect, _) if running.generation != build.generation => {}
            (Job::Inspect, _) => {
                build.is_inspected = true;
                if let Ok(Outcome::Inspected(Some(service))) = result {
                    build.note_service(service, member);
                }
            }
            (Job::Recheck, Ok(_)) => {}
            (Job::Adopt, Ok(Outcome::Adopted(true))) | (Job::Install, Ok(_)) => {
                (member.holding, member.is_ill_served) = (Holding::Code(running.generation), false);
                member.has_had_copy |= running.job == Job::Install;
                member.changing.succeed();
            }
            (Job::Adopt, _) => member.may_adopt = false,
            (_, Ok(_)) => {
                member.holding = Holding::Nothing;
                member.restoring.succeed();
            }
            (job, Err(failure)) => {
                (member.holding, member.may_adopt) = match (job, member.holding) {
                    (Job::Restore, Holding::Unknown) => (Holding::Unknown, false),
                    _ => (Holding::Remains, false),
                };
                let notice = member.fail(&self.tuning, self.now, job, failure);
                if self.leaving.is_some() {
                    member.restoring.retry.end_by(self.now + self.tuning.retry / 4);
                }
                self.actions.extend(notice.map(|notice| Action::Announce(pid, notice)));
            }
        }
    }
}
