//! The stubs through which a patched call leads to a copy of itself.

use std::sync::Arc;

use reopt_rewrite::runtime::{self, CallDoor};
use reopt_rewrite::sites;

use super::arena::{Owner, Region};
use super::cache::{Installable, Placement};
use super::patcher;
use super::target::Target;
use crate::error::{Error, Result};

/// For each call and the place that stands for it. Returns the calls that have got one, each with its stub.
pub(crate) fn install(
    target: &mut Target,
    (arena, owner): (usize, Owner),
    calls: impl IntoIterator<Item = (u64, u64)>,
) -> Result<Vec<(u64, u64)>> {
    let door = |(at, to): (u64, u64)| {
        let (module, bytes) = (target.modules.at(at)?, patcher::instruction(&target.modules, at)?);
        let callee = sites::leads_to(at, *bytes.first_chunk()?).filter(|callee| module.extent.contains(callee))?;
        Some(CallDoor { frame: Arc::new(module.image.frame(module.svma(at), module.bias).ok()?), at, callee, to })
    };
    let doors: Vec<CallDoor> = calls.into_iter().filter_map(door).collect();
    if doors.is_empty() {
        return Ok(Vec::new());
    }
    let state = target.swapper.recall.ok_or(Error::ModuleChanged)?;
    let (routine, stubs) = runtime::call_doors(target.cache.arenas[arena].room(Region::Counting), state.0, &doors)?;
    target.install(Installable::Routine(&routine), Placement::Support(arena, owner))?;
    Ok(doors.iter().map(|door| door.at).zip(stubs).collect())
}
