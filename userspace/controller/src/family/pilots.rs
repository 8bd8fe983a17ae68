//! When a build gets a pilot, which member that is, and what becomes of its findings.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::build::Build;
use super::member::{Member, State};
use super::pilot::{News, Pilot};
use super::{BUSY, Event, Family, Happening, Keeper, Mode};
use crate::attach::Errand;
use crate::{Options, Progress, rigging};

/// Counting a large program takes a CPU and a few hundred megabytes.
const MOST_PILOTS: usize = 2;
/// A trial of a saved profile costs its pilot half the gain for a while, so short-lived processes are spared.
const TRIAL_AGE: Duration = Duration::from_secs(30);
const COUNT_AGE: Duration = Duration::from_secs(1);
/// A pilot that has been idle for this long makes way for a member that is not.
const IDLE_PATIENCE: Duration = Duration::from_secs(5);

impl Family {
    /// What the member could do for its build, and whether it would start from the build's profile.
    fn errand_for(&self, member: &Member, build: &Build) -> Option<(Errand, bool)> {
        let is_free = matches!(member.state, State::Clean | State::Optimized { .. });
        let is_fit = is_free && !member.is_refused && member.retry.is_over() && member.load >= BUSY;
        if !is_fit || !build.may_be_changed() || !build.after_failure.is_over() || member.facts.age() < COUNT_AGE {
            return None;
        }
        let is_due = build.profile.is_none() || build.after_success.is_over();
        let may_count = is_due && self.settings.options.profile.is_none();
        match member.mode {
            Mode::Profile => may_count.then_some((Errand::Count, false)),
            Mode::Optimize if may_count && (build.profile.is_none() || member.is_ill_served) => {
                Some((Errand::Try, false))
            }
            Mode::Optimize if is_due && member.is_changed() && !build.is_measured => {
                (member.facts.age() >= TRIAL_AGE && !rigging::skips_trials()).then_some((Errand::Try, true))
            }
            _ => None,
        }
    }

    pub(super) fn start_pilots(&mut self, keeper: &mut dyn Keeper) {
        let (parents, has_room) = (self.parents(), self.has_room());
        let mut candidates: Vec<(f64, i32, String, Errand, bool)> = Vec::new();
        let spared = self.mere_parents();
        let members = self.members.values().filter(|member| !spared.contains(&member.facts.pid));
        for member in members.filter(|member| has_room || member.is_changed()) {
            if let Some((errand, is_warm)) = self.builds.get(&member.build).and_then(|b| self.errand_for(member, b)) {
                // A parent would pass its instrumented code on, and its children's work is usually the real one.
                let merit = member.load * if parents.contains(&member.facts.pid) { 0.1 } else { 1.0 };
                candidates.push((merit, member.facts.pid, member.build.clone(), errand, is_warm));
            }
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let is_full = self.pilots.len() >= MOST_PILOTS;
        for pilot in &mut self.pilots {
            if self.members.get(&pilot.pid).is_some_and(|member| member.load >= BUSY / 2.0) {
                pilot.last_busy = Instant::now();
            }
            let is_in_the_way = candidates.iter().any(|(_, _, build, ..)| is_full || *build == pilot.build);
            if is_in_the_way && pilot.last_busy.elapsed() > IDLE_PATIENCE {
                pilot.recall();
            }
        }
        for (_, pid, build, errand, is_warm) in candidates {
            if self.pilots.len() < MOST_PILOTS
                && self.pilots.iter().all(|pilot| pilot.build != build)
                && let Err(error) = self.start_pilot(pid, build, errand, is_warm, keeper)
            {
                self.fail(pid, &error, keeper);
            }
        }
    }

    fn start_pilot(
        &mut self,
        pid: i32,
        build: String,
        errand: Errand,
        is_warm: bool,
        keeper: &mut dyn Keeper,
    ) -> crate::Result<()> {
        self.touch(pid, keeper);
        let profile = self.builds.get(&build).and_then(|build| build.profile.clone()).filter(|_| is_warm);
        let Some(member) = self.members.get_mut(&pid) else { return Ok(()) };
        member.restore(&self.settings.options, &mut self.cost)?;
        self.pilots.push(Pilot::start(pid, build, Options { profile, ..self.settings.options.clone() }, errand)?);
        member.expect_perf_map();
        (member.state, member.is_ill_served) = (State::Pilot, false);
        Ok(())
    }

    pub(super) fn hear_pilots(&mut self, keeper: &mut dyn Keeper) {
        for mut pilot in std::mem::take(&mut self.pilots) {
            let has_finished = pilot.has_finished();
            self.hear_pilot(&mut pilot, keeper);
            let mode = self.members.get(&pilot.pid).map(|member| member.mode);
            let wanted = if pilot.errand == Errand::Count { Mode::Profile } else { Mode::Optimize };
            if mode != Some(wanted) || !self.builds.get(&pilot.build).is_some_and(Build::may_be_changed) {
                pilot.recall();
            }
            if has_finished { self.land(pilot, keeper) } else { self.pilots.push(pilot) }
        }
    }

    pub(super) fn hear_pilot(&mut self, pilot: &mut Pilot, keeper: &mut dyn Keeper) {
        let Some(build) = self.builds.get_mut(&pilot.build) else { return };
        for news in pilot.news() {
            let what = match news {
                News::Counted(profile) => {
                    pilot.has_result = true;
                    if !build.learn(*profile, pilot.errand == Errand::Count) {
                        continue;
                    }
                    let Some(profile) = &build.profile else { continue };
                    Happening::Profiled(Arc::clone(profile))
                }
                News::Progress(progress @ Progress::Measured(speedup)) => {
                    (build.speedup, build.is_measured, pilot.has_result) = (Some(speedup), true, true);
                    let siblings = self.members.values_mut().filter(|member| member.build == pilot.build);
                    for publisher in siblings.filter_map(|member| member.status.as_mut()) {
                        publisher.update(|status| status.speedup = Some(speedup));
                    }
                    Happening::Progress(progress)
                }
                News::Progress(Progress::RolledBack { speedup, .. }) => {
                    (build.speedup, build.is_measured, pilot.has_result) = (Some(speedup), false, true);
                    build.profile = self.settings.options.profile.clone();
                    build.outdate();
                    self.rollbacks += 1;
                    Happening::Progress(Progress::RolledBack { speedup, retry_after: Some(build.after_loss.begin()) })
                }
                News::Progress(progress) => {
                    pilot.has_result |= matches!(progress, Progress::Optimized { .. });
                    if let (Progress::Counting { .. } | Progress::Optimized { .. }, Some(member)) =
                        (&progress, self.members.get(&pilot.pid))
                    {
                        self.deaths.expect(member);
                    }
                    Happening::Progress(progress)
                }
            };
            keeper.hear(Event { pid: pilot.pid, name: build.name.clone(), build_id: pilot.build.clone(), what });
        }
    }

    /// Waits for the pilot's end. Its process is then a member like any other.
    pub(super) fn land(&mut self, pilot: Pilot, keeper: &mut dyn Keeper) {
        let (pid, has_result) = (pilot.pid, pilot.has_result);
        if let Some(build) = self.builds.get_mut(&pilot.build) {
            if has_result {
                build.after_success.begin()
            } else {
                build.after_failure.begin()
            };
        }
        let outcome = pilot.finish();
        if let Some(member) = self.members.get_mut(&pid).filter(|member| matches!(member.state, State::Pilot)) {
            member.state = State::Unknown;
        }
        match outcome {
            Ok(summary) => self.cost.longest_pause = self.cost.longest_pause.max(summary.longest_pause),
            Err(error) => self.fail(pid, &error, keeper),
        }
        reopt_process::return_free_memory();
    }
}
