//! The blocks that need no counter, because their counts follow from those of the blocks after them.
//!
//! The edges from such a block to its successors make a spanning forest, and only the other edges are counted. A count is
//! only ever a sum, never a difference, which racing threads would turn into runs that never were.
//!
//! A thread can also come in at a successor, by a gate. So a sum does not prove that its block is code, and only code may be
//! patched. The block must prove that itself, by ending in a distance that the linker has made for it, as in `sweep`.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Block, Exit, Function};

/// A path copy is hung off a probe in its loop, so a loop of up to this many bytes keeps them all.
const SHORT_LOOP: u64 = 1024;

/// The counter `total` has no probe, and is the sum of `parts`. All are numbered from one fragment's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sum {
    pub(super) total: u32,
    pub(super) parts: [u32; 2],
}

impl Sum {
    pub(super) const NO_PART: u32 = u32::MAX;

    /// Fills in `counters`, which start with the first of the fragment that has these `sums`.
    pub fn complete(sums: &[Self], counters: &mut [u64]) {
        // A block's parts are those of later blocks.
        for sum in sums.iter().rev() {
            let [a, b] = sum.parts.map(|part| counters.get(part as usize).copied().unwrap_or(0));
            counters.get_mut(sum.total as usize).into_iter().for_each(|total| *total = a.saturating_add(b));
        }
    }
}

/// For each block whose count follows from its successors': the one that nothing else leads to. The other successor of a
/// conditional branch is the edge on which it is not taken, which always has a count.
pub(super) fn successors(function: &Function, starts_function: impl Fn(u64) -> bool) -> Vec<Option<usize>> {
    let blocks = &function.blocks;
    let mut arrivals = vec![0u32; blocks.len()];
    let inner = blocks.iter().flat_map(|it| it.jump_target().into_iter().chain(it.continues().then_some(it.end)));
    inner.filter_map(|at| function.block_index(at)).for_each(|index| arrivals[index] += 1);
    let pads = function.frame.handlers.iter().flat_map(|handlers| handlers.landing_pads());
    let returns = function.original_calls.iter().map(|call| call.end);
    let outer = [function.start()].into_iter().chain(function.jump_targets.iter().copied()).chain(pads).chain(returns);
    outer.filter_map(|at| function.block_index(at)).for_each(|index| arrivals[index] = 0);

    let back = |block: &Block| block.jump_target().filter(|&to| to < block.end).map(|to| to..block.end);
    let mut loops: Vec<Range<u64>> = blocks.iter().filter_map(back).filter(|it| function.contains(it.start)).collect();
    loops.sort_unstable_by_key(|it| it.start);
    let (mut loops, mut looped_until) = (loops.into_iter().peekable(), 0);
    let mut kept_until = 0;
    let successor = |(index, block): (usize, &Block)| {
        while let Some(next) = loops.next_if(|it| it.start <= block.start) {
            looped_until = looped_until.max(next.end);
            kept_until = if next.end - next.start <= SHORT_LOOP { kept_until.max(next.end) } else { kept_until };
        }
        let may_head_loop =
            arrivals[index] == 0 || block.start < if arrivals[index] > 1 { looped_until } else { kept_until };
        let next = match block.exit {
            Exit::Branch { to, .. } if to.address > block.end + i8::MAX as u64 => to.address,
            Exit::Call(to) if starts_function(to.address) => block.end,
            _ => return None,
        };
        let next = function.block_index(next).filter(|&next| next > index && arrivals[next] == 1 && !may_head_loop)?;
        // Padding follows a call that never returns.
        function.insns(&blocks[next]).first().is_some_and(|insn| !insn.is_nop).then_some(next)
    };
    blocks.iter().enumerate().map(successor).collect()
}
