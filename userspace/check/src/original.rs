//! Reading the original's code and constants.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use reopt_image::Row;
use rustc_hash::FxHashSet;

use crate::recorder::{Recorder, decode};
use crate::{Assumptions, Candidate, Source, World};

/// How many jumps of linker stubs may lie before a trigger.
const MAX_STUB_STEPS: usize = 8;

pub(crate) fn does_nothing(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64)
}

/// It only computes with general registers and immediates.
pub(crate) fn cannot_fault(instruction: &Instruction) -> bool {
    use Mnemonic::{
        Add, And, Cmp, Dec, Inc, Lea, Mov, Movsx, Movsxd, Movzx, Neg, Not, Or, Sar, Shl, Shr, Sub, Test, Xor,
    };
    let is_harmless = |operand: u32| match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).is_gpr(),
        OpKind::Memory => instruction.mnemonic() == Lea,
        _ => true,
    };
    [Add, And, Cmp, Dec, Inc, Lea, Mov, Movsx, Movsxd, Movzx, Neg, Not, Or, Sar, Shl, Shr, Sub, Test, Xor]
        .contains(&instruction.mnemonic())
        && (0..instruction.op_count()).all(is_harmless)
}

pub(crate) fn is_thread_local(instruction: &Instruction) -> bool {
    matches!(instruction.segment_prefix(), Register::FS | Register::GS)
}

/// The index of the last item that starts at or before `at`. Walks mostly go forward, so `cursor` is tried first.
pub(crate) fn seek<T>(items: &[T], cursor: &mut usize, at: u64, start: impl Fn(&T) -> u64) -> Option<usize> {
    let fits = |index: usize| {
        items.get(index).is_some_and(|item| start(item) <= at) && items.get(index + 1).is_none_or(|n| start(n) > at)
    };
    *cursor = match (*cursor..*cursor + 3).find(|&index| fits(index)) {
        Some(index) => index,
        None => items.partition_point(|item| start(item) <= at).checked_sub(1)?,
    };
    Some(*cursor)
}

pub(crate) struct Original<'a> {
    pub world: Recorder<'a>,
    pub candidate: &'a Candidate,
    /// By address.
    sources: Vec<Source<'a>>,
    cursor: usize,
    /// The candidate's aligned words of which some byte has been read as a value.
    pub own_values: FxHashSet<u64>,
}

impl<'a> Original<'a> {
    pub fn new(candidate: &'a Candidate, sources: &[Source<'a>], world: &'a mut dyn World) -> Self {
        let mut sources = sources.to_vec();
        sources.sort_unstable_by_key(|source| source.frame.range.start);
        Self { world: Recorder::new(world), candidate, sources, cursor: 0, own_values: FxHashSet::default() }
    }

    pub fn assumptions(self) -> Assumptions {
        self.world.finish(&self.sources)
    }

    pub fn source(&mut self, at: u64) -> Option<Source<'a>> {
        let index = seek(&self.sources, &mut self.cursor, at, |source| source.frame.range.start)?;
        Some(self.sources[index]).filter(|source| source.frame.range.contains(&at))
    }

    /// The bytes from `at` to the end of its source.
    pub fn bytes(&mut self, at: u64) -> Option<&'a [u8]> {
        let source = self.source(at)?;
        source.bytes.get((at - source.frame.range.start) as usize..)
    }

    /// Whether the top of the stack is the return address there.
    pub fn is_at_entry_level(&mut self, at: u64) -> bool {
        self.source(at).is_some_and(|source| source.frame.row_at(at).cfa == Row::at_entry().cfa)
    }

    pub fn instruction(&mut self, at: u64) -> Option<Instruction> {
        match self.bytes(at) {
            Some(bytes) => decode(bytes, at),
            None => self.world.instruction(at),
        }
    }

    pub fn constant(&mut self, at: u64, len: usize) -> Option<u64> {
        if let Some(ours) = self.candidate.bytes.get(at.wrapping_sub(self.candidate.base) as usize..) {
            self.own_values.extend([at & !7, at.wrapping_add(len as u64 - 1) & !7]);
            return Some(ours.get(..len)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)));
        }
        self.world.constant(at, len)
    }

    /// Where a call or jump goes, if that is always the same.
    pub fn fixed_target(&mut self, instruction: &Instruction) -> Option<u64> {
        match instruction.code() {
            Code::Call_rel32_64 | Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Some(instruction.near_branch_target()),
            Code::Call_rm64 | Code::Jmp_rm64
                if instruction.memory_base() == Register::RIP && !is_thread_local(instruction) =>
            {
                self.constant(instruction.memory_displacement64(), 8)
            }
            _ => None,
        }
    }

    /// Whether it calls a trigger, perhaps through a linker stub.
    pub fn calls_trigger(&mut self, call: &Instruction) -> bool {
        let mut next = self.fixed_target(call);
        for _ in 0..MAX_STUB_STEPS {
            let Some(at) = next else { break };
            if self.world.is_trigger(at) {
                return true;
            }
            next = self.instruction(at).and_then(|instruction| match instruction.code() {
                Code::Endbr64 => Some(instruction.next_ip()),
                Code::Jmp_rm64 => self.fixed_target(&instruction),
                _ => None,
            });
        }
        false
    }

    /// Where the instruction at `at` goes on, if going on is all that it does.
    pub fn idle_step(&mut self, at: u64) -> Option<u64> {
        let instruction = self.instruction(at)?;
        match instruction.mnemonic() {
            Mnemonic::Jmp => self.fixed_target(&instruction),
            Mnemonic::Call => self.calls_trigger(&instruction).then(|| instruction.next_ip()),
            _ => does_nothing(&instruction).then(|| instruction.next_ip()),
        }
    }
}
