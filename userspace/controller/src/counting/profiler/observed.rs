//! What the instrumented copy needs for a recording: tables of callers and receivers, and counters that can be shared.

use std::collections::BTreeMap;
use std::ops::Range;

use reopt_process::PAGE;
use reopt_rewrite::instrument::{MAX_SITES, Observation, PAIRS_LEN};

use super::snapshot::Snapshot;
use super::state::{Observations, Profiler};
use crate::error::Result;
use crate::patching::arena::{Owner, Region};
use crate::patching::target::Target;

/// For each observed transfer, how often each value was seen.
pub(crate) type Observed = BTreeMap<(u64, Observation), BTreeMap<u64, u64>>;

impl Observations {
    /// Zero once the numbers have run out.
    pub fn number(&mut self, at: u64, what: Observation) -> u32 {
        if self.sites.len() as u32 + 1 >= MAX_SITES {
            return 0;
        }
        self.sites.push((at, what));
        self.sites.len() as u32
    }
}

impl Profiler {
    /// Makes the copy count callers and receivers too. It must still be empty.
    pub fn observe_calls(&mut self, target: &mut Target, arena: usize) -> Result<()> {
        let table = target.take(arena, Region::Data, PAIRS_LEN + PAGE, Owner::LASTING)?;
        self.observations = Some(Observations { table: table.next_multiple_of(PAGE), sites: Vec::new() });
        Ok(())
    }

    /// Makes the arena's bank, which must be new, with its counters starting on a page of their own. Returns that
    /// page, and the tables of pairs.
    pub fn add_paged_bank(&mut self, target: &mut Target, arena: usize) -> Result<(u64, Vec<Range<u64>>)> {
        let tables = [self.bank(target, arena)?.pairs].into_iter().chain(self.observations.as_ref().map(|o| o.table));
        let tables = tables.map(|table| table..table + PAIRS_LEN).collect();
        let next = target.cache.arenas[arena].room(Region::Data).start;
        let page = next.next_multiple_of(PAGE);
        target.take(arena, Region::Data, page - next, Owner::LASTING)?;
        Ok((page, tables))
    }

    /// What was observed between two snapshots.
    pub fn observed(&self, now: &Snapshot, before: &Snapshot) -> Observed {
        let sites = self.observations.as_ref().map_or(&[][..], |observations| &observations.sites);
        let mut observed: Observed = sites.iter().map(|site| (*site, BTreeMap::new())).collect();
        for (key @ (site, value), count) in &now.observed {
            let count = count.saturating_sub(before.observed.get(key).copied().unwrap_or(0));
            if let Some(site) = sites.get((*site as usize).wrapping_sub(1)).filter(|_| count > 0) {
                let total = observed.entry(*site).or_default().entry(*value).or_default();
                *total = total.saturating_add(count);
            }
        }
        observed
    }

    /// The start of each copied function, and the entries that it must be decoded with.
    pub fn copied(&self) -> impl Iterator<Item = (u64, &[u64])> {
        self.functions.iter().filter(|(_, f)| !f.copies.is_empty()).map(|(start, f)| (*start, &f.entries[..]))
    }
}
