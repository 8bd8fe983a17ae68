//! `.eh_frame`: where functions are, and how to unwind from each of their instructions.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Pointer, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow,
};
use rustc_hash::FxHashSet;

use crate::lsda::Handlers;
use crate::{Image, ImageError, Svma};

/// DWARF register numbers.
pub const RBP: u16 = 6;
pub const RSP: u16 = 7;
pub const RETURN_ADDRESS: u16 = 16;

pub(crate) type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// How to compute the canonical frame address: the stack pointer before the call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cfa {
    Register { register: u16, offset: i32 },
    Expression(Box<[u8]>),
}

/// Where the caller's value of a register is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    Undefined,
    Offset(i32),
    ValOffset(i32),
    Register(u16),
    Expression(Box<[u8]>),
    ValExpression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Row {
    pub cfa: Cfa,
    /// By register number. A register that is not listed still holds the caller's value.
    pub saved: Vec<(u16, Rule)>,
    pub args_size: u32,
}

impl Row {
    /// The row at a function's first instruction.
    pub fn at_entry() -> Self {
        let cfa = Cfa::Register { register: RSP, offset: 8 };
        Self { cfa, saved: vec![(RETURN_ADDRESS, Rule::Offset(-8))], args_size: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Personality {
    pub address: u64,
    /// `address` holds a pointer to the routine.
    pub indirect: bool,
}

/// One function's unwind data, at loaded addresses.
#[derive(Clone, Debug)]
pub struct Frame {
    pub range: Range<u64>,
    /// Each row with the address from which it holds, in order. The first is at `range.start`.
    pub rows: Vec<(u64, Arc<Row>)>,
    pub personality: Option<Personality>,
    pub handlers: Option<Handlers>,
    pub is_signal_trampoline: bool,
}

impl Frame {
    /// The frame of a function that never moves the stack pointer.
    pub fn leaf(range: Range<u64>) -> Self {
        let rows = vec![(range.start, Arc::new(Row::at_entry()))];
        Self { range, rows, personality: None, handlers: None, is_signal_trampoline: false }
    }

    pub fn row_index(&self, at: u64) -> usize {
        self.rows.partition_point(|(start, _)| *start <= at).saturating_sub(1)
    }

    pub fn row_at(&self, at: u64) -> &Arc<Row> {
        &self.rows[self.row_index(at)].1
    }
}

pub(crate) struct FrameIndex {
    bytes: Vec<u8>,
    bases: BaseAddresses,
    /// Each function's start and the offset of its entry in `bytes`, by address.
    entries: Vec<(Svma, usize)>,
    /// Most functions share their rows with many others.
    rows: Mutex<FxHashSet<Arc<Row>>>,
}

impl FrameIndex {
    pub(crate) fn load(image: &Image, header: Option<Range<Svma>>) -> Option<Self> {
        let listed = header.and_then(|header| search_table(image, header));
        let section = image.section(".eh_frame");
        let start = listed.as_ref().map(|(start, _)| *start).or(section.as_ref().map(|s| s.start))?;
        let len = section.filter(|s| s.start == start).map_or(u64::MAX, |s| s.end.0 - s.start.0);
        let mut index = Self {
            bytes: image.read(start, len)?,
            bases: BaseAddresses::default().set_eh_frame(start.0),
            entries: Vec::new(),
            rows: Mutex::default(),
        };
        index.entries = listed.map_or_else(|| index.scan(), |(_, entries)| entries);
        index.entries.sort_unstable();
        Some(index)
    }

    fn section(&self) -> EhFrame<Slice<'_>> {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(8);
        section
    }

    /// Lists the entries of a file that has no search table, such as a static program.
    fn scan(&self) -> Vec<(Svma, usize)> {
        let section = self.section();
        let (mut entries, mut found) = (section.entries(&self.bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
            {
                found.push((Svma(entry.initial_address()), entry.offset()));
            }
        }
        found
    }

    pub(crate) fn starts(&self) -> impl Iterator<Item = Svma> + '_ {
        self.entries.iter().map(|(start, _)| *start)
    }

    fn entry(&self, at: Svma) -> Option<FrameDescriptionEntry<Slice<'_>>> {
        let (_, offset) = self.entries[..self.entries.partition_point(|(start, _)| *start <= at)].last()?;
        let entry = self.section().fde_from_offset(&self.bases, EhFrameOffset(*offset), EhFrame::cie_from_offset);
        entry.ok().filter(|entry| entry.contains(at.0))
    }

    pub(crate) fn function_at(&self, at: Svma) -> Option<Range<Svma>> {
        self.entry(at).map(|entry| Svma(entry.initial_address())..Svma(entry.end_address()))
    }

    pub(crate) fn frame(&self, image: &Image, at: Svma, bias: u64) -> Result<Frame, ImageError> {
        let entry = self.entry(at).ok_or(ImageError::Unsupported("no unwind entry"))?;
        let range = Svma(entry.initial_address()).loaded(bias)..Svma(entry.end_address()).loaded(bias);
        if entry.cie().return_address_register().0 != RETURN_ADDRESS || range.is_empty() || range.end >> 47 != 0 {
            return Err(ImageError::Unsupported("unusual unwind entry"));
        }
        let section = self.section();
        let mut context = UnwindContext::new();
        let mut table = entry.rows(&section, &self.bases, &mut context)?;
        let mut known = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        let mut rows = Vec::new();
        while let Some(row) = table.next_row()? {
            if row.start_address() < row.end_address().min(entry.end_address()) {
                let start = Svma(row.start_address()).loaded(bias);
                let row = convert(row, &section)?;
                let shared = known.get(&row).cloned().unwrap_or_else(|| {
                    let shared = Arc::new(row);
                    known.insert(shared.clone());
                    shared
                });
                rows.push((start, shared));
            }
        }
        if rows.first().is_none_or(|(start, _)| *start != range.start) {
            return Err(ImageError::Unsupported("unwind entry without rows"));
        }
        let personality = entry.personality().map(|pointer| Personality {
            address: Svma(pointer.pointer()).loaded(bias),
            indirect: matches!(pointer, Pointer::Indirect(_)),
        });
        let handlers = match entry.lsda().map(Pointer::direct).transpose()? {
            None | Some(0) => None,
            Some(table) => Some(Handlers::parse(image, Svma(table), &range, bias)?),
        };
        Ok(Frame { range, rows, personality, handlers, is_signal_trampoline: entry.is_signal_trampoline() })
    }
}

/// The start of `.eh_frame` and its entries, from `.eh_frame_hdr`.
fn search_table(image: &Image, header: Range<Svma>) -> Option<(Svma, Vec<(Svma, usize)>)> {
    let bytes = image.read(header.start, header.end.0 - header.start.0)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.start.0);
    let parsed = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8).ok()?;
    let section = parsed.eh_frame_ptr().direct().ok()?;
    let table = parsed.table()?;
    let (mut listed, mut entries) = (table.iter(&bases), Vec::new());
    while let Some((start, entry)) = listed.next().ok()? {
        entries.push((Svma(start.pointer()), entry.pointer().checked_sub(section)? as usize));
    }
    Some((Svma(section), entries))
}

fn convert(row: &UnwindTableRow<usize>, section: &EhFrame<Slice>) -> Result<Row, ImageError> {
    // Probes add to these offsets, so they stay far from overflow.
    let small = |offset: i64| match offset.unsigned_abs() < 1 << 30 {
        true => Ok(offset as i32),
        false => Err(ImageError::Unsupported("stack frame too large")),
    };
    let bytes = |expression: &gimli::UnwindExpression<usize>| expression.get(section).map(|e| e.0.slice().into());
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Cfa::Register { register: register.0, offset: small(*offset)? }
        }
        CfaRule::Expression(expression) => Cfa::Expression(bytes(expression)?),
    };
    let mut saved = Vec::new();
    for (register, rule) in row.registers() {
        let rule = match rule {
            RegisterRule::SameValue => continue,
            RegisterRule::Undefined => Rule::Undefined,
            RegisterRule::Offset(offset) => Rule::Offset(small(*offset)?),
            RegisterRule::ValOffset(offset) => Rule::ValOffset(small(*offset)?),
            RegisterRule::Register(other) => Rule::Register(other.0),
            RegisterRule::Expression(expression) => Rule::Expression(bytes(expression)?),
            RegisterRule::ValExpression(expression) => Rule::ValExpression(bytes(expression)?),
            _ => return Err(ImageError::Unsupported("unusual unwind rule")),
        };
        saved.push((register.0, rule));
    }
    saved.sort_unstable_by_key(|(register, _)| *register);
    Ok(Row { cfa, saved, args_size: small(row.saved_args_size().min(1 << 31) as i64)? as u32 })
}
