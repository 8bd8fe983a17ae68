//! A guard that saves little or nothing, because its *snapshot* says how to compute again what it has borrowed.
//!
//! ```text
//!     test rbx, rbx; je elsewhere     ; the original's
//!     mov rdi, rbx
//!     mov rdi, [rbx + 8]              ; for `call [rbx + 8]`
//!     cmp rdi, target; jne miss
//!     mov rdi, rbx
//!     call copy_of_target
//!     ...
//! miss:
//!     mov rdi, rbx
//!     test rbx, rbx
//!     call [rbx + 8]
//! ```
//!
//! One register may be kept on the stack instead, and the flags in `rax`. A guard that needs more is `transfer`'s.

use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::knowledge::Knowledge;
use crate::EmitError;
use crate::asm::{Asm, Place};
use crate::regs::Regs;
use crate::runtime::RED_ZONE;
use crate::transfer::{ADD_AL_SAHF, LAHF_SETO_AL, Operand, Transfer, compare_register};

/// No unwind row of a copied function reads these.
const BORROWED: [Register; 5] = [Register::RCX, Register::RDX, Register::RSI, Register::RDI, Register::RAX];
const ONE_WORD_DEEP: u16 = RED_ZONE as u16 + 8;
const LONG_NOP: [u8; 5] = [0x0f, 0x1f, 0x44, 0, 0];

/// Where a register's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Number(u32),
    /// The read-only word at this address.
    Constant(u64),
    Register {
        from: Register,
        offset: i32,
        is_low: bool,
    },
    /// The word that a call is about to overwrite, or for a jump the one below the red zone.
    Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Compare,
    Add,
    Test,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Second {
    Same,
    Register(Register),
    Immediate(i32),
}

/// Where the flags come from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Flags {
    Zero,
    /// An operation on so many bytes of `register` plus `offset`.
    Of {
        operation: Operation,
        size: usize,
        register: Register,
        offset: i32,
        second: Second,
    },
    /// They wait in `rax`, which comes from there.
    InRax(Source),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Snapshot {
    /// The register that is compared,
    compared: Register,
    /// and where it comes from if it is borrowed for a pointer in memory.
    source: Option<Source>,
    flags: Flags,
}

/// So many of the register's lowest bytes.
pub(super) fn part(register: Register, size: usize) -> Register {
    let number = register.full_register().number() as u32;
    match size {
        1 => Register::AL + number + if number < 4 { 0 } else { 4 },
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => Register::RAX + number,
    }
}

impl Snapshot {
    /// The cheapest for a guard that comes when this is known, if any has at most one register on the stack.
    pub fn plan(known: &Knowledge, transfer: &Transfer, flags_share: f64) -> Option<Self> {
        let home = |register, without| known.source(register, without).unwrap_or(Source::Stack);
        let registers: Vec<(Register, Option<Source>)> = match transfer.operand {
            Operand::Register(register) => vec![(register, None)],
            _ => BORROWED.iter().map(|&register| (register, Some(home(register, Regs::NONE)))).collect(),
        };
        let is_safe = |it: &(Register, Option<Source>)| it.1 != Some(Source::Stack) || !transfer.may_read_word_below();
        let plans = registers.into_iter().filter(is_safe).flat_map(|(compared, source)| {
            let borrowed = source.map_or(Regs::NONE, |_| Regs::of(compared));
            // A jump that has to save the register first touches its pointer, which changes the flags.
            let keeps_flags = transfer.is_call || source != Some(Source::Stack);
            let in_rax =
                (compared != Register::RAX && keeps_flags).then(|| Flags::InRax(home(Register::RAX, borrowed)));
            known.flags().into_iter().chain(in_rax).map(move |flags| Self { compared, source, flags })
        });
        let plans = plans.filter(|plan| plan.borrowed().filter(|(_, source)| *source == Source::Stack).count() <= 1);
        plans.min_by(|a, b| a.cost(transfer, flags_share).total_cmp(&b.cost(transfer, flags_share)))
    }

    /// In the order in which they can be computed again.
    fn borrowed(&self) -> impl Iterator<Item = (Register, Source)> {
        let rax = if let Flags::InRax(source) = self.flags { Some((Register::RAX, source)) } else { None };
        rax.into_iter().chain(self.source.map(|source| (self.compared, source)))
    }

    fn on_stack(&self) -> Option<Register> {
        self.borrowed().find(|(_, source)| *source == Source::Stack).map(|(register, _)| register)
    }

    /// In instructions, where this share of the runs needs the flags again.
    pub fn cost(&self, transfer: &Transfer, flags_share: f64) -> f64 {
        let (saving, restoring) = match self.flags {
            Flags::InRax(_) => (3.0, 2.0),
            _ if self.needs_scratch() => (0.0, 6.0),
            _ => (0.0, 1.0),
        };
        let stack = self.on_stack().map_or(0.0, |_| if transfer.is_call { 1.5 } else { 4.5 });
        self.borrowed().count() as f64 + stack + saving + restoring * flags_share
    }

    fn needs_scratch(&self) -> bool {
        matches!(self.flags, Flags::Of { operation, offset, .. } if offset != 0 || operation == Operation::Add)
    }

    fn depth(&self, transfer: &Transfer) -> u16 {
        if transfer.is_call || self.on_stack().is_none() { 0 } else { ONE_WORD_DEEP }
    }

    /// Starts the guard, where the transfer would be. A jump's first instruction is one that a recall can replace.
    pub fn begin(&self, asm: &mut Asm, transfer: &Transfer) -> Result<(), EmitError> {
        asm.replaces(transfer.at);
        match self.source {
            Some(Source::Stack) if transfer.is_call => {
                save(asm, transfer, self.compared)?;
                asm.stands(transfer.at);
                read(asm, transfer, Code::Mov_r64_rm64, self.compared, 0)?;
            }
            Some(Source::Stack) => {
                // A fault shows the original's state.
                read(asm, transfer, Code::Test_rm64_r64, self.compared, 0)?;
                save(asm, transfer, self.compared)?;
                read(asm, transfer, Code::Mov_r64_rm64, self.compared, ONE_WORD_DEEP)?;
            }
            Some(_) => read(asm, transfer, Code::Mov_r64_rm64, self.compared, 0)?,
            None => {}
        }
        if let Flags::InRax(source) = self.flags {
            match source {
                Source::Stack => save(asm, transfer, Register::RAX)?,
                _ if self.source.is_none() && !transfer.is_call => asm.bytes(&LONG_NOP),
                _ => {}
            }
            asm.bytes(&LAHF_SETO_AL);
        }
        Ok(())
    }

    /// Code of the guard follows.
    pub fn within(&self, asm: &mut Asm, transfer: &Transfer, is_first: bool) {
        match is_first && self.borrowed().next().is_none() {
            true => asm.stands(transfer.at),
            false => asm.probe(transfer.at, self.depth(transfer)),
        }
    }

    /// Sets the zero flag if the transfer goes to `target`, and otherwise clears it.
    pub fn compare(&self, asm: &mut Asm, target: u64) -> Result<(), EmitError> {
        compare_register(asm, self.compared, target)
    }

    /// Goes back to the original's state before the transfer, in which the flags may be left out.
    pub fn end(&self, asm: &mut Asm, transfer: &Transfer, needs_flags: bool, is_miss: bool) -> Result<(), EmitError> {
        if needs_flags && matches!(self.flags, Flags::InRax(_)) {
            asm.bytes(&ADD_AL_SAHF);
        }
        match self.on_stack() {
            Some(register) if transfer.is_call => {
                asm.encode(&Instruction::with2(Code::Mov_r64_rm64, register, word_below())?)?;
                if is_miss && transfer.may_read_word_below() {
                    save(asm, transfer, self.compared)?;
                }
            }
            Some(register) => pop_above_red_zone(asm, transfer.at, register)?,
            None => {}
        }
        self.borrowed().try_for_each(|(register, source)| compute(asm, register, source))?;
        match self.flags {
            _ if !needs_flags => Ok(()),
            Flags::InRax(_) => Ok(()),
            Flags::Zero => asm.encode(&Instruction::with2(Code::Cmp_r32_rm32, Register::EAX, Register::EAX)?),
            Flags::Of { operation, size, register, offset, second } if self.needs_scratch() => {
                let offset = offset + if register == Register::RSP { ONE_WORD_DEEP.into() } else { 0 };
                push_below_red_zone(asm, transfer.at, Register::RAX)?;
                compute(asm, Register::RAX, Source::Register { from: register, offset, is_low: false })?;
                operate(asm, operation, part(Register::RAX, size), second)?;
                pop_above_red_zone(asm, transfer.at, Register::RAX)
            }
            Flags::Of { operation, size, register, second, .. } => {
                operate(asm, operation, part(register, size), second)
            }
        }
    }
}

fn word_below() -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, -8)
}

fn save(asm: &mut Asm, transfer: &Transfer, register: Register) -> Result<(), EmitError> {
    match transfer.is_call {
        true => asm.encode(&Instruction::with2(Code::Mov_rm64_r64, word_below(), register)?),
        false => push_below_red_zone(asm, transfer.at, register),
    }
}

fn push_below_red_zone(asm: &mut Asm, at: u64, register: Register) -> Result<(), EmitError> {
    asm.move_stack(-RED_ZONE);
    asm.probe(at, RED_ZONE as u16);
    asm.encode(&Instruction::with1(Code::Push_r64, register)?)?;
    asm.probe(at, ONE_WORD_DEEP);
    Ok(())
}

fn pop_above_red_zone(asm: &mut Asm, at: u64, register: Register) -> Result<(), EmitError> {
    asm.encode(&Instruction::with1(Code::Pop_r64, register)?)?;
    asm.probe(at, RED_ZONE as u16);
    asm.move_stack(RED_ZONE);
    asm.probe(at, 0);
    Ok(())
}

/// Loads or tests the transfer's pointer, while the stack pointer is `depth` below the original's.
fn read(asm: &mut Asm, transfer: &Transfer, code: Code, register: Register, depth: u16) -> Result<(), EmitError> {
    let is_load = code == Code::Mov_r64_rm64;
    match transfer.operand {
        Operand::Fixed(word) => {
            asm.on_register_and_rip(if is_load { 0x8b } else { 0x85 }, register, Place::Address(word))
        }
        Operand::Memory(mut memory) => {
            if memory.base == Register::RSP {
                (memory.displacement, memory.displ_size) = (memory.displacement + i64::from(depth), 1);
            }
            if !transfer.is_call && depth == 0 {
                memory.displ_size = if memory.base.is_gpr32() || memory.index.is_gpr32() { 4 } else { 8 };
            }
            let instruction = if is_load {
                Instruction::with2(code, register, memory)
            } else {
                Instruction::with2(code, memory, register)
            };
            asm.encode(&instruction?)?;
        }
        Operand::Register(_) => {}
    }
    Ok(())
}

/// Changes no flag.
fn compute(asm: &mut Asm, register: Register, source: Source) -> Result<(), EmitError> {
    let instruction = match source {
        Source::Stack => return Ok(()),
        Source::Constant(word) => {
            asm.on_register_and_rip(0x8b, register, Place::Address(word));
            return Ok(());
        }
        Source::Number(number) => Instruction::with2(Code::Mov_r32_imm32, part(register, 4), number),
        Source::Register { from, offset, is_low } => {
            let sum = MemoryOperand::with_base_displ(from, offset.into());
            match (offset, is_low) {
                (0, true) => Instruction::with2(Code::Mov_r32_rm32, part(register, 4), part(from, 4)),
                (0, false) => Instruction::with2(Code::Mov_r64_rm64, register, from),
                (_, true) => Instruction::with2(Code::Lea_r32_m, part(register, 4), sum),
                (_, false) => Instruction::with2(Code::Lea_r64_m, register, sum),
            }
        }
    };
    asm.encode(&instruction?)
}

fn operate(asm: &mut Asm, operation: Operation, first: Register, second: Second) -> Result<(), EmitError> {
    use Code::*;
    let (with_register, with_immediate) = match operation {
        Operation::Compare => (
            [Cmp_rm8_r8, Cmp_rm16_r16, Cmp_rm32_r32, Cmp_rm64_r64],
            [Cmp_rm8_imm8, Cmp_rm16_imm16, Cmp_rm32_imm32, Cmp_rm64_imm32],
        ),
        Operation::Add => (
            [Add_rm8_r8, Add_rm16_r16, Add_rm32_r32, Add_rm64_r64],
            [Add_rm8_imm8, Add_rm16_imm16, Add_rm32_imm32, Add_rm64_imm32],
        ),
        Operation::Test => (
            [Test_rm8_r8, Test_rm16_r16, Test_rm32_r32, Test_rm64_r64],
            [Test_rm8_imm8, Test_rm16_imm16, Test_rm32_imm32, Test_rm64_imm32],
        ),
    };
    let (size, index) = (first.size(), first.size().ilog2() as usize);
    let instruction = match second {
        Second::Same => Instruction::with2(with_register[index], first, first),
        Second::Register(other) => Instruction::with2(with_register[index], first, part(other, size)),
        Second::Immediate(immediate) => Instruction::with2(with_immediate[index], first, immediate),
    };
    asm.encode(&instruction?)
}
