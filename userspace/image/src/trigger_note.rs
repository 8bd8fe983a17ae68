//! The ELF note by which a program built with `reopt cc` says where its runtime is, even after `strip`.
//! docs/triggers.md has the format.

use std::ops::Range;

use object::elf::{FileHeader64, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache, ReadRef};
use serde::{Deserialize, Serialize};

use crate::Svma;

const OWNER: &[u8] = b"reopt";
const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum TriggerNoteError {
    #[error("malformed ELF file: {0}")]
    Elf(#[from] object::Error),
    #[error("the reopt note has version {0}, and this reopt reads version {VERSION}")]
    Version(u32),
    #[error("the reopt note is malformed, or points outside the file's code")]
    Malformed,
}

/// Where the runtime is in one executable or shared library.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TriggerNote {
    /// The first instruction of `llvm_first_trigger`.
    pub trigger: Svma,
    /// The same place as an offset in the file, which is what a uprobe takes.
    pub trigger_file_offset: u64,
    /// All of `reopt_cache_space`.
    pub cache_space: Range<Svma>,
}

impl TriggerNote {
    /// `None` for a file that `reopt cc` did not link. Needs neither symbols nor section headers.
    pub fn from_elf(file: &[u8]) -> Result<Option<Self>, TriggerNoteError> {
        Self::read(file)
    }

    /// Like `from_elf`, reading only the headers and notes.
    pub fn from_file(file: &std::fs::File) -> Result<Option<Self>, TriggerNoteError> {
        Self::read(&ReadCache::new(file))
    }

    fn read<'a>(file: impl ReadRef<'a>) -> Result<Option<Self>, TriggerNoteError> {
        let segments = FileHeader64::<LittleEndian>::parse(file)?.program_headers(LittleEndian, file)?;
        let Some((address, descriptor)) = find_descriptor(file, segments)? else { return Ok(None) };
        let in_file = |note: &Self| file.len().is_ok_and(|len| note.trigger_file_offset < len);
        decode(address, descriptor, segments).filter(in_file).map(Some).ok_or(TriggerNoteError::Malformed)
    }
}

type Segment = <FileHeader64<LittleEndian> as FileHeader>::ProgramHeader;

/// The note's descriptor, and its ELF address.
fn find_descriptor<'a>(
    file: impl ReadRef<'a>,
    segments: &[Segment],
) -> Result<Option<(u64, &'a [u8])>, TriggerNoteError> {
    // Linkers make up to three. The bound keeps a file with thousands of overlapping ones from taking minutes.
    const MAX_NOTE_SEGMENTS: usize = 16;
    let with_notes = segments.iter().filter_map(|segment| Some((segment, segment.notes(LittleEndian, file).ok()??)));
    for (segment, notes) in with_notes.take(MAX_NOTE_SEGMENTS) {
        if let Some(note) = notes.map_while(Result::ok).find(|note| note.name() == OWNER) {
            let version = note.n_type(LittleEndian).0;
            if version != VERSION {
                return Err(TriggerNoteError::Version(version));
            }
            // The same range of a file always reads as the same slice.
            let contents = segment.data(LittleEndian, file).map_err(|()| TriggerNoteError::Malformed)?;
            let in_segment = note.desc().as_ptr().addr().wrapping_sub(contents.as_ptr().addr()) as u64;
            return Ok(Some((segment.p_vaddr(LittleEndian).wrapping_add(in_segment), note.desc())));
        }
    }
    Ok(None)
}

fn decode(address: u64, descriptor: &[u8], segments: &[Segment]) -> Option<TriggerNote> {
    let (&[trigger, cache_space, cache_bytes], []) = descriptor.as_chunks() else { return None };
    let resolve = |distance: [u8; 4]| address.checked_add_signed(i32::from_le_bytes(distance).into());
    let (trigger, start) = (resolve(trigger)?, resolve(cache_space)?);
    let cache_space = start..start.checked_add(u32::from_le_bytes(cache_bytes).into())?;
    code_file_offset(segments, &cache_space)?;
    let trigger_file_offset = code_file_offset(segments, &(trigger..trigger.checked_add(1)?))?;
    Some(TriggerNote { trigger: Svma(trigger), trigger_file_offset, cache_space: Svma(start)..Svma(cache_space.end) })
}

/// Where `addresses` start in the file, if one executable segment holds them all.
fn code_file_offset(segments: &[Segment], addresses: &Range<u64>) -> Option<u64> {
    let is_code =
        |segment: &&Segment| segment.p_type(LittleEndian) == PT_LOAD && segment.p_flags(LittleEndian).contains(PF_X);
    segments.iter().filter(is_code).find_map(|segment| {
        let base = segment.p_vaddr(LittleEndian);
        let (start, end) = (addresses.start.checked_sub(base)?, addresses.end.checked_sub(base)?);
        segment.p_offset(LittleEndian).checked_add(start).filter(|_| end <= segment.p_filesz(LittleEndian))
    })
}
