//! The copy's jumps, branches and calls.

use iced_x86::{Code, ConditionCode, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{MAX_PATH_STEPS, Path, Walk};
use crate::lookup::{LANDING_DEPTH, Lookup, MISS, TARGET};
use crate::machine::RED_ZONE;
use crate::original::is_thread_local;
use crate::state::{Cut, MAX_BOUND, RCX, RFLAGS, RSP, Side, State};
use crate::unwind::Skew;
use crate::value::{Term, Value};
use crate::{Flaw, HintKind};

impl Walk<'_> {
    pub(super) fn transfer(&mut self, state: &mut State, instruction: &Instruction) -> Result<Path, Flaw> {
        match instruction.code() {
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Jmp_rm64 => {
                let (target, pointer) = self.destination(state, instruction)?;
                if instruction.code() == Code::Jmp_rm64 && pointer.is_none() && self.original_goes_to(state, target) {
                    return self.catch_up(state, target, 0).map(|()| Path::Closed);
                }
                self.go_through(state, target, pointer)
            }
            Code::Call_rel32_64 | Code::Call_rm64 => self.call(state, instruction),
            _ if instruction.flow_control() == FlowControl::ConditionalBranch
                && instruction.op0_kind() == OpKind::NearBranch64 =>
            {
                let mut taken = state.clone();
                let is_known = self.before_touch(instruction, &mut taken, state)
                    || self.pair_branch(instruction, &mut taken, state)?;
                let possible = if is_known { [true; 2] } else { self.own_branch(instruction, &mut taken, state)? };
                if possible[0] && self.go(&mut taken, Value::constant(instruction.near_branch_target()))? == Path::Open
                {
                    self.forks.push(taken);
                }
                state.at = instruction.next_ip();
                Ok(if possible[1] { Path::Open } else { Path::Closed })
            }
            _ => Err(Flaw::Unknown),
        }
    }

    /// Whether the original's next transfer goes to the very same address. That may even be in code of ours: the bound of
    /// an index can reach past a table into other data, which may spell any address.
    fn original_goes_to(&mut self, state: &State, target: Value) -> bool {
        let theirs = self.machine.next_destination(state);
        self.only_exit.is_none() && theirs.is_some_and(|theirs| self.machine.terms.same(&state.facts, theirs, target))
    }

    /// Where a jump or call goes, and the far pointer that says so, if one does.
    fn destination(&mut self, state: &mut State, transfer: &Instruction) -> Result<(Value, Option<u64>), Flaw> {
        if let Some((word, to)) = self.far_pointer(transfer) {
            self.far_pointers.insert(word, to);
            return Ok((Value::constant(to), Some(word)));
        }
        // It may read a pointer again if the path has not relied on what that held.
        let State { loads, facts, .. } = state;
        loads.retain(|&loaded| self.machine.terms.evaluate(facts, loaded).is_some());
        let target = self.machine.read(state, Side::Copy, transfer, 0)?;
        // The transfer itself faults if its target is no address.
        let is_address = |value| self.machine.evaluate(state, value).is_some_and(|at| at >> 47 == 0);
        let cannot_fault = match self.machine.terms.term(target) {
            Some(Term::LandingOf(_)) => true,
            Some(Term::CopyOf(original)) => is_address(original),
            _ => transfer.op0_kind() == OpKind::NearBranch64 || is_address(target),
        };
        if cannot_fault || state.is_exact { Ok((target, None)) } else { Err(Flaw::HiddenFault) }
    }

    /// The address and the value of the operand, if it is a word of our constants that holds an original address.
    fn far_pointer(&mut self, transfer: &Instruction) -> Option<(u64, u64)> {
        let word = transfer.memory_displacement64();
        let offset = word.checked_sub(self.address(self.candidate.code_len)).filter(|_| word.is_multiple_of(8))?;
        (transfer.memory_base() == Register::RIP && !is_thread_local(transfer)).then_some(())?;
        let constants = &self.candidate.bytes[self.candidate.code_len as usize..];
        let to = u64::from_le_bytes(*constants.get(offset as usize..)?.first_chunk()?);
        (self.offset(to).is_none() && self.machine.original.world.stands_for(to).is_none()).then_some((word, to))
    }

    fn go_through(&mut self, state: &mut State, target: Value, far_pointer: Option<u64>) -> Result<Path, Flaw> {
        let path = self.go(state, target)?;
        if let Some(word) = far_pointer.filter(|_| !state.has_progressed) {
            self.stalls.add(self.origin, word);
        }
        Ok(path)
    }

    /// The copy goes to `target`. If that is not in the candidate, the original must get to the same place.
    fn go(&mut self, state: &mut State, target: Value) -> Result<Path, Flaw> {
        let (goal, depth) = match (self.machine.evaluate(state, target), self.machine.terms.term(target)) {
            (Some(at), _) if self.offset(at).is_some() => {
                state.at = at;
                return Ok(Path::Open);
            }
            (at, _) if self.only_exit.is_some_and(|exit| at != Some(exit)) => return Err(Flaw::Successor(state.shown)),
            (Some(at), _) => (Value::constant(self.machine.original.world.stands_for(at).unwrap_or(at)), 0),
            (_, Some(Term::CopyOf(original))) => (original, 0),
            (_, Some(Term::LandingOf(original))) => (original, LANDING_DEPTH),
            _ => (target, 0),
        };
        self.catch_up(state, goal, depth)?;
        self.end_path(state).map(|()| Path::Closed)
    }

    /// Runs the original up to its next instruction that does something, or that `stops` accepts.
    fn skip_idle(&mut self, state: &mut State, stops: impl Fn(&Instruction) -> bool) -> Option<Instruction> {
        for _ in 0..MAX_PATH_STEPS {
            let next = self.machine.next_original(state)?;
            match (!stops(&next)).then(|| self.machine.original.idle_step(next.ip())).flatten() {
                Some(onward) => state.pass_original(onward),
                None => return Some(next),
            }
        }
        None
    }

    /// If the branch is a `jo` of ours before an indirect transfer, records the flag on each path and returns true.
    fn before_touch(&mut self, branch: &Instruction, taken: &mut State, fallen: &mut State) -> bool {
        let is_ours = branch.mnemonic() == Mnemonic::Jo && self.machine.next_destination(fallen).is_some();
        if is_ours {
            let flags = fallen.get(Side::Copy, RFLAGS);
            (taken.overflow, fallen.overflow) = (Some((flags, true)), Some((flags, false)));
        }
        is_ours
    }

    /// If the branch decides on the original's own values, runs the original's branch beside it and returns true.
    fn pair_branch(&mut self, ours: &Instruction, taken: &mut State, fallen: &mut State) -> Result<bool, Flaw> {
        let is_same = |register| fallen.get(Side::Copy, register) == fallen.get(Side::Original, register);
        let (reads_flags, reads_rcx) = (ours.rflags_read() != 0, !ours.is_jcc_short_or_near());
        if (reads_flags && !is_same(RFLAGS)) || (reads_rcx && !is_same(RCX)) {
            return Ok(false);
        }
        let flaw = Flaw::Successor(fallen.shown);
        // A guard's comparison may happen to give the original's flags.
        let is_branch = |next: Instruction| next.flow_control() == FlowControl::ConditionalBranch;
        if self.machine.next_destination(fallen).is_some()
            && !self.skip_idle(&mut fallen.clone(), |_| false).is_some_and(is_branch)
        {
            return Ok(false);
        }
        let theirs = self.skip_idle(fallen, |_| false).ok_or(flaw)?;
        let mut inverse = theirs;
        inverse.negate_condition_code();
        let is_inverted = match theirs.is_jcc_short_or_near() {
            true if !reads_rcx && ours.condition_code() == theirs.condition_code() => false,
            true if !reads_rcx && ours.condition_code() == inverse.condition_code() => true,
            false if reads_rcx && ours.code() == theirs.code() => false,
            _ => return Err(flaw),
        };
        if ours.is_loop() || ours.is_loopcc() {
            fallen.set_both(RCX, self.machine.unknown());
        }
        taken.clone_from(fallen);
        let had_jumped = fallen.has_jumped;
        for (state, jumps) in [(taken, !is_inverted), (&mut *fallen, is_inverted)] {
            state.jump_original(Value::constant(if jumps { theirs.near_branch_target() } else { theirs.next_ip() }));
            state.last_branch = (!reads_rcx).then_some(theirs.ip());
            let zero = if jumps { ConditionCode::e } else { ConditionCode::ne };
            let flags = self.machine.terms.term(state.get(Side::Copy, RFLAGS));
            let tells_all = matches!(flags, Some(Term::FlagsOfDifference(..) | Term::FlagsOfBits(..)));
            if !reads_rcx && tells_all && theirs.condition_code() == zero {
                state.set_both(RFLAGS, self.machine.terms.flags_of_zero());
            }
        }
        // A table's jump can follow a range check that falls through, so the path goes on as if it had not branched.
        if !reads_rcx
            && ours.condition_code() == ConditionCode::a
            && let Some(Term::FlagsOfDifference(value, limit, _)) =
                self.machine.terms.term(fallen.get(Side::Copy, RFLAGS))
            && let Some(limit @ ..MAX_BOUND) = self.machine.evaluate(fallen, limit)
        {
            fallen.bounds.push((value, limit + 1));
            fallen.has_jumped = had_jumped;
        }
        Ok(true)
    }

    /// Records what a branch of our own shows on each path. Returns whether it can be taken, and whether it can fall.
    fn own_branch(&mut self, branch: &Instruction, taken: &mut State, fallen: &mut State) -> Result<[bool; 2], Flaw> {
        let (a, b, condition) = match self.machine.terms.term(fallen.get(Side::Copy, RFLAGS)) {
            _ if branch.mnemonic() == Mnemonic::Jrcxz => {
                (fallen.get(Side::Copy, RCX), Value::constant(0), ConditionCode::e)
            }
            _ if !branch.is_jcc_short_or_near() => return Err(Flaw::Unknown),
            Some(Term::FlagsOfDifference(a, b, _)) => (a, b, branch.condition_code()),
            _ => return Ok([true; 2]),
        };
        let is_negated = matches!(condition, ConditionCode::ne | ConditionCode::ae | ConditionCode::a);
        let holds = if is_negated { fallen } else { taken };
        let (terms, known) = (&self.machine.terms, [a, b].map(|value| self.machine.evaluate(holds, value)));
        match (condition, known) {
            (ConditionCode::e | ConditionCode::ne, [Some(a), Some(b)]) => {
                return Ok([(a == b) != is_negated, (a == b) == is_negated]);
            }
            _ if !terms.is_informative(a) => {}
            (ConditionCode::e | ConditionCode::ne, [None, Some(b)]) => terms.assume(&mut holds.facts, a, b),
            (ConditionCode::e | ConditionCode::ne, [Some(a), None]) => terms.assume(&mut holds.facts, b, a),
            (ConditionCode::b | ConditionCode::ae, [None, Some(b @ ..=MAX_BOUND)]) => holds.bounds.insert(0, (a, b)),
            (ConditionCode::be | ConditionCode::a, [None, Some(b @ ..MAX_BOUND)]) => holds.bounds.insert(0, (a, b + 1)),
            _ => {}
        }
        Ok([true; 2])
    }

    fn call(&mut self, state: &mut State, call: &Instruction) -> Result<Path, Flaw> {
        let (target, pointer) = self.destination(state, call)?;
        let (index, end) = (self.hint_at(call.ip())?, call.next_ip());
        let hints = &self.candidate.hints[index + 1..];
        let at_end = hints.iter().take_while(|hint| self.address(hint.offset) == end);
        let returns: Vec<u64> = at_end.filter(|hint| hint.kind == HintKind::Return).map(|hint| hint.original).collect();
        if returns.is_empty() {
            return self.look_up(state, call, target);
        }
        let is_call = |instruction: &Instruction| matches!(instruction.code(), Code::Call_rel32_64 | Code::Call_rm64);
        let theirs = self.skip_idle(state, is_call).filter(is_call).ok_or(Flaw::Successor(state.shown))?;
        if returns != [theirs.next_ip()] {
            return Err(Flaw::Hint);
        }
        if state.depth() != 0 || state.unpushed.is_some() {
            return Err(Flaw::StackPointer);
        }
        // From a callee, unwinders look at the byte before the return address.
        let source = self.machine.original.source(theirs.ip()).ok_or(Flaw::Hint)?;
        self.unwind.compare(end - 1, source.frame, theirs.next_ip() - 1, Skew::default())?;

        let inlined = std::mem::take(&mut state.inlined);
        let mut returned = State::new(Cut { at: end, original: theirs.next_ip(), inlined }, 0);
        (returned.came_from, returned.steps, returned.has_progressed, returned.has_jumped) = (call.ip(), 1, true, true);
        self.forks.push(returned);

        self.machine.call_original(state, &theirs).ok_or(Flaw::Unknown)?;
        state.move_stack(Side::Copy, -8);
        self.go_through(state, target, pointer)
    }

    /// A call that stands for none of the original's must be to the lookup routine.
    fn look_up(&mut self, state: &mut State, call: &Instruction, routine: Value) -> Result<Path, Flaw> {
        let routine = self.machine.evaluate(state, routine).ok_or(Flaw::Hint)?;
        let answer = match self.lookups.get(&routine) {
            Some(&answer) => answer,
            None => {
                let lookup = Lookup::read(self.candidate, routine)?;
                lookup.depths.iter().try_for_each(|&(at, depth)| self.unwind.compare_with_leaf(at, depth))?;
                *self.lookups.entry(routine).or_insert(lookup.answer)
            }
        };
        // Its frame is below the red zone, and overwrites whatever was there.
        if state.depth() < RED_ZONE || state.unpushed.is_some() {
            return Err(Flaw::StackPointer);
        }
        let (stack, top) = (state.get(Side::Copy, RSP), state.stack(Side::Copy));
        state.words.retain(|(word, _)| *word >= top);
        self.compare_unwinding(call.next_ip() - 1, state.shown, Skew { depth: state.depth(), ..Skew::default() })?;

        state.at = call.next_ip();
        let Some(answer) = answer else { return Ok(Path::Open) };
        let target = self.machine.load(state, stack.plus(TARGET), 8)?;
        if answer == TARGET {
            let mut missed = state.clone();
            self.machine.store(&mut missed, stack.plus(answer), 8, Value::constant(state.at).plus(MISS))?;
            self.forks.push(missed);
        }
        let found =
            self.machine.terms.make(if answer == TARGET { Term::LandingOf(target) } else { Term::CopyOf(target) });
        self.machine.store(state, stack.plus(answer), 8, found).map(|()| Path::Open)
    }
}
