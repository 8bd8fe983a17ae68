//! What the controller tells its caller, as it goes and at the end.

use std::time::Duration;

use reopt_policy::Speedup;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub enum Progress {
    Attached {
        pid: i32,
        name: String,
        threads: usize,
        clock: Option<&'static str>,
    },
    /// Something that limits the result but does not end the run.
    Note(String),
    Counting {
        samples: usize,
        trigger_sites: usize,
    },
    Counted {
        functions: usize,
        pages: usize,
        /// How often the instrumented copy grew.
        steps: usize,
    },
    Optimized {
        functions: usize,
        bytes: u64,
        patches: usize,
    },
    /// The program has moved on to code that the cache serves badly.
    NewPhase,
    /// A round has found that the code in the cache still suits the program, and has put it back.
    Unchanged,
    Measured(Speedup),
    /// Trials had too little to go by, so the optimized code is out of use.
    Unmeasured,
    /// The optimized code was slower, and is out of use.
    RolledBack {
        speedup: Speedup,
        retry_after: Option<Duration>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    #[default]
    Restored,
    Kept,
    TargetGone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub reason: String,
    pub functions: usize,
    /// Of the samples that chose the hot code.
    pub sample_share: f64,
    /// The hottest few.
    pub examples: Vec<String>,
}

/// How often a kind of guard in one function has sent a thread down its slow path.
#[derive(Clone, Debug)]
pub struct Deoptimization {
    pub function: String,
    pub reason: &'static str,
    pub count: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub ending: Ending,
    /// Of the latest samples, if any were taken after optimizing.
    pub share_in_cache: Option<f64>,
    /// From the last trial on the latest load.
    pub speedup: Option<Speedup>,
    pub speedup_age: Option<Duration>,
    /// Since the attach, net of all costs. It is negative until those have been earned back.
    pub cpu_seconds_saved: f64,
    pub rollbacks: usize,
    pub functions_copied: usize,
    pub bytes_copied: u64,
    pub patches: usize,
    /// Layouts that were taken out of use for others.
    pub evictions: usize,
    /// The most at any time.
    pub memory_added: u64,
    pub pauses: usize,
    pub longest_pause: Duration,
    pub skipped: Vec<Skipped>,
    /// What was counted on the way.
    pub profile: Option<reopt_profile::Profile>,
    /// Most first.
    pub deoptimizations: Vec<Deoptimization>,
}
