//! Proving that the original overwrites something on every path before it reads it.

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::FxHashMap;

use crate::original::{Original, does_nothing};

/// A set of places. Bits 0 to 15 are the general registers, by encoding.
pub(crate) type Places = u32;
pub(crate) const REGISTERS: Places = 0xffff;
/// The six status flags, in the decoder's order.
pub(crate) const FLAGS: Places = 0x3f << 16;
/// The word just below the stack pointer.
pub(crate) const WORD_BELOW: Places = 1 << 22;

const MAX_STEPS: usize = 1 << 20;

pub(crate) fn place_of(register: Register) -> Places {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

pub(crate) struct Effects {
    pub reads: Places,
    /// Certainly, and whole.
    pub overwrites: Places,
    /// Perhaps.
    pub changes: Places,
}

pub(crate) struct Liveness {
    factory: InstructionInfoFactory,
    /// What has been proved dead, by address.
    dead: FxHashMap<u64, Places>,
    /// What the current search assumes to be dead. If it finds no reader, all of that is true.
    assumed: FxHashMap<u64, Places>,
}

impl Liveness {
    pub fn new() -> Self {
        Self { factory: InstructionInfoFactory::new(), dead: FxHashMap::default(), assumed: FxHashMap::default() }
    }

    /// Whether `places` are dead at `transfer`, a call or jump that is known to go to `target`.
    pub fn is_dead_through(
        &mut self,
        original: &mut Original,
        transfer: &Instruction,
        target: u64,
        places: Places,
    ) -> bool {
        let effects = self.effects(transfer, true);
        effects.reads & places == 0 && self.is_dead(original, target, places & !effects.overwrites)
    }

    pub fn is_dead(&mut self, original: &mut Original, at: u64, places: Places) -> bool {
        let found = self.search(original, at, places).is_some();
        for (at, places) in self.assumed.drain().filter(|_| found) {
            *self.dead.entry(at).or_default() |= places;
        }
        found
    }

    fn search(&mut self, original: &mut Original, mut at: u64, mut places: Places) -> Option<()> {
        let mut others = Vec::new();
        for _ in 0..MAX_STEPS {
            if places == 0 {
                let Some(other) = others.pop() else { return Some(()) };
                (at, places) = other;
                places &= !self.dead.get(&at).copied().unwrap_or(0);
                let assumed = self.assumed.entry(at).or_default();
                places &= !*assumed;
                *assumed |= places;
                continue;
            }
            let instruction = original.instruction(at)?;
            let is_call = instruction.mnemonic() == Mnemonic::Call;
            at = instruction.next_ip();
            if does_nothing(&instruction) || (is_call && original.calls_trigger(&instruction)) {
                continue;
            }
            let Effects { reads, overwrites, .. } = self.effects(&instruction, places & REGISTERS != 0);
            if reads & places != 0 {
                return None;
            }
            places &= !overwrites;
            match instruction.flow_control() {
                FlowControl::Next => continue,
                FlowControl::ConditionalBranch => {
                    others.extend([(instruction.near_branch_target(), places), (at, places)]);
                }
                _ if places == 0 && is_call => {}
                // The search goes into a callee, and gives up if that returns.
                _ => others.push((original.fixed_target(&instruction)?, places)),
            }
            places = 0;
        }
        None
    }

    pub fn effects(&mut self, instruction: &Instruction, with_registers: bool) -> Effects {
        let mut changes = instruction.rflags_modified() << 16 & FLAGS;
        let (mut reads, mut overwrites) = (instruction.rflags_read() << 16 & FLAGS, 0);
        if !flags_depend_on_count(instruction) {
            overwrites |= changes;
        }
        let below = instruction.memory_base() == Register::RSP
            && (-15..0).contains(&(instruction.memory_displacement64() as i64));
        match instruction.code() {
            Code::Call_rel32_64 | Code::Call_rm64 if !below => overwrites |= WORD_BELOW,
            // Any pointer could lead to it.
            _ if instruction.is_stack_instruction() || instruction.op0_register() == Register::RSP => {
                reads |= WORD_BELOW;
            }
            _ if instruction.is_string_instruction() || instruction.op_kinds().any(|kind| kind == OpKind::Memory) => {
                reads |= WORD_BELOW;
            }
            _ => {}
        }
        if with_registers {
            // With a source of zero these leave the destination as it was.
            let scans = matches!(instruction.mnemonic(), Mnemonic::Bsf | Mnemonic::Bsr);
            for used in self.factory.info(instruction).used_registers() {
                let whole = used.access() == OpAccess::Write && used.register().size() >= 4 && !scans;
                *(if whole { &mut overwrites } else { &mut reads }) |= place_of(used.register());
                if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                    changes |= place_of(used.register());
                }
            }
        }
        Effects { reads, overwrites, changes }
    }
}

/// With a count of zero in `cl` or `rcx`, these keep the flags.
fn flags_depend_on_count(instruction: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    match instruction.mnemonic() {
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr => instruction.op1_kind() == OpKind::Register,
        Shld | Shrd => instruction.op2_kind() == OpKind::Register,
        _ => instruction.is_string_instruction(),
    }
}
