//! Finding a module's restartable sequences, which the kernel knows by address and so would not abort in a copy.

use std::ops::Range;

use reopt_process::Process;

use crate::patching::modules::Module;

const DESCRIPTOR_BYTES: u64 = 32;
const CHUNK_BYTES: u64 = 1 << 20;
const MAX_CHUNKS: usize = 256;
const LONGEST_SEQUENCE: u64 = 1 << 16;

/// Descriptors usually have a section of their own, but nothing requires it, so all initialised data is searched too.
/// Other data that looks like one only costs a function its copy.
pub(crate) fn sequences(process: &Process, module: &Module) -> Vec<Range<u64>> {
    let data = module.image.segments.iter().filter(|segment| segment.writable).map(|segment| {
        let start = segment.start.loaded(module.bias);
        start..start.saturating_add(segment.file_size)
    });
    let ranges = module.image.section("__rseq_cs").map(|range| module.loaded(range)).into_iter().chain(data);
    let chunks = ranges.flat_map(|range| {
        let starts = (range.start / DESCRIPTOR_BYTES * DESCRIPTOR_BYTES..range.end).step_by(CHUNK_BYTES as usize);
        starts.map(move |at| process.read_vec(at, CHUNK_BYTES.min(range.end - at) as usize).unwrap_or_default())
    });
    let mut found = Vec::new();
    for bytes in chunks.take(MAX_CHUNKS) {
        for descriptor in bytes.as_chunks::<8>().0.as_chunks::<4>().0 {
            // The first word is a version of zero, then three flags.
            let [head, start, len, abort] = descriptor.map(u64::from_le_bytes);
            let plausible = head & !(7 << 32) == 0 && (1..LONGEST_SEQUENCE).contains(&len);
            if plausible && module.has_code_at(start) && may_abort_at(module, start..start + len, abort) {
                found.push(start..start + len);
            }
        }
    }
    found
}

/// The kernel wants the handler outside the sequence, and behind a signature. Tables of functions look like descriptors
/// too, and what comes before a function is padding or the end of another.
fn may_abort_at(module: &Module, sequence: Range<u64>, abort: u64) -> bool {
    const USUAL_SIGNATURE: [u8; 4] = 0x5305_3053_u32.to_le_bytes();
    let starts_function = |at: u64| module.function_at(at).is_some_and(|function| function.start == at);
    let is_signed = || module.file_bytes(abort.wrapping_sub(4), 4).is_some_and(|bytes| bytes == USUAL_SIGNATURE);
    module.has_code_at(abort)
        && !sequence.contains(&abort)
        && (!starts_function(abort) || !starts_function(sequence.start) || is_signed())
}
