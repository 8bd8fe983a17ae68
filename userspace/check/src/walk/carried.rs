//! Running an instruction on both sides without forgetting what is known.
//!
//! The stack pointer, copies and constant offsets of registers, and how the flags came about are followed. Any other
//! result is a new value, and memory is new after each instruction.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::Walk;
use crate::effects::{FLAGS, Places, STACK_POINTER};
use crate::machine::size_of_operand;
use crate::state::{RFLAGS, RSP, Side, State};
use crate::value::{Term, Value};

impl Walk<'_> {
    /// For an instruction whose inputs are the same. Fails, and changes nothing, if it loses track of the stack pointer.
    pub(super) fn carry(&mut self, state: &mut State, instruction: &Instruction, changes: Places) -> Option<()> {
        let (result, epoch) = (self.result(state, instruction), state.epoch + 1);
        let stack = match instruction.code() {
            _ if changes & STACK_POINTER == 0 => state.get(Side::Copy, RSP),
            _ if instruction.op0_register() == Register::RSP && instruction.mnemonic() != Mnemonic::Push => result?,
            Code::Push_r64 | Code::Push_rm64 | Code::Pushq_imm8 | Code::Pushq_imm32 | Code::Pop_r64 => {
                state.get(Side::Copy, RSP).plus(instruction.stack_pointer_increment().into())
            }
            _ => return None,
        };
        stack.above(Value::initial(RSP)).filter(|offset| offset.unsigned_abs() < 1 << 32)?;
        let flags = self.flags_of_operands(state, instruction);
        for register in (0..RFLAGS).filter(|register| changes >> register & 1 != 0) {
            let value = result.unwrap_or_else(|| self.machine.terms.make(Term::Result(epoch, register)));
            state.set_both(register, value);
        }
        state.set_both(RSP, stack);
        if changes & FLAGS != 0 {
            let flags = flags.unwrap_or_else(|| self.flags_of_result(state, instruction, epoch));
            state.set_both(RFLAGS, flags);
        }
        (state.epoch, state.rewritten) = (epoch, state.rewritten & !changes);
        Some(())
    }

    /// A register or an immediate, at the size of the first operand.
    fn plain_operand(&mut self, state: &State, instruction: &Instruction, operand: u32) -> Option<Value> {
        let value = match instruction.try_immediate(operand) {
            Ok(immediate) => Value::constant(immediate),
            Err(_) => self.machine.register(state, Side::Copy, instruction.op_register(operand)).ok()?,
        };
        Some(self.machine.terms.zero_extended(value, size_of_operand(instruction, 0).ok()?))
    }

    /// The new value of the only register that it changes, if that is known.
    fn result(&mut self, state: &State, instruction: &Instruction) -> Option<Value> {
        let destination = Some(instruction.op0_register()).filter(|it| it.is_gpr32() || it.is_gpr64())?;
        let value = match instruction.mnemonic() {
            Mnemonic::Mov if instruction.memory_base() == Register::RIP && destination.is_gpr64() => {
                let address = self.machine.address(state, Side::Copy, instruction).ok()?;
                Value::constant(self.machine.original.constant(self.machine.evaluate(state, address)?, 8)?)
            }
            Mnemonic::Mov => self.plain_operand(state, instruction, 1)?,
            Mnemonic::Lea => self.machine.address(state, Side::Copy, instruction).ok()?,
            Mnemonic::Xor | Mnemonic::Sub if instruction.op1_register() == destination => Value::constant(0),
            operation @ (Mnemonic::Add | Mnemonic::Sub) => {
                let step = instruction.try_immediate(1).ok()? as i64;
                let step = if operation == Mnemonic::Add { step } else { step.wrapping_neg() };
                self.plain_operand(state, instruction, 0)?.plus(step)
            }
            _ => return None,
        };
        Some(self.machine.terms.zero_extended(value, destination.size()))
    }

    fn flags_of_operands(&mut self, state: &State, instruction: &Instruction) -> Option<Value> {
        use Mnemonic::{Add, Cmp, Sub, Test, Xor};
        let operation = Some(instruction.mnemonic()).filter(|it| [Add, Cmp, Sub, Test, Xor].contains(it))?;
        let (a, b) = (self.plain_operand(state, instruction, 0)?, self.plain_operand(state, instruction, 1)?);
        let (size, terms) = (size_of_operand(instruction, 0).ok()?, &mut self.machine.terms);
        match operation {
            Add => Some(terms.make(Term::FlagsOfSum(a, b, size))),
            Test => Some(terms.flags_of_test(a, b, size)),
            Xor => (instruction.op0_register() == instruction.op1_register()).then(|| terms.flags_of_zero()),
            _ => Some(terms.flags_of_difference(a, b, size)),
        }
    }

    /// For after the registers have their new values.
    fn flags_of_result(&mut self, state: &State, instruction: &Instruction, epoch: u32) -> Value {
        use Mnemonic::{And, Cmp, Or, Sub, Test, Xor};
        let (operation, hidden) = (instruction.mnemonic(), self.machine.terms.make(Term::Result(epoch, RFLAGS)));
        let is_held = [And, Or, Xor].contains(&operation) && instruction.op0_kind() == OpKind::Register;
        match is_held.then(|| self.plain_operand(state, instruction, 0)).flatten() {
            Some(result) => self.machine.terms.flags_of_test(result, result, instruction.op0_register().size()),
            // Nothing else has this value, so these flags are known only where it turns out to be zero.
            None if [And, Or, Xor, Cmp, Sub, Test].contains(&operation) => {
                self.machine.terms.flags_of_test(hidden, hidden, 8)
            }
            None => hidden,
        }
    }
}
