//! Whether a file takes the bounds of its own text, as one that sums or searches its code does.
//!
//! The end is the sign: the linker's `etext`, or the `__stop_` symbol of a section of code. The start of the text is also
//! that of a function or of the file's headers, and ordinary programs take those.

use std::ops::Range;

use memchr::memmem;
use reopt_image::{Image, Svma};
use reopt_rewrite::Sweep;

use super::chunks::{MAX_CHUNKS, chunks};

/// A pointer stands in these if the file has a fixed address or packed relocations, and otherwise in the loader's tables.
const DATA: [&str; 4] = [".data", ".data.rel.ro", ".got", ".rodata"];
const LOADER_TABLES: [&str; 2] = [".rela.dyn", ".dynsym"];
/// These bound the time that a malformed file takes.
const MOST_ENDS: usize = 16;
const MOST_PLACES: usize = 16;

pub(super) fn are_taken(image: &Image) -> bool {
    let ends = ends(image);
    // Only a file with a fixed address has whole addresses in its instructions.
    let is_fixed = image.extent().start.0 != 0;
    let code = image.segments.iter().filter(|it| it.executable).flat_map(|it| {
        let range = it.start..Svma(it.start.0.saturating_add(it.file_size));
        chunks(image, range)
    });
    let in_code = |(start, bytes): (Svma, Vec<u8>)| {
        loads_any(start, &bytes, &ends) || is_fixed && ends.iter().any(|&end| has_operand(image, start, &bytes, end))
    };
    let data = DATA.iter().filter(|_| is_fixed || image.section(".relr.dyn").is_some());
    let tables = LOADER_TABLES.iter().chain(data).filter_map(|name| image.section(name));
    let aligned = |range: Range<Svma>| Svma(range.start.0.saturating_add(7) & !7)..range.end;
    let in_data = |(_, bytes): (Svma, Vec<u8>)| {
        bytes.as_chunks().0.iter().any(|word| ends.contains(&Svma(u64::from_le_bytes(*word))))
    };
    code.take(MAX_CHUNKS).any(in_code)
        || tables.flat_map(|range| chunks(image, aligned(range))).take(MAX_CHUNKS).any(in_data)
}

/// The addresses at which code ends and nothing else begins.
fn ends(image: &Image) -> Vec<Svma> {
    let is_code = |at: Svma| image.segment_at(at).is_some_and(|segment| segment.executable);
    let sections = || image.sections().filter(|(_, range)| !range.is_empty() && range.start.0 != 0);
    let has_bounds = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let named = sections().filter(|(name, range)| {
        let has_function = || image.function_at(range.start).is_some();
        is_code(range.start) && (matches!(*name, ".text" | ".fini" | ".plt") || has_bounds(name) && has_function())
    });
    // Where code has a segment to itself, that shows its end even without section headers.
    let apart = image.segments.iter().filter(|segment| segment.executable && segment.file_offset != 0);
    let mut ends: Vec<Svma> = apart.map(|it| Svma(it.start.0.saturating_add(it.memory_size))).collect();
    ends.extend(named.map(|(_, range)| range.end));
    ends.sort_unstable();
    ends.dedup();
    ends.truncate(MOST_ENDS);
    ends.retain(|&end| sections().all(|(_, range)| range.start != end));
    ends
}

/// Whether `bytes` have a `lea` of one of the `addresses`.
fn loads_any(start: Svma, bytes: &[u8], addresses: &[Svma]) -> bool {
    memchr::memchr_iter(0x8d, bytes).any(|at| match bytes[at + 1..] {
        [mode, a, b, c, d, ..] if mode & 0xc7 == 5 => {
            let next = start.0.wrapping_add(at as u64 + 6);
            addresses.contains(&Svma(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())))
        }
        _ => false,
    })
}

/// Whether an instruction in `bytes` holds `address`. Its four bytes can also be there by chance.
fn has_operand(image: &Image, start: Svma, bytes: &[u8], address: Svma) -> bool {
    let Ok(short) = u32::try_from(address.0) else { return false };
    let places = memmem::find_iter(bytes, &short.to_le_bytes()).take(MOST_PLACES).collect::<Vec<_>>();
    places.into_iter().filter_map(|at| image.function_at(Svma(start.0.wrapping_add(at as u64)))).any(|function| {
        let code = image.read(function.start, function.end.0.saturating_sub(function.start.0));
        Sweep::has_operand(&code.unwrap_or_default(), address.0)
    })
}
