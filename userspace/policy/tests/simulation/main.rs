//! The policy, with its default tuning, against a model of the engine and of the processes that it works on.

mod engine;
mod family;
mod invariants;
mod lone;
mod random;
mod world;
