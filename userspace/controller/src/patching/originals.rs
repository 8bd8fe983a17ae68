//! The code that copies were made from, kept to see whether another tool has put a breakpoint or a probe in it.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use reopt_process::{PAGE, Process};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::journal::Patch;
use super::modules::Module;
use super::patcher;

/// Pages that are this near each other are looked up in one reading of the page map.
const NEAR: u64 = 1 << 20;
const PAGES_PER_READ: usize = 16;

/// Stretches of code by their starts. None crosses a page.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Originals(BTreeMap<u64, Vec<u8>>);

impl Originals {
    /// `bytes` are the file's, for a function at `start`.
    pub fn add(&mut self, module: &Module, start: u64, bytes: &[u8]) {
        if self.0.contains_key(&start) {
            return;
        }
        let (mut at, end) = (start, start + bytes.len() as u64);
        let redirected: Vec<u64> = module.redirected_calls().filter(|call| (start..end).contains(call)).collect();
        while at < end {
            let call = redirected.iter().copied().filter(|&call| call >= at).min();
            let stop = call.map_or(end, |call| call + 1).min(end).min(at / PAGE * PAGE + PAGE);
            self.0.insert(at, bytes[(at - start) as usize..(stop - start) as usize].to_vec());
            at = if call == Some(stop - 1) { stop + 4 } else { stop };
        }
    }

    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
    }

    /// The whole pages of the first stretch at or after `from`, and of those that follow it closely.
    fn run_from(&self, from: u64) -> Option<Range<u64>> {
        let first = *self.0.range(from..).next()?.0;
        let further = |&at: &u64| self.0.range(at + 1..at + NEAR).next_back().map(|(&start, _)| start);
        let last = std::iter::successors(Some(first), further).last()?;
        Some(first / PAGE * PAGE..last / PAGE * PAGE + PAGE)
    }

    /// The start of a stretch that differs by more than `patches`.
    pub fn changed(&self, process: &Process, patches: &BTreeMap<u64, Patch>, sound: &mut Sound) -> Option<u64> {
        let next = |run: &Range<u64>| self.run_from(run.end);
        let runs = std::iter::successors(self.run_from(0), next);
        // Only a page that is no longer the file's can differ.
        let pages: Vec<u64> = runs.flat_map(|run| process.private_pages(run).unwrap_or_default()).collect();
        let before = std::mem::replace(sound, Sound { stretches: self.0.len(), pages: FxHashMap::default() });
        for run in pages.chunk_by(|a, b| a + PAGE == *b).flat_map(|run| run.chunks(PAGES_PER_READ)) {
            let Ok(mut memory) = process.read_vec(run[0], run.len() * PAGE as usize) else { continue };
            for (&page, memory) in run.iter().zip(memory.chunks_mut(PAGE as usize)) {
                let hash = FxBuildHasher.hash_one(&*memory);
                if before.stretches != self.0.len() || before.pages.get(&page) != Some(&hash) {
                    patcher::hide(patches, page, memory);
                    let differs = |(at, bytes): &(&u64, &Vec<u8>)| !memory[(*at - page) as usize..].starts_with(bytes);
                    if let Some((&at, _)) = self.0.range(page..page + PAGE).find(differs) {
                        return Some(at);
                    }
                }
                sound.pages.insert(page, hash);
            }
        }
        None
    }
}

/// The hashes of the pages that were right at the last look, and how many stretches there were then.
#[derive(Debug, Default)]
pub(crate) struct Sound {
    stretches: usize,
    pages: FxHashMap<u64, u64>,
}
