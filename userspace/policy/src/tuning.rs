//! Every time constant, as one value.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// No shorter, or a wait would spin; no longer, or sums of times could overflow.
const SECONDS: std::ops::RangeInclusive<f64> = 1e-4..=1e7;

macro_rules! tuning {
    ($($(#[$doc:meta])* $name:ident = $seconds:expr,)*) => {
        /// A file gives any of these in seconds.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Tuning {
            $($(#[$doc])* #[serde(deserialize_with = "seconds")] pub $name: Duration,)*
        }

        impl Default for Tuning {
            fn default() -> Self {
                Self { $($name: Duration::from_secs_f64($seconds),)* }
            }
        }
    };
}

tuning! {
    /// The CPU time over which the samples that start a round are taken.
    sampling_time = 0.3,
    sampling_poll = 0.04,
    /// A process that uses next to no CPU for this long is idle.
    idle_time = 3.0,
    /// The CPU time of one burst. It is about what the burst adds to a request that it meets.
    burst_time = 0.003,
    /// The bursts after which the instrumented copy grows take this long together,
    growth_burst = 0.01,
    /// and so do those of each slice of the counts that choose the layout.
    counting_burst = 0.025,
    /// The time of which `--max-overhead` is a share.
    overhead_window = 5.0,
    /// Gates cost something even while they are closed, so they come out in a wait that is longer than this.
    gate_rest = 0.5,
    /// Counts lose half their weight in this time.
    half_life = 3600.0,

    /// From installing new code to its first trial.
    first_trial = 0.05,
    next_trial = 600.0,
    /// The next comes this soon after one that has left a wide interval, and that much later with each in a row.
    refining_trial = 60.0,
    /// A series of windows takes this long, unless it is clear sooner or has too few.
    trial_time = 5.0,
    /// A program that has not filled enough windows by then is nearly idle.
    longest_trial = 30.0,
    /// The mean CPU time for which the code is on or off.
    trial_window = 0.037,
    /// How often the progress counters are read.
    trial_slice = 0.01,
    /// The CPU time after a switch that is not counted, while frames change sides and the processor's caches fill.
    trial_warm_up = 0.006,

    watch_tick = 0.375,
    /// The CPU time between samples of optimized code. Its rate is a prime, to keep step with no timer in the program.
    watch_period = 1.0 / 199.0,
    /// How often to look for libraries that have come or gone.
    library_check = 2.0,
    /// How often to look for other tools' probes in code that has been copied.
    probe_check = 0.6,
    /// Guesses are judged once in this much CPU time.
    guess_period = 0.5,
    /// A new phase must last for a third of what a round takes, but for at least this long
    least_patience = 0.4,
    /// and at most this long.
    most_patience = 2.0,
    /// The rest between rounds doubles and grows by this, while they change nothing or phases are brief.
    rest_step = 2.0,
    longest_rest = 600.0,
    /// How long after a round its counters and instrumented code are given back. A round within that time is quicker.
    copy_life = 30.0,
    /// The least rest between two searches for addresses in code that is no longer used.
    search_rest = 5.0,
    /// How long leaving is put off for such a search.
    last_search = 0.25,
    /// How long one may take in a member of a family, after an install.
    member_search = 10.0,

    /// How long code stays out after it has lost a trial. It grows fourfold with each loss in a row.
    first_back_off = 60.0,
    longest_back_off = 86400.0,
    /// Before a round that has broken off starts again.
    retry = 1.0,
    /// How long leaving waits for a process that a debugger holds, or that cannot be changed just now.
    leave_patience = 10.0,

    /// How often a command looks for new processes. The agent takes five times as long.
    census_period = 0.1,
    /// How often each member's load is measured.
    load_period = 1.0,
    /// A forked process is left alone until it is this old. It runs what its parent has meanwhile, and most that end
    /// soon end sooner than that.
    fork_age = 1.0,
    exec_age = 0.1,
    /// The age at which a member may be a pilot.
    pilot_age = 1.0,
    /// A pilot that has been idle for this long makes way for a member that is not.
    pilot_patience = 5.0,
    /// From one pilot's result to the next pilot of its build. It grows fourfold each time.
    first_recount = 5.0,
    /// Between samplings of members, once every busy build has had one.
    inspection_rest = 4.0,

    /// From a process's first code to the first look at its data. The rest between looks doubles while they find nothing,
    first_heap_look = 0.25,
    /// up to this.
    longest_heap_rest = 60.0,

    /// A process that is older than this is not held for stored code.
    launch_age = 0.5,
    /// A launch that lasts longer is a long-lived process like any other. It is twelve times this for a program whose
    /// launches mostly end sooner.
    launch_life = 5.0,
    /// The CPU time of a program's launches that must have been sampled before its code is counted.
    learning_work = 2.0,
}

fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    match f64::deserialize(deserializer)? {
        seconds if SECONDS.contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(D::Error::custom(format!("expected from {} to {} seconds", SECONDS.start(), SECONDS.end()))),
    }
}
