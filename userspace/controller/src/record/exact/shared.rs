//! Counters in memory that we share with the target, so that they can be read however it ends.
//!
//! The control blocks are never shared. A forked child keeps its patches, so it must not see the word that tells gate copies
//! to leave, and it must run out of fuel by itself.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use reopt_process::{PAGE, Syscall};

use crate::counting::profiler::Profiler;
use crate::error::{Error, Result};
use crate::patching::arena::{Owner, Region};
use crate::patching::target::Target;

/// A block with its counters is seldom shorter than a counter is.
const COUNTER_BYTES_PER_CODE_BYTE: u64 = 2;

pub(super) struct Shared {
    pid: i32,
    parts: Vec<(Range<u64>, File)>,
}

impl Shared {
    /// Gives an empty `profiler` its tables, and a bank in each arena that serves one of `modules`.
    pub fn create(target: &mut Target, profiler: &mut Profiler, modules: &[u64]) -> Result<Self> {
        let pid = target.process.pid();
        let refuse = |why: String| Error::NotRecorded { pid, why };
        let main = target.modules.iter().find(|module| module.is_main).and_then(|module| module.text.first());
        if main.is_none_or(|mapping| target.process.with_mapped(&mapping.range, File::open).is_err()) {
            return Err(refuse("--exact needs root, or CAP_SYS_ADMIN, to read counters after the process ends".into()));
        }
        let mut wanted = std::collections::BTreeMap::<usize, u64>::new();
        for &start in modules {
            let text = target.modules.at(start).into_iter().flat_map(|module| &module.text);
            let bytes: u64 = text.map(|mapping| mapping.range.end - mapping.range.start).sum();
            if let Some(arena) = target.arena_at(start)? {
                *wanted.entry(arena).or_insert(PAGE) += bytes * COUNTER_BYTES_PER_CODE_BYTE;
            }
        }
        let first = *wanted.keys().next().ok_or_else(|| refuse("there is no room for a code cache".into()))?;
        profiler.observe_calls(target, first)?;
        let mut ranges = Vec::new();
        for (arena, len) in wanted {
            let (start, tables) = profiler.add_paged_bank(target, arena)?;
            let end = (start + len).next_multiple_of(PAGE).min(target.cache.arenas[arena].room(Region::Data).end);
            // Later runs must not put their counters here, where the target's forks would share them.
            let (cache, mut mapper, modules) = target.space();
            cache.check_growth(mapper.process, modules, (arena, Region::Data), end - start)?;
            cache.arenas[arena].set_aside(&mut mapper, Region::Data, end - start, Owner::LASTING)?;
            ranges.extend(tables.into_iter().filter(|_| arena == first).chain(std::iter::once(start..end)));
        }
        let mut parts = Vec::new();
        for range in ranges {
            let mapped = target.remote.call(&target.process, Syscall::share(range.start, range.end - range.start))?;
            mapped.map_err(|errno| Error::from_mmap(&target.process, errno))?;
            let file = target.process.with_mapped(&range, File::open);
            parts.push((range, file.map_err(|error| refuse(format!("its counters cannot be opened: {error}")))?));
        }
        Ok(Self { pid, parts })
    }

    pub fn read(&self, at: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let part = self.parts.iter().find(|(range, _)| range.contains(&at)).ok_or(io::ErrorKind::NotFound.into());
        match part.and_then(|(range, file)| file.read_exact_at(&mut bytes, at - range.start)) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(Error::NotRecorded { pid: self.pid, why: format!("its counters are lost: {error}") }),
        }
    }
}
