//! What it takes to run an instrumented copy in another process, and to understand its counters in yet another.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_rewrite::instrument::Sum;
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use super::state::{Profiler, Tracked};
use super::tally::Counts;
use crate::patching::cache::Tables;

/// Its data, apart from its code.
#[derive(Serialize, Deserialize)]
pub(crate) struct Wiring {
    pub controls: Vec<u64>,
    pub tables: Tables,
    pub counters: Vec<Range<u64>>,
    /// Each table of pointers, with their values.
    pub slots: Vec<(u64, Vec<u64>)>,
    /// For the map of targets.
    pub landings: Vec<(u64, u64)>,
}

/// What each of its counters stands for.
#[derive(Serialize, Deserialize)]
pub(crate) struct Legend {
    functions: BTreeMap<u64, Tracked>,
    sums: Vec<(u64, Vec<Sum>)>,
    sites: Vec<(u64, u64)>,
    credits: Vec<(u64, Vec<u64>)>,
}

impl Profiler {
    /// `None` if nothing has been copied.
    pub fn into_portable(self) -> Option<(Wiring, Legend)> {
        let environment = self.banks.values().next().filter(|_| !self.maps.is_empty())?.environment;
        let slots = self.slots.iter().map(|it| (it.base, it.links.iter().map(|&(_, value)| value).collect()));
        let wiring = Wiring {
            controls: self.controls().collect(),
            tables: Tables { pairs: environment.pairs, targets: environment.targets },
            counters: self.banks.values().flat_map(|bank| bank.counters.iter().cloned()).collect(),
            slots: slots.collect(),
            landings: self.target_map.landings().collect(),
        };
        let Self { functions, sums, sites, credits, .. } = self;
        Some((wiring, Legend { functions, sums, sites, credits }))
    }
}

impl Legend {
    /// Of each function, at the addresses that it was copied from.
    pub fn counts(self, mut snapshot: Snapshot) -> Vec<Counts> {
        let Self { functions, sums, sites, credits } = self;
        let profiler = Profiler { functions, sums, sites, credits, ..Profiler::default() };
        profiler.complete(&mut snapshot);
        profiler.counts(&snapshot, &Snapshot::default(), false)
    }
}
