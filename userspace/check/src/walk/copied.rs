//! Instructions that are the original's own.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Register};

use super::{Path, Walk};
use crate::liveness::{FLAGS, WORD_BELOW};
use crate::state::{Cut, RFLAGS, RSP, Side, State};
use crate::unwind::Skew;
use crate::value::Value;
use crate::{Flaw, HintKind};

/// The largest jump table whose entries are walked.
pub(super) const MAX_BOUND: u64 = 1 << 14;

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
            if before_table && (instruction.next_ip() == end || !self.candidate.hints[index].is_entry) {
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

    /// Whether only copied instructions that are not ways in lie between this hint and code that replaces an indexed
    /// load. That may rely on them for its table's address and its index's range.
    pub(super) fn leads_to_table(&mut self, first: usize) -> bool {
        for (index, hint) in self.candidate.hints.iter().enumerate().skip(first) {
            if index > first && hint.is_entry {
                break;
            } else if hint.kind != HintKind::Copied && hint.offset < self.hint_end(index) {
                let reads_table = |load: Instruction| {
                    matches!(load.code(), Code::Movsxd_r64_rm32 | Code::Mov_r64_rm64 | Code::Jmp_rm64)
                        && load.memory_index_scale() >= 4
                };
                return hint.kind == HintKind::Stands
                    && self.machine.original.instruction(hint.original).is_some_and(reads_table);
            }
        }
        false
    }

    /// Runs an instruction on both sides, if the original has it next and its inputs are the same. Of the symbolic
    /// state, only constants and bounds outlast it. Changes nothing if it returns `None`.
    pub(super) fn run_both(&mut self, state: &mut State, instruction: &Instruction, bytes: &[u8]) -> Option<Path> {
        let original = self.machine.evaluate(state, state.original).filter(|_| state.depth() == 0)?;
        let path = self.same_instruction(instruction, bytes, original)?;
        let (effects, differences) = (self.liveness.effects(instruction, true), self.machine.differences(state));
        if differences & (effects.reads | WORD_BELOW) != 0 || (path == Path::Closed && differences != 0) {
            return None;
        }
        let mut bounds = Vec::new();
        for register in 0..=RFLAGS {
            let place = if register == RFLAGS { FLAGS } else { 1 << register };
            let is_same = differences & place == 0 || effects.overwrites & place == place;
            let is_kept = effects.changes & place == 0;
            let bound = state.bounds.iter().find(|(value, _)| is_kept && *value == state.get(Side::Copy, register));
            bounds.extend(bound.filter(|_| is_same).map(|&(_, bound)| (Value::initial(register), bound)));
            for side in [Side::Copy, Side::Original] {
                let kept = self.machine.terms.settled(&state.facts, state.get(side, register)).filter(|_| is_kept);
                // Nothing mentions the initial values any more, so they can stand for the new ones.
                let fresh = if is_same { Value::initial(register) } else { self.machine.unknown() };
                state.set(side, register, kept.filter(|_| register != RSP).unwrap_or(fresh));
            }
        }
        (state.bounds, state.facts, state.words, state.loads) = (bounds, Vec::new(), Vec::new(), Vec::new());
        learn(state, instruction);
        state.pass_original(original + bytes.len() as u64);
        (state.at, state.steps) = (instruction.next_ip(), 1);
        Some(path)
    }
}

/// Records the constant or the bound that the instruction leaves in its destination.
fn learn(state: &mut State, instruction: &Instruction) {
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
        _ => return,
    };
    state.bounds.extend((bound <= MAX_BOUND).then_some((Value::initial(number), bound)));
}
