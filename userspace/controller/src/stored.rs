//! Code that is built and checked once, kept on disk, and put in any process that has the same modules.
//!
//! A `kit` is a copy of what one process was given, with each field that depends on an address. Installing it takes no
//! decoding, layout or proof: it tests what the proof assumed, maps an `edition`, and writes the pages that differ.

mod blob;
mod edition;
pub(crate) mod install;
pub(crate) mod keeping;
pub(crate) mod kit;
pub(crate) mod listing;
pub(crate) mod modules;
pub(crate) mod probes;
pub(crate) mod program;
pub(crate) mod store;
