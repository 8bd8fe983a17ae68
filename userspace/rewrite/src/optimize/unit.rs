//! One function's input to the optimizer.

use iced_x86::{Mnemonic, OpKind, Register};

use crate::regs::Regs;
use crate::{Function, FunctionCounts};

/// A function with what was counted in it.
pub struct Unit {
    /// It has only the blocks that ran, which in a large program are a small part.
    pub function: Function,
    pub counts: FunctionCounts,
    /// Where code that did not run comes back to code that did.
    pub(super) rejoins: Vec<u64>,
    pub(super) keeps_to_its_stack: bool,
}

impl Unit {
    pub fn new(mut function: Function, counts: FunctionCounts) -> Self {
        let ran: Vec<bool> = counts.per_block(&function).iter().map(|block| block.runs > 0).collect();
        let keeps_to_its_stack = keeps_to_its_stack(&function);
        let mut rejoins = rejoins(&function, &ran);
        rejoins.sort_unstable();
        rejoins.dedup();
        function.keep_blocks(&ran);
        Self { function, counts, rejoins, keeps_to_its_stack }
    }

    /// Its function with its bytes and frame, and no blocks.
    pub fn into_undecoded(mut self) -> Function {
        self.function.keep_blocks(&[]);
        self.function
    }
}

fn rejoins(function: &Function, ran: &[bool]) -> Vec<u64> {
    let cold = function.blocks.iter().zip(ran).filter(|(_, ran)| !**ran).map(|(block, _)| block);
    let onward = cold.flat_map(|it| it.jump_target().into_iter().chain(it.continues().then_some(it.end)));
    onward.filter(|&at| function.block_index(at).is_some_and(|index| ran[index])).collect()
}

/// A function that switches stacks returns to another caller than its own, and a system call can switch them too.
fn keeps_to_its_stack(function: &Function) -> bool {
    let writers = function
        .insns
        .iter()
        .filter(|insn| insn.effects.writes.meets(Regs::of(Register::RSP) | Regs::of(Register::RBP)));
    let (mut restores_from_rbp, mut loads_rbp) = (false, false);
    for instruction in writers.map(|insn| function.instruction(insn)) {
        let source = if instruction.mnemonic() == Mnemonic::Lea {
            instruction.memory_base()
        } else {
            instruction.op1_register()
        };
        let is_copy = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Lea)
            && instruction.memory_index() == Register::None;
        let is_constant = matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
        match (instruction.mnemonic(), instruction.op0_register(), source) {
            (Mnemonic::Leave, ..) => restores_from_rbp = true,
            (_, Register::RSP, Register::RBP) if is_copy => restores_from_rbp = true,
            (_, Register::RSP | Register::RBP, Register::RSP) if is_copy => {}
            (Mnemonic::Add | Mnemonic::Sub | Mnemonic::And, Register::RSP, _) if is_constant => {}
            (Mnemonic::Push | Mnemonic::Call, ..) => {}
            (_, Register::RSP, _) | (Mnemonic::Xchg, _, Register::RSP) => return false,
            (Mnemonic::Pop | Mnemonic::Ret | Mnemonic::Pushfq | Mnemonic::Popfq, ..) => {}
            _ => loads_rbp = true,
        }
    }
    !(function.has_rare_effects || (restores_from_rbp && loads_rbp))
}
