//! `reopt doctor`: whether this machine and a process can be optimized, what to do if not, and whether it is worth it.
//!
//! It reads and samples. It never stops or changes the process.

mod check;
mod host;
mod ranking;
mod target;
mod worth;

use serde::Serialize;

pub use self::check::{Check, Level};
pub use self::ranking::Candidate;
pub use self::worth::{Verdict, Worth};

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
    /// For a process that could be sampled.
    pub worth: Option<Worth>,
    /// If no process was given.
    pub services: Option<Vec<Candidate>>,
}

impl Diagnosis {
    pub fn has_problem(&self) -> bool {
        self.checks.iter().any(|check| check.level == Level::Problem)
    }
}

pub fn diagnose(pid: Option<i32>) -> Diagnosis {
    let host = host::Host::read();
    let mut checks = host.checks();
    checks.extend([host::sampling(), host::code_writes(), host::state_folder()]);
    let worth = pid.and_then(|pid| target::examine(pid, &host, &mut checks));
    Diagnosis { checks, worth, services: pid.is_none().then(|| ranking::rank(&host)) }
}
