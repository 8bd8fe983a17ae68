//! The engine that carries out the policy, and all that it does to a process.
//!
//! Internal to `reopt`: nothing here is a stable interface.

mod account;
mod attach;
mod counting;
mod detach;
mod engine;
mod error;
pub mod family;
mod inspect;
mod launches;
mod optimizing;
mod options;
mod patching;
pub mod record;
mod report;
mod state_dir;
mod stored;

pub use attach::{attach, attach_for_life};
pub use detach::{detach, guard};
pub use engine::Wait;
pub use error::{Error, Result};
pub use inspect::dry_run::{Plan, PlannedModule, dry_run};
pub use inspect::perf_map::{PerfMap, write_perf_map};
pub use inspect::{doctor, explain, status};
pub use launches::builder::{COMMAND as BUILD_COMMAND, build};
pub use launches::program::Tally;
pub use optimizing::warm::{build_id_of, check_profile};
pub use options::{Limits, Options, Terms, tuning};
pub use patching::guardian::COMMAND as GUARD_COMMAND;
pub use patching::selection::Selection;
pub use reopt_policy::{Speedup, Tuning};
pub use reopt_rewrite::loops::Limits as LoopLimits;
pub use reopt_rewrite::optimize::Pass;
pub use report::{Deoptimization, Ending, Progress, Skipped, Summary};
pub use state_dir::ensure as state_folder;
pub use stored::listing::{Listed, Stage};
pub use stored::store::{Kind as StoreKind, Store};
