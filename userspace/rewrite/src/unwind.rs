//! `.eh_frame` and its search table for a fragment.
//!
//! Each run of code from one function gets one entry, whose rows are the original's.

use gimli::write::{
    Address, CallFrameInstruction as Op, CommonInformationEntry, EhFrame, EndianVec, Expression, FrameDescriptionEntry,
    FrameTable, Writer,
};
use gimli::{Encoding, EndianSlice, Format, LittleEndian, Operation, Register, constants as dw};
use reopt_image::{Cfa, Frame, RETURN_ADDRESS, RSP, Row, Rule};

use crate::EmitError;
use crate::exceptions::Stubs;
use crate::fragment::{Fragment, Span};
use crate::relocation::{Field, Width};

const ENCODING: Encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 1 };
/// Entries take far more memory before they are encoded than after.
const ENTRIES_AT_ONCE: usize = 4096;
/// rax, rdx, rcx, rsi and rdi, which probes borrow without telling the unwinder.
const BORROWED: [u16; 5] = [0, 1, 2, 4, 5];
const OBJECT_NAME: &[u8; 8] = b"[reopt]\0";
/// How far these lie before a fragment's search table.
pub(crate) const NAME_BEFORE: i32 = OBJECT_NAME.len() as i32;
pub(crate) const PROGRAM_HEADERS_BEFORE: i32 = 2 * 56 + NAME_BEFORE;

/// Whether the frame's rows stay true at another address and inside probes.
pub(crate) fn can_move(frame: &Frame) -> bool {
    let stable = |register: u16| !BORROWED.contains(&register) && register != RSP && register != RETURN_ADDRESS;
    let stable_expression = |bytes: &[u8]| {
        let mut operations = gimli::Expression(EndianSlice::new(bytes, LittleEndian)).operations(ENCODING);
        std::iter::from_fn(|| operations.next().transpose()).all(|operation| match operation {
            Ok(Operation::RegisterOffset { register, .. } | Operation::Register { register }) => stable(register.0),
            Ok(Operation::Address { .. }) | Err(_) => false,
            Ok(_) => true,
        })
    };
    let movable = |row: &Row| {
        let cfa = match &row.cfa {
            Cfa::Register { register, .. } => *register == RSP || stable(*register),
            Cfa::Expression(bytes) => stable_expression(bytes),
        };
        cfa && row.saved.iter().all(|(_, rule)| match rule {
            Rule::Register(register) => stable(*register),
            Rule::Expression(bytes) | Rule::ValExpression(bytes) => stable_expression(bytes),
            _ => true,
        })
    };
    !frame.is_signal_trampoline && frame.rows.iter().all(|(_, row)| movable(row))
}

/// For code and exception tables, which move with the section. A personality routine can be out of reach.
const RELATIVE: dw::DwEhPe = dw::DwEhPe(dw::DW_EH_PE_pcrel.0 | dw::DW_EH_PE_sdata4.0);

/// A section being written, with the offset, value and width of each address in it. They are filled in at the end.
struct Section(EndianVec<LittleEndian>, Vec<(usize, u64, Width)>);

impl Writer for Section {
    type Endian = LittleEndian;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn write(&mut self, bytes: &[u8]) -> gimli::write::Result<()> {
        self.0.write(bytes)
    }

    fn write_at(&mut self, offset: usize, bytes: &[u8]) -> gimli::write::Result<()> {
        self.0.write_at(offset, bytes)
    }

    fn write_eh_pointer(&mut self, address: Address, encoding: dw::DwEhPe, _: u8) -> gimli::write::Result<()> {
        let Address::Constant(value) = address else { return Err(gimli::write::Error::InvalidAddress) };
        let width = if encoding == RELATIVE { Width::Signed32 } else { Width::Whole64 };
        self.1.push((self.0.len(), value, width));
        self.0.write(&[0; 8][..width.bytes()])
    }
}

/// The fragment's unwind data for address `at`, and the address of its search table.
pub(crate) fn emit(fragment: &Fragment, at: u64, note: &mut dyn FnMut(Field)) -> Result<(Vec<u8>, u64), EmitError> {
    let (mut bytes, mut table, mut starts) = (Vec::new(), FrameTable::default(), Vec::new());
    let mut section = EhFrame(Section(EndianVec::new(LittleEndian), Vec::new()));
    let spans: Vec<(&Span, u32)> = fragment.extents().filter(|(span, end)| span.offset < *end).collect();
    let stubs = Stubs::of(fragment);
    for run in spans.chunk_by(|a, b| a.0.frame == b.0.frame) {
        let frame = &fragment.frames[run[0].0.frame as usize];
        let (start, end) = (run[0].0.offset, run[run.len() - 1].1);
        starts.push(fragment.base + u64::from(start));
        let mut entry = FrameDescriptionEntry::new(Address::Constant(fragment.base + u64::from(start)), end - start);
        add_rows(&mut entry, frame, run);
        if let Some(handlers) = &frame.handlers {
            let table = at + bytes.len() as u64;
            entry.lsda = Some(Address::Constant(table));
            bytes.extend(stubs.table(table, handlers, run, note)?);
        }
        let common = table.add_cie(common_entry(frame));
        table.add_fde(common, entry);
        if table.fde_count() == ENTRIES_AT_ONCE {
            std::mem::take(&mut table).write_eh_frame(&mut section)?;
        }
    }
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    let section_at = at + bytes.len() as u64;
    table.write_eh_frame(&mut section)?;
    let (mut section, addresses) = (section.0.0.into_vec(), section.0.1);
    for (offset, to, width) in addresses {
        let at = section_at + offset as u64;
        let from = if width == Width::Signed32 { at } else { 0 };
        width.store(to.wrapping_sub(from), &mut section[offset..]).ok_or(EmitError::OutOfReach(to))?;
        note(Field { at, width, to, from });
    }
    bytes.extend(&section);
    bytes.extend([0; 8]);
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    describe_object(&mut bytes, at, fragment, 12 + 8 * starts.len() as u64, note);

    let header_at = at + bytes.len() as u64;
    let relative = |address: u64, from: u64| {
        let distance = i32::try_from(address.wrapping_sub(from) as i64);
        distance.map(i32::to_le_bytes).map_err(|_| EmitError::OutOfReach(address))
    };
    let word = dw::DW_EH_PE_sdata4.0;
    bytes.extend([1, dw::DW_EH_PE_pcrel.0 | word, dw::DW_EH_PE_udata4.0, dw::DW_EH_PE_datarel.0 | word]);
    bytes.extend(relative(section_at, header_at + 4)?);
    bytes.extend((starts.len() as u32).to_le_bytes());
    for (start, offset) in starts.into_iter().zip(entry_offsets(&section)) {
        note(Field { at: at + bytes.len() as u64, width: Width::Signed32, to: start, from: header_at });
        bytes.extend(relative(start, header_at)?);
        bytes.extend(relative(section_at + offset as u64, header_at)?);
    }
    Ok((bytes, header_at))
}

/// What `dl_iterate_phdr` shows of a fragment: two program headers and a name, which end where the search table starts.
fn describe_object(bytes: &mut Vec<u8>, at: u64, fragment: &Fragment, table_len: u64, note: &mut dyn FnMut(Field)) {
    const LOAD_READ_EXECUTE: u64 = 5 << 32 | 1;
    const EH_FRAME_READ: u64 = 4 << 32 | 0x6474_e550;
    let table = at + bytes.len() as u64 + PROGRAM_HEADERS_BEFORE as u64;
    for (kind, start, len) in
        [(LOAD_READ_EXECUTE, fragment.base, fragment.code_len.into()), (EH_FRAME_READ, table, table_len)]
    {
        [16, 24].into_iter().for_each(|offset| note(Field::absolute(at + bytes.len() as u64 + offset, start)));
        bytes.extend([kind, 0, start, start, len, len, 1].map(u64::to_le_bytes).as_flattened());
    }
    bytes.extend(OBJECT_NAME);
}

/// The offset of each frame description entry. Common entries, among them, have a zero after their length.
fn entry_offsets(section: &[u8]) -> impl Iterator<Item = usize> + '_ {
    let word = |at: usize| Some(u32::from_le_bytes(*section.get(at..)?.first_chunk()?));
    std::iter::successors(Some(0), move |&at| Some(at + 4 + word(at)? as usize))
        .filter(move |&at| word(at + 4).is_some_and(|id| id != 0))
}

fn common_entry(frame: &Frame) -> CommonInformationEntry {
    let mut entry = CommonInformationEntry::new(ENCODING, 1, -1, Register(RETURN_ADDRESS));
    entry.personality = frame.personality.map(|personality| {
        let encoding = if personality.indirect { dw::DW_EH_PE_indirect } else { dw::DW_EH_PE_absptr };
        (encoding, Address::Constant(personality.address))
    });
    entry.fde_address_encoding = RELATIVE;
    entry.lsda_encoding = frame.handlers.as_ref().map(|_| RELATIVE);
    entry.add_instruction(Op::Cfa(Register(RSP), 8));
    entry.add_instruction(Op::Offset(Register(RETURN_ADDRESS), -8));
    entry
}

fn add_rows(entry: &mut FrameDescriptionEntry, frame: &Frame, run: &[(&Span, u32)]) {
    let initial = Row::at_entry();
    let mut current = (&initial, 0);
    for &(span, end) in run {
        let stack = span.stack().into();
        let (covered, first) = (span.originals(end), frame.row_index(span.original));
        let later = frame.rows[first + 1..].iter().take_while(|(from, _)| *from < covered.end);
        for (from, row) in [&frame.rows[first]].into_iter().chain(later) {
            let offset = span.offset - run[0].0.offset + from.saturating_sub(covered.start) as u32;
            if !std::ptr::eq(current.0, &**row) || current.1 != stack {
                change_row(current, (row, stack), |operation| entry.add_instruction(offset, operation));
                current = (row, stack);
            }
        }
    }
}

fn change_row((old, old_stack): (&Row, i32), (new, new_stack): (&Row, i32), mut add: impl FnMut(Op)) {
    let expression = |bytes: &[u8]| Expression::raw(bytes.to_vec());
    let cfa = |row: &Row, stack: i32| match row.cfa {
        Cfa::Register { register: RSP, offset } => Cfa::Register { register: RSP, offset: offset + stack },
        ref other => other.clone(),
    };
    match (cfa(old, old_stack), cfa(new, new_stack)) {
        (before, after) if before == after => {}
        (Cfa::Register { register: before, .. }, Cfa::Register { register, offset }) if before == register => {
            add(Op::CfaOffset(offset));
        }
        (_, Cfa::Register { register, offset }) => add(Op::Cfa(Register(register), offset)),
        (_, Cfa::Expression(bytes)) => add(Op::CfaExpression(expression(&bytes))),
    }
    for &(register, _) in old.saved.iter().filter(|(register, _)| new.saved.iter().all(|(kept, _)| kept != register)) {
        add(if register == RETURN_ADDRESS {
            Op::SameValue(Register(register))
        } else {
            Op::Restore(Register(register))
        });
    }
    for (register, rule) in new.saved.iter().filter(|saved| !old.saved.contains(saved)) {
        let register = Register(*register);
        add(match rule {
            Rule::Undefined => Op::Undefined(register),
            Rule::Offset(offset) => Op::Offset(register, *offset),
            Rule::ValOffset(offset) => Op::ValOffset(register, *offset),
            Rule::Register(other) => Op::Register(register, Register(*other)),
            Rule::Expression(bytes) => Op::Expression(register, expression(bytes)),
            Rule::ValExpression(bytes) => Op::ValExpression(register, expression(bytes)),
        });
    }
    if old.args_size != new.args_size {
        add(Op::ArgsSize(new.args_size));
    }
}
