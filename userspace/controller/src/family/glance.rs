//! Sampling one busy member at a time, for a moment, to see how well its build's code serves it.

use std::time::{Duration, Instant};

use reopt_process::{Sample, Sampler};
use reopt_rewrite::CodeMap;

use super::member::{Member, State};
use super::{BUSY, Family};
use crate::Result;
use crate::cache::{Cache, Role};
use crate::modules::Modules;
use crate::perf_map::PerfMap;
use crate::status::Heat;

const FREQUENCY: u64 = 499;
const ENOUGH_SAMPLES: usize = 200;
const FEWEST_SAMPLES: usize = 30;
const LONGEST: Duration = Duration::from_secs(5);
/// Between glances, once every busy build has had one.
const REST: Duration = Duration::from_secs(10);
/// A member that spends more than this share of its time in original code that could be copied deserves a pilot.
const ILL_SERVED: f64 = 0.3;

#[derive(Default)]
pub(super) struct Glances {
    current: Option<(i32, Sampler, Vec<Sample>)>,
    began: Option<Instant>,
}

impl Family {
    pub(super) fn glance(&mut self) {
        let lasted = self.glances.began.map_or(REST, |began| began.elapsed());
        if let Some((pid, mut sampler, mut samples)) = self.glances.current.take() {
            samples.append(&mut sampler.drain());
            let Some(member) = self.members.get_mut(&pid).filter(|member| member.status.is_some()) else { return };
            if samples.len() < ENOUGH_SAMPLES && lasted < LONGEST {
                self.glances.current = Some((pid, sampler, samples));
            } else if samples.len() >= FEWEST_SAMPLES
                && let (Ok(share), Some(build)) = (member.judge(&samples), self.builds.get_mut(&member.build))
            {
                build.share_in_cache = Some(share);
            }
            return;
        }
        let spared = self.mere_parents();
        let is_due = |member: &&mut Member| {
            let is_unknown = self.builds.get(&member.build).is_some_and(|build| build.share_in_cache.is_none());
            let is_busy = matches!(member.state, State::Optimized { .. }) && member.load >= BUSY;
            is_busy && !spared.contains(&member.facts.pid) && (lasted >= REST || is_unknown)
        };
        if let Some(member) = self.members.values_mut().filter(is_due).min_by_key(|member| member.glanced) {
            (member.glanced, self.glances.began) = (Some(Instant::now()), Some(Instant::now()));
            let sampler = Sampler::start(&member.target, FREQUENCY).ok();
            self.glances.current = sampler.map(|sampler| (member.facts.pid, sampler, Vec::new()));
        }
    }
}

impl Member {
    /// Returns the share of the samples that are in the cache.
    fn judge(&mut self, samples: &[Sample]) -> Result<f64> {
        let (target, mut modules, mut heat) = (&self.target, Modules::default(), Heat::default());
        modules.refresh(target)?;
        let cache = Cache::adopt(target, 0)?;
        let live = cache.entries.iter().filter(|entry| entry.role == Role::Optimized);
        let code: Vec<CodeMap> = live.filter_map(|entry| cache.map_at(target, entry.code.start)).collect();
        heat.note(&modules, samples, |at| code.iter().find_map(|map| map.origin(at)).map(|(original, _)| original));
        let share = |holds: &dyn Fn(u64) -> bool| {
            samples.iter().filter(|sample| holds(sample.ip)).count() as f64 / samples.len() as f64
        };
        let in_cache = share(&|at| cache.contains(at));
        self.is_ill_served = share(&|at| modules.function_at(at).is_ok()) > ILL_SERVED;
        if let Some(publisher) = &mut self.status {
            publisher
                .update(|status| (status.share_in_cache, status.hottest) = (Some(in_cache), heat.hottest(&modules)));
        }
        // Only for those that a profiler would see, since a map is large and outlives its process.
        let _ = self.perf_map.get_or_insert_with(PerfMap::default).update(target, &modules, &cache);
        self.expect_perf_map();
        Ok(in_cache)
    }
}
