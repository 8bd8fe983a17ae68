//! What `reopt explain` shows: a controller's decisions, and the code that the process holds now.
//!
//! It only reads, and takes no lock, so it works beside a running controller.

pub(crate) mod decisions;

use std::ops::Range;
use std::path::PathBuf;

pub use decisions::{Block, Decisions, LeftAlone, Loop, LoopPath};
use reopt_process::Process;
pub use reopt_rewrite::listing::Line;
use reopt_rewrite::sites::{self, Door, PATCH_LEN};
use reopt_rewrite::{CodeMap, listing};

use crate::error::{Error, Result};
use crate::patching::cache::{Cache, Role};
use crate::patching::modules::Modules;

/// No block or piece of a copy is longer, unless the file or the target's tables are damaged.
const MAX_LISTED_BYTES: u64 = 1 << 20;

pub struct Explanation {
    pub decisions: Decisions,
    process: Process,
    modules: Modules,
    /// Of the optimized code in use.
    maps: Vec<CodeMap>,
}

/// An ELF file in the process.
pub struct LoadedFile {
    pub name: String,
    /// Opens the very file that is mapped.
    pub mapped_path: PathBuf,
    pub extent: Range<u64>,
    pub bias: u64,
}

/// An instruction of the optimized code.
pub struct Copied {
    pub line: Line,
    /// The original instruction that it stands for, or comes before.
    pub original: u64,
}

impl Explanation {
    pub fn of(pid: i32) -> Result<Self> {
        let process = Process::open(pid)?;
        let cache = Cache::adopt(&process, u64::MAX)?;
        // An `exec` leaves the file, but no cache.
        let found = decisions::load(&process)?.filter(|_| !cache.arenas.is_empty());
        let mut decisions = found.ok_or(Error::NothingToExplain(pid))?;
        let mut modules = Modules::default();
        modules.refresh(&process)?;
        // The kernel adds to the path of a file that has been deleted since.
        let is_loaded = |found: &Loop| {
            modules.at(found.header()).is_some_and(|module| module.path.to_string_lossy().starts_with(&found.file))
        };
        decisions.loops.retain(is_loaded);
        let optimized = cache.entries.iter().filter(|entry| entry.role == Role::Optimized);
        let maps = optimized.filter_map(|entry| cache.map_at(&process, entry.code.start)).collect();
        Ok(Self { decisions, process, modules, maps })
    }

    pub fn files(&self) -> Vec<LoadedFile> {
        let files = self.modules.iter().filter_map(|module| {
            let mapped_path = self.process.mapped_path(module.text.first()?);
            Some(LoadedFile { name: module.name(), mapped_path, extent: module.extent.clone(), bias: module.bias })
        });
        files.collect()
    }

    /// The function that holds `at`, by its unwind entry.
    pub fn function_at(&self, at: u64) -> Option<Range<u64>> {
        self.modules.at(at)?.function_at(at)
    }

    /// The instructions in `range` as their file has them, at the file's addresses.
    pub fn original(&self, range: &Range<u64>) -> Vec<Line> {
        let Some(module) = self.modules.at(range.start) else { return Vec::new() };
        let (start, len) = (module.svma(range.start), range.end.saturating_sub(range.start).min(MAX_LISTED_BYTES));
        listing::lines(&module.image.read(start, len).unwrap_or_default(), start.0).collect()
    }

    /// The original code that an address in the optimized code stands for.
    pub fn origin(&self, at: u64) -> Option<u64> {
        self.maps.iter().find_map(|map| map.origin(at)).map(|(original, _)| original)
    }

    /// Where a patch on the instruction at `at` leads.
    pub fn patch_at(&self, at: u64) -> Option<u64> {
        let bytes = self.process.read_vec(at, PATCH_LEN + 1).ok()?;
        let offset = Door::of(&bytes)?.offset();
        let to = sites::leads_to(at + offset, *bytes[offset as usize..].first_chunk()?)?;
        self.origin(to).map(|_| to)
    }

    /// The optimized code for the original's `ranges`, in its own order, without padding.
    pub fn copies(&self, ranges: &[Range<u64>]) -> Result<Vec<Copied>> {
        let mut copied: Vec<Copied> = Vec::new();
        for map in &self.maps {
            let near =
                |originals: &Range<u64>| ranges.iter().any(|r| originals.start <= r.end && r.start < originals.end);
            for (piece, _) in map.pieces().filter(|(_, originals)| near(originals)) {
                let bytes =
                    self.process.read_vec(piece.start, (piece.end - piece.start).min(MAX_LISTED_BYTES) as usize)?;
                for line in listing::lines(&bytes, piece.start).filter(|line| !line.is_padding) {
                    let Some((original, _)) = map.origin(line.at) else { continue };
                    // A jump that replaces a fall-through stands for the place that it leads to.
                    let follows = copied.last().is_some_and(|last| last.line.continues && last.line.end() == line.at);
                    if ranges.iter().any(|range| range.contains(&original)) || (follows && line.is_jump()) {
                        copied.push(Copied { line, original });
                    }
                }
            }
        }
        Ok(copied)
    }
}
