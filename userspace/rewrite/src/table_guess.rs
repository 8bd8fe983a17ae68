//! Guessing where a function's indirect jumps go, from the constant data that it refers to.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::Program;

const MAX_TABLE_BYTES: u64 = 64 << 10;
/// A table may have this many entries in a row that lead elsewhere, such as to the function's `.cold` part.
const MAX_STRAYS: usize = 64;

/// The address that the instruction might be using as a table.
pub(crate) fn reference(instruction: &Instruction) -> Option<u64> {
    match (instruction.mnemonic(), instruction.memory_base(), instruction.memory_index_scale()) {
        (Mnemonic::Lea, Register::RIP, _) => Some(instruction.ip_rel_memory_address()),
        (_, Register::None, 8) => Some(instruction.memory_displacement64()),
        (Mnemonic::Mov, ..) if instruction.op0_kind() == OpKind::Register => {
            instruction.try_immediate(1).ok().filter(|&value| (1 << 22..1 << 31).contains(&value))
        }
        _ => None,
    }
}

/// The addresses in `function` that the data names, read as whole pointers or as offsets from its start.
pub(crate) fn targets(program: &mut dyn Program, table: Range<u64>, function: &Range<u64>) -> Vec<u64> {
    if function.contains(&table.start) {
        return vec![table.start];
    }
    let mut read = |len: u64| {
        let bytes = program.constant(table.start, len.min(table.end - table.start) as usize).unwrap_or_default();
        let pointers = bytes.as_chunks().0.iter().map(|entry| u64::from_le_bytes(*entry));
        let offsets = bytes.as_chunks().0.iter().map(|entry| i32::from_le_bytes(*entry));
        let mut found = leading_run(pointers, function);
        found.extend(leading_run(offsets.map(|offset| table.start.wrapping_add_signed(offset.into())), function));
        found
    };
    if read(MAX_STRAYS as u64 * 8).is_empty() { Vec::new() } else { read(MAX_TABLE_BYTES) }
}

fn leading_run(entries: impl Iterator<Item = u64>, function: &Range<u64>) -> Vec<u64> {
    let (mut found, mut strays) = (Vec::new(), 0);
    for entry in entries {
        if function.contains(&entry) {
            found.push(entry);
            strays = 0;
        } else {
            strays += 1;
            if strays > MAX_STRAYS || entry.abs_diff(function.start) > 1 << 28 {
                break;
            }
        }
    }
    found
}
