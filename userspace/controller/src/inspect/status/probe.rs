//! Sampling a process for a reader, where no controller does: kept code, and most members of a family.

use std::ops::Range;

use reopt_process::{Process, Sampler};
use reopt_rewrite::CodeMap;

use super::{Heat, Identity, Phase, Status};
use crate::error::Result;
use crate::patching::cache::{Cache, Role};
use crate::patching::modules::Modules;

const FREQUENCY: u64 = 499;

/// It never stops or changes the process.
pub struct Probe {
    pub process: Identity,
    handle: Process,
    sampler: Sampler,
    modules: Modules,
    maps: Vec<CodeMap>,
    heat: Heat,
}

impl Probe {
    /// `None` if the status has figures of its own, or if the process cannot be sampled.
    pub fn start(status: &Status) -> Option<Self> {
        if !Self::is_wanted(status) {
            return None;
        }
        let handle = Process::open(status.process.pid).ok()?;
        let (sampler, (modules, maps, heat)) = (Sampler::start(&handle, FREQUENCY).ok()?, Default::default());
        Some(Self { process: status.process, handle, sampler, modules, maps, heat })
    }

    pub fn is_wanted(status: &Status) -> bool {
        match status.phase {
            Phase::Optimized => status.hottest.is_empty(),
            phase => matches!(phase, Phase::Kept | Phase::Abandoned),
        }
    }

    /// Puts the share in the cache and the hottest traces in `status`, once the process has been seen to run.
    pub fn fill(&mut self, status: &mut Status) {
        // A process that has ended keeps its last figures.
        let _ = self.catch_up();
        if let Some(share) = self.heat.share() {
            (status.share_in_cache, status.hottest) = (Some(share), self.heat.hottest(&self.modules));
        }
    }

    fn catch_up(&mut self) -> Result<()> {
        let cache = Cache::adopt(&self.handle, u64::MAX)?;
        let live = cache.entries.iter().filter(|entry| entry.role == Role::Optimized);
        let live: Vec<&Range<u64>> = live.map(|entry| &entry.code).collect();
        if !live.iter().copied().eq(self.maps.iter().map(|map| &map.range)) {
            self.modules.refresh(&self.handle)?;
            self.maps = live.iter().filter_map(|code| cache.map_at(&self.handle, code.start)).collect();
        }
        let origin = |at| self.maps.iter().find_map(|map| map.origin(at)).map(|(original, _)| original);
        self.heat.note(&self.modules, &self.sampler.drain(), origin);
        Ok(())
    }
}
