//! What the engine tells its host, and what it asks of it.

use std::sync::Arc;
use std::time::Duration;

use reopt_policy::Speedup;
use reopt_profile::Profile;

use crate::report::Progress;

/// The command or service that runs the engine.
pub trait Host {
    fn hear(&mut self, event: Event);

    /// A profile of the executable with this build ID.
    fn stored_profile(&mut self, _build_id: &str) -> Option<Profile> {
        None
    }

    fn is_blocked(&self, _build_id: &str) -> bool {
        false
    }

    /// The build IDs that `reopt status` is to call blocked, even while nothing runs them.
    fn blocked(&self) -> Vec<String> {
        Vec::new()
    }
}

impl<F: FnMut(Event)> Host for F {
    fn hear(&mut self, event: Event) {
        self(event);
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub pid: i32,
    pub name: String,
    /// The executable's. Empty if it could not be read.
    pub build_id: String,
    pub what: EventKind,
    /// The process has only a part of its build's code, so its trials say nothing of what the store has.
    pub is_partial: bool,
}

impl Event {
    pub fn new(pid: i32, name: &str, build_id: &str, what: EventKind) -> Self {
        Self { pid, name: name.into(), build_id: build_id.into(), what, is_partial: false }
    }
}

#[derive(Clone, Debug)]
pub enum EventKind {
    /// From a pilot, or a note about any member.
    Progress(Progress),
    /// The build has a new profile.
    Profiled(Arc<Profile>),
    /// Without `is_emitted`, the code was that of a sibling.
    Optimized {
        functions: usize,
        bytes: u64,
        is_emitted: bool,
    },
    /// It was started with code from the store, and has outlived its launch.
    Stored {
        functions: usize,
        bytes: u64,
    },
    /// Something in the store could not be used or written.
    Dropped(String),
    Restored {
        patches: usize,
    },
    /// It is left alone for good.
    Refused(String),
    /// It will be tried again.
    Failed(String),
    /// It died of this signal with our code in it, so its build is blocked.
    Crashed(&'static str),
}

#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// The number of members in each of `STANDINGS`.
    pub standings: [usize; STANDINGS.len()],
    pub changed: usize,
    pub builds: Vec<BuildOverview>,
    pub longest_pause: Duration,
    pub rollbacks: usize,
}

/// In the order of the policy's `Standing`.
pub const STANDINGS: [&str; 6] = ["waiting", "profiling", "optimized", "rolled_back", "refused", "blocked"];

#[derive(Clone, Debug, Default)]
pub struct BuildOverview {
    pub build_id: String,
    pub name: String,
    /// The rule whose own terms it is optimized on.
    pub terms_of: Option<String>,
    /// How many have been optimized, by us or by a fork, and have lived long enough to be noticed.
    pub processes: usize,
    /// How many are optimized now. `None` if no process of the build is to be.
    pub optimized: Option<usize>,
    /// Of all its processes together, weighted by their CPU time.
    pub speedup: Option<Speedup>,
    pub speedup_age: Option<Duration>,
    /// Net of all costs.
    pub cpu_seconds_saved: f64,
    pub cpu_seconds_spent: f64,
    pub memory_added: u64,
    pub share_in_cache: Option<f64>,
    pub share_age: Option<Duration>,
    pub has_processes: bool,
}
