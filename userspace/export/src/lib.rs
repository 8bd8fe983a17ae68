//! Internal to reopt, with no stable interface.
//!
//! Gives a profile's addresses their names and source lines ([`symbols`]), and on top of that answers questions
//! ([`query`]), writes reports ([`report`]) and writes other tools' formats. Nothing here touches a process.

pub mod bolt;
mod counts;
pub mod input;
pub mod lcov;
pub mod llvm;
pub mod pprof;
pub mod query;
pub mod report;
pub mod stacks;
pub mod symbols;

pub(crate) fn add(total: &mut u64, count: u64) {
    *total = total.saturating_add(count);
}

pub(crate) fn sum(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
