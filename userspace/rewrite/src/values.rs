//! A rough idea of what registers hold along a function's paths, for recognising code that has no symbols.
//!
//! It follows only moves and additions, and the first path to reach an instruction speaks for all. Nothing that is emitted
//! rests on it: it only finds calls to redirect, and code to leave alone.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    Unknown,
    /// What this register held at the function's start.
    Initial(Register),
    Constant(u64),
    /// The address that is this far from the return address's place.
    Stack(i64),
    ReturnAddress {
        is_changed: bool,
    },
}

impl Value {
    fn plus(self, amount: u64) -> Self {
        match self {
            _ if amount == 0 => self,
            Self::Constant(value) => Self::Constant(value.wrapping_add(amount)),
            Self::Stack(offset) => Self::Stack(offset.wrapping_add(amount as i64)),
            Self::ReturnAddress { .. } => Self::ReturnAddress { is_changed: true },
            Self::Unknown | Self::Initial(_) => Self::Unknown,
        }
    }

    fn loaded(self) -> Self {
        if self == Self::Stack(0) { Self::ReturnAddress { is_changed: false } } else { Self::Unknown }
    }
}

#[derive(Clone)]
pub(crate) struct Values([Value; 16]);

impl Values {
    pub fn at_entry() -> Self {
        let mut values = Self(std::array::from_fn(|number| Value::Initial(Register::RAX + number as u32)));
        values.set(Register::RSP, Value::Stack(0));
        values
    }

    pub fn of(&self, register: Register) -> Value {
        if register.is_gpr64() { self.0[register.number()] } else { Value::Unknown }
    }

    fn set(&mut self, register: Register, value: Value) {
        if register.is_gpr() {
            self.0[register.full_register().number()] = value;
        }
    }

    /// The address of the instruction's memory operand.
    pub fn address(&self, instruction: &Instruction) -> Value {
        match instruction.memory_base() {
            _ if instruction.memory_index() != Register::None => Value::Unknown,
            Register::RIP => Value::Constant(instruction.ip_rel_memory_address()),
            base => self.of(base).plus(instruction.memory_displacement64()),
        }
    }

    /// The address that it reads or writes, apart from those of pushes, calls and returns.
    pub fn accessed(&self, instruction: &Instruction) -> Value {
        match instruction.mnemonic() {
            Mnemonic::Pop => self.of(Register::RSP),
            // A locked no-op on the top of the stack is a memory fence.
            _ if instruction.has_lock_prefix() => Value::Unknown,
            Mnemonic::Lea | Mnemonic::Nop => Value::Unknown,
            _ => self.address(instruction),
        }
    }

    pub fn step(&mut self, instruction: &Instruction) {
        use Register::{R8, R9, R10, R11, RAX, RBP, RCX, RDI, RDX, RSI, RSP};
        let (to, immediate) = (instruction.op0_register(), instruction.try_immediate(1).ok());
        let value = match (instruction.mnemonic(), immediate) {
            (Mnemonic::Call, _) => {
                return [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11]
                    .into_iter()
                    .for_each(|it| self.set(it, Value::Unknown));
            }
            (Mnemonic::Leave, _) => {
                self.set(RSP, self.of(RBP).plus(8));
                return self.set(RBP, Value::Unknown);
            }
            (Mnemonic::Push | Mnemonic::Pushfq, _) => return self.set(RSP, self.of(RSP).plus(8u64.wrapping_neg())),
            (Mnemonic::Pop | Mnemonic::Popfq, _) => {
                let top = self.of(RSP);
                self.set(RSP, top.plus(8));
                top.loaded()
            }
            (Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Jmp | Mnemonic::Nop, _) => return,
            (Mnemonic::Mov, Some(value)) => Value::Constant(value),
            _ if !to.is_gpr64() => Value::Unknown,
            (Mnemonic::Mov, None) if instruction.op1_kind() == OpKind::Memory => self.address(instruction).loaded(),
            (Mnemonic::Mov, None) => self.of(instruction.op1_register()),
            (Mnemonic::Lea, _) => self.address(instruction),
            (Mnemonic::Add, Some(amount)) => self.of(to).plus(amount),
            (Mnemonic::Sub, Some(amount)) => self.of(to).plus(amount.wrapping_neg()),
            (Mnemonic::Inc, _) => self.of(to).plus(1),
            (Mnemonic::Dec, _) => self.of(to).plus(u64::MAX),
            (Mnemonic::Add, None) if matches!(self.of(to), Value::ReturnAddress { .. }) => self.of(to).plus(1),
            _ => Value::Unknown,
        };
        self.set(to, value);
    }
}

/// Whether `found` answers for some instruction that can be reached from `start` within `code`, which is at `base`. It
/// also gets the values before that instruction.
pub(crate) fn any(code: &[u8], base: u64, start: u64, mut found: impl FnMut(&Instruction, &Values) -> bool) -> bool {
    /// A loop that pushes would otherwise go on for ever.
    const MOST_PATHS: usize = 1 << 14;
    let mut decoder = Decoder::with_ip(64, code, base, DecoderOptions::NONE);
    let (mut pending, mut seen) =
        (vec![(start, Values::at_entry())], FxHashSet::with_capacity_and_hasher(64, Default::default()));
    while let Some((at, mut values)) = pending.pop().filter(|_| seen.len() < MOST_PATHS) {
        // What follows a call that never returns is reached with a wrong stack pointer too.
        if !seen.insert((at, values.of(Register::RSP))) || decoder.set_position(at.wrapping_sub(base) as usize).is_err()
        {
            continue;
        }
        decoder.set_ip(at);
        for instruction in &mut decoder {
            if found(&instruction, &values) {
                return true;
            }
            values.step(&instruction);
            match instruction.flow_control() {
                FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => continue,
                FlowControl::ConditionalBranch => {
                    pending.push((instruction.near_branch_target(), values.clone()));
                    pending.push((instruction.next_ip(), values));
                }
                FlowControl::UnconditionalBranch => pending.push((instruction.near_branch_target(), values)),
                _ => {}
            }
            break;
        }
    }
    false
}
