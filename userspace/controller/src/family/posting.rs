//! Telling `reopt status` what only the family as a whole knows.

use std::collections::{BTreeMap, BTreeSet};

use super::following::Family;
use crate::engine::events::Host;
use crate::inspect::status::{Bulletin, Notice};

impl Family {
    pub(super) fn post_bulletin(&mut self, host: &dyn Host) {
        let absent = || Notice { name: "A build".into(), is_blocked: true, ..Notice::default() };
        let mut builds: BTreeMap<String, Notice> = host.blocked().into_iter().map(|id| (id, absent())).collect();
        for build in self.engine.overview().builds {
            let notice = builds.entry(build.build_id.clone()).or_default();
            (notice.name, notice.is_blocked) = (build.name, host.is_blocked(&build.build_id));
            notice.cpu_seconds_saved += build.cpu_seconds_saved;
        }
        let (census, mut rules) = (&self.records.census, BTreeSet::new());
        for (pid, member) in &self.engine.members {
            rules.extend(census.seen.get(pid).and_then(|seen| Some((&member.build_id, seen.rule()?))));
        }
        for (build_id, rule) in rules {
            builds
                .get_mut(build_id)
                .into_iter()
                .for_each(|it| it.rules.extend(self.settings.rules.get(rule).map(ToString::to_string)));
        }
        self.board.post(Bulletin { is_killed: self.settings.is_killed, builds, ..Bulletin::default() });
    }
}
