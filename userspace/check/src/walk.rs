//! The walk: from the ways in to every cut, checking each hint and each instruction's unwind data on the way.

mod carried;
mod copied;
mod leaves;
mod transfer;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::effects::{Places, REGISTERS, WORD_BELOW};
use crate::liveness::Liveness;
use crate::lookup::{CALL_LANDING, LANDING_DEPTH};
use crate::machine::Machine;
use crate::original::{Original, cannot_fault, seek};
use crate::progress::Stalls;
use crate::recorder::decode;
use crate::state::{Cut, MAX_BOUND, RFLAGS, Side, State};
use crate::tables::Tables;
use crate::unwind::{Skew, Unwind};
use crate::value::{Term, Terms, Value};
use crate::verified::Proof;
use crate::{Candidate, Fault, Flaw, Hint, HintKind};

/// Limits on what lies between two cuts: on one path of either side, and on all of the copy's paths together.
const MAX_PATH_STEPS: usize = 1 << 14;
const MAX_STEPS: usize = 1 << 20;
const MAX_INLINED: usize = 1 << 10;
const MIN_CALL_LEN: usize = 5;
const CUTS_PER_PAUSE: usize = 1024;

/// Whether a path goes on.
#[derive(PartialEq, Eq)]
enum Path {
    Open,
    Closed,
}

pub(crate) struct Walk<'a> {
    candidate: &'a Candidate,
    machine: Machine<'a>,
    liveness: Liveness,
    factory: InstructionInfoFactory,
    unwind: Unwind<'a>,
    hint_cursor: usize,
    /// By offset: zero, or the length of the instruction at a walked cut that assumes no inlined call. The hints say
    /// which original address each such cut is for.
    walked: Vec<u8>,
    /// The other cuts, by offset and the number of their list of return addresses. Few of those lists differ.
    walked_inlined: FxHashSet<(u32, u32)>,
    lists: FxHashMap<Vec<u64>, u32>,
    cuts: Vec<Cut>,
    cuts_walked: usize,
    /// The paths that have forked off since the current cut.
    forks: Vec<State>,
    /// Where the current paths began, and whether that is a cut.
    origin: u64,
    is_from_cut: bool,
    /// While a detour is walked: where it must leave for.
    only_exit: Option<u64>,
    /// The addresses of the constants through which the copy leaves, each with the original address that it holds.
    far_pointers: FxHashMap<u64, u64>,
    stalls: Stalls,
    /// Where each lookup routine leaves its answer.
    lookups: FxHashMap<u64, Option<i64>>,
    faults: FxHashMap<Option<u64>, Fault>,
}

impl<'a> Walk<'a> {
    pub fn new(candidate: &'a Candidate, original: Original<'a>, tables: Tables<'a>) -> Self {
        Self {
            candidate,
            machine: Machine { original, terms: Terms::default() },
            liveness: Liveness::default(),
            factory: InstructionInfoFactory::new(),
            unwind: Unwind::new(tables),
            hint_cursor: 0,
            walked: vec![0; candidate.code_len as usize],
            walked_inlined: FxHashSet::default(),
            lists: FxHashMap::default(),
            cuts: Vec::new(),
            cuts_walked: 0,
            forks: Vec::new(),
            origin: 0,
            is_from_cut: false,
            only_exit: None,
            far_pointers: FxHashMap::default(),
            stalls: Stalls::default(),
            lookups: FxHashMap::default(),
            faults: FxHashMap::default(),
        }
    }

    pub fn run(mut self) -> Result<Proof, Vec<Fault>> {
        let (candidate, mut entries) = (self.candidate, Vec::new());
        for (index, hint) in candidate.hints.iter().enumerate().filter(|(_, hint)| hint.is_entry) {
            let mut offset = hint.offset;
            loop {
                let (original, at) = (hint.original.wrapping_add((offset - hint.offset).into()), self.address(offset));
                self.way_in(at, original, 0);
                entries.push((original, at));
                let len = self.walked.get(offset as usize).copied().unwrap_or(0);
                offset += u32::from(len);
                if hint.kind != HintKind::Copied || len == 0 || offset >= self.hint_end(index) {
                    break;
                }
            }
        }
        for &(original, at) in &candidate.entries {
            self.way_in(at, original, 0);
        }
        for &(original, at) in &candidate.landings {
            self.way_in(at, original, LANDING_DEPTH);
            self.way_in(at.wrapping_add(CALL_LANDING), original, 0);
        }
        for &(at, exit) in &candidate.detours {
            self.detour(at, exit);
        }
        for at in self.stalls.cycles() {
            if !self.hint_at(at).is_ok_and(|index| self.original_spins(candidate.hints[index].original)) {
                self.fail(at, Flaw::NoProgress);
            }
        }
        if self.faults.is_empty() {
            return Ok(self.proof(entries));
        }
        let mut faults: Vec<Fault> = self.faults.into_values().collect();
        faults.sort_unstable_by_key(|fault| fault.at);
        Err(faults)
    }

    /// Walks an entry afresh, since what was walked before was free to leave for anywhere.
    fn detour(&mut self, at: u64, exit: u64) {
        let Some(&(original, _)) = self.candidate.entries.iter().find(|entry| entry.1 == at) else {
            return self.fail(at, Flaw::Hint);
        };
        self.walked.fill(0);
        self.walked_inlined.clear();
        self.only_exit = Some(exit);
        self.way_in(at, original, 0);
    }

    fn proof(self, mut entries: Vec<(u64, u64)>) -> Proof {
        let stalling = self.stalls.leading_to(self.far_pointers.keys().copied());
        entries.retain(|(_, at)| !stalling.contains(at));
        let original = self.machine.original;
        let is_free = |word: &u64| !original.own_values.contains(word) && self.candidate.detours.is_empty();
        let free = self.far_pointers.into_iter().filter(|(word, _)| is_free(word));
        let far_pointers = free.map(|(word, to)| ((word - self.candidate.base) as usize, to)).collect();
        Proof { assumptions: original.assumptions(), entries, far_pointers }
    }

    fn original_spins(&mut self, start: u64) -> bool {
        let steps = std::iter::successors(Some(start), |&at| self.machine.original.idle_step(at));
        steps.skip(1).take(MAX_PATH_STEPS).any(|at| at == start)
    }

    fn fail(&mut self, at: u64, flaw: Flaw) {
        let function = self.hint_at(at).ok().map(|index| self.candidate.hints[index].function);
        let function = function.filter(|&start| self.machine.original.source(start).is_some());
        self.faults.entry(function).or_insert(Fault { at, function, flaw });
    }

    fn address(&self, offset: u32) -> u64 {
        self.candidate.base.wrapping_add(offset.into())
    }

    fn offset(&self, at: u64) -> Option<u32> {
        u32::try_from(at.wrapping_sub(self.candidate.base)).ok().filter(|&offset| offset < self.candidate.code_len)
    }

    /// The index of the hint that describes the byte at `at`.
    fn hint_at(&mut self, at: u64) -> Result<usize, Flaw> {
        let offset = self.offset(at).ok_or(Flaw::Undecodable)?;
        seek(&self.candidate.hints, &mut self.hint_cursor, offset.into(), |hint| hint.offset.into()).ok_or(Flaw::Hint)
    }

    fn hint_end(&self, index: usize) -> u32 {
        let end = self.candidate.code_len;
        self.candidate.hints.get(index + 1).map_or(end, |next| next.offset.min(end))
    }

    /// The original address at which the hint says that a thread at `at` can go on.
    fn claim(&self, hint: &Hint, at: u64) -> Option<u64> {
        let into = at - self.address(hint.offset);
        match hint.kind {
            HintKind::Copied => Some(hint.original.wrapping_add(into)),
            HintKind::Own | HintKind::Leaf | HintKind::Unpushed => None,
            _ => (into == 0).then_some(hint.original),
        }
    }

    /// The instruction at `at`, which must end within its hint, and its bytes.
    fn instruction(&self, hint: usize, at: u64) -> Result<(Instruction, &'a [u8]), Flaw> {
        let bytes = &self.candidate.bytes[(at - self.candidate.base) as usize..self.hint_end(hint) as usize];
        let instruction = decode(bytes, at).ok_or(Flaw::Undecodable)?;
        Ok((instruction, &bytes[..instruction.len()]))
    }

    /// Walks everything that can be reached from one way in.
    fn way_in(&mut self, at: u64, original: u64, depth: i64) {
        self.propose(Cut { at, original, inlined: Vec::new() }, depth, at);
        while let Some(cut) = self.cuts.pop() {
            if self.is_walked(&cut) {
                continue;
            }
            self.cuts_walked += 1;
            if self.cuts_walked.is_multiple_of(CUTS_PER_PAUSE) {
                self.machine.original.world.pause();
            }
            let at = cut.at;
            // True inlining gives each address one list of return addresses.
            if !cut.inlined.is_empty() && self.walked_inlined.len() > self.walked.len() {
                self.fail(at, Flaw::StackPointer);
                continue;
            }
            if let Err((at, flaw)) = self.hint_at(at).map_err(|flaw| (at, flaw)).and_then(|hint| self.leave(hint, cut))
            {
                self.fail(at, flaw);
            }
        }
    }

    /// Takes on a cut that the hints may not have.
    fn propose(&mut self, cut: Cut, depth: i64, came_from: u64) {
        match self.hint_at(cut.at).map(|index| &self.candidate.hints[index]) {
            Ok(hint) if depth == 0 && self.claim(hint, cut.at) == Some(cut.original) => self.add_cut(hint, cut),
            _ => self.explore(State { came_from, ..State::new(cut, depth) }, false),
        }
    }

    fn add_cut(&mut self, hint: &Hint, mut cut: Cut) {
        // A way in has to be right whatever lies on the stack.
        if hint.is_entry {
            cut.inlined.clear();
        }
        if !self.is_walked(&cut) {
            self.cuts.push(cut);
        }
    }

    fn is_walked(&self, cut: &Cut) -> bool {
        let offset = (cut.at - self.candidate.base) as u32;
        let has_list = || self.lists.get(&cut.inlined).is_some_and(|&it| self.walked_inlined.contains(&(offset, it)));
        self.walked[offset as usize] != 0 || (!cut.inlined.is_empty() && has_list())
    }

    fn mark_walked(&mut self, cut: &Cut, len: usize) {
        let offset = (cut.at - self.candidate.base) as u32;
        if cut.inlined.is_empty() {
            self.walked[offset as usize] = len as u8;
        } else {
            let fresh = self.lists.len() as u32;
            let list = self.lists.get(&cut.inlined).copied().unwrap_or_else(|| {
                self.lists.insert(cut.inlined.clone(), fresh);
                fresh
            });
            self.walked_inlined.insert((offset, list));
        }
    }

    /// Walks from a cut to the next ones.
    fn leave(&mut self, hint: usize, cut: Cut) -> Result<(), (u64, Flaw)> {
        let cut = match self.candidate.hints[hint].kind {
            HintKind::Copied => match self.run_copied(hint, cut)? {
                Some(cut) => cut,
                None => return Ok(()),
            },
            _ => cut,
        };
        let len = self.instruction(hint, cut.at).map_err(|flaw| (cut.at, flaw))?.0.len();
        self.mark_walked(&cut, len);
        self.explore(State::new(cut, 0), true);
        Ok(())
    }

    /// Follows every path from `state` until it closes.
    fn explore(&mut self, state: State, is_from_cut: bool) {
        self.machine.terms.clear();
        (self.origin, self.is_from_cut) = (state.at, is_from_cut);
        self.forks.push(state);
        let mut steps = 0;
        while let Some(mut state) = self.forks.pop() {
            let ended = loop {
                steps += 1;
                if steps > MAX_STEPS || state.steps > MAX_PATH_STEPS || state.inlined.len() > MAX_INLINED {
                    self.forks.clear();
                    break Err(Flaw::NoProgress);
                }
                match self.arrive(&mut state) {
                    Ok(Some(hint)) => {
                        state.came_from = state.at;
                        match self.step(hint, &mut state) {
                            Ok(Path::Open) => {}
                            other => break other.map(|_| ()),
                        }
                    }
                    other => break other.map(|_| ()),
                }
            };
            if let Err(flaw) = ended {
                // Blame goes to the instruction that led somewhere wrong.
                self.fail(state.came_from, flaw);
            }
        }
    }

    /// Checks what the hint at the copy's next instruction says. Returns its index, unless the path ends at a cut here.
    fn arrive(&mut self, state: &mut State) -> Result<Option<usize>, Flaw> {
        let index = self.hint_at(state.at)?;
        let hint = &self.candidate.hints[index];
        let Some(claim) = self.claim(hint, state.at) else {
            if hint.kind == HintKind::Unpushed {
                self.arrive_in_leaf(index, state)?;
            } else if self.address(hint.offset) == state.at && state.unpushed != Some(hint.original.wrapping_add(1)) {
                state.settle_push();
                self.follow_hint(state, hint.original);
            }
            return Ok(Some(index));
        };
        if state.steps == 0 && self.is_from_cut {
            return Ok(Some(index));
        }
        state.settle_push();
        state.shown = claim;
        if state.last_branch == Some(claim) && state.original != Value::constant(claim) && !hint.is_entry {
            let is_alone = hint.kind != HintKind::Copied;
            return self.agree(state, Some(claim), 0).and(is_alone.then_some(Some(index)).ok_or(Flaw::Hint));
        }
        self.catch_up(state, Value::constant(claim), 0)?;
        if hint.is_carried {
            state.bounds.clear();
        }
        if hint.is_carried || self.needs_path(index, state) {
            return Ok(Some(index));
        }
        if !state.has_progressed && (self.is_from_cut || self.origin != state.at) {
            self.stalls.add(self.origin, state.at);
        }
        self.end_path(state)?;
        self.add_cut(hint, Cut { at: state.at, original: claim, inlined: std::mem::take(&mut state.inlined) });
        Ok(None)
    }

    /// What follows knows nothing of a borrowed word, from which the original's next call may read its pointer.
    fn end_path(&mut self, state: &State) -> Result<(), Flaw> {
        match state.has_borrowed_word && self.machine.pointer_of_call(state).is_some_and(|it| !state.keeps_below(it)) {
            true => Err(Flaw::LiveValue(state.shown)),
            false => Ok(()),
        }
    }

    /// Whether what this path has learned must outlast the hint: it leads to a touch, a guarded transfer, a call to what
    /// the lookup routine has found, or a table.
    fn needs_path(&mut self, index: usize, state: &State) -> bool {
        if self.candidate.hints[index].is_entry || state.has_jumped {
            return false;
        }
        let is_answer = |&(_, value): &(i64, Value)| matches!(self.machine.terms.term(value), Some(Term::CopyOf(_)));
        state.overflow.is_some()
            || state.words.iter().any(is_answer)
            || (state.knows_any() && self.machine.next_destination(state).is_some())
            || ((state.has_progressed || state.knows_any()) && self.leads_to_table(index))
    }

    /// Brings the original to where a hint that promises nothing says it is, if it can go there.
    fn follow_hint(&mut self, state: &mut State, original: u64) {
        if self.machine.evaluate(state, state.original) != Some(original) {
            let mut ahead = state.clone();
            let arrives = (0..MAX_PATH_STEPS)
                .map_while(|_| {
                    self.machine.step_original(&mut ahead).map(|()| self.machine.evaluate(&ahead, ahead.original))
                })
                .any(|at| at == Some(original));
            if !arrives {
                return;
            }
            *state = ahead;
        }
        state.shown = original;
    }

    /// Runs the original until it is at `goal` in the copy's state, but for a stack pointer `depth` higher.
    fn catch_up(&mut self, state: &mut State, goal: Value, depth: i64) -> Result<(), Flaw> {
        state.settle_push();
        let mut flaw = Flaw::Successor(self.machine.evaluate(state, state.original).unwrap_or(state.shown));
        for _ in 0..MAX_PATH_STEPS {
            if self.machine.terms.same(&state.facts, state.original, goal) {
                match self.agree(state, self.machine.evaluate(state, goal), depth) {
                    Ok(()) => return Ok(()),
                    Err(found) => flaw = found,
                }
            }
            if self.machine.step_original(state).is_none() {
                break;
            }
        }
        Err(flaw)
    }

    /// Requires both sides to be the same in all that is live at `at`, or else in everything.
    fn agree(&mut self, state: &mut State, at: Option<u64>, depth: i64) -> Result<(), Flaw> {
        if state.depth() != depth || state.unpushed.is_some() {
            return Err(Flaw::StackPointer);
        }
        self.agree_in_values(state, at)
    }

    fn agree_in_values(&mut self, state: &mut State, at: Option<u64>) -> Result<(), Flaw> {
        let mut places = self.machine.differences(state);
        // The word matters only to a reading of the pointer, which `load` and `end_path` see to.
        if places & WORD_BELOW != 0 && self.machine.pointer_of_call(state).is_some() {
            places &= !WORD_BELOW;
        }
        if places != 0 && !at.is_some_and(|at| self.is_dead(state, at, places)) {
            return Err(Flaw::LiveValue(at.unwrap_or(state.shown)));
        }
        // The original would do the same with the copy's values in those places.
        for register in (0..=RFLAGS).filter(|&register| places & 1 << register != 0) {
            state.set(Side::Original, register, state.get(Side::Copy, register));
        }
        Ok(())
    }

    fn is_dead(&mut self, state: &mut State, at: u64, places: Places) -> bool {
        let returns = [&state.inlined, state.unpushed.as_slice()].concat();
        // A guard or a carried instruction may have shown where a transfer goes.
        if (!state.facts.is_empty() || state.epoch > 0)
            && let Some(next) = self.machine.original.instruction(at)
            && let Some(target) = self.machine.destination(state, &next)
            && let Some(target) = self.machine.evaluate(state, target)
        {
            return self.liveness.is_dead_through(&mut self.machine.original, (&next, target), places, &returns);
        }
        self.liveness.is_dead(&mut self.machine.original, at, places, &returns)
    }

    /// Runs the copy's next instruction.
    fn step(&mut self, index: usize, state: &mut State) -> Result<Path, Flaw> {
        let (instruction, bytes) = self.instruction(index, state.at)?;
        let (hint, is_first) =
            (&self.candidate.hints[index], self.address(self.candidate.hints[index].offset) == state.at);
        if hint.kind == HintKind::Call && is_first && instruction.len() < MIN_CALL_LEN {
            return Err(Flaw::Hint);
        }
        // Above the original's stack pointer, a signal would overwrite the red zone.
        if state.depth() < 0 {
            return Err(Flaw::StackPointer);
        }
        let registers = self.machine.differences(state) & REGISTERS;
        let skew = Skew { depth: state.depth(), registers, borrowed: registers & !state.rewritten };
        let shown = self.shown_in_leaf(state)?.unwrap_or(state.shown);
        self.compare_unwinding(state.at, shown, skew)?;
        state.steps += 1;
        state.is_exact = state.depth() == 0
            && state.unpushed.is_none()
            && self
                .claim(hint, state.at)
                .is_some_and(|claim| self.machine.evaluate(state, state.original) == Some(claim));
        if matches!(hint.kind, HintKind::Copied | HintKind::Unpushed) {
            let is_carried = self.is_carried(index, &instruction);
            return self.run_both(state, (&instruction, bytes), is_carried).ok_or(Flaw::Instruction(state.shown));
        }
        if hint.kind == HintKind::Own
            && is_first
            && cannot_fault(&instruction)
            && !self.adds_constants(state, &instruction)
            && let Some(path) = self.run_both(state, (&instruction, bytes), false)
        {
            return Ok(path);
        }
        if self.fork_on_index(state, &instruction) {
            return Ok(Path::Closed);
        }
        match instruction.flow_control() {
            FlowControl::Next => self.machine.execute(state, Side::Copy, &instruction)?,
            _ => return self.transfer(state, &instruction),
        }
        state.at = instruction.next_ip();
        Ok(Path::Open)
    }

    /// Running it on both sides would forget the sum, which may be the target of a table's jump.
    fn adds_constants(&mut self, state: &State, instruction: &Instruction) -> bool {
        let mut is_constant = |operand| {
            let value = self.machine.register(state, Side::Copy, instruction.op_register(operand));
            value.is_ok_and(|value| self.machine.evaluate(state, value).is_some())
        };
        instruction.mnemonic() == Mnemonic::Add && is_constant(0) && is_constant(1)
    }

    /// If the instruction's index register is bounded, replaces the path with one for each value.
    fn fork_on_index(&mut self, state: &State, instruction: &Instruction) -> bool {
        if state.bounds.is_empty() || instruction.memory_index() == Register::None {
            return false;
        }
        let Ok(index) = self.machine.register(state, Side::Copy, instruction.memory_index()) else { return false };
        let Some(bound) = state.bound(index).filter(|&bound| bound <= MAX_BOUND) else { return false };
        for value in 0..bound {
            let mut fork = state.clone();
            fork.bounds.clear();
            self.machine.terms.assume(&mut fork.facts, index, value);
            self.forks.push(fork);
        }
        true
    }

    fn compare_unwinding(&mut self, at: u64, original: u64, skew: Skew) -> Result<(), Flaw> {
        let found = match self.machine.original.source(original) {
            Some(source) => self.unwind.compare(at, source.frame, original, skew),
            None => Err(Flaw::Row(original)),
        };
        // What follows a function's last instruction, a call that never returns, may still count as that function.
        match found.is_err().then(|| self.machine.original.source(original.wrapping_sub(1))).flatten() {
            Some(before) if before.frame.range.end == original => self.unwind.compare(at, before.frame, original, skew),
            _ => found,
        }
    }
}
