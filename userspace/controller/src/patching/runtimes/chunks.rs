//! Reading much of a file, a piece at a time.

use std::ops::Range;

use reopt_image::{Image, Svma};

const CHUNK_BYTES: u64 = 1 << 20;
/// Bounds the time that a huge or malformed file takes.
pub(super) const MAX_CHUNKS: usize = 512;

/// The file's bytes in `range`, in pieces that overlap by more than any sign is long.
pub(super) fn chunks(image: &Image, range: Range<Svma>) -> impl Iterator<Item = (Svma, Vec<u8>)> {
    const OVERLAP: u64 = 64;
    (range.start.0..range.end.0).step_by(CHUNK_BYTES as usize).map(move |at| {
        (Svma(at), image.read(Svma(at), (CHUNK_BYTES + OVERLAP).min(range.end.0 - at)).unwrap_or_default())
    })
}
