//! A process seen from outside, through `/proc` and perf, without trusting anything that `reopt` says.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use reopt_image::trigger_note::TriggerNote;
use reopt_process::Sampler;

use super::{Mapping, PATIENCE, wait_for, wait_until};

/// A process that the test started, or a descendant of one.
#[derive(Clone, Copy, Debug)]
pub struct Process(pub i32);

impl Process {
    fn try_read(self, at: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        File::open(format!("/proc/{}/mem", self.0))?.read_exact_at(&mut bytes, at).map(|()| bytes)
    }

    #[track_caller]
    pub fn read(self, at: u64, len: usize) -> Vec<u8> {
        self.try_read(at, len).unwrap()
    }

    /// As a debugger writes.
    #[track_caller]
    pub fn write(self, at: u64, bytes: &[u8]) {
        File::options().write(true).open(format!("/proc/{}/mem", self.0)).unwrap().write_all_at(bytes, at).unwrap();
    }

    /// A file of its folder in `/proc`, whose names can be any bytes.
    #[track_caller]
    pub(super) fn proc_text(self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", self.0)).unwrap()).into_owned()
    }

    /// The text after `key:` in its status file.
    #[track_caller]
    pub fn status(self, key: &str) -> String {
        let status = self.proc_text("status");
        status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap().trim().to_owned()
    }

    /// The `reopt_cache_space` of each file that `reopt cc` linked.
    #[track_caller]
    pub fn cache_spaces(self) -> Vec<Range<u64>> {
        let space = |map: &Mapping| {
            let note = TriggerNote::from_file(&File::open(self.file_of(map)).ok()?).ok()??;
            let trigger = map.range.start + note.trigger_file_offset.checked_sub(map.file_offset)?;
            let bias = trigger.wrapping_sub(note.trigger.0);
            Some(note.cache_space.start.loaded(bias)..note.cache_space.end.loaded(bias))
        };
        self.text().iter().filter_map(space).collect()
    }

    /// The address of each byte of code that differs from its file, with the file's name. Cache spaces hold no code of
    /// the program's.
    #[track_caller]
    pub fn changed_text(self) -> Vec<(u64, String)> {
        let changes = || self.text().iter().map(|map| self.changes_in(map)).collect::<io::Result<Vec<_>>>().ok();
        let mut changed = wait_for("its mappings to stand still", changes).concat();
        let spaces = self.cache_spaces();
        changed.retain(|(at, _)| !spaces.iter().any(|space| space.contains(at)));
        changed
    }

    fn changes_in(self, map: &Mapping) -> io::Result<Vec<(u64, String)>> {
        let file = File::open(self.file_of(map))?;
        let len = map.len().min((file.metadata()?.len() - map.file_offset) as usize);
        let (memory, mut stored) = (self.try_read(map.range.start, len)?, vec![0; len]);
        file.read_exact_at(&mut stored, map.file_offset)?;
        let pages = map.range.clone().step_by(4096).zip(memory.chunks(4096).zip(stored.chunks(4096)));
        let bytes =
            pages.filter(|(_, (now, was))| now != was).flat_map(|(at, (now, was))| (at..).zip(now.iter().zip(was)));
        Ok(bytes.filter(|(_, (now, was))| now != was).map(|(at, _)| (at, map.file_name().to_owned())).collect())
    }

    /// Waits until the code of its executable has been seen to change `count` times.
    #[track_caller]
    pub fn wait_for_swaps(self, count: usize) {
        let (began, text) = (Instant::now(), self.executable_text());
        let (mut last, mut seen) = (self.read(text.range.start, text.len()), 0);
        while seen < count {
            assert!(began.elapsed() < *PATIENCE, "its code changed {seen} times, not {count}");
            std::thread::sleep(Duration::from_millis(2));
            let now = self.read(text.range.start, text.len());
            seen += usize::from(now != last);
            last = now;
        }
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

    /// Nor is a second mapping of any text left.
    #[track_caller]
    pub fn assert_restored(self) {
        self.assert_text_is_original();
        assert_eq!(self.spares(), []);
    }

    /// Not even a cache has been mapped.
    #[track_caller]
    pub fn assert_untouched(self) {
        self.assert_restored();
        assert_eq!(self.caches(), []);
    }

    #[track_caller]
    pub fn assert_no_writable_code(self) {
        assert_eq!(self.mappings().into_iter().find(|map| map.writable && map.executable), None);
    }

    /// Where its threads are, at `count` or more moments of their time in user code.
    #[track_caller]
    pub fn samples(self, count: usize) -> Vec<u64> {
        let (target, mut addresses) = (reopt_process::Process::open(self.0).unwrap(), Vec::new());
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
