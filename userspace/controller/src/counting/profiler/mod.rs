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
mod portable;
mod snapshot;
mod state;
mod tally;
mod taps;

pub(crate) use approach::Approach;
pub(crate) use gate_budget::FEW_MODULES;
pub(crate) use observed::Observed;
pub(crate) use portable::{Legend, Wiring};
pub(crate) use snapshot::Snapshot;
pub(crate) use state::{FUEL, GateBudget, Profiler, Requests};
pub(crate) use tally::Counts;
pub(crate) use taps::affordable_taps;
