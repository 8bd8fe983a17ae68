//! The usual way round a loop, as a list of instructions, and how values change from one iteration to the next.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::Insn;
use crate::optimize::graph::{End, Graph, NodeId};
use crate::regs::Regs;

const MAX_NODES: usize = 48;
const MAX_INSTRUCTIONS: usize = 400;
/// Bounds the search for a cycle, and each question about it.
const MAX_STEPS: usize = 2000;
/// What a call usually changes. If it changes more, a prefetch is wasted.
const CALLS_CHANGE: [Register; 9] = {
    use Register::*;
    [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11]
};

#[derive(Clone, Copy)]
pub(super) struct Item {
    /// Its node, and its index in that one's body.
    pub place: (NodeId, usize),
    pub insn: Insn,
    pub instruction: Instruction,
    /// What inlined calls and returns have added to the stack pointer since the item before.
    pub moved: i32,
    pub follows_call: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    None,
    /// By arithmetic on the last iteration's values.
    Regular,
    /// With what is loaded from places that change.
    Irregular,
}

#[derive(Clone)]
pub(super) struct Cycle(pub Vec<Item>);

impl Item {
    pub fn accesses_memory(&self) -> bool {
        self.instruction.mnemonic() != Mnemonic::Lea && self.instruction.op_kinds().any(|kind| kind == OpKind::Memory)
    }

    pub fn address_registers(&self) -> impl Iterator<Item = Register> + Clone + use<> {
        let both = [self.instruction.memory_base(), self.instruction.memory_index()];
        both.into_iter().filter(|register| register.is_gpr()).map(Register::full_register)
    }

    pub fn writes(&self, register: Register) -> bool {
        self.insn.effects.writes.meets(Regs::of(register))
    }

    /// What it adds to the register, if that is all that it does to it.
    pub fn step(&self, register: Register) -> Option<i32> {
        let it = &self.instruction;
        if register == Register::RSP && matches!(it.code(), Code::Push_r64 | Code::Pop_r64) {
            return Some(it.stack_pointer_increment());
        }
        (it.op0_register().full_register() == register).then_some(())?;
        match it.mnemonic() {
            Mnemonic::Inc => Some(1),
            Mnemonic::Dec => Some(-1),
            Mnemonic::Add => Some(it.try_immediate(1).ok()? as i32),
            Mnemonic::Sub => (it.try_immediate(1).ok()? as i32).checked_neg(),
            Mnemonic::Lea if self.address_registers().eq([register]) && it.memory_index() == Register::None => {
                Some(it.memory_displacement32() as i32)
            }
            _ => None,
        }
    }
}

impl Cycle {
    /// Its last item is the node's instruction at `place`, or the last before that.
    pub fn ending_at(graph: &Graph, before: &[Vec<(u64, NodeId)>], id: NodeId, place: u64) -> Option<Self> {
        let (mut nodes, mut budget) = (vec![id], MAX_STEPS);
        close(before, &mut nodes, &mut budget)?;
        let (mut items, mut moved, mut follows_call) = (Vec::new(), 0, false);
        for (position, &id) in nodes.iter().rev().enumerate() {
            let node = &graph.nodes[id];
            for (index, insn) in graph.body(node).iter().enumerate().filter(|(_, insn)| !insn.is_nop) {
                let (instruction, place) = (graph.function(node).instruction(insn), (id, index));
                let (moved, follows_call) = (std::mem::take(&mut moved), std::mem::take(&mut follows_call));
                items.push((position, Item { place, insn: *insn, instruction, moved, follows_call }));
            }
            match node.end {
                End::Enter(_) => moved -= 8,
                End::Resume(_) => moved += 8,
                End::Call { .. } | End::IndirectCall { .. } => follows_call = true,
                _ => {}
            }
        }
        let first = &mut items.first_mut()?.1;
        (first.moved, first.follows_call) = (first.moved + moved, first.follows_call || follows_call);
        let later =
            items.iter().filter(|(position, item)| *position == nodes.len() - 1 && item.insn.at > place).count();
        items.rotate_right(later);
        (items.len() <= MAX_INSTRUCTIONS).then(|| Self(items.into_iter().map(|(_, item)| item).collect()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn starting_at(&self, index: usize) -> Self {
        Self([&self.0[index..], &self.0[..index]].concat())
    }

    /// How much the address of the item's operand grows in each iteration, if that is fixed.
    pub fn stride(&self, index: usize) -> Option<i32> {
        let instruction = &self.0[index].instruction;
        let step = |register: Register| {
            let register = register.full_register();
            let is_lost = CALLS_CHANGE.contains(&register) && self.0.iter().any(|item| item.follows_call);
            let mut writers = self.0.iter().filter(|item| register != Register::RSP && item.writes(register));
            writers.try_fold(0, |sum: i32, item| sum.checked_add(item.step(register)?)).filter(|_| !is_lost)
        };
        let scaled = step(instruction.memory_index())?.checked_mul(instruction.memory_index_scale() as i32)?;
        step(instruction.memory_base())?.checked_add(scaled)
    }

    pub fn change_of_address(&self, index: usize) -> Change {
        let mut budget = MAX_STEPS;
        self.address(index, &mut Vec::new(), &mut budget)
    }

    fn address(&self, index: usize, asked: &mut Vec<usize>, budget: &mut usize) -> Change {
        let registers = self.0[index].address_registers();
        registers.map(|register| self.register(register, index, asked, budget)).max().unwrap_or(Change::None)
    }

    /// Of the register before the item at `index`. `asked` holds the items whose results are in question.
    fn register(&self, register: Register, index: usize, asked: &mut Vec<usize>, budget: &mut usize) -> Change {
        let mut popped = 0;
        for at in (0..self.len()).rev().map(|back| (index + back) % self.len()).filter(|_| register != Register::RSP) {
            let (item, next) = (&self.0[at], &self.0[(at + 1) % self.len()]);
            let is_it = |code| (item.instruction.code(), item.instruction.op0_register()) == (code, register);
            if is_it(Code::Pop_r64) || (popped > 0 && is_it(Code::Push_r64)) {
                popped += if is_it(Code::Pop_r64) { 1 } else { -1 };
            } else if popped == 0 && next.follows_call && CALLS_CHANGE.contains(&register) {
                return Change::Irregular;
            } else if popped == 0 && item.writes(register) {
                return self.result(at, asked, budget);
            }
        }
        Change::None
    }

    fn result(&self, index: usize, asked: &mut Vec<usize>, budget: &mut usize) -> Change {
        if asked.contains(&index) || *budget == 0 {
            return if *budget == 0 { Change::Irregular } else { Change::Regular };
        }
        let item = &self.0[index];
        *budget -= 1;
        asked.push(index);
        let loaded = match item.accesses_memory().then(|| self.address(index, asked, budget)) {
            None => Change::None,
            // A variable of the loop that is kept in memory.
            Some(Change::None) if self.0.iter().any(|other| stores_to(other, item)) => Change::Regular,
            Some(Change::None) => Change::None,
            Some(_) => Change::Irregular,
        };
        let inputs =
            (0..16_u32).map(|number| Register::RAX + number).filter(|&it| item.insn.effects.reads.meets(Regs::of(it)));
        let change = inputs.map(|register| self.register(register, index, asked, budget)).fold(loaded, Change::max);
        asked.pop();
        change
    }
}

fn stores_to(store: &Item, load: &Item) -> bool {
    let operand = |it: &Instruction| (it.memory_base(), it.memory_index(), it.memory_displacement64());
    store.instruction.op0_kind() == OpKind::Memory
        && !matches!(store.instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test)
        && operand(&store.instruction) == operand(&load.instruction)
}

/// Adds to `nodes`, backwards along the hottest edges, until the first leads to the last.
fn close(before: &[Vec<(u64, NodeId)>], nodes: &mut Vec<NodeId>, budget: &mut usize) -> Option<()> {
    for &(_, from) in &before[*nodes.last()?] {
        *budget = budget.checked_sub(1)?;
        if from == nodes[0] {
            return Some(());
        } else if !nodes.contains(&from) && nodes.len() < MAX_NODES {
            nodes.push(from);
            if close(before, nodes, budget).is_some() {
                return Some(());
            }
            nodes.pop();
        }
    }
    None
}
