//! Names for the cache's code in `/tmp/perf-PID.map`, where perf and other profilers look for those of generated code.
//!
//! The names come from the cache's own directory, so any process that has a cache can get a map, a forked child too.

mod file;

use std::fmt::Write;
use std::ops::Range;
use std::path::PathBuf;

use reopt_process::Process;
use reopt_rewrite::CodeMap;
use rustc_hash::FxHashMap;

use self::file::{MARK, MapFile, Place};
use crate::error::{Error, Result};
use crate::patching::cache::{Cache, Role};
use crate::patching::modules::Modules;

/// Writes the map of a process that need not be under our control. Returns its path, or `None` if there is no cache.
pub fn write_perf_map(pid: i32) -> Result<Option<PathBuf>> {
    let (process, mut modules) = (Process::open(pid)?, Modules::default());
    let cache = Cache::adopt(&process, u64::MAX)?;
    modules.refresh(&process)?;
    let mut map = PerfMap::default();
    let written = map.update(&process, &modules, &cache);
    map.keep();
    written
}

/// Dropping it removes the file, even once the process has gone.
#[derive(Default)]
pub struct PerfMap {
    /// The fragments that the file describes.
    described: Vec<Range<u64>>,
    place: Option<Place>,
}

impl Drop for PerfMap {
    fn drop(&mut self) {
        // It may never have been written, or somebody may have removed it.
        let _ = self.place.take().map(Place::clear);
    }
}

impl PerfMap {
    /// Takes charge of the map that the process has or gets, whoever writes it.
    pub fn of(process: &Process) -> Self {
        Self { described: Vec::new(), place: Place::of(process).ok() }
    }

    /// Makes the file outlive us, as the code does.
    pub(crate) fn keep(&mut self) {
        self.place = None;
    }

    /// Returns the file's path if there was anything new to write.
    pub(crate) fn update(&mut self, process: &Process, modules: &Modules, cache: &Cache) -> Result<Option<PathBuf>> {
        let entries = cache.entries.iter().filter(|entry| entry.role != Role::Control);
        let fragments: Vec<_> = entries.map(|entry| entry.code.clone()).filter(|at| cache.contains(at.start)).collect();
        if fragments == self.described {
            return Ok(None);
        }
        let mut text = String::new();
        for fragment in &fragments {
            match cache.map_at(process, fragment.start) {
                Some(map) => describe(&mut text, &map, modules),
                None => line(&mut text, fragment, "counting and support code"),
            }
        }
        let path = MapFile::path(process);
        let written =
            Place::of(process).and_then(|place| MapFile::open(process, self.place.insert(place))?.merge(&text));
        written.map_err(|source| Error::State { path: path.clone(), source })?;
        self.described = fragments;
        Ok(Some(path))
    }
}

/// One line for each stretch of code that stands for one function.
fn describe(text: &mut String, map: &CodeMap, modules: &Modules) {
    let mut stretches: Vec<(Range<u64>, Range<u64>)> = Vec::new();
    for (code, original) in map.pieces() {
        match stretches.last_mut() {
            Some((stretch, function)) if function.contains(&original.start) => stretch.end = code.end,
            _ => {
                let function = modules.at(original.start).and_then(|module| module.function_at(original.start));
                stretches.push((code, function.unwrap_or(original)));
            }
        }
    }
    let mut names = FxHashMap::default();
    for (code, function) in stretches {
        let name = || modules.describe(function.start);
        line(text, &code, names.entry(function.start).or_insert_with(name));
    }
}

fn line(text: &mut String, code: &Range<u64>, name: &str) {
    // Writing to a string cannot fail.
    let _ = writeln!(text, "{:x} {:x} {name}{MARK}", code.start, code.end.saturating_sub(code.start));
}
