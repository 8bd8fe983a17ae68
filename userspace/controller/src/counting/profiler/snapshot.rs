//! The counters of the instrumented copy, as they were read.

use rustc_hash::FxHashMap;

/// Every counter at one time.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    /// Each bank's first address and values.
    pub(super) banks: Vec<(u64, Vec<u64>)>,
    /// By site number and target.
    pub(super) pairs: FxHashMap<(u32, u64), u64>,
    pub(super) observed: FxHashMap<(u32, u64), u64>,
}

impl Snapshot {
    pub(super) fn word(&mut self, counter: u64) -> Option<&mut u64> {
        self.banks.iter_mut().find_map(|(start, values)| values.get_mut((counter.checked_sub(*start)? / 8) as usize))
    }

    pub(super) fn get(&self, counter: u64) -> u64 {
        let found =
            self.banks.iter().find_map(|(start, values)| values.get((counter.checked_sub(*start)? / 8) as usize));
        found.copied().unwrap_or(0)
    }
}
