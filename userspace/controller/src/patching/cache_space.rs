//! The space for optimized code that `reopt cc` reserves in a program's text.
//!
//! Its one unwind entry says that there is no caller, but our wrappers answer first for what is in it. The unwinder of a
//! static program may never ask them, since it has the program's entries registered, so there the space is not used.

use std::ops::Range;

use crate::patching::arena::{Arena, Region};
use crate::patching::modules::Module;
use crate::patching::placement;
use crate::patching::target::Target;

/// The free part of the space that an arena's optimized code can go in.
pub(crate) fn room_in_text(target: &mut Target, arena: usize) -> Option<Range<u64>> {
    if target.call_free.is_some()
        || target.modules.iter().any(|module| module.is_main && module.image.needed.is_empty())
    {
        return None;
    }
    let served: Vec<&Module> =
        target.modules.iter().filter(|module| target.cache.arena_reaching(&module.extent) == Some(arena)).collect();
    let serves_all = |space: &&Range<u64>| served.iter().all(|module| placement::reaches(space, &module.extent));
    let lenders = served.iter().filter(|module| module.permanent && module.refusal.is_none());
    let spaces = lenders.filter_map(|module| Some((module.is_main, module.cache_space.as_ref().filter(serves_all)?)));
    let (_, space) = spaces.max_by_key(|&(is_main, space)| (is_main, space.end - space.start))?;
    if target.cache.arenas[arena].text().is_none() {
        // An arena that has no more room may have had it before.
        let earlier = target.cache.arenas.iter().flat_map(Arena::extents).filter(|(it, _)| space.contains(&it.start));
        let start = earlier.map(|(extent, _)| extent.end).fold(space.start, u64::max);
        target.cache.arenas[arena].borrow_text(start.min(space.end)..space.end);
    }
    // An adopted header is the target's word.
    let room = target.cache.arenas[arena].room(Region::InText);
    (space.start <= room.start && room.end <= space.end).then_some(room)
}
