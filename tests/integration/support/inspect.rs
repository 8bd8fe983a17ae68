//! A process seen from outside, through `/proc` and perf, without trusting anything that `reopt` says.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use reopt_image::trigger_note::TriggerNote;
use reopt_process::{Backing, Mapping, Sampler};

use super::wait_until;

/// A process that the test started, or a descendant of one.
#[derive(Clone, Copy, Debug)]
pub struct Process(pub i32);

impl Process {
    #[track_caller]
    fn open(self) -> reopt_process::Target {
        reopt_process::Target::open(self.0).unwrap()
    }

    #[track_caller]
    pub fn mappings(self) -> Vec<Mapping> {
        self.open().mappings().unwrap()
    }

    #[track_caller]
    pub fn read(self, at: u64, len: usize) -> Vec<u8> {
        self.open().read_vec(at, len).unwrap()
    }

    /// The text after `key:` in its status file.
    #[track_caller]
    pub fn status(self, key: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap().trim().to_owned()
    }

    /// Its anonymous executable mappings, which are code caches unless the program makes code itself.
    #[track_caller]
    pub fn caches(self) -> Vec<Range<u64>> {
        let caches = self.mappings().into_iter().filter(|map| map.executable && map.backing == Backing::Anonymous);
        caches.map(|map| map.range).collect()
    }

    /// The `reopt_cache_space` of each file that `reopt cc` linked.
    #[track_caller]
    pub fn cache_spaces(self) -> Vec<Range<u64>> {
        let (target, mappings) = (self.open(), self.mappings());
        let space = |map: &Mapping| {
            let note = TriggerNote::from_file(&target.open_mapped(map).ok()?).ok()??;
            let trigger = map.range.start + note.trigger_file_offset.checked_sub(map.file_offset)?;
            let bias = trigger.wrapping_sub(note.trigger.0);
            Some(note.cache_space.start.loaded(bias)..note.cache_space.end.loaded(bias))
        };
        mappings.iter().filter(|map| map.executable).filter_map(space).collect()
    }

    /// The address of each byte of code that differs from its file, with the file's name. Cache spaces hold no code of
    /// the program's.
    #[track_caller]
    pub fn changed_text(self) -> Vec<(u64, String)> {
        let (target, mut changed) = (self.open(), Vec::new());
        for map in target.mappings().unwrap().into_iter().filter(|map| map.executable) {
            let Backing::File { path, .. } = &map.backing else { continue };
            let file = File::open(target.mapped_path(&map)).unwrap();
            let len = (map.range.end - map.range.start).min(file.metadata().unwrap().len() - map.file_offset);
            let (memory, mut stored) = (target.read_vec(map.range.start, len as usize).unwrap(), vec![0; len as usize]);
            file.read_exact_at(&mut stored, map.file_offset).unwrap();
            if memory != stored {
                let name = path.file_name().unwrap().to_string_lossy().into_owned();
                let differing = map.range.zip(memory.iter().zip(&stored)).filter(|(_, (now, was))| now != was);
                changed.extend(differing.map(|(at, _)| (at, name.clone())));
            }
        }
        let spaces = self.cache_spaces();
        changed.retain(|(at, _)| !spaces.iter().any(|space| space.contains(at)));
        changed
    }

    /// The names of the files whose code is changed, sorted.
    #[track_caller]
    pub fn patched_files(self) -> Vec<String> {
        let names: std::collections::BTreeSet<String> = self.changed_text().into_iter().map(|(_, name)| name).collect();
        names.into_iter().collect()
    }

    #[track_caller]
    pub fn assert_text_is_original(self) {
        let changed = self.changed_text();
        assert!(changed.is_empty(), "{} bytes of text differ from their files, first {:x?}", changed.len(), changed[0]);
    }

    /// Not even a cache has been mapped.
    #[track_caller]
    pub fn assert_untouched(self) {
        self.assert_text_is_original();
        assert_eq!(self.caches(), []);
    }

    #[track_caller]
    pub fn assert_no_writable_code(self) {
        assert_eq!(self.mappings().into_iter().find(|map| map.writable && map.executable), None);
    }

    /// Where its threads are, at `count` or more moments of their time in user code.
    #[track_caller]
    pub fn samples(self, count: usize) -> Vec<u64> {
        let (target, mut addresses) = (self.open(), Vec::new());
        let mut sampler = Sampler::start(&target, 1999).unwrap();
        wait_until("samples", || {
            assert!(target.is_alive(), "process {} has ended", self.0);
            addresses.extend(sampler.drain().iter().map(|sample| sample.ip));
            addresses.len() >= count
        });
        addresses
    }

    #[track_caller]
    pub fn share_in_cache(self) -> f64 {
        let (samples, caches) = (self.samples(100), [self.caches(), self.cache_spaces()].concat());
        samples.iter().filter(|at| caches.iter().any(|cache| cache.contains(at))).count() as f64 / samples.len() as f64
    }

    /// Waits until most of its time goes to code in a cache.
    #[track_caller]
    pub fn assert_runs_from_cache(self) {
        wait_until("most samples to fall in the cache", || self.share_in_cache() > 0.5);
    }

    /// Waits until none of its time does.
    #[track_caller]
    pub fn assert_leaves_cache(self) {
        wait_until("no sample to fall in the cache", || self.share_in_cache() == 0.0);
    }
}
