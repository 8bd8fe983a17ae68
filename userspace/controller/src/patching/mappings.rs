//! Searching a process's mappings, which are listed by address. There can be tens of thousands.

use std::ops::Range;
use std::time::Instant;

use reopt_process::{Mapping, Process, Result};

/// A listing serves for this many times as long as it took to read.
const LIFETIME: u32 = 8;

/// Those that hold some of `range`.
pub(crate) fn meeting(mappings: &[Mapping], range: Range<u64>) -> &[Mapping] {
    let rest = &mappings[mappings.partition_point(|mapping| mapping.range.end <= range.start)..];
    &rest[..rest.partition_point(|mapping| mapping.range.start < range.end)]
}

pub(crate) fn is_listed(mappings: &[Mapping], mapping: &Mapping) -> bool {
    meeting(mappings, mapping.range.clone()).contains(mapping)
}

/// The latest listing of the mappings, for a run of swaps. A new one for each would take time by the square of the
/// number of libraries.
#[derive(Default)]
pub(crate) struct Listing {
    mappings: Vec<Mapping>,
    /// What `Process::code_size` is while no code has come, gone or been made writable.
    code_size: Option<u64>,
    expires: Option<Instant>,
}

impl Listing {
    /// Whether the process has `mapping`. `code_size` has just been read.
    pub fn has(&mut self, process: &Process, code_size: Option<u64>, mapping: &Mapping) -> Result<bool> {
        let began = Instant::now();
        let is_current = code_size.is_some() && code_size == self.code_size && Some(began) < self.expires;
        if !(is_current && is_listed(&self.mappings, mapping)) {
            let mappings = process.mappings()?;
            *self = Self { mappings, code_size, expires: Some(Instant::now() + began.elapsed() * LIFETIME) };
        }
        Ok(is_listed(&self.mappings, mapping))
    }

    /// For code that we have mapped ourselves.
    pub fn add_code(&mut self, bytes: u64) {
        self.code_size = self.code_size.map(|kilobytes| kilobytes + bytes / 1024);
    }
}
