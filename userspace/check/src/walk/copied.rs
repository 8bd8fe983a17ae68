//! Instructions that are the original's own.

use iced_x86::{Code, ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpAccess, Register};

use super::{Path, Walk};
use crate::effects::{self, FLAGS, Places, STACK_POINTER, WORD_BELOW, place_of};
use crate::state::{Cut, RFLAGS, RSP, Side, State};
use crate::unwind::Skew;
use crate::value::{Term, Terms, Value};
use crate::{Flaw, HintKind};

/// The bound of a register whose upper half is zero.
const HALF: u64 = 1 << 32;

impl Walk<'_> {
    /// Walks copied instructions with no symbolic state, each of them a cut. Returns a cut from which that state is
    /// needed, if there is one.
    pub(super) fn run_copied(&mut self, index: usize, mut cut: Cut) -> Result<Option<Cut>, (u64, Flaw)> {
        let (end, before_table) = (self.address(self.hint_end(index)), self.leads_to_table(index));
        while cut.at < end {
            let at = cut.at;
            if self.is_walked(&cut) {
                return Ok(None);
            }
            let (instruction, bytes) = self.instruction(index, at).map_err(|flaw| (at, flaw))?;
            // What comes before a way in is of no use to a table's guards.
            if before_table && (instruction.next_ip() == end || !self.candidate.hints[index].is_entry)
                || self.is_carried(index, &instruction)
            {
                return Ok(Some(cut));
            }
            self.mark_walked(&cut, bytes.len());
            let path = self.same_instruction(&instruction, bytes, cut.original);
            let path = path.ok_or((at, Flaw::Instruction(cut.original)))?;
            let source = self.machine.original.source(cut.original).ok_or((at, Flaw::Hint))?;
            self.unwind.compare(at, source.frame, cut.original, Skew::default()).map_err(|flaw| (at, flaw))?;
            if path == Path::Closed {
                return Ok(None);
            }
            (cut.at, cut.original) = (instruction.next_ip(), cut.original + bytes.len() as u64);
        }
        self.propose(cut, 0, end - 1);
        Ok(None)
    }

    /// Whether the instruction, of this hint, is in or right before code that is carried.
    pub(super) fn is_carried(&self, index: usize, instruction: &Instruction) -> bool {
        let (hints, end) = (&self.candidate.hints, self.address(self.hint_end(index)));
        hints[index].is_carried
            || (instruction.next_ip() == end && hints.get(index + 1).is_some_and(|it| it.is_carried))
    }

    /// What the instruction may change.
    fn changes(&mut self, instruction: &Instruction) -> Places {
        let used = self.factory.info(instruction).used_registers().iter();
        let changed = used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
        changed.fold(instruction.rflags_modified() << 16 & FLAGS, |places, used| places | place_of(used.register()))
    }

    /// Whether the instruction does at its address what the original's does at `original`, and then whether it goes on.
    fn same_instruction(&mut self, instruction: &Instruction, bytes: &[u8], original: u64) -> Option<Path> {
        let theirs = self.machine.original.bytes(original)?.get(..bytes.len())?;
        let is_same = match instruction.memory_base() {
            Register::EIP => false,
            Register::RIP => {
                let mut decoder = Decoder::with_ip(64, theirs, original, DecoderOptions::NONE);
                let decoded = decoder.decode();
                let field = decoder.get_constant_offsets(&decoded).displacement_offset();
                decoded.memory_base() == Register::RIP
                    && decoded.memory_displacement64() == instruction.memory_displacement64()
                    && (bytes.get(..field), bytes.get(field + 4..)) == (theirs.get(..field), theirs.get(field + 4..))
            }
            _ => bytes == theirs,
        };
        match instruction.code() {
            Code::Retnq | Code::Retnq_imm16 | Code::Jmp_rm64 => is_same.then_some(Path::Closed),
            _ => (is_same && instruction.flow_control() == FlowControl::Next).then_some(Path::Open),
        }
    }

    /// Whether only copied instructions and a range check, none of them ways in, lie between this hint and code that
    /// replaces an indexed load. That may rely on them for its table's address and its index's range.
    pub(super) fn leads_to_table(&mut self, first: usize) -> bool {
        let mut has_passed_check = false;
        for (index, hint) in self.candidate.hints.iter().enumerate().skip(first) {
            if index > first && hint.is_entry {
                break;
            } else if hint.kind != HintKind::Copied && hint.offset < self.hint_end(index) {
                let reads_table = |load: Instruction| {
                    matches!(load.code(), Code::Movsxd_r64_rm32 | Code::Mov_r64_rm64 | Code::Jmp_rm64)
                        && load.memory_index_scale() >= 4
                };
                let replaced =
                    (hint.kind == HintKind::Stands).then(|| self.machine.original.instruction(hint.original));
                let Some(replaced) = replaced.flatten() else { break };
                if !is_range_check(&replaced) || std::mem::replace(&mut has_passed_check, true) {
                    return reads_table(replaced);
                }
            }
        }
        false
    }

    /// Runs an instruction on both sides, if the original has it next and its inputs are the same. Unless it `is_carried`,
    /// only constants and bounds outlast it. Changes nothing if it returns `None`.
    pub(super) fn run_both(
        &mut self,
        state: &mut State,
        (instruction, bytes): (&Instruction, &[u8]),
        is_carried: bool,
    ) -> Option<Path> {
        let original = self.machine.evaluate(state, state.original).filter(|_| state.depth() == 0)?;
        let path = self.same_instruction(instruction, bytes, original)?;
        let (uses, differences) = (effects::uses(instruction), self.machine.differences(state));
        if differences & (uses.reads | WORD_BELOW) != 0 || (path == Path::Closed && differences != 0) {
            return None;
        }
        let changes = self.changes(instruction);
        if state.unpushed.is_some() && ((uses.reads | changes) & STACK_POINTER != 0 || path == Path::Closed) {
            return None;
        }
        if is_carried && differences == 0 && self.carry(state, instruction, changes).is_some() {
            state.bounds.clear();
        } else {
            self.forget(state, instruction, (changes, differences & !uses.overwrites));
        }
        (state.facts, state.words, state.loads) = Default::default();
        (state.pushed_flags, state.overflow, state.touched, state.pushed) = Default::default();
        state.pass_original(original + bytes.len() as u64);
        (state.at, state.steps) = (instruction.next_ip(), 1);
        Some(path)
    }

    /// Gives the registers new names after the instruction. `differences` are those that it leaves.
    fn forget(&mut self, state: &mut State, instruction: &Instruction, (changes, differences): (Places, Places)) {
        let (mut bounds, copied_bound) = (Vec::new(), self.copied_bound(state, instruction));
        for register in 0..=RFLAGS {
            let place = if register == RFLAGS { FLAGS } else { 1 << register };
            let (is_same, is_kept) = (differences & place == 0, changes & place == 0);
            for size in [8, 4].into_iter().filter(|_| is_kept && is_same && !state.bounds.is_empty()) {
                let [old, new] = [state.get(Side::Copy, register), Value::initial(register)]
                    .map(|value| self.machine.terms.zero_extended(value, size));
                bounds.extend(state.bound(old).map(|bound| (new, bound)));
            }
            for side in [Side::Copy, Side::Original] {
                let kept = self.machine.terms.settled(&state.facts, state.get(side, register)).filter(|_| is_kept);
                // Nothing mentions the initial values any more, so they can stand for the new ones.
                let fresh = if is_same { Value::initial(register) } else { self.machine.unknown() };
                state.set(side, register, kept.filter(|_| register != RSP).unwrap_or(fresh));
            }
        }
        (state.bounds, state.rewritten) = (bounds, state.rewritten & differences);
        learn(state, &mut self.machine.terms, instruction, copied_bound);
    }

    /// If the instruction copies the lower half of a register: a number that this is below.
    fn copied_bound(&mut self, state: &State, instruction: &Instruction) -> Option<u64> {
        let source = instruction.op1_register();
        if instruction.mnemonic() != Mnemonic::Mov || !source.is_gpr32() || state.bounds.is_empty() {
            return None;
        }
        let whole = state.get(Side::Copy, source.full_register().number());
        [whole, self.machine.terms.zero_extended(whole, 4)].into_iter().filter_map(|value| state.bound(value)).min()
    }
}

fn is_range_check(branch: &Instruction) -> bool {
    branch.is_jcc_short_or_near() && matches!(branch.condition_code(), ConditionCode::a | ConditionCode::be)
}

/// Records the constant or the bound that the instruction leaves in its destination, or what it has compared.
fn learn(state: &mut State, terms: &mut Terms, instruction: &Instruction, copied_bound: Option<u64>) {
    use Mnemonic::{Add, And, Cmp, Lea, Mov, Movzx, Sub};
    let destination = instruction.op0_register();
    if !(destination.is_gpr32() || destination.is_gpr64()) || destination.full_register() == Register::RSP {
        return;
    }
    let number = destination.full_register().number();
    let bound = match instruction.code() {
        Code::Lea_r64_m if instruction.memory_base() == Register::RIP => {
            return state.set_both(number, Value::constant(instruction.memory_displacement64()));
        }
        Code::Movzx_r32_rm8 | Code::Movzx_r64_rm8 => 256,
        Code::And_rm32_imm8 | Code::And_rm32_imm32 | Code::And_EAX_imm32 => {
            (instruction.immediate(1) & 0xffff_ffff) + 1
        }
        _ if instruction.mnemonic() == Cmp => {
            let (whole, size) = (state.get(Side::Copy, number), destination.size());
            let Ok(limit) = instruction.try_immediate(1) else { return };
            let value = if state.bound(whole).is_some() { whole } else { terms.zero_extended(whole, size) };
            let limit = terms.zero_extended(Value::constant(limit), size);
            return state.set_both(RFLAGS, terms.make(Term::FlagsOfDifference(value, limit, size)));
        }
        _ if destination.is_gpr32() && matches!(instruction.mnemonic(), Mov | Movzx | Lea | Add | Sub | And) => {
            copied_bound.unwrap_or(HALF)
        }
        _ => return,
    };
    state.bounds.push((Value::initial(number), bound));
}
