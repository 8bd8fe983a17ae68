//! Bytes and counts in, bytes out: decoding, instrumenting, laying out and emitting x86-64 code. It touches no process.
//!
//! Internal to `reopt`: nothing here is a stable interface. Every address is one in the target.
//!
//! One rule makes the rest simple. Wherever emitted code can fault, call or leave, the live registers, live flags and
//! stack are what the original has at a known address. Leaving is then a plain jump, any instruction can be a way in,
//! and an emitted instruction borrows its unwind row from its original. Where the optimizer departs from that state, it
//! keeps a *snapshot* that says how to rebuild it.

mod asm;
mod callee;
mod counts;
mod decode;
mod error;
mod exceptions;
mod fragment;
mod function;
pub mod idioms;
pub mod instrument;
pub mod listing;
pub mod loops;
pub mod optimize;
mod refusal;
mod regs;
mod relocation;
pub mod return_address;
pub mod runtime;
pub mod sites;
mod sweep;
mod table_guess;
mod transfer;
mod unwind;
pub mod unwinder;
mod values;

pub use callee::{CalleeSummary, stub_slot};
pub use counts::{BlockCount, FunctionCounts};
pub use decode::{Callee, Program, decode};
pub use error::EmitError;
pub use fragment::{CodeMap, Fragment, Metadata, Span, SpanKind};
pub use function::{Block, Destination, Exit, Function, Insn};
pub use refusal::Refusal;
pub use regs::reads_and_kills;
pub use relocation::{Anchor, Field, Relocation, Width};
pub use sweep::Sweep;
