//! Sets of general registers and status flags, and what one instruction does to them.

use std::ops::{BitOr, BitOrAssign};

use iced_x86::{
    CpuidFeature as Feature, Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess, OpKind,
    Register, RflagsBits,
};

/// The integer instructions that every x86-64 processor has.
const BASIC: [Feature; 6] =
    [Feature::INTEL8086, Feature::INTEL186, Feature::INTEL286, Feature::INTEL386, Feature::INTEL486, Feature::X64];
const USUAL: [Feature; 7] =
    [Feature::SSE, Feature::SSE2, Feature::SSE4_1, Feature::POPCNT, Feature::LZCNT, Feature::BMI1, Feature::BMI2];

/// Bits 0 to 15 are the registers by their encoding; the six status flags follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Regs(u32);

const STATUS_FLAGS: u32 =
    RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::CF | RflagsBits::PF;

impl Regs {
    pub const NONE: Self = Self(0);
    pub const FLAGS: Self = Self(STATUS_FLAGS << 16);
    pub const GENERAL: Self = Self(0xffff);
    pub const ALL: Self = Self(Self::FLAGS.0 | Self::GENERAL.0);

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
        let (writes, features) = (Regs::flags(instruction.rflags_modified()), instruction.cpuid_features());
        let is_basic = features.iter().all(|feature| BASIC.contains(feature));
        let kills = if kills_its_flags(instruction, is_basic) { writes } else { Regs::NONE };
        let mut effects = Self { reads: Regs::flags(instruction.rflags_read()), kills, writes };
        let destination =
            if is_basic && !may_keep_destination(instruction) { instruction.op0_register() } else { Register::None };
        for used in factory.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE).used_registers() {
            let register = Regs::of(used.register());
            match used.access() {
                OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess => {
                    effects.reads |= register;
                    continue;
                }
                OpAccess::Write if destination.size() >= 4 && register == Regs::of(destination) => {
                    effects.kills |= register
                }
                _ => effects.reads |= register,
            }
            effects.writes |= register;
        }
        let operands = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
        let named = operands.chain([instruction.memory_base(), instruction.memory_index()]).map(Regs::of);
        let named = named.fold(Regs::NONE, BitOr::bitor);
        effects.reads |= named.without(effects.kills);
        // Nothing is taken for dead across an extension that has fixed registers.
        let is_plain = is_basic || !effects.reads.without(named | Regs::of(Register::RSP)).meets(Regs::GENERAL);
        effects.reads |= match instruction.mnemonic() {
            Mnemonic::Rcl | Mnemonic::Rcr => Regs::flags(RflagsBits::CF),
            mnemonic if !is_plain || instruction.is_privileged() || mnemonic == Mnemonic::Undoc => Regs::GENERAL,
            _ => Regs::NONE,
        };
        effects
    }
}

/// The bits of what the instruction may read, and of what it certainly overwrites, for comparing with the checker's rules.
pub fn reads_and_kills(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> (u32, u32) {
    let effects = Effects::of(instruction, factory);
    (effects.reads.0, effects.kills.0)
}

/// Programs rely on a scan leaving its destination alone when the source is zero. The others are the system's.
fn may_keep_destination(instruction: &Instruction) -> bool {
    use Mnemonic::{Bsf, Bsr, Lfs, Lgs, Lss, Sldt, Smsw, Str};
    matches!(instruction.mnemonic(), Bsf | Bsr | Lfs | Lgs | Lss | Sldt | Smsw | Str)
        || instruction.is_string_instruction()
}

/// A shift or a repeated comparison changes no flag when its count is zero. Of the extensions, only the usual ones count.
fn kills_its_flags(instruction: &Instruction, is_basic: bool) -> bool {
    use Mnemonic::{Lar, Lsl, Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd, Verr, Verw};
    match instruction.mnemonic() {
        Shl | Sal | Shr | Sar | Shld | Shrd => instruction.op_kinds().last() != Some(OpKind::Register),
        Rol | Ror | Rcl | Rcr | Lar | Lsl | Verr | Verw => false,
        _ if is_basic => !instruction.is_string_instruction() && !instruction.is_privileged(),
        _ => instruction.op_count() > 1 && instruction.cpuid_features().iter().all(|feature| USUAL.contains(feature)),
    }
}
