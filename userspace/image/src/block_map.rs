//! The map from machine addresses to LLVM's basic blocks, which `reopt cc` has clang keep in `.llvm_bb_addr_map`.

use gimli::{EndianSlice, LittleEndian, Reader};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection};

use crate::Svma;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// A function's blocks lie in several address ranges.
const MANY_RANGES: u16 = 1 << 3;
/// Each block lists where its calls end.
const CALL_ENDS: u16 = 1 << 5;

#[derive(Debug, thiserror::Error)]
pub enum BlockMapError {
    #[error("malformed ELF file: {0}")]
    Elf(#[from] object::Error),
    #[error("the block map is cut short or malformed")]
    Malformed,
    #[error("the block map has version {version} with features {features:#x}, which reopt cannot read")]
    Unsupported { version: u8, features: u16 },
}

impl From<gimli::Error> for BlockMapError {
    fn from(_: gimli::Error) -> Self {
        Self::Malformed
    }
}

/// One of LLVM's basic blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LlvmBlock {
    /// The entry of the function that it is part of.
    pub function: Svma,
    /// Its number in that function: `bb_id` in LLVM's machine IR, `<BBn>` in `llvm-objdump --symbolize-operands`.
    pub id: u32,
    pub start: Svma,
    pub end: Svma,
}

#[derive(Debug, Default)]
pub struct BlockMap {
    /// By address, and none empty.
    blocks: Vec<LlvmBlock>,
}

impl BlockMap {
    /// Reads the map of a linked ELF file. A file without one gives an empty map.
    pub fn from_elf(file: &[u8]) -> Result<Self, BlockMapError> {
        match ElfFile64::<object::LittleEndian>::parse(file)?.section_by_name(".llvm_bb_addr_map") {
            Some(section) => Self::from_section(section.data()?),
            None => Ok(Self::default()),
        }
    }

    /// Reads the section's bytes, in the formats of LLVM 16 to 22.
    pub fn from_section(section: &[u8]) -> Result<Self, BlockMapError> {
        let mut bytes = Bytes::new(section, LittleEndian);
        let mut blocks = Vec::new();
        while !bytes.is_empty() {
            read_function(&mut bytes, &mut blocks)?;
        }
        // A linker leaves address 0 in the entry of a function that it dropped.
        blocks.retain(|block| block.function != Svma(0) && block.start < block.end);
        blocks.sort_by_key(|block| block.start);
        Ok(Self { blocks })
    }

    /// The block that holds `address`. Padding between blocks belongs to none.
    pub fn lookup(&self, address: Svma) -> Option<&LlvmBlock> {
        let after = self.blocks.partition_point(|block| block.start <= address);
        self.blocks[..after].last().filter(|block| address < block.end)
    }

    /// Every block that has code, by address.
    pub fn blocks(&self) -> &[LlvmBlock] {
        &self.blocks
    }
}

/// Every turn of every loop here consumes input, so a false count ends at the section's end.
fn read_function(bytes: &mut Bytes, blocks: &mut Vec<LlvmBlock>) -> Result<(), BlockMapError> {
    let version = bytes.read_u8()?;
    let features = if version >= 5 { bytes.read_u16()? } else { bytes.read_u8()?.into() };
    if !(1..=5).contains(&version) || features & !(MANY_RANGES | CALL_ENDS) != 0 {
        return Err(BlockMapError::Unsupported { version, features });
    }
    let ranges = if features & MANY_RANGES != 0 { bytes.read_uleb128()? } else { 1 };
    let mut entry = None;
    for _ in 0..ranges {
        let mut end = bytes.read_u64()?;
        let function = Svma(*entry.get_or_insert(end));
        for position in 0..bytes.read_uleb128_u32()? {
            let id = if version >= 2 { bytes.read_uleb128_u32()? } else { position };
            // Each distance counts from the last point named: the block before, this block's start, a call's end.
            let start = advance(end, bytes)?;
            end = start;
            let calls = if features & CALL_ENDS != 0 { bytes.read_uleb128()? } else { 0 };
            for _ in 0..=calls {
                end = advance(end, bytes)?;
            }
            let _flags = bytes.read_uleb128()?;
            blocks.push(LlvmBlock { function, id, start: Svma(start), end: Svma(end) });
        }
    }
    Ok(())
}

fn advance(address: u64, bytes: &mut Bytes) -> Result<u64, BlockMapError> {
    address.checked_add(bytes.read_uleb128()?).ok_or(BlockMapError::Malformed)
}
