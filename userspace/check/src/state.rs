//! What one path of the walk knows about the copy and the original.

use crate::effects::Places;
use crate::value::{Facts, Value};

pub(crate) const RAX: usize = 0;
pub(crate) const RCX: usize = 1;
pub(crate) const RSP: usize = 4;
/// The flags are kept after the registers.
pub(crate) const RFLAGS: usize = 16;
/// The largest jump table whose entries are walked.
pub(crate) const MAX_BOUND: u64 = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Copy = 0,
    Original = 1,
}

/// The statement that at `at` the copy is in the original's state at `original`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    pub at: u64,
    pub original: u64,
    /// The return addresses that the copy has pushed in place of calling, innermost last. Others may lie beyond.
    pub inlined: Vec<u64>,
}

/// One path, since its last cut.
#[derive(Clone, Debug)]
pub(crate) struct State {
    /// The copy's next instruction.
    pub at: u64,
    /// Its last one.
    pub came_from: u64,
    /// The original's next instruction.
    pub original: Value,
    pub inlined: Vec<u64>,
    /// The return address of a call that the original has made, and the copy has nothing for. The original's stack
    /// pointer is then given as it was before that call, and it may run nothing that uses that, but for its return.
    pub unpushed: Option<u64>,
    /// The number of instructions that both sides have run with their values kept. Each may have changed any memory.
    pub epoch: u32,
    /// The highest word on the stack to which the original has pushed a return address in this epoch.
    pub pushed: Option<i64>,
    /// The registers that the original has written alone.
    pub rewritten: Places,
    /// By `Side`. Both stack pointers are always `Value::initial(RSP)` plus a constant.
    pub registers: [[Value; 17]; 2],
    pub facts: Facts,
    /// Values, each with a number that it is below. None of those is above 2^32.
    pub bounds: Vec<(Value, u64)>,
    /// The words that only the copy has stored, by their distance above `Value::initial(RSP)`.
    pub words: Vec<(i64, Value)>,
    /// One of those is the word below the original's stack pointer.
    pub has_borrowed_word: bool,
    /// What the copy's latest `pushfq` has stored.
    pub pushed_flags: Option<Value>,
    /// The copy's loads from the program's memory.
    pub loads: Vec<Value>,
    /// The copy's next instruction begins a span that stands for the original's next one.
    pub is_exact: bool,
    /// Flags on which the copy has branched in order to touch a pointer, and whether their overflow flag is set.
    pub overflow: Option<(Value, bool)>,
    /// The pointer that it has touched.
    pub touched: Option<Value>,
    /// The address and size of what it has read of the original's next operand.
    pub readable: Option<(Value, usize)>,
    /// The original address whose unwind data applies.
    pub shown: u64,
    /// The conditional branch that the original has just run. That changes nothing, so it could be run again.
    pub last_branch: Option<u64>,
    /// Whether the original has run any instruction, and any that transfers control.
    pub has_progressed: bool,
    pub has_jumped: bool,
    /// How many instructions the copy has run since one that was the original's.
    pub steps: usize,
}

impl State {
    /// The state at a cut, but with the copy's stack pointer `depth` lower.
    pub fn new(cut: Cut, depth: i64) -> Self {
        let mut state = Self {
            at: cut.at,
            came_from: cut.at,
            original: Value::constant(cut.original),
            inlined: cut.inlined,
            unpushed: None,
            epoch: 0,
            pushed: None,
            rewritten: 0,
            registers: [std::array::from_fn(Value::initial); 2],
            facts: Vec::new(),
            bounds: Vec::new(),
            words: Vec::new(),
            has_borrowed_word: false,
            pushed_flags: None,
            loads: Vec::new(),
            is_exact: false,
            overflow: None,
            touched: None,
            readable: None,
            shown: cut.original,
            last_branch: None,
            has_progressed: false,
            has_jumped: false,
            steps: 0,
        };
        state.move_stack(Side::Copy, -depth);
        state
    }

    pub fn get(&self, side: Side, register: usize) -> Value {
        self.registers[side as usize][register]
    }

    pub fn set(&mut self, side: Side, register: usize, value: Value) {
        self.registers[side as usize][register] = value;
    }

    pub fn set_both(&mut self, register: usize, value: Value) {
        self.registers.iter_mut().for_each(|side| side[register] = value);
    }

    /// The stack pointer, as a distance above `Value::initial(RSP)`.
    pub fn stack(&self, side: Side) -> i64 {
        self.get(side, RSP).offset as i64
    }

    pub fn move_stack(&mut self, side: Side, by: i64) {
        self.set(side, RSP, self.get(side, RSP).plus(by));
    }

    /// How much lower the copy's stack pointer is.
    pub fn depth(&self) -> i64 {
        self.stack(Side::Original) - self.stack(Side::Copy)
    }

    /// The least number that the value is known to be below.
    pub fn bound(&self, value: Value) -> Option<u64> {
        self.bounds.iter().filter(|(known, _)| *known == value).map(|&(_, bound)| bound).min()
    }

    /// Whether a guard or an instruction has said anything of use about a value.
    pub fn knows_any(&self) -> bool {
        !self.facts.is_empty() || self.bounds.iter().any(|&(_, bound)| bound <= MAX_BOUND)
    }

    /// The original's call pushes its return address, over whatever the copy has kept there.
    pub fn push_original(&mut self) {
        self.move_stack(Side::Original, -8);
        self.pushed = self.pushed.max(Some(self.stack(Side::Original)));
        self.words.clear();
        self.has_borrowed_word = false;
    }

    /// Whether the copy has put this return address where the original's call would.
    pub fn has_pushed(&self, address: u64) -> bool {
        self.keeps_below(Value::constant(address))
    }

    /// Whether the copy has put this in the word below the original's stack pointer.
    pub fn keeps_below(&self, value: Value) -> bool {
        self.words.contains(&(self.stack(Side::Original) - 8, value))
    }

    /// Takes note if the copy has made up for a push.
    pub fn settle_push(&mut self) {
        if let Some(address) = self.unpushed.filter(|&address| self.has_pushed(address)) {
            self.push_original();
            self.inlined.push(address);
            self.unpushed = None;
        }
    }

    /// The original transfers control.
    pub fn jump_original(&mut self, to: Value) {
        (self.original, self.has_progressed, self.has_jumped, self.last_branch) = (to, true, true, None);
        self.readable = None;
    }

    /// The original goes on to its next instruction.
    pub fn pass_original(&mut self, next: u64) {
        (self.original, self.has_progressed, self.last_branch) = (Value::constant(next), true, None);
        self.readable = None;
    }
}
