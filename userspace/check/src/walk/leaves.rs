//! Calls whose return address the copy has not pushed.
//!
//! A wrapper around a fault handler pushes it, and takes it from the hints. To an unwinder the thread is still at the call.

use reopt_image::Row;

use super::{MAX_PATH_STEPS, Walk};
use crate::state::State;
use crate::{Flaw, HintKind};

impl Walk<'_> {
    /// Brings the original to the instruction of an `Unpushed` hint, in the copy's state but for that return address.
    pub(super) fn arrive_in_leaf(&mut self, index: usize, state: &mut State) -> Result<(), Flaw> {
        let hints = &self.candidate.hints;
        let (hint, leaf) = (&hints[index], hints[..index].last().ok_or(Flaw::Hint)?);
        if (leaf.kind, leaf.offset) != (HintKind::Leaf, hint.offset) {
            return Err(Flaw::Hint);
        }
        let goal = leaf.original.wrapping_add(state.at - self.address(hint.offset));
        for _ in 0..MAX_PATH_STEPS {
            let is_there = self.machine.evaluate(state, state.original) == Some(goal);
            if is_there && state.unpushed == Some(hint.original.wrapping_add(1)) && state.depth() == 0 {
                state.shown = hint.original;
                return self.agree_in_values(state, Some(goal));
            }
            self.machine.step_original(state).ok_or(Flaw::Successor(goal))?;
        }
        Err(Flaw::NoProgress)
    }

    /// The address whose unwind data applies, if the original is in such a call. Its callee must be one through which
    /// unwinding does nothing but return.
    pub(super) fn shown_in_leaf(&mut self, state: &State) -> Result<Option<u64>, Flaw> {
        let Some(address) = state.unpushed else { return Ok(None) };
        let at = self.machine.evaluate(state, state.original).ok_or(Flaw::Row(address))?;
        let ran = state.last_branch.unwrap_or(at);
        // After its last instruction, it may have run into the next function.
        let sources = [ran, ran.wrapping_sub(1)].map(|at| Some((at, self.machine.original.source(at)?.frame)));
        let (at, frame) = sources.into_iter().flatten().next().ok_or(Flaw::Row(ran))?;
        let is_plain = frame.personality.is_none() && **frame.row_at(at) == Row::at_entry();
        is_plain.then_some(Some(address.wrapping_sub(1))).ok_or(Flaw::Row(at))
    }
}
