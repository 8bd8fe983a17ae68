//! How busy the members are.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use reopt_policy::{self as policy, Mode, Pid, Standing, WORKING_PARENT};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::account::Load;
use crate::engine::rota::{QUIET, Rota};

impl Engine {
    /// Tells the policy how busy each member is, and which have loaded libraries. `parents` are those that have forks, each
    /// with whether one of those is too young to be a member.
    pub fn measure(&mut self, parents: &FxHashMap<Pid, bool>) {
        let (mut events, mut loads) = (Vec::new(), BTreeMap::<&str, (Load, Duration)>::new());
        (self.load_periods, self.is_at_rest) = (self.load_periods.wrapping_add(1), false);
        let rota = Rota::new(self.load_periods, self.members.len());
        for (&pid, member) in &mut self.members {
            if let Some(load) = member.quiet_load.filter(|_| !rota.has_turn(pid) && !parents.contains_key(&pid)) {
                loads.entry(&member.build).or_default().0 += load;
                continue;
            }
            let (since, before) = member.cpu_time;
            let Some(used) =
                member.process.cpu_time().ok().filter(|_| since.elapsed() >= self.options.tuning.load_period / 5)
            else {
                continue;
            };
            member.cpu_time = (Instant::now(), used);
            let has_young = parents.get(&pid) == Some(&true) && member.mode != Mode::Off;
            let work = used.saturating_sub(before) + member.brood.measure(&member.process, has_young);
            let (load, works_in_forks) = (work.div_duration_f64(since.elapsed()), member.brood.is_at_work());
            let own_load = used.saturating_sub(before).div_duration_f64(since.elapsed());
            member.is_mere_parent = works_in_forks || (parents.contains_key(&pid) && own_load < WORKING_PARENT);
            let (part, optimized_work) = match self.policy.standing(pid) {
                Some(Standing::Profiling) => Default::default(),
                Some(Standing::Optimized) => (Load { all: load, optimized: load }, work),
                _ => (Load { all: load, optimized: 0.0 }, Duration::ZERO),
            };
            member.quiet_load = (load < QUIET).then_some(part);
            let (total, optimized) = loads.entry(&member.build).or_default();
            *total += part;
            *optimized += optimized_work;
            // Forking alone must not make it a pilot meanwhile.
            let load = if member.brood.is_undecided() && load < WORKING_PARENT { 0.0 } else { load };
            events.push(policy::Event::Measured { pid, load, works_in_forks, is_parent: parents.contains_key(&pid) });
            if member.custody.as_mut().is_some_and(|it| it.has_other_libraries(&member.process, used != before)) {
                events.push(policy::Event::LibrariesChanged { pid });
            }
        }
        for (build_id, (load, optimized)) in loads {
            self.builds.get(build_id).inspect(|build| build.account.note_members(load, optimized));
        }
        events.into_iter().for_each(|event| self.inform(event));
    }
}
