//! What a caller needs to know about a function, found without building its blocks.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use reopt_image::{Cfa, Frame, RBP, RSP};

use crate::regs::{Effects, Regs};

#[derive(Clone, Debug, Default)]
pub struct CalleeSummary {
    /// From its start, it overwrites every flag before it reads one or branches.
    pub kills_flags: bool,
    pub touches_return_address: bool,
    /// Its direct jumps to other functions, which then see its return address.
    pub tail_calls: Vec<u64>,
    /// The pointers through which it jumps to other functions.
    pub tail_slots: Vec<u64>,
}

impl CalleeSummary {
    /// Reads straight through the bytes. Data among them can only make the answer more cautious.
    pub fn of(frame: &Frame, bytes: &[u8]) -> Self {
        let mut summary = Self { kills_flags: kills_flags(bytes), ..Self::default() };
        for instruction in Decoder::with_ip(64, bytes, frame.range.start, DecoderOptions::NONE) {
            summary.touches_return_address |= touches_return_address(&instruction, frame);
            match instruction.flow_control() {
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    summary
                        .tail_calls
                        .extend(Some(instruction.near_branch_target()).filter(|to| !frame.range.contains(to)));
                }
                FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                    summary.tail_slots.push(instruction.ip_rel_memory_address());
                }
                _ => {}
            }
        }
        summary
    }
}

fn kills_flags(bytes: &[u8]) -> bool {
    let (mut factory, mut untouched) = (InstructionInfoFactory::new(), Regs::FLAGS);
    for instruction in Decoder::new(64, bytes, DecoderOptions::NONE).into_iter().take(32) {
        let effects = Effects::of(&instruction, &mut factory);
        if effects.reads.meets(untouched) || instruction.flow_control() != FlowControl::Next {
            return false;
        }
        untouched = untouched.without(effects.kills);
        if untouched == Regs::NONE {
            return true;
        }
    }
    false
}

fn touches_return_address(instruction: &Instruction, frame: &Frame) -> bool {
    let base = match instruction.memory_base() {
        _ if instruction.mnemonic() == Mnemonic::Pop => RSP,
        // A locked no-op on the top of the stack is a memory fence.
        _ if instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Lea => return false,
        _ if instruction.memory_index() != Register::None => return false,
        Register::RSP => RSP,
        Register::RBP => RBP,
        _ => return false,
    };
    let displacement = if instruction.mnemonic() == Mnemonic::Pop { 0 } else { instruction.memory_displacement64() };
    matches!(frame.row_at(instruction.ip()).cfa,
        Cfa::Register { register, offset } if register == base && i64::from(offset) - 8 == displacement as i64)
}

/// If `bytes`, at `at`, only jump through a pointer, as a PLT entry does: where that pointer is.
pub fn stub_slot(bytes: &[u8], at: u64) -> Option<u64> {
    let mut instructions = Decoder::with_ip(64, bytes, at, DecoderOptions::NONE).into_iter();
    let jump = instructions.find(|instruction| instruction.code() != Code::Endbr64)?;
    let plain = jump.memory_base() == Register::RIP && !matches!(jump.segment_prefix(), Register::FS | Register::GS);
    (jump.code() == Code::Jmp_rm64 && plain).then(|| jump.ip_rel_memory_address())
}
