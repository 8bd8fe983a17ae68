//! The code of a promoted call or jump. A comparison changes the flags, which an unknown target may read, so they wait
//! in `rax`. That is several times faster than `pushfq`.
//!
//! ```text
//!     mov [rsp - 8], rax              ; the word that the call will overwrite
//!     mov rax, operand                ; only so that a fault comes in the original's state
//!     lahf; seto al
//!     cmp operand, target; jne miss   ; once per target; a wide constant and memory are compared by halves
//!     mov rax, [rsp - 8]
//!     call copy_of_target             ; the flags are restored first, unless it is known to overwrite them
//!     ...
//! miss:
//!     inc qword [failures]
//!     add al, 127; sahf
//!     mov rax, [rsp - 8]
//!     call operand
//! ```
//!
//! Where the operand uses `rax`, `rcx` is saved and stands in for it. A jump overwrites no word, so its guard first
//! moves the stack pointer past the red zone.

use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

use super::GuessKind;
use super::emit::Emitter;
use super::graph::{Edge, Goal, Graph, Node, NodeId, Outcome};
use crate::asm::{Place, cc};
use crate::runtime::RED_ZONE;
use crate::{EmitError, Exit, Width};

const LAHF_SETO_AL: [u8; 4] = [0x9f, 0x0f, 0x90, 0xc0];
const ADD_AL_SAHF: [u8; 3] = [0x04, 0x7f, 0x9e];

/// The register that a guard on this transfer saves. `None` if the operand leaves it none.
pub(super) fn saved_register(transfer: &Instruction) -> Option<Register> {
    let uses =
        |register| [transfer.op0_register(), transfer.memory_base(), transfer.memory_index()].contains(&register);
    if uses(Register::RAX) { (!uses(Register::RCX)).then_some(Register::RCX) } else { Some(Register::RAX) }
}

struct Site {
    at: u64,
    transfer: Instruction,
    saved: Register,
    /// How much lower the stack pointer is while the flags are saved.
    depth: u16,
}

impl Site {
    fn of(graph: &Graph, node: &Node) -> Self {
        let (last, is_jump) = (graph.last(node), graph.block(node).exit == Exit::IndirectJump);
        let transfer = graph.function(node).instruction(last);
        let saved = saved_register(&transfer).unwrap_or(Register::RAX);
        Self { at: last.at, transfer, saved, depth: if is_jump { RED_ZONE as u16 } else { 0 } }
    }

    /// Its memory operand, `offset` bytes further on, with `rax` in `stand_in`.
    fn memory(&self, offset: i64, stand_in: Register) -> MemoryOperand {
        let [base, index] = [self.transfer.memory_base(), self.transfer.memory_index()]
            .map(|register| if register == Register::RAX { stand_in } else { register });
        let displacement = (self.transfer.memory_displacement64() as i64).wrapping_add(offset);
        let size = if base == Register::None { 8 } else { u32::from(displacement != 0) };
        let (scale, segment) = (self.transfer.memory_index_scale(), self.transfer.segment_prefix());
        MemoryOperand::new(base, index, scale, displacement, size, false, segment)
    }
}

fn word_below() -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, -8)
}

impl Emitter<'_> {
    pub(super) fn save_flags(&mut self, node: &Node) -> Result<(), EmitError> {
        let site = Site::of(self.graph, node);
        self.asm.replaces(site.at);
        if site.depth > 0 {
            self.asm.move_stack(-RED_ZONE);
            self.asm.probe(site.at, site.depth);
        }
        self.asm.encode(&Instruction::with2(Code::Mov_rm64_r64, word_below(), site.saved)?)?;
        // A slot in a module's data cannot fault, and a jump's state is not the original's any more.
        if site.transfer.op0_kind() == OpKind::Memory && !site.transfer.is_ip_rel_memory_operand() && site.depth == 0 {
            self.asm.encode(&Instruction::with2(Code::Mov_r64_rm64, site.saved, site.memory(0, Register::RAX))?)?;
        }
        if site.saved != Register::RAX {
            self.asm.encode(&Instruction::with2(Code::Mov_r64_rm64, site.saved, Register::RAX)?)?;
        }
        self.asm.bytes(&LAHF_SETO_AL);
        Ok(())
    }

    pub(super) fn guard(
        &mut self,
        node: &Node,
        target: u64,
        [hit, miss]: [Edge; 2],
        next: Option<NodeId>,
    ) -> Result<(), EmitError> {
        let site = Site::of(self.graph, node);
        let register = Some(site.transfer.op0_register()).filter(|&it| it != Register::RAX).unwrap_or(site.saved);
        self.asm.probe(site.at, site.depth);
        match (site.transfer.op0_kind(), i32::try_from(target).is_ok()) {
            (OpKind::Register, true) => {
                self.asm.encode(&Instruction::with2(Code::Cmp_rm64_imm32, register, 0)?)?;
                self.asm.set_immediate(Width::Signed32, target);
            }
            (OpKind::Register, false) => self.asm.compare_with_address(register, target),
            (_, true) => self.compare_memory(&site, Width::Signed32, target)?,
            (_, false) => {
                self.compare_memory(&site, Width::Low32, target)?;
                self.asm.jump(Some(cc::NOT_EQUAL), self.to(miss.to));
                self.compare_memory(&site, Width::High32, target)?;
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

    fn compare_memory(&mut self, site: &Site, width: Width, target: u64) -> Result<(), EmitError> {
        let (is_whole, offset) = (width == Width::Signed32, if width == Width::High32 { 4 } else { 0 });
        if site.transfer.is_ip_rel_memory_operand() {
            let head: &[u8] = if is_whole { &[0x48, 0x81, 0x3d] } else { &[0x81, 0x3d] };
            let slot = site.transfer.ip_rel_memory_address().wrapping_add_signed(offset);
            self.asm.rip(head, Place::Address(slot), &[0; 4]);
        } else {
            let code = if is_whole { Code::Cmp_rm64_imm32 } else { Code::Cmp_rm32_imm32 };
            self.asm.encode(&Instruction::with2(code, site.memory(offset, site.saved), 0)?)?;
        }
        self.asm.set_immediate(width, target);
        Ok(())
    }

    /// Comes between the last guard and the transfer, whether a guard has passed or all have failed.
    pub(super) fn leave_guards(&mut self, node: &Node, outcome: Outcome) -> Result<(), EmitError> {
        let site = Site::of(self.graph, node);
        self.asm.probe(site.at, site.depth);
        if outcome == (Outcome::Missed { is_counted: true }) {
            self.count_failure(GuessKind::CallTarget, site.at, node.count);
        }
        if outcome != (Outcome::Hit { needs_flags: false }) {
            self.asm.bytes(&ADD_AL_SAHF);
        }
        if site.saved != Register::RAX {
            self.asm.encode(&Instruction::with2(Code::Mov_r64_rm64, Register::RAX, site.saved)?)?;
        }
        self.asm.encode(&Instruction::with2(Code::Mov_r64_rm64, site.saved, word_below())?)?;
        if site.depth > 0 {
            self.asm.move_stack(RED_ZONE);
        }
        Ok(())
    }
}
