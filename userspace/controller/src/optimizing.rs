//! From counts to layouts that are in use, and the measurements that say how well those serve.

pub mod guesses;
pub mod heat;
pub mod huge_data;
pub mod installed;
pub mod layouts;
pub mod meter;
pub mod metric;
pub mod optimizer;
pub mod phases;
pub mod pool;
pub mod prefetches;
pub mod reclaim;
pub mod warm;
