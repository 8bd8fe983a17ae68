//! Compares what an unwinder learns at an address of the copy with what it learns at the original's.

use gimli::{Encoding, EndianSlice, Expression, Format, LittleEndian, Operation};
use reopt_image::{CallSite, Cfa, Frame, RSP, Row, Rule};

use crate::Flaw;
use crate::effects::{Places, REGISTERS, STACK_POINTER};
use crate::original::seek;
use crate::tables::{Entry, Placed, Tables};

/// The encoding of each register, by its DWARF number. The instruction pointer follows the general registers.
const ENCODINGS: [u32; 17] = [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15, 16];
const INSTRUCTION_POINTER: Places = 1 << 16;
/// rbx, rbp and r12 to r15, which a landing pad in a caller expects to get back.
const CALLEE_SAVED: Places = 0xf028;

/// How the copy's state differs from the original's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Skew {
    /// How much lower its stack pointer is.
    pub depth: i64,
    pub registers: Places,
    /// Those of them that the original has left alone.
    pub borrowed: Places,
}

pub(crate) struct Unwind<'a> {
    tables: Tables<'a>,
    cursor: usize,
    original_cursor: usize,
    /// The last pairs that were found equal.
    equal_rows: Option<(usize, *const Row, Skew)>,
    equal_entries: Option<(usize, *const Frame)>,
}

impl<'a> Unwind<'a> {
    pub fn new(tables: Tables<'a>) -> Self {
        Self { tables, cursor: 0, original_cursor: 0, equal_rows: None, equal_entries: None }
    }

    fn placed(&mut self, at: u64) -> Option<Placed> {
        let placed = self.tables.placed[seek(&self.tables.placed, &mut self.cursor, at, |placed| placed.from)?];
        self.tables.entries[placed.entry as usize].range.contains(&at).then_some(placed)
    }

    pub fn compare(&mut self, at: u64, frame: &Frame, original: u64, skew: Skew) -> Result<(), Flaw> {
        let placed = self.placed(at).ok_or(Flaw::Row(original))?;
        let index = seek(&frame.rows, &mut self.original_cursor, original, |(from, _)| *from);
        let expected: &Row = &frame.rows[index.ok_or(Flaw::Row(original))?].1;
        let rows = Some((placed.row as usize, std::ptr::from_ref(expected), skew));
        if rows != self.equal_rows && !row_matches(&self.tables.rows[placed.row as usize], expected, skew) {
            return Err(Flaw::Row(original));
        }
        self.equal_rows = rows;

        let (entry, entries) =
            (&self.tables.entries[placed.entry as usize], Some((placed.entry as usize, std::ptr::from_ref(frame))));
        if entries != self.equal_entries && !entry_matches(entry, frame) {
            return Err(Flaw::Handler(original));
        }
        self.equal_entries = entries;
        let (Some(ours), Some(theirs)) = (&entry.exceptions, &frame.handlers) else { return Ok(()) };
        let is_same = match (
            handler(&ours.call_sites, entry.range.start, at),
            handler(&theirs.call_sites, theirs.landing_base, original),
        ) {
            // A landing pad starts with the stack pointer of the instruction that threw.
            (Some((Some(stub), action)), Some((Some(pad), expected))) => {
                action == expected && self.landing(stub) == Some((skew.depth, pad))
            }
            (ours, theirs) => ours == theirs,
        };
        is_same.then_some(()).ok_or(Flaw::Handler(original))
    }

    /// How much a landing stub adds to the stack pointer, and where it then jumps. It may do nothing else.
    fn landing(&self, stub: u64) -> Option<(i64, u64)> {
        let (base, code) = self.tables.code;
        let (added, rest) = match *code.get(usize::try_from(stub.checked_sub(base)?).ok()?..)? {
            // lea rsp, [rsp + added]
            [0x48, 0x8d, 0x64, 0x24, added, ref rest @ ..] => (i64::from(added as i8), rest),
            [0x48, 0x8d, 0xa4, 0x24, a, b, c, d, ref rest @ ..] => (i32::from_le_bytes([a, b, c, d]).into(), rest),
            ref rest => (0, rest),
        };
        let [0xe9, a, b, c, d, ref after @ ..] = *rest else { return None };
        let next = base + (code.len() - after.len()) as u64;
        Some((added, next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())))
    }

    /// For a routine of our own that has pushed `depth` bytes and handles no exception.
    pub fn compare_with_leaf(&mut self, at: u64, depth: i64) -> Result<(), Flaw> {
        let placed = self.placed(at).ok_or(Flaw::Lookup)?;
        let fits =
            row_matches(&self.tables.rows[placed.row as usize], &Row::at_entry(), Skew { depth, ..Skew::default() });
        (fits && self.tables.entries[placed.entry as usize].personality.is_none()).then_some(()).ok_or(Flaw::Lookup)
    }
}

fn row_matches(ours: &Row, theirs: &Row, skew: Skew) -> bool {
    let same_cfa = match (&ours.cfa, &theirs.cfa) {
        (Cfa::Register { register: RSP, offset: ours }, Cfa::Register { register: RSP, offset: theirs }) => {
            i64::from(*ours) == i64::from(*theirs) + skew.depth
        }
        (ours, theirs) => ours == theirs,
    };
    let differing = skew.registers & REGISTERS | INSTRUCTION_POINTER | if skew.depth == 0 { 0 } else { STACK_POINTER };
    let kept = theirs.saved.iter().fold(CALLEE_SAVED, |kept, (register, _)| kept & !place(*register));
    let is_readable = inputs(theirs) & differing == 0 && kept & skew.borrowed == 0;
    same_cfa && ours.saved == theirs.saved && ours.args_size == theirs.args_size && is_readable
}

fn place(register: u16) -> Places {
    ENCODINGS.get(usize::from(register)).map_or(0, |encoding| 1 << encoding)
}

/// The registers that unwinding by this row reads, apart from a stack pointer that the frame address counts from.
fn inputs(row: &Row) -> Places {
    let in_expression = |bytes: &[u8]| {
        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 1 };
        let (mut operations, mut places) = (Expression(EndianSlice::new(bytes, LittleEndian)).operations(encoding), 0);
        loop {
            match operations.next() {
                Ok(Some(Operation::Register { register } | Operation::RegisterOffset { register, .. })) => {
                    places |= place(register.0);
                }
                Ok(Some(_)) => {}
                Ok(None) => return places,
                Err(_) => return Places::MAX,
            }
        }
    };
    let mut places = match &row.cfa {
        Cfa::Register { register, .. } => place(*register) & !STACK_POINTER,
        Cfa::Expression(bytes) => in_expression(bytes),
    };
    for (_, rule) in &row.saved {
        places |= match rule {
            Rule::Register(other) => place(*other),
            Rule::Expression(bytes) | Rule::ValExpression(bytes) => in_expression(bytes),
            Rule::Undefined | Rule::Offset(_) | Rule::ValOffset(_) => 0,
        };
    }
    places
}

fn entry_matches(entry: &Entry, frame: &Frame) -> bool {
    let same_table = match (&entry.exceptions, &frame.handlers) {
        (Some(ours), Some(theirs)) => {
            ours.has_types(theirs.types.as_ref()) && ours.actions.starts_with(&theirs.actions)
        }
        (ours, theirs) => ours.is_none() && theirs.is_none(),
    };
    same_table && entry.personality == frame.personality && !frame.is_signal_trampoline
}

/// The landing pad, if any, and the action. `None` ends the program.
fn handler(sites: &[CallSite], landing_base: u64, at: u64) -> Option<(Option<u64>, u64)> {
    let site = sites.get(sites.partition_point(|site| site.range.end <= at)).filter(|site| site.range.contains(&at))?;
    Some(((site.landing_offset != 0).then(|| landing_base.wrapping_add(site.landing_offset)), site.action))
}
