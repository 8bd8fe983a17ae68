//! The space for optimized code that `reopt cc` reserves in a program's text.
//!
//! Its one unwind entry says that there is no caller. Unwinders that ask the loader get our entries instead, since our
//! routine answers first. Those that list the loaded objects meet the program first, so the space is not used with them.

use std::ops::Range;

use crate::arena::Region;
use crate::modules::Module;
use crate::subject::Subject;
use crate::{placement, unwinders};

impl Subject {
    /// The free part of the space that an arena's optimized code can go in.
    pub fn room_in_text(&mut self, arena: usize) -> Option<Range<u64>> {
        if !self.can_unwind_in_text() {
            return None;
        }
        let served: Vec<&Module> =
            self.modules.iter().filter(|module| self.cache.arena_reaching(&module.extent) == Some(arena)).collect();
        let serves_all = |space: &&Range<u64>| served.iter().all(|module| placement::reaches(space, &module.extent));
        let lenders = served.iter().filter(|module| module.permanent && module.refusal.is_none());
        let spaces =
            lenders.filter_map(|module| Some((module.is_main, module.cache_space.as_ref().filter(serves_all)?)));
        let (_, space) = spaces.max_by_key(|&(is_main, space)| (is_main, space.end - space.start))?;
        self.cache.arenas[arena].borrow_text(space);
        // An adopted header is the target's word.
        let room = self.cache.arenas[arena].room(Region::InText);
        (space.start <= room.start && room.end == space.end).then_some(room)
    }

    fn can_unwind_in_text(&self) -> bool {
        self.has_hooks && unwinders::all_ask_the_loader(&self.modules)
    }

    /// Whether there is code in the space that some unwinder could not walk.
    pub fn is_text_stranded(&self) -> bool {
        self.cache.arenas.iter().any(|arena| !arena.used(Region::InText).is_empty()) && !self.can_unwind_in_text()
    }
}
