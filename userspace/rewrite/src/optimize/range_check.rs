//! The comparison with which a compiler keeps a `switch` within its table.
//!
//! Where it comes right before the jump, the copy relies on it and needs no guard of its own. That matters most for
//! `jmp [table + index * 8]`, before which the flags are live and a guard cannot be had.

use iced_x86::{Code, Mnemonic, OpKind, Register};

use super::graph::{Edge, End, Graph, Node};
use super::tables::last_writer;
use crate::asm::cc;
use crate::{Function, Insn};

#[derive(Clone, Copy, Debug)]
pub(super) struct RangeCheck {
    /// The index, in its block, of the last instruction that can be a way in.
    pub first_relied_on: usize,
    /// Taken when the value is out of range.
    pub beyond: Edge,
    /// All of the register if its upper half is known to be in range too, or else its lower half.
    compared: Register,
    bound: usize,
}

/// The check that ends the node, and the edge on which the value is in range.
pub(super) fn ending(graph: &Graph, node: &Node) -> Option<(RangeCheck, Edge)> {
    let (within, beyond) = match node.end {
        End::Branch { condition: cc::ABOVE, taken, fall } => (fall, taken),
        End::Branch { condition: cc::NOT_ABOVE, taken, fall } => (taken, fall),
        _ => return None,
    };
    let (function, (last, before)) = (graph.function(node), graph.body(node).split_last()?);
    let compare = function.instruction(last);
    let register = compare.op0_register();
    if compare.mnemonic() != Mnemonic::Cmp || !(register.is_gpr32() || register.is_gpr64()) {
        return None;
    }
    let (bound, whole) =
        (usize::try_from(compare.try_immediate(1).ok()?).ok()?.checked_add(1)?, register.full_register());
    let clears_upper_half = |&at: &usize| {
        let writer = function.instruction(&before[at]);
        let always_writes = matches!(
            writer.mnemonic(),
            Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Lea | Mnemonic::Add | Mnemonic::Sub | Mnemonic::And
        );
        register.is_gpr32() && always_writes && writer.op0_register() == register
    };
    let (first_relied_on, compared) = match last_writer(before, whole).filter(clears_upper_half) {
        Some(writer) => (writer, whole),
        None => (before.len(), register),
    };
    (whole != Register::RSP).then_some((RangeCheck { first_relied_on, beyond, compared, bound }, within))
}

impl RangeCheck {
    /// A number that `index` is certainly below, once `insns` have followed the check.
    pub fn bound_on(&self, function: &Function, insns: &[Insn], index: Register) -> Option<usize> {
        let Some(at) = last_writer(insns, index) else { return (index == self.compared).then_some(self.bound) };
        let (writer, whole) = (function.instruction(&insns[at]), self.compared.full_register());
        let copies_lower_half = matches!(writer.code(), Code::Mov_r32_rm32 | Code::Mov_rm32_r32)
            && writer.op1_kind() == OpKind::Register
            && writer.op1_register().full_register() == whole;
        (copies_lower_half && last_writer(&insns[..at], whole).is_none()).then_some(self.bound)
    }
}
