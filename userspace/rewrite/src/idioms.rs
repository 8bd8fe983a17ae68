//! Recognizes what compilers make of a `switch` and of a virtual call, so that profiles can speak of cases and classes.

use std::cell::LazyCell;

use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use rustc_hash::FxHashMap;

use crate::{Block, Exit, Function, Program, table_guess};

const MAX_CASES: u64 = 8192;
/// A case may lie in the function's `.cold` part, but no further away than this.
const MAX_CASE_DISTANCE: u64 = 1 << 28;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JumpTable {
    pub cases: Vec<u64>,
    /// The branch that checks the index, and where it sends one that is out of range.
    pub guard: Option<(u64, u64)>,
}

fn instructions<'a>(function: &'a Function, block: &Block) -> impl DoubleEndedIterator<Item = Instruction> + 'a {
    function.insns(block).iter().map(|insn| function.instruction(insn))
}

/// What code refers to, found by reading straight through it. Data among the bytes only adds to the answer.
#[derive(Default)]
pub struct References {
    /// Numbers that it loads, which may be functions' addresses.
    pub taken: Vec<u64>,
    /// Where it calls and jumps directly, each with the instruction's address.
    pub transfers: Vec<(u64, u64)>,
}

impl References {
    pub fn of(bytes: &[u8], at: u64) -> Self {
        let mut found = Self::default();
        for instruction in Decoder::with_ip(64, bytes, at, DecoderOptions::NONE) {
            match instruction.mnemonic() {
                Mnemonic::Lea => found.taken.push(instruction.memory_displacement64()),
                Mnemonic::Mov => found.taken.extend(instruction.try_immediate(1)),
                Mnemonic::Push => found.taken.extend(instruction.try_immediate(0)),
                _ if instruction.op0_kind() == OpKind::NearBranch64 => {
                    found.transfers.push((instruction.near_branch_target(), instruction.ip()));
                }
                _ => {}
            }
        }
        found
    }
}

fn is_indexed(instruction: Instruction) -> bool {
    matches!(instruction.memory_index_scale(), 4 | 8)
}

/// The table of each switch, by the address of its jump.
pub fn jump_tables(function: &Function, program: &mut dyn Program) -> FxHashMap<u64, JumpTable> {
    let loads = LazyCell::new(|| {
        let all = function.blocks.iter().flat_map(|block| instructions(function, block));
        all.filter_map(|load| Some((load, table_guess::reference(&load)?))).collect::<Vec<_>>()
    });
    let jumps = function.blocks.iter().filter(|block| block.exit == Exit::IndirectJump);
    let indexed = jumps.filter(|block| instructions(function, block).any(is_indexed));
    indexed.filter_map(|block| Some((function.last(block).at, jump_table(function, block, &loads, program)?))).collect()
}

/// `loads` are the function's instructions that may refer to a table, each with its address.
fn jump_table(
    function: &Function,
    block: &Block,
    loads: &[(Instruction, u64)],
    program: &mut dyn Program,
) -> Option<JumpTable> {
    let guard = function.blocks.iter().find_map(|before| range_check(function, before, block.start));
    // The table's address may have been loaded before a loop, into the register that this block indexes.
    let bases: Vec<_> =
        instructions(function, block).filter(|load| is_indexed(*load)).map(|load| load.memory_base()).collect();
    let hoisted =
        loads.iter().rev().filter(|(load, _)| load.ip() < block.start && bases.contains(&load.op0_register()));
    let own = instructions(function, block).rev().filter_map(|load| table_guess::reference(&load));
    own.chain(hoisted.map(|&(_, table)| table)).find_map(|table| {
        let next_table = || loads.iter().map(|&(_, other)| other).filter(|other| *other > table).min();
        let cases = [8, 4].into_iter().find_map(|size| {
            let room = || next_table().map_or(MAX_CASES, |next| ((next - table) / size).min(MAX_CASES));
            let bytes = program.constant(table, (guard.map_or_else(room, |(.., len)| len) * size) as usize)?;
            let entries = bytes.chunks_exact(size as usize).map(|entry| match *entry {
                [a, b, c, d] => table.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
                _ => entry.first_chunk().map_or(0, |pointer| u64::from_le_bytes(*pointer)),
            });
            let is_case = |case: &u64| match guard {
                Some(_) => case.abs_diff(block.start) < MAX_CASE_DISTANCE,
                None => function.block_index(*case).is_some(),
            };
            let cases: Vec<u64> = entries.take_while(is_case).collect();
            let is_whole = guard.is_none_or(|(.., len)| cases.len() as u64 == len);
            (is_whole && cases.iter().any(|case| function.block_index(*case).is_some())).then_some(cases)
        })?;
        Some(JumpTable { cases, guard: guard.map(|(branch, default, _)| (branch, default)) })
    })
}

/// If `block` goes on to `dispatch` only for an index below some number: its branch, the other way, and that number.
fn range_check(function: &Function, block: &Block, dispatch: u64) -> Option<(u64, u64, u64)> {
    let taken =
        block.jump_target().filter(|taken| block.is_conditional() && [*taken, block.end].contains(&dispatch))?;
    let mut backward = instructions(function, block).rev();
    let branch = backward.next()?;
    let (default, inclusive) = match (branch.condition_code(), block.end == dispatch) {
        (ConditionCode::a, true) => (taken, 1),
        (ConditionCode::ae, true) => (taken, 0),
        (ConditionCode::be, false) => (block.end, 1),
        (ConditionCode::b, false) => (block.end, 0),
        _ => return None,
    };
    let compare = backward.find(|instruction| instruction.rflags_modified() != 0)?;
    let limit =
        compare.try_immediate(1).ok().filter(|_| matches!(compare.mnemonic(), Mnemonic::Cmp | Mnemonic::Sub))?;
    let limit = if compare.op1_kind() == OpKind::Immediate8 { limit & 0xff } else { limit };
    (limit < MAX_CASES).then(|| (branch.ip(), default, limit + inclusive))
}

/// Some unknown number, plus a constant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Value {
    unknown: usize,
    offset: u64,
}

/// Follows 64-bit moves and additions through one block.
#[derive(Default)]
struct Values {
    registers: FxHashMap<Register, Value>,
    memory: FxHashMap<Value, Value>,
    /// For each unknown, the address that it was loaded from.
    sources: Vec<Option<Value>>,
}

impl Values {
    fn fresh(&mut self, source: Option<Value>) -> Value {
        self.sources.push(source);
        Value { unknown: self.sources.len() - 1, offset: 0 }
    }

    fn register(&mut self, register: Register) -> Value {
        let value = self.registers.get(&register).copied().unwrap_or_else(|| self.fresh(None));
        self.registers.insert(register, value);
        value
    }

    fn operand(&mut self, instruction: &Instruction, operand: u32) -> Option<Value> {
        if instruction.op_kind(operand) == OpKind::Register {
            return instruction
                .op_register(operand)
                .is_gpr64()
                .then(|| self.register(instruction.op_register(operand)));
        }
        let is_plain = instruction.op_kind(operand) == OpKind::Memory
            && instruction.memory_base().is_gpr64()
            && instruction.memory_index() == Register::None
            && !matches!(instruction.segment_prefix(), Register::FS | Register::GS);
        let base = is_plain.then(|| self.register(instruction.memory_base()))?;
        let address = Value { offset: base.offset.wrapping_add(instruction.memory_displacement64()), ..base };
        let value = self.memory.get(&address).copied().unwrap_or_else(|| self.fresh(Some(address)));
        self.memory.insert(address, value);
        Some(value)
    }

    fn run(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let result = match instruction.mnemonic() {
            _ if !instruction.op0_register().is_gpr64() => None,
            Mnemonic::Mov => self.operand(instruction, 1),
            Mnemonic::Add => instruction.try_immediate(1).ok().map(|step| {
                let before = self.register(instruction.op0_register());
                Value { offset: before.offset.wrapping_add(step), ..before }
            }),
            _ => None,
        };
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let info = factory.info(instruction);
        for used in info.used_registers().iter().filter(|used| writes(used.access())) {
            self.registers.remove(&used.register().full_register());
        }
        if info.used_memory().iter().any(|used| writes(used.access())) {
            self.memory.clear();
        }
        self.registers.extend(result.map(|value| (instruction.op0_register(), value)));
    }
}

/// If `block` ends by calling through a table whose address it read from the first word of an argument: the register
/// that holds the argument. The block has just read that word, so reading it again cannot fault.
pub(crate) fn receiver(function: &Function, block: &Block) -> Option<Register> {
    let (mut values, mut factory) = (Values::default(), InstructionInfoFactory::new());
    let mut body = instructions(function, block);
    let call = body.next_back().filter(|_| matches!(block.exit, Exit::IndirectCall | Exit::IndirectJump))?;
    body.for_each(|instruction| values.run(&instruction, &mut factory));
    let target = values.operand(&call, 0).filter(|target| target.offset == 0)?;
    let object = values.sources[values.sources[target.unknown]?.unknown]?;
    // A function that returns a large value takes the object second.
    [Register::RDI, Register::RSI].into_iter().find(|register| values.registers.get(register) == Some(&object))
}
