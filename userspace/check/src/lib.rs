//! Proves that emitted code does what its original does, from the bytes of both.
//!
//! Internal to `reopt`: nothing here is a stable interface. It shares no logic with the emitter, and does not depend on
//! its crate.
//!
//! # Why it is sound
//!
//! A *cut* is a statement: "at this address of the copy, the machine is in the state that the original has at that
//! address". Hints propose cuts, and none is believed. From each way in, the walk runs both programs on symbolic values
//! along every path, until the copy reaches a cut or leaves. There the original must have reached the matching address
//! in the same state, and the new cut is walked in turn. By induction over cuts, every run of the copy is a run of the
//! original. A wrong hint can only make a correct copy fail.
//!
//! - An instruction with the original's bytes and the original's RIP-relative target, in the same state, does the same.
//! - Any other instruction must be one that `machine` interprets. It may store only to our own data, below the red zone
//!   or in the word that a call is about to overwrite. It may load only from those, from constants, or from where the
//!   original's next call or jump reads its target. That pointer is read whole, and only once for its value. It may also
//!   read the operand of the original's next load, and then anywhere in that page, but gets no value of use from those.
//! - Whatever can fault for the program begins a span that stands for the original's instruction, in that one's state.
//! - The original may skip only what `machine` interprets too, so no store, branch or fault goes missing.
//! - States may differ in a register, the flags or that word only if every path of the original overwrites it before
//!   reading it. `liveness` shows that from the original's bytes, through calls and known returns, and assumes no calling
//!   convention.
//! - Each call is paired with a call of the original, and their two return addresses make a cut. An inlined call pushes
//!   the original's return address, and cuts inside it remember that address for the return.
//! - Or it pushes nothing. The original then runs nothing that uses its stack pointer, and there is no cut, until it has
//!   returned or the copy has made up for the push: see `walk::leaves`.
//! - Where a guard puts back registers and flags by computing them again, there is no cut from the first instruction that
//!   it relies on: see `walk::carried`.
//! - An index into a jump table of ours must be bounded on the path, and each of its values is walked.
//! - A cycle of cuts on which the original stands still would be a hang, and is rejected.
//! - At every instruction reached, the emitted unwind row and call-site record, found as an unwinder finds them, must
//!   be the original's, allowing for how far the copy has moved the stack pointer. A landing stub must move it back, and
//!   jump to the original's landing pad.
//! - A constant that serves only as the destination of a jump or call may later be replaced by a way in that has been
//!   proved for its value: the state there is the original's. From such a way in the original must move on before the
//!   next of those constants is used, so that linking cannot make a cycle on which it stands still.
//!
//! # What it takes on trust
//!
//! - The answers of [`World`], which it lists as [`Assumptions`].
//! - The decoder's tables, and `reopt-image`'s reading of the original's unwind data.
//! - That the program uses a return address only to return and to unwind, and keeps nothing below the red zone.
//! - That a page which has just been read can still be read a few instructions later, and is not a device's.
//! - That the loads of a recording's probes cannot fault: of a return address, and of a word that was just read.
//! - The hash tables of the instrumented copy's lookup routine: see `lookup`.

mod assumptions;
mod effects;
mod fault;
mod input;
mod liveness;
mod lookup;
mod machine;
mod original;
mod progress;
mod recorder;
mod state;
mod tables;
mod unwind;
mod value;
mod verified;
mod walk;

pub use assumptions::{Assumptions, CodeHash, Constant};
pub use fault::{Fault, Flaw};
pub use input::{Candidate, Hint, HintKind, Source, World};
pub use verified::Verified;

/// Fails with the first fault in each function's copy. `sources` are the functions that the candidate copies.
pub fn check(candidate: &Candidate, sources: &[Source], world: &mut dyn World) -> Result<Verified, Vec<Fault>> {
    let whole = |flaw| vec![Fault { at: candidate.base, function: None, flaw }];
    let ends = candidate.base.checked_add(candidate.bytes.len() as u64);
    if ends.is_none() || candidate.code_len as usize > candidate.bytes.len() {
        return Err(whole(Flaw::Undecodable));
    }
    if !candidate.hints.is_sorted_by_key(|hint| hint.offset) {
        return Err(whole(Flaw::Hint));
    }
    let tables = tables::Tables::parse(candidate).map_err(whole)?;
    let proof = walk::Walk::new(candidate, original::Original::new(candidate, sources, world), tables).run()?;
    Ok(Verified::new(candidate, proof))
}
