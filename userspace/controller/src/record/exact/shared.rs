//! Counters in memory that we share with the target, so that they can be read however it ends.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use reopt_process::{PAGE, Syscall};
use reopt_rewrite::instrument::PAIRS_LEN;

use crate::arena::Region;
use crate::subject::Subject;
use crate::{Error, Result};

/// A block with its counters is seldom shorter than a counter is.
const COUNTER_BYTES_PER_CODE_BYTE: u64 = 2;

pub(super) struct Shared {
    pid: i32,
    /// Each with its arena. Never empty.
    parts: Vec<(usize, Range<u64>, File)>,
}

impl Shared {
    /// Shares the next part of the data region of each arena that serves one of `modules`.
    pub fn create(subject: &mut Subject, modules: &[u64]) -> Result<Self> {
        let pid = subject.tracee.target.pid();
        let refuse = |why: String| Error::NotRecorded { pid, why };
        let main = subject.modules.iter().find(|module| module.is_main).and_then(|module| module.text.first());
        if main.is_none_or(|mapping| File::open(subject.tracee.target.mapped_path(mapping)).is_err()) {
            return Err(refuse("--exact needs root, or CAP_SYS_ADMIN, to read counters after the process ends".into()));
        }
        let mut wanted = std::collections::BTreeMap::<usize, u64>::new();
        for &start in modules {
            let text = subject.modules.at(start).into_iter().flat_map(|module| &module.text);
            let bytes: u64 = text.map(|mapping| mapping.range.end - mapping.range.start).sum();
            if let Some(arena) = subject.arena_at(start)? {
                *wanted.entry(arena).or_insert(2 * (PAIRS_LEN + 2 * PAGE)) += bytes * COUNTER_BYTES_PER_CODE_BYTE;
            }
        }
        let mut parts = Vec::new();
        for (arena, len) in wanted {
            let room = subject.cache.arenas[arena].room(Region::Data);
            let start = room.start.next_multiple_of(PAGE);
            subject.cache.take(&subject.tracee.target, arena, Region::Data, start - room.start)?;
            let range = start..(start + len).next_multiple_of(PAGE).min(room.end);
            let mapped = subject.tracee.syscall(&subject.modules, Syscall::share(start, range.end - start))?;
            mapped.map_err(|errno| Error::CacheRefused(format!("mmap failed with {errno}")))?;
            let path = format!("/proc/{pid}/map_files/{:x}-{:x}", range.start, range.end);
            let file = OpenOptions::new().read(true).write(true).open(&path);
            parts.push((arena, range, file.map_err(|error| refuse(format!("{path}: {error}")))?));
        }
        if parts.is_empty() { Err(refuse("there is no room for a code cache".into())) } else { Ok(Self { pid, parts }) }
    }

    pub fn first_arena(&self) -> usize {
        self.parts[0].0
    }

    fn access(&self, at: u64, work: impl FnOnce(&File, u64) -> io::Result<()>) -> Result<()> {
        let part = self.parts.iter().find(|(_, range, _)| range.contains(&at)).ok_or(io::ErrorKind::NotFound.into());
        let outcome = part.and_then(|(_, range, file)| work(file, at - range.start));
        outcome.map_err(|error| Error::NotRecorded {
            pid: self.pid,
            why: format!("its counters are out of reach: {error}"),
        })
    }

    pub fn read(&self, at: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.access(at, |file, offset| file.read_exact_at(&mut bytes, offset)).map(|()| bytes)
    }

    pub fn word(&self, at: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.access(at, |file, offset| file.read_exact_at(&mut bytes, offset)).map(|()| u64::from_le_bytes(bytes))
    }

    pub fn write(&self, at: u64, word: u64) -> Result<()> {
        self.access(at, |file, offset| file.write_all_at(&word.to_le_bytes(), offset))
    }

    /// Keeps later runs from putting their counters here, where the target's forks would share them.
    pub fn use_up(&self, subject: &mut Subject) {
        for (arena, range, _) in &self.parts {
            let arena = &mut subject.cache.arenas[*arena];
            let left = range.end.saturating_sub(arena.room(Region::Data).start);
            // This fails only if the target has gone.
            let _ = arena.take(&subject.tracee.target, Region::Data, left);
        }
    }
}
