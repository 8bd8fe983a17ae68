//! Hot loops: their regions, the copy that counts the paths through one, and which paths deserve a trace.

mod choice;
mod copy;
mod nesting;
mod region;

pub use choice::{Limits, LoopCounts, PathCount, Rejection, choose};
pub use copy::{PathCopies, Request, emit, record};
pub use region::{Edge, Flow, Lead, Region, RegionBlock};

/// The path register starts at one, so this many of its bits are left for decisions.
pub const MAX_PATH_BITS: u32 = u64::BITS - 1;
