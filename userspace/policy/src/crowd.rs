//! Builds with many busy processes that each run only now and then, as a database's backends do.
//!
//! They share the pages of their own code, and so its place in the processor's caches. So do the children of an optimized
//! parent. But a process that is optimized in place has a copy to itself, which is cold at each of its turns, and that can
//! cost more than the layout gains. Once its siblings have such copies, no trial can tell: the original is then cold too.
//! So a crowd gets them only after a trial in its midst has proved that they pay.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::build::Crowd;
use crate::member::{BUSY, Holding, Member};
use crate::protocol::Scope;
use crate::state::State;

const LEAST_MEMBERS: usize = 4;
/// The loads of a process that takes turns with others.
const LOADS: Range<f64> = BUSY..0.7;

fn takes_turns(member: &Member) -> bool {
    LOADS.contains(&member.load) && !member.is_parent
}

impl State {
    /// A given profile is the user's word that the code pays.
    pub fn find_crowds(&mut self) {
        let mut sizes = BTreeMap::<&str, usize>::new();
        let applies = self.settings.scope == Scope::Family && !self.settings.has_given_profile;
        for member in self.members.values().filter(|member| applies && takes_turns(member)) {
            *sizes.entry(&member.build).or_default() += 1;
        }
        for (id, _) in sizes.into_iter().filter(|&(_, size)| size >= LEAST_MEMBERS) {
            let new = self.builds.get_mut(id).filter(|build| build.crowd == Crowd::None);
            new.into_iter().for_each(|build| build.crowd = Crowd::Unproved);
        }
    }

    /// Whether the build's pilot is tried against code that most of its siblings keep warm.
    pub fn can_prove_copies(&self, build: &str) -> bool {
        let crowd = self.members.values().filter(|member| *member.build == *build && takes_turns(member));
        let (all, with_code) =
            (crowd.clone().count(), crowd.filter(|it| matches!(it.holding, Holding::Code(_))).count());
        with_code * 2 <= all
    }
}
