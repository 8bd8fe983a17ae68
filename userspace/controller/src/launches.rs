//! Processes that have only just started a program: giving them stored code, and learning from those that soon end.
//!
//! The `supervisor` hears of each `exec`, and asks the `program`'s history what to do. A thread then follows that `launch`
//! until it ends or is old enough for the engine. All that takes long is left to the `builder`, a process of its own.

pub(crate) mod builder;
mod callees;
mod launch;
pub(crate) mod program;
mod recipe;
pub(crate) mod supervisor;
