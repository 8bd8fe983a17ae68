//! The patches that lead into optimized code.

use std::sync::Arc;

use reopt_rewrite::optimize::Optimized;
use reopt_rewrite::{runtime, sites};

use crate::error::Result;
use crate::patching::arena::{Owner, Region};
use crate::patching::cache::{Installable, Placement};
use crate::patching::patcher;
use crate::patching::target::Target;
use crate::patching::text::Bytes;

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
    let door = |at: u64| {
        let module = target.modules.at(at)?;
        Some((Arc::new(module.image.frame(module.svma(at), module.bias).ok()?), at, way_in(at)?))
    };
    let doors: Vec<_> = looped.into_iter().filter_map(door).collect();
    if !doors.is_empty() {
        let (routine, stubs) = runtime::call_doors(target.cache.arenas[arena].room(Region::Counting), &doors)?;
        target.install(Installable::Routine(&routine), Placement::Support(arena, owner))?;
        let patch = |(&(_, at, _), stub)| patcher::door(&target.modules, at, stub);
        patches.extend(doors.iter().zip(stubs).filter_map(patch));
    }
    Ok(patches)
}
