//! Finding a function's blocks by following control flow from addresses known to be code.

use std::sync::Arc;

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use reopt_image::{Cfa, Frame, RSP};

use crate::function::{Block, Destination, Exit, Function, Insn};
use crate::regs::{Effects, Regs};
use crate::sites::{Door, PATCH_LEN};
use crate::{Refusal, table_guess, unwind};

const PAGE: u64 = 4096;

/// What the rest of the process looks like from one function.
pub trait Program {
    /// What a direct call or jump to `target` reaches, past any linker stub that can be bound.
    fn callee(&mut self, target: u64) -> Callee;
    /// What a call or jump through the pointer at `slot` reaches, if the loader has bound it.
    fn bound(&mut self, slot: u64) -> Option<Callee>;
    /// Up to `len` bytes of the function's module at `at`, if the program cannot change them.
    fn constant(&mut self, at: u64, len: usize) -> Option<Vec<u8>>;
    /// False where unwinders could not walk a call made from the cache.
    fn may_copy_calls(&self) -> bool;
    /// False if a call through a pointer at `from` may reach a function that computes with its return address.
    fn may_copy_indirect_call(&mut self, _from: u64) -> bool {
        self.may_copy_calls()
    }
    /// Whether a cache that serves the code at `from` is sure to reach `at`.
    fn reaches(&self, _from: u64, _at: u64) -> bool {
        true
    }
    /// A number for the library that holds `at`, if it can be unloaded.
    fn unloadable(&self, _at: u64) -> Option<usize> {
        None
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Callee {
    pub address: u64,
    pub kills_flags: bool,
    /// It may use its return address for more than returning, so calls to it run from the original site.
    pub looks_at_caller: bool,
    /// Its unwind row is not that of a function's start. Called, it may do anything with the stack.
    pub unusual_entry: bool,
    /// A first-level trigger, which does nothing: copies omit calls to it.
    pub is_trigger: bool,
    /// It is reached through this pointer, which the program can overwrite.
    pub slot: Option<u64>,
}

/// Decodes what can be reached from the function's start and from `entries`, which must have been seen to run.
pub fn decode(frame: Frame, bytes: Vec<u8>, entries: &[u64], program: &mut dyn Program) -> Result<Function, Refusal> {
    if !unwind::can_move(&frame) || bytes.len() as u64 != frame.range.end - frame.range.start {
        return Err(Refusal::UnwindData);
    }
    let unloadable = program.unloadable(frame.range.start);
    let mut walk = Walk {
        frame: &frame,
        bytes: &bytes,
        decoder: Decoder::with_ip(64, &bytes, frame.range.start, DecoderOptions::NONE),
        factory: InstructionInfoFactory::new(),
        marks: vec![0; bytes.len()],
        decoded: Vec::new(),
        original_calls: Vec::new(),
        hazards: Vec::new(),
        data_references: Vec::new(),
        tables: Vec::new(),
        program,
    };
    let mut jump_targets: Vec<u64> = entries.iter().copied().filter(|at| frame.range.contains(at)).collect();
    for &entry in [frame.range.start].iter().chain(&jump_targets) {
        walk.follow(entry)?;
    }
    jump_targets.extend(walk.follow_tables()?);
    jump_targets.sort_unstable();
    jump_targets.dedup();
    let (blocks, insns) = walk.blocks();
    let (original_calls, tables, hazards) = (walk.original_calls, walk.tables, walk.hazards);
    let (frame, has_rare_effects) = (Arc::new(frame), !hazards.is_empty());
    let constant_loads = Vec::new();
    let mut function = Function {
        frame,
        bytes,
        blocks,
        insns,
        jump_targets,
        tables,
        constant_loads,
        original_calls,
        has_rare_effects,
        unloadable,
    };
    function.constant_loads = find_constant_loads(&function, program);
    // A function that exists for its system call gains nothing, and cancellation may know it by its addresses.
    if let Some(&(_, refusal)) = hazards.first()
        && !function.returns_without(&hazards.iter().map(|&(at, _)| at).collect::<Vec<_>>())
    {
        return Err(refusal);
    }
    function.compute_liveness();
    Ok(function)
}

/// A guard can borrow the register of such a load, where a jump leaves it no word of the stack.
fn find_constant_loads(function: &Function, program: &mut dyn Program) -> Vec<u64> {
    let jumps = function.blocks.iter().filter(|block| block.exit == Exit::IndirectJump);
    let loads =
        jumps.flat_map(|block| function.body(block).iter().rev().take(4).rev()).filter(|insn| insn.rip_field != 0);
    let mut is_constant = |load: Instruction| {
        (load.code(), load.segment_prefix()) == (Code::Mov_r64_rm64, Register::None)
            && program.constant(load.ip_rel_memory_address(), 8).is_some_and(|bytes| bytes.len() == 8)
    };
    loads.filter(|insn| is_constant(function.instruction(insn))).map(|insn| insn.at).collect()
}

/// What is known about one byte.
const STARTS_INSN: u8 = 1;
const INSIDE_INSN: u8 = 2;
const STARTS_BLOCK: u8 = 4;
const IS_TARGET: u8 = 8;
/// The function takes its address, so what follows may be a table that only looks reachable.
const MAY_BE_DATA: u8 = 16;

struct Walk<'a> {
    frame: &'a Frame,
    bytes: &'a [u8],
    decoder: Decoder<'a>,
    factory: InstructionInfoFactory,
    marks: Vec<u8>,
    decoded: Vec<(Insn, Exit)>,
    original_calls: Vec<std::ops::Range<u64>>,
    /// System calls and switches of stacks, which run in the original.
    hazards: Vec<(u64, Refusal)>,
    data_references: Vec<u64>,
    tables: Vec<(u64, Vec<u8>)>,
    program: &'a mut dyn Program,
}

impl Walk<'_> {
    fn offset(&self, at: u64) -> Option<usize> {
        self.frame.range.contains(&at).then(|| (at - self.frame.range.start) as usize)
    }

    fn follow(&mut self, entry: u64) -> Result<(), Refusal> {
        let mut pending = vec![(entry, STARTS_BLOCK | IS_TARGET)];
        while let Some((at, role)) = pending.pop() {
            let Some(offset) = self.offset(at) else { continue };
            if self.marks[offset] & STARTS_INSN != 0 {
                self.marks[offset] |= STARTS_BLOCK | IS_TARGET;
                continue;
            }
            self.marks[offset] |= role | STARTS_INSN;
            self.decoder.set_position(offset).map_err(|_| Refusal::Instruction)?;
            self.decoder.set_ip(at);
            let instruction = self.decoder.decode();
            if instruction.is_invalid() {
                continue;
            }
            self.marks[offset + 1..offset + instruction.len()].iter_mut().for_each(|mark| *mark |= INSIDE_INSN);
            if let Some(refusal) = self.hazard(&instruction) {
                self.hazards.push((at, refusal));
                if refusal == Refusal::SystemCall {
                    self.original_calls.push(at..instruction.next_ip());
                    pending.push((instruction.next_ip(), STARTS_BLOCK | IS_TARGET));
                }
                continue;
            }
            let mut insn = self.describe(&instruction)?;
            // Such an operand is most likely junk from a wrong guess. If not, the instruction runs in the original.
            if insn.rip_field != 0 && !self.program.reaches(at, instruction.ip_rel_memory_address()) {
                continue;
            }
            let Some(exit) = self.classify(&instruction, &mut insn)? else {
                if instruction.is_call_near() || instruction.is_call_near_indirect() {
                    self.original_calls.push(at..insn.end());
                    pending.push((insn.end(), STARTS_BLOCK | IS_TARGET));
                }
                continue;
            };
            let block = Block { start: at, end: insn.end(), exit, insns: 0..0, is_target: false };
            pending.extend(block.jump_target().map(|target| (target, STARTS_BLOCK | IS_TARGET)));
            if block.continues() {
                pending.push((block.end, if exit == Exit::Next { 0 } else { STARTS_BLOCK }));
            }
            self.decoded.push((insn, exit));
        }
        Ok(())
    }

    fn hazard(&self, instruction: &Instruction) -> Option<Refusal> {
        if matches!(instruction.code(), Code::Syscall | Code::Sysenter | Code::Int_imm8) {
            return Some(Refusal::SystemCall);
        }
        let loads_stack_pointer = matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Xchg | Mnemonic::Pop)
            && instruction.op0_register() == Register::RSP;
        let is_switch = || matches!(self.frame.row_at(instruction.ip()).cfa, Cfa::Register { register: RSP, .. });
        (loads_stack_pointer && is_switch()).then_some(Refusal::SwitchesStack)
    }

    fn describe(&mut self, instruction: &Instruction) -> Result<Insn, Refusal> {
        let (at, len) = (instruction.ip(), instruction.len());
        let rip_field = match instruction.memory_base() {
            Register::RIP => self.decoder.get_constant_offsets(instruction).displacement_offset() as u8,
            Register::EIP => return Err(Refusal::Instruction),
            _ => 0,
        };
        self.data_references.extend(table_guess::reference(instruction));
        let is_nop = instruction.mnemonic() == Mnemonic::Nop;
        let effects = if is_nop { Effects::default() } else { Effects::of(instruction, &mut self.factory) };
        if rip_field != 0
            && let Some(offset) = self.offset(instruction.ip_rel_memory_address()).filter(|&offset| offset > 0)
        {
            self.marks[offset] |= MAY_BE_DATA;
        }
        // Other tools patch NOPs. A write that crosses a page can be torn by our death.
        let fits = |door: &Door| !is_nop && at % PAGE + door.offset() + PATCH_LEN as u64 <= PAGE;
        let door = Door::of(&self.bytes[(at - self.frame.range.start) as usize..][..len]).filter(fits);
        Ok(Insn { at, len: len as u8, rip_field, is_nop, door, effects, live: Regs::NONE })
    }

    /// `None` if the instruction has to run in the original.
    fn classify(&mut self, instruction: &Instruction, insn: &mut Insn) -> Result<Option<Exit>, Refusal> {
        let target = instruction.near_branch_target();
        Ok(Some(match (instruction.flow_control(), instruction.code()) {
            (FlowControl::Next, _) => Exit::Next,
            (FlowControl::Exception | FlowControl::Interrupt, _) => return Ok(None),
            (_, Code::Retnq | Code::Retnq_imm16) => Exit::Return,
            (_, Code::Jmp_rel8_64 | Code::Jmp_rel32_64) => Exit::Jump(self.jump_to(target, true)),
            (FlowControl::ConditionalBranch, _) if instruction.op0_kind() == OpKind::NearBranch64 => {
                let to = self.jump_to(target, false);
                match instruction.is_jcc_short_or_near() {
                    true => Exit::Branch { condition: instruction.condition_code() as u8 - 1, to },
                    false => Exit::CountBranch(to),
                }
            }
            // A call into the function's own body is a way to read or replace the instruction pointer.
            (_, Code::Call_rel32_64) if self.offset(target).is_none_or(|offset| offset == 0) => {
                let callee = self.program.callee(target);
                return Ok(self.call(callee, insn));
            }
            (flow, Code::Call_rm64 | Code::Jmp_rm64) if instruction.op0_register() != Register::RSP => {
                let through_slot = insn.rip_field != 0;
                if through_slot && matches!(instruction.segment_prefix(), Register::FS | Register::GS) {
                    return Err(Refusal::Instruction);
                }
                // Probes and guards borrow the word that a call is about to overwrite.
                let in_that_word = (-15..0).contains(&(instruction.memory_displacement64() as i64));
                if flow == FlowControl::IndirectCall && instruction.memory_base() == Register::RSP && in_that_word {
                    return Ok(None);
                }
                let bound = through_slot.then(|| self.program.bound(instruction.ip_rel_memory_address())).flatten();
                match (flow, bound) {
                    (FlowControl::IndirectCall, Some(callee)) => return Ok(self.call(callee, insn)),
                    (FlowControl::IndirectCall, None) if !self.program.may_copy_indirect_call(insn.at) => {
                        return Ok(None);
                    }
                    (FlowControl::IndirectCall, None) => Exit::IndirectCall,
                    (_, Some(callee)) if !self.may_lead_back(callee) => Exit::Jump(destination(callee)),
                    _ => Exit::IndirectJump,
                }
            }
            _ => return Err(Refusal::Instruction),
        }))
    }

    /// A branch has no room for a guard, so it goes to the linker stub that reads a writable slot.
    fn jump_to(&mut self, address: u64, can_guard: bool) -> Destination {
        let callee = self.offset(address).is_none().then(|| self.program.callee(address));
        let callee = callee.filter(|&callee| (can_guard || callee.slot.is_none()) && !self.may_lead_back(callee));
        destination(callee.unwrap_or(Callee { address, ..Callee::default() }))
    }

    /// An edge within a function must be certain, since liveness and loops rely on it.
    fn may_lead_back(&self, callee: Callee) -> bool {
        callee.slot.is_some() && self.offset(callee.address).is_some()
    }

    fn call(&self, callee: Callee, insn: &mut Insn) -> Option<Exit> {
        if callee.is_trigger {
            *insn = Insn { is_nop: true, door: None, rip_field: 0, effects: Effects::default(), ..*insn };
            return Some(Exit::Next);
        }
        (!callee.looks_at_caller && !callee.unusual_entry && self.program.may_copy_calls())
            .then(|| Exit::Call(destination(callee)))
    }

    /// Decodes the likely targets of the function's indirect jumps, and returns them. A wrong guess only wastes space:
    /// a copy is entered by exact address, and only code that was seen to run is ever patched.
    fn follow_tables(&mut self) -> Result<Vec<u64>, Refusal> {
        let (mut found, mut tried) = (Vec::new(), rustc_hash::FxHashSet::default());
        if !self.decoded.iter().any(|(_, exit)| *exit == Exit::IndirectJump) {
            return Ok(found);
        }
        while !self.data_references.is_empty() {
            let mut tables = std::mem::take(&mut self.data_references);
            tables.retain(|table| tried.insert(*table));
            tables.sort_unstable();
            for (index, &table) in tables.iter().enumerate() {
                let limit = tables.get(index + 1).copied().unwrap_or(u64::MAX);
                let targets = table_guess::targets(self.program, table..limit, &self.frame.range);
                if !targets.is_empty() {
                    self.tables.extend(self.program.constant(table, PAGE as usize).map(|bytes| (table, bytes)));
                }
                for target in targets {
                    let mark = self.offset(target).map_or(0, |offset| self.marks[offset]);
                    if mark & (STARTS_INSN | INSIDE_INSN) == INSIDE_INSN {
                        break;
                    }
                    self.follow(target)?;
                    found.push(target);
                }
            }
        }
        Ok(found)
    }

    fn blocks(&mut self) -> (Vec<Block>, Vec<Insn>) {
        self.decoded.sort_unstable_by_key(|(insn, _)| insn.at);
        for pad in self.frame.handlers.iter().flat_map(|handlers| handlers.landing_pads()) {
            if let Some(offset) = self.offset(pad) {
                self.marks[offset] |= IS_TARGET;
            }
        }
        let marks = |insn: &Insn| &self.marks[(insn.at - self.frame.range.start) as usize..][..usize::from(insn.len)];
        let (mut blocks, mut insns) = (Vec::new(), Vec::with_capacity(self.decoded.len()));
        for (mut index, (first, _)) in self.decoded.iter().enumerate() {
            if marks(first)[0] & STARTS_BLOCK == 0 {
                continue;
            }
            let (from, mut is_code) = (insns.len() as u32, true);
            let (end, exit) = loop {
                let (insn, exit) = self.decoded[index];
                let alone = marks(&insn)[0] & INSIDE_INSN == 0
                    && marks(&insn)[1..].iter().all(|mark| mark & (STARTS_INSN | IS_TARGET) == 0);
                is_code &= marks(&insn).iter().all(|mark| mark & MAY_BE_DATA == 0);
                insns.push(Insn { door: insn.door.filter(|_| alone && is_code), ..insn });
                let mut later = self.decoded[index..].iter().take_while(|(next, _)| next.at <= insn.end());
                match later.position(|(next, _)| next.at == insn.end() && marks(next)[0] & STARTS_BLOCK == 0) {
                    Some(step) if exit == Exit::Next => index += step,
                    _ => break (insn.end(), exit),
                }
            };
            let is_target = marks(first)[0] & IS_TARGET != 0;
            blocks.push(Block { start: first.at, end, exit, insns: from..insns.len() as u32, is_target });
        }
        (blocks, insns)
    }
}

fn destination(callee: Callee) -> Destination {
    Destination { address: callee.address, kills_flags: callee.kills_flags, slot: callee.slot }
}
