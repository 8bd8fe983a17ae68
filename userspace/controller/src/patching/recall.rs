//! Keeping the process ready to stop using our code by itself, at the moment at which it can write to its own.
//!
//! Its plan tells the instrumented copy to leave, moves an image over the optimized code in which every long instruction
//! is a jump to the original, and has the kernel drop the patched pages, which brings back the file's.

use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use reopt_process::{PAGE, Process, ProcessError};
use reopt_rewrite::instrument::control;
use reopt_rewrite::runtime::recall::{Plan, Step, state};
use reopt_rewrite::{CodeMap, sites};

use super::journal::Patch;
use super::modules::{Module, Modules};
use super::patcher::Patches;
use super::remote::Remote;
use super::spare::Spare;
use super::text::Pages;
use crate::error::{Error, Result};

/// How long a recall that has begun is waited for.
const PATIENCE: Duration = Duration::from_secs(1);

/// What makes every gate copy and instrumented function leave at its next check: words of a control block, in order.
pub(crate) const DISMISSAL: [(u64, u64); 4] =
    [(control::FUEL, (i64::MIN / 2) as u64), (control::HIGH, 0), (control::LEAVING, 1), (control::LOW, 0)];

pub(crate) struct Recall {
    pub state: State,
    pub arena: usize,
    pub may_advise: bool,
    /// One holds `plan`, and the next is written in the other.
    buffers: [Range<u64>; 2],
    which: usize,
    plan: Option<Plan>,
    pub image: Option<Image>,
}

/// The address of the words that the process and we share.
#[derive(Clone, Copy)]
pub(crate) struct State(pub u64);

impl State {
    /// Runs `work` while no recall can begin. Fails with `Busy` if one has.
    pub fn hold<T>(
        state: Option<Self>,
        process: &Process,
        work: impl FnOnce() -> reopt_process::Result<T>,
    ) -> reopt_process::Result<T> {
        let Some(state) = state else { return work() };
        process.write(state.0 + state::BUSY, &[1])?;
        let busy = ProcessError::Busy("it has made its code writable");
        let outcome = if state.touched(process).is_none() { work() } else { Err(busy) };
        process.write(state.0 + state::BUSY, &[0]).and(outcome)
    }

    pub fn touched(self, process: &Process) -> Option<u64> {
        process.read_u64(self.0 + state::TOUCHED).ok().filter(|&at| at != 0)
    }
}

impl Recall {
    /// It must be updated before a hook leads to it.
    pub fn new(state: State, arena: usize, may_advise: bool) -> Self {
        let (buffers, which, plan, image) = Default::default();
        Self { state, arena, may_advise, buffers, which, plan, image }
    }

    /// Once the process has made its recall: an address in what it has changed.
    pub fn outcome(&self, process: &Process) -> Option<u64> {
        let (touched, began) = (self.state.touched(process)?, Instant::now());
        let is_running = || process.read_u64(self.state.0 + state::DONE).is_ok_and(|n| n < self.steps().len() as u64);
        while is_running() && began.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
        Some(touched)
    }

    fn steps(&self) -> &[Step] {
        self.plan.as_ref().map_or(&[], |plan| &plan.steps)
    }

    /// The steps that dismiss `controls` and take out `drops`. Pages that hold `hooks` too go last: until then, other
    /// threads wait in those.
    pub fn steps_for(&self, controls: &[u64], mut drops: Vec<&Patch>, hooks: &Patches) -> Vec<Step> {
        let store = |start: u64| DISMISSAL.map(|(word, value)| Step::Store { at: start + word, value });
        let mut steps: Vec<Step> = controls.iter().copied().flat_map(store).collect();
        steps.extend(self.image.iter().flat_map(|image| image.moves.iter().cloned()));
        drops.sort_by_key(|patch| (hooks.range(page(patch.at)..page(patch.at) + PAGE).next().is_some(), patch.at));
        drops.dedup();
        steps.extend(drops.into_iter().map(|patch| Step::Drop { at: patch.at, patch: patch.patched }));
        steps
    }

    /// The memory that it lacks for these steps, and for watching every module.
    pub fn need(&self, steps: &[Step], modules: &Modules) -> Option<u64> {
        let len = Plan::size(modules.iter().flat_map(Module::constant_parts).count(), steps.len());
        (self.buffers[0].end - self.buffers[0].start < len).then_some(4 * len)
    }

    pub fn use_memory(&mut self, start: u64, len: u64) {
        self.buffers = [start..start + len / 2, start + len / 2..start + len];
    }

    /// Makes the plan watch the modules that are relied on. It takes no memory, so code may be waiting to be installed.
    pub fn watch(&mut self, process: &Process, modules: &Modules) -> Result<()> {
        self.write(process, modules, self.steps().to_vec())
    }

    pub fn write(&mut self, process: &Process, modules: &Modules, steps: Vec<Step>) -> Result<()> {
        let watched = modules.iter().filter(|module| module.is_relied_on).flat_map(Module::constant_parts).collect();
        let plan = Plan { watched, steps };
        if self.plan.as_ref() == Some(&plan) {
            return Ok(());
        }
        let other = 1 - self.which;
        if Plan::size(plan.watched.len(), plan.steps.len()) > self.buffers[other].end - self.buffers[other].start {
            return Err(Error::ModuleChanged);
        }
        let start = self.buffers[other].start;
        process.write(start, &plan.bytes(start))?;
        process.write(self.state.0 + state::PLANS + other as u64 * 8, &start.to_le_bytes())?;
        match State::hold(Some(self.state), process, || process.write(self.state.0 + state::WHICH, &[other as u8])) {
            Err(ProcessError::Busy(_)) => return Err(Error::ModuleChanged),
            outcome => outcome?,
        }
        (self.which, self.plan) = (other, Some(plan));
        Ok(())
    }
}

pub(crate) fn page(at: u64) -> u64 {
    at / PAGE * PAGE
}

/// The pages of some optimized code as they are to be after a recall.
pub(crate) struct Image {
    pub spare: Spare,
    moves: Vec<Step>,
}

impl Image {
    /// Each instruction of `code` that the image replaces, with the original that it then jumps to.
    ///
    /// A copy stays if a patch among `entries` leads to it from its original. A program may have saved that patch with
    /// its own code, and a jump back to it would never end.
    pub fn ways_out(map: &CodeMap, code: &[u8], entries: &[&Patches]) -> Vec<(u64, u64)> {
        let leads_there = |at: u64, copy: u64| {
            entries.iter().any(|set| set.get(&at).and_then(|&it| sites::leads_to(at, it)) == Some(copy))
        };
        let mut ways = map.ways_out(code);
        ways.retain(|&(copy, original)| !leads_there(original, copy) && !leads_there(original + 1, copy));
        ways
    }

    pub fn new(
        process: &Process,
        remote: &mut Remote,
        maps: &[&CodeMap],
        entries: &[&Patches],
    ) -> Result<Option<Self>> {
        let addresses = maps.iter().flat_map(|map| (page(map.range.start)..map.range.end).step_by(PAGE as usize));
        let mut pages = Pages::read(process, addresses)?;
        for map in maps {
            let whole = pages.0.range(page(map.range.start)..map.range.end).map(|(_, bytes)| &bytes[..]);
            let code = whole.collect::<Vec<_>>().concat();
            for (at, original) in Self::ways_out(map, &code[(map.range.start % PAGE) as usize..], entries) {
                sites::jump(at, original).into_iter().for_each(|jump| pages.write(at, &jump));
            }
        }
        let runs: RangeSet<u64> = pages.0.keys().map(|&at| at..at + PAGE).collect();
        let Some(image) = Self::blank(process, remote, runs.iter().cloned().collect(), false)? else { return Ok(None) };
        for run in runs {
            let bytes = pages.0.range(run.clone()).map(|(_, bytes)| &bytes[..]).collect::<Vec<_>>().concat();
            process.write(image.place(run.start, bytes.len()).ok_or(Error::ModuleChanged)?, &bytes)?;
        }
        Ok(Some(image))
    }

    /// For these runs of pages, whose bytes are still to be written. `None` if there are none.
    pub fn blank(
        process: &Process,
        remote: &mut Remote,
        runs: Vec<Range<u64>>,
        huge_pages: bool,
    ) -> Result<Option<Self>> {
        let len: u64 = runs.iter().map(|run| run.end - run.start).sum();
        if len == 0 {
            return Ok(None);
        }
        let spare = Spare::for_cache(process, remote, len, huge_pages)?;
        let (mut moves, mut from) = (Vec::new(), spare.range.start);
        for run in runs {
            moves.push(Step::Move { from, len: run.end - run.start, to: run.start });
            from += run.end - run.start;
        }
        Ok(Some(Self { spare, moves }))
    }

    /// Where it keeps the `len` bytes that a recall puts at `at`, within one run.
    pub fn place(&self, at: u64, len: usize) -> Option<u64> {
        self.moves.iter().find_map(|step| match *step {
            Step::Move { from, len: all, to } if to <= at && at + len as u64 <= to + all => Some(from + (at - to)),
            _ => None,
        })
    }

    /// Leaves out all pages but those of `maps`, since others may be given back.
    pub fn narrow(&mut self, maps: &[&CodeMap]) {
        let pages = |map: &&CodeMap| page(map.range.start)..map.range.end.next_multiple_of(PAGE);
        let kept: RangeSet<u64> = maps.iter().map(pages).filter(|pages| !pages.is_empty()).collect();
        for step in std::mem::take(&mut self.moves) {
            let Step::Move { from, len, to } = step else { continue };
            self.moves.extend(kept.overlapping(to..to + len).map(|pages| {
                let (start, end) = (pages.start.max(to), pages.end.min(to + len));
                Step::Move { from: from + (start - to), len: end - start, to: start }
            }));
        }
    }
}
