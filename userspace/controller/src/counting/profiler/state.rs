//! What is known of the instrumented copy, and the window through which threads enter it.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;
use reopt_rewrite::CodeMap;
use reopt_rewrite::instrument::{
    CountedBlock, CountedFunction, Environment, Observation, PAIRS_LEN, Sum, TargetMap, control,
};
use reopt_rewrite::loops::Region;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::error::Result;
use crate::patching::arena::Owner;
use crate::patching::target::Target;
use crate::patching::text::Change;

/// Lasts from a twentieth of a second in the tightest loop to a few seconds in straight code.
pub(crate) const FUEL: u64 = 30_000_000;

/// What one step should add.
#[derive(Debug, Default)]
pub(crate) struct Requests {
    /// Addresses that ran, with their numbers of samples: their functions should be copied.
    pub code: FxHashMap<u64, usize>,
    /// Addresses that calls or jumps reach: the copy should be entered there.
    pub entries: Vec<u64>,
    /// Addresses that ran in the original: threads should be let in soon after.
    pub gates: Vec<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tracked {
    /// Ways in that decoding from the start does not reveal.
    pub(super) entries: Vec<u64>,
    /// A function is copied again when it turns out to have another entry. All its copies count.
    pub(super) copies: Vec<CountedFunction>,
    /// Where gates are wished for, and whether that wish has had to be repeated.
    pub(super) gate_entries: Vec<(u64, bool)>,
    /// Calls that run in the original, after which the copy has to be entered again.
    pub(super) original_calls: Vec<Range<u64>>,
    /// Samples in a leaf that was inlined with no frame stand for its call's last byte. Decoding from there gives junk.
    pub(super) call_tails: Vec<u64>,
}

/// The part of the copy that is in one arena.
pub(super) struct Bank {
    pub(super) environment: Environment,
    pub(super) counters: RangeSet<u64>,
    /// If the process's forks count too: the counters that they share, and that are not taken yet.
    pub(super) shared: Range<u64>,
}

/// Pointers through which copied code reaches code that had no copy yet: each one's original address and value.
pub(super) struct Slots {
    pub(super) base: u64,
    pub(super) links: Vec<(u64, u64)>,
}

pub(crate) struct GateBudget {
    pub(super) budget: f64,
    /// By function: its share of the latest samples, for those that ran outside the copy.
    pub outside: FxHashMap<u64, f64>,
    /// Counts from before this are of another phase.
    pub(super) since: Snapshot,
    pub(super) chosen: Vec<u64>,
    /// The chosen gates have served well, and stay as they are.
    pub is_settled: bool,
    /// The steps in a row whose gates have not been swapped in.
    pub(super) put_off: usize,
}

pub(super) struct Observations {
    pub table: u64,
    /// By number less one.
    pub(super) sites: Vec<(u64, Observation)>,
}

pub(super) struct PathCopy {
    pub(super) region: Region,
    /// The header in the instrumented copy that it was made for.
    pub(super) header: CountedBlock,
    pub(super) record: u64,
    pub(super) entry: u64,
}

#[derive(Default)]
pub(crate) struct Profiler {
    /// Whether counts stay exact when threads race.
    pub atomic: bool,
    /// Of all its code and counters, once it has any.
    pub owner: Option<Owner>,
    /// Without one, every gate is patched.
    pub gate_budget: Option<GateBudget>,
    pub(super) functions: BTreeMap<u64, Tracked>,
    pub(super) banks: BTreeMap<usize, Bank>,
    pub(super) slots: Vec<Slots>,
    /// Of each fragment, with its first counter.
    pub(super) sums: Vec<(u64, Vec<Sum>)>,
    pub(super) target_map: TargetMap,
    /// The copied code for each address at which the copy can be entered and still count.
    pub(super) starts: FxHashMap<u64, u64>,
    pub(super) landed: rustc_hash::FxHashSet<u64>,
    /// The function and address of each indirect transfer, by its number less one.
    pub(super) sites: Vec<(u64, u64)>,
    /// Newest last.
    pub(super) maps: Vec<CodeMap>,
    pub(super) gate_maps: Vec<CodeMap>,
    /// Each instruction that can be patched, and its gate.
    pub(super) gates: BTreeMap<u64, u64>,
    /// Each gate's counter, and the counters that a thread passing it has bypassed.
    pub(super) credits: Vec<(u64, Vec<u64>)>,
    /// For each patched instruction, where its newest gate is in `credits`.
    pub(super) gate_credits: FxHashMap<u64, usize>,
    pub(super) observations: Option<Observations>,
    pub(super) path_copies: Vec<PathCopy>,
    /// The changes to optimized code that lead into the copy.
    pub(super) taps: Vec<Change>,
}

impl Profiler {
    pub fn function_count(&self) -> usize {
        self.functions.len()
    }

    /// Exact counters are shared with the process's forks, so their place is never used again.
    pub(super) fn claim_owner(&mut self, target: &mut Target) -> Owner {
        *self.owner.get_or_insert_with(|| if self.atomic { Owner::LASTING } else { target.cache.new_owner() })
    }

    pub fn has_copies_in(&self, range: &Range<u64>) -> bool {
        self.functions.range(range.clone()).next().is_some()
    }

    pub fn is_instrumented(&self, at: u64) -> bool {
        self.maps.iter().any(|map| map.range.contains(&at))
    }

    /// Whether `at` is in the instrumented copy, and in none of the program's own instructions.
    pub fn is_probe(&self, at: u64) -> bool {
        self.is_instrumented(at) && self.origin(at).is_none_or(|(_, is_exact)| !is_exact)
    }

    /// The original code that an address in a copy or gate copy stands for, and whether a thread can continue there.
    pub fn origin(&self, at: u64) -> Option<(u64, bool)> {
        self.maps.iter().chain(&self.gate_maps).find_map(|map| map.origin(at))
    }

    pub(super) fn way_in(&self, original: u64) -> Option<u64> {
        self.maps.iter().rev().find_map(|map| map.way_in(original))
    }

    /// Lets in the threads whose stack pointers are in `stacks`, and renews the fuel. It must be called again within
    /// some tens of milliseconds, or the copy expires.
    pub fn open(&self, target: &Target, stacks: &Range<u64>) -> Result<()> {
        self.set(target, &[(control::FUEL, FUEL), (control::HIGH, stacks.end), (control::LOW, stacks.start)])
    }

    pub fn close(&self, target: &Target) -> Result<()> {
        self.set(target, &[(control::LOW, control::CLOSED)])
    }

    /// Makes a copy that has been dismissed ready to grow again. No patch may lead to a gate yet.
    pub fn reopen(&self, target: &mut Target) -> Result<()> {
        target.cache.entered.extend(self.owner);
        self.set(target, &[(control::LOW, control::CLOSED), (control::LEAVING, 0)])
    }

    /// Sets all counts to zero, which frees their pages. The copy must have been dismissed.
    pub fn clear_counts(&self, target: &mut Target) -> Result<()> {
        let pairs = self.banks.values().next().map(|bank| bank.environment.pairs..bank.environment.pairs + PAIRS_LEN);
        let counters = self.banks.values().flat_map(|bank| bank.counters.iter().cloned());
        let (cache, mut mapper, _) = target.space();
        cache.clear(&mut mapper, &counters.chain(pairs).collect::<Vec<_>>())
    }

    /// The same for a copy that will never be used again, and so needs no map of targets either.
    pub fn discard(self, target: &mut Target) -> Result<()> {
        self.clear_counts(target)?;
        let map = self.banks.values().next().map(|bank| bank.environment.targets).map(|at| at..at + TargetMap::LEN);
        let (cache, mut mapper, _) = target.space();
        cache.discard(&mut mapper, map.as_slice())
    }

    fn set(&self, target: &Target, words: &[(u64, u64)]) -> Result<()> {
        let words: Vec<_> =
            self.controls().flat_map(|at| words.iter().map(move |(word, value)| (at + word, *value))).collect();
        if words.is_empty() { Ok(()) } else { target.steer(words) }
    }
}
