//! The instrumented copy of a process, grown step by step until it covers the working set.
//!
//! The copy only ever grows. A call to a function that is not copied yet goes through a slot, which is pointed at the
//! copy once there is one. Few places in the original are patched: the copy keeps a thread once it has it.

mod approach;
mod gate_budget;
mod gates;
mod grow;
mod observed;
mod paths;
mod tally;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use approach::Approach;
pub(crate) use gate_budget::GateBudget;
pub(crate) use observed::Observed;
use reopt_process::Process;
use reopt_rewrite::CodeMap;
use reopt_rewrite::instrument::{CountedFunction, Environment, TargetMap, control};
use rustc_hash::FxHashMap;
pub(crate) use tally::{Counts, Snapshot};

use crate::error::Result;
use crate::target::controlled::Target;

/// Lasts from a twentieth of a second in the tightest loop to a few seconds in straight code.
const FUEL: u64 = 30_000_000;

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

#[derive(Default)]
struct Tracked {
    /// Ways in that decoding from the start does not reveal.
    entries: Vec<u64>,
    /// A function is copied again when it turns out to have another entry. All its copies count.
    copies: Vec<CountedFunction>,
    /// Where gates are wished for, and whether that wish has had to be repeated.
    gate_entries: Vec<(u64, bool)>,
    /// Calls that run in the original, after which the copy has to be entered again.
    original_calls: Vec<Range<u64>>,
}

/// The part of the copy that is in one arena.
struct Bank {
    environment: Environment,
    counters: Range<u64>,
}

/// Pointers through which copied code reaches code that had no copy yet: each one's original address and value.
struct Slots {
    base: u64,
    links: Vec<(u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Profiler {
    /// Whether counts stay exact when threads race.
    pub atomic: bool,
    /// Without one, every gate is patched.
    pub gate_budget: Option<GateBudget>,
    functions: BTreeMap<u64, Tracked>,
    banks: BTreeMap<usize, Bank>,
    slots: Vec<Slots>,
    target_map: TargetMap,
    /// The copied code for each address at which the copy can be entered and still count.
    starts: FxHashMap<u64, u64>,
    landed: rustc_hash::FxHashSet<u64>,
    /// The function and address of each indirect transfer, by its number less one.
    sites: Vec<(u64, u64)>,
    /// Newest last.
    maps: Vec<CodeMap>,
    gate_maps: Vec<CodeMap>,
    /// Each instruction that can be patched, and its gate.
    gates: BTreeMap<u64, u64>,
    /// Each gate's counter, and the counters that a thread passing it has bypassed.
    credits: Vec<(u64, Vec<u64>)>,
    /// For each patched instruction, where its newest gate is in `credits`.
    gate_credits: FxHashMap<u64, usize>,
    observations: Option<observed::Observations>,
    path_copies: Vec<paths::PathCopy>,
}

impl Profiler {
    pub fn function_count(&self) -> usize {
        self.functions.len()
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

    fn way_in(&self, original: u64) -> Option<u64> {
        self.maps.iter().rev().find_map(|map| map.way_in(original))
    }

    /// Lets in the threads whose stack pointers are in `stacks`, and renews the fuel. It must be called again within
    /// some tens of milliseconds, or the copy expires.
    pub fn open(&self, process: &Process, stacks: &Range<u64>) -> Result<()> {
        self.set(process, control::FUEL, FUEL)?;
        self.set(process, control::HIGH, stacks.end)?;
        self.set(process, control::LOW, stacks.start)
    }

    pub fn close(&self, process: &Process) -> Result<()> {
        self.set(process, control::LOW, control::CLOSED)
    }

    /// Makes a copy that has been dismissed ready to grow again. No patch may lead to a gate yet.
    pub fn recall(&self, target: &Target) -> Result<()> {
        self.close(&target.process)?;
        self.set(&target.process, control::LEAVING, 0)
    }

    fn set(&self, process: &Process, word: u64, value: u64) -> Result<()> {
        for bank in self.banks.values() {
            process.write(bank.environment.control + word, &value.to_le_bytes())?;
        }
        Ok(())
    }
}
