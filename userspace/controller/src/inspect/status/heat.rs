//! Which optimized functions the latest samples fell in.

use std::collections::VecDeque;

use reopt_process::Sample;
use rustc_hash::FxHashMap;

use super::HotTrace;
use crate::patching::modules::Modules;

const RECENT_SAMPLES: usize = 2000;
const LISTED: usize = 20;

#[derive(Default)]
pub(crate) struct Heat {
    /// For each sample in the cache, the start of its original function.
    recent: VecDeque<Option<u64>>,
}

impl Heat {
    /// `origin` gives the original address for one in optimized code.
    pub fn note(&mut self, modules: &Modules, samples: &[Sample], origin: impl Fn(u64) -> Option<u64>) {
        let function = |at: u64| Some(modules.at(at)?.function_at(at)?.start);
        self.recent.extend(samples.iter().map(|sample| origin(sample.ip).and_then(function)));
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_SAMPLES));
    }

    pub fn clear(&mut self) {
        self.recent.clear();
    }

    /// Of the samples, those in the cache.
    pub fn share(&self) -> Option<f64> {
        (!self.recent.is_empty()).then(|| self.recent.iter().flatten().count() as f64 / self.recent.len() as f64)
    }

    pub fn hottest(&self, modules: &Modules) -> Vec<HotTrace> {
        let mut counts = FxHashMap::<u64, usize>::default();
        self.recent.iter().flatten().for_each(|&function| *counts.entry(function).or_default() += 1);
        let mut counts: Vec<(u64, usize)> = counts.into_iter().collect();
        counts.sort_unstable_by_key(|&(function, count)| (std::cmp::Reverse(count), function));
        let trace = |&(function, count): &(u64, usize)| HotTrace {
            function: modules.describe(function),
            sample_share: count as f64 / self.recent.len() as f64,
        };
        counts.iter().take(LISTED).map(trace).collect()
    }
}
