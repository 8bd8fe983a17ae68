//! What the engine keeps for one build of a program: its profile, its code and its figures.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Instant;

use reopt_policy::Speedup;
use reopt_profile::Profile;

use super::shared::SharedCode;

/// A profile in which less than this share of the work is new is not worth replacing every member's code for.
const NOVEL_SHARE: f64 = 0.1;

pub(super) struct Build {
    pub name: String,
    pub code: Option<Arc<SharedCode>>,
    /// The latest profile that its pilots have brought, even if its code has lost a trial since.
    pub counted: Option<Arc<Profile>>,
    /// What has been said about it.
    pub notes: BTreeSet<String>,
    /// How many members have had its code.
    pub processes: usize,
    pub speedup: Option<Speedup>,
    pub share_in_cache: Option<f64>,
    pub last_member: Instant,
}

impl Build {
    pub fn new(name: String, profile: Option<Arc<Profile>>) -> Self {
        let (code, counted, notes, processes, speedup, share_in_cache) = Default::default();
        let mut build =
            Self { name, code, counted, notes, processes, speedup, share_in_cache, last_member: Instant::now() };
        build.set_profile(profile);
        build
    }

    pub fn profile(&self) -> Option<Arc<Profile>> {
        self.code.as_ref().map(|code| Arc::clone(&code.profile))
    }

    pub fn set_profile(&mut self, profile: Option<Arc<Profile>>) {
        (self.code, self.share_in_cache) = (profile.map(|profile| Arc::new(SharedCode::new(profile))), None);
    }

    /// Takes in a pilot's counts if they hold something new, or if `is_collecting`. Returns the new profile if it did.
    pub fn learn(&mut self, mut fresh: Profile, is_collecting: bool) -> Option<Arc<Profile>> {
        if let Some(known) = self.profile() {
            let is_worthwhile = is_collecting || novel_share(&known, &fresh) >= NOVEL_SHARE;
            if !is_worthwhile || fresh.merge(&known, NonZeroU64::MIN).is_err() {
                return None;
            }
        }
        self.counted = Some(Arc::new(fresh));
        self.set_profile(self.counted.clone());
        self.profile()
    }
}

/// The share of the work in `fresh` that is in blocks which `known` has seldom or never seen run.
fn novel_share(known: &Profile, fresh: &Profile) -> f64 {
    let (mut novel, mut total) = (0.0, 0.0);
    for (_, module) in fresh.modules() {
        let theirs = known.modules().find(|(_, theirs)| theirs.build_id() == module.build_id());
        for (&start, block) in module.blocks() {
            let work = block.count as f64 * block.end.saturating_sub(start) as f64;
            let is_known = theirs.and_then(|(id, _)| known.execution_count(id.at(start))).is_some_and(|runs| runs > 1);
            (novel, total) = (novel + if is_known { 0.0 } else { work }, total + work);
        }
    }
    novel / f64::max(total, 1.0)
}

#[cfg(test)]
mod tests {
    use reopt_profile::{Function, Kind};

    use super::*;

    fn profile(counts: [u64; 2]) -> Profile {
        let mut profile = Profile::new(Kind::Instrumented);
        let id = profile.add_module("ab12", "/bin/demo");
        profile[id].add_function(0, Function::counted(20));
        profile[id].add_block(0..10, counts[0]);
        profile[id].add_block(10..20, counts[1]);
        profile
    }

    #[test]
    fn only_counts_with_new_work_replace_the_profile_and_the_old_work_stays() {
        let mut build = Build::new("demo".into(), Some(Arc::new(profile([1000, 0]))));
        assert!(build.learn(profile([950, 50]), false).is_none());
        assert!(build.learn(profile([0, 500]), false).is_some());
        assert_eq!(build.profile().as_deref(), Some(&profile([1000, 500])));
        assert_eq!(build.counted, build.profile());
    }
}
