//! When a build gets a pilot, which member that is, when it is recalled, and what becomes of its findings.

use crate::build::Crowd;
use crate::member::{BUSY, Holding};
use crate::pilot::{Context, Pilot, Recall};
use crate::protocol::{Action, Failure, Job, Mode, Notice, Outcome, Pid, Source};
use crate::state::State;

/// Counting a large program takes a CPU and a few hundred megabytes.
const MOST_PILOTS: usize = 2;

impl State {
    pub fn steer_pilots(&mut self) {
        let waiting = self.candidates();
        for pid in self.pilots.keys().copied().collect::<Vec<_>>() {
            let is_in_the_way = self.is_in_the_way(pid, &waiting);
            if self.recall(pid, is_in_the_way) {
                self.cancel(pid);
            }
        }
        for (pid, source) in waiting {
            if self.serving().count() >= MOST_PILOTS {
                break;
            }
            let member = &self.members[&pid];
            let is_free = member.job.is_none() && !self.serving().any(|build| *build == *member.build);
            if is_free && (member.is_changed() || self.room() > 0) {
                self.pilots.insert(pid, Pilot::new(member.mode, source, self.now));
                self.members.entry(pid).and_modify(|it| (it.holding, it.is_ill_served) = (Holding::Pilot, false));
                self.start(pid, Job::Attach(source));
            }
        }
    }

    /// The build of each pilot. One that does not answer its recall is frozen or stuck, and gives up its place.
    fn serving(&self) -> impl Iterator<Item = &str> {
        let is_stuck = |recall: Recall| self.now > recall.since + self.tuning.pilot_patience;
        let serving = self.pilots.iter().filter(move |(_, pilot)| !pilot.recall.is_some_and(is_stuck));
        serving.filter_map(|(pid, _)| Some(&*self.members.get(pid)?.build))
    }

    /// The members that could serve as pilots, if their builds had none. The best is first.
    fn candidates(&self) -> Vec<(Pid, Source)> {
        let (has_room, mut found) = (self.room() > 0, Vec::new());
        let members = self.members.iter().filter(|(_, member)| member.load >= BUSY || self.is_alone());
        let members = members.filter(|(_, member)| has_room || member.is_changed());
        for (&pid, member) in members.filter(|_| self.leaving.is_none()) {
            let Some(build) = self.builds.get(&member.build) else { continue };
            let Some(source) = build.pilot_source(&self.tuning, &self.settings, self.now, member) else { continue };
            // A parent would pass its instrumented code on.
            let merit = member.load * if member.leaves_work_to_children() { 0.1 } else { 1.0 };
            found.push((member.changing.failure.is_some(), merit, pid, source));
        }
        found.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
        found.into_iter().map(|(.., pid, source)| (pid, source)).collect()
    }

    /// Whether the pilot has long been idle, in a place that one of the `waiting` could have.
    fn is_in_the_way(&mut self, pid: Pid, waiting: &[(Pid, Source)]) -> bool {
        let (Some(pilot), Some(member)) = (self.pilots.get_mut(&pid), self.members.get(&pid)) else { return false };
        if member.load >= BUSY / 2.0 {
            pilot.last_busy = self.now;
        }
        if self.now <= pilot.last_busy + self.tuning.pilot_patience {
            return false;
        }
        let serving: Vec<&str> = self.serving().collect();
        let mut rivals = waiting.iter().map(|(pid, _)| &*self.members[pid].build);
        rivals.any(|build| *build == *member.build || serving.len() >= MOST_PILOTS && !serving.contains(&build))
    }

    /// Has the pilot released after its job, if it is no longer wanted. Returns whether that is new.
    fn recall(&mut self, pid: Pid, is_in_the_way: bool) -> bool {
        let (now, is_alone) = (self.now, self.is_alone());
        let (Some(pilot), Some(member)) = (self.pilots.get_mut(&pid), self.members.get(&pid)) else { return false };
        let may_be_changed = self.builds.get(&member.build).is_some_and(|build| build.may_be_changed(now));
        let is_unwanted = !is_alone && (is_in_the_way || member.mode != pilot.mode || !may_be_changed);
        if self.leaving.is_none() && !is_unwanted {
            return false;
        }
        let since = pilot.recall.map_or(now, |recall| recall.since);
        pilot.recall.replace(Recall { since, keep: is_alone && self.leaving == Some(true) }).is_none()
    }

    pub fn finish_as_pilot(&mut self, pid: Pid, job: Job, result: Result<Outcome, Failure>) {
        if let Job::Release { keep } = job {
            return self.release(pid, keep, result.is_ok());
        }
        // What has happened since the last tick must keep the next job from starting.
        self.recall(pid, false);
        let can_prove = self.members.get(&pid).is_some_and(|member| self.can_prove_copies(&member.build));
        let (tuning, settings, now, is_alone) = (&self.tuning, &self.settings, self.now, self.is_alone());
        let (Some(pilot), Some(member)) = (self.pilots.get_mut(&pid), self.members.get_mut(&pid)) else { return };
        let Some(build) = self.builds.get_mut(&member.build) else { return };
        let (is_build_measured, needs_proof) =
            (build.is_measured, matches!(build.crowd, Crowd::Unproved | Crowd::Doubted));
        let context =
            Context { tuning, settings, now, after_loss: &mut build.after_loss, is_build_measured, needs_proof };
        let mut doubt = None;
        let (next, notice) = pilot.next(context, job, result);
        let notice = match (result, next) {
            (Err(failure), Job::Release { .. }) => member.fail(tuning, now, job, failure),
            _ => notice,
        };
        match (result, notice) {
            (Ok(Outcome::Built { learned, .. }), _) => {
                member.changing.succeed();
                if learned {
                    build.change_profile(true);
                }
            }
            (_, Some(Notice::Measured(speedup))) => {
                (build.is_measured, build.may_be_kept) = (true, speedup.may_be_kept());
                if needs_proof && speedup.is_no_loss() {
                    build.crowd = if can_prove { Crowd::Proved } else { Crowd::ProvedForPlain };
                } else if needs_proof && matches!(next, Job::Release { .. }) {
                    doubt = (std::mem::replace(&mut build.crowd, Crowd::Doubted) == Crowd::Unproved)
                        .then_some(Notice::Crowded);
                }
            }
            (_, Some(Notice::RolledBack { .. } | Notice::Unmeasured)) if !is_alone => {
                build.change_profile(settings.has_given_profile);
                self.actions.push(Action::DropProfile { build: member.build.clone() });
            }
            _ => {}
        }
        self.actions.extend(notice.into_iter().chain(doubt).map(|notice| Action::Announce(pid, notice)));
        self.start(pid, next);
    }

    fn release(&mut self, pid: Pid, keep: bool, has_succeeded: bool) {
        let (Some(pilot), Some(member)) = (self.pilots.remove(&pid), self.members.get_mut(&pid)) else { return };
        let Some(build) = self.builds.get_mut(&member.build) else { return };
        if pilot.has_result && build.has_profile {
            build.after_success.begin(self.now);
        }
        if pilot.has_result && build.has_profile && (build.is_measured || pilot.mode == Mode::Profile) {
            build.after_failure.reset();
        } else {
            build.after_failure.begin(self.now);
        }
        member.holding = match (has_succeeded, keep) {
            (true, true) => Holding::Code(build.generation),
            (true, false) => Holding::Nothing,
            (false, _) => Holding::Remains,
        };
        if self.is_alone() {
            self.leaving = Some(keep && has_succeeded && self.leaving != Some(false));
        }
    }
}
