//! Reads, queries, summarizes and merges the profiles that `reopt` records.
//!
//! A [`Profile`] holds one [`Module`] for each build of each ELF file. Every address is a virtual address in that
//! file, as `objdump` prints it, so nothing depends on where the file was loaded. A query answers `None` for "not
//! recorded", which is never the same as zero. All counts saturate at `u64::MAX`.
//!
//! ```
//! use reopt_profile::{Branch, Function, Kind, Profile};
//!
//! let mut profile = Profile::new(Kind::Instrumented);
//! let id = profile.add_module("8c1f03", "/usr/bin/demo");
//! let module = &mut profile[id];
//! module.add_function(0x1000, Function::counted(0x1030));
//! module.add_block(0x1000..0x1010, 400);
//! module.add_branch(0x100e, Branch::new(0x1020, 0x1010, 100, 300));
//!
//! assert_eq!(profile.execution_count(id.at(0x1004)), Some(400));
//! assert_eq!(profile.execution_count(id.at(0x2000)), None);
//! assert_eq!(profile.branch_probability(id.at(0x100e)).and_then(|p| p.value()), Some(0.25));
//! assert!(profile.summary().is_hot(400));
//! ```
//!
//! [`Profile::load`] opens a saved profile, and [`Live`] follows a running `reopt attach`.

#![warn(missing_docs)]

mod error;
mod file;
mod live;
mod merge;
mod module;
mod output;
mod profile;
mod query;
mod summary;
mod text;

pub use error::Error;
pub use live::Live;
pub use module::{Block, Branch, Coverage, Function, Loop, LoopPath, Module, Site, SiteKind, Switch, Tally};
#[doc(hidden)]
pub use output::replace_file;
pub use profile::{Kind, Location, ModuleId, Profile};
pub use query::{Case, Distribution, Probability};
pub use summary::{CallCounts, Cutoff, FunctionCounts, Summary, SummaryBuilder};
#[doc(hidden)]
pub use text::decoded;
