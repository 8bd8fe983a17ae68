//! Measuring what the traces are worth, with no hardware counters and no help from the program.

mod command;
mod estimate;
mod meter;

pub(crate) use command::Metric;
pub(crate) use estimate::{MIN_PAIRS, Pair, Slice, estimate};
pub(crate) use meter::Meter;
