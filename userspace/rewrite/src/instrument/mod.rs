//! The instrumented copy, which counts every block, branch and indirect target, and the gates that lead into it.
//!
//! The copy needs no controller in order to end. It runs only while the *window* is open and *fuel* remains, burning
//! fuel on every cycle in the control flow, and otherwise jumps back to the original. The original's patches then lead
//! only to the gate copies, which count nothing.

mod counted;
mod gate_copy;
pub(crate) mod indirect;
pub(crate) mod observe;
pub(crate) mod probe;
mod progress;
mod sums;
mod taps;

pub use counted::{CountedBlock, CountedFunction, Instrumented, Linker, emit};
pub use gate_copy::{Gate, GateCopies, emit_gate_copies};
pub use indirect::{MAX_SCOPE, MAX_SITES, PAIRS_LEN, TargetMap, pairs};
pub use observe::{Observation, caller};
pub use progress::{ProgressCounter, ProgressStubs, emit_progress, is_copy_of, progress_sites};
pub use sums::Sum;
pub use taps::{Tap, emit_taps, tap_sites};

/// The control block: 64-bit words in writable memory within reach of the code.
pub mod control {
    pub const LEN: u64 = 128;
    /// The window admits threads whose stack pointer is from `LOW` up to `HIGH`. `CLOSED` in `LOW` admits none.
    pub const LOW: u64 = 0;
    pub const HIGH: u64 = 8;
    /// Not zero: gate copies return to the original at their next gate. Only while no patch leads to a gate.
    pub const LEAVING: u64 = 16;
    /// Signed, and on a cache line of its own, since only it is written often.
    pub const FUEL: u64 = 64;
    pub const CLOSED: u64 = u64::MAX;
}

/// Where the instrumented code's data is.
#[derive(Clone, Copy, Debug)]
pub struct Environment {
    pub control: u64,
    /// The table of `pairs`, anywhere in writable memory.
    pub pairs: u64,
    /// The `TargetMap`, anywhere.
    pub targets: u64,
    /// Counts stay exact when threads race, at several times the cost.
    pub atomic: bool,
}
