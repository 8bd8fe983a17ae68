//! ELF files, their symbols and their unwind tables.
//!
//! Internal to `reopt`: nothing here is a stable interface. The files are untrusted, so every read is bounded and a
//! malformed file is an error, never a panic.

pub mod block_map;
mod elf;
mod frames;
mod lsda;
pub mod trigger_note;
mod walk;

use serde::{Deserialize, Serialize};

pub use elf::{Image, Segment, Symbol};
pub use frames::{Cfa, Frame, Personality, RBP, RETURN_ADDRESS, RSP, Row, Rule};
pub use lsda::{CallSite, Handlers, Types};
pub use walk::Registers;

/// An address as the ELF file states it. The address in a process is this plus the module's load bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Svma(pub u64);

impl Svma {
    pub fn from_loaded(address: u64, bias: u64) -> Self {
        Self(address.wrapping_sub(bias))
    }

    pub fn loaded(self, bias: u64) -> u64 {
        self.0.wrapping_add(bias)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("not an x86-64 ELF file")]
    NotX86_64,
    #[error("malformed ELF file: {0}")]
    Elf(#[from] object::Error),
    #[error("malformed unwind table: {0}")]
    Unwind(#[from] gimli::Error),
    #[error("{0}")]
    Unsupported(&'static str),
}
