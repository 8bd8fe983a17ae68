//! `reopt doctor`: whether this machine and a process can be optimized, what to do if not, and whether it is worth it.
//!
//! It reads and samples. It never stops or changes the process.

mod host;
mod target;
mod worth;

use serde::Serialize;

pub use self::worth::{Verdict, Worth};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// An attach works, with less gain or fewer features.
    Warning,
    /// An attach would fail.
    Problem,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub level: Level,
    pub finding: String,
    pub fix: Option<String>,
}

impl Check {
    fn ok(name: &'static str, finding: impl ToString) -> Self {
        Self { name, level: Level::Ok, finding: finding.to_string(), fix: None }
    }

    fn warning(name: &'static str, finding: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Warning, fix: Some(fix.to_string()), ..Self::ok(name, finding) }
    }

    fn problem(name: &'static str, finding: impl ToString, fix: impl ToString) -> Self {
        Self { level: Level::Problem, ..Self::warning(name, finding, fix) }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
    /// For a process that could be sampled.
    pub worth: Option<Worth>,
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
    Diagnosis { checks, worth }
}
