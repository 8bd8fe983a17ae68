//! The code of a prefetch, and of the captures that it reads.
//!
//! ```text
//!     cmp dword [rsi + rcx * 4], 0    ; faults as the loop's own load would, in the original's state
//!     lea t, [rsi + rcx * 4]
//!     lea u, [t + distance * 4]
//!     and t, -4096; and u, 4092
//!     mov eax, [t + u]                ; a later element, or an earlier one near the end of a page
//!     and eax, edx                    ; the loop's own arithmetic
//!     prefetcht0 [rdi + rax * 8]
//!     mov eax, [rsi + rcx * 4]        ; the loop's own load
//! ```

use iced_x86::{Code as Op, Instruction, MemoryOperand, Register};

use super::Dial;
use super::slice::{operand, set_operand};
use crate::asm::{Asm, Place, To, cc};
use crate::optimize::emit::Emitter;
use crate::optimize::snapshot::part;
use crate::regs::Regs;
use crate::runtime::RED_ZONE;
use crate::{EmitError, Function, Insn};

const PAGE: i32 = 4096;
/// No caller expects to get these back from an unwinder.
pub(super) const TEMPORARIES: [Register; 9] = {
    use Register::*;
    [RAX, RDX, RSI, RDI, RCX, R8, R9, R10, R11]
};

#[derive(Clone, Debug)]
pub(in crate::optimize) enum Probe {
    Prefetch(Box<Prefetch>),
    /// Writes a value to this distance from the stack pointer.
    Capture {
        what: Captured,
        slot: i32,
    },
}

#[derive(Clone, Copy, Debug)]
pub(in crate::optimize) enum Captured {
    Register(Register),
    /// What the next instruction loads.
    Operand,
}

#[derive(Clone, Debug)]
pub(in crate::optimize) struct Prefetch {
    pub(super) code: Code,
    pub(super) distance: Distance,
}

/// In iterations.
#[derive(Clone, Copy, Debug)]
pub(super) enum Distance {
    Fixed(u32),
    Dial(Dial),
}

#[derive(Clone, Debug)]
pub(super) struct Code {
    /// That of the next instruction.
    pub operand: MemoryOperand,
    /// How far that moves in an iteration. If this is not fixed, it is measured from the slot `last_address`.
    pub stride: Option<i32>,
    pub last_address: i32,
    /// The size of the operand, if it is read ahead. Otherwise it is what is prefetched.
    pub element: Option<usize>,
    /// For its address.
    pub pair: [Register; 2],
    pub saved: Vec<Register>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Plain(Instruction),
    /// Its operand is a slot, from the original's stack pointer.
    WithSlot(Instruction),
    /// Its operand is to be the element.
    Element(Instruction),
}

impl Step {
    pub fn instruction(&self) -> &Instruction {
        let (Self::Plain(instruction) | Self::WithSlot(instruction) | Self::Element(instruction)) = self;
        instruction
    }
}

impl Probe {
    pub fn is_prefetch(&self) -> bool {
        matches!(self, Self::Prefetch(_))
    }
}

impl Emitter<'_> {
    /// Emits a probe that comes before `insn`.
    pub(in crate::optimize) fn probe(
        &mut self,
        probe: &Probe,
        function: &Function,
        insn: &Insn,
    ) -> Result<(), EmitError> {
        let (asm, next) = (&mut self.asm, function.instruction(insn));
        match *probe {
            Probe::Capture { what: Captured::Register(register), slot } => {
                asm.probe(insn.at, 0);
                asm.encode(&Instruction::with2(Op::Mov_rm64_r64, on_stack(slot), register)?)
            }
            Probe::Capture { what: Captured::Operand, slot } => {
                let size = next.memory_size().size();
                touch(asm, insn.at, &next)?;
                with_register(asm, insn, |asm, register, depth| {
                    let code = [Op::Movzx_r32_rm8, Op::Movzx_r32_rm16, Op::Mov_r32_rm32, Op::Mov_r64_rm64]
                        [size.ilog2() as usize];
                    let load = |memory: MemoryOperand| Instruction::with2(code, part(register, size.max(4)), memory);
                    with_operand(asm, &next, depth, load, 0)?;
                    asm.encode(&Instruction::with2(Op::Mov_rm64_r64, on_stack(slot + depth), register)?)
                })
            }
            Probe::Prefetch(ref prefetch) => {
                let done = asm.label();
                if let Distance::Dial(dial) = prefetch.distance {
                    // The dial compares the loop with the probe and without it, so both count at the same cost.
                    with_register(asm, insn, |asm, register, _| count(asm, dial, register))?;
                    asm.probe(insn.at, 0);
                    asm.rip(&[0x48, 0x83, 0x3d], Place::Address(dial.at), &[0]); // cmp qword [dial], 0
                    asm.jump(Some(cc::EQUAL), To::Label(done));
                }
                if prefetch.code.element.is_some() {
                    touch(asm, insn.at, &next)?;
                }
                borrowing(asm, insn.at, &prefetch.code.saved, |asm, depth| prefetch.emit(asm, depth))?;
                asm.bind(done);
                Ok(())
            }
        }
    }
}

impl Prefetch {
    /// The stack pointer is `depth` below the original's.
    fn emit(&self, asm: &mut Asm, depth: i32) -> Result<(), EmitError> {
        let Code { operand, stride, last_address, element, pair: [here, ahead], .. } = self.code;
        asm.encode(&Instruction::with2(Op::Lea_r64_m, here, lowered(operand, depth))?)?;
        match (stride, self.distance) {
            (Some(stride), Distance::Fixed(iterations)) => {
                let sum = MemoryOperand::with_base_displ(here, stride.wrapping_mul(iterations as i32).into());
                asm.encode(&Instruction::with2(Op::Lea_r64_m, ahead, sum)?)?;
            }
            (_, distance) => {
                if let Some(stride) = stride {
                    asm.encode(&Instruction::with2(Op::Mov_rm64_imm32, ahead, stride)?)?;
                } else {
                    asm.encode(&Instruction::with2(Op::Mov_r64_rm64, ahead, here)?)?;
                    asm.encode(&Instruction::with2(Op::Sub_r64_rm64, ahead, on_stack(last_address + depth))?)?;
                    asm.encode(&Instruction::with2(Op::Mov_rm64_r64, on_stack(last_address + depth), here)?)?;
                }
                match distance {
                    Distance::Fixed(iterations) => {
                        asm.encode(&Instruction::with3(Op::Imul_r64_rm64_imm32, ahead, ahead, iterations as i32)?)?;
                    }
                    Distance::Dial(dial) => {
                        let number = ahead.number() as u8;
                        // imul ahead, [dial]
                        asm.rip(
                            &[0x48 | number >> 3 << 2, 0x0f, 0xaf, 0x05 | (number & 7) << 3],
                            Place::Address(dial.at),
                            &[],
                        );
                    }
                }
                asm.encode(&Instruction::with2(Op::Add_r64_rm64, ahead, here)?)?;
            }
        }
        match element {
            Some(size) => {
                asm.encode(&Instruction::with2(Op::And_rm64_imm32, here, -PAGE)?)?;
                asm.encode(&Instruction::with2(Op::And_rm32_imm32, part(ahead, 4), PAGE - size as i32)?)?;
            }
            None => asm.encode(&Instruction::with1(Op::Prefetcht0_m8, MemoryOperand::with_base(ahead))?)?,
        }
        for step in &self.code.steps {
            let mut instruction = *step.instruction();
            let slot = instruction.memory_displacement32() as i32;
            match step {
                Step::Plain(_) => {}
                Step::WithSlot(_) => set_operand(&mut instruction, Register::RSP, Register::None, slot + depth),
                Step::Element(_) => set_operand(&mut instruction, here, ahead, 0),
            }
            asm.encode(&instruction)?;
        }
        Ok(())
    }
}

/// Adds one to the thread's counter.
fn count(asm: &mut Asm, dial: Dial, register: Register) -> Result<(), EmitError> {
    asm.encode(&Instruction::with2(Op::Mov_r64_rm64, register, Register::RSP)?)?;
    asm.encode(&Instruction::with2(Op::Shr_rm64_imm8, register, 6)?)?;
    let mask = ((Dial::COUNTERS - 1) * Dial::SPACING) as i32;
    asm.encode(&Instruction::with2(Op::And_rm32_imm32, part(register, 4), mask)?)?;
    asm.add_address(register, dial.at + Dial::SPACING);
    asm.encode(&Instruction::with1(Op::Inc_rm64, MemoryOperand::with_base(register))?)
}

fn on_stack(offset: i32) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, offset.into())
}

fn lowered(memory: MemoryOperand, depth: i32) -> MemoryOperand {
    let by = if memory.base == Register::RSP { depth } else { 0 };
    MemoryOperand { displacement: memory.displacement + i64::from(by), ..memory }
}

/// Emits the instruction that `make` gives for the operand of `next`. So many bytes follow that in its encoding.
fn with_operand(
    asm: &mut Asm,
    next: &Instruction,
    depth: i32,
    make: impl Fn(MemoryOperand) -> Result<Instruction, iced_x86::IcedError>,
    tail: usize,
) -> Result<(), EmitError> {
    if next.memory_base() != Register::RIP {
        return asm.encode(&make(lowered(operand(next), depth))?);
    }
    let mut encoder = iced_x86::Encoder::new(64);
    let len = encoder.encode(&make(MemoryOperand::with_base_displ(Register::RIP, 0))?, 0)?;
    let bytes = encoder.take_buffer();
    asm.rip(&bytes[..len - tail - 4], Place::Address(next.ip_rel_memory_address()), &bytes[len - tail..]);
    Ok(())
}

/// Faults if `next` would. The flags must be dead.
fn touch(asm: &mut Asm, at: u64, next: &Instruction) -> Result<(), EmitError> {
    let code = [Op::Cmp_rm8_imm8, Op::Cmp_rm16_imm8, Op::Cmp_rm32_imm8, Op::Cmp_rm64_imm8];
    asm.stands(at);
    with_operand(
        asm,
        next,
        0,
        |memory| Instruction::with2(code[next.memory_size().size().ilog2() as usize], memory, 0),
        1,
    )
}

/// Like `borrowing`, for one register of its choice that no unwind row reads.
fn with_register(
    asm: &mut Asm,
    next: &Insn,
    write: impl FnOnce(&mut Asm, Register, i32) -> Result<(), EmitError>,
) -> Result<(), EmitError> {
    let dead = TEMPORARIES[..5].iter().copied().find(|&register| !next.live.meets(Regs::of(register)));
    let register = dead.unwrap_or(Register::RAX);
    borrowing(asm, next.at, &[register][..usize::from(dead.is_none())], |asm, depth| write(asm, register, depth))
}

/// Keeps `registers` below the red zone while `write`'s code runs, and tells that how far the stack pointer has moved.
fn borrowing(
    asm: &mut Asm,
    at: u64,
    registers: &[Register],
    write: impl FnOnce(&mut Asm, i32) -> Result<(), EmitError>,
) -> Result<(), EmitError> {
    let depth = |pushed: usize| RED_ZONE + 8 * pushed as i32;
    asm.probe(at, 0);
    if registers.is_empty() {
        return write(asm, 0);
    }
    asm.move_stack(-RED_ZONE);
    for (pushed, &register) in registers.iter().enumerate() {
        asm.probe(at, depth(pushed) as u16);
        asm.encode(&Instruction::with1(Op::Push_r64, register)?)?;
    }
    asm.probe(at, depth(registers.len()) as u16);
    write(asm, depth(registers.len()))?;
    for (pushed, &register) in registers.iter().enumerate().rev() {
        asm.encode(&Instruction::with1(Op::Pop_r64, register)?)?;
        asm.probe(at, depth(pushed) as u16);
    }
    asm.move_stack(RED_ZONE);
    Ok(())
}
