//! What is hot and what is cold, by the rules of LLVM's `ProfileSummaryInfo`.

use std::collections::BTreeMap;

use crate::Kind;
use crate::profile::{add, sum};

const MILLION: u128 = 1_000_000;
const CUTOFFS: [u32; 16] = [
    10_000, 100_000, 200_000, 300_000, 400_000, 500_000, 600_000, 700_000, 800_000, 900_000, 950_000, 990_000, 999_000,
    999_900, 999_990, 999_999,
];
const LARGE_WORKING_SET: u64 = 12_500;
const HUGE_WORKING_SET: u64 = 15_000;
/// Brings a partial sampled profile's working set to the scale of the two limits above.
const PARTIAL_SCALE: f64 = 0.008;

/// The largest counts that together reach a share of the total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutoff {
    /// The share, in parts per million.
    pub percentile: u32,
    /// The smallest of those counts.
    pub min_count: u64,
    /// How many they are.
    pub counts: u64,
}

/// The distribution of a profile's counts. Percentiles are in parts per million.
///
/// The default summary stands for no profile: in it nothing is hot and nothing is cold.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// How the counts were obtained.
    pub kind: Kind,
    /// The sum of all counts.
    pub total: u64,
    /// The largest count.
    pub max_count: u64,
    /// The largest count that is not a function's entry. Zero in a sampled profile.
    pub max_internal_count: u64,
    /// The largest entry count.
    pub max_function_count: u64,
    /// How many counts there are.
    pub counts: u64,
    /// How many functions have counts.
    pub functions: u64,
    /// The cutoffs, by rising percentile.
    pub cutoffs: Vec<Cutoff>,
    /// For a partial sampled profile, the number of blocks in the code being judged over [`counts`](Self::counts).
    /// It starts at 1, and is not a duty cycle.
    pub partial_ratio: f64,
}

impl Default for Summary {
    fn default() -> Self {
        Summary {
            kind: Kind::Instrumented,
            total: 0,
            max_count: 0,
            max_internal_count: 0,
            max_function_count: 0,
            counts: 0,
            functions: 0,
            cutoffs: Vec::new(),
            partial_ratio: 1.0,
        }
    }
}

/// What is known of how often a call ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallCounts {
    /// The count of its block, which an instrumented profile goes by.
    pub block: Option<u64>,
    /// The count recorded for the call itself, which a sampled profile goes by.
    pub own: Option<u64>,
}

impl CallCounts {
    /// A call with these counts.
    pub fn new(block: Option<u64>, own: Option<u64>) -> Self {
        CallCounts { block, own }
    }
}

/// What is known of how often a function ran.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FunctionCounts {
    /// How often it was entered. Without this, nothing in the function is hot or cold.
    pub entry: Option<u64>,
    /// The count of each block.
    pub blocks: Vec<u64>,
    /// Its calls.
    pub calls: Vec<CallCounts>,
}

impl FunctionCounts {
    /// A function with these counts.
    pub fn new(entry: Option<u64>, blocks: Vec<u64>, calls: Vec<CallCounts>) -> Self {
        FunctionCounts { entry, blocks, calls }
    }
}

impl Summary {
    /// The percentile of plain "hot".
    pub const HOT: u32 = 990_000;
    /// The percentile of plain "cold".
    pub const COLD: u32 = 999_999;

    fn cutoff(&self, percentile: u32) -> Option<&Cutoff> {
        self.cutoffs.iter().find(|cutoff| cutoff.percentile >= percentile)
    }

    /// The minimum count of the first cutoff at or above `percentile`.
    ///
    /// Where the total is so small that the cutoff's share of it rounds to nothing, this is the largest count, so
    /// that code which never ran is not hot.
    pub fn threshold(&self, percentile: u32) -> Option<u64> {
        let cutoff = self.cutoff(percentile)?;
        if cutoff.counts > 0 { Some(cutoff.min_count) } else { Some(self.max_count).filter(|&count| count > 0) }
    }

    /// Whether the count of an instruction, a block or a function's entry is hot.
    pub fn is_hot(&self, count: u64) -> bool {
        self.is_hot_at(Self::HOT, count)
    }

    /// Whether the count of an instruction, a block or a function's entry is cold.
    pub fn is_cold(&self, count: u64) -> bool {
        self.is_cold_at(Self::COLD, count)
    }

    /// Whether `count` is at least the threshold at `percentile`.
    pub fn is_hot_at(&self, percentile: u32, count: u64) -> bool {
        self.threshold(percentile).is_some_and(|threshold| count >= threshold)
    }

    /// Whether `count` is at most the threshold at `percentile`.
    pub fn is_cold_at(&self, percentile: u32, count: u64) -> bool {
        self.threshold(percentile).is_some_and(|threshold| count <= threshold)
    }

    /// The count that this kind of profile gives a call.
    pub fn call_count(&self, call: CallCounts) -> Option<u64> {
        if self.kind == Kind::Instrumented { call.block } else { call.own }
    }

    /// Whether a call site is hot at `percentile`.
    pub fn is_call_hot_at(&self, percentile: u32, call: CallCounts) -> bool {
        self.call_count(call).is_some_and(|count| self.is_hot_at(percentile, count))
    }

    /// Whether a call site is cold at `percentile`. So is one that no sample saw, if its caller has a profile.
    pub fn is_call_cold_at(&self, percentile: u32, call: CallCounts, caller: &FunctionCounts) -> bool {
        let unseen = self.kind != Kind::Instrumented && caller.entry.is_some();
        self.call_count(call).or(unseen.then_some(0)).is_some_and(|count| self.is_cold_at(percentile, count))
    }

    /// Whether a function is hot in the call graph: its entry, any block or, when sampled, its calls' total is.
    pub fn is_function_hot_at(&self, percentile: u32, function: &FunctionCounts) -> bool {
        self.largest(function).is_some_and(|count| self.is_hot_at(percentile, count))
    }

    /// Whether a function is cold in the call graph: its entry, every block and, when sampled, its calls' total are.
    pub fn is_function_cold_at(&self, percentile: u32, function: &FunctionCounts) -> bool {
        self.largest(function).is_some_and(|count| self.is_cold_at(percentile, count))
    }

    fn largest(&self, function: &FunctionCounts) -> Option<u64> {
        let calls = (self.kind != Kind::Instrumented).then(|| sum(function.calls.iter().filter_map(|call| call.own)));
        function.blocks.iter().copied().chain(calls).chain([function.entry?]).max()
    }

    /// The number of hot counts, scaled if the profile is partial.
    pub fn working_set(&self) -> u64 {
        let counts = self.cutoff(Self::HOT).map_or(0, |cutoff| cutoff.counts);
        match self.kind {
            Kind::PartialSampled => (counts as f64 * self.partial_ratio * PARTIAL_SCALE) as u64,
            _ => counts,
        }
    }

    /// Whether the working set is above 12,500.
    pub fn has_large_working_set(&self) -> bool {
        self.working_set() > LARGE_WORKING_SET
    }

    /// Whether the working set is above 15,000.
    pub fn has_huge_working_set(&self) -> bool {
        self.working_set() > HUGE_WORKING_SET
    }
}

/// Makes a [`Summary`] of counts from any source.
#[derive(Clone, Debug)]
pub struct SummaryBuilder {
    summary: Summary,
    frequencies: BTreeMap<u64, u64>,
}

impl SummaryBuilder {
    /// A builder with no counts.
    pub fn new(kind: Kind) -> Self {
        SummaryBuilder { summary: Summary { kind, ..Summary::default() }, frequencies: BTreeMap::new() }
    }

    /// Notes a function and its entry count. This adds no count: pass its first block to `add_count`.
    pub fn add_function(&mut self, entry: u64) {
        self.summary.functions += 1;
        self.summary.max_function_count = self.summary.max_function_count.max(entry);
    }

    /// Adds a function's first block, or the samples of a line or an instruction.
    pub fn add_count(&mut self, count: u64) {
        add(&mut self.summary.total, count);
        self.summary.counts += 1;
        self.summary.max_count = self.summary.max_count.max(count);
        *self.frequencies.entry(count).or_default() += 1;
    }

    /// Adds an instrumented block that is not its function's first.
    pub fn add_internal_count(&mut self, count: u64) {
        self.add_count(count);
        self.summary.max_internal_count = self.summary.max_internal_count.max(count);
    }

    /// Computes the cutoffs.
    pub fn build(self) -> Summary {
        let SummaryBuilder { mut summary, frequencies } = self;
        let mut largest_first = frequencies.into_iter().rev();
        let (mut reached, mut min_count, mut counts) = (0u128, 0, 0);
        for percentile in CUTOFFS {
            let wanted = u128::from(summary.total) * u128::from(percentile) / MILLION;
            while reached < wanted
                && let Some((count, times)) = largest_first.next()
            {
                reached += u128::from(count) * u128::from(times);
                min_count = count;
                counts += times;
            }
            summary.cutoffs.push(Cutoff { percentile, min_count, counts });
        }
        summary
    }
}
