//! The patches that lead into optimized code.

use reopt_rewrite::optimize::Optimized;
use reopt_rewrite::sites;

use crate::error::Result;
use crate::patching::arena::Owner;
use crate::patching::target::Target;
use crate::patching::text::Bytes;
use crate::patching::{call_doors, patcher};

/// Also installs the stubs that some of them need. `way_in` gives the copy of an original address.
pub(super) fn patches(
    target: &mut Target,
    (arena, owner): (usize, Owner),
    optimized: &Optimized,
    way_in: impl Fn(u64) -> Option<u64> + Copy,
) -> Result<Vec<(u64, Bytes)>> {
    let (looped, direct): (Vec<u64>, Vec<u64>) =
        optimized.sites.iter().partition(|at| optimized.looped_calls.binary_search(at).is_ok());
    let entry = |at: u64| sites::entry(at, &patcher::instruction(&target.modules, at)?, way_in);
    let mut patches: Vec<(u64, Bytes)> = direct.into_iter().filter_map(entry).collect();
    let stubs =
        call_doors::install(target, (arena, owner), looped.into_iter().filter_map(|at| Some((at, way_in(at)?))))?;
    patches.extend(stubs.into_iter().filter_map(|(at, stub)| patcher::door(&target.modules, at, stub)));
    Ok(patches)
}
