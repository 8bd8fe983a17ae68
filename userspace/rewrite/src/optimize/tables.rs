//! Jump tables of the cache's own, so that a switch or a computed goto does not pass through the original.
//!
//! Only the displacement of the table's load changes: it now reads a copy of the constant table, in which the targets
//! that ran lead to their copies. The other entries are unchanged, so they still arrive in the original with the state
//! that it expects. Guards send another table or an index beyond the copy to the original load.

use iced_x86::{Code, Encoder, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::Options;
use super::emit::Emitter;
use super::graph::{End, Goal, Graph, Node};
use crate::asm::{Place, To, cc};
use crate::regs::Regs;
use crate::{EmitError, Exit, Function, Insn};

/// How an entry becomes the jump's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    /// `jmp [table + index * 8]`
    Memory,
    /// `mov target, [table + index * 8]`, then `jmp target`
    Pointer { target: Register },
    /// `movsxd target, [base + index * 4]`, then `add target, base` and `jmp target`
    Offset { target: Register, base: Register },
}

#[derive(Clone, Debug)]
pub(super) struct Table {
    address: u64,
    form: Form,
    /// The original targets.
    entries: Vec<u64>,
}

#[derive(Clone, Debug)]
pub(super) struct Dispatch {
    table: usize,
    /// The index, in its block, of the instruction that reads the table.
    load: usize,
    check_base: bool,
    check_index: bool,
}

pub(super) fn run(graph: &mut Graph, _: &Options) {
    let mut known: FxHashMap<(u64, Form, usize), usize> = FxHashMap::default();
    for id in 0..graph.nodes.len() {
        let node = &graph.nodes[id];
        if graph.block(node).exit == Exit::IndirectJump
            && let Some((table, mut dispatch)) = recognize(graph, node)
        {
            dispatch.table = *known.entry((table.address, table.form, table.entries.len())).or_insert_with(|| {
                graph.tables.push(table);
                graph.tables.len() - 1
            });
            graph.nodes[id].end = End::Dispatch(dispatch);
        }
    }
}

fn last_writer(insns: &[Insn], register: Register) -> Option<usize> {
    insns.iter().rposition(|insn| insn.effects.writes.meets(Regs::of(register)))
}

/// The form of the jump that ends `insns`, and the index of its load.
fn form(function: &Function, insns: &[Insn]) -> Option<(Form, usize)> {
    let end = insns.len() - 1;
    let jump = function.instruction(&insns[end]);
    if jump.op0_kind() == OpKind::Memory {
        return (jump.memory_index_scale() == 8).then_some((Form::Memory, end));
    }
    let target = jump.op0_register();
    let made = last_writer(&insns[..end], target)?;
    let maker = function.instruction(&insns[made]);
    // In between, the register holds an address in the cache, so nothing may look at it.
    let ignores =
        |insns: &[Insn], what: Regs| insns.iter().all(|insn| !(insn.effects.reads | insn.effects.writes).meets(what));
    if maker.code() == Code::Mov_r64_rm64 && maker.memory_index_scale() == 8 {
        return ignores(&insns[made + 1..end], Regs::of(target)).then_some((Form::Pointer { target }, made));
    }
    let (base, load) = (maker.op1_register(), last_writer(&insns[..made], target)?);
    let loader = function.instruction(&insns[load]);
    let fits = maker.mnemonic() == Mnemonic::Add
        && maker.op0_register() == target
        && base.is_gpr64()
        && base != target
        && (loader.code(), loader.memory_base(), loader.memory_index_scale()) == (Code::Movsxd_r64_rm32, base, 4)
        && loader.memory_displacement64() == 0
        && ignores(&insns[load + 1..made], Regs::of(target))
        && ignores(&insns[made + 1..end], Regs::of(target) | Regs::FLAGS)
        && last_writer(&insns[load..], base).is_none();
    fits.then_some((Form::Offset { target, base }, load))
}

/// A number that the register is certainly below after `insns`.
fn static_bound(function: &Function, insns: &[Insn], index: Register) -> Option<(usize, u64)> {
    let at = last_writer(insns, index)?;
    let writer = function.instruction(&insns[at]);
    let bound = match writer.code() {
        Code::Movzx_r32_rm8 | Code::Movzx_r64_rm8 => 256,
        Code::And_rm32_imm8 | Code::And_rm32_imm32 | Code::And_EAX_imm32 => u64::from(writer.immediate(1) as u32) + 1,
        _ => return None,
    };
    Some((at, bound))
}

fn recognize(graph: &Graph, node: &Node) -> Option<(Table, Dispatch)> {
    let function = graph.function(node);
    let insns = function.insns(graph.block(node));
    let (form, load) = form(function, insns)?;
    let (loader, before) = (function.instruction(&insns[load]), &insns[..load]);
    let (base, index) = (loader.memory_base(), loader.memory_index());
    if !index.is_gpr64() || matches!(loader.segment_prefix(), Register::FS | Register::GS) {
        return None;
    }
    let address = match last_writer(before, base).map(|at| function.instruction(&before[at])) {
        _ if base == Register::None => Some(loader.memory_displacement64()),
        _ if !base.is_gpr64() || loader.memory_displacement64() != 0 => return None,
        Some(lea) if lea.code() == Code::Lea_r64_m && lea.memory_base() == Register::RIP => {
            Some(lea.ip_rel_memory_address())
        }
        _ => None,
    };
    let seen = graph.targets(node);
    let candidates = function.tables.iter().filter(|(at, _)| address.is_none_or(|address| address == *at));
    let mut tables = candidates.map(|(at, bytes)| Table { address: *at, form, entries: entries(*at, bytes, form) });
    let mut table =
        tables.find(|table| !seen.is_empty() && seen.iter().all(|(target, _)| table.entries.contains(target)))?;
    let bound = static_bound(function, before, index)
        .map(|(_, bound)| bound as usize)
        .filter(|&bound| bound <= table.entries.len());
    let in_use = table.entries.iter().take_while(|target| target.abs_diff(function.start()) < 1 << 28);
    let last_copied = in_use.enumerate().filter(|(_, target)| function.contains(**target)).last()?.0;
    table.entries.truncate(bound.unwrap_or(last_copied + 1));
    let dispatch = Dispatch { table: 0, load, check_base: address.is_none(), check_index: bound.is_none() };
    (insns[load].flags_dead() || !(dispatch.check_base || dispatch.check_index)).then_some((table, dispatch))
}

fn entries(address: u64, bytes: &[u8], form: Form) -> Vec<u64> {
    match form {
        Form::Offset { .. } => bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| address.wrapping_add_signed(i32::from_le_bytes(*entry).into()))
            .collect(),
        _ => bytes.as_chunks().0.iter().map(|entry| u64::from_le_bytes(*entry)).collect(),
    }
}

/// The REX prefix and ModRM byte of a 64-bit instruction on two registers.
fn register_pair(opcode: u8, reg: Register, rm: Register) -> [u8; 3] {
    let (reg, rm) = (reg.number() as u8, rm.number() as u8);
    [0x48 | reg >> 3 << 2 | rm >> 3, opcode, 0xc0 | (reg & 7) << 3 | rm & 7]
}

/// The same, up to the displacement, on a register and a RIP-relative operand.
pub(super) fn register_and_rip(opcode: u8, reg: Register) -> [u8; 3] {
    let reg = reg.number() as u8;
    [0x48 | reg >> 3 << 2, opcode, 0x05 | (reg & 7) << 3]
}

impl Emitter<'_> {
    /// Emits the node's whole block.
    pub(super) fn dispatch(&mut self, node: &Node, dispatch: &Dispatch) -> Result<(), EmitError> {
        let (function, table) = (self.graph.function(node), &self.graph.tables[dispatch.table]);
        let insns = function.insns(self.graph.block(node));
        let (load, mut loader) = (&insns[dispatch.load], function.instruction(&insns[dispatch.load]));
        let (base, index) = (loader.memory_base(), loader.memory_index());
        // What the guards leave out was proved from the block's start, so only that is a way in.
        let relied_on =
            [(base, dispatch.check_base), (index, dispatch.check_index)].into_iter().filter(|(_, checked)| !checked);
        let closed = relied_on.filter_map(|(register, _)| last_writer(&insns[..dispatch.load], register)).min();
        let (open, rest) = insns[..dispatch.load].split_at(closed.map_or(dispatch.load, |at| at + 1));
        self.asm.copy(function, open);
        self.asm.entries = false;
        self.asm.copy(function, rest);
        self.asm.stands(load.at);
        let mut encoder = Encoder::new(64);
        if dispatch.check_base {
            let expected = self.asm.constant(table.address);
            self.asm.rip(&register_and_rip(0x3b, base), expected, &[]);
            self.asm.jump(Some(cc::NOT_EQUAL), To::Address(load.at));
        }
        if dispatch.check_index {
            let len = table.entries.len() as i32;
            let code = if len < 128 { Code::Cmp_rm64_imm8 } else { Code::Cmp_rm64_imm32 };
            encoder.encode(&Instruction::with2(code, index, len)?, 0)?;
            self.asm.bytes(&encoder.take_buffer());
            self.asm.jump(Some(cc::NOT_BELOW), To::Address(load.at));
        }
        loader.set_memory_displacement64(0x1000_0000);
        loader.set_memory_displ_size(8);
        encoder.encode(&loader, 0)?;
        let bytes = encoder.take_buffer();
        self.asm.stands(load.at);
        self.asm.bytes(&bytes[..bytes.len() - 4]);
        let from = if base == Register::None { 0 } else { table.address };
        self.asm.difference(Place::Label(self.tables[dispatch.table]), from, 4);
        for insn in insns[dispatch.load + 1..].iter().filter(|insn| !insn.is_nop) {
            self.asm.probe(insn.at, 0);
            self.asm.relocated(function, insn);
        }
        Ok(())
    }

    /// Where a jump through a table of `form` to `target` should land, and what it must put right there first.
    pub(super) fn needs(graph: &Graph, form: Form, id: usize) -> Option<(Register, Option<Register>)> {
        let node = &graph.nodes[id];
        let live = graph.function(node).live_at(graph.block(node).start);
        match form {
            Form::Offset { target, base } if live.meets(Regs::FLAGS) => Some((target, Some(base))),
            Form::Offset { target, .. } | Form::Pointer { target } if live.meets(Regs::of(target)) => {
                Some((target, None))
            }
            _ => None,
        }
    }

    /// Gives the jump's register, and the flags of the `add` that made it, the values that the original has.
    pub(super) fn repair(&mut self, original: u64, (target, base): (Register, Option<Register>)) {
        self.asm.probe(original, 0);
        self.asm.rip(&register_and_rip(0x8d, target), Place::Address(original), &[]);
        if let Some(base) = base {
            self.asm.bytes(&register_pair(0x2b, target, base));
            self.asm.bytes(&register_pair(0x03, target, base));
        }
    }

    /// The repairs that table entries need before each node.
    pub(super) fn landings(graph: &Graph) -> FxHashMap<usize, Vec<(Register, Option<Register>)>> {
        let mut landings: FxHashMap<usize, Vec<_>> = FxHashMap::default();
        for table in &graph.tables {
            for goal in table.entries.iter().map(|&target| graph.goal(target)) {
                if let Goal::Node(id) = goal
                    && let Some(repair) = Self::needs(graph, table.form, id)
                    && !landings.entry(id).or_default().contains(&repair)
                {
                    landings.entry(id).or_default().push(repair);
                }
            }
        }
        landings
    }

    /// Emits the repairs that could not be placed before their nodes, and then the tables.
    pub(super) fn tables(&mut self) {
        let graph = self.graph;
        let mut places = Vec::new();
        for table in &graph.tables {
            let mut place = |target: u64| {
                let Goal::Node(id) = graph.goal(target) else { return Place::Address(target) };
                let Some(repair) = Self::needs(graph, table.form, id) else { return Place::Label(self.labels[id]) };
                Place::Label(self.repairs.get(&(id, repair)).copied().unwrap_or_else(|| {
                    self.asm.enter(&graph.function(&graph.nodes[id]).frame);
                    let label = self.asm.bound_label();
                    self.repair(target, repair);
                    self.asm.jump(None, To::Label(self.labels[id]));
                    self.repairs.insert((id, repair), label);
                    label
                }))
            };
            places.push(table.entries.iter().map(|&target| place(target)).collect::<Vec<_>>());
        }
        for ((table, places), label) in graph.tables.iter().zip(places).zip(self.tables.clone()) {
            self.asm.start_data();
            self.asm.bind(label);
            let (from, len) = if matches!(table.form, Form::Offset { .. }) { (table.address, 4) } else { (0, 8) };
            places.into_iter().for_each(|place| self.asm.difference(place, from, len));
        }
    }
}
