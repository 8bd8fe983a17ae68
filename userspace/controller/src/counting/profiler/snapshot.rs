//! The counters of the instrumented copy, as they were read.

use std::ops::Range;

use reopt_rewrite::instrument::{self, PAIRS_LEN};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::error::Result;

/// Every counter at one time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// Each stretch of counters, as its first address and its values. Sorted.
    pub(super) banks: Vec<(u64, Vec<u64>)>,
    /// By site number and target.
    pub(super) pairs: FxHashMap<(u32, u64), u64>,
    pub(super) observed: FxHashMap<(u32, u64), u64>,
}

impl Snapshot {
    /// The counters in these stretches and a table of pairs, as they are in memory. `target` gives what to call an
    /// address in that table.
    pub fn read(
        counters: impl Iterator<Item = Range<u64>>,
        pairs: Option<u64>,
        read: &impl Fn(u64, usize) -> Result<Vec<u8>>,
        target: impl Fn(u64) -> Option<u64>,
    ) -> Result<Self> {
        let mut snapshot = Self::default();
        for range in counters {
            let bytes = read(range.start, (range.end - range.start) as usize)?;
            let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
            snapshot.banks.push((range.start, words.collect()));
        }
        snapshot.banks.sort_unstable_by_key(|&(start, _)| start);
        let table = pairs.map(|at| read(at, PAIRS_LEN as usize)).transpose()?.unwrap_or_default();
        let pairs = instrument::pairs(&table).filter_map(|(site, to, count)| Some(((site, target(to)?), count)));
        Ok(Self { pairs: pairs.collect(), ..snapshot })
    }

    /// For another reading of the same copy.
    pub fn add(&mut self, other: &Self) {
        let add = |total: &mut u64, count: &u64| *total = total.saturating_add(*count);
        for (start, counts) in &other.banks {
            self.words_from(*start).iter_mut().zip(counts).for_each(|(total, count)| add(total, count));
        }
        other.pairs.iter().for_each(|(pair, count)| add(self.pairs.entry(*pair).or_default(), count));
    }

    fn place(&self, counter: u64) -> Option<(usize, usize)> {
        let bank = self.banks.partition_point(|&(start, _)| start <= counter).checked_sub(1)?;
        Some((bank, ((counter - self.banks[bank].0) / 8) as usize))
    }

    pub(super) fn word(&mut self, counter: u64) -> Option<&mut u64> {
        self.words_from(counter).first_mut()
    }

    pub(super) fn words_from(&mut self, counter: u64) -> &mut [u64] {
        self.place(counter).and_then(|(bank, index)| self.banks[bank].1.get_mut(index..)).unwrap_or_default()
    }

    pub(super) fn get(&self, counter: u64) -> u64 {
        self.place(counter).and_then(|(bank, index)| self.banks[bank].1.get(index).copied()).unwrap_or(0)
    }
}
