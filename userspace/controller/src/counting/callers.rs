//! The callers of hot code, from a few samples with stacks.
//!
//! Samples seldom fall in the outermost frames, yet those are where a thread is best let into a copy. A hot function that
//! has no door can be reached through its callers alone.

use std::collections::BTreeSet;

use reopt_image::{Frame, RETURN_ADDRESS, RSP, Registers};
use reopt_process::StackSample;
use reopt_rewrite::{Block, Exit, Function};
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::patching::pacing;
use crate::patching::target::Target;

const MOST_FRAMES: usize = 64;

/// The start of each block whose call is on a stack, and its end if the callee can return there. A walk can go astray, so
/// only what decodes as a call counts.
pub(crate) fn find(target: &mut Target, samples: &[StackSample]) -> Result<Vec<u64>> {
    let (mut frames, mut functions) = (FxHashMap::default(), FxHashMap::<u64, Function>::default());
    let stacks: Vec<_> = samples.iter().map(|sample| walk(target, &mut frames, sample)).collect();
    for &start in frames.keys() {
        pacing::prepare_module(target, start).and_then(|()| pacing::pause(target))?;
        functions.extend(target.code().copyable(start, &[]).map(|function| (start, function)));
    }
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
    Ok(found.into_iter().collect())
}

/// Each frame's function, and an address within its instruction, from the innermost on.
fn walk(target: &Target, frames: &mut FxHashMap<u64, Option<Frame>>, sample: &StackSample) -> Vec<(u64, u64)> {
    let top = sample.registers[usize::from(RSP)];
    let read = |at: u64| Some(u64::from_le_bytes(*sample.stack.get(at.checked_sub(top)? as usize..)?.first_chunk()?));
    let (mut registers, mut found) = (Registers::new(sample.registers), Vec::new());
    let mut step = |is_return: bool| {
        let at = registers.get(RETURN_ADDRESS)?.checked_sub(is_return.into())?;
        let at = target.live_origin(at).map_or(at, |(original, _)| original);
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
