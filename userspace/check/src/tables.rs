//! Reads the emitted unwind and exception tables as an unwinder would: from the search table on.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, LittleEndian, Pointer, Reader,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow, constants as dw,
};
use reopt_image::{CallSite, Cfa, Personality, RETURN_ADDRESS, Row, Rule, Types};
use rustc_hash::FxHashMap;

use crate::{Candidate, Flaw};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

pub(crate) struct ExceptionTable<'a> {
    at: u64,
    /// From its start to the end of all tables.
    bytes: &'a [u8],
    /// The encoding of the type table, and the offset of its base in `bytes`.
    types: Option<(u8, usize)>,
    pub call_sites: Vec<CallSite>,
    /// Nothing says where these end.
    pub actions: &'a [u8],
}

impl ExceptionTable<'_> {
    /// Whether a personality routine would find these types in it.
    pub fn has_types(&self, expected: Option<&Types>) -> bool {
        let (Some((encoding, base)), Some(expected)) = (self.types, expected) else {
            return self.types.is_none() && expected.is_none();
        };
        let entry = |index: usize| {
            let format = dw::DwEhPe(encoding).format();
            let is_short = matches!(format, dw::DW_EH_PE_udata4 | dw::DW_EH_PE_sdata4);
            let offset = base.checked_sub(index * if is_short { 4 } else { 8 })?;
            let mut input = Slice::new(self.bytes.get(offset..)?, LittleEndian);
            let value = match format {
                dw::DW_EH_PE_udata4 => input.read_u32().ok()?.into(),
                dw::DW_EH_PE_sdata4 => i64::from(input.read_i32().ok()?) as u64,
                _ => input.read_u64().ok()?,
            };
            match dw::DwEhPe(encoding).application() {
                dw::DW_EH_PE_pcrel if value != 0 => Some(value.wrapping_add(self.at + offset as u64)),
                dw::DW_EH_PE_pcrel | dw::DW_EH_PE_absptr => Some(value),
                _ => None,
            }
        };
        encoding == expected.encoding
            && self.bytes.get(base..).is_some_and(|lists| lists.starts_with(&expected.lists))
            && (1..).zip(&expected.entries).all(|(index, &address)| entry(index) == Some(address))
    }
}

pub(crate) struct Entry<'a> {
    pub range: Range<u64>,
    pub personality: Option<Personality>,
    pub exceptions: Option<ExceptionTable<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub from: u64,
    pub row: u32,
    pub entry: u32,
}

#[derive(Default)]
pub(crate) struct Tables<'a> {
    /// The candidate's address and code, for its landing stubs.
    pub code: (u64, &'a [u8]),
    pub entries: Vec<Entry<'a>>,
    /// Each different row once.
    pub rows: Vec<Row>,
    /// By address.
    pub placed: Vec<Placed>,
}

impl<'a> Tables<'a> {
    pub fn parse(candidate: &'a Candidate) -> Result<Self, Flaw> {
        if candidate.code_len == 0 {
            return Ok(Self::default());
        }
        Self::try_parse(candidate).ok_or(Flaw::Tables)
    }

    fn try_parse(candidate: &'a Candidate) -> Option<Self> {
        let from = |at: u64| candidate.tables.get(at.checked_sub(candidate.tables_at)? as usize..);
        let bases = BaseAddresses::default().set_eh_frame_hdr(candidate.eh_frame_hdr);
        let header = from(candidate.eh_frame_hdr)?;
        // libgcc searches only an aligned table of this encoding.
        (candidate.eh_frame_hdr.is_multiple_of(4) && *header.get(3)? == dw::DW_EH_PE_datarel.0 | dw::DW_EH_PE_sdata4.0)
            .then_some(())?;
        let header = EhFrameHdr::new(header, LittleEndian).parse(&bases, 8).ok()?;
        let section_at = header.eh_frame_ptr().direct().ok()?;
        let (mut section, bases) = (EhFrame::new(from(section_at)?, LittleEndian), bases.set_eh_frame(section_at));
        section.set_address_size(8);
        // Some unwinders read the section from its start.
        section.cie_from_offset(&bases, EhFrameOffset(0)).ok()?;

        let (mut tables, mut context, mut numbers) = (Self::default(), UnwindContext::new(), FxHashMap::default());
        tables.code = (candidate.base, candidate.bytes.get(..candidate.code_len as usize)?);
        let (search, mut scratch) = (header.table()?, Row::at_entry());
        let mut listed = search.iter(&bases);
        while let Some((start, pointer)) = listed.next().ok()? {
            let offset = EhFrameOffset(pointer.direct().ok()?.checked_sub(section_at)? as usize);
            let entry = section.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
            let range = entry.initial_address()..entry.initial_address().checked_add(entry.len())?;
            let is_in_order = tables.entries.last().is_none_or(|last| last.range.end <= range.start);
            let is_plain = !entry.is_signal_trampoline() && entry.cie().return_address_register().0 == RETURN_ADDRESS;
            (is_in_order && is_plain && start == Pointer::Direct(range.start)).then_some(())?;
            let mut rows = entry.rows(&section, &bases, &mut context).ok()?;
            while let Some(row) = rows.next_row().ok()? {
                if row.start_address() < row.end_address().min(range.end) {
                    convert(row, &section, &mut scratch)?;
                    let number = numbers.get(&scratch).copied().unwrap_or_else(|| {
                        numbers.insert(scratch.clone(), tables.rows.len());
                        tables.rows.push(scratch.clone());
                        tables.rows.len() - 1
                    });
                    let (number, entry) = (number.try_into().ok()?, tables.entries.len().try_into().ok()?);
                    tables.placed.push(Placed { from: row.start_address(), row: number, entry });
                }
            }
            let exceptions = match entry.lsda() {
                Some(pointer) => {
                    let at = pointer.direct().ok()?;
                    Some(exception_table(from(at)?, at, range.start)?)
                }
                None => None,
            };
            let personality = entry
                .personality()
                .map(|to| Personality { address: to.pointer(), indirect: matches!(to, Pointer::Indirect(_)) });
            tables.entries.push(Entry { range, personality, exceptions });
        }
        Some(tables)
    }
}

fn convert(row: &UnwindTableRow<usize>, section: &EhFrame<Slice>, into: &mut Row) -> Option<()> {
    let bytes = |expression: &UnwindExpression<usize>| Some(expression.get(section).ok()?.0.slice().into());
    let narrow = |offset: &i64| i32::try_from(*offset).ok();
    into.cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Cfa::Register { register: register.0, offset: narrow(offset)? }
        }
        CfaRule::Expression(expression) => Cfa::Expression(bytes(expression)?),
    };
    into.args_size = row.saved_args_size().try_into().ok()?;
    into.saved.clear();
    for (register, rule) in row.registers().filter(|(_, rule)| !matches!(rule, RegisterRule::SameValue)) {
        let rule = match rule {
            RegisterRule::Undefined => Rule::Undefined,
            RegisterRule::Offset(offset) => Rule::Offset(narrow(offset)?),
            RegisterRule::ValOffset(offset) => Rule::ValOffset(narrow(offset)?),
            RegisterRule::Register(other) => Rule::Register(other.0),
            RegisterRule::Expression(expression) => Rule::Expression(bytes(expression)?),
            RegisterRule::ValExpression(expression) => Rule::ValExpression(bytes(expression)?),
            _ => return None,
        };
        into.saved.push((register.0, rule));
    }
    into.saved.sort_unstable_by_key(|(register, _)| *register);
    Some(())
}

fn exception_table(bytes: &[u8], at: u64, function: u64) -> Option<ExceptionTable<'_>> {
    let mut input = Slice::new(bytes, LittleEndian);
    // Not every runtime understands an explicit base for landing pads.
    (input.read_u8().ok()? == dw::DW_EH_PE_omit.0).then_some(())?;
    let types = match dw::DwEhPe(input.read_u8().ok()?) {
        dw::DW_EH_PE_omit => None,
        encoding => {
            let offset = usize::try_from(input.read_uleb128().ok()?).ok()?;
            Some((encoding.0, (bytes.len() - input.len()).checked_add(offset)?))
        }
    };
    (input.read_u8().ok()? == dw::DW_EH_PE_uleb128.0).then_some(())?;
    let len = input.read_uleb128().ok()?;
    let (mut table, mut call_sites) = (input.split(len as usize).ok()?, Vec::<CallSite>::new());
    while !table.is_empty() {
        let mut number = || table.read_uleb128().ok();
        let start = function.checked_add(number()?)?;
        let range = start..start.checked_add(number()?)?;
        call_sites.last().is_none_or(|last| last.range.end <= start).then_some(())?;
        call_sites.push(CallSite { range, landing_offset: number()?, action: number()? });
    }
    Some(ExceptionTable { at, bytes, types, call_sites, actions: input.slice() })
}
