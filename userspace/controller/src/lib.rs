//! Policy: what to profile, what to install, and when to take it out again.
//!
//! Internal to `reopt`: nothing here is a stable interface.

mod arena;
mod attach;
mod benefit;
mod burst;
mod cache;
mod cache_space;
mod checker;
mod code;
mod detach;
pub mod doctor;
mod dry_run;
mod error;
pub mod explain;
pub mod family;
mod finisher;
mod guesses;
mod heat;
mod hooks;
mod images;
mod journal;
mod loops;
mod modules;
mod optimizer;
mod pace;
mod patcher;
mod perf_map;
mod phases;
mod placement;
mod profiler;
pub mod record;
mod report;
mod rigging;
mod rseq;
mod runtimes;
mod selection;
mod state_dir;
pub mod status;
mod subject;
mod survey;
mod tracee;
mod traces;
mod triggers;
mod unwinders;
mod warm;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub use attach::{attach, attach_until};
pub use detach::detach;
pub use dry_run::{Plan, PlannedModule, dry_run};
pub use error::{Error, Result};
pub use perf_map::write_perf_map;
pub use reopt_rewrite::loops::Limits as LoopLimits;
pub use reopt_rewrite::optimize::Pass;
pub use report::{Deoptimization, Ending, Progress, Skipped, Speedup, Summary};
pub use selection::Selection;
pub use warm::{build_id_of, check_profile};

#[derive(Clone, Debug)]
pub struct Options {
    /// Leave after this long.
    pub duration: Option<Duration>,
    /// Leave the optimized code running.
    pub keep: bool,
    /// Wait for an idle process to get busy.
    pub wait: bool,
    /// Samples per second while looking for hot code. Zero takes none.
    pub frequency: u64,
    /// Calls after which a trigger site is hot.
    pub trigger_threshold: u64,
    /// The most bytes of optimized code that are in use at a time.
    pub cache_size: Option<u64>,
    pub selection: Selection,
    /// A shell command that prints the program's throughput.
    pub metric_command: Option<String>,
    pub limits: Limits,
    pub disabled_passes: Vec<Pass>,
    /// Describe the code after this pass on standard error.
    pub dump_pass: Option<Pass>,
    /// Take the counts from this, and count nothing.
    pub profile: Option<Arc<reopt_profile::Profile>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            duration: None,
            keep: false,
            wait: false,
            frequency: 4999,
            trigger_threshold: 500,
            cache_size: None,
            selection: Selection::default(),
            metric_command: None,
            limits: Limits::default(),
            disabled_passes: Vec::new(),
            dump_pass: None,
            profile: None,
        }
    }
}

/// How much the target may be disturbed.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub pause: Duration,
    /// The share of any five seconds that profiling may cost.
    pub overhead: f64,
    pub memory_bytes: u64,
    /// Whether optimized code goes on huge pages, which take 2 MB however little there is.
    pub huge_pages: bool,
    pub loops: LoopLimits,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            pause: Duration::from_millis(5),
            overhead: 0.1,
            memory_bytes: 256 << 20,
            huge_pages: true,
            loops: LoopLimits::default(),
        }
    }
}
