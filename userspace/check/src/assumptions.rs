//! What a proof took from its world and its sources. It says nothing of a process in which any of that differs.

use std::ops::Range;

use sha2::{Digest, Sha256};

/// Read-only data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Constant {
    pub at: u64,
    /// In bytes, at most 8.
    pub len: usize,
    pub value: u64,
}

/// A source function, or a run of other instructions that the proof read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CodeHash {
    pub at: u64,
    pub len: usize,
    pub sha256: [u8; 32],
}

impl CodeHash {
    pub(crate) fn of(at: u64, bytes: &[u8]) -> Self {
        Self { at, len: bytes.len(), sha256: Sha256::digest(bytes).into() }
    }
}

/// Each list is sorted. The sources' unwind data is not among them: it belongs to the build of their module.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assumptions {
    pub constants: Vec<Constant>,
    pub code: Vec<CodeHash>,
    /// Functions that do nothing.
    pub triggers: Vec<u64>,
    /// Covers every byte of our writable memory that the code uses, but for the lookup routine's hash tables.
    pub scratch: Range<u64>,
    /// Original addresses, each with a pointer of ours that leads to it or to a copy of it.
    pub links: Vec<(u64, u64)>,
    /// Original addresses, each with an address in other checked code that stands for it. That code must be in place.
    pub exits: Vec<(u64, u64)>,
}

impl Assumptions {
    /// Whether the constants and the code are as the proof saw them. `memory` gives so many of the process's bytes at
    /// an address, without our patches.
    pub fn hold(&self, memory: &mut dyn FnMut(u64, usize) -> Option<Vec<u8>>) -> bool {
        let is_unchanged = |constant: Constant| {
            let expected = constant.value.to_le_bytes();
            memory(constant.at, constant.len).is_some_and(|bytes| expected.get(..constant.len) == Some(&bytes))
        };
        self.constants().all(is_unchanged)
            && (self.code.iter())
                .all(|code| memory(code.at, code.len).is_some_and(|bytes| CodeHash::of(code.at, &bytes) == *code))
    }

    pub fn scratch(&self) -> Range<u64> {
        self.scratch.clone()
    }

    pub fn constants(&self) -> impl Iterator<Item = Constant> + '_ {
        self.constants.iter().copied()
    }
}
