//! The arithmetic that leads from an element of an array to the addresses that a loop waits for.
//!
//! A probe repeats it for a later element, in registers of its own. Any other value that it needs, and that no register
//! holds by then, is *captured* where the loop has it: written below the red zone, for the next iteration's probe.

use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic, OpKind, Register};

use super::cycle::{Change, Cycle, Item};
use super::probe::{Captured, Code as ProbeCode, Probe, Step, TEMPORARIES};
use crate::optimize::graph::NodeId;
use crate::optimize::snapshot::part;
use crate::regs::Regs;
use crate::runtime::RED_ZONE;

const MAX_ACCESSES: usize = 3;
const MAX_STEPS: usize = 32;
const MAX_CAPTURES: usize = 6;
/// The processor follows a smaller stride by itself.
const LEAST_STRIDE: u32 = 128;
/// How far the stack pointer may move between a probe and a capture, whose slot must stay below the red zone.
const MAX_STACK_MOVE: i32 = 64;
/// The first word for captures, from the probe's stack pointer. It is just below all that a probe saves.
const FIRST_SLOT: i32 = -RED_ZONE - 8 * (TEMPORARIES.len() as i32 + 1);
/// Prefetches take turns at this many sets of slots, so that those of nested loops seldom overwrite each other's.
const LANES: usize = 2;

pub(super) struct Slice {
    /// The node and the index of the instruction that the probe comes before.
    pub place: (NodeId, usize),
    pub code: ProbeCode,
    /// The places of the accesses that it prefetches for.
    pub accesses: Vec<(NodeId, usize)>,
    pub captures: Vec<((NodeId, usize), Probe)>,
}

/// What a register holds, compared with the moment of the probe.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    Same,
    /// Something else that does not depend on the element.
    Other,
    /// Something that does, and that the probe can compute.
    Derived,
    Lost,
}

fn registers(set: Regs) -> impl Iterator<Item = Register> {
    (0..16_u32).map(|number| Register::RAX + number).filter(move |&register| set.meets(Regs::of(register)))
}

/// Arithmetic that cannot fault, on whole registers.
fn can_repeat(item: &Item) -> bool {
    use Mnemonic::*;
    let it = &item.instruction;
    let is_known = match it.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Lea | Add | Sub | And | Or | Xor | Not | Neg | Inc | Dec => true,
        Shl | Shr | Sar | Rol | Ror | Rorx | Sarx | Shlx | Shrx | Bswap | Crc32 => true,
        Imul => it.op_count() > 1,
        _ => return it.code() == Code::Cdqe,
    };
    let is_plain = |operand: u32| {
        let register = it.op_register(operand);
        it.op_kind(operand) != OpKind::Register || (register.is_gpr() && part(register, register.size()) == register)
    };
    is_known
        && it.op0_register().size() >= 4
        && (0..it.op_count()).all(is_plain)
        && !matches!(it.segment_prefix(), Register::FS | Register::GS)
        && !it.memory_base().is_gpr32()
        && !it.memory_index().is_gpr32()
        && !item.writes(Register::RSP)
        && (item.accesses_memory() || it.memory_base() != Register::RIP)
}

/// Whether a probe before it may read its operand.
fn can_peek(item: &Item) -> bool {
    use Mnemonic::{Add, And, Imul, Mov, Movsx, Movsxd, Movzx, Or, Sub, Xor};
    matches!(item.instruction.mnemonic(), Mov | Movzx | Movsx | Movsxd | Add | Sub | And | Or | Xor | Imul)
        && item.accesses_memory()
        && can_repeat(item)
        && item.insn.flags_dead()
}

fn can_fetch(item: &Item) -> bool {
    let (base, index) = (item.instruction.memory_base(), item.instruction.memory_index());
    item.accesses_memory()
        && [base, index].iter().all(|it| *it == Register::None || (it.is_gpr64() && *it != Register::RSP))
        && !matches!(item.instruction.segment_prefix(), Register::FS | Register::GS)
}

pub(super) fn operand(instruction: &Instruction) -> MemoryOperand {
    let (base, index, scale) =
        (instruction.memory_base(), instruction.memory_index(), instruction.memory_index_scale());
    MemoryOperand::with_base_index_scale_displ_size(base, index, scale, instruction.memory_displacement64() as i64, 1)
}

impl Slice {
    /// For the item at `index`, if that accesses memory whose address can be told some iterations ahead.
    pub fn for_access(cycle: &Cycle, index: usize, lane: usize) -> Option<Self> {
        let item = Some(&cycle.0[index]).filter(|item| can_fetch(item))?;
        let walks = |index: &usize| cycle.change_of_address(*index) == Change::Regular;
        if walks(&index) {
            let stride = cycle.stride(index);
            let is_worthwhile = stride.is_none_or(|stride| stride.unsigned_abs() >= LEAST_STRIDE);
            let mut builder = Builder::new(cycle.starting_at(index), Regs::NONE, lane);
            return builder.finish(None, &[0]).filter(|_| is_worthwhile && item.insn.flags_dead());
        }
        let earlier = (1..cycle.len()).map(|back| (back, (index + cycle.len() - back) % cycle.len()));
        let mut sources = earlier.filter(|(_, at)| can_peek(&cycle.0[*at]) && walks(at));
        sources.find_map(|(back, at)| Self::from_element(cycle.starting_at(at), back, lane))
    }

    /// The cycle starts with the load of the element, and has the access that waits at `waiting`.
    fn from_element(cycle: Cycle, waiting: usize, lane: usize) -> Option<Self> {
        let (holds, is_derived) = follow(&cycle);
        let fetches = |index: &usize| {
            let mut inputs = cycle.0[*index].address_registers().map(|it| holds[*index][it.number()]);
            can_fetch(&cycle.0[*index])
                && inputs.clone().any(|it| it == Holds::Derived)
                && inputs.all(|it| it != Holds::Lost)
        };
        let mut accesses = vec![Some(waiting).filter(|waiting| *waiting < holds.len() && fetches(waiting))?];
        for index in (1..holds.len()).filter(fetches) {
            let is_new = accesses.iter().all(|&other| !share_a_line(&cycle, index.min(other), index.max(other)));
            accesses.extend((is_new && accesses.len() < MAX_ACCESSES).then_some(index));
        }
        // Backwards: only what those addresses need.
        let (mut needed, mut is_repeated, mut kept) = (Regs::NONE, vec![false; holds.len()], Regs::NONE);
        let mut needed_after = vec![Regs::NONE; holds.len()];
        for (index, item) in cycle.0.iter().enumerate().take(holds.len()).rev() {
            needed_after[index] = needed;
            is_repeated[index] = is_derived[index] && item.insn.effects.writes.meets(needed);
            let mut inputs = Vec::new();
            if is_repeated[index] {
                needed = needed.without(item.insn.effects.writes);
                inputs.extend(values_read(item));
            }
            inputs.extend(item.address_registers().filter(|_| accesses.contains(&index)));
            for register in inputs {
                match holds[index][register.number()] {
                    Holds::Derived => needed |= Regs::of(register),
                    Holds::Same => kept |= Regs::of(register),
                    _ => {}
                }
            }
        }
        let mut builder = Builder::new(cycle, kept, lane);
        for (index, holds) in holds.iter().enumerate().take(accesses.iter().max()? + 1) {
            builder.reach(index);
            if accesses.contains(&index) {
                builder.fetch(index, holds)?;
            }
            if is_repeated[index] {
                builder.repeat(index, holds)?;
            }
            builder.names.retain(|&(theirs, _)| needed_after[index].meets(Regs::of(theirs)));
        }
        let element = builder.cycle.0[0].instruction;
        builder.finish(Some(element.memory_size().size()), &accesses)
    }
}

/// The registers that it computes with, as opposed to those of an address that it loads from.
fn values_read(item: &Item) -> Vec<Register> {
    let named = (0..item.instruction.op_count()).map(|operand| Regs::of(item.instruction.op_register(operand)));
    let address = item.address_registers().filter(|_| item.accesses_memory()).map(Regs::of);
    let (named, address) = (named.fold(Regs::NONE, |a, b| a | b), address.fold(Regs::NONE, |a, b| a | b));
    let is_overwritten =
        matches!(item.instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsx | Mnemonic::Movsxd);
    let only_address = if is_overwritten { address } else { address.without(named) };
    registers(item.insn.effects.reads.without(only_address)).collect()
}

/// What each register holds before each item up to the first call, and whether each item's result is `Derived`.
fn follow(cycle: &Cycle) -> (Vec<[Holds; 16]>, Vec<bool>) {
    let (mut now, mut all, mut derived) = ([Holds::Same; 16], Vec::new(), Vec::new());
    for (index, item) in cycle.0.iter().enumerate().take_while(|(index, item)| *index == 0 || !item.follows_call) {
        all.push(now);
        let depends = |register: Register| matches!(now[register.number()], Holds::Derived | Holds::Lost);
        let is_possible = can_repeat(item)
            && registers(item.insn.effects.reads).all(|it| now[it.number()] != Holds::Lost)
            && !values_read(item).contains(&Register::RSP)
            && (!item.accesses_memory() || (can_peek(item) && !item.address_registers().any(depends)));
        let result = match index == 0 || registers(item.insn.effects.reads).any(depends) {
            false => Holds::Other,
            true if is_possible => Holds::Derived,
            true => Holds::Lost,
        };
        registers(item.insn.effects.writes.without(Regs::of(Register::RSP))).for_each(|it| now[it.number()] = result);
        derived.push(result == Holds::Derived);
    }
    (all, derived)
}

fn share_a_line(cycle: &Cycle, first: usize, second: usize) -> bool {
    let [a, b] = [first, second].map(|index| operand(&cycle.0[index].instruction));
    let changes = |item: &Item| cycle.0[first].address_registers().any(|register| item.writes(register));
    (a.base, a.index, a.scale) == (b.base, b.index, b.scale)
        && a.displacement.abs_diff(b.displacement) < 32
        && !cycle.0[first..second].iter().any(changes)
}

struct Builder {
    cycle: Cycle,
    /// The registers whose values the probe reads, and so may not change.
    kept: Regs,
    /// Each register of the loop's that the probe computes, with the one that it uses for that.
    names: Vec<(Register, Register)>,
    /// All that it has used so.
    used: Vec<Register>,
    steps: Vec<Step>,
    captures: Vec<((NodeId, usize), Probe)>,
    /// How far the stack pointer has moved since the probe, if that is known.
    stack: Option<i32>,
    first_slot: i32,
}

impl Builder {
    fn new(cycle: Cycle, kept: Regs, lane: usize) -> Self {
        let first_slot = FIRST_SLOT - 8 * ((1 + MAX_CAPTURES) * (lane % LANES)) as i32;
        Self {
            cycle,
            kept,
            names: Vec::new(),
            used: Vec::new(),
            steps: Vec::new(),
            captures: Vec::new(),
            stack: Some(0),
            first_slot,
        }
    }

    /// Is called for each item in turn.
    fn reach(&mut self, index: usize) {
        if let Some(before) = index.checked_sub(1).map(|before| &self.cycle.0[before]) {
            let step = if before.writes(Register::RSP) { before.step(Register::RSP) } else { Some(0) };
            let moved = self.stack.zip(step).and_then(|(stack, step)| stack.checked_add(step));
            self.stack =
                moved.filter(|it| it % 8 == 0 && it.unsigned_abs() < 1 << 20).map(|it| it + self.cycle.0[index].moved);
        }
    }

    fn is_live(&self, register: Register) -> bool {
        self.cycle.0[0].insn.live.meets(Regs::of(register))
    }

    /// A register that the probe does not use otherwise. One that is dead or was used before costs no save.
    fn spare(&self, also_without: Regs) -> Option<Register> {
        let is_free = |register: &Register| {
            !(self.kept | also_without).meets(Regs::of(*register))
                && self.names.iter().all(|(_, ours)| ours != register)
        };
        TEMPORARIES.into_iter().filter(is_free).min_by_key(|register| {
            (self.is_live(*register) && !self.used.contains(register), *register == Register::RCX)
        })
    }

    fn name(&mut self, register: Register) -> Option<Register> {
        if let Some(&(_, ours)) = self.names.iter().find(|(theirs, _)| *theirs == register) {
            return Some(ours);
        }
        // A shift's count has no other place.
        let keeps_place = register == Register::RCX && !self.kept.meets(Regs::of(register));
        let ours = if keeps_place { register } else { self.spare(Regs::of(Register::RCX))? };
        self.names.push((register, ours));
        self.used.extend((!self.used.contains(&ours)).then_some(ours));
        Some(ours)
    }

    /// Returns the slot, from the probe's stack pointer.
    fn capture(&mut self, index: usize, what: Captured) -> Option<i32> {
        let stack = self.stack.filter(|stack| stack.abs() <= MAX_STACK_MOVE && self.captures.len() < MAX_CAPTURES)?;
        let slot = self.first_slot - 8 * (self.captures.len() as i32 + 1);
        self.captures.push((self.cycle.0[index].place, Probe::Capture { what, slot: slot - stack }));
        Some(slot)
    }

    /// Gives each of `inputs` a register that holds it. Returns the pairs.
    fn inputs(
        &mut self,
        index: usize,
        holds: &[Holds; 16],
        inputs: Vec<Register>,
    ) -> Option<Vec<(Register, Register)>> {
        let mut pairs = Vec::new();
        for register in inputs {
            let ours = if holds[register.number()] == Holds::Same { register } else { self.name(register)? };
            if holds[register.number()] == Holds::Other {
                let slot = self.capture(index, Captured::Register(register))?;
                let word = MemoryOperand::with_base_displ(Register::RSP, slot.into());
                self.steps.push(Step::WithSlot(Instruction::with2(Code::Mov_r64_rm64, ours, word).ok()?));
            }
            pairs.push((register, ours));
        }
        Some(pairs)
    }

    fn fetch(&mut self, index: usize, holds: &[Holds; 16]) -> Option<()> {
        let item = self.cycle.0[index];
        let pairs = self.inputs(index, holds, item.address_registers().collect())?;
        let prefetch = Instruction::with1(Code::Prefetcht0_m8, operand(&item.instruction)).ok()?;
        self.steps.push(Step::Plain(renamed(prefetch, &pairs)?));
        Some(())
    }

    fn repeat(&mut self, index: usize, holds: &[Holds; 16]) -> Option<()> {
        let (item, is_widening) = (self.cycle.0[index], self.cycle.0[index].instruction.code() == Code::Cdqe);
        let mut instruction = match is_widening {
            true => Instruction::with2(Code::Movsxd_r64_rm32, Register::RAX, Register::EAX).ok()?,
            false => item.instruction,
        };
        let (mut pairs, destination) =
            (self.inputs(index, holds, values_read(&item))?, instruction.op0_register().full_register());
        let ours = self.name(destination)?;
        if pairs.contains(&(destination, destination)) && ours != destination {
            self.steps.push(Step::Plain(Instruction::with2(Code::Mov_r64_rm64, ours, destination).ok()?));
        }
        pairs.insert(0, (destination, ours));
        if !item.accesses_memory() {
            self.steps.push(Step::Plain(renamed(instruction, &pairs)?));
            return Some(());
        }
        let slot = if index == 0 { 0 } else { self.capture(index, Captured::Operand)? };
        set_operand(&mut instruction, Register::RSP, Register::None, slot);
        let instruction = renamed(instruction, &pairs)?;
        self.steps.push(if index == 0 { Step::Element(instruction) } else { Step::WithSlot(instruction) });
        Some(())
    }

    /// `element` is the size of what the probe reads ahead, if it does.
    fn finish(&mut self, element: Option<usize>, accesses: &[usize]) -> Option<Slice> {
        let first = self.cycle.0[0];
        // These two are done with once the element has been read.
        let early = self.steps.iter().take_while(|step| !matches!(step, Step::Element(_)));
        let early = early.fold(Regs::NONE, |set, step| set | Regs::of(step.instruction().op0_register()));
        let mut temporaries = self.used.clone();
        let mut pair: Vec<Register> =
            temporaries.iter().copied().filter(|&it| !early.meets(Regs::of(it))).take(2).collect();
        while pair.len() < 2 {
            pair.push(self.spare(temporaries.iter().fold(Regs::NONE, |set, &it| set | Regs::of(it)))?);
            temporaries.extend(pair.last());
        }
        temporaries.retain(|&register| self.is_live(register));
        let code = ProbeCode {
            operand: operand(&first.instruction),
            stride: self.cycle.stride(0).filter(|stride| *stride != 0 && stride.unsigned_abs() < 1 << 20),
            last_address: self.first_slot,
            element,
            pair: [pair[0], pair[1]],
            saved: temporaries,
            steps: std::mem::take(&mut self.steps),
        };
        let is_possible = code.steps.len() <= MAX_STEPS && first.instruction.memory_base() != Register::RIP;
        let accesses = accesses.iter().map(|&index| self.cycle.0[index].place).collect();
        is_possible.then(|| Slice { place: first.place, code, accesses, captures: std::mem::take(&mut self.captures) })
    }
}

pub(super) fn set_operand(instruction: &mut Instruction, base: Register, index: Register, displacement: i32) {
    instruction.set_memory_base(base);
    instruction.set_memory_index(index);
    instruction.set_memory_index_scale(1);
    instruction.set_memory_displacement64(i64::from(displacement) as u64);
    instruction.set_memory_displ_size(1);
    instruction.set_segment_prefix(Register::None);
}

/// With each register of `pairs` replaced by the second. `None` if the instruction has no form for that.
fn renamed(mut instruction: Instruction, pairs: &[(Register, Register)]) -> Option<Instruction> {
    let ours = |register: Register| {
        let pair = pairs.iter().find(|(theirs, _)| register.is_gpr() && *theirs == register.full_register());
        pair.map_or(register, |&(_, ours)| part(ours, register.size()))
    };
    for operand in
        (0..instruction.op_count()).filter(|&it| instruction.op_kind(it) == OpKind::Register).collect::<Vec<_>>()
    {
        instruction.set_op_register(operand, ours(instruction.op_register(operand)));
    }
    instruction.set_memory_base(ours(instruction.memory_base()));
    instruction.set_memory_index(ours(instruction.memory_index()));
    // The short forms for the accumulator have general ones.
    instruction.set_code(match instruction.code() {
        Code::Add_EAX_imm32 => Code::Add_rm32_imm32,
        Code::Add_RAX_imm32 => Code::Add_rm64_imm32,
        Code::Sub_EAX_imm32 => Code::Sub_rm32_imm32,
        Code::Sub_RAX_imm32 => Code::Sub_rm64_imm32,
        Code::And_EAX_imm32 => Code::And_rm32_imm32,
        Code::And_RAX_imm32 => Code::And_rm64_imm32,
        Code::Or_EAX_imm32 => Code::Or_rm32_imm32,
        Code::Or_RAX_imm32 => Code::Or_rm64_imm32,
        Code::Xor_EAX_imm32 => Code::Xor_rm32_imm32,
        Code::Xor_RAX_imm32 => Code::Xor_rm64_imm32,
        other => other,
    });
    iced_x86::Encoder::new(64).encode(&instruction, 0).ok().map(|_| instruction)
}
