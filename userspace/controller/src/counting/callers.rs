//! The callers of hot code, from a few samples with stacks.
//!
//! Samples seldom fall in the outermost frames, yet those are where a thread is best let into a copy. A hot function that
//! has no door can be reached through its callers alone.

use std::collections::BTreeSet;

use reopt_image::{Frame, RETURN_ADDRESS, RSP, Registers};
use reopt_process::{StackSample, StackSampler};
use reopt_rewrite::{Block, Exit, Function};
use rustc_hash::FxHashMap;

use crate::patching::target::Target;

const FREQUENCY: u64 = 251;
const MOST_STACKS: usize = 96;
const MOST_FRAMES: usize = 64;

pub(crate) struct Callers {
    sampler: Option<StackSampler>,
    samples: Vec<StackSample>,
}

impl Callers {
    /// Finds none if stacks cannot be sampled, which costs only time.
    pub fn start(target: &Target) -> Self {
        Self { sampler: StackSampler::start_small(&target.process, FREQUENCY).ok(), samples: Vec::new() }
    }

    /// Needed every 50 ms.
    pub fn drain(&mut self) {
        self.samples.extend(self.sampler.iter_mut().flat_map(StackSampler::drain));
        self.samples.drain(..self.samples.len().saturating_sub(MOST_STACKS));
    }

    /// The start of each block whose call was on a stack, and its end if the callee can return there. A walk can go astray,
    /// so only what decodes as a call counts.
    pub fn finish(mut self, target: &mut Target) -> Vec<u64> {
        self.drain();
        self.sampler = None;
        let mut frames = FxHashMap::default();
        let stacks: Vec<_> = self.samples.iter().map(|sample| walk(target, &mut frames, sample)).collect();
        let decode = |&start: &u64| Some((start, target.code().copyable(start, &[]).ok()?));
        let functions: FxHashMap<u64, Function> = frames.keys().filter_map(decode).collect();
        let returns = |callee: &Function| callee.blocks.iter().any(|block| block.exit == Exit::Return);
        let mut found = BTreeSet::new();
        for &[(callee, _), (caller, at)] in stacks.iter().flat_map(|stack| stack.array_windows()) {
            let Some(function) = functions.get(&caller) else { continue };
            let holds = |block: &&Block| block.is_call() && (function.last(block).at..block.end).contains(&at);
            if let Some(block) = function.blocks.iter().find(holds) {
                let goes_on = functions.get(&callee).is_some_and(returns) && function.block_index(block.end).is_some();
                found.extend([block.start].into_iter().chain(goes_on.then_some(block.end)));
            }
        }
        found.into_iter().collect()
    }
}

/// Each frame's function, and an address within its instruction, from the innermost on.
fn walk(target: &Target, frames: &mut FxHashMap<u64, Option<Frame>>, sample: &StackSample) -> Vec<(u64, u64)> {
    let top = sample.registers[usize::from(RSP)];
    let read = |at: u64| Some(u64::from_le_bytes(*sample.stack.get(at.checked_sub(top)? as usize..)?.first_chunk()?));
    let (mut registers, mut found) = (Registers::new(sample.registers), Vec::new());
    let mut step = |is_return: bool| {
        let at = registers.get(RETURN_ADDRESS)?.checked_sub(is_return.into())?;
        let module = target.modules.at(at)?;
        let start = module.function_at(at)?.start;
        found.push((start, at));
        let frame = frames.entry(start).or_insert_with(|| module.image.frame(module.svma(at), module.bias).ok());
        let caller = registers.caller(frame.as_ref()?.row_at(at), &read)?;
        (caller.get(RSP) > registers.get(RSP)).then(|| registers = caller)
    };
    (0..MOST_FRAMES).try_for_each(|depth| step(depth > 0));
    found
}
