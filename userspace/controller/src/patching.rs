//! One process under our control: its modules, its caches and our patches in it.
//!
//! It installs only what the checker has passed, and changes code that threads may be running only by a swap.

pub mod arena;
pub mod cache;
pub mod cache_space;
pub mod call_doors;
pub mod checker;
pub mod code;
pub mod edit;
mod fault_handlers;
pub mod guardian;
pub mod hooks;
pub mod images;
pub mod journal;
pub mod latch;
pub mod leftovers;
pub mod libraries;
mod loader;
pub mod mappings;
pub mod modules;
mod obstacles;
pub mod originals;
pub mod origins;
pub mod pacing;
pub mod patcher;
mod personalities;
pub mod placement;
pub mod recall;
mod reliance;
pub mod remote;
pub mod restore;
pub mod rseq;
pub mod runtimes;
pub mod selection;
pub mod spare;
pub mod swap;
pub mod target;
pub mod text;
pub mod trigger_calls;
pub mod tripwires;
pub(crate) mod unwinders;
