//! process

pub mod trigger;
