//! Code that has passed, and the one change to it that keeps its proof.

use rustc_hash::FxHashMap;

use crate::assumptions::Assumptions;
use crate::input::Candidate;

/// What a walk that found no fault has learned.
pub(crate) struct Proof {
    pub assumptions: Assumptions,
    /// Original addresses, each with a way in for it from which the original moves on before a far pointer is used.
    pub entries: Vec<(u64, u64)>,
    /// The offsets of the constants that are used only as the destination of a jump or call, each with the original
    /// address that it holds.
    pub far_pointers: Vec<(usize, u64)>,
}

/// Code that does what its original does, at `base`, while its assumptions hold. Only [`check`](crate::check) makes one.
#[derive(Clone, Debug)]
pub struct Verified {
    base: u64,
    bytes: Vec<u8>,
    code_len: u32,
    assumptions: Assumptions,
    entries: Vec<(u64, u64)>,
    far_pointers: Vec<(usize, u64)>,
}

impl Verified {
    pub(crate) fn new(candidate: &Candidate, Proof { assumptions, entries, far_pointers }: Proof) -> Self {
        let (base, bytes, code_len) = (candidate.base, candidate.bytes.clone(), candidate.code_len);
        Self { base, bytes, code_len, assumptions, entries, far_pointers }
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes after this are constants.
    pub fn code_len(&self) -> u32 {
        self.code_len
    }

    pub fn assumptions(&self) -> &Assumptions {
        &self.assumptions
    }

    /// Where a part leaves through a pointer for original code that one of the parts has a way in for, makes it go
    /// there instead, and adds that to its `exits`. The parts must then be installed and withdrawn together.
    pub fn link(parts: &mut [Self]) {
        let pointers = parts.iter().flat_map(|part| &part.far_pointers);
        let mut ways_in: FxHashMap<u64, Option<u64>> = pointers.map(|&(_, original)| (original, None)).collect();
        for (original, at) in parts.iter().flat_map(|part| &part.entries) {
            if let Some(way_in) = ways_in.get_mut(original) {
                way_in.get_or_insert(*at);
            }
        }
        for Self { bytes, assumptions, far_pointers, .. } in parts {
            far_pointers.retain(|&(offset, original)| {
                let Some(at) = ways_in[&original] else { return true };
                bytes[offset..offset + 8].copy_from_slice(&at.to_le_bytes());
                assumptions.exits.push((original, at));
                false
            });
            assumptions.exits.sort_unstable();
            assumptions.exits.dedup();
        }
    }
}
