//! The agent's view of the store: the builds that were blocked when it was opened or have crashed since, and its size.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use reopt_controller::StoreKind;
use reopt_controller::family::{Event, EventKind};

use super::config::StoreTable;

pub struct Store {
    pub files: Arc<reopt_controller::Store>,
    bytes: u64,
    blocked: BTreeSet<String>,
    /// Blocked builds whose files could not be written.
    unsaved: BTreeSet<String>,
}

impl Store {
    pub fn open(table: &StoreTable) -> Result<Self> {
        let files = crate::store::open(&table.path.0, table.max_size)?;
        // A file of any version blocks its build, so none is read.
        let blocked = files.files()?.into_iter().filter(|(_, kinds)| kinds.contains_key(&StoreKind::Blocked));
        let blocked = blocked.map(|(build_id, _)| build_id).collect();
        Ok(Self { bytes: files.evict(true)?, files, blocked, unsaved: BTreeSet::new() })
    }

    /// Goes over to a store that has just been opened.
    pub fn replace(&mut self, new: Self) {
        *self = Self { unsaved: std::mem::take(&mut self.unsaved), ..new };
    }

    pub fn hear(&mut self, event: &Event) -> Result<()> {
        let has_changed = self.files.hear(event);
        if matches!(event.what, EventKind::Crashed(_)) {
            let is_saved = self.files.has(&event.build_id, StoreKind::Blocked);
            if is_saved { &mut self.blocked } else { &mut self.unsaved }.insert(event.build_id.clone());
        }
        if has_changed? {
            self.bytes = self.files.evict(true)?;
        }
        Ok(())
    }

    pub fn is_blocked(&self, build_id: &str) -> bool {
        self.blocked.contains(build_id) || self.unsaved.contains(build_id)
    }

    pub fn blocked(&self) -> impl Iterator<Item = &String> {
        self.blocked.union(&self.unsaved)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::path::Path;
    use std::time::{Duration, SystemTime};

    use reopt_controller::{Progress, Speedup};
    use reopt_profile::Profile;

    use super::super::config::Absolute;
    use super::*;

    fn open(folder: &Path, max_size: u64) -> Store {
        Store::open(&StoreTable { path: Absolute(folder.into()), max_size }).unwrap()
    }

    fn profiled(build_id: &str) -> Event {
        let mut profile = Profile::new(reopt_profile::Kind::Instrumented);
        let id = profile.add_module(build_id, "/bin/demo");
        profile[id].add_block(0..10, 5);
        Event::new(1, "demo", build_id, EventKind::Profiled(profile.into()))
    }

    #[test]
    fn code_goes_first_and_then_the_profile_that_was_used_longest_ago_and_no_other_file_goes() {
        let (folder, ids) = (tempfile::tempdir().unwrap(), ["aaaaaaaa", "bbbbbbbb", "cccccccc"]);
        let (mut store, foreign) = (open(folder.path(), u64::MAX), folder.path().join("mine.profile"));
        fs::write(&foreign, [0; 9999]).unwrap();
        for (seconds, id) in (1..).zip(&ids[..2]) {
            store.hear(&profiled(id)).unwrap();
            let file = File::open(store.files.path(id, StoreKind::Profile).unwrap()).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        fs::write(folder.path().join("bbbbbbbb.code"), "newer than all").unwrap();
        let (two, mut store) = (store.bytes(), open(folder.path(), store.bytes()));
        assert!(!store.files.has(ids[1], StoreKind::Code));
        store.files.load_profile(ids[0]).unwrap();
        store.hear(&profiled(ids[2])).unwrap();
        assert_eq!(ids.map(|id| store.files.load_profile(id).unwrap().is_some()), [true, false, true]);
        assert_eq!((store.bytes(), foreign.exists()), (two, true));
        assert!(store.hear(&profiled("../escape")).is_err());
    }

    #[test]
    fn only_a_loss_of_the_whole_code_removes_what_other_rules_share() {
        let (folder, id) = (tempfile::tempdir().unwrap(), "aaaaaaaa");
        let mut store = open(folder.path(), u64::MAX);
        store.hear(&profiled(id)).unwrap();
        for (estimate, is_partial, stays) in [(1.03, false, true), (0.9, true, true), (0.9, false, false)] {
            let speedup = Speedup { estimate, low: estimate, high: estimate };
            let what = EventKind::Progress(Progress::RolledBack { speedup, retry_after: None });
            store.hear(&Event { is_partial, ..Event::new(1, "demo", id, what) }).unwrap();
            assert_eq!(store.files.has(id, StoreKind::Profile), stays, "{estimate} {is_partial}");
        }
    }

    #[test]
    fn the_version_1_sample_blocks_its_build() {
        let (folder, sample) = (tempfile::tempdir().unwrap(), include_str!("../../../controller/samples/v1.blocked"));
        fs::write(folder.path().join("0123abcd.blocked"), sample).unwrap();
        let store = open(folder.path(), 0);
        assert_eq!((store.is_blocked("0123abcd"), store.is_blocked("0123abce")), (true, false));
    }
}
