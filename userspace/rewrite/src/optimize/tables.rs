//! Jump tables of the cache's own, so that a switch or a computed goto does not pass through the original.
//!
//! Only the displacement of the table's load changes: it now reads a copy of the constant table, in which the targets
//! that ran lead to their copies. The other entries are unchanged, so they still arrive in the original with the state
//! that it expects. Guards send another table or an index beyond the copy to the original load.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::graph::{End, Goal, Graph, Node, NodeId};
use super::range_check::{self, RangeCheck};
use super::{GuessKind, Options};
use crate::regs::Regs;
use crate::{Exit, Function, Insn};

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
    pub address: u64,
    pub form: Form,
    /// The original targets.
    pub entries: Vec<u64>,
}

#[derive(Clone, Debug)]
pub(super) struct Dispatch {
    pub table: usize,
    /// The block that ends in the jump. It is the node's own, unless that is the range check's.
    pub block: usize,
    /// The index, in that block, of the instruction that reads the table.
    pub load: usize,
    pub check_base: bool,
    pub check_index: bool,
    pub range_check: Option<RangeCheck>,
}

type Known = FxHashMap<(u64, Form, usize), usize>;

pub(super) fn run(graph: &mut Graph, options: &Options) {
    let (mut known, mut checked) = (Known::default(), Vec::new());
    for id in 0..graph.nodes.len() {
        checked.extend(range_check::ending(graph, &graph.nodes[id]).map(|found| (id, found)));
        if let Some((table, dispatch)) = recognize(graph, &graph.nodes[id], None, options) {
            give_table(graph, &mut known, id, table, dispatch);
        }
    }
    let sites = super::entries::sites(graph).0;
    for (id, (check, within)) in checked {
        let Goal::Node(jump) = within.to else { continue };
        let Some((table, dispatch)) = recognize(graph, &graph.nodes[jump], Some(check), options) else { continue };
        let (node, function) = (&graph.nodes[id], graph.function(&graph.nodes[id]));
        let closed = &function.insns(graph.block(node))[check.first_relied_on + 1..];
        let mut closed = closed.iter().filter(|_| !node.is_duplicate);
        if closed.any(|insn| sites.binary_search(&insn.at).is_ok()) {
            // A guard costs less than the detour through a second way in.
            if matches!(graph.nodes[jump].end, End::Dispatch(_)) {
                continue;
            }
            let way_in = graph.split_off(id, 1);
            (graph.nodes[way_in].is_duplicate, graph.nodes[id].is_duplicate) = (false, true);
        }
        graph.nodes[jump].count = graph.nodes[jump].count.saturating_sub(within.count).max(1);
        give_table(graph, &mut known, id, table, dispatch);
    }
}

fn give_table(graph: &mut Graph, known: &mut Known, id: NodeId, table: Table, mut dispatch: Dispatch) {
    dispatch.table = *known.entry((table.address, table.form, table.entries.len())).or_insert_with(|| {
        graph.tables.push(table);
        graph.tables.len() - 1
    });
    graph.nodes[id].end = End::Dispatch(dispatch.into());
}

pub(super) fn last_writer(insns: &[Insn], register: Register) -> Option<usize> {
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
    // In between, the register holds an address in the cache, so nothing may look at it, not even a fault handler.
    let ignores = |insns: &[Insn], what: Regs| {
        let is_blind = |insn: &Insn| insn.is_nop || never_faults(&function.instruction(insn));
        insns.iter().all(|insn| !(insn.effects.reads | insn.effects.writes).meets(what) && is_blind(insn))
    };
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

/// Arithmetic on general registers and immediates.
fn never_faults(instruction: &Instruction) -> bool {
    use Mnemonic::{
        Add, And, Cmp, Dec, Inc, Lea, Mov, Movsx, Movsxd, Movzx, Neg, Not, Or, Sar, Shl, Shr, Sub, Test, Xor,
    };
    let is_plain =
        |operand: u32| instruction.op_register(operand).is_gpr() || instruction.try_immediate(operand).is_ok();
    match instruction.mnemonic() {
        Lea => true,
        Mov | Movzx | Movsx | Movsxd | Add | Sub | And | Or | Xor | Cmp | Test | Inc | Dec | Neg | Not | Shl | Shr
        | Sar => (0..instruction.op_count()).all(is_plain),
        _ => false,
    }
}

/// A number that the register is certainly below after `insns`.
fn static_bound(function: &Function, insns: &[Insn], index: Register) -> Option<usize> {
    let writer = function.instruction(&insns[last_writer(insns, index)?]);
    let bound = match writer.code() {
        Code::Movzx_r32_rm8 | Code::Movzx_r64_rm8 => 256,
        Code::And_rm32_imm8 | Code::And_rm32_imm32 | Code::And_EAX_imm32 => u64::from(writer.immediate(1) as u32) + 1,
        _ => return None,
    };
    Some(bound as usize)
}

fn recognize(graph: &Graph, node: &Node, check: Option<RangeCheck>, options: &Options) -> Option<(Table, Dispatch)> {
    let is_banned = || options.banned.contains(&(graph.last(node).at, GuessKind::JumpTable));
    if graph.block(node).exit != Exit::IndirectJump || graph.is_guest(node.unit) || is_banned() {
        return None;
    }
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
    // A jump to what is no address faults, and these are not in a span that stands for it.
    let can_fault = |entries: &[u64]| form != Form::Memory && entries.iter().any(|entry| entry >> 47 != 0);
    let bound = match check {
        Some(check) => Some(check.bound_on(function, before, index).filter(|&bound| bound <= table.entries.len())?),
        // Such a bound often reaches past the table, into other data.
        None => {
            static_bound(function, before, index).filter(|&it| table.entries.get(..it).is_some_and(|it| !can_fault(it)))
        }
    };
    let in_use = table.entries.iter().take_while(|target| target.abs_diff(function.start()) < 1 << 28);
    let last_copied = in_use.enumerate().filter(|(_, target)| function.contains(**target)).last()?.0;
    table.entries.truncate(bound.unwrap_or(last_copied + 1));
    if can_fault(&table.entries) {
        return None;
    }
    let (check_base, check_index) = (address.is_none(), bound.is_none());
    let dispatch = Dispatch { table: 0, block: node.block, load, check_base, check_index, range_check: check };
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
