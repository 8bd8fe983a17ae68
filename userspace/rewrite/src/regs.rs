//! Sets of general registers and status flags, and what one instruction does to them.

use std::ops::{BitOr, BitOrAssign};

use iced_x86::{
    Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register, RflagsBits,
};

/// Bits 0 to 15 are the registers by their encoding; the six status flags follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Regs(u32);

const STATUS_FLAGS: u32 =
    RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::CF | RflagsBits::PF;

impl Regs {
    pub const NONE: Self = Self(0);
    pub const FLAGS: Self = Self(STATUS_FLAGS << 16);
    pub const ALL: Self = Self(Self::FLAGS.0 | 0xffff);

    /// The 64-bit register that `register` is part of; empty for any other kind.
    pub fn of(register: Register) -> Self {
        if register.is_gpr() { Self(1 << register.full_register().number()) } else { Self::NONE }
    }

    fn flags(bits: u32) -> Self {
        Self((bits & STATUS_FLAGS) << 16)
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOr for Regs {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Regs {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    pub reads: Regs,
    /// Overwritten whole, whatever the operands hold.
    pub kills: Regs,
    /// Perhaps changed.
    pub writes: Regs,
}

impl Effects {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let writes = Regs::flags(instruction.rflags_modified());
        let kills = if may_keep_flags(instruction) { Regs::NONE } else { writes };
        let mut effects = Self { reads: Regs::flags(instruction.rflags_read()), kills, writes };
        // Programs rely on these leaving their destination alone when the source is zero.
        let may_keep_destination = matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
        for used in factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers() {
            let register = Regs::of(used.register());
            match used.access() {
                OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess => {
                    effects.reads |= register;
                    continue;
                }
                OpAccess::Write if used.register().size() >= 4 && !may_keep_destination => effects.kills |= register,
                _ => effects.reads |= register,
            }
            effects.writes |= register;
        }
        effects
    }
}

/// A shift or a repeated comparison changes no flag when its count is zero.
fn may_keep_flags(instruction: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    match instruction.mnemonic() {
        Shl | Sal | Shr | Sar | Shld | Shrd => instruction.op_kinds().last() == Some(OpKind::Register),
        Rol | Ror | Rcl | Rcr => true,
        _ => instruction.is_string_instruction(),
    }
}
