//! A record of what has been put in the caches, from which the same can be put in another process.

use std::ops::Range;

use reopt_check::Constant;
use reopt_rewrite::Fragment;

use crate::patching::arena::Region;

#[derive(Default)]
pub(crate) struct Tape {
    /// With their arenas.
    pub taken: Vec<(usize, Region, Range<u64>)>,
    pub fragments: Vec<Taped>,
    /// What their proofs have read.
    pub constants: Vec<Constant>,
}

pub(crate) struct Taped {
    /// With the bytes that were installed.
    pub fragment: Fragment,
    pub is_optimized: bool,
    pub tables_at: u64,
}
