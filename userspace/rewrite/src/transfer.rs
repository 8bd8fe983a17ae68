//! Reading where a call or jump through a pointer goes, and comparing that with a guess.
//!
//! A pointer in memory is read once and whole, onto the stack, since another thread may be changing it. The first access
//! to it comes in the original's state, so that a fault shows that state. A call can push it at once, into the word that
//! it is about to overwrite. A jump has nothing to spare, so it first *touches* the pointer with a `cmov` that moves
//! nothing, and then steps over the red zone.
//!
//! A comparison changes the flags, which an unknown target may read, so they wait in `rax`. That is several times faster
//! than `pushfq`.
//!
//! ```text
//!     push operand                    ; in memory. For a register, only the word below the stack pointer is used
//!     mov [rsp - 128], rax
//!     lahf; seto al
//!     cmp [rsp], target; jne miss     ; once per target
//!     mov rax, [rsp - 128]; lea rsp, [rsp + 8]
//!     call copy_of_target             ; the flags are restored first, unless it is known to overwrite them
//!     ...
//! miss:
//!     add al, 127; sahf
//!     mov rax, [rsp - 128]; lea rsp, [rsp + 8]
//!     call operand
//! ```
//!
//! A target that fits no immediate is a constant after the code, and the pointer is then compared from `rcx`. So the
//! instructions are the same wherever the program is loaded, and processes can share them.

use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

use crate::asm::{Asm, Place, To, cc};
use crate::runtime::RED_ZONE;
use crate::{Block, Destination, EmitError, Function, Width};

pub(crate) const LAHF_SETO_AL: [u8; 4] = [0x9f, 0x0f, 0x90, 0xc0];
pub(crate) const ADD_AL_SAHF: [u8; 3] = [0x04, 0x7f, 0x9e];

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Register(Register),
    Memory(MemoryOperand),
    /// The word at this address.
    Fixed(u64),
}

/// The call or jump that ends a block.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub at: u64,
    pub is_call: bool,
    pub operand: Operand,
    /// Its pointer is in memory, and is to be compared from `rcx`.
    is_loaded: bool,
}

fn is_narrow(address: u64) -> bool {
    i32::try_from(address).is_ok()
}

pub(crate) fn compare_register(asm: &mut Asm, register: Register, target: u64) -> Result<(), EmitError> {
    if is_narrow(target) {
        asm.encode(&Instruction::with2(Code::Cmp_rm64_imm32, register, 0)?)?;
        asm.set_immediate(Width::Signed32, target);
    } else {
        asm.compare_with_address(register, target);
    }
    Ok(())
}

impl Transfer {
    pub fn of(function: &Function, block: &Block) -> Self {
        let last = function.instruction(function.last(block));
        let operand = match (block.slot(), last.op0_kind()) {
            (Some(slot), _) => Operand::Fixed(slot),
            (_, OpKind::Register) => Operand::Register(last.op0_register()),
            _ if last.is_ip_rel_memory_operand() => Operand::Fixed(last.ip_rel_memory_address()),
            _ => Operand::Memory(MemoryOperand::new(
                last.memory_base(),
                last.memory_index(),
                last.memory_index_scale(),
                last.memory_displacement64() as i64,
                last.memory_displ_size(),
                false,
                last.segment_prefix(),
            )),
        };
        Self { at: last.ip(), is_call: block.is_call(), operand, is_loaded: false }
    }

    /// For a guard that may compare it with any of `targets`.
    pub fn expecting(self, mut targets: impl Iterator<Item = u64>) -> Self {
        Self { is_loaded: !matches!(self.operand, Operand::Register(_)) && !targets.all(is_narrow), ..self }
    }

    /// Whether its pointer may lie in the word that it is about to overwrite. A guard can then borrow that word only once it
    /// has read the pointer, and must put that back before a miss reads it again.
    pub fn may_read_word_below(&self) -> bool {
        let is_anywhere = |memory: MemoryOperand| memory.base != Register::RSP || memory.index != Register::None;
        self.is_call && matches!(self.operand, Operand::Memory(memory) if is_anywhere(memory))
    }

    /// Pushes the operand, while the stack pointer is `depth` below the original's.
    fn push(&self, asm: &mut Asm, depth: i32) -> Result<(), EmitError> {
        match self.operand {
            Operand::Register(register) => asm.encode(&Instruction::with1(Code::Push_r64, register)?)?,
            Operand::Fixed(word) => asm.rip(&[0xff, 0x35], Place::Address(word), &[]),
            Operand::Memory(mut memory) => {
                if memory.base == Register::RSP {
                    (memory.displacement, memory.displ_size) = (memory.displacement + i64::from(depth), 1);
                }
                asm.encode(&Instruction::with1(Code::Push_rm64, memory)?)?;
            }
        }
        asm.probe(self.at, depth as u16 + 8);
        Ok(())
    }

    /// Faults if reading the operand would, and changes nothing. The overflow flag is seldom set.
    fn touch(&self, asm: &mut Asm) -> Result<(), EmitError> {
        let (Self { at, operand, .. }, overflowed, touched) = (*self, asm.label(), asm.label());
        let never_move = move |asm: &mut Asm, code: Code, condition: u8| -> Result<(), EmitError> {
            asm.stands(at);
            match operand {
                Operand::Memory(memory) => asm.encode(&Instruction::with2(code, Register::RAX, memory)?)?,
                Operand::Fixed(word) => asm.rip(&[0x48, 0x0f, 0x40 | condition, 0x05], Place::Address(word), &[]),
                Operand::Register(_) => {}
            }
            Ok(())
        };
        asm.jump(Some(cc::OVERFLOW), To::Label(overflowed));
        never_move(asm, Code::Cmovo_r64_rm64, cc::OVERFLOW)?;
        asm.bind(touched);
        asm.out_of_line(move |asm| {
            asm.bind(overflowed);
            never_move(asm, Code::Cmovno_r64_rm64, cc::NOT_OVERFLOW)?;
            asm.jump(None, To::Label(touched));
            Ok(())
        });
        Ok(())
    }

    fn step_over_red_zone(&self, asm: &mut Asm, depth: i32) {
        asm.move_stack(depth - RED_ZONE);
        asm.probe(self.at, RED_ZONE as u16);
    }

    /// Pushes the target just below the red zone. A span that stands for the transfer must have just begun.
    pub fn push_target(&self, asm: &mut Asm) -> Result<(), EmitError> {
        match self.operand {
            Operand::Register(_) => {}
            _ if !self.is_call => self.touch(asm)?,
            _ => {
                self.push(asm, 0)?;
                self.step_over_red_zone(asm, 8);
                asm.bytes(&[0xff, 0x74, 0x24, RED_ZONE as u8 - 8]); // push [rsp + 120]
                asm.probe(self.at, RED_ZONE as u16 + 8);
                return Ok(());
            }
        }
        self.step_over_red_zone(asm, 0);
        self.push(asm, RED_ZONE)
    }

    /// How much lower the stack pointer is during a guard.
    fn depth(&self) -> u16 {
        let pushed = if let Operand::Register(_) = self.operand { 0 } else { 8 };
        pushed + if self.is_call { 0 } else { RED_ZONE as u16 }
    }

    /// The register that a guard saves, and where. If the target is in `rax`, then `rcx` stands in for that.
    fn saved(&self) -> (Register, MemoryOperand) {
        let (register, offset) = match self.operand {
            Operand::Register(Register::RAX) => (Register::RCX, -8),
            Operand::Register(_) => (Register::RAX, -8),
            _ if self.is_loaded => (Register::RCX, -RED_ZONE),
            _ => (Register::RAX, -RED_ZONE),
        };
        (register, MemoryOperand::with_base_displ(Register::RSP, offset.into()))
    }

    /// Starts a guard, where the transfer would be.
    pub fn begin_guard(&self, asm: &mut Asm) -> Result<(), EmitError> {
        asm.replaces(self.at);
        match (self.operand, self.is_call) {
            (Operand::Register(_), true) => {}
            (Operand::Register(_), false) => self.step_over_red_zone(asm, 0),
            (_, true) => self.push(asm, 0)?,
            (_, false) => self.push_target(asm)?,
        }
        let (saved, word) = self.saved();
        asm.encode(&Instruction::with2(Code::Mov_rm64_r64, word, saved)?)?;
        if self.is_loaded {
            asm.bytes(&[0x48, 0x8b, 0x0c, 0x24, 0x48, 0x89, 0x04, 0x24]); // mov rcx, [rsp]; mov [rsp], rax
        } else if saved != Register::RAX {
            asm.encode(&Instruction::with2(Code::Mov_r64_rm64, saved, Register::RAX)?)?;
        }
        asm.bytes(&LAHF_SETO_AL);
        Ok(())
    }

    /// Code of a guard follows.
    pub fn within_guard(&self, asm: &mut Asm) {
        asm.probe(self.at, self.depth());
    }

    /// Sets the zero flag if the transfer goes to `target`, and otherwise clears it.
    pub fn compare(&self, asm: &mut Asm, target: u64) -> Result<(), EmitError> {
        self.within_guard(asm);
        let register = match self.operand {
            Operand::Register(register) if register != Register::RAX => register,
            _ if self.saved().0 == Register::RCX => Register::RCX,
            _ => {
                asm.bytes(&[0x48, 0x81, 0x3c, 0x24]); // cmp qword [rsp]
                asm.absolute(Width::Signed32, Place::Address(target));
                return Ok(());
            }
        };
        compare_register(asm, register, target)
    }

    /// Goes back to the original's state before the transfer, in which the flags may be left out.
    pub fn end_guard(&self, asm: &mut Asm, needs_flags: bool, is_miss: bool) -> Result<(), EmitError> {
        let ((saved, word), mut depth) = (self.saved(), self.depth());
        if needs_flags {
            asm.bytes(&ADD_AL_SAHF);
        }
        if saved != Register::RAX && !self.is_loaded {
            asm.encode(&Instruction::with2(Code::Mov_r64_rm64, Register::RAX, saved)?)?;
        }
        let returns_pointer = self.is_loaded && is_miss && self.may_read_word_below();
        if returns_pointer {
            asm.bytes(&[0x48, 0x8b, 0x04, 0x24, 0x48, 0x89, 0x0c, 0x24]); // mov rax, [rsp]; mov [rsp], rcx
        }
        asm.encode(&Instruction::with2(Code::Mov_r64_rm64, saved, word)?)?;
        if self.is_loaded && self.is_call && !returns_pointer {
            asm.bytes(&[0x58]); // pop rax
            depth = 0;
        } else if self.is_loaded && !self.is_call {
            asm.bytes(&[0x48, 0x8b, 0x04, 0x24]); // mov rax, [rsp]
        }
        if depth > 0 {
            asm.move_stack(depth.into());
        }
        Ok(())
    }
}

/// Like `Asm::exit` for a block that goes to `destination`, which `link` stands for. A writable slot gets a guard, after
/// which no span is a way in.
pub(crate) fn linked_exit(
    asm: &mut Asm,
    function: &Function,
    block: &Block,
    destination: Destination,
    link: To,
) -> Result<(), EmitError> {
    let Some(slot) = destination.slot else {
        asm.exit(function, block, |_| link);
        return Ok(());
    };
    let transfer = Transfer::of(function, block).expecting(std::iter::once(destination.address));
    let last = *function.last(block);
    let leave = move |asm: &mut Asm, needs_flags: bool, to: To| -> Result<(), EmitError> {
        transfer.end_guard(asm, needs_flags, matches!(to, To::Slot(_)))?;
        if transfer.is_call {
            asm.call(&last, to);
        } else {
            asm.stands(last.at);
            asm.jump(None, to);
        }
        Ok(())
    };
    let (miss, returned) = (asm.label(), asm.label());
    transfer.begin_guard(asm)?;
    asm.entries = false;
    transfer.compare(asm, destination.address)?;
    asm.jump(Some(cc::NOT_EQUAL), To::Label(miss));
    leave(asm, !destination.kills_flags, link)?;
    asm.bind(returned);
    asm.out_of_line(move |asm| {
        asm.bind(miss);
        transfer.within_guard(asm);
        leave(asm, true, To::Slot(slot))?;
        if transfer.is_call {
            asm.stands(last.end());
            asm.jump(None, To::Label(returned));
        }
        Ok(())
    });
    Ok(())
}
