//! The few instructions that the checker can run on one side alone.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::Flaw;
use crate::effects::{self, FLAGS, Places, STACK_POINTER, WORD_BELOW};
use crate::original::{Original, does_nothing, is_thread_local};
use crate::state::{RAX, RFLAGS, RSP, Side, State};
use crate::value::{PAGE, Term, Terms, Value};

pub(crate) const RED_ZONE: i64 = 128;
const MAX_DEPTH: u64 = 4096;
/// How far below the red zone the copy may leave words that it can do without.
const MAX_JOTTED: i64 = 288;
/// How many instructions of linker stubs may lie between a transfer and the jump that reads its pointer.
const MAX_STUB_STEPS: usize = 4;

pub(crate) struct Machine<'a> {
    pub original: Original<'a>,
    pub terms: Terms,
}

impl Machine<'_> {
    /// The places that differ between the two sides, apart from the stack pointer.
    pub fn differences(&self, state: &State) -> Places {
        let [ours, theirs] = &state.registers;
        let mut places = if state.has_borrowed_word { WORD_BELOW } else { 0 };
        for index in 0..=RFLAGS {
            if ours[index] != theirs[index]
                && index != RSP
                && !self.terms.same(&state.facts, ours[index], theirs[index])
            {
                places |= if index == RFLAGS { FLAGS } else { 1 << index };
            }
        }
        places
    }

    pub fn evaluate(&self, state: &State, value: Value) -> Option<u64> {
        self.terms.evaluate(&state.facts, value)
    }

    pub fn unknown(&mut self) -> Value {
        self.terms.make(Term::Unknown)
    }

    pub fn register(&mut self, state: &State, side: Side, register: Register) -> Result<Value, Flaw> {
        if !register.is_gpr() || matches!(register, Register::AH | Register::BH | Register::CH | Register::DH) {
            return Err(Flaw::Unknown);
        }
        Ok(self.terms.zero_extended(state.get(side, register.full_register().number()), register.size()))
    }

    pub fn address(&mut self, state: &State, side: Side, instruction: &Instruction) -> Result<Value, Flaw> {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let mut address = Value::constant(instruction.memory_displacement64());
        if !matches!(base, Register::None | Register::RIP) {
            let base = self.register(state, side, base)?;
            address = self.terms.sum(address, base);
        }
        if index != Register::None {
            let index = self.register(state, side, index)?;
            let scaled = self.terms.times(index, instruction.memory_index_scale().into());
            address = self.terms.sum(address, scaled);
        }
        if base.is_gpr32() || index.is_gpr32() {
            address = self.terms.zero_extended(address, 4);
        }
        if is_thread_local(instruction) && instruction.mnemonic() != Mnemonic::Lea {
            let segment = self.terms.make(Term::SegmentBase(instruction.segment_prefix() == Register::GS));
            address = self.terms.sum(address, segment);
        }
        Ok(address)
    }

    fn is_scratch(&mut self, state: &State, address: Value, size: usize) -> bool {
        let Some((least, most)) = self.terms.limits(&state.facts, address) else { return false };
        self.original.world.is_scratch(least..most.wrapping_add(size as u64))
    }

    /// What the original would load.
    fn memory(&mut self, state: &State, address: Value, size: usize) -> Value {
        match self.evaluate(state, address).and_then(|at| self.original.constant(at, size)) {
            Some(constant) => Value::constant(constant),
            None => self.terms.make(Term::Load(address, size, state.epoch)),
        }
    }

    pub fn load(&mut self, state: &mut State, address: Value, size: usize) -> Result<Value, Flaw> {
        if let Some(offset) = address.above(Value::initial(RSP)) {
            match state.words.iter().find(|(word, _)| (1 - size as i64..8).contains(&offset.wrapping_sub(*word))) {
                Some(&(word, value)) if word == offset => return Ok(self.terms.zero_extended(value, size)),
                Some(&(word, value)) if word + 4 == offset && size == 4 => {
                    return Ok(self.terms.make(Term::HighHalf(value)));
                }
                Some(_) => return Ok(self.unknown()),
                None if is_jotted(state, offset) => return Ok(self.unknown()),
                None => {}
            }
        }
        let at = self.evaluate(state, address).filter(|_| size == 8);
        if let Some(original) = at.and_then(|at| self.original.world.link(at)) {
            return Ok(self.terms.make(Term::CopyOf(Value::constant(original))));
        } else if self.is_scratch(state, address, size) {
            return Ok(self.unknown());
        }
        let value = self.memory(state, address, size);
        if !matches!(self.terms.term(value), Some(Term::Load(..))) {
            return Ok(value);
        }
        if self.next_destination(state) != Some(value) {
            return self.peek(state, address, size).map(|()| self.unknown());
        } else if state.loads.contains(&value) {
            return Err(Flaw::Torn);
        } else if !state.is_exact && state.touched != Some(value) {
            return Err(Flaw::HiddenFault);
        }
        // Any register may point to the word below the stack pointer, so that must be untouched, or hold this very pointer.
        let is_placed = address.above(Value::initial(RSP)).is_some() || at.is_some();
        if state.has_borrowed_word && !is_placed && !state.keeps_below(value) {
            return Err(Flaw::Load);
        }
        state.loads.push(value);
        Ok(value)
    }

    /// Allows a load of the operand that the original's next instruction reads, and after that any other in its page.
    fn peek(&mut self, state: &mut State, address: Value, size: usize) -> Result<(), Flaw> {
        use Mnemonic::{Add, And, Imul, Mov, Movsx, Movsxd, Movzx, Or, Sub, Xor};
        if let Some((known, len)) = state.readable
            && ((known, len) == (address, size) || self.terms.page_around(address, size) == Some(known))
        {
            return Ok(());
        }
        let reads_it = |next: &Instruction| {
            matches!(next.mnemonic(), Mov | Movzx | Movsx | Movsxd | Add | Sub | And | Or | Xor | Imul)
                && next.op1_kind() == OpKind::Memory
                && next.memory_size().size() == size
        };
        let next = self.next_original(state).filter(reads_it).ok_or(Flaw::Load)?;
        if self.address(state, Side::Original, &next)? != address {
            return Err(Flaw::Load);
        }
        state.readable = Some((address, size));
        state.is_exact.then_some(()).ok_or(Flaw::HiddenFault)
    }

    /// Where an indirect transfer of the original goes, or the linker stub that a direct one leads to.
    pub fn destination(&mut self, state: &State, transfer: &Instruction) -> Option<Value> {
        let last = match transfer.code() {
            Code::Call_rm64 | Code::Jmp_rm64 => *transfer,
            _ => {
                let stub = self.original.fixed_target(transfer);
                let steps = std::iter::successors(stub, |&at| self.original.idle_step(at));
                let at = steps.take(MAX_STUB_STEPS).last()?;
                let reads_slot =
                    |jump: &Instruction| jump.code() == Code::Jmp_rm64 && jump.memory_base() == Register::RIP;
                self.original.instruction(at).filter(reads_slot)?
            }
        };
        if last.op0_kind() == OpKind::Register {
            return self.register(state, Side::Original, last.op0_register()).ok();
        }
        let address = self.address(state, Side::Original, &last).ok()?;
        Some(self.memory(state, address, 8))
    }

    pub fn next_destination(&mut self, state: &State) -> Option<Value> {
        self.next_original(state).and_then(|next| self.destination(state, &next))
    }

    /// That of the original's next instruction, if it is a call that may read it from the word below the stack pointer.
    pub fn pointer_of_call(&mut self, state: &State) -> Option<Value> {
        let may_read = |next: &Instruction| next.is_call_near_indirect() && effects::uses(next).reads & WORD_BELOW != 0;
        self.next_original(state).filter(may_read).and_then(|call| self.destination(state, &call))
    }

    pub fn store(&mut self, state: &mut State, address: Value, size: usize, value: Value) -> Result<(), Flaw> {
        let Some(offset) = address.above(Value::initial(RSP)) else {
            return self.is_scratch(state, address, size).then_some(()).ok_or(Flaw::Store);
        };
        let level = state.stack(Side::Original);
        // A signal can overwrite what is below the copy's own red zone.
        let is_free = (state.stack(Side::Copy) - RED_ZONE..=level - RED_ZONE - 8).contains(&offset);
        if size != 8 || offset % 8 != 0 || !(is_free || offset == level - 8 || is_jotted(state, offset)) {
            return Err(Flaw::Store);
        } else if !is_free && offset != level - 8 {
            return Ok(());
        }
        state.has_borrowed_word |= !is_free;
        state.words.retain(|(other, _)| *other != offset);
        state.words.push((offset, value));
        Ok(())
    }

    pub fn read(
        &mut self,
        state: &mut State,
        side: Side,
        instruction: &Instruction,
        operand: u32,
    ) -> Result<Value, Flaw> {
        match instruction.op_kind(operand) {
            OpKind::Register => self.register(state, side, instruction.op_register(operand)),
            OpKind::NearBranch64 => Ok(Value::constant(instruction.near_branch_target())),
            OpKind::Memory => {
                let (address, size) = (self.address(state, side, instruction)?, size_of_operand(instruction, operand)?);
                if side == Side::Copy {
                    return self.load(state, address, size);
                }
                // The return addresses that the original has pushed are not modelled as memory.
                let on_stack = address.above(Value::initial(RSP)).zip(state.pushed);
                if on_stack.is_some_and(|(offset, pushed)| offset < pushed + 8) {
                    return Ok(self.unknown());
                }
                Ok(self.memory(state, address, size))
            }
            _ => instruction.try_immediate(operand).map(Value::constant).map_err(|_| Flaw::Unknown),
        }
    }

    fn write(&mut self, state: &mut State, side: Side, instruction: &Instruction, value: Value) -> Result<(), Flaw> {
        let size = size_of_operand(instruction, 0)?;
        let value = self.terms.zero_extended(value, size);
        if instruction.op0_kind() == OpKind::Memory {
            let address = self.address(state, side, instruction)?;
            return if side == Side::Copy { self.store(state, address, size, value) } else { Err(Flaw::Store) };
        }
        let number = instruction.op0_register().full_register().number();
        if number == RSP {
            let offset = value.above(Value::initial(RSP)).filter(|_| side == Side::Copy).ok_or(Flaw::StackPointer)?;
            return self.set_stack(state, offset);
        }
        state.rewritten |= Places::from(side == Side::Original) << number;
        state.set(side, number, if size < 4 { self.unknown() } else { value });
        Ok(())
    }

    fn set_stack(&mut self, state: &mut State, offset: i64) -> Result<(), Flaw> {
        if offset.abs_diff(state.stack(Side::Original)) > MAX_DEPTH {
            return Err(Flaw::StackPointer);
        }
        state.set(Side::Copy, RSP, Value::initial(RSP).plus(offset));
        state.words.retain(|(word, _)| *word >= offset - RED_ZONE);
        Ok(())
    }

    fn push(&mut self, state: &mut State, value: Value) -> Result<(), Flaw> {
        self.set_stack(state, state.stack(Side::Copy) - 8)?;
        self.store(state, state.get(Side::Copy, RSP), 8, value)
    }

    fn pop(&mut self, state: &mut State) -> Result<Value, Flaw> {
        let value = self.load(state, state.get(Side::Copy, RSP), 8)?;
        self.set_stack(state, state.stack(Side::Copy) + 8).map(|()| value)
    }

    /// Runs an instruction that does not transfer control.
    pub fn execute(&mut self, state: &mut State, side: Side, instruction: &Instruction) -> Result<(), Flaw> {
        use Mnemonic::{Add, And, Bts, Cmp, Dec, Imul, Inc, Lea, Mov, Movsx, Movsxd, Movzx, Neg, Not, Or, Rol, Ror};
        use Mnemonic::{Bswap, Crc32, Rorx, Sar, Sarx, Shl, Shlx, Shr, Shrx, Sub, Test, Xor};
        if side == Side::Copy && self.keep_flags_in_rax(state, instruction) {
            return Ok(());
        }
        let value = match (instruction.mnemonic(), side) {
            _ if does_nothing(instruction) => return Ok(()),
            (Mnemonic::Prefetcht0, Side::Copy) => return Ok(()),
            (Lea, _) => self.address(state, side, instruction)?,
            (Mov | Movzx, _) => self.read(state, side, instruction, 1)?,
            (Movsx | Movsxd, _) => {
                let value = self.read(state, side, instruction, 1)?;
                self.terms.sign_extended(value, size_of_operand(instruction, 1)?)
            }
            (Not, _) => {
                let value = self.read(state, side, instruction, 0)?;
                self.terms.times(value, u64::MAX).plus(-1)
            }
            (operation @ (Add | Sub | Cmp), _) => {
                let size = size_of_operand(instruction, 0)?;
                let (a, b) = (self.read(state, side, instruction, 0)?, self.read(state, side, instruction, 1)?);
                let b = self.terms.zero_extended(b, size);
                let flags = match operation {
                    Add => self.terms.make(Term::FlagsOfSum(a, b, size)),
                    _ => self.terms.flags_of_difference(a, b, size),
                };
                state.set(side, RFLAGS, flags);
                if operation == Cmp {
                    return Ok(());
                }
                let b = if operation == Add { b } else { self.terms.times(b, u64::MAX) };
                self.terms.sum(a, b)
            }
            (Test, Side::Copy) => {
                let size = size_of_operand(instruction, 0)?;
                let (a, b) = (self.read(state, side, instruction, 0)?, self.read(state, side, instruction, 1)?);
                let b = self.terms.zero_extended(b, size);
                state.set(side, RFLAGS, self.terms.flags_of_test(a, b, size));
                // Nothing can be learned from these flags, so this only touches a pointer.
                if instruction.op0_kind() == OpKind::Memory && state.loads.last() == Some(&a) {
                    state.touched = state.loads.pop();
                    state.set(side, RFLAGS, self.unknown());
                }
                return Ok(());
            }
            (
                operation @ (Inc | Dec | Neg | And | Or | Xor | Shl | Shr | Sar | Rol | Ror | Imul | Bts | Bswap
                | Crc32 | Rorx | Sarx | Shlx | Shrx),
                Side::Copy,
            ) if keeps_to_its_operands(instruction) => {
                let first = self.read(state, side, instruction, 0)?;
                for operand in 1..instruction.op_count() {
                    self.read(state, side, instruction, operand)?;
                }
                state.set(side, RFLAGS, self.unknown());
                self.terms.make(match instruction.try_immediate(1).ok().filter(|_| operation == And) {
                    Some(mask) if mask == PAGE.wrapping_neg() => Term::PageOf(first),
                    mask => mask.map_or(Term::Unknown, Term::AtMost),
                })
            }
            // Its condition is false, so it only touches its operand.
            (operation @ (Mnemonic::Cmovo | Mnemonic::Cmovno), Side::Copy)
                if instruction.op0_register().is_gpr64()
                    && state.overflow == Some((state.get(side, RFLAGS), operation == Mnemonic::Cmovno)) =>
            {
                let value = self.read(state, side, instruction, 1)?;
                state.loads.retain(|&loaded| loaded != value);
                (state.touched, state.overflow) = (Some(value), None);
                return Ok(());
            }
            (_, Side::Original) => return Err(Flaw::Unknown),
            (_, Side::Copy) => match instruction.code() {
                Code::Push_r64 | Code::Push_rm64 | Code::Pushq_imm8 | Code::Pushq_imm32 => {
                    let value = match self.read(state, side, instruction, 0) {
                        Err(Flaw::Load | Flaw::Torn) if self.original.candidate.observes => self.unknown(),
                        read => read?,
                    };
                    return self.push(state, value);
                }
                Code::Pop_r64 => self.pop(state)?,
                Code::Pushfq => {
                    state.pushed_flags = Some(state.get(side, RFLAGS));
                    return self.push(state, state.get(side, RFLAGS));
                }
                Code::Popfq => {
                    let flags = self.pop(state)?;
                    // Any other value could set the direction or trap flag.
                    if state.pushed_flags != Some(flags) {
                        return Err(Flaw::Unknown);
                    }
                    state.set(side, RFLAGS, flags);
                    return Ok(());
                }
                _ => return Err(Flaw::Unknown),
            },
        };
        self.write(state, side, instruction, value)
    }

    /// Runs the instruction if it is the next step of `lahf; seto al`, or of the `add al, 127; sahf` that undoes them.
    fn keep_flags_in_rax(&mut self, state: &mut State, instruction: &Instruction) -> bool {
        let flags = state.get(Side::Copy, RFLAGS);
        let (held, new_flags) = match (instruction.code(), self.terms.term(state.get(Side::Copy, RAX))) {
            (Code::Lahf, _) => (Term::HoldsFlags(flags, false), flags),
            (Code::Seto_rm8, Some(Term::HoldsFlags(held, _)))
                if instruction.op0_register() == Register::AL && held == flags =>
            {
                (Term::HoldsFlags(held, true), flags)
            }
            (Code::Add_AL_imm8, Some(Term::HoldsFlags(held, true))) if instruction.immediate8() == 127 => {
                (Term::HoldsFlags(held, false), self.terms.make(Term::OverflowOf(held)))
            }
            (Code::Sahf, Some(term @ Term::HoldsFlags(held, _)))
                if self.terms.term(flags) == Some(Term::OverflowOf(held)) =>
            {
                (term, held)
            }
            _ => return false,
        };
        state.set(Side::Copy, RAX, self.terms.make(held));
        state.set(Side::Copy, RFLAGS, new_flags);
        true
    }

    pub fn next_original(&mut self, state: &State) -> Option<Instruction> {
        self.original.instruction(self.evaluate(state, state.original)?)
    }

    /// Runs one instruction of the original that the copy need not have, or fails and leaves `state` useless.
    pub fn step_original(&mut self, state: &mut State) -> Option<()> {
        let instruction = self.next_original(state)?;
        let next = instruction.next_ip();
        // A return may also be a jump to an address that the function has pushed.
        let is_return = instruction.code() == Code::Retnq && self.original.is_at_entry_level(instruction.ip());
        let is_trigger = instruction.mnemonic() == Mnemonic::Call && self.original.calls_trigger(&instruction);
        let may_use_stack = state.unpushed.is_none() || is_return || is_trigger;
        (may_use_stack || effects::uses(&instruction).reads & STACK_POINTER == 0).then_some(())?;
        match instruction.code() {
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Jmp_rm64 => {
                let target = self.read(state, Side::Original, &instruction, 0).ok()?;
                state.jump_original(target);
            }
            Code::Call_rel32_64 | Code::Call_rm64 if state.has_pushed(next) => {
                self.call_original(state, &instruction)?;
                state.inlined.push(next);
            }
            _ if is_trigger => state.pass_original(next),
            Code::Call_rel32_64 | Code::Call_rm64 => {
                self.call_original(state, &instruction)?;
                state.move_stack(Side::Original, 8);
                state.unpushed = Some(next);
            }
            Code::Retnq if is_return && !state.has_borrowed_word => {
                let to = match state.unpushed.take() {
                    Some(to) => to,
                    None => state.inlined.pop().inspect(|_| state.move_stack(Side::Original, 8))?,
                };
                state.jump_original(Value::constant(to));
            }
            _ => {
                self.may_omit_load(state, &instruction)?;
                self.execute(state, Side::Original, &instruction).ok()?;
                state.pass_original(next);
            }
        }
        Some(())
    }

    /// The original makes a call, whose return address the copy matches.
    pub fn call_original(&mut self, state: &mut State, call: &Instruction) -> Option<()> {
        state.unpushed.is_none().then_some(())?;
        let target = self.read(state, Side::Original, call, 0).ok()?;
        state.push_original();
        state.jump_original(target);
        Some(())
    }

    /// A load could fault, so the copy must have made it too, unless it is of a constant.
    fn may_omit_load(&mut self, state: &mut State, instruction: &Instruction) -> Option<()> {
        let operand = (0..instruction.op_count()).find(|&operand| instruction.op_kind(operand) == OpKind::Memory);
        let Some(operand) = operand.filter(|_| instruction.mnemonic() != Mnemonic::Lea && !does_nothing(instruction))
        else {
            return Some(());
        };
        let value = self.read(state, Side::Original, instruction, operand).ok()?;
        (value.above(Value::constant(0)).is_some() || state.loads.contains(&value)).then_some(())
    }
}

/// Whether this word of the stack is one that a signal may overwrite, and that is not far down.
fn is_jotted(state: &State, offset: i64) -> bool {
    let below = state.stack(Side::Original) - RED_ZONE - 8;
    (below - MAX_JOTTED..=below).contains(&offset)
}

/// With one operand `imul` writes two more registers, and a bit's number in a register can lead to any address.
fn keeps_to_its_operands(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Imul => instruction.op_count() > 1,
        Mnemonic::Bts => instruction.op1_kind() == OpKind::Immediate8,
        _ => true,
    }
}

/// In bytes, of a general register or an integer in memory.
pub(crate) fn size_of_operand(instruction: &Instruction, operand: u32) -> Result<usize, Flaw> {
    let size = match instruction.op_kind(operand) {
        OpKind::Register if instruction.op_register(operand).is_gpr() => instruction.op_register(operand).size(),
        OpKind::Memory => instruction.memory_size().size(),
        _ => 0,
    };
    if matches!(size, 1 | 2 | 4 | 8) { Ok(size) } else { Err(Flaw::Unknown) }
}
