//! What an instruction reads and overwrites.
//!
//! The emitter takes that from its decoder's tables. These rules are written from the processor's manuals instead, and
//! look only at an instruction's name and operands. So a mistake in either makes a copy fail, and does not pass twice.

use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind, Register};

/// A set of places. Bits 0 to 15 are the general registers, by encoding.
pub(crate) type Places = u32;
pub(crate) const REGISTERS: Places = 0xffff;
pub(crate) const STACK_POINTER: Places = 1 << 4;
const A: Places = 1;
const C: Places = 1 << 1;
const D: Places = 1 << 2;
const FRAME_POINTER: Places = 1 << 5;
const SOURCE: Places = 1 << 6;
const DESTINATION: Places = 1 << 7;

const OVERFLOW: Places = 1 << 16;
const SIGN: Places = 1 << 17;
const ZERO: Places = 1 << 18;
const CARRY: Places = 1 << 20;
const PARITY: Places = 1 << 21;
/// Those and the auxiliary carry.
pub(crate) const FLAGS: Places = 0x3f << 16;
/// The word just below the stack pointer.
pub(crate) const WORD_BELOW: Places = 1 << 22;

pub(crate) struct Uses {
    /// What it changes in part, or only sometimes, counts as read.
    pub reads: Places,
    /// Certainly, and whole.
    pub overwrites: Places,
}

pub(crate) fn place_of(register: Register) -> Places {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

pub(crate) fn uses(instruction: &Instruction) -> Uses {
    let destination = whole_destination(instruction);
    let operands = if is_zeroing(instruction) { 0..0 } else { u32::from(destination != 0)..instruction.op_count() };
    let named = operands.fold(0, |places, operand| places | named_by(instruction, operand));
    let word = word_below(instruction);
    Uses {
        reads: named | unnamed(instruction) | flags_read(instruction) | word.reads,
        overwrites: destination | flags_overwritten(instruction) | word.overwrites,
    }
}

fn named_by(instruction: &Instruction, operand: u32) -> Places {
    match instruction.op_kind(operand) {
        OpKind::Register => place_of(instruction.op_register(operand)),
        OpKind::Memory => place_of(instruction.memory_base()) | place_of(instruction.memory_index()),
        OpKind::MemorySegSI | OpKind::MemorySegESI | OpKind::MemorySegRSI => SOURCE,
        OpKind::MemorySegDI | OpKind::MemorySegEDI | OpKind::MemorySegRDI => DESTINATION,
        OpKind::MemoryESDI | OpKind::MemoryESEDI | OpKind::MemoryESRDI => DESTINATION,
        _ => 0,
    }
}

fn is_zeroing(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Xor | Mnemonic::Sub)
        && instruction.op0_register().size() >= 4
        && instruction.op0_register() == instruction.op1_register()
}

fn whole_destination(instruction: &Instruction) -> Places {
    use Mnemonic::{Imul, Lea, Mov, Movsx, Movsxd, Movzx, Pop};
    let is_pure = match instruction.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Lea | Pop => true,
        Imul => instruction.op_count() == 3,
        _ => is_zeroing(instruction),
    };
    if is_pure && instruction.op0_register().size() >= 4 { place_of(instruction.op0_register()) } else { 0 }
}

/// The registers that it uses with no operand for them.
fn unnamed(instruction: &Instruction) -> Places {
    use Mnemonic::*;
    let is_byte = || instruction.op0_register().is_gpr8() || instruction.memory_size().size() == 1;
    match instruction.mnemonic() {
        Push | Pop | Pushf | Pushfq | Popf | Popfq | Call | Ret | Retf => STACK_POINTER,
        Enter | Leave => STACK_POINTER | FRAME_POINTER,
        Imul if instruction.op_count() > 1 => 0,
        Mul | Imul | Div | Idiv => A | if is_byte() { 0 } else { D },
        Cbw | Cwde | Cdqe | Cmpxchg | Lahf | Sahf => A,
        Cwd | Cdq | Cqo => A | D,
        Loop | Loope | Loopne | Jecxz | Jrcxz => C,
        _ if is_repeated(instruction) => C,
        Mulx => D,
        Pcmpistri | Vpcmpistri => C,
        Pcmpestrm | Pcmpestrm64 | Vpcmpestrm | Vpcmpestrm64 => A | D,
        Pcmpestri | Pcmpestri64 | Vpcmpestri | Vpcmpestri64 => A | C | D,
        Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 | Xrstor | Xrstor64 => A | D,
        Cpuid | Rdtsc | Rdtscp | Rdpmc | Rdpru | Rdpkru | Wrpkru | Xgetbv | Cmpxchg8b | Cmpxchg16b => REGISTERS,
        Monitor | Mwait | Monitorx | Mwaitx | Tpause | Umwait | Clzero | Enclu | Getsec | Getsecq | Vmfunc => REGISTERS,
        Montmul | Xcryptcbc | Xcryptcfb | Xcryptctr | Xcryptecb | Xcryptofb | Xsha1 | Xsha256 | Xsha512 => REGISTERS,
        Xstore | Xstore_alt | Xsha512_alt | Ccs_hash | Ccs_encrypt | Undoc => REGISTERS,
        _ if instruction.is_privileged() => REGISTERS,
        _ => 0,
    }
}

fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

fn flags_read(instruction: &Instruction) -> Places {
    use ConditionCode as If;
    use Mnemonic::*;
    match (instruction.mnemonic(), instruction.condition_code()) {
        (Adc | Sbb | Adcx | Rcl | Rcr | Cmc | Saveprevssp | Fcmovb | Fcmovnb, _) => CARRY,
        (Adox, _) => OVERFLOW,
        (Fcmove | Fcmovne, _) => ZERO,
        (Fcmovbe | Fcmovnbe, _) => CARRY | ZERO,
        (Fcmovu | Fcmovnu, _) => PARITY,
        (Lahf, _) => FLAGS & !OVERFLOW,
        (Pushf | Pushfq, _) => FLAGS,
        _ if is_exchange_on_condition(instruction) => 0,
        (_, If::None) => 0,
        (_, If::o | If::no) => OVERFLOW,
        (_, If::b | If::ae) => CARRY,
        (_, If::e | If::ne) => ZERO,
        (_, If::be | If::a) => CARRY | ZERO,
        (_, If::s | If::ns) => SIGN,
        (_, If::p | If::np) => PARITY,
        (_, If::l | If::ge) => SIGN | OVERFLOW,
        (_, If::le | If::g) => SIGN | OVERFLOW | ZERO,
    }
}

/// `cmpbexadd` and its kin, whose condition is of their own comparison.
fn is_exchange_on_condition(instruction: &Instruction) -> bool {
    instruction.condition_code() != ConditionCode::None && instruction.op_count() == 3
}

/// A flag that the manuals leave undefined counts.
fn flags_overwritten(instruction: &Instruction) -> Places {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Add | Adc | Sub | Sbb | Cmp | Neg | And | Or | Xor | Test | Xadd | Cmpxchg | Mul | Imul | Div | Idiv => FLAGS,
        Bsf | Bsr | Popcnt | Lzcnt | Tzcnt | Andn | Bextr | Blsi | Blsr | Blsmsk | Bzhi | Popf | Popfq => FLAGS,
        Comiss | Comisd | Ucomiss | Ucomisd | Vcomiss | Vcomisd | Vucomiss | Vucomisd => FLAGS,
        Fcomi | Fcomip | Fucomi | Fucomip | Ptest | Vptest | Vtestps | Vtestpd => FLAGS,
        Kortestb | Kortestw | Kortestd | Kortestq | Ktestb | Ktestw | Ktestd | Ktestq => FLAGS,
        Inc | Dec => FLAGS & !CARRY,
        Bt | Bts | Btr | Btc => FLAGS & !ZERO,
        Stc | Clc | Cmc => CARRY,
        Sahf => FLAGS & !OVERFLOW,
        Shl | Sal | Shr | Sar | Shld | Shrd => {
            let is_wide = instruction.op0_register().is_gpr64() || instruction.memory_size().size() == 8;
            let count = instruction.try_immediate(instruction.op_count() - 1).unwrap_or(0);
            if count & if is_wide { 63 } else { 31 } == 0 { 0 } else { FLAGS }
        }
        _ => 0,
    }
}

fn word_below(instruction: &Instruction) -> Uses {
    let may_be_its_operand = match (instruction.memory_base(), instruction.memory_index()) {
        (Register::RSP, Register::None) => (-15..0).contains(&(instruction.memory_displacement64() as i64)),
        (base, index) => base.is_gpr() || index.is_gpr(),
    };
    if (instruction.is_call_near() || instruction.is_call_near_indirect()) && !may_be_its_operand {
        return Uses { reads: 0, overwrites: WORD_BELOW };
    }
    // Any pointer could lead to it.
    let may_read = instruction.is_stack_instruction()
        || instruction.op0_register() == Register::RSP
        || instruction.is_string_instruction()
        || instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    Uses { reads: if may_read { WORD_BELOW } else { 0 }, overwrites: 0 }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use iced_x86::{Decoder, FlowControl, InstructionInfoFactory, OpAccess};

    use super::*;

    /// Every opcode of every map, with random prefixes and operands.
    fn instructions() -> impl Iterator<Item = Instruction> {
        let mut rng = fastrand::Rng::with_seed(1);
        let heads: [&[u8]; 7] = [&[], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a], &[0xc4], &[0xc5], &[0x62]];
        let random = std::iter::repeat_with(move || {
            let (head, mut bytes) = (heads[rng.usize(..heads.len())], Vec::new());
            if head.first().is_none_or(|&first| first == 0x0f) {
                bytes.extend(rng.choice([0x66, 0xf2, 0xf3, 0x3e, 0x3e]));
                bytes.extend(rng.bool().then(|| rng.u8(0x40..0x50)));
            }
            bytes.extend(head.iter().copied().chain((0..12).map(|_| rng.u8(..))));
            Decoder::new(64, &bytes, 0).decode()
        });
        let goes_on =
            |it: &Instruction| matches!(it.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
        random.take(1_500_000).filter(move |it| goes_on(it) && it.mnemonic() != Mnemonic::Nop)
    }

    #[test]
    fn the_rules_claim_no_more_than_the_decoders_tables_and_no_less_than_the_emitter() {
        let (mut factory, mut seen) = (InstructionInfoFactory::new(), BTreeSet::new());
        let (mut unsafe_ones, mut weak_ones) = (BTreeSet::new(), BTreeSet::new());
        for instruction in instructions() {
            let Uses { reads, overwrites } = uses(&instruction);
            let (mut read, mut written) = (instruction.rflags_read() << 16, instruction.rflags_modified() << 16);
            for used in factory.info(&instruction).used_registers() {
                let is_whole = used.access() == OpAccess::Write && used.register().size() >= 4;
                *(if is_whole { &mut written } else { &mut read }) |= place_of(used.register());
            }
            let both = REGISTERS | FLAGS;
            if (read & !reads | overwrites & !written) & both != 0 && !instruction.is_privileged() {
                unsafe_ones.insert(instruction.mnemonic());
            }
            let (theirs, killed) = reopt_rewrite::reads_and_kills(&instruction, &mut factory);
            if (reads & !theirs | killed & !overwrites & !theirs) & both != 0 {
                weak_ones.insert(instruction.mnemonic());
            }
            seen.insert(instruction.mnemonic());
        }
        assert!(seen.len() > 1200, "{}", seen.len());
        assert_eq!((unsafe_ones, weak_ones), Default::default());
    }
}
