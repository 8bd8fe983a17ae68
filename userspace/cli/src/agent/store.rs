//! What the agent keeps over restarts: `BUILD_ID.profile` for each executable that it has profiled, and
//! `BUILD_ID.blocked` for each that has crashed. Only profiles are ever evicted.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use reopt_profile::{Profile, replace_file};

use super::config::StoreTable;

const PROFILE: &str = "profile";
const BLOCKED: &str = "blocked";
const BLOCK_VERSION: u64 = 1;

pub struct Store {
    folder: PathBuf,
    max_size: u64,
    bytes: u64,
    blocked: BTreeSet<String>,
    /// Blocked builds whose files could not be written.
    unsaved: BTreeSet<String>,
}

impl Store {
    pub fn open(table: &StoreTable) -> Result<Self> {
        let folder = table.path.0.clone();
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created.map_err(|error| anyhow::anyhow!("cannot use {} as the store: {error}", folder.display()))?;
        let (blocked, unsaved) = Default::default();
        let mut store = Self { folder, max_size: table.max_size, bytes: 0, blocked, unsaved };
        // A file of any version blocks its build, so none is read.
        store.blocked = store.files(BLOCKED)?.into_iter().map(|(build_id, _)| build_id).collect();
        store.evict()?;
        Ok(store)
    }

    /// Goes over to a store that has just been opened.
    pub fn replace(&mut self, new: Self) {
        *self = Self { unsaved: std::mem::take(&mut self.unsaved), ..new };
    }

    /// The build ID and path of each of our files of one kind. The folder may hold others.
    fn files(&self, kind: &str) -> Result<Vec<(String, PathBuf)>> {
        let entries = fs::read_dir(&self.folder).with_context(|| self.folder.display().to_string())?;
        let ours = |path: PathBuf| {
            let build_id = path.file_name()?.to_str()?.strip_suffix(kind)?.strip_suffix('.')?;
            is_build_id(build_id).then(|| (build_id.to_owned(), path.clone()))
        };
        Ok(entries.flatten().filter_map(|entry| ours(entry.path())).collect())
    }

    /// A build ID comes from the target's file.
    fn path(&self, build_id: &str, kind: &str) -> Result<PathBuf> {
        ensure!(is_build_id(build_id), "a build ID of {} characters cannot name a file", build_id.len());
        Ok(self.folder.join(format!("{build_id}.{kind}")))
    }

    pub fn load(&self, build_id: &str) -> Result<Option<Profile>> {
        let Some(path) = self.path(build_id, PROFILE).ok().filter(|path| path.is_file()) else { return Ok(None) };
        let profile = Profile::load(&path)?;
        let has_counts = |(_, module): (_, &reopt_profile::Module)| !module.blocks().is_empty();
        let is_its = profile.modules().any(|(_, module)| module.build_id() == build_id);
        ensure!(is_its && profile.modules().any(has_counts), "{} has no counts of that build", path.display());
        // In a store that cannot be written to, nothing is evicted either.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Ok(Some(profile))
    }

    pub fn save(&mut self, build_id: &str, profile: &Profile) -> Result<()> {
        let (path, draft) = (self.path(build_id, PROFILE)?, self.path(build_id, "draft")?);
        profile.save(&draft)?;
        let fits = fs::metadata(&draft).is_ok_and(|found| found.len() <= self.max_size);
        if !fits {
            remove(&draft)?;
            bail!("{} would be larger than max_size", path.display());
        }
        fs::rename(&draft, &path).with_context(|| path.display().to_string())?;
        self.evict()
    }

    pub fn discard(&mut self, build_id: &str) -> Result<()> {
        remove(&self.path(build_id, PROFILE)?)?;
        self.evict()
    }

    /// Removes the profiles that were used longest ago, until the rest fit.
    fn evict(&mut self) -> Result<()> {
        let dated = |(_, path): (String, PathBuf)| {
            fs::metadata(&path).and_then(|found| Ok((found.modified()?, found.len(), path))).ok()
        };
        let mut profiles: Vec<_> = self.files(PROFILE)?.into_iter().filter_map(dated).collect();
        profiles.sort_unstable();
        self.bytes = profiles.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in profiles {
            if self.bytes > self.max_size {
                remove(&path)?;
                self.bytes -= len;
            }
        }
        Ok(())
    }

    pub fn block(&mut self, build_id: &str, name: &str, signal: &str) -> Result<()> {
        self.unsaved.insert(build_id.to_owned());
        let text = block_record(name, signal, SystemTime::now());
        write(&self.path(build_id, BLOCKED)?, text.as_bytes())?;
        self.blocked.extend(self.unsaved.take(build_id));
        Ok(())
    }

    pub fn is_blocked(&self, build_id: &str) -> bool {
        self.blocked.contains(build_id) || self.unsaved.contains(build_id)
    }

    pub fn blocked_builds(&self) -> usize {
        self.blocked.union(&self.unsaved).count()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

fn is_build_id(text: &str) -> bool {
    let digits = text.strip_prefix("crc32-").unwrap_or(text);
    (8..=200).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

fn block_record(name: &str, signal: &str, time: SystemTime) -> String {
    let time = humantime::format_rfc3339_seconds(time).to_string();
    format!("{}\n", serde_json::json!({ "version": BLOCK_VERSION, "name": name, "signal": signal, "time": time }))
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_file(path, |file| file.write_all(bytes)).with_context(|| path.display().to_string())
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| path.display().to_string()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::config::Absolute;
    use super::*;

    fn open(folder: &Path, max_size: u64) -> Store {
        Store::open(&StoreTable { path: Absolute(folder.into()), max_size }).unwrap()
    }

    fn profile(build_id: &str) -> Profile {
        let mut profile = Profile::new(reopt_profile::Kind::Instrumented);
        let id = profile.add_module(build_id, "/bin/demo");
        profile[id].add_block(0..10, 5);
        profile
    }

    #[test]
    fn the_profile_that_was_used_longest_ago_goes_first_and_no_other_file_goes() {
        let (folder, ids) = (tempfile::tempdir().unwrap(), ["aaaaaaaa", "bbbbbbbb", "cccccccc"]);
        let (mut store, foreign) = (open(folder.path(), u64::MAX), folder.path().join("mine.profile"));
        fs::write(&foreign, [0; 9999]).unwrap();
        for (seconds, id) in (1..).zip(&ids[..2]) {
            store.save(id, &profile(id)).unwrap();
            let file = File::open(store.path(id, PROFILE).unwrap()).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        let (two, mut store) = (store.bytes(), open(folder.path(), store.bytes()));
        store.load(ids[0]).unwrap();
        store.save(ids[2], &profile(ids[2])).unwrap();
        assert_eq!(ids.map(|id| store.load(id).unwrap().is_some()), [true, false, true]);
        assert_eq!((store.bytes(), foreign.exists()), (two, true));
        assert!(store.save("../escape", &profile("../escape")).is_err());
    }

    #[test]
    fn the_version_1_sample_blocks_its_build_and_is_what_is_written() {
        let (folder, sample) = (tempfile::tempdir().unwrap(), include_str!("../../samples/v1.blocked"));
        fs::write(folder.path().join("0123abcd.blocked"), sample).unwrap();
        let store = open(folder.path(), 0);
        assert_eq!((store.is_blocked("0123abcd"), store.is_blocked("0123abce")), (true, false));
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(parse(&block_record("postgres", "SIGSEGV", SystemTime::UNIX_EPOCH)), parse(sample));
    }
}
