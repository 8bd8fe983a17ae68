//! The space for optimized code that `reopt cc` reserves in a program's text.
//!
//! Its one unwind entry says that there is no caller. Unwinders that ask the loader get our entries instead, since our
//! routine answers first. Those that list the loaded objects meet the program first, so the space is not used with them.

use std::ops::Range;

use crate::patching::arena::Region;
use crate::patching::modules::Module;
use crate::patching::target::Target;
use crate::patching::{placement, unwinders};

/// The free part of the space that an arena's optimized code can go in.
pub(crate) fn room_in_text(target: &mut Target, arena: usize) -> Option<Range<u64>> {
    if !can_unwind_in_text(target) {
        return None;
    }
    let served: Vec<&Module> =
        target.modules.iter().filter(|module| target.cache.arena_reaching(&module.extent) == Some(arena)).collect();
    let serves_all = |space: &&Range<u64>| served.iter().all(|module| placement::reaches(space, &module.extent));
    let lenders = served.iter().filter(|module| module.permanent && module.refusal.is_none());
    let spaces = lenders.filter_map(|module| Some((module.is_main, module.cache_space.as_ref().filter(serves_all)?)));
    let (_, space) = spaces.max_by_key(|&(is_main, space)| (is_main, space.end - space.start))?;
    target.cache.arenas[arena].borrow_text(space);
    // An adopted header is the target's word.
    let room = target.cache.arenas[arena].room(Region::InText);
    (space.start <= room.start && room.end == space.end).then_some(room)
}

fn can_unwind_in_text(target: &Target) -> bool {
    target.list_wrappers.is_some() && unwinders::all_ask_the_loader(&target.modules)
}

/// Whether there is code in the space that some unwinder could not walk.
pub(crate) fn is_text_stranded(target: &Target) -> bool {
    target.cache.arenas.iter().any(|arena| !arena.used(Region::InText).is_empty()) && !can_unwind_in_text(target)
}
