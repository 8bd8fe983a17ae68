//! Names and paths as text that wildcards can match.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// A name or a path as conditions hold it. Wildcards match characters, so each byte that is not UTF-8 becomes one of
/// its own, from the last plane for private use.
pub fn characters(name: &OsStr) -> String {
    let stand_in = |&byte: &u8| char::from_u32(0x10_0000 + u32::from(byte));
    let chunks = name.as_bytes().utf8_chunks();
    chunks.flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().filter_map(stand_in))).collect()
}
