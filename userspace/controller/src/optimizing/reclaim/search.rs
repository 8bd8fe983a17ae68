//! Searching all of a process's memory for addresses in code that nothing leads into any more.
//!
//! A return address, a signal frame and a saved context are all words in memory, wherever their stack is. Since no patch
//! leads into that code, such an address can only come from another. So code at which no thread and no word points is dead.
//!
//! The process runs meanwhile, and an address could move from a place that is still to be read to one that has been. So
//! there are several passes, each after a look at every thread and the top of its stack, and they note whether addresses
//! of *any* copy come and go outside the threads' stacks, as they do where stacks are switched or copied.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::{RangeMap, RangeSet};
use reopt_process::{Backing, Mapping, PAGE, Position, Process, ProcessError};

use crate::error::Result;
use crate::patching::arena::Owner;
use crate::patching::target::Target;

const PASSES: usize = 4;
const RED_ZONE: u64 = 128;
/// How far above its stack pointer a thread is searched while it is held.
const STACK_TOP: u64 = 64 << 10;
/// The page map is read for this much at a time, and the memory for this many pages.
const STRIDE: u64 = 16 << 20;
const READ_PAGES: usize = 64;
/// Memory that cannot be written just now is searched too, unless it is as large as only a reservation is.
const LARGEST_PROTECTED: u64 = 1 << 30;
/// Reading brings pages back from swap, so there is no search while more than this many kilobytes are there.
const MOST_SWAPPED_KB: u64 = 16 << 10;
/// Where glibc keeps the key with which it encodes the addresses in a `jmp_buf`, from the thread pointer.
const POINTER_GUARD: u64 = 0x30;
const GUARD_ROTATION: u32 = 17;

#[derive(Default)]
pub(super) struct Findings {
    /// Those in whose code there is an address.
    pub held: BTreeSet<Owner>,
    /// Addresses of copies have come or gone outside the threads' stacks.
    pub is_moving: bool,
    /// A thread was seen in code of ours that stays, such as a search of the directory.
    pub is_in_routine: bool,
}

pub(super) enum Step {
    Unfinished,
    /// Something could not be seen.
    Failed,
    Finished(Findings),
}

/// The stack of a thread. Below the stack pointer it holds old return addresses, which count only from the lowest place
/// there that something points to: a coroutine may run on an array in this stack, above the frames of its caller.
struct Stack {
    mapping: Range<u64>,
    /// From here up it is searched.
    live: u64,
    lowest_pointer: u64,
}

#[derive(Default)]
pub(super) struct Search {
    code: RangeMap<u64, Owner>,
    /// Holds all of `code`, in few pieces.
    arenas: Vec<Range<u64>>,
    guard: u64,
    findings: Findings,
    passes: usize,
    /// The sum of a hash of each place and address that was found outside the stacks, in this pass and in the last.
    strays: (u64, Option<u64>),
    /// Sorted.
    stacks: Vec<Stack>,
    /// What this pass has yet to read, with whether it is shared. The next is last.
    rest: Vec<(Range<u64>, bool)>,
    /// The process's CPU time when a pass was last to begin.
    cpu_time: Option<Duration>,
}

impl Search {
    pub fn new(target: &Target) -> Self {
        let (cache, mut search) = (&target.cache, Self::default());
        for entry in cache.entries.iter().filter(|entry| !entry.code.is_empty()) {
            // A fragment can end with a call.
            let code = entry.code.start..entry.code.end.saturating_add(1);
            search.code.extend(cache.owner_at(entry.code.start).map(|owner| (code, owner)));
        }
        search.arenas = cache.arenas.iter().flat_map(|it| it.text().cloned().into_iter().chain([it.range()])).collect();
        search
    }

    /// Goes on for about `time`, and begins at most one pass.
    pub fn advance(&mut self, target: &mut Target, time: Duration) -> Result<Step> {
        let began = Instant::now();
        if self.rest.is_empty() {
            let cpu_time = target.process.cpu_time()?;
            // A process that stands still may have an address only in a register, and shows nothing of how it moves them.
            if self.cpu_time.replace(cpu_time).is_none_or(|before| before == cpu_time) {
                return Ok(Step::Unfinished);
            }
            if !self.begin_pass(target)? {
                return Ok(Step::Failed);
            }
            if self.passes == PASSES {
                return Ok(Step::Finished(std::mem::take(&mut self.findings)));
            }
        }
        while let Some(next) = self.rest.pop() {
            self.read(&target.process, next)?;
            if self.rest.is_empty() && !self.deepen_stacks() {
                self.findings.is_moving |= self.strays.1.is_some_and(|before| before != self.strays.0);
                (self.strays, self.passes) = ((0, Some(self.strays.0)), self.passes + 1);
            }
            if began.elapsed() >= time {
                break;
            }
        }
        Ok(Step::Unfinished)
    }

    /// Looks at each thread, and lists the memory to read. False if that cannot be done.
    fn begin_pass(&mut self, target: &mut Target) -> Result<bool> {
        let Target { process, remote, cache, .. } = target;
        if process.status().is_none_or(|status| status.vmswap.is_some_and(|kilobytes| kilobytes > MOST_SWAPPED_KB)) {
            return Ok(false);
        }
        if self.passes == 0 {
            let thread = remote.catcher.any(process, |stopped| Ok(stopped.thread_pointer()))?;
            self.guard = process.read_u64(thread.wrapping_add(POINTER_GUARD)).unwrap_or(0);
        }
        let (mappings, mut stack_pointers) = (process.mappings()?, Vec::new());
        let index_at = |at: u64| mappings.partition_point(|mapping| mapping.range.end <= at);
        for tid in process.threads()? {
            let top = |position @ Position { sp, .. }| {
                let mapping = mappings.get(index_at(sp)).filter(|mapping| mapping.range.contains(&sp))?;
                let start = (sp / 8 * 8).saturating_sub(RED_ZONE).max(mapping.range.start);
                let bytes = process.read_vec(start, STACK_TOP.min(mapping.range.end - start) as usize).ok()?;
                Some((position, start, bytes))
            };
            match remote.catcher.look(process, tid, top)?.flatten() {
                Some((Position { ip, .. }, start, bytes)) => {
                    self.findings.is_in_routine |= cache.owner_at(ip) == Some(Owner::LASTING);
                    self.findings.held.extend(words(&bytes).chain([ip]).filter_map(|word| self.code.get(&word)));
                    stack_pointers.push(start);
                }
                None if process.has_user_thread(tid) => return Ok(false),
                None => {}
            }
        }
        stack_pointers.sort_unstable();
        stack_pointers.dedup_by_key(|at| index_at(*at));
        let stack = |live: u64| {
            let (below, [mapping, ..]) = mappings.split_at(index_at(live)) else { return None };
            let has_guard = below.last().is_some_and(|it| it.range.end == mapping.range.start && is_protected(it));
            let is_stack = mapping.backing == Backing::Stack || (mapping.backing == Backing::Anonymous && has_guard);
            is_stack.then(|| Stack { mapping: mapping.range.clone(), live, lowest_pointer: live })
        };
        self.stacks = stack_pointers.into_iter().filter_map(stack).collect();
        let mut left_out: RangeSet<u64> = cache.arenas.iter().flat_map(|arena| arena.all_mapped()).collect();
        left_out.extend(self.stacks.iter().map(|it| it.mapping.start..it.live).filter(|dead| !dead.is_empty()));
        let wanted = mappings.iter().filter(|mapping| can_hold_frames(mapping));
        self.rest = wanted.flat_map(|it| left_out.gaps(&it.range).map(|gap| (gap, it.shared))).collect();
        Ok(true)
    }

    /// Adds the parts of stacks that have turned out to be pointed into. Returns whether there are any.
    fn deepen_stacks(&mut self) -> bool {
        for stack in self.stacks.iter_mut().filter(|stack| stack.lowest_pointer < stack.live) {
            let start = (stack.lowest_pointer / 8 * 8).saturating_sub(RED_ZONE).max(stack.mapping.start);
            self.rest.push((start..std::mem::replace(&mut stack.live, start), false));
        }
        !self.rest.is_empty()
    }

    /// Reads the start of a stretch, and puts the rest back. Pages that are not there have never been written.
    fn read(&mut self, process: &Process, (range, is_shared): (Range<u64>, bool)) -> Result<()> {
        let first = range.start / PAGE * PAGE;
        let end = range.end.min(first + STRIDE);
        self.rest.extend((end < range.end).then_some((end..range.end, is_shared)));
        let mut pages = process.resident_pages(first..end)?;
        pages.retain(|&(_, is_private)| is_private || is_shared);
        let runs = pages.chunk_by(|a, b| a.0 + PAGE == b.0).flat_map(|run| run.chunks(READ_PAGES));
        for run in runs {
            let span = |run: &[(u64, bool)]| run[0].0.max(range.start)..(run[run.len() - 1].0 + PAGE).min(end);
            if !self.scan(process, span(run))? {
                // Some of it has been unmapped meanwhile.
                run.chunks(1).try_for_each(|page| self.scan(process, span(page)).map(drop))?;
            }
        }
        Ok(())
    }

    /// False if it cannot be read.
    fn scan(&mut self, process: &Process, range: Range<u64>) -> Result<bool> {
        let bytes = match process.read_vec(range.start, (range.end - range.start) as usize) {
            Ok(bytes) => bytes,
            Err(error @ ProcessError::Gone) => return Err(error.into()),
            Err(_) => return Ok(false),
        };
        let is_stray = self.stack_at(range.start).is_none();
        for (at, word) in (range.start..).step_by(8).zip(words(&bytes)).filter(|&(_, word)| word != 0) {
            for address in [word, word.rotate_right(GUARD_ROTATION) ^ self.guard] {
                if address >> 47 == 0 && self.note(address) && is_stray {
                    self.strays.0 = self.strays.0.wrapping_add(mix(at, address));
                }
            }
        }
        Ok(true)
    }

    /// Returns whether `address` is in a copy.
    fn note(&mut self, address: u64) -> bool {
        if self.arenas.iter().any(|arena| arena.contains(&address))
            && let Some(&owner) = self.code.get(&address)
        {
            self.findings.held.insert(owner);
            return owner != Owner::LASTING;
        }
        if let Some(stack) = self.stack_at(address) {
            stack.lowest_pointer = stack.lowest_pointer.min(address);
        }
        false
    }

    fn stack_at(&mut self, at: u64) -> Option<&mut Stack> {
        let index = self.stacks.partition_point(|stack| stack.mapping.end <= at);
        self.stacks.get_mut(index).filter(|stack| stack.mapping.contains(&at))
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

fn mix(at: u64, address: u64) -> u64 {
    std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, (at, address, at))
}

fn is_protected(mapping: &Mapping) -> bool {
    mapping.backing == Backing::Anonymous && !mapping.writable && !mapping.executable
}

fn can_hold_frames(mapping: &Mapping) -> bool {
    match &mapping.backing {
        // Reading a device's memory can make it act.
        Backing::File { path, .. } => {
            let is_memory =
                path.starts_with("/dev/shm") || path.as_os_str().as_encoded_bytes().starts_with(b"/dev/zero");
            mapping.writable && (is_memory || !(path.starts_with("/dev") || path.starts_with("/sys")))
        }
        Backing::Kernel => false,
        _ => {
            mapping.writable || (is_protected(mapping) && mapping.range.end - mapping.range.start <= LARGEST_PROTECTED)
        }
    }
}
