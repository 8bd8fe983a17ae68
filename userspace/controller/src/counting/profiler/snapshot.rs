//! The counters of the instrumented copy, as they were read.

use rustc_hash::FxHashMap;

/// Every counter at one time.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    /// Each stretch of counters, as its first address and its values. Sorted.
    pub(super) banks: Vec<(u64, Vec<u64>)>,
    /// By site number and target.
    pub(super) pairs: FxHashMap<(u32, u64), u64>,
    pub(super) observed: FxHashMap<(u32, u64), u64>,
}

impl Snapshot {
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
