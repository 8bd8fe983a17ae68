//! What is known of the registers and flags after a straight run of instructions, in terms of the registers then.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::snapshot::{Flags, Operation, Second, Source};
use crate::regs::Regs;
use crate::{Function, Insn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Value {
    Number(u32),
    /// The read-only word at this address.
    Constant(u64),
    /// Some number plus `offset`, or only the lower half of that.
    Unknown {
        name: u32,
        offset: i32,
        is_low: bool,
    },
}

#[derive(Clone, Copy, Debug)]
enum Operand {
    Value(Value),
    Immediate(i32),
}

/// How the flags came about.
#[derive(Clone, Copy, Debug)]
enum Cause {
    Unknown,
    /// By a subtraction or a logical instruction. If its result is zero, that tells every flag.
    Hidden,
    Zero,
    By {
        operation: Operation,
        size: usize,
        first: Value,
        second: Operand,
    },
}

pub(super) struct Knowledge {
    registers: [Value; 16],
    flags: Cause,
    names: u32,
}

/// The whole register for one whose lowest bits it holds.
fn whole(register: Register) -> Option<Register> {
    let is_high = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
    (register.is_gpr() && !is_high).then(|| register.full_register())
}

impl Value {
    /// This plus `step`, as an instruction of that size leaves it.
    fn plus(self, step: i64, size: usize) -> Option<Self> {
        match self {
            Self::Unknown { name, offset, is_low } if size == 4 || !is_low => {
                let offset = i32::try_from(i64::from(offset).checked_add(step)?).ok()?;
                Some(Self::Unknown { name, offset, is_low: size == 4 })
            }
            Self::Constant(_) if size == 4 => None,
            _ => (step == 0).then_some(self),
        }
    }

    /// What to add to `other` to get so many of this one's bytes.
    fn above(self, other: Self, size: usize) -> Option<i32> {
        match (self, other) {
            _ if self == other => Some(0),
            (Self::Unknown { name, offset, is_low }, Self::Unknown { name: its, offset: from, is_low: is_too }) => {
                let step = offset.checked_sub(from).filter(|step| step.unsigned_abs() < 1 << 30);
                step.filter(|_| name == its && (size < 8 || !(is_low || is_too)))
            }
            _ => None,
        }
    }
}

impl Knowledge {
    pub fn new() -> Self {
        let registers = std::array::from_fn(|name| Value::Unknown { name: name as u32, offset: 0, is_low: false });
        Self { registers, flags: Cause::Unknown, names: 16 }
    }

    fn get(&self, register: Register) -> Option<Value> {
        whole(register).map(|register| self.registers[register.number()])
    }

    pub fn move_stack(&mut self, by: i64) -> Option<()> {
        let stack = &mut self.registers[Register::RSP.number()];
        *stack = stack.plus(by, 8).filter(|_| by % 8 == 0 && by.abs() < 1 << 20)?;
        Some(())
    }

    /// A branch has shown the zero flag to be set.
    pub fn learn_zero(&mut self) {
        if !matches!(self.flags, Cause::Unknown | Cause::By { operation: Operation::Add, .. }) {
            self.flags = Cause::Zero;
        }
    }

    /// Fails if the instruction does more to the stack pointer than to move it by whole words.
    pub fn run(&mut self, function: &Function, insn: &Insn, instruction: &Instruction) -> Option<()> {
        let (writes, cause) = (insn.effects.writes, self.cause(instruction));
        let result = match function.constant_loads.contains(&insn.at) {
            true => Some(Value::Constant(instruction.ip_rel_memory_address())),
            false => self.result(instruction),
        };
        if writes.meets(Regs::of(Register::RSP)) {
            let is_plain = matches!(instruction.code(), Code::Push_r64 | Code::Pop_r64);
            self.move_stack(match instruction.op0_register() {
                Register::RSP => result?.above(self.get(Register::RSP)?, 8)?.into(),
                _ => is_plain.then_some(instruction.stack_pointer_increment())?.into(),
            })?;
        }
        for register in general().filter(|&it| it != Register::RSP && writes.meets(Regs::of(it))) {
            self.names += 1;
            self.registers[register.number()] =
                result.unwrap_or(Value::Unknown { name: self.names, offset: 0, is_low: false });
        }
        if writes.meets(Regs::FLAGS) {
            self.flags = cause.unwrap_or_else(|| self.cause_by_result(instruction));
        }
        Some(())
    }

    fn result(&self, instruction: &Instruction) -> Option<Value> {
        let destination = Some(instruction.op0_register()).filter(|it| it.is_gpr32() || it.is_gpr64())?;
        let (size, immediate) = (destination.size(), instruction.try_immediate(1).ok());
        let step = || immediate.map(|it| i64::from(it as i32));
        match instruction.mnemonic() {
            Mnemonic::Mov => match immediate {
                Some(number) => u32::try_from(number).ok().map(Value::Number),
                None => self.get(instruction.op1_register())?.plus(0, size),
            },
            Mnemonic::Lea if instruction.memory_base().is_gpr64() && instruction.memory_index() == Register::None => {
                self.get(instruction.memory_base())?.plus(instruction.memory_displacement64() as i64, size)
            }
            Mnemonic::Xor | Mnemonic::Sub if instruction.op1_register() == destination => Some(Value::Number(0)),
            Mnemonic::Add => self.get(destination)?.plus(step()?, size),
            Mnemonic::Sub => self.get(destination)?.plus(-step()?, size),
            _ => None,
        }
    }

    fn cause(&self, instruction: &Instruction) -> Option<Cause> {
        let (register, mnemonic) = (instruction.op0_register(), instruction.mnemonic());
        let operation = match mnemonic {
            Mnemonic::Xor | Mnemonic::Sub | Mnemonic::Cmp if register == instruction.op1_register() => {
                return whole(register).map(|_| Cause::Zero);
            }
            Mnemonic::Cmp | Mnemonic::Sub => Operation::Compare,
            Mnemonic::Add => Operation::Add,
            Mnemonic::Test => Operation::Test,
            _ => return None,
        };
        let second = match instruction.try_immediate(1) {
            Ok(immediate) => Operand::Immediate(immediate as i32),
            Err(_) => Operand::Value(self.get(instruction.op1_register())?),
        };
        Some(Cause::By { operation, size: register.size(), first: self.get(register)?, second })
    }

    fn cause_by_result(&self, instruction: &Instruction) -> Cause {
        use Mnemonic::{And, Cmp, Or, Sub, Test, Xor};
        let register = instruction.op0_register();
        match (instruction.mnemonic(), self.get(register)) {
            (And | Or | Xor, Some(first)) if instruction.op0_kind() == OpKind::Register => {
                Cause::By { operation: Operation::Test, size: register.size(), first, second: Operand::Value(first) }
            }
            (And | Or | Xor | Cmp | Sub | Test, _) => Cause::Hidden,
            _ => Cause::Unknown,
        }
    }

    /// The register from which so many bytes of `value` differ least, and by how much.
    fn holder(&self, value: Value, size: usize, without: Regs) -> Option<(Register, i32)> {
        let others = general().filter(|&register| !without.meets(Regs::of(register)));
        let holders = others.filter_map(|it| Some((it, value.above(self.registers[it.number()], size)?)));
        holders.min_by_key(|(_, step)| step.unsigned_abs())
    }

    /// How to give `register` its value again, with no use of it or of `without`.
    pub fn source(&self, register: Register, without: Regs) -> Option<Source> {
        Some(match self.get(register)? {
            Value::Number(number) => Source::Number(number),
            Value::Constant(word) => Source::Constant(word),
            value @ Value::Unknown { is_low, .. } => {
                let (from, offset) = self.holder(value, if is_low { 4 } else { 8 }, without | Regs::of(register))?;
                Source::Register { from, offset, is_low }
            }
        })
    }

    /// How to give the flags their values again.
    pub fn flags(&self) -> Option<Flags> {
        let Cause::By { operation, size, first, second } = self.flags else {
            return matches!(self.flags, Cause::Zero).then_some(Flags::Zero);
        };
        let (register, offset) = self.holder(first, size, Regs::NONE)?;
        let second = match second {
            Operand::Immediate(immediate) => Second::Immediate(immediate),
            Operand::Value(value) if value == first => Second::Same,
            Operand::Value(value) => match self.holder(value, size, Regs::NONE)? {
                (other, 0) if offset == 0 && operation != Operation::Add => Second::Register(other),
                _ => return None,
            },
        };
        Some(Flags::Of { operation, size, register, offset, second })
    }
}

fn general() -> impl Iterator<Item = Register> {
    (0..16_u32).map(|number| Register::RAX + number)
}
