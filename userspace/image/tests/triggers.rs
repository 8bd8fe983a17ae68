//! The note and the block map of stripped libraries built by `reopt cc`. Expected values are from
//! `llvm-objdump -d --symbolize-operands`.

use reopt_image::Svma;
use reopt_image::block_map::{BlockMap, BlockMapError, LlvmBlock};
use reopt_image::trigger_note::{TriggerNote, TriggerNoteError};

/// Versions 1, 2 and 5 of the block map, and version 1 of the note.
const CLANG_16: &[u8] = include_bytes!("data/triggers-clang-16.so");
const CLANG_19: &[u8] = include_bytes!("data/triggers-clang-19.so");
const CLANG_22: &[u8] = include_bytes!("data/triggers-clang-22.so");
/// The file offset of the note in each of them.
const NOTE: usize = 0x25c;

fn patched(offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = CLANG_22.to_vec();
    file[offset..][..bytes.len()].copy_from_slice(bytes);
    file
}

#[test]
fn the_note_locates_the_runtime_even_without_section_headers() {
    let expected =
        TriggerNote { trigger: Svma(0x2000), trigger_file_offset: 0x2000, cache_space: Svma(0x1000)..Svma(0x2000) };
    const E_SHOFF: usize = 0x28;
    for file in [CLANG_16, CLANG_19, CLANG_22, &patched(E_SHOFF, &[0; 8])] {
        assert_eq!(TriggerNote::from_elf(file).unwrap(), Some(expected.clone()));
    }
}

#[test]
fn a_note_of_another_version_or_that_points_outside_the_code_is_refused() {
    assert!(matches!(TriggerNote::from_elf(&patched(NOTE + 8, &[2])), Err(TriggerNoteError::Version(2))));
    for (field, value) in [(20, 0_u32), (24, 0), (28, 0x1055)] {
        let file = patched(NOTE + field, &value.to_le_bytes());
        assert!(matches!(TriggerNote::from_elf(&file), Err(TriggerNoteError::Malformed)), "field at {field}");
    }
}

#[test]
fn an_ordinary_program_has_neither() {
    let file = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    assert_eq!(TriggerNote::from_elf(&file).unwrap(), None);
    assert_eq!(BlockMap::from_elf(&file).unwrap().blocks(), []);
}

#[test]
fn every_version_of_the_block_map_gives_the_blocks() {
    let ranges = [0x2010..0x2014, 0x2014..0x2021, 0x2030..0x203a, 0x203a..0x2041, 0x2041..0x2049, 0x2049..0x204c];
    for (file, ids) in [(CLANG_16, [0, 1, 2, 3, 4, 5]), (CLANG_19, [0, 1, 3, 4, 6, 5]), (CLANG_22, [0, 1, 3, 4, 6, 5])]
    {
        let map = BlockMap::from_elf(file).unwrap();
        for (range, id) in ranges.iter().zip(ids) {
            let block = LlvmBlock { function: Svma(0x2010), id, start: Svma(range.start), end: Svma(range.end) };
            assert_eq!([map.lookup(Svma(range.start)), map.lookup(Svma(range.end - 1))], [Some(&block); 2]);
        }
        assert_eq!(
            map.lookup(Svma(0x2053)),
            Some(&LlvmBlock { function: Svma(0x2050), id: 0, start: Svma(0x2050), end: Svma(0x2054) })
        );
        for outside in [0, 0x200f, 0x2021, 0x2054, u64::MAX] {
            assert_eq!(map.lookup(Svma(outside)), None);
        }
    }
}

#[test]
fn a_block_map_that_cannot_be_read_says_why() {
    let function = |head: [u8; 2], address: u64, blocks: &[u8]| [&head, &address.to_le_bytes()[..], blocks].concat();
    let read = |section: Vec<u8>| BlockMap::from_section(&section).map(|map| map.blocks().len());
    assert_eq!(read(function([2, 0], 0x1000, &[1, 0, 0, 4, 0])).unwrap(), 1);
    assert!(matches!(read(function([2, 0], 0x1000, &[0xff, 0xff, 0xff, 0xff, 0x0f])), Err(BlockMapError::Malformed)));
    assert!(matches!(read(function([2, 0], u64::MAX, &[1, 0, 0, 4, 0])), Err(BlockMapError::Malformed)));
    assert!(matches!(read(function([9, 0], 0x1000, &[0])), Err(BlockMapError::Unsupported { version: 9, .. })));
    assert!(matches!(read(function([2, 1], 0x1000, &[0])), Err(BlockMapError::Unsupported { features: 1, .. })));
}

#[test]
fn a_damaged_byte_never_gives_a_trigger_outside_the_file_or_an_empty_block() {
    for offset in (0..0x300).chain(0x4000..CLANG_22.len()) {
        for byte in [0, 0x7f, 0xff] {
            let file = patched(offset, &[byte]);
            if let Ok(Some(note)) = TriggerNote::from_elf(&file) {
                assert!(note.trigger_file_offset < file.len() as u64, "{byte:#x} at {offset:#x}");
            }
            if let Ok(map) = BlockMap::from_elf(&file) {
                assert!(map.blocks().iter().all(|block| block.start < block.end));
            }
        }
    }
}

#[test]
fn a_function_in_several_sections_keeps_its_entry() {
    let map = BlockMap::from_elf(include_bytes!("data/triggers-sections.so")).unwrap();
    let blocks: Vec<_> = map.blocks().iter().map(|block| (block.function.0, block.id, block.start.0)).collect();
    let starts = [(0, 0x2010), (1, 0x201d), (3, 0x2030), (4, 0x2043), (6, 0x204d), (5, 0x2055)];
    assert_eq!(blocks[..6], starts.map(|(id, start)| (0x2010, id, start)));
    assert_eq!(blocks[6..], [(0x2060, 0, 0x2060)]);
}
