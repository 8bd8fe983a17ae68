//! The engine's figures, for summaries and metrics.

use std::collections::BTreeMap;

use reopt_policy::{BuildKey, Mode, Standing};

use super::Engine;
use crate::engine::build::Build;
use crate::engine::events::{BuildOverview, Overview};

impl Engine {
    pub fn overview(&self) -> Overview {
        let mut overview =
            Overview { longest_pause: self.longest_pause, rollbacks: self.rollbacks, ..Overview::default() };
        let (mut optimized, mut memory) = (BTreeMap::<&str, usize>::new(), BTreeMap::<&str, u64>::new());
        for (member, standing) in self.members.iter().filter_map(|(&pid, it)| Some((it, self.policy.standing(pid)?))) {
            overview.standings[standing as usize] += 1;
            *memory.entry(&member.build).or_default() +=
                member.custody.as_ref().map_or(0, |it| it.installed.memory_added);
            if member.mode == Mode::Optimize {
                let is_changed = matches!(standing, Standing::Profiling | Standing::Optimized);
                *optimized.entry(&member.build).or_default() += usize::from(is_changed);
            }
        }
        let describe = |(key, build): (&BuildKey, &Build)| BuildOverview {
            build_id: build.id.clone(),
            name: build.name.clone(),
            terms_of: Some(build.terms.label.clone()).filter(|label| !label.is_empty()),
            processes: build.processes,
            optimized: optimized.get(&key[..]).copied(),
            speedup: build.weighted_speedup(),
            speedup_age: build.speedup.and_then(|(_, at)| at.elapsed().ok()),
            cpu_seconds_saved: build.account.saved_seconds(),
            cpu_seconds_spent: build.account.cost_seconds(),
            memory_added: build.account.pilot_bytes() + memory.get(&key[..]).copied().unwrap_or(0),
            share_in_cache: build.share_in_cache.map(|(share, _)| share),
            share_age: build.share_in_cache.map(|(_, at)| at.elapsed()),
            has_processes: build.vacated_by.is_none(),
        };
        Overview { builds: self.builds.iter().map(describe).collect(), ..overview }
    }
}
