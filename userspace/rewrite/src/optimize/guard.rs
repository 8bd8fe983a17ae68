//! The code of a promoted call.
//!
//! ```text
//!     pushfq; lea rsp, [rsp + 8]      ; the flags wait in the word that the call will overwrite
//!     cmp operand, target; jne miss   ; once per target; a wide constant and memory are compared by halves
//!     call copy_of_target             ; which is known to overwrite the flags
//!     ...
//! miss:
//!     inc qword [failures]
//!     lea rsp, [rsp - 8]; popfq
//!     call operand
//! ```

use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

use super::GuessKind;
use super::emit::Emitter;
use super::graph::{Edge, Goal, Node, NodeId};
use crate::EmitError;
use crate::asm::{POPFQ, PUSHFQ, Place, cc};

impl Emitter<'_> {
    pub(super) fn save_flags(&mut self, node: &Node) {
        let at = self.graph.last(node).at;
        self.asm.replaces(at);
        self.asm.bytes(&[PUSHFQ]);
        self.asm.probe(at, 8);
        self.asm.move_stack(8);
    }

    pub(super) fn guard(
        &mut self,
        node: &Node,
        target: u64,
        [hit, miss]: [Edge; 2],
        next: Option<NodeId>,
    ) -> Result<(), EmitError> {
        let last = self.graph.last(node);
        let call = self.graph.function(node).instruction(last);
        self.asm.probe(last.at, 0);
        match (call.op0_kind(), i32::try_from(target)) {
            (OpKind::Register, Ok(short)) => {
                self.asm.encode(&Instruction::with2(Code::Cmp_rm64_imm32, call.op0_register(), short)?)?
            }
            (OpKind::Register, Err(_)) => self.asm.compare_with_constant(call.op0_register(), target),
            (_, Ok(short)) => self.compare_memory(&call, Code::Cmp_rm64_imm32, 0, short)?,
            (_, Err(_)) => {
                self.compare_memory(&call, Code::Cmp_rm32_imm32, 0, target as i32)?;
                self.asm.jump(Some(cc::NOT_EQUAL), self.to(miss.to));
                self.compare_memory(&call, Code::Cmp_rm32_imm32, 4, (target >> 32) as i32)?;
            }
        }
        let follows = |edge: Edge| Some(edge.to) == next.map(Goal::Node);
        let (condition, taken, other) = if follows(miss) { (cc::EQUAL, hit, miss) } else { (cc::NOT_EQUAL, miss, hit) };
        self.asm.jump(Some(condition), self.to(taken.to));
        if !follows(other) {
            self.asm.jump(None, self.to(other.to));
        }
        Ok(())
    }

    fn compare_memory(&mut self, call: &Instruction, code: Code, offset: i64, value: i32) -> Result<(), EmitError> {
        let (base, displacement) = (call.memory_base(), (call.memory_displacement64() as i64).wrapping_add(offset));
        if base == Register::RIP {
            let head: &[u8] = if code == Code::Cmp_rm64_imm32 { &[0x48, 0x81, 0x3d] } else { &[0x81, 0x3d] };
            self.asm.rip(head, Place::Address(displacement as u64), &value.to_le_bytes());
            return Ok(());
        }
        let size = if base == Register::None { 8 } else { u32::from(displacement != 0) };
        let (index, scale) = (call.memory_index(), call.memory_index_scale());
        let operand = MemoryOperand::new(base, index, scale, displacement, size, false, call.segment_prefix());
        self.asm.encode(&Instruction::with2(code, operand, value)?)
    }

    /// Comes before the original call, once every guard has failed.
    pub(super) fn missed(&mut self, node: &Node) {
        let at = self.graph.last(node).at;
        self.asm.probe(at, 0);
        self.count_failure(GuessKind::CallTarget, at, node.count);
        self.asm.move_stack(-8);
        self.asm.probe(at, 8);
        self.asm.bytes(&[POPFQ]);
    }
}
